"""Reading parts of a recorded array."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.graph import ops
from esteq.compiler.graph.nodes import BOOL, FLOAT, ZERO, Node, current, leaf, refuse, scalar
from esteq.compiler.graph.ops import ALL
from esteq.compiler.graph.traced import as_node, stands_for

_ENTRIES_PER_OPERAND = 2000  # numbering so many takes about as long as recording one operand


def _entry(part: Any) -> Any:
    if part is None or part is ... or type(part) is int:
        return part
    if type(part) is not slice:
        return int(part) if isinstance(part, np.integer) else as_node(part)
    if part.start is None and part.stop is None and part.step is None:
        return ALL
    return slice(*(None if x is None else operator.index(x) for x in (part.start, part.stop, part.step)))


def key_entries(x: Node, key: Any) -> list[Any]:
    """A key with an entry for every axis: an int, a slice, a node or None."""
    entries: list[Any] = []
    left, gap = x.ndim, None
    for entry in map(_entry, key if isinstance(key, tuple) else (key,)):
        if entry is ...:
            gap = len(entries)
        else:
            entries.append(entry)
            left -= entry.ndim if is_mask(entry) else entry is not None
    if left < 0:
        raise IndexError("too many indices")
    gap = len(entries) if gap is None else gap
    entries[gap:gap] = [ALL] * left
    return entries


def is_mask(entry: Any) -> bool:
    return isinstance(entry, Node) and entry.dtype == BOOL


@stands_for(operator.getitem)
def getitem(x: Node, key: Any) -> Node:
    entries = key_entries(x, key)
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
    picking = [place for place, entry in enumerate(entries) if isinstance(entry, (Node, int))]
    if picking[-1] - picking[0] >= len(picking):
        raise refuse("arrays of positions are split by a slice")
    places = [entry for entry in entries if isinstance(entry, Node)]
    basic: list[Any] = []
    for entry in entries:
        basic += [ALL] * entry.ndim if is_mask(entry) else [ALL if isinstance(entry, Node) else entry]
    x, axis = getitem(x, tuple(basic)), picking[0]
    if len(places) == 2 == x.ndim and not any(map(is_mask, places)):
        for rows in (0, 1):
            if _is_every_row(places[rows], x.shape[rows]) and places[1 - rows].shape == places[rows].shape:
                return pick(x, places[1 - rows], 1 - rows)
    flat, end = None, axis
    for entry in places:
        span = entry.ndim if is_mask(entry) else 1
        if is_mask(entry) and entry.shape != x.shape[end : end + span]:
            raise IndexError("the mask does not match the array")
        size = scalar(int(np.prod(x.shape[end : end + span])))
        entry, end = ops.nonzero(entry) if is_mask(entry) else entry, end + span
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
    spend_on_numbering(x.size)
    numbers = np.asarray(function(np.arange(1, x.size + 1).reshape(x.shape)))
    flat = ops.reshape(x, (x.size,))
    if numbers.all():
        return ops.take(flat, numbers - 1, 0)
    return ops.take(ops.concatenate([leaf(np.zeros(1, x.dtype)), flat], 0), numbers, 0)


def spend_on_numbering(entries: int) -> None:
    if (tape := current.get()) is not None:
        tape.spend(entries // _ENTRIES_PER_OPERAND)
