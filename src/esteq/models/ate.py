"""The average effect of a treatment."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from esteq._types import Array
from esteq.cov.options import one_of
from esteq.data.arrays import read_only
from esteq.errors import ConvergenceError, IdentificationError, InputError, listing
from esteq.models.arguments import Shared, model_entry, read
from esteq.models.ate_fit import Arms, AteFit
from esteq.models.columns import dense_design, positive, take
from esteq.models.glm_start import starting_values
from esteq.models.least_squares import MISSES_CONSTANT, constant_column
from esteq.models.sample import Design, Sample
from esteq.solve.root import Root

if TYPE_CHECKING:
    from esteq.equations.families import Family

_METHODS = {
    "aipw": "augmented weighting",
    "ipw": "inverse probability weighting",
    "gformula": "the g-formula",
}
_OVERLAP = (
    "its checks of overlap look at all the propensities. esteq.fit takes equations.aipw, ipw and gformula "
    "on Dask"
)
_CONTRASTS = {"difference": "difference", "ratio": "log_ratio"}  # and the name of each one's parameter


def _psi(*arguments: Any, means: Callable[..., Mapping[str, Array]]) -> dict[str, Array]:
    """The equation of the contrast, then those of the two means and their nuisance models."""
    theta = arguments[-1]
    if "difference" in theta:
        contrast = {"difference": theta["treated"] - theta["control"] - theta["difference"]}
    else:
        contrast = {"log_ratio": theta["treated"] - np.exp(theta["log_ratio"]) * theta["control"]}
    return {**contrast, **means(*arguments)}


@model_entry
def ate(
    y: Any,
    X: Any,
    *,
    treatment: Any = None,
    treated: Any = None,
    propensity: Any = None,
    method: str = "aipw",
    contrast: str = "difference",
    family: str | None = None,
    link: str | None = None,
    normalize: bool = True,
    clip: tuple[float, float] | None = None,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: Any = None,
    **shared: Unpack[Shared],
) -> AteFit:
    """The average effect of a binary treatment, with errors that allow for the fitted nuisance models.

    Parameters
    ----------
    y, X
        The outcome model: a formula and a frame, or an outcome and a matrix of confounders, which gets
        an intercept if it has none.
        A formula that names the treatment is fitted as written; otherwise each arm has its own.
    treatment : column
        0 or 1, or any two values of which `treated` is one.
    propensity : formula or matrix, optional
        The design of the logistic model for the treatment. By default, the outcome model's confounders.
    method : {"aipw", "ipw", "gformula"}
        Weighting needs the propensity model to be right, the g-formula the outcome model, and AIPW either.
    contrast : {"difference", "ratio"}
        A ratio is estimated and tested as its logarithm, `log_ratio`.
    family, link : str, optional
        Of the outcome model: by default logistic for a 0/1 outcome, and linear for any other.
    normalize : bool
        For "ipw": Hájek's weighted means, or with False Horvitz and Thompson's.
    clip : (float, float), optional
        Bounds for the propensity in the weights.
    weights, freq, cluster, cov, subset, nuisance, withhold
        As in `fit`.

    Examples
    --------
    >>> data = {"y": [1, 2, 4, 7, 3, 9, 2, 6] * 2, "a": [0, 0, 1, 1, 0, 1, 0, 1] * 2, "x": [0, 1] * 8}
    >>> round(ate("y ~ a + x", data, treatment="a").effect, 6)
    3.666667
    """
    from esteq import equations

    method, contrast = one_of(method, "method", _METHODS), one_of(contrast, "contrast", _CONTRASTS)
    _check_options(treatment, method, family or link, normalize, clip)
    options = {"weights": weights, "freq": freq, "cluster": cluster, "cov": cov, "why_not_dask": _OVERLAP}
    reader = partial(read, y, X, columns={"treatment": treatment}, binary=True, **options, **shared)
    sample = reader(designs={"propensity": propensity})
    if "propensity" not in sample.designs:
        if _names_treatment(sample):
            sample = reader(designs={"propensity": _confounders(sample)})
        else:
            sample = replace(sample, designs={**sample.designs, "propensity": sample.designs["X"]})
    sample.require_finite()
    if sample.source is None:
        sample = replace(
            sample, designs={role: _with_intercept(d, sample) for role, d in sample.designs.items()}
        )
    a, levels = _arms(sample, treated)
    y, W, counts = sample.y, sample.designs["propensity"], sample.mass

    middle = np.average(y[counts > 0], weights=counts[counts > 0]) or 1.0
    init: dict[str, Any] = {_CONTRASTS[contrast]: 0.0, "treated": middle, "control": middle}
    keywords: dict[str, Any] = {}
    names, data = list(init), [y]
    if method != "gformula":
        init["propensity"], keywords["clip"] = np.zeros(len(W.names)), clip
        names += [f"propensity[{name}]" for name in W.labels or range(len(W.names))]
        data += [a, W.X]
    if method == "ipw":
        keywords["normalize"] = normalize
    else:
        keywords["family"] = kind = _family(sample, family, link)
        matrices, init["outcome"], labels = _outcome_model(sample, a, levels, kind, method == "gformula")
        names += [f"outcome[{label}]" for label in labels]
        data += matrices

    means = partial(getattr(equations, method), **keywords)
    psi = partial(_psi, means=means)
    working = [key for key in ("propensity", "outcome") if key in init]
    declared = tuple(key for key in sample.declared_nuisance if key not in sample.names)  # those are covered
    pose = partial(replace(sample, declared_nuisance=declared).pose, nuisance=working)
    problem = pose(psi, data, init, names)
    try:
        root = problem.solve()
    except (ConvergenceError, IdentificationError):
        if init.pop("log_ratio", None) is not None:
            first, second = pose(means, data, init, names[1:]).solve().params[:2]
            if not first * second > 0:
                raise InputError(
                    f"The means are {first:.4g} and {second:.4g}, so their ratio has no logarithm. "
                    "Use contrast='difference'."
                ) from None
        raise
    _require_overlap(root)
    title = f"Average treatment effect by {_METHODS[method]}"
    return AteFit(root, problem.layout, sample, psi, data, title=title, treatment=a, clip=clip)


def _require_overlap(root: Root) -> None:
    """A coefficient of the propensity may be redundant, but an infinite one is a failure of positivity."""
    in_propensity = np.array([name.startswith("propensity[") for name in root.names])
    for found in root.undetermined:
        if found.infinite and (moved := found.moved & in_propensity).any():
            raise IdentificationError(
                f"The propensity model predicts the treatment perfectly in some rows: there is separation in "
                f"{listing(np.array(root.names)[moved].tolist())}. The arms do not overlap there, so no weighting "
                "can compare them. Drop those rows, merge those levels, or use method='gformula'."
            )


def _check_options(treatment: Any, method: str, family: Any, normalize: bool, clip: Any) -> None:
    if treatment is None or (isinstance(treatment, str) and "~" in treatment):
        raise InputError("ate needs treatment=, the treatment's column. Its model goes in propensity=.")
    for option, unused in {
        "family= or link=": family is not None and method == "ipw",
        "normalize=": not normalize and method != "ipw",
        "clip=": clip is not None and method == "gformula",
    }.items():
        if unused:
            raise InputError(f"method={method!r} has no use for {option}. Leave it out.")


def _with_intercept(design: Design, sample: Sample) -> Design:
    """Confounders that span no constant get one: a nuisance model through the origin biases the effect."""
    if constant_column(design.X):
        return design
    X = dense_design(design.X)
    (rows,) = take(None if sample.counts is None else positive(sample.counts), X)
    rows = rows / np.maximum(abs(rows).max(axis=0), np.finfo(float).tiny)
    if abs(1 - rows @ np.linalg.lstsq(rows, np.ones(len(rows)))[0]).max() < MISSES_CONSTANT:
        return design
    labels = ("Intercept", *(design.labels or map(str, range(X.shape[1]))))
    return replace(design, X=np.column_stack([np.ones(len(X)), X]), labels=labels)


def _names_treatment(sample: Sample) -> bool:
    """Whether the outcome's formula uses the treatment's column."""
    source = sample.source
    return source is not None and source.named.get("treatment") in sample.designs["X"].encoding.variables


def _confounders(sample: Sample) -> str:
    """The outcome's formula, without the outcome and without the treatment in any term."""
    assert sample.source is not None
    name, terms = sample.source.named["treatment"], sample.designs["X"].encoding.coding.terms
    products = (
        ":".join(
            f"`{f.text}`" if f.calls is None else f"{{{f.text}}}" for f in term if name not in f.variables
        )
        for term in terms
    )
    return " + ".join(["~ 1", *filter(None, products)])


