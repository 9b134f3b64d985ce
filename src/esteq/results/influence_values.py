"""Influence values that remember the number of observations by which they are scaled."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.base import Data
from esteq.errors import InputError


class _Scaled(np.ndarray):
    """A selection from it remembers too. Whatever is computed from it does not."""

    nobs: int | None = None
    has_copies = False

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, _Scaled) and np.may_share_memory(self, source):  # as its transpose does
            self.nobs, self.has_copies = source.nobs, source.has_copies

    def __getitem__(self, key: Any) -> Any:
        part = self.view(np.ndarray)[key]
        if self.nobs is None or not np.ndim(part) or (self.has_copies and len(part) > max(self.shape)):
            return part
        return _marked(part, self.nobs, self.has_copies)

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        return array.view(np.ndarray)[()] if return_scalar else array.view(np.ndarray)


def _marked(values: Array, nobs: int, has_copies: bool) -> _Scaled:
    marked = values.view(_Scaled)
    marked.nobs, marked.has_copies, marked.flags.writeable = nobs, has_copies, False
    return marked


def scaled_for(values: Any, data: Data) -> Any:
    """The values, marked if the observations are not simply their rows."""
    if not isinstance(values, np.ndarray):
        return values
    has_copies = data.nobs != data.size
    if not has_copies and data.nobs == len(values):
        return values
    return _marked(values, data.nobs, has_copies)


def observations_of(values: Any, rows: int) -> int:
    """The number by which the sum of so many `rows` is divided, to give the estimates' error."""
    if not isinstance(values, _Scaled):
        return rows
    if values.has_copies:
        raise InputError(
            "These influence values come from a fit with freq=, so each row stands for several. Repeat their rows by "
            "np.repeat; or combine the fit itself, by esteq.stack or given=."
        )
    return values.nobs or rows
