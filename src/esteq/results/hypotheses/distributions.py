"""Tail probabilities and quantiles. Infinite degrees of freedom mean the normal or χ² limit."""

from __future__ import annotations

from numbers import Real

import numpy as np

from esteq._types import Array
from esteq.errors import InputError


def check_level(level: float) -> float:
    if not (isinstance(level, Real) and 0 < level < 1):
        raise InputError(f"level must lie between 0 and 1, as in 0.95 for a 95% interval; got {level!r}.")
    return float(level)


def two_sided(statistic: Array, df: Array) -> Array:
    """P(|T| > |statistic|)."""
    from scipy.special import ndtr, stdtr

    return 2 * np.where(np.isinf(df), ndtr(-abs(statistic)), stdtr(df, -abs(statistic)))


def critical(alpha: float, df: Array) -> Array:
    """The c at which P(|T| > c) = alpha."""
    from scipy.special import ndtri, stdtrit

    if np.isinf(df).all():
        return np.full(df.shape, -ndtri(alpha / 2))
    distinct, place = np.unique(df, return_inverse=True)
    return -np.where(np.isinf(distinct), ndtri(alpha / 2), stdtrit(distinct, alpha / 2))[place]
