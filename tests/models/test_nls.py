"""Nonlinear least squares against SciPy's curve_fit, at the sizes where it starts from a sample."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

import esteq


def emax(x, floor, rise, half):
    return floor + rise * x / (half + x)


def curve(x, beta):
    return emax(x, *beta)


def _data(n):
    rng = np.random.default_rng(n)
    x = np.sort(np.exp(rng.normal(size=n)))
    return emax(x, 1, 3, 1) + rng.normal(size=n) / 2, x, rng.uniform(0.5, 2, n)


@pytest.mark.parametrize("n", [300, 30_000])
def test_a_weighted_fit_matches_curve_fit(n):
    y, x, w = _data(n)
    params, cov = curve_fit(emax, x, y, [0, 1, 2], sigma=w**-0.5, xtol=1e-14, ftol=1e-14)
    fit = esteq.nls(curve, y, x, init=[0, 1, 2], weights=w, cov="model")
    assert_allclose(fit.params, params, rtol=1e-6)
    assert_allclose(fit.cov, cov, rtol=1e-5)


def test_a_fixed_parameter_stays_fixed():
    y, x, _ = _data(25_000)
    fit = esteq.nls(curve, y, x, init=[1, 1, 2], fixed=[0])
    params, _ = curve_fit(lambda x, *free: emax(x, 1, *free), x, y, [1, 2], xtol=1e-14, ftol=1e-14)
    assert_allclose(fit.params, [1, *params], rtol=1e-6)


def test_a_parameter_that_the_sample_misses_costs_time_only():
    y, x, _ = _data(25_000)
    rare = np.isin(np.arange(len(y)), [7001, 7002, 7003])
    fit = esteq.nls(lambda X, b: curve(X[:, 0], b[:3]) + b[3] * X[:, 1], y, np.c_[x, rare], init=[0, 1, 2, 0])
    assert_allclose(fit.residuals[rare].sum(), 0, atol=1e-8)


def test_a_curve_in_the_style_of_curve_fit_is_told_the_remedy():
    y, x, _ = _data(300)
    with pytest.raises(esteq.InputError, match=r"lambda x, beta: f\(x, \*beta\)"):
        esteq.nls(emax, y, x, init=[0, 1, 2])


@pytest.mark.parametrize("seed", [5, 6, 23])
def test_the_first_steps_stay_in_the_valley_of_the_start(seed):
    rng, truth = np.random.default_rng(seed), np.array([2, 1.5, 0.5])
    x = np.sort(rng.uniform(0.05, 6, 100))
    y = 2 * np.sin(1.5 * x + 0.5) + 0.2 * rng.normal(size=100)
    init = truth * np.exp(0.4 * rng.normal(size=3))
    fit = esteq.nls(lambda x, b: b[0] * np.sin(b[1] * x + b[2]), y, x, init=init)
    assert_allclose(fit.sigma2, 0.04, rtol=0.4)


def _frame():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"dose": rng.uniform(1, 3, 200), "age": rng.normal(size=200)})
    return np.exp(0.5 * X.dose - 0.2 * X.age) + 0.1 * rng.normal(size=200), X


@pytest.mark.parametrize(
    "curve",
    [
        lambda X, b: np.exp(X @ b),
        lambda X, b: np.exp(b[0] * X[:, 0] + b[1] * X[:, 1]),
        lambda X, b: np.exp(b[0] * X["dose"] + b[1] * X["age"]),
    ],
)
def test_new_columns_are_matched_by_name(curve):
    y, X = _frame()
    fit, new = esteq.nls(curve, y, X, init=[0, 0]), X.head(3)[["age", "dose"]]
    expected = np.exp(X.head(3) @ fit.params)
    for form in (new, new.assign(note="a"), pl.from_pandas(new), new.to_dict("list")):
        assert_allclose(fit.predict(form).params, expected)
    assert_allclose(fit.predict(new.iloc[0]).params, expected[:1])
    with pytest.raises(esteq.InputError, match="lack 'dose'"):
        fit.predict(new.rename(columns={"dose": "weight"}))


def test_a_column_that_the_curve_does_not_read_may_be_left_out():
    y, X = _frame()
    fit = esteq.nls(lambda X, b: b[0] * np.exp(b[1] * X["dose"]), y, X.assign(site="a"), init=[1, 0])
    assert_allclose(fit.predict({"dose": X.dose[:2]}).params, fit.fitted[:2])
    assert_allclose(fit.predict(X[["dose"]]).se, fit.predict(X.assign(site="a")).se)


@pytest.mark.parametrize("through", [np.asarray, lambda b: np.array([float(value) for value in b])])
def test_a_curve_that_has_changed_is_refused(through):
    (y, X), settings = _frame(), {"power": 1.0}
    fit = esteq.nls(lambda x, b: b[0] + through(b)[1] * x ** settings["power"], y, X.dose, init=[0, 0])
    before = fit.predict([2.0]).params
    settings["power"] = 1.0001
    for use in (lambda: fit.predict([2.0]), lambda: fit.fitted, lambda: fit.residuals):
        with pytest.raises(esteq.InputError, match="changed since the fit"):
            use()
    settings["power"] = 1.0
    assert_allclose(fit.predict([2.0]).params, before)


def test_a_perfect_fit_predicts():
    x = np.linspace(0, 5, 30)
    fit = esteq.nls(curve, emax(x, 1, 3, 1), x, init=[0, 1, 2])
    assert_allclose(fit.predict([1.0]).params, 2.5)
    assert_allclose(fit.with_cov("model").se, 0, atol=1e-10)


def test_a_curve_that_solves_a_differential_equation():
    from scipy.integrate import odeint

    time = np.linspace(0.2, 5, 30)
    y = 4 * np.exp(-0.6 * time) + np.random.default_rng(0).normal(0, 0.1, 30)

    def decay(time, b):
        return odeint(lambda c, _: -b[1] * c, b[0], np.r_[0, time], rtol=1e-12, atol=1e-12)[1:, 0]

    fit = esteq.nls(decay, y, time, init=[3, 1])
    closed = esteq.nls(lambda t, b: b[0] * np.exp(-b[1] * t), y, time, init=[3, 1])
    assert_allclose([fit.params, fit.se], [closed.params, closed.se], rtol=1e-4)
