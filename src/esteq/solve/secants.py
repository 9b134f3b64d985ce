"""Solve equations that jump, whose root is a point where every sum changes sign.

Σψ is then a staircase with no useful derivative, but it follows a smooth mean. A secant that spans a few
standard errors has that mean's slope. So the search is Newton's method with a bread of secants:

1. From far away, zero the orthogonalised equations one at a time (nonlinear Gauss–Seidel).
2. Take Newton's steps until the sums are within about half of their spread.
3. Take ever shorter steps, and average them (Robbins and Monro, 1951; Polyak and Juditsky, 1992).
4. In a small problem, find the very corner by the ellipsoid method.

One equation is simply bisected. `smoothing` then refines the bread, unless many rows are tied at the root.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.transforms.gradient import Gradient
from esteq.linalg.rank import triangular_root
from esteq.linalg.tolerances import TINY
from esteq.solve.brackets import ellipsoid_method, exact_crossing, near_crossing
from esteq.solve.jumps import Jump, find_jump, generic_direction, is_tied, search_directions
from esteq.solve.linearization import ROUNDING_MARGIN, Linearization
from esteq.solve.loop import Search, SolverFailure, Step, iterate
from esteq.solve.newton import newton
from esteq.solve.root import Root
from esteq.solve.smoothing import Smoothing
from esteq.system.system import Block, System

# Sums are rounded to these shares of their spread, since their last digits depend on the order of the rows
# and a search on a staircase would amplify that.
_GRAIN_OF_SUMS, _GRAIN_OF_MEAT = 2.0**-26, 2.0**-38

_STAND_IN = 1e-2  # an equation without data gets this share of the spread that the other parameters give it
_REPEATS = 2e-6  # an equation with so little spread beyond that of those before it adds no data
_SOLVED = 0.1  # the share of the secants' steps within which every equation must change sign
_NEWTON_UNTIL, _AVERAGE_UNTIL = 0.5, 0.01  # the size of the sums, in units of their spread
_AVERAGED_STEPS = 40
_POLISHING_STEPS = 6
_SMALL_PARAMETERS, _SMALL_ROWS = 6, 20_000  # with more rows, the corner is near already
_MAX_ELLIPSOID_WORK = 1e6  # parameters² × rows
_TIED_SHARE = 0.6  # of a secant's span, which a single jump must make for ties to matter

_LEAST_SPREAD = 1e-100  # gives a grain to an equation that is zero in every row

# Condition numbers.
_COLLINEAR = 1e4  # of the first steps, above which the system is preconditioned
_STILL_COLLINEAR = 1e6  # of the meat after that, when it should be near the identity
_DEPENDENT_STEPS, _DEPENDENT_CHANGES = 1e11, 1e12  # of the secants, which then leave only a few digits

# What rounding can account for.
_ROUNDING_OF_TERMS = 1e-10  # of an equation's terms
_ROUNDING_OF_SUM = 1e-11  # of its spread; bisection takes a smaller sum for zero
_SHORTEST_SECANT = 1e-10  # of the parameters' size
_LEAST_FACTOR, _MAX_FACTOR = 1e-30, 1e30  # on a secant, which ends the scaling where ψ never responds
_STALLED = 1e-9  # the relative move of a sweep that has gone nowhere

_FIRST_PROBE = 1e-3  # the first step of a bracket where no scale is known; it grows fourfold at each try
# In place of a standard error of zero: a share of the parameter's size, and an amount if that is zero too.
_ERROR_OF_SIZE, _ERROR_AT_ZERO = 1e-4, 1e-8

# Moves that are meant to cross only the jumps that pass through a point. As shares of the parameters' size:
_LAST_DIGITS = 3e-14  # to leave a corner
_ACROSS_APEX = 1e-13  # to span one that the ellipsoid method has found
_ACROSS_ROOT = 1e-12  # to see both signs at the root
# And as shares of a secant, or of the ellipsoid that was searched:
_OFF_CORNER, _BESIDE_ROOT, _BESIDE_APEX = 2e-7, 1e-7, 1e-6
_CROSSED = 1e-4  # of their spread; sums that change by more in the last digits have crossed a jump

_TIES = """\
psi jumps in the parameters, and many rows jump together, as they do for a quantile of counts or of coarsely \
rounded data, or for a lasso penalty at zero. The estimate stands, but it has no normal limit and so no \
valid standard error.
Estimate something smooth instead, such as the share at or below a fixed value:
    def psi(y, share):
        return (y <= 3) - share
