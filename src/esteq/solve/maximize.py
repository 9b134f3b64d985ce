"""Steps uphill, where ψ is the gradient of a known objective."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import or_one
from esteq.linalg.rank import triangular_root
from esteq.linalg.tolerances import ROUNDING, TINY
from esteq.solve.brackets import ellipsoid_method
from esteq.solve.gauss_newton import squares
from esteq.solve.linearization import moved
from esteq.solve.loop import MAX_STEPS, NEAR, Search, SolverFailure, Step, approach
from esteq.system.system import System

_POOR_GAIN = 0.05  # the share of the predicted gain that a step must deliver
_GOOD_GAIN = 0.7  # the share above which the next step is damped less
_FIRST_DAMPING = 1e-3  # of the scaled curvature, so that the first step is nearly Newton's
_LEAST_DAMPING = 1e-18  # above zero, so that a refused step can still raise it
_LEAST_SIZE = 1e-3  # of a parameter's start, added to its size so that relative steps can cross zero
_MANY_STEPS = 5000  # enough to follow a long curved valley
_ROWS_FOR_MANY_STEPS = 500  # with fewer, steps are cheap
_MAX_ELLIPSOID_PARAMETERS = 15  # the method takes 36k² passes over the rows
_ESCAPES = np.geomspace(1e-3, 1e2, 11)  # distances from a saddle, in units of each parameter's own curvature
_UNBOUNDED = 1e12  # an objective that has grown so many times over, and still curves upward, has no maximum


@dataclass(frozen=True, eq=False)
class Objective:
    """A function to maximise, whose gradient is Σψ: `sign` times the total of `values`.

    `values` is a system of one equation, or a plain function of the parameters.
    """

    values: System | Callable[[Array], float]
    sign: int = 1
    is_least_squares: bool = False  # each value is −r²/2
    _known: dict[bytes, float] = field(default_factory=dict)

    @property
    def squares(self) -> System | None:
        """The system of the values, where Gauss and Newton's JᵀJ can be had from it."""
        return self.values if self.is_least_squares and isinstance(self.values, System) else None

    def at(self, beta: Array) -> float:
        if (key := beta.tobytes()) not in self._known:
            value = self.values.total(beta)[0] if isinstance(self.values, System) else self.values(beta)
            self._known[key] = self.sign * float(value)
        return self._known[key]

    def level(self, beta: Array) -> float:
        """The value, for ranking points: minus infinity where it is not finite."""
        value = self.at(beta)
        return value if np.isfinite(value) else -np.inf

    def rose(self, start: Array, end: Array) -> bool:
        """Whether `end` is no lower than `start`, but for rounding."""
        top = self.at(end)
        return bool(np.isfinite(top)) and not top < self.at(start) - ROUNDING * abs(top)

    def on_pilot(self, size: int) -> Objective | None:
        values = self.values.pilot(size) if isinstance(self.values, System) else None
        return None if values is None else Objective(values, self.sign, self.is_least_squares)

    def highest(self) -> Array | None:
        """The best of the points at which it has been evaluated."""
        finite = [key for key, value in self._known.items() if np.isfinite(value)]
        return np.frombuffer(max(finite, key=self._known.__getitem__)).copy() if finite else None


def top_of_kink(system: System, objective: Objective, near: Array, search: Search) -> Array:
    """The maximum within about a standard error of `near`, where steps uphill have stalled on a ridge."""
    if system.k > _MAX_ELLIPSOID_PARAMETERS:
        return near
    bread = Bread(-system.jacobian(near))
    if not bread.is_definite:
        return near
    axes = triangular_root(bread.sandwich(system.sums(near, meat=True).meat))
    step = ellipsoid_method(lambda step: system.total(near + moved(system, step)), axes)
    return max(near, search.inside(near + moved(system, step)), key=objective.at)


