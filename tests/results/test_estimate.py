"""Estimates, fits, their displays and their pickles."""

import copy
import pickle
import tracemalloc
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import esteq
from esteq.api.problem import pose
from esteq.cov.choose import choose
from esteq.results.display.numbers import measured
from esteq.solve.search import solve

Y = np.array([1.0, 2, 4, 7])
RNG = np.random.default_rng(0)
Z = sm.add_constant(RNG.normal(size=(80, 2)))
X = Z + RNG.normal(size=(80, 3)) * [0, 0.5, 0.5]
y = X @ [1, 2, -1] + RNG.normal(size=80)
IDS = RNG.integers(12, size=80)


def mean(y, m):
    return y - m


def ols(y, X, beta):
    return X * (y - X @ beta)[:, None]


def iv(y, X, Z, beta):
    return Z * (y - X @ beta)[:, None]


def stack(y, X, t):
    return {
        "coef": ols(y, X, t["coef"]),
        "y": {"mean": y - t["y"]["mean"], "square": y**2 - t["y"]["square"]},
    }


@pytest.fixture(scope="module")
def stacked():
    return esteq.fit(stack, y, X, init={"coef": np.zeros(3), "y": {"mean": 0, "square": 0}})


def projected(left, right, start=(0, 0, 0)):
    problem = pose(iv, (y, X, Z), start)
    root = solve(problem.system.restricted(left, right), problem.start, problem.names)
    return esteq.Fit(root, problem.layout, choose(None))


@pytest.mark.parametrize(("cov", "use_t"), [("HC0", False), ("HC3", False), ("homoskedastic", True)])
def test_inference_follows_the_covariance(cov, use_t):
    fit = esteq.fit(ols, y, X, init=np.zeros(3)).with_cov(cov)
    theirs = sm.OLS(y, X).fit(cov_type=cov.replace("homoskedastic", "nonrobust"), use_t=use_t)
    assert_allclose(fit.cov, theirs.cov_params(), rtol=1e-7)
    assert_allclose(fit.pvalues, theirs.pvalues, rtol=1e-5)
    assert_allclose(fit.conf_int(0.9), theirs.conf_int(0.1), rtol=1e-7)
    assert_allclose(fit.to_frame(0.9)[["lower", "upper"]], theirs.conf_int(0.1), rtol=1e-7)
    assert cov in repr(fit) and ("t with 77 degrees" if use_t else "normal") in repr(fit)


def test_clusters_use_t_and_one_parameter_keeps_its_shapes():
    fit = esteq.fit(mean, [1, 2, 4, 7, 3, 9], init=0, cluster=[1, 2, 3, 1, 2, 3])
    assert_allclose([fit.se[0], fit.pvalues[0]], [1.1667, 0.0654], atol=5e-5)
    assert_allclose(fit.transform(lambda m: 2 * m).pvalues, fit.pvalues)
    assert fit.cov.shape == fit.bread.shape == fit.meat.shape == (1, 1)
    assert fit.scores.shape == fit.influence.shape == (6, 1)
    assert_array_equal(fit.conf_int(simultaneous=True), fit.conf_int())


@pytest.mark.parametrize("options", [{}, {"cov": "HC3"}, {"cluster": IDS}, {"cov": "homoskedastic"}])
def test_the_meat_follows_the_covariance(options):
    fit = esteq.fit(iv, y, X, Z, init=np.zeros(3), **options)
    inverse = np.linalg.inv(fit.bread)
    assert_allclose(fit.bread, Z.T @ X / 80, rtol=1e-8)
    assert_allclose(inverse @ fit.meat @ inverse.T / 80, fit.cov, rtol=1e-10)


def test_working_coordinates_do_not_show():
    fit = projected(*np.random.default_rng(1).normal(size=(2, 3, 3)))
    scores, bread = iv(y, X, Z, fit.params), Z.T @ X / 80
    assert_allclose(fit.bread, bread, rtol=1e-6)
    assert_allclose(fit.meat, scores.T @ scores / 80, rtol=1e-6)
    assert_allclose(fit.scores, scores, atol=1e-10)
    assert_allclose(fit.influence, np.linalg.solve(bread, scores.T).T, atol=1e-6)


