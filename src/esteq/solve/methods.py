"""The two ways to a verified root: Newton's method where ψ is continuous, and secants where it jumps."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from esteq._types import Array
from esteq.compiler.lower.reuse import Reuse
from esteq.solve.course import Course, Stalled, stalling
from esteq.solve.jumps import find_jump, mixture
from esteq.solve.local import Local
from esteq.solve.newton import CHEAP, FEW, Newton
from esteq.solve.root import Root
from esteq.solve.secants import Secants, half_width, square_root
from esteq.system.system import System


def steps_from(local: Local) -> Array:
    """Steps for secants, in the directions of `local.system`, from the pointwise bread."""
    meat = local.sums.meat
    stand_in = np.where(local.spread > 1e4 * local.noise, 0, 1e-2 * abs(local.bread) @ local.se)
    return half_width(local.system) * local.inverse @ square_root(meat + np.diag(stand_in**2))


def jumps_near(local: Local) -> bool:
    if not local.system.route.may_jump:
        return False
    reach = local.moved(steps_from(local) @ mixture(len(local.se))) - local.beta
    above_rounding = local.spread * local.system.nobs**0.5 > 1e7 * local.noise
    return find_jump(local.system, local.beta, reach, above_rounding) is not None


def sample_size(system: System, course: Course) -> int:
    """How many rows to search first, or zero if the search should use them all."""
    n, k = system.size, system.k
    size = max(1000, 25 * k, min(max(4000, (250 if k <= FEW else 600) * k), n // 8), int(n**0.7))
    many = (n > 4 * size and n * max(k, 2.5) > CHEAP) or system.partitioned
    return size if many and not system.route.linear and course.max_iter is None else 0


def _newton(system: System, start: Array, course: Course, definite: bool, patient: bool) -> Local:
    """From the root of a subsample, if there are many rows."""
    few = system.subsample(size) if (size := sample_size(system, course)) else None
    if few is not None:
        with suppress(Stalled):  # it may lack a rare category, which costs time alone
            tolerance = 0.03 if system.partitioned else 0.3
            with Reuse():
                guide = Newton(Course(course.names, course.bounds), definite, tolerance, patient).run(
                    few, start
                )
            return Newton(course, definite, patient=patient).run(system, start, guide)
    return Newton(course, definite, patient=patient).run(system, start)


def by_newton(
    system: System, start: Array, course: Course, *, definite: bool = False, patient: bool = False
) -> Root:
    """Newton's root. If ψ jumps near it, the bread is smoothed."""
    local = _newton(system, start, course, definite, patient)
    if jumps_near(local):
        return by_secants(local.system, local.beta, course, steps_from(local))
    return local.root(course, course.inside(local.polished()))


def by_secants(system: System, beta: Array, course: Course, steps: Array | None = None) -> Root:
    """The root by secants. Given their `steps`, `beta` is taken to be near it already."""
    with stalling(beta):
        secants = Secants(system, beta, course, steps)
        if steps is not None:
            secants.measure()
        if steps is None or not secants.changes_sign(0.05):
            secants.solve()
        if jumps := secants.jumps():
            return secants.root(jumps)
    local = Newton(course).run(system, secants.beta)
    return local.root(course, course.inside(local.polished()))
