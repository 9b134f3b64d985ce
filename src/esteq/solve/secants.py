"""Solve equations that jump, and give them a bread.

The pointwise derivative of a jumping ψ misses a density term. The derivative of the smoothed mean has it,
and is estimated by secants along ±(n^0.3 / 2) times the columns of a square root of the covariance.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.engine.system import Block, System
from esteq.solve.course import Course, Stalled
from esteq.solve.jumps import Jump, find_jump, mixture, rows_at
from esteq.solve.root import Root
from esteq.solve.sweeps import by_cuts, exact_crossing, near_crossing

_INNER = 0.05

_DISCRETE = """\
psi jumps in the parameters, and many rows jump together, as they do for a quantile of counts or of coarsely \
rounded data, or for a lasso penalty at zero. The estimate stands, but it has no normal limit and so no \
valid standard error.
Estimate something smooth instead, such as the share at or below a fixed value:
    def psi(y, share):
        return (y <= 3) - share
or spread the ties first: y + rng.uniform(-0.5, 0.5, len(y))."""

_UNSETTLED = """\
psi jumps in the parameters, and too few rows lie near the estimate for the density there to be estimated. \
The estimate stands, but it has no reliable standard error. Use more data or a less extreme quantile, or smooth \
the jump:
    def psi(y, q):
        return 0.5 - scipy.special.ndtr((q - y) / bandwidth)"""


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


class Secants:
    """A search on one system. `steps` are the half-steps of the secants, as columns in its directions."""

    def __init__(self, system: System, beta: Array, course: Course, steps: Array | None = None) -> None:
        self.system, self.course, self.width = system, course, half_width(system)
        self._move_to(beta)
        if not np.isfinite(self.meat).all():
            raise Stalled("not finite", beta)
        self._scaled = steps is not None
        if steps is None:  # for a regression, these move the fitted values in orthogonal ways
            steps = np.linalg.inv(square_root(self.meat)).T
            if self.varies.all() and np.linalg.cond(steps * self.spread[:, None]) > 1e4:
                self.system, steps = system.projected(steps.T, steps, precise=True), np.eye(system.k)
                self._move_to(beta)
                if not np.linalg.cond(self.meat) < 1e6:  # an equation is the others' rounding error
                    raise Stalled("singular", beta)
        self.basis, self.steps = self.system.directions, steps
        self.exact: Array | None = None  # marks the equations that do not jump

    def _move_to(self, beta: Array) -> None:
        self.beta = beta
        self.total, _, self.meat, _ = self.system.sums(beta, meat=True)
        self.spread = np.sqrt(self.meat.diagonal())
        # An equation without data, once solved, is the same speck of rounding in every row.
        speck = (abs(self.total) > 0.999 * self.spread * self.system.nobs**0.5) & (self.spread < 1e-9)
        self.varies = (self.spread > 0) & ~speck
        self._whitening = np.linalg.inv(
            square_root(np.nan_to_num(self.meat[np.ix_(self.varies, self.varies)]))
        )

    def _total(self, step: Array) -> Array:
        return self.system.total(self.beta + self.basis @ step)

    def _change(self, step: Array) -> Array:
        return (self._total(-step) - self._total(step)) / 2

    def _size(self, sums: Array) -> float:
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
            size = self._size(change) / self.width if np.isfinite(change).all() else np.inf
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
                factor *= (
                    np.clip(1.5 / size, 2, 100)
                    if 0 < size < 1
                    else 100
                    if size < 1
                    else 1 / min(2 * size, 100)
                )
            factor = max(factor, least)
        if found is None:
            raise Stalled("singular", self.beta)
        return found

    def _adopt(self, changes: Array, steps: Array, width: Array | float) -> None:
        """Take the bread of these secants, and aim the next ones by the covariance that it gives."""
        try:
            bread = np.linalg.solve(steps.T, changes.T).T
            if self.exact is not None:
                bread[self.exact] = self._pointwise[self.exact]
            inverse = np.linalg.inv(bread)
        except np.linalg.LinAlgError:
            raise Stalled("singular", self.beta) from None
        se = np.sqrt(abs((inverse @ self.meat * inverse).sum(axis=1)))
        if not np.isfinite(se).all():
            raise Stalled("singular", self.beta)
        self.bread, self.inverse, self.se = bread, inverse, se
        stand_in = 1e-2 * abs(bread) @ (se + 1e-4 * self.system.magnitude(self.beta) + 1e-8 * (se == 0))
        self._root_meat = square_root(self.meat + np.diag(np.where(self.varies, 0, stand_in**2)))
        self.steps = inverse @ self._root_meat * width

    def _half_widths(self) -> Array:
        """One for each orthogonalised equation: narrower where few rows carry it, as in a small group."""

        def fourth_powers(block: Block) -> Array:
            powers = np.square(np.square(block.scores[:, varies] @ whitening.T))
            return powers.sum(axis=0) if block.freq is None else block.freq @ powers

        varies, whitening, rows = self.varies, self._whitening, np.full(len(self.total), np.inf)
        rows[varies] = 16 / self.system.reduce(self.beta, fourth_powers)
        return half_width(self.system, rows)

    def measure(self) -> None:
        """A first bread, from steps that are each scaled until they span about the right change."""
        self._widths = self._half_widths()
        self.width = float(self._widths.min())
        changes, steps, factor = np.empty_like(self.steps), self.steps.copy(), 1.0
        for place in range(len(steps)):
            # The first is scaled closely, so that nothing after it depends on the units of the data.
            more, changes[:, place] = self._sized(factor * steps[:, place], closely=not self._scaled)
            steps[:, place] *= factor * more
            factor, self._scaled = factor if place else more, True
        moves = (self.basis @ steps)[self.basis.any(axis=1)]
        if (
            not np.linalg.cond(moves / abs(moves).max(axis=1, keepdims=True)) < 1e11
        ):  # only rounding answers to one
            raise Stalled("singular", self.beta)
        self._spans = steps
        self._adopt(changes, steps, self._widths)

    def _sweep(self) -> None:
        """Zero each orthogonalised equation in turn, along its own direction, until all are small."""
        for _ in range(60):
            whitening = np.linalg.inv(square_root(self.meat))
            if not abs(whitening @ self.total).max() > self.width / 4:
                return
            beta = self.beta
            for row in whitening:
                step = self.basis @ row * self.spread.max() * 1e-3
                found = near_crossing(lambda b, row=row: row @ self.system.total(b), beta, step)  # type: ignore[misc]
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
            self._close_in()
        if not self.changes_sign(0.1):
            raise Stalled("no progress", self.beta)

    def _close_in(self) -> None:
        """Newton's steps while they gain, then short ones that rattle around the root, and their mean."""
        self.measure()
        for turn in range(self.course.max_iter or 30):
            if self._size(self.total) < 0.5:
                break
            if turn % 4 == 3:
                self.measure()
            self._move_to(self._line_search())
            self.course.visit(self.beta)
        beta, total, points = self.beta, self.total, []
        for turn in range(40):
            beta = self.course.inside(beta + self.basis @ self.inverse @ total / (1.5 + turn / 4))
            total = self.system.total(beta)
            points.append(beta)
            if self._size(total) < 0.01:
                break
        else:
            beta = np.mean(points[20:], axis=0)
        self._move_to(beta)
        if (
            self.system.k <= 6 and self.system.size <= 20_000
        ):  # with more rows, the corner is that near already
            corner = self.course.inside(
                by_cuts(self.system, beta, self.steps, np.sign(self.bread.diagonal()))
            )
            shift = np.linalg.lstsq(self.basis @ self.steps, corner - beta)[0]
            if np.linalg.norm(shift) < 0.3 and self._size(self.system.total(corner)) < 1:
                self._move_to(corner)
        self.measure()

    def changes_sign(self, within: float) -> bool:
        """Whether each equation takes both signs within this share of the secants' steps."""
        if (
            self._size(self.total) <= within
            and (abs(self.inverse @ self.total) <= 2 * within * self.se).all()
        ):
            return True
        totals = [self._total(sign * within * step) for step in self._spans.T for sign in (-1, 1)]
        totals += [self.system.total(self.beta * (1 + sign * 1e-12)) for sign in (-1, 1)]
        slack = within * self.spread
        return bool(((np.min(totals, axis=0) <= slack) & (np.max(totals, axis=0) >= -slack)).all())

    def reach(self, turn: int = 0) -> Array:
        """A move of every parameter, about as long as a secant's."""
        return self.basis @ self.steps @ mixture(len(self.steps), turn)

    def jumps(self) -> list[Jump]:
        found: list[Jump] = []
        smooth = np.ones(len(self.total), bool)
        while smooth.any() and (jump := find_jump(self.system, self.beta, self.reach(len(found)), smooth)):
            found.append(jump)
            smooth &= ~jump.equations
        return found

    def root(self, jumps: list[Jump]) -> Root:
        """The root at the present point, with a smoothed bread for the equations that jump."""
        smooth = ~np.logical_or.reduce([jump.equations for jump in jumps])
        if smooth.any():
            self.exact, self._pointwise = smooth, -self.system.jacobian(self.beta)
        tiny = 1e-7 * self.reach()
        here = Jump(~smooth, self.beta - tiny, self.beta + tiny)
        withheld = _DISCRETE if any(map(self._is_atom, [here, *jumps])) else None
        if withheld is None and not self._settle():
            withheld = _UNSETTLED
        steps = max(len(self.course.history) - 1, 0)
        root = Root(
            self.system, self.beta, self.course.names, self.total, self.bread, self.inverse, self.meat, steps
        )
        return replace(root, smoothed=True, withheld=withheld)

    def _is_atom(self, jump: Jump) -> bool:
        """Whether many rows jump at once, by a large part of what a secant spans."""
        if self._size(self.system.total(jump.after) - self.system.total(jump.before)) < 0.6 * self.width:
            return False

        def gaps(rows: System) -> Array:
            return abs(rows_at(rows, jump.after) - rows_at(rows, jump.before))[:, jump.equations]

        def count(rows: System) -> float:
            together = (gaps(rows) > 0.01 * largest).any(axis=1)
            counted = slice(None) if rows.kept is None else rows.kept
            return together.sum() if rows.freq is None else rows.freq[counted][together].sum()

        largest = np.max(self.system.each(lambda rows: [gaps(rows).max(axis=0)]), axis=0)
        return bool(self.system.each(count) > 2 * len(self.total) + 1)

    def _settle(self) -> bool:
        """Iterate the secants and the covariance together, with narrower ones if the data are too few.

        The breads of several rounds, each turned another way, are averaged. The innermost part of each secant
        counts half, because a root draws rows to the jump that would otherwise lie only near it.
        """
        identity, start, width = np.eye(self.system.k), self.bread, self._widths
        while width.max() > 0.45:
            with suppress(Stalled, np.linalg.LinAlgError):
                self._adopt(start, identity, width)
                breads: list[Array] = []
                for turn in range(8):
                    before, steps = self.se, self.steps @ _rotation(len(identity), turn)
                    changes = [(self._change(step) - self._change(_INNER * step) / 2) for step in steps.T]
                    breads.append(np.linalg.solve((1 - _INNER / 2) * steps.T, changes).T)
                    self._adopt(np.mean(breads[len(breads) // 3 :], axis=0), identity, width)
                    if turn and np.allclose(self.se, before, rtol=0.02 if turn < 4 else 0.08, atol=0):
                        return True
            width = width / 2
        self._adopt(start, identity, self.width)
        return False


@lru_cache(maxsize=64)
def _rotation(size: int, turn: int) -> Array:
    return np.linalg.qr(np.random.default_rng(turn).standard_normal((size, size)))[0]
