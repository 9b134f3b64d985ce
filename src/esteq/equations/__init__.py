"""Ready-made ψ, in the form that users write: data first, parameters last, options by keyword.

Pass one to `esteq.fit`, bind its options with `functools.partial`, or call it inside your own ψ.
"""

from esteq.equations.causal import aipw, balance, gformula, ipw, msm, snmm
from esteq.equations.censored import aft, gompertz, pooled_logistic, tobit
from esteq.equations.dose import dose_response, effective_dose
from esteq.equations.incomplete import calibrated, misclassified, missing_mean
from esteq.equations.linear import glm, iv, negative_binomial, ols, quantile, robust
from esteq.equations.outcomes import beta_regression, expectile, multinomial, ordered
from esteq.equations.penalties import lasso, penalty, pspline
from esteq.equations.summaries import (
    correlation,
    mean,
    mean_deviation,
    meta_regression,
    moments,
    percentile,
    ratio,
)

__all__ = [
    "aft",
    "aipw",
    "balance",
    "beta_regression",
    "calibrated",
    "correlation",
    "dose_response",
    "effective_dose",
    "expectile",
    "gformula",
    "glm",
    "gompertz",
    "ipw",
    "iv",
    "lasso",
    "mean",
    "mean_deviation",
    "meta_regression",
    "misclassified",
    "missing_mean",
    "moments",
    "msm",
    "multinomial",
    "negative_binomial",
    "ols",
    "ordered",
    "penalty",
    "percentile",
    "pooled_logistic",
    "pspline",
    "quantile",
    "ratio",
    "robust",
    "snmm",
    "tobit",
]
