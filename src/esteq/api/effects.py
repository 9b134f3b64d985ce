"""From a ψ with `Effects` in its start to a verified root."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.api.sums import with_sums
from esteq.compiler.plain.psi import Psi
from esteq.compiler.transforms.gradient import Gradient
from esteq.data.arrays import as_vector
from esteq.data.base import Data
from esteq.data.effects import Effects, shared_groups
from esteq.data.params import Layout, flatten
from esteq.data.rows import Rows, as_freq, as_weights
from esteq.effects import checks
from esteq.effects.equations import Bordered, psi_with_offsets
from esteq.effects.influence import EffectsInfluence, PartialledScores
from esteq.effects.newton import solved
from esteq.effects.orthogonal import orthogonalised
from esteq.effects.profile import Profiled, profiled_system
from esteq.effects.result import Absorbed
from esteq.effects.solution import PartialledRows, Solution
from esteq.effects.state import State
from esteq.errors import ConvergenceError, EsteqError, IdentificationError, InputError, PsiError, listing
from esteq.linalg.graph_solver import Unsolved
from esteq.solve.diagnosis import wrong_extremum
from esteq.solve.loop import SolverFailure
from esteq.solve.pairing import equations_for
from esteq.solve.root import Root
from esteq.system.build import choose_route
from esteq.system.nonfinite import not_finite, require_no_hidden_nan
from esteq.system.pool import single_threaded_blas
from esteq.system.system import System

_SCALES = 1.0, 1e3, 1e6  # of the moves in which a jump is looked for, before the effects' own scale is known
_REACH = 3  # standard errors around a root, within which ψ must not jump
# A δ other than the one at which ψ was recorded, so that one comparison shows a lost derivative.
_OFF_ZERO = 1e-3
_UNSOLVED = "The linear equations of the effects did not converge."


def other_parameters(init: Mapping[Any, Any], effects: Mapping[Any, Effects]) -> tuple[Array, Layout]:
    """The start of the other parameters, of which there may be none, and their layout."""
    theta, whole = _flattened(init, effects)
    return np.delete(theta, [part.start for part in whole.parts if part.path[0] in effects]), whole.without(
        effects
    )


def _flattened(init: Mapping[Any, Any], effects: Mapping[Any, Effects]) -> tuple[Array, Layout]:
    """With each factor's δ in the place of its `Effects`."""
    return flatten({key: 0.0 if key in effects else value for key, value in init.items()})


def system_of(call: Any) -> System:
    """The system of a `Call` for its other parameters, in which the effects are profiled out."""
    effects, (theta, whole) = call.effects, _flattened(call.init, call.effects)
    psi, factors = Psi(call.function, call.data, whole), shared_groups(effects)
    n = len(factors[0].codes)
    rows = Rows(psi.n_data or n, psi.index)
    for (key, one), groups in zip(effects.items(), factors, strict=True):
        for column in one.columns:
            rows.check(column, len(groups.codes), f"the Effects {key!r}")
    psi = psi_with_offsets(psi, effects, n)
    psi.repeats = None if call.freq is None else len(as_vector(call.freq, "freq"))
    try:
        route = choose_route(psi, theta)
    except PsiError as error:
        error.add_note(
            f"Each of the Effects ({listing(effects)}) counts as one parameter, with one number in each row."
        )
        raise
    if route.arrangement.n != n:
        raise PsiError(
            f"psi returned {route.arrangement.n} rows, but its Effects have {n} labels. They must agree."
        )
    data = Data(rows, as_weights(call.weights, rows), as_freq(call.freq, rows))
    if call.sums and type(psi.function) is not Gradient:
        route = with_sums(System(route, data, influence_rows=call.influence_rows), theta).route
        theta = getattr(route, "start", theta)  # with the values of any sums
    bordered = Bordered(route, effects, factors, call.layout)
    return replace(profiled_system(bordered, data, theta[bordered.betas]), influence_rows=call.influence_rows)


def paired_equations(system: System, beta: Array, free: Array, names: tuple[str, ...]) -> Array:
    """`equations_for`, decided on ψ itself, in which each factor is one more free parameter."""
    route: Any = system.route
    bordered = route.bordered
    equations, places = bordered.beta_equations, bordered.betas
    wider, labels = (
        np.ones(bordered.route.arrangement.q, bool),
        np.full(bordered.route.arrangement.q, "", object),
    )
    wider[places], labels[places] = free, names
    kept = equations_for(System(bordered.route, system.data), bordered.theta(beta), wider, tuple(labels))[
        :, equations
    ]
    if (found := kept.any(axis=1)).sum() != free.sum():
        raise InputError(
            "The equations of the fixed parameters cannot be told. Return a dict with the keys of init."
        )
    return kept[found]


