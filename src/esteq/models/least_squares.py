"""Plain weighted least squares, for starting values, first stages and linear programs."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from esteq._revival import recalling
from esteq._types import Array
from esteq.data.arrays import is_sparse
from esteq.linalg.matrices import across, dense, gram, inverse_root, scale_rows
from esteq.linalg.rank import SVD, pivots
from esteq.linalg.subspace import Undetermined
from esteq.models.columns import take_each
from esteq.models.inputs.sample import Sample

MISSES_CONSTANT = 1e-7  # relative; regressors that fit a constant no better than this do not span it
_COLLINEAR = 1e-10  # a column this close to the span of the others differs by little more than rounding
_MAX_INFLATION = 1e5  # the variance inflation factor at which normal equations have lost five digits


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
    return root if (np.diag(squares) * (root**2).sum(axis=1)).max() < _MAX_INFLATION else None


def orthonormal(X: Array) -> tuple[Array, Array, Array]:
    """Z, R and a right inverse of R, where X = ZR, ZᵀZ = nI, and Z has as many columns as X has rank.

    Steps in Rβ are free of units, and lose no digits to collinearity.
    """
    if not X.shape[1]:
        return X, np.eye(0), np.eye(0)
    if (root := stable_inverse_root(gram(X) / len(X))) is not None:
        return X @ root, np.linalg.inv(root), root
    upper = np.linalg.qr(X, "r") / np.sqrt(len(X))
    parts = SVD.of_columns(upper, _COLLINEAR)
    back = parts.axes * upper.any(axis=0)[:, None]
    return X @ back, parts.U.T @ upper, back


def constant_column(X: Any) -> tuple[int, float] | None:
    """The place and value of the first column that is constant and not zero. Rows that do not count may be NaN."""
    first, last = dense(X[:1])[0].tolist(), dense(X[-1:])[0].tolist()
    for place, value in enumerate(first):
        if value and (last[place] == value or math.isnan(last[place])):
            column = dense(X[:, [place]]) if is_sparse(X) else X[:, place]
            if (same := column == value).all() or (same | np.isnan(column)).all():
                return place, float(value)
    return None


@dataclass(frozen=True, eq=False)
class Conditioned:
    """The rows of a design that count, in columns `X` that can be squared without losing the answer."""

    X: Any
    back: Array  # takes coefficients of these columns to the user's
    counts: Array | None
    kept: Array | None
    undetermined: tuple[Undetermined, ...] = ()  # along these, `back` gives just one of many solutions

    def unique(self, coefficients: Array) -> Array:
        """The user's coefficients, with NaN for those that are not unique."""
        return np.where(np.any([found.moved for found in self.undetermined], axis=0), np.nan, coefficients)

    def take(self, column: Any) -> Any:
        """A column of the sample, on these rows."""
        return column if self.kept is None or column is None else column[self.kept]


def conditioned(sample: Sample, role: str = "X") -> Conditioned:
    """Prepare a design for `regress`, refusing gaps, and redundant columns that are not nuisances."""
    sample.require_finite()
    kept = sample.counted
    X, counts = take_each(kept, sample.designs[role].X, sample.counts)
    if stable_inverse_root(gram(X, counts)) is not None and X.shape[0] > X.shape[1]:
        return Conditioned(X, np.eye(X.shape[1]), counts, kept)
    back, undetermined = _determined(sample, role)
    if back.shape[1] < X.shape[1]:
        X = X[:, np.flatnonzero(back.any(axis=1))]
    if not is_sparse(X):
        X = X.astype(float, copy=False)
        whiten = np.linalg.inv(np.linalg.qr(scale_rows(X, None if counts is None else np.sqrt(counts)), "r"))
        X, back = X @ whiten, back @ whiten
    return Conditioned(X, back, counts, kept, undetermined)


def regression_on(sample: Sample, role: str) -> Sample:
    """The sample with one of its other designs as the regressors."""
    if role == "X":
        return sample
    own = replace(sample.designs[role], y=sample.y)
    declared = tuple(name for name in sample.declared_nuisance if own.labels and name in own.labels)
    return replace(sample, designs={**sample.designs, "X": own}, declared_nuisance=declared)


def _determined(sample: Sample, role: str) -> tuple[Array, tuple[Undetermined, ...]]:
    """The columns of the identity that pick regressors which span the design, and the undetermined nuisances."""
    from esteq.equations.linear import ols

    sample = regression_on(sample, role)
    identity = np.eye(sample.X.shape[1])
    problem = sample.pose(ols, (sample.y, sample.X), np.zeros(len(identity)), sample.names)
    with recalling((), problem.start):  # any stored estimates of these names are the model's, and not these
        root = problem.solve()
    if not root.undetermined:
        return identity, ()
    redundant = np.vstack([found.directions for found in root.undetermined])
    return np.delete(identity, pivots(redundant), axis=1), root.undetermined
