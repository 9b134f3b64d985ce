"""Solve equations that jump, and give them a bread.

The pointwise derivative of a jumping ψ misses a density term. The derivative of the smoothed mean has it,
and is estimated by secants along ±(n^0.3 / 2) times the columns of a square root of the covariance.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from esteq._types import Array
from esteq.engine.system import System
from esteq.solve.course import Course, Stalled
from esteq.solve.jumps import Jump, find_jump, mixture, rows_at
from esteq.solve.root import Root

_DISCRETE = """\
psi jumps in the parameters, and many rows jump together, as they do for a quantile of counts or of coarsely \
rounded data. The estimate stands, but it has no normal limit and so no valid standard error.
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


def half_width(system: System) -> float:
    """How far a secant reaches on each side, in standard errors."""
    return max(system.nobs**0.3 / 2, 1.0)


def square_root(covariance: Array) -> Array:
    """A Cholesky factor, also of a covariance that is singular because some equations have no data."""
    scale = np.sqrt(abs(covariance.diagonal()))
    scale = np.where(scale > 0, scale, 1.0)
    correlation = covariance / scale / scale[:, None]
    for ridge in (1e-12, 1e-8, 1e-4, 1.0):
        try:
            return scale[:, None] * np.linalg.cholesky(correlation + ridge * np.eye(len(scale)))
        except np.linalg.LinAlgError:
            continue
    return np.diag(scale)