def solve_with_effects(problem: Any, search: Callable[[Any], Root]) -> Root:
    """`Problem.solve`: the root that `search` finds, with ψ's route checked against the plain function there."""
    route: Profiled = problem.system.route
    bordered, state, failure = route.bordered, route.initial, None
    with single_threaded_blas(), np.errstate(all="ignore"):
        checks.require_same_order(state)
        try:
            if route.exact:
                checks.refuse_jumps(state, 1.0)
            root = search(problem) if len(problem.start) else _of_effects_alone(problem)
        except (EsteqError, Unsolved) as error:
            failure = error
        else:
            route.anchor = route.solution(root.params)
            state = route.anchor.state  # type: ignore[union-attr]
        if other := bordered.fallback(state.offsets, bordered.theta(state.beta, _OFF_ZERO), state.data):
            again = profiled_system(replace(bordered, route=other), route.data, route.initial.beta).route
            return solve_with_effects(replace(problem, system=replace(problem.system, route=again)), search)
        if failure is not None:
            raise _explained(problem, failure)
        _check(state, root)
        return _reported(route, root)


def _of_effects_alone(problem: Any) -> Root:
    """The root where there is no other parameter, and so nothing for the solver to verify."""
    require_effects(problem, problem.start)
    return Root(problem.system, problem.start, (), problem.start, *np.zeros((3, 0, 0)))


def near_root(problem: Any) -> Array:
    """A start for the solver: the root itself if Newton's method finds it in all the parameters at once."""
    system, start = problem.system, problem.start
    route: Profiled = system.route
    if problem.bounds is None and problem.max_iter is None:
        identity = np.eye(len(start))
        basis = identity if system.left is None else system.left, system.directions
        with suppress(SolverFailure):
            return route.settle(
                solved(route.initial.moved(start, route.initial.alphas), basis, cold=True)
            ).state.beta
    require_effects(problem, start)
    return start


def require_effects(problem: Any, beta: Array) -> None:
    """Raise unless the effects can be solved for at a point, since a search from there would only fail slowly."""
    route = problem.system.route
    if route.solution(beta) is None:
        if route.failure.reason == "degenerate":
            raise IdentificationError(
                "Every row is separated: each level's psi fades to zero as its effect goes to infinity, as when the "
                "outcome does not vary within any level. Nothing is left to estimate the other parameters from."
            )
        raise ConvergenceError(
            f"The equations of the effects ({listing(problem.system.route.bordered.effects)}) could not be solved at "
            "the start. Check that each can be zero for some value of its effect, or try another init or "
            "Effects(..., start=).",
            [beta],
        )


def _explained(problem: Any, error: Exception) -> Exception:
    """The most specific cause of a failure that can be shown."""
    route: Profiled = problem.system.route
    state: State = route.initial if route.anchor is None else route.anchor.state
    if route.anchor is None:
        state = state.moved(problem.start, state.alphas)
        faults = state.over_systems(lambda system, theta: [not_finite(system, theta)])
        if fault := next(filter(None, faults), None):
            return fault
    for scale in _SCALES:
        checks.refuse_jumps(state, scale)
    with suppress(FloatingPointError, Unsolved):
        checks.require_sound(orthogonalised(state))
    # Where the estimates have run off, psi may be flat in any direction, which says nothing of the effects.
    if route.anchor is not None and not isinstance(error, InputError | ConvergenceError):
        free = problem.system.directions.any(axis=1)
        free &= True if problem.nuisance is None else ~problem.nuisance
        if absorbed := checks.absorbed_error(route.anchor, problem.names, free, problem.nuisance is not None):
            return absorbed
    if isinstance(error, Unsolved):
        return ConvergenceError(_UNSOLVED)
    return error


def _check(state: State, root: Root) -> None:
    """What concerns the effects at a root."""
    checks.refuse_jumps(state, state.units, _REACH * abs(root.basis) @ root.direction_errors())
    checks.require_sound(state)
    state.over_systems(require_no_hidden_nan)
    is_gradient = type(state.equations.route.psi.function) is Gradient
    if is_gradient and min(map(np.min, state.bread.table.diagonals)) < 0:
        raise wrong_extremum()


def _reported(route: Profiled, root: Root) -> Root:
    """The root on the rows that count, with what a fit and its covariances need of the effects."""
    assert route.anchor is not None
    route.result = Absorbed(route.anchor, route.data)
    route.reported = data = route.result.data
    route.influence_type, route.scores_type = EffectsInfluence, PartialledScores
    unrestricted = root.unrestricted and replace(root.unrestricted, data=data)
    return replace(root, system=replace(root.system, data=data), unrestricted=unrestricted)


def partialled_at_start(system: System) -> Array:
    """The scores of a linear ψ at its start, in every stored row, with the effects partialled out."""
    with np.errstate(all="ignore"):
        state = orthogonalised(system.route.initial)  # type: ignore[attr-defined]
        try:
            state.effects_step()
        except Unsolved:
            raise ConvergenceError(_UNSOLVED) from None
        return PartialledRows(Solution(state), state.data).partialled(slice(0, state.data.n)).scores.dense
