"""Regression that bounds the influence of large residuals."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any, Unpack

import numpy as np

from esteq._types import Array
from esteq.cov.coordinates import from_parameters
from esteq.cov.model import ModelBased
from esteq.cov.options import one_of, positive
from esteq.data.arrays import read_only
from esteq.errors import ConvergenceError, IdentificationError
from esteq.linalg.matrices import gram, inverse_root
from esteq.models.arguments import Shared, model_entry, read
from esteq.models.least_squares import Conditioned, conditioned, regress
from esteq.models.over_rows import by_row
from esteq.models.regression import Regression
from esteq.models.sample import Sample
from esteq.solve.root import Root

NORMAL_MAD = 0.6745  # to the four digits that R's rlm uses


class RobustFit(Regression):
    """The result of `robust`.

    Attributes
    ----------
    scale : float
        The scale of the residuals.
    """

    def __init__(self, *arguments: Any, scale: float, loss: str, k: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.scale, self._loss, self._k = scale, loss, k

    @cached_property
    @by_row
    def robust_weights(self) -> Array:
        """How much each row counts beside one with no residual, from 0 to 1."""
        return read_only(_downweight(self.residuals / self.scale, self._loss, self._k))


def _downweight(u: Array, loss: str, k: float) -> Array:
    from esteq.equations.linear import bounded

    return np.divide(bounded(u, loss, k), u, out=np.ones(len(u)), where=u != 0)


def _median(values: Array, counts: Array | None) -> float:
    if counts is None:
        return float(np.median(values))
    order = np.argsort(values)
    below = np.cumsum(counts[order])
    return float(
        values[order[np.searchsorted(below, below[-1] / 2 * np.array([1 - 1e-12, 1 + 1e-12]))]].mean()
    )


def _reweighted(
    y: Array, rows: Conditioned, beta: Array, loss: str, k: float, rule: Any, target: float, tolerance: float
) -> tuple[Array, float]:
    """The coefficients and scale from iteratively reweighted least squares, which never raises the loss."""
    from esteq.equations.linear import HUBER

    X, counts = rows.X, rows.counts
    residuals, floor = y - X @ beta, 1e-13 * _median(abs(y), None)
    scale = _median(abs(residuals), counts) / NORMAL_MAD if isinstance(rule, str) else rule
    scale = first = scale or abs(residuals).mean()
    for _ in range(2000):
        last = scale
        if rule == "mad":
            scale = _median(abs(residuals), counts) / NORMAL_MAD
        elif rule == "joint":
            scale = np.sqrt(
                np.average(np.minimum(residuals**2, (HUBER * scale) ** 2), weights=counts) / target
            )
        if not scale > (floor or 1e-13 * first):
            raise IdentificationError(
                "So many rows lie exactly on one plane that the robust scale is zero. Give scale= a value, "
                "or use a model for an outcome with many ties."
            )
        weights = _downweight(residuals / scale, loss, k)
        try:
            step = regress(residuals, X, weights if counts is None else weights * counts)
        except np.linalg.LinAlgError:
            raise IdentificationError(
                "The bisquare loss gives no weight to the rows that would determine some coefficient. "
                "Use loss='huber', or a larger k or scale."
            ) from None
        move = X @ step
        beta, residuals = beta + step, residuals - move
        if max(np.sqrt(move @ move / len(y)), abs(scale - last)) <= tolerance * scale + floor / 100:
            return beta, float(scale)
    raise ConvergenceError("The robust scale does not settle. Use another scale=.", [rows.back @ beta])


def _huber_covariance(root: Root, sample: Sample, scale: float, loss: str, k: float) -> Array:
    """Huber's formula for errors that are symmetric and alike, with his small-sample factor."""
    from esteq.equations.linear import bounded

    sample.require_all_rows("Huber's covariance", "it works on all the residuals together")
    rows, n, width = conditioned(sample), root.nobs, sample.X.shape[1]
    p = rows.X.shape[1]
    u = rows.take(sample.y - sample.X @ root.params[:width]) / scale
    slopes = (abs(u) < k) * (1 if loss == "huber" else (1 - (u / k) ** 2) * (1 - 5 * (u / k) ** 2))
    mean = partial(np.average, weights=rows.counts)
    factor = 1 + p * mean((slopes / mean(slopes) - 1) ** 2) / (n - 1)
    variance = (scale * factor / mean(slopes)) ** 2 * mean(bounded(u, loss, k) ** 2) * n / (n - p)
    half = rows.back @ inverse_root(gram(rows.X, rows.counts))
    matrix = np.diag(np.diag(root.basis @ root.sandwich(root.meat) @ root.basis.T))  # for the scale
    matrix[:width, :width] = variance * half @ half.T
    back = from_parameters(root)
    return back @ matrix @ back.T


