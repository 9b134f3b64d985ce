"""A system linearized at one point, in coordinates where that can be trusted."""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from esteq._types import Array
from esteq.linalg.bread import Bread
from esteq.linalg.rank import SVD, echelon, equilibrate
from esteq.linalg.tolerances import EPS, TINY
from esteq.solve.loop import SolverFailure
from esteq.system.system import Sums, System

# Past these condition numbers the bread loses too many digits, and the system is preconditioned.
ILL_CONDITIONED = 1e7
_ILL_CONDITIONED_FOR_DIFFERENCES = 1e4
_MAX_PRECONDITIONINGS = 3  # each gains up to sixteen digits, so more would only chase rounding

# Preconditioning cannot rescue a bread worse than this: that of a design with five reliable digits.
MAX_CONDITION = 1e23

# The largest bound on the bread's relative error that is accepted. The error itself is usually far less.
MAX_BREAD_ERROR = 2e-4

# Bounds on rounding count each operation once. What is within this multiple of one may be rounding alone.
ROUNDING_MARGIN = 100

# A sum may be this many times further from zero, in its standard errors, than the step is long in its own.
_SUM_MARGIN = 1e3

# Where a standard error is zero, these shares of the parameter and of its step stand in as the unit of length.
_UNIT_OF_SIZE, _UNIT_OF_STEP = 1e-12, 1e-6

# Iterative refinement pays above this condition number, and is quick enough for so many entries of ψ.
_REFINE_ABOVE = 1e4
_MAX_ENTRIES_TO_REFINE = 100_000


def preconditioners(bread: Array, floor: float = EPS) -> tuple[Array, Array]:
    """L and R that make L A R the identity, but for singular values under `floor` times the largest."""
    rows, columns = equilibrate(bread)
    left, values, right = np.linalg.svd(bread * rows[:, None] * columns)
    scale = 1 / np.sqrt(np.maximum(values, floor * (values[0] or 1)))
    return scale[:, None] * left.T * rows, columns[:, None] * right.T * scale


def repetitions(system: System, beta: Array, bread: Array) -> SVD | None:
    """The bread's decomposition, if all its ill-conditioning is that of equations which repeat others in every row.

    That shows redundant dummies in one pass over the scores, without the Jacobian of every row.
    """
    parts = SVD.equilibrated(bread, 1 / ILL_CONDITIONED)
    if parts.rank == len(bread):
        return None
    left = echelon(parts.left_null_space * parts.rows) / parts.rows
    remainder, spread = (
        np.sqrt(equations.sums(beta, meat=True).meat.diagonal())
        for equations in (system.restricted(left, None, precise=True), system)
    )
    return parts if spread.any() and (remainder <= MAX_CONDITION**-0.5 * abs(left) @ spread).all() else None


def is_maximum(system: System, bread: Array) -> bool:
    """Whether a bread is positive definite in the user's parameters, as it is at a maximum."""
    if system.left is not None and system.right is not None and system.precise:
        bread = np.linalg.lstsq(system.left.T, system.right, rcond=0)[0].T @ bread
    return Bread(bread).is_definite


def moved(system: System, step: Array) -> Array:
    """A step in the system's directions, as a change in the user's parameters."""
    return step if system.right is None else system.right.dot(step)


def length(step: Array, unit: Array) -> float:
    scaled = step / unit
    return math.sqrt(scaled.dot(scaled))


