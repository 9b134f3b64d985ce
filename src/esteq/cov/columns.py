"""The columns that a covariance is given: clusters, times, coordinates and designs."""

from __future__ import annotations

import copy
import sys
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.groups import Groups, compact
from esteq.engine.system import System
from esteq.errors import InputError
from esteq.inputs.arrays import as_numbers, as_vector, from_library, library
from esteq.inputs.lazy import holds_lazy, is_lazy
from esteq.inputs.rows import Rows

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
                f"{self.what} is the name {self.values!r}, but only a model with a formula has a frame to "
                f"look it up in. Pass the column itself, as in df[{self.values!r}]."
            )
        return self.values

    @cached_property
    def codes(self) -> Array:
        """The same whole number for the same label, and -1 for a missing one, before rows are dropped."""
        return _encode(self.given(), self.what)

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

    def align(self, values: Array, missing: Array, system: System) -> Array:
        """`values`, which came from this column, for the rows of ψ. Those that count must have one."""
        if self.rows is None:
            system.rows.check(self.values, len(values), self.what)
        else:
            values, missing = values[self.rows], missing[self.rows]
            Rows(system.n).check(None, len(values), self.what)
        if missing.any():
            rows = np.flatnonzero(missing)
            rows = rows if system.kept is None else np.intersect1d(rows, system.kept)
            if len(rows):
                others = f" and {len(rows) - 1} more" if len(rows) > 1 else ""
                raise InputError(
                    f"{self.what} has a missing value in {system.rows.label(int(rows[0]))}{others}. "
                    "Fill it in, or drop such rows from all the data."
                )
        return values

    def groups(self, system: System) -> Groups:
        """The labels as groups, of which those with no row that counts are left out."""
        return compact(self.align(self.codes, self.codes < 0, system), system.kept)

    def floats(self, system: System) -> Array:
        return self.align(self.numbers, ~np.isfinite(self.numbers), system)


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


def _split(value: Any) -> list[Any]:
    """The columns in a frame, a matrix or a list of columns; anything else is one column."""
    if is_lazy(value):
        if value.ndim < 2:
            return [value]
        return list(value.T) if hasattr(type(value), "chunks") else [value[name] for name in value.columns]
    if isinstance(value, list | tuple):
        if len(value) <= MAX_COLUMNS and holds_lazy(*value):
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


def _encode(values: Any, what: str) -> Array:
    """Each library hashes its own labels, which is fast and loses no digit of a long integer."""
    source = library(values) if len(getattr(values, "shape", ())) < 2 else None
    if isinstance(values, list):
        return _encode_objects(values, what)
    if source == "pandas" and not (isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf"):
        return values.factorize()[0].astype(np.intp, copy=False)
    if source == "polars" and not values.dtype.is_float():
        polars = sys.modules["polars"]
        physical = (
            values.cast(polars.Categorical) if values.dtype == polars.String else values
        ).to_physical()
        if physical.dtype.is_integer() and not physical.null_count():
            return _encode_array(physical.to_numpy(), what)
        return _encode_objects(values.to_list(), what)
    if source == "pyarrow" and str(values.type) not in ("halffloat", "float", "double"):
        values = values.combine_chunks() if hasattr(values, "chunks") else values
        return values.dictionary_encode().indices.cast("int64").fill_null(-1).to_numpy()
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values).ravel(), -1, _encode(values.data, what))
    plain = isinstance(values, np.ndarray) and values.ndim == 1
    return _encode_array(values if plain else as_vector(values, what), what)


def _encode_array(values: Array, what: str) -> Array:
    kind = values.dtype.kind
    if kind in "US" and len(values) > 1000 and (codes := _encode_text(values)) is not None:
        return codes
    if kind == "O" and "pandas" in sys.modules and type(next(iter(values), None)) is str:
        return sys.modules["pandas"].factorize(values)[0]
    if kind not in "biufmM" or not len(values):
        return _encode_objects(values.tolist(), what)
    if kind in "biuf":
        low, high = values.min().item(), values.max().item()
        if abs(low) < 2**52 and high - low <= 4 * len(values):
            whole = values.astype(np.intp, copy=False)
            if kind != "f" or np.array_equal(whole, values):
                return whole - int(low)
    return np.where(values != values, -1, np.unique(values, return_inverse=True)[1])


def _encode_text(values: Array) -> Array | None:
    """Fixed-width text by way of a hash of its characters, unless two labels share one."""
    characters = np.ascontiguousarray(values).view("u4" if values.dtype.kind == "U" else "u1")
    characters = characters.reshape(len(values), -1)
    multipliers = np.random.default_rng(0).integers(2**63, size=characters.shape[1], dtype=np.uint64)
    codes = np.unique(np.einsum("ij,j->i", characters, multipliers), return_inverse=True)[1]
    examples = np.empty(codes.max() + 1, np.intp)
    examples[codes] = np.arange(len(codes))
    return codes if np.array_equal(characters, characters[examples[codes]]) else None


def _encode_objects(values: list[Any], what: str) -> Array:
    try:
        codes = dict.fromkeys(values, -1)
    except TypeError:
        raise InputError(f"{what} must hold one label for each row, such as a number or a string.") from None
    for code, label in enumerate(codes):
        if type(label) in (str, int) or not _is_missing(label):
            codes[label] = code
    return np.fromiter(map(codes.__getitem__, values), np.intp, len(values))


def _is_missing(label: Any) -> bool:
    if isinstance(label, tuple):
        return any(map(_is_missing, label))
    return label is None or type(label).__name__ == "NAType" or bool(label != label)
