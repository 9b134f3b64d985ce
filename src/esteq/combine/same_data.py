"""Whether two fits were made from the same data object, so that their rows pair by position."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.combine.columns import as_series
from esteq.combine.steps import Step
from esteq.data.arrays import NUMERIC, library
from esteq.data.rows import pandas_index
from esteq.errors import InputError


def _objects(step: Step) -> Iterator[tuple[Any, Any]]:
    """Those of its inputs that have its rows, each with its snapshot; and likewise the columns of a dict."""

    step.require_rows()

    def has_rows(value: Any) -> bool:
        shape: Any = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
        return bool(shape) and shape[0] == step.sampled.given.n

    for data, snapshot in step.sampled.inputs:
        columns = [*filter(has_rows, snapshot.values())] if isinstance(snapshot, Mapping) else []
        if columns or has_rows(snapshot):
            yield data, snapshot
            yield from zip(columns, columns, strict=True)


def _is_frame(data: Any) -> bool:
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
    columns = [data[name] for name in data.columns] if _is_frame(data) else [data]
    return [view for view in map(_numbers, columns) if view is not None]


def _varies(data: Any) -> bool:
    """A column of ones may serve any two samples."""
    view = _numbers(data)
    return view is None or bool((view[0] != view[-1]).any() or (view != view[0]).any())


def _share_a_column(first: Any, second: Any) -> bool:
    """pandas makes a new Series each time that a column is asked for, but of the same memory."""
    if _is_frame(first) and _is_frame(second):
        return False
    ours, theirs = _views(first), _views(second)
    return any(
        a.ctypes.data == b.ctypes.data and (a.shape, a.strides) == (b.shape, b.strides) and _varies(a)
        for a in ours
        for b in theirs
    )


def _was_moved(before: Any, after: Any) -> bool:
    """Whether rows were dropped or reordered in place between two snapshots of one object.

    Values may have been edited, as when gaps are filled. A column has moved if it has its old values in a new order.
    """
    if before is after or not (isinstance(before, Mapping | list) or library(before) in ("pandas", "polars")):
        return False
    if (index := pandas_index(before)) is not None and not index.equals(after.index):
        return True
    if isinstance(before, Mapping) or _is_frame(before):
        ours, theirs = (getattr(data, "columns", data) for data in (before, after))
        return any(_was_reordered(before[name], after[name]) for name in ours if name in theirs)
    return _was_reordered(before, after)


def _was_reordered(before: Any, after: Any) -> bool:
    if before is after or _share_a_column(before, after) or np.ndim(before) != 1:
        return False
    old, new = as_series(before, "a column"), as_series(after, "a column")
    if len(old) != len(new):
        return True
    return not old.equals(new) and old.value_counts().to_dict() == new.value_counts().to_dict()


def have_same_data(first: Step, second: Step) -> bool:
    for one, before in _objects(first):
        for other, after in _objects(second):
            if one is other and _was_moved(before, after):
                raise InputError(
                    f"{first.name!r} and {second.name!r} were fitted to one object, but its rows were reordered or "
                    "dropped between the two fits. Pass units='rows' if each row kept its index label, or the name of "
                    "a column that identifies it, or fit both again."
                )
            if (one is other and _varies(before)) or _share_a_column(before, after):
                return True
    return False
