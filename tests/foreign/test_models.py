"""`sandwich` of other libraries' models, against those libraries' own robust errors."""

import pickle

import numpy as np
import pandas as pd
import pyfixest as pf
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from linearmodels import IV2SLS, IVGMM, IVLIML, PanelOLS
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit
from sklearn import linear_model as sk
from sklearn.tree import DecisionTreeRegressor

import esteq

pytestmark = pytest.mark.filterwarnings("ignore")

n = 400
rng = np.random.default_rng(0)
x, z, v, u = rng.normal(size=(4, n))
FULL = pd.DataFrame({"x": x, "z": z, "v": v, "d": z + v + u, "g": rng.integers(25, size=n)})
FULL = FULL.assign(
    y=x + FULL.d + u + rng.normal(size=n) * (1 + abs(x)),
    a=1 * (rng.random(n) < expit(x)),
    k=rng.negative_binomial(2, 2 / (2 + np.exp(1 + x / 2))),
    positive=rng.gamma(3, np.exp(x / 4)),
    kind=rng.integers(3, size=n),
    w=rng.uniform(1, 3, n),
    f=rng.integers(1, 4, n),
).set_axis(rng.permutation(n) + 1000)
D = FULL.assign(x=FULL.x.mask(np.arange(n) % 37 == 29))
KEPT = D.dropna()
PANEL = D.assign(unit=np.random.default_rng(1).integers(120, size=n))  # some have one row, or only zeros
PANEL["time"] = PANEL.groupby("unit").cumcount()
links, families = sm.families.links, sm.families

STATSMODELS = {
    "ols": lambda d: smf.ols("y ~ x + C(kind)", d),
    "wls": lambda d: smf.wls("y ~ x", d, weights=d.w),
    "arrays": lambda d: sm.OLS(d.y.to_numpy(), np.column_stack([d.z**0, d.x]), missing="drop"),
    "logit": lambda d: smf.logit("a ~ x", d),
    "probit": lambda d: smf.probit("a ~ x", d, offset=d.z / 9),
    "poisson": lambda d: smf.poisson("k ~ x", d, exposure=d.w, offset=d.z / 9),
    "nb2": lambda d: smf.negativebinomial("k ~ x", d, exposure=d.w),
    "nb1": lambda d: smf.negativebinomial("k ~ x", d, loglike_method="nb1"),
    "geometric": lambda d: smf.negativebinomial("k ~ x", d, loglike_method="geometric"),
    "nbp": lambda d: sm.NegativeBinomialP.from_formula("k ~ x", d, p=1),
    "mnlogit": lambda d: smf.mnlogit("kind ~ x + z", d),
    "gamma": lambda d: smf.glm("positive ~ x", d, family=families.Gamma(links.Log()), var_weights=d.w),
    "inverse": lambda d: smf.glm("positive ~ x", d, family=families.Gamma()),
    "cloglog": lambda d: smf.glm("a ~ x", d, family=families.Binomial(links.CLogLog())),
    "trials": lambda d: smf.glm("k + f ~ x", d, family=families.Binomial()),
    "tweedie": lambda d: smf.glm("k ~ x", d, family=families.Tweedie(var_power=1.5)),
    "glm nb": lambda d: smf.glm("k ~ x", d, family=families.NegativeBinomial(alpha=0.5)),
}


def fitted(model, **options):
    exact = {} if isinstance(model, sm.OLS | sm.WLS) else {"method": "newton", "maxiter": 100, "disp": 0}
    return model.fit(**exact, **options)


