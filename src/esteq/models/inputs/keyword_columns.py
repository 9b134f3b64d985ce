"""The columns that a model is given beside its design: labels, subsets and single numbers."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.columns import are_names
from esteq.data.arrays import NUMERIC, as_vector
from esteq.data.rows import Rows
from esteq.errors import InputError

LABELS = frozenset({"cluster", "strata"})  # the roles whose columns stay categorical, if they are


def repeated(value: Any, n: int) -> Any:
    """A column, from one number for every row."""
    return np.full(n, value) if isinstance(value, Real) else value


def chosen_rows(subset: Any, rows: Rows, gaps: Any = False) -> Array:
    """The positions where `subset` is true. Where it is missing, or has `gaps`, it is not."""
    if isinstance(subset, str):
        raise InputError("subset is given as text, which needs the form (formula, frame). Pass its values.")
    flags = as_vector(subset, "subset")
    rows.check(subset, len(flags), "subset")
    if flags.dtype.kind not in NUMERIC or not (np.isin(flags, (0, 1)) | np.isnan(flags)).all():
        raise InputError("subset must be true or false in each row, as in frame['age'] >= 18.")
    if not len(kept := np.flatnonzero((flags == 1) & np.logical_not(gaps))):
        raise InputError("subset is false in every row, so no data are left.")
    return kept


def rows_among(rows: Rows, kept: Array) -> Rows:
    """Some of the rows, under the labels that they had."""
    import pandas as pd

    return Rows(len(kept), pd.Index(kept) if rows.index is None else rows.index[kept])


def column_names(value: Any) -> set[str]:
    """The columns that a covariance, or a value of `cluster=`, refers to by name."""
    if isinstance(value, Covariance):
        return {name for name in value.columns.values() if isinstance(name, str)}
    return {value} if isinstance(value, str) else set(value) if are_names(value) else set()
