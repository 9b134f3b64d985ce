"""Built-in models on Dask data give the results of the same call in memory."""

import pickle
from contextlib import suppress

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from by_partition import COLUMNS, cut, same
from numpy.testing import assert_allclose

import esteq
from esteq.cov import Survey
from esteq.errors import IdentificationError, InputError

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(scope="module")
def gappy(frame):
    """With missing values, among them the whole of one partition."""
    data, rows = frame.copy(), frame.index
    data["x"] = data["x"].mask((rows % 17 == 0) | ((rows >= 2500) & (rows < 2503)))
    data["name"], data["year"] = data["name"].mask(rows % 101 == 0), data["year"].mask(rows == 3950)
    data["answer"], data["trials"] = np.where(data["y"], "yes", "no"), data["y"] + data["f"]
    return data


def both(frame, call, **options):
    ours, memory = call(cut(frame)), call(frame)
    same(ours, memory, **options)
    return ours, memory


def agree(ours, memory, *names):
    for name in names:
        assert_allclose(getattr(ours, name), getattr(memory, name), 1e-8, 1e-9, err_msg=name)


@pytest.mark.parametrize(
    "terms",
    [
        "x + g",
        "0 + g + x:g + C(year)",
        "center(x) * scale(log(u)) + I(x > 2) + C(g, Sum)",
        "bs(u, knots=[2], lower_bound=1, upper_bound=3) + offset(x)",
        "0 + x",
        "I(1e9 * u)",
        "0 + g + I(1e9 * u)",
    ],
)
def test_ols_with_a_formula(gappy, terms):
    ours, memory = both(
        gappy, lambda d: esteq.ols(f"wage ~ {terms}", d, weights="w", freq="f", cluster="name")
    )
    agree(ours, memory, "rss", "sigma2", "r2", "r2_adj", "loglik", "fitted", "residuals")
    assert dict(ours._facts())["Missing"].split(":")[0] == dict(memory._facts())["Missing"].split(":")[0]


def test_other_covariances_by_name(gappy):
    ours, memory = both(gappy, lambda d: esteq.ols("wage ~ x + g", d, weights="w", cov="model"))
    for cov in ("HC3", Survey("stratum", "firm"), Survey("stratum"), esteq.cov.Cluster("firm", "g")):
        same(ours.with_cov(cov), memory.with_cov(cov))
    same(pickle.loads(pickle.dumps(ours)).with_cov(cluster="firm"), memory.with_cov(cluster="firm"))


def test_wildcard_ridge_and_categories_in_each_partitions_own_order(frame):
    def call(d):
        return esteq.ols(
            "wage ~ .", d[["wage", "g", "x", "firm"]].astype({"g": "category"}), ridge=50, cluster="firm"
        )

    agree(*both(frame, call), "df_resid", "r2")


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("answer ~ x + g", {"family": "binomial", "cluster": "name"}),
        ("y ~ x", {"family": "binomial", "link": "probit", "cov": "model", "freq": "f"}),
        ("y ~ x", {"family": "binomial", "trials": "trials"}),
        ("cbind(y, f) ~ x", {"family": "binomial", "cov": "HC2"}),
        ("visits ~ x + offset(log(u))", {"family": "poisson", "cov": Survey("stratum", "firm")}),
        ("visits ~ x", {"family": "negative_binomial"}),
        ("u ~ x + g", {"family": "gamma", "link": "log", "cov": "model", "weights": "w"}),
    ],
)
def test_glm(gappy, formula, options):
    ours, memory = both(gappy, lambda d: esteq.glm(formula, d, **options))
    agree(ours, memory, "deviance", "dispersion", "fitted")
    assert hasattr(ours, "loglik") == hasattr(memory, "loglik")
    if hasattr(memory, "loglik"):
        agree(ours, memory, "loglik")


def test_models_on_arrays(frame):
    y, X, offset = frame["visits"].to_numpy(), frame[COLUMNS].to_numpy(), frame["z1"].to_numpy() / 9
    options = {"family": "poisson", "offset": offset, "cluster": frame["firm"]}
    ours = esteq.glm(da.from_array(y, 700), da.from_array(X, (1100, 1)), **options)
    same(ours, memory := esteq.glm(y, X, **options))
    new = ours.predict(da.from_array(X, 900), offset=da.from_array(offset, 77))
    agree(new, memory.predict(), "params", "se")
    both(frame, lambda d: esteq.ols(d["wage"], d[COLUMNS], weights=d["w"]))


def test_a_rare_dummy_and_a_rare_outcome(frame):
    rare = frame.assign(
        d=frame.index.isin([1001, 1002, 1003]) * 1.0, y=frame.index.isin([1002, 3000, 3002]) * 1
    )
    both(rare, lambda d: esteq.glm(d["y"], d[["one", "d"]], family="binomial", link="cauchit"))


def test_predictions(gappy):
    ours, memory = both(gappy, lambda d: esteq.glm("y ~ center(x) + g", d, family="binomial", weights="w"))
    new = gappy.dropna()
    for lazy, expected in (ours.predict(), memory.predict()), (ours.predict(cut(new)), memory.predict(new)):
        assert isinstance(lazy.params, da.Array) and isinstance(lazy.se, da.Array)
        agree(lazy, expected, "params", "se")
        assert_allclose(lazy.conf_int(0.9), expected.conf_int(0.9), 1e-8)
    agree(ours.predict(new[:5], linear=True), memory.predict(new[:5], linear=True), "params", "se")
    agree(*(fit.predict(new[:5]).with_cov(cluster="firm") for fit in (ours, memory)), "se")
    at = {"g": ["a", "b"]}
    agree(ours.average_prediction(at), memory.average_prediction(at), "params", "cov")
    assert_allclose(ours.influence, memory.influence, 1e-7, 1e-9)
    with pytest.raises(InputError, match="all the rows together"):
        ours.marginal_effects()


