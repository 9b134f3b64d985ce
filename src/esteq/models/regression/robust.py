"""Regression that bounds the influence of large residuals."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any, NamedTuple, Unpack

import numpy as np

from esteq._types import Array
from esteq.cov.model import ModelBased
from esteq.cov.options import one_of, positive
from esteq.data.arrays import read_only
from esteq.errors import ConvergenceError, IdentificationError
from esteq.influence.base import to_directions
from esteq.linalg.matrices import gram, inverse_root
from esteq.models.inputs.arguments import Shared, model_entry, read
from esteq.models.inputs.over_rows import by_row
from esteq.models.inputs.sample import Sample
from esteq.models.least_squares import Conditioned, conditioned, regress
from esteq.models.prediction.result import Regression
from esteq.solve.loop import SolverFailure, Step, iterate
from esteq.solve.root import Root

NORMAL_MAD = 0.6745  # to the four digits that R's rlm uses
_HALF_TIE = 1e-12  # relative; cumulative weights this close to a half are a half
_ZERO_SCALE = 1e-13  # beside a typical outcome, a scale this small is rounding
_MAX_STEPS = 2000  # reweighting converges only linearly
# Steps, in units of the scale, at which reweighting stops: for a start in the right basin, for a start from
# which Newton's method takes over, and for a median's scale, which nothing refines.
_ROUGH, _NEAR, _FINAL = 1e-2, 1e-3, 1e-11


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
    from esteq.equations.losses import bounded

    return np.divide(bounded(u, loss, k), u, out=np.ones(len(u)), where=u != 0)


def _median(values: Array, counts: Array | None) -> float:
    if counts is None:
        half = len(values) // 2
        values = np.partition(values, half)  # several times faster than np.median
        return float(values[half] if len(values) % 2 else (values[:half].max() + values[half]) / 2)
    order = np.argsort(values)
    below = np.cumsum(counts[order])
    return float(
        values[order[np.searchsorted(below, below[-1] / 2 * np.array([1 - _HALF_TIE, 1 + _HALF_TIE]))]].mean()
    )


class _Point(NamedTuple):
    beta: Array  # the coefficients, then the scale


def _reweighted(
    y: Array, rows: Conditioned, beta: Array, loss: str, k: float, rule: Any, target: float, tolerance: float
) -> tuple[Array, float]:
    """The coefficients and scale from iteratively reweighted least squares, which never raises the loss."""
    from esteq.equations.linear import HUBER

    X, counts = rows.X, rows.counts
    sizes = abs(y - X @ beta)
    first = (_median(sizes, counts) / NORMAL_MAD if isinstance(rule, str) else rule) or sizes.mean()
    floor = _ZERO_SCALE * (_median(abs(y), None) or first)

    def propose(point: _Point) -> Step:
        residuals, last = y - X @ point.beta[:-1], point.beta[-1]
        scale = last
        if rule == "mad":
            scale = _median(abs(residuals), counts) / NORMAL_MAD
        elif rule == "joint":
            scale = np.sqrt(
                np.average(np.minimum(residuals**2, (HUBER * last) ** 2), weights=counts) / target
            )
        if not scale > floor:
            raise IdentificationError(
                "So many rows lie exactly on one plane that the robust scale is zero. Give scale= a value, "
                "or use a model for an outcome with many ties."
            )
        weights = _downweight(residuals / scale, loss, k)
        step = regress(residuals, X, weights if counts is None else weights * counts)
        change = max(np.linalg.norm(X @ step) / np.sqrt(len(y)), abs(scale - last))
        return Step(np.append(step, scale - last), (change - floor / 100) / scale)

    try:
        start = np.append(beta, first)
        point, step = iterate(_Point, propose, None, start, tolerance=tolerance, max_steps=_MAX_STEPS)
    except SolverFailure as failure:
        if failure.reason == "singular":
            raise IdentificationError(
                f"The {loss} loss gives no weight to the rows that would determine some coefficient. "
                "Use loss='huber', or a larger k or scale."
            ) from None
        last = rows.back @ failure.at[:-1]
        raise ConvergenceError("The robust scale does not settle. Use another scale=.", [last]) from None
    found = point.beta + step.move
    return found[:-1], float(found[-1])


def _huber_covariance(root: Root, sample: Sample, scale: float, loss: str, k: float) -> Array:
    """Huber's formula for errors that are symmetric and alike, with his small-sample factor."""
    from esteq.equations.losses import LOSSES, bounded

    sample.require_all_rows("Huber's covariance", "it works on all the residuals together")
    rows, n, width = conditioned(sample), root.nobs, sample.X.shape[1]
    p = rows.X.shape[1]
    u = rows.take(sample.y - sample.X @ root.params[:width]) / scale
    slopes = LOSSES[loss].slope(u / k)
    mean = partial(np.average, weights=rows.counts)
    factor = 1 + p * mean((slopes / mean(slopes) - 1) ** 2) / (n - 1)
    variance = (scale * factor / mean(slopes)) ** 2 * mean(bounded(u, loss, k) ** 2) * n / (n - p)
    half = rows.back @ inverse_root(gram(rows.X, rows.counts))
    matrix = np.diag(np.diag(root.basis @ root.sandwich(root.meat) @ root.basis.T))  # for the scale
    matrix[:width, :width] = variance * half @ half.T
    back = to_directions(root.basis)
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
    loss : {"huber", "bisquare", "andrews", "cauchy", "fair", "hampel", "ullah", "welsch"}
        All but "huber" and "fair" have several minima; the search starts from Huber's estimates.
    k : float, optional
        The tuning constant. By default, the one that is 95% efficient for normal errors.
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
    from esteq.equations.losses import LOSSES

    loss = one_of(loss, "loss", LOSSES)
    k = LOSSES[loss].k if k is None else positive(k, "k")
    scale = one_of(scale, "scale", ("joint", "mad")) if isinstance(scale, str) else positive(scale, "scale")
    why = "a median needs all the residuals, which scale='joint' does not" if scale == "mad" else None
    sample = read(y, X, weights=weights, freq=freq, cluster=cluster, cov=cov, why_not_dask=why, **shared)
    rows, joint = conditioned(sample), scale == "joint"
    y, p = rows.take(sample.y), rows.X.shape[1]
    shrink = 1 - p / sample.nobs
    search = partial(_reweighted, y, rows, rule=scale, target=shrink * linear.huber_variance())
    beta = regress(y, rows.X, rows.counts)
    if loss != "huber":
        beta, _ = search(beta, "huber", linear.HUBER, tolerance=_ROUGH)
    beta, size = search(beta, loss, k, tolerance=_FINAL if scale == "mad" else _NEAR)
    start, data = rows.back @ beta, (sample.y, sample.X)
    psi = partial(linear.robust, loss=loss, k=k, scale=None if joint else size, shrink=shrink)
    start, names = (np.append(start, size), sample.names_with("scale")) if joint else (start, sample.names)
    problem = sample.pose_by_part(psi, lambda rows: (rows, (rows.y, rows.X)), start, names, made=data)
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
