"""The result of `ols`: sums of squares, leverage and intervals for new observations."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from esteq._keywords import checks_keywords
from esteq._revival import is_reviving
from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.data.arrays import read_only
from esteq.data.lazy import if_at_hand
from esteq.errors import CovarianceError, InputError
from esteq.influence.root import require_unchanged
from esteq.linalg.matrices import across, dense, times
from esteq.models.inputs.keyword_columns import clusters_of
from esteq.models.inputs.over_rows import by_row, predicts, summed
from esteq.models.inputs.sample import Sample
from esteq.models.least_squares import MISSES_CONSTANT, constant_column
from esteq.models.prediction import scenarios
from esteq.models.prediction.result import Regression
from esteq.models.regression.absorbed import estimated, slopes_of, within
from esteq.models.regression.absorbed_fit import AbsorbedFit
from esteq.results.estimate import Estimate
from esteq.results.fit import Unavailable
from esteq.solve.root import Root

_LEVERAGE_ENTRIES = 2**20  # of the design, that are held as floats at one time


class _Squares(NamedTuple):
    residual: float
    total: float  # about the mean if `centred`, and else about zero
    centred: bool  # whether the regressors span a constant
    log_weights: float


class OLSFit(Regression):
    """The result of `ols`. In a generalised fit, sums of squares and leverage are those of whitened rows.

    Attributes
    ----------
    rho : float or None
        The errors' autocorrelation, in a fit with `ar1`.
    """

    def __init__(
        self,
        *arguments: Any,
        ones: Array | None = None,
        rho: float | None = None,
        ridge: bool = False,
        **options: Any,
    ) -> None:
        """`ones` is what whitening made of a column of ones."""
        super().__init__(*arguments, **options)
        self.rho, self._ones, self._ridge = rho, ones, ridge

    def _chosen(self, cov: Any, cluster: Any) -> Covariance:
        covariance, sample = super()._chosen(cov, cluster), self._sample
        if self.rho and clusters_of(covariance) and not (clusters_of(sample.covariance) or is_reviving()):
            raise CovarianceError("ar1 took all the rows for one series. Call ols again with cluster=.")
        return covariance

    @property
    def rss(self) -> float:
        """The weighted residual sum of squares."""
        return self._squares.residual

    @cached_property
    def df_resid(self) -> float:
        """n − p; for ridge, n less the total leverage."""
        if not self._ridge:
            return self.nobs - estimated(self._root)
        return self.nobs - self._sample.sum_of(
            self, lambda fit: fit._sample.total(fit.leverage, weighted=False)
        )

    @property
    def sigma2(self) -> float:
        """The error variance, RSS/(n − p)."""
        return self.rss / self.df_resid

    def _solved(self, X: Any) -> tuple[Array, Array]:
        """F and G such that FGᵀ = X(XᵀWX)⁻¹Xᵀ, made in the root's well-conditioned directions."""
        root, left = self._root, self._root.system.left
        return X @ root.basis @ root.inverse, X if left is None else X @ left.T

    @cached_property
    def _squares(self) -> _Squares:
        pilot = self._sample.pilot
        middle = float(np.median((pilot.y - pilot.shift)[pilot.mass > 0][:101]))  # any typical value will do
        residual, log_weights, about_zero, about_middle, first, mass, misses = self._sums(
            self._nearest_constant(), middle
        )
        total = about_zero if misses else max(about_middle - first**2 / mass, 0.0)
        return _Squares(residual, total, not misses, log_weights)

    @property
    def _constant(self) -> Array:
        """What a column of ones has become in the rows of ψ."""
        return np.ones(self._sample.rows.n) if self._ones is None else self._ones

    def _nearest_constant(self) -> Array:
        """The coefficients whose fitted values come closest to `_constant`."""
        identity = np.eye(self._sample.X.shape[1])
        if (found := constant_column(self._sample.pilot.X)) is not None:
            return identity[found[0]] / found[1]
        first, second = self._solved(identity)
        return first @ (second.T @ self._column_totals())

    @summed
    def _column_totals(self) -> Array:
        X, counts = self._data[1], self._sample.mass
        used = slice(None) if counts.all() else counts > 0
        return across(X[used], (counts * self._constant)[used])

    @summed
    def _sums(self, constant: Array, middle: float) -> tuple[float, ...]:
        """All that `_squares` needs, in one pass. Squares about `middle` lose no digits to a large mean."""
        (y, X), sample, ones = self._data, self._sample, self._constant
        logs = 0.0
        if sample.weights is not None:
            logs = sample.total(np.log(np.where(sample.weights > 0, sample.weights, 1)), weighted=False)
        misses = abs(times(X, constant) - ones) > MISSES_CONSTANT * abs(ones).max()
        shifted = y - middle * ones
        terms = y**2, shifted**2, shifted * ones, ones**2, misses
        return residual_squares(self._root, sample, y, X), logs, *map(sample.total, terms)

    @property
    def r2(self) -> float:
        """1 − RSS/TSS, with TSS about the mean if the regressors span a constant, and else about zero."""
        return 1 - self.rss / self._squares.total if self._squares.total else np.nan

    @property
    def r2_adj(self) -> float:
        """R² with each sum of squares divided by its degrees of freedom."""
        return 1 - (1 - self.r2) * (self.nobs - self._squares.centred) / self.df_resid

    @property
    def loglik(self) -> float:
        """The normal log-likelihood of an ordinary fit, or a weighted one whose weights are precisions."""
        if self._ones is not None or self._ridge:
            return super().loglik
        n = self.nobs
        return float(self._squares.log_weights - n * (np.log(2 * np.pi * self.rss / n) + 1)) / 2

    @cached_property
    @by_row
    def leverage(self) -> Array:
        """The diagonal of the hat matrix, w xᵀ(XᵀWX)⁻¹x; with `freq`, that of one copy of each row."""
        require_unchanged(self._root)
        X, sample = self._data[1], self._sample
        leverage, counted = np.zeros(sample.rows.n), np.flatnonzero(sample.mass)
        for rows in np.array_split(counted, 1 + len(counted) * X.shape[1] // _LEVERAGE_ENTRIES):
            first, second = self._solved(X[rows])
            leverage[rows] = np.einsum("ij,ij->i", first, dense(second))
        return read_only(leverage if sample.weights is None else leverage * sample.weights)

    @checks_keywords
    @predicts
    def predict(  # type: ignore[override]
        self, new: Any = None, *, interval: str = "mean", weights: Any = None, offset: Any = None
    ) -> Estimate:
        """A prediction for each row, with `.se` and `.conf_int()`.

        Parameters
        ----------
        new : frame or matrix, optional
            A frame if the model has a formula, and otherwise rows of X. By default, the rows used.
        interval : {"mean", "observation"}
            What the errors and intervals are for. Those for a new observation rest on normal errors of
            constant variance, whatever the fit's covariance.
        weights : column or number, optional
            For a new observation after a weighted fit: its weight, read as a precision.
        offset : column or number, optional
            That of the new rows, where the model's was not taken from the frame.

        Examples
        --------
        >>> import esteq
        >>> fit = esteq.ols("y ~ x", {"y": [1, 2, 4, 7], "x": [0, 1, 2, 3]})
        >>> fit.predict({"x": [4]}, interval="observation").conf_int().round(2)
        array([[ 3.69, 13.31]])
        """
        if interval not in ("mean", "observation"):
            raise InputError(f"interval must be 'mean' or 'observation'; got {interval!r}.")
        rows = scenarios.to_predict(self._sample, new, offset)
        if interval == "mean":
            if weights is not None:
                raise InputError("weights= plays no part in an interval for the mean.")
            return self._predictions(rows)
        if self._ones is not None or self._ridge:
            raise InputError(
                "An interval for a new observation needs unbiased estimates and an error that is independent "
                "of the data's, which ridge and generalised least squares do not give. Use interval='mean'."
            )
        noise = self.sigma2 / self._precisions(new, weights, rows)
        note = "For a new observation, this assumes normal errors of constant variance."
        return self.with_cov("model")._predictions(rows, noise=noise, notes=[note])

    def _precisions(self, new: Any, weights: Any, rows: scenarios.NewRows) -> Array:
        source = self._sample.source
        if weights is None and self.weights is not None:
            weights = self.weights if new is None else source and source.named.get("weights")
            if weights is None:
                raise InputError(
                    "The fit is weighted, so a new observation needs its own weight. Pass weights=."
                )
        precisions = rows.numbers(1 if weights is None else weights, "weights")
        if not (precisions > 0).all():
            raise InputError("The weight of a new observation must be positive, or its variance is infinite.")
        return precisions

    def _statistics(self) -> list[tuple[str, str]]:
        return if_at_hand(self._goodness_of_fit, list)

    def _goodness_of_fit(self) -> list[tuple[str, str]]:
        kind = "" if self._squares.centred else ", about zero"
        spread = f"{np.sqrt(self.sigma2):.4g}" + ("" if self._sample.weights is None else " at weight 1")
        return [("R²", f"{self.r2:z.4f}{kind}; residual standard deviation {spread}")]


class AbsorbedOLSFit(AbsorbedFit, OLSFit):  # type: ignore[misc]
    """The result of `ols` with absorbed effects. Its sums of squares leave out singletons, as `nobs` does."""

    @cached_property
    def _squares(self) -> _Squares:
        sample = self._counting
        y = sample.y - sample.shift
        centred = len(slopes_of(sample)) < len(sample.absorbed) or constant_column(sample.X) is not None
        middle = sample.total(y) / sample.total_mass if centred else 0.0
        weights = sample.weights_and_freq[0]
        logs = sample.total(np.log(np.where(weights > 0, weights, 1)), weighted=False)
        return _Squares(sample.total(self.residuals**2), sample.total((y - middle) ** 2), centred, logs)

    @cached_property
    def r2_within(self) -> float:
        """The R² of the regressors once the effects have been partialled out of them and of the outcome."""
        sample = self._counting
        y = np.where(sample.mass > 0, sample.y - sample.shift, 0)
        total = sample.total(within(sample, y) ** 2)
        return 1 - self.rss / total if total else np.nan

    @property
    def leverage(self) -> Array:
        """Not available, as that of crossed effects would take a solve for every row."""
        raise Unavailable("A fit with absorbed effects has no .leverage. Write C(name) among the regressors.")

    def _statistics(self) -> list[tuple[str, str]]:
        lines = super()._statistics()
        return lines and [*lines, ("Within R²", f"{self.r2_within:z.4f}")]


def residual_squares(root: Root, sample: Sample, y: Array, X: Any) -> float:
    require_unchanged(root)
    return sample.total((y - times(X, root.params)) ** 2)
