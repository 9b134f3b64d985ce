"""The checks that a point must pass to be reported as a root. Only `refits` has its own, for batches.

1. The bread is invertible and accurate, and Newton's step is negligible. A `Solution` has shown this.
2. The root is isolated: ψ responds to a small move as the bread says. That is the Newton–Kantorovich condition
   that the bread barely changes near the root. It fails on a ridge of roots, where ψ has rounded to its limit,
   and where the sums are zero by an accident of rounding.
3. The data have a say: no equation vanishes there whatever they are.
4. If ψ jumps nearby, the bread is that of secants, since the pointwise derivative misses the jumps.

Linear equations need only the first. A root on a jump has no derivative to check: it must instead be a point
where every sum changes sign (`Secants.changes_sign`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.agreement import nudged
from esteq.compiler.plain.psi import Psi
from esteq.compiler.plain.returns import Arrangement
from esteq.compiler.unrecorded.secants import across_steps
from esteq.errors import CovarianceError, NotARootError
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import dense
from esteq.linalg.rank import triangular_root
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.solve.crossing import find_crossing
from esteq.solve.jumps import find_jump, search_directions
from esteq.solve.linearization import ROUNDING_MARGIN, Linearization, moved
from esteq.solve.loop import NEAR, Search, SolverFailure, singular_as_failure
from esteq.solve.newton import Solution, newton
from esteq.solve.root import Root
from esteq.solve.secants import Secants, secant_steps
from esteq.system.changes import Inputs, arguments_of, closed_over
from esteq.system.route import Equations
from esteq.system.system import System

_PROBE = 1e-5  # standard errors: far above rounding, far below any curvature that leaves errors meaningful
_LEAST_UNIT = 1e-6  # of a parameter's size, in place of a smaller error, lest rounding swallow the probe
_MAX_SURPRISE = 0.3  # the share of a probe by which the response may differ; Kantorovich's bound is a half
_MAX_SURPRISE_OF_LAST_STEP = 0.1  # stricter, since the probe is the second chance
_WELL_CONDITIONED = 1e4  # below this, one direction speaks for all
_ALL_BUT_ZERO = 1e-4  # of a parameter's error, or of its size before the last step
_CANCELLED = 1e-3  # the least share of its terms that a standard error is taken to have
_ROWS_PER_GROUP = 200  # with more rows for each parameter, a small group is unlikely and dear to seek
_MAX_CHANGE = 1.5  # the factor by which the bread may change over the last step; at a double root it is 2
_MAX_KINK = 1e3  # the factor by which the slope may change at a kink that passes through the root
_FAR_OUT = 1e6  # times its range, by which a column is moved to leave any stretch where ψ ignores it

GIVEN_TOLERANCE = 0.1  # standard errors, within which a point from elsewhere counts as a root
_OWN_TOLERANCE = 0.05  # of the secants' steps, within which Newton's root stands although ψ jumps
_GIVEN_DIGITS = 1e-8  # the relative error of estimates from elsewhere, for those whose errors are zero
_STEP_REACH = 3  # standard errors; a step in an equation without data that is further away has no effect
_FEW_ROWS = 100  # enough for an equation without data, which is the same in every row
_JUMP_MARGIN = 1e5  # how far a row of ψ must be above rounding for a jump to show in it


def verify(solution: Solution, search: Search, *, seek_jumps: bool = True) -> Root:
    """The root where Newton's method stopped. Raises `SolverFailure` if it is none."""
    last = solution.last
    if not last.system.route.linear:
        _require_isolated(solution)
        _require_data(last)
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
            _require_isolated(Solution(here))
            _require_data(here)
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
    shift, se = other - root.params, root.errors()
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
    lengths = np.where(se > 0, se, _PROBE * (system.magnitude(root.params) + _PROBE))
    moves = _STEP_REACH * (root.basis * lengths).T
    if not system.route.may_jump_among([root.params, *(root.params + moves), *(root.params - moves)]):
        return root
    sample, share = system.pilot(_FEW_ROWS, above=10 * _FEW_ROWS) or system, 1.0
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
    return find_jump(system, here.beta, reaches, above_rounding) is not None


