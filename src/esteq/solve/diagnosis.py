"""Say why a search failed, in the user's own names. A message states only what has been shown."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.compiler.transforms.gradient import Gradient
from esteq.errors import ConvergenceError, EsteqError, IdentificationError, PsiError, listing
from esteq.linalg.rank import SVD, equilibrate
from esteq.linalg.subspace import Undetermined
from esteq.linalg.tolerances import ROUNDING
from esteq.solve.fallbacks import sparsity
from esteq.solve.linearization import Linearization
from esteq.solve.loop import Search, SolverFailure
from esteq.solve.maximize import Objective
from esteq.solve.null_space import NullSpace, flat_directions
from esteq.solve.rays import Ray
from esteq.system.system import System

_NEARLY_ZERO = 1e-3  # a sum this small beside its standard error is not blamed for a failure
_ON_BOUND = 1e-9  # the relative distance at which a parameter is taken to lie on its bound
_SLIGHT, _MODERATE = 1e-6, 1e-2  # relative moves from the start, whose own bread may be singular by accident
_RUNAWAY = 100  # an objective that has gained so many times its size at the start is taken to be unbounded
_BESIDE_EDGE = 1e-5  # the relative distance within which steps uphill stall at the edge of a domain


def explain(
    system: System,
    start: Array,
    search: Search,
    failures: list[SolverFailure],
    ray: Ray | None = None,
    objective: Objective | None = None,
) -> EsteqError:
    """What some failed methods have shown, from the most specific cause to the least."""
    for failure in failures:
        if error := on_bound(search, failure.at, abs(start)):
            return error
    if objective and _is_unbounded(objective, start, failures):
        return wrong_extremum()
    if objective and (error := _on_edge(system, search, objective)):
        return error
    if ray:
        # ψ may fade along a ridge too. Where there are nuisances, though, a ridge may be allowed.
        ridge = None if search.has_nuisances else _unidentified(system, start, search)
        return ridge or _diverges(search, ray.moves, ray.origin.beta)
    if ends := [failure.at for failure in failures if failure.reason == "degenerate"]:
        return _degenerate(system, search, ends[-1])
    if objective and (error := _not_a_maximum(objective, failures)):
        return error
    last = next((failure.at for failure in failures[1:] if failure.reason == "singular"), None)
    if last is None and objective:
        last = objective.highest()
    return _unidentified(system, start, search) or _no_root(
        system, search, failures[0].at if last is None else last
    )


def _named(search: Search, marked: Array) -> str:
    return listing(name for name, mark in zip(search.names, marked, strict=True) if mark)


def _parameters(search: Search, marked: Array) -> str:
    return f"parameter{'s' if marked.sum() > 1 else ''} {_named(search, marked)}"


def _equations(system: System, marked: Array) -> str:
    marked = marked if system.left is None else marked @ abs(system.left) > 0
    places = np.flatnonzero(marked).tolist()
    words = [system.route.arrangement.equation(place) for place in places[:6]]
    return ", ".join([*words, "..."] if len(places) > 6 else words)


def _offer_nuisance(search: Search, marked: Array) -> str:
    """The remedy `nuisance=`, where the entry point has it and something would be left to estimate."""
    if search.nuisance is None or marked.all():
        return ""
    names = [name for name, mark in zip(search.names, marked, strict=True) if mark]
    listed = repr(names) if len(names) <= 8 else "[...]"
    return f" If only the other parameters matter, pass nuisance={listed}."


def explained(null: NullSpace, search: Search) -> Undetermined:
    """A null space of nuisance parameters, with the cause that a result shows for it."""
    directions = null.directions
    marked = np.any(directions, axis=0)
    names, several = _named(search, marked), marked.sum() > 1
    subject = f"The estimates of {names} are" if several else f"The estimate of {names} is"
    if null.infinite:
        cause = (
            f"{subject} infinite: psi fades to zero on the way, as for a level without events (separation)."
        )
    else:
        cause = f"{subject} not unique: other values solve the equations as well."
    return Undetermined(directions, cause, null.infinite)


def on_bound(search: Search, beta: Array, scale: Array | float = 0.0) -> EsteqError | None:
    """The error for a point that lies on a bound, or None if it does not.

    A bound of zero has no size of its own, so nearness to it is judged by each parameter's `scale`.
    """
    if search.bounds is None:
        return None
    of_size = np.where(
        np.asarray(scale) > 0, ROUNDING, _ON_BOUND
    )  # a parameter may be known to more digits than that
    pressed = np.isclose(beta, np.array(search.bounds), of_size, _ON_BOUND * scale).any(axis=0)
    if not pressed.any():
        return None
    name, value = search.names[pressed.argmax()], beta[pressed.argmax()]
    return ConvergenceError(
        f"The search ended with parameter {name!r} on its bound, {value:.6g}. An estimate there has no normal "
        f"limit, so no standard error is valid. Widen the bound, or hold it there with "
        f"fixed={{{name!r}: {value:.6g}}}.",
        search.history,
    )


def out_of_steps(search: Search) -> EsteqError:
    return ConvergenceError(
        f"No root was found in max_iter={search.max_iter} iterations. Allow more, or start closer.",
        search.history,
    )


def _diverges(search: Search, marked: Array, last: Array) -> EsteqError:
    names = _named(search, marked)
    subject = f"estimates of {names} diverge" if marked.sum() > 1 else f"estimate of {names} diverges"
    return ConvergenceError(
        f"There is no finite root on this path: the {subject} while psi fades to zero. In a binary or count model "
        "this is separation, where some columns predict some outcomes perfectly: drop or merge those columns. For a "
        "size or degrees of freedom, the data favour the limit, such as the Poisson or the normal: fit that. With a "
        f"redescending psi, start closer to the data.{_offer_nuisance(search, marked)}",
        [*search.history, last],
    )


def several_roots(search: Search, place: int, roots: list[Array]) -> EsteqError:
    return ConvergenceError(
        f"There are several roots, with {search.names[place]!r} near "
        f"{', '.join(f'{beta[place]:.4g}' for beta in roots)}, and the start leads to none of them. "
        "Set init near the one that you mean.",
        search.history,
    )


def _degenerate(system: System, search: Search, beta: Array) -> EsteqError:
    _, jacobian, meat, _ = system.sums(beta, jacobian=True, meat=True)
    vanishing = np.sqrt(meat.diagonal()) <= ROUNDING * abs(jacobian) @ system.magnitude(beta)
    marked = abs(system.directions) @ jacobian[vanishing].any(axis=0) > 0
    return IdentificationError(
        f"At the only root found, the equation or gradient of {_named(search, marked)} is zero in every row whatever "
        "the data, as for a variance that enters as a square and is estimated at zero. Such a point has no valid "
        "standard error. Start elsewhere, hold the parameter there with fixed=, or leave it out."
    )


def not_finite_downstream(block: System, start: Array, beta: Array, search: Search) -> EsteqError:
    """For a step of a stack that is finite at the start, and not at `beta`, where the earlier steps are solved."""
    moved = np.flatnonzero(beta != start)
    is_needed = [
        np.isfinite(block.total(np.where(np.arange(len(beta)) == j, start, beta))).all() for j in moved
    ]
    blamed = moved[is_needed] if any(is_needed) else moved
    values = ", ".join(f"{search.names[place]!r} = {beta[place]:.4g}" for place in blamed[:6])
    return PsiError(
        f"psi is finite at the start, but not in {_equations(block, np.ones(block.k, bool))} once the equations "
        f"before it are solved, with {values}. That happens to the logarithm of a risk without events, or a ratio "
        "to one, which has no finite estimate. Leave it out, or use a difference."
    )


def _on_edge(system: System, search: Search, objective: Objective) -> EsteqError | None:
    """The error for an objective that rises up to where it stops being finite, or None if it was not seen to."""
    if (top := objective.highest()) is None:
        return None
    total, _, meat, _ = system.sums(top, meat=True)
    uphill = system.directions @ np.sign(total) * (abs(total) > _NEARLY_ZERO * np.sqrt(meat.diagonal())).any()
    moves = np.diag(uphill * _BESIDE_EDGE * (abs(top) + _BESIDE_EDGE))
    marked = np.array([move.any() and not objective.at(top + move) > -np.inf for move in moves])
    if not marked.any():
        return None
    return ConvergenceError(
        f"The function improves right up to the edge of its domain, in {_parameters(search, marked)} at "
        f"{np.array2string(top[marked], precision=4, threshold=8)}, as when a probability reaches 0 or 1 or the "
        "support depends on a parameter. An optimum there is no root of the gradient, and has no normal limit. Hold "
        "the parameter with fixed=, or use a model that stays inside, such as one with a logit link.",
        [*search.history, top],
    )


def _is_unbounded(objective: Objective, start: Array, failures: list[SolverFailure]) -> bool:
    """Whether an objective that curved upward near the start has since grown out of all proportion."""
    if failures[0].reason != "indefinite" or (top := objective.highest()) is None:
        return False
    level = objective.at(start)
    return objective.at(top) > level + _RUNAWAY * abs(level)


def _not_a_maximum(objective: Objective, failures: list[SolverFailure]) -> EsteqError | None:
    ends = [objective.at(failure.at) for failure in failures if failure.reason == "not a maximum"]
    if np.isnan(ends).any():
        return PsiError(
            "The function is NaN where its gradient is zero. If a probability only rounds to 0 or 1 there, and gives "
            "0 * log(0), write it with np.logaddexp, scipy.special.log_expit, log_ndtr or xlogy. If one passes 1, or "
            "a variance turns negative, the model leaves its domain: use one that stays inside, or set bounds."
        )
    return wrong_extremum() if ends else None


def wrong_extremum() -> EsteqError:
    return IdentificationError(
        "No optimum was found: the function improves without limit, or its gradient is zero only at a saddle "
        "or at the wrong kind of extremum (a minimum of a likelihood, or a maximum of a loss). Check the sign "
        "of the function, and try another init."
    )


def _unidentified(system: System, start: Array, search: Search) -> EsteqError | None:
    """The error for a bread that is singular wherever it is looked at, or None if it is not."""
    points = [system.nudged(start, by) for by in (_SLIGHT, _MODERATE, 1.0)]
    points.append(system.nudged(np.where(system.directions.any(axis=1), 0, start), _SLIGHT))
    if any(_is_regular(system, point) for point in points):
        return _curved_ridge(system, points, search)
    pattern = sparsity(system, start)
    if not pattern.any(axis=0).all():
        unused = abs(system.directions) @ ~pattern.any(axis=0) > 0
        return IdentificationError(
            f"psi does not depend on {_parameters(search, unused)} near the start. Look for a wrong index or key "
            "in psi, or a column of zeros such as an empty category; if psi is flat there, as a redescending one "
            f"is far from the data, start closer.{_offer_nuisance(search, unused)}"
        )
    # An equation that is zero in every row is that of an empty cell, and the fault is with what needs that cell.
    if (constant := ~pattern.any(axis=1) & (system.sums(points[0], meat=True).meat.diagonal() != 0)).any():
        return IdentificationError(
            f"No parameter appears in {_equations(system, constant)} of psi, so there are too few "
            "equations to determine them all. Look for a wrong index or key in psi."
        )
    spaces = [null for point in points if (null := flat_directions(system, point))]
    if not spaces:
        return None
    null = min(spaces, key=lambda null: len(null.left))  # elsewhere, ψ may be flat as well
    if len(null.left) == system.k or not null.is_structural():
        return None
    marked = np.any(null.directions, axis=0)
    if system.nobs < system.k:
        why = f"There are fewer rows ({system.nobs}) than parameters. Use more data or a smaller model."
    else:
        why = (
            "Their columns are collinear, exactly or too nearly for double precision, or a cell is empty, or the "
            "equations repeat one another. Drop one of them, or centre the columns."
        )
    return IdentificationError(
        f"The bread is singular: {_parameters(search, marked)} cannot be told apart. {why}"
        f"{_offer_nuisance(search, marked)}"
    )


def _is_regular(system: System, beta: Array) -> bool:
    try:
        Linearization(system, beta)
    except SolverFailure:
        return False
    return system.route.exact or flat_directions(system, beta) is None  # differences may invert mere noise


def _curved_ridge(system: System, points: list[Array], search: Search) -> EsteqError | None:
    """The error for a function whose rows all stay level in some direction, wherever they are looked at.

    If that direction turns, the bread is singular at the optimum alone. The gradients' meat is so everywhere.
    """
    if not isinstance(system.route.psi.function, Gradient) or system.nobs <= system.k:
        return None
    meats = (system.sums(point, meat=True).meat for point in points)
    ranked = [SVD.equilibrated(meat) for meat in meats if np.isfinite(meat).all()]
    best = max(ranked, key=lambda parts: parts.rank, default=None)
    if best is None or best.rank == system.k:
        return None
    marked = abs(system.directions) @ best.undetermined > 0
    return IdentificationError(
        f"The function is level along a ridge, so {_parameters(search, marked)} cannot be told apart: other values "
        f"fit every row as well. Hold one with fixed=, or leave it out.{_offer_nuisance(search, marked)}"
    )


def _no_root(system: System, search: Search, last: Array) -> EsteqError:
    """The error that says no more than how things stand at the last point."""
    history = [*search.history, last]
    total, jacobian, meat, _ = system.sums(last, jacobian=True, meat=True)
    rounding = np.nan_to_num(ROUNDING * abs(jacobian) @ system.magnitude(last), posinf=0)
    unmet = ~(abs(total) <= _NEARLY_ZERO * np.sqrt(meat.diagonal()) + rounding)
    point = np.array2string(last, precision=4, threshold=8)
    if unmet.any() and isinstance(system.route.psi.function, Gradient):
        marked = abs(system.directions) @ unmet > 0
        return ConvergenceError(
            f"No optimum was found: at the last point reached, {point}, the gradient in "
            f"{_parameters(search, marked)} is not zero. If an estimate there is extreme, the data may favour a "
            "limit, such as a variance of zero or a correlation of one: fit that. Otherwise try another init.",
            history,
        )
    if unmet.any():
        return ConvergenceError(
            f"No root was found for {_equations(system, unmet)}: at the last point reached, "
            f"{point}, the sum is still far from zero. The equations may "
            "have no solution for these data. Check psi and its domain, or try another init.",
            history,
        )
    marked, offer = np.any(system.directions, axis=1), ""
    if (null := flat_directions(system, last)) is not None:
        marked = np.any(null.directions, axis=0)
        offer = _offer_nuisance(search, marked)
    elif np.isfinite(jacobian).all():  # name those in the direction that the bread determines least
        rows, columns = equilibrate(jacobian)
        weakest = abs(np.linalg.svd(jacobian * rows[:, None] * columns)[2][-1])
        marked = abs(system.directions) @ (weakest > _NEARLY_ZERO) > 0
    return ConvergenceError(
        "No root could be verified: the equations are nearly zero at the last iterate, but psi is flat or not "
        f"smooth there, so it does not determine {_parameters(search, marked)}. The estimates may not be identified. "
        f"Try another init, or a smaller model.{offer}",
        history,
    )
