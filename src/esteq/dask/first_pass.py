"""The first pass over partitioned data: count the rows, check the weights and draw a sample."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from esteq._packing import StaysHome
from esteq._types import Array
from esteq.dask.partitions import Partitions, Piece
from esteq.dask.pieces import join, take
from esteq.data.arrays import NUMERIC
from esteq.data.base import Data
from esteq.data.rows import spread_rows
from esteq.errors import InputError, listing

SAMPLE_ROWS = 100_000
_SAMPLE_ENTRIES = 2**23  # 64 MB of floats, which limits the sample of wide data
_RARE = 400  # rows added for a column that would otherwise be constant in the sample


@dataclass(frozen=True, eq=False, kw_only=True)
class Part(Data):
    """The rows of ψ in one partition."""

    arguments: Mapping[Any, Any] = field(default_factory=dict)  # those of ψ that have rows
    number: int = 0  # of the partition
    start: int = 0  # the position of its first row among all the rows of ψ
    source: Any = None  # what a model made of the partition
    # What a formula did with it:
    complete: Array | None = None  # where these rows are in the partition, if it dropped others
    dropped: int = 0  # how many
    gaps: Mapping[str, int] = field(default_factory=dict)  # the missing values that made it drop them
    required: Array | None = None  # rows that the sample must have, such as one of each category
    learnt: Any = None  # the centres and scales that it found

    codes: tuple[Array, ...] = ()  # each row's level of each absorbed factor

    def bind(self, equations: Any) -> Any:
        if equations.name == "profiled":
            return equations.on_part(self)
        return equations.on(self.arguments, self.rows, self.start)

    @property
    def stored(self) -> int:
        return self.rows.n + self.dropped

    def in_piece(self, rows: Array) -> Array:
        """Where some of these rows are in the partition."""
        return rows if self.complete is None else self.complete[rows]


@dataclass(frozen=True, eq=False)
class Drawn(StaysHome):
    """The sample, in the form of a partition."""

    piece: Piece
    weights: Array  # of mean 1, which undo the unequal chances of its rows


@dataclass(frozen=True, eq=False)
class Summary:
    """What is known of all the rows together."""

    lengths: list[int]  # the rows of ψ in each partition
    stored: int  # the rows before a formula dropped any
    size: int  # the rows that count
    nobs: int
    mass: float  # the sum of weights times freq
    has_sampling_weights: bool
    gaps: dict[str, int]
    sample: Drawn
    learnt: list[tuple[int, Any]]  # for each partition with rows, their number and `Part.learnt`

    @property
    def n(self) -> int:
        return sum(self.lengths)


def _unlike(piece: Piece, drawn: Array, counted: Array, most: int) -> Iterator[Array]:
    """For each column of numbers that is constant in the rows `drawn`, some rows where it differs."""
    for value in piece.values():
        if hasattr(value, "iloc"):
            columns = [value] if value.ndim == 1 else [column for _, column in value.items()]
            columns = [c.to_numpy() for c in columns if isinstance(c.dtype, np.dtype)]
        else:
            columns = list(value.reshape(len(value), -1).T) if isinstance(value, np.ndarray) else []
        for column in columns:
            if column.dtype.kind in NUMERIC and (column[drawn] == (usual := column[drawn[0]])).all():
                differs = column != usual
                if differs.any():
                    yield counted[differs[counted]][:most]


def _draw(piece: Piece, part: Part, quota: int, rare: int) -> tuple[Piece, Array]:
    """A partition's share of the sample, and how many rows each of those stands for."""
    counted = part.in_piece(part.counted)
    if quota >= len(counted):
        rows, stands_for = counted, np.ones(len(counted))
    else:
        usual = counted[spread_rows(len(counted), quota)]
        required = usual[:0] if part.required is None else part.in_piece(part.required)
        extra = np.setdiff1d(np.concatenate([required, *_unlike(piece, usual, counted, rare)]), usual)
        rows, stands_for = np.append(usual, extra), np.repeat([len(counted) / quota, 1], [quota, len(extra)])
    return {key: take(value, rows) for key, value in piece.items()}, stands_for


class _Tally(NamedTuple):
    """Counts that add across partitions."""

    size: int
    nobs: int
    mass: float
    weighted: int  # partitions with sampling weights
    gaps: Counter[str]

    @classmethod
    def of(cls, part: Part) -> _Tally:
        counts = part.counts
        mass = part.nobs if counts is None else counts.sum()
        return cls(part.size, part.nobs, float(mass), part.has_sampling_weights, Counter(part.gaps))


class _Entry(NamedTuple):
    number: int
    stored: int
    n: int
    learnt: Any
    sample: Piece
    stands_for: Array


def summarise(partitions: Partitions, read: Callable[[Piece], Part]) -> Summary:
    wanted = min(SAMPLE_ROWS, max(_SAMPLE_ENTRIES // partitions.width, 5 * partitions.width))
    known, count = partitions.lengths, len(partitions)

    def enter(number: int, piece: Piece) -> tuple[_Tally, list[_Entry]]:
        part, stored = read(piece), next(iter(piece.values())).shape[0]
        quota = math.ceil(wanted * (stored / sum(known) if known else 1 / count))
        drawn = _draw(piece, part, quota, math.ceil(_RARE / count))
        return _Tally.of(part), [_Entry(number, stored, part.rows.n, part.learnt, *drawn)]

    if (found := partitions.add(enter)) is None:
        raise InputError("The data have no rows.")
    tally, entries = _Tally(*found[0]), found[1]
    stored, lengths = [0] * count, [0] * count
    for entry in entries:
        stored[entry.number], lengths[entry.number] = entry.stored, entry.n
    partitions.note_lengths(stored)
    if not any(lengths):
        raise InputError(f"Every row has a missing value in {listing(tally.gaps)}, so no data are left.")
    if not tally.size:
        raise InputError("Every row has a weight of zero, so no data are left.")
    learnt = [(entry.n, entry.learnt) for entry in entries if entry.n]
    counts = tally.size, tally.nobs, tally.mass, bool(tally.weighted), dict(tally.gaps)
    return Summary(lengths, sum(stored), *counts, _pooled(entries), learnt)


def _pooled(entries: list[_Entry]) -> Drawn:
    weights = np.concatenate([entry.stands_for for entry in entries])
    piece = {key: join(*(entry.sample[key] for entry in entries)) for key in entries[0].sample}
    return Drawn(piece, weights / weights.mean())
