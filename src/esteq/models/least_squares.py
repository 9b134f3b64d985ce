"""Plain weighted least squares, for starting values, first stages and linear programs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import is_sparse
from esteq.linalg.matrices import across, dense, gram, inverse_root, scale_rows
from esteq.models.sample import Sample


def regress(y: Array, X: Any, weights: Array | None = None) -> Array:
    """The coefficients of one column, or several, on a well-conditioned design."""
    root = inverse_root(gram(X, weights))
    return root @ (root.T @ across(X, y if weights is None else (y.T * weights).T))


def stable_inverse_root(squares: Array) -> Array | None:
    """`inverse_root` of XᵀWX, unless X is so nearly collinear that squaring it has lost five digits."""
    try:
        root = inverse_root(squares)
    except np.linalg.LinAlgError:
        return None
    return root if (np.diag(squares) * (root**2).sum(axis=1)).max() < 1e5 else None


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
    back = np.eye(X.shape[1])
    if stable_inverse_root(gram(X, counts)) is None or X.shape[0] <= X.shape[1]:
        from esteq.equations.linear import ols

        sample.pose(ols, (sample.y, design.X), np.zeros(len(back)), design.names).solve()  # names any fault
        if not is_sparse(X):
            X = X.astype(float, copy=False)
            back = np.linalg.inv(
                np.linalg.qr(scale_rows(X, None if counts is None else np.sqrt(counts)), "r")
            )
            X = X @ back
    return Conditioned(X, back, counts, kept)
