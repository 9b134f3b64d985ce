"""Absorbed slopes whose columns are nearly collinear, as a timestamp is with a constant or a year with its square.

The equations of the effects square such columns, and would take the later one for redundant. So it is replaced, within
each level, by what the earlier ones leave of it (modified Gram–Schmidt). That changes no fitted value.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.errors import InputError
from esteq.linalg.tolerances import EPS
from esteq.models.inputs.sample import Absorbed

_NEARLY_COLLINEAR = (
    1e-4  # the part of a column that is its own, below which its square keeps under half the digits
)
_ROUNDED = 100 * EPS  # of a column: the most that the subtractions leave of one that is truly redundant


def _less(column: Array, overlap: Mapping[str, Array], codes: Array, slopes: Mapping[str, Array]) -> Array:
    """A column less its fit by the earlier ones."""
    rest = column - sum(by_level[codes] * slopes.get(key, 1.0) for key, by_level in overlap.items())
    return np.where(abs(rest) > _ROUNDED * abs(column), rest, 0.0)


def _overlap(column: Array, codes: Array, earlier: Mapping[str, Any]) -> dict[str, Array]:
    """Each level's coefficients of a column on the earlier ones. A second sweep removes the first's rounding."""
    found: dict[str, Array] = {}
    for key, other in [*earlier.items()] * 2:
        squares = np.bincount(codes, np.broadcast_to(other * other, codes.shape))
        by_level = np.bincount(codes, other * column) / np.where(squares > 0, squares, 1)
        column = column - by_level[codes] * other
        found[key] = found.get(key, 0.0) + by_level
    return found


def well_conditioned(absorbed: Mapping[str, Absorbed], is_partition: bool) -> dict[str, Absorbed]:
    """The same effects, with orthogonal columns for any labels whose own are nearly collinear.

    A partition has only some of a level's rows, so it can refuse such columns but cannot change them.
    """
    result = dict(absorbed)
    for effects in {id(factor.effects): factor.effects for factor in absorbed.values()}.values():
        shared = {key: factor for key, factor in absorbed.items() if factor.effects is effects}
        earlier: dict[str, Any] = {key: 1.0 for key, factor in shared.items() if factor.slope is None}
        changed, is_needed = {}, False
        for key, factor in shared.items():
            if factor.slope is None or not np.isfinite(factor.slope).all():
                continue
            codes, column = effects.groups.codes, np.asarray(factor.slope, float)
            overlap = _overlap(column, codes, earlier)
            earlier[key] = rest = _less(column, overlap, codes, earlier)
            own, whole = np.bincount(codes, rest**2), np.bincount(codes, column**2)
            close = (own < _NEARLY_COLLINEAR**2 * whole)[own > 0]
            if is_partition and close.any() and close.all():
                raise InputError(
                    f"The column of the slopes {key!r} is too far from zero, beside its spread, to be absorbed on "
                    "Dask. Subtract a typical value from it first, as in year - 2000."
                )
            is_needed |= bool(close.any()) and not is_partition
            changed[key] = replace(factor, slope=rest, overlap=overlap)
        if is_needed:
            result |= changed
    return result


def new_slopes(
    absorbed: Mapping[str, Absorbed], codes: Mapping[str, Array], slopes: Mapping[str, Array]
) -> dict[str, Array]:
    """The columns of new rows, changed as the fit's own were."""
    result = dict(slopes)
    for key, factor in absorbed.items():
        if factor.overlap:
            result[key] = _less(slopes[key], factor.overlap, codes[key], result)
    return result


def as_written(absorbed: Mapping[str, Absorbed], effects: Mapping[str, Any]) -> dict[str, Any]:
    """Series of effects for the columns that the formula names, from those for the changed columns."""
    import pandas as pd

    result = dict(effects)
    for key, factor in reversed(list(absorbed.items())):
        for other, by_level in factor.overlap.items():
            moved = result[key] * pd.Series(by_level, factor.effects.levels).reindex(result[key].index)
            result[other] = (result[other] - moved.where(np.isfinite(moved), 0.0)).rename(other)
    return result
