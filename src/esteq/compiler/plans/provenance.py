"""Read from a record which rows of the data each row of ψ can depend on.

Each row of the data gets a number, and each value that ψ computes gets the least number among the rows
that went into it. That bound is safe and may be loose: it cannot see terms that cancel, or a factor of zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from esteq._types import Array
from esteq.compiler.graph.nodes import BETA, DATA, Node, ancestors
from esteq.compiler.plans.plan import Plan

Marks = Sequence[Array | None]  # each has its node's axes, with length one where it does not vary

_NONE = np.iinfo(np.int32).max  # the mark of a value that depends on no row
_WIDEST = 64  # marks for each row of the data, past which they would cost more than the fit
_FEW = 2**20  # marks, which cost little however few the rows


class _Unknown(Exception):
    """The record does not tell."""


def _padded(mark: Array, ndim: int) -> Array:
    return mark.reshape((1,) * (ndim - mark.ndim) + mark.shape)


def _whole(mark: Array | None, node: Node) -> Array:
    return np.broadcast_to(np.int32(_NONE) if mark is None else mark, node.shape)


def _compact(mark: Array) -> Array:
    return np.asarray(mark[tuple(slice(None if stride else 1) for stride in mark.strides)])


def _positions(node: Node) -> Array:
    if node.deps >= BETA:
        raise _Unknown
    return node.value()


class _Marker:
    """Carries marks through single nodes, unless they would grow too many."""

    def __init__(self, rows: int) -> None:
        self._most = max(_WIDEST * rows, _FEW)

    def _least(self, marks: Marks, ndim: int) -> Array:
        known = [_padded(mark, ndim) for mark in marks if mark is not None]
        self._afford(np.broadcast(*known).size)
        return functools.reduce(np.minimum, known)

    def _afford(self, entries: int) -> None:
        if entries > self._most:
            raise _Unknown

    def mark(self, node: Node, marks: Marks) -> Array:
        """The marks of a node, from those of its arguments."""
        first, *others = marks
        match node.kind:
            case "each" | "broadcast" | "variable" | "source":
                return self._least(marks, node.ndim)
            case "slice" | "transpose" | "reshape":
                if node.kind == "reshape":  # the others give views
                    self._afford(node.size)
                return _compact(np.asarray(node.runner()(_whole(first, node.args[0]))))
            case "concatenate":
                self._afford(node.size)
                return np.concatenate([*map(_whole, marks, node.args)], node.static)
            case "reduce" if first is not None:
                return np.asarray(first.min(node.static[1], initial=_NONE))
            case "cumsum" if first is not None:
                return np.minimum.accumulate(first, node.static)
            case "dot":
                left = None if first is None else first.min(-1, keepdims=node.args[1].ndim == 2)
                right = None if others[0] is None else others[0].min(0)
                return self._least([left, right], node.ndim)
            case "solve" | "logdet":
                least = self._least(marks, node.args[0].ndim).min((-2, -1), keepdims=node.kind == "solve")
                return np.asarray(least)
            case "nonzero":
                return _whole(first, node.args[0]).ravel()[_positions(node)]
            case "take":
                return self._take(node, first, others[0])
            case "scatter":
                return self._scatter(node, marks)
        raise _Unknown

    def _take(self, node: Node, table: Array | None, places: Array | None) -> Array:
        axis, count = node.static, node.args[1].ndim
        if table is not None and table.shape[axis] > 1:
            self._afford(table.size // table.shape[axis] * node.args[1].size)
            table = np.asarray(table.take(_positions(node.args[1]), axis))
        elif table is not None:
            table = table.reshape(table.shape[:axis] + (1,) * count + table.shape[axis + 1 :])
        if places is not None:
            places = places.reshape(places.shape + (1,) * (node.ndim - axis - count))
        return self._least([table, places], node.ndim)

    def _scatter(self, node: Node, marks: Marks) -> Array:
        groups = _positions(node.args[1])
        by_row = self._least([None if x is None else x.reshape(len(x), -1).min(1) for x in marks], 1)
        least = np.full(node.shape[0], _NONE, np.int32)
        np.minimum.at(least, groups, np.broadcast_to(by_row, groups.shape))
        return least.reshape(-1, *[1] * (node.ndim - 1))


def _least_reached(plan: Plan, inputs: Mapping[Node, Array]) -> Array:
    outputs, arrangement = [node for _, node in plan.record.blocks], plan.arrangement
    marker, marks = _Marker(max(arrangement.n, *(mark.size for mark in inputs.values()), 0)), dict(inputs)
    for node in ancestors(outputs, lambda node: not node.deps):
        if node.deps and node.size and any(arg in marks for arg in node.args):
            marks[node] = marker.mark(node, [marks.get(arg) for arg in node.args])
    found = [marks.get(node, np.full([1] * node.ndim, _NONE)) for node in outputs]
    if arrangement.listed_rows:
        return np.array([mark.min() for mark in found])
    least = np.full(arrangement.n, _NONE, np.int32)
    for mark, rows in zip(found, arrangement.axes, strict=True):
        np.minimum(least, mark.min(tuple(axis for axis in range(mark.ndim) if axis != rows)), out=least)
    return least


def data_of(plan: Plan) -> dict[Node, range]:
    """The data arguments in a record, each with the axis of its rows."""
    nodes = ancestors(node for _, node in plan.record.blocks)
    return {node: range(1) for node in nodes if node.deps & DATA and not node.args}


def span(plan: Plan, inputs: Mapping[Node, range], numbers: Array | None) -> tuple[Array, Array] | None:
    """The least and the greatest of `numbers` among the rows of `inputs` that each row of ψ can depend on.

    Without `numbers`, the inputs are numbered as wholes. For a row that depends on none, the least is above
    the greatest. None if the record does not tell.
    """
    sizes = {math.prod(node.shape[axes.start : axes.stop]) for node, axes in inputs.items()}
    if numbers is not None and sizes - {len(numbers)}:  # as in a dict with a lookup table among its columns
        return None
    marks = {
        node: np.full([1] * node.ndim, place, np.int32)
        if numbers is None
        else numbers.astype(np.int32).reshape([size if i in axes else 1 for i, size in enumerate(node.shape)])
        for place, (node, axes) in enumerate(inputs.items())
    }
    try:
        return _least_reached(plan, marks), -_least_reached(plan, {x: -mark for x, mark in marks.items()})
    except _Unknown:
        return None
