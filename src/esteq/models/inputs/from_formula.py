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
from esteq.data.formula.encoding import Evaluated, factors_of
from esteq.data.formula.frame import Frame, plain, take
from esteq.data.formula.terms import Factor, Formula, parse
from esteq.data.groups import in_runs
from esteq.errors import InputError
from esteq.models.inputs.absorb_keyword import ABSORB
from esteq.models.inputs.keyword_columns import clusters_of, holds_labels, repeated
from esteq.models.inputs.nuisance import main_effects, nuisance_columns, with_absorbed_margins
from esteq.models.inputs.sample import Absorbed, Design, Form, Learnt
from esteq.models.inputs.selection import Selection
from esteq.models.inputs.source import Source


def _split(formulas: Mapping[str, Any], columns: tuple[str, ...]) -> dict[str, Formula]:
    """A formula of one part for each role. Roles without one take the model's further parts in turn."""
    own = parse(formulas["X"], columns)
    spare, found = list(own.parts[1:]), {"X": own}
    columns = tuple(name for name in columns if all(name not in f.variables for f in own.outcomes))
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


def _levels(evaluated: Evaluated, factors: Sequence[Factor], form: Form) -> list[Any] | None:
    """The categories of the outcome's last column, if it has any and may."""
    is_allowed = len(factors) > 1 if form.follow_up else form.binary and len(factors) == 1
    values = evaluated.values[factors[-1].text]
    if not (is_allowed and isinstance(values.column, pd.Categorical)):
        return None
    levels = values.in_stated_order().levels(factors[-1].text)
    return levels if form.follow_up or len(levels) == 2 else None


def _outcome(
    evaluated: Evaluated, factors: Sequence[Factor], form: Form, learnt: Design | None
) -> tuple[Any, Any]:
    """The outcome on the rows of `evaluated`, and its levels."""
    if not factors:
        return None, None
    seen = evaluated
    if form.may_lack_outcome:
        seen = Evaluated(evaluated.frame, factors, only=evaluated.kept)
        seen.require_finite()
    levels = _levels(seen, factors, form) if learnt is None else learnt.levels
    columns = [seen.numbers(factor) for factor in (factors if levels is None else factors[:-1])]
    if levels is not None:
        labels = pd.Categorical(seen.values[factors[-1].text].column)
        columns.append(labels.set_categories(levels).codes.astype(float))
    y = np.column_stack(columns) if len(columns) > 1 else columns[0]
    if seen.n < evaluated.n:
        whole = np.full((evaluated.frame.rows.n, *y.shape[1:]), np.nan)
        whole[seen.kept] = y
        y = take(whole, evaluated.kept)
    return read_only(y), levels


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
    only: Array | None = None,
    effects: Sequence[EffectTerm] = (),
    *,
    needs_outcome: bool = True,
) -> tuple[dict[str, Formula], Evaluated, dict[str, Any]]:
    """The parsed formulas, and their factors and the `given` columns on the rows that have them all."""
    frame = data if isinstance(data, Frame) else Frame(data)
    labels = {} if covariance is None else covariance.columns
    beside = {x if isinstance(x, str) else role: frame.column(x, role) for role, x in labels.items()}
    columns = {}
    for role, value in given.items():
        is_name = isinstance(value, str)
        if is_name and holds_labels(role):
            columns[role] = frame.labels(value)
        else:
            columns[role] = frame.column(repeated(value, frame.rows.n), role)
        beside[value if is_name else role] = columns[role]
    beside |= {name: frame[name] for term in effects for name in term.columns}
    parsed = _split(formulas, tuple(name for name in frame.names if name not in beside))
    terms = [
        t for f in parsed.values() for t in (f.outcomes if needs_outcome else (), f.offsets, *f.parts[0])
    ]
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


def _groups(evaluated: Evaluated, formula: Formula) -> dict[str, Any]:
    """The factors on the right as columns of labels, in the role that `by=` would give them."""
    columns = {}
    for factor in factors_of(formula.parts[0]):
        values = evaluated.values[factor.text].in_stated_order()
        if values.column.ndim > 1:
            raise InputError(f"The term {factor.text} has several columns, so it does not name a group.")
        name = factor.variables[0] if [f"C({x})" for x in factor.variables] == [factor.text] else factor.text
        if isinstance(values.column, pd.Categorical):
            values.levels(name)  # which must be spelt one way
        columns[f"by {name}"] = values.column
    return columns


