"""Work that is kept, between passes or between fits, never changes an answer."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_ndtr

import esteq
from esteq.compiler.lower import reuse


def data(n, seed):
    rng = np.random.default_rng(seed)
    x = rng.gamma(2, size=n)
    return (rng.random(n) < expit(np.log(x) - 0.5)).astype(int), x, rng.integers(3, size=n)


def logistic_in_logs(y, x, beta):
    X = np.column_stack([np.ones(len(x)), np.log(x)])
    return X * (y - expit(X @ beta))[:, None]


@pytest.mark.parametrize("n", [300, 70_000])
@pytest.mark.parametrize("weighted", [False, True])
def test_columns_of_the_data_alone(n, weighted, monkeypatch):
    y, x, freq = data(n, 0)
    freq, fits = freq if weighted else None, []
    for budget in (0, 300_000, 2**30):
        monkeypatch.setattr(reuse, "_BUDGET", budget)
        fits.append(esteq.fit(logistic_in_logs, y, x, init=[0, 0], freq=freq))
        assert_array_equal(fits[-1].cov, fits[0].cov)
    y, x = (np.repeat(column, freq if weighted else 1) for column in (y, x))
    oracle = sm.Logit(y, sm.add_constant(np.log(x))).fit(disp=0, cov_type="HC0")
    assert_allclose(fits[0].params, oracle.params, rtol=1e-8)
    assert_allclose(fits[0].se, oracle.bse, rtol=1e-8)


def test_a_gradient_of_the_same_form_uses_its_own_data_and_sign():
    for seed in range(3):
        y, x, _ = data(200, seed)

        def loglik(y, b, x=x):
            return log_ndtr((2 * y - 1) * (b[0] + b[1] * x))

        oracle = sm.Probit(y, sm.add_constant(x)).fit(disp=0, cov_type="HC0")
        fit = esteq.mle(loglik, y, init=[0, 0])
        assert_allclose(
            [*fit.params, *fit.se, fit.loglik], [*oracle.params, *oracle.bse, oracle.llf], rtol=1e-7
        )
        with pytest.raises(esteq.EsteqError, match="No optimum"):
            esteq.minimize(loglik, y, init=[0, 0])


def test_a_likelihood_whose_record_differs_is_not_used():
    y = np.random.default_rng(0).normal(3, size=100)

    def loglik(y, mean):
        return -((y - mean * (1 if isinstance(mean, float) else 2)) ** 2)

    assert_allclose(esteq.mle(loglik, y, init=0).params, y.mean(), rtol=1e-7)
