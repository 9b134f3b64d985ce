"""Terms that read other rows: `lag`, and the checks that those rows are the ones meant."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from esteq._types import Array
from esteq.data.formula.frame import Column, Frame, plain
from esteq.data.rows import Rows
from esteq.data.times import are_calendar, are_years, comparable, count_steps, spelt_dates
from esteq.errors import InputError

_FIRST_LOOK = 500  # rows; nearly every column is seen to be no time in these, which spares reading the rest
_FEWEST_STEPS = 8  # between times; fewer may be even by chance
_MOSTLY = 1 / 2  # a column counts periods if more than this share of its steps are of one period
# The share of the times that a panel goes back over. A level that wanders about 2000 does less.
_REPEATED = 0.1
_MICROSECONDS_IN_DAY = 86_400e6
_SPELT_PERIOD = re.compile(r"\d{4}([-/]\d\d([-/]\d\d.*)?|[- ]?[Qq][1-4])")  # which sort in order of time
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
        for name, column in _columns(frame, np.arange(min(frame.rows.n, _FIRST_LOOK)), _counts_dates):
            times = _as_times(column)
            if (self._advances(times) < 0).any() and _comes_round(times[~np.isnan(times)], column.dtype):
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
        is_panel, first = units[order].any(), order[:_FIRST_LOOK]
        followed: list[tuple[str, Array, Any]] = []
        others: list[tuple[str, Array, Any]] = []
        skipping, has_clock = [], False
        for name, column in _could_be_times(frame, first, units[first]):
            if len(advances := self._advances(times := _as_times(column))):
                (followed if (advances > 0).all() else others).append((name, times, column.dtype))
        for name, times, dtype in followed:
            evenness = _evenness(times[order], units[order], dtype.kind == "M")
            numbers_the_rows = np.isin(times - np.arange(len(times)), (0, 1)).all()
            if evenness > _MOSTLY and not numbers_the_rows:
                if _skips_months(times[order], units[order], dtype) or (is_panel and evenness < 1):
                    skipping.append(name)
                elif evenness == 1:
                    return
                has_clock = True
        if has_clock and not skipping:
            return
        against = [
            name
            for name, times, dtype in others
            if _evenness(times[order], units[order], dtype.kind == "M") > _MOSTLY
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


def dates_out_of_order(frame: Frame, rows: Array) -> str | None:
    """The name of a column of dates or years, if the frame has any, and these rows follow none in either direction.

    Without any, it is a column that was in order before the index was shuffled, if no other is in order now.
    """
    unfollowed = None
    for name, column in _could_be_times(
        frame, first := rows[:_FIRST_LOOK], np.zeros(len(first)), _is_calendar
    ):
        if _is_sorted(column[rows]):
            return None
        unfollowed = name
    index = frame.rows.index
    if unfollowed or index is None or index.dtype.kind not in "iu" or _is_sorted(index.to_numpy()[rows]):
        return unfollowed
    if not index.is_unique or any(_columns(frame, first, _sorts)):
        return None
    order = np.argsort(index.to_numpy()[first])
    return next((name for name, _ in _columns(frame, first, lambda column: _sorts(column[order]))), None)


def _sorts(column: Any) -> bool:
    """Whether a column is in order, and not merely because it is constant."""
    return _is_sorted(column) and len(set(column[~pd.isna(column)])) > 1


def _is_sorted(column: Any) -> bool:
    """In either direction, and but for gaps."""
    times = column.codes if isinstance(column, pd.Categorical) else _as_times(column)
    steps = np.diff(times[~np.isnan(times)])
    return bool((steps >= 0).all() or (steps <= 0).all())


def _is_calendar(column: Any) -> bool:
    """Whether a column holds dates, periods, or numbers that spell them."""
    if isinstance(column, pd.Categorical):
        return all(_SPELT_PERIOD.fullmatch(str(level)) for level in column.categories)
    if column.dtype.kind not in "iuf":
        return column.dtype.kind == "M"
    times = np.unique(column[np.isfinite(column)])
    return len(times) > _FEWEST_STEPS and (spelt_dates(times) is not None or are_years(times))


def _counts_dates(column: Any) -> bool:
    """Whether a column holds dates or years that mostly go on to the next of them."""
    times = _as_times(column)
    clock, places = np.unique(times[np.isfinite(times)], return_inverse=True)
    steps = np.diff(places)
    if len(steps) < _FEWEST_STEPS or (steps == 1).mean() < _MOSTLY:
        return False
    return are_calendar(clock) if column.dtype.kind in "iuf" else _is_calendar(column)


def _comes_round(times: Array, dtype: Any) -> bool:
    """Whether times go far back, and many are repeated. Those of one day come round in a single series too."""
    clock, places = np.unique(times, return_inverse=True)
    steps = np.diff(places)
    if (dtype.kind == "M" and np.ptp(clock) < _MICROSECONDS_IN_DAY) or steps.min() >= 0:
        return False
    is_far = -np.median(steps[steps < 0]) >= _REPEATED * len(clock)
    return bool(is_far and len(clock) < (1 - _REPEATED) * len(times))


def _skips_months(times: Array, units: Array, dtype: Any) -> bool:
    """Whether these are years, quarters or months, of which a unit lacks one between two others."""
    clock = np.unique(times[known := np.isfinite(times)])
    if dtype.kind != "M" and not are_calendar(clock):
        return False
    counts, step = count_steps(
        clock.astype(np.int64).view("M8[us]") if dtype.kind == "M" else clock, "A time"
    )
    if "month" not in step and (step or dtype.kind == "M"):
        return False
    steps = _steps(counts[clock.searchsorted(times[known])], units[known])
    return bool((steps > steps.min()).any())


def _columns(frame: Frame, first: Array, wanted: Callable[[Any], bool]) -> Iterator[tuple[str, Column]]:
    """The columns and the levels of the index that are `wanted`, as their `first` rows show."""
    index = frame.rows.index
    if index is not None and (any(index.names) or index.dtype.kind not in "iu"):
        for level in range(index.nlevels):
            if wanted((column := Frame({"level": index.get_level_values(level)})["level"])[first]):
                yield "the index", column
    head, whole = frame.only(first), frame.only(None)
    for name in frame.names:
        try:
            is_wanted = wanted(head[name])
        except (TypeError, ValueError):  # it holds lists, records or the like
            continue
        if is_wanted:
            yield repr(name), whole[name]


def _could_be_times(
    frame: Frame, first: Array, units: Array, wanted: Callable[[Any], bool] = lambda column: True
) -> Iterator[tuple[str, Column]]:
    """Those with no repeat in the `first` rows of a unit."""

    def could_be(column: Any) -> bool:
        if not wanted(column) or np.isnan(times := _as_times(column)).all():
            return False
        return bool(_steps(times[np.lexsort([times, units])], units).all())

    return _columns(frame, first, could_be)


def _as_times(column: Any) -> Array:
    """Numbers in the order of the values; NaN for categories that are no periods."""
    if isinstance(column, pd.Categorical):
        levels = column.categories
        are_periods = column.ordered or all(_SPELT_PERIOD.fullmatch(str(level)) for level in levels)
        return np.where(are_periods & (column.codes >= 0), column.codes, np.nan)
    values = plain(column)
    values = values.astype("M8[us]") if values.dtype.kind == "M" else values
    return np.where(pd.isna(values), np.nan, values.astype(float))


def _steps(times: Array, units: Array) -> Array:
    """From each known time to the next in its unit."""
    known = ~np.isnan(times)
    return np.diff(times[known])[np.diff(units[known]) == 0]


def _evenness(times: Array, units: Array, are_dates: bool) -> float:
    """The share of a unit's sorted times that are one step apart; 1 for dates, and 0 if a time is repeated."""
    known = np.isfinite(times)
    times, units = times[known], units[known]
    if len(times) and not are_dates:
        counts = count_steps(clock := np.unique(times), "A time")[0]
        if counts.dtype.kind == "f":  # they lie on no grid
            return 0.0
        times = counts[clock.searchsorted(times)]
    steps = _steps(times[np.lexsort([times, units])], units)
    if len(steps) < _FEWEST_STEPS or not steps.all():
        return 0.0
    return 1.0 if are_dates else float((steps == steps.min()).mean())