def test_a_fixed_parameter():
    fit = projected(np.eye(3)[:2], np.eye(3)[:, :2], start=(0, 0, -1))
    smaller = esteq.fit(iv, y + X[:, 2], X[:, :2], Z[:, :2], init=[0, 0])
    assert_allclose(fit.se, [*smaller.se, 0], rtol=1e-7)
    assert np.isnan(fit.pvalues[2]) and list(fit.conf_int(simultaneous=True)[2]) == [-1, -1]
    assert "fixed" in repr(fit).splitlines()[5]
    inverse = np.linalg.inv(fit.bread)
    assert_allclose(inverse @ fit.meat @ inverse.T / 80, fit.cov, atol=1e-14)
    assert_allclose(fit.wald().statistic, smaller.wald().statistic, rtol=1e-7)
    with pytest.raises(esteq.InputError, match="free parameter"):
        fit.wald("beta[2]")


def test_scores_have_a_row_for_each_stored_row():
    weights, freq = np.array([2.0, 0, 1, 1]), np.array([1, 1, 3, 2])
    fit = esteq.fit(mean, Y, init=0, weights=weights, freq=freq)
    assert fit.nobs == 6
    assert_allclose(fit.scores[:, 0], weights * (Y - fit.params), atol=1e-12)
    assert_allclose(freq @ fit.influence**2 / 36, fit.se**2)


def test_contrasts_of_an_ill_conditioned_fit_keep_their_digits():
    shifted = X + np.array([0, 1e7, 0])
    fit = esteq.fit(ols, y, shifted, init=np.zeros(3))
    centred = sm.OLS(y, X).fit(cov_type="HC0")
    assert_allclose(fit.transform(lambda b: b[0] + 1e7 * b[1]).se, centred.bse[0], rtol=1e-6)
    assert_allclose(
        fit.wald(np.eye(3)[:2]).statistic, centred.wald_test(np.eye(3)[:2], scalar=True).statistic, rtol=1e-5
    )


def test_selection(stacked):
    assert stacked["coef"].names == ("coef[0]", "coef[1]", "coef[2]")
    assert_allclose(stacked[["y.square", "coef[1]"]].cov, stacked.cov[np.ix_([4, 1], [4, 1])])
    assert stacked[-1].names == stacked[4:].names == stacked[np.arange(5) == 4].names == ("y.square",)
    assert float(stacked["y"]["mean"]) == pytest.approx(y.mean())
    assert "coef" in stacked and "slope" not in stacked
    with pytest.raises(esteq.InputError, match="Did you mean 'coef'"):
        stacked["coeff"]


def test_transform_returns_numbers_arrays_and_dicts(stacked):
    variance = stacked["y"].transform(lambda t: t["square"] - t["mean"] ** 2)
    assert_allclose([variance.params[0], variance.se[0]], [y.var(), np.std((y - y.mean()) ** 2) / 80**0.5])
    both = stacked.transform(lambda t: {"twice": 2 * t["coef"][1:], "minus": -t["coef"][1]})
    assert both.names == ("twice[0]", "twice[1]", "minus")
    assert_allclose(both.cov[0, 2], -2 * stacked.cov[1, 1])
    assert_allclose(both.transform(lambda t: t["twice"][0] + t["minus"]).se, stacked.se[1])
    assert stacked["coef"].transform(np.exp).names[0] == "exp(coef[0])"


def test_a_function_without_a_derivative_is_refused():
    fit = esteq.fit(mean, Y, init=0)
    with pytest.raises(esteq.EsteqError, match="finite"):
        fit.transform(lambda m: np.sqrt(m - fit.params[0]))


def test_many_predictions_need_no_dense_covariance():
    fit, new = esteq.fit(ols, y, X, init=np.zeros(3)), np.tile(X, (1000, 1))
    tracemalloc.start()
    predicted = fit._derived(new @ fit.params, new, noise=np.ones(len(new)))
    se, peak = predicted.se, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * new.nbytes
    assert_allclose(se[:80] ** 2, 1 + np.diag(X @ fit.cov @ X.T))
    gap = X[0] - X[1]
    assert_allclose(predicted[:2].transform(lambda v: v[0] - v[1]).se ** 2, 2 + gap @ fit.cov @ gap)
    with pytest.raises(esteq.InputError, match="GiB"):
        _ = predicted.cov


def test_withheld_errors_leave_the_estimates():
    problem = pose(mean, (Y,), 0)
    fit = esteq.Fit(replace(problem.solve(), withheld="The data are discrete."), problem.layout, choose(None))
    assert_allclose(fit.transform(lambda m: 2 * m).params, [7])
    assert "discrete" in repr(fit) and "3.5" in fit._repr_html_()
    for ask in (lambda: fit.se, lambda: fit.cov, fit.conf_int, fit.wald, fit.compare, lambda: fit[0].pvalues):
        with pytest.raises(esteq.CovarianceError, match="discrete"):
            ask()


