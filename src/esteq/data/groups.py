"""Rows in groups, and sums within them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from esteq._types import Array

_SCATTERED = 8  # codes that span more than this for each row are sorted, not looked up in a table
_FEW_ROWS = 2000  # below which a sparse matrix costs more to make than it saves


class Groups(NamedTuple):
    """A code from 0 to `size` − 1 for each stored row. That of a row of weight zero means nothing."""

    codes: Array
    size: int

    def first_rows(self, kept: Array | None = None) -> Array:
        """The first row of each group."""
        rows = np.arange(len(self.codes)) if kept is None else kept
        first = np.full(self.size, len(self.codes))
        np.minimum.at(first, self.codes[rows], rows)
        return first

    def differs_within(self, values: Array) -> Array:
        """Which of the values, in one column or several, differ from those of their group's first row."""
        return values != values[self.first_rows()[self.codes]]


def compact(codes: Array, kept: Array | None = None) -> Groups:
    """Renumber codes of zero or more, in order, so that each is used by one of the `kept` rows."""
    used = codes if kept is None else codes[kept]
    top = int(used.max()) + 1
    if top > _SCATTERED * len(codes):
        labels, used = np.unique(used, return_inverse=True)
        size = len(labels)
    else:
        present = np.zeros(top, bool)
        present[used] = True
        size = int(np.count_nonzero(present))
        used = used if size == top else (np.cumsum(present) - 1)[used]
    if kept is None:
        return Groups(used, size)
    spread = np.zeros(len(codes), np.intp)
    spread[kept] = used
    return Groups(spread, size)


def cross(first: Groups, second: Groups, kept: Array | None = None) -> Groups:
    """The cells in which both groupings agree."""
    return compact(first.codes * second.size + second.codes, kept)


def in_runs(groups: Groups) -> bool:
    """Whether the rows of each group lie together."""
    return int(np.count_nonzero(np.diff(groups.codes))) < groups.size


def joined(parts: Sequence[Array]) -> Array:
    """The arrays end to end, with no copy of a single one."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def sum_by(codes: Array, values: Array, size: int) -> Array:
    """The sum of the rows of `values` in each group."""
    if len(codes) < _FEW_ROWS or not values.flags.c_contiguous:
        return np.array([np.bincount(codes, column, size) for column in values.T]).reshape(-1, size).T
    from scipy.sparse import csc_array

    count = len(codes)
    return csc_array((np.ones(count), codes, np.arange(count + 1)), (size, count)) @ values


class Totals:
    """Sums by group that add across blocks of rows.

    Rows wait until they outnumber the groups, so that the cost is linear however many groups there are.
    """

    def __init__(self, codes: Array, values: Array, size: int) -> None:
        # Sorted rows fall in a short run of groups, so they need not wait.
        if 0 < len(codes) < size and 2 * (span := np.ptp(codes) + 1) <= len(codes):
            low = codes.min()
            codes, values = np.arange(low, low + span), sum_by(codes - low, values, span)
        self._size, self._waiting, self._count = size, [(codes, values)], len(codes)
        self._sums: Array | None = None
        if self._count >= size:
            self._absorb()

    def __add__(self, other: Totals) -> Totals:
        total = object.__new__(Totals)
        total._size, total._sums = self._size, _plus(self._sums, other._sums)
        total._waiting, total._count = self._waiting + other._waiting, self._count + other._count
        if total._count >= 4 * total._size:
            total._absorb()
        return total

    def _absorb(self) -> None:
        if self._waiting:
            codes, values = map(joined, zip(*self._waiting, strict=True))
            self._sums = _plus(self._sums, sum_by(codes, values, self._size))
            self._waiting, self._count = [], 0

    def result(self) -> Array:
        self._absorb()
        assert self._sums is not None
        return self._sums


def _plus(first: Array | None, second: Array | None) -> Array | None:
    return first if second is None else second if first is None else first + second