def _arms(sample: Sample, treated: Any) -> tuple[Array, Arms]:
    """The treatment as 0 and 1, and the value that stands for each arm."""
    values = sample.columns["treatment"]
    (counted,) = take(None if sample.counts is None else positive(sample.counts), values)
    first = counted == counted[0]
    levels = [counted[0], counted[first.argmin()]]
    if first.all() or not (first | (counted == levels[1])).all():
        found = listing(dict.fromkeys(map(str, counted[:1000].tolist())))
        raise InputError(f"The treatment must take two values, with none missing, but it has {found}.")
    if treated is None and set(levels) == {0, 1}:
        treated = 1
    if treated not in levels:
        choices = listing(np.array(levels).tolist())
        raise InputError(f"The treatment's values are {choices}. Say which is treated, with treated=.")
    arms = Arms(*(levels if levels[0] == treated else levels[::-1]))
    return read_only((values == arms.treated).astype(float)), arms


def _family(sample: Sample, family: str | None, link: str | None) -> Family:
    from esteq.equations.families import family_of

    y = sample.y
    if family is None:
        binary = (y == 0) | (y == 1) | (sample.counts == 0)
        family = "binomial" if binary.all() else "gaussian"
    kind = family_of(family, link)
    sample.require(kind.allows(y), y, sample.outcome, f"{kind.rule} in the {kind.name} family")
    return replace(kind, vetted=True)


