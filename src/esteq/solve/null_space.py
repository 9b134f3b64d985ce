"""Directions in which the bread is singular, so that the equations have no unique root.

A redundant dummy makes one, and so does a small group whose residuals are all past Huber's threshold. Far out
along a `Ray`, where ψ has faded to zero, the bread is singular too.
"""

from __future__ import annotations

from bisect import bisect
from dataclasses import dataclass

import numpy as np

from esteq._types import Array
from esteq.linalg.matrices import or_one
from esteq.linalg.rank import SVD, echelon, equilibrate, pivots
from esteq.linalg.tolerances import NEGLIGIBLE_PART, ROUNDING
from esteq.solve.linearization import MAX_BREAD_ERROR, MAX_CONDITION, moved, preconditioners, repetitions
from esteq.system.system import System

FADED = 0.01  # the share of Σψ, or of its slope, that is left where it counts as having faded
_GONE = 1e-6  # the same, beside the other directions, where the bread is already singular

_FLOOR = 1e-10  # smaller singular values are not scaled up to one, which would make rounding as large
_NULL_IF_EXACT = ROUNDING / 100  # a singular value that the rounding of a typical sum can explain
_NULL_BY_DIFFERENCES = 1e-8  # and one that finite differences cannot tell from zero
_OWN_EQUATION = 1e-3  # the part that a dependence must have in some equations for those to be dropped
_STRETCHES = np.geomspace(1e-7, 1, 16)  # of the largest parameter; a flat stretch that is shorter is none


@dataclass(frozen=True, eq=False)
class NullSpace:
    """Directions that the bread does not see at `beta`, and the equations that no direction moves."""

    system: System
    beta: Array
    right: Array  # (k, d), with A @ right = 0
    left: Array  # (d, k), with left @ A = 0
    scales: tuple[Array, Array]  # that equilibrate the equations and the directions
    slack: Array  # how far from zero each equation's sum may be, and still count as solved
    infinite: bool = False

    @property
    def directions(self) -> Array:
        """The null space as a (d, p) array in the user's parameters, cleared of rounding."""
        basis = self.system.directions
        units = np.linalg.norm(basis * self.scales[1], axis=1)
        return echelon((basis @ self.right).T / or_one(units)) * units

    @property
    def equations(self) -> Array:
        """`left`, cleared of rounding, which would otherwise be all there is of an equation that is zero."""
        return echelon(self.left / self.scales[0]) * self.scales[0]

    def complement(self) -> System:
        """The system with a parameter held, and an equation dropped, for each of these directions."""
        rows, columns = self.scales
        held = pivots(self.right.T / columns)
        # A parameter's own equation goes with it if that will do, which keeps a symmetric bread symmetric.
        scaled = np.linalg.qr((self.left / rows).T)[0].T
        own = np.linalg.svd(scaled[:, held], compute_uv=False)[-1] > _OWN_EQUATION
        identity = np.eye(self.system.k)
        left = np.delete(identity, held if own else pivots(scaled), axis=0)
        return self.system.restricted(left, np.delete(identity, held, axis=1))

    def is_structural(self) -> bool:
        """Whether the equations repeat one another, or ψ ignores even a long move, as opposed to a flat stretch."""
        system = self.system
        total, _, meat, _ = system.sums(self.beta, meat=True)
        spread = np.sqrt(meat.diagonal())
        if (np.vecdot(self.left @ meat, self.left) <= NEGLIGIBLE_PART * (abs(self.left) @ spread) ** 2).any():
            return True
        direction = self.right[:, 0] / abs(self.right[:, 0] / self.scales[1]).max()
        change = system.total(self.beta + moved(system, system.nobs * direction)) - total
        return bool((abs(change) <= FADED * spread).all())

    def centre(self, beta: Array, directions: Array) -> Array:
        """A point inside the flat stretch along each direction. From its edge, any step could push a row over."""
        system = self.system
        if self.infinite or not system.route.may_kink:
            return beta
        total, distances = system.total(beta), (abs(beta).max() or 1.0) * _STRETCHES

        def extent(direction: Array) -> float:
            def has_changed(distance: float) -> bool:
                return not (abs(system.total(beta + distance * direction) - total) <= self.slack).all()

            count = bisect(distances, False, key=has_changed)
            return distances[count - 1] if count else 0.0

        for direction in directions:
            unit = direction / abs(direction).max()
            beta = beta + (extent(unit) - extent(-unit)) / 2 * unit
        return beta

    def is_solved_at(self, beta: Array) -> bool:
        """Whether the equations that `complement` drops hold too."""
        return bool((abs(self.left @ self.system.total(beta)) <= abs(self.left) @ self.slack).all())


