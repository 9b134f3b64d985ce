"""Generalised linear models against R and statsmodels."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from oracles import CASES, reference

import esteq
from esteq import ConvergenceError, IdentificationError, InputError

OPTIONS = {
    "logit_swiss": {"family": "binomial"},
    "probit_swiss": {"family": "binomial", "link": "probit"},
    "cloglog_swiss": {"family": "binomial", "link": "cloglog"},
    "logit_cluster_ohio": {"family": "binomial"},
    "poisson_offset_insurance": {"family": "poisson"},
    "poisson_cluster_epil": {"family": "poisson"},
    "binomial_trials_menarche": {"family": "binomial"},
    "gamma_log_trees": {"family": "gamma", "link": "log"},
    "invgauss_log_trees": {"family": "inverse_gaussian", "link": "log"},
    "invgauss_canonical_mtcars": {"family": "inverse_gaussian"},
    "negbin_quine": {"family": "negative_binomial"},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_matches_r(name):
    frame, r = reference(name)
    formula = CASES[name]["formula"]
    fit = esteq.glm(formula, frame, **OPTIONS[name])
    r = {key.removesuffix("_observed"): value for key, value in r.items()}
    assert_allclose(fit.params, r["coef"], 1e-7)
    for kind in "model", "HC0", "HC1", "HC2", "HC3":
        if f"se_{kind}" in r:
            assert_allclose(fit.with_cov(kind).se, r[f"se_{kind}"], 1e-7, err_msg=kind)
    for key in r.keys() & {"deviance", "loglik"}:
        assert_allclose(getattr(fit, key), r[key], 1e-7, err_msg=key)
    if (dispersion := r.get("pearson_dispersion", r.get("dispersion", 1))) != 1:
        assert_allclose(fit.dispersion, dispersion, 1e-7)
    if "se_CR1" in r:
        assert_allclose(fit.with_cov(cluster="id" if "id" in frame else "subject").se, r["se_CR1"], 1e-7)
    assert abs(np.column_stack([*_blocks(fit.psi(*fit.data, fit.params))]).mean(axis=0)).max() < 1e-6


def _blocks(returned):
    return returned if isinstance(returned, tuple) else [returned]


def test_a_known_theta_matches_r():
    frame, r = reference("negbin_quine")
    fit = esteq.glm(CASES["negbin_quine"]["formula"], frame, family="negative_binomial", theta=r["coef"][-1])
    assert_allclose(fit.se, r["se_HC0_observed_theta_fixed"], 1e-7)


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(1)
    x, g = rng.uniform(size=400), rng.choice(list("abc"), 400)
    mu = 2 + 2 * x + (g == "b")
    outcomes = {"amount": rng.gamma(8, mu / 8), "count": rng.poisson(rng.gamma(3, mu / 3))}
    return pd.DataFrame({"x": x, "g": g, "event": rng.random(400) < mu / 9, **outcomes}).astype(
        {"event": int}
    )


L = sm.families.links


@pytest.mark.parametrize(
    ("outcome", "options", "family", "link"),
    [
        ("amount", {}, sm.families.Gaussian, L.Identity),
        ("amount", {"link": "log"}, sm.families.Gaussian, L.Log),
        ("amount", {"link": "inverse"}, sm.families.Gaussian, L.InversePower),
        ("amount", {"family": "gamma"}, sm.families.Gamma, L.InversePower),
        ("amount", {"family": "gamma", "link": "identity"}, sm.families.Gamma, L.Identity),
        ("count", {"family": "poisson", "link": "sqrt"}, sm.families.Poisson, L.Sqrt),
        ("count", {"family": "poisson", "link": "identity"}, sm.families.Poisson, L.Identity),
        ("count", {"family": "tweedie", "power": 1.5}, lambda link: sm.families.Tweedie(link, 1.5), L.Log),
        ("event", {"family": "binomial", "link": "log"}, sm.families.Binomial, L.Log),
        ("event", {"family": "binomial", "link": "identity"}, sm.families.Binomial, L.Identity),
        ("event", {"family": "binomial", "link": "cauchit"}, sm.families.Binomial, L.Cauchy),
    ],
)
@pytest.mark.parametrize("right", ["x + g", "0 + g + x"])
def test_other_links_match_statsmodels(frame, outcome, options, family, link, right):
    fit = esteq.glm(f"{outcome} ~ {right}", frame, **options)
    with warnings.catch_warnings(action="ignore"):
        model = sm.GLM(frame[outcome], np.asarray(fit.data[1]), family(link()))
        oracle = model.fit(cov_type="HC0", tol=1e-13, tol_criterion="params")
    assert_allclose(fit.params, oracle.params, 1e-6)
    assert_allclose(fit.se, oracle.bse, 1e-6)
    assert_allclose([fit.deviance, fit.dispersion], [oracle.deviance, oracle.pearson_chi2 / 396], 1e-7)


def test_the_outcome_may_be_in_any_unit(frame):
    small, large = (esteq.glm(f"I(amount * {c}) ~ x", frame, family="gamma") for c in (1e-8, 1e8))
    assert_allclose(small.params * 1e-16, large.params, 1e-7)
    counts = [esteq.glm(f"I(count * {c}) ~ x", frame, family="poisson")["x"] for c in (1, 1e9)]
    assert_allclose(counts[0].se, counts[1].se, 1e-7)


def test_trials_may_be_a_keyword_and_an_empty_row_is_no_observation():
    frame, r = reference("binomial_trials_menarche")
    frame.loc[len(frame), ["Menarche", "Total", "Age"]] = 0, 0, 12
    fit = esteq.glm("Menarche ~ Age", frame, family="binomial", trials="Total", cov="HC1")
    assert_allclose([*fit.se, fit.deviance], [*r["se_HC1"], r["deviance"]], 1e-7)


def test_predictions_with_an_offset_have_one_row_each():
    frame, _ = reference("poisson_offset_insurance")
    oracle = smf.poisson("Claims ~ young", frame, offset=frame.log_holders).fit(disp=0).predict()
    for fit in (
        esteq.glm("Claims ~ young + offset(log_holders)", frame, family="poisson"),
        esteq.glm("Claims ~ young", frame, family="poisson", offset="log_holders"),
    ):
        assert_allclose(pickle.loads(pickle.dumps(fit)).predict(frame[:3]).params, oracle[:3], 1e-7)
        assert_allclose(
            fit.predict(frame[:3], offset=0).params, oracle[:3] / np.exp(frame.log_holders[:3]), 1e-7
        )
        assert_allclose(
            fit.average_prediction({"log_holders": 0}).params, fit.predict(offset=0).params.mean()
        )
    fit = esteq.glm("Claims ~ young", frame, family="poisson", offset=frame.log_holders)
    assert_allclose(fit.predict(frame[:3], offset=frame[["log_holders"]][:3]).params, oracle[:3], 1e-7)
    with pytest.raises(InputError, match="has an offset"):
        fit.predict(frame[:3])


def test_a_text_outcome_with_two_levels_is_coded_and_said_so(frame):
    worded = frame.assign(event=frame.event.map({0: "no", 1: "yes"}))
    fit = esteq.glm("event ~ x", worded, family="binomial")
    assert_allclose(fit.params, esteq.glm("event ~ x", frame, family="binomial").params)
    assert "1 for yes" in str(fit)


@pytest.mark.parametrize("family", ["poisson", "gamma", "negative_binomial"])
def test_freq_repeats_rows(frame, family):
    freq = np.arange(len(frame)) % 3
    options = {"family": family, "cov": "model"}
    fit = esteq.glm(
        "I(count + (x > 0)) ~ x" if family == "gamma" else "count ~ x", frame, freq=freq, **options
    )
    long = esteq.glm(fit.data[0].repeat(freq), np.repeat(fit.data[1], freq, axis=0), **options)
    assert_allclose([*fit.params, *fit.se, fit.deviance], [*long.params, *long.se, long.deviance], 1e-7)


@pytest.mark.parametrize(
    ("y", "options", "error", "words"),
    [
        (
            [0, 3, 4, 1, 0, 1],
            {"family": "binomial"},
            InputError,
            "'cases' must be between 0 and 1.*row 1.*trials",
        ),
        ([0, 3, 4, 1, 0, 1], {"family": "binomial", "trials": 3}, InputError, "'cases' must count successes"),
        ([0, 0.5, 1, 1, 0, 1], {"family": "binomial", "trials": 4}, InputError, "proportions"),
        ([0, -1, 4, 1, 0, 1], {"family": "poisson"}, InputError, "'cases' must be zero or more"),
        ([0, 1, 4, 1, 2, 1], {"family": "gamma"}, InputError, "'cases' must be positive"),
        ([0, 0, 0, 0, 0, 0], {"family": "poisson"}, IdentificationError, "'cases' has the mean 0"),
        ([2, 3, 2, 3, 2, 3], {"family": "negative_binomial"}, IdentificationError, "family='poisson'"),
        ([0, 0, 0, 1, 1, 1], {"family": "binomial"}, esteq.EsteqError, "separat"),
        ([0, 0, 1, 0, 1, 1], {"family": "binomial", "link": "log"}, ConvergenceError, "edge"),
        ([0, 1, 4, 1, 2, 1], {"family": "poison"}, InputError, "Did you mean 'poisson'"),
        ([0, 1, 4, 1, 2, 1], {"family": "poisson", "link": "logit"}, InputError, "does not suit"),
        ([0, 1, 4, 1, 2, 1], {"family": "tweedie"}, InputError, "power="),
        ([0, 1, 4, 1, 2, 1], {"family": "poisson", "theta": 2}, InputError, "negative_binomial"),
        ([0, 1, 4, 1, 2, 1], {"family": "poisson", "trials": 5}, InputError, "need family='binomial'"),
    ],
)
def test_bad_input_names_its_cause(y, options, error, words):
    with pytest.raises(error, match=words):
        esteq.glm("cases ~ x", {"cases": y, "x": range(6)}, **options)
