"""Regressions for categories, proportions and expectiles."""

from __future__ import annotations

import numpy as np
from scipy.special import digamma, expit, logit, ndtr

from esteq._types import Array
from esteq.equations._domain import require_fraction, require_size
from esteq.errors import InputError, unknown

# The distribution function and density of each latent error. Both are symmetric.
_LATENT = {
    "logit": (expit, lambda z: expit(z) * expit(-z)),
    "probit": (ndtr, lambda z: np.exp(-0.5 * z**2) / np.sqrt(2 * np.pi)),
}


def _category(y: Array, count: int) -> Array:
    """One, and NaN where y is not among 0, 1, ..., count − 1."""
    if y.dtype.kind not in "biuf":
        raise InputError(
            "The categories must be coded 0, 1, 2, ... in their order. Pass y.cat.codes for a categorical, or "
            "pd.Categorical(y, ['low', 'middle', 'high']).codes for text."
        )
    return np.where((y >= 0) & (y < count) & (y == np.floor(y)), 1.0, np.nan)


def multinomial(y: Array, X: Array, beta: Array) -> tuple[Array, ...]:
    """Multinomial logit: ψₖ = X·(1(y = k) − P(y = k)), where log P(y = k)/P(y = 0) = Xβₖ.

    Parameters
    ----------
    y : ndarray of shape (n,)
        Categories coded 0, 1, ..., K − 1.
    beta : ndarray of shape (K − 1, p)
        A row for each category but the first.

    Examples
    --------
    >>> import esteq
    >>> fit = esteq.fit(multinomial, [0, 1, 1, 2, 2, 2], np.ones((6, 1)), init=np.zeros((2, 1)))
    >>> np.exp(fit.params).round(6)
    array([2., 3.])
    """
    if np.ndim(beta) != 2 or beta.shape[1] != X.shape[1]:
        raise InputError(
            f"init must have shape (categories - 1, {X.shape[1]}): a row of coefficients for each category "
            f"but the first. It has shape {np.shape(beta)}."
        )
    odds = [np.exp(X @ row) for row in beta]
    base = _category(y, len(odds) + 1) / (1 + sum(odds))
    return tuple(X * ((y == k) - base * odd)[:, None] for k, odd in enumerate(odds, 1))


def ordered(y: Array, X: Array, theta: Array, *, link: str = "logit") -> tuple[Array, ...]:
    """The score of the cumulative model P(y ≤ k) = F(cₖ − Xβ).

    Parameters
    ----------
    y : ndarray of shape (n,)
        Categories coded 0, 1, ..., K − 1, in order.
    X : ndarray of shape (n, p)
        Without an intercept: the cut points take its place.
    theta : ndarray of shape (p + K − 1,)
        β, then the cut points. Start those in increasing order, such as 0, 1, 2.
    link : {"logit", "probit"}
    """
    if link not in _LATENT:
        raise unknown("link", link, _LATENT)
    cdf, density = _LATENT[link]
    p = X.shape[1]
    eta, cuts, last = X @ theta[:p], theta[p:], len(theta) - p
    known = _category(y, last + 1)
    above = sum((y == k) * cut for k, cut in enumerate(cuts)) - eta
    below = sum((y == k + 1) * cut for k, cut in enumerate(cuts)) - eta
    inner = np.where(y == last, cdf(-below), cdf(above) - cdf(below))
    # The logarithm makes it NaN where the cut points are out of order.
    probability = np.exp(np.log(np.where(y == 0, cdf(above), inner))) * known
    up, down = (y < last) * density(above) / probability, (y > 0) * density(below) / probability
    return X * (down - up)[:, None], *((y == k) * up - (y == k + 1) * down for k in range(last))


def beta_regression(y: Array, X: Array, theta: Array) -> tuple[Array, Array]:
    """The score of y ~ Beta(μφ, (1 − μ)φ) with logit μ = Xβ, for y strictly between 0 and 1.

    `theta` is β, then log φ. For proportions that reach 0 or 1, use `glm` with the binomial family.
    """
    require_size(theta, X.shape[1] + 1, "a coefficient for each column of X, then the log precision")
    mu, phi = expit(X @ theta[:-1]), np.exp(theta[-1])
    failures = digamma((1 - mu) * phi)
    residual = logit(y) - digamma(mu * phi) + failures
    return (
        X * (phi * mu * (1 - mu) * residual)[:, None],
        phi * (mu * residual + np.log1p(-y) - failures + digamma(phi)),
    )


def expectile(y: Array, X: Array, beta: Array, *, tau: float = 0.5) -> Array:
    """Asymmetric least squares: ψ = X·r·|τ − 1(r < 0)|, with r = y − Xβ."""
    require_fraction(tau, "tau")
    residual = y - X @ beta
    return X * (tau * np.maximum(residual, 0) + (1 - tau) * np.minimum(residual, 0))[:, None]
