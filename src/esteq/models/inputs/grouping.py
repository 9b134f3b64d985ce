"""Rows in named groups, as `by=` and `strata=` ask for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.groups import Groups, compact, cross
from esteq.data.labels import encode
from esteq.errors import InputError, unknown
from esteq.models.inputs.sample import Sample


class Levels(NamedTuple):
    """The distinct values of a column in order, and the position of each row's among them, or -1."""

    codes: Array
    values: list[Any]


def levels_of(column: Any, what: str) -> Levels:
    """A categorical column keeps its order. Whole numbers are integers, though gaps make floats of a column."""
    import pandas as pd

    codes = encode(column, what)
    known = None if codes.min() >= 0 else np.flatnonzero(codes >= 0)
    if known is not None and not len(known):
        return Levels(codes, [])
    groups = compact(codes, known)
    ranks, found = pd.factorize(column[groups.first_rows(known)], sort=True)
    values = [int(x) if isinstance(x, float) and x.is_integer() else x for x in pd.Index(found).tolist()]
    return Levels(
        ranks[groups.codes] if known is None else np.where(codes < 0, -1, ranks[groups.codes]), values
    )


def indicators(codes: Array, size: int) -> Array:
    """(rows, size): 1 in the column of each row's code."""
    return (codes[:, None] == np.arange(size)).astype(float)


@dataclass(frozen=True, eq=False)
class Grouping:
    """The combinations of some columns' values that occur, in order. With no columns, all rows are one group."""

    codes: Array  # a row that does not count may have no label, and is then in the first group
    size: int
    levels: dict[str, Levels]  # of each column, under its heading; these codes are the groups', not the rows'

    @classmethod
    def of(cls, sample: Sample, columns: Mapping[str, Any]) -> Grouping:
        if not columns:
            return cls(np.zeros(sample.rows.n, np.intp), 1, {})
        each = {name: levels_of(column, name) for name, column in columns.items()}
        labelled = np.ones(sample.rows.n, bool)
        for name, levels in each.items():
            labelled &= levels.codes >= 0
            sample.require(
                labelled, np.broadcast_to(np.nan, len(labelled)), name, "may have no missing label"
            )
        known = None if labelled.all() else np.flatnonzero(labelled)
        parts = (compact(levels.codes, known) for levels in each.values())
        cells: Groups = reduce(lambda first, second: cross(first, second, known), parts)
        first = cells.first_rows(known)
        return cls(
            cells.codes, cells.size, {name: x._replace(codes=x.codes[first]) for name, x in each.items()}
        )

    @cached_property
    def labels(self) -> dict[str, list[Any]]:
        """Under each heading, every group's value."""
        return {name: [values[code] for code in codes] for name, (codes, values) in self.levels.items()}

    @cached_property
    def names(self) -> list[str]:
        """As in "sex = 0, race = 1"."""
        parts = [[f"{name} = {value}" for value in values] for name, values in self.labels.items()]
        return [", ".join(group) for group in zip(*parts, strict=True)] or [""]

    @property
    def short_names(self) -> list[Any]:
        """The values themselves if there is one column, and otherwise `names`."""
        return next(iter(self.labels.values())) if len(self.labels) == 1 else self.names

    def members(self) -> list[Array]:
        """The positions of each group's rows."""
        ends = np.bincount(self.codes, minlength=self.size).cumsum()
        return np.split(np.argsort(self.codes, kind="stable"), ends[:-1])

    def require_counted(self, counts: Array | None) -> None:
        if counts is not None and len(empty := np.flatnonzero(np.bincount(self.codes, counts) == 0)):
            raise InputError(
                f"The group {self.names[empty[0]]!r} is empty: all its rows have a weight "
                "of zero. Leave it out with subset=."
            )

    def find(self, columns: Sequence[Any], what: str) -> Array:
        """The groups of other rows, from their labels under each heading."""
        import pandas as pd

        known, given = (
            pd.MultiIndex.from_arrays(
                [pd.Index(pd.Series(labels).tolist(), object, tupleize_cols=False) for labels in table]
            )
            for table in (self.labels.values(), columns)
        )
        if ((codes := known.get_indexer(given)) < 0).any():
            missed, *choices = (x if len(x) > 1 else x[0] for x in (given[codes.argmin()], *known))
            raise unknown(what, missed, map(str, choices))
        return codes
