"""Regressions for censored outcomes and times to an event."""

from __future__ import annotations

import numpy as np
from scipy.special import expit, log_ndtr

from esteq._types import Array
from esteq.equations._domain import require_size, zero_or_one
from esteq.errors import InputError, unknown

# These keep twelve digits where the hazard grows by a factor of up to exp(50) over the follow-up.
_DOUBLINGS, _TAYLOR_TERMS = 6, 12


def _normal_hazard(z: Array) -> Array:
    return np.exp(-0.5 * z**2 - log_ndtr(-z)) / np.sqrt(2 * np.pi)


# Minus the derivative of a row's log-likelihood in its standardised error z.
_SLOPES = {
    "weibull": lambda z, event: np.exp(z) - event,
    "exponential": lambda z, event: np.exp(z) - event,
    "lognormal": lambda z, event: event * z + (1 - event) * _normal_hazard(z),
    "loglogistic": lambda z, event: (1 + event) * expit(z) - event,
}


def tobit(
    y: Array, X: Array, theta: Array, *, lower: float = -np.inf, upper: float = np.inf
) -> tuple[Array, Array]:
    """The score of a normal regression whose outcome is censored at `lower`, `upper` or both.

    `theta` is β, then log σ. A value at or past a limit counts as censored there.
    """
    require_size(theta, X.shape[1] + 1, "a coefficient for each column of X, then log sigma")
    if not lower < upper or (lower, upper) == (-np.inf, np.inf):
        raise InputError("tobit needs the limit at which y is censored: lower=, upper= or both, in order.")
    sigma = np.exp(theta[-1])
    z = (np.clip(y, lower, upper) - X @ theta[:-1]) / sigma
    side = 1.0 * (y >= upper) - (y <= lower)
    slope = np.where(side == 0, z, side * _normal_hazard(side * z))
    return X * (slope / sigma)[:, None], z * slope - (side == 0)


def aft(
    time: Array, event: Array, X: Array, theta: Array, *, distribution: str = "weibull"
) -> Array | tuple[Array, Array]:
    """The score of the accelerated failure time model log T = Xβ + σW, with right censoring.

    Parameters
    ----------
    time, event : ndarray of shape (n,)
        Positive times, and 1 where the event happened or 0 where it was censored.
    theta : ndarray of shape (p + 1,)
        β, then log σ. Weibull's shape is 1/σ. The exponential has σ = 1, and takes β alone.
    distribution : {"weibull", "exponential", "lognormal", "loglogistic"}

    Examples
    --------
    >>> import esteq, functools
    >>> psi = functools.partial(aft, distribution="exponential")
    >>> fit = esteq.fit(psi, [1, 2, 4, 7], [1, 1, 0, 0], np.ones((4, 1)), init=[0])
    >>> np.exp(fit.params).round(6)  # time at risk for each event
    array([7.])
    """
    if distribution not in _SLOPES:
        raise unknown("distribution", distribution, _SLOPES)
    p, scaled, event = X.shape[1], distribution != "exponential", zero_or_one(event)
    require_size(theta, p + scaled, "a coefficient for each column of X" + ", then log sigma" * scaled)
    sigma = np.exp(theta[p]) if scaled else 1.0
    z = (np.log(time) - X @ theta[:p]) / sigma
    slope = _SLOPES[distribution](z, event)
    location = X * (slope / sigma)[:, None]
    return (location, z * slope - event) if scaled else location


def gompertz(time: Array, event: Array, X: Array, theta: Array) -> tuple[Array, Array]:
    """The score of Gompertz's model, whose hazard is exp(Xβ + γt), with right censoring.

    `theta` is β, then γ. With γ = 0 the hazard is constant.

    Examples
    --------
    >>> import esteq
    >>> esteq.fit(gompertz, [1, 4, 5, 7], [1, 1, 1, 0], np.ones((4, 1)), init=[0, 0]).params.round(3)
    array([-2.299,  0.188])
    """
    require_size(
        theta, X.shape[1] + 1, "a coefficient for each column of X, then the growth of the log hazard"
    )
    time, event = np.where(time >= 0, time, np.nan), zero_or_one(event)
    rate, (area, moment) = np.exp(X @ theta[:-1]), _exponential_integrals(theta[-1] * time)
    return X * (event - rate * time * area)[:, None], event * time - rate * time**2 * moment


def _exponential_integrals(x: Array) -> tuple[Array, Array]:
    """The integrals of exp(xs) and of s·exp(xs) over s from 0 to 1, without a division by x = 0.

    They are Taylor series at x / 64, and then doubled: the integral over (0, 2) is that over (0, 1) plus
    exp(x) times the same again. This is the scaling and squaring that computes a matrix exponential.
    """
    x = x / 2**_DOUBLINGS
    area = moment = 0 * x
    for power in reversed(range(_TAYLOR_TERMS)):
        area = area * x / (power + 1) + 1 / (power + 1)
        moment = moment * x / (power + 1) + 1 / (power + 2)
    for _ in range(_DOUBLINGS):
        grown = 1 + x * area
        area, moment, x = area * (1 + grown) / 2, (moment + grown * (area + moment)) / 4, 2 * x
    return area, moment


def pooled_logistic(
    period: Array, event: Array, X: Array, theta: Array, *, basis: Array
) -> tuple[Array, Array]:
    """Discrete-time survival, with a row for each person: logit hazard in period k = Xβ + basis[k − 1]·γ.

    ψ is the logistic score summed over the periods in which the person was at risk.

    Parameters
    ----------
    period, event : ndarray of shape (n,)
        The last period at risk, among 1, 2, ..., K, and 1 where the event happened in it.
    X : ndarray of shape (n, p)
        Without an intercept: `basis` holds it.
    theta : ndarray of shape (p + q,)
        β, then γ.
    basis : ndarray of shape (K, q)
        The baseline's design, with a row for each period. `np.eye(K)` leaves it free.
    """
    p, periods = X.shape[1], np.arange(1, len(basis) + 1)
    require_size(theta, p + basis.shape[1], "a coefficient for each column of X, then of basis")
    known = (period >= 1) & (period <= len(basis)) & (period == np.floor(period))
    event = np.where(known, zero_or_one(event), np.nan)
    hazard = expit((X @ theta[:p])[:, None] + basis @ theta[p:])
    residual = event[:, None] * (period[:, None] == periods) - (period[:, None] >= periods) * hazard
    return X * residual.sum(axis=1)[:, None], residual @ basis
