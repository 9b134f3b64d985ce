"""Dose–response curves."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import expit

from esteq._types import Array
from esteq.equations._domain import require_fraction, require_size


def dose_response(
    y: Array, dose: Array, theta: Array, *, influence: Callable[[Array], Array] | None = None
) -> tuple[Array, ...]:
    """Least squares for the log-logistic curve E₀ + (E∞ − E₀)·dʰ/(ED50ʰ + dʰ).

    Parameters
    ----------
    dose : ndarray of shape (n,)
        Zero or more.
    theta : ndarray of shape (3,) or (4,)
        E₀, E∞, ED50 and the Hill slope h. Without h it is the Emax curve, where h = 1.
        Start near the responses at the lowest and highest doses, a middling dose, and 1.
    influence : callable, optional
        Applied to the residuals, for a robust fit. Huber's is ``lambda r: np.clip(r, -k, k)``.
    """
    if np.shape(theta) != (3,):
        require_size(theta, 4, "the responses at zero and infinite dose, ED50 and, if it is free, the slope")
    zero, limit, ed50, free = theta[0], theta[1], theta[2], len(theta) == 4
    hill = theta[3] if free else 1.0
    distance = np.log(np.where(dose == 0, 1.0, dose)) - np.log(ed50)
    if free:
        share = (dose > 0) * expit(hill * distance)
    else:  # the same without a logarithm for each row, and NaN for a negative dose or ED50 too
        share = np.where(dose < 0, np.nan, dose) / (dose + np.exp(np.log(ed50)))
    residual = y - zero - (limit - zero) * share
    residual = residual if influence is None else influence(residual)
    low, high = residual * (1 - share), residual * share
    bend = low * share * (limit - zero)
    return (low, high, bend * (-hill / ed50), bend * distance)[: len(theta)]


def effective_dose(theta: Array, *, fraction: float) -> Array:
    """The dose that gives a fraction of a `dose_response` curve's full effect: ED50·(f/(1 − f))^(1/h).

    Pass it to `Fit.transform`, or stack ``effective_dose(theta, fraction=0.9) - ed90``.

    Examples
    --------
    >>> float(effective_dose(np.array([0.0, 1.0, 5.0]), fraction=0.75))
    15.0
    """
    require_fraction(fraction, "fraction")
    hill = theta[3] if len(theta) == 4 else 1.0
    return theta[2] * (fraction / (1 - fraction)) ** (1 / hill)
