"""Which estimates a key means: a name, a key of `init`, a formula's term, a pattern, a position, a slice or a mask."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from esteq._types import Shape
from esteq.data.params import Layout, Part
from esteq.data.rows import pandas_index
from esteq.errors import InputError, listing, unknown

_LEVEL = re.compile(r"\[.*?\](?=:|$)")  # that of one factor in a product
_CATEGORICAL = re.compile(r"^(?:C|i)\(([^,()]+)(?:,.*)?\)$")
_WILDCARD = re.compile(r"(?:^|[\[:])\*|\*(?:$|[\]:])")  # a star that cannot be a multiplication


def one_array(shape: Shape) -> Layout:
    return Layout((Part((), 0, shape),))


def _parsed(name: str) -> tuple[str, list[str]]:
    """A coefficient's name without its levels, and those levels."""
    if "[" not in name:
        return name, []
    term, levels, depth, place = "", [], 0, 0
    while place < len(name):
        if not depth and (level := _LEVEL.match(name, place)):
            levels.append(level[0][1:-1].removeprefix("T."))
            place = level.end()
            continue
        depth += (name[place] == "(") - (name[place] == ")")
        term, place = term + name[place], place + 1
    return term, levels


def term_of(name: str) -> str:
    """The term of a formula that a coefficient belongs to: its name without any level.

    >>> term_of("C(dose, levels=[1, 2])[T.2]:age[T.(20, 30]]")
    'C(dose, levels=[1, 2]):age'
    """
    return _parsed(name)[0]


def _is_key(key: object, layout: Layout) -> bool:
    return any(f"{part.key}.".startswith(f"{key}.") for part in layout.parts)


def level_of(name: str) -> str | None:
    """The level in the name of a coefficient that has just one, as "-2" in "C(period)[T.-2]:treated"."""
    levels = _parsed(name)[1]
    return levels[0] if len(levels) == 1 else None


def _factors(term: str) -> list[str]:
    """A term, but for its spaces, its factors' order, and the `C(...)` that marks a column as categorical."""
    return sorted(_CATEGORICAL.sub(r"\1", factor) for factor in term.replace(" ", "").split(":"))


def _matches(key: object, names: Sequence[str]) -> list[int]:
    """The positions of a term's coefficients, or of the names that fit a pattern."""
    if isinstance(key, re.Pattern):
        return [place for place, name in enumerate(names) if key.search(name)]
    if not isinstance(key, str):
        return []
    terms = [term_of(name) for name in names]
    if key not in terms:
        alike = {term for term in set(terms) if _factors(term) == _factors(key)}
        key = alike.pop() if len(alike) == 1 else key
    if key in terms or not _WILDCARD.search(key):
        return [place for place, term in enumerate(terms) if term == key]
    pattern = re.compile(".*".join(map(re.escape, key.split("*"))), re.DOTALL)
    return [place for place, name in enumerate(names) if pattern.fullmatch(name)]


def is_known(key: object, layout: Layout, names: Sequence[str]) -> bool:
    return key in names or _is_key(key, layout) or bool(_matches(key, names))


def places(key: Any, layout: Layout, names: Sequence[str]) -> list[int]:
    """The positions of the estimates that a key selects, in its order."""
    is_term = isinstance(key, str) and key not in names and not _is_key(key, layout)
    if is_term or isinstance(key, re.Pattern):
        if found := _matches(key, names):
            return found
        known = list(dict.fromkeys([*names, *map(term_of, names)]))
        if is_term:
            return layout.locate(key, known)
        raise unknown("parameter", key.pattern, known)
    if isinstance(key, slice):
        found = list(range(layout.size)[key])
    elif isinstance(key, str) or not np.iterable(key):
        found = layout.locate(key, names)
    elif (items := list(key)) and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items := in_order(key, names, "The mask")) != layout.size:
            raise InputError(f"The mask has {len(items)} entries, for {layout.size} estimates.")
        found = np.flatnonzero(items).tolist()
    else:
        found = list(dict.fromkeys(place for item in items for place in places(item, layout, names)))
    if not found:
        raise InputError(f"{key!r} selects no estimates.")
    return found


def label_order(labels: Iterable[Any], names: Sequence[str]) -> list[int] | None:
    """Where each name is among some labels, if those are just these names, in full or as "x" for "b[x]" or "a.x".

    >>> label_order(["z", "x"], ["b[x]", "b[z]"])
    [1, 0]
    """
    places = {str(label): place for place, label in enumerate(labels)}
    if len(places) != len(names) or places.keys() == {*map(str, range(len(names)))}:  # mere row numbers
        return None
    in_brackets = [name.partition("[")[2][:-1] or name for name in names]
    for own in names, in_brackets, [name.partition(".")[2] for name in names]:
        if places.keys() == set(own):
            return [places[name] for name in own]
    return None


def series_as_dict(values: Any) -> Any:
    """A Series that is labelled by text, as a dict. Anything else stays as it is."""
    index = pandas_index(values)
    is_named = index is not None and all(isinstance(label, str) for label in index)
    return dict(values.items()) if is_named else values


def in_order(values: Any, names: Sequence[str], what: str) -> Any:
    """The values of a dict or Series for these names, if it is labelled by any of them. Others stay as they are."""
    labels = values if isinstance(values, Mapping) else pandas_index(values)
    if labels is None:
        return values
    if not any(name in labels for name in names):
        keys = list(labels)
        order = label_order(keys, names) if len(keys) == len(names) else None
        return values if order is None else [values[keys[place]] for place in order]
    if missing := [name for name in names if name not in labels]:
        raise InputError(f"{what} is labelled, but has nothing for {listing(missing)}.")
    return [values[name] for name in names]


def sublayout(key: Any, layout: Layout, size: int) -> Layout:
    """The structure that `key` has in `init`, so that `transform` sees the same one."""
    if isinstance(key, str):
        parts = [part for part in layout.parts if part.path[:1] == (key,)]
        if parts and parts[-1].span.stop - parts[0].start == size:
            start = parts[0].start
            return Layout(tuple(replace(p, path=p.path[1:], start=p.start - start) for p in parts))
    return one_array(() if size == 1 and isinstance(key, str | int | np.integer) else (size,))
