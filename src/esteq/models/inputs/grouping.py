"""Rows in named groups, as `by=` and `strata=` ask for them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.cov.columns import are_names
from esteq.data.labels import encode
from esteq.errors import InputError, listing
from esteq.models.inputs.sample import Sample

STRATA = "strata "  # leads the role of each of several columns whose combinations are the strata


class Levels(NamedTuple):
    """The distinct values of a column in order, and the position of each row's among them."""

    codes: Array
    values: list[Any]

    @property
    def indicators(self) -> Array:
        return (self.codes[:, None] == np.arange(len(self.values))).astype(float)


def levels_of(column: Any, what: str, counts: Array | None) -> Levels:
    """A categorical column keeps its order. A row that does not count may have no value, and has the code -1."""
    import pandas as pd

    missing = encode(column, what) < 0
    if (missing if counts is None else missing & (counts > 0)).any():
        raise InputError(f"{what} has missing values. Fill them in, or drop such rows from all the data.")
    codes, values = pd.factorize(column if hasattr(column, "dtype") else pd.Series(column), sort=True)
    return Levels(codes, values.tolist())


def by_columns(by: Any) -> dict[str, Any]:
    """From `by=`, which is a column, a name or a list of names, each column under its heading."""
    if by is None:
        return {}
    if isinstance(by, str) or are_names(by):
        return {name: name for name in ([by] if isinstance(by, str) else by)}
    return {str(getattr(by, "name", None) or "group"): by}


def groups_of(columns: Mapping[str, Any], counts: Array | None) -> Levels:
    """The combinations of values that occur, named as in "sex = 0, race = 1"."""
    each = {name: levels_of(column, name, counts) for name, column in columns.items()}
    labelled = np.all([levels.codes >= 0 for levels in each.values()], axis=0)
    sizes = [len(levels.values) for levels in each.values()]
    cells = np.ravel_multi_index([levels.codes[labelled] for levels in each.values()], sizes)
    found = levels_of(cells, "by", None)
    codes = np.full(len(labelled), -1)
    codes[labelled] = found.codes
    names = [
        ", ".join(f"{name} = {each[name].values[place]}" for name, place in zip(each, cell, strict=True))
        for cell in zip(*np.unravel_index(found.values, sizes), strict=True)
    ]
    if counts is not None and not (totals := np.bincount(found.codes, counts[labelled])).all():
        empty = listing(name for name, total in zip(names, totals, strict=True) if not total)
        raise InputError(f"The group {empty} is empty: all its rows have a weight of zero. Leave them out.")
    return Levels(codes, names)


def strata_roles(strata: Any, y: Any) -> dict[str, Any]:
    """The columns to read for `strata=`, which after a formula may be a list of names."""
    if isinstance(y, str) and are_names(strata):
        return {STRATA + name: name for name in strata}
    return {"strata": strata}


def with_crossed_strata(sample: Sample) -> Sample:
    """The sample with one column of strata, if `strata_roles` read several."""
    parts = {role.removeprefix(STRATA): x for role, x in sample.columns.items() if role.startswith(STRATA)}
    if not parts:
        return sample
    import pandas as pd

    return replace(
        sample, columns=sample.columns | {"strata": pd.Categorical.from_codes(*groups_of(parts, None))}
    )
