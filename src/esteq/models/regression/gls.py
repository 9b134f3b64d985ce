"""Whitening, which makes generalised least squares ordinary."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from esteq.data.arrays import as_data, is_sparse
from esteq.errors import ConvergenceError, InputError
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import dense, scale_rows
from esteq.models.inputs.sample import Sample
from esteq.models.least_squares import conditioned, regress

_SETTLED = 1e-10  # a change in the autocorrelation far below any digit that is reported
_MAX_ROUNDS = 200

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
        if not Bread(sigma).is_symmetric:
            raise np.linalg.LinAlgError
        factor = np.linalg.cholesky(sigma)
    except np.linalg.LinAlgError:
        raise InputError(
            "sigma must be finite, symmetric and positive definite, as a covariance is."
        ) from None
    return lambda X: solve_triangular(factor, dense(X), lower=True)


def autoregressive(sample: Sample, rho: Any) -> Whiten:
    """The whitening for errors with correlation `rho` to the power of the distance between rows."""
    if not (isinstance(rho, Real) and -1 < float(rho) < 1):
        raise InputError(f"ar1 must be a correlation between -1 and 1, or 'estimate'; got {rho!r}.")
    kept, n = sample.kept, sample.rows.n
    carried = np.append(0.0, float(rho) ** (np.ones(n - 1, int) if kept is None else np.diff(kept)))
    scale, previous = 1 / np.sqrt(1 - carried**2), np.maximum(np.arange(n) - 1, 0)

    def whiten(X: Any) -> Any:
        lagged = X[previous] if is_sparse(X) else np.roll(X, 1, axis=0)
        return scale_rows(X - scale_rows(lagged, carried), scale)

    return whiten


def autocorrelation(sample: Sample) -> float:
    """The iterated Prais–Winsten estimate: the slope of each residual on the one before."""
    X, kept = conditioned(sample).X, sample.kept
    y = sample.y if sample.offset is None else sample.y - sample.offset
    pairs = np.arange(1, len(y)) if kept is None else 1 + np.flatnonzero(np.diff(kept) == 1)
    rho = 0.0
    for _ in range(_MAX_ROUNDS):
        whiten = autoregressive(sample, rho)
        residuals = y - X @ regress(whiten(y[:, None])[:, 0], whiten(X))
        before = residuals[pairs - 1]
        with np.errstate(all="ignore"):
            rho, last = float(residuals[pairs] @ before / (before @ before)), rho
        if not abs(rho) < 1:
            break
        if abs(rho - last) < _SETTLED:
            return rho
    raise ConvergenceError(
        f"The residuals' autocorrelation does not settle between -1 and 1: it reached {rho:.4g}. The errors "
        "may not be stationary. Difference the series, or give ar1 a value."
    )