def _require_time_apart(outcomes: Sequence[Factor], regressors: Sequence[str]) -> None:
    """Refuse a regressor made from the time at which follow-up ends, which is not known while a row is at risk."""
    time = outcomes[0].variables if 0 < len(outcomes) < 3 else ()
    if len(time) == 1 and time[0] in regressors:
        raise InputError(
            f"{time[0]!r} is both the time of the outcome and part of a regressor, which then predicts the outcome "
            "from itself. For an effect that changes with time, split each subject's follow-up at the time of "
            "every event, and write Surv(start, stop, event) ~ x + x:log(stop). To test for one, use ph_test()."
        )


def from_formula(
    formulas: Mapping[str, Any],
    data: Any,
    given: Mapping[str, Any],
    covariance: Covariance | None,
    form: Form,
    *,
    subset: Any,
    learnt: Learnt | None,
    effects: Sequence[str],
) -> tuple[Source, dict[str, Design], dict[str, Any], dict[str, Absorbed]]:
    """The rows chosen, and the designs, columns and absorbed effects on those rows."""
    frame = Frame(data)
    terms = effect_terms(effects, frame.names)
    absorbs_intercept = any(term.slope is None for term in terms) or any(x.startswith(ABSORB) for x in given)
    only = Selection(frame.rows, frame=frame).subset(subset)
    parsed, evaluated, columns = complete_rows(
        formulas, frame, given, covariance, learnt.state if learnt else None, only, terms,
        needs_outcome=not form.may_lack_outcome,
    )  # fmt: skip
    counted = _counted(columns, partial=learnt is not None)
    evaluated.require_finite(counted)
    evaluated.require_time_order()
    if form.grouped:
        columns |= _groups(evaluated, parsed["X"])
        parsed["X"] = replace(parsed["X"], parts=(((),),))

    absorbed = _absorbed(terms, evaluated)
    factors = [] if learnt else [x.effects.groups for x in absorbed.values() if x.slope is None]
    designs = {}
    for role, formula in parsed.items():
        known = learnt.designs.get(role) if learnt else None
        y, levels = _outcome(evaluated, formula.outcomes, form, known)
        has_intercept = (form.intercept or role != "X") and not absorbs_intercept
        own = with_absorbed_margins(formula.parts[0], evaluated, factors, counted)
        encoding = known.encoding if known else evaluated.encoding(own, counted, has_intercept)
        if form.follow_up and "entry" not in given and not is_reviving():
            _require_time_apart(formula.outcomes, encoding.regressors)
        X, name = encoding.matrix(evaluated, counted), ", ".join(f.text for f in formula.outcomes)
        nuisance = () if known else nuisance_columns(encoding.coding, evaluated, X, counted)
        nuisance += main_effects(encoding.coding) if absorbs_intercept else ()
        designs[role] = Design(X, encoding.coding.names, y, name, encoding, levels, nuisance)

    if offsets := parsed["X"].offsets:
        keyword = as_numbers(columns["offset"], "offset") if "offset" in columns else 0.0
        columns["offset"] = sum(map(evaluated.numbers, offsets), keyword)
    named = {role: value for role, value in given.items() if isinstance(value, str)}
    if "offset" in named:
        offsets += (Factor(named["offset"], (named["offset"],)),)
    lags = [lag for values in evaluated.values.values() for lag in values.reads.lags]
    if is_reviving() and ("cluster" in given or clusters_of(covariance)):
        lags = []  # they were accepted beside these clusters when the fit was made
    source = Source(
        frame.rows,
        evaluated.kept,
        frame=frame,
        incomplete=(frame.rows.n if only is None else len(only)) - evaluated.n,
        gaps=evaluated.gaps,
        formula=formulas["X"],
        state=evaluated.state,
        named=named,
        columns=frame.used,
        offsets=offsets,
        offset_is_in_frame="offset" in named or "offset" not in given,
        counted=counted,
        lags=lags,
    )
    if "cluster" in given:
        source.require_lags_within(frame.column(given["cluster"], "cluster"))
    for levels in factors if lags else ():
        if in_runs(levels):  # as the units of a panel are, and the months of one series are not
            source.require_lags_within(levels.codes, "level of the effects")
    return source, designs, columns, absorbed
