"""Cheap steps toward a root that is already near. They need no standard errors, and no line search.

Only A⁻¹ is renewed from one step to the next: exactly if the Jacobian is cheap, and otherwise by Broyden's (1965)
update, which needs Σψ alone. The steps go on only while each does much better than the one before.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.solve.linearization import length, moved
from esteq.solve.loop import Search, SolverFailure, Step, iterate
from esteq.system.system import Sums, System

CLOSING_IN = 0.5  # a step closes in if it leaves under this share of itself to go

_CHEAP_ENTRIES = 40_000  # rows × parameters, below which a Jacobian costs little more than the call for it
_SHRINKING = 0.9  # steps that keep more of their length are following a tail of ψ, and not nearing a root
_BEST_BROYDEN_RATE = 0.03  # no more is expected of Broyden's next step, however good the last
_MARGIN = 10  # Newton's method doubles the digits, so one more is cheap, and saves stopping a step too soon


class Evaluation(NamedTuple):
    """The sums at one point."""

    beta: Array
    sums: Sums


class Leap(NamedTuple):
    """Where some steps have led."""

    end: Array
    path: list[Array]  # the points before it
    previous: Evaluation | None  # the last of those at which the sums are known


def has_cheap_jacobian(system: System) -> bool:
    return system.route.name == "factored" and system.size * system.k <= _CHEAP_ENTRIES


class QuasiNewton:
    """Steps from a first A⁻¹, measured in multiples of `unit`. If a `step` has led to the start, it is judged too."""

    def __init__(self, system: System, inverse: Array, unit: Array, step: Array | None = None) -> None:
        self.system, self.inverse, self.unit, self.step = system, inverse, unit, step
        self.length = np.inf if step is None else length(step, unit)
        self.is_exact = has_cheap_jacobian(system)
        self.first: Sums | None = None  # at the start
        self.reached: list[Evaluation] = []  # the points at which a step has closed in

    def run(self, start: Array, search: Search, tolerance: float, max_steps: int) -> Leap | None:
        """The point at which the next step is expected to be within `tolerance`, or else the last good one."""
        inside = Search(bounds=search.bounds)
        try:
            point, step = iterate(
                self.evaluate, self.propose, None, start, inside, tolerance=tolerance, max_steps=max_steps
            )
        except SolverFailure:
            if not self.reached:
                return None
            end = self.reached.pop().beta
        else:
            end = search.inside(point.beta + step.move)
        return Leap(end, [point.beta for point in self.reached], self.reached[-1] if self.reached else None)

    def evaluate(self, beta: Array) -> Evaluation:
        sums = self.system.sums(beta, jacobian=self.is_exact)
        self.first = self.first or sums
        return Evaluation(beta, sums)

    def propose(self, point: Evaluation) -> Step:
        """The next step, with the length that is expected of the one after it."""
        total, before = point.sums.total, self.length
        remainder = self.inverse.dot(total)
        if not length(remainder, self.unit) < CLOSING_IN * before:
            raise SolverFailure("no progress", point.beta)
        self.reached.append(point)
        if self.is_exact:
            self.inverse = np.linalg.inv(-point.sums.jacobian)
        elif self.step is not None:
            self.inverse = _broyden(self.inverse, self.step, remainder, self.unit)
        self.step = self.inverse.dot(total)
        self.length = length(self.step, self.unit)
        if not self.length < _SHRINKING * before:
            raise SolverFailure("no progress", point.beta)
        rate = self.length / before if before < np.inf else 1.0
        rate = _MARGIN * rate**2 if self.is_exact else max(rate, _BEST_BROYDEN_RATE)
        return Step(moved(self.system, self.step), rate * self.length)


def _broyden(inverse: Array, step: Array, remainder: Array, unit: Array) -> Array:
    """A⁻¹ after the least change to A that fits the last step, by the Sherman–Morrison formula."""
    weighted = step / unit**2
    return inverse + np.outer(remainder / weighted.dot(step - remainder), weighted.dot(inverse))
