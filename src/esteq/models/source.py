"""A sample drawn from a frame by formulas. Imported on first use, as it loads formulaic and pandas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.engine.limits import require_memory, require_parameters
from esteq.errors import InputError, listing
from esteq.inputs.arrays import as_numbers, as_vector, read_only
from esteq.inputs.formula import Encoding, Evaluated, factors_of, require_own_row
from esteq.inputs.formula_frame import Column, Frame
from esteq.inputs.formula_terms import Factor, Formula, parse, take
from esteq.inputs.rows import Rows
from esteq.models.sample import Design, Learnt, repeated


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
        return _plain(take(self.frame.column(value, what), self.kept))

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


def _plain(column: Column) -> Any:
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


def _split(formulas: Mapping[str, Any], columns: tuple[str, ...]) -> dict[str, Formula]:
    """A formula of one part for each role. Roles without one take the model's further parts in turn."""
    own = parse(formulas["X"], columns)
    spare, found = list(own.parts[1:]), {"X": own}
    for role, text in list(formulas.items())[1:]:
        if isinstance(text, str):
            found[role] = parse(text, columns)
            if len(found[role].parts) > 1 or found[role].offsets:
                raise InputError(f"The formula for {role}, {text!r}, can have neither '|' nor an offset.")
        elif text is not None:
            raise InputError(f"Beside a formula, {role} must be a formula too, not {type(text).__name__}.")
        elif spare:
            found[role] = Formula((), (spare.pop(0),), ())
    if spare:
        raise InputError(
            f"The formula {formulas['X']!r} has a part after '|' that this model does not use. "
            "For fixed effects, add C(name) to the regressors; for instruments, use esteq.iv."
        )
    return found


def _two_levels(evaluated: Evaluated, formula: Formula) -> tuple[Any, Any] | None:
    """The categories of an outcome that has just two."""
    column = evaluated.values[formula.outcomes[0].text].column if len(formula.outcomes) == 1 else None
    levels: Any = column.remove_unused_categories().categories if isinstance(column, pd.Categorical) else ()
    return (levels[0], levels[1]) if len(levels) == 2 else None


def _outcome(
    evaluated: Evaluated, formula: Formula, levels: tuple[Any, Any] | None, notes: list[str]
) -> Array | None:
    if not formula.outcomes:
        return None
    factor, *others = formula.outcomes
    if levels is not None:
        notes.append(f"{factor.text} is coded 1 for {levels[1]} and 0 for {levels[0]}.")
        return read_only((evaluated.values[factor.text].column == levels[1]).astype(float))
    columns = [evaluated.numbers(factor) for factor in formula.outcomes]
    return read_only(np.column_stack(columns) if others else columns[0])


def _counted(given: Mapping[str, Any], partial: bool) -> Array | None:
    """Which rows have a weight other than zero, or None if all have."""
    flags = [as_numbers(given[role], role) != 0 for role in ("weights", "freq") if role in given]
    counted = np.all(flags, axis=0) if flags else None
    return None if counted is None or counted.all() or not (partial or counted.any()) else counted


def complete_rows(
    formulas: Mapping[str, Any],
    data: Any,
    given: Mapping[str, Any],
    covariance: Covariance | None,
    state: dict[str, Any] | None = None,
) -> tuple[dict[str, Formula], Evaluated, dict[str, Any]]:
    """The parsed formulas, and their factors and the `given` columns on the rows that have them all."""
    frame = Frame(data)
    given = {role: repeated(value, frame.rows.n) for role, value in given.items()}
    beside = {
        value if isinstance(value, str) else role: frame.column(value, role)
        for role, value in {**(covariance.columns if covariance else {}), **given}.items()
    }
    columns = {role: frame.column(value, role) for role, value in given.items()}
    parsed = _split(formulas, tuple(name for name in frame.names if name not in beside))
    terms = [term for f in parsed.values() for term in (f.outcomes, f.offsets, *f.parts[0])]
    evaluated = Evaluated(frame, factors_of(terms), beside, state)
    return parsed, evaluated, {role: _plain(take(column, evaluated.kept)) for role, column in columns.items()}


def from_formula(
    formulas: Mapping[str, Any],
    data: Any,
    given: Mapping[str, Any],
    covariance: Covariance | None,
    *,
    intercept: bool,
    binary: bool,
    learnt: Learnt | None = None,
) -> tuple[Source, dict[str, Design], dict[str, Any], list[str]]:
    """The source, designs, columns and notes of a sample."""
    parsed, evaluated, columns = complete_rows(
        formulas, data, given, covariance, learnt.state if learnt else None
    )
    frame, counted = evaluated.frame, _counted(columns, partial=learnt is not None)
    evaluated.require_finite(counted)
    designs: dict[str, Design] = {}
    notes: list[str] = []
    for role, formula in parsed.items():
        if learnt is not None and learnt.designs:
            levels, encoding = learnt.designs[role].levels, learnt.designs[role].encoding
            y = _outcome(evaluated, formula, levels, notes)
        else:
            levels = _two_levels(evaluated, formula) if binary else None
            y = _outcome(evaluated, formula, levels, notes)
            encoding = evaluated.encoding(formula.parts[0], counted, intercept or role != "X")
        outcome = ", ".join(factor.text for factor in formula.outcomes)
        designs[role] = Design(
            build(encoding, evaluated, counted), encoding.coding.names, y, outcome, encoding, levels
        )
    if offsets := parsed["X"].offsets:
        keyword = as_numbers(columns["offset"], "offset") if "offset" in columns else 0.0
        columns["offset"] = sum(map(evaluated.numbers, offsets), keyword)
    named = {role: value for role, value in given.items() if isinstance(value, str)}
    offsets += (Factor(named["offset"], (named["offset"],)),) if "offset" in named else ()
    in_frame = "offset" in named or "offset" not in given
    source = Source(formulas["X"], frame, evaluated.kept, evaluated.gaps, named, offsets, in_frame, counted)
    return source, designs, columns, notes
