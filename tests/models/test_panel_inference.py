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
