"""The columns that a covariance is given: clusters, times, coordinates and designs."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import as_numbers, as_vector, from_library, library
from esteq.data.base import Data
from esteq.data.groups import Groups, compact
from esteq.data.labels import encode
from esteq.data.lazy import overridable
from esteq.data.rows import Rows
from esteq.errors import InputError

MAX_COLUMNS = 8


class Column:
    """A private copy of one of the user's columns, or the name of one that a formula's frame will supply.

    `rows` are the positions that the fit kept, where a formula dropped others.
    """

    def __init__(self, values: Any, what: str, rows: Array | None = None) -> None:
        self.values, self.what, self.rows = _snapshot(values), what, rows

    def given(self) -> Any:
        if isinstance(self.values, str):
            raise InputError(
                f"{self.what} is the name {self.values!r}, but there is no frame among the data to "
                f"look it up in. Pass the column itself, as in df[{self.values!r}]."
            )
        return self.values

    @cached_property
    def codes(self) -> Array:
        """The labels as whole numbers, with -1 for a missing one, before rows are dropped."""
        return encode(self.given(), self.what)

    @cached_property
    def numbers(self) -> Array:
        """The values as floats, before rows are dropped."""
        return as_numbers(self.given(), self.what)

    @cached_property
    def array(self) -> Array:
        """The values in any type, before rows are dropped."""
        return as_vector(self.given(), self.what)

    def label(self, row: int) -> str:
        """The value in one of ψ's rows, for a message."""
        return self.quote(row if self.rows is None else self.rows[row])

    def quote(self, position: int) -> str:
        values = self.values if isinstance(self.values, list) else self.array
        value = values[position]
        return repr(value.item() if isinstance(value, np.number | np.str_ | np.bool_) else value)

    def align(self, values: Array, missing: Array, data: Data) -> Array:
        """`values`, which came from this column, for the rows of ψ. Those that count must have one."""
        if self.rows is None:
            data.rows.check(self.values, len(values), self.what)
        else:
            values, missing = values[self.rows], missing[self.rows]
            Rows(data.n).check(None, len(values), self.what)
        if missing.any():
            rows = np.flatnonzero(missing)
            rows = rows if data.kept is None else np.intersect1d(rows, data.kept)
            if len(rows):
                others = f" and {len(rows) - 1} more" if len(rows) > 1 else ""
                raise InputError(
                    f"{self.what} has a missing value in {data.rows.label(int(rows[0]))}{others}. "
                    "Fill it in, or drop such rows from all the data."
                )
        return values

    def groups(self, data: Data) -> Groups:
        """The labels as groups, of which those with no row that counts are left out."""
        return compact(self.align(self.codes, self.codes < 0, data), data.kept)

    def floats(self, data: Data) -> Array:
        return self.align(self.numbers, ~np.isfinite(self.numbers), data)


def several(role: str, *values: Any) -> dict[str, Any]:
    """The columns in `values`, called `role` if there is one, and else "role 1", "role 2" and so on."""
    columns = [column for value in values for column in (value if are_names(value) else _split(value))]
    if not 1 <= len(columns) <= MAX_COLUMNS or any(column is None for column in columns):
        raise InputError(f"{role} takes from 1 to {MAX_COLUMNS} columns, each with a value for every row.")
    return {role if len(columns) == 1 else f"{role} {i + 1}": column for i, column in enumerate(columns)}


def are_names(value: Any) -> bool:
    """Whether this is a list of column names rather than a column of text."""
    return (
        isinstance(value, list | tuple)
        and 0 < len(value) <= MAX_COLUMNS
        and all(isinstance(item, str) for item in value)
        and len(set(value)) == len(value)
    )


def _possible_columns(value: Any) -> Any:
    return value if isinstance(value, list | tuple) and len(value) <= MAX_COLUMNS else [value]


@overridable("split_columns", _possible_columns)
def _split(value: Any) -> list[Any]:
    """The columns in a frame, a matrix or a list of columns; anything else is one column."""
    if isinstance(value, list | tuple):
        is_mixed = len(value) <= MAX_COLUMNS and any(isinstance(item, str) for item in value)
        if is_mixed and any(getattr(item, "shape", ()) for item in value):  # names beside columns
            return list(value)
        if not value or not hasattr(value[0], "__len__") or isinstance(value[0], str | bytes):
            return [value]
        if len(value) <= len(value[0]):
            return list(value)
        return [value] if isinstance(value[0], tuple) else [list(row) for row in zip(*value, strict=True)]
    if len(getattr(value, "shape", ())) != 2:
        return [value]
    if isinstance(value, np.ndarray):
        return list(value.T if value.shape[1] <= value.shape[0] else value)
    frame = from_library(value)
    return [value] if frame is None else [series.to_native() for series in frame.iter_columns()]


def _snapshot(values: Any) -> Any:
    if isinstance(values, list | tuple):
        return list(values)
    if isinstance(values, np.ndarray) or library(values) == "pandas":
        return values.copy()
    return copy.copy(values) if library(values) == "polars" else values
