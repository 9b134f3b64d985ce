"""Pose and solve a problem whose ψ holds sums over rows. Their parameters follow the user's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from esteq._revival import recalled
from esteq._types import Array
from esteq.errors import ConvergenceError, IdentificationError
from esteq.linalg.bread import Bread
from esteq.solve.diagnosis import wrong_extremum
from esteq.solve.jumps import search_directions
from esteq.solve.loop import Search
from esteq.solve.maximize import LevenbergMarquardt, Objective
from esteq.solve.root import Root
from esteq.system.build import route_like
from esteq.system.stacking import settled, stacked_route
from esteq.system.system import Sums, System

_REACH = 3  # standard errors, within which the function itself must not jump
_PERFECT_FIT = 1e-8  # errors under this share of the estimates are rounding, in which no jump can be told
_HELD = 1e5  # times the largest weight's root; the other moments then move a sum by 1e-10 of its error
_LEAST_SPREAD = 1e-3  # relative; a sum whose terms are all equal has no spread to be measured by

Limits = tuple[Array, Array]


def with_sums(system: System, start: Array) -> System:
    """A system in memory, with the equations of any sums in its ψ.

    With weights it stays as it is, and the check for dependence between rows explains why.
    """
    if system.influence_rows or system.data.counts is not None:
        return system
    route = stacked_route(system.route, start)
    return system if route is None else replace(system, route=route)


def extended(
    system: System, start: Array, names: tuple[str, ...], limits: Limits | None, free: Any, nuisance: Any
) -> tuple[Array, tuple[str, ...], Limits | None, Any, Any]:
    """The user's options for each parameter, followed by those of the sums: free, unbounded and no nuisance."""
    psi: Any = system.route.psi
    hidden = psi.hidden_names
    if (stored := recalled(names)) is not None:
        start = np.where(np.isnan(stored), start, stored)

    def padded(values: Any, fill: Any) -> Any:
        return None if values is None else np.pad(values, (0, len(hidden)), constant_values=fill)

    limits = limits and (padded(limits[0], -np.inf), padded(limits[1], np.inf))
    return settled(system, start), (*names, *hidden), limits, padded(free, True), padded(nuisance, False)


def holding_sums(system: System, beta: Array, factor: Array) -> Array:
    """GMM's factor L of the weights for the user's moments, extended so that the sums' own moments are met."""
    q, spread = len(factor), np.sqrt(system.sums(beta, meat=True).meat.diagonal())
    size = np.maximum(spread[q:], _LEAST_SPREAD * np.sqrt(system.nobs) * abs(beta[q - len(spread) :]))
    whole = np.diag(np.r_[np.zeros(q), _HELD * abs(factor * spread[:q]).max() / np.where(size > 0, size, 1)])
    whole[:q, :q] = factor
    return whole


class _Profile:
    """The user's own equations, with each sum at its value for the parameters. It serves for steps uphill."""

    def __init__(self, stack: System) -> None:
        psi: Any = stack.route.psi
        self._stack, self._shown = stack, stack.k - psi.hidden
        own = np.eye(stack.k)[: self._shown]
        self._own = stack.restricted(own, own.T)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def sums(self, beta: Array, **_: bool) -> Sums:
        total, J, meat, _ = self._stack.sums(settled(self._stack, beta), jacobian=True, meat=True)  # type: ignore[assignment]
        k = self._shown
        return Sums(
            total[:k], J[:k, :k] - J[:k, k:] @ np.linalg.solve(J[k:, k:], J[k:, :k]), meat[:k, :k], None
        )


def _values(stack: System, function: Callable[..., Any], start: Array) -> System:
    """The system of a loss or a log-likelihood, which has other sums than its gradient has."""
    psi: Any = stack.route.psi
    own, start = psi.as_written().with_function(function, 1), start[: psi.shown]
    return System(route_like(stack.route, stack.data, own, start), stack.data)


def reaches_from(root: Root) -> list[Array]:
    """The moves from an optimum along which a jump of its function is looked for."""
    axes = _REACH * root.basis * root.direction_errors()
    reaches = (axes @ direction for direction in search_directions(root.k))
    return [reach for reach in reaches if (abs(reach) > _PERFECT_FIT * abs(root.params)).any()]


def maximise_with_sums(
    problem: Any, function: Callable[..., Any], sign: int, require_continuous: Callable[..., None]
) -> tuple[Root, float]:
    """As `maximise`. The stack is no gradient, so the objective judges its root, and leads the way if need be."""
    stack, shown = problem.system, problem.layout.size
    values = _values(stack, function, problem.start)
    profile: Any = _Profile(stack)
    objective = Objective(lambda beta: values.total(settled(values, beta[:shown]))[0], sign)

    def is_maximum(root: Root) -> bool:
        curvature = -profile.sums(root.params).jacobian
        is_concave = root.smoothed or bool(root.undetermined) or Bread(curvature).is_definite
        return is_concave and objective.rose(problem.start, root.params)

    try:
        root = problem.solve()
    except (ConvergenceError, IdentificationError):
        root = None
    if root is None or not is_maximum(root):
        search = Search(problem.names, problem.bounds, problem.max_iter)
        with np.errstate(all="ignore"):
            top = LevenbergMarquardt(profile, objective, search, relative=False).run(problem.start)
        if not is_maximum(root := replace(problem, start=settled(stack, top)).solve()):
            raise wrong_extremum()
    at = settled(values, root.params[:shown])
    for reach in reaches_from(root):
        require_continuous(values, at, np.pad(reach[:shown], (0, len(at) - shown)))
    return root, sign * objective.at(root.params)
