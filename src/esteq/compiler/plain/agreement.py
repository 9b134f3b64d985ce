"""Compare two computations of ψ's rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.linalg.matrices import dense

AGREEMENT = 1e-9  # relative; another order of operations, or another formula for a density, differs by less
NUDGE = 1e-3  # relative; far above `AGREEMENT`, and seldom enough to leave the domain of a parameter
_HUGE = 1e150  # stands for infinity, and can still be squared
_FEW = 10_000  # entries, up to which a test for equal bytes is worth trying first


def departure(actual: Any, other: Any) -> Array:
    """How far each row of `other` is from that of `actual`, in units of each equation's typical size."""
    actual, other = dense(actual), dense(other)
    with np.errstate(all="ignore"):
        gap, size = abs(actual - other), abs(actual)
        typical = np.ones(len(size)) @ size / len(size)
        if not np.isfinite(typical.sum() + gap.sum()):
            alike = (actual == other) | (np.isnan(actual) & np.isnan(other))
            gap = np.where(alike, 0, np.nan_to_num(gap, nan=_HUGE, posinf=_HUGE))
            size = np.where(np.isfinite(size), size, 0)
            typical = size.mean(axis=0)
        size += typical + 1 / _HUGE
        gap /= size
        return gap @ np.ones(gap.shape[1])


def agree(actual: Any, other: Any) -> bool:
    """Whether two (n, q) arrays are the same in every row, but for rounding."""
    if actual.shape != other.shape:
        return False
    if not isinstance(actual, np.ndarray) and not isinstance(other, np.ndarray):
        return bool(abs(actual - other).max() <= AGREEMENT * abs(actual).max())
    actual, other = dense(actual), dense(other)
    if actual.size < _FEW and actual.dtype == other.dtype and actual.tobytes() == other.tobytes():
        return True
    with np.errstate(all="ignore"):
        gap = actual - other
        # A quick sufficient test: all the gaps together are small beside one typical row.
        gaps, sizes = (np.einsum("ij,ij->j", x, x) for x in (gap, actual))
        close = gaps * len(gap) <= (AGREEMENT / 3) ** 2 * sizes
    return bool((close.all() and np.isfinite(gap.sum())) or departure(actual, other).max() <= AGREEMENT)


def nudged(beta: Array, by: float = NUDGE) -> Array:
    """A point near `beta` with no special structure."""
    return beta + by * np.where(beta == 0, 1, beta) * (1.5 + np.cos(np.arange(1.0, len(beta) + 1) ** 2)) / 2
