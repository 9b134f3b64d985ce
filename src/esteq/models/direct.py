"""What the models that take their own Newton steps share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.columns import Column
from esteq.data.arrays import is_sparse
from esteq.data.groups import compact
from esteq.errors import IdentificationError, InputError, listing
from esteq.limits import require_memory
from esteq.linalg.matrices import dense, gram
from esteq.models.least_squares import stable_inverse_root
from esteq.models.sample import Sample


def dense_design(X: Any) -> Array:
    if is_sparse(X):
        require_memory(X.shape[0] * X.shape[1], "This model's dense design matrix")
    return dense(X)


def group_codes(sample: Sample, role: str) -> Array | None:
    """A column of labels as codes from zero, or None if it was not given."""
    if role not in sample.columns:
        return None
    codes = Column(sample.columns[role], role).codes
    sample.require(codes >= 0, np.full(len(codes), np.nan), role, "must have a label in every row")
    return compact(np.maximum(codes, 0)).codes


def take(rows: Array | None, *columns: Any) -> list[Any]:
    """These rows of each column that is an array."""
    return [column[rows] if rows is not None and np.ndim(column) else column for column in columns]


def positive(counts: Array) -> Array | None:
    """The positions of the rows that count, or None if all do."""
    if not counts.any():
        raise InputError("Every row has a weight of zero, so no data are left.")
    return None if counts.all() else np.flatnonzero(counts)


def orthonormal(X: Array, names: Sequence[str], fault: str) -> tuple[Array, Array]:
    """Z and R with X = ZR and ZᵀZ = nI, so that steps in Rβ are free of units and lose no digits."""
    if (root := stable_inverse_root(gram(X) / len(X))) is not None:
        return X @ root, np.linalg.inv(root)
    upper = np.zeros((X.shape[1], X.shape[1]))
    upper[: len(X)] = np.linalg.qr(X, "r") / np.sqrt(len(X))
    if (redundant := abs(np.diag(upper)) <= 1e-10 * np.linalg.norm(upper, axis=0)).any():
        raise IdentificationError(f"{listing([names[redundant.argmax()]])} {fault}")
    return X @ np.linalg.inv(upper), upper


def involved(direction: Array, upper: Array, names: Sequence[str]) -> str:
    """The coefficients that move along a direction in Rβ, for a message."""
    size = abs(np.linalg.solve(upper, direction)) * np.linalg.norm(upper, axis=0)
    return listing(name for name, part in zip(names, size, strict=True) if part >= 0.05 * size.max())
