"""Columns from Dask, and any in memory beside them, cut at the same rows."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import dask
import numpy as np

from esteq.errors import EsteqError, InputError
from esteq.inputs.allocator import reusing_memory
from esteq.inputs.arrays import from_library, is_sparse, library
from esteq.inputs.jobs import Job, StaysHome
from esteq.inputs.lazy import is_lazy
from esteq.inputs.tasks import Failure, add_up

Piece = dict[Any, Any]  # one partition of each column, in memory


class _Uneven(Exception):
    """The columns of one partition differ in length."""


def row_count(value: Any) -> int | None:
    """The number of rows of a value in memory, if it has rows."""
    if isinstance(value, list | tuple | range):
        return len(value)
    shape = getattr(value, "shape", None) or ((len(value),) if library(value) == "pyarrow" else ())
    return shape[0] if shape else None


def take(value: Any, rows: Any) -> Any:
    """Some rows of an array or a pandas object, by position."""
    if is_sparse(value):
        return value.tocsr()[rows]
    return value.iloc[rows] if library(value) == "pandas" else value[rows]


def join(*values: Any) -> Any:
    """Pieces of one column, end to end. Categories that differ between pieces are sorted."""
    values = tuple(value for value in values if value.shape[0]) or values[:1]
    if len(values) == 1:
        return values[0]
    if library(values[0]) == "pandas":
        from dask.dataframe.dispatch import concat

        joined = concat(list(values), uniform=True, ignore_order=True)
        for name in joined.select_dtypes("category") if joined.ndim == 2 else ():
            levels = joined[name].cat.categories
            if not all(levels.equals(value[name].cat.categories) for value in values):
                joined[name] = joined[name].cat.reorder_categories(levels.sort_values())
        return joined
    if is_sparse(values[0]):
        from scipy.sparse import vstack

        return vstack(values, format="csr")
    return (np.ma if any(map(np.ma.isMaskedArray, values)) else np).concatenate(values)


class _Column:
    """One column as delayed pieces, and their lengths once those are known."""

    def __init__(self, value: Any) -> None:
        self.lengths: list[int] | None = None
        self.held = None
        if not is_lazy(value):
            self.held = _sliceable(value)
            self.pieces, self.lengths = [self.held], [self.held.shape[0]]
        elif hasattr(value, "chunks"):
            whole = value.rechunk(dict.fromkeys(range(1, value.ndim), -1)) if value.ndim > 1 else value
            self.pieces = whole.to_delayed().ravel().tolist()
            self.lengths = None if np.isnan(value.shape[0]) else list(value.chunks[0])
        else:
            # Dask would merge the files behind a narrow selection, so that columns no longer lined up.
            with dask.config.set({"optimization.tune.active": False}):
                self.pieces = value.to_delayed()

    def cut(self, lengths: list[int]) -> None:
        assert self.lengths is not None
        spans = list(pairwise(accumulate(lengths, initial=0)))
        if self.held is not None:
            self.pieces = [dask.delayed(take(self.held, slice(*span)), traverse=False) for span in spans]
        elif self.lengths != lengths:
            self.pieces = [self._between(*span) for span in spans]
        self.lengths = lengths

    def _between(self, start: int, stop: int) -> Any:
        assert self.lengths is not None
        parts = [
            dask.delayed(take)(piece, slice(max(start - first, 0), stop - first))
            for piece, (first, last) in zip(
                self.pieces, pairwise(accumulate(self.lengths, initial=0)), strict=True
            )
            if max(first, start) < min(last, stop)
        ]
        return dask.delayed(join)(*parts or [dask.delayed(take)(self.pieces[0], slice(0, 0))])


def _sliceable(value: Any) -> Any:
    if isinstance(value, np.ndarray) or is_sparse(value) or hasattr(value, "iloc"):
        return value
    if isinstance(value, list | tuple) and any(isinstance(item, str) for item in value):
        return np.array(value, object)
    wrapped = from_library(value)
    return np.asarray(value) if wrapped is None else wrapped.to_pandas()


class Partitions(StaysHome):
    """Columns by name, with the rows of the widest lazy one's partitions. Counts the passes over them.

    Frames do not know their lengths. Those with equally many partitions are taken to line up, and are
    counted and cut afresh only if a pass finds that they do not.
    """

    def __init__(self, columns: Mapping[Any, Any], names: Mapping[Any, str] | None = None) -> None:
        self._columns = {key: _Column(value) for key, value in columns.items()}
        self._names = {key: str(key) for key in columns} | dict(names or {})
        widths = {key: _width(value) for key, value in columns.items() if is_lazy(value)}
        self._lead = self._columns[max(widths, key=widths.__getitem__)]
        self.width, self.passes = sum(widths.values()), 0
        distributed = sys.modules.get("distributed")
        self.persisted = bool(distributed and all(distributed.futures_of(columns[key]) for key in widths))

    def __len__(self) -> int:
        return len(self._lead.pieces)

    @property
    def lengths(self) -> list[int] | None:
        return self._lead.lengths

    def note_lengths(self, lengths: list[int]) -> None:
        """Keep what a pass has found of every column."""
        for column in self._columns.values():
            column.lengths = lengths

    def rows(self) -> int:
        """The number of rows, at the cost of a pass if it is not known."""
        self._count(self._columns)
        return sum(self.lengths or ())

    def include(self, key: Any, value: Any, name: str) -> None:
        self._columns[key], self._names[key] = _Column(value), name

    def _count(self, columns: Mapping[Any, _Column]) -> None:
        unknown = [column for column in columns.values() if column.lengths is None]
        if unknown:
            self.passes += 1
            tasks = [dask.delayed(_length)(piece) for column in unknown for piece in column.pieces]
            found = iter(add_up(tasks, operator.add, f"Pass {self.passes}"))
            for column in unknown:
                column.lengths = [next(found) for _ in column.pieces]

    def _align(self, columns: Mapping[Any, _Column], *, trusting: bool) -> None:
        known = {tuple(column.lengths) for column in columns.values() if column.lengths is not None}
        lazy = [column for column in columns.values() if column.held is None]
        alike = len(known) <= 1 and all(len(column.pieces) == len(self) for column in lazy)
        if not (trusting and alike and (len(lazy) == len(columns) or len(self) == 1)):
            self._count(columns)
        if (lengths := self.lengths) is None:
            return
        for key, column in columns.items():
            if column.lengths is None:
                continue
            if sum(column.lengths) != sum(lengths):
                lead = next(name for name, other in columns.items() if other is self._lead)
                raise InputError(
                    f"The data have unequal lengths: {self._names.get(key, key)} has {sum(column.lengths):,} "
                    f"rows and {self._names[lead]} has {sum(lengths):,}. Pass the same rows of each."
                )
            if column.lengths != lengths:
                column.cut(lengths)

    def _tasks(self, run: Callable[..., Any], f: Any, columns: Mapping[Any, _Column]) -> list[Any]:
        keys, lengths = list(columns), self.lengths
        job = dask.delayed(Job(lambda *task: run(f, keys, lengths, *task)), traverse=False)
        call = dask.delayed(operator.call, name="esteq-partition", pure=False)
        pieces = zip(*(column.pieces for column in columns.values()), strict=True)
        return [call(job, number, *values) for number, values in enumerate(pieces)]

    def add(
        self,
        f: Callable[[int, Piece], Any],
        add: Callable[[Any, Any], Any],
        beside: Mapping[str, Any] | None = None,
    ) -> Any:
        """One pass: the sum of `f(number, piece)` over the partitions that have rows.

        The columns `beside` are in the pieces for this pass alone, under the keys `("beside", name)`.
        """
        others = {("beside", name): _Column(value) for name, value in (beside or {}).items()}
        self._names.update({key: key[1] for key in others})
        columns: dict[Any, _Column] = {**self._columns, **others}
        for trusting in (True, False):
            self._align(columns, trusting=trusting)
            self.passes += 1
            try:
                return add_up(self._tasks(_caught, f, columns), add, f"Pass {self.passes}")
            except _Uneven:
                continue
        raise _changed()

    def stack(
        self, f: Callable[[int, Piece], Any], lengths: Sequence[int] | None, shape: tuple[int, ...]
    ) -> Any:
        """A Dask array of floats whose chunks are `f(number, piece)`, by default as long as the pieces."""
        import dask.array

        self._align(self._columns, trusting=len(self._columns) == 1 or lengths is not None)
        sizes: Sequence[Any] = lengths or self.lengths or [np.nan] * len(self)
        tasks = zip(self._tasks(partial(_chunk, shape), f, self._columns), sizes, strict=True)
        return dask.array.concatenate([dask.array.from_delayed(t, (n, *shape), float) for t, n in tasks if n])


def _width(value: Any) -> int:
    return len(value.columns) if hasattr(type(value), "columns") else int(np.prod(_trailing(value)))


def _trailing(value: Any) -> tuple[int, ...]:
    return value.shape[1:] if hasattr(value, "chunks") else ()


def _length(piece: Any) -> list[int]:
    return [piece.shape[0]]


def _changed() -> InputError:
    return InputError(
        "The partitions changed length between two passes over the data. Do not rewrite the files during a "
        "fit, and call .persist() on data that are sampled or shuffled at random."
    )


def _run(f: Any, keys: list[Any], lengths: list[int] | None, number: int, *values: Any) -> Any:
    found = {value.shape[0] for value in values}
    if len(found) > 1 or (lengths is not None and found != {lengths[number]}):
        raise _Uneven
    with reusing_memory():
        return f(number, dict(zip(keys, values, strict=True))) if found != {0} else None


def _chunk(shape: tuple[int, ...], *task: Any) -> Any:
    try:
        rows = _run(*task)
    except _Uneven:
        raise _changed() from None
    return np.empty((0, *shape)) if rows is None else rows


def _caught(f: Any, keys: list[Any], lengths: list[int] | None, number: int, *values: Any) -> Any:
    try:
        return _run(f, keys, lengths, number, *values)
    except _Uneven as error:
        return Failure(error)
    except EsteqError as error:
        return Failure(in_partition(error, number))


def in_partition(error: EsteqError, number: int) -> EsteqError:
    """The error, saying which partition its row numbers belong to."""
    error.args = (f"In partition {number}: {error.args[0]}", *error.args[1:])
    return error
