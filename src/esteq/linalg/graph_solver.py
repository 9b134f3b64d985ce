"""Solve Sx = b for a singular, sparse S that is like the Laplacian of a graph, with a diagonal of at most one.

A small S is inverted. A large one gets conjugate gradients, which are quick on a well-connected graph. Where
they crawl, the graph is poorly connected, and so its LU factors usually have little fill.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.linalg.matrices import dense

Operator = Callable[[Array], Array]

SMALL = 200  # unknowns, whose eigenvectors take a few milliseconds
_CRAWLING = 0.45  # the share of the residual left by each step, at which forming S is soon repaid
_STEPS_TO_JUDGE = 4
_MOST_FACTOR_WORK = 2e9  # operations, or about a second
_MOST_STEPS_WITH_FACTORS = 50  # each gains several digits, unless there is no solution
_HUB = 10  # a level linked to so many times the square root of their number is ordered last, as in AMD


class Learnt(NamedTuple):
    """Plain conjugate gradients crawl on this graph. The factors of one matrix precondition those near it."""

    factors: Operator | None = None


class Unsolved(Exception):
    """The iteration did not converge, as it cannot if b has a part outside the range of S."""


def _dots(first: Array, second: Array) -> Array:
    return np.einsum("ij,ij->j", first, second)


def _conjugate_gradients(
    times: Operator,
    precondition: Operator,
    b: Array,
    x: Array | None,
    allowed: Array,
    steps: int,
    rate: float,
) -> tuple[Array, bool]:
    """All columns at once (Hestenes and Stiefel, 1952), and whether they converged.

    It gives up early if the steps leave more than `rate` of the residual, on average.
    """
    x, residual = (np.zeros_like(b), b.copy()) if x is None else (x.copy(), b - times(x))
    direction, before, first = np.zeros_like(b), np.ones(b.shape[1]), 0.0
    for step in range(steps):
        excess = np.sqrt(_dots(residual, residual)) / allowed
        first = first or excess.max()
        if (excess <= 1).all():
            return x, True
        if not excess.max() < (first * rate**step if step >= _STEPS_TO_JUDGE and rate < 1 else np.inf):
            break
        scaled = precondition(residual)
        size, active = _dots(residual, scaled), excess > 1
        direction = scaled + direction * np.where(active, size / before, 0)
        image = times(direction)
        length = np.where(active, size / _dots(direction, image), 0)
        x += length * direction
        residual -= length * image
        before = size
    return x, False


class GraphSolver:
    """`times(x)` is Sx, and `form()` is S itself. Eigenvalues under `zero` are taken for zero."""

    def __init__(
        self,
        times: Operator,
        form: Callable[[], Any],
        size: int,
        symmetric: bool,
        zero: float,
        learnt: Learnt | None,
    ) -> None:
        self._times, self._form, self.size, self.symmetric, self._zero = times, form, size, symmetric, zero
        self.learnt = learnt  # by a solve, perhaps with an earlier matrix

    @cached_property
    def _matrix(self) -> Any:
        return self._form()

    @cached_property
    def _spectrum(self) -> tuple[Array, Array, Array]:
        """U, σ and V of a small S, without the singular values that are zero."""
        if self.symmetric:
            values, left = np.linalg.eigh(dense(self._matrix))
            right = left.T
        else:
            left, values, right = np.linalg.svd(dense(self._matrix))
        kept = abs(values) > self._zero
        return left[:, kept], values[kept], right[kept].T

    @property
    def small_rank(self) -> int:
        return len(self._spectrum[1])

    def times(self, x: Array) -> Array:
        return self._matrix @ x if "_matrix" in self.__dict__ else self._times(x)

    def solve(self, b: Array, allowed: Array, guess: Array | None = None) -> Array:
        """A solution whose residual in each column has at most the `allowed` length."""
        if self.size <= SMALL:
            left, values, right = self._spectrum
            return right @ (left.T @ b / values[:, None])
        at_hand = np.asarray if self.learnt is None else self.learnt.factors
        if self.symmetric and at_hand is not None and "_matrix" not in self.__dict__:
            guess, done = _conjugate_gradients(self._times, at_hand, b, guess, allowed, 100, _CRAWLING)
            if done:
                return guess
        precondition, steps = self._preconditioner
        self.learnt = Learnt(precondition if steps == _MOST_STEPS_WITH_FACTORS else None)
        if not self.symmetric:
            return np.column_stack(
                [self._gmres(*pair, precondition, steps) for pair in zip(b.T, allowed, strict=True)]
            )
        x, done = _conjugate_gradients(self.times, precondition, b, guess, allowed, steps, 1.0)
        if not done:
            raise Unsolved
        return x

    def _gmres(self, b: Array, allowed: float, precondition: Operator, steps: int) -> Array:
        from scipy.sparse.linalg import LinearOperator, gmres

        inverse = LinearOperator(self._matrix.shape, lambda r: precondition(r[:, None])[:, 0], dtype=float)
        x, failed = gmres(
            self._matrix, b, rtol=0, atol=allowed, restart=50, maxiter=2 + steps // 500, M=inverse
        )
        if failed:
            raise Unsolved
        return x

    @cached_property
    def _preconditioner(self) -> tuple[Operator, int]:
        """An LU factorisation if it is sure to be quick, or else the diagonal; and the steps that it may need."""
        from scipy.sparse import csr_array, eye_array
        from scipy.sparse.linalg import splu

        matrix = csr_array(self._matrix)
        order, work = _narrow_order(matrix)
        if work > _MOST_FACTOR_WORK:
            diagonal = abs(matrix.diagonal())[:, None]
            inverse = np.where(diagonal > self._zero, 1 / np.maximum(diagonal, self._zero), 0)
            return (lambda r: inverse * r), 5000 + self.size
        shifted = (matrix + self._zero * eye_array(self.size))[order][:, order].tocsc()
        try:
            factors = splu(shifted, permc_spec="NATURAL", diag_pivot_thresh=0.0)
        except RuntimeError:
            raise Unsolved from None

        zero = self._zero

        def precondition(residual: Array) -> Array:
            """M⁻¹SM⁻¹ with M = S + εI, which unlike M⁻¹ does not magnify rounding in the null space."""
            once, x = factors.solve(residual[order]), np.empty_like(residual)
            x[order] = once - zero * factors.solve(once)
            return x

        return precondition, _MOST_STEPS_WITH_FACTORS


def _narrow_order(matrix: Any) -> tuple[Array, float]:
    """The reverse Cuthill–McKee order, and the work of factorising within its envelope, which bounds the fill."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    size = matrix.shape[0]
    is_hub = np.diff(matrix.indptr) > _HUB * size**0.5
    others, hubs = np.flatnonzero(~is_hub), np.flatnonzero(is_hub)
    if not len(others):
        return hubs, size**3 / 3
    links = matrix[others][:, others]
    order = reverse_cuthill_mckee(links, symmetric_mode=False)
    entries, first = links[order][:, order].tocoo(), np.arange(len(others))
    np.minimum.at(first, np.maximum(entries.row, entries.col), np.minimum(entries.row, entries.col))
    widths = np.arange(len(others)) - first + len(hubs) + 0.0
    return np.concatenate([others[order], hubs]), float(widths @ widths + len(hubs) ** 3 / 3)
