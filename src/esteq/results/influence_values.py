"""Influence values that remember the number of observations by which they are scaled."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.base import Data
from esteq.errors import InputError


class _Scaled(np.ndarray):
    """Its parts remember too. Whatever is computed from it is a plain array."""

    nobs: int | None = None
    has_copies = False

    def __array_finalize__(self, source: Any) -> None:
        self.nobs, self.has_copies = getattr(source, "nobs", None), getattr(source, "has_copies", False)

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        return array.view(np.ndarray)[()] if return_scalar else array.view(np.ndarray)


def scaled_for(values: Any, data: Data) -> Any:
    """The values, marked if the observations are not simply their rows."""
    if not isinstance(values, np.ndarray):
        return values
    has_copies = data.nobs != data.size
    if not has_copies and data.nobs == len(values):
        return values
    marked = values.view(_Scaled)
    marked.nobs, marked.has_copies = data.nobs, has_copies
    return marked


def observations_of(values: Any, rows: int) -> int:
    """The number by which the sum of so many `rows` is divided, to give the estimates' error."""
    if not isinstance(values, _Scaled):
        return rows
    if values.has_copies:
        raise InputError(
            "These influence values come from a fit with freq=, so each row stands for several. Repeat the rows of "
            "np.asarray(values) by np.repeat; or combine the fit itself, by esteq.stack or given=."
        )
    return values.nobs or rows
