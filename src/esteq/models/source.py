"""A model's frame, and others encoded like it. Imported on first use, as it loads formulaic and pandas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.data.arrays import as_vector, read_only
from esteq.data.formula.encoding import Encoding, Evaluated, require_own_row
from esteq.data.formula.frame import Column, Frame
from esteq.data.formula.terms import Factor, take
from esteq.data.rows import Rows
from esteq.errors import InputError, listing
from esteq.limits import require_memory, require_parameters
from esteq.models.sample import Design


@dataclass(frozen=True, eq=False)
class Source:
    """A frame, and which of its rows a model uses."""

    formula: str
    frame: Frame
    kept: Array | None
    gaps: dict[str, int]  # the number of missing values in each column that has any
    named: dict[str, str]  # for each role given as a column's name, that name
    offsets: tuple[Factor, ...]  # the formula's, and a column named as offset=
    offset_is_in_frame: bool
    counted: Array | None  # which kept rows have a weight other than zero

    @cached_property
    def rows(self) -> Rows:
        """The rows that were kept, under their labels in the frame."""
        if self.kept is None:
            return self.frame.rows
        index = self.frame.rows.index
        return Rows(len(self.kept), pd.Index(self.kept) if index is None else index[self.kept])

    @property
    def offset_variables(self) -> list[str]:
        return [name for factor in self.offsets for name in factor.variables]

    def take(self, column: Any) -> Any:
        """The kept rows of a column as long as the frame."""
        return take(column, self.kept)

    def align(self, value: Any, what: str) -> Any:
        """A column on the kept rows, from its name, or from values for those rows or the frame's."""
        if not isinstance(value, str) and len(as_vector(value, what)) == self.rows.n:
            self.rows.check(value, self.rows.n, what)
            return value
        return plain(take(self.frame.column(value, what), self.kept))

    def resolve(self, covariance: Covariance) -> Covariance:
        """A covariance whose columns, names in the frame or as long as it, line up with the kept rows."""
        given = covariance.columns
        if all(not isinstance(value, str) and len(value) == self.rows.n for value in given.values()):
            return covariance
        return covariance.with_columns(_whole_columns(self.frame, covariance), self.kept)

    def missing(self) -> str | None:
        """The dropped rows, in words."""
        if self.kept is None:
            return None
        return dropped_rows(self.rows.n, self.frame.rows.n, self.gaps)

    def changed(self, values: Mapping[str, Any]) -> Scenario:
        """The kept rows, had some columns held these values: one for all, or one for each of the frame's."""
        for name in values:
            self.frame[name]
        return Scenario(self, self.frame.assign(values), self.kept, self.rows)

    def require_slope(self, design: Design, name: str, high: Array, low: Array) -> None:
        """Refuse a term such as I(x > 3), which moves only in steps between values `high` and `low` of x."""
        for factor in design.encoding.factors:
            if factor.calls is None or name not in factor.variables:
                continue
            above, below = (
                self.changed({name: values})
                .evaluated([factor], design.encoding.state)
                .values[factor.text]
                .column
                for values in (high, low)
            )
            if not isinstance(above, pd.Categorical):
                above = above.astype(float)
                if 0 < np.nanmax(abs(above - below)) < 1e-3 * (np.nanmax(above) - np.nanmin(above)):
                    continue
            raise InputError(
                f"The term {factor.text} jumps as {name!r} changes, so there is no derivative. "
                "Compare values of it with average_prediction, or name the other variables."
            )

    def other(self, data: Any) -> Scenario:
        """The rows of another frame."""
        frame = Frame(data)
        return Scenario(self, frame, None, frame.rows)


@dataclass(frozen=True, eq=False)
class Scenario:
    """Other data, to be encoded with the levels, knots and centres of a source."""

    source: Source
    frame: Frame
    kept: Array | None
    rows: Rows

    def evaluated(self, factors: Sequence[Factor], state: dict[str, Any]) -> Evaluated:
        for factor in factors:
            require_own_row(factor, self.source.frame, state, self.source.kept)
        evaluated = Evaluated(self.frame, factors, state=state, only=self.kept)
        if evaluated.n < self.rows.n:
            raise InputError(
                f"The new data have missing values in {listing(evaluated.gaps)}. Drop or fill them."
            )
        return evaluated

    def matrix(self, design: Design) -> Any:
        evaluated = self.evaluated(design.encoding.factors, design.encoding.state)
        evaluated.require_finite(self._counted)
        return build(design.encoding, evaluated, self._counted)

    def offset(self, fitted: Array | None = None) -> Any:
        """The offset, if the frame tells it or these are the rows whose offset was `fitted`."""
        source = self.source
        if fitted is not None:
            return fitted + (self._formula_offset() - source.changed({})._formula_offset())
        return self._formula_offset() if source.offsets and source.offset_is_in_frame else None

    def _formula_offset(self) -> Any:
        evaluated = self.evaluated(self.source.offsets, {})
        evaluated.require_finite(self._counted)
        return sum(map(evaluated.numbers, self.source.offsets), 0.0)

    @property
    def _counted(self) -> Array | None:
        return self.source.counted if self.rows is self.source.rows else None


def dropped_rows(kept: int, given: int, gaps: Mapping[str, int]) -> str:
    counts = ", ".join(f"{name} ({count:,})" for name, count in gaps.items())
    return f"{given - kept:,} of {given:,} rows dropped: {counts}"


def plain(column: Column) -> Any:
    return np.asarray(column) if isinstance(column, pd.Categorical) else column


def _whole_columns(frame: Frame, covariance: Covariance) -> dict[str, Any]:
    """A covariance's columns on all rows of the frame."""
    columns = {}
    for role, value in covariance.columns.items():
        if isinstance(value, str):
            value = pd.Series(frame[value], frame.rows.index, copy=False)
        frame.require_rows(value, role)
        columns[role] = value
    return columns


def build(encoding: Encoding, evaluated: Evaluated, counted: Array | None = None) -> Any:
    """The design matrix, unless it would be past the limits."""
    width, n = len(encoding.coding.names), evaluated.n
    require_parameters(width)
    sparse = encoding.is_sparse(n)
    require_memory(n * (encoding.coding.stored if sparse else width), "The design matrix")
    matrix = encoding.coding.matrix(evaluated.values, n, sparse, counted)
    return matrix if sparse else read_only(matrix)