def past_stationary_point(system: System, objective: Objective, search: Search) -> Array | None:
    """A point above the highest so far, if that is a saddle or an inflection: along its least downward curve."""
    top = objective.highest()
    if top is None or not np.isfinite(jacobian := system.jacobian(top)).all():
        return None
    unit = or_one(abs(jacobian.diagonal())) ** -0.5
    axis = moved(system, unit * np.linalg.eigh(unit * (jacobian + jacobian.T) * unit[:, None])[1][:, -1])
    best = max(
        (search.inside(top + side * far * axis) for far in _ESCAPES for side in (1, -1)), key=objective.level
    )
    return None if objective.rose(best, top) else best


class _Value(NamedTuple):
    beta: Array
    objective: float


class LevenbergMarquardt:
    """Steps (|H| + λD²)s = Σψ, where |H| is minus the Hessian with its eigenvalues made positive (Moré, 1978).

    D holds each parameter back in proportion to its curvature or, if `relative`, to one over its size. For least
    squares, JᵀJ takes the place of |H|. The result is a start for Newton's method.
    """

    def __init__(self, system: System, objective: Objective, search: Search, *, relative: bool) -> None:
        self.system, self.objective, self.search, self.relative = system, objective, search, relative
        self.damping, self.scale = _FIRST_DAMPING, np.zeros(system.k)

    def run(self, start: Array) -> Array:
        level, size = self.objective.at(start), self.system.magnitude(start)
        self.ceiling = level + _UNBOUNDED * abs(level or np.inf)
        self.least_size = _LEAST_SIZE * or_one(size)
        steps = _MANY_STEPS if self.system.size < _ROWS_FOR_MANY_STEPS else MAX_STEPS
        return approach(
            self.evaluate, self.propose, self.accept, start, self.search, tolerance=NEAR, max_steps=steps
        )

    def evaluate(self, beta: Array) -> _Value:
        return _Value(beta, self.objective.at(beta))

    def propose(self, point: _Value) -> Step:
        system, beta = self.system, point.beta
        values = self.objective.squares
        self.gradient, jacobian, meat, _ = system.sums(beta, jacobian=values is None, meat=True, rough=True)
        self.curvature = (
            -(jacobian + jacobian.T) / 2 if values is None else squares(system, values, beta).curvature
        )
        if not np.isfinite(self.curvature + meat).all():
            raise SolverFailure("not finite", beta)
        self.scale = np.maximum(self.scale / 2, np.sqrt(abs(self.curvature.diagonal())))
        if self.relative:
            size = system.magnitude(beta) + self.least_size
            self.scale = (self.scale * size).max() / size
        scaling = np.diag(1 / or_one(self.scale))[:, self.search.unblocked(system, beta, self.gradient)]
        curvatures, vectors = np.linalg.eigh(scaling.T @ self.curvature @ scaling)
        axes, damping = scaling @ vectors, self.damping
        slopes, spreads = self.gradient @ axes, np.sqrt(abs((meat @ axes * axes).sum(axis=0)))
        if point.objective > self.ceiling and curvatures.min(initial=0) < 0:
            raise SolverFailure("indefinite", beta)

        def shortened(fraction: float) -> Array:
            self.damping = damping * 3 ** -np.log2(fraction)  # trebled at each refusal
            return moved(system, axes @ (slopes / (abs(curvatures) + self.damping)))

        return Step(shortened(1), np.max(abs(slopes) / (spreads + TINY), initial=0), shortened=shortened)

    def accept(self, point: _Value, step: Step, trial: _Value, fraction: float) -> bool:
        move = (trial.beta - point.beta) @ self.system.directions
        predicted = move @ (self.gradient - self.curvature @ move / 2)
        gain = trial.objective - point.objective
        if not 0 < _POOR_GAIN * predicted < gain < np.inf or self.system.crosses_pole(point.beta, trial.beta):
            return False
        if gain > _GOOD_GAIN * predicted:
            self.damping = max(self.damping / 4, _LEAST_DAMPING)
        return True
