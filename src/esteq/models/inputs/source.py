"""A model's frame, and others encoded like it. Imported on first use, as it loads formulaic and pandas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from esteq._revival import is_reviving
from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.data.arrays import as_vector, read_only
from esteq.data.formula.encoding import Encoding, Evaluated, NoRows
from esteq.data.formula.expression import State
from esteq.data.formula.frame import Frame, plain, take
from esteq.data.formula.terms import Factor
from esteq.data.labels import encode
from esteq.data.rows import Rows
from esteq.errors import InputError, listing
from esteq.limits import require_memory, require_parameters
from esteq.models.inputs.keyword_columns import rows_among
from esteq.models.inputs.sample import Design

# A term that moves by more than this share of its range, in a step of a central difference, has jumped.
_JUMP = 1e-3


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
    state: State
    lags: list[tuple[str, Array]]  # as in `Reads`
    columns: frozenset[str]  # the names of all that the call used
    selected: int  # the number of rows in the subset, complete or not

    @cached_property
    def rows(self) -> Rows:
        """The rows that were kept, under their labels in the frame."""
        return self.frame.rows if self.kept is None else rows_among(self.frame.rows, self.kept)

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
        if any(isinstance(value, str) or len(value) != self.rows.n for value in covariance.columns.values()):
            covariance = covariance.with_columns(_whole_columns(self.frame, covariance), self.kept)
        for labels in clusters_of(covariance):
            self.require_lags_within(labels)
        return covariance

    def require_lags_within(self, clusters: Any) -> None:
        """Refuse a lag that does not say what it stays within, and takes a row's value from another cluster."""
        if not self.lags or is_reviving():
            return
        n, codes = self.frame.rows.n, encode(clusters, "cluster")
        rows = np.arange(n) if self.kept is None else self.kept
        labels = pd.Series(np.where(codes < 0, np.nan, codes), None if len(codes) == n else rows)
        labels = labels.reindex(range(n))
        before, after = labels.ffill().bfill().to_numpy(), labels.bfill().ffill().to_numpy()
        rows = take(rows, self.counted)
        for step, others in self.lags:
            # A row with no label may belong to the cluster on its far side.
            theirs = np.where(others[rows] < rows, before[others[rows]], after[others[rows]])
            if (crosses := (others[rows] >= 0) & (theirs != before[rows])).any():
                raise InputError(
                    f"{step} runs from one cluster into another, first in "
                    f"{self.frame.rows.label(int(rows[crosses.argmax()]))}. To stay within units, write "
                    "lag(x, by=unit) or I(x.groupby(unit).diff()) and the like. If the rows are one series, "
                    "write lag(x, by=None), or compute the term beforehand."
                )

    def missing(self) -> str | None:
        """The incomplete rows, in words."""
        return dropped_rows(self.rows.n, self.selected, self.gaps) if self.gaps else None

    def changed(self, values: Mapping[str, Any]) -> Scenario:
        """The kept rows, had some columns held these values: one for all, or one for each of the frame's."""
        for name in values:
            self.frame[name]
        return Scenario(self, self.frame.assign(values), self.kept, self.rows, frozenset(values))

    def require_slope(self, design: Design, name: str, high: Array, low: Array) -> None:
        """Refuse a term such as I(x > 3), which moves only in steps between values `high` and `low` of x."""
        values = self.frame[name].astype(float)
        share = np.random.default_rng(0).uniform(0.5, 1, len(values))  # or x.diff() would not move at all
        ends = [self.changed({name: values + share * (end - values)}) for end in (high, low)]
        for factor in design.encoding.factors:
            if factor.calls is None or name not in factor.variables:
                continue
            above, below = (end.evaluated([factor]).values[factor.text].column for end in ends)
            if not isinstance(above, pd.Categorical):
                above = above.astype(float)
                if 0 < np.nanmax(abs(above - below)) < _JUMP * (np.nanmax(above) - np.nanmin(above)):
                    continue
            raise InputError(
                f"The term {factor.text} jumps as {name!r} changes, so there is no derivative. "
                "Compare values of it with average_prediction, or name the other variables."
            )

    def other(self, data: Any, factors: Sequence[Factor]) -> Scenario:
        """The rows of another frame, but for those in which a lag among `factors` has no value."""
        frame = Frame(data)
        if not (lagged := [factor for factor in factors if factor.looks_along_rows]):
            return Scenario(self, frame, None, frame.rows)
        try:
            kept = Evaluated(frame, lagged, state=self.state).kept
        except NoRows as error:
            raise InputError(
                f"No row of the new data has a value for {listing(error.gaps or [lagged[0].text])}. "
                "Include the earlier rows that it looks back to."
            ) from None
        return Scenario(self, frame, kept, frame.rows if kept is None else rows_among(frame.rows, kept))


@dataclass(frozen=True, eq=False)
class Scenario:
    """Other data, to be encoded with the levels, knots and centres of a source."""

    source: Source
    frame: Frame
    kept: Array | None
    rows: Rows
    changes: frozenset[str] | None = (
        None  # the columns that differ from the source's, if the rows are its own
    )

    def evaluated(self, factors: Sequence[Factor]) -> Evaluated:
        evaluated = Evaluated(self.frame, factors, state=self.source.state, only=self.kept)
        evaluated.require_replayed(
            [f for f in factors if self.changes is None or not self.changes.isdisjoint(f.variables)]
        )
        if evaluated.n < self.rows.n:
            raise InputError(
                f"The new data have missing values in {listing(evaluated.gaps)}. Drop or fill them."
            )
        return evaluated

    def matrix(self, design: Design) -> Any:
        evaluated = self.evaluated(design.encoding.factors)
        evaluated.require_finite(self._counted)
        return build(design.encoding, evaluated, self._counted)

    def offset(self, fitted: Array | None = None) -> Any:
        """The offset, if the frame tells it or these are the rows whose offset was `fitted`."""
        source = self.source
        if fitted is not None:
            return fitted + (self._formula_offset() - source.changed({})._formula_offset())
        return self._formula_offset() if source.offsets and source.offset_is_in_frame else None

    def _formula_offset(self) -> Any:
        evaluated = self.evaluated(self.source.offsets)
        evaluated.require_finite(self._counted)
        return sum(map(evaluated.numbers, self.source.offsets), 0.0)

    @property
    def _counted(self) -> Array | None:
        return self.source.counted if self.changes is not None else None


def dropped_rows(kept: int, given: int, gaps: Mapping[str, int]) -> str:
    counts = ", ".join(f"{name} ({count:,})" for name, count in gaps.items())
    return f"{given - kept:,} of {given:,} rows dropped: {counts}"


def clusters_of(covariance: Covariance) -> list[Any]:
    """The columns of labels within which a covariance lets rows depend on one another."""
    return [
        labels for role, labels in covariance.columns.items() if role.split()[0] in ("cluster", "psu", "unit")
    ]


def _whole_columns(frame: Frame, covariance: Covariance) -> dict[str, Any]:
    """A covariance's columns on all rows of the frame."""
    columns = {}
    for role, value in covariance.columns.items():
        if isinstance(value, str):
            value = pd.Series(frame.labels(value), frame.rows.index, copy=False)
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
