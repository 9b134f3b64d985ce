import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracles import CASES, reference
from scipy.special import expit
from statsmodels.treatment.treatment_effects import TreatmentEffect

import esteq

METHODS = ["aipw", "ipw", "gformula"]


def study(n=400, seed=0):
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=n), rng.choice(list("uvw"), n)
    a = rng.binomial(1, expit(0.7 * x))
    frame = pd.DataFrame({"x": x, "g": g, "a": a, "y": 3 + a + x + a * x + rng.normal(size=n)})
    return frame.assign(ill=rng.binomial(1, expit(a + x - 1)), k=rng.integers(0, 3, n))


def assert_same(first, second):
    assert_allclose(first.params[:3], second.params[:3], rtol=1e-7)
    assert_allclose(first.se[:3], second.se[:3], rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ipw_hajek_nhefs", {"method": "ipw"}),
        ("ipw_horvitz_thompson_nhefs", {"method": "ipw", "normalize": False}),
        ("gformula_nhefs", {"method": "gformula"}),
        ("aipw_nhefs", {}),
    ],
)
def test_reference(name, options):
    frame, values = reference(name)
    fit = esteq.ate(CASES["gformula_nhefs"]["formula"], frame, treatment="qsmk", **options)
    assert_allclose(fit.params, values["coef"], rtol=1e-7)
    assert_allclose(fit.se, values["se_HC0"], rtol=1e-7)
    assert_allclose(fit.cov[:3, :3], values["cov_HC0_first3"], rtol=1e-7)
    assert fit.route == "factored", fit.route_reason


@pytest.mark.parametrize(("method", "theirs"), [("aipw", "aipw"), ("ipw", "ipw")])
def test_a_model_for_each_arm_matches_statsmodels(method, theirs):
    frame = study()
    y, a, X = frame.y.to_numpy(), frame.a.to_numpy(), sm.add_constant(frame.x.to_numpy())
    peer = getattr(TreatmentEffect(sm.OLS(y, X), a, results_select=sm.Logit(a, X).fit(disp=False)), theirs)()
    fit = esteq.ate(y, X, treatment=a, method=method)
    assert_allclose(fit.params[[0, 2, 1]], peer.effect, rtol=1e-5)
    assert_allclose(fit.se[[0, 2, 1]], peer.sd, rtol=1e-4)


def test_gformula_matches_its_influence_function():
    frame = study()
    y, a, X = frame.y.to_numpy(), frame.a.to_numpy(), sm.add_constant(frame.x.to_numpy())

    def mean(arm):
        fitted = X @ np.linalg.lstsq(X[arm], y[arm])[0]
        return fitted + arm * (y - fitted) * (X @ np.linalg.solve(X[arm].T @ X[arm], X.sum(axis=0)))

    fit, effects = esteq.ate(y, X, treatment=a, method="gformula"), mean(a == 1) - mean(a == 0)
    assert_allclose([fit.effect, fit.se[0]], [effects.mean(), effects.std() / np.sqrt(len(y))], rtol=1e-8)


@pytest.mark.parametrize("method", METHODS)
def test_every_way_to_write_a_model_agrees(method):
    frame = study().assign(arm=lambda d: np.where(d.a, "drug", "placebo"), took=lambda d: d.a == 1)
    fit = esteq.ate("y ~ x + g", frame, treatment="a", method=method)
    assert_same(fit, esteq.ate("y ~ a * (x + g)", frame, treatment="a", method=method))
    assert_same(fit, esteq.ate("y ~ C(a) / (I(2 * x) + C(g))", frame, treatment="a", method=method))
    assert_same(fit, esteq.ate("y ~ took * (x + g) | x + g", frame, treatment="took", method=method))
    labelled = {"treatment": "arm", "treated": "drug", "propensity": "~ g + x", "method": method}
    assert_same(fit, esteq.ate("y ~ arm * (x + g)", pl.from_pandas(frame), **labelled))
    assert_same(fit, pickle.loads(pickle.dumps(fit)).with_cov("HC0"))
    init = {"difference": 0, "treated": 0, "control": 0}
    init |= {"propensity": np.zeros(4)} if method != "gformula" else {}
    init |= {"outcome": np.zeros(8)} if method != "ipw" else {}
    assert_same(fit, esteq.fit(fit.psi, *fit.data, init=init))


@pytest.mark.parametrize("method", METHODS)
def test_ratio_is_the_delta_method_and_freq_repeats_rows(method):
    frame, options = study(), {"treatment": "a", "method": method}
    ratio = esteq.ate("ill ~ a + x", frame, contrast="ratio", freq="k", **options)
    repeated = esteq.ate("ill ~ a + x", frame.loc[frame.index.repeat(frame.k)], **options)
    logged = repeated.transform(lambda t: np.log(t["treated"] / t["control"]))
    assert_allclose([np.log(ratio.effect), ratio.se[0]], [*logged.params, *logged.se], rtol=1e-7)
    assert_allclose(ratio.effective_size, repeated.effective_size, rtol=1e-7)
    assert_allclose(ratio.overlap, repeated.overlap, rtol=1e-7)


