"""Formulas on frames as people really have them."""

import datetime
import decimal
import subprocess
import sys

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from oracles import CASES, reference
from scipy import sparse

import esteq
from esteq import InputError
from esteq.cov import HAC, Cluster, Survey

N = 60


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    columns = {
        "y": rng.normal(size=N),
        "x": rng.normal(size=N),
        "w": rng.uniform(1, 2, N),
        "k": rng.integers(4, size=N),
        "flag": rng.random(N) < 0.5,
        "g": rng.choice(list("abc"), N),
        "dose": pd.Categorical(rng.choice(["low", "mid", "high"], N), ["low", "mid", "high"]),
        "site": np.arange(N) % 10,
    }
    return pd.DataFrame(columns)


def assert_same(fit, other):
    assert fit.names == other.names
    assert_allclose([fit.params, fit.se], [other.params, other.se], 1e-8)


@pytest.mark.parametrize(
    "right",
    [
        "1",
        ".",
        "g / x + standardize(w) + C(k, contr.diff)",
        "x * g + flag",
        "(x + w + g)**2 - 1",
        "0 + g:dose + x",
        "g:dose:x + dose",
        "C(k, contr.sum) * x + np.log(w)",
        "C(dose, contr.poly) + C(g, Treatment('b')) + I(k**2)",
        "C(g, levels=['c', 'a', 'b']) + C(dose, contr.helmert):g",
        "bs(x, df=4):dose + center(w) + poly(w, 2) + cr(x, df=3, constraints='center')",
        "bs(x, df=4, include_intercept=True) + poly(w, 2, raw=True)",
    ],
)
def test_the_matrix_is_formulaics_and_replays(frame, right):
    oracle = formulaic.model_matrix(f"y ~ {right}", frame).rhs
    _, X = esteq.design(f"y ~ {right}", frame)
    assert list(X) == list(oracle)
    assert_allclose(X, oracle, atol=1e-14)
    assert_allclose(esteq.design(f"y ~ {right}", frame, at=frame[5:7]), oracle[5:7], atol=1e-14)


def _polars(frame):
    dose = pl.col("dose").cast(pl.String).cast(pl.Enum(["low", "mid", "high"]))
    return pl.from_pandas(frame).with_columns(dose, pl.col("g").cast(pl.Categorical))


