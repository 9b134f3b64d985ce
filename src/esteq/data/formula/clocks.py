"""What a frame's columns show of time: which could be the clock, and whether the rows skip, repeat or leave it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from esteq._types import Array
from esteq.data.formula.frame import Column, Frame, plain
from esteq.data.times import are_calendar, are_years, count_steps, spelt_dates

FIRST_LOOK = 500  # rows; nearly every column is seen to be no time in these, which spares reading the rest
_FEWEST_STEPS = 8  # between times; fewer may be even by chance
MOSTLY = 1 / 2  # a column counts periods if more than this share of its steps are of one period
# The share of the times that a panel goes back over. A level that wanders about 2000 does less.
_REPEATED = 0.1
_MICROSECONDS_IN_DAY = 86_400e6
_SPELT_PERIOD = re.compile(r"\d{4}([-/]\d\d([-/]\d\d.*)?|[- ]?[Qq][1-4])")  # which sort in order of time


def beginning_again(frame: Frame) -> Iterator[tuple[str, Array]]:
    """The names and times of the dates or years that begin again, as they do for each unit of a panel."""
    for name, column in _columns(frame, np.arange(min(frame.rows.n, FIRST_LOOK)), _counts_dates):
        times = as_times(column)
        if _comes_round(times[~np.isnan(times)], column.dtype):
            yield name, times


def dates_out_of_order(frame: Frame, rows: Array) -> str | None:
    """The name of a column of dates or years, if the frame has any, and these rows follow none in either direction.

    Without any, it is a column that was in order before the index was shuffled, if no other is in order now.
    """
    unfollowed = None
    for name, column in could_be_times(frame, first := rows[:FIRST_LOOK], np.zeros(len(first)), _is_calendar):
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
    times = column.codes if isinstance(column, pd.Categorical) else as_times(column)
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
    times = as_times(column)
    clock, places = np.unique(times[np.isfinite(times)], return_inverse=True)
    steps = np.diff(places)
    if len(steps) < _FEWEST_STEPS or (steps == 1).mean() < MOSTLY:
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


def skips_months(times: Array, units: Array, dtype: Any) -> bool:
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


def could_be_times(
    frame: Frame, first: Array, units: Array, wanted: Callable[[Any], bool] = lambda column: True
) -> Iterator[tuple[str, Column]]:
    """Those with no repeat in the `first` rows of a unit."""

    def could_be(column: Any) -> bool:
        if not wanted(column) or np.isnan(times := as_times(column)).all():
            return False
        return bool(_steps(times[np.lexsort([times, units])], units).all())

    return _columns(frame, first, could_be)


def as_times(column: Any) -> Array:
    """Numbers in the order of the values; NaN for categories that are no periods."""
    if isinstance(column, pd.Categorical):
        are_periods = column.ordered or _is_calendar(column)
        return np.where(are_periods & (column.codes >= 0), column.codes, np.nan)
    values = plain(column)
    values = values.astype("M8[us]") if values.dtype.kind == "M" else values
    return np.where(pd.isna(values), np.nan, values.astype(float))


def _steps(times: Array, units: Array) -> Array:
    """From each known time to the next in its unit."""
    known = ~np.isnan(times)
    return np.diff(times[known])[np.diff(units[known]) == 0]


def evenness(times: Array, units: Array, are_dates: bool) -> float:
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
