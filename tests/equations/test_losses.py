"""The robust losses and Gompertz's model, against delicatessen."""

from functools import partial

import numpy as np
import pytest
from delicatessen import MEstimator
from delicatessen.estimating_equations import ee_robust_regression, ee_survival_model
from numpy.testing import assert_allclose
from scipy import stats

import esteq
from esteq import equations
from esteq.equations.losses import LOSSES

rng = np.random.default_rng(0)
X = np.column_stack([np.ones(300), rng.normal(size=300)])
y = X @ [1, 2] + rng.standard_t(3, 300)


def peer(psi, init):
    theirs = MEstimator(lambda theta: psi(theta), list(init))
    theirs.estimate(deriv_method="capprox", dx=1e-6)
    return theirs.theta, np.sqrt(np.diag(theirs.variance))


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_matches_delicatessen(loss):
    k, name = LOSSES[loss].k, {"bisquare": "tukey", "andrews": "andrew"}.get(loss, loss)
    theirs = partial(ee_robust_regression, X=X, y=y, model="linear", loss=name, k=k, lower=k / 4, upper=k / 2)
    fit = esteq.fit(partial(equations.robust, loss=loss, scale=1), y, X, init=[1, 2])
    assert_allclose([fit.params, fit.se], peer(theirs, [1.0, 2]), 1e-5)


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_loss_is_95_percent_efficient_and_has_its_slope(loss):
    u = np.linspace(-9, 9, 180_000)
    density, score = stats.norm.pdf(u) * (u[1] - u[0]), loss.k * loss.score(u / loss.k)
    assert_allclose((density @ (u * score)) ** 2 / (density @ score**2), 0.95, atol=5e-4)
    assert_allclose(np.cumsum(loss.slope(u / loss.k)) * (u[1] - u[0]), score - score[0], atol=1e-3)


@pytest.mark.parametrize("unit", [1, 365])
def test_gompertz_matches_delicatessen(unit):
    time = np.minimum(stats.gompertz(0.01, scale=10).rvs(400, random_state=0), 50)
    event = 1.0 * (time < 50)
    theirs = peer(partial(ee_survival_model, t=time, delta=event, distribution="gompertz"), [0.001, 0.1])
    fit = esteq.fit(equations.gompertz, unit * time, event, np.ones((400, 1)), init=[0, 0])
    fit = fit.transform(lambda t: [unit * np.exp(t[0]), unit * t[1]])
    assert_allclose([fit.params, fit.se], theirs, 1e-4)
