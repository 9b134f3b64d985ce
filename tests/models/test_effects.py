"""Average predictions and marginal effects against statsmodels and closed forms."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from oracles import CASES, reference
from scipy.special import expit

import esteq


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=400), "size": rng.lognormal(0, 3, 400)})
    frame = frame.assign(
        a=rng.integers(2, size=400), g=rng.choice(list("pqr"), 400), k=rng.integers(3, size=400)
    )
    return frame.assign(y=(rng.random(400) < expit(frame.x + frame.a - 1)).astype(int))


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_marginal_effects_match_statsmodels(frame, link):
    oracle = getattr(smf, link)("y ~ x + a", frame).fit(disp=0, cov_type="HC0").get_margeff(dummy=True)
    for data in ("y ~ x + a", frame), esteq.design("y ~ x + a", frame):
        effects = esteq.glm(*data, family="binomial", link=link).marginal_effects()
        assert effects.names == ("x", "a")
        assert_allclose([effects.params, effects.se], [oracle.margeff, oracle.margeff_se], 1e-6)


def test_the_effect_and_its_stacked_form_match_r():
    data, r = reference("tests_logit_swiss")
    fit = esteq.glm(CASES["tests_logit_swiss"]["formula"], data, family="binomial")
    effect = fit.marginal_effects("income")
    assert_allclose([*effect.params, *effect.se], [r["ame_income"], r["se_ame_income_delta_HC0"]], 1e-7)

    def psi(y, X, t):
        p = expit(X @ t["beta"])
        return fit.psi(y, X, t["beta"]), t["beta"][1] * p * (1 - p) - t["slope"]

    stacked = esteq.fit(psi, *fit.data, init={"beta": fit.params, "slope": 0})
    assert_allclose(stacked["slope"].se, r["se_ame_income_stacked"], 1e-7)


def test_an_effect_runs_through_every_term(frame):
    fit = esteq.ols("y ~ x * a + I(x**2) + np.log(size)", frame)
    slope = fit.transform(lambda b: b["x"] + b["x:a"] * frame.a.mean() + 2 * b["I(x ** 2)"] * frame.x.mean())
    effect = fit.marginal_effects("x")
    assert_allclose([effect.params, effect.se], [slope.params, slope.se], 1e-7)
    assert_allclose(
        fit.marginal_effects("size").params, fit["np.log(size)"].params * (1 / frame["size"]).mean()
    )
    assert_allclose(fit.marginal_effects("x", at={"a": 0, "x": 0}).params, fit["x"].params)


def test_levels_are_compared_with_the_reference(frame):
    fit = esteq.ols("y ~ C(g, Treatment('q')) + C(k)", frame)
    effects = fit.marginal_effects()
    assert effects.names == ("g: p vs q", "g: r vs q", "k: 1 vs 0", "k: 2 vs 0")
    assert_allclose([effects.params, effects.se], [fit.params[1:], fit.se[1:]])


def test_a_spline_has_a_slope_up_to_its_ends(frame):
    spline, cubic = (esteq.ols(f"y ~ {term}", frame) for term in ("bs(x, df=3)", "x + I(x**2) + I(x**3)"))
    assert_allclose(spline.marginal_effects().params, cubic.marginal_effects().params, 1e-5)


@pytest.mark.parametrize(
    ("term", "slope", "values"),
    [
        ("v", lambda v: 1 + 0 * v, lambda d: expit(12 * d.x)),
        ("I(v + v**2)", lambda v: 1 + 2 * v, lambda d: expit(12 * d.x)),
        ("log(v)", lambda v: 1 / v, lambda d: expit(12 * d.x)),
        ("np.log1p(v)", lambda v: 1 / (1 + v), lambda d: d.a * d["size"] / 10),
        ("np.log1p(v)", lambda v: 1 / (1 + v), lambda d: d.a * d["size"] * 1e6),
        ("np.arcsinh(v)", lambda v: 1 / np.hypot(1, v), lambda d: d.a * d.x * 1e6),
        ("log(v)", lambda v: 1 / v, lambda d: 2000 + d.x),
        ("log(1 + v)", lambda v: 1 / (1 + v), lambda d: 1e-6 * (5 + d.x)),
    ],
)
def test_a_slope_is_found_at_any_scale(frame, term, slope, values):
    frame = frame.assign(v=values(frame))
    fit = esteq.ols(f"y ~ {term}", frame)
    effect, factor = fit.marginal_effects(), slope(frame.v).mean()
    assert_allclose([*effect.params, *effect.se], [factor * fit.params[1], factor * fit.se[1]], 2e-5)


def test_a_positive_variable_has_a_slope_at_zero(frame):
    fit = esteq.ols("y ~ v + I(v**2)", frame.assign(v=frame.x + 5))
    assert_allclose(fit.marginal_effects(at={"v": 0}).params, fit["v"].params, 1e-5)


def test_average_predictions_are_weighted_means_over_the_rows_used(frame):
    frame = frame.assign(x=frame.x.mask(frame.index < 9), w=frame.k)
    fit = esteq.glm("y ~ x + a * g", frame, family="binomial", weights="w")
    average = fit.average_prediction({"a": [0, 1], "g": "q"})
    used = frame[9:]
    assert average.names == ("a = 0, g = q", "a = 1, g = q")
    for a in 0, 1:
        each = fit.predict(used.assign(a=a, g="q"))
        mean = each.transform(lambda p: p @ used.w.to_numpy() / used.w.sum())
        assert_allclose([average.params[a], average.se[a]], [mean.params[0], mean.se[0]], 1e-6)


@pytest.mark.parametrize(
    ("formula", "ask", "words"),
    [
        ("y ~ I(k > 1)", lambda fit: fit.marginal_effects(), "jumps as 'k'"),
        ("y ~ I(x > 1)", lambda fit: fit.marginal_effects(), "jumps as 'x'"),
        ("y ~ I(k * (k > 1))", lambda fit: fit.marginal_effects(), "jumps as 'k'"),
        ("y ~ sqrt(k)", lambda fit: fit.marginal_effects(), "jumps as 'k'"),
        ("y ~ x", lambda fit: fit.marginal_effects("xx"), "Did you mean 'x'"),
        ("y ~ x", lambda fit: fit.average_prediction({"a": 1}), "Unknown variable"),
        ("y ~ g", lambda fit: fit.average_prediction({"g": "z"}), "level 'z'"),
        ("y ~ 1", lambda fit: fit.marginal_effects(), "no effect"),
    ],
)
def test_what_has_no_answer_is_refused(frame, formula, ask, words):
    with pytest.raises(esteq.InputError, match=words):
        ask(esteq.ols(formula, frame))


def test_columns_that_a_formula_made_keep_their_meaning():
    rng = np.random.default_rng(0)
    frame = {
        "b": rng.integers(2, size=90),
        "x": rng.normal(size=90),
        "z": rng.normal(size=90),
        "g": [*"abc"] * 30,
    }
    expected = esteq.glm("b ~ x * z + g", frame, family="binomial")
    fit = esteq.glm(*esteq.design("b ~ x * z + g", frame), family="binomial")
    assert_allclose(fit.marginal_effects(["g[T.b]", "g[T.c]"]).params, expected.marginal_effects("g").params)
    with pytest.raises(esteq.InputError, match="'x:z' changes with 'x'"):
        fit.average_prediction({"x": [0, 1]})
    both = fit.average_prediction({"x": 0, "x:z": 0})
    assert_allclose(both.params, expected.average_prediction({"x": 0}).params)


def test_new_rows_of_a_matrix_are_matched_by_name(frame):
    fit = esteq.ols(frame.y, frame[["x", "a"]])
    assert_allclose(fit.predict(frame[:2]).params, fit.fitted[:2])
    for row in frame[["a", "x"]].iloc[1], frame[["x", "a"]].iloc[1].reset_index(drop=True):
        assert_allclose(fit.predict(row).params, fit.fitted[1])
