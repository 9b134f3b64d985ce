"""A parameter whose best value is infinite is named as the cause."""

import numpy as np
import pytest
from checks import unrecordable
from scipy import stats

import esteq

rng = np.random.default_rng(1)
UNDERDISPERSED, LIGHT_TAILED = rng.binomial(6, 0.5, 500), rng.random(500)


def negative_binomial(y, t):
    size = np.exp(t["shape"])
    return stats.nbinom.logpmf(y, size, size / (size + np.exp(t["centre"])))


@pytest.mark.parametrize(
    ("loglik", "y", "shape"),
    [
        (negative_binomial, UNDERDISPERSED, 0),
        (lambda y, t: stats.t.logpdf(y, np.exp(t["shape"]), t["centre"], 0.3), LIGHT_TAILED, 0),
        (lambda y, t: stats.t.logpdf(y, t["shape"], t["centre"], 0.3), LIGHT_TAILED, 5),
    ],
)
def test_a_shape_that_runs_to_its_limit(loglik, y, shape):
    with pytest.raises(esteq.ConvergenceError, match=r"estimate of 'shape' diverges.*Poisson or the normal"):
        esteq.mle(loglik, y, init={"centre": 0, "shape": shape})


def test_rounding_at_a_perfect_fit_is_not_a_jump():
    x = np.linspace(0, 3, 30)
    fit = esteq.nls(unrecordable(lambda x, b: b[0] * np.exp(b[1] * x)), 2 * np.exp(0.7 * x), x, init=[1, 1])
    np.testing.assert_allclose(fit.params, [2, 0.7], rtol=1e-10)
