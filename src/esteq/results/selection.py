"""Which estimates a key means: a name, a key of `init`, a formula's term, a position, a slice or a mask."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from esteq._types import Shape
from esteq.data.params import Layout, Part
from esteq.errors import InputError

_LEVEL = re.compile(r"\[.*?\](?=:|$)")  # that of one factor in a product


def one_array(shape: Shape) -> Layout:
    return Layout((Part((), 0, shape),))


def term_of(name: str) -> str:
    """The term of a formula that a coefficient belongs to: its name without any level.

    >>> term_of("C(dose, levels=[1, 2])[T.2]:age[T.(20, 30]]")
    'C(dose, levels=[1, 2]):age'
    """
    term, depth, place = "", 0, 0
    while place < len(name):
        if not depth and (level := _LEVEL.match(name, place)):
            place = level.end()
            continue
        depth += (name[place] == "(") - (name[place] == ")")
        term, place = term + name[place], place + 1
    return term


def _is_key(key: object, layout: Layout) -> bool:
    return any(f"{part.key}.".startswith(f"{key}.") for part in layout.parts)


def is_known(key: object, layout: Layout, names: Sequence[str]) -> bool:
    return key in names or _is_key(key, layout) or key in map(term_of, names)


def places(key: Any, layout: Layout, names: Sequence[str]) -> list[int]:
    if isinstance(key, str) and key not in names and not _is_key(key, layout):
        found = [place for place, name in enumerate(names) if term_of(name) == key]
        return found or layout.locate(key, list(dict.fromkeys([*names, *map(term_of, names)])))
    if isinstance(key, slice):
        found = list(range(layout.size)[key])
    elif isinstance(key, str) or not np.iterable(key):
        found = layout.locate(key, names)
    elif (items := list(key)) and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != layout.size:
            raise InputError(f"The mask has {len(items)} entries, for {layout.size} estimates.")
        found = np.flatnonzero(items).tolist()
    else:
        found = list(dict.fromkeys(place for item in items for place in places(item, layout, names)))
    if not found:
        raise InputError(f"{key!r} selects no estimates.")
    return found


def sublayout(key: Any, layout: Layout, size: int) -> Layout:
    """The structure that `key` has in `init`, so that `transform` sees the same one."""
    if isinstance(key, str):
        parts = [part for part in layout.parts if part.path[:1] == (key,)]
        if parts and parts[-1].span.stop - parts[0].start == size:
            start = parts[0].start
            return Layout(tuple(replace(p, path=p.path[1:], start=p.start - start) for p in parts))
    return one_array(() if size == 1 and isinstance(key, str | int | np.integer) else (size,))
