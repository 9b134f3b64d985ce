"""Which nodes of a block are affine in the parameters."""

from __future__ import annotations

import numpy as np

from esteq.compiler.differentiate import forward
from esteq.compiler.graph import elementwise
from esteq.compiler.graph.nodes import Node, ancestors
from esteq.compiler.graph.ops import PRODUCTS, SUMS
from esteq.compiler.lower.lowering import Lowering


def affine(output: Node, rows: Lowering, *, at_sources: bool = False) -> set[Node]:
    """The nodes that are affine in the variable, or `at_sources` in the sources."""
    found = {rows.variable}
    if at_sources:
        found = {node for source in rows.sources.values() for node in source.seeds if node.kind != "dot"}
    bit = rows.bit
    for node in ancestors([output], lambda node: node in found or not node.deps & bit):
        varying = [arg for arg in node.args if arg.deps & bit]
        if at_sources and node in rows.sources:
            varying = varying[:-1]
        elif not varying:
            continue
        if all(arg in found for arg in varying) and _keeps_affine(node, bit):
            found.add(node)
    return found  # type: ignore[return-value]


def _keeps_affine(node: Node, bit: int) -> bool:
    varying = [bool(arg.deps & bit) for arg in node.args]
    function = node.static if node.kind == "each" else None
    if node.kind == "dot" or function in PRODUCTS:
        return not all(varying)
    if function is np.divide:
        return not varying[1]
    if function is np.where or node.kind == "solve":
        return not varying[0]
    if node.kind == "reduce":
        return node.static[0] is np.add
    simple = node.kind in (*forward.REARRANGING, "cumsum", "scatter", "rows", "source", "variable")
    return simple or function in (*SUMS, np.positive, elementwise.as_dense)
