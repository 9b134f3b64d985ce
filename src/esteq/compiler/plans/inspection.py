"""What a record shows about ψ besides its derivatives."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from esteq._types import Array, Shape
from esteq.compiler.graph import elementwise
from esteq.compiler.graph.nodes import BETA, BOOL, FLOAT, ROWS, Node, ancestors
from esteq.compiler.lower.analysis import Analysis
from esteq.compiler.lower.program import Program
from esteq.compiler.passes import Change
from esteq.compiler.plans.plan import Plan
from esteq.data.arrays import NUMERIC
from esteq.linalg.matrices import dense

_CASTS = (elementwise.as_float, elementwise.as_int, np.negative)


def _column_labels(node: Node) -> list[str | None]:
    """The label of each number in a row of a lowered node."""
    while node.kind in ("rows", "reshape") or node.function in _CASTS:
        node = node.args[0]
    if node.kind == "constant" and node.static:
        return list(node.static)
    if node.kind == "concatenate" and node.ndim == 2 and ROWS in node.shape:
        return [label for part in node.args for label in _column_labels(part)]
    return [None] * (node.size // node.shape[0])


def labels(analysis: Analysis) -> dict[int, str]:
    """The label of the column that each parameter multiplies, where there is just one."""
    if not any(node.kind == "constant" and node.static for node in analysis.nodes):
        return {}
    products = [
        (source.design, source.coefficient) for source in analysis.rows.sources.values() if source.design
    ]
    for node in analysis.nodes:
        if node.function is np.multiply:
            for column, marker in (node.args, node.args[::-1]):
                if marker.kind == "source" and column.size == ROWS * marker.size:
                    products.append((column, marker.args[0]))
    found: dict[int, set[str]] = defaultdict(set)
    for design, coefficient in products:
        places, names = analysis.rows.positions(coefficient), _column_labels(design)
        if places is not None and len(places) % len(names) == 0:
            for place, name in zip(
                places.tolist(), np.repeat(np.array(names), len(places) // len(names)), strict=True
            ):
                if name is not None:
                    found[place].add(str(name))
    return {place: names.pop() for place, names in found.items() if len(names) == 1}


class Constants:
    """The closed-over arrays with `rows` rows that ψ combines across rows together with the parameters."""

    def __init__(self, plan: Plan, rows: int, nodes: list[Node]) -> None:
        self._plan, self.rows = plan, rows
        self.axes = {node: axes for node in nodes if (axes := _axes_of(rows, node.shape))}

    def scores(self, beta: Array, change: Change) -> Array:
        """ψ with `change` applied to each of them."""
        values = {}
        for node, axes in self.axes.items():
            by_row = np.moveaxis(node.value(), axes, range(len(axes)))
            changed = change(by_row.reshape(self.rows, *by_row.shape[len(axes) :])).reshape(by_row.shape)
            values[node] = np.moveaxis(changed, range(len(axes)), axes)
        run = Program([self._plan.analysis.scores], values).at(beta)
        return dense(run(slice(0, self._plan.arrangement.n), None)[0])


def _axes_of(rows: int, shape: Shape) -> range | None:
    """The axis that holds the rows, or the axes, as in an array of groups by their members."""
    spans = (range(start, start + count) for count in (1, 2) for start in range(len(shape) + 1 - count))
    return next((axes for axes in spans if math.prod(shape[axes.start : axes.stop]) == rows), None)


def constants(plan: Plan, *, closure: bool) -> list[Constants]:
    """Those with ψ's own rows, and those with more, from which its rows are picked or added up by group."""
    n, analysis = plan.arrangement.n, plan.analysis
    combined = ancestors([x for x in analysis.rows.mixing if x.deps & BETA], lambda node: not node.deps)
    positions = {node.args[1] for node in combined if node.deps and node.kind in ("take", "scatter")}
    sliced = {node.args[0] for node in analysis.nodes if node.kind == "rows"}
    nodes = [
        node
        for node in combined
        if not node.deps and node.dtype.kind in NUMERIC and not node.sparse and node not in positions
        if closure or node.ndim > 1 or node in sliced  # beside data arguments, a vector alone may be a grid
    ]
    picking = [
        x for x in combined if closure and x.deps and x.size and x.kind in ("take", "slice", "scatter")
    ]
    longer = {
        node.args[0].size * n // node.size
        for node in picking
        if node.size % n == 0 and node.args[0].size > node.size and n not in node.args[0].shape
    }
    return [found for rows in (n, *sorted(longer)) if (found := Constants(plan, rows, nodes)).axes]


def _flipped_at_nan(compare: Callable[..., Array]) -> Callable[..., Array]:
    def flipped(*operands: Array) -> Array:
        return compare(*operands) ^ np.logical_or.reduce(np.broadcast_arrays(*(x != x for x in operands)))

    return flipped


def _comparisons(analysis: Analysis) -> list[Node]:
    """The operations that turn a NaN into something else without asking whether it is one."""
    return [
        node
        for node in analysis.nodes
        if node.function and node.dtype.kind in "bi" and node.function not in elementwise.NAN_TESTS
        if any(arg.dtype == FLOAT for arg in node.args)
        and (len(node.args) == 1 or node.args[0] is not node.args[1])
    ]


def _compares(analysis: Analysis) -> bool:
    return bool(_comparisons(analysis))


def hidden_nan(plan: Plan, beta: Array, rows: Array | None) -> int | None:
    """A row whose ψ changes when each comparison with a NaN is given the other answer."""
    if not plan.fact(_compares) or not plan.has_nan():
        return None
    comparisons = _comparisons(plan.analysis)
    flips = {
        node: _flipped_at_nan(node.static) if node.dtype == BOOL else _zero_at_nan(node.static)
        for node in comparisons
    }
    operands = [arg for node in comparisons for arg in node.args if arg.dtype == FLOAT]
    rows = np.arange(plan.arrangement.n) if rows is None else rows
    with np.errstate(all="ignore"):
        compared = Program(operands).at(beta)
        runs = [Program([plan.analysis.scores], replace).at(beta) for replace in (None, flips)]
        for block in np.array_split(rows, 1 + len(rows) // plan.block_rows):
            if not any(np.isnan(dense(values)).any() for values in compared(block, None)):
                continue
            actual, other = (dense(run(block, None)[0]) for run in runs)
            if (differs := (actual != other).any(axis=1)).any():
                return int(block[differs.argmax()])
    return None


def _zero_at_nan(to_integer: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, *rest: np.where(np.isnan(x), 0, to_integer(x, *rest))
