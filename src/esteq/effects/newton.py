"""Newton's method on the bordered system: in the effects alone, or in β and the effects together."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.effects.bread import Totals
from esteq.effects.levels import sweep
from esteq.effects.orthogonal import orthogonalised
from esteq.effects.separation import AllSeparated, without_faded_rows, without_fading_rows
from esteq.effects.state import State
from esteq.linalg.cross_table import TOLERANCE
from esteq.linalg.graph_solver import Unsolved
from esteq.linalg.matrices import or_one
from esteq.linalg.rank import SVD
from esteq.linalg.tolerances import ROUNDING, SINGULAR, TINY
from esteq.solve.loop import NEAR, Search, SolverFailure, Step, iterate

# Lengths are in standard deviations of one observation.
ARRIVED = 1e-9
_SAFE = 0.01  # a step that leaves sums this small is accepted, since small levels do not show in them
_SLOW = 0.5  # the share of a step's length above which the next is no longer closing in
_STEPS = 15  # in a round, after which the levels are solved one by one again
_ROUNDS = 8
# Far from the root, a linear solve need only be this share of the imbalance (Dembo, Eisenstat and Steihaug, 1982).
_FORCING, _ROUGHEST = 0.01, 1e-3

Directions = tuple[Array, Array]  # combinations of β's equations as rows, and directions of β as columns


def solved(state: State, free: Directions | None = None, *, cold: bool = False) -> State:
    """The state where the effects' equations hold, with U and V. Raises `SolverFailure` if there is none.

    β moves along the `free` directions, to solve those equations as well. A `cold` start may be far from the root.
    """
    try:
        if not cold:
            return _in_rounds(state, free)
        state = orthogonalised(state)
        if state.equations.route.linear:
            return _in_rounds(state, free)
        state = _in_rounds(sweep(state), free)
        again = orthogonalised(state)  # the rows have other weights at the root
        return state if again is state else _in_rounds(again, free)
    except AllSeparated:
        raise SolverFailure("degenerate", state.beta) from None
    except FloatingPointError:
        raise SolverFailure("not finite", state.beta) from None
    except Unsolved:
        raise SolverFailure("singular", state.beta) from None


def _in_rounds(state: State, free: Directions | None) -> State:
    """Newton's method, begun again whenever it fails or finds separated rows."""
    if state.equations.route.linear:
        return _Newton(state, free).run()
    for _ in range(_ROUNDS):
        method = _Newton(state, free)
        try:
            state = method.run()
        except SolverFailure as failure:
            if failure.reason == "not finite":
                break
            state = sweep(without_fading_rows(method.state) or method.state)
        else:
            fewer = without_faded_rows(state)
            return state if fewer is None else _in_rounds(fewer, free)
    raise SolverFailure("no progress", state.beta)


class _Point(NamedTuple):
    beta: Array  # β and all the effects, end to end
    state: State


class _Forgetful(Search):
    """Keeps no history, since each point has a number for every level."""

    def visit(self, beta: Array) -> None:
        pass


class _Newton:
    """One run of the method: the three functions that `iterate` takes. `state` is where the last step began."""

    def __init__(self, state: State, free: Directions | None) -> None:
        self.state, self._free, self._linear = state, free, state.equations.route.linear
        self._start = np.concatenate([state.beta, *state.alphas])
        self._ends = np.cumsum([len(state.beta), *map(len, state.alphas)])[:-1]
        self._length = np.inf

    def run(self) -> State:
        methods = self.evaluate, self.propose, self.accept
        state = iterate(*methods, self._start, _Forgetful(), tolerance=ARRIVED, max_steps=_STEPS)[0].state
        factors = zip(state.totals.levels, state.bread.table.diagonals, state.totals.sizes, strict=True)
        if any((abs(total[slope == 0]) > ROUNDING * size).any() for total, slope, size in factors):
            raise SolverFailure("singular", state.beta)  # a level has no slope to follow to its root
        if state.bread.tolerance > TOLERANCE:
            state.effects_step()
        return state

    def evaluate(self, vector: Array) -> _Point:
        if vector is self._start:
            return _Point(vector, self.state)
        beta, *alphas = np.split(vector, self._ends)
        return _Point(vector, self.state.moved(beta.copy(), alphas))

    def propose(self, point: _Point) -> Step:
        state = self.state = point.state
        bread, before = state.bread, self._length
        if self._linear:  # the first step leaves the error of its solve, which is not worth another
            steps = state.effects_step(TOLERANCE, 10 * TOLERANCE)
        else:
            tolerance = min(_FORCING * state.imbalance(state.totals), _ROUGHEST)
            steps = state.effects_step(tolerance if tolerance >= ARRIVED else TOLERANCE)
        self._inverse = self._schur_inverse()
        self._unit = abs(self._inverse) @ np.sqrt(state.totals.squares * state.data.nobs)
        self._unit += NEAR * abs(state.beta) + TINY
        move = self._inverse @ bread.partialled(state.totals)
        steps = [step - U @ move for step, U in zip(steps, bread.U, strict=True)]
        lengths = [abs(step).max() / unit for step, unit in zip(steps, state.units, strict=True)]
        self._length, self._size = np.max([*lengths, *abs(move) / self._unit]), self._distance(state.totals)
        if self._length > _SLOW * before and self._size < _SAFE**2:
            if self._length > NEAR:  # some effects may be running off
                raise SolverFailure("no progress", state.beta)
            return Step(move, 0.0)  # the steps are those of rounding
        return Step(np.concatenate([move, *steps]), self._length)

    def accept(self, point: _Point, step: Step, trial: _Point, fraction: float) -> bool:
        try:
            trial.state.bread  # noqa: B018 (the next step will need it, and it comes in the same pass)
        except FloatingPointError:
            return False
        return self._distance(trial.state.totals) <= max((1 - fraction / 4) * self._size, _SAFE)

    def _schur_inverse(self) -> Array:
        """What takes the partialled sums to β's step. It leaves alone what the effects absorb."""
        bread = self.state.bread
        if self._free is None or not len(bread.corner):
            return np.zeros(bread.corner.shape)
        left, right = self._free
        rows, columns = or_one(abs(left) @ bread.sizes[0]), or_one(bread.sizes[1] @ abs(right))
        whole = abs(left @ bread.corner @ right / rows[:, None] / columns).max()
        floor = max(SINGULAR, 10 * bread.table.error) * whole
        return right @ SVD(left @ bread.schur @ right, rows, columns, tolerance=0, floor=floor).inverse @ left

    def _distance(self, totals: Totals) -> float:
        """How far some sums are from zero, by the bread at the last point."""
        step = self._inverse @ self.state.bread.partialled(totals) / self._unit
        return float(np.hypot(self.state.imbalance(totals), np.linalg.norm(step)))
