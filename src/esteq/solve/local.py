"""A system linearised at one point, in coordinates where that can be trusted."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import cached_property

import numpy as np

from esteq._types import Array
from esteq.linalg import matrices
from esteq.solve.course import Course, Stalled
from esteq.solve.root import Root
from esteq.system.system import EPS, Sums, System

# Past this condition number, sums of squares lose too many digits, and rows are projected first.
_ILL = {"factored": 1e7, "general": 1e7, "numeric": 1e4}
_SINGULAR = 1e23  # that of a design with five reliable digits
_TOLERABLE = 2e-4  # the bound on the bread's relative error; the error itself is usually far less


def balance(matrix: Array) -> tuple[Array, Array]:
    """Factors for the rows and the columns that bring the largest entry of each near one."""
    size = abs(matrix)
    rows, columns = np.ones(len(size)), np.ones(size.shape[1])
    for _ in range(12):
        across, down = (
            1 / np.sqrt(np.where(top > 0, top, 1)) for top in (size.max(axis=1), size.max(axis=0))
        )
        size, rows, columns = size * across[:, None] * down, rows * across, columns * down
    return rows, columns


def _uneven(size: int) -> Array:
    """Factors near one with no special structure, for a move of every parameter."""
    return 1.5 + np.cos(np.arange(size))


def _invert(bread: Array) -> tuple[Array, float]:
    """The inverse, and a condition number that no choice of units changes."""
    size = abs(bread)
    rows = 1 / np.sqrt(size.max(axis=1))
    try:
        inverse = np.linalg.inv(bread * rows[:, None]) * rows
    except np.linalg.LinAlgError:
        return bread, np.inf
    condition = np.vecdot(abs(inverse), size.T).max()
    return inverse, condition if condition < np.inf else np.inf


def _whitened(system: System, bread: Array) -> System:
    """The system in the basis of the bread's singular vectors, where its bread is near the identity."""
    rows, columns = balance(bread)
    left, values, right = np.linalg.svd(bread * rows[:, None] * columns)
    scale = 1 / np.sqrt(np.maximum(values, EPS * values[0]))
    return system.projected(scale[:, None] * left.T * rows, columns[:, None] * right.T * scale, precise=True)


def is_definite(system: System, bread: Array) -> bool:
    """Whether a bread is positive definite in the user's parameters, as it is at a maximum."""
    if system.precise:
        assert system.left is not None and system.right is not None
        used = system.right.any(axis=1)
        bread = np.linalg.solve(system.left[:, used].T, system.right[used]).T @ bread
    return matrices.is_definite(bread + bread.T)


class Local:
    """Newton's step from `beta` and the standard errors there, in the directions of `self.system`.

    That is `system`, or a better conditioned projection of it. With `rough`, the Jacobian may be cheap.
    """

    def __init__(self, system: System, beta: Array, sums: Sums | None = None, *, rough: bool = False) -> None:
        self.beta, self.rough = beta, rough and system.route.name == "numeric"
        sums = sums or system.sums(beta, jacobian=True, meat=True, rough=rough)
        overall = 1.0
        for attempts_left in (3, 2, 1, 0):
            bread = -sums.jacobian
            inverse, condition = _invert(bread)
            if condition == np.inf and not np.isfinite(bread).all():
                raise Stalled("not finite", beta)
            overall *= min(condition, 1 / EPS)
            if condition < _ILL[system.route.name] and overall < _SINGULAR:
                break
            hopeless = overall > _SINGULAR or (
                system.precise and sums.error is not None and sums.error.max() > _TOLERABLE
            )
            if hopeless or not attempts_left or not (bread.any(axis=0).all() and bread.any(axis=1).all()):
                raise Stalled("singular", beta)
            system, self.rough = _whitened(system, bread), False
            sums = system.sums(beta, jacobian=True, meat=sums.meat is not None)
        if sums.error is not None and not (abs(inverse) * sums.error.T).sum(axis=1).max() <= _TOLERABLE:
            raise Stalled("singular" if system.precise else "inexact", beta)
        self.system, self.sums, self.bread, self.inverse = system, sums, bread, inverse
        self.step, self.condition = inverse.dot(sums.total), condition
        if sums.meat is not None:
            self.se = np.sqrt(abs(np.vecdot(inverse.dot(sums.meat), inverse)))
            self.magnitude = system.magnitude(beta)
            self.unit = self.se + (1e-12 * self.magnitude + 1e-6 * abs(self.step) + 1e-150)
            self.distance = self.length(self.step)
            if not self.distance + self.se.dot(self.se) < np.inf:
                raise Stalled("not finite", beta)

    @cached_property
    def spread(self) -> Array:
        """The standard error of each equation's sum."""
        return np.sqrt(self.sums.meat.diagonal())

    @cached_property
    def noise(self) -> Array:
        """The rounding in each equation's sum."""
        return EPS * abs(self.bread).dot(self.magnitude + self.se)

    @property
    def rounding(self) -> Array:
        """The step that rounding alone could call for."""
        return abs(self.inverse).dot(self.noise)

    def length(self, step: Array) -> float:
        """The length of a step, in standard errors."""
        scaled = step / self.unit
        return math.sqrt(scaled.dot(scaled))

    def moved(self, step: Array, start: Array | None = None) -> Array:
        right = self.system.right
        return (self.beta if start is None else start) + (step if right is None else right @ step)

    def polished(self) -> Array:
        """The point after the last step. A small ill-conditioned linear system takes it in extended precision."""
        system = self.system
        ill = system.precise or self.condition > 1e4
        if ill and system.route.linear and system.route.name == "factored" and system.size * system.k < 1e5:
            with suppress(TypeError):  # LAPACK has no such precision
                return self.moved(self.inverse @ system.total(self.beta.astype(np.longdouble)).astype(float))
        return self.moved(self.step)

    def within(self, errors: float, slack: Array) -> bool:
        """Whether the step is at most so many standard errors, and each sum as small beside its terms."""
        if (abs(self.step) > errors * self.se + slack).any():
            return False
        limit = 1e3 * errors * self.spread + (1e-3 * errors / EPS + 1e4) * self.noise
        return bool((abs(self.sums.total) <= limit).all())

    def is_saturated(self) -> bool:
        """Whether an equation is zero in every row only because ψ has rounded to its limit."""
        system, still = self.system, self.spread <= 1e4 * self.noise
        if system.route.linear or not still.any():
            return False
        step = 1e-10 * (self.magnitude + self.se) * _uneven(len(self.se))
        expected = self.bread @ step

        def responds(seen: Array) -> bool:
            return bool((abs(seen - expected) <= 0.3 * abs(expected) + 1e4 * self.noise)[still].all())

        few = system.subsample(100) if system.size > 20_000 else None  # enough for an equation without data
        if few and responds((few.total(self.beta) - few.total(self.moved(step))) * system.size / few.size):
            return False
        return not responds(self.sums.total - system.total(self.moved(step)))

    def is_noise(self) -> bool:
        """Whether the sums are zero by an accident of rounding inside ψ, which the least move undoes."""
        if self.system.route.may_jump:
            return False
        step = 1e-5 * self.se * _uneven(len(self.se))
        surprise = self.inverse @ self.system.total(self.moved(step)) - self.step + step
        return bool((abs(surprise) > 0.01 * self.se + 1e4 * self.rounding).any())

    def root(self, course: Course, params: Array) -> Root:
        total = self.sums.total if params is self.beta else np.zeros_like(self.step)
        steps = max(len(course.history) - 1, 0)
        return Root(self.system, params, course.names, total, self.bread, self.inverse, self.sums.meat, steps)
