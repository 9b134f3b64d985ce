"""Constant error variance, for ψ = Z·r with r = y − Xβ."""

from __future__ import annotations

from esteq._types import Array
from esteq.cov.base import Covariance, residual_df
from esteq.cov.variance import Variance
from esteq.influence.base import Influence, Need
from esteq.influence.scores import Scores

PRECISIONS = "Weights are read as precisions: the error variance of a row is σ²/weight."


class Homoskedastic(Covariance):
    """The sandwich with the meat σ̂²ZᵀWZ, where σ̂² = Σwr²/(n−k)."""

    needs, model_based = (Need.MODEL,), True

    def __repr__(self) -> str:
        return "'homoskedastic'"

    def variance_of_sum(self, scores: Scores) -> Array:
        """With σ̂² = Σwr²/n, which makes GMM two-stage least squares and J Sargan's statistic."""
        (n, squares, instruments), _ = scores.residual_sums()
        return squares / n * instruments

    def estimate(self, influence: Influence) -> Variance:
        (n, squares, instruments), notes = influence.scores.residual_sums()
        df, data = residual_df(round(n), influence.scores.k, "'homoskedastic'"), influence.data
        if n < data.nobs:
            notes += (f"psi masks {data.nobs - n:,.0f} rows, which do not count in σ̂².",)
        if data.weights is not None:
            notes += (PRECISIONS,)
        description = f"constant error variance, σ̂² = RSS/(n−k) = {squares / df:.4g}"
        return Variance(
            influence.sandwich(squares / df * instruments), "homoskedastic", description, df, notes
        )
