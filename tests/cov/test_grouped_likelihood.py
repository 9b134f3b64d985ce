"""The inverse information of a likelihood that combines rows inside groups."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.discrete.conditional_models import ConditionalLogit

import esteq


def test_conditional_logit_has_the_classical_errors_of_statsmodels():
    rng = np.random.default_rng(0)
    X, groups = rng.normal(size=(240, 2)), np.repeat(np.arange(60), 4)
    utility = (X @ [1.0, -0.5] + rng.gumbel(size=240)).reshape(60, 4)
    y = 1.0 * (utility == utility.max(axis=1, keepdims=True)).ravel()

    def loglik(y, X, groups, beta):
        return y * (X @ beta - np.log(np.bincount(groups, np.exp(X @ beta)))[groups])

    clustered = esteq.mle(loglik, y, X, groups, init=np.zeros(2), cluster=groups)
    fit = clustered.with_cov("model")
    oracle = ConditionalLogit(y, X, groups=groups).fit(method="newton", disp=False)
    assert_allclose(fit.se, oracle.bse, rtol=1e-5)
    assert_allclose(pickle.loads(pickle.dumps(fit)).se, oracle.bse, rtol=1e-5)
    assert "model" in str(fit.summary())
    assert "model" in str(clustered.compare("model"))
    with pytest.raises(esteq.PsiError, match="depend on other rows"):
        fit.with_cov("HC0")
