"""Which nodes of a block are affine in the parameters."""

from __future__ import annotations

import numpy as np

from esteq.compiler.graph import elementwise
from esteq.compiler.graph.nodes import BETA, Node, ancestors
from esteq.compiler.graph.ops import ORDERINGS, PRODUCTS, SUMS
from esteq.compiler.graph.primitives import LINEAR
from esteq.compiler.lower.lowering import Lowering


def keeps_affine(node: Node) -> bool:
    """Whether a node is affine in the parameters, if its arguments are."""
    function = node.function
    if node.kind == "dot" or function in PRODUCTS:
        return not all(arg.deps & BETA for arg in node.args)
    if function is np.divide:
        return not node.args[1].deps & BETA
    if function is np.where or node.kind == "solve":
        return not node.args[0].deps & BETA
    if node.kind == "reduce":
        return node.static[0] is np.add
    if function is None:
        return node.kind in LINEAR or node.kind in ("rows", "source", "variable")
    return function in (*SUMS, np.positive, elementwise.as_dense)


def is_half_space(condition: Node) -> bool:
    """Whether a condition puts two affine functions of the parameters in order."""
    operands = ancestors(condition.args, lambda node: not node.deps & BETA)
    return condition.function in ORDERINGS and all(keeps_affine(x) for x in operands if x.deps & BETA)


def affine_in_sources(nodes: list[Node], rows: Lowering) -> set[Node]:
    """Those of `nodes`, which are in the order of their making, that are affine in the sources."""
    found = {node for source in rows.sources.values() for node in source.seeds if node.kind != "dot"}
    for node in nodes:
        if node.deps & BETA:
            operands = node.args[:-1] if node in rows.sources else node.args  # but for its coefficient
            varying = [arg for arg in operands if arg.deps & BETA]
            if (varying or node in rows.sources) and found.issuperset(varying) and keeps_affine(node):
                found.add(node)
    return found