FORMS = {
    "polars": _polars,
    "pyarrow": pa.Table.from_pandas,
    "chunks": lambda frame: pa.concat_tables([pa.table(frame)[:20], pa.table(frame)[20:]]),
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow-backed": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "objects": lambda frame: frame.astype(dict.fromkeys(["y", "x", "k", "flag", "g", "w"], object)),
    "repeated index": lambda frame: frame.set_axis(np.arange(N) % 7),
    "dict": lambda frame: {name: frame[name] for name in frame},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_library_drops_the_same_rows_and_keeps_the_level_order(frame, form):
    frame = frame.astype({"flag": "boolean", "k": "Int64"})
    for row, name in enumerate(["y", "x", "w", "k", "flag", "g", "dose", "site"]):
        frame[name] = frame[name].mask(frame.index == 3 * row)
    frame = frame.mask(np.broadcast_to((frame.index == 50)[:, None], frame.shape))
    formula, options = "y ~ x + C(k) + flag + g + dose", {"weights": "w", "cluster": "site"}
    fit = esteq.ols(formula, FORMS[form](frame), **options)
    assert_same(fit, esteq.ols(formula, frame.dropna(), **options))
    assert {"dose[T.mid]", "dose[T.high]", "C(k)[T.1]"} < set(fit.names)
    assert_array_equal(fit.rows, frame.dropna().index)
    assert "9 of 60 rows dropped" in str(fit)


@pytest.mark.parametrize("form", ["nullable", "polars", "pyarrow", "objects"])
def test_long_identifiers_with_gaps_stay_distinct(frame, form):
    frame["site"] = frame.site.astype("Int64").mask(frame.index == 5)
    data = FORMS[form](frame.assign(site=frame.site + 10**18))
    assert_same(esteq.ols("y ~ x", data, cluster="site"), esteq.ols("y ~ x", frame, cluster="site"))


def test_long_identifiers_in_a_list_stay_distinct(frame):
    columns = {"y": frame.y, "site": [None, *(2**60 + site for site in frame.site[1:].tolist())]}
    assert_same(esteq.ols("y ~ 1", columns, cluster="site"), esteq.ols("y ~ 1", frame[1:], cluster="site"))


def test_names_that_differ_only_in_signs_learn_their_own_centres(frame):
    odd = frame.rename(columns={"x": "a b", "w": "a-b", "k": "a_b"})
    formula = "~ 0 + center(`a b`) + center(`a-b`) + center(a_b) + center(`a b`):I(center(`a-b`) * `a b`)"
    X = esteq.design(formula, odd)
    assert_allclose(X.iloc[:, :3], frame[["x", "w", "k"]] - frame[["x", "w", "k"]].mean())
    assert_allclose(esteq.design(formula, odd, at=odd[:3]), X[:3])


def test_exp10_is_a_power_of_ten_and_a_formula_without_an_outcome_may_subtract(frame):
    assert_allclose(esteq.design("~ exp10(w) + x - x - 1", frame), 10 ** frame[["w"]])


def test_nan_in_polars_is_missing_too(frame):
    frame.loc[4, "x"] = np.nan
    assert_same(
        esteq.ols("y ~ x", pl.from_pandas(frame, nan_to_null=False)), esteq.ols("y ~ x", frame.dropna())
    )


@pytest.mark.parametrize(
    "options",
    [
        lambda d: {"cluster": d.site, "weights": d.w.to_numpy(), "offset": list(d.k)},
        lambda d: {"cluster": ["site", "k"], "freq": "k"},
        lambda d: {"cluster": d.site.astype(str).tolist(), "cov": "CR2"},
        lambda d: {"cov": HAC(lags=2, time="t")},
        lambda d: {"cov": Survey(psu="site"), "weights": "w"},
    ],
)
def test_every_column_loses_the_same_rows(frame, options):
    frame = frame.assign(y=frame.y.mask(frame.index % 11 == 2), t=np.arange(N))
    complete = frame.dropna()
    assert_same(
        esteq.ols("y ~ x", frame, **options(frame)), esteq.ols("y ~ x", complete, **options(complete))
    )


@pytest.mark.parametrize(
    ("name", "design"),
    [
        ("survey_stratified", {"strata": "stype", "fpc": "fpc"}),
        ("survey_strata_psu_fpc", {"strata": "stype", "psu": "dnum", "fpc": "fpc"}),
        ("survey_two_stage", {"psu": ["dnum", "snum"], "fpc": ["fpc1", "fpc2"]}),
    ],
)
def test_a_survey_by_column_names_matches_r(name, design):
    data, r = reference(name)
    fit = esteq.ols(CASES[name]["formula"], data, weights="pw", cov=Survey(**design))
    assert_allclose(fit.se, r["se_design"], 1e-7)


def test_two_way_clusters_by_column_names_match_r():
    data, r = reference("panel_petersen")
    fit = esteq.ols("y ~ x", data, cluster=["firm", "year"], cov="CR0")
    assert_allclose(fit.se, r["se_twoway_CR0"], 1e-7)


def test_a_later_covariance_takes_a_name_or_a_column_of_either_length(frame):
    frame.loc[[3, 8], "x"] = np.nan
    fit, oracle = esteq.ols("y ~ x", frame), esteq.ols("y ~ x", frame, cluster="site")
    for cluster in "site", frame.site, frame.dropna().site, frame.site.to_numpy():
        assert_same(fit.with_cov(cluster=cluster), oracle)
    assert_allclose(fit.with_cov(Cluster("site")).se, oracle.se)
    assert "CR1" in str(fit.compare("HC0", Cluster("site")))
    for wrong, words in (np.tile(frame.site, 2), "length"), (frame.site[::-1], "indexes"), ("cite", "'site'"):
        with pytest.raises(InputError, match=words):
            fit.with_cov(cluster=wrong)


def test_the_frame_is_not_changed_and_may_be_changed_afterwards(frame):
    before = frame.copy()
    fit = esteq.ols("y ~ center(x) + g", frame)
    pd.testing.assert_frame_equal(frame, before)
    frame.loc[0, "y"] = 99
    frame["site"] = np.arange(N) // 6
    with pytest.warns(RuntimeWarning, match="'site' has changed"):
        assert_same(fit.with_cov(cluster="site"), esteq.ols("y ~ center(x) + g", before, cluster="site"))


def test_terms_and_missing_values(frame):
    frame.loc[[3, 20], "x"] = np.nan
    for term in "center(x)", "bs(x, df=5)", "I(x > 0)":
        assert_same(esteq.ols(f"y ~ {term}", frame), esteq.ols(f"y ~ {term}", frame.dropna()))
    assert esteq.ols("y ~ x.fillna(0) + x.isna()", frame).nobs == N
    lagged = esteq.ols("y ~ x + lag(y)", frame)
    assert_allclose(lagged.params, smf.ols("y ~ x + z", frame.assign(z=frame.y.shift())).fit().params)


def test_levels_that_no_counted_row_has_get_no_column(frame):
    low = frame.dose == "low"
    oracle = esteq.ols("y ~ dose", frame[~low])
    assert oracle.names == ("Intercept", "dose[T.high]")
    assert_same(esteq.ols("y ~ dose", frame.assign(y=frame.y.mask(low))), oracle)
    weighted = esteq.ols("y ~ dose", frame, weights=~low)
    assert_same(weighted, oracle)
    assert_allclose([weighted.r2, *weighted.marginal_effects().se], [oracle.r2, oracle.se[1]])


def test_narrow_and_exact_types_are_widened(frame):
    frame = frame.assign(
        small=(frame.k * 40).astype("int8"), money=[decimal.Decimal(int(k)) / 4 for k in frame.k]
    )
    for data in frame, pl.from_pandas(frame), pa.table(frame):
        X = esteq.design("~ 0 + I(small**2) + money + I(flag + flag) + small:site", data)
        assert_allclose(X, np.c_[(frame.k * 40) ** 2, frame.k / 4, 2 * frame.flag, frame.k * 40 * frame.site])


def test_awkward_names_are_usable_and_stay_text(frame):
    odd = frame.rename(
        columns={"y": "a_b%", "x": "body mass", "w": "âge", "g": "<b>", "k": "scale", "flag": "C"}
    )
    fit = esteq.ols("`a_b%` ~ `body mass` + np.log(âge) + C(`<b>`) + scale + C + I(`body mass`**2)", odd)
    assert_allclose(fit.params, esteq.ols("y ~ x + np.log(w) + g + k + flag + I(x**2)", frame).params)
    assert "<b>" not in fit._repr_html_() and "&lt;b&gt;" in fit._repr_html_()
    assert fit.marginal_effects("<b>").names == ("<b>: b vs a", "<b>: c vs a")
    dotted = frame.rename(columns={"x": "Sepal.Length", "w": 7})
    assert esteq.ols("y ~ Sepal.Length + `7`", dotted).names[1:] == ("Sepal.Length", "7")


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("y ~ price", "'price' holds numbers or dates stored as text"),
        ("price ~ x", "'price' must hold numbers"),
        ("y ~ np.log(price)", "'price' holds text"),
        ("y ~ day", "'day' holds dates"),
        ("y ~ stamp", "'stamp' holds dates"),
        ("y ~ np.log(x)", r"'np.log\(x\)' is infinite or undefined"),
        ("y ~ empty", "Every row has a missing value in 'empty'"),
        ("y ~ same", "'same' has only the level"),
        ("y ~ xx", "Did you mean 'x'"),
        ("y ~ lgo(w)", "Did you mean 'log'"),
        ("y ~ x w", "backticks"),
        ("y ~ x +", "cannot be read"),
        ("y - w ~ x", "inside I"),
        ("y ~ x + x^2", "inside I"),
        ("y ~ x + log(w)**2", "inside I"),
        ("y ~ x + y", "also a regressor"),
        ("~ x", "no outcome"),
        ("y + w ~ x", "2 columns"),
        ("y ~ 0", "no regressors"),
        ("y ~ x | g | g", "more than one"),
        ("y ~ C(g, Treatment('z'))", "do not fit its levels"),
        ("y ~ C(g, levels=['a', 'b'])", "level 'c'"),
        ("y ~ I(x.mean())", "one value for each row"),
    ],
)
@pytest.mark.parametrize("library", [lambda frame: frame, pl.from_pandas, pa.table])
def test_a_fault_names_its_column(frame, library, formula, words):
    frame = frame.assign(
        price=[f"{k},5" for k in range(N)],
        day=[datetime.date(2020, 1, 1) + datetime.timedelta(k) for k in range(N)],
        stamp=pd.date_range("2020", periods=N, tz="UTC"),
        empty=np.nan,
        same="a",
    )
    with pytest.raises(InputError, match=words):
        esteq.ols(formula, library(frame))


