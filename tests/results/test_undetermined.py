"""A nuisance that the data do not determine is NaN, and whatever does not depend on it is as in the limit."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit

import esteq

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {"x": RNG.normal(size=160), "a": np.arange(160) // 4 % 2, "site": np.tile(list("pqrs"), 40)}
)
ROWS["y"] = (RNG.random(160) < expit(ROWS.x / 2 - ROWS.a / 2)) * 1
FORMULA = "y ~ a + x + site"


@pytest.fixture(scope="module", params=[("p", 0), ("s", 0), ("s", 1)], ids=str)
def trial(request):
    """One site, perhaps the reference level, where every outcome is the same; and the fit without it."""
    site, outcome = request.param
    data = ROWS.assign(y=ROWS.y.where(ROWS.site != site, outcome))
    rest = smf.glm(FORMULA, data[data.site != site], family=sm.families.Binomial()).fit(
        cov_type="HC0", tol=1e-13
    )
    return esteq.glm(FORMULA, data, family="binomial"), rest, data.site == site, outcome


@pytest.mark.parametrize("reload", [lambda fit: fit, lambda fit: pickle.loads(pickle.dumps(fit))])
def test_the_other_coefficients_are_those_of_the_limit(trial, reload):
    fit, rest = reload(trial[0]), trial[1]
    missing = np.isnan(fit.params)
    assert missing.any() and np.isnan(fit.conf_int()[missing]).all() and np.isnan(fit.cov[missing]).all()
    assert_allclose(fit[["a", "x"]].conf_int(), rest.conf_int().loc[["a", "x"]], rtol=1e-6)
    for ratios in fit.exp(), fit.transform(np.exp):
        assert list(np.isnan(ratios.params)) == list(np.isnan(ratios.se)) == list(missing)
        assert_allclose(ratios.pvalues[1], rest.pvalues["a"], rtol=1e-6)
    assert_allclose(
        fit.wald(["a", "x"]).pvalue, rest.wald_test("a = 0, x = 0", scalar=True).pvalue, rtol=1e-6
    )
    assert str(fit).count("undetermined") >= missing.sum() and "undetermined" in esteq.table(fit).to_text()
    assert "fixed" not in str(fit) and "undetermined" not in str(fit["a"])
    with pytest.raises(esteq.CovarianceError, match="cannot be tested"):
        fit.wald("site")
    assert_allclose(fit["a"].with_cov("HC0").se, rest.bse["a"], rtol=1e-6)


def test_a_contrast_of_two_levels_that_move_together(trial):
    fit, rest = trial[:2]
    weights = pd.Series(0.0, rest.params.index)
    weights[weights.index.intersection(["site[T.q]"])], weights["site[T.r]"] = -1, 1
    gap, theirs = fit["site[T.r]"] - fit["site[T.q]"], rest.t_test(weights.to_numpy())
    assert_allclose(gap.conf_int(), theirs.conf_int(), rtol=1e-6)


def test_predictions_and_effects(trial):
    fit, rest, there, outcome = trial
    predicted = fit.predict()
    assert_allclose(predicted.conf_int()[~there], rest.get_prediction().conf_int(), rtol=1e-6)
    assert_allclose(predicted.params[there], outcome, atol=1e-7)
    assert np.isnan(predicted.se[there]).all() and np.isnan(fit.predict(linear=True).params[there]).all()
    assert_allclose(fit.fitted, predicted.params)
    slope = rest.get_margeff().summary_frame().loc["x"].to_numpy()[:2] * 3 / 4
    effect = fit.marginal_effects("x")
    assert_allclose([*effect.params, *effect.se], slope, rtol=1e-5)
    mean = rest.get_prediction(which="mean", average=True)
    for average in fit.average_prediction(), predicted.transform(np.mean):
        assert_allclose(average.params, 3 / 4 * mean.predicted + outcome / 4, rtol=1e-6)
        assert_allclose(average.se, 3 / 4 * mean.se, rtol=1e-6)
    by_site = fit.average_prediction({"site": ["q", ROWS.site[there].iloc[0]]})
    assert list(np.isnan(by_site.se)) == [False, True] and by_site.params[1] == pytest.approx(
        outcome, abs=1e-7
    )


def test_the_rest_of_a_fit(trial):
    fit, rest, there, _ = trial
    X = np.asarray(fit.data[1])
    assert_allclose(fit.scores, X * fit.residuals[:, None], atol=1e-9)
    assert_allclose(fit.bread, X.T @ (X * (fit.fitted * (1 - fit.fitted))[:, None]) / 160, atol=1e-7)
    assert_allclose(fit.meat, fit.scores.T @ fit.scores / 160, atol=1e-7)
    assert_allclose(np.sqrt((fit.influence**2).sum(axis=0)) / 160, fit.se)
    without = esteq.glm(FORMULA, ROWS[~there], family="binomial")
    assert_allclose(fit.score_test("a").statistic, without.score_test("a").statistic, rtol=1e-6)
    data = ROWS.assign(y=fit.data[0])
    pooled_sites = esteq.glm("y ~ a + x", data, family="binomial")
    assert fit.lr_test(pooled_sites).df == 3
    rao = (
        smf.glm("y ~ a + x", data, family=sm.families.Binomial())
        .fit(tol=1e-13)
        .score_test(exog_extra=X[:, 3:])
    )
    assert_allclose(fit.with_cov("information").score_test("site").statistic, rao[0], rtol=1e-6)
    assert_allclose(fit.compare().se[1, 1], rest.bse["a"], rtol=1e-6)
    assert "RAV" in str(fit.compare()) and fit.plot() and fit.exp().plot() and fit.plot_influence()
    pooled = esteq.pool([fit, esteq.glm(FORMULA, ROWS, family="binomial")])
    assert list(np.isnan(pooled.params)) == list(np.isnan(pooled.se)) == list(np.isnan(fit.params))


@pytest.mark.parametrize("units", [1, 1e-8, 1e8])
def test_redundant_dummies(units):
    X = np.column_stack([ROWS.x, np.ones(160), ROWS.a, 1 - ROWS.a])
    y = units * (ROWS.y + ROWS.x).to_numpy()
    fit = esteq.fit(lambda y, X, b: X * (y - X @ b)[:, None], y, X, init=np.zeros(4), nuisance=[1, 2, 3])
    theirs = sm.OLS(y, X[:, :3]).fit(cov_type="HC0")
    mixed = fit.transform(lambda b: [b[0], b[1] + b[3], b[2] - b[3], b[1], b[0] + b[2] / 10])
    assert_allclose(mixed.params, [*theirs.params, np.nan, np.nan], rtol=1e-7)
    assert_allclose(mixed.se, [*theirs.bse, np.nan, np.nan], rtol=1e-7)
    assert_allclose(fit.wald([0, 0, 1, -1]).pvalue, theirs.pvalues[2], rtol=1e-6)
    assert_allclose(fit.bread, X.T @ X / 160, atol=1e-9)
