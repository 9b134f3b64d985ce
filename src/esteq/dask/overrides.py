"""What is done in place of each `overridable` function when it is given Dask's collections."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from esteq.cov.base import Covariance
from esteq.cov.choose import choose
from esteq.dask.models.inputs import read_rows
from esteq.dask.pieces import is_lazy_array
from esteq.dask.system import system_of
from esteq.data.lazy import refuse_all_rows

__all__ = ["read_rows", "refuse_early", "row_counts", "split_columns", "system_of"]


def refuse_early(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """Refuse a covariance that partitions cannot give before the data are read, not after."""
    cov = keywords.get("cov")
    if isinstance(cov, Covariance) or keywords.get("cluster") is not None:
        choose(cov, keywords.get("cluster")).require_rows(refuse_all_rows)


def split_columns(value: Any) -> list[Any]:
    """The columns in a frame, a matrix or a list of columns."""
    if isinstance(value, list | tuple):
        return list(value)
    if value.ndim < 2:
        return [value]
    return list(value.T) if is_lazy_array(value) else [value[name] for name in value.columns]


def row_counts(arguments: Sequence[Any]) -> set[int]:
    """Empty, since counting the rows would take a pass."""
    return set()