def test_an_error_names_the_row_by_its_label_in_the_frame(frame):
    frame = frame.set_axis([f"id{i}" for i in range(N)])
    frame.loc["id2", "x"], frame.loc["id9", "w"] = np.nan, -1
    with pytest.raises(InputError, match="'id9'"):
        esteq.ols("y ~ x", frame, weights="w")
    assert "'id9'" in str(esteq.ols("y ~ x + I(w < 0)", frame, cov="HC3"))


@pytest.mark.parametrize(
    ("formula", "new", "words"),
    [
        ("y ~ g", {"g": ["a", "z"]}, "level 'z'"),
        ("y ~ C(k)", {"k": [9]}, "level 9"),
        ("y ~ x", {"x": [1, None]}, "missing values in 'x'"),
        ("y ~ x", {"x": ["a"]}, "held numbers in the fit"),
        ("y ~ x + w", {"x": [1]}, "Unknown column 'w'"),
        ("y ~ x.rank()", {"x": [1, 2]}, "all the rows together"),
    ],
)
def test_new_data_that_cannot_be_encoded_are_refused(frame, formula, new, words):
    with pytest.raises(InputError, match=words):
        esteq.ols(formula, frame).predict(new)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (esteq.ols, {"ar1": "estimate"}),
        (esteq.ols, {"ridge": 3}),
        (esteq.glm, {"family": "poisson"}),
        (esteq.glm, {"family": "negative_binomial"}),
        (esteq.robust, {}),
    ],
)
def test_many_levels_make_a_sparse_design_with_the_dense_result(model, options):
    rng = np.random.default_rng(0)
    n = 12_000
    frame = pd.DataFrame({"x": rng.normal(size=n), "g": rng.integers(100, size=n)})
    frame["y"] = rng.poisson(rng.gamma(3, size=n))
    fit = model("y ~ x + C(g)", frame, **options)
    assert sparse.issparse(fit.data[1])
    y, X = esteq.design("y ~ x + C(g)", frame)
    assert_array_equal(X, formulaic.model_matrix("x + C(g)", frame))
    dense = model(y, X, **options)
    assert_allclose([fit.params, fit.se], [dense.params, dense.se], 1e-6, 1e-9)


def test_a_design_past_the_limit_is_refused_at_once():
    with pytest.raises(InputError, match="limit"):
        esteq.ols("y ~ C(y)", {"y": np.arange(50_000)})


def test_a_users_psi_gets_the_same_matrices_and_a_model_stacks(frame):
    frame.loc[4, "x"] = np.nan
    model = esteq.ols("y ~ x + g", frame, cluster="site")
    y, X, site = esteq.design("y ~ x + g", frame, columns=["site"])
    own = esteq.fit(lambda y, X, b: X * (y - X @ b)[:, None], y, X, init=np.zeros(4), cluster=site)
    assert_same(own, model)

    def psi(y, X, t):
        return {"beta": model.psi(y, X, t["beta"]), "mean": X @ t["beta"] - t["mean"]}

    stack = esteq.fit(psi, *model.data, init={"beta": model.params, "mean": 0}, cluster=model.column("site"))
    assert_allclose(stack.se, [*model.se, *esteq.ols("y ~ 1", frame.dropna(), cluster="site").se], 1e-7)
    assert stack.names[1] == "beta[x]"


def test_a_fit_on_arrays_loads_no_formula_library():
    code = "import esteq, sys; esteq.ols([1, 2, 4], [1, 1, 1]); assert 'formulaic' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