@pytest.mark.parametrize("name", STATSMODELS)
def test_statsmodels(name):
    theirs = fitted(STATSMODELS[name](D))
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": KEPT.g, "use_correction": False}}
    expected = np.ravel(fitted(STATSMODELS[name](KEPT), **clustered).bse, order="F")
    fit = esteq.sandwich(theirs, cluster=D.g, cov="CR0")
    assert_array_equal(fit.params, np.ravel(theirs.params, order="F"))
    assert_allclose(fit.se, expected, 1e-5)
    assert fit.nobs == len(KEPT) and fit.route == "factored"
    assert_array_equal(esteq.sandwich(theirs).compare()["statsmodels"], np.ravel(theirs.bse, order="F"))
    if name in ("ols", "wls", "logit", "probit", "poisson", "nb2", "nbp", "mnlogit"):
        assert_allclose(fit.with_cov("model").se, np.ravel(theirs.bse, order="F"), 1e-5)


@pytest.mark.parametrize("cluster", ["g", D.g, KEPT.g, D.g.to_numpy(), list(KEPT.g), D.g.astype("category")])
def test_clusters_in_any_form_and_through_a_pickle(cluster):
    theirs, expected = smf.ols("y ~ x", D).fit(), esteq.ols("y ~ x", D, cluster="g")
    for fit in esteq.sandwich(theirs, cluster=cluster), esteq.sandwich(theirs).with_cov(cluster=cluster):
        assert fit.names == expected.names
        assert_allclose(fit.se, expected.se)
        stored = pickle.dumps(fit)
        assert b"positive" not in stored and b"statsmodels." not in stored
        assert_allclose(pickle.loads(stored).with_cov("CR2").se, expected.with_cov("CR2").se)


def test_frequency_weights_are_repeated_rows():
    fit = esteq.sandwich(smf.glm("k ~ x", KEPT, family=families.Poisson(), freq_weights=KEPT.f).fit())
    assert_allclose(
        fit.se, smf.poisson("k ~ x", KEPT.loc[KEPT.index.repeat(KEPT.f)]).fit(cov_type="HC0").bse, 1e-6
    )


@pytest.mark.parametrize("weights", [None, D.w], ids=["plain", "weighted"])
@pytest.mark.parametrize("model", [IV2SLS, IVLIML, IVGMM])
def test_linearmodels(model, weights):
    theirs = model.from_formula("y ~ 1 + x + [d ~ z + v]", D, weights=weights).fit(cov_type="robust")
    fit = esteq.sandwich(theirs)
    assert fit.names == tuple(theirs.params.index)
    # linearmodels' meat for LIML is that of two-stage least squares, which differs by κ − 1.
    assert_allclose(fit.se, theirs.std_errors, 1e-2 if model is IVLIML else 1e-7)
    assert_allclose(fit.with_cov(cluster=D.g).se, fit.with_cov(cluster=KEPT.g.to_numpy()).se)


@pytest.mark.parametrize(
    "call",
    [
        lambda **k: pf.feols("y ~ x + i(kind, ref=1)", D, weights="w", **k),
        lambda **k: pf.feols("y ~ x | d ~ z + v", D, **k),
        lambda **k: pf.fepois("k ~ x", D, iwls_tol=1e-12, **k),
        lambda **k: pf.feols("y ~ x | g + kind^a", D, weights="w", **k),
        lambda **k: pf.feols("y ~ x | unit | d ~ z + v", PANEL, **k),
        lambda **k: pf.fepois("k ~ x | unit + kind", PANEL, iwls_tol=1e-12, fixef_tol=1e-10, **k),
        lambda **k: pf.feglm("a ~ x", D, family="logit", iwls_tol=1e-12, **k),
    ],
)
def test_pyfixest(call):
    theirs = call(vcov={"CRV1": "g"}, ssc=pf.ssc(k_adj=False))
    for cluster in "g", D.g:
        assert_allclose(esteq.sandwich(theirs, cluster=cluster).se, theirs.se(), 1e-5)


