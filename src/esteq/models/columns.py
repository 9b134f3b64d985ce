"""A sample's columns, prepared for a model that computes with them outside ψ."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import is_sparse
from esteq.errors import InputError
from esteq.limits import require_memory
from esteq.linalg.matrices import dense


def dense_design(X: Any) -> Array:
    if is_sparse(X):
        require_memory(X.shape[0] * X.shape[1], "This model's dense design matrix")
    return dense(X)


def take_each(rows: Array | None, *columns: Any) -> list[Any]:
    """These rows of each column that is an array."""
    return [column[rows] if rows is not None and np.ndim(column) else column for column in columns]


def positive(counts: Array) -> Array | None:
    """The positions of the rows that count, or None if all do."""
    if not counts.any():
        raise InputError("Every row has a weight of zero, so no data are left.")
    return None if counts.all() else np.flatnonzero(counts)


def side_by_side(left: Any, right: Any) -> Any:
    if not is_sparse(left):
        return np.hstack([left, right])
    from scipy.sparse import csr_array, hstack

    return hstack([left, csr_array(right)], format="csr")