class Linearization:
    """Newton's step from `beta`, and the standard errors there. Raises `SolverFailure` if there are none.

    Vectors are in the equations and directions of `self.system`, which is the system given or, if that is
    ill-conditioned, a preconditioned one. Without a meat in `sums`, there is only the step.
    """

    def __init__(self, system: System, beta: Array, sums: Sums | None = None) -> None:
        self.system, self.beta = system, beta
        self.sums = sums or system.sums(beta, jacobian=True, meat=True)
        self._factorise()
        self.step = self.bread.solve(self.sums.total)
        if self.sums.meat is None:
            return
        inverse = self.bread.inverse
        self.se = np.sqrt(abs(np.vecdot(inverse.dot(self.sums.meat), inverse)))
        self.magnitude = self.system.magnitude(beta)
        # The unit in which steps are measured: the standard error, with floors for where that is zero.
        self.unit = self.se + (_UNIT_OF_SIZE * self.magnitude + _UNIT_OF_STEP * abs(self.step) + TINY)
        self.distance = self.length(self.step)
        if not self.distance + self.se.dot(self.se) < np.inf:
            raise SolverFailure("not finite", beta)
        self._rounding: tuple[Array, Array] | None = None

    def _factorise(self) -> None:
        """Invert the bread, first changing the basis for as long as it is ill-conditioned."""
        limit = ILL_CONDITIONED if self.system.route.exact else _ILL_CONDITIONED_FOR_DIFFERENCES
        overall = 1.0
        for attempt in range(_MAX_PRECONDITIONINGS + 1):
            matrix, error = -self.sums.jacobian, self.sums.error
            self.bread = Bread(matrix)
            self.condition = self.bread.condition
            overall *= min(self.condition, 1 / EPS)
            if self.condition < limit and overall < MAX_CONDITION:
                break
            if not np.isfinite(matrix).all():
                raise SolverFailure("not finite", self.beta)
            is_noise = self.system.precise and error is not None and error.max() > MAX_BREAD_ERROR
            has_zeros = not (matrix.any(axis=0).all() and matrix.any(axis=1).all())
            if is_noise or has_zeros or overall >= MAX_CONDITION or attempt == _MAX_PRECONDITIONINGS:
                raise SolverFailure("singular", self.beta)
            if (
                not self.system.precise
                and self.bread.is_singular
                and repetitions(self.system, self.beta, matrix)
            ):
                raise SolverFailure("singular", self.beta)
            self.system = self.system.restricted(*preconditioners(matrix), precise=True)
            self.sums = self.system.sums(self.beta, jacobian=True, meat=self.sums.meat is not None)
        if error is not None and not np.vecdot(abs(self.bread.inverse), error.T).max() <= MAX_BREAD_ERROR:
            raise SolverFailure("singular" if self.system.precise else "inexact", self.beta)

    def length(self, step: Array) -> float:
        """The length of a step, in standard errors."""
        return length(step, self.unit)

    @property
    def spread(self) -> Array:
        """The standard error of each equation's sum."""
        return np.sqrt(self.sums.meat.diagonal())

    @property
    def rounding(self) -> tuple[Array, Array]:
        """What rounding alone could put in each equation's sum, and in each part of the step."""
        if self._rounding is None:
            in_sums = abs(self.bread.matrix).dot(self.magnitude + self.se) * (ROUNDING_MARGIN * EPS)
            self._rounding = in_sums, abs(self.bread.inverse).dot(in_sums)
        return self._rounding

    @property
    def is_rounding(self) -> Array:
        """Marks the equations whose rows are all within rounding of zero: without data, or fitted perfectly."""
        return self.spread <= ROUNDING_MARGIN * self.rounding[0]

    def is_within(self, errors: float, slack: Array) -> bool:
        """Whether the step is at most so many standard errors plus `slack`, and each sum about as small.

        The sums matter because a bread that is nearly singular makes any step short in standard errors.
        """
        if np.count_nonzero(abs(self.step) > errors * self.se + slack):
            return False
        total, allowed = abs(self.sums.total), _SUM_MARGIN * errors * self.spread
        if (total <= allowed).all():
            return True
        # An equation without data has no spread to speak of, so its sum is judged by the size of its terms.
        terms = abs(self.bread.matrix).dot(self.magnitude + self.se)
        rounding = abs(self.bread.matrix).dot(self.rounding[1])
        return bool((total <= allowed + errors / _SUM_MARGIN * terms + ROUNDING_MARGIN * rounding).all())

    def refined(self) -> Array:
        """The point after the step. A small, ill-conditioned linear system takes it in extended precision."""
        system, step = self.system, self.step
        if system.route.linear and (system.precise or self.condition > _REFINE_ABOVE):
            is_small = system.route.name == "factored" and system.size * system.k < _MAX_ENTRIES_TO_REFINE
            with suppress(TypeError):  # LAPACK has no such precision
                if is_small:
                    step = self.bread.solve(system.total(self.beta.astype(np.longdouble)).astype(float))
        return self.beta + moved(system, step)