@pytest.mark.parametrize(
    "frame", [D, KEPT, D.sample(frac=1, random_state=0)], ids=["gaps", "whole", "shuffled"]
)
def test_a_column_that_was_sorted_after_pyfixest_fitted(frame):
    theirs = pf.feols("y ~ x", frame, vcov={"CRV1": "g"}, ssc=pf.ssc(k_adj=False))
    assert_allclose(esteq.sandwich(theirs, cluster=frame.g).se, theirs.se(), 1e-5)
    assert_allclose(esteq.sandwich(theirs, cluster=frame.g + 1).se, theirs.se(), 1e-5)
    with pytest.raises(esteq.InputError, match="'g' is in another order"):
        esteq.sandwich(theirs, cluster=frame.sort_values("z").g)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"entity_effects": True, "singletons": False},
        {"entity_effects": True, "time_effects": True, "singletons": False, "weights": "w"},
        {"time_effects": True, "other_effects": "kind"},
    ],
)
def test_panel_ols(options):
    panel = PANEL[PANEL.time < 6].set_index(["unit", "time"])
    options = {key: panel[value] if isinstance(value, str) else value for key, value in options.items()}
    model = PanelOLS(panel.y, panel[["x", "z"]].assign(const=1), **options)
    theirs = model.fit(
        cov_type="clustered", cluster_entity=True, debiased=False, auto_df=False, count_effects=False
    )
    for kind in "clustered", "kernel", "autocorrelated":
        with pytest.raises(esteq.InputError, match="dependent rows"):
            esteq.sandwich(model.fit(cov_type=kind))
    for cluster in "unit", panel.index.get_level_values("unit").to_numpy():
        fit = esteq.sandwich(theirs, cluster=cluster, cov="CR0")
        assert_allclose(fit.params[:2], theirs.params[:2], 1e-6)
        assert_allclose(fit.se[:2], theirs.std_errors[:2], 1e-6)
    assert_allclose(pickle.loads(pickle.dumps(fit)).with_cov("HC0").se, fit.with_cov("HC0").se)


@pytest.mark.parametrize("weights", [None, FULL.w], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    ("model", "outcome", "penalties"),
    [
        (sk.LinearRegression(), "y", [0, 0, 0]),
        (sk.Ridge(30), "y", [0, 30, 30]),
        (sk.RidgeCV([20, 30.0]), "y", None),
        (sk.LogisticRegression(C=np.inf, tol=1e-9), "a", [0, 0, 0]),
        (sk.LogisticRegression(C=0.1), "a", [0, 10, 10]),
        (sk.LogisticRegression(C=0.1, solver="liblinear"), "a", [10, 10, 10]),
    ],
)
def test_scikit_learn(model, outcome, penalties, weights):
    y, w = FULL[outcome].to_numpy(), np.ones(n) if weights is None else weights.to_numpy()
    given = FULL.y if outcome == "y" else FULL.a.map({0: "no", 1: "yes"})
    model.fit(FULL[["x", "z"]], given, sample_weight=weights)
    fit = esteq.sandwich(model, X=FULL[["z", "g", "x"]], y=given, weights=weights)
    X, penalty = np.column_stack([x**0, x, z]), np.array(penalties or [0, model.alpha_, model.alpha_])
    mean = X @ fit.params if outcome == "y" else expit(X @ fit.params)
    bread = X.T * w * (1 if outcome == "y" else mean * (1 - mean)) @ X + np.diag(penalty)
    influence = w[:, None] * (X * (y - mean)[:, None] - penalty * fit.params / w.sum()) @ np.linalg.inv(bread)
    assert fit.names == ("Intercept", "x", "z")
    assert_array_equal(fit.params[1:], np.ravel(model.coef_))
    assert_allclose(fit.cov, influence.T @ influence, 1e-7)


def test_scikit_learn_on_a_sparse_matrix():
    X = sparse.csr_array(np.column_stack([x, z]))
    fit = esteq.sandwich(sk.LinearRegression().fit(X, FULL.y), X=X, y=FULL.y)
    assert_allclose(fit.se, smf.ols("y ~ x + z", FULL).fit().HC0_se, 1e-4)


def changed():
    y = FULL.y.to_numpy().copy()
    result = sm.OLS(y, sm.add_constant(x)).fit()
    y[:40] += 9
    return esteq.sandwich(result)


