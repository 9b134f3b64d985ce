"""Working scales: limits are found inside an inverse link and mapped back, and tests agree with them."""

import math
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from scipy.special import expit, logit

import esteq

RNG = np.random.default_rng(0)
X = pd.DataFrame({"one": 1.0, "a": RNG.normal(size=120), "b": RNG.normal(size=120)})
y = (RNG.random(120) < expit(X @ [0.4, 0.6, -0.2])).astype(float)
THEIRS = sm.Logit(y, X).fit(disp=0, cov_type="HC0")
LIMITS, P = THEIRS.conf_int().to_numpy(), THEIRS.pvalues.to_numpy()


@pytest.fixture(scope="module")
def fit():
    return esteq.glm(y, X, family="binomial")


def opaque(f):
    """The same function, past the reach of the recorder."""
    return lambda x: float(f(np.float64(float(x))))


# Each is monotone, with its null value. Every one of those is the image of 0.
ENDINGS = {
    "exp": (np.exp, 1),
    "percent": (lambda x: 100 * (np.exp(x) - 1), 0),
    "per hundred": (lambda x: 100 * np.exp(x), 100),
    "efficacy": (lambda x: 1 - np.exp(x), 0),
    "expm1": (np.expm1, 0),
    "reciprocal": (lambda x: 1 / np.exp(2 * x), 1),
    "ten": (lambda x: 10**x, 1),
    "e": (lambda x: np.e**x, 1),
    "exp2": (np.exp2, 1),
    "root": (lambda x: np.sqrt(np.exp(x)), 1),
    "logistic": (lambda x: 1 / (1 + np.exp(-x)), 0.5),
    "fraction": (lambda x: np.exp(x) / (1 + np.exp(x)), 0.5),
    "complement": (lambda x: 1 - 1 / (1 + np.exp(x)), 0.5),
    "negative power": (lambda x: np.exp(x) * (1 + np.exp(x)) ** -1, 0.5),
    "stable": (lambda x: np.where(x > 0, 1 / (1 + np.exp(-x)), np.exp(x) / (1 + np.exp(x))), 0.5),
    "expit": (expit, 0.5),
    "expit percent": (lambda x: 100 * expit(x), 50),
    "odds": (lambda x: expit(x) / (1 - expit(x)), 1),
    "norm.cdf": (lambda x: stats.norm.cdf(x), 0.5),
    "bound norm.cdf": (stats.norm.cdf, 0.5),
    "norm.sf": (lambda x: stats.norm.sf(x, scale=2), 0.5),
    "erf": (lambda x: (1 + special.erf(x / np.sqrt(2))) / 2, 0.5),
    "tanh": (np.tanh, 0),
    "tanh by hand": (lambda x: (np.exp(2 * x) - 1) / (np.exp(2 * x) + 1), 0),
    "cloglog": (lambda x: 1 - np.exp(-np.exp(x)), 1 - 1 / np.e),
    "survival": (lambda x: np.exp(-np.exp(x)), 1 / np.e),
}


@pytest.mark.parametrize("wrap", [lambda f: f, opaque], ids=["recorded", "opaque"])
@pytest.mark.parametrize(("f", "null"), ENDINGS.values(), ids=ENDINGS)
def test_a_function_that_ends_in_an_inverse_link(fit, f, null, wrap):
    result = fit["a"].transform(wrap(f))
    assert_allclose(result.conf_int()[0], np.sort(f(LIMITS[1])), rtol=1e-6)
    assert_allclose(result.pvalues, P[1], rtol=1e-5)
    assert_allclose(result.null, null, atol=1e-9)
    slope = (f(fit.params[1] + 1e-6) - f(fit.params[1] - 1e-6)) / 2e-6
    assert_allclose(result.se, abs(slope) * THEIRS.bse["a"], rtol=1e-6)
    assert np.sign(result.statistic) == np.sign(result.params - null)
    assert_allclose(result.wald().pvalue, P[1], rtol=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, opaque], ids=["recorded", "opaque"])
