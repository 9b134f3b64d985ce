"""The bread of equations that jump, whose root is a point where every sum changes sign.

Σψ is then a staircase with no useful derivative, but it follows a smooth mean. A secant that spans a few
standard errors has that mean's slope. `crossing` finds the root with this bread, and `smoothing` then refines it,
unless many rows are tied at the root (`ties`).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.transforms.gradient import Gradient
from esteq.linalg.rank import triangular_root
from esteq.linalg.tolerances import TINY
from esteq.solve.jumps import Jump, find_jump, generic_direction, search_directions
from esteq.solve.linearization import Linearization
from esteq.solve.loop import Search, SolverFailure
from esteq.solve.root import Root
from esteq.solve.smoothing import Smoothing
from esteq.solve.ties import TIES, has_ties
from esteq.system.system import Block, System

# Sums are rounded to these shares of their spread, since their last digits depend on the order of the rows
# and a search on a staircase would amplify that.
_GRAIN_OF_SUMS, _GRAIN_OF_MEAT = 2.0**-26, 2.0**-38
_LEAST_SPREAD = 1e-100  # gives a grain to an equation that is zero in every row

# Equations without data.
_STAND_IN = 1e-2  # one gets this share of the spread that the other parameters give it
_REPEATS = 2e-6  # an equation with so little spread beyond that of those before it adds no data
_ROUNDING_OF_TERMS = 1e-10  # of an equation's terms, what its rows may keep once it is solved
# In place of a standard error of zero: a share of the parameter's size, and an amount if that is zero too.
_ERROR_OF_SIZE, _ERROR_AT_ZERO = 1e-4, 1e-8

# Condition numbers.
_COLLINEAR = 1e4  # of the first steps, above which the system is preconditioned
_STILL_COLLINEAR = 1e6  # of the meat after that, when it should be near the identity
_DEPENDENT_STEPS, _DEPENDENT_CHANGES = 1e11, 1e12  # of the secants, which then leave only a few digits

# The length of a secant.
_SHORTEST_SECANT = 1e-10  # of the parameters' size; rounding would swamp a shorter one
_LEAST_FACTOR, _MAX_FACTOR = 1e-30, 1e30  # which end the scaling where ψ never responds
_MAX_RESCALING = 100  # at one try, since the response of a staircase says little of the next
_CLOSE_BRACKET, _LOOSE_BRACKET = 1.0001, 1.5  # the ratio of its ends at which the scaling stops
_JUMP_REACHES = 1, 5  # in secants; the longer is for a root that lies in a gap between rows

# Moves that cross only the jumps which pass through a point, as shares of the parameters' size.
_LAST_DIGITS = 3e-14  # to leave a corner
_ACROSS_ROOT = 1e-12  # to see both signs at the root
_CROSSED = 1e-4  # of their spread; sums that change by more in the last digits have crossed a jump


def half_width(system: System, rows: Any = np.inf) -> Any:
    """How far a secant reaches on each side, in standard errors, if so many `rows` bear on its direction.

    The power of n makes the bandwidth fall as n^(−1/5), the best rate for estimating a density. That of k allows
    for the noise that each further secant adds.
    """
    return np.maximum(np.minimum(system.nobs, rows) ** 0.3 / 2, 1.0) * system.k**0.15


def secant_steps(here: Linearization) -> Array:
    """Half-steps for secants, in the directions of `here.system`, from the pointwise bread."""
    stand_in = np.where(here.is_rounding, _STAND_IN * abs(here.bread.matrix) @ here.se, 0)
    return half_width(here.system) * here.bread.solve(triangular_root(here.sums.meat + np.diag(stand_in**2)))


def _rounded(sums: Array, grain: Array) -> Array:
    return np.round(sums / grain) * grain


def _condition_of_rows(matrix: Array) -> float:
    return float(np.linalg.cond(matrix / (abs(matrix).max(axis=1, keepdims=True) + TINY)))


class Secants:
    """The sums and secants of one system at the point `beta`. `steps` are the secants' half-steps, as columns.

    Its methods change it, and their order matters: `measure` sets the bread that `changes_sign`, `jumps` and
    `root` need. A bread from elsewhere takes `count_rows` and then `adopt`.
    """

    def __init__(self, system: System, beta: Array, search: Search, steps: Array | None = None) -> None:
        self.system, self.search, self.width = system, search, half_width(system)
        self.is_scaled = steps is not None  # whether the steps are of about the right length
        self.move_to(beta)
        if not np.isfinite(self.meat).all():
            raise SolverFailure("not finite", beta)
        self.steps = self._first_steps() if steps is None else steps
        self.basis = self.system.directions

    def _first_steps(self) -> Array:
        """Steps that move a regression's fitted values in orthogonal ways. A collinear one is preconditioned."""
        steps = np.linalg.inv(triangular_root(self.meat)).T
        if not (self.varies.all() and np.linalg.cond(steps * self.spread[:, None]) > _COLLINEAR):
            return steps
        steps = np.linalg.inv(triangular_root(self.system.sums(self.beta, meat=True).meat)).T  # not rounded
        self.system = self.system.restricted(steps.T, steps, precise=True)
        self.move_to(self.beta)
        if not np.linalg.cond(self.meat) < _STILL_COLLINEAR:  # an equation is the others' rounding error
            raise SolverFailure("singular", self.beta)
        return np.eye(self.system.k)

    # The sums.

    def move_to(self, beta: Array) -> Secants:
        self.beta = beta
        total, _, meat, _ = self.system.sums(beta, meat=True)
        unit = np.ldexp(1.0, np.frexp(np.sqrt(meat.diagonal()) + _LEAST_SPREAD)[1])
        self._grain = _GRAIN_OF_SUMS * unit
        self.total = _rounded(total, self._grain)
        self.meat = _rounded(meat, _GRAIN_OF_MEAT * np.outer(unit, unit))
        self.spread = np.sqrt(self.meat.diagonal())
        self.varies = (self.spread > 0) & ~self._is_rounding()  # marks the equations that have data
        if self.is_scaled:  # far from the root, any two indicators may be alike
            own = meat[np.ix_(self.varies, self.varies)]
            self.varies[self.varies] = triangular_root(own).diagonal() >= _REPEATS * np.sqrt(own.diagonal())
        own = np.nan_to_num(self.meat[np.ix_(self.varies, self.varies)])
        self._whitening = np.linalg.inv(triangular_root(own))
        return self

    def _is_rounding(self) -> Array:
        """Marks solved equations without data: each row is the same rounding error, times any weight."""
        one_sided = abs(self.total) > self.spread
        if not one_sided.any():
            return one_sided
        terms = abs(self.system.jacobian(self.beta)) @ self.system.magnitude(self.beta)
        return one_sided & (self.spread * self.system.nobs**0.5 < _ROUNDING_OF_TERMS * terms)

    def total_at(self, beta: Array) -> Array:
        return _rounded(self.system.total(beta), self._grain)

    def total_after(self, step: Array) -> Array:
        return self.total_at(self.beta + self.basis @ step)

    def size(self, sums: Array) -> float:
        """The largest of some sums, orthogonalised and in units of their spread."""
        return float(np.max(abs(self._whitening @ sums[self.varies]), initial=0))

    def reach(self) -> Array:
        """A move of every parameter, about as long as a secant's."""
        return self.basis @ self.steps @ generic_direction(len(self.steps))

    # The bread.

    def count_rows(self) -> None:
        """Count the rows that carry each orthogonalised equation, and narrow its secants if they are few."""

        def fourth_powers(block: Block) -> Array:
            powers = np.square(np.square(block.scores[:, varies] @ whitening.T))
            return powers.sum(axis=0) if block.freq is None else block.freq @ powers

        varies, whitening, rows = self.varies, self._whitening, np.full(len(self.total), np.inf)
        rows[varies] = 1 / self.system.reduce(self.beta, fourth_powers).astype(np.float32)
        self._rows, self._widths = rows, half_width(self.system, 16 * rows)
        self.width = float(self._widths.min())

    def measure(self, widening: float = 1.0) -> None:
        """Take the bread from secants, each scaled until it spans about the right change."""
        self.count_rows()
        self.width *= widening
        changes, steps, factor = np.empty_like(self.steps), self.steps.copy(), 1.0
        for place in range(len(steps)):
            # The first is scaled closely, so that nothing after it depends on the units of the data.
            more, changes[:, place] = self._scale(factor * steps[:, place], closely=not self.is_scaled)
            steps[:, place] *= factor * more
            factor, self.is_scaled = factor if place else more, True
        if not _condition_of_rows((self.basis @ steps)[self.basis.any(axis=1)]) < _DEPENDENT_STEPS:
            raise SolverFailure("singular", self.beta)  # only rounding answers to one of the steps
        self.spans = steps
        # Two secants may have crossed the same few rows.
        if widening < 2 and _condition_of_rows(changes) > _DEPENDENT_CHANGES:
            self.measure(1.5 * widening)
        else:
            self.adopt(np.linalg.solve(steps.T, changes.T).T)

    def _scale(self, step: Array, closely: bool) -> tuple[float, Array]:
        """The multiple of a step that changes some equation by about `width` of its spread, and the change.

        The multiple is bracketed, and then bisected on a logarithmic scale.
        """
        low, high, found = 0.0, np.inf, None
        moving = step != 0
        least = max(
            _LEAST_FACTOR,
            _SHORTEST_SECANT * np.min(self.system.magnitude(self.beta)[moving] / abs(step[moving])),
        )
        factor = max(1.0, least)
        while factor < _MAX_FACTOR:
            change = (self.total_after(-factor * step) - self.total_after(factor * step)) / 2
            size = self.size(change) / self.width if np.isfinite(change).all() else np.inf
            if (size == 0 and change.any()) or (not closely and 0.5 <= size <= 2):
                return factor, change
            if 0 < size < np.inf and (found is None or size >= 1 or high == np.inf):
                found = factor, change
            low, high = (factor, high) if size < 1 else (low, factor)
            if high <= least or high < (_CLOSE_BRACKET if closely else _LOOSE_BRACKET) * low:
                break
            if low > 0 and high < np.inf:
                factor = (low * high) ** 0.5
            elif size < 1:  # aim past the target, to close the bracket
                factor *= np.clip(1.5 / (size + TINY), 2, _MAX_RESCALING)
            else:
                factor /= min(2 * size, _MAX_RESCALING)
            factor = max(factor, least)
        if found is None:
            raise SolverFailure("singular", self.beta)
        return found

    def adopt(self, bread: Array) -> None:
        """Take this bread, and aim the next secants by the covariance that it gives."""
        inverse = np.linalg.inv(bread)
        se = np.sqrt(abs((inverse @ self.meat * inverse).sum(axis=1)))
        if not np.isfinite(se).all():
            raise SolverFailure("singular", self.beta)
        self.bread, self.inverse, self.se = bread, inverse, se
        errors = se + _ERROR_OF_SIZE * self.system.magnitude(self.beta) + _ERROR_AT_ZERO * (se == 0)
        stand_in = _STAND_IN * abs(bread) @ errors
        self.root_meat = triangular_root(self.meat + np.diag(np.where(self.varies, 0, stand_in**2)))
        self.steps = inverse @ self.root_meat * self._widths

    # The root.

    def changes_sign(self, within: float) -> bool:
        """Whether each equation takes both signs within this share of the secants' steps."""
        if self.size(self.total) <= within and (abs(self.inverse @ self.total) <= 2 * within * self.se).all():
            return True
        steps = [*self.spans.T, *(self.spans @ generic_direction(self.system.k, turn) for turn in range(4))]
        totals = [self.total_after(sign * within * step) for step in steps for sign in (-1, 1)]
        totals += [self.system.total(self.beta * (1 + sign * _ACROSS_ROOT)) for sign in (-1, 1)]
        slack = within * self.spread
        return bool(((np.min(totals, axis=0) <= slack) & (np.max(totals, axis=0) >= -slack)).all())

    def jumps(self) -> list[Jump]:
        """One jump in each equation that has any nearby."""
        found: list[Jump] = []
        left = np.ones(len(self.total), bool)
        for far in _JUMP_REACHES:
            while left.any() and (jump := self._next_jump(far, len(found), left)):
                found.append(jump)
                left &= ~jump.equations
            if left.any():  # the root of an equation without a slope may lie in a wide gap
                left &= ~self.system.jacobian(self.beta).any(axis=1)
        return found

    def _next_jump(self, far: float, turn: int, among: Array) -> Jump | None:
        reaches = far * np.array(search_directions(len(self.steps), turn)) @ (self.basis @ self.steps).T
        return find_jump(self.system, self.beta, reaches, among)

    def root(self, jumps: list[Jump], smoothing: Callable[..., Smoothing] = Smoothing) -> Root:
        """The root at the present point, with a smoothed bread for the equations that jump."""
        jumping = np.logical_or.reduce([jump.equations for jump in jumps])
        if not (is_tied := has_ties(self, jumps, jumping)) and self.system.k > 1:
            self._leave_corner()
        if isinstance(self.system.route.psi.function, Gradient):
            jumping[:] = True  # a Hessian's rows mirror one another, so all are measured alike
        if not jumping.all():
            pointwise = -self.system.jacobian(self.beta)
            jumping |= ~pointwise.any(axis=1)
            self.bread[~jumping] = pointwise[~jumping]
        self.adopt(self.bread)
        sums = self.total, self.bread, self.inverse, self.meat
        root = Root(self.system, self.beta, self.search.names, *sums, smoothed=True)
        if is_tied:
            return replace(root, withheld=TIES)
        return smoothing(root, self.root_meat, jumping, self.varies, self._rows).refined()

    def _leave_corner(self) -> None:
        """Change the last digits of the estimates if rounding decides on which side of a jump a row falls."""
        p = len(self.beta)
        move = _LAST_DIGITS * self.beta * self.basis.any(axis=1) * generic_direction(p) * p**0.5
        if self.size(self.system.total(self.beta + move) - self.system.total(self.beta - move)) > _CROSSED:
            self.move_to(self.search.inside(self.beta + move))
            self.measure()
