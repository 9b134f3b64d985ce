"""Roots that are returned although they look like faults, and their neighbours that are refused."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import esteq


@pytest.fixture
def gappy():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=200), "m": rng.normal(3, size=200)})
    frame.loc[::7, "m"] = np.nan
    return frame.assign(k=(2 * frame.m).round().astype("Int64"))


@pytest.mark.parametrize(
    "term",
    [
        lambda d: d[["x", "m"]].max(axis=1),
        lambda d: d[["x", "m"]].min(axis=1),
        lambda d: d[["x", "m"]].mean(axis=1),
        lambda d: np.fmax(d.x, d.m),
        lambda d: (d.k > 5).fillna(False),
        lambda d: d.m.fillna(0) > 3,
    ],
)
def test_gaps_skipped_on_purpose_give_what_pandas_does(gappy, term):
    fit = esteq.fit(lambda d, mean: 1.0 * term(d) - mean, gappy, init=0.0)
    assert_allclose(fit.params, term(gappy).mean(), rtol=1e-8)


@pytest.mark.parametrize(
    "term",
    [
        lambda d: d.m > 3,
        lambda d: d[["x", "m"]].max(axis=1) + (d.m > 3),
        lambda d: (d[["x", "m"]] > 3).max(axis=1),
        lambda d: (d.x * (d.m > 3)).fillna(0),
        lambda d: (d.k > 5).fillna(True),
        lambda d: (~(d.k > 5)).fillna(False),
    ],
)
def test_gaps_that_are_compared_stay_refused(gappy, term):
    with pytest.raises(esteq.InputError, match="missing value"):
        esteq.fit(lambda d, mean: 1.0 * term(d) - mean, gappy, init=0.0)


@pytest.mark.parametrize("unit", [1e-7, 1.0, 1e7])
def test_a_bound_of_zero_is_free_of_units(unit):
    y = unit * np.random.default_rng(0).normal(size=40)
    options = {"init": 10 * unit**2, "bounds": [(0, None)]}
    assert_allclose(esteq.fit(lambda y, v: y**2 - v, y, **options).params, np.mean(y**2), rtol=1e-8)
    for beyond in (-(y**2), y**2 - np.mean(y**2)):
        with pytest.raises(esteq.ConvergenceError, match="on its bound"):
            esteq.fit(lambda y, v: y - v, beyond, **options)


def test_a_perfect_nonlinear_fit_with_effects():
    x, groups = np.random.default_rng(0).normal(size=200), np.arange(200) % 10

    def psi(y, x, t):
        residual = y - np.exp(t["b"] * x + t["a"])
        return {"b": x * residual, "a": residual}

    fit = esteq.fit(psi, np.exp(0.5 * x + groups / 10), x, init={"b": 0.0, "a": esteq.Effects(groups)})
    assert_allclose(fit.params, 0.5, rtol=1e-8)
    assert_allclose(fit.se, 0, atol=1e-8)


def test_a_root_that_ignores_the_data_is_refused_with_effects():
    y, groups = np.random.default_rng(0).normal(size=200), np.arange(200) % 10

    def psi(y, t):
        return {"s": -t["s"] * ((y - t["a"]) ** 2 + t["s"] ** 2), "a": y - t["a"]}

    with pytest.raises(esteq.IdentificationError, match="whatever the data"):
        esteq.fit(psi, y, init={"s": 0.5, "a": esteq.Effects(groups)})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", [5.0, 10.0])
def test_secants_do_not_cross_the_pole_of_a_weibull_shape(seed, shape):
    times = np.random.default_rng(seed).weibull(0.4, 200)

    def psi(times, t):
        z = np.log(times) - t[0]
        hazard = np.exp(t[1] * z)
        return np.column_stack([hazard - 1, 1 / t[1] + z - z * hazard, (times <= t[2]) - 0.5])

    expected, _, scale = stats.weibull_min.fit(times, floc=0)
    fit = esteq.fit(psi, times, init=[3, shape, 1])
    assert_allclose(fit.params[:2], [np.log(scale), expected], atol=0.02)


@pytest.mark.parametrize("n", [400, 20_000])
@pytest.mark.parametrize("spread", [10, 1, 0.1, 0.01])
def test_the_variance_of_times_in_seconds(n, spread):
    y = 1.7e9 + spread * np.random.default_rng(0).normal(size=n)
    fit = esteq.fit(lambda y, b: (y - b[0], (y - b[0]) ** 2 - b[1]), y, init=[0, 1])
    squares = (y - 1.7e9 - (y - 1.7e9).mean()) ** 2
    assert_allclose(fit.params[1], squares.mean(), rtol=1e-6)
    assert_allclose(fit.se, np.sqrt([squares.mean() / n, squares.var() / n]), rtol=1e-4)


def test_a_large_estimate_may_lie_close_to_its_bound():
    y = 1.7e9 + 0.8 + np.random.default_rng(0).normal(size=400)
    fit = esteq.fit(lambda y, mean: y - mean, y, init=1.8e9, bounds=[(1.7e9, None)])
    assert_allclose(fit.se, y.std() / 20, rtol=1e-6)
