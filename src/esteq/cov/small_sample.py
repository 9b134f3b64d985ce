"""`cov="small-sample"`: a variance corrected for leverage, with degrees of freedom for each contrast."""

from __future__ import annotations

from typing import Self

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.cluster import Cluster
from esteq.cov.deletion import Deletion, has_leverage, shares_of
from esteq.cov.resampling import Population, Resampling, shifts_of
from esteq.cov.variance import Variance
from esteq.errors import CovarianceError, InputError
from esteq.influence.base import Influence, Need
from esteq.linalg.matrices import gram
from esteq.linalg.power import NEAR_ONE

NAME = "small-sample"

# Where leverage is not known, the estimates are found again without each unit, or the most important so many.
MOST_REFITS = 200
_SLIGHT = 1 / 500  # a unit with less of the variance and of the weight is all but linear in its effect
_AT_A_ROOT = 1e-2  # in standard errors; a score test asks for the covariance at a point that is no root


class SmallSample(Resampling):
    """Made of what deleting each row or cluster does, with t distributions from the same values."""

    gap = NEAR_ONE
    _needs_all_rows = "it keeps the effect of each row or cluster"

    def __init__(self) -> None:
        super().__init__(None, None)

    def __repr__(self) -> str:
        return repr(NAME)

    def after(self, declared: Covariance) -> Self:
        resampled = isinstance(declared, Resampling) and declared.draws_independently
        if declared.declares_dependence and not (resampled or isinstance(declared, Cluster)):
            raise InputError(
                f"{NAME!r} is for independent rows or clusters, and this fit has {declared!r}. Keep that, or "
                "name independent groups of rows with cluster=."
            )
        return super().after(declared)

    def _too_many_dimensions(self, count: int) -> str:
        return f"{NAME!r} takes one dimension of clusters, and there are {count}. Name one with cluster=, or use CR1."

    def estimate(self, influence: Influence) -> Variance:
        units = self._population(influence.data)
        if units.count < 2:
            raise CovarianceError(f"{NAME!r} needs two rows or more.")
        deletion = Deletion(influence, units.groups, units.copies)
        effects = deletion.effects
        lost, notes, how = np.zeros(len(influence.params), bool), tuple[str, ...](), "corrected for leverage"
        if not has_leverage(influence):
            how = "corrected for approximate leverage"
            if len(chosen := _worth_refitting(influence, units, effects)):
                how = "corrected by refits"
                lost, notes = self._put_refits(influence, units, chosen, effects)
        degrees = deletion.degrees()
        description = f"{units.count:,} {self._noun}s, {how}, degrees of freedom from their effects"
        matrix = gram(degrees.effects, units.copies)
        variance = Variance(matrix, NAME, description, units.count - 1, notes, degrees=degrees)
        return self._finished(variance, influence, units, lost)

    def _put_refits(
        self, influence: Influence, units: Population, chosen: Array, effects: Array
    ) -> tuple[Array, tuple[str, ...]]:
        """Put the exact effects of the chosen units in their places. Returns the parameters lost, and notes."""
        index = np.arange(units.groups.size)
        estimates, failures = self._refit(
            influence, units, lambda number: 1 - (index == chosen[number]) / units.copies, len(chosen)
        )
        solved = np.delete(np.arange(len(chosen)), list(failures))
        effects[chosen[solved]] = -shifts_of(estimates[solved], influence)
        note = (
            f"For {len(failures):,} of the {self._noun}s there is no estimate without it, so its effect is "
            "approximate and these errors may be too small."
        )
        return np.isnan(estimates[solved].sum(axis=0)), (note,) if failures else ()


def _worth_refitting(influence: Influence, units: Population, effects: Array) -> Array:
    """The units whose deletion is to be found exactly. For a ψ that jumps, that would not be consistent."""
    if Need.REFITS in influence.lacks or Need.DERIVATIVES in influence.lacks:
        return np.arange(0)
    if ((influence.inverse @ influence.total) ** 2).sum() > _AT_A_ROOT**2 * np.trace(influence.plain):
        return np.arange(0)
    if len(effects) <= MOST_REFITS:
        return np.arange(len(effects))
    white = np.linalg.qr(effects * np.sqrt(units.copies)[:, None]).Q
    importance = np.maximum(
        np.vecdot(white, white) / units.copies / influence.k, shares_of(influence, units.groups, units.copies)
    )
    most = np.argsort(-importance)[:MOST_REFITS]
    return most[importance[most] > _SLIGHT]
