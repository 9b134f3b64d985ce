"""Times, as numbers, dates or periods, become counts of steps. Lags and covariances read them alike."""

from __future__ import annotations

from datetime import UTC
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.errors import InputError

DAYS_IN_MONTH = 30.436875
# How far a time may lie from a whole number of steps, in steps, and still count as one.
_YEAR_FRACTION_SLACK = 0.09  # months written as years to two decimals, 2001.08 and 2001.17
_GRID_SLACK = 0.02  # other rounded fractions
_MONTH_SLACK = 0.3  # months differ in length, and a date may be the last working day or the third Friday
_DAY_SLACK = 0.05  # clocks change by an hour
_DIGIT_SLACK = 0.02  # 1999.04 in single precision
_ON_THE_WEEKDAY = 0.75  # the least share of weekly dates on their usual day; holidays move the others
_FIRST_YEAR, _LAST_YEAR = 1800, 2200  # of numbers that spell dates
_MOST_STEPS = 1000  # in one gap; any fractions lie on a grid that is fine enough


def count_steps(times: Array, what: str) -> tuple[Array, str]:
    """For distinct `comparable` times in order, the steps from the first; and one step in words, unless it is 1."""
    dates = times if times.dtype.kind in "mM" else spelt_dates(times)
    return _from_numbers(times, what) if dates is None else _from_dates(dates)


def comparable(values: Array, what: str) -> Array:
    """Times of any type as NumPy's numbers or dates."""
    if values.dtype.kind in "iufmM":
        return values
    if values.dtype.kind == "b":
        return values.astype(int)
    if hasattr(values[0], "ordinal"):
        return np.array([period.ordinal for period in values])
    if getattr(values[0], "tzinfo", None) is not None:  # an hour that the clocks repeat is two instants
        values = np.array([time.astimezone(UTC).replace(tzinfo=None) for time in values])
    try:
        if isinstance(values[0], str) and values[0].isdigit():
            raise ValueError
        return values.astype("datetime64[us]")
    except (TypeError, ValueError):
        raise InputError(
            f"{what} must hold numbers, dates or periods, not values such as {str(values[0])!r}. Convert it."
        ) from None


def are_calendar(times: Array) -> bool:
    """Whether distinct numbers in order could be years, however far apart, or spell dates."""
    return bool(times[0] > _FIRST_YEAR and times[-1] < _LAST_YEAR) or spelt_dates(times) is not None


def are_years(times: Array) -> bool:
    """Whether distinct numbers in order could be successive years, or equal parts of them."""
    steps = np.diff(times)
    is_regular = steps.max() <= 1 and _are_whole(steps / np.median(steps), _MONTH_SLACK)
    return bool(times[0] > _FIRST_YEAR and times[-1] < _LAST_YEAR and is_regular)


def spelt_dates(times: Array) -> Array | None:
    """The dates, if these numbers are a year and then a part of it, as 19994, 1999.04 and 19991231 are.

    That matters only if they cross the end of a year or month, where the numbers jump.
    """
    if times.dtype.kind == "f" and not np.isfinite(times).all():
        return None
    # Each spelling: what makes the numbers whole, and what then divides them into the year and the rest.
    for shift, width in (1, 10), (1, 100), (10, 10), (100, 100), (1, 10_000):
        if not _FIRST_YEAR < times[0] / width * shift <= times[-1] / width * shift < _LAST_YEAR:
            continue
        if _are_whole(times * shift, _DIGIT_SLACK):
            years, parts = np.divmod(np.round(times * shift).astype(np.int64), width)
            if width == 10_000:
                return _calendar(years, *np.divmod(parts, 100))
            dates = _parts_of_years(years, parts, may_be_any_months=(shift, width) == (1, 100))
            if dates is not None:
                return dates
    return None


