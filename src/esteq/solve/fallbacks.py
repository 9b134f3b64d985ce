"""Slower methods, for starts from which Newton's fails. They return a better start, which Newton's then refines."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from esteq._types import Array
from esteq.linalg.blocks import BlockTriangular
from esteq.linalg.bread import is_symmetric
from esteq.linalg.matrices import or_one
from esteq.linalg.tolerances import TINY
from esteq.solve.linearization import moved
from esteq.solve.loop import Search, SolverFailure, Step, approach
from esteq.solve.quasi_newton import Evaluation
from esteq.system.system import System

_HANDOVER = 1e-6  # standard errors of the sums, from where Newton's method takes over
_MAX_SURPRISE = 0.8  # the share of Σψ by which a time step may miss its linear prediction
_FIRST_DAMPING = 1e-2  # of the bread's diagonal, so that the first step is nearly Newton's
_FAST_EASING, _SLOW_EASING = 5, 1.5  # what divides it after a step that was well predicted, or just enough
_LEAST_DAMPING = 1e-14  # above zero, so that a refused step can still raise it
_MANY_STEPS, _FEW_STEPS = 300, 60
_ROWS_FOR_MANY_STEPS = 5000  # with more rows, a pilot sample takes the many

_NEAREST, _FURTHEST = 1e-10, 1e15  # the distances that a scan covers, since the parameter's scale is unknown
_FINE_SCAN, _COARSE_SCAN, _ROWS_FOR_FINE_SCAN = 600, 60, 50_000  # points on each side; each takes a pass
_MAX_CROSSINGS = 10  # each costs a run of Newton's method

GENERIC = 0.05  # a relative move to a point where nothing is zero by accident
# Relative moves: an ordinary one that is no round number, and huge ones that leave any flat stretch.
_SPARSITY_MOVES = (0.37, 1e12, -1e12)


class PseudoTransient:
    """Pseudo-transient continuation (Kelley and Keyes, 1998): implicit Euler steps of dβ/dt = ±Σψ.

    Each equation pushes its own parameter, with the given sign. A step solves (A + λD)s = Σψ, where D is the
    diagonal of A, and becomes Newton's as the damping λ falls. For a score this climbs the likelihood, without
    knowing it and however the equations are scaled.
    """

    def __init__(self, system: System, signs: Array) -> None:
        self.system, self.signs = system, signs
        self.damping, self.diagonal = _FIRST_DAMPING, np.zeros(system.k)

    def run(self, start: Array, search: Search) -> Array:
        steps = _MANY_STEPS if self.system.size < _ROWS_FOR_MANY_STEPS else _FEW_STEPS
        return approach(
            self.evaluate, self.propose, self.accept, start, search, tolerance=_HANDOVER, max_steps=steps
        )

    def evaluate(self, beta: Array) -> Evaluation:
        return Evaluation(beta, self.system.sums(beta))

    def propose(self, point: Evaluation) -> Step:
        total, jacobian, meat, _ = self.system.sums(point.beta, jacobian=True, meat=True, rough=True)
        self.push, self.bread = self.signs * total, -self.signs[:, None] * jacobian
        if not np.isfinite(self.bread + meat).all():
            raise SolverFailure("not finite", point.beta)
        self.diagonal = np.maximum(self.diagonal / 2, abs(self.bread.diagonal()))
        self.units = np.sqrt(or_one(self.diagonal))
        scaled = self.bread / self.units / self.units[:, None]
        instability = max(0.0, -np.linalg.eigvals(scaled).real.min())  # which the damping must exceed
        damping = self.damping

        def shortened(fraction: float) -> Array:
            self.damping = damping if fraction == 1 else max(damping, instability / 4) / fraction**2
            shifted = scaled + (2 * instability + self.damping) * np.eye(len(total))
            return moved(self.system, np.linalg.solve(shifted, self.push / self.units) / self.units)

        length = np.max(abs(total) / (np.sqrt(meat.diagonal()) + TINY))
        return Step(shortened(1), length, shortened=shortened)

    def accept(self, point: Evaluation, step: Step, trial: Evaluation, fraction: float) -> bool:
        predicted = self.push - self.bread @ ((trial.beta - point.beta) @ self.system.directions)
        surprise = np.linalg.norm((self.signs * trial.sums.total - predicted) / self.units)
        allowed = _MAX_SURPRISE * np.linalg.norm(self.push / self.units)
        if not surprise < allowed or (trial.beta == point.beta).all():
            return False
        if self.system.crosses_pole(point.beta, trial.beta):
            return False
        self.damping = max(
            self.damping / (_FAST_EASING if surprise < allowed / 2 else _SLOW_EASING), _LEAST_DAMPING
        )
        return True


def likely_signs(jacobian: Array) -> list[Array]:
    """The signs with which the equations may push their parameters toward a root, the most likely first.

    Each usually opposes its own slope. But a symmetric Jacobian is that of a gradient, whose signs are all alike.
    """
    own = np.where(jacobian.diagonal() > 0, -1.0, 1.0)
    alike = np.full(len(own), -1.0 if own.sum() < 0 else 1.0)
    if (own == alike).all():
        return [alike, -alike]
    return [alike, own, -alike] if is_symmetric(jacobian) else [own, alike, -alike]


def sign_changes(system: System, beta: Array, search: Search) -> list[Array]:
    """The points where a single equation changes sign, from a scan of every scale on both sides."""
    from scipy.optimize import brentq

    def at(distance: float) -> Array:
        return search.inside(beta + distance * system.directions[:, 0])

    def total(distance: float) -> float:
        return float(system.total(at(distance))[0])

    reach = np.geomspace(
        _NEAREST, _FURTHEST, _FINE_SCAN if system.size < _ROWS_FOR_FINE_SCAN else _COARSE_SCAN
    )
    grid = np.concatenate([-reach[::-1], reach])
    signs = np.sign([total(distance) for distance in grid])
    grid, signs = grid[signs != 0], signs[signs != 0]
    found = []
    for place in np.flatnonzero(signs[1:] * signs[:-1] < 0)[:_MAX_CROSSINGS]:
        with suppress(ValueError):  # ψ is NaN in between
            found.append(at(brentq(total, grid[place], grid[place + 1], xtol=TINY, disp=False)))
    return [point for point in found if not system.crosses_pole(beta, point)]


def sparsity(system: System, beta: Array) -> Array:
    """Which equations (rows) change with which parameters (columns), by small moves and by huge ones."""
    directions, base = system.directions, system.nudged(beta, GENERIC)
    centre = system.total(base)
    changes = np.zeros((len(centre), directions.shape[1]), bool)
    for place, direction in enumerate(directions.T):
        for size in _SPARSITY_MOVES:
            total = system.total(base + size * (abs(base) @ abs(direction) or 1) * direction)
            changes[:, place] |= (total != centre) & ~(np.isnan(total) & np.isnan(centre))
            if changes[:, place].all():
                break
    return changes


def triangular_blocks(system: System, beta: Array) -> list[tuple[Array, Array]]:
    """The equations and the directions of each step of a stack, in an order in which they can be solved."""
    if system.k == 1:
        return [(np.arange(1), np.arange(1))]
    return [(np.sort(equations), own) for equations, own in BlockTriangular.of(sparsity(system, beta))]
