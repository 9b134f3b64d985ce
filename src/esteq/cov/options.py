"""Checks on the plain arguments of a covariance."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from numbers import Real
from typing import Any

from esteq.errors import InputError, unknown


def one_of(value: Any, what: str, known: Collection[str]) -> str:
    """The one of `known` that `value` spells, whatever its case and separators."""
    for name in known:
        if isinstance(value, str) and folded(name) == folded(value):
            return name
    raise unknown(what, value, known)


def folded(name: str) -> str:
    return re.sub("[-_. ]", "", name).lower()


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def whole(value: Any, what: str, least: int) -> int:
    if not (_is_number(value) and value == int(value) and value >= least):
        raise InputError(f"{what} must be a whole number of {least} or more; got {value!r:.60}.")
    return int(value)


def positive(value: Any, what: str) -> float:
    if not (_is_number(value) and value > 0):
        raise InputError(f"{what} must be a number above zero; got {value!r:.60}.")
    return float(value)