# Is the root isolated?


def small_move(unit: Array) -> Array:
    """A move by which to probe a root. It is uneven, so that no structure cancels it."""
    return _PROBE * unit * (1.5 + np.cos(np.arange(len(unit))))


def _require_isolated(solution: Solution) -> None:
    """Fail unless Σψ responds to a small move, or did to the last step, as the bread says."""
    here = solution.last
    # At a kink ψ may be flat on one side alone, as Huber's is where a step has just pushed a residual out.
    sides = (1, -1) if here.system.route.may_kink else (1,)
    if len(sides) == 1 and here.distance <= NEAR and _last_step_responded(solution):
        return
    unit = np.maximum(here.se, _LEAST_UNIT * here.magnitude)
    unit = np.where(unit > 0, unit, _PROBE)
    # A probe cannot tell where rounding could explain any response, or where the last step is not short.
    is_blurred = here.distance > NEAR or (ROUNDING_MARGIN * here.rounding[1] > _PROBE * unit).any()
    if is_blurred and not _keeps_its_bread(here):
        raise SolverFailure("singular", here.beta)
    # Correlated parameters move together. Moved apart, they would go many times further than their errors say.
    # The ridge reaches the directions without variance, which are those of equations that have rounded to zero.
    ridge = unit**2 - here.se**2 + unit**2 / here.condition
    covariance = here.bread.sandwich(here.sums.meat) + np.diag(ridge)
    probe = triangular_root(covariance).dot(small_move(np.ones(len(unit))))
    # A small group may be flat and hardly show in the sums. It shows in the Jacobian, where that is affordable.
    thorough = len(sides) > 1 and here.system.route.exact and here.system.size <= _ROWS_PER_GROUP * len(unit)
    for side in sides:
        if not _responds(here, here.step + side * probe, unit, thorough=thorough):
            raise SolverFailure("singular", here.beta + moved(here.system, here.step + side * probe))


def _keeps_its_bread(here: Linearization) -> bool:
    """Kantorovich's condition itself, which costs a Jacobian. A perfect fit is rounding throughout, and passes."""
    if here.is_rounding.all():
        return True
    jacobian = here.system.jacobian(here.beta + moved(here.system, here.step))
    return _is_within_factor(-here.bread.solve(jacobian), _MAX_CHANGE)


def _is_within_factor(ratio: Array, factor: float) -> bool:
    """Whether the eigenvalues of the ratio of two breads are within this factor of one."""
    if abs(ratio - np.eye(len(ratio))).sum(axis=1).max() < 1 - 1 / factor:  # Gershgorin's bound
        return True
    if not np.isfinite(ratio).all():
        return False
    values = np.linalg.eigvals(ratio).real
    return bool(values.min() > 1 / factor and values.max() < factor)


def _last_step_responded(solution: Solution) -> bool:
    """Whether the last step has already shown what a probe would, which saves a pass over the rows."""
    here, previous = solution
    if previous is None or here.system.precise or here.condition > _WELL_CONDITIONED:
        return False
    if here.is_rounding.any():  # zero in every row, perhaps by rounding
        return False
    step = here.bread.solve(previous.sums.total - here.sums.total)
    taken = here.beta - previous.beta
    if here.system.right is not None:
        taken = np.linalg.lstsq(here.system.right, taken)[0]
    return here.length(step - taken) < _MAX_SURPRISE_OF_LAST_STEP * here.length(taken)


def _responds(here: Linearization, move: Array, unit: Array, *, thorough: bool) -> bool:
    """Whether a move changes Σψ as the bread says, or as a comparable bread beyond a kink does."""
    system, beta = here.system, here.beta + moved(here.system, move)
    total, jacobian, *_ = system.sums(beta, jacobian=thorough)
    response, expected = here.sums.total - total, here.bread.matrix.dot(move)
    rounding = ROUNDING_MARGIN * here.rounding[0]
    # An equation that has rounded to its limit has a slope on paper only.
    if (here.is_rounding & (abs(expected) > rounding + _MAX_KINK * abs(response))).any():
        return False
    change = here.bread.solve(response)
    # Where the terms of an error cancel, curvature is judged against the terms.
    scale = np.maximum(unit, _CANCELLED * abs(here.bread.inverse).dot(here.spread))
    allowed = _MAX_SURPRISE * abs(move / unit).max() * scale + ROUNDING_MARGIN * here.rounding[1]
    as_expected = bool((abs(change - move) <= allowed).all())
    if system.precise or (as_expected and not thorough):
        return as_expected
    ratio = -here.bread.solve(jacobian if thorough else system.jacobian(beta))
    is_kink = not as_expected and bool((abs(change - ratio @ move) <= allowed).all())
    return (as_expected or is_kink) and _is_within_factor(ratio, _MAX_KINK)


