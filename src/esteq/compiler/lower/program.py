"""Nodes compiled to lists of NumPy calls.

A step reads numbered slots and writes one. There are three lists of steps: the `shared` ones run once for each β,
the `fixed` ones once for each block of rows, and the `moving` ones for each of both.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.graph.nodes import BETA, BLOCK, DATA, FLOAT, ROWS, WEIGHTED, Node, ancestors
from esteq.compiler.graph.products import Kernel
from esteq.compiler.lower.reuse import Reuse
from esteq.compiler.passes import Selection

Step = tuple[Kernel, list[int], int]  # a function, the slots of its operands, and the slot of its result

WEIGHTS = Node("weights", (), None, (ROWS,), FLOAT, BLOCK | WEIGHTED)
_BETA, _SELECTION, _COUNT, _WEIGHTS, _FIRST_FREE = range(5)  # the slots that each pass fills itself


def _run(steps: list[Step], slots: list[Any]) -> list[Any]:
    for function, operands, result in steps:
        if len(operands) == 2:
            slots[result] = function(slots[operands[0]], slots[operands[1]])
        elif len(operands) == 1:
            slots[result] = function(slots[operands[0]])
        else:
            slots[result] = function(*[slots[place] for place in operands])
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
    return [
        (getattr(function, "careful", function), operands, result) for function, operands, result in steps
    ]


def _numbers(value: Any) -> Array:
    """The entries that are stored, in a dense or a sparse value."""
    return value if type(value) is np.ndarray else np.asarray(value.data)


def _are_finite(slots: list[Any], places: list[int]) -> bool:
    for place in places:
        numbers = _numbers(slots[place]).ravel("K")
        if not (math.isfinite(numbers.dot(numbers)) or np.isfinite(numbers).all()):  # the first is quicker
            return False
    return True


def _is_view(node: Node) -> bool:
    """Whether a node of a block, on a slice of rows, only looks at the data."""
    while node.kind in ("slice", "reshape", "transpose"):
        node = node.args[0]
    return node.kind == "rows" and not node.sparse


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
        live, replace = BETA | BLOCK | (DATA if replace else 0), replace or {}

        def is_given(node: Node) -> bool:
            return not node.args or (not node.deps & live and (inputs is None or node in inputs))

        given, shared, fixed, moving = (list[Node]() for _ in range(4))
        for node in ancestors(outputs, is_given):
            if node.deps & BLOCK:
                (fixed if node.deps < WEIGHTED else moving).append(node)
            else:
                (given if is_given(node) else shared).append(node)

        slots = _Slots(given, outputs)
        self._outputs = [slots.of[node] for node in outputs]
        self._moving = slots.steps([node for node in moving if node is not WEIGHTS], replace)
        kept = [node for node in fixed if node in slots.of]
        self._kept = [slots.of[node] for node in kept]
        self._views = {slots.of[node] for node in kept if _is_view(node)}
        self._fixed, self._shared = slots.steps(fixed, replace), slots.steps(shared, replace)

        self._start: list[Any] = [None] * slots.count
        self._inputs: list[tuple[int, int]] = []
        for node in given:
            if (slot := slots.of[node]) == _BETA:
                continue
            if inputs and node in inputs:
                self._inputs.append((slot, inputs[node]))
            else:
                self._start[slot] = replace[node] if node in replace else node.value()
        # Sums come first, and a NaN in the rows shows in them.
        self._telling = self._outputs[: sum(ROWS not in node.shape for node in outputs) or None]
        # Whether some step has a careful twin, with which to try again if those are not finite.
        self._masks = any(hasattr(step[0], "careful") for step in self._moving + self._shared + self._fixed)
        self._identity = object()  # under which a `Reuse` keeps its values

    def _twin(self) -> Program:
        twin = object.__new__(Program)
        twin.__dict__.update(self.__dict__, _identity=object())
        return twin

    def only(self, places: Sequence[int]) -> Program:
        """The program for the outputs at these places. Dropping steps is far quicker than compiling afresh."""
        twin = self._twin()
        twin._outputs = [self._outputs[place] for place in places]
        twin._telling = [slot for slot in twin._outputs if slot in self._telling] or twin._outputs
        needed = set(twin._outputs)
        twin._moving = _leading_to(needed, self._moving)
        twin._kept = [slot for slot in self._kept if slot in needed]
        twin._fixed = _leading_to(needed, self._fixed)
        twin._shared = _leading_to(needed, self._shared)
        twin._inputs = [pair for pair in self._inputs if pair[0] in needed]
        steps = twin._moving + twin._shared + twin._fixed
        twin._masks = self._masks and any(hasattr(step[0], "careful") for step in steps)
        return twin

    def given(self, nodes: Sequence[Node]) -> Program:
        """The program with the values of these nodes for its inputs."""
        twin = self._twin()
        twin._start = self._start.copy()
        for slot, place in self._inputs:
            twin._start[slot] = nodes[place].value()
        return twin

    def at(self, beta: Array, kept: Reuse | None = None) -> Callable[[Selection, Array | None], list[Any]]:
        """The function from rows and their weights to the outputs."""
        start = self._start.copy()
        start[_BETA] = beta
        shared = _run(self._shared, start.copy())

        def outputs(rows: Any, weights: Array | None) -> list[Any]:
            is_slice = type(rows) is slice
            slots = shared.copy()
            block = rows, rows.stop - rows.start if is_slice else len(rows), weights
            slots[_SELECTION:_FIRST_FREE] = block
            if kept is None or (is_slice and self._views.issuperset(self._kept)):
                _run(self._fixed, slots)
            else:
                self._recall(kept, rows, slots)
            _run(self._moving, slots)
            if self._masks and not _are_finite(slots, self._telling):
                slots = [beta, *block, *start[_FIRST_FREE:]]
                _run(_careful(self._shared + self._fixed + self._moving), slots)
            return [slots[place] for place in self._outputs]

        return outputs

    def once(self, beta: Array) -> list[Any]:
        """The outputs, where none belongs to a block of rows."""
        return self.at(beta)(slice(0, 0), None)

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


class _Slots:
    """Assigns slots to nodes, from the last step to the first.

    A block's value takes a slot from the step that makes it to the last that reads it. The next value to be
    written there frees its memory, while that is still in cache.
    """

    def __init__(self, given: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.of = {WEIGHTS: _WEIGHTS} | {x: _BETA for x in given if x.kind == "variable" and not x.args}
        self.count = _FIRST_FREE
        self._free: list[int] = []
        for node in (*given, *outputs):
            if node not in self.of:
                self.of[node], self.count = self.count, self.count + 1

    def steps(self, nodes: Sequence[Node], replace: Mapping[Node, Kernel]) -> list[Step]:
        """The steps for `nodes`, which come just before those of the last call."""
        slot, free, steps = self.of, self._free, []
        for node in reversed(nodes):
            operands = []
            if node.deps & BLOCK:
                free.append(slot[node])
            for arg in node.args:
                if arg not in slot:
                    if free and arg.deps & BLOCK:
                        slot[arg] = free.pop()
                    else:
                        slot[arg], self.count = self.count, self.count + 1
                operands.append(slot[arg])
            if node.kind == "rows":
                operands.append(_SELECTION)
            elif node.kind == "broadcast" and node.deps & BLOCK:
                operands.append(_COUNT)
            steps.append((replace[node] if node in replace else node.runner(), operands, slot[node]))
        return steps[::-1]
