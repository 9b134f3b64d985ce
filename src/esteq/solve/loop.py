"""The one loop that steps toward a root or an optimum.

    point = evaluate(start)
    repeat:
        step = propose(point)                     Newton's, Broyden's, Gauss–Newton's, a secant's...
        stop if the step is negligible
        halve it until accept(point, step, trial, fraction), where trial = evaluate(beta + fraction * step)
        point = trial

Bisection and the ellipsoid method, which keep a bracket and take no steps, are in `brackets`.

The loop proves nothing: `verify` decides whether the point where it stops is a root.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from esteq._types import Array
from esteq.linalg.tolerances import ROUNDING
from esteq.system.system import System

TOLERANCE = 1e-8  # standard errors; far below any digit that is reported
NEAR = 1e-5  # standard errors; if a step this short gains nothing, rounding is the reason
MAX_STEPS = 200

_SHORTEST = 1e-14  # the fraction of a step at which the line search gives up
_ARMIJO = 0.05  # the share of the gain that the slope promises which a step must deliver

Reason = Literal[
    "not finite",
    "singular",
    "inexact",
    "indefinite",
    "degenerate",
    "not a maximum",
    "drifting",
    "no progress",
    "out of steps",
]


class SolverFailure(Exception):
    """One method could go no further than `at`. Another may yet succeed."""

    def __init__(self, reason: Reason, at: Array) -> None:
        self.reason, self.at = reason, at


@contextmanager
def singular_as_failure(at: Array) -> Iterator[None]:
    """A matrix that cannot be factorised ends the method that met it, and not the search."""
    try:
        yield
    except np.linalg.LinAlgError:
        raise SolverFailure("singular", at) from None


@dataclass(eq=False)
class Search:
    """The options of a search, and its history. `max_iter` limits the steps of each method that is tried."""

    names: tuple[str, ...] = ()
    bounds: tuple[Array, Array] | None = None
    max_iter: int | None = None
    nuisance: Array | None = None  # marks the parameters that may be undetermined, where the user can say so
    history: list[Array] = field(default_factory=list)
    advance: Callable[[int], None] = lambda steps: None  # moves the progress bar

    @property
    def has_nuisances(self) -> bool:
        return self.nuisance is not None and bool(self.nuisance.any())

    def inside(self, beta: Array) -> Array:
        return beta if self.bounds is None else np.clip(beta, *self.bounds)

    def unblocked(self, system: System, beta: Array, push: Array) -> Array:
        """Marks the system's directions in which no bound stops a move with the sign of `push`."""
        if self.bounds is None:
            return np.ones(len(push), bool)
        blocked = np.where(system.directions @ push < 0, beta <= self.bounds[0], beta >= self.bounds[1])
        return blocked @ abs(system.directions) == 0

    def visit(self, beta: Array) -> None:
        self.history.append(beta)
        self.advance(1)


class Point(Protocol):
    """What a method knows at one value of the parameters. Whatever only `propose` needs may be lazy."""

    @property
    def beta(self) -> Array: ...


class Step(NamedTuple):
    """A proposal for the next point."""

    move: Array  # the whole step, in the coordinates of `beta`
    length: float  # in standard errors
    slope: float = 0.0  # of the objective along `move`, if there is one
    shortened: Callable[[float], Array] | None = None  # a fraction of the step, if not along a straight line


P = TypeVar("P", bound=Point)


def iterate(
    evaluate: Callable[[Array], P],
    propose: Callable[[P], Step],
    accept: Callable[[P, Step, P, float], bool] | None,
    start: Array,
    search: Search | None = None,
    *,
    tolerance: float = TOLERANCE,
    max_steps: int = MAX_STEPS,
) -> tuple[P, Step]:
    """The first point whose step is at most `tolerance` long, and that step, which has not been taken.

    It also stops at a step within `NEAR` that `accept` refuses. Without `accept`, every step is taken whole.

    Raises `SolverFailure` if there is no such point. Call it with NumPy's floating-point warnings off.
    """
    search = search or Search()
    steps_left = search.max_iter or max_steps
    point = evaluate(start)
    search.visit(start)
    while True:
        try:  # as `singular_as_failure` does, without its cost at every step
            step = propose(point)
        except np.linalg.LinAlgError:
            raise SolverFailure("singular", point.beta) from None
        if step.length <= tolerance:
            return point, step
        if not step.length < np.inf:
            raise SolverFailure("not finite", point.beta)
        if not steps_left:
            raise SolverFailure("out of steps", point.beta)
        fraction, trial = 1.0, evaluate(search.inside(point.beta + step.move))
        while accept is not None and not accept(point, step, trial, fraction):
            if step.length <= NEAR:
                return point, step
            if fraction < _SHORTEST or (trial.beta == point.beta).all():
                raise SolverFailure("no progress", point.beta)
            fraction /= 2
            move = fraction * step.move if step.shortened is None else step.shortened(fraction)
            trial = evaluate(search.inside(point.beta + move))
        point, steps_left = trial, steps_left - 1
        search.visit(point.beta)


def approach(*method: Any, **options: Any) -> Array:
    """Wherever `iterate` ends with these arguments, converged or not. That is a start for another method."""
    try:
        return iterate(*method, **options)[0].beta
    except SolverFailure as failure:
        return failure.at


def armijo(point: Any, step: Step, trial: Any, fraction: float) -> bool:
    """The test of a step for points that have an `objective` to be maximised (Armijo, 1966).

    A whole step may gain less than rounding can show. A shortened one may not, or any would pass in the end.
    """
    rounding = ROUNDING * abs(point.objective) if fraction == 1 else 0.0
    return bool(_ARMIJO * fraction * step.slope - rounding <= trial.objective - point.objective < np.inf)
