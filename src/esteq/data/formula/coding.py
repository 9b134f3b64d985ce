"""The values of factors become a design matrix, written once, dense or sparse."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import product
from math import prod
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

from esteq._types import Array
from esteq.data.arrays import NUMERIC, as_data
from esteq.data.formula.expression import Basis, Evaluation, Operand, Reads, State
from esteq.data.formula.frame import Column, Frame, categorise, take
from esteq.data.formula.functions import Marked
from esteq.data.formula.terms import Factor, Term
from esteq.data.labels import require_distinct
from esteq.errors import EsteqError, InputError, listing

_JOINS_CONDITIONS = re.compile(r"\b(and|or|not|in)\b|[&|]|[<>][^()]*[<>]")
_NUMBER = re.compile(r"\s*[-+−]?[$€£]?\s*([.,]?\d[\d.,' ]*([eE][-+]?\d+)?\s*[%€]?|\d{4}-\d\d-\d\d([ T].*)?)")


# A spline's columns sum to 1 in every row, but for rounding, or else miss it by far in some.
_UNIT_SUM = 1e-9


@dataclass(frozen=True, eq=False)
class Values:
    """A factor on some rows: a categorical, a vector, or a matrix whose columns are `fields`."""

    column: Column
    fields: tuple[Any, ...] | None = None
    marked: Marked | None = None
    is_text: bool = False  # whether it is a categorical only because it holds text
    is_basis: bool = False  # whether it is a spline's columns
    reads: Reads = field(default_factory=Reads)
    gaps: Any = False  # the rows that a lag in it leaves without a value

    def take(self, rows: Array | None) -> Values:
        return self if rows is None else replace(self, column=take(self.column, rows))

    def in_stated_order(self) -> Values:
        """With the categories in the order that `C(...)` gives them: by its `levels`, and any reference first."""
        column: Any = self.column
        if self.marked is None:
            return self
        stated = [] if self.marked.levels is None else list(self.marked.levels)
        if stated and (others := [level for level in column.unique().dropna() if level not in stated]):
            raise InputError(
                f"levels={stated} leaves out {listing(others)}. Add it, or leave those rows out."
            )
        base = [self.marked.contrasts.base] if isinstance(self.marked.contrasts, TreatmentContrasts) else []
        own = column.categories.tolist()
        order = dict.fromkeys(own.index(level) for level in (*base, *stated, *own) if level in own)
        return replace(self, column=column.reorder_categories(column.categories[list(order)]))

    def levels(self, name: str, counted: Array | None = None) -> list[Any]:
        """The categories that occur in the rows that count. Text must have one spelling for each."""
        column: Any = self.column
        met = np.bincount(take(column.codes, counted), minlength=len(column.categories)) > 0
        levels = column.categories[met].tolist()
        if self.is_text and (self.marked is None or self.marked.levels is None):
            require_distinct(levels, repr(name))
        if all(isinstance(level, float) and level.is_integer() for level in levels):
            return [int(level) for level in levels]  # integers with gaps are stored as floats
        return levels


def evaluate(factor: Factor, frame: Frame, state: State, rows: Array | None = None) -> Values:
    """A factor's values on these rows of the frame."""
    if factor.calls is None:
        return replace(
            _values(take(frame[factor.text], rows), factor.text), is_text=frame.is_text(factor.text)
        )
    evaluation = Evaluation(factor.text, frame, state, rows)
    result = _result(evaluation, factor)
    is_number = not factor.variables and isinstance(result.value, Real)  # as in Surv(1, case)
    values = _values(np.full(evaluation.n, result.value) if is_number else result.value, factor.text)
    if values.column.shape[:1] != (evaluation.n,):
        raise InputError(
            f"The term {factor.text} does not give one value for each row. Put a constant in a column."
        )
    from_text = "astype" not in factor.calls and all(
        map(frame.is_text, set(factor.variables) - factor.grouping)
    )
    return replace(values, is_text=values.is_text or from_text, reads=evaluation.reads, gaps=result.gaps)


def _result(evaluation: Evaluation, factor: Factor) -> Operand:
    try:
        with np.errstate(all="ignore"):
            return evaluation.result()
    except EsteqError:
        raise
    except Exception as error:
        text = [
            name
            for name in factor.variables
            if name not in factor.grouping and evaluation.frame.is_text(name)
        ]
        hint = f" Column {text[0]!r} holds text; convert it if it is meant as numbers." if text else ""
        if "^" in factor.text:
            hint += " A power is written **, not ^."
        elif re.search(r"(?<![\w.])(max|min)\(", factor.text):
            hint = " For the larger or the smaller in each row, write np.maximum(a, b) or np.minimum(a, b)."
        elif _JOINS_CONDITIONS.search(factor.text):
            hint = (
                " Join conditions as in (a > 0) & (b < 1), and write x.isin([...]) or x.between(low, high)."
            )
        cause = "it needs one truth value, and has one for each row" if "truth value" in str(error) else error
        raise InputError(
            f"The term {factor.text} could not be computed: {str(cause).rstrip('.')}.{hint}"
        ) from error