@model_entry
def robust(
    y: Any,
    X: Any,
    *,
    loss: str = "huber",
    k: float | None = None,
    scale: str | float = "joint",
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: Any = None,
    **shared: Unpack[Shared],
) -> RobustFit:
    r"""Robust regression: $\psi = x\,\rho'\{(y - x^\top\beta)/s\}$.

    It resists outliers in the outcome, not in the regressors.

    Parameters
    ----------
    y, X
        A formula and a frame; or the outcome and a design matrix, which is used as given.
    loss : {"huber", "bisquare"}
        The bisquare loss has several minima; the search starts from Huber's estimates.
    k : float, optional
        The tuning constant. By default 1.345 or 4.685, which are 95% efficient for normal errors.
    scale : "joint", "mad" or float
        "joint" adds s as the last parameter, by Huber's proposal 2, so the errors allow for it. "mad"
        takes the median absolute residual over 0.6745, as R's `rlm` does, and then treats it as known.
    weights, freq, cluster, cov, subset, nuisance, withhold
        As in `fit`, and with a formula they may name columns. `cov="model"` is Huber's formula.

    Examples
    --------
    >>> robust("y ~ x", {"y": [0, 1, 3, 3, 4, 6, 6, 70], "x": range(8)}, loss="bisquare")["x"].params.round(1)
    array([1.])
    """
    from esteq.equations import linear

    loss = one_of(loss, "loss", linear.TUNING)
    k = linear.TUNING[loss] if k is None else positive(k, "k")
    scale = one_of(scale, "scale", ("joint", "mad")) if isinstance(scale, str) else positive(scale, "scale")
    why = "a median needs all the residuals, which scale='joint' does not" if scale == "mad" else None
    sample = read(y, X, weights=weights, freq=freq, cluster=cluster, cov=cov, why_not_dask=why, **shared)
    rows, joint = conditioned(sample), scale == "joint"
    y, p = rows.take(sample.y), rows.X.shape[1]
    shrink = 1 - p / sample.nobs
    search = partial(_reweighted, y, rows, rule=scale, target=shrink * linear.huber_variance())
    beta = regress(y, rows.X, rows.counts)
    if loss != "huber":
        beta, _ = search(beta, "huber", linear.HUBER, tolerance=0.01)
    beta, size = search(beta, loss, k, tolerance=1e-11 if scale == "mad" else 1e-3)
    start, data = rows.back @ beta, (sample.y, sample.X)
    psi = partial(linear.robust, loss=loss, k=k, scale=None if joint else size, shrink=shrink)
    start, names = (np.append(start, size), sample.names_with("scale")) if joint else (start, sample.names)
    problem = sample.pose_by_part(psi, lambda rows: (rows, (rows.y, rows.X)), start, names)
    root = problem.solve()
    size = float(root.params[-1]) if joint else size
    formula = partial(_huber_covariance, sample=sample, scale=size, loss=loss, k=k)
    model = ModelBased(formula, "Huber's formula, for symmetric errors that are alike", root.nobs - p)
    applies = sample.weights is None
    return RobustFit(
        root, problem.layout, sample, psi, data, model if applies else None,
        title=f"Robust regression, {loss} loss with k = {k:g}", scale=size, loss=loss, k=k,
        notes=[] if joint else [f"The errors treat the scale, {size:.4g}, as known."],
    )  # fmt: skip
