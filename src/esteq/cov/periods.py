"""Group the rows by a column of times, which `data.times` reads."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from esteq._revival import is_reviving
from esteq._types import Array
from esteq.cov.columns import Column
from esteq.data.base import Data
from esteq.data.groups import Groups, compact
from esteq.data.times import comparable, count_steps
from esteq.errors import InputError


class Periods(NamedTuple):
    """Rows grouped by time, in order."""

    groups: Groups
    steps: Array  # the time of each group, where one step is one lag
    unit: str  # one step in words, or nothing where it is 1


def periods(column: Column, data: Data) -> Periods:
    groups = column.groups(data)
    first = groups.first_rows(data.kept)
    times = comparable(column.array[first if column.rows is None else column.rows[first]], column.what)
    known = times
    if times.dtype.kind not in "iu":  # dates of rows that do not count still show how far apart periods are
        dated = np.flatnonzero(column.codes >= 0)
        known = comparable(column.array[compact(column.codes, dated).first_rows(dated)], column.what)
    known, _ = np.unique(known, return_counts=True)  # without counts NumPy hashes, far more slowly
    steps, unit = count_steps(known, column.what)
    steps, codes = np.unique(steps[np.searchsorted(known, times)], return_inverse=True)
    return Periods(Groups(codes[groups.codes], len(steps)), steps - steps[0], unit)


def require_dates_in_order(data: Data, what: str) -> None:
    """Refuse to take the rows for consecutive periods if they are indexed by dates that say otherwise."""
    index = data.rows.index
    if getattr(index, "inferred_type", "") not in ("datetime64", "period") or is_reviving():
        return
    if index.is_unique and not (index.is_monotonic_increasing or index.is_monotonic_decreasing):
        raise out_of_order(what, "the index")


def out_of_order(what: str, dates: str) -> InputError:
    return InputError(
        f"{what} takes the rows to be in order of time, but they are not in the order of {dates}. Sort them, or give "
        "it the time of each row, as time=."
    )
