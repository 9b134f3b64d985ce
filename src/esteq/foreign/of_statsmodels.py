"""Read a result of statsmodels."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq.data.arrays import library
from esteq.foreign.model import ForeignModel, not_fitted, unsupported, weighting

_FAMILIES = {
    "Gaussian": "gaussian",
    "Binomial": "binomial",
    "Poisson": "poisson",
    "Gamma": "gamma",
    "InverseGaussian": "inverse_gaussian",
    "Tweedie": "tweedie",
    "NegativeBinomial": "negative_binomial",
}
_LINKS = {"logit": "logit", "probit": "probit", "cloglog": "cloglog", "cauchy": "cauchit", "log": "log"}
_POWER_LINKS = {1: "identity", 0.5: "sqrt", -1: "inverse", -2: "inverse_squared"}
_DISCRETE = {"Logit": ("binomial", "logit"), "Probit": ("binomial", "probit"), "Poisson": ("poisson", "log")}
_COUNT_DECIMALS = 6  # enough for any fractional count, and far above the rounding of a billion trials


def read(result: Any) -> ForeignModel:
    if not hasattr(result, "model"):
        raise not_fitted(result)
    model, kind = result.model, type(result.model).__name__
    if getattr(model, "endog", None) is None:
        raise unsupported("a result whose data have been removed")
    method, options = _method(model, kind)
    if not hasattr(result, "bse") or hasattr(result, "trimmed") or hasattr(result, "constraints"):
        raise unsupported(f"a {kind} that was fitted with a penalty or under constraints")
    y, X, names = model.endog, model.exog, list(model.exog_names)
    if np.ndim(y) > 1:
        raise unsupported(f"a {kind} of several outcomes")
    if method == "linear":
        y, X = model.wendog, model.wexog
    levels = _level_columns(model)
    if kind == "MNLogit":
        categories = list(model._ynames_map.values())[1:]
        names = [f"{category}: {name}" for category in categories for name in names]
        levels = [f"{category}: {name}" for category in categories for name in levels]
    dropped = getattr(model.data, "missing_row_idx", [])
    used = np.ones(len(y) + len(dropped), bool)
    used[dropped] = False
    cov_type = getattr(result, "cov_type", "")
    return ForeignModel(
        library="statsmodels",
        title=kind,
        method=method,
        y=y if "trials" not in options else _successes(y, options["trials"]),
        X=X,
        names=tuple(names),
        params=np.ravel(result.params, order="F"),
        se=np.ravel(result.bse, order="F"),
        options=options,
        labels=model.data.row_labels,
        used=None if used.all() else used,
        frame=getattr(model.data, "frame", None),
        dependence=cov_type if cov_type.lower().startswith(("cluster", "hac", "nw-")) else None,
        nuisance=tuple(levels),
    )


def _level_columns(model: Any) -> list[str]:
    """The columns that are nuisances unasked, by the rule for esteq's own formulas."""
    terms = _terms(model.data)
    if not terms:
        return []
    absorbed = {numeric for numeric, is_categorical, _ in terms if is_categorical}
    X, places = model.exog, np.arange(model.exog.shape[1])
    chosen = np.zeros(len(places), bool)
    for numeric, _, columns in terms:
        chosen[columns] = numeric in absorbed
    for numeric, is_categorical, columns in terms:
        if is_categorical and not numeric and not chosen.all():
            # A random mixture of the term's columns has one value in each of its cells.
            mixture = (X[:, columns] * np.random.default_rng(0).normal(size=len(places))[columns]).sum(axis=1)
            _, first, cells = np.unique(mixture, return_index=True, return_inverse=True)
            others = X[:, ~chosen]
            chosen[~chosen] = (others == others[first[cells]]).all(axis=0)
    return [model.exog_names[place] for place in places[chosen]]


def _terms(data: Any) -> list[tuple[frozenset[Any], bool, slice]]:
    """For each term of a formula, its numeric factors, whether it has others, and its columns."""
    spec = getattr(data, "model_spec", None) or getattr(data, "design_info", None)
    if spec is None or len(spec.column_names) != data.exog.shape[1]:
        return []
    if library(spec) == "patsy":
        kinds = {factor: info.type for factor, info in spec.factor_infos.items()}
    else:
        kinds = {
            factor: spec.encoder_state[factor.expr][0].value
            for factor in spec.factors
            if factor.expr in spec.encoder_state
        }
    return [
        (
            frozenset(factor for factor in term.factors if kinds.get(factor) == "numerical"),
            any(kinds.get(factor) == "categorical" for factor in term.factors),
            columns,
        )
        for term, columns in spec.term_slices.items()
    ]


def _method(model: Any, kind: str) -> tuple[str, dict[str, Any]]:
    """By the exact class, as a subclass such as GEE solves other equations."""
    if kind == "GLS" and np.ndim(model.sigma) == 2:  # its rows are whitened
        return "linear", {"Z": model.wexog}
    if kind == "GLS":
        return "ols", weighting(None if model.sigma is None else 1 / model.sigma)
    if kind in ("OLS", "WLS"):
        return "ols", weighting(getattr(model, "weights", None)) | _offset(model)
    if kind == "GLM":
        return "glm", _family(model.family) | _glm_weights(model) | _offset(model)
    if kind in _DISCRETE:
        family, link = _DISCRETE[kind]
        return "glm", {"family": family, "link": link} | _offset(model)
    if kind == "NegativeBinomial" and model.loglike_method == "geometric":
        return "glm", {"family": "negative_binomial", "theta": 1.0} | _offset(model)
    if kind == "NegativeBinomial":
        return "negative_binomial", {"power": {"nb1": 1, "nb2": 2}[model.loglike_method]} | _offset(model)
    if kind == "NegativeBinomialP":
        return "negative_binomial", {"power": model.parameterization} | _offset(model)
    if kind == "MNLogit":
        return "multinomial", {}
    raise unsupported(f"a {kind} of statsmodels")


def _offset(model: Any) -> dict[str, Any]:
    """statsmodels keeps the logarithm of an exposure."""
    parts = [part for name in ("offset", "exposure") if (part := getattr(model, name, None)) is not None]
    return {"offset": sum(parts, np.zeros(len(model.endog)))} if parts else {}


def _family(family: Any) -> dict[str, Any]:
    kind, link = type(family).__name__, type(family.link).__name__
    power = getattr(family.link, "power", None)
    ours = _LINKS.get(link.lower()) if power is None else _POWER_LINKS.get(power)
    if kind not in _FAMILIES or ours is None:
        raise unsupported(f"a GLM of the {kind} family with the {link} link")
    options: dict[str, Any] = {"family": _FAMILIES[kind], "link": ours}
    if kind == "Tweedie":
        options["power"] = family.var_power
    if kind == "NegativeBinomial":
        options["theta"] = 1 / family.alpha
    return options


def _glm_weights(model: Any) -> dict[str, Any]:
    """Fractional `freq_weights` can only be sampling weights."""
    options = weighting(model.freq_weights, repeats=True)
    options |= weighting(model.var_weights * options.pop("weights", 1))
    return options if (model.n_trials == 1).all() else options | {"trials": model.n_trials}


def _successes(proportions: Any, trials: Any) -> Any:
    """The counts that statsmodels divided by their trials, without the rounding of that division."""
    return np.round(proportions * trials, _COUNT_DECIMALS)
