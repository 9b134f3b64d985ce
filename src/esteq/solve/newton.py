"""Newton's method, damped by Deuflhard's (2004) natural monotonicity test, which no choice of units affects.

A step s = A⁻¹Σψ(β) is accepted if the step that the same A gives from the new point is shorter than s.

The system is linearized in full, with its standard errors, at the start, after any poor step, and at the end.
While steps close in quickly, only A⁻¹ is renewed: exactly if the Jacobian is cheap, and otherwise by Broyden's
(1965) update, which needs Σψ alone. With many rows, the start and the first A come from a pilot sample.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.lower.reuse import Reuse
from esteq.linalg.tolerances import EPS
from esteq.solve.linearization import Linearization, is_maximum, moved
from esteq.solve.loop import MAX_STEPS, NEAR, Search, SolverFailure, Step, crosses_pole, iterate
from esteq.system.system import Sums, System

# In standard deviations of one observation. The bread at the last point is then right to about nine digits.
_TOLERANCE = 1e-9
# Where each step has an exact Jacobian and doubles the digits, two more cost a fifth of a step on average.
_TOLERANCE_FOR_CHEAP_STEPS = 1e-11

_CHEAP_ENTRIES = 40_000  # rows × parameters, below which a Jacobian costs little more than the call for it
_CLOSING_IN = 0.5  # steps close in while each is under this share of the one before
_BEST_BROYDEN_RATE = 0.03  # no more is expected of Broyden's next step, however good the last
_ROUGH_MIN_FRACTION = 1e-3  # a rough Jacobian is blamed for a line search that gets this short

# A step that cancels all but this share of a parameter goes to zero exactly. A root at zero with an error of
# zero, as for a proportion without events, would otherwise be approached for ever.
_CANCELLATION = 1e-8

_PILOT_TOLERANCE = 0.3  # of the pilot's standard errors; its root is further than that from the true one
_PILOT_TOLERANCE_FOR_DEAR_PASSES = 0.03
_PILOT_EVIDENCE = 5.0  # standard errors; a pilot's step that is shorter may be its own sampling error


class Evaluation(NamedTuple):
    """The sums at one point."""

    beta: Array
    sums: Sums


class Solution(NamedTuple):
    """Where Newton's method stopped, and the point before, from which `verify` can see how ψ responds."""

    last: Linearization
    previous: Evaluation | None = None


def to_zero_exactly(beta: Array, move: Array) -> Array:
    """`move`, made to end at zero for the parameters that it all but cancels."""
    return np.where(abs(beta + move) <= _CANCELLATION * abs(beta), -beta, move)


def _has_cheap_jacobian(system: System) -> bool:
    return system.route.name == "factored" and system.size * system.k <= _CHEAP_ENTRIES


