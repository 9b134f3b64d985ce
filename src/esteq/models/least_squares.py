"""Plain weighted least squares, for starting values, first stages and linear programs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.inputs.arrays import is_sparse
from esteq.models.sample import Sample

_BLOCK = 2**18  # entries


def scale_rows(X: Any, by: Array | None) -> Any:
    return X if by is None else (X * by[:, None]).tocsr() if is_sparse(X) else X * by[:, None]


def dense(X: Any) -> Array:
    return X.toarray() if is_sparse(X) else X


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
    return X.T @ values if X.dtype == float else np.sum([b.T @ values[rows] for rows, b in _blocks(X)], axis=0)


def gram(X: Any, weights: Array | None = None) -> Array:
    """XᵀWX."""
    total: Any = 0
    for rows, block in _blocks(X, weights is not None):
        block = scale_rows(block, None if weights is None else np.sqrt(weights[rows]))
        total = total + dense(block.T @ block)
    return total


def inverse_root(matrix: Array) -> Array:
    """An upper triangular T with TTᵀ the inverse of a definite matrix. Raises LinAlgError for any other."""
    size = np.sqrt(np.diag(matrix))
    if not (size.min() > 0 and size.max() < np.inf):
        raise np.linalg.LinAlgError
    return (np.linalg.inv(np.linalg.cholesky(matrix / np.outer(size, size))) / size).T


def regress(y: Array, X: Any, weights: Array | None = None) -> Array:
    """The coefficients of one column, or several, on a well-conditioned design."""
    root = inverse_root(gram(X, weights))
    return root @ (root.T @ across(X, y if weights is None else (y.T * weights).T))


def constant_column(X: Any) -> tuple[int, float] | None:
    """The place and value of the first column that is constant and not zero."""
    top = dense(X[:8])
    for place in np.flatnonzero((top == top[0]).all(axis=0) & (top[0] != 0)):
        column = dense(X[:, [place]]) if is_sparse(X) else X[:, place]
        if ((column == top[0, place]) | np.isnan(column)).all():
            return int(place), float(top[0, place])
    return None


@dataclass(frozen=True, eq=False)
class Conditioned:
    """The rows of a design that count, in columns `X` that can be squared without losing the answer."""

    X: Any
    back: Array  # takes coefficients of these columns to the user's
    counts: Array | None
    kept: Array | None

    def take(self, column: Any) -> Any:
        """A column of the sample, on these rows."""
        return column if self.kept is None or column is None else column[self.kept]


def conditioned(sample: Sample, role: str = "X") -> Conditioned:
    """Prepare a design for `regress`, refusing one that is not finite or not of full rank."""
    sample.require_finite()
    design, counts = sample.designs[role], sample.counts
    kept = None if counts is None or counts.all() else np.flatnonzero(counts)
    X, counts = (design.X, counts) if kept is None or counts is None else (design.X[kept], counts[kept])
    squares, back = gram(X, counts), np.eye(X.shape[1])
    try:
        inflation = (np.diag(squares) * (inverse_root(squares) ** 2).sum(axis=1)).max()
    except np.linalg.LinAlgError:
        inflation = np.inf
    if not inflation < 1e5 or X.shape[0] <= X.shape[1]:
        from esteq.equations.linear import ols

        sample.pose(ols, (sample.y, design.X), np.zeros(len(back)), design.names).solve()  # names any fault
        if not is_sparse(X):
            X = X.astype(float, copy=False)
            back = np.linalg.inv(
                np.linalg.qr(scale_rows(X, None if counts is None else np.sqrt(counts)), "r")
            )
            X = X @ back
    return Conditioned(X, back, counts, kept)
