"""Find the point where equations that jump all change sign: Newton's method with a bread of secants.

1. From far away, zero the orthogonalised equations one at a time (nonlinear Gauss–Seidel).
2. Take Newton's steps until the sums are within about half of their spread.
3. Take ever shorter steps, and average them (Robbins and Monro, 1951; Polyak and Juditsky, 1992).
4. In a small problem, find the very corner by the ellipsoid method.

One equation is simply bisected. Each function here moves the `Secants` that it is given.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

import numpy as np

from esteq._types import Array
from esteq.linalg.blocks import BlockTriangular
from esteq.linalg.rank import triangular_root
from esteq.solve.brackets import ellipsoid_method, exact_crossing, near_crossing
from esteq.solve.jumps import generic_direction
from esteq.solve.loop import Search, SolverFailure, Step, iterate
from esteq.solve.newton import newton
from esteq.solve.secants import Secants
from esteq.system.system import System

_SOLVED = 0.1  # the share of the secants' steps within which every equation must change sign
_NEWTON_UNTIL, _AVERAGE_UNTIL = 0.5, 0.01  # the size of the sums, in units of their spread
_MAX_SWEEPS, _MAX_NEWTON_STEPS, _AVERAGED_STEPS, _POLISHING_STEPS = 60, 30, 40, 6
_STEPS_PER_BREAD = 4  # of Newton's, after which the secants are measured again

# The line search along Newton's step bisects up to this multiple of it, until this share of the sums is left.
_LONGEST_STEP, _LEFT_OF_SUMS, _BISECTIONS = 4.0, 0.2, 8

_SMALL_PARAMETERS, _SMALL_ROWS = 6, 20_000  # with more rows, the corner is near already
_NEAR_CORNER = 0.3  # of a secant; a corner that is further away belongs to no convex loss
_MAX_ELLIPSOID_WORK = 1e6  # parameters² × rows
_WIDE_ELLIPSOID = 50  # secants, where their bread has misled
_OFF_CORNER = 2e-7  # of the ellipsoid; far enough that no row's side is left to rounding

_FIRST_PROBE = 1e-3  # the first step of a bracket where no scale is known; it grows fourfold at each try
_ROUNDING_OF_SUM = 1e-11  # of its spread; bisection takes a smaller sum for zero
_STALLED = 1e-9  # the relative move of a sweep that has gone nowhere


def find_crossing(secants: Secants) -> None:
    """Move to where every equation changes sign, and measure the bread there."""
    start, system = secants.beta, secants.system
    try:
        if system.k == 1:
            _bisect(secants)
        else:
            _search(secants)
        if not secants.changes_sign(_SOLVED):
            raise SolverFailure("no progress", secants.beta)
    except SolverFailure as failure:
        if not system.crosses_pole(start, failure.at):  # other methods go on from there
            raise
    else:
        if not system.crosses_pole(start, secants.beta):
            return _polish(secants)
    raise SolverFailure("no progress", start)  # what lies beyond a pole does not belong to the start


def paired_by_secants(system: System, beta: Array, search: Search) -> System | None:
    """The system with its equations in the order of the parameters that move them most, if that is another.

    The sweeps and the ellipsoids take equation j to respond mainly to parameter j, but ψ may list them anyhow.
    """
    identity = np.eye(system.k)
    try:
        secants = Secants(system, beta, search, identity)
        secants.is_scaled = False
        secants.measure()
    except (SolverFailure, np.linalg.LinAlgError):
        return None
    order = BlockTriangular.of(secants.bread).equations
    return None if (order == np.arange(system.k)).all() else system.restricted(identity[order], None)


def _bisect(secants: Secants) -> None:
    step = secants.basis[:, 0] * (abs(secants.steps[0, 0]) / 16 if secants.is_scaled else _FIRST_PROBE)
    slack = _ROUNDING_OF_SUM * secants.spread[0]
    found = exact_crossing(lambda beta: secants.system.total(beta)[0], secants.beta, step, slack)
    if found is None:
        raise SolverFailure("no progress", secants.beta)
    secants.move_to(secants.search.inside(found)).measure()


def _search(secants: Secants) -> None:
    system = secants.system
    if not secants.is_scaled:
        _take_steps(secants, _sweep, _MAX_SWEEPS)
    secants.measure()
    start, spans, signs = secants.beta, secants.spans, np.sign(secants.bread.diagonal())
    with suppress(SolverFailure, np.linalg.LinAlgError):
        _take_steps(secants, partial(_newton_step, turns=count(1)), _MAX_NEWTON_STEPS)
        _average(secants)
        if system.k <= _SMALL_PARAMETERS and system.size <= _SMALL_ROWS:
            _move_to_near_corner(secants)
        secants.measure()
        if secants.changes_sign(_SOLVED):
            return
    if system.k**2 * system.size > _MAX_ELLIPSOID_WORK or secants.search.max_iter is not None:
        raise SolverFailure("no progress", secants.beta)
    # Secants through few rows mislead. Ellipsoids are slow, but need no bread.
    secants.move_to(_corner(secants.move_to(start), _WIDE_ELLIPSOID * spans, signs))
    secants.steps = spans
    secants.measure()


def _take_steps(secants: Secants, propose: Callable[[Secants], Step], max_steps: int) -> None:
    """The steps have had their own line search. Later stages go on from wherever they end."""
    try:
        iterate(secants.move_to, propose, None, secants.beta, secants.search, max_steps=max_steps)
    except SolverFailure as failure:
        if failure.reason != "out of steps":
            raise


def _sweep(here: Secants) -> Step:
    """Zero each orthogonalised equation in turn, by moving the same combination of the parameters."""
    whitening, beta = np.linalg.inv(triangular_root(here.meat)), here.beta
    if not (size := abs(whitening @ here.total).max()) > here.width / 4:
        return Step(0 * beta, 0.0)
    for row in whitening:
        step = here.basis @ row * here.spread.max() * _FIRST_PROBE
        found = near_crossing(lambda at, row=row: row @ here.total_at(at), beta, step)  # type: ignore[misc]
        if found is not None and not here.system.crosses_pole(beta, found := here.search.inside(found)):
            beta = found
    return Step(beta - here.beta, 0.0 if np.allclose(beta, here.beta, rtol=_STALLED, atol=0) else size)


def _newton_step(here: Secants, turns: count[int]) -> Step:
    """The part of Newton's step after which the sums cross those at its start."""
    if (size := here.size(here.total)) <= _NEWTON_UNTIL:
        return Step(0 * here.beta, 0.0)
    if next(turns) % _STEPS_PER_BREAD == 0:
        here.measure()
    step, whitened = here.inverse @ here.total, np.linalg.solve(here.root_meat, here.total)
    share = np.linalg.solve(here.root_meat.T, whitened) / (whitened @ whitened)
    low, high, fraction = 0.0, _LONGEST_STEP, 1.0
    for _ in range(_BISECTIONS):
        if abs(left := share @ here.total_after(fraction * step)) < _LEFT_OF_SUMS:
            break
        low, high = (fraction, high) if left > 0 else (low, fraction)
        fraction = (low + high) / 2
    return Step(here.basis @ (fraction * step), size)