@pytest.mark.parametrize(
    "f",
    [
        np.square,
        np.log,
        lambda x: 1 / x,
        lambda x: 1000 + 3 * x,
        lambda x: (1000 + x) ** 2,
        lambda x: x * np.exp(x),
        lambda x: np.exp(x) + np.exp(2 * x),
        lambda x: np.log(np.exp(x)),
        lambda x: 1 / np.expm1(x),
    ],
)
def test_other_functions_stay_symmetric(fit, f, wrap):
    result = fit["a"].transform(wrap(f))
    assert_allclose(result.conf_int().mean(), result.params[0])
    assert_allclose(result.statistic, result.params / result.se)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    link=st.sampled_from([np.exp, np.expm1, expit, special.ndtr, np.tanh]),
    factor=st.sampled_from([-100, -1, 0.3, 1, 7]),
    shift=st.sampled_from([-2, -0.5, 0, 0.25, 1]),
)
def test_the_interval_at_one_minus_p_ends_at_the_null(fit, link, factor, shift):
    result = fit["b"].transform(lambda x: shift + factor * link(x))
    assert_allclose(result.conf_int()[0], np.sort(shift + factor * link(LIMITS[2])), rtol=1e-6)
    reach = shift + factor * link(np.array([-700.0, 700]))
    assert_allclose(
        result.null, 0 if reach.min() < -1e-9 and reach.max() > 1e-9 else shift + factor * link(0), atol=1e-12
    )
    if 1e-8 < (p := result.pvalues[0]) < 1:
        assert abs(result.conf_int(1 - p) - result.null).min() < 1e-6


@pytest.mark.parametrize("exp", [np.exp, lambda x: math.exp(float(x))])
def test_each_value_has_its_own_scale(fit, exp):
    mixed = fit.transform(lambda b: {"ratio": exp(b[1]), "plain": b[2], "both": [b[0], 1 / (1 + exp(-b[0]))]})
    assert_allclose(mixed.conf_int(), [np.exp(LIMITS[1]), LIMITS[2], LIMITS[0], expit(LIMITS[0])], rtol=1e-6)
    assert_allclose(mixed.pvalues, P[[1, 2, 0, 0]], rtol=1e-5)
    assert "log, for the limits and the test against 1: 'ratio'" in str(mixed)
    assert_allclose(mixed.to_frame()["null"], [1, 0, 0, 0.5])
    for part in mixed["both"], mixed[2:], pickle.loads(pickle.dumps(mixed))[[2, 3]]:
        assert_allclose(part.conf_int(), mixed.conf_int()[2:])


def test_an_inner_function_need_not_be_linear(fit):
    inner = fit.transform(lambda b: b["a"] / b["one"])
    assert_allclose(fit.transform(lambda b: np.exp(b["a"] / b["one"])).conf_int(), np.exp(inner.conf_int()))


def test_equal_estimates_are_not_one_estimate():
    tied = esteq.Estimate.from_cov([0.3, 0.3], np.eye(2) / 10)
    share = tied.transform(lambda b: np.exp(b[0]) / (1 + np.exp(b[0]) + np.exp(b[1])))
    assert_allclose(share.conf_int().mean(), share.params[0])


def test_rounded_and_tiny_ratios(fit):
    assert_allclose(fit.transform(lambda b: np.round(np.exp(b[1]), 4)).pvalues, P[1], rtol=0.02)
    for f, decimals in (np.exp, 2), (np.exp, 4), (expit, 3), (lambda x: 100 * np.expm1(x), 1):
        rounded = fit["a"].transform(lambda x, f=f, decimals=decimals: round(float(f(x)), decimals))
        assert_allclose(rounded.conf_int()[0], f(LIMITS[1]), rtol=0.05)
        assert_allclose(rounded.null, f(0), atol=1e-9)
    for f in lambda x: 5 + x, lambda x: (2 + x) ** 2:
        assert fit["a"].transform(lambda x, f=f: round(float(f(x)), 3)).null == 0
    for exp in np.exp, opaque(np.exp):
        assert_allclose(fit.transform(lambda b, exp=exp: exp(b[1] / 1e5)).pvalues, P[1], rtol=1e-3)


