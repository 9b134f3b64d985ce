"""Slower methods, for starts from which Newton's fails. They return a better start, which Newton's then refines."""

from __future__ import annotations

from contextlib import suppress
from graphlib import TopologicalSorter

import numpy as np

from esteq._types import Array
from esteq.solve.linearization import moved
from esteq.solve.loop import TINIEST, Search, SolverFailure, Step, crosses_pole, iterate
from esteq.solve.newton import Evaluation
from esteq.system.system import System

_HANDOVER = 1e-6  # standard errors of the sums, from where Newton's method takes over
_MAX_SURPRISE = 0.8  # the share of Σψ by which a time step may miss its linear prediction
_FIRST_DAMPING = 1e-2  # of the bread's diagonal, so that the first step is nearly Newton's
_LEAST_DAMPING = 1e-14  # above zero, so that a refused step can still raise it

_NEAREST, _FURTHEST = 1e-10, 1e15  # the distances that a scan covers, since the parameter's scale is unknown
_MAX_CROSSINGS = 10  # each costs a run of Newton's method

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
        steps = 300 if self.system.size < 5000 else 60
        try:
            point, _ = iterate(
                self.evaluate, self.propose, self.accept, start, search, tolerance=_HANDOVER, max_steps=steps
            )
        except SolverFailure as failure:  # Newton's method may still finish from there
            return failure.at
        return point.beta

    def evaluate(self, beta: Array) -> Evaluation:
        return Evaluation(beta, self.system.sums(beta))

    def propose(self, point: Evaluation) -> Step:
        total, jacobian, meat, _ = self.system.sums(point.beta, jacobian=True, meat=True, rough=True)
        self.push, self.bread = self.signs * total, -self.signs[:, None] * jacobian
        if not np.isfinite(self.bread + meat).all():
            raise SolverFailure("not finite", point.beta)
        self.diagonal = np.maximum(self.diagonal / 2, abs(self.bread.diagonal()))
        self.units = np.sqrt(np.where(self.diagonal > 0, self.diagonal, 1.0))
        scaled = self.bread / self.units / self.units[:, None]
        instability = max(0.0, -np.linalg.eigvals(scaled).real.min())  # which the damping must exceed
        damping = self.damping

        def shortened(fraction: float) -> Array:
            self.damping = damping if fraction == 1 else max(damping, instability / 4) / fraction**2
            shifted = scaled + (2 * instability + self.damping) * np.eye(len(total))
            return moved(self.system, np.linalg.solve(shifted, self.push / self.units) / self.units)

        length = np.max(abs(total) / (np.sqrt(meat.diagonal()) + TINIEST))
        return Step(shortened(1), length, shortened=shortened)

    def accept(self, point: Evaluation, step: Step, trial: Evaluation, fraction: float) -> bool:
        predicted = self.push - self.bread @ ((trial.beta - point.beta) @ self.system.directions)
        surprise = np.linalg.norm((self.signs * trial.sums.total - predicted) / self.units)
        allowed = _MAX_SURPRISE * np.linalg.norm(self.push / self.units)
        if not surprise < allowed or (trial.beta == point.beta).all():
            return False
        if crosses_pole(self.system, point.beta, trial.beta):
            return False
        self.damping = max(self.damping / (5 if surprise < allowed / 2 else 1.5), _LEAST_DAMPING)
        return True


def sign_changes(system: System, beta: Array, search: Search) -> list[Array]:
    """The points where a single equation changes sign, from a scan of every scale on both sides."""
    from scipy.optimize import brentq

    def at(distance: float) -> Array:
        return search.inside(beta + distance * system.directions[:, 0])

    def total(distance: float) -> float:
        return float(system.total(at(distance))[0])

    reach = np.geomspace(_NEAREST, _FURTHEST, 600 if system.nobs < 50_000 else 60)
    grid = np.concatenate([-reach[::-1], reach])
    signs = np.sign([total(distance) for distance in grid])
    grid, signs = grid[signs != 0], signs[signs != 0]
    found = []
    for place in np.flatnonzero(signs[1:] * signs[:-1] < 0)[:_MAX_CROSSINGS]:
        with suppress(ValueError):  # ψ is NaN in between
            found.append(at(brentq(total, grid[place], grid[place + 1], xtol=TINIEST, disp=False)))
    return [point for point in found if not crosses_pole(system, beta, point)]


def sparsity(system: System, beta: Array) -> Array:
    """Which equations (rows) change with which parameters (columns), by small moves and by huge ones."""
    directions, base = system.directions, system.nudged(beta, 0.05)
    centre = system.total(base)
    changes = np.zeros((len(centre), directions.shape[1]), bool)
    for place, direction in enumerate(directions.T):
        for size in _SPARSITY_MOVES:
            total = system.total(base + size * (abs(base) @ abs(direction) or 1) * direction)
            changes[:, place] |= (total != centre) & ~(np.isnan(total) & np.isnan(centre))
            if changes[:, place].all():
                break
    return changes


def triangular_blocks(pattern: Array) -> list[tuple[Array, Array]]:
    """The block-triangular form of a sparsity pattern (Dulmage and Mendelsohn, 1958).

    It lists the equations and the parameters of each block, in an order in which each needs only those before it.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components, maximum_bipartite_matching

    equation_of = maximum_bipartite_matching(csr_array(pattern), perm_type="row")
    if (equation_of < 0).any():
        return [(np.arange(len(pattern)), np.arange(len(pattern)))]
    needs = pattern[equation_of]
    count, block_of = connected_components(csr_array(needs), connection="strong")
    graph = {
        block: set(block_of[needs[block_of == block].any(axis=0)].tolist()) - {block}
        for block in range(count)
    }
    blocks = (np.flatnonzero(block_of == block) for block in TopologicalSorter(graph).static_order())
    return [(np.sort(equation_of[parameters]), parameters) for parameters in blocks]
