"""Say why a search failed, in the user's own names."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.errors import ConvergenceError, EsteqError, IdentificationError, listing
from esteq.solve.course import Course, Stalled
from esteq.solve.local import Local, balance
from esteq.solve.stages import dependence
from esteq.system.system import System

_LOOKS = 30  # points of a failed search that are examined


def _parameters(system: System, course: Course, marked: Any) -> str:
    """The parameters in the marked directions."""
    marked = marked if system.right is None else abs(system.right) @ marked > 0
    names = [name for name, mark in zip(course.names, marked, strict=True) if mark]
    return f"parameter{'s' * (len(names) > 1)} {listing(names)}"


def _equations(system: System, marked: Any) -> str:
    marked = marked if system.left is None else marked @ abs(system.left) > 0
    places = np.flatnonzero(marked).tolist()
    return ", ".join(map(system.route.arrangement.equation, places[:6])) + ", ..." * (len(places) > 6)


def on_bound(course: Course, beta: Array) -> EsteqError | None:
    if course.bounds is None:
        return None
    pressed = np.isclose(beta, course.bounds[0], 1e-9, 1e-12) | np.isclose(
        beta, course.bounds[1], 1e-9, 1e-12
    )
    if not pressed.any():
        return None
    name, value = course.names[pressed.argmax()], beta[pressed.argmax()]
    return ConvergenceError(
        f"The search ended with parameter {name!r} on its bound, {value:.6g}. An estimate there has no normal "
        f"limit, so no standard error is valid. Widen the bound, or hold it there with "
        f"fixed={{{name!r}: {value:.6g}}}.",
        course.history,
    )


def diverging(system: System, path: list[Array]) -> Array | None:
    """The parameters that run off steadily while ψ fades to zero, if any do."""
    if len(path) < 6:
        return None
    start, middle, late, end = (path[(len(path) - 1) * part // 4] for part in (0, 2, 3, 4))
    steady = (
        (abs(end - middle) > 0.1 * abs(middle - start)) & (abs(end) > abs(middle)) & (abs(late) > abs(middle))
    )
    first, last = system.sums(start, meat=True), system.total(late)
    faded = (abs(last) <= 1e-3 * np.maximum(abs(first.total), np.sqrt(first.meat.diagonal()))).all()
    return steady if faded and steady.any() else None


def _no_finite_root(course: Course, runaway: Array, last: Array) -> EsteqError:
    names = listing(np.array(course.names)[runaway].tolist())
    subject = f"estimates of {names} diverge" if runaway.sum() > 1 else f"estimate of {names} diverges"
    return ConvergenceError(
        f"There is no finite root on this path: the {subject} while psi fades to zero. In a binary or count model "
        "this is separation, where some columns predict some outcomes perfectly: drop or merge those columns, or "
        "add a penalty. For a size or degrees of freedom, the data favour the limit, such as the Poisson or the "
        "normal: fit that. With a redescending psi, start closer to the data.",
        [*course.history, last],
    )


def ran_off(system: System, course: Course) -> EsteqError | None:
    """The error for a search that at some point had met all equations but those that were fading in every row.

    Further on, such equations are rounding alone, so where the search ended says little.
    """
    path = course.history
    if len(path) < 6 or system.route.linear:
        return None
    first = np.sqrt(system.sums(path[0], meat=True).meat.diagonal())
    for step in np.unique(np.geomspace(5, len(path) - 1, _LOOKS).astype(int)):
        sizes = abs(np.array(path[step - 2 : step + 1]))
        growing = (np.diff(sizes, axis=0) > 0.01 * sizes[-1]).all(axis=0)
        if not growing.any():
            continue
        total, _, meat, _ = system.sums(path[step], meat=True)
        spread = np.sqrt(meat.diagonal())
        unmet = ~(abs(total) <= 0.1 * spread)
        if unmet.any() and (spread < 1e-3 * first)[unmet].all():
            return _no_finite_root(course, growing, path[step])
    return None


def _unidentified(system: System, start: Array, course: Course) -> EsteqError | None:
    """The error for a bread that is singular wherever it is looked at, or None if it is not."""
    points = [system.nudged(start, by) for by in (1e-6, 1e-2, 1.0)]
    points.append(system.nudged(np.where(system.directions.any(axis=1), 0, start), 1e-6))
    for point in points:
        try:
            Local(system, point)
        except Stalled:
            continue
        return None
    depends = dependence(system, start)
    if not depends.any(axis=0).all():
        return IdentificationError(
            f"psi does not depend on {_parameters(system, course, ~depends.any(axis=0))} near the start. Look for "
            "a wrong index or key in psi, or a column of zeros such as an empty category; if psi is flat "
            "there, as a redescending one is far from the data, start closer."
        )
    if not depends.any(axis=1).all():
        return IdentificationError(
            f"No parameter appears in {_equations(system, ~depends.any(axis=1))} of psi, so there are too few "
            "equations to determine them all. Look for a wrong index or key in psi."
        )
    if system.route.may_jump and not system.jacobian(points[0]).all(axis=1).any():
        meat = system.sums(points[0], meat=True).meat  # a singular meat shows collinearity too
        rows, columns = balance(meat)
        singular = np.isfinite(meat).all() and np.linalg.cond(meat * rows[:, None] * columns) > 1e14
        bread = meat if singular else None
    else:
        bread = next(
            (b for b in map(system.jacobian, points) if np.isfinite(b).all() and b.any(axis=0).all()), None
        )
    if bread is None:
        return None
    return IdentificationError(
        f"The bread is singular: {_entangled(system, bread, course)} cannot be told apart. Their columns are "
        "collinear, exactly or too nearly for double precision, or the equations repeat one another. Drop one of "
        "them, hold it with fixed=, or centre the columns."
    )


def _entangled(system: System, bread: Array, course: Course) -> str:
    """The parameters in the directions that the bread determines least."""
    rows, columns = balance(bread)
    _, values, vectors = np.linalg.svd(bread * rows[:, None] * columns)
    null = abs(vectors[values <= max(100 * values[-1], 1e-14 * values[0])]).max(axis=0)
    return _parameters(system, course, null > 1e-4 * null.max())


def diagnose(system: System, start: Array, course: Course, stall: Stalled, last: Array) -> EsteqError:
    """The error for a search whose first failure was `stall`, and whose best point was `last`."""
    history = [*course.history, last]
    if stall.why == "out of steps" and course.max_iter is not None:
        return ConvergenceError(
            f"No root was found in max_iter={course.max_iter} iterations. Allow more, or start closer.",
            course.history,
        )
    if error := on_bound(course, last):
        return error
    if (runaway := diverging(system, stall.path)) is not None:
        return _no_finite_root(course, runaway, stall.at)
    if error := _unidentified(system, start, course) or ran_off(system, course):
        return error
    total, jacobian, meat, _ = system.sums(last, jacobian=True, meat=True)
    unmet = ~(abs(total) <= 1e-3 * np.sqrt(meat.diagonal()))
    if not unmet.any():
        which = _entangled(system, jacobian, course) if np.isfinite(jacobian).all() else "the parameters"
        return ConvergenceError(
            "No root could be verified: the equations are nearly zero at the last iterate, but psi is flat or not "
            f"smooth there, so it does not determine {which}. The estimates may be infinite (separation) or not "
            "identified. Try another init, or a smaller model.",
            history,
        )
    return ConvergenceError(
        f"No root was found for {_equations(system, unmet)}: at the best point reached, "
        f"{np.array2string(last, precision=4, threshold=8)}, the sum is still far from zero. The equations may "
        "have no finite solution (as with separation) for these data. Check psi and its domain, or try another init.",
        history,
    )