def test_a_transform_of_a_transform(fit):
    ratios = fit.exp()
    for exp in (
        ratios["a"].transform(lambda r: 100 * (r - 1)),
        ratios["a"].transform(opaque(lambda r: 100 * (r - 1))),
    ):
        assert_allclose(exp.conf_int()[0], 100 * np.expm1(LIMITS[1]), rtol=1e-6)
    assert_allclose(ratios.transform(lambda r: r / (1 + r)).conf_int(), expit(LIMITS), rtol=1e-6)
    assert_allclose(ratios.transform(np.log).conf_int(), LIMITS, rtol=1e-6)
    gap = fit.transform(lambda b: b[1] - b[2])
    assert_allclose(ratios.transform(lambda r: r["a"] / r["b"]).conf_int(), np.exp(gap.conf_int()))
    risks = fit.predict([[1, 1, 0], [1, 0, 0]])
    odds_ratio = risks.transform(lambda p: p[0] / (1 - p[0]) / (p[1] / (1 - p[1])))
    assert_allclose(odds_ratio.conf_int()[0], np.exp(LIMITS[1]), rtol=1e-6)


def test_exp(fit):
    ratios = fit.exp()
    assert ratios.names == fit.names and fit.transform(np.exp).names[1] == "exp(a)"
    assert_allclose(ratios.to_frame(), fit.transform(np.exp).to_frame())
    assert_allclose(ratios.cov, np.outer(ratios.params, ratios.params) * THEIRS.cov_params(), rtol=1e-6)
    assert_allclose(ratios.conf_int(simultaneous=True), np.exp(fit.conf_int(simultaneous=True)))
    assert_allclose(ratios.with_cov("HC3").conf_int(), np.exp(fit.with_cov("HC3").conf_int()))
    assert f"[{np.exp(LIMITS[1, 0]):.3f}, {np.exp(LIMITS[1, 1]):.3f}]" in esteq.table(ratios).to_text()
    far = esteq.Estimate.from_cov([800, -800], 400**2 * np.eye(2)).exp()
    assert_allclose(far.pvalues, 2 * stats.norm.sf(2))
    assert "0.0455" in str(far)


def test_a_plot_of_ratios_marks_one(fit):
    ax = fit.exp().plot()
    assert ax.get_xscale() == "log" and list(ax.lines[-1].get_xdata()) == [1, 1]


def test_wald_tests_agree_with_the_limits(fit):
    ratios, upper = fit.exp(), np.exp(LIMITS[1, 1])
    for test in (
        ratios.wald(f"a = {upper}"),
        ratios.wald("a", upper),
        ratios.wald({"a": 2}, 2 * upper),
        fit.wald(f"exp(a) = {upper}"),
        fit.wald(lambda b: np.exp(b["a"]), upper),
    ):
        assert_allclose(test.pvalue, 0.05, rtol=1e-5)
    assert_allclose(ratios.wald().statistic, fit.wald().statistic)
    assert_allclose(ratios.wald("a = b = 1").statistic, fit.wald(["a", "b"]).statistic)
    assert_allclose(ratios.wald("a = b").statistic, fit.wald("a = b").statistic)
    assert_allclose(ratios.wald([0, 1, -1]).statistic, fit.wald("a = b").statistic)
    for arguments in ("a = 0",), ("a", 0), ("a = -1",):
        with pytest.raises(esteq.InputError, match="cannot take"):
            ratios.wald(*arguments)


@pytest.mark.parametrize(
    ("scale", "link", "inverse"),
    [
        ("log", np.log, np.exp),
        ("logit", logit, expit),
        ("cloglog", lambda p: np.log(-np.log(1 - p)), lambda u: 1 - np.exp(-np.exp(u))),
    ],
)
def test_a_scale_that_is_asked_for(fit, scale, link, inverse):
    def risk(b):
        return np.mean(expit(X.to_numpy() @ b))

    asked, by_hand = fit.transform(risk, scale=scale), fit.transform(lambda b: link(risk(b)))
    assert_allclose(asked.conf_int(), inverse(by_hand.conf_int()))
    assert_allclose(
        [asked.pvalues, asked.se, asked.null], [by_hand.pvalues, fit.transform(risk).se, [inverse(0)]]
    )
    with pytest.raises(esteq.InputError, match=r"needs values that are.*'value'"):
        fit.transform(lambda b: -risk(b), scale=scale)


