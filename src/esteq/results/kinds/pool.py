"""Rubin's rules for multiple imputation."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.errors import InputError, listing
from esteq.results.derived.drift import Drift
from esteq.results.estimate import Estimate
from esteq.results.kinds.published import check_df
from esteq.results.variances import Pooled


def _matched(fits: Iterable[Estimate]) -> list[Estimate]:
    """The estimates of each imputation, in the order of the first."""
    given = list(fits) if np.iterable(fits) else []
    if len(given) < 2:
        raise InputError("pool takes a list of two or more fits or estimates, one for each imputed data set.")
    if others := [type(fit).__name__ for fit in given if not isinstance(fit, Estimate)]:
        raise InputError(
            f"pool takes esteq's fits or estimates, and got a {others[0]}. Select an estimate as fit[name]; pass "
            "another library's model through esteq.sandwich; of survival curves, pool .at(times) or .rmst(tau)."
        )
    first = given[0]
    for number, fit in enumerate(given):
        if odd := set(fit.names) ^ set(first.names):
            raise InputError(
                f"Results 0 and {number} differ in {listing(sorted(odd))}. Fit the same model to each data set, "
                "with the same levels, or select the shared estimates with [...]."
            )
    matched = [fit if fit.names == first.names else fit[list(first.names)] for fit in given]
    for fit in matched:
        ours, theirs = fit._working, first._working
        if not all(
            map(np.array_equal, (ours.link, ours.low, ours.high), (theirs.link, theirs.low, theirs.high))
        ):
            raise InputError("The results are on different working scales. Transform each in the same way.")
    return matched


def _within(fit: Estimate) -> Array:
    """The covariance of the working values, with zeros for those that have none."""
    return np.nan_to_num(fit._with(fit._working.inner, _scale=None).cov)


def _complete_df(fit: Estimate) -> Array:
    """Its own, or where the reference is normal the residual degrees of freedom, as in R's mice."""
    each, used = fit._residual_df, fit._contrast != 0
    if np.shape(each) != used.shape[1:]:
        each = np.min(each)
    residual = np.where(used & (each > 0), each, np.inf).min(axis=1, initial=np.inf)
    return np.where(np.isinf(fit.df), residual, fit.df)


def _drift(fits: Sequence[Estimate], matrix: Array) -> Drift | None:
    """An estimate that is undetermined in one imputation is so in the pool."""
    missing = np.asarray(np.isnan([fit.params for fit in fits]).any(axis=0))
    if not missing.any():
        return None
    cause = " ".join(dict.fromkeys(cause for fit in fits for cause in fit._why_undetermined))
    point = np.mean([fit._working.inner for fit in fits], axis=0)
    return Drift.of_axes(missing, cause, point, np.sqrt(matrix.diagonal()))


def _notes_on_bases(fits: Sequence[Estimate]) -> list[str]:
    """Name the terms of a formula, such as splines, whose columns mean something else in each data set."""
    sources = [getattr(getattr(fit._origin, "_sample", None), "source", None) for fit in fits]
    first, *others = (getattr(source, "state", {}) for source in sources)
    differing = [
        term
        for term, learnt in first.items()
        if any(f"{term}[" in name for name in fits[0].names)
        and any(repr(state.get(term, learnt)) != repr(learnt) for state in others)
    ]
    if not differing:
        return []
    return [
        f"Each data set has its own basis for {listing(differing)}, so those coefficients and the intercept describe "
        "no one curve. Pool each fit's predictions, or fix the knots. Other coefficients are not affected."
    ]


@checks_keywords
def pool(fits: Iterable[Estimate], *, df: float | None = None) -> Estimate:
    r"""Combine the results of several imputed data sets by Rubin's rules.

    The estimate is the mean of the m estimates, and its covariance is $\bar U + (1 + 1/m) B$: their mean
    covariance, and that between them. Ratios and probabilities are pooled on their working scale. Each
    estimate and contrast has Barnard and Rubin's degrees of freedom.

    Parameters
    ----------
    fits
        The same fit, or function of one, for each data set.
    df : float, optional
        The degrees of freedom that complete data would have. By default those of the fits or, where their
        reference is normal, the observations less the parameters; for Cox's model, the events less those.

    Examples
    --------
    >>> import esteq
    >>> fits = [esteq.ols("y ~ 1", {"y": [1, 2, 4, 7, imputed]}) for imputed in (2, 3, 6)]
    >>> pooled = esteq.pool(fits)
    >>> pooled.params.round(3), pooled.se.round(3), pooled.df.round(1)
    (array([3.533]), array([1.079]), array([2.2]))
    """
    fits = _matched(fits)
    first, count = fits[0], len(fits)
    within = np.mean([_within(fit) for fit in fits], axis=0)
    values = np.array([fit._working.inner for fit in fits])
    between = (1 + 1 / count) * np.atleast_2d(np.cov(values - values[0], rowvar=False))
    labels = " and ".join(dict.fromkeys(fit._variance.label for fit in fits))
    own_df = np.min([_complete_df(fit) for fit in fits], axis=0)
    variance = Pooled(
        within + between,
        f"{labels}, pooled",
        f"{labels}, pooled over {count} imputations by Rubin's rules",
        rests_on=tuple(sorted({mark for fit in fits for mark in fit._variance.rests_on})),
        imputations=count,
        between=between,
        complete_df=own_df if df is None else np.full(len(within), check_df(df)),
        lacking=np.any([fit._unknown for fit in fits], axis=0),
        reason=" ".join(dict.fromkeys(filter(None, (fit._why_unknown for fit in fits)))),
    )
    fixed = np.all([fit._fixed for fit in fits], axis=0) & (between.diagonal() == 0)
    scale = replace(first._working, inner=values.mean(axis=0))
    return first._with(
        scale.natural(scale.inner),
        _contrast=np.diag(~fixed).astype(float),
        _errors=variance,
        _scale=first._scale and scale,
        _drift=_drift(fits, variance.matrix),
        _noise=None,
        _derived_from=None,
        _labels=first.names,
        _notes=(*first._caveats(), *_notes_on_bases(fits)),
        _title=f"Pooled. {first._title}",
    )
