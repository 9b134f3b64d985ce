"""Estimates made from influence values."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import esteq
from esteq import Estimate
from esteq.cov import HAC, Bootstrap, Jackknife, Survey
from esteq.results.kinds.from_influence import InfluenceEstimate

rng = np.random.default_rng(0)
N = 120
df = pd.DataFrame({"x": rng.normal(size=N), "g": rng.integers(15, size=N), "w": rng.uniform(1, 3, N)})
df["y"], df["f"] = df.x + rng.normal(size=N), rng.integers(3, size=N)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cov": "HC1"},
        {"cluster": df.g},
        {"cluster": df.g, "cov": "CR1S"},
        {"cov": HAC(3)},
        {"cov": Survey(df.g % 2, df.g)},
    ],
)
def test_a_fits_influence_gives_its_covariance(options):
    fit = esteq.ols("y ~ x", df, weights="w", **options)
    made = Estimate.from_influence(fit.params, fit.influence, names=fit.names, **options)
    later = Estimate.from_influence(fit.params, fit.influence)
    for result in made, later.with_cov(**options), pickle.loads(pickle.dumps(later)).with_cov(**options):
        assert_allclose(result.cov, fit.cov, rtol=1e-10)
        assert_allclose(result.df, fit.df)
    assert_allclose(made.influence, fit.influence)
    assert_allclose(made.exp().with_cov("HC0").se, fit.with_cov("HC0").exp().se)


def test_columns_are_matched_by_name():
    fit = esteq.ols("y ~ x", df)
    frame = pd.DataFrame(fit.influence, columns=fit.names)
    assert Estimate.from_influence(fit.params, frame).names == fit.names
    assert_allclose(Estimate.from_influence(pd.Series(fit.params, fit.names), frame.iloc[:, ::-1]).se, fit.se)


@pytest.mark.parametrize(
    ("params", "values", "options", "message"),
    [
        ([0, 0], np.zeros((2, N)), {}, "a row for each"),
        (0, np.where(df.g == 3, np.nan, df.x), {}, "missing or infinite in row"),
        (0, df.w, {}, "mean zero"),
        (0, df.x, {"cov": "HC3"}, "only influence values"),
        (0, df.x, {"cov": Bootstrap()}, "only influence values"),
    ],
)
def test_refusals(params, values, options, message):
    with pytest.raises(esteq.EsteqError, match=message):
        Estimate.from_influence(params, values, **options)


def test_a_models_rows_weights_and_refits_are_kept():
    gaps = df.assign(y=df.y.where(df.index % 7 > 0))
    fit = esteq.ols("y ~ 1", gaps, weights="w", freq="f", cluster="g")
    y, mass = gaps.y.dropna().to_numpy(), fit.weights * fit.freq
    values = (y - fit.params)[:, None] / mass.sum()
    for rows in {"like": fit}, {"sample": fit._sample}:
        made = InfluenceEstimate.of(
            fit.params, values, refit=lambda m: [np.average(y, weights=mass * m)], **rows
        )
        assert_allclose(made.se, fit.se)
        assert_allclose(made.with_cov(cluster="f").se, fit.with_cov(cluster="f").se)
        loaded = pickle.loads(pickle.dumps(made))
        assert_allclose(loaded.with_cov(Jackknife()).se, fit.with_cov(Jackknife()).se)
        assert_allclose(loaded.with_cov(cluster=gaps.f).se, fit.with_cov(cluster="f").se)