class Secants:
    """A search on one system. `steps` are the half-steps of the secants, as columns in its directions."""

    def __init__(self, system: System, beta: Array, course: Course, steps: Array | None = None) -> None:
        self.system, self.course = system, course
        self.basis = system.directions
        self.width = half_width(system)
        self._move_to(beta)
        if not np.isfinite(self.meat).all():
            raise Stalled("not finite", beta)
        if steps is None:  # for a regression, these move the fitted values in orthogonal ways
            steps = np.linalg.inv(square_root(self.meat)).T
        self.steps = steps
        self.exact: Array | None = None  # marks the equations that do not jump

    def _move_to(self, beta: Array) -> None:
        self.beta = beta
        self.total, _, self.meat, _ = self.system.sums(beta, meat=True)
        self.spread = np.sqrt(self.meat.diagonal())
        self.varies = self.spread > 0
        if self.system.nobs > 1:  # an equation without data, once solved, is rounding in every row
            self.varies &= (abs(self.total) < 0.999 * self.spread * self.system.nobs**0.5) | (self.spread > 1e-9)

    def _total(self, step: Array) -> Array:
        return self.system.total(self.beta + self.basis @ step)

    def _change(self, step: Array) -> Array:
        return (self._total(-step) - self._total(step)) / 2

    def _size(self, sums: Array) -> float:
        return float(np.max(abs(sums[self.varies]) / self.spread[self.varies], initial=0))

    def _sized(self, step: Array, target: float) -> tuple[float, Array]:
        """The multiple of a step that changes some equation by about `target` of its spread, and the change."""
        factor, low, high, found = 1.0, 0.0, np.inf, None
        for _ in range(60):
            change = self._change(factor * step)
            size = self._size(change) if np.isfinite(change).all() else np.inf
            if size == 0 and change.any():
                return factor, change
            if 0 < size < np.inf and (found is None or size >= target / 2):
                found = factor, change
            if target / 2 <= size <= 2 * target or high < 1.5 * low or not 1e-30 < factor < 1e30:
                break
            low, high = (factor, high) if size < target else (low, factor)
            factor *= np.clip(target / size, 1e-2, 1e2) if size else 1e2
            if not low < factor < high or (low > 0 and high < np.inf):
                factor = (low * high) ** 0.5
        if found is None:
            raise Stalled("singular", self.beta)
        return found

    def _bread(self, target: float | None) -> Array:
        """The secant bread. With `target`, each step is first scaled to change an equation by that much."""
        changes = np.empty_like(self.steps)
        factor = 1.0
        for place in range(len(changes)):
            if target is None:
                changes[:, place] = self._change(self.steps[:, place])
            else:
                more, changes[:, place] = self._sized(factor * self.steps[:, place], target)
                factor *= more
                self.steps[:, place] *= factor
        bread = np.linalg.solve(self.steps.T, changes.T).T
        if self.exact is not None:
            bread[self.exact] = self._pointwise[self.exact]
        return bread

    def _adopt(self, bread: Array, width: float) -> None:
        """Take a bread, and aim the next secants by the covariance that it gives."""
        try:
            inverse = np.linalg.inv(bread)
        except np.linalg.LinAlgError:
            raise Stalled("singular", self.beta) from None
        self.se = np.sqrt(abs((inverse @ self.meat * inverse).sum(axis=1)))
        if not np.isfinite(self.se).all():
            raise Stalled("singular", self.beta)
        self.bread, self.inverse = bread, inverse
        stand_in = 1e-2 * abs(bread) @ (self.se + 1e-4 * self.system.magnitude(self.beta) + 1e-8 * (self.se == 0))
        self._root_meat = square_root(self.meat + np.diag(np.where(self.varies, 0, stand_in**2)))
        self.steps = width * inverse @ self._root_meat

    def measure(self, rounds: int = 1) -> None:
        for _ in range(rounds):
            width = max(self.width, self._size(self.total) / 2)
            try:
                self._adopt(self._bread(width), width)
            except np.linalg.LinAlgError:
                raise Stalled("singular", self.beta) from None

    def _standardised(self, total: Array) -> Array:
        return np.linalg.solve(self._root_meat, total)

    def _line_search(self) -> Array:
        """The point along Newton's step where the sums cross those at its start."""
        step, start = self.inverse @ self.total, self._standardised(self.total)
        low, high, fraction = 0.0, np.inf, 1.0
        for _ in range(40):
            left = start @ self._standardised(self._total(fraction * step)) / (start @ start)
            if abs(left) < 0.2 or high - low < 1e-3 * high:
                break
            low, high = (fraction, high) if left > 0 else (low, fraction)
            fraction = 2 * low if high == np.inf else (low + high) / 2
        return self.course.inside(self.beta + self.basis @ (fraction * step))

    def solve(self) -> None:
        """Move to where every equation changes sign."""
        best, nearest, idle, remeasure = self.beta, np.inf, 0, 2
        for _ in range(self.course.max_iter or 100):
            if remeasure or self._size(self.total) > self.width / 2:
                self.measure()
                remeasure = max(remeasure - 1, 0)
            distance = float(np.linalg.norm(self._standardised(self.total)))
            close = distance < self.width
            if distance < nearest:
                best, nearest, idle = self.beta, distance, idle * (distance > 0.9 * nearest)
            idle += 1
            if distance < 1e-3 or idle > (6 if close else 25) or (close and len(self.total) == 1):
                break
            self._move_to(self._line_search())
            self.course.visit(self.beta)
        self._move_to(best)
        if len(self.total) == 1:
            self._move_to(self._crossing())
        if not self.changes_sign(0.05):
            raise Stalled("no progress", self.beta)

    def _crossing(self) -> Array:
        """The very point where a single equation changes sign; the middle, if it is zero on an interval."""
        direction, sign = self.basis[:, 0], np.sign(self.bread[0, 0])
        slack = 1e-11 * self.spread[0]

        def edge(level: float) -> Array:
            def above(beta: Array) -> bool:
                return bool(sign * self.system.total(beta)[0] > level)

            side = 1 if above(self.beta) else -1
            near, far = self.beta, self.beta + side * direction * (abs(self.steps[0, 0]) / 16)
            for _ in range(60):
                if above(far) != (side > 0):
                    break
                near, far = far, 2 * far - self.beta
            else:
                return self.beta
            for _ in range(80):
                middle = (near + far) / 2
                if (middle == near).all() or (middle == far).all():
                    break
                near, far = (middle, far) if above(middle) == (side > 0) else (near, middle)
            return far if side > 0 else near

        first = edge(slack)
        middle = (first + edge(-slack)) / 2 if abs(self.system.total(first)[0]) <= slack else first
        return self.course.inside(middle)

    def changes_sign(self, within: float) -> bool:
        """Whether each equation takes both signs within this share of the secants' steps."""
        if (abs(self.inverse @ self.total) <= within * self.se).all():
            return True
        totals = [self._total(sign * within * step) for step in self.steps.T for sign in (-1, 1)]
        return bool(((np.min(totals, axis=0) <= 0) & (np.max(totals, axis=0) >= 0)).all())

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
        root = Root(self.system, self.beta, self.course.names, self.total, self.bread, self.inverse, self.meat, steps)
        return replace(root, smoothed=True, withheld=withheld)

    def _is_atom(self, jump: Jump) -> bool:
        """Whether many rows jump at once, by a large part of what a secant spans."""
        if self._size(self.system.total(jump.after) - self.system.total(jump.before)) < 0.6 * self.width:
            return False
        gaps = abs(rows_at(self.system, jump.after) - rows_at(self.system, jump.before))[:, jump.equations]
        together = (gaps > 0.01 * gaps.max(axis=0)).any(axis=1)
        freq, kept = self.system.freq, self.system.kept
        counts = np.ones(len(together)) if freq is None else freq[slice(None) if kept is None else kept]
        return bool(counts[together].sum() > 2 * len(self.total) + 1)

    def _settle(self) -> bool:
        """Iterate the secants and the covariance together. A step function cycles, so breads are averaged."""
        start = self.bread
        for width in (self.width, self.width / 2):
            try:
                self._adopt(start, width)
                breads: list[Array] = []
                for _ in range(12):
                    before, latest = self.se, self._bread(None)
                    breads.append(latest)
                    self._adopt(np.mean(breads[len(breads) // 2 :], axis=0), width)
                    if len(breads) > 1 and np.allclose(self.se, before, rtol=0.01, atol=0):
                        return True
                if np.allclose(self.se, before, rtol=0.06, atol=0):
                    return True
            except (Stalled, np.linalg.LinAlgError):
                continue
        self._adopt(start, self.width)
        return False
