"""The keywords that speak of single parameters: `fixed`, `bounds` and `nuisance`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.params import Layout, flatten, leaves
from esteq.errors import InputError
from esteq.results.selection import in_order, series_as_dict

Fixed = Mapping[Any, Any] | Sequence[Any] | str
Keys = Sequence[Any] | str | int
Bounds = Mapping[Any, tuple[Any, Any]] | Sequence[tuple[Any, Any]]

_KEEP = object()  # in place of a value for a parameter that is held at its start


def _places(key: Any, option: str, layout: Layout, names: tuple[str, ...]) -> list[int]:
    """The positions that a key means. A whole number is a position, unless it is a key of `init` or a label."""
    if isinstance(key, bool | np.bool_):
        raise InputError(f"{option} takes names, keys of init or positions, not True and False.")
    if isinstance(key, range):  # as `given=` holds its parameters: no name or key can be mistaken for it
        return list(key)
    if not isinstance(key, int | np.integer):
        return layout.locate(key, names)
    if any(part.path[:1] == (key,) for part in layout.parts):
        return layout.locate(str(key), ())
    if str(key) not in names:
        return layout.locate(key, names)
    if 0 <= key < len(names) and names[key] != str(key):
        raise InputError(f"In {option}, {key} may be a position or a name. Write '{key}' or {names[key]!r}.")
    return [names.index(str(key))]


def _keys(keys: Any) -> Any:
    return [keys] if isinstance(keys, str | int | np.integer) else keys


def marked_by(keys: Keys, layout: Layout, names: tuple[str, ...]) -> Array:
    """Mark the parameters meant by names, keys of `init` or positions."""
    marked = np.zeros(len(names), bool)
    for key in _keys(keys):
        marked[_places(key, "nuisance", layout, names)] = True
    return marked


def _values_for(value: Any, what: str, names: list[str]) -> Array:
    """One value for each of these parameters, or one for all. A Series goes by its labels if they are theirs."""
    values, layout = flatten(value, what)
    if len(values) not in (1, len(names)):
        raise InputError(f"{what} has {len(values)} values for {len(names)} parameters.")
    given, own = layout.parts[0].labels, [name.partition("[")[2][:-1] or name for name in names]
    return values[[given.index(label) for label in own]] if given and sorted(given) == sorted(own) else values


def held_by(fixed: Fixed, start: Array, layout: Layout, names: tuple[str, ...]) -> Array:
    """Mark the parameters that are held, and write any values given for them into `start`."""
    held = np.zeros(len(start), bool)
    fixed = series_as_dict(fixed)
    for path, value in (
        leaves(fixed) if isinstance(fixed, Mapping) else (((key,), _KEEP) for key in _keys(fixed))
    ):
        key = path[0] if len(path) == 1 else ".".join(map(str, path))
        places = _places(key, "fixed", layout, names)
        held[places] = True
        if value is not _KEEP:
            start[places] = _values_for(value, f"fixed[{key!r}]", [names[place] for place in places])
    if held.all():
        raise InputError("Every parameter is fixed, so there is nothing to estimate.")
    return held


def limits_of(bounds: Bounds, start: Array, layout: Layout, names: tuple[str, ...]) -> tuple[Array, Array]:
    if not isinstance(bounds, Mapping) and not (isinstance(bounds, Sized) and len(bounds) == len(start)):
        raise InputError(
            f"bounds needs a (low, high) pair for each of the {len(start)} parameters, or a dict by name."
        )
    lower, upper = np.full(len(start), -np.inf), np.full(len(start), np.inf)
    for key, pair in bounds.items() if isinstance(bounds, Mapping) else enumerate(bounds):
        places = _places(key, "bounds", layout, names) if isinstance(bounds, Mapping) else [key]
        try:
            low, high = (in_order(end, [names[place] for place in places], "bounds") for end in pair)
            lower[places], upper[places] = -np.inf if low is None else low, np.inf if high is None else high
        except (TypeError, ValueError):
            lower[places] = np.nan
        if not (lower[places] < upper[places]).all():
            raise InputError(
                f"bounds[{key!r}] must be (low, high) with low < high and None for no limit; got {pair!r}."
            )
    return lower, upper
