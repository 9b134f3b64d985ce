"""Gauss–Newton steps for least squares. Far from the fit the observed bread is seldom definite, but JᵀJ always is.

The curve is recorded once, inside ℓ = −r²/2, whose gradient is ψ = rJ. So a row of its Jacobian J is ψ/√(−2ℓ), up
to a sign that JᵀJ does not see.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.base import Data, Span
from esteq.linalg.matrices import gram, scale_rows
from esteq.linalg.tolerances import ROUNDING, TINY
from esteq.solve.linearization import moved
from esteq.solve.loop import Search, SolverFailure, Step, iterate
from esteq.solve.newton import pilot_of
from esteq.system.passes import add_blocks
from esteq.system.route import Point
from esteq.system.system import System

_HANDOVER = 1.0  # standard errors; from here Newton's method, with the observed bread, converges faster
_MAX_STEPS = 12  # a start that needs more is left to Levenberg and Marquardt's method
_MIN_GAIN = 0.2  # of what the slope promises; a step that gains less may have left the valley of the start
_RESOLVED = 1e-9  # a residual above this share of the outcome has seven digits, and so has its row of J
_SAMPLE_ROWS = 1500  # for the first steps, which are too many to take even on a moderate number of rows


class Squares(NamedTuple):
    """The weighted sums of least squares at one point, in the system's directions."""

    beta: Array
    objective: float  # −RSS/2
    gradient: Array  # JᵀWr
    curvature: Array  # JᵀWJ, less the rows that are fitted exactly
    unresolved: int  # the rows whose residuals are too small to divide by, if the outcome was given


def squares(system: System, values: System, beta: Array, outcome: Array | None = None) -> Squares:
    """One pass over the rows. `system` has ψ, and `values` has ℓ."""

    def of_block(part: Data, psi: Point, span: Span) -> tuple[float, Array, Array, int]:
        loglik = values.route if part is system.data else part.bind(values.route)
        levels, scores = loglik.at(beta).scores(span.rows)[:, 0], psi.scores(span.rows)
        sizes = np.sqrt(-2 * levels)
        small = 0 if outcome is None else np.count_nonzero(sizes <= _RESOLVED * abs(outcome[span.rows]))
        counts = np.ones(len(levels)) if span.counts is None else span.counts
        slopes = scale_rows(scores, 1 / (sizes + TINY))
        return counts.dot(levels), counts.dot(scores), gram(slopes, span.counts), int(small)

    route = system.route
    objective, gradient, curvature, unresolved = add_blocks(
        route, system.data, beta, of_block, route.block_rows
    )
    if system.right is not None:
        free = system.right.any(axis=1)  # the slope in a parameter that is held may be NaN
        right = system.right[free]
        gradient, curvature = gradient[free] @ right, right.T @ curvature[np.ix_(free, free)] @ right
    return Squares(beta, objective, gradient, curvature, unresolved)


def gauss_newton(system: System, values: System, start: Array, search: Search) -> Array:
    """A start for Newton's method, from a sample if there are many rows. Raises `SolverFailure` if there is none."""
    pilot = pilot_of(system)
    sample = pilot or system.pilot(_SAMPLE_ROWS, above=4 * _SAMPLE_ROWS)
    if sample is not None and (sample_values := values.pilot(sample.size)) is not None:
        with suppress(SolverFailure):  # it may miss a rare category, which costs time alone
            start = _run(sample, sample_values, start, search)
            if pilot is not None:  # from which Newton's method has its own cheap way to all the rows
                return start
    return _run(system, values, start, search)


def _run(system: System, values: System, start: Array, search: Search) -> Array:
    def propose(point: Squares) -> Step:
        step = np.linalg.solve(point.curvature, point.gradient)
        slope = step.dot(point.gradient)
        length = np.sqrt(slope * system.nobs / (-2 * point.objective)) if slope else 0.0
        return Step(moved(system, step), length, slope)

    def accept(point: Squares, step: Step, trial: Squares, fraction: float) -> bool:
        promised = _MIN_GAIN * fraction * step.slope + ROUNDING * point.objective
        gains = promised <= trial.objective - point.objective
        return gains and not system.crosses_pole(point.beta, trial.beta)

    evaluate = partial(squares, system, values)
    point, step = iterate(evaluate, propose, accept, start, search, tolerance=_HANDOVER, max_steps=_MAX_STEPS)
    return search.inside(point.beta + step.move)
