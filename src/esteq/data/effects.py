"""`Effects`: a parameter for each level of a factor."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import library
from esteq.data.groups import Groups, compact, cross
from esteq.data.labels import encode
from esteq.errors import InputError


class Effects:
    """Fixed effects, as a value in `init`: one parameter for each level of the labels.

    ψ gets each row's own effect under that key, and returns one number for each row under the same key. The
    equation of a level is the sum of those numbers over its rows. The effects are absorbed: they are left out
    of `params`, allowed for in every standard error, and given by `fit.effects`.

    Parameters
    ----------
    *labels : columns
        A label of any type for each row. Several columns are crossed, as for region-by-year effects.
    start : float
        Where every effect starts.

    Examples
    --------
    >>> import numpy as np, esteq
    >>> def psi(y, x, t):
    ...     r = y - t["slope"] * x - t["firm"]
    ...     return {"slope": x * r, "firm": r}
    >>> y, x, firm = np.array([1, 3, 4, 7, 8, 12]), np.array([0, 1, 2, 0, 1, 2]), list("aaabbb")
    >>> fit = esteq.fit(psi, y, x, init={"slope": 0, "firm": esteq.Effects(firm)})
    >>> fit.params, fit.effects["firm"].round(2).to_dict()
    (array([2.]), {'a': 0.67, 'b': 7.0})
    """

    def __init__(self, *labels: Any, start: float = 0.0) -> None:
        if not labels or any(isinstance(column, str | Real) or column is None for column in labels):
            raise InputError("Effects takes columns with a label for each row, as in Effects(df['firm']).")
        if not (isinstance(start, Real) and np.isfinite(start)):
            raise InputError(f"The start of Effects must be one finite number; got {start!r}.")
        self.columns: tuple[Any, ...] = labels
        self.start: float = float(start)
        self._levels: Any = None

    @classmethod
    def _coded(cls, codes: Array, levels: Any, start: float = 0.0) -> Effects:
        """For a model that has numbered the labels already, from zero: `levels[codes]` are the labels."""
        effects = cls(codes, start=start)
        effects._levels, effects.__dict__["groups"] = levels, Groups(codes, len(levels))
        return effects

    def __repr__(self) -> str:
        return "Effects(...)"

    def __getstate__(self) -> dict[str, Any]:
        known = ("columns", "start", "_levels", *["groups"] * (self._levels is not None))
        return {key: self.__dict__[key] for key in known}

    @cached_property
    def groups(self) -> Groups:
        """The level of each row, numbered from zero."""
        groups = None
        for column in self.columns:
            codes = encode(column, "Effects")
            if not len(codes) or (groups is not None and len(codes) != len(groups.codes)):
                raise InputError("The columns of Effects must each have one label for each row.")
            if codes.min() < 0:
                raise InputError(
                    f"Effects has a missing label in row {codes.argmin()}. Fill it in, or drop such rows."
                )
            groups = compact(codes) if groups is None else cross(groups, compact(codes))
        assert groups is not None
        one_of_each = np.empty(groups.size, np.intp)
        one_of_each[groups.codes] = np.arange(len(groups.codes))
        self._labels = [_take(column, one_of_each) for column in self.columns]  # before they can change
        return groups

    @cached_property
    def levels(self) -> Any:
        """The label of each level, as a pandas index."""
        import pandas as pd

        if self._levels is not None:
            return self._levels if isinstance(self._levels, pd.Index) else pd.Index(list(self._levels))
        self.groups  # noqa: B018 (it notes the labels)
        return as_index(self._labels)


def _take(column: Any, rows: Array) -> Any:
    source = library(column)
    if source == "pandas":
        return column.squeeze(axis=1).take(rows) if column.ndim == 2 else column.take(rows)
    if source == "polars":
        return (column.to_series() if len(column.shape) == 2 else column)[rows]
    if source == "pyarrow":
        return column.take(rows)
    return [column[row] for row in rows] if isinstance(column, list) else np.ravel(column)[rows]


def as_index(columns: Any) -> Any:
    """Columns of labels from any library, as a pandas index with a level for each."""
    import pandas as pd

    def one(column: Any) -> Any:
        if library(column) == "polars":
            return pd.Index(column.to_list(), name=column.name or None)
        return pd.Index(column.to_pylist() if library(column) == "pyarrow" else column)

    return one(columns[0]) if len(columns) == 1 else pd.MultiIndex.from_arrays([*map(one, columns)])


def effects_in(init: Any) -> dict[Any, Effects]:
    """The `Effects` among the values of `init`."""
    if not isinstance(init, Mapping):
        return {}
    return {key: value for key, value in init.items() if isinstance(value, Effects)}


def shared_groups(effects: Mapping[Any, Effects]) -> list[Groups]:
    """Each factor's levels, as one object for those that have the same labels."""
    found: list[Groups] = []
    for groups in (one.groups for one in effects.values()):
        same = (x for x in found if x.size == groups.size and np.array_equal(x.codes, groups.codes))
        found.append(next(same, groups))
    return found
