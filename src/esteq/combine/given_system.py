"""The equations of a second step as functions of what it was given, which its own fit holds fixed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.effects.profile import Profiled
from esteq.errors import CovarianceError
from esteq.linalg.rank import SVD
from esteq.solve.jumps import Jump, find_jump, is_tied, search_directions
from esteq.solve.reweighted import reweighted_root
from esteq.solve.root import Root
from esteq.system.system import Sums, System

_REACH = 2  # standard errors of the given estimates, within which ψ is searched for jumps, and secants start
_BANDWIDTH_RATE = 0.3  # a secant spans n to this power of errors, as it does for a fit's own bread
_LARGE_JUMP = 0.3  # of the change within reach; with three steps there or fewer, no slope describes them


def widened(root: Root, places: Array) -> System:
    """The root's equations, differentiated along its own directions and then the given parameters."""
    axes = np.eye(len(root.params))[:, places]
    return replace(root.system, right=np.hstack([root.basis, axes]), precise=False)


def solved_again(root: Root, start: Array, multipliers: Array) -> Array:
    """The estimates when each row counts so many times, and the fixed parameters are as in `start`."""
    refit: Any = root.refit
    if callable(refit):
        return refit(multipliers, start=start)
    return reweighted_root(replace(root, params=start, unrestricted=None), multipliers).estimates


def derivative(system: System, beta: Array, places: Array, axes: Array) -> tuple[Array, bool]:
    """The derivative of the mean of Σψ in the given parameters, and whether ψ itself is smooth in them.

    The columns of `axes` are independent moves of those parameters by one standard error.
    """
    selection = np.eye(len(beta))[:, places]
    system, moves = replace(system, right=selection, precise=False), selection @ axes
    with np.errstate(all="ignore"):
        _, jacobian, meat, _ = sums = system.sums(beta, jacobian=True, meat=True)
        reaches = [_REACH * moves @ way for way in search_directions(axes.shape[1])] if axes.any() else []
        jumps, ties = _count_jumps(system, beta, reaches, sums)
        if jumps:
            if ties:
                raise CovarianceError(
                    "psi jumps in many rows at once as the given estimates move, as at a quantile of discrete data, so "
                    "their error cannot be carried through. Smooth the step, or take them as known constants."
                )
            secants = np.column_stack(
                [_secant(system, beta, move, np.sqrt(meat.diagonal())) for move in moves.T]
            )
            jacobian = (
                jacobian + (secants - jacobian @ axes) @ SVD(axes, np.linalg.norm(axes, axis=1)).inverse
            )
    if not np.isfinite(jacobian).all():
        raise CovarianceError(
            "psi has no finite derivative in the given estimates, so their error cannot be carried through."
        )
    return jacobian, not jumps


def _count_jumps(system: System, beta: Array, reaches: list[Array], sums: Sums | None = None) -> Array:
    """Two numbers that are zero unless ψ jumps within these reaches, and unless many rows jump together."""
    if isinstance(route := system.route, Profiled) and route.underlying.may_jump:
        # The profiled equations count as continuous, which was shown only in the parameters that are solved for.
        solution = route.solution(beta)
        assert solution is not None
        own = [route.bordered.theta(reach) for reach in reaches]
        return solution.state.over_systems(lambda local, theta: _count_jumps(local, theta, own))
    if route.may_jump:
        for reach in reaches:
            if jump := find_jump(system, beta, reach, sums=sums):
                is_single = (jump.before != jump.after).any()
                return np.array(
                    [1, is_single and is_tied(system, jump) and _is_large(system, jump, beta, reach)]
                )
    return np.zeros(2, int)


def _is_large(system: System, jump: Jump, beta: Array, reach: Array) -> bool:
    """Whether one jump is much of all the change within reach. That of one cluster among many is not."""
    gap = abs(system.total(jump.after) - system.total(jump.before))
    change = abs(system.total(beta + reach) - system.total(beta - reach))
    return bool((gap > _LARGE_JUMP * change)[jump.equations].any())


def is_unread(root: Root, places: Array, axes: Array) -> bool:
    """Whether ψ stays just as it is when these given parameters move by their errors."""
    moved = root.params.copy()
    moved[places] += axes.sum(axis=1)
    with np.errstate(all="ignore"):
        meats = [root.system.sums(beta, meat=True).meat for beta in (root.params, moved)]
    return bool(axes.any()) and np.array_equal(*meats)


def _secant(system: System, beta: Array, move: Array, spread: Array) -> Array:
    """The slope along a move. It is widened if too few rows would cross their jumps for it to be precise."""

    def across(width: float) -> Array:
        return (system.total(beta + width * move) - system.total(beta - width * move)) / (2 * width)

    first, wanted = across(_REACH), system.data.nobs**_BANDWIDTH_RATE / 2
    effect = np.max(abs(first) / spread, where=spread > 0, initial=1.0)
    wider = across(wanted / effect) if wanted / effect > _REACH else first
    return wider if np.isfinite(wider).all() else first
