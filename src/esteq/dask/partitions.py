"""Passes over columns from Dask, and any in memory beside them, cut at the same rows."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import dask
import numpy as np

from esteq._packing import StaysHome
from esteq.dask.jobs import Job
from esteq.dask.pieces import SHUFFLED, Column, pieces_of, shuffles
from esteq.dask.tasks import Failure, add_up
from esteq.data.lazy import is_lazy, require_needed_pass
from esteq.errors import EsteqError, InputError
from esteq.system.allocator import reusing_memory

Piece = dict[Any, Any]  # one partition of each column, in memory
Pieces = dict[Column, list[Any]]


class Partitions(StaysHome):
    """Columns by name, with the rows of the widest lazy one's partitions. Counts the passes over them.

    Frames do not know their lengths. Those with equally many partitions are taken to line up, and are
    counted and cut afresh only if a pass finds that they do not.
    """

    def __init__(self, columns: Mapping[Any, Any], names: Mapping[Any, str] | None = None) -> None:
        self._columns = {key: Column(value, (names or {}).get(key, key)) for key, value in columns.items()}
        lazy = [column for column in self._columns.values() if is_lazy(column.value)]
        self._lead = max(lazy, key=lambda column: column.width)
        self.width, self.passes = sum(column.width for column in lazy), 0
        distributed = sys.modules.get("distributed")
        self.persisted = bool(distributed and all(distributed.futures_of(column.value) for column in lazy))

    @cached_property
    def _pieces(self) -> Pieces:
        return pieces_of(list(self._columns.values()))

    def __len__(self) -> int:
        return len(self._pieces[self._lead])

    @property
    def lengths(self) -> list[int] | None:
        return self._lead.lengths

    def note_lengths(self, lengths: list[int]) -> None:
        """Keep what a pass has found of the columns that it took to line up."""
        for column in self._columns.values():
            column.lengths = column.lengths or lengths

    def rows(self) -> int:
        """The number of rows, at the cost of a pass if it is not known."""
        if self.lengths is None:
            self._count(self._pieces)
        return sum(self.lengths or ())

    def include(self, key: Any, value: Any, name: str) -> None:
        self._columns[key] = Column(value, name)
        self.__dict__.pop("_pieces", None)

    def add(self, f: Callable[[int, Piece], Any], beside: Mapping[str, Any] | None = None) -> Any:
        """One pass: the sum of `f(number, piece)` over the partitions that have rows.

        The columns `beside` are in the pieces for this pass alone, under the keys `("beside", name)`.
        """
        columns = self._columns | {("beside", name): Column(x, name) for name, x in (beside or {}).items()}
        pieces = pieces_of(list(columns.values())) if beside else self._pieces
        try:
            return self._pass(self._tasks(_caught, f, columns, pieces))
        except _Uneven:
            self._count(pieces)
            return self._pass(self._tasks(_caught, f, columns, pieces))

    def stack(
        self, f: Callable[[int, Piece], Any], lengths: Sequence[int] | None, shape: tuple[int, ...]
    ) -> Any:
        """A Dask array of floats whose chunks are `f(number, piece)`, by default as long as the pieces."""
        import dask.array as da

        if shuffles(self._pieces[self._lead][:1]):
            raise InputError(
                f"A value for each row could not be matched to its row: {SHUFFLED}. Call .persist() on the "
                "frame that results, or write it with .to_parquet(), and use that."
            )
        if len(self._columns) > 1:
            self._count(self._pieces)  # a lazy task has no second chance to line them up
        tasks = self._tasks(partial(_chunk, shape), f, self._columns, self._pieces)
        sizes: Sequence[Any] = lengths or self.lengths or [np.nan] * len(self)
        chunks = [
            da.from_delayed(task, (n, *shape), float) for task, n in zip(tasks, sizes, strict=True) if n
        ]
        return da.concatenate(chunks or [np.empty((0, *shape))])

    def _pass(self, tasks: list[Any]) -> Any:
        require_needed_pass()
        self.passes += 1
        return add_up(tasks, f"Pass {self.passes}")

    def _count(self, pieces: Pieces) -> None:
        if unknown := [column for column in pieces if column.lengths is None]:
            tasks = [dask.delayed(_length)(piece) for column in unknown for piece in pieces[column]]
            found = iter(self._pass(tasks))
            for column in unknown:
                column.lengths = [next(found) for _ in pieces[column]]

    def _lined_up(self, column: Column, pieces: Pieces) -> list[Any]:
        own, lead = pieces[column], self._lead
        if column.lengths is not None and len(own) != len(column.lengths):
            raise _Uneven
        if column.lengths is None or lead.lengths is None or column.lengths == lead.lengths:
            return own
        if sum(column.lengths) != sum(lead.lengths):
            raise InputError(
                f"The data have unequal lengths: {column.name} has {sum(column.lengths):,} rows and "
                f"{lead.name} has {sum(lead.lengths):,}. Pass the same rows of each."
            )
        return column.cut(own, lead.lengths)

    def _tasks(
        self, run: Callable[..., Any], f: Any, columns: dict[Any, Column], pieces: Pieces
    ) -> list[Any]:
        unsure = [column for column in pieces if None in (column.lengths, self.lengths)]
        if any(len(pieces[column]) != len(self) for column in unsure):
            self._count(pieces)
        keys, lengths = list(columns), self.lengths
        job = dask.delayed(Job(lambda *task: run(f, keys, lengths, *task)), traverse=False)
        call = dask.delayed(operator.call, name="esteq-partition", pure=False)
        partitions = zip(*(self._lined_up(column, pieces) for column in columns.values()), strict=True)
        return [call(job, number, *values) for number, values in enumerate(partitions)]


class _Uneven(InputError):
    """The columns of one partition differ in length, from one another or from an earlier pass."""

    def __str__(self) -> str:
        return (
            "The partitions changed length between two passes over the data. Do not rewrite the files "
            "while they are in use, and call .persist() on data that are drawn at random."
        )


def _length(piece: Any) -> list[int]:
    return [piece.shape[0]]


def _run(f: Any, keys: list[Any], lengths: list[int] | None, number: int, *values: Any) -> Any:
    found = {value.shape[0] for value in values}
    if len(found) > 1 or (lengths is not None and found != {lengths[number]}):
        raise _Uneven
    try:
        with reusing_memory():
            return f(number, dict(zip(keys, values, strict=True))) if found != {0} else None
    except EsteqError as error:
        error.args = (f"In partition {number}: {error.args[0]}", *error.args[1:])
        raise


def _chunk(shape: tuple[int, ...], *task: Any) -> Any:
    rows = _run(*task)
    return np.empty((0, *shape)) if rows is None else rows


def _caught(*task: Any) -> Any:
    try:
        return _run(*task)
    except EsteqError as error:
        return Failure(error)
