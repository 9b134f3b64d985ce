"""Moments, ratios and quantiles."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.equations._domain import require_fraction, require_size
from esteq.errors import InputError


def mean(y: Array, mu: Array) -> Array:
    """The mean of a column, or of each column of a matrix: ψ = y − μ.

    Examples
    --------
    >>> import esteq
    >>> fit = esteq.fit(mean, np.log([1, 2, 4, 8]), init=0)
    >>> fit.transform(np.exp).params.round(3)  # the geometric mean
    array([2.828])
    """
    return y - mu


def moments(y: Array, theta: Array) -> tuple[Array, ...]:
    """The mean, then as many central moments as there are further parameters: ψₖ = (y − μ)ᵏ − mₖ.

    Examples
    --------
    >>> import esteq
    >>> esteq.fit(moments, [1, 2, 4, 7], init=[0, 1]).params  # the variance has divisor n
    array([3.5 , 5.25])
    """
    deviation = y - theta[0]
    power, equations = deviation, [deviation]
    for k in range(1, len(theta)):
        power = power * deviation
        equations.append(power - theta[k])
    return tuple(equations)


def correlation(x: Array, y: Array, theta: Array) -> tuple[Array, ...]:
    """Pearson's correlation. `theta` is the correlation, then the mean and variance of x and of y.

    Start the variances above zero.
    """
    require_size(theta, 5, "the correlation, then the mean and variance of x and of y")
    rho, mean_x, variance_x, mean_y, variance_y = theta
    product = (x - mean_x) * (y - mean_y)
    return product - rho * np.sqrt(variance_x * variance_y), *moments(x, theta[1:3]), *moments(y, theta[3:])


def ratio(y: Array, x: Array, theta: Array) -> Array:
    """The ratio of two means: ψ = y − θx. With y = d·z and x = d, it is the mean of z where d = 1."""
    return y - theta * x


def percentile(y: Array, q: Array, *, tau: float = 0.5) -> Array:
    """The value below which a share `tau` of a continuous y lies: ψ = τ − 1(y ≤ q)."""
    require_fraction(tau, "tau")
    return np.where(np.isnan(y), np.nan, tau - (y <= q))


def mean_deviation(y: Array, theta: Array) -> tuple[Array, Array]:
    """Twice the mean excess over the median, 2·E(y − m)₊. `theta` is that deviation, then the median."""
    require_size(theta, 2, "the deviation and the median")
    deviation, median = theta
    return 2 * np.maximum(y - median, 0) - deviation, percentile(y, median)


def meta_regression(
    y: Array, variance: Array, X: Array, theta: Array, *, studies: int
) -> tuple[Array, Array]:
    """Random-effects meta-regression by Paule and Mandel's method; a meta-analysis where X is all ones.

    With w = 1/(v + τ²) and r = y − Xβ, ψ = (X·w·r, w·r² − (k − p)/k). There is no root where the
    studies differ no more than their own variances explain: use `esteq.ols` with weights 1/v then.

    Parameters
    ----------
    y, variance : ndarray of shape (n,)
        Each study's estimate and its variance.
    theta : ndarray of shape (p + 1,)
        β, then log τ², the log of the variance between studies.
    studies : int
        k, the number of studies, counting those that `freq` repeats.
    """
    p = X.shape[1]
    require_size(theta, p + 1, "a coefficient for each column of X, then log tau^2")
    if studies <= p:
        raise InputError(f"studies is {studies}, but {p} coefficients need more studies than that.")
    residual = y - X @ theta[:-1]
    weighted = residual / (np.where(variance >= 0, variance, np.nan) + np.exp(theta[-1]))
    return X * weighted[:, None], weighted * residual - (studies - p) / studies
