"""A formula means on new data and on partitions what it meant in the fit, and what it means in pandas."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import esteq
from esteq import InputError
from esteq.cov import HAC, Bootstrap, Cluster, Survey

N = 120
GRADES = ["low", "mid", "high"]
LIBRARIES = pytest.mark.parametrize("library", [lambda frame: frame, pl.from_pandas, pa.table])


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "y": rng.normal(size=N),
            "x": rng.normal(size=N),
            "w": rng.lognormal(0, 1.5, N),
            "k": rng.integers(5, size=N),
            "v": (rng.integers(5, size=N) / 10).astype("float32"),
            "g": rng.choice(["ab", "cd", "ef"], N),
            "grade": pd.Categorical(rng.choice(GRADES, N), GRADES, ordered=True),
            "t": pd.date_range("2021-11-06", periods=N, freq="h", tz="America/New_York"),
            "firm": np.arange(N) // 10,
        }
    )


def column(term, data, **options):
    return esteq.design(f"~ 0 + I({term})", data, **options).to_numpy()[:, 0]


def in_pandas(term, frame):
    return np.asarray(eval(term, {"np": np, **{name: frame[name] for name in frame}}), float)


ROW_WISE = [
    "np.where(x > 0, w, -1) + np.maximum(x, k) + x.clip(lower=0) + abs(x).round(1)",
    "g.map({'ab': 1, 'cd': 5, 'ef': 7}) + g.isin(['ab']) + g.str.startswith('c') * (g.str[1] == 'd')",
    "x.apply(lambda value: value**2) + np.select([x > 1, x > 0], [2, w], 0)",
    "np.mean([x, w], axis=0) + np.c_[x, w].max(axis=1) + np.c_[x, w][:, 1]",
    "np.array([3, 1, 4, 1, 5])[k.astype(int)] + np.digitize(x, [0, 1]) + np.polyval([2, 1], x)",
    "(v <= 0.3) * 1 + (v == 0.1) * 2 + v.between(0.1, 0.3) * 4 + (abs(v) > 0.2) * 8",
    "(grade >= 'mid') * 1 + 2 * grade.cat.codes",
    "t.dt.hour + (t > '2021-11-08') + (t - t.dt.normalize()).dt.total_seconds()",
]
STATISTICS = [
    "k - k.min()",
    "(k == k.max()) / len(k)",
    "(x - np.mean(x)) / x[k == 1].std() + x.iloc[0]",
    "np.digitize(x, np.quantile(x, [0.3, 0.6]))",
    "g.map(g.value_counts())",
    "(t - t.min()).dt.days",
]
MIXING = [
    "x.rank()",
    "x - x.groupby(g).transform('mean')",
    "x.cumsum()",
    "x + np.arange(len(x))",
    "g.astype('category').cat.codes",
    "x.values[::-1]",
]


@pytest.mark.parametrize("term", ROW_WISE + STATISTICS)
def test_a_term_means_what_it_does_in_pandas_and_the_same_on_any_rows(frame, term):
    expected = in_pandas(term, frame)
    assert_allclose(column(term, frame), expected)
    for rows in [7], [90, 3, 41]:
        assert_allclose(column(term, frame, at=frame.iloc[rows]), expected[rows])


@pytest.mark.parametrize("term", MIXING)
def test_a_term_that_mixes_rows_is_fitted_and_not_replayed(frame, term):
    assert_allclose(column(term, frame), in_pandas(term, frame))
    fit = esteq.ols(f"y ~ w + I({term})", frame)
    with pytest.raises(InputError, match="all the rows together"):
        fit.predict(frame)
    assert_allclose(fit.marginal_effects("w").params, fit["w"].params)


def test_a_statistic_is_remembered_in_offsets_and_in_other_worlds(frame):
    top = frame.w.max()
    fit, oracle = (
        esteq.ols(f"y ~ I(k - {a}) + offset(w / {b})", frame) for a, b in [("k.min()", "w.max()"), (0, top)]
    )
    assert_allclose(fit.predict(frame[:2]).params, oracle.predict(frame[:2]).params)
    assert_allclose(
        fit.average_prediction({"k": [0, 4]}).params, oracle.average_prediction({"k": [0, 4]}).params
    )


def test_partitions_agree_with_memory_or_refuse(frame):
    dd = pytest.importorskip("dask.dataframe")
    lazy = dd.from_pandas(frame, npartitions=3)
    formula = "y ~ " + " + ".join(f"I({term})" for term in ROW_WISE[-3:])
    assert_allclose(esteq.ols(formula, lazy).params, esteq.ols(formula, frame).params)
    for term in STATISTICS + MIXING:
        with pytest.raises(InputError, match="one Dask partition at a time"):
            esteq.ols(f"y ~ I({term})", lazy)


def test_new_data_take_the_order_and_the_zone_of_the_fit(frame):
    fit = esteq.ols("y ~ I(grade >= 'mid') + I(t.dt.hour)", frame)
    new = frame[:9]
    for grade in new.grade.astype(str), new.grade.cat.reorder_categories(sorted(GRADES)):
        for t in new.t.dt.tz_convert("UTC"), new.t.dt.tz_localize(None), new.t.dt.strftime("%Y-%m-%d %H:%M"):
            assert_allclose(fit.predict(new.assign(grade=grade, t=t)).params, fit.fitted[:9])
    low, high = fit.average_prediction({"grade": ["low", "high"]}).params
    assert_allclose(high - low, fit.params[1])
    with pytest.raises(InputError, match="'top'"):
        fit.predict(new.assign(grade="top"))


@LIBRARIES
def test_time_zones_are_kept(frame, library):
    data = library(frame)
    assert_array_equal(column("t.dt.hour", data), frame.t.dt.hour)
    assert esteq.design("~ C(t)", data).shape == (N, N)  # although one hour strikes twice
    by_name, in_order = (esteq.ols("y ~ x", data, cov=HAC(lags=3, time=time)) for time in ("t", None))
    assert_allclose(by_name.se, in_order.se)


def test_comparisons_are_counted(frame):
    a, b = (frame.x > 0).to_numpy() * 1, (frame.w > 1).to_numpy() * 1
    for term, expected in {
        "(x > 0) + (w > 1)": a + b,
        "(x > 0) - (w > 1)": a - b,
        "np.add(x > 0, w > 1)": a + b,
        "sum([x > 0, w > 1])": a + b,
        "~(x > 0) + w.gt(1)": 1 - a + b,
        "(x > 0) | (w > 1)": a | b,
    }.items():
        assert_array_equal(column(term, frame), expected)
    flag = (frame.x > 0).astype("boolean").mask(frame.index == 0)
    assert_array_equal(column("~flag & (w > 1)", frame.assign(flag=flag)), ((1 - a) * b)[1:])


@pytest.mark.parametrize("name", ["Treatment", "Sum", "Diff", "np", "int", "log", "lag", "center"])
def test_a_column_may_have_the_name_of_a_function(frame, name):
    formula = "y ~ C({0}, Treatment(2)) + center({0}):np.log(w) + I(log({0} + 1) * x.astype(float))"
    fit = esteq.ols(formula.format(name), frame.rename(columns={"k": name}))
    assert_allclose(fit.params, esteq.ols(formula.format("k"), frame).params)


@pytest.mark.parametrize("spline", ["cr", "cc"])
def test_a_spline_that_spans_a_constant_works_beside_one(frame, spline):
    frame["died"] = frame.k > 0
    own, centred = f"{spline}(x, df=4)", f"{spline}(x, df=3, constraints='center')"
    for right in "{}", "0 + {}", "g * {}", "{} + " + own.replace("x", "w"):
        fit, oracle = (
            esteq.ols("y ~ " + f, frame) for f in (right.format(own), right.format(centred) + " + 1")
        )
        assert_allclose(fit.predict(frame[:3]).params, oracle.fitted[:3])
    assert_allclose(*(esteq.cox(f"Surv(w, died) ~ {term}", frame).loglik for term in (own, centred)))


def test_a_lag_stays_within_units_in_any_order_of_the_units(frame):
    frame = frame.iloc[np.argsort(np.arange(N) % 10, kind="stable")]
    frame = frame.assign(firm=frame.firm + 2**60, before=frame.groupby("firm").x.shift(2))
    oracle = esteq.ols("y ~ before", frame, cluster="firm")
    for term in (
        "lag(x, 2, by=firm)",
        "lag(x, k=2, by='firm')",
        "lag(x, 2, by=[firm])",
        "I(x.groupby(firm).shift(2))",
    ):
        fit = esteq.ols(f"y ~ {term}", frame, cluster="firm")
        assert_allclose([fit.params, fit.se], [oracle.params, oracle.se])
        assert fit.marginal_effects().names == ("x",)
    rolled = frame.groupby("firm").x.transform(lambda x: x.rolling(3).mean())
    assert_allclose(column("x.groupby(firm).rolling(3).mean()", frame), rolled.dropna())
    hidden = "x.groupby(firm).transform(lambda x: x.shift(2))"
    assert_allclose(column(hidden, frame), frame.before.dropna())
    assert esteq.ols("y ~ lag(x, 12)", frame, cluster="firm").nobs == N - 12  # which never leaves its firm


@pytest.mark.parametrize(
    "term",
    [
        "lag(x)",
        "lag(x, -1)",
        "x.shift()",
        "x.diff()",
        "w.pct_change()",
        "I(x.rolling(2).mean())",
        "x.cumsum()",
    ],
)
def test_a_bare_lag_may_not_cross_clusters(frame, term):
    formula = f"y ~ {term}"
    fit = esteq.ols(formula, frame)
    for call in (
        lambda: esteq.ols(formula, frame, cluster="firm"),
        lambda: esteq.gee(formula, frame, cluster="firm", cov="model"),
        lambda: fit.with_cov(cluster=frame.firm),
        lambda: pickle.loads(pickle.dumps(fit)).with_cov(cluster=frame.firm),
        lambda: fit.with_cov(cluster=fit.column("firm")),
        lambda: fit.with_cov(Bootstrap(9, cluster="firm")),
        lambda: fit.with_cov(Survey(psu="firm")),
    ):
        with pytest.raises(InputError, match="from one cluster into another"):
            call()


def test_a_lag_across_clusters_is_allowed_if_meant_or_never_used(frame):
    assert esteq.ols("y ~ lag(x, by=None)", frame, cluster="firm").nobs == N - 1
    frame["y"] = frame.y.mask(frame.index % 10 == 0)
    assert_allclose(*(esteq.ols(f"y ~ lag(x{by})", frame, cluster="firm").se for by in ("", ", by=firm")))


def test_a_gap_passes_through_a_lag_and_a_comparison(frame):
    frame.loc[5, "x"] = np.nan
    before = frame.x.shift().dropna()
    for term in "lag(x) > 0", "lag(x > 0)":
        assert_array_equal(column(term, frame), before > 0)
    assert_allclose(column("center(lag(x))", frame), before - before.mean())


def test_predictions_start_where_the_lags_do(frame):
    fit = esteq.ols("y ~ x + lag(x, by=firm)", frame, offset=frame.w)
    new = frame[8:13]
    predicted = fit.predict(new, offset=new.w)
    assert predicted.names == ("9", "11", "12")
    assert_allclose(predicted.params, fit.fitted[np.isin(fit.rows, [9, 11, 12])])
    with pytest.raises(InputError, match="earlier rows"):
        fit.predict(frame[:1], offset=0)


@pytest.mark.parametrize(
    "right", ["lag(w)", "w + lag(w, by=firm)", "w.diff()", "log(lag(w))", "bs(lag(x), df=4)"]
)
def test_a_marginal_effect_moves_every_row_together(frame, right):
    fit, name = esteq.ols(f"y ~ {right}", frame), "x" if "x" in right else "w"
    values, step = frame[name], 1e-7
    high = values.shift().max()
    up, down = values + step * 2 * (values != high), values - step * 2 * (values == high)
    if name == "w":
        up, down = values + step, values - step
    slope = (
        fit.predict(frame.assign(**{name: up})).params - fit.predict(frame.assign(**{name: down})).params
    ) / (2 * step)
    assert_allclose(fit.marginal_effects().params, slope.mean(), 1e-3, 1e-7)


SPELLINGS = [
    "Genève ",
    " Genève",
    "Genève\xa0",
    "GENÈVE",
    "Genève.",
    "Gene\u0300ve",
    "Gen ève",
    "\ufeffGenève",
]


@pytest.mark.parametrize("other", SPELLINGS)
def test_two_spellings_of_a_label_are_refused_and_both_shown(frame, other):
    frame["site"] = np.array(["Genève", other, "Bern", "Sion"])[frame.firm % 4]
    with pytest.raises(InputError, match="two spellings") as error:
        esteq.ols("y ~ x", frame, cluster="site")
    assert any(
        show("Genève") in str(error.value) and show(other) in str(error.value) for show in (repr, ascii)
    )


@LIBRARIES
def test_two_spellings_are_meant_only_in_a_categorical(frame, library):
    frame = frame.assign(type=np.array(["AA", "Aa", "aa", "b"])[frame.firm % 4], died=frame.k > 0)
    calls = [
        lambda d: esteq.ols("y ~ type", d),
        lambda d: esteq.ols("y ~ C(type, contr.sum)", d),
        lambda d: esteq.ols("y ~ lag(x, by=type)", d),
        lambda d: esteq.ols("y ~ x", d, cluster="type"),
        lambda d: esteq.ols("y ~ x", d, cluster=d["type"]),
        lambda d: esteq.ols("y ~ x", d, cov=Survey(strata="type")),
        lambda d: esteq.gee("y ~ x", d, cluster="type"),
        lambda d: esteq.ols("y ~ x", d, cluster=esteq.design("y ~ x", d, columns=["type"])[2]),
        lambda d: esteq.cox("Surv(w, died) ~ x", d, strata="type"),
        lambda d: esteq.cox("Surv(w, died) ~ x", d, strata=d["type"]),
        lambda d: esteq.cox(d["w"], d["x"], event=d["died"], strata=d["type"]),
    ]
    for place, call in enumerate(calls):
        with pytest.raises(InputError, match="two spellings"):
            call(library(frame))
        meant = call(library(frame.astype({"type": "category"})))
        if place >= 2:
            assert_allclose(meant.se, call(frame.assign(type=frame.firm % 4)).se)


@pytest.mark.parametrize("form", [list, np.array, lambda labels: np.array(labels, object), pd.Series])
def test_labels_that_are_plainly_distinct_pass(frame, form):
    labels = np.array(["1 23", "12 3", "1.2", "12", "a", "á"])[frame.firm % 6].tolist()
    fit = esteq.ols("y ~ x", frame)
    assert_allclose(fit.with_cov(cluster=form(labels)).se, fit.with_cov(cluster=frame.firm % 6).se)
    with pytest.raises(InputError, match="'a' and 'A'"):
        fit.with_cov(cluster=form([*labels[:-1], "A"]))


@LIBRARIES
def test_a_pickle_holds_only_the_columns_used(frame, library):
    data = library(frame.assign(secret="confidential", model="confidential", region=frame.firm // 2))
    fit = esteq.ols("y ~ lag(x, by=firm) + offset(v)", data, weights="w", cluster="g", subset="k > 0")
    fit.column("secret")
    for kept in fit, fit.with_cov("model"), fit.with_cov(Cluster("region")).with_cov("CR0"):
        stored = pickle.dumps(kept)
        assert b"confidential" not in stored
        assert_allclose(pickle.loads(stored).with_cov(cluster="firm").se, fit.with_cov(cluster="firm").se)
    with pytest.raises(InputError, match=r"loaded from a pickle.*Pass the column itself"):
        pickle.loads(stored).with_cov(cluster="grade")
    assert_allclose(pickle.loads(stored).with_cov(cluster=frame.grade).se, fit.with_cov(cluster="grade").se)


@pytest.mark.parametrize("model", [esteq.ols, esteq.glm, esteq.robust, esteq.quantile, esteq.gee])
def test_a_subset_is_the_fit_to_its_rows(frame, model):
    frame = frame.assign(k=frame.k.mask(frame.index == 3), x=frame.x.mask(frame.index == 4))
    chosen = frame.k.ne(0) & frame.k.notna()
    oracle = model("y ~ center(x) + g", frame[chosen], cluster="firm")
    for subset in "k != 0", "chosen", chosen, chosen.tolist():
        fit = model("y ~ center(x) + g", frame.assign(chosen=chosen), cluster="firm", subset=subset)
        assert_allclose([fit.params, fit.se], [oracle.params, oracle.se])
    assert f"{chosen.sum()} of {N} rows" in str(fit)
    fit = model(frame.y, frame[["w"]], cluster=frame.firm, subset=chosen)
    assert_array_equal(fit.rows, np.flatnonzero(chosen))
    assert_array_equal(fit.column(frame.firm), frame.firm[chosen])
    assert_allclose(fit.se, model("y ~ 0 + w", frame[chosen], cluster="firm").se)


@pytest.mark.parametrize("design", [{"psu": "firm"}, {"strata": "g"}, {}])
def test_a_subset_of_a_survey_is_a_domain(frame, design):
    inside = (frame.firm > 2) & (frame.k > 0)
    oracle = esteq.ols("y ~ x", frame, weights=frame.w * inside, cov=Survey(**design))
    fit = esteq.ols("y ~ x", frame, weights="w", subset=inside, cov=Survey(**design))
    y, X = esteq.design("y ~ x", frame)
    later = esteq.ols(y, X, weights=frame.w, subset=inside).with_cov(
        Survey(**{r: frame[c] for r, c in design.items()})
    )
    assert_allclose([fit.conf_int(), later.conf_int()], [oracle.conf_int()] * 2)


@pytest.mark.parametrize(
    ("subset", "words"),
    [
        ("k", "true or false"),
        ("k > 9", "every row"),
        ("k >", "cannot be read"),
        ([True], "length"),
    ],
)
def test_a_subset_that_is_none_is_refused(frame, subset, words):
    with pytest.raises(InputError, match=words):
        esteq.ols("y ~ x", frame, subset=subset)


@pytest.mark.parametrize(
    ("term", "by_hand"),
    [
        ("lag(np.where(x > 0, 1, 0))", lambda x, sign: sign.shift()),
        ("lag(np.select([x > 0], [1], 0))", lambda x, sign: sign.shift()),
        ("lag(np.digitize(x, [0]))", lambda x, sign: sign.shift()),
        ("lag(np.where(x > 0, 'b', 'a'))", lambda x, sign: sign.shift()),
        ("lag(np.column_stack([x > 0]))", lambda x, sign: sign.shift()),
        ("lag((x > 0).cumsum())", lambda x, sign: sign.cumsum().shift()),
        ("I((lag(x) > 0).rank())", lambda x, sign: sign.shift().rank()),
        ("lag(scale(x > 0))", lambda x, sign: (sign / sign.std()).shift()),
        ("lag(x.fillna(0))", lambda x, sign: x.fillna(0).shift()),
        ("lag(np.where(np.isnan(x), 0, x))", lambda x, sign: x.fillna(0).shift()),
        ("I(lag(x > 0) * x.fillna(0))", lambda x, sign: sign.shift() * x.fillna(0)),
        ("I(lag(x).to_numpy().ravel())", lambda x, sign: x.shift()),
        ("np.take([1, 5], np.where(lag(x) > 0, 1, 0))", lambda x, sign: 1 + 4 * sign.shift()),
        ("I(lag(x > 0).fillna(1))", lambda x, sign: sign.shift().fillna(1)),
    ],
)
def test_a_lag_carries_a_gap_unless_the_term_fills_it(term, by_hand):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.normal(size=80), "x": rng.normal(size=80)})
    frame.loc[::7, "x"] = np.nan
    column = by_hand(frame.x, (1.0 * (frame.x > 0)).where(frame.x.notna()))
    fit, seen = esteq.ols(f"y ~ {term}", frame), column.notna()
    assert fit.nobs == seen.sum()
    assert_allclose(fit.params[1], np.polyfit(column[seen], frame.y[seen], 1)[0])
