"""Newton's method, damped by Deuflhard's (2004) natural monotonicity test, which no choice of units affects.

A step s = A⁻¹Σψ(β) is accepted if the step that the same A gives from the new point is shorter than s.

Each step starts from a full `Linearization`. If it closes in, `quasi_newton` carries it on more cheaply, and the
test is put to the whole `Leap`. So most fits are linearized twice: at the start and at the root. With many rows,
the first is on a pilot sample.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.lower.reuse import Reuse
from esteq.linalg.tolerances import EPS
from esteq.solve.linearization import Linearization, is_maximum, moved
from esteq.solve.loop import MAX_STEPS, NEAR, Search, SolverFailure, Step, iterate
from esteq.solve.quasi_newton import CLOSING_IN, Evaluation, Leap, QuasiNewton
from esteq.system.system import Sums, System

# In standard deviations of one observation. The bread at the last point is then right to about nine digits.
_TOLERANCE = 1e-9
_TOLERANCE_AFTER_PILOT = 1e-8  # where each digit costs a long pass; the estimates still gain the last step
_LAST_DIGITS = 8 * EPS  # relative; no step can change a parameter by much less

# A step that cancels all but this share of a parameter goes to zero exactly. A root at zero with an error of
# zero, as for a proportion without events, would otherwise be approached for ever.
_CANCELLATION = 1e-8

_SAME_MOVE = 0.3  # the share by which successive steps along a tail of ψ may differ

# The rows of a pilot, in all and for each parameter: the fewest that will do, and ample ones.
_FEWEST_ROWS, _FEWEST_ROWS_EACH = 1000, 25
_AMPLE_ROWS, _AMPLE_ROWS_EACH = 4000, 600
_CHEAP_FRACTION = 8  # with under an eighth of the rows, all its steps cost about one pass
_GROWTH = 0.7  # the power of the rows as which it grows in huge data
_LEAST_SAVING = 4  # all the rows must be so many times as many
# Below so many rows × parameters its calls cost more than its arithmetic saves, but never above so many rows.
_PILOT_ENTRIES, _PILOT_ALWAYS = 40_000, 16_000
_PILOT_TOLERANCE = 0.1  # of the pilot's standard errors; its root is further than that from the true one
_PILOT_EVIDENCE = 5.0  # standard errors; a pilot's step that is shorter may be its own sampling error


class Solution(NamedTuple):
    """Where Newton's method stopped, and the point before, from which `verify` can see how ψ responds."""

    last: Linearization
    previous: Evaluation | None = None


class _Rules(NamedTuple):
    """When a run stops."""

    tolerance: float  # in standard errors
    max_steps: int
    definite: bool
    stop_drift: bool


def newton(
    system: System,
    start: Array,
    search: Search,
    *,
    max_steps: int = MAX_STEPS,
    definite: bool = False,
    stop_drift: bool = False,
) -> Solution:
    """The point where Newton's steps become negligible.

    With `definite`, it fails unless they go uphill. With `stop_drift`, it fails as soon as they keep making the
    same move outward, as they do under separation.
    """
    rules = _Rules(_TOLERANCE * system.nobs**0.5, search.max_iter or max_steps, definite, stop_drift)
    if system.route.linear and search.bounds is None:
        return _Newton(system, search, rules).solve_linear(start)
    if search.max_iter is None and (pilot := pilot_of(system)) is not None:
        with suppress(SolverFailure):  # a pilot may lack a rare category, which costs time alone
            near, rough = _pilot_fit(pilot, start, Search(bounds=search.bounds), rules)
            return _Newton(system, search, rules).run_from_pilot(near, rough)
    return _Newton(system, search, rules).run(start)


