"""A start for nonlinear least squares that leaves the solver little to do but verify it.

Far from the fit the observed bread is seldom definite, and near it JᵀJ is nearly as good and far cheaper.
Three systems serve throughout: the scores Jᵀr, the `values` −r²/2, and `slopes`, whose meat is JᵀJ.
"""

from __future__ import annotations

from contextlib import suppress
from itertools import islice

import numpy as np

from esteq._types import Array
from esteq.models.ascent import Level, ascend
from esteq.system.system import System


def warm_start(scores: System, values: System, slopes: System, start: Array) -> Array | None:
    """Where a few Gauss–Newton steps settle, on a sample of the rows first; or None if they do not."""
    systems, size = (scores, values, slopes), max(2000, 100 * scores.k)
    few = [system.subsample(size) or system if scores.size > 2 * size else system for system in systems]
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        near = _approach(few[0], few[1], few[2], start)
        if near is None or few[0].size == scores.size:
            return near and near.beta
        guess = _curvature(few[2], near.beta) * scores.size / few[2].size
        return _close_in(scores, slopes, near.beta, guess, -2 * near.loglik / few[1].size)
    return None


def _curvature(slopes: System, beta: Array) -> Array:
    return slopes.sums(beta, meat=True).meat


def _approach(scores: System, values: System, slopes: System, start: Array) -> Level | None:
    """A point within about a standard error of the least squares."""
    total, last = np.zeros(scores.k), -np.inf

    def step_from(point: Level) -> Array:
        total[:] = scores.total(point.beta)
        return scores.directions @ np.linalg.solve(_curvature(slopes, point.beta), total)

    def least(point: Level, step: Array) -> float:
        """Armijo's rule: a step that gains far less than the slope promised may have left this valley."""
        return float(0.2 * step @ scores.directions @ total - 1e-10 * abs(point.loglik))

    for point, _ in islice(ascend(lambda b: Level(b, values.total(b)[0]), step_from, start, least=least), 12):
        if point.loglik - last <= abs(point.loglik) / scores.size:
            return point
        last = point.loglik
    return None


def _close_in(scores: System, slopes: System, beta: Array, curvature: Array, variance: float) -> Array | None:
    """Steps on all the rows from a sample's fit, with JᵀJ renewed only while they are long."""
    last = np.inf  # the squared length of a step, in standard errors
    for _ in range(10):
        total = scores.total(beta)
        step = np.linalg.solve(curvature, total)
        if not (length := float(step @ total / variance)) < last:
            return None
        beta = beta + scores.directions @ step
        if last < np.inf and length**2 / last < 1e-15:  # as the next would be
            break
        last, curvature = length, _curvature(slopes, beta) if length > 4 else curvature
    return beta
