"""Where the manual says that another tool's default differs, its recipe gives that tool's numbers.

R's answers are stored. Each is from the call beside it, on the frame `d`.
"""

import numpy as np
import pandas as pd
import pytest
from delicatessen import GMMEstimator
from numpy.testing import assert_allclose

import esteq
from esteq.cov import Survey

n = 360
rng = np.random.default_rng(4)
firm, year, region = np.arange(n) // 18, np.arange(n) % 18, rng.integers(15, size=n)
x, z, noise = (
    rng.normal(size=(3, n))
    + rng.normal(size=(3, 20))[:, firm]
    + rng.normal(size=(3, 18))[:, year]
    + rng.normal(size=(3, 15))[:, region]
)
d = pd.DataFrame({"y": x + noise, "x": x, "z": z, "firm": firm})
d = d.assign(half=firm % 2, N=25 + 20 * (firm % 2), w=1 + firm % 3)


def test_the_weights_that_svydesign_takes_from_fpc():
    # svyglm(y ~ x + z, svydesign(~firm, strata = ~half, fpc = ~N, data = d))
    sampled = d.groupby("half").firm.transform("nunique")
    fit = esteq.ols("y ~ x + z", d, weights=d.N / sampled, cov=Survey("half", "firm", "N"))
    assert_allclose(fit.params, [-0.09902596, 0.86931836, 0.18195432], atol=5e-9)
    assert_allclose(fit.se, [0.19286089, 0.07179261, 0.07200858], atol=5e-9)


@pytest.mark.parametrize(("kind", "p", "F"), [("CR1", 0.00937, 98.2), ("CR3", 0.0188, 80.7)])
def test_clubsandwichs_naive_tests(kind, p, F):
    # coef_test(lm(y ~ x + z, d), kind, d$firm, "naive-t"), and Wald_test(..., test = "Naive-F")
    fit = esteq.ols("y ~ x + z", d, cluster="firm", cov=kind)
    assert_allclose([fit.pvalues[2], fit.wald(["x", "z"]).statistic], [p, F], 2e-3)


def test_geepack_with_weights():
    # geeglm(y ~ x + z, data = d, id = firm, weights = w, corstr = "exchangeable"), which stops at a change of 1e-4
    options = {"cluster": "firm", "weights": "w", "correlation": "exchangeable", "cov": "CR0"}
    fit = esteq.gee("y ~ x + z", d, alpha=0.1869404, **options)
    assert_allclose(fit.params, [-0.09772007, 0.93856883, 0.15168020], atol=1e-6)
    assert_allclose(fit.se, [0.21353190, 0.05560349, 0.05363765], atol=1e-6)


@pytest.mark.filterwarnings("ignore::scipy.optimize.OptimizeWarning")
def test_delicatessens_gmm():
    y, X = d.y.to_numpy(), np.column_stack([x**0, x, z])
    Z = np.column_stack([X, x**2, x * z])
    theirs = GMMEstimator(lambda theta: Z.T * (y - X @ np.array(theta)), [0.0, 0, 0])
    theirs.estimate()
    fit = esteq.gmm(esteq.equations.iv, y, X, Z, init=np.zeros(3), steps="iterated")
    assert_allclose(fit.params, theirs.theta, atol=1e-5)
    unweighted = Z * (y - X @ theirs.theta)[:, None] @ np.linalg.pinv(Z.T @ X).T
    assert_allclose(theirs.variance, unweighted.T @ unweighted, 1e-4)


def test_fay_and_graubard_by_row():
    """For a mean, each row's leverage is 1/n."""
    fit = esteq.fit(lambda y, mean: y - mean, d.y, init=0, cluster=np.arange(n), cov="FG")
    assert_allclose(fit.se, d.y.std() / np.sqrt(n))
