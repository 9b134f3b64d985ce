"""Code inside ψ means what it means on the user's own objects, and NumPy's idioms still work on them."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from checks import unrecordable
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit

import esteq
from esteq.compiler.plain.usage import only_used

n, rng = 60, np.random.default_rng(0)
LEVELS = ["low", "medium", "high"]
NUMBERS = pd.DataFrame(rng.normal(size=(n, 3)) + np.arange(1, 4), rng.permutation(n) + 500, list("abc"))
MIXED = NUMBERS.assign(
    edu=pd.Categorical(rng.choice(LEVELS, n), LEVELS, ordered=True),
    rank=pd.Categorical(rng.choice([3, 1, 2], n), [3, 1, 2], ordered=True),
    date=pd.date_range("2020-12-01", periods=n),
    local=pd.date_range("2020-12-31", periods=n, freq="h", tz="Asia/Tokyo"),
    single=(rng.integers(0, 5, n) / 10).astype("float32"),
    gappy=np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n)),
    g=rng.integers(1, 4, n),
)
WIDE = NUMBERS.set_axis([2, 1, 2020], axis=1)
POLARS = pl.DataFrame({name: MIXED[name].to_numpy() for name in ("a", "b", "single", "date")}).with_columns(
    edu=pl.Series(MIXED["edu"].tolist(), dtype=pl.Enum(LEVELS)),
    gappy=pl.Series(MIXED["gappy"].to_numpy(), nan_to_null=True),
)
COEFFICIENTS, TABLE = pd.Series({"c": 3.0, "a": 1.0, "b": 2.0}), pd.Series([10.0, 20, 30, 40], [1, 2, 3, 4])

RECORDED = [
    ("e >= 'medium'", MIXED["edu"]),
    ("'high' > e['edu']", MIXED),
    ("e['edu'] < 'high'", {"edu": MIXED["edu"]}),
    ("e['rank'] > 1", MIXED),
    ("e['edu'] >= 'medium'", POLARS),
    ("e['date'] > '2021-01-01'", MIXED),
    ("e['date'] > pd.Timestamp('2021-01-01')", MIXED),
    ("e['local'] >= '2021-01-01'", MIXED),
    ("e[2020] - e[1]", WIDE),
    ("e[[2, 2020]] @ np.array([1, 5])", WIDE),
    ("e <= 0.3", MIXED["single"].to_numpy()),
    ("e['single'] == 0.1", MIXED),
    ("e['single'] <= 0.3", POLARS),
    ("e.assign(b=1) @ np.arange(3)", NUMBERS),
    ("e * np.arange(3)", sparse.csr_matrix(NUMBERS.to_numpy())),
]
OTHERS = [
    ("e.var(axis=1)", NUMBERS),
    ("(2 * e - 1).std(axis=1)", NUMBERS),
    ("e.T.std()", NUMBERS),
    ("e[['a', 'gappy']].mean(axis=1)", MIXED),
    ("e @ COEFFICIENTS", NUMBERS),
    ("(COEFFICIENTS * e).max(axis=1)", NUMBERS),
    ("(e * e[['c', 'a', 'b']]).sum(axis=1)", NUMBERS),
    ("e['table'][e['g']]", {"g": MIXED["g"], "table": TABLE}),
    ("e['edu'].cat.codes", MIXED),
    ("pd.get_dummies(e['edu']).to_numpy() @ np.arange(3)", MIXED),
    ("e['a'].clip(lower=1)", MIXED),
    ("(e['a'] - e['b']).abs().fillna(0)", NUMBERS),
    ("(e['date'] - pd.Timestamp('2021-01-01')).dt.days", MIXED),
    ("e['local'].dt.hour", MIXED),
    ("e['single'] - 0.3 <= 0", MIXED),
    ("e[:, 0] <= 0.3", MIXED[["single"]].to_numpy()),
    ("e.assign(z=e['a'] ** 2)['z']", MIXED),
    ("e['gappy'].fill_null(7)", POLARS),
    ("e['edu'].to_physical()", POLARS),
    ("(e['a'] > 1) + (e['b'] > 2)", POLARS),
    ("e['date'].dt.day()", POLARS),
    ("e.with_columns(a=pl.lit(1.0))['a'] + e['b']", POLARS),
]


@pytest.mark.parametrize(("source", "data"), RECORDED + OTHERS, ids=[case[0] for case in RECORDED + OTHERS])
def test_an_expression_means_what_it_does_outside_psi(source, data):
    value = eval(f"lambda e: {source}", globals())
    expected = np.asarray(value(data), float)

    def psi(e, mean):
        return (np.asarray(value(e) * 1.0) - mean)[:, None]

    for function in (psi, unrecordable(psi)):
        fit = esteq.fit(function, data, init=0)
        assert_allclose([fit.params[0], fit.se[0]], [expected.mean(), expected.std() / n**0.5], rtol=1e-7)
        if function is psi and any(source == case[0] for case in RECORDED):
            assert fit.route == "factored"


CHANGES = [
    "e.loc[e['a'] > 1, 'b'] = 1",
    "e.loc[:, 'b'] = e['c'].sort_values()",
    "e.iloc[:, 1] = 1",
    "e.b = 1",
    "e.update(e[['b']] * 2)",
    "e['b'] = e['c'].sort_values()",
    "b = e['b'].copy(); b.loc[b > 2] = 2; e['b'] = b",
    "b = e['b'].copy(); b.clip(upper=2, inplace=True); e['b'] = b",
]
RESHAPINGS = ["e.insert(0, 'z', 1.0)", "e.pop('a')"]


@pytest.mark.parametrize("data", [NUMBERS, MIXED[["a", "b", "c", "date"]]], ids=["numbers", "mixed"])
@pytest.mark.parametrize("source", CHANGES + RESHAPINGS)
def test_a_change_in_place_is_kept(source, data):
    def value(e):
        e = e.copy()
        exec(source, {"e": e})
        return e.sum(axis=1, numeric_only=True)

    def psi(e, mean):
        return (value(e) - mean)[:, None] if source in CHANGES else value(e) - mean

    assert_allclose(esteq.fit(psi, data, init=0).params, value(data).mean())


@pytest.mark.parametrize("text", [{}, {"text": "a"}], ids=["numbers", "mixed"])
@pytest.mark.parametrize("name", ["origin", "table", "device", "base", "item", "series", "native"])
def test_a_column_is_found_whatever_its_name(name, text):
    def psi(e, mean):
        return (e["a"] * (getattr(e, name) == 1) * (name in e) - mean)[:, None]

    data = NUMBERS.assign(**{name: MIXED["g"]}, **text)
    assert_allclose(esteq.fit(psi, data, init=0).params, (data["a"] * (data[name] == 1)).mean())


def test_both_dialects_in_one_psi():
    def psi(d, X, b):
        return X * ((d["edu"] >= "medium") * X.std(axis=1) - X @ b)[:, None]

    y = (MIXED["edu"] >= "medium") * NUMBERS.std(axis=1)
    assert_allclose(esteq.fit(psi, MIXED, NUMBERS, init=np.zeros(3)).params, np.linalg.lstsq(NUMBERS, y)[0])


@pytest.mark.parametrize("X", [NUMBERS, pl.DataFrame(NUMBERS.to_dict("list"))], ids=["pandas", "polars"])
def test_a_counterfactual_copy_of_a_frame(X):
    def psi(y, X, t):
        treated = X.copy()
        treated["a"] = 1
        return X * (y - expit(X @ t[:3]))[:, None], expit(treated @ t[:3]) + treated["a"] - t[3]

    fit = esteq.fit(psi, np.arange(n) % 2, X, init=np.zeros(4))
    assert fit.route == "factored"
    assert_allclose(fit.params[3], 1 + expit(NUMBERS.assign(a=1) @ fit.params[:3]).mean())


def test_slices_are_by_position_as_lags_need():
    y = NUMBERS["a"].to_numpy()
    fit = esteq.fit(lambda y, rho: y[:-1] * (y[1:] - rho * y[:-1]), NUMBERS["a"], init=0)
    assert fit.route == "general"
    assert_allclose(fit.params, y[1:] @ y[:-1] / (y[:-1] @ y[:-1]))


def test_what_may_mean_two_things_is_refused_at_its_line():
    shuffled, order = NUMBERS["a"].set_axis(rng.permutation(n)), rng.permutation(n)
    with pytest.raises(esteq.InputError, match=r"At .*labels or positions"):
        esteq.fit(lambda y, b: y[order] - b, shuffled, init=0)
    with pytest.raises(TypeError, match="Unordered"):
        esteq.fit(lambda e, b: (e > "low") - b, MIXED["edu"].cat.as_unordered(), init=0)


@pytest.mark.parametrize(
    ("function", "data", "used"),
    [
        (lambda d, m: d["a"] * d.g - m, MIXED, ["a", "g"]),
        (lambda d, m: d.groupby("g")["b"].transform("mean") - m, MIXED, ["b", "g"]),
        (lambda d, m: d @ np.ones(3) - m, NUMBERS, ["a", "b", "c"]),
        (lambda d, m: d[2020] - m, WIDE, [2020]),
        (lambda d, m: (d["edu"] > "low") - m, POLARS, ["edu"]),
    ],
)
def test_the_columns_that_a_function_uses(function, data, used):
    (kept,) = only_used(function, [data], 0)
    assert type(kept) is type(data) and list(kept.columns) == used
    (nested,) = only_used(lambda d, m: function(d["frame"], m), [{"frame": data, "note": "private"}], 0)
    assert list(nested) == ["frame"] and list(nested["frame"].columns) == used


@pytest.mark.parametrize(
    "psi",
    [lambda d, m: d["C"] - m, lambda d, m: np.where(d["C"] == 0, d["L"] - m, 0)],
    ids=["reaches psi", "compared"],
)
def test_the_missing_value_that_matters_is_the_one_named(psi):
    data = pd.DataFrame({"L": NUMBERS["a"], "C": np.arange(n) % 2.0})
    data.iloc[:5] = np.nan
    with pytest.raises(esteq.InputError, match=r"\['C'\] has NaN"):
        esteq.fit(psi, data, init=0)


def test_a_loop_over_positions_that_are_not_all_labels():
    def psi(y, rho):
        return np.array([y[t - 1] * (y[t] - rho * y[t - 1]) for t in range(1, len(y))])

    y = NUMBERS["a"].set_axis(np.arange(n) + 1)
    for function in (psi, unrecordable(psi)):
        assert_allclose(esteq.fit(function, y, init=0).params, esteq.fit(psi, y.to_numpy(), init=0).params)
