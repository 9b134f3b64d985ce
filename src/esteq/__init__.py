"""M-estimation in plain NumPy: exact derivatives and sandwich standard errors."""

from esteq import cov
from esteq.api.fit import fit
from esteq.errors import (
    ConvergenceError,
    CovarianceError,
    EsteqError,
    IdentificationError,
    InputError,
    PsiError,
)
from esteq.models.design import design
from esteq.results.estimate import Estimate
from esteq.results.fit import Fit

__all__ = [
    "ConvergenceError",
    "CovarianceError",
    "EsteqError",
    "Estimate",
    "Fit",
    "IdentificationError",
    "InputError",
    "PsiError",
    "cov",
    "design",
    "fit",
]
