"""From a model's arguments, `(y, X)` or `(formula, frame)`, to a `Sample`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np

from esteq._keywords import P, R
from esteq.api.keywords import entry_point
from esteq.cov.base import Covariance
from esteq.cov.choose import choose
from esteq.data.arrays import as_numbers
from esteq.data.effects import Effects
from esteq.data.formula.bars import Parts
from esteq.data.lazy import overridable, require_in_memory
from esteq.data.rows import as_freq, as_weights
from esteq.errors import InputError
from esteq.models.inputs.absorb_keyword import ABSORB, to_absorb
from esteq.models.inputs.from_arrays import from_arrays
from esteq.models.inputs.sample import USE_A_FORMULA, Absorbed, Design, Form, Learnt, Sample
from esteq.models.inputs.selection import Selection


class Shared(TypedDict, total=False):
    """The keywords that every model takes as `**shared`, and hands on to `read`."""

    subset: Any
    nuisance: Any
    withhold: bool


def model_entry(function: Callable[P, R]) -> Callable[P, R]:
    """An entry point whose `y` and `X` also answer to `formula=`, and to `data=` or `frame=`.

    Its signature lists the `Shared` keywords in place of `**shared`.
    """
    signature = inspect.signature(function)
    own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    if len(own) < len(signature.parameters):
        own += [inspect.signature(read).parameters[name] for name in Shared.__annotations__]
    function.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
    checked = entry_point(function)

    @functools.wraps(function)
    def renamed(*args: P.args, **keywords: P.kwargs) -> R:
        for alias, name in ("formula", "y"), ("data", "X"), ("frame", "X"):
            if alias in keywords and name not in keywords:
                keywords[name] = keywords.pop(alias)
        return checked(*args, **keywords)

    return renamed


_REGRESSION = Form()


def read(
    y: Any,
    X: Any,
    form: Form = _REGRESSION,
    *,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: Any = None,
    offset: Any = None,
    subset: Any = None,
    nuisance: Any = None,
    withhold: bool = True,
    columns: Mapping[str, Any] | None = None,
    designs: Mapping[str, Any] | None = None,
    absorb: Any = None,
    bars: Callable[[str], Parts] | None = None,
    on_disk: bool = False,
    why_not_dask: str | None = None,
    learnt: Learnt | None = None,
) -> Sample:
    """Check and align a model's arguments. With a formula, incomplete rows are dropped from all together.

    Parameters
    ----------
    weights, freq, cluster, cov, offset, subset, nuisance, withhold
        As the user gave them.
    columns
        Further columns by role, each a name, values or None.
    designs
        Further matrices by role: formulas, or matrices beside `(y, X)`. Those that are None take the
        formula's parts after `|` in turn, and are absent from the sample if there is none.
    absorb, bars
        For a model that absorbs effects: the user's keyword, and what finds more of them in the formula.
    on_disk
        Whether the model can use a memmap of any type as it is, through `matrices.times` and the like.
    why_not_dask
        What stops the model from working by partition. Otherwise, it must reach the rows through `RowAccess`.
    learnt
        Given when the data are one partition of many.
    """
    effects, factors = to_absorb(absorb)
    written = y
    if isinstance(y, str) and bars is not None:
        written, y, after_bar = bars(y)
        effects = effects if after_bar is None else (after_bar, *effects)
    elif effects and not isinstance(y, str):
        raise InputError(
            "absorb is given as text, which needs the form (formula, frame). Beside (y, X), pass the labels "
            "themselves, as in absorb=[firm, year]."
        )
    given = {"weights": weights, "freq": freq, "offset": offset, **(columns or {}), **factors}
    given = {role: value for role, value in given.items() if value is not None}
    covariance = None if cluster is None and isinstance(cov, str) and cov == "model" else choose(cov, cluster)
    if why_not_dask is not None:
        require_in_memory((y, X, designs), "This model", why_not_dask)
    sample = _read_rows(
        y, X, designs or {}, given, covariance,
        form=form, effects=effects, written=written, subset=subset, on_disk=on_disk, learnt=learnt,
    )  # fmt: skip
    if nuisance is None and withhold is True:
        return sample
    return replace(sample, declared_nuisance=_declared(nuisance, sample.designs["X"]), withhold=withhold)


@overridable("read_rows", lambda y, X, designs, *_: (y, X, designs))
def _read_rows(
    y: Any,
    X: Any,
    designs: Mapping[str, Any],
    given: Mapping[str, Any],
    covariance: Covariance | None,
    *,
    form: Form,
    effects: Sequence[str],
    written: Any,
    subset: Any,
    on_disk: bool,
    learnt: Learnt | None,
) -> Sample:
    selection: Selection
    absorbed: dict[str, Absorbed] = {}
    if isinstance(y, str):
        from esteq.models.inputs.from_formula import from_formula

        source, found, columns, absorbed = from_formula(
            {"X": y, **designs}, X, given, covariance, form, subset=subset, learnt=learnt, effects=effects
        )
        selection = source = source if written is y else replace(source, formula=written)
    else:
        source = None
        selection, found, columns = from_arrays(y, {"X": X, **designs}, given, subset, on_disk)
    for role in [role for role in columns if role.startswith(ABSORB)]:
        labels = columns.pop(role)
        if (key := role.removeprefix(ABSORB)) in absorbed:
            raise InputError(f"The effects of {key!r} are given twice. Leave one out, or name it otherwise.")
        absorbed[key] = Absorbed((labels,), Effects(labels))
    rows = selection.rows if learnt is None else replace(selection.rows, partial=True)
    weights, freq = as_weights(columns.pop("weights", None), rows), as_freq(columns.pop("freq", None), rows)
    offset = as_numbers(columns.pop("offset"), "offset") if "offset" in columns else None
    chosen = None if subset is None else selection
    sample = Sample(
        found, rows, weights, freq, offset, columns, covariance, source, chosen, absorbed=absorbed
    )
    _require_form(sample, form)
    if covariance is not None and (sample.kept is not None or source is not None):
        sample = replace(sample, covariance=sample.resolve(covariance))
    return sample


def _require_form(sample: Sample, form: Form) -> None:
    y, source = sample.y, sample.source
    if form.outcomes and y is None and source is not None:
        raise InputError(
            f"The formula {source.formula!r} has no outcome. Write it as 'outcome ~ regressors'."
        )
    if form.outcomes and y.ndim == 2 and y.shape[1] > form.outcomes:
        raise InputError(
            f"The outcome {sample.outcome!r} has {y.shape[1]} columns; this model takes {form.outcomes}."
        )
    if form.intercept and not (sample.X.shape[1] or sample.absorbed):
        raise InputError("The model has no regressors. Give at least one, or an intercept.")
    for column in y.reshape(len(y), -1).T if source is None else ():  # a formula has checked its own
        valid = ~np.isinf(column) if form.may_lack_outcome else np.isfinite(column)
        sample.require(valid, column, sample.outcome, "must be finite", USE_A_FORMULA)
    if sample.offset is not None:
        if not form.takes_offset:
            raise InputError(
                "offset(...) has no use here. For a linear model, write I(y - offset) ~ x. For rates, fit glm "
                "with the offset and take its average_prediction."
            )
        sample.require(np.isfinite(sample.offset), sample.offset, "offset", "must be finite")


def _declared(nuisance: Any, design: Design) -> tuple[Any, ...]:
    """The names and positions in `nuisance=`, where a term of the formula stands for all its columns."""
    if nuisance is None:
        return ()
    terms = design.terms
    keys = nuisance if np.iterable(nuisance) and not isinstance(nuisance, str) else [nuisance]
    return tuple(name for key in keys for name in (terms.get(key, [key]) if isinstance(key, str) else [key]))