def _average(secants: Secants) -> None:
    """Steps that shrink as 1/t never converge, so this ends at the mean of the later half."""
    beta, total, points = secants.beta, secants.total, []
    for turn in range(_AVERAGED_STEPS):
        beta = secants.search.inside(beta + secants.basis @ secants.inverse @ total / (1.5 + turn / 4))
        total = secants.total_at(beta)
        points.append(beta)
        if secants.size(total) < _AVERAGE_UNTIL:
            break
    else:
        beta = np.mean(points[_AVERAGED_STEPS // 2 :], axis=0)
    secants.move_to(beta)


def _move_to_near_corner(secants: Secants) -> None:
    corner = _corner(secants, secants.steps, np.sign(secants.bread.diagonal()))
    shift = np.linalg.lstsq(secants.basis @ secants.steps, corner - secants.beta)[0]
    if np.linalg.norm(shift) < _NEAR_CORNER and secants.size(secants.system.total(corner)) < 1:
        secants.move_to(corner)


def _corner(here: Secants, axes: Array, signs: Array) -> Array:
    """A point just beside the corner in the ellipsoid with these half-axes."""
    move = ellipsoid_method(lambda step: signs * here.total_after(step), axes)
    return here.search.inside(
        here.beta + here.basis @ (move + _OFF_CORNER * axes @ generic_direction(len(axes)))
    )


def _polish(secants: Secants) -> None:
    """Move to an exact root close by, as there is if each equation is smooth in its own parameter."""
    search = Search(bounds=secants.search.bounds, max_iter=_POLISHING_STEPS)
    try:
        exact = search.inside(newton(secants.system, secants.beta, search).last.refined())
    except SolverFailure:
        return
    if secants.size(secants.bread @ np.linalg.lstsq(secants.basis, exact - secants.beta)[0]) <= _NEWTON_UNTIL:
        secants.move_to(exact).measure()