or spread the ties first: y + rng.uniform(-0.5, 0.5, len(y))."""


def half_width(system: System, rows: Any = np.inf) -> Any:
    """How far a secant reaches on each side, in standard errors, if so many `rows` bear on its direction.

    The power makes the bandwidth fall as n^(−1/5), the best rate for estimating a density.
    """
    return np.maximum(np.minimum(system.nobs, rows) ** 0.3 / 2, 1.0) * system.k**0.15


def secant_steps(here: Linearization) -> Array:
    """Half-steps for secants, in the directions of `here.system`, from the pointwise bread."""
    has_data = here.spread > ROUNDING_MARGIN * here.rounding[0]
    stand_in = np.where(has_data, 0, _STAND_IN * abs(here.bread.matrix) @ here.se)
    return half_width(here.system) * here.bread.solve(triangular_root(here.sums.meat + np.diag(stand_in**2)))


def _rounded(sums: Array, grain: Array) -> Array:
    return np.round(sums / grain) * grain


def _condition_of_rows(matrix: Array) -> float:
    return float(np.linalg.cond(matrix / (abs(matrix).max(axis=1, keepdims=True) + TINY)))


class Secants:
    """A search on one system, at the point `beta`. `steps` are the secants' half-steps, as columns.

    Its methods change it, and their order matters: `solve`, or `measure` to stay at `beta`, sets the bread that
    `changes_sign`, `jumps` and `root` need. A bread from elsewhere takes `count_rows` and then `adopt`.
    """

    def __init__(self, system: System, beta: Array, search: Search, steps: Array | None = None) -> None:
        self.system, self.search, self.width = system, search, half_width(system)
        self._scaled = steps is not None  # whether the steps are of about the right length
        self._move_to(beta)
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
        self._move_to(self.beta)
        if not np.linalg.cond(self.meat) < _STILL_COLLINEAR:  # an equation is the others' rounding error
            raise SolverFailure("singular", self.beta)
        return np.eye(self.system.k)

    # The sums.

    def _move_to(self, beta: Array) -> Secants:
        self.beta = beta
        total, _, meat, _ = self.system.sums(beta, meat=True)
        unit = np.ldexp(1.0, np.frexp(np.sqrt(meat.diagonal()) + _LEAST_SPREAD)[1])
        self._grain = _GRAIN_OF_SUMS * unit
        self.total = _rounded(total, self._grain)
        self.meat = _rounded(meat, _GRAIN_OF_MEAT * np.outer(unit, unit))
        self.spread = np.sqrt(self.meat.diagonal())
        self.varies = (self.spread > 0) & ~self._is_rounding()  # marks the equations that have data
        if self._scaled:  # far from the root, any two indicators may be alike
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

    def _total_at(self, beta: Array) -> Array:
        return _rounded(self.system.total(beta), self._grain)

    def _total_after(self, step: Array) -> Array:
        return self._total_at(self.beta + self.basis @ step)

    def _size(self, sums: Array) -> float:
        """The largest of some sums, orthogonalised and in units of their spread."""
        return float(np.max(abs(self._whitening @ sums[self.varies]), initial=0))

    def _reach(self) -> Array:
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
            more, changes[:, place] = self._scale(factor * steps[:, place], closely=not self._scaled)
            steps[:, place] *= factor * more
            factor, self._scaled = factor if place else more, True
        if not _condition_of_rows((self.basis @ steps)[self.basis.any(axis=1)]) < _DEPENDENT_STEPS:
            raise SolverFailure("singular", self.beta)  # only rounding answers to one of the steps
        self._spans = steps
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
            change = (self._total_after(-factor * step) - self._total_after(factor * step)) / 2
            size = self._size(change) / self.width if np.isfinite(change).all() else np.inf
            if (size == 0 and change.any()) or (not closely and 0.5 <= size <= 2):
                return factor, change
            if 0 < size < np.inf and (found is None or size >= 1 or high == np.inf):
                found = factor, change
            low, high = (factor, high) if size < 1 else (low, factor)
            if high <= least or high < (1.0001 if closely else 1.5) * low:
                break
            if low > 0 and high < np.inf:
                factor = (low * high) ** 0.5
            else:
                factor *= max(1.5 / max(size, 0.015), 2) if size < 1 else 1 / min(2 * size, 100)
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
        self._root_meat = triangular_root(self.meat + np.diag(np.where(self.varies, 0, stand_in**2)))
        self.steps = inverse @ self._root_meat * self._widths

    # The search.

    def solve(self) -> None:
        """Move to where every equation changes sign, and measure the bread there."""
        start = self.beta
        try:
            self._find_crossing()
        except SolverFailure as failure:
            if not self.system.crosses_pole(start, failure.at):  # other methods go on from there
                raise
        else:
            if not self.system.crosses_pole(start, self.beta):
                return
        raise SolverFailure("no progress", start)  # what lies beyond a pole does not belong to the start

    def polish(self) -> None:
        """Move to an exact root close by, as there is if each equation is smooth in its own parameter."""
        with suppress(SolverFailure):
            last = newton(
                self.system, self.beta, Search(bounds=self.search.bounds, max_iter=_POLISHING_STEPS)
            ).last
            exact = self.search.inside(last.refined())
            if self._size(self.bread @ np.linalg.lstsq(self.basis, exact - self.beta)[0]) <= _NEWTON_UNTIL:
                self._move_to(exact)
                self.measure()

    def _find_crossing(self) -> None:
        if self.system.k == 1:
            self._bisect()
        else:
            if not self._scaled:
                self._run(self._sweep, self.width / 4, 60)
            self.measure()
            start, spans, signs = self.beta, self._spans, np.sign(self.bread.diagonal())
            with suppress(SolverFailure, np.linalg.LinAlgError):
                self._close_in()
                if self.changes_sign(_SOLVED):
                    return
            if self.system.k**2 * self.system.size > _MAX_ELLIPSOID_WORK or self.search.max_iter is not None:
                raise SolverFailure("no progress", self.beta)
            self._move_to(start)  # secants through few rows mislead; ellipsoids are slow, but need no bread
            self._move_to(self._corner(50 * spans, signs))
            self.steps = spans
        self.measure()
        if not self.changes_sign(_SOLVED):
            raise SolverFailure("no progress", self.beta)

    def _bisect(self) -> None:
        step = self.basis[:, 0] * (abs(self.steps[0, 0]) / 16 if self._scaled else _FIRST_PROBE)
        found = exact_crossing(
            lambda beta: self.system.total(beta)[0], self.beta, step, _ROUNDING_OF_SUM * self.spread[0]
        )
        if found is None:
            raise SolverFailure("no progress", self.beta)
        self._move_to(self.search.inside(found))

    def _run(self, propose: Callable[[Secants], Step], tolerance: float, max_steps: int) -> None:
        """Take the steps proposed, which have had their own line search. Later stages go on from wherever they end."""
        self._turn = 0
        try:
            iterate(
                self._move_to, propose, lambda *_: True, self.beta, self.search,
                tolerance=tolerance, max_steps=max_steps,
            )  # fmt: skip
        except SolverFailure as failure:
            if failure.reason != "out of steps":
                raise

    def _sweep(self, _: Secants) -> Step:
        """Zero each orthogonalised equation in turn, along its own direction."""
        whitening, beta = np.linalg.inv(triangular_root(self.meat)), self.beta
        if not (size := abs(whitening @ self.total).max()) > self.width / 4:
            return Step(0 * beta, 0.0)
        for row in whitening:
            step = self.basis @ row * self.spread.max() * _FIRST_PROBE
            found = near_crossing(lambda b, row=row: row @ self._total_at(b), beta, step)  # type: ignore[misc]
            if found is not None and not self.system.crosses_pole(beta, found := self.search.inside(found)):
                beta = found
        return Step(beta - self.beta, 0.0 if np.allclose(beta, self.beta, rtol=_STALLED, atol=0) else size)

    def _newton_step(self, _: Secants) -> Step:
        """The part of Newton's step after which the sums cross those at its start."""
        if (size := self._size(self.total)) <= _NEWTON_UNTIL:
            return Step(0 * self.beta, size)
        self._turn += 1
        if self._turn % 4 == 0:
            self.measure()
        step, start = self.inverse @ self.total, np.linalg.solve(self._root_meat, self.total)
        share = np.linalg.solve(self._root_meat.T, start) / (start @ start)
        low, high, fraction = 0.0, 4.0, 1.0
        for _bisection in range(8):
            if abs(left := share @ self._total_after(fraction * step)) < 0.2:
                break
            low, high = (fraction, high) if left > 0 else (low, fraction)
            fraction = (low + high) / 2
        return Step(self.basis @ (fraction * step), size)

    def _close_in(self) -> None:
        """Stages 2 to 4 of the module's description."""
        self._run(self._newton_step, _NEWTON_UNTIL, 30)
        beta, total, points = self.beta, self.total, []
        for turn in range(_AVERAGED_STEPS):
            beta = self.search.inside(beta + self.basis @ self.inverse @ total / (1.5 + turn / 4))
            total = self._total_at(beta)
            points.append(beta)
            if self._size(total) < _AVERAGE_UNTIL:
                break
        else:
            beta = np.mean(points[_AVERAGED_STEPS // 2 :], axis=0)
        self._move_to(beta)
        if self.system.k <= _SMALL_PARAMETERS and self.system.size <= _SMALL_ROWS:
            corner = self._corner(self.steps, np.sign(self.bread.diagonal()))
            shift = np.linalg.lstsq(self.basis @ self.steps, corner - beta)[0]
            if np.linalg.norm(shift) < 0.3 and self._size(self.system.total(corner)) < 1:
                self._move_to(corner)
        self.measure()

    def _corner(self, axes: Array, signs: Array) -> Array:
        """A point by the corner in an ellipsoid, far enough from it that no row's side is left to chance."""
        move = ellipsoid_method(lambda step: signs * self._total_after(step), axes)
        return self.search.inside(
            self.beta + self.basis @ (move + _OFF_CORNER * axes @ generic_direction(len(axes)))
        )

    def changes_sign(self, within: float) -> bool:
        """Whether each equation takes both signs within this share of the secants' steps."""
        if (
            self._size(self.total) <= within
            and (abs(self.inverse @ self.total) <= 2 * within * self.se).all()
        ):
            return True
        steps = [*self._spans.T, *(self._spans @ generic_direction(self.system.k, turn) for turn in range(4))]
        totals = [self._total_after(sign * within * step) for step in steps for sign in (-1, 1)]
        totals += [self.system.total(self.beta * (1 + sign * _ACROSS_ROOT)) for sign in (-1, 1)]
        slack = within * self.spread
        return bool(((np.min(totals, axis=0) <= slack) & (np.max(totals, axis=0) >= -slack)).all())

    # The root.

    def jumps(self) -> list[Jump]:
        """One jump in each equation that has any nearby."""
        found: list[Jump] = []
        left = np.ones(len(self.total), bool)
        for far in (1, 5):
            while left.any() and (jump := self._next_jump(far, len(found), left)):
                found.append(jump)
                left &= ~jump.equations
            if left.any():  # the root of an equation without a slope may lie in a wide gap
                left &= ~self.system.jacobian(self.beta).any(axis=1)
        return found

    def _next_jump(self, far: float, turn: int, among: Array) -> Jump | None:
        reaches = (far * self.basis @ self.steps @ way for way in search_directions(len(self.steps), turn))
        return next(
            filter(None, (find_jump(self.system, self.beta, reach, among) for reach in reaches)), None
        )

    def root(self, jumps: list[Jump], smoothing: Callable[..., Smoothing] = Smoothing) -> Root:
        """The root at the present point, with a smoothed bread for the equations that jump."""
        jumping = np.logical_or.reduce([jump.equations for jump in jumps])
        if not (has_ties := self._has_ties(jumps, jumping)) and self.system.k > 1:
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
        if has_ties:
            return replace(root, withheld=_TIES)
        return smoothing(root, self._root_meat, jumping, self.varies, self._rows).refined()

    def _leave_corner(self) -> None:
        """Change the last digits of the estimates if rounding decides on which side of a jump a row falls."""
        p = len(self.beta)
        move = _LAST_DIGITS * self.beta * self.basis.any(axis=1) * generic_direction(p) * p**0.5
        if self._size(self.system.total(self.beta + move) - self.system.total(self.beta - move)) > _CROSSED:
            self._move_to(self.search.inside(self.beta + move))
            self.measure()

    def _has_ties(self, jumps: list[Jump], jumping: Array) -> bool:
        """Whether many rows jump together at or by the root, so that no density stands behind its errors."""
        system, tiny = self.system, _BESIDE_ROOT * self._reach()
        for jump in (Jump(jumping, self.beta - tiny, self.beta + tiny), *jumps):
            gap = self._size(system.total(jump.after) - system.total(jump.before))
            if gap >= _TIED_SHARE * self.width and is_tied(system, jump):
                return True
        return 1 < system.k <= 30 and self._is_beside_ties(jumping)

    def _is_beside_ties(self, jumping: Array) -> bool:
        """Whether the secants have shrunk onto a point nearby at which the jumps of many rows meet.

        The sums then level off well beyond the secants, and move again much further out. Gross outliers
        do the same, so the point itself is looked for.
        """
        system, span = self.system, 3 * self.system.nobs**0.5
        reach = span * self._reach()
        ends = ((self.beta - far * reach, self.beta + far * reach) for far in (1, 100, 1e14))
        near, far, beyond = (self._size(jumping * (system.total(a) - system.total(b))) for a, b in ends)
        levels_off, moves_again = far < 1.1 * near, beyond > 1.02 * far
        if not (levels_off and moves_again):
            return False
        sample, signs = system.pilot(2000, above=4000) or system, np.sign(self.bread.diagonal())
        move = ellipsoid_method(
            lambda step: signs * sample.total(self.beta + self.basis @ step), span * self.steps
        )
        apex = self.beta + self.basis @ move
        tiny = _BESIDE_APEX * reach + _ACROSS_APEX * self.beta * generic_direction(len(reach))
        return is_tied(sample, Jump(jumping, apex - tiny, apex + tiny))
