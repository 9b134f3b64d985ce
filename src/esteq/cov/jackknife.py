"""Leave out one row or cluster at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.leverage import batches
from esteq.cov.options import one_of
from esteq.cov.resampling import Population, Resampling, Strata, shifts_of
from esteq.cov.survey import CERTAIN
from esteq.cov.variance import Variance
from esteq.data.base import Data
from esteq.errors import CovarianceError
from esteq.influence.base import Influence, Need
from esteq.limits import require_memory
from esteq.linalg.matrices import gram
from esteq.linalg.power import NEAR_ONE


class Jackknife(Resampling):
    r"""The jackknife, which leaves out each of G rows or clusters in turn.

    The covariance is $\frac{G-1}{G} \sum_g (\beta_{-g} - \bar\beta)(\beta_{-g} - \bar\beta)^\top$.
    A linear ψ needs no refits. Tests use t(G−1). After a `Survey` with strata it is the stratified jackknife, JKn,
    with the finite-population correction of a design that has one stage.

    Parameters
    ----------
    cluster : column, optional
        Labels of the clusters to leave out. By default, those that the fit has, or else rows. `False` asks
        for rows in any case.
    center : {"mean", "estimate"}
        Whether to centre on the mean of the replicates or on the estimate.
    workers : int, optional
        The number of processes. By default, all cores are used if the refits are slow enough to gain.

    Examples
    --------
    >>> import esteq
    >>> esteq.fit(lambda y, mean: y - mean, [1, 2, 4, 7], init=0, cov=esteq.cov.Jackknife()).se.round(4)
    array([1.3229])
    """

    needs, gap = (Need.DERIVATIVES, Need.REFITS), NEAR_ONE

    @checks_keywords
    def __init__(self, cluster: Any = None, *, center: str = "mean", workers: int | None = None) -> None:
        super().__init__(cluster, workers)
        self.center = one_of(center, "center", ("mean", "estimate"))

    def estimate(self, influence: Influence) -> Variance:
        units = self._population(influence.data)
        require_memory(
            units.groups.size * len(influence.params), "Keeping the replicates", "Use 'HC3' or 'CR3'."
        )
        strata = self._strata(influence.data, units)
        if strata is None and (shifts := _without_refits(influence, units)) is not None:
            estimates = influence.params + shifts @ influence.basis.T
        else:
            estimates = self._leave_out(influence, units, strata)
            shifts = shifts_of(estimates, influence)
        factors: Array | float
        if strata is None:
            copies, factors, df = units.copies, 1 - 1 / units.count, units.count - 1
            words = f"{self._noun}s, about the {self.center}, factor (G−1)/G"
        else:
            copies, factors = strata.copies, (strata.shares * (1 - 1 / strata.sizes))[strata.codes]
            df = max(units.count - len(strata.sizes), 1)
            words = f"{self._noun}s {strata.in_words}, about the {self.center}, factor (m−1)/m"
        centre = copies @ shifts / copies.sum() if self.center == "mean" else 0
        matrix = gram(shifts - centre, copies * factors)
        variance = Variance(matrix, "jackknife", f"{units.count:,} {words}", df, replicates=estimates)
        return self._finished(variance, influence, units, np.isnan(estimates.sum(axis=0)))

    def _leave_out(self, influence: Influence, units: Population, strata: Strata | None) -> Array:
        if units.count < 2:
            raise CovarianceError("The jackknife needs two rows or more.")
        copies = units.copies if strata is None else strata.copies
        index = np.arange(len(copies))

        def without(unit: int) -> Array:
            multipliers = 1 - (index == unit) / copies
            if strata is not None:  # the rest of its stratum makes up for it
                if strata.shares[strata.codes[unit]] <= CERTAIN:  # it is in every sample
                    return np.ones(units.groups.size)
                others = strata.codes == strata.codes[unit]
                multipliers[others] *= copies[others].sum() / (copies[others].sum() - 1)
            return multipliers[: units.groups.size]

        estimates, failures = self._refit(influence, units, without, len(index))
        for unit, why in failures.items():
            raise CovarianceError(
                f"The jackknife needs every replicate, but {len(failures)} of {len(index)} failed. Use a "
                f"sandwich, such as 'HC3' or 'CR3'. Without {self._name(influence.data, units, unit)}: {why}"
            )
        return estimates

    def _name(self, data: Data, units: Population, unit: int) -> str:
        if unit >= units.groups.size:
            return "a PSU outside the domain"
        row, columns = int(units.first[unit]), self._role("cluster", data)
        return f"cluster {columns[0].label(row)}" if columns else data.rows.label(row)


def _without_refits(influence: Influence, units: Population) -> Array | None:
    """For a linear ψ, leaving out unit g moves the estimates by exactly −(I − Hg)⁻¹A⁻¹ψg.

    What the unit alone determines stays where it is.
    """
    if not influence.deletion_is_linear or units.count > units.groups.size:
        return None
    parts, scale = batches(influence, units.groups, 1.0)
    if any(part.excess.largest.max() > 1 + NEAR_ONE for part in parts):
        return None
    shifts = np.empty((units.groups.size, influence.k))
    for part in parts:
        shifts[part.members] = -part.adjusted() * scale
    return shifts
