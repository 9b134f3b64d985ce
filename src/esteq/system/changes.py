"""ψ on data that have been changed, which shows what it does with them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.agreement import agree
from esteq.compiler.arguments import held, is_by_unit, length, mapped
from esteq.compiler.psi import Psi
from esteq.compiler.returns import Arrangement
from esteq.compiler.trace.copying import Copier
from esteq.data.arrays import Table
from esteq.system.route import Change


def glimpse(column: Array) -> Array:
    """Enough rows to tell what kind of values a column has."""
    return column[:: 1 + len(column) // 2000]


def is_continuous(column: Array, axis: int | None = 0) -> Any:
    """Whether a column, or each column of a matrix, has fractions. One without may hold labels."""
    if column.dtype.kind != "f":
        return np.False_
    some = glimpse(column)
    return (some > np.floor(some)).any(axis)


def is_grid(column: Array) -> bool:
    """Whether the values come in order, or all equally often, at gaps that change smoothly."""
    values, counts = np.unique(column.astype(float), return_counts=True)
    in_order = counts[0] > 1 or any(np.array_equal(column, values[::step]) for step in (1, -1))
    if len(values) < 3 or np.ptp(counts) or not in_order:
        return False
    growth = np.diff(values, 2)
    turns = np.diff(growth[abs(growth) > 1e-6 * np.diff(values)[1:]] > 0)
    return bool(turns.sum() <= 1)


def has_nan(column: Array) -> bool:
    return column.dtype.kind == "f" and bool(np.isnan(column.min(initial=0)))


class _Changer(Copier):
    """Copies a function or an object, with `change` applied to each column that it reaches."""

    def __init__(self, change: Change, n: int, *, any_length: bool = False) -> None:
        super().__init__()
        self._change, self._n, self._any_length = change, n, any_length

    def _has_rows(self, value: Any) -> bool:
        return getattr(value, "ndim", 1) > 0 and (self._any_length or len(value) == self._n)

    def copy(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self._change(value) if self._has_rows(value) else value
        if hasattr(type(value), "iloc"):
            return self._pandas(value) if self._has_rows(value) else value
        if type(value) is list and self._has_rows(value) and all(isinstance(x, float | int) for x in value):
            column = np.array(value)
            return value if (changed := self._change(column)) is column else changed.tolist()
        return value if is_by_unit(value, self._n) else super().copy(value)

    def _pandas(self, value: Any) -> Any:
        if value.ndim == 2:
            return value.apply(self._pandas)
        if not isinstance(value.dtype, np.dtype) or value.dtype.kind not in "biuf":
            return value
        return type(value)(self._change(value.to_numpy()), value.index, name=value.name)


class Inputs(NamedTuple):
    """The data of ψ that have so many `rows`: those among its arguments, or those that it closes over."""

    psi: Psi
    rows: int
    closure: bool = False

    def changed(self, change: Change, sparse: Callable[[Any], Any] = lambda matrix: matrix) -> Psi:
        """ψ with `change` applied to each of those arrays and to each column of those frames."""
        psi = self.psi
        if self.closure:
            return psi.with_function(_Changer(change, self.rows)(psi.function), psi.equations)

        def apply(value: Any) -> Any:
            if length(value) is None:
                return _Changer(change, self.rows)(value) if any(map(len, held(value))) else value
            if length(value) != self.rows:
                return value
            if isinstance(value, Table):
                return value.replacing({name: change(value.column(name)) for name in value.columns})
            return change(value) if isinstance(value, np.ndarray) else sparse(value)

        changed = psi.with_data([mapped(apply, value) for value in psi.data])
        changed.n_data = psi.n_data
        return changed


def _likeliest(lengths: list[int], n: int) -> int | None:
    """The length of the data, among those of the arrays that a ψ with `n` rows reaches."""
    longer = Counter(size for size in lengths if size > n)
    return n if n in lengths else max(longer, key=longer.__getitem__, default=None)


def arguments_of(psi: Psi, n: int) -> Inputs | None:
    """The arguments from which ψ's `n` rows come, if there are any."""
    lengths = [array.shape[0] for value in psi.data for array in held(value, n)]
    rows = psi.n_data if psi.n_data in lengths else _likeliest(lengths, n)
    return None if rows is None else Inputs(psi, rows)


class Closure(NamedTuple):
    """What a ψ without data arguments was seen to reach."""

    rows: int | None
    has_nan: bool


def closed_over(psi: Psi, beta: Array, arrangement: Arrangement, expected: Any) -> Closure | None:
    """What a copy of ψ reaches; None unless that copy gives the `expected` rows, and so can stand for ψ."""
    reached: list[Array] = []

    def note(column: Array) -> Array:
        reached.append(column)
        return column

    changer = _Changer(note, arrangement.n, any_length=True)
    copy = psi.with_function(changer(psi.function), psi.equations).with_data([*map(changer, psi.data)])
    try:
        if not agree(expected, copy.matrix(beta, arrangement)):
            return None
    except Exception:  # a copy does not run
        return None
    rows = _likeliest([len(column) for column in reached], arrangement.n)
    return Closure(rows, any(has_nan(column) for column in reached if len(column) == rows))