def pilot_of(system: System) -> System | None:
    """A sample of the rows that is large enough to stand for them, if searching it first would save time."""
    n, k = system.size, system.k
    if system.route.linear:
        return None
    # Its bread must be accurate, since that sets how fast the steps on all the rows close in.
    accurate = max(_AMPLE_ROWS, _AMPLE_ROWS_EACH * k)
    size = max(_FEWEST_ROWS, _FEWEST_ROWS_EACH * k, min(accurate, n // _CHEAP_FRACTION), int(n**_GROWTH))
    return system.pilot(size, above=max(_LEAST_SAVING * size, min(_PILOT_ENTRIES // k, _PILOT_ALWAYS)))


def _pilot_fit(pilot: System, start: Array, search: Search, rules: _Rules) -> tuple[Array, Linearization]:
    """A start for all the rows, and the pilot's linearization there.

    The user's start is kept unless the pilot shows that it is no root, lest noise lead away from the one meant.
    """
    with Reuse():
        first = Linearization(pilot, start)
        if (abs(first.step) <= _PILOT_EVIDENCE * first.se).all():
            return start, first
        method = _Newton(first.system, search, rules._replace(tolerance=_PILOT_TOLERANCE))
        last = method.run(start, first.sums).last
    return search.inside(last.beta + moved(last.system, last.step)), last


def to_zero_exactly(beta: Array, move: Array) -> Array:
    """`move`, made to end at zero for the parameters that it all but cancels."""
    return np.where(abs(beta + move) <= _CANCELLATION * abs(beta), -beta, move)


def _is_drifting(moves: list[Array], beta: Array) -> bool:
    if len(moves) < 3:
        return False
    before, last = moves[-2:]
    return bool(last.dot(beta) > 0 and np.linalg.norm(last - before) < _SAME_MOVE * np.linalg.norm(last))


class _Newton:
    """One run of the method: the three functions that `iterate` takes, and what they share."""

    def __init__(self, system: System, search: Search, rules: _Rules) -> None:
        self.system, self.search, self.rules = system, search, rules
        self.steps_left = rules.max_steps  # which counts those inside leaps too
        # Where reaching the rows costs more than a Jacobian, each pass computes all that may be needed.
        self.passes_are_dear = system.data.cost(0) > system.size * system.k
        self.constant: Sums | None = None  # holds the Jacobian of linear equations
        self.pilot: System | None = None  # for the curvature, where that may save a dear pass
        self.known: Sums | None = None  # the sums at the next point to be evaluated
        self.previous: Evaluation | None = None
        self.moves: list[Array] = []  # of Newton's steps so far

        # Of the step that is being tried:
        self.here: Linearization
        self.leap: Leap | None = None  # where it leads, if it has been carried on
        self.is_near = False  # whether it is within `NEAR`, or within rounding
        self.is_doubtful = False  # whether it may well be refused, so that Σψ is all that is worth computing

    def run(self, start: Array, sums: Sums | None = None) -> Solution:
        self.known = sums
        iterate(self.evaluate, self.propose, self.accept, start, self.search, tolerance=0)
        return Solution(self.here, self.previous)

    def solve_linear(self, start: Array) -> Solution:
        """Linear equations take one solve. The loop then only confirms it, or refines it."""
        first = Linearization(self.system, start, self.system.sums(start, jacobian=True))
        self.system, self.constant = first.system, first.sums
        self.search.visit(start)
        return self.run(start + to_zero_exactly(start, moved(first.system, first.step)))

    def run_from_pilot(self, start: Array, pilot: Linearization) -> Solution:
        """Take the first steps with a pilot's bread, scaled up to all the rows."""
        if pilot.system.precise:  # its basis is its own
            return self.run(start)
        if self.passes_are_dear:
            self.pilot = pilot.system
        else:
            self.rules = self.rules._replace(tolerance=_TOLERANCE_AFTER_PILOT * self.system.nobs**0.5)
            share = pilot.system.size / self.system.size
            method = QuasiNewton(self.system, share * pilot.bread.inverse, share**0.5 * pilot.unit)
            # With very many rows the tolerance is over `NEAR`, and `verify` would then need a second Jacobian.
            leap = method.run(start, self.search, min(self.rules.tolerance, NEAR / 2), self.steps_left)
            if leap is not None and not self.system.crosses_pole(start, leap.end):
                self._record(leap)
                start = leap.end
        return self.run(start)

    def evaluate(self, beta: Array) -> Evaluation:
        sums, self.known = self.known, None
        if sums is None:
            is_trial = self.is_doubtful and not self.passes_are_dear
            sums = self.system.sums(beta) if is_trial else self._all_sums(beta)
        return Evaluation(beta, sums)

    def _all_sums(self, beta: Array) -> Sums:
        if self.constant is None:
            return self.system.sums(beta, jacobian=True, meat=True)
        return self.system.sums(beta, meat=True)._replace(jacobian=self.constant.jacobian)

    def propose(self, point: Evaluation) -> Step:
        """Newton's step, with a length of zero once it is negligible."""
        beta, sums = point
        here = self.here = Linearization(
            self.system, beta, self._all_sums(beta) if sums.meat is None else sums
        )
        if here.system is not self.system:  # it has been preconditioned
            self.system, self.constant = here.system, self.constant and here.sums
        if self.rules.definite and not is_maximum(self.system, here.bread.matrix):
            raise SolverFailure("indefinite", beta)
        if here.is_within(self.rules.tolerance, _LAST_DIGITS * here.magnitude):
            return Step(here.step, 0.0)
        was_near, self.is_near = self.is_near, here.is_within(NEAR, here.rounding[1])
        if was_near and self.is_near:  # the steps are those of rounding
            return Step(here.step, 0.0)
        if self.steps_left <= 0:
            raise SolverFailure("out of steps", beta)

        move = to_zero_exactly(beta, moved(self.system, here.step))
        self.moves.append(move)
        if self.rules.stop_drift and _is_drifting(self.moves, beta):
            raise SolverFailure("drifting", beta)
        self.leap, self.is_doubtful = None, False
        if self.is_near:  # with this length, the loop stops if the step gains nothing
            return Step(move, NEAR)
        whole = move
        if self.pilot is not None and not self.system.precise:
            whole = moved(self.system, self._curved(self.pilot))
        elif not (self.passes_are_dear or self.system.route.linear) and self.steps_left > 1:
            method = QuasiNewton(self.system, here.bread.inverse, here.unit, here.step)
            start = self.search.inside(beta + move)
            self.leap = method.run(start, self.search, self.rules.tolerance, self.steps_left - 1)
            if self.leap is None:  # the step itself is judged, by the sums that are now known there
                self.known = method.first
            whole = move if self.leap is None else self.leap.end - beta
        return Step(whole, max(here.distance, 2 * NEAR), shortened=lambda fraction: fraction * move)

    def _curved(self, pilot: System) -> Array:
        """Chebyshev's second-order step, with the curvature that a pilot shows. It saves about one pass."""
        here, beta = self.here, self.here.beta
        total, jacobian, *_ = pilot.sums(beta, jacobian=True)
        remainder = pilot.total(beta + moved(pilot, here.step)) - total - jacobian @ here.step
        correction = here.bread.solve(remainder) * (self.system.size / pilot.size)
        return here.step + correction if here.length(correction) < CLOSING_IN * here.distance else here.step

    def accept(self, point: Evaluation, step: Step, trial: Evaluation, fraction: float) -> bool:
        """The natural monotonicity test."""
        here, leap, self.leap, self.is_doubtful = self.here, self.leap, None, True
        remainder = here.length(here.bread.solve(trial.sums.total))
        # A step must remove a quarter of what it promises to.
        if not remainder <= (CLOSING_IN if self.is_near else 1 - fraction / 4) * here.distance:
            return False
        if self.system.crosses_pole(point.beta, trial.beta):
            return False
        self.previous, self.steps_left = point, self.steps_left - 1
        if leap is not None:
            self._record(leap)
        return True

    def _record(self, leap: Leap) -> None:
        for beta in leap.path:
            self.search.visit(beta)
        self.previous, self.steps_left = leap.previous or self.previous, self.steps_left - len(leap.path)
