"""What a record shows about ψ besides its derivatives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from esteq._types import Array
from esteq.engine.exact import kernels
from esteq.engine.exact.analysis import Analysis
from esteq.engine.exact.graph import BETA, BOOL, FLOAT, ROWS, Node, ancestors
from esteq.engine.exact.plan import Plan
from esteq.engine.exact.program import Program
from esteq.engine.route import Change
from esteq.inputs.matrices import dense

_CASTS = (kernels.as_float, kernels.as_int, np.negative)
_NAN_TESTS = (np.isnan, np.isfinite, np.isinf)


def _column_labels(node: Node) -> list[str | None]:
    """The label of each number in a row of a lowered node."""
    while node.kind in ("rows", "reshape") or (node.kind == "each" and node.static in _CASTS):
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
        if node.kind == "each" and node.static is np.multiply:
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


def with_constants_changed(plan: Plan, beta: Array, *, closure: bool) -> Callable[[Change], Array] | None:
    """ψ at `beta`, as a function of a change to the closed-over rows that are combined with the parameters."""
    n = plan.arrangement.n
    combined = ancestors(
        [node for node in plan.analysis.rows.mixing if node.deps & BETA], lambda node: not node.deps
    )
    sliced = {node.args[0] for node in plan.analysis.nodes if node.kind == "rows"}
    constants = [
        node
        for node in combined
        if not node.deps and node.dtype == FLOAT and n in node.shape and not node.sparse
        if closure or node.ndim > 1 or node in sliced
    ]

    def scores(change: Change) -> Array:
        values = {}
        for node in constants:
            axis = node.shape.index(n)
            values[node] = np.moveaxis(change(np.moveaxis(node.value(), axis, 0)), 0, axis)
        with np.errstate(all="ignore"):
            return dense(Program([plan.analysis.scores], values).at(beta)(slice(0, n), None)[0])

    return scores if constants else None


def _flipped_at_nan(compare: Callable[..., Array]) -> Callable[..., Array]:
    def flipped(*operands: Array) -> Array:
        return compare(*operands) ^ np.logical_or.reduce(np.broadcast_arrays(*(x != x for x in operands)))

    return flipped


def _comparisons(analysis: Analysis) -> list[Node]:
    """The operations that turn a NaN into something else without asking whether it is one."""
    return [
        node
        for node in analysis.nodes
        if node.kind == "each" and node.dtype.kind in "bi" and node.static not in _NAN_TESTS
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
    rows = np.arange(plan.arrangement.n) if rows is None else rows
    with np.errstate(all="ignore"):
        runs = [Program([plan.analysis.scores], replace).at(beta) for replace in (None, flips)]
        for block in np.array_split(rows, 1 + len(rows) // plan.block_rows):
            actual, other = (dense(run(block, None)[0]) for run in runs)
            if (differs := (actual != other).any(axis=1)).any():
                return int(block[differs.argmax()])
    return None


def _zero_at_nan(to_integer: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, *rest: np.where(np.isnan(x), 0, to_integer(x, *rest))
