"""Whether two fits were made from the same data object, so that their rows pair by position."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.combine.steps import Step
from esteq.data.arrays import library
from esteq.data.edits import share_a_column, varies, was_moved
from esteq.errors import InputError, listing
from esteq.results.calls import snapshot_of


class _Object(NamedTuple):
    """One of the user's data objects."""

    data: Any
    snapshot: Any  # as it was when it was read
    rows: Array | None = None  # the position in it of each row of a step, unless they are the same


# By the id of each living matrix that was built from a frame: its own snapshot, the frame and the frame's length.
_BUILT: dict[int, tuple[Any, _Object, int]] = {}


def note_built(matrices: Iterable[Any], frame: Any, snapshot: Any, n: int, kept: Array | None) -> None:
    """Remember that these hold the rows `kept` of a frame of n rows, so that fits to them pair with fits to it."""
    source = _Object(frame, snapshot, kept)
    for matrix in matrices:
        _BUILT[id(matrix)] = snapshot_of(matrix) if library(matrix) == "pandas" else None, source, n
        weakref.finalize(matrix, _BUILT.pop, id(matrix), None)


def _objects(step: Step) -> Iterator[_Object]:
    """Those of its inputs that have its rows, and the frames that they were built from."""
    step.require_rows()
    for data, snapshot in step.sampled.inputs:
        for own in _with_columns(_Object(data, snapshot), step.sampled.given.n):
            yield own
            if id(own.data) in _BUILT:
                as_built, source, n = _BUILT[id(own.data)]
                if as_built is None or not was_moved(as_built, own.snapshot):
                    yield from _with_columns(source, n)


def _with_columns(one: _Object, n: int) -> Iterator[_Object]:
    """The object if it has n rows; and likewise the columns of a dict."""

    def has_rows(value: Any) -> bool:
        shape: Any = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
        return bool(shape) and shape[0] == n

    columns = [*filter(has_rows, one.snapshot.values())] if isinstance(one.snapshot, Mapping) else []
    if columns or has_rows(one.snapshot):
        yield one
        yield from (_Object(column, column, one.rows) for column in columns)


def rows_in_same_data(first: Step, second: Step) -> tuple[Array | None, Array | None] | None:
    """The positions of each step's rows in a data object that they share, if they share one."""
    others = list(_objects(second))
    for one, before, ours in _objects(first):
        for other, after, theirs in others:
            if one is other and was_moved(before, after):
                raise InputError(
                    f"{first.name!r} and {second.name!r} were fitted to one object, but its rows were reordered or "
                    "dropped between the two fits. Pass units='rows' if each row kept its index label, or the name of "
                    "a column that identifies it, or fit both again."
                )
            if (one is other and varies(before)) or share_a_column(before, after):
                return ours, theirs
    return None


def _named_columns(step: Step) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for _, data, rows in _objects(step):
        if rows is None and library(data) == "pandas":
            found.update(data.items() if data.ndim == 2 else [(data.name, data)])
    return {name: column for name, column in found.items() if name is not None}


def require_not_renumbered(first: Step, second: Step) -> None:
    """Refuse to pair by label where one sample was evidently numbered again after rows were dropped.

    Both are then numbered from 0, and of the columns that they share, none has the same values in the same rows.
    """
    import pandas as pd

    given = first.sampled.given, second.sampled.given
    if given[0].n == given[1].n or not all(pd.RangeIndex(rows.n).equals(rows.index) for rows in given):
        return
    ours, theirs, n = _named_columns(first), _named_columns(second), min(rows.n for rows in given)
    differ = []
    for name in (name for name in ours if name in theirs):
        one, other = ours[name].iloc[:n], theirs[name].iloc[:n]
        both = one.notna() & other.notna()
        one, other = one[both].to_numpy(object), other[both].to_numpy(object)
        if not np.array_equal(one, other):
            differ.append(name)
        elif len(one) and not np.array_equal(one[1:], one[:-1]):  # a constant would agree in any order
            return
    if differ:
        raise InputError(
            f"{first.name!r} and {second.name!r} are both numbered from 0, but their rows of one number differ in "
            f"{listing(differ)}, so they are not the same units, as after reset_index. Keep the original index, or "
            "pass units= the name of a column that identifies them, or a dict of labels."
        )