def test_cr2_withholds_the_dummies_alone():
    design = np.column_stack([X[:, 1], IDS[:, None] == np.arange(12)])
    fit = esteq.fit(ols, y, design, init=np.zeros(13), cluster=IDS, cov="CR2")
    assert np.isfinite(fit.se[0]) and np.isnan(fit.se[1:]).all()
    assert repr(fit).count("withheld") == 13
    assert_allclose(fit.wald("beta[0]").pvalue, fit.pvalues[0], rtol=1e-6)
    with pytest.raises(esteq.CovarianceError, match="cannot be tested"):
        fit.wald("beta[1]")


@pytest.mark.parametrize(
    "reload", [lambda fit: fit, lambda fit: pickle.loads(pickle.dumps(fit, 4)), copy.deepcopy]
)
def test_results_are_immutable(stacked, reload):
    fit = reload(stacked)
    for name in ("params", "se", "cov", "pvalues", "bread", "meat", "scores", "influence"):
        with pytest.raises(AttributeError):
            setattr(fit, name, 0)
        with pytest.raises(ValueError, match="read-only"):
            getattr(fit, name)[0] = 0


def test_displayed_numbers_are_right_at_any_scale():
    rng = np.random.default_rng(2)
    for _ in range(2000):
        se = 10 ** rng.uniform(-30, 30)
        estimate = se * rng.normal() * 10 ** rng.uniform(-3, 8)
        for value, text in zip((estimate, se), measured(estimate, se), strict=True):
            assert abs(Fraction(text) - Fraction(value)) <= 0.0051 * se and len(text) <= 19


def test_odd_names_stay_text_and_long_tables_are_cut():
    names = ["<b>x</b>", "two\nlines", "体重", "n" * 200, *(f"x{i}" for i in range(96))]
    data = np.random.default_rng(3).normal(size=(130, 100))
    fit = esteq.fit(mean, data, init=np.zeros(100), names=names)
    assert "<b>" not in fit._repr_html_() and "&lt;b&gt;x" in fit._repr_html_()
    assert len(repr(fit).splitlines()) < 50 and "70 rows are not shown" in repr(fit)
    assert max(map(len, repr(fit).splitlines()[:30])) < 110 and r"two\nlines" in repr(fit)
    assert all(f"x{i} " in repr(fit.summary()) for i in range(96))


@pytest.mark.parametrize("level", [95, 0, 1, "0.95", np.nan])
def test_a_bad_level_is_refused(stacked, level):
    with pytest.raises(esteq.InputError, match="between 0 and 1"):
        stacked.conf_int(level)


def critical_value(estimate):
    return (estimate.conf_int(simultaneous=True)[:, 1] - estimate.params) / estimate.se


def test_simultaneous_intervals_match_the_multivariate_normal_and_t(stacked):
    correlation = stacked.cov / np.outer(stacked.se, stacked.se)
    c = critical_value(stacked)
    assert_array_equal(c, critical_value(stacked))
    assert stats.multivariate_normal(cov=correlation, seed=0).cdf(c, lower_limit=-c) == pytest.approx(
        0.95, abs=1e-3
    )
    clustered = stacked.with_cov(cluster=IDS)
    c, correlation = critical_value(clustered), clustered.cov / np.outer(clustered.se, clustered.se)
    covered = stats.multivariate_t(shape=correlation, df=11, seed=0).cdf(c, lower_limit=-c, maxpts=50_000)
    assert covered == pytest.approx(0.95, abs=1.5e-3)


def test_a_band_round_a_whole_line_is_that_of_working_and_hotelling():
    fit = esteq.fit(ols, y, X[:, :2], init=[0, 0], cov="homoskedastic")
    angles = np.linspace(0, np.pi, 200)
    band = fit.transform(lambda b: np.cos(angles) * b[0] + np.sin(angles) * b[1])
    assert_allclose(critical_value(band), np.sqrt(2 * stats.f.ppf(0.95, 2, 78)), rtol=1e-3)


def test_simultaneous_intervals_are_free_of_units():
    fits = [esteq.fit(ols, y, X * scale, init=np.zeros(3)) for scale in (1, np.array([1, 1e6, 1e-5]))]
    assert_allclose(*map(critical_value, fits), rtol=1e-6)


def test_a_vector_answers_to_names():
    fit = esteq.fit(ols, y, X, init=pd.Series(0.0, ["a", "b", "c"]))
    named = esteq.fit(ols, y, X, init=np.zeros(3), names=["a", "b", "c"])
    for each in (fit, named):
        assert_allclose(each.transform(lambda b: b["b"] / b["c"]).se, fit.transform(lambda b: b[1] / b[2]).se)
