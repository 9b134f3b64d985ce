"""Keep impossible data from giving a plausible number.

A row that an equation cannot use becomes NaN, which the fit reports by its label.
"""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.errors import InputError


def zero_or_one(indicator: Array) -> Array:
    """An indicator as floats, and NaN where it has any other value."""
    return np.where((indicator == 0) | (indicator == 1), indicator, np.nan)


def require_fraction(value: float, name: str) -> None:
    if not 0 < value < 1:
        raise InputError(f"{name} must lie strictly between 0 and 1; got {value!r}.")


def require_size(theta: Array, size: int, parts: str) -> None:
    if np.shape(theta) != (size,):
        raise InputError(f"init must have {size} values: {parts}. It has shape {np.shape(theta)}.")
