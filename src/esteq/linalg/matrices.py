"""Arithmetic on the rows of a matrix, dense or sparse."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import is_sparse

_BLOCK = 2**18  # entries
NARROW = 4  # columns; up to this many, NumPy's loops are quicker down a column than along a row


def dense(X: Any) -> Array:
    return X.toarray() if type(X) is not np.ndarray and is_sparse(X) else X


def or_one(size: Array) -> Array:
    """Sizes to divide by: one in place of each that is zero."""
    return np.where(size > 0, size, 1.0)


def scale_rows(X: Any, by: Array | None) -> Any:
    """Each row multiplied by its entry of `by`, if there is one."""
    if by is None:
        return X
    if not isinstance(X, np.ndarray):
        return (X * by[:, None]).tocsr()
    return np.multiply(X, by[:, None], order="F" if X.shape[-1] <= NARROW and X.ndim == 2 else "K")


def _blocks(X: Any, copies: bool = False) -> Iterator[tuple[slice, Any]]:
    """X in doubles: whole, unless it is large and would then be copied."""
    if is_sparse(X) or X.size <= _BLOCK or (X.dtype == float and not copies):
        yield slice(None), X.astype(float, copy=False)
        return
    step = max(_BLOCK // X.shape[1], 2048)
    for start in range(0, len(X), step):
        yield (rows := slice(start, start + step)), X[rows].astype(float, copy=False)


def times(X: Any, beta: Array) -> Array:
    """Xβ."""
    return X @ beta if X.dtype == float else np.concatenate([block @ beta for _, block in _blocks(X)])


def across(X: Any, values: Array) -> Array:
    """Xᵀv."""
    return (
        X.T @ values if X.dtype == float else np.sum([b.T @ values[rows] for rows, b in _blocks(X)], axis=0)
    )


def product(a: Any, b: Any) -> Any:
    """`a @ b`. Where the result is small, `matmul` keeps Python's lock, and `dot` lets other threads run."""
    if type(a) is type(b) is np.ndarray:
        if a.ndim == 2 and a.shape[1:] == b.shape == (1,):  # BLAS is slow on a single column
            return a[:, 0] * b[0]
        if a.ndim <= 2 and b.ndim <= 2 and a.flags.forc and b.flags.forc:
            return a.dot(b)
    return a @ b


def _square(X: Any) -> Array:
    if type(X) is np.ndarray and 1 < X.shape[1] < NARROW and X.flags.f_contiguous:
        return np.vecdot(X.T[:, None], X.T)  # BLAS's matrix product is slow on so few columns
    return dense(product(X.T, X))


def gram(X: Any, weights: Array | None = None) -> Array:
    """XᵀWX."""
    if weights is None and X.dtype == float:
        return _square(X)
    total: Any = 0
    for rows, block in _blocks(X, weights is not None):
        total = total + _square(scale_rows(block, None if weights is None else np.sqrt(weights[rows])))
    return total


def inverse_root(matrix: Array) -> Array:
    """An upper triangular T with TTᵀ the inverse of a definite matrix. Raises LinAlgError for any other."""
    diagonal = matrix.diagonal()
    if not (diagonal.min() > 0 and diagonal.max() < np.inf):
        raise np.linalg.LinAlgError
    size = np.sqrt(diagonal)
    return (np.linalg.inv(np.linalg.cholesky(matrix / (size * size[:, None]))) / size).T


def unit_rows(matrix: Array) -> Array:
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)
