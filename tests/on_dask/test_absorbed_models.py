"""Absorbed effects in the built-in models give on Dask what they give in memory."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import esteq

rng = np.random.default_rng(0)
n = 600
unit = np.sort(rng.integers(60, size=n))
x, z, u = rng.normal(size=(3, n))
D = pd.DataFrame(
    {"firm": [f"f{i}" for i in unit], "year": rng.integers(5, size=n), "region": unit % 3, "z": z}
)
D = D.assign(x=np.where(unit % 7 == 5, np.nan, x), d=z + u, y=x + z + 2 * u, w=rng.uniform(1, 2, n))
D = D.assign(count=rng.poisson(np.exp(1 + x / 3)) * (unit != 8))
D.loc[0, "firm"] = "alone"
LAZY = dd.from_pandas(D, npartitions=3)


@pytest.mark.parametrize(
    "call",
    [
        lambda d: esteq.ols("y ~ x | firm + region:year", d, weights="w", cluster="firm", cov="CR1S"),
        lambda d: esteq.ols("y ~ x | firm + region[w]", d, cov="model"),
        lambda d: esteq.ols(d.y, d[["z", "w"]], absorb=[d.firm, d.year]),
        lambda d: esteq.glm("count ~ x | firm + year", d, family="poisson", cluster="firm"),
        lambda d: esteq.iv("y ~ x | firm | d ~ z + w", d, cluster="firm"),
    ],
)
def test_as_in_memory(call):
    fit, wanted = call(LAZY), call(D)
    assert (fit.nobs, fit.names) == (wanted.nobs, wanted.names)
    assert_allclose([fit.params, fit.se], [wanted.params, wanted.se], 1e-6)
    assert fit.effects.keys() == wanted.effects.keys()
    assert str(fit).splitlines()[0] == str(wanted).splitlines()[0]
    assert_allclose(pickle.loads(pickle.dumps(fit)).se, fit.se)


def test_refusals():
    with pytest.raises(esteq.InputError, match="beforehand"):
        esteq.ols("y ~ x | firm[scale(w)]", LAZY)
    fit = esteq.ols("y ~ x | firm", LAZY)
    for ask in fit.predict, fit.marginal_effects, lambda: fit.r2, lambda: fit.residuals:
        with pytest.raises(esteq.InputError, match="partition"):
            ask()
