"""Adjusted p-values, and one-sided tests and limits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.stats.multitest import multipletests

import esteq

SIDES = ["two-sided", "less", "greater"]


@pytest.fixture
def correlated():
    loadings = np.random.default_rng(0).normal(size=(4, 5)) + 0.8
    cov = loadings @ loadings.T
    return np.array([2.4, -0.7, 1.9, -2.6]) * np.sqrt(cov.diagonal()), cov


def turned(values, alternative):
    return {"two-sided": abs(values), "less": -values, "greater": values}[alternative]


def test_holm_agrees_with_statsmodels(correlated):
    estimate = esteq.Estimate.from_cov(*correlated, df=12)
    assert_allclose(estimate.adjusted_pvalues("holm"), multipletests(estimate.pvalues, method="holm")[1])


def test_independent_estimates_get_sidaks_steps(correlated):
    estimate = esteq.Estimate.from_cov(correlated[0], np.diag(correlated[1].diagonal()))
    assert_allclose(
        estimate.adjusted_pvalues(), multipletests(estimate.pvalues, method="holm-sidak")[1], 0.01
    )


@pytest.mark.parametrize("df", [None, 8])
@pytest.mark.parametrize("alternative", SIDES)
def test_romano_wolf_agrees_with_a_plain_simulation(correlated, df, alternative):
    estimate, rng = esteq.Estimate.from_cov(*correlated, df=df), np.random.default_rng(1)
    draws = rng.multivariate_normal(np.zeros(4), correlated[1], 200_000) / estimate.se
    draws = turned(draws / (np.sqrt(rng.chisquare(df, (200_000, 1)) / df) if df else 1), alternative)
    observed = turned(estimate.statistic, alternative)
    order = np.argsort(-observed)
    steps = [(draws[:, order[i:]].max(axis=1) > observed[order[i]]).mean() for i in range(4)]
    assert_allclose(
        estimate.adjusted_pvalues(alternative=alternative)[order], np.maximum.accumulate(steps), atol=0.004
    )
    limits = estimate.conf_int(0.9, True, alternative=alternative)
    reach = abs(limits - estimate.params[:, None]).min(axis=1) / estimate.se
    assert_allclose((draws < reach).all(axis=1).mean(), 0.9, atol=0.004)


def test_copies_and_fixed_parameters_cost_nothing():
    y = np.random.default_rng(0).normal(0.3, size=40)
    fit = esteq.fit(lambda y, t: {"a": y - t["a"], "b": y - t["b"]}, y, init={"a": 0, "b": 0}, fixed="b")
    assert_allclose(fit.adjusted_pvalues(), [fit.pvalues[0], np.nan])
    copies = fit.transform(lambda t: np.array([t["a"], 2 * t["a"], np.exp(t["a"])]))
    assert_allclose(copies.adjusted_pvalues(), fit.pvalues[0])
    falling = fit.transform(lambda t: np.array([-t["a"], np.exp(-t["a"])]))
    assert_allclose(falling.adjusted_pvalues(alternative="less"), fit.pvalues[0] / 2, 0.02)


def test_a_stack_has_the_pvalues_of_its_joint_fit():
    rng = np.random.default_rng(0)
    y = rng.normal(0.2, size=(60, 2)) + rng.normal(size=(60, 1))
    parts = {name: esteq.fit(lambda y, t: y - t, y[:, i], init=0) for i, name in enumerate("ab")}
    joint = esteq.fit(lambda y, t: y - t, y, init=[0, 0])
    assert_allclose(esteq.stack(parts, units="rows").adjusted_pvalues(), joint.adjusted_pvalues(), 1e-6)


@pytest.mark.parametrize("alternative", SIDES)
def test_one_side_of_a_mean_agrees_with_scipy(alternative):
    y = np.random.default_rng(0).normal(0.3, size=15)
    fit, theirs = (
        esteq.ols(y, np.ones((15, 1)), cov="model"),
        stats.ttest_1samp(y, 0.1, alternative=alternative),
    )
    assert_allclose(fit.wald(value=0.1, alternative=alternative).pvalue, theirs.pvalue)
    assert_allclose(fit.conf_int(0.9, alternative=alternative), [theirs.confidence_interval(0.9)])
    z = (y - 0.1).sum() / np.linalg.norm(y - 0.1)
    expected = stats.norm.sf(turned(z, alternative)) * (2 if alternative == "two-sided" else 1)
    assert_allclose(fit.with_cov("HC0").score_test(0, 0.1, alternative=alternative).pvalue, expected)


def test_a_side_is_that_of_the_estimate_and_ends_with_its_range():
    estimate = esteq.Estimate.from_cov({"a": 1.0, "b": 3.0}, np.eye(2))
    falling = estimate.transform(lambda t: 1 / (1 + np.exp(t["a"])))
    assert_allclose(falling.wald(alternative="less").pvalue, stats.norm.sf(1))
    assert_allclose(falling.conf_int(alternative="less"), [[0, falling.conf_int(0.9)[0, 1]]])
    assert_allclose(falling.conf_int(alternative="greater"), [[falling.conf_int(0.9)[0, 0], 1]])
    test = estimate.wald("b = a", alternative="greater")
    assert_allclose(test.pvalue, stats.norm.sf(2**0.5))
    assert "z = 1.41, one-sided p" in repr(test)
    with pytest.raises(esteq.InputError, match="one restriction"):
        estimate.wald(alternative="less")


def test_false_discovery_rates_are_those_of_statsmodels():
    from statsmodels.stats.multitest import multipletests

    estimate = esteq.Estimate.from_cov([2.9, -0.4, 2.1, 2.2, 1.2], np.eye(5))
    expected = multipletests(estimate.pvalues, method="fdr_bh")[1]
    assert_allclose(estimate.adjusted_pvalues("benjamini-hochberg"), expected)
