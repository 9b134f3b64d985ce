"""The delta method, and Wald, score and likelihood-ratio tests, against R and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracles import CASES, reference, regressors
from scipy.special import expit

import esteq

TESTED = ["education", "oldkids"]


def ols(y, X, beta):
    return X * (y - X @ beta)[:, None]


def logistic(y, X, beta):
    return X * (y - expit(X @ beta))[:, None]


def loglik(y, X, beta):
    return y * (X @ beta) - np.logaddexp(0, X @ beta)


def case(name, psi, outcome):
    frame, values = reference(name)
    y, X = frame[outcome].to_numpy(float), regressors(name)
    return esteq.fit(psi, y, X, init=np.zeros(X.shape[1]), names=CASES[name]["coef_names"]), values, y, X


@pytest.fixture(scope="module")
def swiss():
    return case("tests_logit_swiss", logistic, "y")


@pytest.fixture(scope="module")
def cars():
    return case("tests_ols_mtcars", ols, "mpg")


def agrees(test, values, statistic="Chisq", df="Df", p="Pr(>Chisq)"):
    assert_allclose(
        [test.statistic, test.df, test.pvalue], [values[statistic], values[df], values[p]], rtol=1e-7
    )


def same(estimate, values):
    assert_allclose([*estimate.params, *estimate.se], [values["Estimate"], values["SE"]], rtol=1e-7)


def test_delta_method(swiss, cars):
    fit, values, _, X = swiss
    same(fit.transform(lambda b: -b["age"] / (2 * b["age2"])), values["delta_peak_age_HC0"])
    same(fit["foreign"].transform(np.exp), values["delta_odds_ratio_HC0"])
    effect = fit.transform(lambda b: np.mean(expit(X @ b) * expit(-X @ b)) * b[1])
    same(effect, {"Estimate": values["ame_income"], "SE": values["se_ame_income_delta_HC0"]})
    fit, values, *_ = cars
    for cov, key in [("homoskedastic", "classical"), ("HC3", "HC3")]:
        same(fit.with_cov(cov).transform(lambda b: b["wt"] / b["hp"]), values[f"delta_ratio_{key}"])


def test_wald(swiss, cars):
    fit, values, *_ = swiss
    agrees(fit.wald(TESTED), values["wald_HC0"])
    agrees(fit.with_cov("information").wald(TESTED), values["wald_model"])
    fit, values, *_ = cars
    classical = fit.with_cov("homoskedastic").wald(["hp", "qsec"])
    agrees(classical, values["f_classical"], "F", p="Pr(>F)")
    assert "F(2, 28) = 6.94, p = 0.0036" in repr(classical)
    assert_allclose(fit.with_cov("HC3").wald(["hp", "qsec"]).statistic / 2, values["f_HC3"]["F"], rtol=1e-7)


@pytest.mark.parametrize(
    "restrictions",
    [
        ["hp", "qsec"],
        "hp = qsec = 0",
        "hp == 0, qsec = 0",
        ["hp + qsec", "1e-9 * hp = 2e-9*qsec", "hp = 0"],
        "`hp` = 0; -(qsec) / 2^2 = 0",
        np.eye(4)[2:],
        [[0, 0, 1, 1], [0, 0, 1, 0], [0, 0, 0, 5]],
        pd.DataFrame({"qsec": [1, 0], "hp": [0, 1]}),
        lambda b: b[2:],
        lambda b: {"one": b["hp"], "other": b["qsec"]},
    ],
)
def test_every_way_to_write_restrictions(cars, restrictions):
    agrees(cars[0].wald(restrictions), cars[1]["wald_HC0"])


def test_values_and_nonlinear_restrictions(cars):
    fit, _, y, X = cars
    theirs = sm.OLS(y, X).fit(cov_type="HC0").wald_test(([[0, 1, 0, -2]], [-3]), scalar=True).statistic
    for test in (
        fit.wald("wt + 3 = 2 * qsec"),
        fit.wald([0, 1, 0, -2], -3),
        fit.wald({"qsec": -2, "wt": 1}, value=-3),
        fit.wald(pd.Series({"qsec": -2, "wt": 1}), value=-3),
    ):
        assert_allclose(test.statistic, theirs, rtol=1e-7)
    ratio = fit.with_cov("homoskedastic").wald("wt / hp = 100")
    delta = cars[1]["delta_ratio_classical"]
    assert_allclose(ratio.statistic, ((delta["Estimate"] - 100) / delta["SE"]) ** 2, rtol=1e-7)
    assert_allclose(fit.wald("exp(qsec) = 1").statistic, fit.wald(lambda b: np.exp(b[3]), 1).statistic)


def test_odd_names_and_keys(cars):
    _, _, y, X = cars
    fit = esteq.fit(ols, y, X, init=np.zeros(4), names=["a", "a b", "C(g)[T.a=1, b]", "2"])
    assert_allclose(
        fit.wald("a b = C(g)[T.a=1, b] + 2 * `2` - a").statistic, fit.wald([1, 1, -1, -2]).statistic
    )
    two = esteq.fit(
        lambda y, X, t: {"one": ols(y, X, t["one"]), "log": ols(np.log(y), X, t["log"])},
        y,
        X[:, :2],
        init={"one": [0, 0], "log": [0, 0]},
    )
    assert_allclose(
        two.wald("one = 10 * log").statistic, two.wald([[1, 0, -10, 0], [0, 1, 0, -10]]).statistic
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["qsek = 0"], "Did you mean 'qsec'"),
        (["hp > 0"], "cannot be read"),
        (["hp ="], "cannot be read"),
        (["print(hp)"], "Unknown parameter 'print'"),
        ([["hp = 0", "hp = 1"]], "contradict"),
        (["1 = 1"], "nothing to test"),
        ([np.eye(3)], "each of the 4 parameters"),
        ([[]], "each of the 4 parameters"),
        (["hp", "qsec"], "one list"),
        ([["hp", "qsec"], [1, 2, 3]], "each of the 2 restrictions"),
    ],
)
def test_bad_restrictions(cars, arguments, words):
    with pytest.raises(esteq.InputError, match=words):
        cars[0].wald(*arguments)


def test_clustered_wald(cars):
    fit, _, y, X = cars
    ids = np.arange(32) % 8
    theirs = sm.OLS(y, X).fit(cov_type="cluster", cov_kwds={"groups": ids}, use_t=True).f_test(np.eye(4)[2:])
    assert_allclose(fit.with_cov("CR1S", cluster=ids).wald(["hp", "qsec"]).pvalue, theirs.pvalue, rtol=1e-7)
    with pytest.raises(esteq.CovarianceError, match="3 restrictions"):
        fit.with_cov(cluster=ids % 2).wald(["wt", "hp", "qsec"])


def test_a_singular_covariance_is_refused():
    fit = esteq.fit(lambda y, t: (y - t[0], 2 * y - t[1]), np.array([1.0, 2, 4, 7]), init=[0, 0])
    with pytest.raises(esteq.CovarianceError, match="singular"):
        fit.wald()


def test_score(swiss, cars):
    fit, values, *_ = swiss
    agrees(fit.score_test(TESTED), values["score_generalized"], "statistic", "df", "p")
    agrees(fit.with_cov("information").score_test(TESTED), values["score_model"], "Rao", p="Pr(>Chi)")
    agrees(cars[0].score_test({"qsec": 0, "hp": 0}), cars[1]["score_generalized"], "statistic", "df", "p")
    assert cars[0].score_test("hp", cars[0].params[2]).statistic < 1e-12


def test_score_from_the_restricted_fit(swiss):
    full, values, y, X = swiss
    fit = esteq.fit(logistic, y, X, init=np.zeros(8), names=full.names, fixed=TESTED)
    agrees(fit.score_test(), values["score_generalized"], "statistic", "df", "p")
    with pytest.raises(esteq.InputError, match="No parameter is fixed"):
        full.score_test()


@pytest.mark.parametrize("order", [[3, 1, 0, 2], [1, 2, 3, 0]])
def test_the_score_test_is_the_same_for_any_order_of_the_equations(cars, order):
    fit, values, y, X = cars
    mixed = esteq.fit(lambda y, X, b: ols(y, X, b)[:, order], y, X, init=np.zeros(4), names=fit.names)
    agrees(mixed.score_test(["hp", "qsec"]), values["score_generalized"], "statistic", "df", "p")
    # One instrument for the last regressor: the test is Anderson and Rubin's, with the variance under the null.
    z = X[:, 3] + np.sin(np.arange(32))
    Z = np.column_stack([X[:, :3], z])[:, order]
    iv = esteq.fit(lambda y, X, Z, b: Z * (y - X @ b)[:, None], y, X, Z, init=np.zeros(4))
    scores = sm.OLS(y, X[:, :3]).fit().resid * sm.OLS(z, X[:, :3]).fit().resid
    assert_allclose(iv.score_test(3).statistic, scores.sum() ** 2 / (scores @ scores), rtol=1e-7)


def test_where_the_pairing_is_unknown_the_rest_is_estimated_from_all_the_equations(cars):
    *_, y, X = cars
    Z = X[:, 1:3] + np.sin(np.arange(64)).reshape(32, 2)
    iv = esteq.fit(lambda y, X, Z, b: Z * (y - X @ b)[:, None], y, X[:, 1:3], Z, init=np.zeros(2))
    assert_allclose(iv.score_test(1).statistic, esteq.iv(y, X[:, 1:3], Z).score_test(1).statistic, rtol=1e-7)


def test_the_score_test_follows_clusters():
    y, ids = np.array([1.0, 2, 4, 7, 3, 9]), np.arange(6) % 3
    totals = np.bincount(ids, y - 1)
    test = esteq.fit(lambda y, m: y - m, y, init=0, cluster=ids, cov="CR0").score_test(0, 1)
    assert_allclose(test.statistic, totals.sum() ** 2 / (totals @ totals))


def test_likelihood_ratio(swiss):
    sandwich, values, y, X = swiss
    full = esteq.mle(loglik, y, X, init=np.zeros(8))
    null = esteq.mle(loglik, y, np.delete(X, [4, 6], axis=1), init=np.zeros(6))
    agrees(full.lr_test(null), values["likelihood_ratio"])
    agrees(null.lr_test(full), values["likelihood_ratio"])
    for first, other, words in [
        (full, sandwich, "esteq.mle"),
        (full, full, "not nested"),
        (full, esteq.mle(loglik, y[1:], X[1:, :3], init=np.zeros(3)), "same rows"),
        (full.with_cov(cluster=np.arange(len(y)) // 4), null, "dependent rows"),
        (esteq.mle(loglik, y, X, init=np.zeros(8), weights=1 + y), null, "sampling weights"),
    ]:
        with pytest.raises(esteq.EsteqError, match=words):
            first.lr_test(other)


def small_fit():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(80, 3)), columns=["x", "w", "y"])
    return esteq.ols("y ~ x + w", frame), frame


def test_labelled_null_values_are_matched_by_name():
    fit, _ = small_fit()
    tests = fit.wald, fit.score_test, lambda names, value: fit.wild_test(names, value, draws=99, seed=1)
    for test in tests:
        expected = test(["x", "w"], [0.1, -0.2]).pvalue
        for value in {"w": -0.2, "x": 0.1}, pd.Series({"Intercept": 5, "w": -0.2, "x": 0.1}):
            assert test(["x", "w"], value).pvalue == expected
        with pytest.raises(esteq.InputError, match="nothing for 'w'"):
            test(["x", "w"], pd.Series({"x": 0, "z": 0}))
    with pytest.raises(esteq.InputError, match="leave value= out"):
        fit.score_test({"x": 1}, value=3)


@pytest.mark.parametrize("alternative", ["two-sided", "less"])
def test_the_score_test_of_an_equation_is_that_of_a_recoded_parameter(alternative):
    fit, frame = small_fit()
    expected = esteq.ols("y ~ x + I(x + w)", frame).score_test("x", alternative=alternative).pvalue
    for what in "x = w", lambda b: np.exp(b[1] - b[2]):
        assert_allclose(fit.score_test(what, alternative=alternative).pvalue, expected)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_several_equations_are_tested_as_the_parameters_of_a_recoded_model(family):
    frame = small_fit()[1].assign(y=lambda d: d.y > 0, v=np.sin(np.arange(80)))
    fit = esteq.glm("y ~ x + w + v", frame, family=family)
    recoded = esteq.glm("y ~ x + I(x + w) + v", frame, family=family)
    for what in ["x = w", "v = 0.1"], "exp(x - w) = 1, v = 0.1":
        assert_allclose(fit.score_test(what).pvalue, recoded.score_test(["x", "v"], [0, 0.1]).pvalue)
        expected = recoded.wild_test(["x", "v"], [0, 0.1], draws=199, seed=1).pvalue
        assert fit.wild_test(what, draws=199, seed=1).pvalue == expected
    with pytest.raises(esteq.InputError, match="repeat or contradict"):
        fit.score_test(["x = w", "w = x + 1"])


def test_a_call_that_would_test_something_else_is_refused():
    fit, _ = small_fit()
    for call, words in [
        (lambda: fit.wild_test({"x": 0.5}), "not a dict"),
        (lambda: fit.wald({"x": 0.5}), "holds weights"),
        (lambda: fit.wald("x = 0.5", 0.5), "leave value= out"),
        (lambda: fit.wild_test("x = 0.5", 0.5), "leave value= out"),
        (lambda: fit.conf_int(0.05), "give 0.95"),
    ]:
        with pytest.raises(esteq.InputError, match=words):
            call()


def test_sums_and_labelled_operands():
    fit = small_fit()[0][["x", "w"]]
    weights = pd.Series({"w": 3, "x": 1})
    for found, row in [
        (np.mean(fit), [0.5, 0.5]),
        (np.sum(weights * fit), [1, 3]),
        (fit @ weights, [1, 3]),
        (np.array([2, 1]) @ fit, [2, 1]),
    ]:
        assert_allclose([*found.params, *found.se**2], [row @ fit.params, row @ fit.cov @ row])
    with pytest.raises(TypeError, match="transform"):
        np.median(fit)


def test_a_labelled_mask_selects_by_name():
    assert small_fit()[0][pd.Series({"w": True, "x": False, "Intercept": False})].names == ("w",)
