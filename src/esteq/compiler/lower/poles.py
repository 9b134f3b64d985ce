"""Find the poles of ψ between two values of the parameters. A root beyond one does not belong to the start."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.graph.nodes import BETA, FLOAT, Node, ancestors
from esteq.compiler.graph.ops import is_number

Along = Callable[[float], Any]  # a function of the share of the way from one point to the other

_ANY = -math.inf, math.inf
# Functions are known by name, so that SciPy need not be imported.
_RANGES = {
    **dict.fromkeys(["exp", "exp2", "cosh", "sqrt", "square", "absolute", "fabs", "hypot"], (0, math.inf)),
    **dict.fromkeys(["expit", "logistic", "ndtr", "gammainc", "gammaincc", "betainc", "stdtr"], (0, 1)),
    **dict.fromkeys(["tanh", "sin", "cos", "erf"], (-1, 1)),
}
_POLE_AT_ZERO = ("reciprocal", "gamma", "psi", "digamma", "trigamma", "tetragamma")
_ZERO_WITH_ARGUMENT = ("square", "absolute", "fabs", "negative", "positive", "power", "divide", "sqrt")

_DISTANCES = 1e-4 / 8.0 ** np.arange(5)  # shares of the step: near enough for a pole to outweigh the rest
_LEAST_GROWTH = 2  # from one distance to the next: 8 at a simple pole, and 1/8 where ψ is smooth
_STEADY = 0.1  # how far those ratios may differ; rounding near a removable zero grows too, but erratically
_ZERO = 1e-13  # of a denominator's change over the step, which places its zero well inside the last distance
_LOPSIDED = 1e3  # where one end is nearer zero by more than this factor, that end sets the scale
_MOST_SECANTS = 60


def _range(node: Node, known: dict[Node, tuple[float, float]]) -> tuple[float, float]:
    """Bounds on a node's entries, by interval arithmetic."""
    if is_number(node):
        return float(node.known), float(node.known)
    if node.dtype.kind == "b":
        return 0, 1
    name, parts = node.name, [known.get(arg, _ANY) for arg in node.args]
    if node.kind in ("reshape", "broadcast", "slice", "take", "transpose", "source") or name == "as_float":
        return parts[0]
    if name == "add":
        return parts[0][0] + parts[1][0], parts[0][1] + parts[1][1]
    if name == "subtract":
        return parts[0][0] - parts[1][1], parts[0][1] - parts[1][0]
    if name == "where":
        return min(parts[1][0], parts[2][0]), max(parts[1][1], parts[2][1])
    if name in ("maximum", "minimum"):
        pick = max if name == "maximum" else min
        return pick(parts[0][0], parts[1][0]), pick(parts[0][1], parts[1][1])
    if parts and all(low >= 0 for low, _ in parts):
        if name == "divide" and parts[1][0] > 0:
            return 0, parts[0][1] / parts[1][0]
        if name in ("multiply", "divide") or node.kind in ("reduce", "cumsum", "concatenate"):
            return 0, math.inf
    return _RANGES.get(name, _ANY)


def _ranges(nodes: list[Node]) -> dict[Node, tuple[float, float]]:
    known: dict[Node, tuple[float, float]] = {}
    for node in ancestors(nodes, lambda node: not node.deps or node.name in _RANGES or node.kind == "dot"):
        known[node] = _range(node, known)
    return known


def bounds(node: Node) -> tuple[float, float]:
    """Numbers between which a node's entries lie, whatever the data and the parameters, unless they are NaN."""
    return _ranges([node])[node]


def denominators(nodes: list[Node]) -> list[Node]:
    """The factors of denominators that move with the parameters and can change sign."""
    waiting = []
    for node in nodes:
        if node.function is np.divide:
            waiting.append(node.args[1])
        elif node.function is np.power:
            base, exponent = node.args
            if not is_number(exponent) or exponent.known < 0:
                waiting.append(base)
        elif node.function is not None and node.name in _POLE_AT_ZERO:
            waiting.append(node.args[0])
    factors, seen = [], set()
    while waiting:
        node = waiting.pop()
        if node in seen or not node.deps & BETA or node.dtype != FLOAT:
            continue
        seen.add(node)
        if node.function is np.multiply:
            waiting += node.args
        elif node.name in _ZERO_WITH_ARGUMENT or node.kind in ("reshape", "broadcast", "source"):
            waiting.append(node.args[0])
        else:
            factors.append(node)
    ranges = _ranges(factors)
    return [node for node in factors if ranges[node][0] < 0 < ranges[node][1]]


def zero_of(denominator: Along) -> float:
    """Where between 0 and 1 a number changes sign, by the Illinois method: in one step if it is linear."""
    a, b, at_a, at_b = 0.0, 1.0, denominator(0.0), denominator(1.0)
    small = _ZERO * min(abs(at_a - at_b), _LOPSIDED * min(abs(at_a), abs(at_b)))
    for _ in range(_MOST_SECANTS):
        share = (a * at_b - b * at_a) / (at_b - at_a)
        value = denominator(share)
        if not abs(value) > small:
            break
        a, at_a = (b, at_b) if value * at_b < 0 else (a, at_a / 2)
        b, at_b = share, value
    return share


def is_pole(total: Along, share: float) -> bool:
    """Whether one of the equations in `total` grows as a power of the distance on the way to `share`."""
    values: list[Array] = []
    for distance in _DISTANCES:
        values.append(np.ravel(total(share - distance * share)))
        changes = np.diff(values, axis=0)
        growth = changes[1:] / changes[:-1]
        growing = ((growth > _LEAST_GROWTH) & (abs(growth / growth[-1:] - 1) < _STEADY)).all(axis=0)
        if not growing.any():
            return False
    return True
