"""Surveys that publish replicate weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.estimability import Units, lost_parameters
from esteq.cov.options import positive, whole
from esteq.cov.resampling import shifts_of
from esteq.cov.variance import Variance
from esteq.data.arrays import as_numbers, from_library
from esteq.data.base import Data
from esteq.data.groups import Groups, compact
from esteq.errors import CovarianceError, InputError
from esteq.influence.base import Influence, Need
from esteq.influence.scores import Scores
from esteq.limits import require_memory
from esteq.linalg.matrices import gram, scale_rows
from esteq.linalg.rank import SVD

_ROLE = "replicate_weights"
_RANK_TOLERANCE = 1e-5  # as in R's survey package; published weights are rounded
# A row's multipliers average the same in every row, but for chance and for calibration. This allows for that.
_CALIBRATION = 0.1
_CHANCE = 2  # standard errors of such an average
_LEVELS = 12 * np.pi  # to which multipliers are rounded; being irrational, it puts none halfway between two


class Replicates(Covariance):
    r"""The covariance from a survey's replicate weights, as R's `svrepdesign` gives it.

    The estimates are found again under each of R columns of weights, and the covariance is
    $\text{scale} \sum_r \text{rscales}_r (\beta_r - c)(\beta_r - c)^\top$. Pass the full-sample weights to
    the fit, as `weights=`. For a domain, give the other rows weight zero there.

    Parameters
    ----------
    replicate_weights : frame or matrix with a column for each replicate, or a list of columns or names
    scale : float
        As the survey's documentation gives it: 1/R for balanced half-samples, 1/(R(1−ρ)²) for Fay's, 4/R for
        successive differences, (R−1)/R for the unstratified jackknife and 1/(R−1) for a bootstrap.
    rscales : float or sequence of float, optional
        A factor for each replicate: (m−1)/m in a stratum of m PSUs for the stratified jackknife. With these,
        `scale` is 1 by default.
    mse : bool
        Whether c is the full-sample estimate. By default it is the mean of the replicates.
    combined : bool
        Whether the columns are whole weights, as usual, or else multipliers of the full-sample weights.
    df : float, optional
        Of the reference t distribution. By default, the rank of the replicate weights less one.
    workers : int, optional
        The number of processes. By default, all cores are used if the refits are slow enough to gain.

    Examples
    --------
    >>> import numpy as np, esteq
    >>> jackknife = esteq.cov.Replicates((1 - np.eye(4)) * 4 / 3, scale=3 / 4)
    >>> esteq.fit(lambda y, mean: y - mean, [1, 2, 4, 7], init=0, cov=jackknife).se.round(4)
    array([1.3229])
    """

    _needs_all_rows = "it fits all the rows again for each column of weights"

    @checks_keywords
    def __init__(
        self,
        replicate_weights: Any,
        scale: float | None = None,
        rscales: Any = None,
        *,
        mse: bool = False,
        combined: bool = True,
        df: float | None = None,
        workers: int | None = None,
    ) -> None:
        columns = _columns_of(replicate_weights)
        if scale is None and rscales is None:
            raise InputError(
                "Replicates needs scale=, which the survey's documentation gives: for R columns, 1/R for "
                "balanced half-samples, 4/R for successive differences, (R-1)/R for a jackknife and 1/(R-1) for "
                "a bootstrap. A stratified jackknife has rscales= instead."
            )
        self.scale = 1.0 if scale is None else positive(scale, "scale")
        given = np.ones(1) if rscales is None else as_numbers(np.atleast_1d(rscales), "rscales")
        if len(given) not in (1, len(columns)) or not (given.min() >= 0 and 0 < given.max() < np.inf):
            raise InputError(
                f"rscales must be a factor of zero or more for each of {len(columns)} replicates."
            )
        self.rscales = given * np.ones(len(columns))
        self.mse, self.combined = bool(mse), bool(combined)
        self.df = None if df is None else positive(df, "df")
        self.workers = None if workers is None else whole(workers, "workers", 1)
        self._hold({f"{_ROLE} {number + 1}": column for number, column in enumerate(columns)})

    @property
    def is_design(self) -> bool:
        return True

    def _multipliers(self, data: Data) -> Array:
        """(R, rows): what each replicate multiplies the fit's weights by. Rows that do not count get zero."""
        require_memory(len(self._columns) * data.n, "The replicate weights")
        counted = np.zeros(data.n, bool)
        counted[data.counted] = True
        multipliers = np.where(counted, [column.floats(data) for column in self._columns.values()], 0)
        if self.combined and data.weights is not None:
            multipliers /= np.where(counted, data.weights, 1)
        used = multipliers[:, counted]
        means = used.mean(axis=0)
        chance = _CHANCE * np.sqrt(used.var(axis=0, ddof=1).mean() / len(used))
        if not means.std() < _CALIBRATION * means.mean() + chance:
            raise InputError(
                "The replicate weights are not in proportion to the fit's weights. Pass the full-sample weights "
                "as weights=. If the columns multiply those, as they must if you have adjusted the weights, set "
                "combined=False."
                if self.combined
                else "With combined=False each row's replicate weights should average about 1, but they differ "
                "from row to row. If they include the sampling weights, leave combined=True."
            )
        # The fit's weights may be in other units than the replicates', which matters for a total.
        sizes = used.mean(axis=1)
        is_rescaled = abs(sizes.mean() - 1) > _CALIBRATION + _CHANCE * sizes.std() / np.sqrt(len(sizes))
        return multipliers / sizes.mean() if is_rescaled else multipliers

    def _squares(self, deviations: Array) -> Array:
        centre = 0 if self.mse else deviations[self.rscales > 0].mean(axis=0)
        return self.scale * gram(deviations - centre, self.rscales)

    def _changes_of_sum(self, scores: Scores, multipliers: Array) -> Array:
        """How each replicate changes Σψ."""
        values = scale_rows(scores.gather(), scores.data.freq)
        return multipliers @ values - values.sum(axis=0)

    def variance_of_sum(self, scores: Scores) -> Array:
        self.require_rows(scores.data.require_all_rows)
        return self._squares(self._changes_of_sum(scores, self._multipliers(scores.data)))

    def estimate(self, influence: Influence) -> Variance:
        data, multipliers = influence.data, self._multipliers(influence.data)
        # The columns may be a jackknife's, whose refits are inconsistent where ψ jumps. For a quantile, to
        # linearise is Woodruff's (1952) method.
        count, linearised = len(multipliers), bool({Need.REFITS, Need.DERIVATIVES} & set(influence.lacks))
        if linearised:
            shifts = self._changes_of_sum(influence.scores, multipliers) @ influence.inverse.T
            estimates = influence.params + shifts @ influence.basis.T
        else:
            estimates, failures = influence.refits(multipliers.__getitem__, count, self.workers, "replicates")
            for number, why in failures.items():
                why = why if multipliers[number].any() else "It gives no weight to any row of this domain."
                raise CovarianceError(
                    f"Replicates needs an estimate under every column of weights, but {len(failures)} of {count} "
                    f"have none. Use a simpler model, or Survey if the design is known. Column {number + 1}: {why}"
                )
            shifts = shifts_of(estimates, influence)
        matrix, lost = self._squares(shifts), np.isnan(estimates).any(axis=0)
        rank = max(SVD(scale_rows(multipliers.T, data.weights), tolerance=_RANK_TOLERANCE).rank - 1, 1)
        centre, psus = "estimate" if self.mse else "mean", _treated_alike(multipliers, data)
        return Variance(
            matrix,
            "replicate weights",
            f"{count:,} replicates{', linearised' if linearised else ''}, about the {centre}, scale {self.scale:.4g}",
            df=self.df or rank,
            rank=min(count - (not self.mse), rank + 1),
            not_estimable=lost_parameters(influence, matrix, lost, "PSU", "Merge rare categories."),
            replicates=estimates,
            units=(Units.of(influence, self.gap, "PSU", psus),) if 1 < psus.size < data.size else (),
        )


def _treated_alike(multipliers: Array, data: Data) -> Groups:
    """The groups of rows that every replicate multiplies alike, as it does those of one PSU."""
    mixture = np.random.default_rng(0).uniform(1, 2, len(multipliers))
    rounded = np.round(multipliers / multipliers.max() * _LEVELS)
    return compact(np.unique((rounded.T * mixture).sum(axis=1), return_inverse=True)[1], data.kept)


def _columns_of(weights: Any) -> list[Any]:
    if isinstance(weights, list | tuple):
        columns = list(weights) if all(hasattr(column, "__len__") for column in weights) else []
    elif isinstance(weights, np.ndarray):
        columns = list(weights.T) if weights.ndim == 2 else []
    else:
        frame = from_library(weights) if len(getattr(weights, "shape", ())) == 2 else None
        columns = [] if frame is None else [series.to_native() for series in frame.iter_columns()]
    if len(columns) < 2:
        raise InputError(
            "replicate_weights takes two columns or more, one for each replicate: a frame such as "
            "df.filter(like='repwt'), a matrix, or a list of columns or of their names."
        )
    return columns
