"""Terms that read other rows: `lag`, and the checks that those rows are the ones meant."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from esteq._types import Array
from esteq.data.formula import clocks
from esteq.data.formula.frame import Frame
from esteq.data.rows import Rows
from esteq.data.times import comparable, count_steps
from esteq.errors import InputError

WITHIN_UNITS = (
    "To stay within units, write lag(x, by=unit) or I(x.groupby(unit).diff()) and the like. If the rows are one "
    "series, write lag(x, by=None), or compute the term beforehand."
)


def lag(values: Any, /, k: int = 1, *, by: Any = None, time: Any = None, offset: int | None = None) -> Any:
    """The value k rows before, or at `time` − k, among the rows that agree in the columns `by`.

    `time` has been through `periods_of`. formulaic calls k `offset`.
    """
    if not isinstance(k, Integral):
        raise InputError("lag takes a whole number of rows, and its units by keyword: lag(x, 2, by=firm).")
    if isinstance(values, Mapping):  # a spline's columns
        return {name: lag(column, k, by=by, time=time, offset=offset) for name, column in values.items()}
    values = pd.DataFrame(values) if np.ndim(values) == 2 else pd.Series(values)
    k = k if offset is None else offset
    if time is not None:
        return values.reindex(_earlier_rows(time, k, by)).set_axis(values.index)
    if by is not None:
        values = values.groupby(by, sort=False, observed=True)
    return values.shift(k)


def unit_codes(by: Any, n: int) -> Array:
    """A number for each row's unit, or NaN if it has none."""
    if by is None:
        return np.zeros(n)
    return pd.Series(0, range(n)).groupby(by, observed=True).ngroup().to_numpy(float)


def periods_of(time: Any, learnt: dict[str, Any]) -> Array:
    """Each time as a count of periods, or NaN. A period is as long as it was at the fit, which `learnt` keeps."""
    what, time = "The time of a lag", pd.Series(time)
    codes, distinct = pd.factorize(time.dt.tz_convert(None) if hasattr(time.dtype, "tz") else time)
    if not len(distinct):
        return np.full(len(codes), np.nan)
    times = comparable(np.asarray(distinct), what)
    fitted = learnt.setdefault("times", times)
    if (fitted.dtype.kind in "mM") != (times.dtype.kind in "mM"):
        raise InputError(f"{what} must be of the type that it had in the fit: dates, or numbers.")
    clock, places = np.unique(np.append(times, fitted), return_inverse=True)
    steps, unit = count_steps(clock, what)
    if steps.dtype.kind == "f" or unit != learnt.setdefault("unit", unit):
        raise InputError(
            f"{what} must be dates or whole numbers, or lie on a regular grid as 2001.25 does. In new data it "
            "must lie on the grid of the fit."
        )
    return np.where(codes < 0, np.nan, steps[places][codes])


def _earlier_rows(periods: Array, k: int, by: Any) -> Array:
    """The position of each row's unit k periods before, or -1 if it has no row then."""
    units = unit_codes(by, len(periods))
    known = np.flatnonzero(~np.isnan(periods + units))
    rows, units, periods = np.full(len(periods), -1), units[known], periods[known]
    cells = pd.MultiIndex.from_arrays([units, periods])
    if not cells.is_unique:
        raise InputError(
            f"The row at position {known[cells.duplicated()][0]} repeats a time of its unit, so a lag is ambiguous. "
            "Name the units, as in lag(x, by=firm, time=year), or drop the repeated rows."
        )
    found = cells.get_indexer(pd.MultiIndex.from_arrays([units, periods - k]))
    rows[known] = np.where(found < 0, -1, known[found])
    return rows


class Reach(NamedTuple):
    """A step that runs along the rows in their order, and the row that each row reads, or -1."""

    step: str
    others: Array

    def require_within(self, clusters: Array, used: Array, rows: Rows, what: str) -> None:
        """Refuse a `used` row whose value comes from another cluster. A row in none has NaN in `clusters`."""
        labels, others = pd.Series(clusters), self.others[used]
        before, after = labels.ffill().bfill().to_numpy(), labels.bfill().ffill().to_numpy()
        # A row with no label may belong to the cluster on its far side.
        theirs = np.where(others < used, before[others], after[others])
        if (crosses := (others >= 0) & (theirs != before[used])).any():
            raise InputError(
                f"{self.step} runs from one {what} into another, first in "
                f"{rows.label(int(used[crosses.argmax()]))}. {WITHIN_UNITS}"
            )

    def require_one_series(self, frame: Frame, remedy: str = WITHIN_UNITS) -> None:
        """Refuse to read across a place where dates or years begin again, as they do for each unit of a panel."""
        for name, times in clocks.beginning_again(frame):
            if (self._advances(times) < 0).any():
                raise InputError(
                    f"{self.step} takes the rows for one series, but {name} begins again, as in a panel. {remedy}"
                )

    def require_time_order(self, frame: Frame, units: Array, remedy: str) -> None:
        """Refuse to take the order of each unit's rows for that of time, where the frame says otherwise.

        It does so if it has columns that could be the time, and the rows follow none of them. Without such a
        column, the rows must follow the index, or any column by which they may have been sorted. A period that is
        skipped is refused too, as the row before it may be meant or may not; but one series may skip days.
        """
        order = np.argsort(units, kind="stable")[: np.sum(~np.isnan(units))]
        is_panel, first = units[order].any(), order[: clocks.FIRST_LOOK]
        followed: list[tuple[str, Array, Any]] = []
        others: list[tuple[str, Array, Any]] = []
        skipping, has_clock = [], False
        for name, column in clocks.could_be_times(frame, first, units[first]):
            if len(advances := self._advances(times := clocks.as_times(column))):
                (followed if (advances > 0).all() else others).append((name, times, column.dtype))
        for name, times, dtype in followed:
            evenness = clocks.evenness(times[order], units[order], dtype.kind == "M")
            numbers_the_rows = np.isin(times - np.arange(len(times)), (0, 1)).all()
            if evenness > clocks.MOSTLY and not numbers_the_rows:
                if clocks.skips_months(times[order], units[order], dtype) or (is_panel and evenness < 1):
                    skipping.append(name)
                elif evenness == 1:
                    return
                has_clock = True
        if has_clock and not skipping:
            return
        against = [
            name
            for name, times, dtype in others
            if clocks.evenness(times[order], units[order], dtype.kind == "M") > clocks.MOSTLY
        ]
        index = frame.rows.index
        if not (against or followed) and index is not None and index.dtype.kind in "iu":
            against += ["the index"] if (self._advances(index.to_numpy(float)) < 0).any() else []
        if skipping:
            raise InputError(
                f"{self.step} takes the row before for the period before, but {skipping[-1]} skips some. "
                f"Add the missing rows, or {remedy}"
            )
        if against:
            raise InputError(
                f"{self.step} takes the rows to be in order of time, but they are not in the order of "
                f"{against[-1]}. Sort them, or {remedy}"
            )

    def _advances(self, times: Array) -> Array:
        """For each row and the other that it reads, how much later in these times the lower of the two is."""
        direction = np.sign(np.arange(len(times)) - self.others)
        advances = ((times - times[self.others]) * direction)[(self.others >= 0) & (direction != 0)]
        return advances[~np.isnan(advances)]
