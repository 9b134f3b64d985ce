"""One-sided tests and limits, in SciPy's words."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.cov.options import one_of
from esteq.errors import InputError
from esteq.results.hypotheses.distributions import check_level, two_sided
from esteq.results.scales.scale import Scale

TWO_SIDED = "two-sided"
ALTERNATIVES = (TWO_SIDED, "less", "greater")


def check_alternative(alternative: str, restrictions: int = 1) -> str:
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