def test_the_identity_and_unknown_scales(fit):
    plain = fit.transform(np.exp, scale="identity")
    assert_allclose(plain.conf_int()[:, 1], plain.params + stats.norm.ppf(0.975) * plain.se)
    assert_array_equal(plain.null, 0)
    for scale in "logs", np.log, ["log"]:
        with pytest.raises(esteq.InputError, match="Unknown scale"):
            fit.transform(np.exp, scale=scale)


@pytest.mark.filterwarnings("ignore:The .* link function does not respect")
@pytest.mark.parametrize(
    ("family", "link", "theirs"),
    [
        ("binomial", "logit", "Logit"),
        ("binomial", "probit", "Probit"),
        ("binomial", "cloglog", "CLogLog"),
        ("binomial", "cauchit", "Cauchy"),
        ("poisson", "log", "Log"),
        ("poisson", "sqrt", "Sqrt"),
        ("poisson", "identity", "Identity"),
        ("gamma", "inverse", "InversePower"),
        ("gamma", "inverse_squared", "InverseSquared"),
    ],
)
def test_predictions_use_their_link(family, link, theirs):
    mapping = getattr(sm.families.links, theirs)()
    model = esteq.glm(y if family == "binomial" else y + 2, X, family=family, link=link)
    means, predictors = model.predict(X[:9]), model.predict(X[:9], linear=True)
    assert_allclose(means.conf_int(), np.sort(mapping.inverse(predictors.conf_int())))
    assert_allclose(means.se, abs(mapping.inverse_deriv(predictors.params)) * predictors.se)
    assert_allclose(model.average_prediction({"a": X.a[0], "b": X.b[0]}).conf_int(), means[0].conf_int())


def test_simulated_coverage_follows_the_scale():
    def run(truth, f):
        return esteq.simulate(
            lambda rng: rng.normal(0.5, 2, 10),
            lambda y: esteq.fit(lambda y, m: y - m, y, init=0).transform(f),
            truth=truth,
            reps=30,
            seed=1,
            workers=1,
        )

    assert_allclose(run(np.exp(0.5), np.exp).lower, np.exp(run(0.5, lambda m: m).lower))


@pytest.mark.parametrize("interval", ["mean", "observation"])
def test_a_transform_of_many_predictions_is_linear_in_memory(interval):
    new = np.tile(X, (250, 1))
    predicted = esteq.ols(y, X).predict(new, interval=interval)
    tracemalloc.start()
    limits, peak = predicted.transform(np.exp).conf_int(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * new.nbytes
    assert_allclose(limits, np.exp(predicted.conf_int()))
    few = predicted[:120]
    assert_allclose(few.transform(np.sum).se ** 2, few.cov.sum())
    assert_allclose(few.transform(np.cumsum).cov[-1, 0], few.cov[0].sum())
    if interval == "mean":
        assert_allclose(predicted.transform(np.mean).se, few.transform(np.mean).se)
    else:
        with pytest.raises(esteq.InputError, match="20,000 new observations"):
            predicted.transform(np.mean)
    with pytest.raises(esteq.InputError, match="Select some"):
        predicted.wald()


def test_a_rescaled_odds_ratio_is_tested_against_no_effect():
    """Zhang and Yu's risk ratio is logistic in the log odds ratio, but is 1 where that is 0, not at its midpoint."""
    fit = esteq.glm(y, X, family="binomial", cov="HC0")
    ratio = fit.transform(lambda b: np.exp(b[1]) / (0.7 + 0.3 * np.exp(b[1])))
    for one, null in (ratio, 1), (pickle.loads(pickle.dumps(100 * ratio)), 100):
        assert_allclose([one.null[0], one.pvalues[0], one.wald().pvalue], [null, P[1], P[1]], rtol=1e-6)


@pytest.mark.parametrize(
    "truncated", [lambda b: np.maximum(b, 0), lambda b: np.clip(b, 0, 9), lambda b: max(b, 0)]
)
def test_a_truncated_estimate_near_its_bound_is_not_fixed(truncated):
    paper = esteq.Estimate.from_cov([-0.02, -1, 3], 0.07**2 * np.eye(3))
    found = paper.transform(lambda b: [truncated(b[0]), truncated(b[1]), truncated(b[2]), 5])
    assert_allclose(found.se, [0.07, 0, 0.07, 0], atol=1e-9)
    assert "bends nearby" in str(found)