@pytest.mark.parametrize("options", [{}, {"loss": "bisquare", "scale": 2.0}])
def test_robust(gappy, options):
    agree(*both(gappy, lambda d: esteq.robust("wage ~ x + g", d, freq="f", **options)), "scale", "residuals")


@pytest.mark.parametrize("formula", ["wage ~ g + [x ~ z1 + z2]", "wage ~ x + visits | z1 + z2 + u"])
def test_iv(gappy, formula):
    ours, memory = both(gappy, lambda d: esteq.iv(formula, d, weights="w", cluster="firm"))
    same(ours.with_cov("model"), memory.with_cov("model"))
    agree(ours, memory, "sigma2")
    for name, test in memory.first_stage.items():
        agree(ours.first_stage[name], test, "statistic", "pvalue")


def test_nls(frame):
    def call(d):
        curve = lambda x, t: t[0] * np.exp(t[1] * x)  # noqa: E731
        return esteq.nls(curve, d["visits"], d["x"], init=[2, 0], weights=d["w"], cov="model")

    agree(*both(frame, call), "rss", "fitted", "residuals")


def test_parquet(frame, tmp_path):
    cut(frame).to_parquet(tmp_path, write_index=False)
    data = dd.read_parquet(tmp_path)
    ours = esteq.glm("y ~ x + u", data, family="binomial", cluster="name")
    same(ours, memory := esteq.glm("y ~ x + u", frame, family="binomial", cluster="name"))
    arrays = esteq.glm(data["y"], data[COLUMNS], family="binomial", cluster=data["name"])
    assert_allclose(arrays.se, memory.se, 1e-8)
    assert ours.passes == arrays.passes  # the columns line up without being counted


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda d: esteq.cox("Surv(u, y) ~ x", d), "still at risk"),
        (lambda d: esteq.gee("y ~ x", d, cluster="firm"), "working correlation"),
        (lambda d: esteq.quantile("wage ~ x", d, tau=0.5), "linear program"),
        (lambda d: esteq.ate("wage ~ y + x", d, treatment="y"), "equations.aipw"),
        (lambda d: esteq.ols("wage ~ x", d, ar1=0.5), "mix each row"),
        (lambda d: esteq.robust("wage ~ x", d, scale="mad"), "median"),
        (lambda d: esteq.design("wage ~ x", d), "in memory"),
        (lambda d: esteq.ols("wage ~ lag(x)", d), "other rows"),
        (lambda d: esteq.ols("wage ~ bs(x, df=5)", d), "learns knots"),
        (lambda d: esteq.ols("wage ~ poly(x, 2)", d), "learns knots or a basis"),
        (lambda d: esteq.ols("wage ~ I(x - x.mean())", d), "statistic of all rows"),
        (lambda d: esteq.ols("wage ~ xx", d), "Did you mean 'x'"),
        (lambda d: esteq.ols("wage ~ x", d, cluster="frim"), "Did you mean 'firm'"),
        (lambda d: esteq.ols("wage ~ log(x)", d), "infinite or undefined"),
        (lambda d: esteq.glm("I(y + (x > 3.9)) ~ u", d, family="binomial"), "binomial model"),
    ],
)
def test_refusals(frame, call, words):
    with pytest.raises(InputError, match=words):
        call(cut(frame))


def test_a_statistic_that_is_constant_within_each_partition(frame):
    data = cut(frame.assign(wave=frame.index // 1000), (0, 1000, 2000, 3000, 4000))
    with pytest.raises(InputError, match="statistic of all rows"):
        esteq.ols("wage ~ I(wave - wave.min())", data)


@pytest.mark.parametrize(("formula", "cluster"), [("wage ~ g", None), ("wage ~ x", "g")])
def test_two_spellings_in_different_partitions(frame, formula, cluster):
    spelt = frame.assign(g=frame["g"].mask((frame.index >= 3900) & (frame["g"] == "b"), "B "))
    with pytest.raises(InputError, match="two spellings"):
        esteq.ols(formula, cut(spelt), cluster=cluster)
    both(spelt, lambda d: esteq.ols(formula, d.astype({"g": "category"}), cluster=cluster))


def test_ordered_categories(frame):
    graded = frame.astype({"g": pd.CategoricalDtype(["d", "a", "c", "b"], ordered=True)})
    both(graded, lambda d: esteq.ols("wage ~ I(g >= 'c') + x", d))
    both(graded, lambda d: esteq.ols("wage ~ g", d))


@pytest.mark.parametrize("model", [esteq.ols, esteq.glm, esteq.robust])
def test_results_are_of_the_same_class_and_never_come_from_the_sample(frame, model):
    ours, memory = both(frame, lambda d: model("wage ~ x + g", d, weights="w"))
    assert type(ours) is type(memory) and str(ours)
    for name in (name for name in dir(memory) if not name.startswith("_") and name != "passes"):
        if isinstance(expected := getattr(memory, name, None), np.ndarray | float):
            with suppress(InputError):
                assert_allclose(getattr(ours, name), expected, 1e-6, 1e-8, err_msg=name)


def test_an_instrument_that_equals_its_regressor_in_all_but_one_row(frame):
    both(frame.assign(z=frame["x"] + (frame.index == 2001)), lambda d: esteq.iv("wage ~ x + u | z + z1", d))


def test_collinear_columns_are_named(frame):
    with pytest.raises(IdentificationError, match="'Intercept' and 'one'"):
        esteq.ols("wage ~ x + one", cut(frame))
