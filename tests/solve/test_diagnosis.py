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


rng = np.random.default_rng(0)
x = rng.normal(size=200)
X, y = np.c_[np.ones(200), x], x + rng.normal(size=200)
counts, times = rng.poisson(np.exp(1 + x / 2)), rng.uniform(5, 900, 200)
arm, events = np.repeat([1, 0], 30), np.r_[np.zeros(30), np.ones(6), np.zeros(24)]


@pytest.mark.parametrize(
    ("loglik", "data", "init"),
    [
        (lambda t, b: stats.uniform.logpdf(t, 0, b[0]), (times,), [2000]),
        (lambda t, b: stats.expon.logpdf(t, b[0], b[1]), (times,), [0, 300]),
        (lambda y, a, b: stats.bernoulli.logpmf(y, np.where(a == 1, b[0], b[1])), (events, arm), [0.5, 0.5]),
    ],
)
def test_a_maximum_on_the_edge_of_the_domain(loglik, data, init):
    with pytest.raises(esteq.ConvergenceError, match=r"edge of its domain, in parameter 'beta\[0\]'"):
        esteq.mle(loglik, *data, init=init)


@pytest.mark.parametrize(
    ("loss", "data", "init"),
    [
        (lambda y, X, b: np.exp(X @ b) - y * (X @ b), (counts, X), [0, 0]),
        (lambda y, X, b: -stats.norm.logpdf(y, X @ b[:2], np.exp(b[2])), (y, X), [0, 0, 0]),
        (lambda k, b: -stats.poisson.logpmf(k, np.exp(b)), (counts,), 0),
    ],
)
def test_a_negative_log_likelihood_given_to_mle(loss, data, init):
    with pytest.raises(esteq.IdentificationError, match="Check the sign"):
        esteq.mle(loss, *data, init=init)


def test_a_free_scale_in_a_probit_is_not_separation():
    with pytest.raises(esteq.IdentificationError, match="cannot be told apart"):
        esteq.mle(
            lambda y, X, b: stats.norm.logcdf((2 * y - 1) * (X @ b[:2]) / b[2]), y > 0, X, init=[0, 0, 1]
        )


def test_a_later_step_that_is_infinite_does_not_blame_the_start():
    def psi(y, a, b):
        return a * (y - b[0]), (1 - a) * (y - b[1]), np.log(b[0] / b[1]) - b[2]

    with pytest.raises(esteq.PsiError, match=r"equation 2 once the equations before it.*'beta\[0\]' = 0\."):
        esteq.fit(psi, events, arm, init=[0.5, 0.5, 1])


def test_a_change_of_sign_in_a_flat_gap_is_called_flat():
    with pytest.raises(esteq.ConvergenceError, match="flat"):
        esteq.fit(lambda y, q: 0.9 - stats.norm.cdf((q - y) / 1e-3), np.arange(100.0), init=1)
