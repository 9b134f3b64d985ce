"""The elementwise functions that records use beside those of NumPy and SciPy."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from esteq._types import Array

NAN_TESTS = (np.isnan, np.isfinite, np.isinf)

_FAR_TAIL = -30  # a little further out, the normal density underflows
_EXACT_INTEGERS = 2**53  # up to which a float holds every integer


def chain(a: Array, b: Array) -> Array:
    """A product in the chain rule."""
    return a * b


def inverse_mills(x: Array) -> Array:
    """The normal density over its distribution function, to full precision in both tails."""
    from scipy.special import erfcx, ndtr

    if np.min(x, initial=0) > _FAR_TAIL:  # this is quicker
        return np.exp(-0.5 * x * x) / (np.sqrt(2 * np.pi) * ndtr(x))
    return np.sqrt(2 / np.pi) / erfcx(x * -np.sqrt(0.5))


def gamma_density(a: Array, x: Array) -> Array:
    """The density of the gamma distribution, which is zero at the open end of an interval too."""
    from scipy.special import gammaln, xlogy

    return np.where(x == np.inf, 0.0, np.exp(xlogy(a - 1.0, x) - x - gammaln(a)))


def logistic(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def log_expit(x: Array) -> Array:
    return -np.logaddexp(0.0, -x)


def shift(top: Array) -> Array:
    """What is taken out before exponentiating. It cancels, so its derivative is taken as zero."""
    return np.where(np.isfinite(top), top, 0.0)


def one_unless_nan(x: Array) -> Array:
    """A factor that spoils a value where a parameter is outside its domain. It is flat, and makes no jump."""
    return np.where(np.isnan(x), np.nan, 1.0)


def trigamma(x: Array) -> Array:
    """The derivative of digamma: several times faster than SciPy's, which goes through Hurwitz's zeta."""
    if np.any(x <= 0):  # by reflection, since zeta would take a step for each unit below zero
        mirrored = trigamma(np.where(x > 0, x, 1 - x))
        return np.where(x > 0, mirrored, (np.pi / np.sin(np.pi * (x - np.rint(x)))) ** 2 - mirrored)
    total = 0.0
    for _ in range(10):  # ψ₁(x) = 1/x² + ψ₁(x + 1), until the asymptotic series is exact to rounding
        total, x = total + 1 / (x * x), x + 1
    inverse = 1 / (x * x)
    series = np.polyval([7 / 6, -691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6, 1], inverse)
    return total + inverse / 2 + series / x


def zeta(s: Array | float, x: Array) -> Array:
    """Hurwitz's zeta function, which SciPy does not offer as a ufunc."""
    from scipy import special

    return special.zeta(s, x)


def tetragamma(x: Array) -> Array:
    """The derivative of `trigamma`, likewise by reflection."""
    mirrored, angle = -2 * zeta(3.0, np.where(x > 0, x, 1 - x)), np.pi * (x - np.rint(x))
    with np.errstate(all="ignore"):
        return np.where(x > 0, mirrored, mirrored - 2 * np.pi**3 * np.cos(angle) / np.sin(angle) ** 3)


def as_float(x: Any) -> Any:
    return x.astype(float)


def as_int(x: Any) -> Any:
    return x.astype(np.int64)


def as_dense(x: Any) -> Array:
    return x.toarray()


def scale_sparse(matrix: Any, by: Array) -> Any:
    if matrix.format != "csr" or np.shape(by) != (matrix.shape[0], 1):
        return matrix.multiply(by).tocsr()
    data = matrix.data * np.repeat(by[:, 0], np.diff(matrix.indptr))
    return type(matrix)((data, matrix.indices, matrix.indptr), shape=matrix.shape)


@cache
def indicators(size: int) -> Callable[[Array], Any]:
    """The function from a column of positions to a sparse matrix with a one at each."""
    from scipy.sparse import csr_array

    return lambda at: csr_array((np.ones(len(at)), at.ravel(), np.arange(len(at) + 1)), (len(at), size))


def without_overflow(ufunc: np.ufunc, *operands: Array) -> Array:
    """Integer arithmetic that moves to floats where it would wrap around."""
    result = ufunc(*operands, dtype=float)
    return result.astype(np.int64) if np.max(abs(result), initial=0) < _EXACT_INTEGERS else result
