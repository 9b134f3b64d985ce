"""A square matrix as an operator, and the one answer to whether it is singular, symmetric or definite.

No answer depends on the units of the equations (rows) or of the parameters (columns).
"""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.linalg.tolerances import ASYMMETRY, EPS, SINGULAR_CONDITION, TINY


def is_symmetric(matrix: Array) -> bool:
    """Whether a matrix is symmetric, or every one in a stack."""
    diagonal = np.sqrt(abs(matrix.diagonal(axis1=-2, axis2=-1)))
    scale = np.maximum(diagonal[..., None] * diagonal[..., None, :], abs(matrix))
    return bool((abs(matrix - matrix.mT) <= ASYMMETRY * scale).all())


def condition_number(matrix: Array, inverse: Array) -> Array:
    """The condition number in the best units, roughly, of a matrix or of each in a stack.

    This is the norm of the relative gain array A⁻ᵀ ∘ A (Bristol, 1966), which no scaling of rows or columns
    changes. LAPACK's estimate would call a stack of equations in very different units ill-conditioned.

    Rounding can give a singular matrix an "inverse" whose huge entries all meet zeros of A. So the inverse is
    checked too: the gains sum to the trace of A⁻¹A, which then misses k by about one for each null direction.
    """
    gains = inverse * matrix.mT
    missed = abs(np.add.reduce(gains, axis=(-2, -1)) - matrix.shape[-1])
    return np.maximum(np.maximum.reduce(np.add.reduce(abs(gains), axis=-1), axis=-1), missed / EPS)


class Bread:
    """The matrix A of a sandwich, or any other square matrix.

    Solving with a matrix that is exactly singular gives NaN, so ask `is_singular` first.

    >>> bread = Bread(np.array([[2.0, 0.0], [0.0, 1e-20]]))
    >>> bread.is_singular, bread.solve(np.array([1.0, 1e-20]))
    (False, array([0.5, 1. ]))
    """

    __slots__ = ("_inverse", "matrix")

    def __init__(self, matrix: Array, inverse: Array | None = None) -> None:
        self.matrix, self._inverse = matrix, inverse

    @property
    def inverse(self) -> Array:
        if self._inverse is None:
            # Pivoting compares the rows, so they are scaled first. The columns' units do not affect it.
            rows = np.maximum.reduce(abs(self.matrix), axis=1, initial=TINY**2) ** -0.5
            try:
                self._inverse = np.linalg.inv(self.matrix * rows[:, None]) * rows
            except np.linalg.LinAlgError:
                self._inverse = np.full(self.matrix.shape, np.nan)
        return self._inverse

    def solve(self, b: Array) -> Array:
        """A⁻¹b."""
        return self.inverse.dot(b)

    def sandwich(self, meat: Array) -> Array:
        """A⁻¹MA⁻ᵀ."""
        product = self.inverse.dot(meat).dot(self.inverse.T)
        return (product + product.T) / 2

    @property
    def condition(self) -> float:
        """The `condition_number`; infinite if the matrix is singular or not finite."""
        condition = float(condition_number(self.matrix, self.inverse))
        return condition if condition < np.inf else np.inf

    @property
    def is_singular(self) -> bool:
        with np.errstate(all="ignore"):
            return self.condition > SINGULAR_CONDITION

    @property
    def is_symmetric(self) -> bool:
        return is_symmetric(self.matrix)

    @property
    def is_definite(self) -> bool:
        """Whether vᵀAv > 0 for every v."""
        try:
            return bool(np.isfinite(np.linalg.cholesky(self.matrix + self.matrix.T)).all())
        except np.linalg.LinAlgError:
            return False
