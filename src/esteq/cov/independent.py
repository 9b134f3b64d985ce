"""Independent rows: HC0 to HC5."""

from __future__ import annotations

from esteq.cov.base import Sandwich
from esteq.cov.scores import Scores, residual_df
from esteq.cov.variance import Variance


class HC0(Sandwich):
    def _spread(self, scores: Scores) -> Variance:
        return Variance(scores.outer(), "HC0", "sandwich, no small-sample factor")


class HC1(Sandwich):
    def _spread(self, scores: Scores) -> Variance:
        n = scores.system.nobs
        factor = n / residual_df(n, scores.k, "HC1")
        return Variance(factor * scores.outer(), "HC1", f"sandwich, factor n/(n−k) = {factor:.4g}")
