"""What identifies the rows, and how much each one counts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import as_numbers, library
from esteq.errors import InputError

_EXTREME = 1e100  # a weight beyond this, or its inverse, leaves ψ little room before its square is lost
_GOLDEN = 0.6180339887  # the golden ratio, whose multiples repeat least


def spread_rows(n: int, size: int) -> Array:
    """`size` rows from all through the data, at uneven steps so that no period in the data is followed."""
    return ((np.arange(size) + np.arange(size) ** 2 * _GOLDEN % 1) * (n / size)).astype(np.intp)


def is_nested(inner: Array, outer: Array) -> bool:
    """Whether all the rows with one `inner` code have the same `outer` code."""
    outer_of = np.empty(inner.max() + 1, outer.dtype)
    outer_of[inner] = outer
    return bool((outer == outer_of[inner]).all())


def is_reordering(first: Any, second: Any) -> bool:
    """Whether two pandas indexes have the same labels in different orders."""
    return (
        first is not second
        and len(first) == len(second)
        and not first.equals(second)
        and first.isin(second).all()
    )


def pandas_index(value: Any) -> Any:
    """The index of a pandas Series or frame, or None."""
    return getattr(value, "index", None) if library(value) == "pandas" else None


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows of ψ: how many there are, and their pandas index if the data had one."""

    n: int
    index: Any = None
    partial: bool = False  # they are one partition, so it is no fault if none of them counts
    keys: Array | None = None  # if each row is a whole group of the data, the groups' labels

    def label(self, row: int) -> str:
        """A row as the user knows it."""
        if self.index is None or len(self.index) != self.n:
            return f"row {row}"
        label = self.index[row : row + 1].tolist()[0]
        return f"row {row}" if label == row else f"row {label!r} (position {row})"

    def check(self, column: Any, length: int, what: str) -> None:
        """Refuse a column of this length, as the user gave it, unless it lines up with these rows."""
        if length != self.n:
            raise InputError(
                f"The length of {what} is {length}, but psi has {self.n} rows. Give one value for each row."
            )
        if self.index is not None and len(self.index) == self.n:
            _require_same(self.index, pandas_index(column), "the data", what)
        if self.keys is not None and (index := pandas_index(column)) is not None:
            labels, keys = index.tolist(), self.keys.tolist()
            if labels != keys and set(labels) == set(keys):
                raise InputError(
                    f"The index of {what} has the labels of the groups, but not in sorted order as the rows of psi "
                    "are. Call .sort_index() on it, or pass .to_numpy() if it is in that order already."
                )


def _require_same(index: Any, other: Any, name: str, other_name: str) -> None:
    if other is not None and len(other) == len(index) and not index.equals(other):
        raise InputError(
            f"The pandas indexes of {name} and {other_name} differ, so rows could be paired by label or by "
            "position. Align them first (.loc or .reindex), or pass .to_numpy() to pair them by position."
        )


def shared_index(values: Mapping[str, Any]) -> Any:
    """The index of the longest pandas objects among `values`, which must agree, or None."""
    indexes = {name: index for name, value in values.items() if (index := pandas_index(value)) is not None}
    if not indexes:
        return None
    longest = max(indexes, key=lambda name: len(indexes[name]))
    for name, index in indexes.items():
        _require_same(indexes[longest], index, longest, name)
    return indexes[longest]


def as_weights(value: Any, rows: Rows, what: str = "weights") -> Array | None:
    """Finite weights of zero or more, one for each row, in an array of their own."""
    if value is None:
        return None
    weights = as_numbers(value, what).copy()
    rows.check(value, len(weights), what)
    if not (weights.min(initial=0) >= 0 and weights.max(initial=0) < np.inf):
        row = int(np.argmin(np.isfinite(weights) & (weights >= 0)))
        fault = "negative" if weights[row] < 0 else "missing or infinite"
        raise InputError(
            f"{what} has a {fault} value, {weights[row]:g}, in {rows.label(row)}. "
            "Correct it, or set it to zero to leave the row out."
        )
    if not (rows.partial or weights.any()):
        raise InputError(f"{what} is zero in every row, so no data are left.")
    if (largest := weights.max(initial=0)) > _EXTREME or (largest < 1 / _EXTREME and not rows.partial):
        raise InputError(
            f"The largest of {what} is {largest:g}, too extreme to be squared. Divide them all by it."
        )
    return weights


def as_freq(value: Any, rows: Rows) -> Array | None:
    """Whole numbers of repeats, one for each row."""
    freq = as_weights(value, rows, "freq")
    if freq is not None and (fractional := freq != np.round(freq)).any():
        row = int(fractional.argmax())
        raise InputError(
            f"freq counts repeated rows, so it must hold whole numbers, but it is {freq[row]:g} in "
            f"{rows.label(row)}. For sampling weights, pass weights= instead."
        )
    return freq
