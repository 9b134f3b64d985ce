"""The value and derivative of a function of the parameters alone, for the delta method.

As for ψ, the derivative comes from a record, or else from autograd, or else from differences, and an exact one
is used only if the function itself confirms it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.differentiate import forward
from esteq.compiler.graph import ops
from esteq.compiler.graph.nodes import BETA, Node, Tape, ancestors, leaf
from esteq.compiler.graph.traced import Traced, as_node
from esteq.compiler.lower.continuity import may_jump
from esteq.compiler.trace.recording import attempt, unless_unrecordable
from esteq.compiler.trace.standins import StandIns
from esteq.compiler.unrecorded import by_autograd, differences, secants
from esteq.data.params import Layout, flatten, leaves
from esteq.errors import InputError

_UNKNOWN_ERROR = 1e-2  # stands for a standard error that is not known, relative to the estimate
_LEAST_ERROR = 1e-6  # likewise relative; shorter moves would be lost in the rounding of the estimate
_CHECK_STEP = 1e-4  # in standard errors, for the secant that confirms a derivative
_DIFFERENCE_STEP = 1e-3  # in standard errors, at which differences start
_SAME_VALUE = 1e-10  # relative; a record may add its terms in another order


class Derivative(NamedTuple):
    value: Array  # (m,)
    layout: Layout  # of what the function returns
    derivative: Array  # (m, k)
    record: Node | None  # the flat value, if the function was recorded; its slope may be a secant's


class _Exact(NamedTuple):
    value: Array
    derivative: Array
    record: Node | None = None
    continuous: bool = False


def _recorded(f: Callable[[Any], Any], layout: Layout, at: Array, directions: Array) -> _Exact:
    def run(tape: Tape, stand_in: StandIns) -> tuple[Node, Node, bool]:
        variable, batch = leaf(at.copy(), BETA, kind="variable"), directions.shape[1:]
        parts = [as_node(part) for _, part in leaves(stand_in(f)(layout.unpack(Traced(variable))))]
        flat = ops.floats(ops.concatenate([ops.reshape(part, (part.size,)) for part in parts], 0))
        tangent = forward.jvp(flat, {variable: leaf(directions)}, batch)
        return flat, forward.spread(tangent, flat, batch), bool(tape.guards) or tape.printed

    flat, tangent, branches = attempt(run)
    continuous = not branches and not may_jump(ancestors([flat]), by_row=True)
    return _Exact(flat.value(), np.array(tangent.value()), flat, continuous)


def _by_autograd(f: Callable[[Any], Any], layout: Layout, at: Array, directions: Array) -> _Exact | None:
    def flat(beta: Any) -> Any:
        return by_autograd.flattened(by_autograd.followed(f)(by_autograd.unpacked(layout, beta)))

    return _Exact(*by_autograd.pushed(flat, at, directions)) if by_autograd.uses_autograd(f) else None


@np.errstate(all="ignore")
def differentiate(
    f: Callable[[Any], Any], layout: Layout, at: Array, se: Array, directions: Array | None = None
) -> Derivative:
    """`f` at `at`, and its derivative along the columns of `directions`, which by default are the axes.

    The standard errors `se` set the scale at which `f` is looked at. They are zero where they are not known.
    """
    value, returned = flatten(f(layout.unpack(at.copy())), "The function's value")

    def plain(beta: Array) -> Array:
        try:
            parts = [np.ravel(part) for _, part in leaves(f(layout.unpack(beta.copy())))]
            return np.concatenate(parts).astype(float).reshape(value.shape)
        except Exception:  # away from the estimates, it may be outside its domain
            return np.full(value.shape, np.nan)

    directions = np.eye(len(at)) if directions is None else np.asarray(directions, float)
    se = np.where(se > 0, np.maximum(se, _LEAST_ERROR * abs(at)), _UNKNOWN_ERROR * (abs(at) + (at == 0)))
    lengths = (abs(directions) / se[:, None]).max(axis=0)  # in standard errors
    lengths[lengths == 0] = 1
    weights = _CHECK_STEP * secants.mixture(len(lengths)) / lengths

    def size(exact: _Exact) -> Array:
        """That of the terms in each value, to which its rounding is proportional."""
        return abs(value) + np.nan_to_num(abs(exact.derivative)) @ (1 / lengths) * (abs(at) / se).max()

    def has_the_value(exact: _Exact) -> Any:
        return exact.value.shape == value.shape and np.all(
            abs(exact.value - value) <= _SAME_VALUE * size(exact)
        )

    def is_confirmed(exact: _Exact) -> bool:
        move, change = directions @ weights, exact.derivative @ weights
        return has_the_value(exact) and secants.confirms(plain, at, move, value, change, size(exact))

    exact = unless_unrecordable(_recorded, f, layout, at, directions)
    record = exact.record if exact is not None and has_the_value(exact) else None
    if exact is None or not is_confirmed(exact):
        if not np.allclose(plain(at), value, rtol=_SAME_VALUE, atol=0):
            if exact is not None and exact.continuous:  # a record holds one set of draws fixed
                return Derivative(exact.value, returned, exact.derivative, exact.record)
            raise InputError(
                "The function gave different values when called twice with the same parameters. "
                "Draw any random numbers outside it."
            )
        exact = unless_unrecordable(_by_autograd, f, layout, at, directions)
        exact = exact if exact is not None and is_confirmed(exact) else None
    if exact is not None and exact.continuous:
        return Derivative(value, returned, exact.derivative, exact.record)

    moves, origin = directions / lengths, np.zeros(len(lengths))
    if exact is None:
        local = differences.jacobian(lambda u: plain(at + moves @ u), origin, origin + _DIFFERENCE_STEP)
    else:
        local = exact.derivative / lengths
    slopes = secants.across_steps(plain, at, moves, local)
    return Derivative(value, returned, slopes * lengths, record)
