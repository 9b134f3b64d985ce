"""Percentile and bootstrap-t intervals, replicates of derived estimates, strata and blocks."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import esteq
from esteq import CovarianceError, InputError
from esteq.cov import HAC, Bootstrap, Survey
from esteq.cov.draws import simple

rng = np.random.default_rng(3)
N = 60
x, g = rng.normal(size=N), np.arange(N) // 4
y = 3 + x + rng.lognormal(size=N)
X = np.column_stack([np.ones(N), x])
frame = pd.DataFrame({"y": y, "x": x, "g": g, "s": g % 3})
boot = esteq.ols("y ~ x", frame, cov=Bootstrap(199, seed=1))


def mean(y=y, **options):
    return esteq.fit(lambda y, m: y - m, y, init=0, **options)


def ends(values):
    return np.sort(values, axis=0)[[4, -5]].T


def test_percentiles_are_order_statistics_of_the_transformed_replicates():
    a, b = boot.replicates.T
    ratio = boot.transform(lambda t: t[0] / t[1])
    for estimate, values in [
        (boot, boot.replicates),
        (boot["x"], b),
        (boot.exp()[0], np.exp(a)),
        (ratio, a / b),
        (ratio.exp(), np.exp(a / b)),
        (boot.transform(lambda t: {"r": t[0] / t[1], "s": t[1] ** 2})["s"], b**2),
        (ratio * boot[1] ** 2, a * b),
        (boot.predict({"x": [2.0]}), a + 2 * b),
        (esteq.ols(y, X).transform(lambda t: t[0] / t[1]).with_cov(Bootstrap(199, seed=1)), a / b),
        (pickle.loads(pickle.dumps(ratio))[0] + 1, a / b + 1),
        (pickle.loads(pickle.dumps(boot))[1] ** 2, b**2),
    ]:
        assert_allclose(estimate.replicates, values.reshape(199, -1))
        assert_allclose(estimate.conf_int(method="percentile"), ends(values.reshape(199, -1)))


def test_a_loop_variable_does_not_reach_back():
    powers = [boot.transform(lambda t: t[0] ** k) for k in (2, 3)]  # noqa: B023
    assert_allclose(powers[0].replicates[:, 0], boot.replicates[:, 0] ** 2)
    with pytest.raises(InputError, match="has changed"):
        powers[0].conf_int(method="bootstrap-t")


@pytest.mark.parametrize("clustered", [False, True])
def test_bootstrap_t_against_statsmodels_on_copied_rows(clustered):
    labels = g if clustered else np.arange(N)

    def fitted(drawn):
        rows = [np.flatnonzero(labels == unit) for unit in drawn]
        groups = np.repeat(np.arange(len(rows)), [len(part) for part in rows])
        rows = np.concatenate(rows)
        fit = sm.OLS(y[rows], X[rows]).fit(
            cov_type="cluster", cov_kwds={"groups": groups, "use_correction": False}
        )
        (a, b), V = fit.params, fit.cov_params()
        J = np.array([[0, 1], [1 / b, -a / b**2]])
        return np.array([b, a / b]), np.sqrt(np.diag(J @ V @ J.T))

    units = np.unique(labels)
    value, se = fitted(units)
    draws = (
        np.repeat(units, simple("pairs", 1, np.ones(len(units)), len(units), i).astype(int))
        for i in range(199)
    )
    t = np.array([(v - value) / s for v, s in map(fitted, draws)])
    expected = value[:, None] - ends(t)[:, ::-1] * se[:, None]
    fit = esteq.ols(y, X, cluster=g if clustered else None, cov=Bootstrap(199, seed=1))
    for same in (fit, pickle.loads(pickle.dumps(fit))):
        assert_allclose(same[1].conf_int(method="bootstrap-t")[0], expected[0])
    assert_allclose((fit[0] / fit[1]).conf_int(method="bootstrap-t")[0], expected[1], rtol=1e-3)
    assert_allclose(fit.exp().conf_int(method="bootstrap-t"), np.exp(fit.conf_int(method="bootstrap-t")))


@pytest.mark.parametrize("method", ["percentile", "bootstrap-t"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "bayesian"},
        {"kind": "wild"},
        {"kind": "wild", "weights": "webb"},
        {"strata": np.arange(300) % 4},
        {"block": 3},
    ],
)
@pytest.mark.parametrize("freq", [None, 1 + np.arange(300) % 2])
def test_every_scheme_is_near_wald_for_a_normal_mean(freq, options, method):
    fit = mean(np.random.default_rng(0).normal(size=300), freq=freq, cov=Bootstrap(399, seed=2, **options))
    assert_allclose(fit.conf_int(method=method), fit.conf_int(), atol=0.5 * fit.se[0])


def test_a_median_and_a_fixed_parameter():
    median = esteq.quantile("y ~ x", frame, cov=Bootstrap(79, seed=1))
    held = esteq.fit(
        lambda y, X, b: X * (y - X @ b)[:, None], y, X, init=[0, 1], fixed={1: 1}, cov=Bootstrap(79, seed=1)
    )
    for method in ("percentile", "bootstrap-t"):
        low, high = median.conf_int(method=method).T
        assert ((low < median.params) & (median.params < high)).all()
        assert_allclose(held.conf_int(method=method)[1], [1, 1])


@pytest.mark.filterwarnings("ignore:.*bootstrap replicates")
def test_bootstrap_t_beside_categories_that_resamples_lose():
    small = frame.assign(h=np.arange(N) // 3)
    slope = esteq.ols("y ~ x + C(h)", small, cov=Bootstrap(39, seed=1, workers=1))["x"]
    low, high = slope.conf_int(0.9, method="bootstrap-t")[0]
    assert slope.params - 5 * slope.se < low < slope.params < high < slope.params + 5 * slope.se


def test_replicates_without_a_value_are_never_dropped_in_silence():
    shifted = boot.transform(lambda t: np.sqrt(t[1] - np.sort(boot.replicates[:, 1])[10] + 1e-9))
    for method in ("percentile", "bootstrap-t"):
        with pytest.warns(RuntimeWarning, match="10 of 199 bootstrap replicates have no value"):
            assert np.isfinite(shifted.conf_int(method=method)).all()


def test_a_replicate_without_spread_opens_the_bootstrap_t():
    rare = mean(1.0 * (np.arange(30) < 2), cov=Bootstrap(199, seed=1))
    assert rare.conf_int(method="bootstrap-t")[0, 1] == np.inf


def test_refusals():
    with pytest.raises(CovarianceError, match="needs bootstrap replicates"):
        mean().conf_int(method="percentile")
    with pytest.raises(CovarianceError, match="need 1,999 replicates"):
        boot.conf_int(0.999, method="percentile")
    with pytest.raises(InputError, match="percentile"):
        boot.conf_int(method="percentil")
    with pytest.raises(InputError, match="Simultaneous"):
        boot.conf_int(simultaneous=True, method="percentile")
    with pytest.raises(CovarianceError, match="only one row in stratum 0"):
        mean(cov=Bootstrap(strata=np.arange(N).clip(0, 1)))
    with pytest.raises(InputError, match="more than one stratum"):
        mean(cluster=g).with_cov(Bootstrap(strata=x > 0))
    with pytest.raises(InputError, match="one series"):
        mean(cluster=g).with_cov(Bootstrap(block=3))
    with pytest.raises(CovarianceError, match="over half"):
        mean(cov=Bootstrap(block=40))
    for options in (
        {"time": g},
        {"block": 2, "cluster": g},
        {"block": 2, "kind": "wild"},
        {"weights": "webb"},
    ):
        with pytest.raises(InputError):
            Bootstrap(**options)


def test_strata_keep_their_sizes_and_give_the_survey_variance():
    assert mean(frame.s, cov=Bootstrap(20, strata=frame.s)).se < 1e-12
    pairs = np.arange(N) // 6, np.arange(N) // 3 % 2
    survey = mean(cov=Survey(*pairs))
    drawn = survey.with_cov(Bootstrap(1500, seed=1))
    assert_allclose([drawn.se, drawn.df], [survey.se, survey.df], rtol=0.05)
    by_name = esteq.ols("y ~ 1", frame, cluster="g").with_cov(Bootstrap(30, strata="s", seed=1))
    assert_allclose(by_name.se, mean(cov=Bootstrap(30, cluster=g, strata=5 - g % 3, seed=1)).se)
    assert_allclose(
        pickle.loads(pickle.dumps(by_name)).conf_int(0.8, method="bootstrap-t"),
        by_name.conf_int(0.8, method="bootstrap-t"),
    )


def test_blocks_give_the_circular_bartlett_variance_in_any_order():
    series, order = np.convolve(rng.normal(size=N + 4), np.ones(5), "valid"), rng.permutation(N)
    centred = series - series.mean()
    exact = sum((1 - abs(lag) / 6) * centred @ np.roll(centred, lag) for lag in range(-5, 6)) / N**2
    blocks = mean(series, cov=Bootstrap(1500, block=6, seed=1))
    assert_allclose(blocks.se, np.sqrt(exact), rtol=0.05)
    shuffled = mean(series[order], cov=HAC(2, time=order)).with_cov(Bootstrap(30, block=6, seed=1))
    assert_allclose(shuffled.replicates, blocks.replicates[:30])
