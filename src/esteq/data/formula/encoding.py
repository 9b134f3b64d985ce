"""Formulas on a frame: which rows are complete, and an encoding that can be replayed on other data."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from esteq._revival import is_reviving
from esteq._types import Array
from esteq.data.arrays import read_only
from esteq.data.formula.coding import Categorical, Coding, Numeric, Product, evaluate, learn
from esteq.data.formula.expression import State
from esteq.data.formula.frame import Column, Frame, missing, take
from esteq.data.formula.terms import Factor, Term, full_rank
from esteq.data.lazy import by_partition_refusal
from esteq.errors import InputError, listing
from esteq.limits import require_memory, require_parameters

# Sparse arithmetic is the faster for a design of more cells than this, with so many for each that is stored.
_SPARSE_CELLS, _SPARSE_WIDTH = 10**6, 10


def factors_of(terms: Iterable[Term]) -> list[Factor]:
    return list(dict.fromkeys(factor for term in terms for factor in term))


class NoRows(InputError):
    """No row is complete. `gaps` counts the missing values in each column."""

    gaps: dict[str, int]


class Evaluated:
    """Some factors on the rows of a frame that are complete in them and in the columns `beside` them.

    `state` holds knots and centres learnt earlier, and `only` limits the rows.

    Attributes
    ----------
    kept : ndarray or None
        The positions of those rows, or None if they are all.
    gaps : dict
        For each column with missing values, how many.
    """

    def __init__(
        self,
        frame: Frame,
        factors: Sequence[Factor],
        beside: Mapping[str, Column] | None = None,
        state: State | None = None,
        only: Array | None = None,
    ) -> None:
        self.frame, self.factors, self.state = frame, factors, {k: dict(v) for k, v in (state or {}).items()}
        self._codes: dict[str, Numeric | Categorical] = {}
        # A lag must see the rows that are to be dropped, and a spline's knots must not.
        early = [f for f in factors if f.looks_along_rows or f.fills_gaps or not f.learns]
        whole = {factor: evaluate(factor, frame, self.state) for factor in early}
        absent = {name: missing(column) for name, column in (beside or {}).items()}
        for factor in factors:
            if factor.fills_gaps:
                absent[factor.text] = missing(whole[factor].column)
                absent[factor.text] = absent[factor.text] | (
                    not factor.looks_along_rows and whole[factor].gaps
                )
            elif factor.looks_along_rows:
                absent[factor.text] = np.broadcast_to(whole[factor].gaps, frame.rows.n)
            else:
                absent.update({name: missing(frame[name]) for name in factor.variables})
        absent = {name: among for name, gaps in absent.items() if (among := take(gaps, only)).any()}
        self.gaps = {name: int(gaps.sum()) for name, gaps in absent.items()}
        self.kept = only
        if absent:
            complete = ~np.any(list(absent.values()), axis=0)
            self.kept = np.flatnonzero(complete) if only is None else only[complete]
        self.n = frame.rows.n if self.kept is None else len(self.kept)
        if not self.n:
            why = f"Every row has a missing value in {listing(absent)}" if absent else "The frame has no rows"
            error = NoRows(f"{why}, so no data are left.")
            error.gaps = self.gaps
            raise error
        self.values = {
            f.text: whole[f].take(self.kept) if f in whole else evaluate(f, frame, self.state, self.kept)
            for f in factors
        }

    def require_finite(self, counted: Array | None = None) -> None:
        """Refuse infinities, and gaps that a term made of its own: dropping those would select the sample."""
        for text, values in self.values.items():
            column = values.column
            if isinstance(column, pd.Categorical):
                bad = column.codes < 0
            elif np.isfinite(column).all():
                continue
            else:
                bad = ~np.isfinite(column) if column.ndim == 1 else ~np.isfinite(column).all(axis=1)
            if (bad := bad if counted is None else bad & counted).any():
                row = int(bad.argmax())
                where = self.frame.rows.label(row if self.kept is None else int(self.kept[row]))
                raise InputError(
                    f"{text!r} is infinite or undefined in {bad.sum()} of the rows, first in {where}, where "
                    f"it is {column[row]}. Correct those rows, leave them out, or change the term."
                )

    def require_time_order(self) -> None:
        """Refuse a lag without `time=`, if the rows are seen to be out of order, or to be several series."""
        remedy = (
            "name the time, as in lag(x, by=firm, time=year). If the row before is meant, write time=None."
        )
        for values in () if is_reviving() else self.values.values():
            for reach in values.reads.lags:
                reach.require_one_series(self.frame)
            for reach, units in values.reads.untimed:
                reach.require_time_order(self.frame, units, remedy)

    def require_replayed(self, factors: Iterable[Factor]) -> None:
        """Refuse a factor that does not mean on these rows what it meant at the fit."""
        for factor in factors:
            reads = self.values[factor.text].reads
            if steps := reads.mixing + reads.statistics:
                raise InputError(
                    f"In the term {factor.text}, {steps[0]} may depend on all the rows together, so it would mean "
                    "something else on other data. Compute it beforehand, as a column of the frame."
                )

    def require_row_wise(self) -> None:
        """Refuse a term that one partition cannot compute as all the rows would."""
        for factor in self.factors:
            reads, instead = self.values[factor.text].reads, "Compute it with Dask beforehand."
            if factor.looks_along_rows:
                why = "it looks at other rows"
            elif reads.statistics:
                why = f"{reads.statistics[0]} is a statistic of all rows"
            elif reads.mixing:
                why = f"{reads.mixing[0]} may depend on other rows"
            elif factor.learns and factor.fills_gaps and self.kept is not None:
                why = "it learns from incomplete rows too"
            elif reads.bases:
                why = "it learns knots or a basis from all the rows"
                instead = (
                    "Give a spline its knots=, lower_bound= and upper_bound=, write powers as I(x**2), and "
                    "use center(x) or scale(x) with no options."
                )
            else:
                continue
            raise InputError(by_partition_refusal(f"The term {factor.text}", why, instead))

    def code(self, factor: Factor, counted: Array | None = None) -> Numeric | Categorical:
        if factor.text not in self._codes:
            text = factor.calls is None and self.frame.is_text(factor.text)
            self._codes[factor.text] = learn(factor.text, self.values[factor.text], counted, free_text=text)
        return self._codes[factor.text]

    def encoding(
        self, terms: tuple[Term, ...], counted: Array | None = None, intercept: bool = True
    ) -> Encoding:
        """Learn how to code `terms`. Without `intercept`, they are coded as if beside one."""
        terms = terms if intercept else ((), *filter(None, terms))
        codes = {factor.text: self.code(factor, counted) for factor in factors_of(terms)}
        spanning = frozenset(text for text, code in codes.items() if code.spans_constant)
        products = tuple(
            Product(term, tuple((codes[text], reduced) for text, reduced in factors))
            for term, own in zip(terms, full_rank(terms, spanning) if terms else (), strict=True)
            for factors in own
            if factors or intercept
        )
        return Encoding(Coding(terms, products), self.state)

    def numbers(self, factor: Factor) -> Array:
        """A factor that is used as it stands, such as an outcome or an offset."""
        column = self.values[factor.text].column
        if isinstance(column, pd.Categorical) or column.dtype == object:
            kind = "categories" if isinstance(column, pd.Categorical) else "values"
            raise InputError(
                f"{factor.text!r} must hold numbers, not {kind} such as {str(column[0])!r}. Convert it first."
            )
        return column.astype(float, copy=False)


@dataclass(frozen=True)
class Encoding:
    """The levels, contrasts, knots and centres with which one part of a formula becomes a matrix."""

    coding: Coding
    state: State

    @property
    def factors(self) -> list[Factor]:
        return factors_of(self.coding.terms)

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(name for factor in self.factors for name in factor.variables))

    @property
    def regressors(self) -> list[str]:
        """The variables, but for those that only say which rows a lag stays within."""
        return list(
            dict.fromkeys(name for f in self.factors for name in f.variables if name not in f.grouping)
        )

    def levels(self, name: str, values: Column) -> list[Any] | None:
        """The levels of a variable with these values, if it enters as a category."""
        for product in self.coding.products:
            for code, _ in product.factors:
                if isinstance(code, Categorical) and re.match(
                    rf"(C\(`?)?{re.escape(name)}`?($|[,)])", code.text
                ):
                    first = getattr(code.contrasts, "base", None)
                    return sorted(code.levels, key=lambda level: level != first)
        return (
            values.remove_unused_categories().categories.tolist()
            if isinstance(values, pd.Categorical)
            else None
        )

    def is_sparse(self, n: int) -> bool:
        width = len(self.coding.names)
        return n * width > _SPARSE_CELLS and width > _SPARSE_WIDTH * self.coding.stored

    def matrix(self, evaluated: Evaluated, counted: Array | None = None) -> Any:
        """The design matrix, unless it would be past the limits."""
        n, width, sparse = evaluated.n, len(self.coding.names), self.is_sparse(evaluated.n)
        require_parameters(width)
        require_memory(n * (self.coding.stored if sparse else width), "The design matrix")
        matrix = self.coding.matrix(evaluated.values, n, sparse, counted)
        return matrix if sparse else read_only(matrix)
