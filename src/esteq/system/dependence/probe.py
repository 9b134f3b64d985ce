"""Find out how rows of ψ depend on other rows, by changing some rows of the data and watching the rest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.agreement import departure
from esteq.system.changes import glimpse, is_continuous
from esteq.system.route import Change

_ROUNDING = 1e-10  # in units of an equation's typical size
_HARMLESS = 1e-5  # a response to half of all rows, such as an iteration inside ψ leaves by stopping
_MOST_HALVES = 16  # which tell 12,870 units apart


class Reach(NamedTuple):
    """The rows of ψ that change with one row of the data, and by how much."""

    own: int  # that row's own row of ψ
    rows: Array
    sizes: Array


class Probe:
    """`scores(change)` is ψ after a change to each of its columns of data, which have `inputs` rows."""

    def __init__(self, scores: Callable[[Change], Array], inputs: int, units: Array | None) -> None:
        self.scores, self.inputs = scores, inputs
        self._columns = 0
        self.actual = scores(self._counted).copy()
        self.n = len(self.actual)
        self.aligned = inputs == self.n
        self._heads = self.units = np.arange(self.n)  # the first row of each row's unit, and its number
        if units is not None:
            _, first, self.units = np.unique(units, return_index=True, return_inverse=True)
            self._heads = first[self.units]
        self._count = self.units.max() + 1
        self._seen: dict[int, tuple[Array, Array]] = {}

    def _counted(self, column: Array) -> Array:
        self._columns += 1
        return column

    def _levels(self, column: Array) -> Array:
        """The first row with each value."""
        if id(column) not in self._seen:
            comparable = column.astype(str) if column.dtype == object else column
            self._seen[id(column)] = column, np.unique(comparable, return_index=True)[1]
        return self._seen[id(column)][1]

    def _relabelled(self, column: Array, rows: Array, upward: bool) -> Array:
        """Other values in some rows of a column that may hold labels, such as no other row should notice."""
        changed, levels = column.copy(), self._levels(column) if column.ndim == 1 else rows[:0]
        if len(levels) == self._count < self.inputs and (
            not self.aligned or (column[self._heads] == column).all()
        ):
            return changed  # it names the units
        if len(rows) == 1:
            unlike = (column != column[rows[0]]).reshape(len(column), -1).any(axis=1)
            in_runs = np.count_nonzero(column[1:] != column[:-1]) < len(levels)  # as a panel's labels are
            changed[rows] = column[rows if in_runs else unlike.argmax()]
            return changed
        ordered = np.sort(column[rows]) if column.ndim == 1 and column.dtype != object else column[rows]
        changed[rows] = ordered[-1 if upward else 0]
        if self.aligned:  # a label of groups inside the units must stay in its own
            heads = column[self._heads]
            changed[rows] = np.where((heads == column).all(axis=0), changed[rows], heads[rows])
        if 4 * len(levels) <= len(column):  # were a category to vanish, the rest might be renumbered
            changed[levels] = column[levels]
        return changed

    def _changed(self, column: Array, rows: Array, upward: bool, labels_too: bool) -> Array:
        continuous = is_continuous(column)
        labels_too = labels_too and not continuous.all()
        changed = self._relabelled(column, rows, upward) if labels_too else column.copy()
        if continuous.any():
            some = glimpse(column)
            low, high = (f.reduce(np.where(np.isfinite(some), some, np.nan)) for f in (np.fmin, np.fmax))
            edge = np.where(upward if len(rows) > 1 else 2 * column[rows] < low + high, high, low)
            changed[rows] = np.where(continuous, 0.63 * column[rows] + 0.37 * edge, changed[rows])
        return changed

    def response(self, change: Change) -> Array | None:
        """The size of the change in each row of ψ, or None if ψ cannot run on such data."""
        try:
            scores = self.scores(change)
        except Exception:
            return None
        if scores.shape != self.actual.shape:
            return None
        sizes = departure(self.actual, scores)
        return np.where(sizes > _ROUNDING, sizes, 0)

    def moved(self, rows: Array, *, upward: bool = True, labels_too: bool = True) -> Array:
        """The response to a change in some rows. Labels without which ψ cannot run are left as they are."""

        def relabelling(columns: range) -> Array:
            places = itertools.count()
            sizes = self.response(lambda x: self._changed(x, rows, upward, next(places) in columns))
            if sizes is not None or not columns:
                return np.zeros(self.n) if sizes is None else sizes
            if len(columns) == 1:
                return relabelling(range(0))
            return np.maximum(relabelling(columns[::2]), relabelling(columns[1::2]))

        return relabelling(range(self._columns * labels_too))

    def reach(self, row: int, *, labels_too: bool) -> Reach:
        sizes = self.moved(np.array([row]), labels_too=labels_too)
        rows = np.flatnonzero(sizes)
        if labels_too and len(set(self.units[rows])) == 2 and self.inputs >= 1.5 * self.n:
            rows = rows[:0]  # its label was changed, so it moved to another group
        return Reach(row if self.aligned else int(sizes.argmax()), rows, sizes[rows])

    def _halves(self) -> Iterator[Array]:
        """Choices of half of the units, such that for any two, some choice has the first and not the second."""
        units = self._count
        count = next((k for k in range(2, _MOST_HALVES) if math.comb(k, k // 2) >= units), _MOST_HALVES)
        words = np.flatnonzero(np.bitwise_count(np.arange(2**count)) == count // 2)
        words = np.resize(np.random.default_rng(0).permutation(words), units)[self.units]
        return filter(np.any, (words >> bit & 1 == 1 for bit in range(count)))

    def spill(self) -> Array:
        """Some rows that change when only other units do, if any row does."""
        for turn, chosen in enumerate(self._halves()):
            sizes = self.moved(np.flatnonzero(chosen), upward=turn % 2 == 0)
            if len(spilt := np.flatnonzero((sizes > _HARMLESS) & ~chosen)):
                return spilt
        return np.empty(0, int)

    def mixes_columns(self) -> bool:
        """Whether rows mix in more than statistics of single columns, which shuffling each leaves alone.

        An equation that is the same in every row must not see the data at all.
        """
        turns = itertools.count(1)

        def shuffled(column: Array, rows: Array, labels_too: bool) -> Array:
            changed = column.copy()
            if labels_too or is_continuous(column).any():
                changed[rows] = column[np.roll(rows, next(turns))]
            return changed

        for chosen in self._halves():
            change = partial(shuffled, rows=np.flatnonzero(chosen))
            if (sizes := self.response(partial(change, labels_too=True))) is None:
                sizes = self.response(partial(change, labels_too=False))
            if sizes is not None and (sizes[~chosen] > _HARMLESS).any():
                return True
        constant = np.ptp(self.actual, axis=0) == 0
        if not constant.any():
            return False
        equations = Probe(lambda change: self.scores(change)[:, constant], self.inputs, None)
        return bool(equations.moved(np.arange(0, self.inputs, 2)).any())
