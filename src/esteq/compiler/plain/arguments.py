"""The data arguments of ψ: arrays, frames, dicts of those, or objects that hold them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from esteq.data.arrays import Table, is_sparse, library
from esteq.data.native import origin_of, stand_in
from esteq.data.window import FrameWindow, Window

_WITH_ROWS = np.ndarray, Table, Window, FrameWindow
_NUMBERS = float, int, np.float64, np.int64
SHORTEST_LIST = 8  # of data; a shorter one holds options
_DEEPEST = 3  # objects inside objects


def length(value: Any) -> int | None:
    """The number of rows in one argument, if it has rows."""
    if isinstance(value, _WITH_ROWS) or is_sparse(value):
        return value.shape[0] if value.shape else None
    return max(filter(None, map(length, value.values())), default=None) if isinstance(value, dict) else None


def is_by_unit(value: Any, n: int | None) -> bool:
    """Whether a container has an item for each of ψ's `n` rows, as a list of clusters does."""
    return isinstance(value, (list, tuple, dict)) and len(value) == n != length(value)


def _is_frame_or_sparse(value: Any) -> bool:
    kind = type(value)
    return (
        hasattr(kind, "iloc") or (library(value) == "polars" and hasattr(kind, "shape")) or is_sparse(value)
    )


def held(value: Any, n: int | None = None, depth: int = _DEEPEST) -> Iterator[Any]:
    """The arrays and frames in a list or an object of the user's, but for those that belong to one of `n` rows."""
    if isinstance(value, _WITH_ROWS) or _is_frame_or_sparse(value):
        if value.shape:
            yield value
    elif type(value) is list and len(value) >= SHORTEST_LIST and all(type(x) in _NUMBERS for x in value):
        yield np.array(value)
    elif depth and not is_by_unit(value, n):
        for item in _contents(value):
            yield from held(item, n, depth - 1)


def has_rows(value: Any, n: int | None) -> bool:
    """Whether an argument has `n` rows, or is a dict with an item that has."""
    return length(value) == n or (isinstance(value, dict) and n in map(length, held(value, n)))


@lru_cache(maxsize=256)
def _may_hold_data(kind: Any) -> bool:
    """Whether objects of a class are the user's own, and may have data among their attributes."""
    if issubclass(kind, (FunctionType, ModuleType, type)) or kind.__module__.startswith("esteq"):
        return False
    return "-packages" not in (getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, (list, tuple, dict)):
        return value.values() if isinstance(value, dict) else value
    if not _may_hold_data(value.__class__):
        return ()
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    return [getattr(value, name, None) for name in names]


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` of an argument, or of each of its items if it is a dict."""
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value)


def plain(value: Any, *, writable: bool = False) -> Any:
    """One argument as a plain call receives it."""
    return stand_in(value, origin_of(value), writable=writable)
