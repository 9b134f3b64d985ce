"""Rows that are in Dask partitions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from esteq._packing import AtHome
from esteq._types import Array
from esteq.dask.cells import collapse
from esteq.dask.first_pass import Part, Summary
from esteq.dask.jobs import Job
from esteq.dask.partitions import Partitions, Piece
from esteq.data.arrays import Table
from esteq.data.base import Data
from esteq.data.lazy import refuse_all_rows
from esteq.data.rows import Rows, spread_rows
from esteq.data.window import Window, needs_all_rows

LARGE_DESIGN = 10**7  # entries, which take as long to compute as a pass takes to schedule
READING = 10  # entries that could be computed while one is read from a file, or made by a formula
EVEN_CHANCES = 0.01  # a sample whose weights differ by less than this is as good as unweighted


@dataclass(eq=False)
class Seal:
    """Shared by all the ways of weighting the same rows."""

    require_same: Callable[[Part], None] | None = None  # refuses a part that has changed since the fit


@dataclass(frozen=True, eq=False)
class _RowsUsed(Rows):
    """Partitions have no index in common, and a formula may have dropped rows."""

    def label(self, row: int) -> str:
        return f"row {row} of those used"


@dataclass(frozen=True, eq=False, kw_only=True)
class DaskData(Data):
    """Partitions, and how to `read` each as a `Part`. `weights` and `freq` only say whether there are any."""

    partitions: Partitions
    summary: Summary
    read: Job
    drawn: AtHome  # the rows that the first pass drew, as a `Part`
    seal: Seal = field(default_factory=Seal)
    reweight: Callable[[Any], Any] | None = None  # done to each part
    dropped: Array | None = None  # the positions, in order, of rows that absorbed effects have set aside

    @classmethod
    def of(cls, partitions: Partitions, summary: Summary, read: Callable[[Piece], Part]) -> DaskData:
        sample, n = read(summary.sample.piece), summary.n
        columns: list[Any] = [x if x is None else Window(x[:0], n) for x in (sample.weights, sample.freq)]
        return cls(
            _RowsUsed(n),
            *columns,
            partitions=partitions,
            summary=summary,
            read=Job(read),
            drawn=AtHome(sample),
        )

    def cost(self, entries: float) -> float:
        """Reading is free only where the workers hold the design as it is, with no formula to evaluate."""
        sample = self.drawn.value
        width = sum(math.prod(value.shape[1:]) for value in sample.arguments.values())
        is_held = self.partitions.persisted and (sample.source is None or sample.source.source is None)
        return LARGE_DESIGN + self.size * (entries if is_held else entries + READING * width)

    @property
    def passes(self) -> int:
        return self.partitions.passes

    @property
    def size(self) -> int:
        return self.summary.size

    @property
    def nobs(self) -> int:
        return self.summary.nobs

    @property
    def has_sampling_weights(self) -> bool:
        return self.summary.has_sampling_weights

    @property
    def counts(self) -> Any:
        return self.freq if self.weights is None else self.weights

    @property
    def kept(self) -> NoReturn:
        needs_all_rows()

    only = spans = needs_all_rows
    require_all_rows = staticmethod(refuse_all_rows)

    def counts_like(self, other: Data) -> bool:
        return self is other

    def reweighted(self, weights: Array) -> DaskData:
        """The only column that each partition has a piece of is its own `weights`."""
        if weights is not self.weights or self.reweight is not None:
            needs_all_rows()
        return replace(self, reweight=lambda part: part.reweighted(part.weights))

    def with_root_weights(self) -> DaskData:
        return replace(self, reweight=Part.with_root_weights)

    def unweighted(self) -> DaskData:
        return replace(self, weights=None, freq=None, reweight=Part.unweighted)

    def without(self, rows: Array, nobs: int | None = None) -> DaskData:
        lost = len(rows) if nobs is None else nobs
        summary = replace(self.summary, size=self.size - len(rows), nobs=self.nobs - lost)
        return replace(
            self,
            summary=summary,
            dropped=np.union1d(rows[:0] if self.dropped is None else self.dropped, rows),
        )

    # Passes.

    def _part(self, number: int, piece: Piece, checked: bool) -> Part:
        part = replace(self.read(piece), number=number, start=sum(self.summary.lengths[:number]))
        if checked and self.seal.require_same is not None:
            self.seal.require_same(part)
        if self.dropped is not None:
            low, high = np.searchsorted(self.dropped, [part.start, part.start + part.rows.n])
            part = part.without(self.dropped[low:high] - part.start)
        return part if self.reweight is None else self.reweight(part)

    def over_parts(
        self, f: Callable[..., Any], beside: Mapping[str, Any] | None = None, *, checked: bool = False
    ) -> Any:
        """The sum of `f(part, *pieces)` over all the parts, with a piece of each column `beside`.

        If `checked`, a partition that has changed since the fit is refused.
        """
        names = list(beside or ())

        def task(number: int, piece: Piece) -> Any:
            others = [piece.pop(("beside", name)) for name in names]
            return f(self._part(number, piece, checked), *others)

        return self.partitions.add(task, beside)

    def map_reduce(self, f: Callable[[Any], Any], *, checked: bool = False) -> Any:
        return self.over_parts(lambda part: f(part) if part.size else None, checked=checked)

    def lazily(self, f: Callable[[Part], Array], shape: tuple[int, ...] = ()) -> Any:
        """A Dask array whose rows in each partition are `f(part)`, unless that has changed since the fit."""
        return self.partitions.stack(
            lambda number, piece: f(self._part(number, piece, checked=True)), self.summary.lengths, shape
        )

    def per_row(self, f: Callable[[Data], Array], shape: tuple[int, ...] = ()) -> Any:
        return self.lazily(lambda part: f(part) if part.size else np.zeros((part.rows.n, *shape)), shape)

    def collapse(self, scores: Any, columns: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
        return collapse(scores, columns)

    # Work on the sample.

    def sample(self, size: int, above: int = 0) -> Data | None:
        """The one that the first pass drew, whatever the `size`, since any pass costs more."""
        part, weights = self.drawn.value, self.summary.sample.weights
        part = part if self.reweight is None else self.reweight(part)
        if not part.size:
            return None
        return part if np.ptp(weights) < EVEN_CHANCES else part.reweighted(weights)

    def few(self, size: int) -> tuple[Mapping[Any, Any], int]:
        """ψ's arguments on at most `size` rows of the sample, and how many rows that is."""
        part = self.drawn.value
        rows = spread_rows(part.rows.n, min(size, part.rows.n))
        taken = {key: x.take(rows) if isinstance(x, Table) else x[rows] for key, x in part.arguments.items()}
        return taken, len(rows)
