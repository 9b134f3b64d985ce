"""Read a result of linearmodels."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.foreign.model import ForeignModel, not_fitted, unsupported, weighting


def read(result: Any) -> ForeignModel:
    if not hasattr(result, "model"):
        raise not_fitted(result)
    model, kind = result.model, type(result.model).__name__
    if kind not in ("IV2SLS", "_OLS", "IVLIML", "IVGMM"):
        raise unsupported(f"a {kind} of linearmodels")
    exogenous, weights = model.exog.ndarray, model.weights.ndarray
    X, Z = (np.hstack([exogenous, part.ndarray]) for part in (model.endog, model.instruments))
    options: dict[str, Any] = weighting(weights)
    if Z.shape[1] > exogenous.shape[1]:
        options["Z"] = _instruments(result, X, Z, weights)
    return ForeignModel(
        library="linearmodels",
        title=kind.lstrip("_"),
        method="iv" if "Z" in options else "ols",
        y=model.dependent.ndarray[:, 0],
        X=X,
        names=tuple(result.params.index),
        params=result.params.to_numpy(),
        se=result.std_errors.to_numpy(),
        options=options,
        labels=model.dependent.pandas.index,
        used=np.asarray(model.notnull) if model.isnull.any() else None,
    )


def _instruments(result: Any, X: Array, Z: Array, weights: Array) -> Array:
    """Those with which two-stage least squares is this estimator."""
    if hasattr(result, "weight_matrix"):  # GMM
        return Z @ np.asarray(result.weight_matrix) @ (Z.T @ (weights * X))
    if result.kappa == 1:
        return Z
    root = np.sqrt(weights)  # a k-class estimator, such as LIML
    return X - result.kappa * (X - Z @ np.linalg.lstsq(root * Z, root * X)[0])
