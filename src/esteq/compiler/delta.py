"""The value and Jacobian of a function of the parameters alone, for the delta method."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler import differences, ops
from esteq.compiler.differentiate import forward
from esteq.compiler.graph import BETA, Node, Tape, leaf
from esteq.compiler.trace.recording import attempt
from esteq.compiler.trace.standins import StandIns
from esteq.compiler.trace.tracer import Traced, as_node
from esteq.data.params import Layout, flatten, leaves


def linearise(f: Callable[[Any], Any], layout: Layout, at: Array, se: Array) -> tuple[Array, Array, Layout]:
    """The flat value of `f` at `at`, its Jacobian, and the layout of what it returns."""

    def plain(beta: Array) -> Array:
        return np.concatenate([np.ravel(value) for _, value in leaves(f(layout.unpack(beta)))], dtype=float)

    def run(tape: Tape, stand_in: StandIns) -> tuple[Node, Node]:
        variable = leaf(at.copy(), BETA, kind="variable")
        parts = [as_node(part) for _, part in leaves(stand_in(f)(layout.unpack(Traced(variable))))]
        flat = ops.floats(ops.concatenate([ops.reshape(part, (part.size,)) for part in parts], 0))
        return flat, forward.jacobian(flat, variable)

    value, returned = flatten(f(layout.unpack(at.copy())), "The function's value")
    try:
        recorded, jacobian = (node.value() for node in attempt(run))
        if (
            abs(recorded - value) <= 1e-10 * abs(value) + 1e-13 * np.nan_to_num(abs(jacobian)) @ abs(at)
        ).all():
            return value, np.array(jacobian), returned
    except Exception:  # it cannot be recorded
        pass
    return value, differences.jacobian(plain, at, 1e-3 * se), returned