def pilot_of(system: System) -> System | None:
    """A sample of the rows that is large enough to stand for them, if searching it first would save time."""
    n, k = system.size, system.k
    size = max(1000, 25 * k, min(max(4000, 600 * k), n // 8), int(n**0.7))
    return system.pilot(size, above=max(4 * size, int(_CHEAP_ENTRIES / max(k, 2.5))))


def newton(
    system: System, start: Array, search: Search, *, definite: bool = False, max_steps: int = MAX_STEPS
) -> Solution:
    """The point where Newton's steps become negligible. With `definite`, it fails unless they go uphill."""
    tolerance = _TOLERANCE * system.nobs**0.5
    if system.route.linear:
        return _Newton(system, search, tolerance, definite).run_linear(start)
    if _has_cheap_jacobian(system) and not system.data.pass_cost:
        tolerance = _TOLERANCE_FOR_CHEAP_STEPS * system.nobs**0.5
    if search.max_iter is None and (pilot := pilot_of(system)) is not None:
        with suppress(SolverFailure):  # a pilot may lack a rare category, which costs time alone
            near, guess = _pilot_fit(system, pilot, start, search, definite, max_steps)
            return _Newton(system, search, tolerance, definite).run_from(guess, near, max_steps)
    return _Newton(system, search, tolerance, definite).run(start, max_steps)


def _pilot_fit(
    system: System, pilot: System, start: Array, search: Search, definite: bool, max_steps: int
) -> tuple[Array, Linearization]:
    """A start for all the rows, and the pilot's linearization there.

    The user's start is kept unless the pilot shows that it is no root, lest noise lead away from the one meant.
    """
    tolerance = _PILOT_TOLERANCE_FOR_DEAR_PASSES if system.data.pass_cost else _PILOT_TOLERANCE
    with Reuse():
        first = Linearization(pilot, start, pilot.sums(start, jacobian=True, meat=True, rough=True))
        if (abs(first.step) <= _PILOT_EVIDENCE * first.se).all():
            return start, first
        method = _Newton(pilot, Search(search.names, search.bounds), tolerance, definite)
        last = method.run(start, max_steps, first.sums if first.system is pilot else None).last
    return search.inside(last.beta + moved(last.system, last.step)), last


class _Newton:
    """One run of the method: the three functions that `iterate` takes, and what they share."""

    def __init__(self, system: System, search: Search, tolerance: float, definite: bool) -> None:
        self.system, self.search, self.tolerance, self.definite = system, search, tolerance, definite
        route = system.route
        self.passes_are_dear = system.data.pass_cost > 1  # then each pass computes all that may be needed
        self.broyden = not (_has_cheap_jacobian(system) or route.linear or self.passes_are_dear)
        self.rough = not route.exact  # whether one-sided differences still serve
        self.linear_sums: Sums | None = None  # holds the Jacobian of linear equations, which never changes
        self.known: Evaluation | None = None  # sums that need not be computed again

        self.full: Linearization  # the latest, whose standard errors measure every step
        self.inverse: Array  # A⁻¹ as last renewed
        self.step: Array | None = None  # the latest, in the system's directions
        self.length = np.inf  # of that step
        self.rate = 1.0  # the share of its length that the next step is expected to have
        self.closing_in = False  # whether the last step did well enough for a quick one to follow
        self.was_near = False  # whether the last full step was within `NEAR`, or within rounding
        self.previous: Evaluation | None = None
        self.pilot: System | None = None  # for the curvature, where that may save a dear pass

    def run(self, start: Array, max_steps: int, sums: Sums | None = None) -> Solution:
        if sums is not None:
            self.known = Evaluation(start, sums)
        # The tolerance is applied in `_full_step`, so that the loop ends only at a full linearization.
        iterate(
            self.evaluate, self.propose, self.accept, start, self.search, tolerance=0, max_steps=max_steps
        )
        return Solution(self.full, self.previous)

    def run_linear(self, start: Array) -> Solution:
        """Linear equations take one solve. The loop then only confirms it, or refines it."""
        if self.search.bounds is not None:
            return self.run(start, MAX_STEPS)
        first = Linearization(self.system, start, self.system.sums(start, jacobian=True))
        self.system, self.linear_sums = first.system, first.sums
        self.search.visit(start)
        return self.run(start + self._move(start, first.step), MAX_STEPS)

    def run_from(self, pilot: Linearization, start: Array, max_steps: int) -> Solution:
        """Take the first steps with a pilot's bread, scaled up to all the rows."""
        if self.passes_are_dear and not pilot.system.precise:
            self.pilot = pilot.system
        if self.broyden and not pilot.system.precise:
            share = pilot.system.size / self.system.size
            pilot.unit = pilot.unit * share**0.5
            self.full, self.inverse, self.closing_in = pilot, pilot.bread.inverse * share, True
        return self.run(start, max_steps)

    def evaluate(self, beta: Array) -> Evaluation:
        """Σψ, and in the same pass whatever the next proposal is likely to need."""
        if self.known is not None and self.known.beta is beta:
            return self.known
        is_first = self.step is None and not self.closing_in
        is_last = self.length * self.rate <= self.tolerance
        if is_first or is_last or self.passes_are_dear or self.linear_sums:
            return Evaluation(beta, self._all_sums(beta, rough=self.rough and not is_last))
        return Evaluation(beta, self.system.sums(beta, jacobian=not self.broyden))

    def _all_sums(self, beta: Array, *, rough: bool) -> Sums:
        if self.linear_sums is None:
            return self.system.sums(beta, jacobian=True, meat=True, rough=rough)
        sums = self.system.sums(beta, meat=True)
        return Sums(sums.total, self.linear_sums.jacobian, sums.meat, self.linear_sums.error)

    def propose(self, point: Evaluation) -> Step:
        if self.closing_in and point.sums.meat is None and (step := self._quick_step(point)):
            return step
        return self._full_step(point)

    def _quick_step(self, point: Evaluation) -> Step | None:
        """A step from a renewed A⁻¹ alone, or None if it is time for a full linearization."""
        if self.broyden:
            self._update_inverse(point.sums.total)
        else:
            try:
                self.inverse = -np.linalg.inv(point.sums.jacobian)
            except np.linalg.LinAlgError:
                return None
        step = self.inverse.dot(point.sums.total)
        length = self.full.length(step)
        if not self.tolerance < length < self.length:
            self.rough &= length > self.tolerance
            return None
        rate = length / self.length if self.step is not None else 1.0
        self.rate = max(rate, _BEST_BROYDEN_RATE) if self.broyden else rate * rate / 10
        self.step, self.length, self.closing_in = step, length, False
        return Step(moved(self.system, step), length, min_fraction=1.0)

    def _update_inverse(self, total: Array) -> None:
        """Broyden's least change to A that fits the last step, by the Sherman–Morrison formula."""
        if self.step is not None:
            following, weighted = self.inverse.dot(total), self.step / self.full.unit**2
            change = np.outer(following / weighted.dot(self.step - following), weighted.dot(self.inverse))
            self.inverse = self.inverse + change

    def _full_step(self, point: Evaluation) -> Step:
        """Newton's step, with a length of zero once it is negligible."""
        beta, sums = point
        is_retry = self.step is not None and self.full.beta is beta
        self.rough &= not is_retry
        if sums.meat is None or is_retry:
            if sums.jacobian is None or is_retry:
                sums = self._all_sums(beta, rough=self.rough)
            else:
                sums = sums._replace(meat=self.system.sums(beta, meat=True).meat)
        full = Linearization(self.system, beta, sums)
        if full.system is not self.system:  # it has been preconditioned
            self.system = full.system
            self.linear_sums = self.linear_sums and full.sums
        if self.definite and not is_maximum(self.system, full.bread.matrix):
            raise SolverFailure("indefinite", beta)
        self.full, self.inverse, self.step, self.length = full, full.bread.inverse, full.step, full.distance
        self.rate, self.closing_in = min(1.0, full.distance / self.system.nobs**0.5), False

        arrived = full.is_within(self.tolerance, 8 * EPS * full.magnitude)
        near = arrived or full.is_within(max(NEAR, self.tolerance), full.rounding[1])
        is_rough = not self.system.route.exact and full.sums.error is None
        if near and is_rough and not is_retry:
            return self._full_step(point)
        # Twice near, the steps are those of rounding. Once near, the loop stops if the step gains nothing.
        if arrived or (near and self.was_near):
            return Step(full.step, 0.0)
        self.was_near = near
        length = NEAR if near else max(full.distance, 2 * NEAR)
        step = full.step if near else self._curved(beta, full.step)
        return Step(self._move(beta, step), length, min_fraction=_ROUGH_MIN_FRACTION if is_rough else 0)

    def _curved(self, beta: Array, step: Array) -> Array:
        """Chebyshev's second-order correction to Newton's step, with the curvature that the pilot shows."""
        if (pilot := self.pilot) is None or self.system.precise:
            return step
        total, jacobian, *_ = pilot.sums(beta, jacobian=True)
        remainder = pilot.total(beta + moved(pilot, step)) - total - jacobian @ step
        correction = self.inverse @ remainder * (self.system.size / pilot.size)
        return step + correction if self.full.length(correction) < _CLOSING_IN * self.length else step

    def _move(self, beta: Array, step: Array) -> Array:
        return to_zero_exactly(beta, moved(self.system, step))

    def accept(self, point: Evaluation, step: Step, trial: Evaluation, fraction: float) -> bool:
        """The natural monotonicity test."""
        left = self.full.length(self.inverse.dot(trial.sums.total))
        if not left <= (_CLOSING_IN if self.was_near else 1 - fraction / 4) * self.length:
            self.rate = 1.0
            return False
        if crosses_pole(self.system, point.beta, trial.beta):
            return False
        self.closing_in = fraction == 1 and left < _CLOSING_IN * self.length and not self.was_near
        self.previous = point
        return True
