"""The order in which methods are tried: the quickest first, and each root verified in the same way."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from esteq._progress import progress
from esteq._types import Array
from esteq.compiler.lower.reuse import Reuse
from esteq.errors import ConvergenceError, EsteqError, InputError
from esteq.solve.course import Course, Stalled, stalling
from esteq.solve.descent import crossings, flow, shrink
from esteq.solve.diagnosis import diagnose, diverging, on_bound, ran_off
from esteq.solve.local import Local, is_definite
from esteq.solve.methods import by_newton, by_secants, jumps_near, sample_size, steps_from
from esteq.solve.newton import Newton
from esteq.solve.root import Root
from esteq.solve.secants import Secants, half_width, square_root
from esteq.solve.stages import dependence, stages
from esteq.solve.summit import Height, maximise
from esteq.system.nonfinite import not_finite
from esteq.system.system import System

_NEAR = 0.1  # standard errors, within which a point from elsewhere counts as a root


def solve(
    system: System,
    start: Array,
    names: tuple[str, ...],
    *,
    bounds: tuple[Array, Array] | None = None,
    max_iter: int | None = None,
    nuisance: Array | None = None,
    height: Height | None = None,
) -> Root:
    """A verified root, or an error that says why there is none. With `height`, the root is a maximum of it."""
    with progress("Solving", None) as advance, np.errstate(all="ignore"), Reuse():
        course = Course(names, bounds, max_iter, advance=advance)
        root = _search(system, start, course) if height is None else maximise(system, start, course, height)
        # Where psi has faded to rounding, that passes for jumps.
        if error := on_bound(course, root.params) or (root.withheld and ran_off(system, course)):
            raise error
        return root


def resolve(root: Root, multipliers: Array) -> Array:
    """The estimates when each row counts so many times, with NaN for those that are then undetermined."""
    system = (root.unrestricted or root.system).reweighted(multipliers)
    return solve(system, root.params, root.names, nuisance=np.ones(len(root.params), bool)).estimates


def accept(system: System, at: Array, names: tuple[str, ...], nuisance: Array | None = None) -> Root:
    """The root at estimates from elsewhere, which must be within a tenth of a standard error of one."""
    course, local, failure = Course(names, history=[at]), None, Stalled("singular", at)
    with np.errstate(all="ignore"):
        with suppress(Stalled):
            local = Local(system, at)
            local = None if local.is_saturated() else local
        if system.route.may_jump and (local is None or jumps_near(local)):
            with suppress(Stalled), stalling(at):
                secants = (
                    Secants(system, at, course)
                    if local is None
                    else Secants(local.system, at, course, steps_from(local))
                )
                secants.measure()
                if jumps := secants.jumps():
                    root = secants.root(jumps)
                    return root if secants.changes_sign(_NEAR) else _require_near(root, 0.0)
        if local is None:
            raise not_finite(system, at) or diagnose(system, at, course, failure, at)
        return _require_near(local.root(course, at), 100 * local.rounding)


def _require_near(root: Root, rounding: Array | float) -> Root:
    shift = root.basis @ root.inverse @ root.total
    se = np.sqrt(abs(root.variances(root.sandwich(root.meat))))
    allowed = _NEAR * se + 1e-8 * abs(root.params) + (abs(root.basis) * rounding).sum(axis=1)
    if (abs(shift) <= allowed).all():
        return root
    worst = int(np.argmax(np.nan_to_num(abs(shift) / allowed)))
    raise InputError(
        f"The point given is not near a root of the equations: solving them would move {root.names[worst]!r} by "
        f"about {shift[worst]:.3g}, so a sandwich there means nothing. Check that psi, the data and the weights "
        "are those of the other fit, or pass the point as init to esteq.fit."
    )


def _error_axes(root: Root, system: System) -> Array:
    """A square root of the root's covariance, in the directions of `system`."""
    return np.linalg.lstsq(system.directions, root.basis)[0] @ square_root(root.sandwich(root.meat))


