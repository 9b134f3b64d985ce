"""The rows that estimating equations are summed over.

`Data` is the case in memory, and its methods are all that differs when the rows are elsewhere: `esteq.dask`
overrides them. Code that goes through them works for both, and code that reads `kept` or the weights
themselves is refused where the rows are not at hand.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from esteq._types import Array
from esteq.data.rows import Rows, spread_rows

T = TypeVar("T")


class Span(NamedTuple):
    """A block of rows that count, with their own part of each column of weights."""

    rows: slice | Array
    weights: Array | None
    freq: Array | None
    counts: Array | None  # weights times freq


def product(first: Array | None, second: Array | None) -> Array | None:
    """Of two columns of weights, where None stands for ones."""
    return first if second is None else second if first is None else first * second


@dataclass(frozen=True, eq=False)
class Data:
    """Which rows there are, how much each one counts, and which are known to belong together."""

    rows: Rows
    weights: Array | None = None
    freq: Array | None = None
    units: Array | None = None  # codes of groups whose rows the estimator itself makes dependent
    chosen: Array | None = None  # use these rows only
    _spans: dict[int, list[Span]] = field(default_factory=dict, init=False, repr=False)

    start = 0  # the position of a part's first row among all the rows

    @property
    def n(self) -> int:
        """The number of stored rows, with those of weight zero."""
        return self.rows.n

    def cost(self, entries: float) -> float:
        """The rough work of a pass that computes so many numbers in each row, counted in such numbers.

        `cost(0)` is that of reaching the rows at all.
        """
        return self.size * entries

    @property
    def passes(self) -> int | None:
        """How often the rows have been read, where that is worth counting."""
        return None

    @property
    def counts(self) -> Array | None:
        """How much each row counts: `weights` times `freq`."""
        return product(self.weights, self.freq)

    @cached_property
    def kept(self) -> Array | None:
        """The positions of the rows that count, or None if all do."""
        counts = self.counts
        if counts is None or counts.all():
            return self.chosen
        return np.flatnonzero(counts) if self.chosen is None else self.chosen[counts[self.chosen] != 0]

    @property
    def counted(self) -> Array:
        """The positions of the rows that count."""
        return np.arange(self.n) if self.kept is None else self.kept

    @property
    def size(self) -> int:
        """The number of stored rows that count."""
        return self.rows.n if self.kept is None else len(self.kept)

    @cached_property
    def nobs(self) -> int:
        """The number of observations: rows of weight zero count for none, and `freq` for many."""
        if self.freq is None:
            return self.size
        return round(self.freq[slice(None) if self.kept is None else self.kept].sum())

    @property
    def has_sampling_weights(self) -> bool:
        """Whether the weights do more than leave rows out."""
        return self.weights is not None and bool(((self.weights != 0) & (self.weights != 1)).any())

    def counts_like(self, other: Data) -> bool:
        """Whether every row is known to count the same here as in `other`, which has the same rows."""
        pairs: Any = (self.weights, other.weights), (self.freq, other.freq)
        return (self.chosen is None or self.chosen is other.chosen) and all(
            x is y or np.array_equal(x, y) for x, y in pairs
        )

    def spans(self, length: int) -> list[Span]:
        """The rows that count, in blocks of about this length."""
        if length not in self._spans:
            size, kept = self.size, self.kept
            count = max(1, round(size / length))
            if count > 1:
                count += count % 2  # an even number keeps two threads busy to the end
            slices = (slice(size * i // count, size * (i + 1) // count) for i in range(count))
            self._spans[length] = [self._span(rows if kept is None else kept[rows]) for rows in slices]
        return self._spans[length]

    def _span(self, rows: slice | Array) -> Span:
        weights = None if self.weights is None else self.weights[rows]
        freq = None if self.freq is None else self.freq[rows]
        return Span(rows, weights, freq, product(weights, freq))

    # The same rows, counted otherwise.

    def reweighted(self, weights: Array) -> Data:
        return replace(self, weights=product(self.weights, np.asarray(weights, float)))

    def with_root_weights(self) -> Data:
        """With √w for each weight w, so that the meat of ψ is Σwψψᵀ."""
        return self if self.weights is None else replace(self, weights=np.sqrt(self.weights))

    def unweighted(self) -> Data:
        return replace(self, weights=None, freq=None, chosen=None)

    def only(self, rows: Array) -> Data:
        """With every row left out but those at these positions."""
        return replace(self, chosen=rows)

    def without(self, rows: Array, nobs: int | None = None) -> Data:
        """With these rows left out too. On Dask, `nobs` must say how many observations they are."""
        counts = np.zeros(self.rows.n, bool)
        counts[slice(None) if self.kept is None else self.kept] = True
        counts[rows] = False
        return self.only(np.flatnonzero(counts))

    # Passes. A *part* is a `Data` in memory that has some of the rows; here the only part is the whole.

    def map_reduce(self, f: Callable[[Data], Any]) -> Any:
        """One pass: the sum of `f(part)` over the parts in which a row counts.

        `f` returns anything that adds: an array, a list (these join), or a tuple of such.
        """
        return f(self)

    def per_row(self, f: Callable[[Data], Array], shape: tuple[int, ...] = ()) -> Any:
        """The arrays `f(part)` end to end. Each has an entry of this shape for each stored row of its part."""
        return f(self)

    def bind(self, equations: T) -> T:
        """The equations of the whole, on this part."""
        return equations

    def sample(self, size: int, above: int = 0) -> Data | None:
        """A part with about `size` rows from all through the data; None if no more than `above` are at hand."""
        if self.size <= above:
            return None
        rows = spread_rows(self.size, size)
        return self.only(rows if self.kept is None else self.kept[rows])

    def collapse(self, scores: T, columns: Mapping[str, Any]) -> tuple[T, Mapping[str, Any]]:
        """Scores and labels in memory, with the same sum as these for each combination of the labels."""
        return scores, columns

    def require_all_rows(
        self, what: str, why: str, instead: str = "", error: type[Exception] | None = None
    ) -> None:
        """Refuse work that needs every row in memory at once, unless they are."""
