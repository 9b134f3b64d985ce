"""ψ on data that have been changed, which shows what it does with them."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array, Shape
from esteq.compiler.passes import Change
from esteq.compiler.plain.agreement import agree
from esteq.compiler.plain.arguments import SHORTEST_LIST, held, is_by_unit, length, mapped
from esteq.compiler.plain.copying import Copier
from esteq.compiler.plain.psi import Psi
from esteq.compiler.plain.returns import Arrangement
from esteq.data.arrays import Table, as_data, is_sparse, library
from esteq.data.native import origin_of, own, stand_in
from esteq.linalg.matrices import dense

_DEEPEST_CALL = 2  # functions inside functions
_NO_DATA = ModuleType, np.ufunc, str, float, int
_GLIMPSE = 2000  # rows
_EVEN = 1e-6  # relative; gaps that differ by less are equal, even in single precision


def glimpse(column: Array) -> Array:
    """Enough rows to tell what kind of values a column has."""
    return column[:: 1 + len(column) // _GLIMPSE]


def is_continuous(column: Array, axis: int | None = 0) -> Any:
    """Whether a column, or each column of a matrix, has fractions. One without may hold labels."""
    if column.dtype.kind != "f":
        return np.False_
    some = glimpse(column)
    return np.logical_or.reduce(some > np.floor(some), axis)


def is_grid(column: Array) -> bool:
    """Whether the values come in order, or all equally often, at gaps that change smoothly."""
    values, counts = np.unique(column.astype(float), return_counts=True)
    in_order = counts[0] > 1 or any(np.array_equal(column, values[::step]) for step in (1, -1))
    if len(values) < 3 or np.ptp(counts) or not in_order:
        return False
    growth = np.diff(values, 2)
    turns = np.diff(growth[abs(growth) > _EVEN * np.diff(values)[1:]] > 0)
    return bool(turns.sum() <= 1)


def has_nan(column: Array) -> bool:
    return column.dtype.kind == "f" and bool(np.isnan(column.min(initial=0)))


class _Changer(Copier):
    """Copies a function or an object, with `change` applied to each column that it reaches."""

    def __init__(
        self, change: Change, n: int, rows: Array | None = None, *, any_length: bool = False
    ) -> None:
        super().__init__()
        self._change, self._n, self._rows, self._any_length = change, n, rows, any_length

    def _has_rows(self, value: Any) -> bool:
        return getattr(value, "ndim", 1) > 0 and (self._any_length or len(value) == self._n)

    def copy(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self._change(value) if self._has_rows(value) else _across(value, self._n, self._change)
        if hasattr(type(value), "iloc"):
            return self._pandas(value) if self._has_rows(value) else value
        if library(value) == "polars" and hasattr(value, "shape"):
            return self._polars(value) if self._has_rows(value) else value
        if is_sparse(value):
            return _sparse(value, self._change, self._rows) if value.shape[0] == self._n else value
        if type(value) is list and self._has_rows(value) and all(isinstance(x, float | int) for x in value):
            column = np.array(value)
            return value if (changed := self._change(column)) is column else changed.tolist()
        if not is_by_unit(value, self._n):
            return super().copy(value)
        if self._rows is None:
            return value
        items = list(value.values() if isinstance(value, dict) else value)
        picked = [items[row] for row in self._rows]
        return dict(zip(value, picked, strict=False)) if isinstance(value, dict) else picked

    def _pandas(self, value: Any) -> Any:
        if value.ndim == 2:
            return value.apply(self._pandas)
        values = as_data(value)
        if (changed := self._change(values)) is values:
            return value
        index = value.index if len(changed) == len(value) else value.index[self._rows]
        return own(stand_in(changed, origin_of(value).with_rows(index)))

    def _polars(self, value: Any) -> Any:
        if len(value.shape) == 2:
            return type(value)([self._polars(column) for column in value])
        values = as_data(value)
        return (
            value if (changed := self._change(values)) is values else own(stand_in(changed, origin_of(value)))
        )


def is_transposed(value: Any, n: int) -> bool:
    """Whether an array has its `n` units along a later axis, as X.T and a tuple of columns do."""
    return isinstance(value, np.ndarray) and n in value.shape and len(value) != n


def _across(value: Any, n: int, change: Change) -> Any:
    """`change` for such an array. Any other value stays as it is."""
    if not is_transposed(value, n):
        return value
    by_row = np.moveaxis(value, axis := value.shape.index(n), 0)
    return value if (changed := change(by_row)) is by_row else np.moveaxis(changed, 0, axis)


def _sparse(matrix: Any, change: Change, rows: Array | None) -> Any:
    """A sparse matrix with other rows, or with its rows rescaled as `change` does a column of measurements."""
    if rows is not None:
        return matrix.tocsr()[rows]
    column = 1.5 + np.cos(np.arange(matrix.shape[0]) ** 2) / 2
    changed = np.asarray(change(column))
    return matrix if changed is column else matrix.multiply((changed / column)[:, None]).tocsr()


class Inputs(NamedTuple):
    """The data of ψ that have so many `rows`: those among its arguments, or those that it closes over."""

    psi: Psi
    rows: int
    closure: bool = False

    def changed(self, change: Change, rows: Array | None = None) -> Psi:
        """ψ with `change` applied to each of those arrays and to each column of those frames.

        Where the change picks `rows`, they are picked from sparse matrices and lists of units too.
        """
        psi = self.psi
        if self.closure:
            return psi.with_function(_Changer(change, self.rows, rows)(psi.function), psi.equations)

        def apply(value: Any) -> Any:
            if length(value) is None:
                return (
                    _Changer(change, self.rows, rows)(value)
                    if any(x.shape[0] for x in held(value))
                    else value
                )
            if length(value) != self.rows:
                return _across(value, self.rows, change)
            if isinstance(value, Table) and rows is not None and len(rows) != self.rows:
                return value.take(rows)
            if isinstance(value, Table):
                return value.replacing({name: change(value.column(name)) for name in value.columns})
            return change(value) if isinstance(value, np.ndarray) else _sparse(value, change, rows)

        changed = psi.with_data([mapped(apply, value) for value in psi.data])
        changed.n_data = len(rows) if rows is not None and psi.n_data == self.rows else psi.n_data
        return changed

    def scores(self, arrangement: Arrangement, beta: Array, change: Change) -> Array:
        """The (n, q) array of ψ on changed data. ψ may fill the same array again."""
        return dense(self.changed(change).matrix(beta, arrangement))

    def only(self, rows: Array) -> Psi:
        """ψ on some of the rows."""
        return self.changed(lambda column: column[rows], rows)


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


def _named_by(function: Any) -> list[Any]:
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, MethodType):
        return [function.__func__, function.__self__]
    if not isinstance(function, FunctionType):
        return [function]
    named = [*map(function.__globals__.get, function.__code__.co_names), *(function.__defaults__ or ())]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            named.append(cell.cell_contents)
    return named


def closed_over_values(function: Any, depth: int = _DEEPEST_CALL) -> list[Any]:
    """The arrays, frames and long lists that a function names in its closure, defaults and globals."""
    found = []
    for value in _named_by(getattr(function, "__wrapped__", function)):
        if value is None or isinstance(value, _NO_DATA):
            continue
        if isinstance(value, (FunctionType, partial)):
            found += closed_over_values(value, depth - 1) if depth else []
        elif isinstance(getattr(value, "shape", None), tuple):
            found.append(value)
        else:
            is_long = isinstance(value, (list, tuple, dict)) and len(value) >= SHORTEST_LIST
            if is_long:
                found.append(value)
            if not (is_long and type(value) is list and isinstance(value[0], (float, int))):
                found += held(value)
    return found


def shapes_of(values: list[Any]) -> list[Shape]:
    return [x.shape if hasattr(x, "shape") else (len(x),) for x in values]
