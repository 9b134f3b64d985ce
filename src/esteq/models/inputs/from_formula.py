"""Draw a sample from a frame by formulas. Imported on first use, as it loads formulaic and pandas."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from esteq._revival import is_reviving
from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.data.arrays import as_numbers, read_only
from esteq.data.effects import Effects
from esteq.data.formula.absorbed import EffectTerm, effect_terms
from esteq.data.formula.conditions import truth
from esteq.data.formula.encoding import Evaluated, factors_of
from esteq.data.formula.frame import Frame, plain, take
from esteq.data.formula.terms import Factor, Formula, parse
from esteq.data.labels import require_distinct
from esteq.errors import InputError
from esteq.models.inputs.absorb_keyword import ABSORB, holds_labels
from esteq.models.inputs.keyword_columns import chosen_rows, column_names, repeated
from esteq.models.inputs.nuisance import nuisance_columns
from esteq.models.inputs.sample import Absorbed, Design, Learnt
from esteq.models.inputs.source import Source, build, clusters_of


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
            "Only ols, glm and iv absorb effects; elsewhere, add C(name) to the regressors. For instruments, "
            "use esteq.iv."
        )
    return found


def _two_levels(evaluated: Evaluated, formula: Formula) -> tuple[Any, Any] | None:
    """The categories of an outcome that has just two."""
    column = evaluated.values[formula.outcomes[0].text].column if len(formula.outcomes) == 1 else None
    levels: Any = column.remove_unused_categories().categories if isinstance(column, pd.Categorical) else ()
    if len(levels) and evaluated.values[formula.outcomes[0].text].is_text:
        require_distinct(levels.tolist(), repr(formula.outcomes[0].text))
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


def _subset(frame: Frame, subset: Any) -> tuple[Array | None, tuple[str, ...]]:
    """The positions of the rows in the subset, and the columns that say so. One that cannot tell is out."""
    if not isinstance(subset, str):
        return None if subset is None else chosen_rows(subset, frame.rows), ()
    try:
        found = truth(subset, frame)
    except SyntaxError as error:
        raise InputError(
            f'subset={subset!r} cannot be read: {error.msg}. Write it as in "age >= 18".'
        ) from None
    return chosen_rows(found.true, frame.rows), found.variables


def complete_rows(
    formulas: Mapping[str, Any],
    data: Any,
    given: Mapping[str, Any],
    covariance: Covariance | None,
    state: dict[str, Any] | None = None,
    only: Array | None = None,
    effects: Sequence[EffectTerm] = (),
) -> tuple[dict[str, Formula], Evaluated, dict[str, Any]]:
    """The parsed formulas, and their factors and the `given` columns on the rows that have them all."""
    frame = data if isinstance(data, Frame) else Frame(data)
    given = {role: repeated(value, frame.rows.n) for role, value in given.items()}
    beside = {
        value if isinstance(value, str) else role: frame.column(value, role)
        for role, value in {**(covariance.columns if covariance else {}), **given}.items()
    }
    beside |= {name: frame[name] for term in effects for name in term.columns}
    columns = {role: frame.column(value, role) for role, value in given.items()}
    for role in filter(holds_labels, given):
        columns[role] = frame.labels(given[role]) if isinstance(given[role], str) else columns[role]
    parsed = _split(formulas, tuple(name for name in frame.names if name not in beside))
    terms = [term for f in parsed.values() for term in (f.outcomes, f.offsets, *f.parts[0])]
    terms += [term.factors for term in effects]
    evaluated = Evaluated(frame, factors_of(terms), beside, state, only)
    columns = {role: take(column, evaluated.kept) for role, column in columns.items()}
    return parsed, evaluated, {role: x if holds_labels(role) else plain(x) for role, x in columns.items()}


def _absorbed(effects: Sequence[EffectTerm], evaluated: Evaluated) -> dict[str, Absorbed]:
    """Terms with the same labels share their levels."""
    levels: dict[tuple[Factor, ...], Absorbed] = {}
    absorbed = {}
    for term in effects:
        if term.labels not in levels:
            labels = term.labels_in(evaluated)
            levels[term.labels] = Absorbed(labels, Effects(*labels))
        absorbed[term.name] = replace(levels[term.labels], slope=term.slope_in(evaluated), term=term)
    return absorbed


def from_formula(
    formulas: Mapping[str, Any],
    data: Any,
    given: Mapping[str, Any],
    covariance: Covariance | None,
    *,
    intercept: bool,
    binary: bool,
    subset: Any = None,
    learnt: Learnt | None = None,
    effects: Sequence[str] = (),
) -> tuple[Source, dict[str, Design], dict[str, Any], list[str], dict[str, Absorbed]]:
    """The source, designs, columns, notes and absorbed effects of a sample."""
    frame = Frame(data)
    terms = effect_terms(effects, frame.names)
    absorbs_intercept = any(term.slope is None for term in terms) or any(x.startswith(ABSORB) for x in given)
    only, deciding = _subset(frame, subset)
    parsed, evaluated, columns = complete_rows(
        formulas, frame, given, covariance, learnt.state if learnt else None, only, terms
    )
    counted = _counted(columns, partial=learnt is not None)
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
            has_intercept = (intercept or role != "X") and not absorbs_intercept
            encoding = evaluated.encoding(formula.parts[0], counted, has_intercept)
        outcome = ", ".join(factor.text for factor in formula.outcomes)
        X = build(encoding, evaluated, counted)
        nuisance = (
            () if learnt and learnt.designs else nuisance_columns(encoding.coding, evaluated, X, counted)
        )
        designs[role] = Design(X, encoding.coding.names, y, outcome, encoding, levels, nuisance)
    if offsets := parsed["X"].offsets:
        keyword = as_numbers(columns["offset"], "offset") if "offset" in columns else 0.0
        columns["offset"] = sum(map(evaluated.numbers, offsets), keyword)
    named = {role: value for role, value in given.items() if isinstance(value, str)}
    offsets += (Factor(named["offset"], (named["offset"],)),) if "offset" in named else ()
    in_frame = "offset" in named or "offset" not in given
    used = {*deciding, *named.values(), *(name for factor in evaluated.factors for name in factor.variables)}
    used.update(name for term in terms for name in term.columns)
    lags = [lag for values in evaluated.values.values() for lag in values.reads.lags]
    if is_reviving() and ("cluster" in given or (covariance and clusters_of(covariance))):
        lags = []  # they were accepted beside these clusters when the fit was made
    source = Source(
        formula=formulas["X"],
        frame=frame,
        kept=evaluated.kept,
        gaps=evaluated.gaps,
        named=named,
        offsets=offsets,
        offset_is_in_frame=in_frame,
        counted=counted,
        state=evaluated.state,
        lags=lags,
        columns=frozenset(used | column_names(covariance)),
        selected=frame.rows.n if only is None else len(only),
    )
    if "cluster" in given:
        source.require_lags_within(frame.column(given["cluster"], "cluster"))
    return source, designs, columns, notes, _absorbed(terms, evaluated)
