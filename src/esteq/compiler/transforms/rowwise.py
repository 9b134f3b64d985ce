"""Turn a ψ written for one unit into a ψ for all rows, by recording it once and adding an axis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.differentiate import forward
from esteq.compiler.graph import ops
from esteq.compiler.graph.nodes import DATA, Node, Tape, ancestors, current, refuse
from esteq.compiler.graph.primitives import REARRANGING
from esteq.compiler.graph.traced import Traced, as_node, as_traced
from esteq.compiler.plain.agreement import agree
from esteq.compiler.plain.arguments import length, plain
from esteq.compiler.plain.returns import as_block, blocks_of
from esteq.compiler.trace.frames import TracedTable
from esteq.compiler.trace.indexing import pick
from esteq.compiler.trace.recording import attempt, recorded_argument, stand_ins
from esteq.compiler.trace.standins import StandIns
from esteq.compiler.transforms.gradient import Gradient
from esteq.data.arrays import Table, as_data
from esteq.data.labelled import is_label, with_labels
from esteq.data.params import Layout
from esteq.data.rows import spread_rows
from esteq.errors import InputError, PsiError

_SPREAD = 16  # units from all through the data, besides the extreme ones, on which the function itself is run


def _dot(node: Node, a: Node | None, b: Node | None, n: int) -> Node:
    left, right = node.args
    if b is None:
        assert a is not None
        return forward.dot_left(a, right, (n,))
    if a is None and right.ndim == 1:
        return ops.dot(left, b)
    a = a or forward.lift(left, (n,))
    a = ops.reshape(a, (*a.shape[:-1], *[1] * (right.ndim - 1), a.shape[-1]))
    return ops.reduce(np.add, ops.each(np.multiply, a, b), [left.ndim - 1])


def _take(node: Node, x: Node | None, places: Node | None, n: int) -> Node:
    if places is None:
        assert x is not None
        return forward.linear(node, [x, node.args[1]], (n,))
    if x is None:
        return ops.move(ops.take(node.args[0], places, node.static), node.static + places.ndim - 1, -1)
    if places.ndim > 1:
        raise refuse("a unit's values are indexed by an array that differs between units")
    return pick(x, places, node.static)


def _batched(node: Node, batched: Sequence[Node | None], n: int) -> Node:
    """`node` for all units at once, along a new last axis."""
    if node.kind in ("dot", "take"):
        return (_dot if node.kind == "dot" else _take)(node, batched[0], batched[1], n)
    lifted = [twin or forward.lift(arg, (n,)) for twin, arg in zip(batched, node.args, strict=True)]
    if node.kind == "each":
        return ops.each(node.static, *lifted)
    whole = [forward.spread(twin, arg, (n,)) for twin, arg in zip(lifted, node.args, strict=True)]
    if node.kind in ("solve", "logdet"):
        return ops.move(ops.rebuilt(node, [ops.move(x, -1, 0) for x in whole], (n, *node.shape)), 0, -1)
    if node.kind not in (*REARRANGING, "reduce", "cumsum"):
        raise refuse(f"{node.kind} cannot be applied to all units at once")
    return forward.linear(node, whole, (n,))


class _Units:
    """Stand-ins for one unit's part of each argument. `rows` picks each unit's rows, or None its one row."""

    def __init__(self, rows: Array | None) -> None:
        self.rows = rows
        self.twins: dict[Node, Node] = {}

    def part(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.part(item) for key, item in value.items()}
        if isinstance(value, TracedTable):
            return _UnitTable(value, self)
        if not np.ndim(value):
            return value
        whole = as_node(value) if self.rows is None else ops.take(as_node(value), self.rows, 0)
        unit = Node("unit", (), None, whole.shape[1:], whole.dtype, DATA)
        self.twins[unit] = ops.move(whole, 0, -1)
        return Traced(unit)

    def stacked(self, output: Node, n: int) -> Node:
        """(units, numbers), from a vector computed for one unit."""
        for node in ancestors([output], lambda node: not node.deps & DATA):
            batched = [self.twins.get(arg) for arg in node.args]
            if any(batched):
                self.twins[node] = _batched(node, batched, n)
        return ops.move(
            forward.spread(self.twins.get(output) or forward.lift(output, (n,)), output, (n,)), 1, 0
        )

    def extremes(self) -> list[int]:
        """The units that take each step of the function to its limits, and each comparison both ways.

        A step whose vectorised form differs from NumPy's on one unit does so in a branch, or at a value that is
        missing, zero, negative or huge. The function cannot tell units apart in any other way and be recorded.
        """
        found: list[Any] = []
        for twin in self.twins.values():
            values = np.reshape(twin.value(), (-1, twin.shape[-1]))
            if values.dtype == bool:
                found += [*values.argmin(axis=1), *values.argmax(axis=1)]
            elif values.dtype.kind in "if" and values.size:
                order: Any = "F" if values.flags.f_contiguous else "C"  # the other would need a copy
                entries = values.ravel(order)
                flat = [entries.argmin(), entries.argmax(), abs(entries).argmin()]
                if np.isnan(entries[flat[0]]):  # all three have found it
                    flat += [np.nan_to_num(entries).argmin(), np.nan_to_num(entries).argmax()]
                found += [*np.unravel_index(flat, values.shape, order)[1]]
        return found


class _UnitTable(Traced):
    def __init__(self, table: TracedTable, units: _Units) -> None:
        self.tape, self.columns, self._table, self._units = table.tape, table.columns, table, units

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*(() if self._units.rows is None else self._units.rows.shape[1:]), len(self.columns))

    def __getattr__(self, name: str) -> Any:
        if name != "node":
            return super().__getattr__(name)
        self.node = self._units.part(Traced(self._table.node)).node
        return self.node

    def __getitem__(self, key: Any) -> Any:
        return self._units.part(self._table[key]) if is_label(key) else super().__getitem__(key)


class _Row(dict[str, Any]):
    __getattr__ = dict.__getitem__


def _plain_part(value: Any, rows: int | Array) -> Any:
    if isinstance(value, dict):
        return {key: _plain_part(item, rows) for key, item in value.items()}
    if not isinstance(value, Table):
        return value[rows] if isinstance(value, list) or np.ndim(value) else value
    if isinstance(rows, np.ndarray):
        return plain(value.take(rows))
    if value.text_columns:
        return _Row({name: value[name][rows] for name in value.columns})
    row = with_labels(value.matrix[rows], value.columns)
    row.lookup = lambda key: value[key][rows]
    return row


class Batched:
    """`function` applied to each row, or to each of `groups`, the positions of the rows of each cluster."""

    def __init__(self, function: Callable[..., Any], groups: list[Array] | None, by: Any = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.groups = function, groups
        self.aligned = {"by": by}  # whose pandas index must be that of the data
        self._gradient = None
        if isinstance(function, Gradient):  # each unit's gradient is that row of the gradient of all units
            self._gradient = Gradient(_Totals(function.values.function, groups), function.sign)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self._gradient is not None:
            return self._gradient(*arguments, **options)
        *data, beta = arguments
        tape = current.get()
        if tape is not None and tape.recording:
            return Traced(self._record(stand_ins.get(), data, beta, options, []))
        data = [as_data(value) for value in data]
        units: Sequence[Any] = self.groups or range(self._count(data))

        def loop(chosen: Sequence[Any]) -> Array:
            rows = [self._one([_plain_part(value, unit) for value in data], beta, options) for unit in chosen]
            if len({len(row) for row in rows}) > 1:
                raise PsiError("The function must return the same number of equations for every unit.")
            return np.array(rows)

        batches: list[tuple[Array, _Units]] = []

        def run(tape: Tape, stand_in: StandIns) -> Node:
            batches.clear()
            node = self._record(stand_in, [*map(recorded_argument, data)], beta, options, batches)
            if tape.doubtful:  # it might differ from the function in units that are not checked
                raise refuse("it asks for a value's type, or writes through a view")
            return node

        try:
            node = attempt(run)
            extremes = [places[batch.extremes()] for places, batch in batches]
            matrix = node.value()
        except Exception:  # it cannot be vectorised
            return loop(units)
        checked = np.unique(np.concatenate([spread_rows(len(units), min(_SPREAD, len(units))), *extremes]))
        return matrix if agree(loop([units[place] for place in checked]), matrix[checked]) else loop(units)

    def _count(self, data: Sequence[Any]) -> int:
        counts = {
            len(x) if isinstance(x, list) or (isinstance(x, Traced) and x.shape) else length(x) for x in data
        } - {None}
        counts |= {sum(map(len, self.groups))} if self.groups else set()
        if len(counts) != 1:
            what = "data arguments and by=" if self.groups else "data arguments"
            raise InputError(
                f"rowwise needs {what} of one length, not {sorted(counts)}. "  # type: ignore[type-var]
                "Let the function close over anything that is not split by row."
            )
        return counts.pop()  # type: ignore[return-value]

    def _one(self, data: Sequence[Any], beta: Any, options: dict[str, Any]) -> Array:
        returned = self.function(*data, beta, **options)
        return self._joined([as_block(value).ravel() for _, value in blocks_of(returned, Layout.of(beta))])

    def _joined(self, blocks: list[Any]) -> Any:
        """One unit's row, from the vectors that it returned."""
        return np.concatenate(blocks)

    def _record(
        self,
        stand_in: StandIns,
        data: Sequence[Any],
        beta: Any,
        options: dict[str, Any],
        batches: list[tuple[Array, _Units]],
    ) -> Node:
        """ψ for all units. `batches` gains the positions and the stand-ins of each set that is recorded together."""

        def record(rows: Array | None, places: Array) -> Node:
            units = _Units(rows)
            batches.append((places, units))
            returned = stand_in(self.function)(*map(units.part, data), beta, **options)
            blocks = [as_traced(value).ravel() for _, value in blocks_of(returned, Layout.of(beta))]
            return units.stacked(self._joined(blocks).node, len(places))

        count = self._count([next(iter(x.values())) if isinstance(x, dict) else x for x in data])
        if self.groups is None:
            return record(None, np.arange(count))
        sizes = np.array([len(rows) for rows in self.groups])
        alike = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
        parts = [record(np.array([self.groups[place] for place in places]), places) for places in alike]
        joined = ops.concatenate(parts, 0)
        return joined if len(parts) == 1 else ops.take(joined, np.argsort(np.concatenate(alike)), 0)


class _Totals(Batched):
    """A loss or a log-likelihood for each unit, added up if it comes in terms."""

    def _joined(self, blocks: list[Any]) -> Any:
        return np.concatenate(blocks).sum(keepdims=True)
