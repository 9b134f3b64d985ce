"""Tail probabilities and quantiles, on one side or both. Infinite degrees of freedom mean the normal or χ² limit."""

from __future__ import annotations

import math
from functools import lru_cache
from numbers import Real

import numpy as np

from esteq._types import Array
from esteq.cov.options import one_of
from esteq.errors import InputError
from esteq.results.scales.scale import Scale

TWO_SIDED = "two-sided"
ALTERNATIVES = (TWO_SIDED, "less", "greater")  # SciPy's words
_LARGEST_ALPHA = 0.1  # a level this low is a habit from statsmodels, whose conf_int takes α


def check_level(level: float) -> float:
    if not (isinstance(level, Real) and 0 < level < 1):
        raise InputError(f"level must lie between 0 and 1, as in 0.95 for a 95% interval; got {level!r}.")
    if level <= _LARGEST_ALPHA:
        raise InputError(
            f"level is the share that is covered, and not α. For α = {level:g}, give {1 - level:g}."
        )
    return float(level)


def two_sided(statistic: Array, df: Array) -> Array:
    """P(|T| > |statistic|)."""
    from scipy.special import ndtr, stdtr

    return 2 * np.where(np.isinf(df), ndtr(-abs(statistic)), stdtr(df, -abs(statistic)))


@lru_cache(maxsize=256)
def _critical(alpha: float, df: float) -> float:
    from scipy.special import ndtri, stdtrit

    return -float(ndtri(alpha / 2) if math.isinf(df) else stdtrit(df, alpha / 2))


def critical(alpha: float, df: Array) -> Array:
    """The c at which P(|T| > c) = alpha."""
    if len(df) and (df == df[0]).all():
        return np.full(len(df), _critical(alpha, df[0]))
    return np.array([_critical(alpha, own) for own in df])


def chi_squared(pvalue: float, df: float = np.inf) -> float:
    """The square of the z or t that has this two-sided p-value."""
    return _critical(pvalue, df) ** 2


def check_alternative(alternative: str, restrictions: int = 1) -> str:
    if alternative is not TWO_SIDED:
        alternative = one_of(alternative, "alternative", ALTERNATIVES)
    if alternative != TWO_SIDED and restrictions > 1:
        raise InputError(
            f"A one-sided test takes one restriction, and there are {restrictions}. Test them one at a time, "
            "or use adjusted_pvalues(alternative=...)."
        )
    return alternative


def two_sided_alpha(level: float, alternative: str) -> float:
    """The α of the two-sided interval that has the limit, or limits, asked for."""
    return (1 - check_level(level)) * (1 if check_alternative(alternative) == TWO_SIDED else 2)


def opened(limits: Array, alternative: str, scale: Scale | None) -> Array:
    """Two-sided (m, 2) limits, with the one that is not wanted moved to the end of the estimate's range."""
    if (alternative := check_alternative(alternative)) == TWO_SIDED:
        return limits
    ends = np.array([-np.inf, np.inf])
    if scale is not None:
        ends = np.where(scale.is_identity[:, None], ends, scale.limits(np.full(len(limits), np.inf)))
    is_open = np.array([alternative == "less", alternative == "greater"]) & ~np.isnan(limits)
    return np.where(is_open, ends, limits)


def toward(statistic: Array, alternative: str) -> Array:
    """A signed statistic, turned so that large values speak for the alternative."""
    return abs(statistic) if alternative == TWO_SIDED else statistic * (1 if alternative == "greater" else -1)


def tail(statistic: Array, df: Array, alternative: str) -> Array:
    """The p-value of a z or t statistic."""
    both = two_sided(statistic, df)
    if alternative == TWO_SIDED:
        return both
    return np.where(toward(statistic, alternative) > 0, both / 2, 1 - both / 2)