@pytest.mark.parametrize("method", METHODS)
def test_overlap_and_effective_size(method):
    frame = study()
    fit = esteq.ate("y ~ a + x", frame, treatment="a", method=method)
    pi = sm.Logit(frame.a, sm.add_constant(frame.x)).fit(disp=False).predict()[frame.a == 0]
    assert_allclose(fit.overlap.control, [pi.min(), pi.max()], rtol=1e-7)
    assert_allclose(fit.effective_size.control, (1 / (1 - pi)).sum() ** 2 / ((1 - pi) ** -2).sum(), rtol=1e-7)
    assert "effective size" in str(fit)


def test_gformula_says_when_the_arms_do_not_overlap():
    frame = study().assign(a=lambda d: d.x > 0)
    assert "in doubt" in str(esteq.ate("y ~ a + x", frame, treatment="a", method="gformula"))
    with pytest.raises(esteq.EsteqError, match="propensity"):
        esteq.ate("y ~ a + x", frame, treatment="a")


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"treatment": None}, "treatment="),
        ("y ~ x", {"treatment": "x"}, "two values"),
        ("y ~ x", {"treatment": study().a + 1}, "treated="),
        ("y ~ x", {"method": "gformula", "clip": (0.1, 0.9)}, "no use for clip"),
        ("y ~ a | x", {"method": "gformula"}, "confounders"),
        ("y ~ a + x", {"treatment": study().a}, "is the treatment"),
        ("I(y - 3.5) ~ x", {"contrast": "ratio"}, "no logarithm"),
        ("y ~ x", {"family": "negative_binomial"}, "Use family='poisson'"),
        ("y ~ x", {"cov": "model"}, "no 'model'"),
    ],
)
def test_faults_are_named(formula, options, message):
    with pytest.raises(esteq.EsteqError, match=message):
        esteq.ate(formula, study(), **{"treatment": "a", **options})


def test_many_levels_stay_sparse_and_give_the_dense_result(monkeypatch):
    rng = np.random.default_rng(0)
    frame = {"g": rng.integers(100, size=12_000), "a": rng.integers(2, size=12_000)}
    frame["y"] = frame["a"] + rng.normal(size=12_000)
    fit = esteq.ate("y ~ a + C(g)", frame, treatment="a")
    assert hasattr(fit.data[-1], "nnz")
    monkeypatch.setattr("esteq.data.formula.encoding.Encoding.is_sparse", lambda self, n: False)
    dense = esteq.ate("y ~ a + C(g)", frame, treatment="a")
    assert_allclose([fit.params[:3], fit.se[:3]], [dense.params[:3], dense.se[:3]], rtol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_a_level_that_one_arm_lacks_is_named_as_a_lack_of_overlap(method):
    rng = np.random.default_rng(0)
    site = np.repeat(list("abc"), [50, 47, 3])
    frame = {"y": rng.integers(2, size=100), "a": rng.integers(2, size=100) * (site != "c"), "site": site}
    with pytest.raises(esteq.IdentificationError, match="rules out an arm in 3 rows, first row 97"):
        esteq.ate("y ~ site", frame, treatment="a", method=method)


@pytest.mark.parametrize("arm", [0, 1])
@pytest.mark.parametrize("outcomes", [2, 9])
def test_the_overlap_population_leaves_out_a_level_that_one_arm_lacks(outcomes, arm):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.integers(outcomes, size=100), "site": np.repeat(list("abc"), [50, 45, 5])})
    frame["a"] = np.where(frame.site == "c", arm, rng.integers(2, size=100))
    fit, expected = (esteq.ate("y ~ site", x, treatment="a", estimand="overlap") for x in (frame, frame[:95]))
    for found in fit, pickle.loads(pickle.dumps(fit)).with_cov("HC0"):
        assert_allclose([found.params[:3], found.se[:3]], [expected.params[:3], expected.se[:3]], 1e-6)


@pytest.mark.parametrize("role", ["propensity", "censoring"])
def test_a_dot_in_a_working_model_leaves_out_the_outcome(role):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=200), "a": rng.integers(2, size=200)})
    frame["y"] = frame.x + frame.a + rng.normal(size=200)
    frame["y"] = frame.y.mask((rng.random(200) < 0.2) & (role == "censoring"))
    assert_same(*(esteq.ate("y ~ x", frame, treatment="a", **{role: text}) for text in ("~ .", "~ x")))