XY = {"X": FULL[["x"]], "y": FULL.a}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (changed, "move 'const'.*have changed"),
        (lambda: esteq.sandwich(smf.ols("y ~ x", D)), "has not been fitted"),
        (lambda: esteq.sandwich(smf.gee("y ~ x", "g", FULL).fit()), "(?s)GEE.*def psi"),
        (lambda: esteq.sandwich(smf.ols("y ~ x", D).fit_regularized(alpha=0.1)), "penalty"),
        (lambda: esteq.sandwich(smf.ols("y ~ x", D).fit(), weights=D.w), "its own data and weights"),
        (lambda: esteq.sandwich(smf.ols("y ~ x", D).fit(), cluster=D.g.sort_index()), "index"),
        (lambda: esteq.sandwich(smf.ols("y ~ x", D).fit(), cluster="gg"), "Did you mean 'g'"),
        (lambda: esteq.sandwich(smf.ols("y ~ x", D).fit(), clusters="g"), "Did you mean 'cluster'"),
        (lambda: esteq.sandwich(pf.feols("y ~ x", D, lean=True)), "lean=False"),
        (lambda: esteq.sandwich(sk.Ridge().fit(**XY)), "keeps no data"),
        (lambda: esteq.sandwich(sk.Ridge().fit(**XY), X=FULL[["z"]], y=FULL.a), "lacks 'x'"),
        (lambda: esteq.sandwich(sk.Ridge().fit(**XY), X=FULL[["x"]], y=FULL.y), "have changed"),
        (lambda: esteq.sandwich(sk.LogisticRegression(l1_ratio=1, solver="saga").fit(**XY), **XY), "lasso"),
        (lambda: esteq.sandwich(DecisionTreeRegressor().fit(**XY), **XY), "def psi"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(esteq.InputError, match=words):
        call()


@pytest.mark.parametrize(("kind", "options"), [("cluster", {"groups": KEPT.g}), ("HAC", {"maxlags": 2})])
def test_declared_dependence_is_not_dropped(kind, options):
    theirs = smf.ols("y ~ x", KEPT).fit(cov_type=kind, cov_kwds=options)
    with pytest.raises(esteq.InputError, match="allows for dependent rows"):
        esteq.sandwich(theirs)
    assert_allclose(esteq.sandwich(theirs, cov="HC0").se, theirs.HC0_se)


def test_generalised_least_squares_predicts_no_whitened_rows():
    y, X = FULL.y, sm.add_constant(FULL.x)
    theirs = sm.GLS(y, X, sigma=FULL.positive).fit()
    fit = esteq.sandwich(theirs)
    assert_allclose(fit.fitted, theirs.fittedvalues)
    assert_allclose(fit.se, theirs.HC0_se)
    theirs = sm.GLS(y, X, sigma=0.5 ** abs(np.arange(n) - np.arange(n)[:, None])).fit()
    fit = pickle.loads(pickle.dumps(esteq.sandwich(theirs)))
    assert_allclose([fit.with_cov("HC3").se, fit.with_cov("model").se], [theirs.HC3_se, theirs.bse])
    assert not hasattr(fit, "average_prediction")


def test_a_first_stage_is_that_of_the_real_instruments():
    formula = "y ~ 1 + x + [d ~ z + v]"
    theirs = IVLIML.from_formula(formula, FULL).fit(cov_type="unadjusted", debiased=True)
    (name, test), *others = esteq.sandwich(theirs, cov="model").first_stage.items()
    assert (name, test.df, others) == ("d", 2, [])
    assert_allclose(test.statistic, smf.ols("d ~ x + z + v", FULL).fit().f_test("z = v = 0").fvalue)
    for model in IVGMM.from_formula(formula, FULL), IVLIML.from_formula(formula, FULL, fuller=1):
        fit = esteq.sandwich(theirs := model.fit())
        assert_allclose(fit.params, theirs.params)
        assert not hasattr(fit, "first_stage")
