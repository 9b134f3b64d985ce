"""The rows of ψ as a meat sees them: at an estimate, or at any parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from esteq._types import Array
from esteq.data.base import Data
from esteq.data.groups import Groups, Totals
from esteq.errors import CovarianceError
from esteq.limits import require_memory
from esteq.linalg.matrices import gram, scale_rows

BLOCK_NUMBERS = 2**17  # in one block of scores, which then stays in the processor's cache


class Reader(NamedTuple):
    """What a `Block` has, for any stored rows that count, in any order: a slice, or their positions."""

    scores: Callable[[Any], Array]
    factors: Callable[[Any], Any]


class Block(Protocol):
    """Some of the rows that count. Scores and factors are multiplied by `weights`, and not by `freq`."""

    weights: Array | None
    freq: Array | None

    @property
    def rows(self) -> Array:
        """Their positions among the stored rows."""

    @property
    def scores(self) -> Array:
        """(rows, equations)."""

    @property
    def factors(self) -> Any:
        """Where there is leverage: `left`, `right` and `predictors`, with ∂ψᵢ/∂β = Σᵣ left[r, i] right[r, i]ᵀ."""


class Scores:
    """The weighted rows of ψ, less `centre` times each row's weight.

    `reduce(f, *aligned)` adds up `f(block, *slices)` over blocks of rows, where each of `aligned` has an
    entry for each stored row. `k` is the number of parameters that small-sample factors count.
    """

    members: Array | None = None  # (stored rows, equations), where each equation is about one group's rows

    def __init__(self, data: Data, reduce: Callable[..., Any], k: int, centre: Array | None = None) -> None:
        self.data, self.reduce, self.k, self.centre = data, reduce, k, centre

    def outer(self) -> Array:
        """Σψψᵀ."""
        return self.reduce(lambda block: gram(self._values(block), block.freq))

    def totals(self, *groupings: Groups) -> list[Array]:
        """The sum of ψ in each group of each grouping, in one pass."""

        def sums(block: Block, *codes: Array) -> tuple[Totals, ...]:
            values = scale_rows(self._values(block), block.freq)
            return tuple(Totals(part, values, g.size) for part, g in zip(codes, groupings, strict=True))

        self._require_room(max(groups.size for groups in groupings))
        return [totals.result() for totals in self.reduce(sums, *(groups.codes for groups in groupings))]

    def gather(self) -> Array:
        """One copy of each stored row, with zeros for the rows of weight zero."""
        n, kept = self.data.n, self.data.kept
        self._require_room(n)
        values = np.concatenate(self.reduce(lambda block: [self._values(block)]))
        if kept is None:
            return values
        spread = np.zeros((n, values.shape[1]))
        spread[kept] = values
        return spread

    def reader(self) -> Reader:
        """For pairing these rows with others. It does not check the data: `require_same` does."""

        @cache
        def factors() -> tuple[Any, Array]:
            blocks = self.reduce(lambda block: [(block.rows, block.factors)])
            rows, found = zip(*blocks, strict=True)
            places = np.zeros(self.data.n, np.intp)
            places[np.concatenate(rows)] = np.arange(self.data.size)
            return type(found[0])(*(np.concatenate(part, 1) for part in zip(*found, strict=True))), places

        def some_factors(rows: Any) -> Any:
            whole, places = factors()
            return type(whole)(*(part[:, places[rows]] for part in whole))

        return Reader(self.gather().__getitem__, some_factors)

    def require_same(self, total: Array, squares: Array) -> None:
        """Refuse a Σψ or a Σψ² that shows the data to have changed since the fit."""

    def _values(self, block: Block) -> Array:
        if self.centre is None:
            return block.scores
        return block.scores - scale_rows(self.centre[None], block.weights)

    def _require_room(self, rows: int) -> None:
        require_memory(rows * self.k, "Holding the scores that this covariance combines")

    # What only some scores know.

    def domains(self, count: int) -> Array:
        """(stored rows, equations): marks the rows that each of the `count` equations is about."""
        counted = np.zeros(self.data.n, bool)
        counted[self.data.counted] = True
        return counted[:, None] & (np.ones(count, bool) if self.members is None else self.members)

    def counted(self, ways: Sequence[Groups], cells: Any = None) -> int:
        """`k`, less any absorbed parameters nested in these clusters, which may be groups of `cells` of rows."""
        return self.k

    def bread(self, multipliers: Array) -> Array | None:
        """ΣmᵢAᵢ, with a multiplier for each stored row, where the rows have Jacobians of their own."""
        return None

    def moved(self, params: Array, multipliers: Array) -> Scores | None:
        """The scores at other parameters with the rows reweighted, where those are smooth and can be had."""
        return None

    def own_equations(self, count: int) -> Array:
        """The matrix that takes these equations back to the user's, where they are a change of basis."""
        return np.eye(count)

    def deterministic(self, combinations: Array) -> Array:
        """Marks the equations `combinations @ ψ` that are mere rounding, as one without data is at a root."""
        return np.zeros(len(combinations), bool)

    def residual_sums(self) -> tuple[tuple[float, float, Array], tuple[str, ...]]:
        """For ψ = Z·r with one linear residual: n, Σwr² and ZᵀWZ, and notes on how ψ was read."""
        raise CovarianceError("These scores are not known to be those of a linear model. Use a sandwich.")
