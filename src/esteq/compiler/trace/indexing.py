"""Reading and writing parts of a recorded array."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from esteq._types import Array, Shape
from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import BOOL, FLOAT, INT, ZERO, Node, current, leaf, refuse, scalar
from esteq.compiler.graph.ops import ALL
from esteq.compiler.graph.traced import Traced, as_node, concrete, stands_for
from esteq.compiler.lower.lowering import Lowering, raised


def _entry(part: Any) -> Any:
    if part is None or part is ... or type(part) is int:
        return part
    if type(part) is not slice:
        return int(part) if isinstance(part, np.integer) else as_node(part)
    if part.start is None and part.stop is None and part.step is None:
        return ALL
    return slice(*(None if x is None else operator.index(x) for x in (part.start, part.stop, part.step)))


def _entries(x: Node, key: Any) -> list[Any]:
    """A key with an entry for every axis: an int, a slice, a node or None."""
    entries: list[Any] = []
    left, gap = x.ndim, None
    for entry in map(_entry, key if isinstance(key, tuple) else (key,)):
        if entry is ...:
            gap = len(entries)
        else:
            entries.append(entry)
            left -= entry.ndim if _is_mask(entry) else entry is not None
    if left < 0:
        raise IndexError("too many indices")
    gap = len(entries) if gap is None else gap
    entries[gap:gap] = [ALL] * left
    return entries


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Node) and entry.dtype == BOOL


@stands_for(operator.getitem)
def getitem(x: Node, key: Any) -> Node:
    entries = _entries(x, key)
    if Node in map(type, entries):
        return _advanced(x, entries)
    axes = [entry for entry in entries if entry is not None]
    if axes.count(ALL) < len(axes):
        x = ops.cut(x, axes)
    if len(axes) == len(entries):
        return x
    sizes = iter(x.shape)
    return ops.reshape(x, tuple([1 if e is None else next(sizes) for e in entries if type(e) is not int]))


def _advanced(x: Node, entries: list[Any]) -> Node:
    """Apply the basic entries, merge the axes that arrays pick from, and take from that one axis."""
    picking = [place for place, entry in enumerate(entries) if isinstance(entry, Node | int)]
    if picking[-1] - picking[0] >= len(picking):
        raise refuse("arrays of positions are split by a slice")
    places = [entry for entry in entries if isinstance(entry, Node)]
    basic: list[Any] = []
    for entry in entries:
        basic += [ALL] * entry.ndim if _is_mask(entry) else [ALL if isinstance(entry, Node) else entry]
    x, axis = getitem(x, tuple(basic)), picking[0]
    if len(places) == 2 == x.ndim and not any(map(_is_mask, places)):
        for rows in (0, 1):
            if _is_every_row(places[rows], x.shape[rows]) and places[1 - rows].shape == places[rows].shape:
                return pick(x, places[1 - rows], 1 - rows)
    flat, end = None, axis
    for entry in places:
        span = entry.ndim if _is_mask(entry) else 1
        if _is_mask(entry) and entry.shape != x.shape[end : end + span]:
            raise IndexError("the mask does not match the array")
        size = scalar(int(np.prod(x.shape[end : end + span])))
        entry, end = ops.nonzero(entry) if _is_mask(entry) else entry, end + span
        if flat is not None:
            entry = ops.each(np.add, ops.each(np.multiply, flat, size), ops.each(np.remainder, entry, size))
        flat = entry
    assert flat is not None
    merged = (*x.shape[:axis], int(np.prod(x.shape[axis:end])), *x.shape[end:])
    return ops.take(ops.reshape(x, merged), flat, axis)


def _is_every_row(places: Node, n: int) -> bool:
    return not places.deps and places.shape == (n,) and np.array_equal(places.value(), np.arange(n))


def pick(x: Node, places: Node, axis: int) -> Node:
    """One entry along `axis` for each place along the others, without mixing those."""
    x = ops.move(x, axis, -1)
    places = ops.reshape(ops.each(np.remainder, places, scalar(x.shape[-1])), (*places.shape, 1))
    chosen = ops.each(np.equal, places, leaf(np.arange(x.shape[-1])))
    return ops.reduce(np.add, ops.where(chosen, x, ZERO if x.dtype == FLOAT else scalar(0)), [-1])


def rearranged(x: Node, function: Callable[[Array], Array], axis: int | None = None) -> Node:
    """Apply a function that only moves entries and fills in zeros, by seeing what it does to their numbers.

    With `axis`, the function is of a vector, and is applied along that axis.
    """
    if axis is not None:
        axis = range(x.ndim)[axis]
        return ops.take(x, np.asarray(function(np.arange(x.shape[axis]))), axis)
    _spend(x.size)
    numbers = np.asarray(function(np.arange(1, x.size + 1).reshape(x.shape)))
    flat = ops.reshape(x, (x.size,))
    if numbers.all():
        return ops.take(flat, numbers - 1, 0)
    return ops.take(ops.concatenate([leaf(np.zeros(1, x.dtype)), flat], 0), numbers, 0)


def _spend(entries: int) -> None:
    if (tape := current.get()) is not None:
        tape.spend(entries // 2000)  # numbering so many entries takes about as long as recording one operand


@stands_for(operator.setitem)
def setitem(x: Node, key: Any, value: Node) -> Node:
    """A copy of `x` with `x[key] = value`."""
    if x.dtype == FLOAT:
        value = ops.floats(value)
    elif not np.can_cast(value.dtype, x.dtype):
        raise refuse(f"values of type {value.dtype} are written into an array of {x.dtype}")
    elif x.dtype == INT != value.dtype:
        value = ops.each(elementwise.as_int, value)
    entries = [e.args[0] if isinstance(e, Node) and e.kind == "nonzero" else e for e in _entries(x, key)]
    narrowing = [place for place, entry in enumerate(entries) if entry is not ALL]
    if not narrowing:
        return ops.broadcast(value, x.shape)
    axis, entry = narrowing[0], entries[narrowing[0]]
    masks = [place for place in narrowing if _is_mask(entries[place])]
    if len(narrowing) == 1 and masks:
        return _set_masked(x, entry, axis, value)
    if len(narrowing) == 2 and len(masks) == 1 and entries[masks[0]].ndim == 1:
        rest = tuple(ALL if place in masks else entry for place, entry in enumerate(entries))
        if not any(isinstance(entry, Node) for entry in rest):
            inner = tuple(entry if _is_mask(entry) else ALL for entry in entries if type(entry) is not int)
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
    _spend(numbers.size)
    written = numbers[key[lead:]]
    numbers[key[lead:]] = numbers.size + np.arange(written.size).reshape(written.shape)
    value = ops.broadcast(value, x.shape[:lead] + written.shape)
    flat = [
        ops.reshape(x, (*x.shape[:lead], numbers.size)),
        ops.reshape(value, (*x.shape[:lead], written.size)),
    ]
    return ops.take(ops.concatenate(flat, lead), numbers, lead)
