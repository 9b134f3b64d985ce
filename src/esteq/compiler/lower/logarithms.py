"""Cancel a likelihood's logarithms against its exponentials, before it is differentiated.

The chain rule makes the slope of y·log(exp(η)) into y / μ × μ. That takes longer than y, is NaN where μ overflows,
and has a denominator in which poles must be looked for.
"""

from __future__ import annotations

import numpy as np

from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import Node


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
    if node.name in ("log", "xlogy"):
        logarithm = _log(node.args[-1])
    elif node.name in ("log1p", "xlog1py") and node.args[-1].function is np.negative:
        logarithm = _log_of_complement(node.args[-1].args[0])
    else:
        return None
    if logarithm is None or len(node.args) == 1:
        return logarithm
    return ops.each(elementwise.chain, ops.floats(node.args[0]), logarithm)  # zero times anything is zero


def without_logs_of_exponentials(output: Node) -> Node:
    return ops.rewritten(output, _cancelled, lambda node: not node.moves or node.kind == "variable")
