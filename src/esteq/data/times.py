"""Times, as numbers, dates or periods, become counts of steps. Lags and covariances read them alike."""

from __future__ import annotations

from datetime import UTC

import numpy as np

from esteq._types import Array
from esteq.errors import InputError

DAYS_IN_MONTH = 30.436875
# How far a time may lie from a whole number of steps, in steps, and still count as one.
_YEAR_FRACTION_SLACK = 0.09  # months written as years to two decimals, 2001.08 and 2001.17
_GRID_SLACK = 0.02  # other rounded fractions
_MONTH_SLACK = 0.2  # months differ in length, and a date may be the last working day
_DAY_SLACK = 0.05  # clocks change by an hour
_MOST_STEPS = 1000  # in one gap; any fractions lie on a grid that is fine enough


def count_steps(times: Array, what: str) -> tuple[Array, str]:
    """For distinct `comparable` times in order, the steps from the first; and one step in words, unless it is 1."""
    dates = times if times.dtype.kind in "mM" else _spelt_dates(times)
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


def _spelt_dates(times: Array) -> Array | None:
    """The dates, if these numbers read as 19994, 199912 or 19991231 do, and cross the end of a year or month."""
    if times[0] > 18_000 and times[-1] < 22_000 and len(times) >= 8 and set(times % 10) == {1, 2, 3, 4}:
        times = times.astype(np.int64) // 10 * 100 + 3 * (times % 10)
    if not 180_000 < times[0] <= times[-1] < 22_000_000:
        return None
    daily = times[0] > 1e7
    months, days = np.divmod(times, 100) if daily else (times, 1)
    if months[0] < 180_000 or months[-1] > 220_000 or times[0] // 100 == times[-1] // 100:
        return None
    years, months = np.divmod(months, 100)
    if (times % 1).any() or not ((months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)).all():
        return None
    first = (12 * (years - 1970) + months - 1).astype(np.int64).astype("datetime64[M]")
    return first.astype("datetime64[D]") + (np.asarray(days, np.int64) - 1).astype("timedelta64[D]")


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
        weekdays = np.unique(whole % 7)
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
