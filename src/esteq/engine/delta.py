"""The value and Jacobian of a function of the parameters alone, for the delta method."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from esteq._types import Array
from esteq.engine.differences import jacobian
from esteq.inputs.params import Layout, flatten


def linearise(f: Callable[[Any], Any], layout: Layout, at: Array, se: Array) -> tuple[Array, Array, Layout]:
    """The flat value of `f` at `at`, its Jacobian, and the layout of what it returns."""
    value, returned = flatten(f(layout.unpack(at.copy())), "The function's value")
    return value, jacobian(lambda beta: flatten(f(layout.unpack(beta)))[0], at, 1e-3 * se), returned
