"""Slower ways toward a root, for starts from which Newton's method fails. Each ends where it should begin."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from esteq._types import Array
from esteq.solve.course import Course, Stalled, stalling
from esteq.system.system import System


def _free(system: System, beta: Array, slope: Array, course: Course) -> Array:
    """The directions in which no bound stops a step up the slope."""
    tiny = system.directions @ (1e-9 * np.sign(slope) * (1 + system.magnitude(beta)))
    return (course.inside(beta + tiny) != beta) @ abs(system.directions) > 0


def climb(
    system: System,
    beta: Array,
    course: Course,
    height: Callable[[Array], float],
    *,
    relative: bool,
    curvature: Callable[[Array], Array] | None = None,
) -> Array:
    """Levenberg's steps up `height`, whose gradient is Σψ.

    Steps are held back in proportion to the curvature or, if `relative`, to the size of each parameter.
    """
    scale, damping, level = np.zeros(system.k), 1e-3, height(beta)
    runaway = level + 1e12 * abs(level or np.inf)
    typical = np.where(system.magnitude(beta) > 0, system.magnitude(beta), 1.0)
    for _ in range(course.max_iter or (5000 if system.size < 500 else 200)):
        slope, jacobian, meat, _ = system.sums(beta, jacobian=curvature is None, meat=True, rough=True)
        bend = -(jacobian + jacobian.T) / 2 if curvature is None else curvature(beta)
        if not np.isfinite(bend + meat).all():
            raise Stalled("not finite", beta)
        scale = np.maximum(scale / 2, np.sqrt(abs(bend.diagonal())))
        if relative:
            size = system.magnitude(beta) + 1e-3 * typical
            scale = (scale * size).max() / size
        scaling = np.diag(1 / np.where(scale > 0, scale, 1.0))[:, _free(system, beta, slope, course)]
        values, vectors = np.linalg.eigh(scaling.T @ bend @ scaling)
        axes = scaling @ vectors
        if ((slope @ axes) ** 2 <= 1e-10 * (meat @ axes * axes).sum(axis=0)).all():
            return beta
        if level > runaway and values[0] < 0:  # it curves upward still, so there is no top
            return beta
        while True:
            step = axes @ (slope @ axes / (abs(values) + damping))
            trial = course.inside(beta + system.directions @ step)
            step = step if course.bounds is None else (trial - beta) @ system.directions
            if damping > 1e30 or (trial == beta).all():
                return beta
            gain, expected = (reached := height(trial)) - level, step @ slope - step @ bend @ step / 2
            if 0 < 0.05 * expected < gain < np.inf:
                break
            damping *= 3
        damping = max(damping / 4 if gain > 0.7 * expected else damping, 1e-18)
        beta, level = trial, reached
        course.visit(beta)
    return beta


def flow(system: System, beta: Array, course: Course, signs: Array) -> Array:
    """Let each equation push its own parameter, with `signs`, by implicit steps that grow into Newton's.

    For a score this climbs the likelihood, without knowing it and however the equations are scaled.
    """
    scale, damping = np.zeros(system.k), 1e-2
    for _ in range(course.max_iter or (300 if system.size < 5000 else 60)):
        total, jacobian, meat, _ = system.sums(beta, jacobian=True, meat=True, rough=True)
        push, bread, spread = signs * total, -signs[:, None] * jacobian, np.sqrt(meat.diagonal()) + 1e-300
        if not np.isfinite(bread + meat).all():
            raise Stalled("not finite", beta)
        if (abs(total) <= 1e-6 * spread).all():
            break
        scale = np.maximum(scale / 2, abs(bread.diagonal()))
        units = np.sqrt(np.where(scale > 0, scale, 1.0))
        balanced = bread / units / units[:, None]
        unstable = max(0.0, -np.linalg.eigvals(balanced).real.min())
        while damping < 1e20:
            with stalling(beta):
                step = (
                    np.linalg.solve(balanced + (2 * unstable + damping) * np.eye(system.k), push / units)
                    / units
                )
            trial = course.inside(beta + system.directions @ step)
            step = step if course.bounds is None else (trial - beta) @ system.directions
            surprise = np.linalg.norm((signs * system.total(trial) - push + bread @ step) / units)
            if surprise < (allowed := 0.8 * np.linalg.norm(push / units)):
                break
            damping = 4 * max(damping, unstable / 4)
        if not damping < 1e20 or (trial == beta).all():
            break
        beta, damping = trial, max(damping / (5 if surprise < allowed / 2 else 1.5), 1e-14)
        course.visit(beta)
    return beta


def shrink(system: System, beta: Array, course: Course) -> Array:
    """Minimise the sum of squares of the equations, by SciPy's trust region."""
    from scipy.optimize import least_squares

    directions = system.directions
    total, _, meat, _ = system.sums(beta, meat=True)
    scale = np.sqrt(meat.diagonal())
    scale = np.where(scale > 0, scale, 1.0)
    bounds = (-np.inf, np.inf)
    if course.bounds is not None:
        bounds = tuple((bound - beta)[directions.argmax(axis=0)] for bound in course.bounds)

    def jacobian(step: Array) -> Array:
        return np.nan_to_num(
            system.sums(beta + directions @ step, jacobian=True, rough=True).jacobian / scale[:, None]
        )

    try:
        found = least_squares(
            lambda step: system.total(beta + directions @ step) / scale,
            np.zeros(len(total)),
            jacobian,
            bounds,
            x_scale="jac",
            ftol=None,  # from a start on a bound the first step is tiny, which would pass for convergence
            gtol=None,
            xtol=1e-13,
            max_nfev=course.max_iter or 200,
        )
    except ValueError:  # which a LinAlgError is too
        raise Stalled("not finite", beta) from None
    return beta + directions @ found.x


def crossings(system: System, beta: Array, course: Course) -> list[Array]:
    """The points where a single equation changes sign, from a scan of every scale on both sides."""
    from scipy.optimize import brentq

    direction = system.directions[:, 0]

    def total(distance: float) -> float:
        return float(system.total(course.inside(beta + distance * direction))[0])

    reach = np.geomspace(1e-10, 1e15, 600 if system.nobs < 50_000 else 60)
    grid = np.concatenate([-reach[::-1], reach])
    signs = np.sign([total(distance) for distance in grid])
    grid, signs = grid[signs != 0], signs[signs != 0]
    changes = np.flatnonzero(signs[1:] * signs[:-1] < 0)
    return [
        course.inside(
            beta
            + brentq(lambda d: np.nan_to_num(total(d)), grid[i], grid[i + 1], xtol=1e-300, disp=False)
            * direction
        )
        for i in changes[:10]
    ]
