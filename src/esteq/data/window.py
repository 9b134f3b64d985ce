"""Stand-ins for a column whose rows are not all in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from esteq._types import Array
from esteq.data.lazy import NeedsAllRows


class _AbsentAttribute(NeedsAllRows, AttributeError):
    """It is an AttributeError so that `hasattr` answers."""


_NEEDS_ALL_ROWS = (
    "This needs all the rows at once, and the data are in Dask partitions. If they fit in memory, "
    "call .compute() on them and fit again."
)


def needs_all_rows(*_: Any, **__: Any) -> NoReturn:
    raise NeedsAllRows(_NEEDS_ALL_ROWS)


class Absent(NDArrayOperatorsMixin):
    """An array of which only the shape is known. Any use of its values is refused."""

    __array__ = __array_ufunc__ = __getitem__ = __iter__ = needs_all_rows

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def __getattr__(self, name: str) -> NoReturn:
        raise _AbsentAttribute(_NEEDS_ALL_ROWS)


class Window:
    """An array of `n` rows, of which only `values` are at hand: those from row `start` on.

    ψ is recorded on windows, so it sees the shapes of the whole data, and the record can read nothing but
    these rows.
    """

    __array__ = __bool__ = __iter__ = needs_all_rows

    def __init__(self, values: Any, n: int, start: int = 0) -> None:
        self.values, self.start = values, start
        self.shape, self.dtype, self.ndim = (n, *values.shape[1:]), values.dtype, values.ndim
        self.size = math.prod(self.shape)

    def __getitem__(self, rows: slice | Array) -> Any:
        if isinstance(rows, slice):
            return self.values[rows.start - self.start : rows.stop - self.start]
        return self.values[rows - self.start] if isinstance(rows, np.ndarray) else needs_all_rows()

    def min(self) -> Any:
        """Of the rows at hand, to tell whether they hold a NaN."""
        return self.values.min()


class FrameWindow:
    """The same for a `Table`."""

    def __init__(self, table: Any, n: int, start: int = 0) -> None:
        self._table, self._place = table, (n, start)
        self.columns, self.shape = table.columns, (n, table.shape[1])

    @property
    def matrix(self) -> Window:
        return Window(self._table.matrix, *self._place)

    @property
    def text_columns(self) -> list[str]:
        return self._table.text_columns

    def column(self, name: str) -> Window:
        return Window(self._table.column(name), *self._place)

    def select(self, names: Sequence[str]) -> FrameWindow:
        return FrameWindow(self._table.select(names), *self._place)
