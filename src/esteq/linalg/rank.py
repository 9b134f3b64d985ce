"""The rank of a matrix, and what follows from it: null spaces, generalised inverses and square roots.

Rank is always judged after the units of the rows and the columns have been divided out.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.linalg.matrices import or_one
from esteq.linalg.tolerances import NEGLIGIBLE_PART, SINGULAR

# Each sweep of equilibration halves the logarithm of the imbalance, so these cover all of double precision.
_SWEEPS = 12

_RIDGES = (1e-15, 1e-12, 1e-8, 1e-4, 1.0)  # added to correlations in turn, until they can be factorised
_TIE_BREAK = 0.01  # by which later columns are preferred as pivots, so that rounding never decides


def equilibrate(matrix: Array) -> tuple[Array, Array]:
    """Factors for the rows and the columns that bring the largest entry of each near one (Ruiz, 2001)."""
    size = abs(matrix)
    rows, columns = np.ones(len(size)), np.ones(size.shape[1])
    for _ in range(_SWEEPS):
        across, down = or_one(size.max(axis=1)) ** -0.5, or_one(size.max(axis=0)) ** -0.5
        size, rows, columns = size * across[:, None] * down, rows * across, columns * down
    return rows, columns


class SVD:
    """A = diag(rows) U diag(values) Vᵀ diag(columns), without the singular values that count as zero.

    `rows` and `columns` are the units of A. A singular value counts as zero unless it exceeds `floor` plus
    `tolerance` times the largest.

    >>> parts = SVD.equilibrated(np.array([[1.0, 1e9], [2.0, 2e9]]))
    >>> parts.rank, parts.undetermined
    (1, array([ True,  True]))
    """

    def __init__(
        self,
        matrix: Array,
        rows: Array | None = None,
        columns: Array | None = None,
        *,
        tolerance: float = SINGULAR,
        floor: float = 0.0,
    ) -> None:
        m, k = matrix.shape
        self.rows = np.ones(m) if rows is None else or_one(rows)
        self.columns = np.ones(k) if columns is None else or_one(columns)
        U, values, Vt = np.linalg.svd(matrix / self.rows[:, None] / self.columns, full_matrices=False)
        self.rank = int(np.count_nonzero(values > floor + tolerance * values.max(initial=0)))
        self.U, self.values, self.V = U[:, : self.rank], values[: self.rank], Vt[: self.rank].T

    @classmethod
    def equilibrated(cls, matrix: Array, tolerance: float = SINGULAR) -> SVD:
        """For a matrix whose rows and columns both have units of their own, such as a Jacobian."""
        rows, columns = equilibrate(matrix)
        return cls(matrix, 1 / rows, 1 / columns, tolerance=tolerance)

    @classmethod
    def of_columns(cls, matrix: Array, tolerance: float = SINGULAR) -> SVD:
        """For a matrix whose rows share a unit, such as a design. `inverse` then gives least squares."""
        return cls(matrix, None, np.linalg.norm(matrix, axis=0), tolerance=tolerance)

    @property
    def axes(self) -> Array:
        """The directions, as columns, that A takes to diag(rows) U."""
        return self.V / self.values / self.columns[:, None]

    @property
    def inverse(self) -> Array:
        """The generalised inverse that is Moore and Penrose's in these units."""
        return self.axes @ (self.U.T / self.rows)

    @property
    def null_space(self) -> Array:
        """The directions v with Av = 0, as columns."""
        return complement(self.V) / self.columns[:, None]

    @property
    def left_null_space(self) -> Array:
        """The combinations u with uᵀA = 0, as rows."""
        return complement(self.U).T / self.rows

    @property
    def undetermined(self) -> Array:
        """Marks the columns that have a part in the null space."""
        return np.any(abs(complement(self.V)) > NEGLIGIBLE_PART, axis=1)


def complement(basis: Array) -> Array:
    """Orthonormal columns that span what is orthogonal to these independent columns."""
    return np.linalg.qr(basis, "complete").Q[:, basis.shape[1] :]


class SquareRoot(NamedTuple):
    """Of a covariance C of rank r."""

    factor: Array  # (k, r): C = FFᵀ
    whitening: Array  # (r, k): WCWᵀ = I, so that WᵀW is a generalised inverse of C

    @property
    def rank(self) -> int:
        return len(self.whitening)

    @property
    def inverse(self) -> Array:
        return self.whitening.T @ self.whitening


def square_root(covariance: Array, tolerance: float = SINGULAR) -> SquareRoot:
    """From the principal axes of the correlations, less those with under `tolerance` of the largest variance."""
    size = or_one(np.sqrt(abs(covariance.diagonal())))
    variances, axes = np.linalg.eigh(covariance / size / size[:, None])
    kept = variances > tolerance * variances.max(initial=0)
    axes, lengths = axes[:, kept], np.sqrt(variances[kept])
    return SquareRoot(size[:, None] * axes * lengths, (axes / lengths).T / size)


def triangular_root(covariance: Array) -> Array:
    """A Cholesky factor. That of a singular covariance gets the least ridge that makes it invertible."""
    size = or_one(np.sqrt(abs(covariance.diagonal())))
    correlation = covariance / size / size[:, None]
    for ridge in _RIDGES:
        with suppress(np.linalg.LinAlgError):
            return size[:, None] * np.linalg.cholesky(correlation + ridge * np.eye(len(size)))
    return np.diag(size)


def echelon(rows: Array) -> Array:
    """The same span, in a basis where a row that involves few columns has exact zeros for the others."""
    rows = np.linalg.solve(rows[:, pivots(rows)], rows)
    return np.where(abs(rows) > NEGLIGIBLE_PART, rows, 0)


def pivots(rows: Array) -> Array:
    """One column for each of these independent rows, as far from dependent as may be; among equals, the last.

    If the rows are directions without an estimate, holding these parameters determines the rest.
    """
    from scipy.linalg import qr

    preference = 1 + np.linspace(0, _TIE_BREAK, rows.shape[1])
    return np.sort(qr(np.linalg.qr(rows.T).Q.T * preference, mode="r", pivoting=True)[1][: len(rows)])
