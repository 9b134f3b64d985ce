"""Methods that need the estimating equations say so on other results."""

import pickle

import numpy as np
import pytest

import esteq


@pytest.mark.parametrize("method", ["confidence_set", "wild_test"])
def test_the_refusal_names_a_remedy_that_works(method):
    rng = np.random.default_rng(0)
    fit = esteq.ols("y ~ x", {"y": rng.normal(size=40), "x": rng.normal(size=40)})
    for result in fit.exp(), fit["x"]:
        assert not hasattr(result, method)
        with pytest.raises(AttributeError, match="Call it on the fit"):
            getattr(result, method)
    assert callable(getattr(pickle.loads(pickle.dumps(fit)), method))
    assert np.allclose(fit.confidence_set(lambda b: np.exp(b[1])), np.exp(fit.confidence_set("x")), rtol=1e-4)
    assert np.allclose(pickle.loads(pickle.dumps(fit)).confidence_set("x"), fit.confidence_set("x"))
