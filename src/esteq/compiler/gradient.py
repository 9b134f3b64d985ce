"""ψ from a loss or a log-likelihood: the gradient of each row."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler import differences, ops
from esteq.compiler.agreement import agree, nudged
from esteq.compiler.graph import FLOAT, Node, Tape, TooLong, current, refuse
from esteq.compiler.lower.factoring import row_gradients
from esteq.compiler.returns import as_block
from esteq.compiler.trace.recording import attempt, recorded_argument, stand_ins
from esteq.compiler.trace.standins import StandIns
from esteq.compiler.trace.tracer import Traced, as_node
from esteq.data.params import Layout, leaves
from esteq.errors import PsiError

_LONGEST = 1000  # operations in the function; its second derivatives take some twenty times as many


def _require_rows(shape: tuple[int, ...]) -> None:
    if shape and sorted(shape)[:-1] == [1] * (len(shape) - 1) and max(shape) > 1:
        return
    if len(shape) == 2 and shape[0] == shape[1] > 1:
        cause = "An (n, 1) column met an (n,) vector, and NumPy broadcast them to n by n: use .ravel()."
    elif max(shape, default=1) == 1:
        cause = "It looks already summed: leave out the np.sum or np.mean."
    else:
        cause = "Add up each observation's terms, as with .sum(axis=1)."
    raise PsiError(f"The function must return one value for each row, but it returned shape {shape}. {cause}")


def _recording() -> Tape | None:
    tape = current.get()
    return tape if tape is not None and tape.recording else None


class Values:
    """`function(*data, beta)` as a vector, with one number for each row."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if (tape := _recording()) is None:
            values = as_block(self.function(*arguments, **options))
            _require_rows(values.shape)
            return values.ravel()
        before, node = len(tape.nodes), as_node(stand_ins.get()(self.function)(*arguments, **options))
        _require_rows(node.shape)
        if len(tape.nodes) - before > _LONGEST:
            raise refuse("it takes too many small steps, as a Python loop over rows does", TooLong)
        return Traced(ops.reshape(ops.floats(node), (node.size,)))


class Gradient:
    """`sign` times the gradient of each row of `function(*data, beta)`, as an (n, p) array."""

    def __init__(self, function: Callable[..., Any], sign: int = 1) -> None:
        functools.update_wrapper(self, function, updated=())
        self.values, self.sign = Values(function), sign
        self._unrecordable: set[Any] = set()  # the shapes of arguments for which recording is a waste

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if tape := _recording():
            return Traced(self._record(tape, arguments, options)[1])
        *data, beta = arguments
        layout = Layout.of(beta)
        at = np.concatenate([np.ravel(value) for _, value in leaves(beta)], dtype=float)

        def plain(beta: Array) -> Array:
            with np.errstate(all="ignore"):
                return self.values(*data, layout.unpack(beta.copy()), **options)

        actual = plain(at)
        shapes = tuple(getattr(value, "shape", None) for value in data)
        # At a perfect fit, rounding alone decides the values, so a second point may settle it.
        for point in () if shapes in self._unrecordable else (at, nudged(at)):
            try:
                values, gradient = self._evaluate(data, layout.unpack(point), options)
            except Exception:
                self._unrecordable.add(shapes)
                break
            if agree((actual if point is at else plain(point))[:, None], values.reshape(-1, 1)):
                return gradient if point is at else self._evaluate(data, beta, options)[1]
        return self.sign * differences.jacobian(plain, at)

    def _evaluate(self, data: Sequence[Any], beta: Any, options: dict[str, Any]) -> tuple[Array, Array]:
        def run(tape: Tape, stand_in: StandIns) -> tuple[Node, Node]:
            return self._record(tape, [*map(recorded_argument, data), beta], options)

        values, gradient = attempt(run)
        return values.value(), gradient.value()

    def _record(self, tape: Tape, arguments: Sequence[Any], options: dict[str, Any]) -> tuple[Node, Node]:
        *data, beta = arguments
        parts = [ops.floats(as_node(value)) for _, value in leaves(beta)]
        flat = ops.concatenate([ops.reshape(part, (part.size,)) for part in parts], 0)
        tape.variables <<= 1
        variable = Node("variable", (flat,), None, flat.shape, FLOAT, tape.variables)
        values = as_node(self.values(*data, Layout.of(beta).unpack(Traced(variable)), **options))
        return values, row_gradients(values, variable, self.sign)
