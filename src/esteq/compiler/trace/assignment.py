"""Writing to a part of a recorded array, which makes a new node of the old entries and the new."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from esteq._types import Shape
from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import FLOAT, INT, Node, refuse, scalar
from esteq.compiler.graph.ops import ALL
from esteq.compiler.graph.traced import Traced, concrete, stands_for
from esteq.compiler.lower.lowering import Lowering, raised
from esteq.compiler.trace.indexing import getitem, is_mask, key_entries, spend_on_numbering


@stands_for(operator.setitem)
def setitem(x: Node, key: Any, value: Node) -> Node:
    """A copy of `x` with `x[key] = value`."""
    if x.dtype == FLOAT:
        value = ops.floats(value)
    elif not np.can_cast(value.dtype, x.dtype):
        raise refuse(f"values of type {value.dtype} are written into an array of {x.dtype}")
    elif x.dtype == INT != value.dtype:
        value = ops.each(elementwise.as_int, value)
    entries = [e.args[0] if isinstance(e, Node) and e.kind == "nonzero" else e for e in key_entries(x, key)]
    narrowing = [place for place, entry in enumerate(entries) if entry is not ALL]
    if not narrowing:
        return ops.broadcast(value, x.shape)
    axis, entry = narrowing[0], entries[narrowing[0]]
    masks = [place for place in narrowing if is_mask(entries[place])]
    if len(narrowing) == 1 and masks:
        return _set_masked(x, entry, axis, value)
    if len(narrowing) == 2 and len(masks) == 1 and entries[masks[0]].ndim == 1:
        rest = tuple(ALL if place in masks else entry for place, entry in enumerate(entries))
        if not any(isinstance(entry, Node) for entry in rest):
            inner = tuple(entry if is_mask(entry) else ALL for entry in entries if type(entry) is not int)
            return setitem(x, rest, setitem(getitem(x, rest), inner, value))
    if len(narrowing) == 1 and (type(entry) is int or (isinstance(entry, slice) and entry.step in (None, 1))):
        return _splice(x, axis, entry, value)
    return _set_by_number(x, entries, axis, value)


def _splice(x: Node, axis: int, entry: int | slice, value: Node) -> Node:
    """Replace a run along one axis, keeping the parts apart so that each is differentiated alone."""
    span = range(x.shape[axis])[entry]
    value = ops.broadcast(value, ops.along(x, axis, entry).shape)
    if isinstance(span, int):
        span, value = range(span, span + 1), ops.reshape(value, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    before, after, start = [], [], 0
    for part in x.args if x.kind == "concatenate" and x.static == axis else (x,):
        size = part.shape[axis]
        if start < span.start:
            before.append(ops.along(part, axis, slice(span.start - start)))
        if start + size > span.stop:
            after.append(ops.along(part, axis, slice(max(span.stop - start, 0), None)))
        start += size
    return ops.concatenate([*before, value, *after], axis)


def _set_masked(x: Node, mask: Node, axis: int, value: Node) -> Node:
    """x[mask] = f(y[mask]) is where(mask, f(y), x), in which rows stay apart."""
    trailing = x.shape[axis + mask.ndim :]
    aligned = ops.reshape(mask, mask.shape + (1,) * len(trailing))
    if value.ndim <= len(trailing):
        return ops.where(aligned, value, x)
    chosen = ops.nonzero(mask)
    if not chosen.size:
        if mask.deps:
            raise refuse("a mask that depends on the data or the parameters picks no rows")
        return x
    value = ops.broadcast(value, (*x.shape[:axis], chosen.size, *trailing))
    return ops.where(aligned, ops.reshape(ops.move(unmasked(value, axis, chosen), 0, axis), x.shape), x)


def unmasked(value: Node, axis: int, chosen: Node) -> Node:
    """`value`, which has the rows `chosen` by a mask along `axis`, with all the rows along its first axis."""
    mask = chosen.args[0]
    picked_so_far = ops.cumsum(ops.reshape(mask, (mask.size,)), 0)
    position = ops.each(np.maximum, ops.each(np.subtract, picked_so_far, scalar(1)), scalar(0))

    def of_input(picked: Node) -> Node:
        node, place = (picked.args[0], picked.static[0]) if picked.kind == "transpose" else (picked, 0)
        if node.kind == "take" and node.static == place and _same_places(node.args[1], chosen):
            return ops.move(node.args[0], place, 0)
        return ops.take(picked, position, 0)

    if chosen.size == 1:  # an axis of length one cannot be told from one that is broadcast
        return ops.move(ops.take(value, position, axis), axis, 0)
    return raised(_Unmasking(chosen.size).lower(value, axis), mask.size, of_input)


class _Unmasking(Lowering):
    """Follows the picked rows back to where the mask picked them."""

    def spans_rows(self, node: Node, grid: Shape = ()) -> bool:
        return False

    def lower(self, node: Node, axis: int) -> Node:
        if node.kind == "take" and node.static == axis and node.args[1].kind == "nonzero":
            return self._whole(node, axis)
        return super().lower(node, axis)


def _same_places(a: Node, b: Node) -> bool:
    if a is b or a.kind != "nonzero" or a.deps or b.deps:
        return a is b
    return a.args[0].shape == b.args[0].shape and np.array_equal(a.value(), b.value())


def _set_by_number(x: Node, entries: list[Any], lead: int, value: Node) -> Node:
    """Any other assignment, as a choice among the old and new entries behind the first `lead` axes."""
    key = tuple(
        concrete(Traced(e), "used as a position to write to") if isinstance(e, Node) else e for e in entries
    )
    numbers = np.arange(int(np.prod(x.shape[lead:]))).reshape(x.shape[lead:])
    spend_on_numbering(numbers.size)
    written = numbers[key[lead:]]
    numbers[key[lead:]] = numbers.size + np.arange(written.size).reshape(written.shape)
    value = ops.broadcast(value, x.shape[:lead] + written.shape)
    flat = [
        ops.reshape(x, (*x.shape[:lead], numbers.size)),
        ops.reshape(value, (*x.shape[:lead], written.size)),
    ]
    return ops.take(ops.concatenate(flat, lead), numbers, lead)
