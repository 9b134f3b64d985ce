"""Independent rows: HC0 to HC5."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance, Meat, Sandwich, residual_df
from esteq.cov.leverage import row_hats, row_scores
from esteq.cov.variance import NotEstimable, Variance
from esteq.errors import CovarianceError
from esteq.influence.base import Influence, Need
from esteq.influence.scores import Block, Scores
from esteq.linalg.matrices import gram
from esteq.linalg.power import NEAR_ONE, excess
from esteq.linalg.tolerances import ROUNDING

_SWAMPED = 1e6  # times the plain variance; past this, rounding can matter to a contrast
_PLAIN = "sandwich, no small-sample factor"
POWERS = {
    "HC2": "1/2",
    "HC3": "1",
    "HC4": "δ/2, δ = min(nh/k, 4)",
    "HC4m": "δ/2, δ = min(nh/k, 1) + min(nh/k, 1.5)",
    "HC5": "δ/4, δ = min(nh/k, max(4, 0.7·n·max(h)/k))",
}


class HC0(Sandwich):
    def __repr__(self) -> str:
        return "'HC0'"

    def meat(self, scores: Scores) -> Meat:
        return Meat(Variance(scores.outer(), "HC0", _PLAIN))

    def estimate(self, influence: Influence) -> Variance:
        """The default, so by the shortest way."""
        return Variance(influence.plain, "HC0", _PLAIN)


class HC1(Sandwich):
    def __repr__(self) -> str:
        return "'HC1'"

    def meat(self, scores: Scores) -> Meat:
        n = scores.data.nobs
        factor = n / residual_df(n, scores.k, "HC1")
        return Meat(Variance(factor * scores.outer(), "HC1", f"sandwich, factor n/(n−k) = {factor:.4g}"))


@dataclass(frozen=True, repr=False)
class Leveraged(Covariance):
    """HC2 to HC5: each score times (I − AᵢA⁻¹)^(−s), where Aᵢ is the row's own part of the bread."""

    label: str
    needs, gap = (Need.DERIVATIVES, Need.LEVERAGE), NEAR_ONE

    def __repr__(self) -> str:
        return repr(self.label)

    def _power(self, relative: Array, highest: float) -> float | Array:
        """s, from each row's leverage over the mean leverage."""
        if self.label in ("HC2", "HC3"):
            return 0.5 if self.label == "HC2" else 1.0
        relative = np.maximum(relative, 0)
        if self.label == "HC4":
            return np.minimum(relative, 4) / 2
        if self.label == "HC4m":
            return (np.minimum(relative, 1) + np.minimum(relative, 1.5)) / 2
        return np.minimum(relative, max(4, 0.7 * highest)) / 4

    def estimate(self, influence: Influence) -> Variance:
        mean, hats = influence.scores.k / influence.data.nobs, partial(row_hats, inverse=influence.inverse)
        highest = 0.0
        if self.label == "HC5":
            tops = influence.scores.reduce(lambda block: [np.einsum("irr->i", hats(block)[2]).max()])
            highest = max(tops) / mean

        def squares(block: Block) -> Array:
            """Of the rows' influence, so that one inflated row costs no digits to what it does not move."""
            left, right, K = hats(block)
            matrices, largest = excess(K, self._power(np.einsum("irr->i", K) / mean, highest))
            if largest.max() >= 1 + NEAR_ONE:
                raise self._refusal(influence.data.rows.label(block.rows[largest.argmax()]), largest.max())
            return gram(row_scores(block, left, right, matrices) @ influence.inverse.T, block.freq)

        description = f"sandwich, scores times (1−h)^(−s) with s = {POWERS[self.label]}"
        variance = Variance(influence.scores.reduce(squares), self.label, description)
        variances = variance.matrix.diagonal()
        swamped = variances > _SWAMPED * influence.plain.diagonal()
        if not swamped.any():
            return variance
        reason = f"{self.label} inflates one row so much that this error is lost in its rounding. Use 'HC3'."
        return variance.without(
            NotEstimable(variance.matrix, np.diag(ROUNDING * variances * swamped), reason)
        )

    def _refusal(self, row: str, leverage: float) -> CovarianceError:
        return CovarianceError(
            f"{self.label} needs leverages below 1, but {row} has {leverage:.3g}, as can happen with "
            "instruments or a loss that is not convex. Use 'HC1' or a Jackknife."
        )
