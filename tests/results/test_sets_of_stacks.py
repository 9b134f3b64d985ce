"""Confidence sets and wild tests of a stack, against each member's own and the equations stacked by hand."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import esteq

rng = np.random.default_rng(0)
d = pd.DataFrame({"x": rng.normal(size=120), "g": np.arange(120) % 10})
d["w"] = d.x / 2 + rng.normal(size=120)
d["y"] = d.x + d.w / 2 + rng.normal(size=120) * (1 + abs(d.x))
d["b"] = 1.0 * (rng.random(120) < expit(d.x))
CRITICAL = stats.chi2.ppf(0.95, 1)


def quadratic_roots(means, matrix):
    """The t with (a − tb)² = c Var(a − tb)."""
    form = np.outer(means, means) - CRITICAL * matrix
    return np.sort(np.roots([form[1, 1], -2 * form[0, 1], form[0, 0]]))


@pytest.mark.parametrize("cluster", [None, "g"])
@pytest.mark.parametrize("key", ["line", "logit"])
def test_a_members_own_parameter_has_its_own_set_and_test(key, cluster):
    fits = {
        "line": esteq.ols("y ~ x + w", d, cluster=cluster),
        "logit": esteq.glm(
            "b ~ x + w", d, family="binomial", cluster=cluster, cov=None if cluster else "HC0"
        ),
    }
    both = pickle.loads(pickle.dumps(esteq.stack(fits)))
    assert_allclose(both.confidence_set(f"{key}.w"), fits[key].confidence_set("w"), rtol=1e-6)
    ours, own = both.wild_test([f"{key}.x", f"{key}.w"], seed=1), fits[key].wild_test(["x", "w"], seed=1)
    assert_allclose([ours.statistic, ours.pvalue], [own.statistic, own.pvalue], rtol=1e-6)


def test_a_difference_of_paired_means_is_the_mean_of_the_differences():
    both = esteq.stack({name: esteq.ols(f"{name} ~ 1", d, cluster="g") for name in "yw"})
    gaps, text = esteq.ols("I(y - w) ~ 1", d, cluster="g"), "y.Intercept - w.Intercept"
    assert_allclose(both.confidence_set(text), gaps.confidence_set(0), rtol=1e-7)
    assert both.wild_test(text, 0.2).pvalue == gaps.wild_test(0, 0.2).pvalue
    assert_allclose(both.confidence_set(text, test="wild"), gaps.confidence_set(0, test="wild"), rtol=1e-3)


def test_published_estimates_have_fiellers_set():
    top, bottom = esteq.Estimate.from_cov(2.0, 0.25), esteq.Estimate.from_cov(0.5, 0.09)
    both = esteq.stack({"a": top, "b": bottom})
    low, high = quadratic_roots([2, 0.5], np.diag([0.25, 0.09]))
    assert_allclose(both.confidence_set("a / b"), [[-np.inf, low], [high, np.inf]])
    with pytest.raises(esteq.CovarianceError, match="only its covariance"):
        both.wild_test("a / b")


def test_independent_samples_are_one_regression_with_interactions():
    halves = {name: esteq.ols("y ~ x", rows) for name, rows in zip("ab", (d[:60], d[60:]), strict=True)}
    both = esteq.stack(halves, units="independent")
    one = esteq.ols("y ~ 0 + half + half:x", d.assign(half=np.repeat(["a", "b"], 60)))
    assert_allclose(both.confidence_set("a.x"), one.confidence_set(2), rtol=1e-7)
    assert both.wild_test("a.x", 1, seed=2).pvalue == one.wild_test(2, 1, seed=2).pvalue
    # Each sample takes a share of the gap that follows its own variance, where least squares pools them.
    se = both.transform(lambda t: t["a"]["x"] - t["b"]["x"]).se[0]
    assert_allclose(both.confidence_set("a.x - b.x"), one.confidence_set(lambda b: b[2] - b[3]), atol=se / 5)


def test_a_member_may_be_a_function_of_its_fit():
    fit = esteq.glm("b ~ x", d, family="binomial", cov="HC0")
    both = esteq.stack({"odds": fit.exp(), "line": esteq.ols("y ~ x", d)})
    assert_allclose(both.confidence_set("odds.x"), np.exp(fit.confidence_set("x")), rtol=1e-5)
    assert both.wild_test("odds.x", seed=1, draws=199).pvalue == fit.wild_test("x", seed=1, draws=199).pvalue
    with pytest.raises(esteq.InputError, match="needs a likelihood"):
        both.confidence_set("line.x", test="likelihood")


def test_a_second_step_is_refused():
    mean = esteq.fit(lambda y, t: y - t["m"], d.y, init={"m": 0})
    spread = esteq.fit(
        lambda y, t: (y - t["a"]["m"]) ** 2 - t["v"], d.y, init={"v": 1}, given={"a": mean}, units="rows"
    )
    for result in spread, esteq.stack({"spread": spread}):
        with pytest.raises(esteq.CovarianceError, match="given earlier estimates"):
            result.confidence_set(0)


def test_a_function_that_has_changed_is_not_tested():
    fit = esteq.fit(lambda y, mean: y - mean, np.random.default_rng(0).normal(1, 1, 50), init=0)
    both = esteq.stack({f"times {k}": fit.transform(lambda mean: k * mean**3) for k in (1, 2)})  # noqa: B023
    for method in both.confidence_set, both.wild_test:
        with pytest.raises(esteq.InputError, match="Bind loop variables"):
            method("times 1")


@pytest.mark.parametrize("units", ["rows", "independent"])
def test_a_member_keeps_its_bounds(units):
    x, y = np.random.default_rng(0).normal(size=(2, 100))
    y += 0.1 - y.mean()
    free = esteq.fit(lambda x, t: x - t["m"], x, init={"m": 0})
    bounded = esteq.fit(lambda y, t: y - t["m"], y, init={"m": 1}, bounds={"m": (0, None)})
    both, limit = esteq.stack({"a": free, "b": bounded}, units=units), stats.chi2.ppf(0.95, 1)
    assert_allclose(
        both.confidence_set("b.m"), [[0, 0.1 + np.sqrt(limit * y.var() / (100 - limit))]], atol=1e-9
    )
    assert both.confidence_set("a.m")[0, 0] < 0