def _values(value: Any, text: str) -> Values:
    if isinstance(value, Marked):
        labels = pd.Series(value.values, copy=False)
        return Values(
            categorise(labels), marked=value, is_text=not isinstance(labels.dtype, pd.CategoricalDtype)
        )
    if isinstance(value, Mapping):
        return Values(np.array(list(value.values())).T, tuple(value), is_basis=isinstance(value, Basis))
    if isinstance(value, FactorValues):
        return Values(np.asarray(value), tuple(value.__formulaic_metadata__.column_names))
    if isinstance(dtype := getattr(value, "dtype", None), pd.CategoricalDtype):
        return Values(categorise(value))
    if getattr(dtype, "kind", None) in ("m", "M"):
        raise InputError(
            f"{text!r} holds dates or durations, which have no one unit. Turn it into numbers, such "
            f"as days since the start, or write C({text}) for one category each."
        )
    array = as_data(np.asarray(value))
    if array.ndim == 2:
        return Values(array, tuple(range(array.shape[1])))
    return (
        Values(array)
        if array.dtype.kind in NUMERIC or not array.ndim
        else Values(categorise(array), is_text=True)
    )


class Rectangle(NamedTuple):
    """`width` columns, stored as the few entries of each row: `values`, in the columns `places` (or all)."""

    values: Array
    width: int
    places: Array | None = None

    @property
    def columns(self) -> Array:
        return np.arange(self.width)[None] if self.places is None else self.places

    def times(self, other: Rectangle) -> Rectangle:
        """Every product of a column of each; this one's vary fastest."""
        n, width = len(self.values), self.width * other.width
        shape = n, other.values.shape[1], self.values.shape[1]
        values = np.multiply(self.values[:, None], other.values[:, :, None], dtype=float)
        if self.places is None and other.places is None:
            return Rectangle(values.reshape(n, width), width)
        places = np.broadcast_to(self.columns[:, None] + self.width * other.columns[:, :, None], shape)
        return Rectangle(values.reshape(n, -1), width, places.reshape(n, -1))


@dataclass(frozen=True)
class Numeric:
    """A factor whose values are its columns."""

    text: str
    fields: tuple[Any, ...] | None
    spans_constant: bool = False  # then its reduced form leaves out the first column, as dummies do

    def names(self, reduced: bool) -> list[str]:
        fields = self.fields
        return [self.text] if fields is None else [f"{self.text}[{name}]" for name in fields[reduced:]]

    def stored(self, reduced: bool) -> int:
        return len(self.names(reduced))

    def encode(self, column: Column, reduced: bool, counted: Array | None) -> Rectangle:
        if isinstance(column, pd.Categorical):
            raise InputError(f"{self.text!r} held numbers in the fit, but holds text or categories here.")
        return Rectangle(column[:, reduced:] if column.ndim == 2 else column[:, None], self.stored(reduced))


@dataclass(frozen=True)
class Categorical:
    """A factor with levels, and the contrasts between them."""

    text: str
    levels: list[Any]
    contrasts: Any
    spans_constant = True

    def names(self, reduced: bool) -> list[str]:
        fields = self.contrasts.get_coding_column_names(self.levels, reduced)
        form = self.contrasts.get_factor_format(self.levels, reduced)
        return [form.format(name=self.text, field=name) for name in fields]

    def _dummies(self, reduced: bool) -> bool:
        kind = type(self.contrasts)
        return kind is TreatmentContrasts or not (reduced or kind is CustomContrasts)

    def stored(self, reduced: bool) -> int:
        return 1 if self._dummies(reduced) else len(self.names(reduced))

    def codes(self, column: Column, counted: Array | None = None) -> Array:
        """Each row's place among the levels; -1 for another level in a row that does not count."""
        column = column if isinstance(column, pd.Categorical) else categorise(column)
        known = {level: place for place, level in enumerate(self.levels)}
        codes = np.array([known.get(level, -1) for level in column.categories.tolist()])[column.codes]
        if (unseen := codes < 0 if counted is None else (codes < 0) & counted).any():
            raise InputError(
                f"{self.text!r} has the level {listing(column[unseen].unique().tolist())}, which the model "
                f"does not know. Its levels are {listing(self.levels)}. Recode those rows, or leave them out."
            )
        return codes

    def encode(self, column: Column, reduced: bool, counted: Array | None) -> Rectangle:
        """Each row looks up its level in a small table, whose last row, NaN, serves unknown levels."""
        codes = self.codes(column, counted)
        if not self._dummies(reduced):
            table = np.asarray(self.contrasts.get_coding_matrix(self.levels, reduced), float)
            return Rectangle(np.vstack([table, np.nan * table[0]])[codes], table.shape[1])
        own = self.contrasts.get_coding_column_names(self.levels, reduced) if reduced else self.levels
        place = {level: column for column, level in enumerate(own)}
        values = np.array([*(level in place for level in self.levels), np.nan])
        places = np.array([*(place.get(level, 0) for level in self.levels), 0])
        return Rectangle(values[codes, None], len(own), places[codes, None])


