"""Whitening, which makes generalised least squares ordinary."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.arrays import as_data, is_sparse
from esteq.data.groups import compact, in_runs
from esteq.errors import ConvergenceError, InputError
from esteq.linalg.bread import Bread, is_symmetric
from esteq.linalg.matrices import dense, gram, scale_rows
from esteq.models.columns import side_by_side
from esteq.models.inputs.sample import Sample
from esteq.models.least_squares import conditioned, regress
from esteq.solve.loop import SolverFailure, Step, iterate

_SETTLED = 1e-10  # a change in the autocorrelation far below any digit that is reported

Whiten = Callable[[Any], Any]  # takes a matrix with the sample's rows to one with uncorrelated errors


def known(sample: Sample, sigma: Any) -> Whiten:
    """The whitening for errors whose covariance is a multiple of `sigma`: a matrix, or its diagonal."""
    from scipy.linalg import solve_triangular

    given, sigma, kept, n = sigma, np.asarray(dense(as_data(sigma))), sample.kept, sample.given.n
    if sigma.shape not in ((n,), (n, n)) or sigma.dtype.kind not in "iuf":
        raise InputError(
            f"sigma must be an ({n}, {n}) matrix of numbers, or its diagonal; got {sigma.shape}."
        )
    if sigma.ndim == 1:
        sample.given.check(given, n, "sigma")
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
    distances = _distances(sample, series)
    carried = np.power(float(rho), distances, out=np.full(len(distances), float(rho)), where=distances > 1)
    scale = 1 / np.sqrt(1 - carried**2)
    return lambda X: scale_rows(X - scale_rows(_previous(X), carried), scale)


def _previous(X: Any) -> Any:
    return X[np.arange(X.shape[0]) - 1] if is_sparse(X) else np.roll(X, 1, axis=0)


class _Point(NamedTuple):
    beta: Array  # the autocorrelation alone


def autocorrelation(sample: Sample, series: Array) -> float:
    """The iterated Prais–Winsten estimate: the slope of each residual on the one before.

    With Z = [X, y], a whitened row is a multiple of ΔZ + (1 − ρᵈ)Z₋₁, where d is its distance from the row before.
    So the cross-products of [ΔZ, Z₋₁] at each distance are all that the iteration needs.
    """
    X, y, distances = conditioned(sample).X, sample.y - sample.shift, _distances(sample, series)
    Z = side_by_side(X, (y - X @ regress(y, X))[:, None])  # residuals lose no digits to a close fit
    before, identity = _previous(Z), np.eye(Z.shape[1])
    both = side_by_side(Z - before, before)
    products = {d: gram(both[distances == d]) for d in np.unique(distances[distances > 1])}
    products[1] = gram(both, 1.0 * (distances == 1))

    def whitened(distance: float, rho: float) -> Array:
        mix = np.vstack([identity, (1 - rho**distance) * identity])
        return mix.T @ products[distance] @ mix / (1 - rho ** (2 * distance))

    def propose(point: _Point) -> Step:
        squares: Any = sum(whitened(distance, point.beta[0]) for distance in products)
        residual = np.append(-Bread(squares[:-1, :-1]).solve(squares[:-1, -1]), 1)
        change, level = (products[1][:, len(identity) :] @ residual).reshape(2, -1) @ residual
        rho = 1 + change / level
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
