"""The keywords that speak of single parameters: `fixed`, `bounds` and `nuisance`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.params import Layout, flatten
from esteq.errors import InputError, listing

Fixed = Mapping[Any, Any] | Sequence[Any] | str
Keys = Sequence[Any] | str | int
Bounds = Mapping[Any, tuple[Any, Any]] | Sequence[tuple[Any, Any]]


def marked_by(keys: Keys, layout: Layout, names: tuple[str, ...]) -> Array:
    """Mark the parameters meant by names, keys of `init` or positions."""
    marked = np.zeros(len(names), bool)
    for key in [keys] if isinstance(keys, str | int | np.integer) else keys:
        if isinstance(key, bool | np.bool_):
            raise InputError("nuisance takes names, keys of init or positions, not True and False.")
        marked[layout.locate(key, names)] = True
    return marked


def require_same_order(layout: Layout, multiplied: Mapping[int, str]) -> None:
    """Refuse a Series of parameters that is labelled by the columns it multiplies, but in another order."""
    for part in layout.parts:
        if part.labels:
            columns = [multiplied.get(place) for place in range(part.span.start, part.span.stop)]
            if set(columns) == set(part.labels) and tuple(columns) != part.labels:
                raise InputError(
                    f"The parameters are labelled {listing(part.labels)}, but the columns that they multiply come as "
                    f"{listing(columns)}. Put them in the same order."
                )


def held_by(fixed: Fixed, start: Array, layout: Layout, names: tuple[str, ...]) -> Array:
    """Mark the parameters that are held, and write any values given for them into `start`."""
    held = np.zeros(len(start), bool)
    for key in [fixed] if isinstance(fixed, str | int) else fixed:
        places = layout.locate(key, names)
        held[places] = True
        if isinstance(fixed, Mapping):
            values = flatten(fixed[key], f"fixed[{key!r}]")[0]
            if len(values) not in (1, len(places)):
                raise InputError(f"fixed[{key!r}] has {len(values)} values for {len(places)} parameters.")
            start[places] = values
    if held.all():
        raise InputError("Every parameter is fixed, so there is nothing to estimate.")
    return held


def limits_of(bounds: Bounds, start: Array, layout: Layout, names: tuple[str, ...]) -> tuple[Array, Array]:
    if not isinstance(bounds, Mapping) and len(bounds) != len(start):
        raise InputError(
            f"bounds needs a (low, high) pair for each of the {len(start)} parameters, or a dict by name."
        )
    lower, upper = np.full(len(start), -np.inf), np.full(len(start), np.inf)
    for key, pair in bounds.items() if isinstance(bounds, Mapping) else enumerate(bounds):
        places = layout.locate(key, names)
        try:
            low, high = pair
            lower[places], upper[places] = -np.inf if low is None else low, np.inf if high is None else high
        except (TypeError, ValueError):
            lower[places] = np.nan
        if not (lower[places] < upper[places]).all():
            raise InputError(
                f"bounds[{key!r}] must be (low, high) with low < high and None for no limit; got {pair!r}."
            )
    return lower, upper
