"""The checks that a point must pass to be reported as a root. Only `refits` has its own, for batches.

1. The bread is invertible and accurate, and Newton's step is negligible. A `Solution` has shown this.
2. The root is isolated: the bread barely changes near it (`isolation`).
3. The data have a say: no equation vanishes there whatever they are (`degeneracy`).
4. If ψ jumps nearby, the bread is that of secants, since the pointwise derivative misses the jumps.

Linear equations need only the first. A root on a jump has no derivative to check: it must instead be a point
where every sum changes sign (`Secants.changes_sign`).
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from esteq._types import Array
from esteq.compiler.unrecorded.secants import across_steps
from esteq.errors import CovarianceError, NotARootError
from esteq.linalg.bread import Bread
from esteq.solve.crossing import find_crossing
from esteq.solve.degeneracy import require_data
from esteq.solve.isolation import require_isolated
from esteq.solve.jumps import find_jump, search_directions
from esteq.solve.linearization import Linearization, moved
from esteq.solve.loop import Search, SolverFailure, singular_as_failure
from esteq.solve.newton import Solution, newton
from esteq.solve.root import Root
from esteq.solve.secants import Secants, secant_steps
from esteq.system.system import System

GIVEN_TOLERANCE = 0.1  # standard errors, within which a point from elsewhere counts as a root
_OWN_TOLERANCE = 0.05  # of the secants' steps, within which Newton's root stands although ψ jumps
_GIVEN_DIGITS = 1e-8  # the relative error of estimates from elsewhere, for those whose errors are zero
_STEP_REACH = 3  # standard errors; a step in an equation without data that is further away has no effect
_STAND_IN = 1e-5  # of a parameter's size, in place of an error of zero
_ROWS_WITHOUT_DATA = 100  # enough for an equation without data, which is the same in every row
_JUMP_MARGIN = 1e5  # how far a row of ψ must be above rounding for a jump to show in it


def verify(solution: Solution, search: Search, *, seek_jumps: bool = True) -> Root:
    """The root where Newton's method stopped. Raises `SolverFailure` if it is none."""
    last = solution.last
    if not last.system.route.linear:
        require_isolated(solution)
        require_data(last)
        if seek_jumps and _jumps_near(last):
            return root_by_secants(last.system, last.beta, search, secant_steps(last))
    return _root(last, search, search.inside(last.refined()), np.zeros(len(last.step)))


def root_by_secants(system: System, beta: Array, search: Search, steps: Array | None = None) -> Root:
    """The root of equations that may jump. Given the secants' `steps`, `beta` is taken to be near it already."""
    with singular_as_failure(beta):
        secants = Secants(system, beta, search, steps)
        if steps is not None:
            secants.measure()
        if steps is None or not secants.changes_sign(_OWN_TOLERANCE):
            find_crossing(secants)
        if jumps := secants.jumps():
            return secants.root(jumps)
    return verify(newton(system, secants.beta, search), search, seek_jumps=False)  # continuous after all


def verify_given(system: System, at: Array, search: Search) -> Root:
    """The root at estimates from elsewhere, which stay as they are. Raises `NotARootError` if they are too far."""
    here, failure = None, None
    try:
        here = Linearization(system, at)
        is_near = (abs(here.step) <= GIVEN_TOLERANCE * here.unit + here.rounding[1]).all()
        if is_near and not system.route.linear:
            require_isolated(Solution(here))
            require_data(here)
    except SolverFailure as error:
        failure = error
    if system.route.may_jump and (here is None or failure or _jumps_near(here)):
        with suppress(SolverFailure), singular_as_failure(at):
            steps = None if here is None else secant_steps(here)
            secants = Secants(system if here is None else here.system, at, search, steps)
            secants.measure()
            if jumps := secants.jumps():
                root = secants.root(jumps)
                if not secants.changes_sign(GIVEN_TOLERANCE):
                    require_near(root, at + root.basis @ root.inverse @ root.total)
                return root
    if here is None or failure:
        raise failure or SolverFailure("singular", at)
    root = _root(here, search, at, here.sums.total)
    require_near(root, at + moved(here.system, here.step), abs(root.basis) @ here.rounding[1])
    return root


def require_near(root: Root, other: Array, rounding: Array | float = 0.0) -> None:
    """Refuse estimates that are further from `other` than a small part of their standard errors."""
    shift, se = other - root.params, root.standard_errors()
    allowed = GIVEN_TOLERANCE * se + _GIVEN_DIGITS * abs(root.params) + rounding
    if (abs(shift) <= allowed).all():
        return
    worst = int(np.argmax(np.nan_to_num(abs(shift) / allowed)))
    finding = f"solving them would move {root.names[worst]!r} by about {abs(shift[worst]):.3g}"
    raise NotARootError(
        f"The point given is not near a root of the equations: {finding}, so a sandwich there means nothing. Check "
        "that psi, the data and the weights are those of the other fit, or pass the point as init to esteq.fit.",
        finding,
    )


def _root(here: Linearization, search: Search, params: Array, total: Array) -> Root:
    bread = here.bread
    root = Root(here.system, params, search.names, total, bread.matrix, bread.inverse, here.sums.meat)
    route = here.system.route
    return _across_fine_steps(root) if route.may_jump and route.deterministic.any() else root


def _across_fine_steps(root: Root) -> Root:
    """Mend the bread of equations without data that move in steps, as rounding and bisection do."""
    system, se = root.system, root.direction_errors()
    marked = system.route.deterministic
    if system.left is not None:
        marked = ~np.any(system.left[:, ~marked], axis=1)
    if not marked.any():
        return root
    # A parameter whose error is zero may be one whose derivative was lost, and needs a step all the same.
    lengths = np.where(se > 0, se, _STAND_IN * (system.magnitude(root.params) + _STAND_IN))
    moves = _STEP_REACH * (root.basis * lengths).T
    if not system.route.may_jump_among([root.params, *(root.params + moves), *(root.params - moves)]):
        return root
    sample, share = system.pilot(_ROWS_WITHOUT_DATA, above=10 * _ROWS_WITHOUT_DATA) or system, 1.0
    if sample is not system:
        share = abs(root.bread[marked]).sum() / abs(sample.jacobian(root.params)[marked]).sum()
    local = -root.bread[marked] * lengths
    try:
        slopes = across_steps(
            lambda beta: share * sample.total(beta)[marked], root.params, root.basis * lengths, local
        )
    except CovarianceError as error:
        return replace(root, withheld=str(error))
    if slopes is local:
        return root
    bread = root.bread.copy()
    bread[marked] = -slopes / lengths
    return replace(root, bread=bread, inverse=Bread(bread).inverse, smoothed=True)


def _jumps_near(here: Linearization) -> bool:
    system = here.system
    if not system.route.may_jump:
        return False
    steps = secant_steps(here)
    reaches = np.array([moved(system, steps @ direction) for direction in search_directions(system.k)])
    above_rounding = here.spread * system.nobs**0.5 > _JUMP_MARGIN * here.rounding[0]
    return find_jump(system, here.beta, reaches, above_rounding, sums=here.sums) is not None