def _outcome_model(
    sample: Sample, a: Array, levels: Arms, family: Family, alone: bool
) -> tuple[list[Array], Array, list[str]]:
    """The design as observed, with everyone treated and with no one; a start; and the columns' labels."""
    design: Design = sample.designs["X"]
    X, start = design.X, starting_values(sample, family)
    labels = list(design.labels or map(str, range(X.shape[1])))
    if alone and X.shape[1] <= 1 + _names_treatment(sample) and len(sample.designs["propensity"].names) > 1:
        raise InputError(
            "The g-formula adjusts only for what is in the outcome model. Put the confounders there."
        )
    if sample.source is not None and _names_treatment(sample):
        worlds = (sample.source.changed({sample.source.named["treatment"]: level}) for level in levels)
        return [X, *(world.matrix(design) for world in worlds)], start, labels
    X = dense_design(X)
    for place in np.flatnonzero((X[:100] == a[:100, None]).all(axis=0)):
        if (X[:, place] == a).all():
            raise InputError(
                f"Column {labels[place]!r} of X is the treatment. X must hold the confounders alone; "
                "with a formula, give treatment= as the column's name."
            )
    nothing = np.zeros_like(X)
    X1, X0 = np.hstack([X, nothing]), np.hstack([nothing, X])
    labels = [f"{arm}: {label}" for arm in Arms._fields for label in labels]
    return [np.where(a[:, None] == 1, X1, X0), X1, X0], np.tile(start, 2), labels
