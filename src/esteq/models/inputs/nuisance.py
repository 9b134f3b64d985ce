"""Which of a formula's coefficients are nuisances without being asked."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from esteq._types import Array
from esteq.data.formula.coding import Coding
from esteq.data.formula.encoding import Evaluated
from esteq.data.formula.frame import take
from esteq.data.formula.terms import Factor, Term
from esteq.data.groups import Groups, compact, cross
from esteq.linalg.matrices import dense

FIRST_LOOK = 1000  # rows; nearly every column is seen to vary in these, which spares reading the rest


def nuisance_columns(coding: Coding, evaluated: Evaluated, X: Any, counted: Array | None) -> tuple[str, ...]:
    """The columns of the categorical terms, and those that some coding of those terms would absorb.

    These are the reference level's own (the intercept beside C(g), and x beside x:C(g)), and any column that
    is constant within the cells of a term. So the choice does not depend on how the factors are coded.
    """
    values: dict[str, Any] = {text: value.column for text, value in evaluated.values.items()}

    def numeric_part(term: Term) -> frozenset[str]:
        return frozenset(f.text for f in term if not isinstance(values[f.text], pd.Categorical))

    categorical = [term for term in coding.terms if len(numeric_part(term)) < len(term)]
    if not categorical:
        return ()
    absorbed = set(map(numeric_part, categorical))
    chosen = {
        name for term, names in coding.columns.items() if numeric_part(term) in absorbed for name in names
    }
    rows = np.arange(evaluated.n) if counted is None else np.flatnonzero(counted)
    for term in categorical:
        if numeric_part(term) or not len(rows):
            continue
        places = np.flatnonzero([name not in chosen for name in coding.names])
        for some in [rows[:FIRST_LOOK], rows] if len(rows) > FIRST_LOOK else [rows]:
            if len(places):
                cells = reduce(cross, [compact(values[f.text].codes[some].astype(np.intp)) for f in term])
                places = places[~cells.differs_within(dense(X[np.ix_(some, places)])).any(axis=0)]
        chosen.update(coding.names[place] for place in places)
    return tuple(name for name in coding.names if name in chosen)


def main_effects(coding: Coding) -> tuple[str, ...]:
    """The columns of the terms that are part of an interaction. Absorbed effects often take their place."""
    return tuple(
        name
        for term, names in coding.columns.items()
        if any(set(term) < set(other) for other in coding.terms)
        for name in names
    )


def with_absorbed_margins(
    terms: tuple[Term, ...], evaluated: Evaluated, effects: Sequence[Groups], counted: Array | None
) -> tuple[Term, ...]:
    """The terms, and any margin of an interaction with a category that some absorbed `effects` span.

    That is `treated` in `treated:C(year) | firm`. It adds nothing to the span, but it gives the years a reference
    level, without which none of their coefficients would be unique.
    """

    def column(factor: Factor) -> Any:
        return evaluated.values[factor.text].column

    def is_absorbed(margin: Term) -> bool:
        columns = np.column_stack([take(getattr(column(f), "codes", column(f)), counted) for f in margin])
        return not all(compact(take(x.codes, counted)).differs_within(columns).any() for x in effects)

    found: list[Term] = []
    for term in terms:
        for factor in term if effects and len(term) > 1 else ():
            margin = tuple(other for other in term if other != factor)
            is_new = set(margin) not in map(set, (*terms, *found))
            if isinstance(column(factor), pd.Categorical) and is_new and is_absorbed(margin):
                found.append(margin)
        found.append(term)
    return tuple(found)
