"""Nodes compiled to three lists of calls: for each β, for each block of rows, and for each of both."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.graph.nodes import BETA, BLOCK, DATA, FLOAT, ROWS, Node, ancestors
from esteq.compiler.graph.products import Kernel
from esteq.compiler.lower.reuse import Reuse
from esteq.compiler.passes import Selection

Step = tuple[Kernel, tuple[int, ...], int]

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


def _leading_to(needed: set[int], steps: list[Step]) -> list[Step]:
    """The steps that fill the `needed` slots. These become the slots that must be filled before the steps."""
    found = []
    for step in reversed(steps):
        if step[2] in needed:
            needed.remove(step[2])
            needed.update(step[1])
            found.append(step)
    return found[::-1]


def _careful(steps: list[Step]) -> list[Step]:
    return [(getattr(function, "careful", function), inputs, output) for function, inputs, output in steps]


def _numbers(value: Any) -> Array:
    """The entries that are stored, in a dense or a sparse value."""
    return value if type(value) is np.ndarray else np.asarray(value.data)


def _are_finite(slots: list[Any], places: list[int]) -> bool:
    for place in places:
        numbers = _numbers(slots[place]).ravel("K")
        if not (math.isfinite(numbers.dot(numbers)) or np.isfinite(numbers).all()):  # the first is quicker
            return False
    return True


def _of_data_alone(order: list[Node]) -> dict[Node, None]:
    """The nodes of a block that are the same in every pass, in order."""
    found: dict[Node, None] = {}
    for node in order:
        still = node.args and node.deps & BLOCK and node.deps < BETA
        if still and all(arg in found or not arg.deps & BLOCK for arg in node.args):
            found[node] = None
    return found


def _views(nodes: Iterable[Node]) -> set[Node]:
    """Those of a block's nodes that, on a slice of rows, only look at the data."""
    views: set[Node] = set()
    for node in nodes:
        rearranged = node.kind in ("slice", "reshape", "transpose") and node.args[0] in views
        if (node.kind == "rows" or rearranged) and not node.sparse:
            views.add(node)
    return views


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

        def is_given(node: Node) -> bool:
            if not node.deps & live:
                return inputs is None or node in inputs or not node.args
            return not node.args

        nodes = ancestors(outputs, is_given)
        fixed = _of_data_alone(nodes)
        moving = [node for node in nodes if node.deps & BLOCK and node not in fixed]
        order = [*(node for node in nodes if not node.deps & BLOCK), *fixed, *moving]
        last_use = {arg: node for node in order for arg in node.args} | dict.fromkeys(outputs)
        self._start: list[Any] = [None] * 4
        self._inputs: list[tuple[int, int]] = []
        self._shared: list[Step] = []
        self._fixed: list[Step] = []
        self._moving: list[Step] = []
        self._looks: set[Step] = set()  # the steps that give views of the data
        slot, views = {WEIGHTS: _WEIGHTS}, _views(fixed)
        free: list[int] = []  # reusing a block's slots frees its memory while it is still in cache
        for node in order:
            if node is WEIGHTS:
                continue
            given = is_given(node)
            if node.kind in ("variable", "source") and not (node.args and given):
                slot[node] = slot[node.args[0]] if node.args else _BETA
            elif given:
                slot[node] = self._new_slot()
                if inputs and node in inputs:
                    self._inputs.append((slot[node], inputs[node]))
                else:
                    self._start[slot[node]] = replace[node] if node in replace else node.value()
            else:
                for arg in node.args:
                    if last_use[arg] is node and arg.deps & BLOCK and arg.args and slot[arg] not in free:
                        free.append(slot[arg])
                slot[node] = free.pop() if free else self._new_slot()
                steps = self._fixed if node in fixed else self._moving if node.deps & BLOCK else self._shared
                steps.append(step := self._step(node, replace.get(node), slot))
                if node in views:
                    self._looks.add(step)
        self._outputs = [slot[node] for node in outputs]
        self._kept = [slot[node] for node in fixed if last_use[node] not in fixed]
        self._views = {slot[node] for node in views if last_use[node] not in fixed}
        # Sums come first, and a NaN in the rows shows in them.
        self._telling = self._outputs[: sum(ROWS not in node.shape for node in outputs) or None]
        self._finish()

    def _finish(self) -> None:
        self._only_views = self._looks.issuperset(self._fixed)
        self._masks = any(hasattr(step[0], "careful") for step in self._shared + self._fixed + self._moving)
        self._identity = object()

    def _new_slot(self) -> int:
        self._start.append(None)
        return len(self._start) - 1

    @staticmethod
    def _step(node: Node, kernel: Kernel | None, slot: Mapping[Node, int]) -> Step:
        operands = tuple([slot[arg] for arg in node.args])
        if node.kind == "rows":
            return _rows_of, (*operands, _SELECTION), slot[node]
        counted = (_COUNT,) if node.kind == "broadcast" and node.deps & BLOCK else ()
        return kernel or node.runner(), operands + counted, slot[node]

    def only(self, places: Sequence[int]) -> Program:
        """The program for the outputs at these places. Dropping steps is far quicker than compiling afresh."""
        twin = copy.copy(self)
        twin._outputs = [self._outputs[place] for place in places]
        twin._telling = [slot for slot in twin._outputs if slot in self._telling] or twin._outputs
        needed = set(twin._outputs)
        twin._moving = _leading_to(needed, self._moving)
        twin._kept = [slot for slot in self._kept if slot in needed]
        twin._fixed = _leading_to(needed, self._fixed)
        twin._shared = _leading_to(needed, self._shared)
        twin._inputs = [pair for pair in self._inputs if pair[0] in needed]
        twin._finish()
        return twin

    def given(self, nodes: Sequence[Node]) -> Program:
        """The program with the values of these nodes for its inputs."""
        twin = object.__new__(Program)
        twin.__dict__.update(self.__dict__, _start=self._start.copy(), _identity=object())
        for slot, place in self._inputs:
            twin._start[slot] = nodes[place].value()
        return twin

    def at(self, beta: Array, kept: Reuse | None = None) -> Callable[[Selection, Array | None], list[Any]]:
        """The function from rows and their weights to the outputs."""
        shared = _run(self._shared, [beta, *self._start[1:]])
        careful: list[Any] = []

        def outputs(rows: Selection, weights: Array | None) -> list[Any]:
            sliced = isinstance(rows, slice)
            block = [beta, rows, rows.stop - rows.start if sliced else len(rows), weights]  # type: ignore[arg-type, union-attr]
            slots = block + shared[4:]
            if kept is None or (sliced and self._only_views):
                _run(self._fixed, slots)
            else:
                self._recall(kept, rows, slots)
            _run(self._moving, slots)
            if self._masks and not _are_finite(slots, self._telling):
                careful[:] = careful or _run(_careful(self._shared), [beta, *self._start[1:]])
                slots = _run(_careful(self._fixed + self._moving), block + careful[4:])
            return [slots[place] for place in self._outputs]

        return outputs

    def _recall(self, kept: Reuse, rows: Selection, slots: list[Any]) -> None:
        """Fill in what depends on the data alone, computing it the first time."""
        values = kept.get(self._identity, rows)
        if values is None:
            _run(self._fixed, slots)
            free = self._views if isinstance(rows, slice) else ()
            size = sum(_numbers(slots[place]).nbytes for place in self._kept if place not in free)
            kept.offer(self._identity, rows, [slots[place] for place in self._kept], size)
        else:
            for place, value in zip(self._kept, values, strict=True):
                slots[place] = value
