"""Newton's method on the bordered system: in the effects alone, or in β and the effects together."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.effects.levels import AllSeparated, sweep, without_faded_rows, without_fading_rows
from esteq.effects.state import State, Totals
from esteq.linalg.cross_table import TOLERANCE, ByLevel
from esteq.linalg.graph_solver import Unsolved
from esteq.linalg.tolerances import ROUNDING, SINGULAR_CONDITION
from esteq.solve.loop import NEAR, Search, SolverFailure, Step, iterate

# Lengths are in standard deviations of one observation.
ARRIVED = 1e-9
_SAFE = 0.01  # a step that leaves sums this small is accepted, since small levels do not show in them
_SLOW = 0.5  # the share of a step's length above which the next is no longer closing in
_ROUGHEST = 1e-3  # the tolerance of the linear solves far from the root (Dembo, Eisenstat and Steihaug, 1982)
_STEPS = 15  # in a round, after which the levels are solved one by one again
_ROUNDS = 8


class _Point(NamedTuple):
    beta: Array  # β and all the effects, end to end
    state: State


def solved(state: State, basis: tuple[Array, Array] | None = None, *, cold: bool = False) -> State:
    """The state where the effects' equations hold, with U and V. Raises `SolverFailure` if there is none.

    With a `basis` (left, right), β moves along `right` to solve the equations `left` as well. A `cold` start
    is one that may be far from the root.
    """
    linear = state.equations.route.linear
    try:
        for attempt in range(1 if linear else _ROUNDS):
            if (cold or attempt) and not linear:
                state = sweep(state)
            method = _Newton(state, basis)
            try:
                state = method.run()
                if linear or (fewer := without_faded_rows(state)) is None:
                    return state
                return solved(fewer, basis)
            except SolverFailure as failure:
                state = method.state
                if failure.reason == "not finite":
                    break
                state = without_fading_rows(state, state.effects_step()) or state
    except AllSeparated:
        raise SolverFailure("degenerate", state.beta) from None
    except FloatingPointError:
        raise SolverFailure("not finite", state.beta) from None
    except Unsolved:
        raise SolverFailure("singular", state.beta) from None
    raise SolverFailure("no progress", state.beta)


class _Newton:
    """One run of the method: the three functions that `iterate` takes."""

    def __init__(self, state: State, basis: tuple[Array, Array] | None) -> None:
        self.state, self.basis, self.linear = state, basis, state.equations.route.linear
        self.ends = np.cumsum([len(state.beta), *map(len, state.alphas)])[:-1]
        self.start = np.concatenate([state.beta, *state.alphas])
        self.length = np.inf

    def run(self) -> State:
        search = _Forgetful()
        point, _ = iterate(
            self.evaluate, self.propose, self.accept, self.start, search, tolerance=ARRIVED, max_steps=_STEPS
        )
        state = point.state
        flat = zip(state.totals.levels, state.bread.table.diagonals, state.totals.sizes, strict=True)
        if any((abs(total[slope == 0]) > ROUNDING * size).any() for total, slope, size in flat):
            raise SolverFailure("singular", state.beta)  # a level has no slope to follow to its root
        if state.bread.tolerance > TOLERANCE:
            state.effects_step()
        return state

    def evaluate(self, vector: Array) -> _Point:
        beta, *alphas = np.split(vector, self.ends)
        return _Point(vector, self.state if vector is self.start else self.state.moved(beta.copy(), alphas))

    def propose(self, point: _Point) -> Step:
        state = self.state = point.state
        bread, before = state.bread, self.length
        self.imbalance = state.imbalance(state.totals)
        tolerance = TOLERANCE if self.linear else float(np.clip(self.imbalance / 100, TOLERANCE, _ROUGHEST))
        if tolerance < ARRIVED:
            tolerance = TOLERANCE
        step = state.effects_step(tolerance, 10 * TOLERANCE if self.linear else ROUNDING)
        self.inverse = self._inverse(state)
        self.unit = abs(self.inverse) @ np.sqrt(state.totals.squares * state.support.data.nobs)
        self.unit += NEAR * abs(state.beta) + 1e-150
        move = self.inverse @ bread.partialled(state.totals)
        steps: ByLevel = [own - U @ move for own, U in zip(step, bread.U, strict=True)]
        lengths = [abs(own).max() / unit for own, unit in zip(steps, state.units, strict=True)]
        self.length, self.size = np.max([*lengths, *abs(move) / self.unit]), self._size(state.totals)
        if self.length > _SLOW * before and self.size < _SAFE**2:
            if self.length > NEAR:  # some effects may be running off
                raise SolverFailure("no progress", state.beta)
            return Step(move, 0.0)  # the steps are those of rounding
        return Step(np.concatenate([move, *steps]), self.length)

    def _inverse(self, state: State) -> Array:
        """What takes the partialled sums to β's step. It leaves alone what the effects absorb."""
        bread = state.bread
        if self.basis is None:
            return np.zeros(bread.corner.shape)
        left, right = self.basis
        rows, columns = abs(left) @ bread.sizes[0], bread.sizes[1] @ abs(right)
        left, right = left / np.where(rows > 0, rows, 1)[:, None], right / np.where(columns > 0, columns, 1)
        U, values, V = np.linalg.svd(left @ bread.schur @ right)
        kept = (
            values
            > max(1 / SINGULAR_CONDITION, 10 * bread.table.error) * abs(left @ bread.corner @ right).max()
        )
        return right @ (V[kept].T / values[kept]) @ U[:, kept].T @ left

    def _size(self, totals: Totals) -> float:
        """How far some sums are from zero, by the bread at the last point."""
        step = self.inverse @ self.state.bread.partialled(totals) / self.unit
        return float(np.hypot(self.state.imbalance(totals), np.linalg.norm(step)))

    def accept(self, point: _Point, step: Step, trial: _Point, fraction: float) -> bool:
        try:
            trial.state.bread  # noqa: B018 (the next step will need it, and it comes in the same pass)
        except FloatingPointError:
            return False
        return self._size(trial.state.totals) <= max((1 - fraction / 4) * self.size, _SAFE)


class _Forgetful(Search):
    """Keeps no history, since each point has a number for every level."""

    def visit(self, beta: Array) -> None:
        pass
