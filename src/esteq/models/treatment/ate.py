"""The average effect of a treatment."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from esteq.cov.options import folded, one_of
from esteq.errors import InputError, listing
from esteq.models.inputs.arguments import Shared, model_entry, read
from esteq.models.inputs.grouping import Grouping
from esteq.models.inputs.keyword_columns import roles_for
from esteq.models.inputs.sample import Form, Sample
from esteq.models.treatment import learners, working
from esteq.models.treatment.result import AteFit
from esteq.models.treatment.solving import solved
from esteq.models.treatment.study import Study, arms_of

if TYPE_CHECKING:
    from esteq.equations.families import Family

_METHODS = {
    "aipw": "augmented weighting",
    "ipw": "inverse probability weighting",
    "gformula": "the g-formula",
}
_ESTIMANDS = {
    "ate": "",
    "att": " on the treated",
    "atc": " on the controls",
    "overlap": " in the overlap population",
}
_CONTRASTS = {"difference": "difference", "ratio": "log_ratio", "odds_ratio": "log_odds_ratio"}
_NOT_ON_DASK = (
    "its checks of overlap look at all the propensities. esteq.fit takes equations.aipw, ipw and gformula "
    "on Dask"
)


@model_entry
def ate(
    y: Any,
    X: Any,
    *,
    treatment: Any = None,
    treated: Any = None,
    control: Any = None,
    estimand: str = "ate",
    contrast: str = "difference",
    by: Any = None,
    method: str = "aipw",
    propensity: Any = None,
    known_propensity: Any = None,
    strata: Any = None,
    censoring: Any = None,
    family: str | None = None,
    link: str | None = None,
    normalize: bool = True,
    clip: tuple[float, float] | None = None,
    outcome_model: Any = None,
    propensity_model: Any = None,
    folds: Any = 5,
    seed: int = 0,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: Any = None,
    **shared: Unpack[Shared],
) -> AteFit:
    """The average effect of a treatment, with errors that allow for the fitted working models.

    Parameters
    ----------
    y, X
        The outcome model: a formula and a frame, or an outcome and a matrix of confounders, which gets
        an intercept if it has none.
        A formula that names the treatment is fitted as written; otherwise each arm has its own.
    treatment : column
        0 or 1; any two values, of which `treated` or `control` is one; or up to 20, each of which is compared
        with `control`, by default the first in order.
    estimand : {"ate", "att", "atc", "overlap"}
        The population: everyone, the `treated` arm, the controls, or those who could have been in any arm.
    contrast : {"difference", "ratio", "odds_ratio"}
        A ratio is estimated and tested as its logarithm, `log_ratio` or `log_odds_ratio`.
    by : column, or names of columns, optional
        Groups, each of which gets its own effect and its own parametric working models.
    method : {"aipw", "ipw", "gformula"}
        Weighting needs the propensity model to be right, the g-formula the outcome model, and AIPW either.
    propensity : formula or matrix, optional
        The design of the logistic model for the treatment. By default, the outcome model's confounders.
    known_propensity : number, column or dict, optional
        The probability of treatment in a trial, in place of a model; with more arms, a dict of each one's.
    strata : column, or names of columns, optional
        The strata of a stratified randomisation. Each one's observed shares are then its propensities.
    censoring : formula or matrix, optional
        The design of a logistic model for whether the outcome is observed. Rows without one are then kept.
    family, link : str, optional
        Of the outcome model: by default logistic for a 0/1 outcome, and linear for any other.
    normalize : bool
        For "ipw": Hájek's weighted means, or with False Horvitz and Thompson's.
    clip : (float, float), optional
        Bounds for the propensity in the weights.
    outcome_model, propensity_model : scikit-learn estimators, optional
        Learners for "aipw". With either, every working model is cross-fitted.
    folds, seed
        For learners: the number of folds, which keep clusters whole, or a label for each row; and their seed.
    weights, freq, cluster, cov, subset, nuisance, withhold
        As in `fit`.

    Examples
    --------
    >>> data = {"y": [1, 2, 4, 7, 3, 9, 2, 6] * 2, "a": [0, 0, 1, 1, 0, 1, 0, 1] * 2, "x": [0, 1] * 8}
    >>> round(ate("y ~ a + x", data, treatment="a").effect, 6)
    3.666667
    """
    from esteq.models.treatment.equations import Effect

    method, estimand = one_of(method, "method", _METHODS), one_of(estimand, "estimand", _ESTIMANDS)
    key = _CONTRASTS[one_of(contrast, "contrast", _CONTRASTS)]
    if isinstance(propensity, Real | Mapping):
        propensity, known_propensity = None, propensity
    if hasattr(propensity, "fit") and propensity_model is None:
        propensity, propensity_model = None, propensity
    learns = outcome_model is not None or propensity_model is not None
    _check_options(treatment, method, learns, clip, {
        "family= or link=": (family or link) and (method == "ipw" or learns),
        "normalize=": not normalize and method != "ipw",
        "clip=": clip is not None and method == "gformula",
        "strata= or known_propensity=": method == "gformula" and not (strata is None and known_propensity is None),
    })  # fmt: skip
    modelled = propensity if propensity_model is None else propensity_model
    if sum(source is not None for source in (modelled, known_propensity, strata)) > 1:
        raise InputError(
            "A model for the propensity, known_propensity= and strata= each decide it. Give one."
        )

    columns = {
        "treatment": treatment,
        **roles_for("strata", strata, "stratum", formula=isinstance(y, str)),
        "known_propensity": None if isinstance(known_propensity, Mapping) else known_propensity,
        "folds": None if isinstance(folds, Real) or not learns else folds,
        **roles_for("by", by, "group", formula=isinstance(y, str)),
    }
    options = {"weights": weights, "freq": freq, "cluster": cluster, "cov": cov, "why_not_dask": _NOT_ON_DASK}
    form = Form(binary=True, may_lack_outcome=censoring is not None)
    reader = partial(read, y, X, form, columns=columns, **options, **shared)
    study = _study(reader, propensity, censoring, treated, control)
    if estimand == "att" and treated is None and len(study.arms.values) > 2:
        raise InputError(
            f"Say which of the arms {listing(study.arms.values)} is the population, with treated=."
        )

    models, fold_of, kind = working.Working(), None, None
    if known_propensity is not None:
        models.data["e"] = working.known_propensities(study, known_propensity)
    elif strata is not None or not (learns or (method == "gformula" and estimand != "overlap")):
        working.add_propensity(models, study)
    if learns:
        fold_of = learners.folds_of(study, folds, seed)
        _cross_fit(models, learners.CrossFitting(study, fold_of, seed), outcome_model, propensity_model)
    else:
        if study.observed is not None and method != "gformula":
            working.add_censoring(models, study)
        if method != "ipw":
            working.add_outcome(models, study, kind := _family(study, family, link, method == "gformula"))

    data = {"y": study.sample.y, **study.indicators(), **models.data}
    is_learnt = learns and "W" not in data and known_propensity is None
    psi = Effect(tuple(data), method, estimand, key, kind, normalize, clip, cross_fitted=is_learnt)
    root, layout, psi, data = solved(study, psi, data, models)
    title = f"Average treatment effect{_ESTIMANDS[estimand]} by {_METHODS[method]}{', cross-fitted' if learns else ''}"
    return AteFit(root, layout, study, psi, list(data.values()), title=title, folds=fold_of)


def _check_options(treatment: Any, method: str, learns: bool, clip: Any, unused: Mapping[str, Any]) -> None:
    if treatment is None or (isinstance(treatment, str) and "~" in treatment):
        raise InputError("ate needs treatment=, the treatment's column. Its model goes in propensity=.")
    if learns and method != "aipw":
        raise InputError(
            f"Learners need method='aipw'. With {method!r}, their errors would pass into the effect."
        )
    if clip is not None and (np.shape(clip) != (2,) or not 0 <= clip[0] < clip[1] <= 1):
        raise InputError(f"clip must be two probabilities in order, such as (0.01, 0.99); got {clip!r}.")
    for option, is_unused in unused.items():
        if is_unused:
            raise InputError(
                f"{'A learner' if learns else f'method={method!r}'} has no use for {option}. Leave it out."
            )


def _study(
    reader: Callable[..., Sample], propensity: Any, censoring: Any, treated: Any, control: Any
) -> Study:
    designs = {"propensity": propensity}
    if censoring is not None:
        if isinstance(censoring, str) and censoring.rpartition("~")[0].strip():
            raise InputError(
                "censoring= has no left side, as in '~ a + x'. A missing outcome marks a censored row."
            )
        designs["censoring"] = censoring
    sample = reader(designs=designs)
    if "propensity" not in sample.designs:
        if working.names_treatment(sample):
            sample = reader(designs=designs | {"propensity": _confounders(sample)})
        else:
            sample = replace(sample, designs={**sample.designs, "propensity": sample.designs["X"]})
    elif isinstance(propensity, str) and any(
        sample.outcome in factor.variables and not factor.looks_along_rows
        for factor in sample.designs["propensity"].encoding.factors
    ):
        raise InputError(
            f"propensity= uses the outcome, {sample.outcome}, which would adjust the effect away. "
            "Give it only what was known before the treatment."
        )
    sample.require_finite()
    if sample.source is None:
        sample = replace(
            sample, designs={role: working.with_intercept(d, sample) for role, d in sample.designs.items()}
        )
    observed = None
    if censoring is not None:
        seen = ~np.isnan(sample.y)
        if seen[sample.mass > 0].all():
            raise InputError(
                "censoring= models the rows whose outcome is missing, and there are none. Set those to NaN."
            )
        # The others get an outcome that was seen, which counts for nothing.
        sample, observed = sample.with_design(y=np.where(seen, sample.y, sample.y[seen.argmax()])), seen * 1.0
    return Study(
        sample, arms_of(sample, treated, control), Grouping.of(sample, sample.labels("by")), observed
    )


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


def _is_binary(sample: Sample) -> bool:
    return bool(((sample.y == 0) | (sample.y == 1) | (sample.mass == 0)).all())


def _family(study: Study, family: str | None, link: str | None, alone: bool) -> Family:
    from esteq.equations.families import family_of

    sample = study.sample
    adjusts = not working.names_treatment(sample) or len(sample.designs["X"].encoding.variables) > 1
    if alone and not (sample.X.shape[1] > 1 and adjusts) and len(sample.designs["propensity"].names) > 1:
        raise InputError(
            "The g-formula adjusts only for what is in the outcome model. Put the confounders there."
        )
    if isinstance(family, str) and folded(family) in ("negativebinomial", "tweedie"):
        raise InputError(
            f"ate has no {family} family. Use family='poisson', whose errors hold at any dispersion."
        )
    kind = family_of(family or ("binomial" if _is_binary(sample) else "gaussian"), link)
    sample.require(kind.allows(sample.y), sample.y, sample.outcome, f"{kind.rule} in the {kind.name} family")
    return replace(kind, vetted=True)


def _cross_fit(
    models: working.Working, fitting: learners.CrossFitting, outcome: Any, propensity: Any
) -> None:
    study = fitting.study
    propensity = learners.plain_learner(classifies=True) if propensity is None else propensity
    outcome = learners.plain_learner(classifies=_is_binary(study.sample)) if outcome is None else outcome
    if not models.data:
        models.data["e"] = fitting.propensities(propensity)
    if study.observed is not None:
        models.data["seen"] = fitting.chance_of_an_outcome(propensity)
    models.data["m"] = fitting.outcomes(outcome)
