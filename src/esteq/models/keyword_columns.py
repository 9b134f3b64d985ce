"""The columns that a model is given beside its design: labels, subsets and single numbers."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.columns import MAX_COLUMNS, are_names, several
from esteq.data.arrays import NUMERIC, as_vector
from esteq.data.rows import Rows
from esteq.errors import InputError

ABSORB = "absorb "  # followed by a name, the role of a column whose effects are absorbed


def holds_labels(role: str) -> bool:
    """Whether the column of a role stays categorical, if it is."""
    return role in ("cluster", "strata") or role.startswith(ABSORB)


def to_absorb(absorb: Any) -> tuple[tuple[str, ...], dict[str, Any]]:
    """What `absorb=` gives as text, and what it gives as columns, by role."""
    if absorb is None or (isinstance(absorb, list | tuple) and not absorb):
        return (), {}
    if isinstance(absorb, Mapping):
        return (), {f"{ABSORB}{key}": column for key, column in absorb.items()}
    is_list = isinstance(absorb, list | tuple) and len(absorb) <= MAX_COLUMNS
    has_column = is_list and any(np.ndim(item) for item in absorb)
    items = absorb if has_column else several("absorb", absorb).values()
    texts, columns = [], {}
    for place, item in enumerate(items, 1):
        if isinstance(item, str):
            texts.append(item)
            continue
        name = getattr(item, "name", None)
        is_named = isinstance(name, str) and name and ABSORB + name not in columns
        columns[f"{ABSORB}{name if is_named else f'factor {place}'}"] = item
    return tuple(texts), columns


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