def _search(system: System, start: Array, course: Course) -> Root:
    try:
        return by_newton(system, start, course)
    except Stalled as stall:
        failure = stall
    if failure.why == "out of steps" and course.max_iter is not None:
        raise diagnose(system, start, course, failure, failure.at)
    if (
        (size := sample_size(system, course))
        and (few := system.subsample(size))
        and few.size < system.size / 2
    ):
        with suppress(Stalled, EsteqError):  # the slower methods cost little on a sample
            rough = _slowly(few, start, Course(course.names, course.bounds), failure)
            if not rough.smoothed:
                return by_newton(system, rough.params, course)
            steps = _error_axes(rough, system)
            return by_secants(
                system, rough.params, course, half_width(system) * steps * (few.size / system.size) ** 0.5
            )
    return _slowly(system, start, course, failure)


def _slowly(system: System, start: Array, course: Course, failure: Stalled) -> Root:
    whole = system.k == 1 or (system.route.linear and failure.why == "singular")
    blocks = [] if whole else stages(dependence(system, start))
    return (
        _in_stages(system, start, course, blocks)
        if len(blocks) > 1
        else _persist(system, start, course, failure)
    )


def _in_stages(system: System, beta: Array, course: Course, blocks: list[tuple[Array, Array]]) -> Root:
    identity, steps, smoothed = np.eye(system.k), np.zeros((system.k, system.k)), False
    for equations, parameters in blocks:
        block = system.projected(identity[equations], identity[:, parameters])
        try:
            root = by_newton(block, beta, course)
        except Stalled as stall:
            root = _persist(block, beta, course, stall)
        beta, smoothed = root.params, smoothed or root.smoothed
        steps[np.ix_(parameters, parameters)] = _error_axes(root, block)
    try:
        if smoothed:
            return by_secants(system, beta, course, half_width(system) * steps)
        return by_newton(system, beta, course)
    except Stalled as stall:
        raise diagnose(system, beta, course, stall, stall.at) from None


def _climbs_for_ever(system: System, path: list[Array]) -> bool:
    """Whether ψ is a concave function's gradient all along a path that runs off, as under separation.

    Other methods would only follow it, which on many rows takes long.
    """

    def is_concave(beta: Array) -> bool:
        bread = -system.jacobian(beta)
        size = np.sqrt(abs(np.outer(bread.diagonal(), bread.diagonal())))
        return bool((abs(bread - bread.T) <= 1e-6 * size).all()) and is_definite(system, bread)

    if system.size < 50_000 or diverging(system, path) is None:
        return False
    return all(map(is_concave, path[: 3 * len(path) // 4 : max(1, len(path) // 6)]))


def _persist(system: System, start: Array, course: Course, failure: Stalled) -> Root:
    """Every other method, on equations that cannot be split further."""
    if error := not_finite(system, start):
        raise error
    last = failure.at
    if not system.route.linear and not _climbs_for_ever(system, failure.path):
        if system.route.may_jump:
            with suppress(Stalled):
                return by_secants(system, start, course)
        for beta in _fresh_starts(system, start, course, failure):
            last = last if on_bound(course, last) else beta
            with suppress(Stalled):
                return by_newton(system, beta, course)
    elif course.bounds is not None:
        with suppress(Stalled):
            return by_newton(system, last := shrink(system, start, course), course)
    raise diagnose(system, start, course, failure, last)


def _fresh_starts(system: System, start: Array, course: Course, failure: Stalled) -> Iterator[Array]:
    if len(failure.path) < 2 and failure.why != "no progress":  # the trouble may be the start alone
        yield course.inside(system.nudged(start, 1.0))
        yield (start := course.inside(system.nudged(start, 1e-2)))
    if system.k == 1:
        found = crossings(system, start, course)
        place = int(abs(system.directions[:, 0]).argmax())
        found = [
            beta for beta in found if beta[place] * start[place] > 0
        ] or found  # as a scale keeps its sign
        if len(found) > 1:
            raise ConvergenceError(
                f"There are several roots, with {course.names[place]!r} near "
                f"{', '.join(f'{beta[place]:.4g}' for beta in found)}, and the start leads to none of them. "
                "Set init near the one that you mean.",
                course.history,
            )
        yield from found
    else:
        signs = np.where(system.jacobian(start).diagonal() > 0, -1.0, 1.0)
        for tried in dict.fromkeys([tuple(signs), (1.0,) * system.k, (-1.0,) * system.k]):
            with suppress(Stalled):
                yield flow(system, start, course, np.array(tried))
    with suppress(Stalled):
        yield Newton(course).run(system, start).beta
    with suppress(Stalled):
        yield shrink(system, start, course)
