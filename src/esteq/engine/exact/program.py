"""Nodes compiled to two lists of calls: one run once for each β, and one for each block of rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.engine.exact.graph import BETA, BLOCK, DATA, FLOAT, ROWS, Node, ancestors
from esteq.engine.exact.kernels import Kernel
from esteq.engine.route import Selection

Step = tuple[Kernel, list[int], int]

WEIGHTS = Node("weights", (), None, (ROWS,), FLOAT, BLOCK)
_BETA, _SELECTION, _COUNT, _WEIGHTS = range(4)


def _rows_of(whole: Any, rows: Selection) -> Any:
    if not isinstance(rows, slice) and isinstance(whole, np.ndarray) and whole.flags.c_contiguous:
        return whole.take(rows, axis=0)
    return whole[rows]


def _run(steps: list[Step], slots: list[Any]) -> list[Any]:
    for function, inputs, output in steps:
        if len(inputs) == 2:
            slots[output] = function(slots[inputs[0]], slots[inputs[1]])
        elif len(inputs) == 1:
            slots[output] = function(slots[inputs[0]])
        else:
            slots[output] = function(*[slots[place] for place in inputs])
    return slots


def _is_finite(value: Any) -> bool:
    return math.isfinite(np.add.reduce(value if type(value) is np.ndarray else np.asarray(value.data), None))


class Program:
    """Computes `outputs` on any block of rows.

    `replace` gives some nodes another kernel, or some constants another value, to see what would change.
    Nodes among `inputs` are not evaluated, only noted by their number, for `given` to supply.
    """

    def __init__(
        self,
        outputs: Sequence[Node],
        replace: Mapping[Node, Any] | None = None,
        inputs: Mapping[Node, int] | None = None,
    ) -> None:
        replace = replace or {}
        live = BETA | BLOCK | (DATA if replace else 0)
        self._inputs: list[tuple[int, int]] = []

        def is_given(node: Node) -> bool:
            if not node.deps & live:
                return inputs is None or node in inputs or not node.args
            return not node.args

        order = ancestors(outputs, is_given)
        last_use = {arg: node for node in order for arg in node.args}
        self._start: list[Any] = [None] * 4
        self._shared: list[Step] = []
        self._block: list[Step] = []
        slot: dict[Node, int] = {}
        free: list[int] = []  # reusing a block's slots frees its memory while it is still in cache
        for node in order:
            if node.kind == "weights" or (node.kind == "variable" and not node.args):
                slot[node] = _WEIGHTS if node.kind == "weights" else _BETA
                continue
            computed = not is_given(node)
            if node.deps & BLOCK:
                done = {a for a in node.args if last_use[a] is node and a.deps & BLOCK and a not in outputs}
                free += sorted(slot[arg] for arg in done if arg is not WEIGHTS)
            if node.deps & BLOCK and free:
                slot[node] = free.pop()
            else:
                slot[node] = len(self._start)
                self._start.append(None)
            if not computed and inputs and node in inputs:
                self._inputs.append((slot[node], inputs[node]))
            elif not computed:
                self._start[slot[node]] = replace[node] if node in replace else node.value()
            else:
                operands = [slot[arg] for arg in node.args]
                if node.kind == "rows":
                    step = _rows_of, [*operands, _SELECTION], slot[node]
                else:
                    counted = [_COUNT] if node.kind == "broadcast" and node.deps & BLOCK else []
                    step = replace.get(node) or node.runner(), operands + counted, slot[node]
                (self._block if node.deps & BLOCK else self._shared).append(step)
        self._outputs = [slot[node] for node in outputs]
        # Sums come first, and a NaN in the rows shows in them.
        self._telling = sum(ROWS not in node.shape for node in outputs) or len(outputs)
        self._masks = any(hasattr(function, "careful") for function, _, _ in self._shared + self._block)

    def given(self, nodes: Sequence[Node]) -> Program:
        """The program with the values of these nodes for its inputs."""
        twin = object.__new__(Program)
        twin.__dict__.update(self.__dict__, _start=self._start.copy())
        for slot, place in self._inputs:
            twin._start[slot] = nodes[place].value()
        return twin

    def at(self, beta: Array) -> Callable[[Selection, Array | None], list[Any]]:
        """The function from rows and their weights to the outputs."""
        shared = _run(self._shared, [beta, *self._start[1:]])
        careful: list[Any] = []

        def on(steps: list[Step], slots: list[Any], rows: Selection, weights: Array | None) -> list[Any]:
            count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
            slots = _run(steps, [beta, rows, count, weights, *slots[4:]])
            return [slots[place] for place in self._outputs]

        def outputs(rows: Selection, weights: Array | None) -> list[Any]:
            values = on(self._block, shared, rows, weights)
            if not self._masks or all(map(_is_finite, values[: self._telling])):
                return values
            slots = careful or _run(_careful(self._shared), [beta, *self._start[1:]])
            careful[:] = slots
            return on(_careful(self._block), slots, rows, weights)

        return outputs


def _careful(steps: list[Step]) -> list[Step]:
    return [(getattr(function, "careful", function), inputs, output) for function, inputs, output in steps]