def flat_directions(system: System, beta: Array) -> NullSpace | None:
    """The null space of the bread at a point, or None if it has none."""
    _, jacobian, meat, _ = system.sums(beta, jacobian=True, meat=True)
    if not (np.isfinite(jacobian).all() and np.isfinite(meat).all()):
        return None
    slack = NEGLIGIBLE_PART * np.sqrt(meat.diagonal()) + ROUNDING * abs(jacobian) @ system.magnitude(beta)
    if system.route.may_jump and not jacobian.any() and meat.any():
        # A step function has no slope to go by, but collinear columns show in its meat.
        return _null_space(system, beta, SVD.equilibrated(meat, _NULL_IF_EXACT), slack)
    if not system.route.exact:
        return _null_space(system, beta, SVD.equilibrated(jacobian, _NULL_BY_DIFFERENCES), slack)
    if (parts := repetitions(system, beta, jacobian)) is not None:
        return _null_space(system, beta, parts, slack)
    # Preconditioned row by row, a design that is only nearly collinear keeps its smallest singular values.
    left, right = preconditioners(jacobian, _FLOOR)
    _, matrix, _, error = system.restricted(left, right, precise=True).sums(beta, jacobian=True)
    if error is None or not np.isfinite(matrix + error).all():  # no rows of their own, or some overflow
        return _null_space(system, beta, SVD.equilibrated(jacobian, _NULL_IF_EXACT), slack)
    U, values, V = np.linalg.svd(matrix)
    noise = np.vecdot(abs(U.T) @ error, abs(V)) / MAX_BREAD_ERROR
    if not (null := values <= np.maximum(noise, 1 / (MAX_CONDITION * _FLOOR))).any():
        return None
    return NullSpace(system, beta, right @ V[null].T, U.T[null] @ left, equilibrate(jacobian), slack)


def _null_space(system: System, beta: Array, parts: SVD, slack: Array) -> NullSpace | None:
    if parts.rank == system.k:
        return None
    scales = 1 / parts.rows, 1 / parts.columns
    return NullSpace(system, beta, parts.null_space, parts.left_null_space, scales, slack)


def faded_directions(flat: NullSpace, origin: Array) -> NullSpace | None:
    """The directions in which ψ and its slope have both faded, on the way from a point where the bread is regular.

    Far out under separation the bread is singular to rounding in some of these alone. The rest would pass for
    determined, with the ratio of two vanishing sums as their error.
    """
    system = flat.system
    before, here = (system.sums(beta, jacobian=True, meat=True) for beta in (origin, flat.beta))
    equations, directions = preconditioners(before.jacobian)
    parts = SVD(equations @ here.jacobian @ directions, tolerance=_GONE)
    if parts.rank == system.k:
        return None
    right, left = directions @ parts.null_space, parts.left_null_space @ equations
    if not (np.vecdot(left @ here.meat, left) <= _GONE * np.vecdot(left @ before.meat, left)).all():
        return None
    slack = flat.slack + _GONE * np.sqrt(before.meat.diagonal())
    return NullSpace(system, flat.beta, right, left, equilibrate(before.jacobian), slack, infinite=True)
