"""Tests and sets on panels as they come: with dropped rows, and with absorbed effects."""

import numpy as np
import pandas as pd
import pytest

import esteq
from esteq.cov import Bootstrap, Jackknife


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(240, 4)), columns=["y", "d", "z1", "z2"])
    frame["d"] += frame.z1 + frame.z2
    frame.loc[::11, "y"] = np.nan
    return frame.assign(firm=np.arange(240) // 6, year=np.arange(240) % 6, region=np.arange(240) // 60)


@pytest.mark.parametrize(
    "options",
    [
        {"cluster": "firm"},
        {"cluster": "firm", "cov": "small-sample"},
        {"cov": Jackknife("firm")},
        {"cov": Bootstrap(19, cluster="firm", strata="region", seed=0)},
        {"cov": Bootstrap(19, block=2, time="firm", seed=0)},
    ],
)
def test_dropped_rows_change_no_test_of_instruments(panel, options):
    gappy, whole = (esteq.iv("y ~ [d ~ z1 + z2]", frame, **options) for frame in (panel, panel.dropna()))
    assert gappy.j_test().statistic == pytest.approx(whole.j_test().statistic)
    np.testing.assert_allclose(gappy.confidence_set("d"), whole.confidence_set("d"), rtol=1e-6)


def test_a_likelihood_ratio_counts_absorbed_levels(panel):
    absorbed = esteq.ols("y ~ d + z1 | firm + year", panel).lr_test(esteq.ols("y ~ d | firm", panel))
    dummies = esteq.ols("y ~ d + z1 + C(firm) + C(year)", panel).lr_test(esteq.ols("y ~ d + C(firm)", panel))
    assert absorbed.df == dummies.df == 6
    assert absorbed.pvalue == pytest.approx(dummies.pvalue)


def test_an_inequality_is_answered_with_the_keyword(panel):
    with pytest.raises(esteq.InputError, match="alternative="):
        esteq.ols("y ~ d", panel).wald("d > 0")


@pytest.mark.parametrize("cov", ["CR1", "small-sample"])
def test_one_sided_simultaneous_limits_mirror_each_other(panel, cov):
    fit = esteq.ols("y ~ d + z1 | year", panel, cluster="firm", cov=cov)
    upper = fit.conf_int(simultaneous=True, alternative="less")[:, 1]
    lower = fit.conf_int(simultaneous=True, alternative="greater")[:, 0]
    np.testing.assert_allclose(upper - fit.params, fit.params - lower, rtol=0.01)
    assert (fit.conf_int(alternative="less")[:, 1] < upper).all()
    assert (upper < fit.conf_int(simultaneous=True)[:, 1]).all()


def test_a_gravity_model_has_the_wild_test_of_its_dummies():
    rng, n = np.random.default_rng(0), 16
    trade = pd.DataFrame(np.argwhere(np.ones((n, n, 7))), columns=["o", "d", "t"]).query("o != d")
    trade["tariff"], sizes = rng.normal(size=len(trade)), 2 * rng.normal(size=n)
    noise = 0.5 * rng.normal(size=len(trade))
    trade["flow"] = np.exp(15 + sizes[trade.o] + sizes[trade.d] + noise) * (rng.random(len(trade)) > 0.2)
    fit = esteq.glm("flow ~ tariff | o^t + d^t + o^d", trade, family="poisson", cluster="o")
    # "flow ~ tariff + C(d):C(t) | o^t + o^d" takes half a minute to give this.
    assert fit.wild_test("tariff", draws=999, seed=0).pvalue == pytest.approx(0.936, abs=0.002)


@pytest.mark.parametrize("k", [1, 2, -1])
def test_a_lag_by_time_needs_no_order_and_sees_gaps(panel, k):
    gappy = panel.sample(frac=0.8, random_state=0).assign(firm=lambda frame: "f" + frame.firm.astype(str))
    moved = gappy[["firm", "year", "y"]].assign(year=gappy.year + k).rename(columns={"y": "other"})
    by_hand = esteq.ols("y ~ other + d | year", gappy.merge(moved, how="left"), cluster="firm")
    fit = esteq.ols(f"y ~ lag(y, {k}, by=firm, time=year) + d | year", gappy, cluster="firm")
    assert fit.nobs == by_hand.nobs
    np.testing.assert_allclose([fit.params, fit.se], [by_hand.params, by_hand.se])


def test_the_time_of_a_lag_is_no_regressor_and_must_name_one_row(panel):
    fit = esteq.ols("y ~ lag(d, by=firm, time=year)", panel)
    np.testing.assert_allclose(fit.marginal_effects().params, fit.params[1:], rtol=1e-6)
    with pytest.raises(esteq.InputError, match="ambiguous"):
        esteq.ols("y ~ lag(d, time=year)", panel)
    with pytest.raises(esteq.InputError, match="regular grid"):
        esteq.ols("y ~ lag(d, by=firm, time=np.log(year % 100 + 1))", panel)
