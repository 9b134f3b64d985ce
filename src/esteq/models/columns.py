"""A sample's columns, prepared for a model that computes with them outside ψ."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.columns import Column
from esteq.data.arrays import is_sparse
from esteq.data.groups import compact
from esteq.errors import InputError
from esteq.limits import require_memory
from esteq.linalg.matrices import dense, gram
from esteq.models.inputs.sample import Sample
from esteq.models.least_squares import stable_inverse_root

# A column that is this close to the span of the others differs from it by little more than rounding.
COLLINEAR = 1e-10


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


def orthonormal(X: Array) -> tuple[Array, Array, Array]:
    """Z, R and a right inverse of R, where X = ZR, ZᵀZ = nI, and Z has as many columns as X has rank.

    Steps in Rβ are free of units, and lose no digits to collinearity.
    """
    if (root := stable_inverse_root(gram(X) / len(X))) is not None:
        return X @ root, np.linalg.inv(root), root
    upper = np.linalg.qr(X, "r") / np.sqrt(len(X))
    lengths = np.linalg.norm(upper, axis=0)
    per_length = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
    _, values, vectors = np.linalg.svd(upper * per_length, full_matrices=False)
    values, vectors = values[values > COLLINEAR], vectors[values > COLLINEAR]
    back = vectors.T / values * per_length[:, None]
    return X @ back, values[:, None] * vectors * lengths, back
