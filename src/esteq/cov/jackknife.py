"""Leave out one row or cluster at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.coordinates import from_parameters
from esteq.cov.leverage import batches, require_smooth
from esteq.cov.options import one_of
from esteq.cov.resampling import Resampling, Units
from esteq.cov.variance import Variance
from esteq.errors import CovarianceError
from esteq.linalg.matrices import gram
from esteq.linalg.power import NEAR_ONE
from esteq.solve.root import Root


class Jackknife(Resampling):
    r"""The jackknife, which leaves out each of G rows or clusters in turn.

    The covariance is $\frac{G-1}{G} \sum_g (\beta_{-g} - \bar\beta)(\beta_{-g} - \bar\beta)^\top$.
    A linear ψ needs no refits. Tests use t(G−1).

    Parameters
    ----------
    cluster : column, optional
        Labels of the clusters to leave out. By default, rows are left out.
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

    @checks_keywords
    def __init__(self, cluster: Any = None, *, center: str = "mean", workers: int | None = None) -> None:
        super().__init__(cluster, workers)
        self.center = one_of(center, "center", ("mean", "estimate"))

    def estimate(self, root: Root) -> Variance:
        require_smooth(root, "The jackknife", "a sandwich")
        units = self._units(root)
        shifts = _without_refits(root, units)
        if shifts is None:
            shifts = (self._leave_out(root, units) - root.params) @ from_parameters(root).T
        count = units.count
        centre = units.copies @ shifts / count if self.center == "mean" else 0
        matrix = (count - 1) / count * gram(shifts - centre, units.copies)
        description = (
            f"{count:,} {'clusters' if self._columns else 'rows'}, about the {self.center}, factor (G−1)/G"
        )
        return Variance(
            matrix,
            "jackknife",
            description,
            df=count - 1,
            rank=count - 1,
            blind=self._blind(root, units, matrix),
            replicates=root.params + shifts @ root.basis.T,
        )

    def _leave_out(self, root: Root, units: Units) -> Array:
        if units.count < 2:
            raise CovarianceError("The jackknife needs two rows or more.")
        index = np.arange(units.groups.size)
        estimates, failures = self._refit(
            root, units, lambda unit: 1 - (index == unit) / units.copies, len(index), "jackknife"
        )
        for unit, why in failures.items():
            row, columns = int(units.first[unit]), self._role("cluster", root.system)
            name = f"cluster {columns[0].label(row)}" if columns else root.system.rows.label(row)
            raise CovarianceError(
                f"The jackknife needs every replicate, but {len(failures)} of {len(index)} failed. Drop the "
                f"parameters that rest on one unit, or cluster with CR2. Without {name}: {why}"
            )
        return estimates


def _without_refits(root: Root, units: Units) -> Array | None:
    """For a linear ψ, leaving out unit g moves the estimates by exactly −(I − Hg)⁻¹A⁻¹ψg."""
    if not root.system.route.linear or root.refit is not None or units.count > units.groups.size:
        return None
    parts, scale = batches(root, units.groups, 1.0)
    if any(part.excess.largest.max() > 1 - NEAR_ONE for part in parts):
        return None
    shifts = np.empty((units.groups.size, root.k))
    for part in parts:
        shifts[part.members] = -part.adjusted() * scale
    return shifts
