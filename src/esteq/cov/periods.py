"""Group the rows by a column of times, which `data.times` reads."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.cov.columns import Column
from esteq.data.base import Data
from esteq.data.groups import Groups, compact
from esteq.data.times import comparable, count_steps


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
