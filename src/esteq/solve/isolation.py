"""Whether a root is isolated: ψ must respond to a small move as the bread says.

That is the Newton–Kantorovich condition that the bread barely changes near the root. It fails on a ridge of roots,
at a double root, where ψ has rounded to its limit, and where the sums are zero by an accident of rounding.

Newton's last step is often evidence enough. Otherwise a probe costs one pass, or two where ψ may have a kink.
"""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.linalg.rank import triangular_root
from esteq.solve.linearization import ROUNDING_MARGIN, Linearization, moved
from esteq.solve.loop import NEAR, SolverFailure
from esteq.solve.newton import Solution

_PROBE = 1e-5  # standard errors: far above rounding, far below any curvature that leaves errors meaningful
_LEAST_UNIT = 1e-6  # of a parameter's size, in place of a smaller error, lest rounding swallow the probe
_MAX_SURPRISE = 0.3  # the share of a probe by which the response may differ; Kantorovich's bound is a half
_MAX_SURPRISE_OF_LAST_STEP = 0.1  # stricter, since the probe is the second chance
_WELL_CONDITIONED = 1e4  # below this, one direction speaks for all
_CANCELLED = 1e-3  # the least share of its terms that a standard error is taken to have
_ROWS_PER_GROUP = 200  # with more rows for each parameter, a small group is unlikely and dear to seek
_MAX_CHANGE = 1.5  # the factor by which the bread may change over the last step; at a double root it is 2
_MAX_KINK = 1e3  # the factor by which the slope may change at a kink that passes through the root


def small_move(unit: Array) -> Array:
    """A move by which to probe a root. It is uneven, so that no structure cancels it."""
    return _PROBE * unit * (1.5 + np.cos(np.arange(len(unit))))


def require_isolated(solution: Solution) -> None:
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
    # A root that is not isolated fails as "singular": its bread is so, or would be at the exact root.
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
    """Kantorovich's condition itself, which costs a Jacobian. A perfect fit is rounding throughout, and passes.

    One step may cross a kink, so the next is tried too. Toward a double root, every step halves the bread.
    """
    if here.is_rounding.all():
        return True
    for _ in range(2):
        there = Linearization(here.system, here.beta + moved(here.system, here.step))
        if there.system is here.system and _is_within_factor(
            here.bread.solve(there.bread.matrix), _MAX_CHANGE
        ):
            return True
        here = there
    return False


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
    """Whether a move changes Σψ as the bread says, or as a comparable bread at its end does."""
    system, beta = here.system, here.beta + moved(here.system, move)
    if system.right is None:
        move = beta - here.beta  # as it was rounded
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
    if as_expected or (abs(change - ratio @ move) <= allowed).all():  # the latter is a kink
        return _is_within_factor(ratio, _MAX_KINK)
    # A parameter that is known to many digits must be moved far, so that the others feel its curvature, as a
    # variance does a mean's. Then the two breads explain the change between them, by the trapezoidal rule.
    is_curvature = (abs(change - (move + ratio @ move) / 2) <= allowed).all()
    return bool(is_curvature) and _is_within_factor(ratio, _MAX_CHANGE)
