"""Absorbed effects in ols, glm and iv: against R's fixest, and against the same models with dummies."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference.fixest_cases import ANSWERS, CASES, castle, load

import esteq
from esteq import CovarianceError, IdentificationError, InputError
from esteq.cov import HAC, Bootstrap, Cluster, DriscollKraay, Jackknife

FIXEST = json.loads(ANSWERS.read_text())
# How many more parameters fixest counts: redundant levels that it misses, and slopes nested in the clusters.
OVERCOUNTED = {
    "region by year": {"default": 3},
    "state trends": {"HC1": 1, "iid": 1, "default": 51},
    "slopes alone": {"default": 49},
    "gravity": {"default": 27},
}


@pytest.mark.parametrize("name", CASES)
def test_fixest(name):
    case, theirs = CASES[name], FIXEST[name]
    data = load(case.data)
    fit = getattr(esteq, case.model)(case.formula, data, **case.options)
    order = list(range(len(fit.names)))
    if case.model == "iv":
        order = [fit.names.index(name.removeprefix("fit_")) for name in theirs["names"]]
    assert fit.nobs == theirs["nobs"]
    assert_allclose(fit.params[order], theirs["params"], 1e-7)
    ours = {
        "HC1": fit,
        "HC0": fit.with_cov("HC0"),
        "iid": fit.with_cov("model"),
        "CR1": fit.with_cov(cluster=case.cluster),
        "default": fit.with_cov("CR1S", cluster=case.cluster),
        "two_way": fit.with_cov(cluster=[case.cluster, "year"]),
    } if "weights" not in case.options or case.model != "glm" else {"HC1": fit}  # fmt: skip
    if case.model == "glm":  # fixest multiplies the inverse information by (n - 1)/(n - k)
        ours.pop("iid", None)
    if name == "event study":  # its two-way matrix is indefinite, and fixest mends that in another metric
        del ours["two_way"]
    for kind, other in ours.items():
        factor = 1
        if extra := OVERCOUNTED.get(name, {}).get(kind):
            spare = (fit.nobs - 1) * (ours["CR1"].se / other.se) ** 2 if kind == "default" else fit.df_resid
            factor = np.sqrt(spare / (spare - extra))
        assert_allclose(other.se[order] * factor, theirs[kind], 1e-5, err_msg=kind)
    if case.model == "iv":
        classical = fit.with_cov("model")
        assert_allclose(classical.wu_hausman().statistic, theirs["wu_hausman"], 1e-6)
        if len(classical.first_stage) == 1:  # with several, ours are conditional
            assert_allclose(
                [x.statistic for x in classical.first_stage.values()], theirs["first_stage"], 1e-6
            )
    if "r2" in theirs:
        assert_allclose([fit.r2, fit.r2_within], [theirs["r2"], theirs["wr2"]], 1e-6)
    if "deviance" in theirs:
        assert_allclose(fit.deviance, theirs["deviance"], 1e-8)
    if fit.nobs == len(data) and case.model != "iv":  # whose fitted values in fixest are those of X̂
        assert_allclose(fit.fitted[:5], theirs["fitted"], 1e-7)


def panel(seed=0, units=15, years=6):
    """Unbalanced, in no order, with text labels and an index of its own."""
    rng = np.random.default_rng(seed)
    unit, year = (axis.ravel() for axis in np.indices((units, years)))
    x, z, v, u = rng.normal(size=(4, len(unit)))
    level = rng.normal(0, 0.4, units)[unit] + 0.1 * year
    d = pd.DataFrame(
        {"firm": [f"f{i}" for i in unit], "year": 2000 + year, "region": unit % 3, "x": x + level}
    )
    d = d.assign(z=z, v=v, d=z + v + u + level, size=unit / 7, w=rng.uniform(1, 2, len(d)))
    d = d.assign(y=d.x + d.d + u + level, count=rng.poisson(5 * np.exp(0.3 * x + level)))
    d = d.assign(f=rng.integers(1, 4, len(d)), positive=rng.gamma(20, np.exp(0.1 * x + level / 4) / 20))
    d = d.assign(
        wide=rng.poisson(rng.gamma(2, 4 * np.exp(0.3 * x + level))),
        wins=rng.binomial(20, 1 / (1 + np.exp(-x))),
    )
    return d.sample(frac=0.9, random_state=seed).set_axis(100 + 2 * np.arange(round(0.9 * len(d))))


D = panel()
MODELS = {
    "ols": (esteq.ols, "y ~ x + I(x**2)", {}),
    "offset": (esteq.ols, "y ~ x + offset(z)", {}),
    "poisson": (esteq.glm, "count ~ x + z", {"family": "poisson", "offset": "w"}),
    "gamma": (esteq.glm, "positive ~ x", {"family": "gamma"}),
    "probit": (esteq.glm, "wins ~ x", {"family": "binomial", "link": "probit", "trials": 20}),
    "negative binomial": (esteq.glm, "wide ~ x", {"family": "negative_binomial"}),
    "iv": (esteq.iv, "y ~ x + [d ~ z + v]", {}),
}
EFFECTS = {
    "firm": "C(firm)",
    "firm + year": "C(firm) + C(year)",
    "firm + region:year": "C(firm) + C(np.where(year > 2000, 10 * year + region, 0))",
    "year + region[size]": "C(year) + C(region) + C(region):size",
    "region[[w]]": "C(region):w",
}


def both(model, effects="firm + year", data=D, **options):
    """The fit with absorbed effects, and the same with dummies."""
    function, formula, own = MODELS[model]
    return (
        function(f"{formula} | {effects}", data, **own, **options),
        function(f"{formula} + {EFFECTS[effects]}", data, **own, **{"cov": "HC1"} | options),
    )


def assert_same(ours, theirs, rtol=1e-7):
    theirs = theirs[list(ours.names)]
    assert_allclose(ours.params, theirs.params, rtol)
    assert_allclose(ours.se, theirs.se, rtol)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.integers(0, 99),
    st.sampled_from(["ols", "offset", "poisson", "iv"]),
    st.sampled_from(list(EFFECTS)),
    st.sampled_from(
        [{}, {"weights": "w"}, {"freq": "f"}, {"cluster": "firm", "cov": "CR1"}, {"subset": "z < 2"}]
    ),
)
def test_dummies_give_the_same(seed, model, effects, options):
    ours, dummies = both(model, effects, panel(seed), **options)
    if ours.nobs == dummies.nobs:  # or singletons have changed the factor of the errors
        assert_same(ours, dummies)
    assert_allclose(ours.fitted, dummies.fitted, 1e-7)


@pytest.mark.parametrize("seed", range(90, 96))
def test_redundant_dummies_are_found(seed):
    dummies = esteq.ols("y ~ x + offset(z) + C(firm) + C(region):C(year)", panel(seed), cov="HC1")
    absorbed = esteq.ols("y ~ x + offset(z) | firm + region:year", panel(seed))
    assert_allclose(dummies["x"].se, absorbed.se, 1e-8)


@pytest.mark.parametrize("model", MODELS)
def test_each_model(model):
    ours, dummies = both(model)
    assert_same(ours, dummies)
    assert_allclose(ours.residuals, dummies.residuals, atol=1e-7)
    for cov in "model", HAC(1, time="year", unit="firm"), DriscollKraay("year", lags=1):
        assert_same(ours.with_cov(cov), dummies.with_cov(cov))
    new = D.iloc[:7].assign(x=0.3)
    assert_allclose(ours.predict(new).params, dummies.predict(new).params, 1e-7)
    assert_same(ours.marginal_effects(), dummies.marginal_effects(list(ours.marginal_effects().names)), 1e-6)
    assert_same(ours.average_prediction({"x": [0, 1]}), dummies.average_prediction({"x": [0, 1]}), 1e-6)
    assert_same(*(fit.marginal_effects("x", by="region") for fit in (ours, dummies)), 1e-6)
    for name in "deviance", "dispersion", "loglik", "r2", "r2_adj", "sigma2":
        if hasattr(dummies, name):
            assert_allclose(getattr(ours, name), getattr(dummies, name), 1e-7)
    assert "firm" in str(ours)
    loaded = pickle.loads(pickle.dumps(ours))
    assert_allclose(loaded.with_cov(cluster="firm").se, ours.with_cov(cluster="firm").se, 1e-7)
    assert_allclose(loaded.effects["year"], ours.effects["year"], atol=1e-7)


@pytest.mark.parametrize("model", ["ols", "iv"])
def test_resampling(model):
    ours, dummies = both(model)
    for cov in Jackknife("firm", workers=1), Bootstrap(9, cluster="firm", seed=1, workers=1):
        assert_same(ours.with_cov(cov), dummies.with_cov(cov), 1e-6)


def test_instruments():
    ours, dummies = both("iv")
    for a, b in (ours, dummies), (ours.with_cov("model"), dummies.with_cov("model")):
        for test in (lambda f: f.first_stage["d"]), (lambda f: f.wu_hausman()), (lambda f: f.sargan()):
            assert_allclose([test(a).statistic, test(a).pvalue], [test(b).statistic, test(b).pvalue], 1e-6)
    two = (
        esteq.iv("y ~ 1 | firm | d + x ~ z + v + w", D),
        esteq.iv("y ~ C(firm) + [d + x ~ z + v + w]", D, cov="HC1"),
    )
    assert_allclose(*([test.statistic for test in fit.first_stage.values()] for fit in two), 1e-7)


def test_every_way_to_write_it():
    X, Z = D[["x", "d"]], D[["x", "z"]]
    wanted = esteq.iv("y ~ x + [d ~ z] + C(firm) + C(region):C(year)", D, cov="HC1")
    cell = D.region * 10_000 + D.year
    for fit in [
        esteq.iv("y ~ x + [d ~ z] | firm + region:year", D),
        esteq.iv("y ~ x | C(firm) + region^year + firm | d ~ z", pl.from_pandas(D)),
        esteq.iv("y ~ x | firm | (d ~ z)", D, absorb="region^year"),
        esteq.iv("y ~ x | d ~ z", D, absorb=["firm", cell]),
        esteq.iv(
            "y ~ x + d | x + z", D.rename(columns={"firm": "a|b c"}), absorb=["a|b c", "I(region*9+year)"]
        ),
        esteq.iv(
            "y ~ x + [d ~ z] | firm + region:day",
            D.assign(day=pd.to_datetime(D.year.astype(str), format="%Y")),
        ),
        esteq.iv(D.y, X, Z, absorb=[D.firm, cell]),
        esteq.iv(D.y, X, Z, absorb=pd.DataFrame({"firm": D.firm, "cell": cell})),
        esteq.iv(D.y, X, Z, absorb={"firm": list(D.firm), "cell": cell.to_numpy()}),
        esteq.iv(D.y, X.assign(one=1), Z.assign(one=1), absorb=[D.firm, cell])[["x", "d"]],
    ]:
        assert_same(fit, wanted)
    assert_same(esteq.iv("y ~ x | d ~ z", D), esteq.iv("y ~ x + d | x + z", D))
    assert esteq.ols("y ~ . | firm", D[["y", "x", "firm"]]).names == ("x",)
    assert list(esteq.ols("y ~ I((x > 0) | (z > 0)) | firm", D).effects) == ["firm"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: esteq.ols("y ~ x | firm | year", D), "more than one"),
        (lambda: esteq.ols("y ~ x | firm | d ~ z", D), "esteq.iv"),
        (lambda: esteq.iv("y ~ x + d | x + z | firm", D), "ambiguous"),
        (lambda: esteq.ols("y ~ x | firm * year", D), "cannot be read"),
        (lambda: esteq.ols("y ~ x | ", D), "cannot be read"),
        (lambda: esteq.ols("y ~ x | frim", D), "firm"),
        (lambda: esteq.ols("y ~ x | year[firm]", D), "must hold numbers"),
        (lambda: esteq.ols("y ~ x | firm", D, ridge=1), "absorbed effects"),
        (lambda: esteq.ols(D.y, D.x, absorb="firm"), "as text"),
        (lambda: esteq.ols(D.y, D.x, absorb=D.firm[::-1]), "indexes"),
        (lambda: esteq.ols(D.y, D.x, absorb=D.firm.mask(D.x > 1)), "missing"),
        (lambda: esteq.ols("y ~ x | firm", D.replace({"f1": "F2 "})), "two spellings"),
        (lambda: esteq.quantile("y ~ x | firm", D), "Only ols, glm and iv"),
        (lambda: esteq.robust("y ~ x | firm", D), "Only ols, glm and iv"),
        (lambda: esteq.ols("y ~ x | firm", D).predict(D.assign(firm="new")), "new"),
        (lambda: esteq.ols("y ~ x:year | firm[year]", D).marginal_effects("year"), "effects depend on"),
        (lambda: esteq.ols(D.y, D.x, absorb=D.firm).predict(D.x), "absorb="),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_absorbed_regressor():
    with pytest.raises(IdentificationError, match="size"):
        esteq.ols("y ~ x + size | firm", D)
    fit = esteq.ols("y ~ x + size + C(region) | firm", D, nuisance="size")
    assert np.isnan(fit.params).sum() == 3
    assert_same(esteq.ols("y ~ x | firm", D), fit)
    assert_allclose(fit.predict(D).params, fit.fitted)
    assert np.isnan(fit.predict(D.assign(size=5.0)).params).all()


def test_dropped_rows_leave_the_columns_aligned():
    lone = D.iloc[:2].assign(firm=["one", "two"]).set_axis([1, 3])
    data = pd.concat([lone, D]).assign(count=lambda d: d["count"] * (d.firm != "f3"))
    data.loc[[110, 120], "year"] = np.nan
    clean = data[~data.firm.isin(["one", "two", "f3"])].dropna()
    options = {"family": "poisson", "weights": "w", "cluster": "firm", "cov": "CR1S"}
    fit, wanted = (esteq.glm("count ~ x | firm + year", frame, **options) for frame in (data, clean))
    assert fit.nobs == wanted.nobs
    assert_same(fit, wanted)
    assert_same(fit.with_cov(Cluster(data.region)), wanted.with_cov(Cluster("region")))
    assert_allclose(fit.deviance, wanted.deviance)
    exact = np.isin(fit.column("firm"), ["one", "two", "f3"])
    assert_allclose(fit.residuals[exact], 0, atol=1e-8)
    assert_allclose(fit.fitted[~exact], wanted.fitted)
    assert fit.effects["firm"]["f3"] == -np.inf
    assert "singleton" in str(fit) and "separated" in str(fit)
    assert_array_equal(fit.predict(data[data.firm == "f3"].dropna()).params, 0)
    mean = np.average(fit.column("count"), weights=fit.weights)
    assert_allclose(fit.marginal_effects().params, fit.params * mean, 1e-6)


def test_predictions():
    fit = esteq.ols("y ~ x | firm[year] + region:year", D)
    assert_allclose(fit.predict(D).params, fit.fitted)
    effects = fit.effects
    total = D.firm.map(effects["firm"]) + D.firm.map(effects["firm[year]"]) * D.year
    total += effects["region:year"].loc[list(zip(D.region, D.year, strict=True))].to_numpy()
    assert_allclose(total + fit.params[0] * D.x, fit.fitted, atol=1e-7)
    with pytest.raises(CovarianceError, match="too few rows"):
        fit.predict().conf_int()
    assert "withheld" in str(fit.predict())
    with pytest.raises(InputError, match="do not determine"):
        esteq.ols("y ~ x | firm + region:year", D).predict(D.assign(region=(D.region + 1) % 3))
    arrays = esteq.ols(D.y, D[["x"]], absorb=[D.firm, D.year])
    assert_allclose(arrays.predict(D[["x"]][:5], absorb=[D.firm[:5], D.year[:5]]).params, arrays.fitted[:5])


def test_averages_under_clusters():
    ours, dummies = both("poisson", cluster="firm", cov="CR1")
    assert_same(ours.marginal_effects("x"), dummies.marginal_effects("x"), 1e-6)
    scaled = ours.with_cov("CR1S")
    assert_allclose(scaled.marginal_effects().se / ours.marginal_effects().se, scaled.se / ours.se)
    assert np.isnan(ours.average_prediction().se).all()  # the firms' own effects make up the mean
    with pytest.raises(CovarianceError, match="only the influence values"):
        ours.with_cov("CR2").marginal_effects().conf_int()
    assert_same(ours.with_cov("model").marginal_effects().with_cov("CR1"), ours.marginal_effects())


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"freq": "f"}])
def test_averages_take_other_covariances_and_join_stacks(options):
    def derived(fit):
        slope = fit.marginal_effects("x")
        joined = esteq.stack({"slope": slope, "beta": fit["x"], "mean": fit.average_prediction()}, cov="HC0")
        return (
            slope.with_cov("HC0"),
            slope.with_cov(cluster="region"),
            joined,
            fit.marginal_effects(unconditional=True),
        )

    for ours, theirs in zip(*map(derived, both("probit", **options, cov="HC0")), strict=True):
        assert_allclose(ours.cov, theirs[list(ours.names)].cov, 1e-6)
    nested = both("poisson", **options)[0].average_prediction()
    assert np.isfinite(nested.se).all()
    assert np.isnan(nested.with_cov(cluster="firm").se).all()
    assert np.isnan(esteq.stack({"mean": nested, "y": both("ols")[0]["x"]}, cluster="firm").se[0])


def test_classical_errors_with_slopes_alone():
    assert_same(*both("ols", "region[[w]]", cov="model", weights="w", freq="f"))
    with pytest.raises(CovarianceError, match="Use a sandwich"):
        both("iv", "region[[w]]", cov="model")


def test_stack():
    (a, b), (c, d) = (both(model, cluster="firm", cov="CR1") for model in ("ols", "poisson"))
    ours, theirs = (esteq.stack({"a": one["x"], "b": other["x"]}) for one, other in ((a, c), (b, d)))
    assert_allclose(ours.cov, theirs.cov, 1e-6)


def test_a_stack_keeps_the_leverage_of_effects_in_a_wild_bootstrap():
    absorbed, dummies = both("ols", cluster="firm", cov="CR1")
    wild = Bootstrap(99, kind="wild", seed=1)
    joined = esteq.stack({"a": absorbed, "b": esteq.ols("y ~ x", D)}, cov=wild)
    assert_allclose(joined["a.x"].se, dummies.with_cov(wild)["x"].se, 1e-6)


def test_table():
    data = load(castle)
    fits = [esteq.ols(f"l_homicide ~ post | {effects}", data) for effects in ("sid", "sid + region^year")]
    assert "region^year" in str(esteq.table(fits))
