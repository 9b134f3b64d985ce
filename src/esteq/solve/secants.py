"""Solve equations that jump, by secants that span about as much as the estimates' errors."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.solve.atoms import DISCRETE, is_discrete
from esteq.solve.course import Course, Stalled
from esteq.solve.jumps import Jump, find_jump, mixture
from esteq.solve.root import Root
from esteq.solve.smoothing import Smoothing
from esteq.solve.sweeps import by_cuts, exact_crossing, near_crossing
from esteq.system.system import Block, System


def half_width(system: System, rows: Any = np.inf) -> Any:
    """How far a secant reaches on each side, in standard errors, if so many `rows` bear on its direction."""
    return np.maximum(np.minimum(system.nobs, rows) ** 0.3 / 2, 1.0) * system.k**0.15


def square_root(covariance: Array) -> Array:
    """A Cholesky factor, also of a covariance that is singular because some equations have no data."""
    scale = np.sqrt(abs(covariance.diagonal()))
    scale = np.where(scale > 0, scale, 1.0)
    correlation = covariance / scale / scale[:, None]
    for ridge in (1e-15, 1e-12, 1e-8, 1e-4, 1.0):
        try:
            return scale[:, None] * np.linalg.cholesky(correlation + ridge * np.eye(len(scale)))
        except np.linalg.LinAlgError:
            continue
    return np.diag(scale)


def _rounded(sums: Array, grain: Array) -> Array:
    """Sums without the digits that depend on the order of the rows, which the search would amplify."""
    return np.round(sums / grain) * grain


def _repeats(meat: Array) -> Array:
    """The equations whose rows follow, to rounding, from those before them, and so add no data."""
    return square_root(meat).diagonal() < 2e-6 * np.sqrt(meat.diagonal())


class Secants:
    """A search on one system. `steps` are the half-steps of the secants, as columns in its directions."""

    def __init__(self, system: System, beta: Array, course: Course, steps: Array | None = None) -> None:
        self.system, self.course, self.width = system, course, half_width(system)
        self._scaled = steps is not None
        self._move_to(beta)
        if not np.isfinite(self.meat).all():
            raise Stalled("not finite", beta)
        if steps is None:  # for a regression, these move the fitted values in orthogonal ways
            steps = np.linalg.inv(square_root(self.meat)).T
            if self.varies.all() and np.linalg.cond(steps * self.spread[:, None]) > 1e4:
                steps = np.linalg.inv(square_root(system.sums(beta, meat=True).meat)).T  # with all its digits
                self.system, steps = system.projected(steps.T, steps, precise=True), np.eye(system.k)
                self._move_to(beta)
                if not np.linalg.cond(self.meat) < 1e6:  # an equation is the others' rounding error
                    raise Stalled("singular", beta)
        self.basis, self.steps = self.system.directions, steps

    def _move_to(self, beta: Array) -> None:
        self.beta = beta
        total, _, meat, _ = self.system.sums(beta, meat=True)
        unit = np.ldexp(1.0, np.frexp(np.sqrt(meat.diagonal()) + 1e-100)[1])
        self._grain = 2.0**-26 * unit
        self.total, self.meat = _rounded(total, self._grain), _rounded(meat, 2.0**-38 * np.outer(unit, unit))
        self.spread = np.sqrt(self.meat.diagonal())
        self.varies = (self.spread > 0) & ~self._specks()
        if self._scaled:  # far from the root, any two indicators may be alike
            self.varies[self.varies] = ~_repeats(meat[np.ix_(self.varies, self.varies)])
        self._whitening = np.linalg.inv(
            square_root(np.nan_to_num(self.meat[np.ix_(self.varies, self.varies)]))
        )

    def _specks(self) -> Array:
        """Solved equations without data: each row is the same speck of rounding, times any weight."""
        one_sided = abs(self.total) > self.spread
        if not one_sided.any():
            return one_sided
        terms = abs(self.system.jacobian(self.beta)) @ self.system.magnitude(self.beta)
        return one_sided & (self.spread * self.system.nobs**0.5 < 1e-10 * terms)

    def _at(self, beta: Array) -> Array:
        return _rounded(self.system.total(beta), self._grain)

    def _total(self, step: Array) -> Array:
        return self._at(self.beta + self.basis @ step)

    def _change(self, step: Array) -> Array:
        return (self._total(-step) - self._total(step)) / 2

    def size(self, sums: Array) -> float:
        """The largest of some sums, orthogonalised and in units of their spread."""
        return float(np.max(abs(self._whitening @ sums[self.varies]), initial=0))

    def _sized(self, step: Array, closely: bool) -> tuple[float, Array]:
        """The multiple of a step that changes some equation by about `width` of its spread, and the change."""
        low, high, found = 0.0, np.inf, None
        moving = step != 0
        least = max(1e-30, 1e-10 * np.min(self.system.magnitude(self.beta)[moving] / abs(step[moving])))
        factor = max(1.0, least)
        while factor < 1e30:
            change = self._change(factor * step)
            size = self.size(change) / self.width if np.isfinite(change).all() else np.inf
            if size == 0 and change.any():
                return factor, change
            if 0 < size < np.inf and (found is None or size >= 1 or high == np.inf):
                found = factor, change
            if not closely and 0.5 <= size <= 2:
                return factor, change
            low, high = (factor, high) if size < 1 else (low, factor)
            if high <= least or high < (1 + (1e-4 if closely else 0.5)) * low:
                break
            if low > 0 and high < np.inf:
                factor = (low * high) ** 0.5
            else:
                factor *= max(1.5 / max(size, 0.015), 2) if size < 1 else 1 / min(2 * size, 100)
            factor = max(factor, least)
        if found is None:
            raise Stalled("singular", self.beta)
        return found

    def adopt(self, bread: Array) -> None:
        """Take this bread, and aim the next secants by the covariance that it gives."""
        try:
            inverse = np.linalg.inv(bread)
        except np.linalg.LinAlgError:
            raise Stalled("singular", self.beta) from None
        se = np.sqrt(abs((inverse @ self.meat * inverse).sum(axis=1)))
        if not np.isfinite(se).all():
            raise Stalled("singular", self.beta)
        self.bread, self.inverse, self.se = bread, inverse, se
        stand_in = 1e-2 * abs(bread) @ (se + 1e-4 * self.system.magnitude(self.beta) + 1e-8 * (se == 0))
        self._root_meat = square_root(self.meat + np.diag(np.where(self.varies, 0, stand_in**2)))
        self.steps = inverse @ self._root_meat * self._widths

    def gauge(self) -> None:
        """Count the rows that carry each orthogonalised equation, and narrow its secants if they are few."""

        def fourth_powers(block: Block) -> Array:
            powers = np.square(np.square(block.scores[:, varies] @ whitening.T))
            return powers.sum(axis=0) if block.freq is None else block.freq @ powers

        varies, whitening, rows = self.varies, self._whitening, np.full(len(self.total), np.inf)
        rows[varies] = 1 / self.system.reduce(self.beta, fourth_powers).astype(np.float32)
        self._rows, self._widths = rows, half_width(self.system, 16 * rows)
        self.width = float(self._widths.min())

    def measure(self, widening: float = 1.0) -> None:
        """A first bread, from steps that are each scaled until they span about the right change."""
        self.gauge()
        self.width *= widening
        changes, steps, factor = np.empty_like(self.steps), self.steps.copy(), 1.0
        for place in range(len(steps)):
            # The first is scaled closely, so that nothing after it depends on the units of the data.
            more, changes[:, place] = self._sized(factor * steps[:, place], closely=not self._scaled)
            steps[:, place] *= factor * more
            factor, self._scaled = factor if place else more, True
        moves = (self.basis @ steps)[self.basis.any(axis=1)]
        if not np.linalg.cond(moves / abs(moves).max(axis=1, keepdims=True)) < 1e11:
            raise Stalled("singular", self.beta)  # only rounding answers to one of the steps
        self._spans = steps
        if (
            widening < 2
            and np.linalg.cond(changes / (abs(changes).max(axis=1, keepdims=True) + 1e-300)) > 1e12
        ):
            self.measure(1.5 * widening)  # two secants crossed the same few rows
        else:
            self.adopt(np.linalg.solve(steps.T, changes.T).T)

    def _sweep(self) -> None:
        """Zero each orthogonalised equation in turn, along its own direction, until all are small."""
        for _ in range(60):
            whitening = np.linalg.inv(square_root(self.meat))
            if not abs(whitening @ self.total).max() > self.width / 4:
                return
            beta = self.beta
            for row in whitening:
                step = self.basis @ row * self.spread.max() * 1e-3
                found = near_crossing(lambda b, row=row: row @ self._at(b), beta, step)  # type: ignore[misc]
                beta = beta if found is None else self.course.inside(found)
            if np.allclose(beta, self.beta, rtol=1e-9, atol=0):
                return
            self._move_to(beta)
            self.course.visit(beta)

    def _line_search(self) -> Array:
        """The point along Newton's step where the sums cross those at its start."""
        step, start = self.inverse @ self.total, np.linalg.solve(self._root_meat, self.total)
        share = np.linalg.solve(self._root_meat.T, start) / (start @ start)
        low, high, fraction = 0.0, 4.0, 1.0
        for _ in range(8):
            if abs(left := share @ self._total(fraction * step)) < 0.2:
                break
            low, high = (fraction, high) if left > 0 else (low, fraction)
            fraction = (low + high) / 2
        return self.course.inside(self.beta + self.basis @ (fraction * step))

    def solve(self) -> None:
        """Move to where every equation changes sign, and measure the bread there."""
        if self.system.k == 1:
            step = self.basis[:, 0] * (abs(self.steps[0, 0]) / 16 if self._scaled else 1e-3)
            found = exact_crossing(lambda b: self.system.total(b)[0], self.beta, step, 1e-11 * self.spread[0])
            if found is None:
                raise Stalled("no progress", self.beta)
            self._move_to(self.course.inside(found))
            self.measure()
        else:
            if not self._scaled:
                self._sweep()
            self.measure()
            start, spans, signs = self.beta, self._spans, np.sign(self.bread.diagonal())
            with suppress(Stalled, np.linalg.LinAlgError):
                self._close_in()
                if self.changes_sign(0.1):
                    return
            if self.system.k**2 * self.system.size > 1e6 or self.course.max_iter is not None:
                raise Stalled("no progress", self.beta)
            self._move_to(start)  # secants through few rows mislead; cuts are slow, but need no bread
            self._move_to(self._corner(50 * spans, signs))
            self.steps = spans
            self.measure()
        if not self.changes_sign(0.1):
            raise Stalled("no progress", self.beta)

    def _corner(self, axes: Array, signs: Array) -> Array:
        """A point by the corner in an ellipsoid, far enough from it that no row's side is left to chance."""
        move = by_cuts(lambda step: signs * self._total(step), axes) + 2e-7 * axes @ mixture(len(axes))
        return self.course.inside(self.beta + self.basis @ move)

    def _close_in(self) -> None:
        """Newton's steps while they gain, then short ones that rattle around the root, and their mean."""
        for turn in range(self.course.max_iter or 30):
            if self.size(self.total) < 0.5:
                break
            if turn % 4 == 3:
                self.measure()
            self._move_to(self._line_search())
            self.course.visit(self.beta)
        beta, total, points = self.beta, self.total, []
        for turn in range(40):
            beta = self.course.inside(beta + self.basis @ self.inverse @ total / (1.5 + turn / 4))
            total = self._at(beta)
            points.append(beta)
            if self.size(total) < 0.01:
                break
        else:
            beta = np.mean(points[20:], axis=0)
        self._move_to(beta)
        if self.system.k <= 6 and self.system.size <= 20_000:  # with more rows, the corner is near already
            corner = self._corner(self.steps, np.sign(self.bread.diagonal()))
            shift = np.linalg.lstsq(self.basis @ self.steps, corner - beta)[0]
            if np.linalg.norm(shift) < 0.3 and self.size(self.system.total(corner)) < 1:
                self._move_to(corner)
        self.measure()

    def changes_sign(self, within: float) -> bool:
        """Whether each equation takes both signs within this share of the secants' steps."""
        if self.size(self.total) <= within and (abs(self.inverse @ self.total) <= 2 * within * self.se).all():
            return True
        steps = [*self._spans.T, *(self._spans @ mixture(self.system.k, turn) for turn in range(4))]
        totals = [self._total(sign * within * step) for step in steps for sign in (-1, 1)]
        totals += [self.system.total(self.beta * (1 + sign * 1e-12)) for sign in (-1, 1)]
        slack = within * self.spread
        return bool(((np.min(totals, axis=0) <= slack) & (np.max(totals, axis=0) >= -slack)).all())

    def reach(self, turn: int = 0) -> Array:
        """A move of every parameter, about as long as a secant's."""
        return self.basis @ self.steps @ mixture(len(self.steps), turn)

    def jumps(self) -> list[Jump]:
        """One jump in each equation that has any nearby."""
        found: list[Jump] = []
        left = np.ones(len(self.total), bool)
        for far in (1, 5):
            while left.any() and (j := find_jump(self.system, self.beta, far * self.reach(len(found)), left)):
                found.append(j)
                left &= ~j.equations
            if left.any():  # the root of an equation without a slope may lie in a wide gap
                left &= ~self.system.jacobian(self.beta).any(axis=1)
        return found

    def root(self, jumps: list[Jump], smoothing: Callable[..., Smoothing] = Smoothing) -> Root:
        """The root at the present point, with a smoothed bread for the equations that jump."""
        jumping = np.logical_or.reduce([jump.equations for jump in jumps])
        if not (discrete := is_discrete(self, jumps, jumping)) and self.system.k > 1:
            self._leave_corner()
        if not jumping.all():
            pointwise = -self.system.jacobian(self.beta)
            jumping |= ~pointwise.any(axis=1)
            self.bread[~jumping] = pointwise[~jumping]
        self.adopt(self.bread)
        steps = max(len(self.course.history) - 1, 0)
        sums = self.total, self.bread, self.inverse, self.meat
        root = Root(self.system, self.beta, self.course.names, *sums, steps, smoothed=True)
        if discrete:
            return replace(root, withheld=DISCRETE)
        return smoothing(root, self._root_meat, jumping, self.varies, self._rows).refined()

    def _leave_corner(self) -> None:
        """Change the last digits of the estimates if rounding decides on which side of a jump a row falls."""
        move = 3e-14 * self.beta * self.basis.any(axis=1) * mixture(len(self.beta)) * len(self.beta) ** 0.5
        if self.size(self.system.total(self.beta + move) - self.system.total(self.beta - move)) > 1e-4:
            self._move_to(self.course.inside(self.beta + move))
            self.measure()
