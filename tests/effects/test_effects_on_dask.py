"""The same calls on partitions give what they give in memory."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import esteq


@pytest.fixture(autouse=True)
def _in_one_thread():
    with dask.config.set(scheduler="sync"):
        yield


def frames():
    rng = np.random.default_rng(0)
    unit, year = (a.ravel() for a in np.indices((30, 6)))
    x = rng.normal(size=180)
    y = (1.0 + rng.poisson(np.exp(0.3 * x + rng.normal(size=30)[unit]))) * (unit != 4)
    frame = pd.DataFrame(
        {"y": y, "x": x, "unit": [f"u{i}" for i in unit], "year": year, "w": rng.uniform(1, 2, 180)}
    )
    frame["d"], frame.loc[7, "unit"] = 1.0 * ((unit == 9) & (year > 2)), "single"
    frame = frame.sample(frac=1, random_state=1).reset_index(drop=True)
    return frame, dd.from_pandas(frame, npartitions=2)


@pytest.mark.parametrize("mean", [lambda eta: eta, np.exp])
def test_fit(mean):
    def psi(y, X, t):
        r = y - mean(X @ t["beta"] + t["unit"] + t["year"])
        return {"beta": X * r[:, None], "unit": r, "year": r}

    def fit(df):
        init = {"beta": np.zeros(2), "unit": esteq.Effects(df["unit"]), "year": esteq.Effects(df["year"])}
        result = esteq.fit(psi, df["y"], df[["x", "d"]], init=init, weights=df["w"])
        return result, result.with_cov("CR1S", cluster=df["unit"])

    for expected, found in zip(*map(fit, frames()), strict=True):
        assert (found.nobs, found.names) == (expected.nobs, expected.names)
        assert_allclose(found.params, expected.params, rtol=1e-8)
        assert_allclose(found.se, expected.se, rtol=1e-8)
    assert np.isnan(found.se).tolist() == [False, True]
    assert "1 singleton" in str(found)
    assert_allclose(found.effects["year"], expected.effects["year"], atol=1e-8)
    assert_allclose(np.asarray(found.influence), expected.influence, atol=1e-6)


def test_mle_with_crossed_labels():
    def loglik(y, x, t):
        return -((y - t["b"] * x - t["cell"]) ** 2) / 2

    expected, found = (
        esteq.mle(loglik, df["y"], df["x"], init={"b": 0, "cell": esteq.Effects(df["year"], df["w"] > 1.5)})
        for df in frames()
    )
    assert_allclose([*found.se, found.loglik], [*expected.se, expected.loglik], rtol=1e-8)


def test_the_surplus_instruments_are_tested_beside_effects():
    import dask.dataframe as dd

    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 4)), columns=["y", "e", "z", "v"])
    frame["h"] = np.arange(200) % 7
    ours, memory = (esteq.iv("y ~ [e ~ z + v] | h", data) for data in (dd.from_pandas(frame, 2), frame))
    np.testing.assert_allclose(ours.j_test().statistic, memory.j_test().statistic)
