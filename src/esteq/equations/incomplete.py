"""Missing and mismeasured data. NaN marks a value that was not measured."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from scipy.special import expit

from esteq._types import Array
from esteq.equations._domain import zero_or_one
from esteq.equations.families import Family, family_of


def missing_mean(
    y: Array, X: Array, theta: Mapping[str, Array], *, tilt: Callable[[Array], Array] | None = None
) -> dict[str, Array]:
    """The mean of a partly missing y, weighting the rows where it is seen to match all rows on X.

    With s = 1 where y is seen and logit π = Xγ + tilt(y), ψ = (s·(y − μ)/π, X·(s/π − 1)).

    Parameters
    ----------
    theta : dict
        ``"mean"``, and ``"response"`` for γ.
    tilt : callable, optional
        How the log odds of being seen depend on y itself, such as ``lambda y: 0.2 * y``. The data
        cannot tell, so vary it as a sensitivity analysis. Without it, y is missing at random given X.
    """
    seen = ~np.isnan(y)
    y = np.where(seen, y, 0.0)
    log_odds = X @ theta["response"] + (0.0 if tilt is None else tilt(y))
    weight = np.where(seen, 1 + np.exp(-log_odds), 0.0)
    return {"mean": weight * (y - theta["mean"]), "response": X * (weight - 1)[:, None]}


def misclassified(test: Array, truth: Array, X: Array, theta: Mapping[str, Array]) -> dict[str, Array]:
    """Rogan and Gladen's prevalence: the mean of (test + Sp − 1)/(Se + Sp − 1) in the main study.

    Parameters
    ----------
    test : ndarray of shape (n,)
        The imperfect 0/1 measurement, in every row.
    truth : ndarray of shape (n,)
        The true 0/1 value in the rows of the validation study, and NaN in those of the main study.
    X : ndarray of shape (n, p)
        The design of the logistic models for sensitivity and specificity. Ones make them constant.
    theta : dict
        ``"prevalence"``, and the coefficients ``"sensitivity"`` and ``"specificity"``. Start the
        intercepts above zero: a test with Se + Sp = 1 says nothing.
    """
    main, test = np.isnan(truth), zero_or_one(test)
    truth = zero_or_one(np.where(main, 0.0, truth))
    sensitivity, specificity = expit(X @ theta["sensitivity"]), expit(X @ theta["specificity"])
    excess = test - 1 + specificity  # of positive tests, over the false ones
    corrected = excess / (sensitivity + specificity - 1)
    return {
        "prevalence": np.where(main, corrected - theta["prevalence"], 0.0),
        "sensitivity": X * (truth * (test - sensitivity))[:, None],
        "specificity": X * (~main * (truth - 1) * excess)[:, None],
    }


def calibrated(
    y: Array,
    x: Array,
    proxy: Array,
    Z: Array,
    theta: Mapping[str, Array],
    *,
    family: str | Family = "gaussian",
    link: str | None = None,
) -> dict[str, tuple[Array, Array]]:
    """Regression calibration: a `glm` of y on Z and on the prediction of x from Z and a proxy.

    It removes the bias of measurement error in a linear model, and most of it in others.

    Parameters
    ----------
    y, x : ndarray of shape (n,)
        The outcome and the true regressor, each NaN where it was not measured.
    proxy : ndarray of shape (n,)
        The mismeasured regressor, in every row.
    Z : ndarray of shape (n, p)
        The intercept and the regressors that have no error.
    theta : dict
        ``"outcome"`` and ``"calibration"``, each with the coefficient of x or its proxy and then those
        of Z. Start the proxy's at 1.
    """
    beta, gamma = theta["outcome"], theta["calibration"]
    predicted = gamma[0] * proxy + Z @ gamma[1:]
    error = np.where(np.isnan(x), 0.0, x - predicted)
    family = family_of(family, link)
    score = np.where(np.isnan(y), 0.0, family.score(family.checked(y), beta[0] * predicted + Z @ beta[1:]))
    return {
        "outcome": (predicted * score, Z * score[:, None]),
        "calibration": (proxy * error, Z * error[:, None]),
    }
