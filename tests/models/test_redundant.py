"""A factor that is nested in another changes no other coefficient, in any of the linear models."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import esteq


@pytest.fixture(scope="module")
def panel():
    rng, n = np.random.default_rng(0), 240
    z, t = rng.normal(size=n), np.arange(n) % 8
    x = z + rng.normal(size=n)
    y = x + t / 4 + rng.normal(size=n)
    return pd.DataFrame({"y": y, "w": np.exp(y / 4), "x": x, "z": z, "t": t, "k": t // 2})


@pytest.mark.parametrize(
    ("model", "formula", "rtol"),
    [
        (esteq.ols, "y ~ x + {0}", 1e-8),
        (esteq.iv, "y ~ x + {0} | z + {0}", 1e-8),
        (esteq.robust, "y ~ x + {0}", 1e-6),
        (partial(esteq.glm, family="gamma", link="log"), "w ~ x + {0}", 1e-6),
        (esteq.quantile, "y ~ x + {0}", 0.05),  # the smoothing starts from the columns as they are coded
    ],
)
def test_a_nested_factor(panel, model, formula, rtol):
    nested, plain = (model(formula.format(terms), panel) for terms in ("C(t) + C(k)", "C(t)"))
    assert np.isnan(nested.params).any() and str(nested)
    assert_allclose(nested["x"].params, plain["x"].params, 1e-7)
    assert_allclose(nested["x"].se, plain["x"].se, rtol)
    for name in {"sigma2", "r2_adj", "dispersion"}.intersection(dir(plain)):
        assert_allclose(getattr(nested, name), getattr(plain, name), 1e-7)


def test_a_mean_of_zero_under_the_square_root():
    empty = np.arange(400) < 4
    counts = np.where(empty, 0, np.random.default_rng(2).poisson(2, 400))
    with pytest.raises(esteq.ConvergenceError, match="edge"):
        esteq.glm(counts, np.c_[np.ones(400), empty], family="poisson", link="sqrt")
