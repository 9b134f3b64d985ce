"""Change some rows of the data, and measure the response of each row of ψ.

Measurements are moved toward an end of their range, and labels are replaced by other labels, so that ψ is
likely to accept the data. A column with which it does not is noted as unseen, never as harmless.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.passes import Change
from esteq.compiler.plain.agreement import departure
from esteq.compiler.plain.returns import Arrangement
from esteq.system.changes import Inputs, glimpse, is_continuous
from esteq.system.dependence.subsets import halves

_ROUNDING = 1e-10  # in units of an equation's typical size
HARMLESS = 1e-5  # a response to half of all rows, such as an iteration inside ψ leaves by stopping
_MOVE = 0.37  # of the way to the end of the range: large, and unlikely to land on another value
_ROWS_PER_CATEGORY = 4  # with fewer, a column is an identifier or a count


class Reach(NamedTuple):
    """The rows of ψ that change with one row of the data, and by how much."""

    own: int  # that row's own row of ψ
    rows: Array
    sizes: Array


def _is_ordering(column: Array) -> bool:
    """Whether a column lists the positions of the rows in another order."""
    if column.ndim != 1 or column.dtype.kind not in "iu" or column.max() != len(column) - 1:
        return False
    return np.array_equal(np.sort(column), np.arange(len(column))) and bool((np.diff(column) < 0).any())


class Probe:
    """`scores(change)` is ψ after a change to each of its columns of data, which have `inputs` rows."""

    def __init__(self, scores: Callable[[Change], Array], inputs: int, units: Array | None) -> None:
        self.scores, self.inputs = scores, inputs
        self.columns: list[Array] = []
        self.unseen: set[int] = set()  # the columns that ψ has not let be changed
        self.actual = scores(self._noted).copy()
        self.n = len(self.actual)
        self.aligned = inputs == self.n
        self._heads = self.units = np.arange(self.n)  # the first row of each row's unit, and its number
        if units is not None:
            _, first, self.units = np.unique(units, return_index=True, return_inverse=True)
            self._heads = first[self.units]
        self._levels: dict[int, Array] = {}

    @classmethod
    def of(cls, inputs: Inputs, arrangement: Arrangement, beta: Array, units: Array | None = None) -> Probe:
        """A probe that calls ψ itself."""
        return cls(partial(inputs.scores, arrangement, beta), inputs.rows, units)

    def _noted(self, column: Array) -> Array:
        self.columns.append(column)
        return column

    def by_column(self) -> Iterator[Probe]:
        """A probe of each column alone."""

        def scores(wanted: int, change: Change) -> Array:
            places = itertools.count()
            return self.scores(lambda column: change(column) if next(places) == wanted else column)

        return (Probe(partial(scores, place), self.inputs, self.units) for place in range(len(self.columns)))

    def _relabelled(self, place: int, column: Array, rows: Array, upward: bool) -> Array:
        """Other values in some rows of a column that may hold labels, such as no other row should notice."""
        if place not in self._levels:  # the first row with each value
            comparable = column.astype(str) if column.dtype == object else column
            self._levels[place] = (
                np.unique(comparable, return_index=True)[1] if column.ndim == 1 else rows[:0]
            )
        changed, levels = column.copy(), self._levels[place]
        one_for_each_unit = len(levels) == self.units.max() + 1 < self.inputs
        if one_for_each_unit and (not self.aligned or (column[self._heads] == column).all()):
            return changed
        if _is_ordering(column):
            return changed
        if len(rows) == 1:
            unlike = (column != column[rows[0]]).reshape(len(column), -1).any(axis=1)
            in_runs = np.count_nonzero(column[1:] != column[:-1]) < len(levels)  # as a panel's labels are
            changed[rows] = column[rows if in_runs else unlike.argmax()]
            return changed
        values = column[levels if len(levels) == 2 else rows]  # these rows may lack an indicator's rare value
        ordered = np.sort(values) if column.ndim == 1 and column.dtype != object else values
        changed[rows] = ordered[-1 if upward else 0]
        if self.aligned:  # a label of groups inside the units must stay in its own
            heads = column[self._heads]
            changed[rows] = np.where((heads == column).all(axis=0), changed[rows], heads[rows])
        if _ROWS_PER_CATEGORY * len(levels) <= len(column):
            changed[levels] = column[levels]  # keep every category, or ψ might number the others afresh
        return changed

    def _changed(self, place: int, column: Array, rows: Array, upward: bool, labels_too: bool) -> Array:
        continuous = is_continuous(column)
        fills_gaps = labels_too  # whether a value is missing is a label too
        labels_too = labels_too and not continuous.all()
        changed = self._relabelled(place, column, rows, upward) if labels_too else column.copy()
        if continuous.any():
            some = glimpse(column)
            low, high = (f.reduce(np.where(np.isfinite(some), some, np.nan)) for f in (np.fmin, np.fmax))
            edge = np.where(upward if len(rows) > 1 else 2 * column[rows] < low + high, high, low)
            values = column[rows] + _MOVE * (edge - column[rows])
            if fills_gaps:
                values = np.where(np.isnan(values), edge, values)
            changed[rows] = np.where(continuous, values, changed[rows])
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
        """The response to a change in some rows of all the columns that ψ lets be changed."""
        change = partial(self._changed, rows=rows, upward=upward, labels_too=labels_too)

        def among(chosen: list[int]) -> Array:
            places = itertools.count()
            sizes = self.response(lambda x: change(place, x) if (place := next(places)) in chosen else x)
            if sizes is None and len(chosen) > 1:
                return np.maximum(among(chosen[::2]), among(chosen[1::2]))
            if sizes is None:
                self.unseen.update(chosen)
            return np.zeros(self.n) if sizes is None else sizes

        return among([place for place in range(len(self.columns)) if place not in self.unseen])

    def reach(self, row: int, *, labels_too: bool) -> Reach:
        sizes = self.moved(np.array([row]), labels_too=labels_too)
        rows = np.flatnonzero(sizes)
        adds_up_groups = 2 * self.inputs >= 3 * self.n
        if labels_too and adds_up_groups and len(set(self.units[rows])) == 2:
            rows = rows[:0]  # its label was changed, so it moved to another group
        return Reach(row if self.aligned else int(sizes.argmax()), rows, sizes[rows])

    def spill(self) -> Array:
        """Some rows that change when only other units do, if any row does."""
        # Only a move down shows a maximum, and only a move up a minimum.
        for chosen, upward in itertools.product(halves(self.units), (True, False)):
            sizes = self.moved(np.flatnonzero(chosen), upward=upward)
            if len(spilt := np.flatnonzero((sizes > HARMLESS) & ~chosen)):
                return spilt
        return np.empty(0, int)

    def only_reorders(self) -> bool:
        """Whether no row of ψ responds to two rows of the data, and no more rows respond than are changed."""
        for chosen in halves(np.arange(self.inputs)):
            first, second = (self.moved(np.flatnonzero(mask)) > HARMLESS for mask in (chosen, ~chosen))
            if (first & second).any() or first.sum() > chosen.sum() or second.sum() > (~chosen).sum():
                return False
        return True
