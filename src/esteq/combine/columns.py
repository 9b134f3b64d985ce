"""Columns of labels that the user gives for joined fits: by name, by the estimates' keys, or as values."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.combine.steps import Step, Token
from esteq.data.edits import as_series
from esteq.data.rows import pandas_index
from esteq.errors import InputError, listing, unknown

Supplied = dict[Token, Any]  # a column for some of the steps, each as long as its rows given or kept

RESTATE = (
    "State the clusters, or other columns, for all the fits: by a column's name, or as a dict with each fit's "
    'own, as in cluster={"a": labels, "b": labels}.'
)


def lined_up(step: Step, values: Any) -> Any:
    """`values` if it has an entry for each of the step's rows, given or kept, and no other index; else None."""
    sampled, index = step.sampled, pandas_index(values)
    if not hasattr(values, "__len__") or isinstance(values, str):
        return None
    if (foreign := getattr(step.origin, "_foreign", None)) and len(values) != sampled.given.n:
        index = pandas_index(values := foreign.column(values))
    if len(values) not in (sampled.given.n, sampled.size):
        return None
    own = sampled.given.index
    if index is None or own is None:
        return values
    return values if index.equals(own if len(values) == len(own) else own[sampled.kept]) else None


def by_name(name: str, steps: Sequence[Step], what: str, *, every: bool) -> Supplied:
    """A column of each step's frame: of `every` one, or of any that has it."""
    found, errors = {}, []
    for step in steps:
        try:
            if step.sampled.lookup is None:
                raise InputError(
                    f"It holds no frame in which to look up {name!r}. Pass the values themselves."
                )
            found[step.token] = step.sampled.lookup(name)
        except InputError as error:
            errors.append(InputError(f"{what}={name!r} fails for {step.name!r}. {error}"))
    if errors and (every or not found):
        raise errors[0]
    return found


def by_key(columns: Mapping[Any, Any], members: Mapping[str, Sequence[Step]], what: str) -> Supplied:
    """A column, or a column's name, for the steps of each estimate that is named."""
    found: Supplied = {}
    for key, values in columns.items():
        if key not in members:
            raise unknown(f"key of {what}", key, members)
        if not (steps := members[key]):  # it has no rows
            continue
        if isinstance(values, str):
            found |= by_name(values, steps, what, every=False)
            continue
        fitting = {step.token: own for step in steps if (own := lined_up(step, values)) is not None}
        if not fitting:
            sizes = listing(dict.fromkeys(step.sampled.given.n for step in steps))
            raise InputError(
                f"{what}[{key!r}] does not line up with that fit's data. Give one value for each of its {sizes} rows, "
                "with the same pandas index if it has one."
            )
        found |= fitting
    return found


def coded(columns: Collection[Any], what: str, *, sort: bool = False) -> tuple[list[Array], Any]:
    """Codes that are the same for the same label in any of the columns, or -1 where it is missing; and the labels."""
    import pandas as pd

    series = [as_series(column, what) for column in columns]
    if len({column.dtype for column in series}) > 1:  # long integers would run together as floats
        series = [column.astype(object) for column in series]
    joined = pd.concat(series, ignore_index=True)
    try:
        codes, labels = joined.factorize(sort=sort)
    except TypeError:
        raise InputError(f"{what} must hold labels of one type, such as numbers or strings.") from None
    ends = np.cumsum([len(column) for column in series])
    return np.split(codes.astype(np.intp, copy=False), ends[:-1]), labels


def decoded(codes: Array, labels: Any) -> Any:
    """The column that has these codes."""
    import pandas as pd

    if labels.dtype.kind in "iub" and (codes < 0).any():
        return pd.Series(pd.array(labels.to_numpy()).take(codes, allow_fill=True))
    return pd.Series(labels.array.take(codes, allow_fill=True))


def on_given(step: Step, codes: Array) -> Array:
    """Codes for each row given, from those for the rows given or kept."""
    if len(codes) == step.sampled.given.n:
        return codes
    spread = np.full(step.sampled.given.n, -1)
    spread[step.sampled.kept] = codes
    return spread
