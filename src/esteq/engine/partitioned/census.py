"""The first pass over partitioned data: count the rows, check the weights and draw a sample."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.engine.agreement import spread_rows
from esteq.errors import InputError, listing
from esteq.inputs.arrays import NUMERIC
from esteq.inputs.jobs import StaysHome
from esteq.inputs.partitions import Partitions, Piece, join, take
from esteq.inputs.rows import Rows

SAMPLE_ROWS = 100_000
_SAMPLE_ENTRIES = 2**23
_RARE = 400  # rows added for a column that would otherwise be constant in the sample


@dataclass(frozen=True, eq=False)
class Part:
    """The rows of ψ in one partition."""

    rows: Rows
    weights: Array | None = None
    freq: Array | None = None
    data: Mapping[Any, Any] = field(default_factory=dict)  # those arguments of ψ that have rows
    kept: Array | None = None  # where these rows are in the partition, if a formula dropped others
    gaps: Mapping[str, int] = field(default_factory=dict)  # the missing values that made it drop them
    telling: Array | None = None  # rows that the sample must have, such as one of each category
    learnt: Any = None  # the centres and scales that a formula found in it
    source: Any = None  # what a model made of the partition
    dropped: int = 0  # rows of the partition

    @property
    def stored(self) -> int:
        return self.rows.n + self.dropped

    def in_piece(self, rows: Array) -> Array:
        """Where some of these rows are in the partition."""
        return rows if self.kept is None else self.kept[rows]

    @property
    def counted(self) -> Array:
        """The positions of the rows whose weight is not zero."""
        flags = [column != 0 for column in (self.weights, self.freq) if column is not None]
        return np.flatnonzero(np.all(flags, axis=0)) if flags else np.arange(self.rows.n)


class _Entry(NamedTuple):
    number: int
    stored: int
    n: int
    size: int
    nobs: int
    mass: float
    sampling: bool
    gaps: Mapping[str, int]
    piece: Piece
    stands_for: Array
    learnt: Any


@dataclass(frozen=True, eq=False)
class Drawn(StaysHome):
    """The sample, in the form of a partition."""

    piece: Piece
    weights: Array  # of mean 1, which undo the unequal chances of its rows
    origins: Array  # the partition of each row


@dataclass(frozen=True, eq=False)
class Census:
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


def take_census(partitions: Partitions, read: Callable[[Piece], Part]) -> Census:
    wanted = min(SAMPLE_ROWS, max(_SAMPLE_ENTRIES // partitions.width, 5 * partitions.width))
    known, count = partitions.lengths, len(partitions)

    def enter(number: int, piece: Piece) -> list[_Entry]:
        part, stored = read(piece), next(iter(piece.values())).shape[0]
        counted = part.counted
        quota = min(len(counted), math.ceil(wanted * (stored / sum(known) if known else 1 / count)))
        rows = counted[spread_rows(len(counted), quota)] if quota else counted
        stands_for = np.full(quota, len(counted) / max(quota, 1))
        if quota < len(counted):
            extra = [part.in_piece(part.telling)] if part.telling is not None else []
            extra += _unlike(piece, part.in_piece(rows), part.in_piece(counted), math.ceil(_RARE / count))
            extra_rows = np.setdiff1d(np.concatenate([rows[:0], *extra]), rows := part.in_piece(rows))
            rows, stands_for = np.append(rows, extra_rows), np.append(stands_for, np.ones(len(extra_rows)))
        else:
            rows = part.in_piece(rows)
        weights, freq = part.weights, part.freq
        nobs = len(counted) if freq is None else round(freq[counted].sum())
        mass: Any = nobs if weights is None else weights.sum() if freq is None else weights @ freq
        sampling = weights is not None and bool(((weights != 0) & (weights != 1)).any())
        sample = {key: take(value, rows) for key, value in piece.items()}
        return [
            _Entry(
                number,
                stored,
                part.rows.n,
                len(counted),
                nobs,
                mass,
                sampling,
                part.gaps,
                sample,
                stands_for,
                part.learnt,
            )
        ]

    entries: list[_Entry] = partitions.add(enter, operator.add) or []
    stored, lengths = [0] * count, [0] * count
    for entry in entries:
        stored[entry.number], lengths[entry.number] = entry.stored, entry.n
    partitions.note_lengths(stored)
    gaps = dict(sum((Counter(entry.gaps) for entry in entries), Counter[str]()))
    if not any(lengths):
        raise InputError(
            f"Every row has a missing value in {listing(gaps)}, so no data are left."
            if gaps
            else "The data have no rows."
        )
    if not any(entry.size for entry in entries):
        raise InputError("Every row has a weight of zero, so no data are left.")
    _, _, _, sizes, nobs, masses, sampling, _, pieces, stands_for, _ = zip(*entries, strict=True)
    weights = np.concatenate(stands_for)
    origins = np.repeat([entry.number for entry in entries], list(map(len, stands_for)))
    pooled = {key: join(*(piece[key] for piece in pieces)) for key in pieces[0]}
    sample = Drawn(pooled, weights / weights.mean(), origins)
    learnt = [(entry.n, entry.learnt) for entry in entries if entry.n]
    return Census(
        lengths, sum(stored), sum(sizes), sum(nobs), float(sum(masses)), any(sampling), gaps, sample, learnt
    )
