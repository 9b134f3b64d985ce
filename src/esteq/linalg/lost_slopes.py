"""Slopes by level that a cross-table cannot hold, since their columns are all but collinear within the levels.

A cross-table holds squares and products, which keep half of a column's digits. So a slope on a calendar year's square
looks redundant beside the level's intercept and trend. The cells themselves still show that it is not.
"""

from __future__ import annotations

import numpy as np

from esteq.linalg.cross_table import CrossTable, level_sums, unit_scale
from esteq.linalg.tolerances import EPS

_UNRELIABLE = 1e-9  # an eigenvalue beside a diagonal of one; a trend in two calendar years has 3e-8
_REAL = 1e-10  # of a column's length; rounding leaves about 1e-11 of one that is truly redundant
_SUMMED = 500 * EPS  # the rounding of a level's eigenvalues, unless it has more cells than this
_NOISE_MARGIN = 100
_BY_CHANCE = 0.01  # the share of short levels whose rows may happen to be all but equal


def factors_with_lost_slopes(table: CrossTable) -> list[int]:
    """Factors with the same labels, in whose levels a real direction is too slight to solve for; or none."""
    for groups in {id(groups): groups for groups in table.factors}.values():
        shared = [f for f, own in enumerate(table.factors) if own is groups]
        if len(shared) > 1 and _share_lost(table.only(shared)) > _BY_CHANCE:
            return shared
    return []


def _share_lost(table: CrossTable) -> float:
    groups, places = table.factors[0], range(len(table.factors))
    scale = np.column_stack([unit_scale(diagonal) for diagonal in table.diagonals])
    _, values, vectors = np.linalg.svd(table.blocks * scale[:, :, None] * scale[:, None, :])
    noise = _NOISE_MARGIN * table.noise
    if not (slight := values < max(_UNRELIABLE, noise)).any():
        return 0.0
    if table.noise > _REAL and slight.any(axis=1).mean() > 0.5:
        return (
            1.0  # finite differences cannot tell, but slopes are hardly meant to be redundant in most levels
        )
    rounding = np.maximum(EPS * level_sums(groups, 1.0), max(_SUMMED, noise))
    lost = (slight & (values > rounding[:, None])).any(axis=1)
    size = sum(abs(table.weights.get((f, f), 0.0)) * scale[groups.codes, f] ** 2 for f in places)
    for place in np.flatnonzero(slight.any(axis=0)):
        direction = (vectors[:, place] * scale)[groups.codes]
        images = (
            scale[groups.codes, f] * sum(table.weights.get((f, g), 0.0) * direction[:, g] for g in places)
            for f in places
        )
        squares = level_sums(groups, sum(image**2 for image in images) / np.where(size > 0, size, np.inf))
        lost |= slight[:, place] & (squares > np.maximum(_REAL, rounding) ** 2)
    return float(lost.mean())
