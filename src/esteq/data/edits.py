"""What the user has done to a data object since it was read: whether its rows have moved, or a column has changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.arrays import NUMERIC, as_vector, library
from esteq.data.rows import pandas_index
from esteq.errors import InputError

_GLIMPSED = 256  # rows; a shuffle leaves so many as they were only in a column that is nearly constant
_SAME_VALUE = 1e-9  # relative; what scaling a column and scaling it back may leave


class Glimpse(NamedTuple):
    """A copy of some rows of an array. A reordering in place shows in them, though it changes no sum."""

    array: Array
    rows: Array

    @classmethod
    def of(cls, array: Array) -> Glimpse:
        return cls(array, array[:: len(array) // _GLIMPSED + 1].copy())

    def is_reordered(self) -> bool:
        """Whether every column that varies has changed. Any other edit that matters changes Σψ."""
        before, after = (rows.reshape(len(rows), -1) for rows in (self.rows, self.of(self.array).rows))
        if before.tobytes() == after.tobytes():
            return False
        differs = np.asarray(~np.isclose(before, after, _SAME_VALUE, 0, equal_nan=True).all(axis=0))
        return bool(differs.any() and differs[(before != before[0]).any(axis=0)].all())


def as_series(values: Any, what: str) -> Any:
    """Any library's column in pandas, with its type, numbered from 0."""
    import pandas as pd

    if library(values) in ("polars", "pyarrow"):
        from esteq.data.formula.frame import Frame

        values = Frame({"x": values})["x"]
    elif isinstance(values, pd.MultiIndex):
        values = values.to_flat_index()
    elif isinstance(values, np.ndarray):
        values = as_vector(values, what)
    if np.ndim(values) != 1 and not isinstance(values, list | tuple):
        raise InputError(f"{what} must be one column, with a label for each row.")
    return pd.Series(values, copy=False).reset_index(drop=True)


def is_frame(data: Any) -> bool:
    return library(data) in ("pandas", "polars") and len(data.shape) == 2


def _numbers(column: Any) -> Array | None:
    """The memory that a column of numbers has its values in."""
    if library(column) in ("pandas", "polars") and len(column.shape) == 1:
        is_plain = isinstance(column.dtype, np.dtype) or (
            library(column) == "polars" and column.dtype.is_numeric()
        )
        column = column.to_numpy() if is_plain else None
    return column if isinstance(column, np.ndarray) and column.dtype.kind in NUMERIC else None


def _views(data: Any) -> list[Array]:
    columns = [data[name] for name in data.columns] if is_frame(data) else [data]
    return [view for view in map(_numbers, columns) if view is not None]


def varies(data: Any) -> bool:
    """A column of ones may serve any two samples."""
    view = _numbers(data)
    return view is None or bool((view[0] != view[-1]).any() or (view != view[0]).any())


def share_a_column(first: Any, second: Any) -> bool:
    """pandas makes a new Series each time that a column is asked for, but of the same memory."""
    if is_frame(first) and is_frame(second):
        return False
    ours, theirs = _views(first), _views(second)
    return any(
        a.ctypes.data == b.ctypes.data and (a.shape, a.strides) == (b.shape, b.strides) and varies(a)
        for a in ours
        for b in theirs
    )


def was_moved(before: Any, after: Any) -> bool:
    """Whether rows were dropped or reordered in place between two snapshots of one object.

    Values may have been edited, as when gaps are filled. A column has moved if it has its old values in a new order.
    """
    if before is after or not (isinstance(before, Mapping | list) or library(before) in ("pandas", "polars")):
        return False
    if (index := pandas_index(before)) is not None and not index.equals(after.index):
        return True
    if isinstance(before, Mapping) or is_frame(before):
        return any(_was_reordered(before[name], after[name]) for name in _shared_names(before, after))
    return _was_reordered(before, after)


def _was_reordered(before: Any, after: Any) -> bool:
    if before is after or share_a_column(before, after) or np.ndim(before) != 1:
        return False
    old, new = as_series(before, "a column"), as_series(after, "a column")
    if len(old) != len(new):
        return True
    return not old.equals(new) and old.value_counts().to_dict() == new.value_counts().to_dict()


def is_same_column(before: Any, after: Any) -> bool:
    if before is after or share_a_column(before, after):
        return True
    old, new = as_series(before, "a column"), as_series(after, "a column")
    return bool(old.equals(new) or (old.dtype != new.dtype and old.astype(object).equals(new.astype(object))))


def column_names(frame: Any) -> Any:
    return frame if isinstance(frame, Mapping) else frame.columns


def _shared_names(before: Any, after: Any) -> list[Any]:
    theirs = column_names(after)
    return [name for name in column_names(before) if name in theirs]


def were_all_moved(before: Any, after: Any) -> bool:
    """`was_moved` for a frame or a dict, where to shuffle one column among several does not count."""
    names = _shared_names(before, after)
    if any(before[name] is after[name] or share_a_column(before[name], after[name]) for name in names):
        return False
    if (index := pandas_index(before)) is not None and not index.equals(after.index):
        return True
    return sum(_was_reordered(before[name], after[name]) for name in names) >= min(2, len(names) or 1)
