"""Each of delicatessen's own equations, unchanged, takes an exact route and has the right derivative."""

import delicatessen.estimating_equations as ee
import numpy as np
import pytest
from checks import slopes
from delicatessen.utilities import inverse_logit
from numpy.testing import assert_allclose

from esteq.api.problem import pose
from esteq.system.build import fallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

n, rng = 60, np.random.default_rng(1)
X = np.column_stack([np.ones(n), rng.normal(size=n)])
y, a, z, r = rng.gamma(3, size=n), *rng.integers(2, size=(3, n))
XA, X1, X0 = (np.c_[X, arm] for arm in (a, np.ones(n), np.zeros(n)))
share, counts = rng.uniform(0.1, 0.9, n), rng.integers(1, 5, n)
linear = {"X": X, "y": y, "model": "linear"}
ARGUMENTS = {
    "mean": (1, {"y": y}),
    "mean_variance": (2, {"y": y}),
    "mean_robust": (1, {"y": y, "k": 3.0, "loss": "hampel", "lower": 1.0, "upper": 2.0}),
    "mean_geometric": (1, {"y": y}),
    "percentile": (1, {"y": y, "q": 0.3}),
    "positive_mean_deviation": (2, {"y": y}),
    "meta_random": (2, {"point_est": y, "var_est": share}),
    "meta_regression": (3, {"point_est": y, "var_est": share, "X": X}),
    "regression": (2, {"X": X, "y": a, "model": "logistic", "weights": share, "offset": share}),
    "glm": (3, {"X": X, "y": counts, "distribution": "nb", "link": "log"}),
    "glm probit": (2, {"X": X, "y": a, "distribution": "binomial", "link": "probit"}),
    "glm gamma": (3, {"X": X, "y": y, "distribution": "gamma", "link": "log"}),
    "mlogit": (4, {"X": X, "y": np.eye(3)[counts % 3]}),
    "beta_regression": (3, {"X": X, "y": share}),
    "tobit": (3, {"X": X, "y": np.clip(y, 1, 4), "lower": 1, "upper": 4}),
    "robust_regression": (2, {**linear, "k": 2.0, "loss": "tukey"}),
    "expectile_regression": (2, {**linear, "tau": 0.3}),
    "cbps": (2, {"X": X, "y": a}),
    **{f"{kind}_regression": (2, {**linear, "penalty": [0.0, 2.0]}) for kind in ("ridge", "lasso", "dlasso")},
    "elasticnet_regression": (2, {**linear, "penalty": 2.0, "ratio": 0.5}),
    "bridge_regression": (2, {**linear, "penalty": 2.0, "gamma": 2.5}),
    "additive_regression": (4, {**linear, "specifications": [None, {"knots": [-1, 0, 1], "penalty": 1}]}),
    "survival_model": (2, {"t": y, "delta": a, "distribution": "weibull"}),
    "aft": (3, {"X": X, "t": y, "delta": a, "distribution": "log-logistic"}),
    "plogit": (5, {"X": X[:, 1:], "t": counts, "delta": a}),
    "emax": (3, {"dose": counts - 1, "response": y}),
    "emax_ed": (1, {"dose": y, "delta": 0.9, "ed50": 2.0}),
    "loglogistic": (4, {"dose": counts - 1, "response": y}),
    "loglogistic_ed": (
        1,
        {"dose": y, "delta": 0.5, "lower": 0.0, "upper": 1.0, "ed50": 2.0, "steepness": 2.0},
    ),
    "rogan_gladen": (4, {"y": np.where(r, np.nan, a), "y_star": z, "r": r}),
    "rogan_gladen_extended": (5, {"y": np.where(r, np.nan, a), "y_star": z, "r": r, "X": X}),
    "regression_calibration": (3, {"beta": 0.5, "a": np.where(r, np.nan, a), "a_star": z, "r": r}),
    "gformula": (6, {"y": y, "X": XA, "X1": X1, "X0": X0}),
    "ipw": (5, {"y": y, "A": a, "W": X, "truncate": (0.4, 0.7)}),
    "ipw_cbps": (5, {"y": y, "A": a, "W": X}),
    "ipw_msm": (4, {"y": y, "A": a, "W": X, "V": XA[:, ::2], "distribution": "poisson", "link": "log"}),
    "aipw": (8, {"y": z, "A": a, "W": X, "X": XA, "X1": X1, "X0": X0}),
    "iv_causal": (2, {"y": y, "A": a, "Z": z}),
    "2sls": (6, {"y": y, "A": a, "Z": z[:, None], "W": X}),
    "gestimation_snmm": (6, {"y": y, "A": a, "W": X, "V": X, "X": X}),
    "gestimation_snmm_iv": (4, {"y": y, "Z": z, "A": a, "W": X, "V": X}),
    "mean_sensitivity_analysis": (
        3,
        {"y": y, "delta": r, "X": X, "q_eval": y / 9, "H_function": inverse_logit},
    ),
}


def test_every_equation_is_listed():
    assert {name[3:] for name in dir(ee) if name.startswith("ee_")} <= ARGUMENTS.keys()


@pytest.mark.parametrize("closure", [True, False], ids=["closure", "arguments"])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_equation(name, closure):
    (p, given), equation = ARGUMENTS[name], getattr(ee, "ee_" + name.split()[0])
    at = np.linspace(0.4, 0.7, p)
    columns = {} if closure else {key: x for key, x in given.items() if isinstance(x, np.ndarray)}

    def psi(*arguments):
        return equation(arguments[-1], **given | dict(zip(columns, arguments, strict=False)))

    system = pose(psi, list(columns.values()), at).system
    mixes = name == "meta_regression" or (name == "plogit" and not closure)
    assert system.route.name == "factored" or (mixes and system.route.name == "general"), system.route.reason
    assert fallback(system.route, at) is None
    expected = slopes(lambda beta: np.reshape(equation(beta, **given), (p, n)).sum(axis=1), at, 1e-5)
    assert_allclose(system.jacobian(at), expected, rtol=1e-6, atol=1e-7)
