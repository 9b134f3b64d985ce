"""Whitening, which makes generalised least squares ordinary."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.arrays import as_data
from esteq.data.groups import compact, in_runs
from esteq.errors import ConvergenceError, InputError
from esteq.linalg.bread import is_symmetric
from esteq.linalg.matrices import dense, scale_rows
from esteq.models.inputs.sample import Sample
from esteq.models.least_squares import conditioned, regress
from esteq.solve.loop import SolverFailure, Step, iterate

_SETTLED = 1e-10  # a change in the autocorrelation far below any digit that is reported

Whiten = Callable[[Any], Any]  # takes a matrix with the sample's rows to one with uncorrelated errors


def known(sample: Sample, sigma: Any) -> Whiten:
    """The whitening for errors whose covariance is a multiple of `sigma`: a matrix, or its diagonal."""
    from scipy.linalg import solve_triangular

    sigma, kept, n = np.asarray(dense(as_data(sigma))), sample.kept, sample.given.n
    if sigma.shape not in ((n,), (n, n)) or sigma.dtype.kind not in "iuf":
        raise InputError(
            f"sigma must be an ({n}, {n}) matrix of numbers, or its diagonal; got {sigma.shape}."
        )
    sigma = sigma if kept is None else sigma[np.ix_(*[kept] * sigma.ndim)]
    variances = sigma if sigma.ndim == 1 else np.diag(sigma)
    sample.require(
        (variances > 0) & np.isfinite(variances), variances, "sigma", "must have positive variances"
    )
    if sigma.ndim == 1:
        return partial(scale_rows, by=variances**-0.5)
    try:
        if not is_symmetric(sigma):
            raise np.linalg.LinAlgError
        factor = np.linalg.cholesky(sigma)
    except np.linalg.LinAlgError:
        raise InputError(
            "sigma must be finite, symmetric and positive definite, as a covariance is."
        ) from None
    return lambda X: solve_triangular(factor, dense(X), lower=True)


def series_of(sample: Sample) -> Array:
    """The series that each row is in: its cluster, since clusters are independent, or else one for all."""
    clusters = sample.cluster_codes(sample.covariance)
    series = compact(np.maximum(clusters[0], 0) if clusters else np.zeros(sample.rows.n, np.intp))
    if len(clusters) > 1 or not in_runs(series):
        raise InputError(
            "With ar1, each cluster is a series of its own. Give one column of clusters, and sort the rows by it "
            "and by time; or use esteq.gee with correlation='ar1'."
        )
    if sample.source is not None:
        sample.source.require_time_order(
            "ar1", series.codes, "if they are in order, leave that out of the frame."
        )
    return series.codes


def _distances(sample: Sample, series: Array) -> Array:
    """How many periods each row comes after the one before; infinite for the first of a series."""
    return np.append(np.inf, np.where(np.diff(series) == 0, np.diff(sample.selection.positions), np.inf))


def autoregressive(sample: Sample, series: Array, rho: Any) -> Whiten:
    """The whitening for errors with correlation `rho` to the power of the distance between rows."""
    if not (isinstance(rho, Real) and -1 < float(rho) < 1):
        raise InputError(f"ar1 must be a correlation between -1 and 1, or 'estimate'; got {rho!r}.")
    carried = float(rho) ** _distances(sample, series)
    scale, previous = 1 / np.sqrt(1 - carried**2), np.arange(sample.rows.n) - 1
    return lambda X: scale_rows(X - scale_rows(X[previous], carried), scale)


class _Point(NamedTuple):
    beta: Array  # the autocorrelation alone


def autocorrelation(sample: Sample, series: Array) -> float:
    """The iterated Prais–Winsten estimate: the slope of each residual on the one before."""
    X, y = conditioned(sample).X, sample.y - sample.shift
    pairs = np.flatnonzero(_distances(sample, series) == 1)

    def propose(point: _Point) -> Step:
        whiten = autoregressive(sample, series, point.beta[0])
        residuals = y - X @ regress(whiten(y[:, None])[:, 0], whiten(X))
        before = residuals[pairs - 1]
        rho = residuals[pairs] @ before / (before @ before)
        if not abs(rho) < 1:
            raise SolverFailure("no progress", np.array([rho]))
        return Step(rho - point.beta, abs(rho - point.beta[0]))

    try:
        with np.errstate(all="ignore"):
            point, step = iterate(_Point, propose, None, np.zeros(1), tolerance=_SETTLED)
    except SolverFailure as failure:
        raise ConvergenceError(
            f"The residuals' autocorrelation does not settle between -1 and 1: it reached {failure.at[0]:.4g}. "
            "The errors may not be stationary. Difference the series, or give ar1 a value."
        ) from None
    return float(point.beta[0] + step.move[0])
