"""Arithmetic on the rows of a matrix, dense or sparse."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.inputs.arrays import is_sparse


def dense(X: Any) -> Array:
    return X.toarray() if type(X) is not np.ndarray and is_sparse(X) else X


def scale_rows(X: Any, by: Array | None) -> Any:
    """Each row multiplied by its entry of `by`, if there is one."""
    return X if by is None else (X * by[:, None]).tocsr() if is_sparse(X) else X * by[:, None]


def gram(X: Any, weights: Array | None = None) -> Array:
    """XᵀWX."""
    X = scale_rows(X, None if weights is None else np.sqrt(weights))
    return dense(X.T @ X)


def inverse_root(matrix: Array) -> Array:
    """An upper triangular T with TTᵀ the inverse of a definite matrix. Raises LinAlgError for any other."""
    diagonal = np.diag(matrix)
    if not (diagonal.min() > 0 and diagonal.max() < np.inf):
        raise np.linalg.LinAlgError
    size = np.sqrt(diagonal)
    return (np.linalg.inv(np.linalg.cholesky(matrix / np.outer(size, size))) / size).T


def is_definite(matrix: Array) -> bool:
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    return True


def unit_rows(matrix: Array) -> Array:
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)
