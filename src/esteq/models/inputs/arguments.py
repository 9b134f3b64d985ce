"""From a model's arguments, `(y, X)` or `(formula, frame)`, to a `Sample`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np

from esteq._keywords import P, R
from esteq.api.keywords import entry_point
from esteq.cov.choose import choose
from esteq.data.arrays import as_numbers
from esteq.data.effects import Effects
from esteq.data.formula.bars import Parts
from esteq.data.lazy import by_partition_refusal, holds_lazy
from esteq.data.rows import as_freq, as_weights
from esteq.errors import InputError
from esteq.models.inputs.absorb_keyword import ABSORB, to_absorb
from esteq.models.inputs.from_arrays import as_matrix, from_arrays
from esteq.models.inputs.sample import USE_A_FORMULA, Absorbed, Design, Learnt, Sample
from esteq.models.inputs.trends import well_conditioned

__all__ = ["Shared", "as_matrix", "model_entry", "read"]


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


def read(
    y: Any,
    X: Any,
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
    intercept: bool = True,
    outcomes: int | None = 1,
    binary: bool = False,
    follow_up: bool = False,
    grouped: bool = False,
    may_lack_outcome: bool = False,
    takes_offset: bool = False,
    on_disk: bool = False,
    why_not_dask: str | None = None,
    learnt: Learnt | None = None,
) -> Sample:
    """Check and align a model's arguments. With a formula, incomplete rows are dropped from all together.

    Parameters
    ----------
    subset, nuisance, withhold
        The `Shared` keywords, as the user gave them.
    columns
        Further columns by role, each a name, values or None.
    designs
        Further matrices by role: formulas, or matrices beside `(y, X)`. Those that are None take the
        formula's parts after `|` in turn, and are absent from the sample if there is none.
    absorb, bars
        For a model that absorbs effects: the user's keyword, and what finds more of them in the formula.
    intercept
        False to code the regressors as if beside an intercept, and leave it out.
    outcomes
        The most columns that the outcome may have. With more than one, `y` is a matrix. With None,
        the formula needs no outcome.
    binary
        Whether an outcome with two categories is read as 0 for the first and 1 for the second.
    follow_up
        Whether the outcome is a time to an event, whose last column may hold labels. They are coded likewise.
    grouped
        Whether the right of the formula names groups, as `by=` does. The design is then a column of ones.
    may_lack_outcome
        Whether to keep the rows whose outcome is missing, with NaN for it.
    takes_offset
        Whether the model has any use for `offset(...)` in the formula.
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
    if holds_lazy(y, X, designs):
        if why_not_dask is not None:
            raise InputError(by_partition_refusal("This model", why_not_dask))
        if subset is not None:
            raise InputError(
                "subset= needs data in memory. Filter the Dask frame first; or, for a survey's domain, give "
                "the other rows a weight of zero."
            )
        from esteq.dask.models.absorbed import read_with_effects
        from esteq.dask.models.reading import read_partitions

        options = {
            "intercept": intercept,
            "outcomes": outcomes,
            "binary": binary,
            "takes_offset": takes_offset,
        }
        reader = functools.partial(read_with_effects, effects) if effects or factors else read_partitions
        sample = reader(y, X, given, designs or {}, covariance, **options)
        if sample.source is not None:
            sample = replace(sample, source=replace(sample.source, formula=written))
        return replace(sample, declared_nuisance=_declared(nuisance, sample.designs["X"]), withhold=withhold)
    source, absorbed = None, dict[str, Absorbed]()
    if isinstance(y, str):
        from esteq.models.inputs.from_formula import Outcome, from_formula

        source, found, given, absorbed = from_formula(
            {"X": y, **(designs or {})}, X, given, covariance, Outcome(binary, follow_up, may_lack_outcome),
            intercept=intercept, grouped=grouped, subset=subset, learnt=learnt, effects=effects,
        )  # fmt: skip
        source = source if written is y else replace(source, formula=written)
        rows, chosen, absorbed = (
            source.rows,
            None,
            well_conditioned(absorbed, is_partition=learnt is not None),
        )
    else:
        chosen, found, given = from_arrays(y, {"X": X, **(designs or {})}, given, subset, on_disk)
        rows = chosen.rows
    rows = rows if learnt is None else replace(rows, partial=True)
    if "offset" in given and offset is None and not takes_offset:
        raise InputError("offset(...) has no use here. For a linear model, write I(y - offset) ~ x.")
    own = found["X"]
    if outcomes and own.y is None:
        raise InputError(f"The formula {y!r} has no outcome. Write it as 'outcome ~ regressors'.")
    if outcomes and own.y.ndim == 2 and own.y.shape[1] > outcomes:
        raise InputError(
            f"The outcome {own.outcome!r} has {own.y.shape[1]} columns; this model takes {outcomes}."
        )
    for role in [role for role in given if role.startswith(ABSORB)]:
        labels = given.pop(role)
        if (key := role.removeprefix(ABSORB)) in absorbed:
            raise InputError(f"The effects of {key!r} are given twice. Leave one out, or name it otherwise.")
        absorbed[key] = Absorbed((labels,), Effects(labels))
    if not own.X.shape[1]:
        instead = "beside the effects" if absorbed else "or an intercept"
        raise InputError(f"The model has no regressors. Give at least one, {instead}.")
    weights, freq = as_weights(given.pop("weights", None), rows), as_freq(given.pop("freq", None), rows)
    offset = as_numbers(given.pop("offset"), "offset") if "offset" in given else None
    sample = Sample(
        found, rows, weights, freq, offset, given, covariance, source, None if subset is None else chosen,
        _declared(nuisance, own), withhold, absorbed,
    )  # fmt: skip
    if covariance is not None and (covariance.columns or subset is not None):
        sample = replace(sample, covariance=sample.resolve(covariance))
    if source is None:
        for column in own.y.reshape(rows.n, -1).T:
            known = ~np.isinf(column) if may_lack_outcome else np.isfinite(column)
            sample.require(known, column, own.outcome, "must be finite", USE_A_FORMULA)
    if offset is not None:
        sample.require(np.isfinite(offset), offset, "offset", "must be finite")
    return sample


def _declared(nuisance: Any, design: Design) -> tuple[Any, ...]:
    """The names and positions in `nuisance=`, where a term of the formula stands for all its columns."""
    if nuisance is None:
        return ()
    terms = design.terms
    keys = nuisance if np.iterable(nuisance) and not isinstance(nuisance, str) else [nuisance]
    return tuple(name for key in keys for name in (terms.get(key, [key]) if isinstance(key, str) else [key]))
