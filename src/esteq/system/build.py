"""Choose the route for a ψ, and another if the first proves untrue to it."""

from __future__ import annotations

from collections.abc import Callable
from functools import singledispatch
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.graph.nodes import Unrecordable
from esteq.compiler.graph.traced import Traced
from esteq.compiler.plain.agreement import agree, nudged
from esteq.compiler.plain.arguments import has_rows
from esteq.compiler.plain.lines import line_of
from esteq.compiler.plain.psi import Psi
from esteq.compiler.plain.returns import Arrangement
from esteq.compiler.unrecorded.by_autograd import uses_autograd
from esteq.data.arrays import is_sparse
from esteq.data.base import Data
from esteq.errors import EsteqError, PsiError
from esteq.limits import require_parameters
from esteq.linalg.matrices import dense
from esteq.system.autograd_route import Autograd
from esteq.system.changes import Inputs, closed_over
from esteq.system.faithful import is_faithful
from esteq.system.numeric import Numeric
from esteq.system.passes import sums_of
from esteq.system.recorded import Recorded
from esteq.system.route import Equations, Want

_UNFAITHFUL = (
    "psi computes something else when it is recorded, "
    "as it may with isinstance, a cache, a numbered column or a write through a view"
)


def choose_route(psi: Psi, beta: Array) -> Equations:
    """An exact route if ψ can be recorded, and otherwise the numeric one."""
    require_parameters(len(beta))
    try:
        return _best_route(psi, beta)
    except Exception:
        psi.require_data_first(beta)
        raise


def reason_of(error: Exception) -> str:
    """Why ψ has no record, from the error that recording raised."""
    why = str(error) if isinstance(error, Unrecordable) else f"recording raised {error!r}"
    if isinstance(error, AttributeError) and isinstance(error.obj, Traced):
        why = f"it asks for .{error.name}, which an array does not have"
    return why if (line := line_of(error)) == "psi" else f"{why}, at {line}"


def _best_route(psi: Psi, beta: Array) -> Equations:
    reason = ""
    try:
        route: Equations = Recorded(psi, beta)
    except (EsteqError, ImportError):
        raise
    except Exception as error:
        reason = reason_of(error)
    if not reason and _has_other_rows(route, beta):
        reason = _UNFAITHFUL
    if reason:  # outside the handler, so that an error in ψ has a traceback of its own
        route = _by_autograd(numeric_route(psi, beta, reason), beta)
    n = route.arrangement.n
    if psi.n_data not in (None, n) and any(has_rows(x, n) for x in psi.data):  # the longest may be a grid
        psi.n_data = n
        return _best_route(psi, beta)
    is_square = (n, n) in route.arrangement.shapes and psi.n_data == n and psi.row_axes is None
    if is_square and psi.find_row_axes(beta, route.arrangement) and psi.row_axes != route.arrangement.axes:
        return _best_route(psi, beta)
    return route


def _has_other_rows(route: Equations, beta: Array) -> bool:
    """Whether a record that has not the data's rows has not the plain ψ's either. Rows are counted once, from it."""
    if route.psi.n_data in (None, route.arrangement.n) or route.psi.stacks_sums:
        return False
    try:
        return tuple(block.shape for _, block in route.psi.blocks(beta)) != route.arrangement.shapes
    except Exception:  # the start is outside its domain, so `fallback` will tell
        return False


def _by_autograd(route: Numeric, beta: Array) -> Numeric:
    """The autograd route if ψ uses autograd and confirms its derivatives, and otherwise `route`."""
    if not uses_autograd(route.psi.function):
        return route
    exact = Autograd(route.psi, route.arrangement, route.reason, route.closure, route.refills)
    exact.varied = route.varied
    return exact if exact.is_confirmed(nudged(beta)) else route