# Do the data have a say?


def _require_data(here: Linearization) -> None:
    """Refuse a root like s = 0 of s(y² − s²). A perfect fit also has errors of zero, but owes them to the data."""
    system = here.system
    # A parameter that ends all but at zero may be on its way there, and its error with it.
    se = here.se if system.right is None else abs(system.right) @ here.se
    to_zero = abs(here.beta + moved(system, here.step)) < _ALL_BUT_ZERO * (abs(here.beta) + se)
    if not (to_zero.any() or (here.se <= ROUNDING_MARGIN * here.rounding[1]).any()):
        return
    beta = np.where(to_zero, 0.0, here.beta)
    sample = system.pilot(0, above=system.size) or system  # rows at hand
    route = sample.route
    suspects = _vanishing(route.psi, route.arrangement, beta) & ~route.deterministic
    suspects[len(suspects) - route.psi.hidden :] = False  # a sum of constants has no other root
    if system.left is not None:
        suspects &= system.left.any(axis=0)
    # A linear equation has no other root to be mistaken for, so only a curved one is at fault.
    move = system.nudged(beta, 0.1) - beta
    once, twice = (dense(route.psi.matrix(beta + times * move, route.arrangement)).copy() for times in (1, 2))
    is_linear = (abs(twice - 2 * once) <= NEGLIGIBLE_PART * abs(once).max(axis=0)).all(axis=0)
    if is_linear[suspects].all():
        return
    # Profiled equations have no data to change, so ψ itself is asked. The effects are no data, and stay.
    plain, at, equations = route.with_effects_given(beta) or (route, beta, slice(None))
    for psi in _with_other_data(plain, nudged(at), spared=len(at) - len(beta)):
        with suppress(Exception):  # ψ may refuse such data
            if not _vanishing(psi, plain.arrangement, at)[equations][suspects].all():
                return
    raise SolverFailure("degenerate", beta)


def _vanishing(psi: Psi, arrangement: Arrangement, beta: Array) -> Array:
    """Marks the equations that are zero in every row at `beta`, but not beside it."""
    sizes = [abs(dense(psi.matrix(at, arrangement))) for at in (beta, nudged(beta))]
    at_root, nearby = (np.max(size, axis=0, where=np.isfinite(size), initial=0) for size in sizes)
    return at_root <= NEGLIGIBLE_PART * nearby


def _with_other_data(route: Equations, beta: Array, spared: int) -> Iterator[Psi]:
    """ψ with each column in turn, but for the last `spared`, reordered or moved out of its range."""
    psi, arrangement = route.psi, route.arrangement
    inputs = arguments_of(psi, arrangement.n)
    if inputs is None:
        closure = closed_over(psi, beta, arrangement, psi.matrix(beta, arrangement))
        if closure is None or not closure.rows:
            return
        inputs = Inputs(psi, closure.rows, closure=True)

    def shifted(by: float) -> Callable[[Array], Array]:
        def shift(x: Array) -> Array:
            if x.dtype.kind not in "iuf":
                return ~x if x.dtype.kind == "b" else x
            return x + by * (1 + np.nanmax(abs(x)))

        return shift

    for change in (shifted(1), lambda x: x[::-1], shifted(_FAR_OUT), shifted(-_FAR_OUT)):
        for target in count():
            places = count()
            changed = inputs.changed(lambda x: change(x) if next(places) == target else x)  # noqa: B023
            if next(places) - spared <= target:
                break
            yield changed
