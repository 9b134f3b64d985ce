"""M-estimation in plain NumPy: exact derivatives and sandwich standard errors."""

import importlib
from typing import TYPE_CHECKING, Any

from esteq import cov
from esteq.api.fit import fit
from esteq.api.optimise import minimize, mle, score
from esteq.api.rowwise import rowwise
from esteq.combine.stack import stack
from esteq.data.effects import Effects
from esteq.errors import (
    ConvergenceError,
    CovarianceError,
    EsteqError,
    IdentificationError,
    InputError,
    PsiError,
)
from esteq.foreign.entry import sandwich
from esteq.gmm.entry import gmm
from esteq.models.design import design
from esteq.models.nonlinear.nls import nls
from esteq.models.regression.gee import gee
from esteq.models.regression.glm import glm
from esteq.models.regression.iv import iv
from esteq.models.regression.ols import ols
from esteq.models.regression.quantile import quantile
from esteq.models.regression.robust import robust
from esteq.models.survival.cox import cox
from esteq.models.survival.kaplan_meier import survival
from esteq.models.total import total
from esteq.models.treatment.ate import ate
from esteq.results.estimate import Estimate
from esteq.results.fit import Fit
from esteq.results.hypotheses.test import Test
from esteq.results.kinds.pool import pool
from esteq.results.tables.table import table
from esteq.simulation.run import simulate
from esteq.simulation.summary import Simulation

if TYPE_CHECKING:
    from esteq import equations
    from esteq.derive import derive as derive

__all__ = [
    "ConvergenceError",
    "CovarianceError",
    "Effects",
    "EsteqError",
    "Estimate",
    "Fit",
    "IdentificationError",
    "InputError",
    "PsiError",
    "Simulation",
    "Test",
    "ate",
    "cov",
    "cox",
    "design",
    "equations",
    "fit",
    "gee",
    "glm",
    "gmm",
    "iv",
    "minimize",
    "mle",
    "nls",
    "ols",
    "pool",
    "quantile",
    "robust",
    "rowwise",
    "sandwich",
    "score",
    "simulate",
    "stack",
    "survival",
    "table",
    "total",
]


def __getattr__(name: str) -> Any:
    if name == "derive":  # it needs SymPy, which is optional and slow to load
        return importlib.import_module("esteq.derive")
    if name == "equations":  # it loads scipy.special
        return importlib.import_module("esteq.equations")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("esteq")
    raise AttributeError(f"module 'esteq' has no attribute {name!r}")
