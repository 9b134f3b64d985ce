"""The result of `ols`: sums of squares, leverage and intervals for new observations."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.scores import require_unchanged
from esteq.data.arrays import read_only
from esteq.data.rows import Rows
from esteq.errors import InputError
from esteq.linalg.matrices import across, dense, times
from esteq.models import effects
from esteq.models.least_squares import constant_column
from esteq.models.regression import Regression
from esteq.models.sample import Sample
from esteq.results.estimate import Estimate
from esteq.solve.root import Root


class OLSFit(Regression):
    """The result of `ols`. In a generalised fit, sums of squares and leverage are those of whitened rows.

    Attributes
    ----------
    rho : float or None
        The errors' autocorrelation, in a fit with `ar1`.
    """

    def __init__(
        self, *arguments: Any, ones: Array | None, rho: float | None, ridge: bool, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self.rho, self._ones, self._ridge = rho, ones, ridge

    @cached_property
    def rss(self) -> float:
        """The weighted residual sum of squares."""
        return residual_squares(self._root, self._sample, *self._data)

    @cached_property
    def df_resid(self) -> float:
        """n − p; for ridge, n less the total leverage."""
        return self.nobs - (
            self._sample.total(self.leverage, weighted=False) if self._ridge else len(self.params)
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
    def _null(self) -> tuple[float, bool]:
        """The total sum of squares, and whether the regressors span a constant, about which it is taken."""
        (y, X), counts = self._data, self._sample.counts
        ones = np.ones(len(y)) if self._ones is None else self._ones
        if counts is not None:
            y, X, ones, counts = (column[counts > 0] for column in (y, X, ones, counts))
        weighted = ones if counts is None else counts * ones
        if not (centred := constant_column(self._sample.X) is not None):
            first, second = self._solved(np.eye(X.shape[1]))
            centred = bool(
                abs(ones - times(X, first @ (second.T @ across(X, weighted)))).max() < 1e-7 * abs(ones).max()
            )
        squares = (y - centred * ones * (weighted @ y) / (weighted @ ones)) ** 2
        return float(squares.sum() if counts is None else counts @ squares), centred

    @property
    def r2(self) -> float:
        """1 − RSS/TSS, with TSS about the mean if the regressors span a constant, and else about zero."""
        return 1 - self.rss / self._null[0] if self._null[0] else np.nan

    @property
    def r2_adj(self) -> float:
        """R² with each sum of squares divided by its degrees of freedom."""
        return 1 - (1 - self.r2) * (self.nobs - self._null[1]) / self.df_resid

    @property
    def loglik(self) -> float:
        """The normal log-likelihood of an ordinary fit, or a weighted one whose weights are precisions."""
        if self._ones is not None or self._ridge:
            return super().loglik
        weights, n = self.weights, self.nobs
        logs = (
            0
            if weights is None
            else self._sample.total(np.log(np.where(weights > 0, weights, 1)), weighted=False)
        )
        return normal_loglik(self.rss, n, logs)

    @cached_property
    def leverage(self) -> Array:
        """The diagonal of the hat matrix, w xᵀ(XᵀWX)⁻¹x; with `freq`, that of one copy of each row."""
        X, leverage = self._data[1], np.zeros(self._sample.rows.n)

        def block_leverage(block: Any) -> list[tuple[Array, Array]]:
            first, second = self._solved(X[block.rows])
            hat = np.einsum("ij,ij->i", first, dense(second))
            return [(block.rows, hat if block.weights is None else hat * block.weights)]

        for rows, values in self._root.reduce(block_leverage):
            leverage[rows] = values
        return read_only(leverage)

    @checks_keywords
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
        X, offset, labels = effects.new_rows(self._sample, new, offset)
        if interval == "mean":
            if weights is not None:
                raise InputError("weights= plays no part in an interval for the mean.")
            return self._predictions(X, offset, labels)
        if self._ones is not None or self._ridge:
            raise InputError(
                "An interval for a new observation needs unbiased estimates and an error that is independent "
                "of the data's, which ridge and generalised least squares do not give. Use interval='mean'."
            )
        noise = self.sigma2 / self._precisions(new, weights, Rows(X.shape[0]))
        note = "For a new observation, this assumes normal errors of constant variance."
        return self.with_cov("model")._predictions(X, offset, labels, noise=noise, notes=[note])

    def _precisions(self, new: Any, weights: Any, rows: Rows) -> Array:
        source = self._sample.source
        if weights is None and self.weights is not None:
            weights = self.weights if new is None else source and source.named.get("weights")
            if weights is None:
                raise InputError(
                    "The fit is weighted, so a new observation needs its own weight. Pass weights=."
                )
        precisions = effects.new_column(self._sample, new, 1 if weights is None else weights, rows, "weights")
        if not (precisions > 0).all():
            raise InputError("The weight of a new observation must be positive, or its variance is infinite.")
        return precisions

    def _statistics(self) -> list[tuple[str, str]]:
        kind = "" if self._null[1] else ", about zero"
        return [("R²", f"{self.r2:.4f}{kind}; residual standard deviation {np.sqrt(self.sigma2):.4g}")]


def normal_loglik(rss: float, n: int, log_weights: float) -> float:
    return float(log_weights - n * (np.log(2 * np.pi * rss / n) + 1)) / 2


def residual_squares(root: Root, sample: Sample, y: Array, X: Any) -> float:
    if sample.whole is not None:
        from esteq.dask.models.results import over_parts

        return over_parts(root, residual_squares)
    require_unchanged(root)
    return sample.total((y - times(X, root.params)) ** 2)
