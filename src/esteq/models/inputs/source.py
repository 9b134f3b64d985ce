"""A model's frame, and others encoded like it. Imported on first use, as it loads formulaic and pandas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from esteq._revival import is_reviving
from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.periods import out_of_order
from esteq.data.formula.clocks import dates_out_of_order
from esteq.data.formula.encoding import Evaluated, NoRows
from esteq.data.formula.expression import State
from esteq.data.formula.frame import Frame, take
from esteq.data.formula.lags import WITHIN_UNITS, Reach
from esteq.data.formula.terms import Factor
from esteq.data.labels import encode
from esteq.errors import InputError, listing
from esteq.models.inputs.keyword_columns import clusters_of
from esteq.models.inputs.sample import Design
from esteq.models.inputs.selection import Selection


@dataclass(frozen=True, eq=False, kw_only=True)
class Source(Selection):
    """The rows that a formula took from a frame, and what it learnt from them."""

    frame: Frame
    formula: str
    state: State
    named: dict[str, str]  # for each role given as a column's name, that name
    columns: frozenset[str]  # the names of all that the call used
    offsets: tuple[Factor, ...]  # the formula's, and a column named as offset=
    offset_is_in_frame: bool
    counted: Array | None  # which kept rows have a weight other than zero
    lags: list[Reach]

    @property
    def offset_variables(self) -> list[str]:
        return [name for factor in self.offsets for name in factor.variables]

    def resolve(self, covariance: Covariance) -> Covariance:
        covariance = super().resolve(covariance)
        for labels in clusters_of(covariance):
            self.require_lags_within(labels)
        is_checked = covariance.takes_rows_for_periods and not is_reviving()
        if is_checked and (name := dates_out_of_order(self.frame, self.positions)):
            raise out_of_order(repr(covariance), name)
        if self.lags and (time := covariance.columns.get("time")) is not None and not is_reviving():
            codes = encode(time, "time")
            if np.bincount(codes[codes >= 0]).max() > 1:
                raise InputError(
                    f"{self.lags[0].step} takes the rows for one series, but the covariance's times repeat. "
                    + WITHIN_UNITS
                )
        return covariance

    def require_lags_within(self, clusters: Any, what: str = "cluster") -> None:
        """Refuse a lag that does not say what it stays within, and takes a row's value from another cluster."""
        if not self.lags or is_reviving():
            return
        codes, labels = encode(clusters, "cluster"), np.full(self.given.n, np.nan)
        labels[slice(None) if len(codes) == len(labels) else self.kept] = np.where(codes < 0, np.nan, codes)
        for reach in self.lags:
            reach.require_within(labels, take(self.positions, self.counted), self.given, what)

    def require_time_order(self, what: str, series: Array, remedy: str) -> None:
        """Refuse to take each run of kept rows in one of the `series` to be in order, if it is seen not to be."""
        others, units = np.full(self.given.n, -1), np.full(self.given.n, np.nan)
        others[self.positions[1:]] = np.where(np.diff(series) == 0, self.positions[:-1], -1)
        units[self.positions] = series
        units = pd.Series(units).ffill().bfill().to_numpy()  # a dropped row still shows its period
        if not is_reviving():
            reach = Reach(what, others)
            reach.require_one_series(self.frame, "Name the units as cluster=.")
            reach.require_time_order(self.frame, units, remedy)

    def changed(self, values: Mapping[str, Any]) -> Scenario:
        """The kept rows, had some columns held these values: one for all, or one for each of the frame's."""
        for name in values:
            self.frame[name]  # which refuses an unknown one
        frame = self.frame.assign(values)
        return Scenario(self.given, self.kept, frame=frame, source=self, changes=frozenset(values))

    def other(self, data: Any, factors: Sequence[Factor]) -> Scenario:
        """The rows of another frame, but for those in which a lag among `factors` has no value."""
        frame, kept = Frame(data), None
        if lagged := [factor for factor in factors if factor.looks_along_rows]:
            try:
                evaluated = Evaluated(frame, lagged, state=self.state)
            except NoRows as error:
                raise InputError(
                    f"No row of the new data has a value for {listing(error.gaps or [lagged[0].text])}. "
                    "Include the earlier rows that it looks back to."
                ) from None
            evaluated.require_time_order()
            kept = evaluated.kept
        return Scenario(frame.rows, kept, frame=frame, source=self)


@dataclass(frozen=True, eq=False, kw_only=True)
class Scenario(Selection):
    """Other data, to be encoded with the levels, knots and centres of a source."""

    frame: Frame
    source: Source
    changes: frozenset[str] | None = None  # the columns that differ, if the rows are the source's own

    def evaluated(self, factors: Sequence[Factor]) -> Evaluated:
        evaluated = Evaluated(self.frame, factors, state=self.source.state, only=self.kept)
        evaluated.require_replayed(
            [f for f in factors if self.changes is None or not self.changes.isdisjoint(f.variables)]
        )
        if evaluated.gaps:
            raise InputError(
                f"The new data have missing values in {listing(evaluated.gaps)}. Drop or fill them."
            )
        return evaluated

    def matrix(self, design: Design) -> Any:
        evaluated = self.evaluated(design.encoding.factors)
        evaluated.require_finite(self._counted)
        return design.encoding.matrix(evaluated, self._counted)

    def offset(self) -> Any:
        """The part of the offset that the frame tells."""
        evaluated = self.evaluated(self.source.offsets)
        evaluated.require_finite(self._counted)
        return sum(map(evaluated.numbers, self.source.offsets), 0.0)

    @property
    def _counted(self) -> Array | None:
        return self.source.counted if self.changes is not None else None
