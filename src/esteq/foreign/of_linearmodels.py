"""Read a result of linearmodels."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.foreign.model import ForeignModel, not_fitted, unsupported, weighting

_DEPENDENT = ("Clustered", "Driscoll-Kraay", "Autocorrelation Rob. Cov.")  # as panel results name them


def read(result: Any) -> ForeignModel:
    if not hasattr(result, "model"):
        raise not_fitted(result)
    model, kind = result.model, type(result.model).__name__
    if kind == "PanelOLS":
        return _panel(result)
    if kind not in ("IV2SLS", "_OLS", "IVLIML", "IVGMM"):
        raise unsupported(f"a {kind} of linearmodels")
    exogenous, weights = model.exog.ndarray, model.weights.ndarray
    X, Z = (np.hstack([exogenous, part.ndarray]) for part in (model.endog, model.instruments))
    method, options = _method(result, X, Z, weights) if Z.shape[1] > exogenous.shape[1] else ("ols", {})
    return ForeignModel(
        library="linearmodels",
        title=kind.lstrip("_"),
        method=method,
        y=model.dependent.ndarray[:, 0],
        X=X,
        names=tuple(result.params.index),
        params=result.params.to_numpy(),
        se=result.std_errors.to_numpy(),
        options=options | weighting(weights),
        labels=model.dependent.pandas.index,
        used=np.asarray(model.notnull) if model.isnull.any() else None,
        dependence=result.cov_type if result.cov_type in ("clustered", "kernel") else None,
    )


def _panel(result: Any) -> ForeignModel:
    model, index = result.model, result.model.dependent.index
    labels = index.to_frame(index=False)
    absorbed = labels.loc[:, [model.entity_effects, model.time_effects]]
    factors = {str(name): column.astype("category").array for name, column in absorbed.items()}
    try:
        if model.other_effects:
            factors |= {str(name): x.to_numpy() for name, x in model._other_effect_cats.dataframe.items()}
        used = np.array(model.not_null)
        if used.sum() > len(index):  # it has dropped singletons too
            used[used] = ~model._singleton_index
    except AttributeError as error:
        raise unsupported(
            f"a result of this version of linearmodels, whose internals have changed ({error})"
        ) from error
    X = model.exog.dataframe[result.params.index]
    if factors:  # its constant is the mean of the effects
        X = X.loc[:, (X.iloc[0] != X).any()]
    return ForeignModel(
        library="linearmodels",
        title="PanelOLS",
        method="ols",
        y=model.dependent.values2d[:, 0],
        X=X.to_numpy(float),
        names=tuple(X.columns),
        params=result.params[X.columns].to_numpy(),
        se=result.std_errors[X.columns].to_numpy(),
        options=weighting(model.weights.values2d) | ({"absorb": factors} if factors else {}),
        labels=index,
        used=None if used.all() else used,
        frame=labels.set_axis(index),
        dependence=kind if (kind := result._cov_type) in _DEPENDENT else None,
    )


def _method(result: Any, X: Array, Z: Array, weights: Array) -> tuple[str, dict[str, Any]]:
    """`iv`, or else the equations of the instruments with which this estimator is just identified."""
    if hasattr(result, "weight_matrix"):  # GMM
        if Z.shape == X.shape:
            return "iv", {"Z": Z}
        return "linear", {"Z": Z @ np.asarray(result.weight_matrix) @ (Z.T @ (weights * X))}
    if result.kappa == 1:
        return "iv", {"Z": Z}
    if result.kappa == getattr(result, "_liml_kappa", None):
        return "iv", {"Z": Z, "method": "liml"}
    root = np.sqrt(weights)  # another k-class estimator, such as Fuller's
    return "linear", {"Z": X - result.kappa * (X - Z @ np.linalg.lstsq(root * Z, root * X)[0])}
