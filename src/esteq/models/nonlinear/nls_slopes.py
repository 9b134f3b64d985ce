"""The curve's Jacobian J in least squares: for Gauss–Newton steps, and for the classical covariance.

The curve is recorded once, inside ℓ = −r²/2, whose gradient is ψ = rJ. So a row of J is ψ/√(−2ℓ), up to a sign
that JᵀJ does not see.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.lower.reuse import Reuse
from esteq.data.base import Span
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import gram, scale_rows
from esteq.linalg.tolerances import ROUNDING
from esteq.solve.loop import SolverFailure, Step, crosses_pole, iterate
from esteq.system.pool import map_sum
from esteq.system.system import System

HAND_OVER = 1.0  # standard errors; from here Newton's method, with the observed bread, converges faster
SECANT_ROWS = 20_000  # with fewer, the calls cost more than the arithmetic that secant steps save
SECANT_RATE = 0.25  # the share of a step that may be left after it, or Newton's method is the quicker
SECANT_TOLERANCE = 1e-8  # standard deviations; one more step then leaves the solver only to verify
MAX_STEPS = 12  # a start that needs more is left to Levenberg and Marquardt's method
MIN_GAIN = 0.2  # of what the slope promises; a step that gains less may have left the valley of the start
RESOLVED = 1e-9  # a residual above this share of the outcome has seven digits, and so has its row of J
PILOT_ROWS = 2000  # enough for a start, unless there are many parameters
PILOT_ROWS_PER_PARAMETER = 100
PILOT_SHARE = 25  # or one row in so many, which leaves the start a few standard errors from the fit


class Squares(NamedTuple):
    """The weighted sums of least squares at one point, in the system's directions."""

    beta: Array
    objective: float  # −RSS/2
    gradient: Array  # JᵀWr
    curvature: Array  # JᵀWJ, less the rows that are fitted exactly
    unresolved: int  # the rows whose residuals are too small to divide by, if the outcome was given


def squares(system: System, values: System, beta: Array, outcome: Array | None = None) -> Squares:
    """One pass over rows in memory. `system` has ψ, and `values` has ℓ."""
    psi, loglik = system.route.at(beta), values.route.at(beta)

    def of_block(span: Span) -> tuple[float, Array, Array, int]:
        levels, scores = loglik.scores(span.rows)[:, 0], psi.scores(span.rows)
        sizes = np.sqrt(-2 * levels)
        unresolved = 0 if outcome is None else np.count_nonzero(sizes <= RESOLVED * abs(outcome[span.rows]))
        slopes = scale_rows(scores, 1 / (sizes + np.finfo(float).tiny))
        counts = np.ones(len(levels)) if span.counts is None else span.counts
        return counts.dot(levels), counts.dot(scores), gram(slopes, span.counts), int(unresolved)

    objective, gradient, curvature, unresolved = map_sum(of_block, system.data.spans(system.route.block_rows))
    if (right := system.right) is not None:
        free = right.any(axis=1)  # the slope in a parameter that is held may be NaN
        gradient, curvature = (
            gradient[free] @ right[free],
            right[free].T @ curvature[np.ix_(free, free)] @ right[free],
        )
    return Squares(beta, objective, gradient, curvature, unresolved)


def warm_start(system: System, values: System, start: Array) -> Array | None:
    """Where a few Gauss–Newton steps lead, on a sample first if there are many rows; None if they do not settle.

    Far from the fit the observed bread is seldom definite, but JᵀJ always is.
    """
    size = max(PILOT_ROWS, PILOT_ROWS_PER_PARAMETER * system.k, system.size // PILOT_SHARE)
    pilot = system.pilot(size, above=2 * size)
    with np.errstate(all="ignore"), Reuse():
        if pilot is not None and pilot.route is system.route:
            with suppress(SolverFailure):  # it may miss a rare category, which costs time alone
                last, start = _gauss_newton(pilot, replace(values, data=pilot.data), start)
                if system.size > SECANT_ROWS:
                    whole = system.nobs / pilot.nobs
                    return _secant(system, start, whole * last.curvature, whole * last.objective)
        with suppress(SolverFailure):
            last, near = _gauss_newton(system, values, start)
            with suppress(SolverFailure):  # JᵀJ is too far from the observed bread
                if system.size > SECANT_ROWS:
                    return _secant(system, near, last.curvature, last.objective)
            return near
    return None


def _gauss_newton(system: System, values: System, start: Array) -> tuple[Squares, Array]:
    """The last point, and where the step from it leads."""

    def gains(point: Squares, step: Step, trial: Squares, fraction: float) -> bool:
        promised = MIN_GAIN * fraction * step.slope + ROUNDING * point.objective
        return promised <= trial.objective - point.objective and not crosses_pole(
            system, point.beta, trial.beta
        )

    evaluate, propose = partial(squares, system, values), partial(_step, system)
    point, step = iterate(evaluate, propose, gains, start, tolerance=HAND_OVER, max_steps=MAX_STEPS)
    return point, point.beta + step.move


def _secant(system: System, start: Array, curvature: Array, objective: float) -> Array:
    """BFGS steps from a rough JᵀJ, which need only Σψ: a quarter of the work of Newton's.

    Raises `SolverFailure` unless every step is far shorter than the last.
    """
    points: list[Squares] = []

    def evaluate(beta: Array) -> Squares:
        gradient, updated = system.total(beta), curvature
        if points:  # the step from the last point was its gradient over its curvature
            last = points[-1]
            move, change = Bread(last.curvature).solve(last.gradient), last.gradient - gradient
            gained, lost = (np.outer(slope, slope) / slope.dot(move) for slope in (change, last.gradient))
            updated = last.curvature + gained - lost
        points.append(Squares(beta, objective, gradient, updated, 0))
        return points[-1]

    def closes_in(point: Squares, step: Step, trial: Squares, fraction: float) -> bool:
        if not _step(system, point._replace(gradient=trial.gradient)).length < SECANT_RATE * step.length:
            raise SolverFailure("no progress", point.beta)
        return True

    tolerance = SECANT_TOLERANCE * system.nobs**0.5
    point, step = iterate(
        evaluate, partial(_step, system), closes_in, start, tolerance=tolerance, max_steps=MAX_STEPS
    )
    if crosses_pole(system, start, end := point.beta + step.move):
        raise SolverFailure("no progress", start)
    return end


def _step(system: System, point: Squares) -> Step:
    step = Bread(point.curvature).solve(point.gradient)
    slope = step.dot(point.gradient)
    length = np.sqrt(slope * system.nobs / (-2 * point.objective)) if slope else 0.0
    return Step(system.directions.dot(step), length, slope)
