"""Whether two fits were made from the same data object, so that their rows pair by position."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.combine.steps import Step
from esteq.data.arrays import NUMERIC, library
from esteq.errors import InputError


def _objects(step: Step) -> Iterator[tuple[Any, Any]]:
    """Those of its inputs that have its rows, each with its snapshot. A dict stands for its columns."""
    n = step.sampled.given.n
    for data, snapshot in step.sampled.inputs:
        is_dict = isinstance(data, Mapping)
        for one, was in [(value, value) for value in snapshot.values()] if is_dict else [(data, snapshot)]:
            if (
                len(was) if isinstance(was, list | tuple) else next(iter(getattr(was, "shape", ())), None)
            ) == n:
                yield one, was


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
    """Whether the rows of a pandas object or a list were dropped or reordered in place between two snapshots."""
    if isinstance(before, list):
        return bool(before != after)
    if library(before) != "pandas" or not hasattr(before, "index") or before is after:
        return False
    if not before.index.equals(after.index):
        return True
    shared = before.columns.intersection(after.columns) if _is_frame(before) else None
    for old, new in [(before, after)] if shared is None else ((before[name], after[name]) for name in shared):
        if not (_share_a_column(old, new) or old.equals(new)):  # as when gaps were filled, which moves no row
            counts = [column.value_counts(dropna=False).to_dict() for column in (old.dropna(), new.dropna())]
            if counts[0] == counts[1]:
                return True
    return False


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
