"""ψ from a loss or a log-likelihood: the gradient of each row."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.graph import ops
from esteq.compiler.graph.nodes import FLOAT, Node, Tape, TooLong, current, refuse
from esteq.compiler.graph.traced import Traced, as_node
from esteq.compiler.lower.row_slopes import row_gradients
from esteq.compiler.plain.agreement import nudged
from esteq.compiler.plain.returns import as_block, is_refusal
from esteq.compiler.trace.recording import attempt, recorded_argument, stand_ins, unless_unrecordable
from esteq.compiler.trace.standins import StandIns
from esteq.compiler.unrecorded import by_autograd, differences, secants
from esteq.data.params import Layout, leaves
from esteq.errors import PsiError

_CHECK_STEP = 1e-5  # relative, for the secant that confirms a gradient
_SAME_VALUE = 1e-9  # relative; a record may compute a density by another formula
_LONGEST = 1000  # operations in the function; its second derivatives take some twenty times as many
_IMPOSSIBLE = "The function returned the one number {}. Start where it returns a finite value for each row."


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


def _is_confirmed(
    plain: Callable[[Array], Array], at: Array, move: Array, actual: Array, values: Array, gradient: Array
) -> bool:
    """Whether exact `values` and their `gradient` are those of the plain function, which gave `actual`."""
    with np.errstate(all="ignore"):
        size = abs(actual) + abs(gradient) @ (abs(move) / _CHECK_STEP)
        size += np.mean(size, where=np.isfinite(size))
        if values.shape != actual.shape or (abs(values - actual) > _SAME_VALUE * size).any():
            return False
    try:
        return secants.confirms(plain, at, move, actual, gradient @ move, size)
    except (ValueError, ArithmeticError):  # at the edge of its domain, where differences fail too
        return True


class Values:
    """`function(*data, beta)` as a vector, with one number for each row."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if (tape := _recording()) is None:
            values = as_block(self.function(*arguments, **options))
            if is_refusal(values):  # from which a solver backs off
                raise FloatingPointError(_IMPOSSIBLE.format(values))
            _require_rows(values.shape)
            return values.ravel()
        before, node = len(tape.nodes), as_node(stand_ins.get()(self.function)(*arguments, **options))
        if not node.deps and not node.shape and is_refusal(node.value()):
            raise PsiError(_IMPOSSIBLE.format(node.value()))
        _require_rows(node.shape)
        if len(tape.nodes) - before > _LONGEST:
            raise refuse("it takes too many small steps, as a Python loop over rows does", TooLong)
        return Traced(ops.reshape(ops.floats(node), (node.size,)))


class Gradient:
    """`sign` times the gradient of each row of `function(*data, beta)`, as an (n, p) array."""

    def __init__(self, function: Callable[..., Any], sign: int = 1) -> None:
        functools.update_wrapper(self, function, updated=())
        self.values, self.sign = Values(function), sign
        self._failed: set[Any] = set()  # each method that cannot run, with the shapes of the arguments

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if tape := _recording():
            return Traced(self._record(tape, arguments, options)[1])
        *data, beta = arguments
        layout = Layout.of(beta)
        if by_autograd.is_boxed(beta):
            return self._by_autograd(data, layout, by_autograd.flattened(beta), options)[1]
        at = np.concatenate([np.ravel(value) for _, value in leaves(beta)], dtype=float)

        def plain(beta: Array) -> Array:
            with np.errstate(all="ignore"):
                return self.values(*data, layout.unpack(beta.copy()), **options)

        actual, move = plain(at), nudged(at, _CHECK_STEP) - at
        shapes = tuple(getattr(value, "shape", None) for value in data)
        for method in (self._by_record, self._by_autograd):
            if (method.__name__, shapes) in self._failed:
                continue
            found = unless_unrecordable(method, data, layout, at, options)
            if found is None:
                self._failed.add((method.__name__, shapes))
            elif _is_confirmed(plain, at, move, actual, found[0], self.sign * found[1]):
                return found[1]
        return self.sign * differences.jacobian(plain, at)

    def _by_autograd(self, data: Sequence[Any], layout: Layout, at: Any, options: dict[str, Any]) -> Any:
        def values(beta: Any) -> Any:
            parameters = by_autograd.unpacked(layout, beta)
            function = by_autograd.followed(self.values.function)
            return by_autograd.flattened(function(*data, parameters, **options))

        if not by_autograd.is_boxed(at) and not by_autograd.uses_autograd(self.values.function):
            return None
        return by_autograd.pushed(values, at, self.sign * np.eye(layout.size))

    def _by_record(self, data: Sequence[Any], layout: Layout, at: Array, options: dict[str, Any]) -> Any:
        def run(tape: Tape, stand_in: StandIns) -> tuple[Node, Node]:
            return self._record(tape, [*map(recorded_argument, data), layout.unpack(at)], options)

        values, gradient = attempt(run)
        return values.value(), gradient.value()

    def _record(self, tape: Tape, arguments: Sequence[Any], options: dict[str, Any]) -> tuple[Node, Node]:
        *data, beta = arguments
        parts = [ops.floats(as_node(value)) for _, value in leaves(beta)]
        flat = ops.concatenate([ops.reshape(part, (part.size,)) for part in parts], 0)
        tape.variables <<= 1
        variable = Node("variable", (flat,), None, flat.shape, FLOAT, tape.variables)
        values = as_node(self.values(*data, Layout.of(beta).unpack(Traced(variable)), **options))
        was_recording, tape.recording = tape.recording, False  # no line of the user's makes these nodes
        gradients = row_gradients(values, variable, self.sign)
        tape.recording = was_recording
        return values, gradients