def _parts_of_years(years: Array, parts: Array, may_be_any_months: bool) -> Array | None:
    """Halves, quarters, months or weeks, by how many there are in a year."""
    count, most = len(np.unique(parts)), parts.max()
    if years[0] == years[-1] or parts.min() < 1:
        return None
    if count == most and (most == 12 or (most in (2, 4) and len(parts) > most + 1)):
        return _calendar(years, parts * (12 // most), 1)
    if most in (52, 53) and count > 12:
        long_years = np.searchsorted(years[parts == 53], years)  # before each
        return (7 * (52 * years + long_years + parts)).astype("timedelta64[D]")
    return _calendar(years, parts, 1) if may_be_any_months else None


def _calendar(years: Array, months: Array, days: Any) -> Array | None:
    if not ((months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)).all():
        return None
    first = (12 * (years - 1970) + months - 1).astype("datetime64[M]")
    return None if first[0] == first[-1] else first + np.asarray(days - 1).astype("timedelta64[D]")


def _from_numbers(times: Array, what: str) -> tuple[Array, str]:
    """Whole numbers count steps. Fractions on a regular grid, such as 2001.25, count steps of that grid."""
    if not np.isfinite(times).all():
        raise InputError(f"{what} has an infinite value. Correct it, or drop that row from all the data.")
    elapsed = times.astype(np.int64 if times.dtype.kind in "iu" else float)
    elapsed = elapsed - elapsed[0]
    if len(times) == 1 or (elapsed == np.round(elapsed)).all():
        return elapsed.astype(np.int64), ""
    gaps, months = np.diff(elapsed), 12 * elapsed
    is_monthly = len(times) >= 12 and round(12 * gaps.min()) == 1
    if is_monthly and _are_whole(months, _YEAR_FRACTION_SLACK):
        return _in_common_steps(np.round(months), "month")
    step = gaps[gaps < 1.2 * gaps.min()].mean()
    counts = np.round(gaps / step)
    if counts.max() < _MOST_STEPS and _are_whole(gaps / step, _GRID_SLACK):
        return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64), f"{step:.3g} in time"
    return elapsed, "1 in time, which is irregular"


def _from_dates(times: Array) -> tuple[Array, str]:
    """The step is the longest run of months, days or seconds that fits between all the dates."""
    if len(times) == 1:
        return np.zeros(1, np.int64), ""
    if np.datetime_data(times.dtype)[0] in "YM":
        times = times.astype(f"{times.dtype.kind}8[D]")
    elapsed = times - times[0]
    days = elapsed / np.timedelta64(1, "D")
    months, closest = days / DAYS_IN_MONTH, np.diff(days).min()
    if closest > (1 - _MONTH_SLACK) * DAYS_IN_MONTH and _are_whole(months, _MONTH_SLACK):
        return _in_common_steps(np.round(months), "month")
    if closest > 1 - _DAY_SLACK and _are_whole(days, _DAY_SLACK):
        whole = np.round(days).astype(np.int64)
        weekdays, counts = np.unique(whole % 7, return_counts=True)
        weeks = np.round((whole - weekdays[counts.argmax()]) / 7).astype(np.int64)
        if counts.max() > _ON_THE_WEEKDAY * len(whole) and np.diff(weeks).all():
            return _in_common_steps(7 * (weeks - weeks[0]), "day")
        if len(weekdays) == 5 and len(whole) >= 10 and closest < 1.5:
            return whole // 7 * 5 + np.searchsorted(weekdays, whole % 7), "1 business day"
        return _in_common_steps(whole, "day")
    ticks = elapsed.astype(np.int64)
    step = np.gcd.reduce(ticks)
    return ticks // step, f"{np.array(step).astype(elapsed.dtype) / np.timedelta64(1, 's'):g} s"


def _are_whole(values: Array, slack: float) -> bool:
    return bool(abs(values - np.round(values)).max() < slack)


def _in_common_steps(counts: Array, unit: str) -> tuple[Array, str]:
    counts = counts.astype(np.int64)
    step = np.gcd.reduce(counts)
    return counts // step, f"{step} {unit}{'s' if step > 1 else ''}"
