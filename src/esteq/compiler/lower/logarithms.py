"""Cancel a likelihood's logarithms against its exponentials, before it is differentiated.

The chain rule makes the slope of y·log(exp(η)) into y / μ × μ. That takes longer than y, is NaN where μ overflows,
and has a denominator in which poles must be looked for.
"""

from __future__ import annotations

import numpy as np

from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import Node, ancestors


def _complement_of(x: Node) -> Node | None:
    """p, if x is 1 − p."""
    return x.args[1] if x.function is np.subtract and ops.equals(x.args[0], 1) else None


def _log_of_complement(p: Node | None) -> Node | None:
    """log(1 − p), where p is the logistic function of some value."""
    if p is None or p.name != "expit":
        return None
    return ops.each(elementwise.log_expit, ops.negative(p.args[0]))


def _log(x: Node) -> Node | None:
    if x.function is np.exp:
        return x.args[0]
    if x.name == "expit":
        return ops.each(elementwise.log_expit, x.args[0])
    return _log_of_complement(_complement_of(x))


def _cancelled(node: Node) -> Node | None:
    x = node.args[-1]
    if node.name in ("log", "xlogy"):
        logarithm = _log(x)
    elif node.name in ("log1p", "xlog1py") and x.function is np.negative:
        logarithm = _log_of_complement(x.args[0])
    else:
        return None
    if logarithm is None or len(node.args) == 1:
        return logarithm
    return ops.each(elementwise.chain, ops.floats(node.args[0]), logarithm)  # zero times anything is zero


def without_logs_of_exponentials(output: Node) -> Node:
    twins: dict[Node, Node] = {}
    for node in ancestors([output], lambda node: not node.moves or node.kind == "variable"):
        if not node.moves or node.kind == "variable":
            continue
        twin = node
        if not twins.keys().isdisjoint(node.args):
            twin = ops.rebuilt(node, [twins.get(arg, arg) for arg in node.args], node.shape)
        if (twin := _cancelled(twin) or twin) is not node:
            twins[node] = twin
    return twins.get(output, output)