@singledispatch
def companion(route: Any, data: Data, function: Callable[..., Any], beta: Array, equations: int) -> Equations:
    """A route for a function of the same data that needs no check beyond `route`'s, such as its loss."""
    if isinstance(route, Recorded) and route.values and route.values.psi.function is function:
        return route.values
    psi = route.psi.with_function(function, equations)
    if isinstance(route, Recorded):
        return Recorded(psi, beta)
    return Numeric(psi, psi.arrange(psi.blocks(beta)))


@singledispatch
def route_like(route: Any, data: Data, psi: Psi, beta: Array) -> Equations:
    """A route for another ψ of the same data, which may hold sums over its rows."""
    return choose_route(psi, beta)


def numeric_route(psi: Psi, beta: Array, reason: str) -> Numeric:
    arrangement, returned = psi.arranged(beta)
    first = dense(returned).copy()
    second = psi.matrix(beta, arrangement)
    if not agree(first, second):
        raise PsiError(
            "psi gave different values when called twice with the same arguments. Draw any random numbers "
            "outside psi, and do not let it change the arrays or other state that it closes over."
        )
    refills = is_sparse(returned) or np.may_share_memory(returned, second)
    closure = None if psi.n_data is not None else closed_over(psi, beta, arrangement, first)
    route = Numeric(_with_safe_integers(psi, beta, arrangement), arrangement, reason, closure, refills)
    route.note_variation(first)
    if route.deterministic.any():  # a start of zeros can hide the data, as in x * b
        route.note_variation(route.at(nudged(beta)).scores(slice(None)))
    return route


def _with_safe_integers(psi: Psi, beta: Array, arrangement: Arrangement) -> Psi:
    """ψ with floats for those integer columns whose arithmetic overflows or truncates."""
    for column in [column for _, column in psi.columns() if column.dtype.kind in "iu"]:
        promoted = Inputs(psi, len(column)).changed(lambda x, old=column: x.astype(float) if x is old else x)  # type: ignore[misc]
        try:
            as_floats = promoted.matrix(nudged(beta), arrangement).copy()
        except Exception:  # they are positions or bits
            continue
        psi = psi if agree(as_floats, psi.matrix(nudged(beta), arrangement)) else promoted
    return psi


@np.errstate(all="ignore")
def fallback(route: Equations, beta: Array) -> Numeric | None:
    """The numeric route, if `route` has exact derivatives of something that is not the plain ψ at `beta`."""
    if isinstance(route, Autograd):
        if route.is_confirmed(beta) or route.is_confirmed(nudged(beta)):
            return None
        return numeric_route(route.psi, beta, "autograd's derivative does not agree with the values of psi")
    if not isinstance(route, Recorded):
        return None
    if is_faithful(route.values or route, beta):
        return None
    if route.psi.stacks_sums:
        raise PsiError(
            "Rows of psi depend on other rows through a sum, whose equation esteq cannot stack: psi computes "
            "something else when it is recorded, as it does with the length of what a mask picks. Write "
            "mask.sum() for len(y[mask]), stack the equation yourself, or compute a known constant outside psi."
        )
    plain = numeric_route(route.psi, beta, _UNFAITHFUL)
    if plain.arrangement.n != route.arrangement.n:
        raise PsiError(
            f"psi returns {plain.arrangement.n} rows, but {route.arrangement.n} when it is recorded. Pass plain "
            "arrays, and do not let their type decide what psi computes."
        )
    return _by_autograd(plain, beta)


def fallback_for_slopes(route: Equations, data: Data, start: Array) -> Numeric | None:
    """The numeric route, if near the start the function is finite and its exact derivative is not.

    A derivative's formula may fail where the function does not, as a determinant's does at a singular matrix.
    """
    if not isinstance(route, Recorded) or route.psi.stacks_sums:
        return None
    near = nudged(start)
    total, jacobian, *_ = sums_of(route, data, near, Want(jacobian=True))
    values = total if route.values is None else sums_of(route.values, data, near, Want())[0]
    if np.isfinite(jacobian).all() or not np.isfinite(values).all():
        return None
    return numeric_route(route.psi, start, "its exact derivative is not finite")
