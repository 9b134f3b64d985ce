"""Say why a search failed, in the user's own names. A message states only what has been shown."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.errors import ConvergenceError, EsteqError, IdentificationError, listing
from esteq.linalg.bread import equilibrate
from esteq.linalg.subspace import Undetermined
from esteq.linalg.tolerances import ROUNDING
from esteq.solve.fallbacks import sparsity
from esteq.solve.linearization import Linearization
from esteq.solve.loop import Search, SolverFailure
from esteq.solve.undetermined import NullSpace, flat_directions
from esteq.system.system import System

_NEARLY_ZERO = 1e-3  # a sum this small beside its standard error is not blamed for a failure
_ON_BOUND = 1e-9  # the relative distance at which a parameter is taken to lie on its bound
_SLIGHT, _MODERATE = 1e-6, 1e-2  # relative moves from the start, whose own bread may be singular by accident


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
    pressed = np.isclose(beta, np.array(search.bounds), _ON_BOUND, _ON_BOUND * scale).any(axis=0)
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


def diverges(search: Search, marked: Array, last: Array) -> EsteqError:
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


def degenerate(system: System, search: Search, beta: Array) -> EsteqError:
    _, jacobian, meat, _ = system.sums(beta, jacobian=True, meat=True)
    vanishing = np.sqrt(meat.diagonal()) <= ROUNDING * abs(jacobian) @ system.magnitude(beta)
    marked = abs(system.directions) @ jacobian[vanishing].any(axis=0) > 0
    return IdentificationError(
        f"At the only root found, the equation or gradient of {_named(search, marked)} is zero in every row whatever "
        "the data, as for a variance that enters as a square and is estimated at zero. Such a point has no valid "
        "standard error. Start elsewhere, hold the parameter there with fixed=, or leave it out."
    )


def wrong_extremum() -> EsteqError:
    return IdentificationError(
        "No optimum was found: the function improves without limit, or its gradient is zero only at a saddle "
        "or at the wrong kind of extremum (a minimum of a likelihood, or a maximum of a loss). Check the sign "
        "of the function, and try another init."
    )


def unidentified(system: System, start: Array, search: Search) -> EsteqError | None:
    """The error for a bread that is singular wherever it is looked at, or None if it is not."""
    points = [system.nudged(start, by) for by in (_SLIGHT, _MODERATE, 1.0)]
    points.append(system.nudged(np.where(system.directions.any(axis=1), 0, start), _SLIGHT))
    for point in points:
        try:
            Linearization(system, point)
        except SolverFailure:
            continue
        if system.route.exact or flat_directions(system, point) is None:  # differences may invert mere noise
            return None
    pattern = sparsity(system, start)
    if not pattern.any(axis=0).all():
        unused = abs(system.directions) @ ~pattern.any(axis=0) > 0
        return IdentificationError(
            f"psi does not depend on {_parameters(search, unused)} near the start. Look for a wrong index or key "
            "in psi, or a column of zeros such as an empty category; if psi is flat there, as a redescending one "
            f"is far from the data, start closer.{_offer_nuisance(search, unused)}"
        )
    if not pattern.any(axis=1).all():
        return IdentificationError(
            f"No parameter appears in {_equations(system, ~np.any(pattern, axis=1))} of psi, so there are too few "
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
            "Their columns are collinear, exactly or too nearly for double precision, or the equations repeat one "
            "another. Drop one of them, or centre the columns."
        )
    return IdentificationError(
        f"The bread is singular: {_parameters(search, marked)} cannot be told apart. {why}"
        f"{_offer_nuisance(search, marked)}"
    )


def no_root(system: System, search: Search, last: Array) -> EsteqError:
    """The error that says no more than how things stand at the last point."""
    history = [*search.history, last]
    total, jacobian, meat, _ = system.sums(last, jacobian=True, meat=True)
    rounding = np.nan_to_num(ROUNDING * abs(jacobian) @ system.magnitude(last), posinf=0)
    unmet = ~(abs(total) <= _NEARLY_ZERO * np.sqrt(meat.diagonal()) + rounding)
    if unmet.any():
        return ConvergenceError(
            f"No root was found for {_equations(system, unmet)}: at the last point reached, "
            f"{np.array2string(last, precision=4, threshold=8)}, the sum is still far from zero. The equations may "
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