def learn(text: str, values: Values, counted: Array | None, *, free_text: bool) -> Numeric | Categorical:
    """How to code a factor. Its levels are those met in the rows that count."""
    column, marked = values.column, values.marked
    if not isinstance(column, pd.Categorical):
        spans = values.is_basis and np.abs(take(column, counted).sum(axis=1) - 1).max(initial=0) < _UNIT_SUM
        return Numeric(text, values.fields, bool(spans))
    levels = values.levels(text, counted)
    if free_text:
        _refuse_numbers_as_text(text, levels)
    contrasts = TreatmentContrasts() if marked is None or marked.contrasts is None else marked.contrasts
    contrasts = contrasts() if isinstance(contrasts, type) else contrasts
    levels = levels if marked is None or marked.levels is None else list(marked.levels)
    if len(levels) < 2:
        raise InputError(f"{text!r} has only the level {listing(levels)} in the rows used. Leave it out.")
    try:
        contrasts = contrasts if isinstance(contrasts, Contrasts) else CustomContrasts(contrasts)
        contrasts.get_coding_column_names(levels, True)
    except ValueError as error:
        raise InputError(
            f"The contrasts in {text} do not fit its levels, {listing(levels)}: {error}"
        ) from error
    return Categorical(text, levels, contrasts)


def _refuse_numbers_as_text(name: str, levels: Sequence[Any]) -> None:
    numbers = [level for level in levels if _NUMBER.fullmatch(str(level))]
    if 2 * len(numbers) > len(levels):
        raise InputError(
            f"Column {name!r} holds numbers or dates stored as text, such as {listing(numbers[:3])}. Convert "
            f"it to numbers, or write C({name}) if each value is a category."
        )


class Product(NamedTuple):
    """Some of a term's columns: every product of its factors' own. True marks one coded by contrasts."""

    term: Term
    factors: tuple[tuple[Numeric | Categorical, bool], ...]

    @property
    def names(self) -> list[str]:
        parts = product(*(factor.names(reduced) for factor, reduced in reversed(self.factors)))
        return [":".join(reversed(names)) or "Intercept" for names in parts]


@dataclass(frozen=True)
class Coding:
    """How one part of a formula becomes columns."""

    terms: tuple[Term, ...]
    products: tuple[Product, ...]

    @cached_property
    def columns(self) -> dict[Term, tuple[str, ...]]:
        """The names of each term's columns."""
        columns: dict[Term, tuple[str, ...]] = {}
        for part in self.products:
            columns[part.term] = (*columns.get(part.term, ()), *part.names)
        return columns

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for names in self.columns.values() for name in names)

    @cached_property
    def stored(self) -> int:
        """The most entries of a row that can differ from zero."""
        return sum(prod(f.stored(reduced) for f, reduced in part.factors) for part in self.products)

    def matrix(self, values: Mapping[str, Values], n: int, sparse: bool, counted: Array | None = None) -> Any:
        ones = Rectangle(np.broadcast_to(1.0, (n, 1)), 1)
        pieces = (
            reduce(
                Rectangle.times, [f.encode(values[f.text].column, r, counted) for f, r in factors] or [ones]
            )
            for _, factors in self.products
        )
        return self._sparse(pieces, n) if sparse else self._dense(pieces, n)

    def _dense(self, pieces: Any, n: int) -> Array:
        matrix, start = np.empty((n, len(self.names)), order="F"), 0
        for values, width, places in pieces:
            columns = matrix[:, start : start + width]
            columns[:] = values if places is None else 0
            if places is not None:
                columns.reshape(-1, order="F")[places * n + np.arange(n)[:, None]] = values
            start += width
        return matrix

    def _sparse(self, pieces: Any, n: int) -> Any:
        from scipy.sparse import csr_array

        index = np.int32 if n * self.stored < 2**31 else np.int64
        entries, columns = np.empty((n, self.stored)), np.empty((n, self.stored), index)
        start = slot = 0
        for piece in pieces:
            span = slice(slot, slot + piece.values.shape[1])
            entries[:, span], columns[:, span] = piece.values, start + piece.columns
            start, slot = start + piece.width, span.stop
        rows = np.arange(n + 1, dtype=index) * self.stored
        matrix = csr_array((entries.ravel(), columns.ravel(), rows), shape=(n, start))
        matrix.eliminate_zeros()
        return matrix
