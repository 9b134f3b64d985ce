"""Read a linear model of scikit-learn, which keeps no data, with the data that it was fitted to."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import as_numbers, as_vector, from_library, is_sparse
from esteq.data.rows import shared_index
from esteq.errors import InputError, listing
from esteq.foreign.model import ForeignModel, not_fitted, unsupported, weighting
from esteq.models.inputs.from_arrays import as_matrix

_GLMS = {"PoissonRegressor": "poisson", "GammaRegressor": "gamma"}
_READABLE = ("LinearRegression", "Ridge", "RidgeCV", "LogisticRegression", *_GLMS)


def read(model: Any, X: Any, y: Any, weights: Any) -> ForeignModel:
    kind = type(model).__name__
    if kind not in _READABLE:
        raise unsupported(f"a {kind} of scikit-learn, only {listing(_READABLE)}")
    if not hasattr(model, "coef_"):
        raise not_fitted(model)
    if X is None or y is None:
        raise InputError(
            "A model of scikit-learn keeps no data. Pass those that it was fitted to: sandwich(model, X=X, y=y), "
            "with weights= for its sample_weight."
        )
    if np.size(model.coef_) != model.n_features_in_ or getattr(model, "positive", False):
        raise unsupported(f"a {kind} of several outcomes or classes, or with positive=True")
    labels = shared_index({"X": X, "y": y, "weights": weights})
    design, names, params = _design(model, X)
    weights = np.ones(design.shape[0]) if weights is None else as_numbers(weights, "weights")
    if kind == "LogisticRegression":
        y, weights = _classes(model, as_vector(y, "y"), weights)
    family, penalties = _objective(model, kind, weights.sum(), len(params))
    method = "ols" if family["family"] == "gaussian" else "glm"
    options: dict[str, Any] = weighting(weights)
    if penalties.any():
        method, options = "penalised", options | family | {"shares": penalties / weights.sum()}
    elif method == "glm":
        options |= family
    return ForeignModel(
        "scikit-learn", kind, method, as_numbers(y, "y"), design, names, params, None, options, labels,
        frame=X if from_library(X) is not None else None,
    )  # fmt: skip


def _design(model: Any, X: Any) -> tuple[Any, tuple[str, ...], Array]:
    """The design with any intercept first, its names, and the coefficients."""
    names, frame = getattr(model, "feature_names_in_", None), from_library(X)
    if names is not None and frame is not None:
        if missing := [name for name in names if name not in frame.columns]:
            raise InputError(f"X lacks {listing(missing)}, which the model was fitted to.")
        X = frame.select(list(names)).to_native()
    X, params = as_matrix(X, "X").X, np.ravel(model.coef_).astype(float)
    if X.shape[1] != len(params):
        raise InputError(f"X has {X.shape[1]} columns, and the model was fitted to {len(params)}.")
    names = tuple(f"x{place}" for place in range(len(params))) if names is None else tuple(names)
    if not model.fit_intercept:
        return X, names, params
    if is_sparse(X):
        from scipy import sparse

        X = sparse.hstack([sparse.csr_array(np.ones((X.shape[0], 1))), X], format="csr")
    else:
        X = np.column_stack([np.ones(len(X)), X])
    return X, ("Intercept", *names), np.append(model.intercept_, params)


def _classes(model: Any, y: Array, weights: Array) -> tuple[Array, Array]:
    """The outcome as 1 for the second class, and the weights times those of the classes."""
    if not np.isin(y, model.classes_).all():
        raise InputError(
            f"y holds values other than the model's classes, {listing(model.classes_.tolist())}."
        )
    if model.class_weight == "balanced":
        raise unsupported("class_weight='balanced', whose weights are estimates that need equations too")
    for label, weight in (model.class_weight or {}).items():
        weights = weights * np.where(y == label, weight, 1)
    return 1.0 * (y == model.classes_[1]), weights


def _objective(model: Any, kind: str, total_weight: float, count: int) -> tuple[dict[str, str], Array]:
    """The family, and each coefficient's λ when the weighted sum of the scores equals λβ."""
    intercept = 0.0
    if kind == "LogisticRegression":
        family, penalty = {"family": "binomial"}, _logistic_penalty(model)
        if model.solver == "liblinear":  # it penalises the coefficient of a constant column
            intercept = penalty / model.intercept_scaling**2
    elif kind in _GLMS:
        family, penalty = {"family": _GLMS[kind], "link": "log"}, model.alpha * total_weight
    else:
        family, penalty = {"family": "gaussian"}, getattr(model, "alpha_", getattr(model, "alpha", 0))
    penalties = np.full(count, penalty, float)
    if model.fit_intercept:
        penalties[0] = intercept
    return family, penalties


def _logistic_penalty(model: Any) -> float:
    """From version 1.8, `C` and `l1_ratio` say what `penalty` said."""
    penalty = getattr(model, "penalty", "deprecated")
    if penalty is None or np.inf == model.C:
        return 0.0
    if penalty == "l1" or (penalty != "l2" and model.l1_ratio):
        raise InputError(
            "A lasso or elastic-net estimate is not normal near zero, so a sandwich interval would be false. "
            "Fit with a ridge penalty, or with none."
        )
    return 1 / model.C
