"""The forms that ψ, its data and its parameters may take."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import statsmodels.api as sm
from checks import unrecordable
from numpy.testing import assert_allclose

import esteq

n, rng = 60, np.random.default_rng(0)
COLUMNS = {"one": np.ones(n), "body mass": rng.integers(50, 90, n), "smoker": rng.random(n) < 0.5}
X = np.column_stack(list(COLUMNS.values())).astype(float)
y = X @ [1, 0.1, 2] + rng.normal(size=n)
ORACLE = sm.OLS(y, X).fit(cov_type="HC0")
Y = np.array([1, 2, 4, 7])
both_routes = pytest.mark.parametrize("disguise", [lambda psi: psi, unrecordable], ids=["exact", "numeric"])


def ols(y, X, beta):
    return X * (y - X @ beta)[:, None]


def assert_is_ols(fit):
    assert_allclose(fit.params, ORACLE.params, rtol=1e-8)
    assert_allclose(fit.se, ORACLE.bse, rtol=1e-8)


@both_routes
@pytest.mark.parametrize(
    "form",
    [
        lambda rows: rows.T,
        lambda rows: (rows[:, 0], rows[:, 1:]),
        lambda rows: [rows[:, :2].T, rows[:, 2:]],
        lambda rows: {"a": rows[:, 0], "b": {"c": rows[:, 1], "d": rows[:, 2]}},
        list,
    ],
)
def test_forms_of_return(form, disguise):
    assert_is_ols(esteq.fit(disguise(lambda *arguments: form(ols(*arguments))), y, X, init=[0, 0, 0]))
    assert_is_ols(esteq.fit(disguise(lambda beta: form(ols(y, X, beta))), init=[0, 0, 0]))


FRAMES = {
    "pandas": lambda: pd.DataFrame(COLUMNS, index=rng.permutation(n) // 2),
    "nullable": lambda: pd.DataFrame(COLUMNS).convert_dtypes(),
    "arrow-backed": lambda: pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
    "categorical": lambda: pd.DataFrame(COLUMNS).astype({"body mass": "category"}),
    "objects": lambda: pd.DataFrame(COLUMNS).astype(object),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "pyarrow": lambda: pa.table(COLUMNS),
}


@both_routes
@pytest.mark.parametrize("kind", FRAMES)
def test_frames_name_their_coefficients(kind, disguise):
    frame = FRAMES[kind]()
    fit = esteq.fit(disguise(ols), y, frame, init=np.zeros(3))
    assert_is_ols(fit)
    assert tuple(fit.names) == tuple(COLUMNS)
    mean = esteq.fit(disguise(lambda x, m: x - m), frame["body mass"], init=0)
    assert_allclose(mean.params, X[:, 1].mean())


@both_routes
@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table, dict])
def test_columns_by_name_beside_text(library, disguise):
    frame = library({"y": y, "group": np.where(X[:, 2], "yes", "no"), "x": X[:, 1]})

    def psi(d, beta):
        return ols(d["y"], np.column_stack([np.ones(n), d["x"], d["group"] == "yes"]), beta)

    assert_is_ols(esteq.fit(disguise(psi), frame, init=np.zeros(3)))


@both_routes
@pytest.mark.parametrize(
    "convert", [np.asfortranarray, np.ndarray.tolist, scipy.sparse.csc_matrix, np.float32, np.uint8]
)
def test_forms_of_a_matrix(convert, disguise):
    assert_is_ols(esteq.fit(disguise(ols), y, convert(X), init=np.zeros(3)))


def test_instruments_do_not_name_the_coefficients():
    Z = pd.DataFrame(X, columns=["z1", "z2", "z3"])
    for psi in (iv := lambda y, X, Z, b: Z * (y - X @ b)[:, None], unrecordable(iv)):
        assert esteq.fit(psi, y, X, Z, init=np.zeros(3)).names[0] == "beta[0]"


@both_routes
def test_named_and_nested_parameters(disguise):
    def psi(y, X, t):
        rows = ols(y, X, np.concatenate([[t["level"]], t["slopes"]["of"]]))
        return {
            "slopes": {"of": rows[:, 1:]},
            "twice": 2 * t["slopes"]["of"]["b"] - t["twice"],
            "level": rows[:, 0],
        }

    init = {"level": 0, "slopes": {"of": pd.Series({"a": 0, "b": 0})}, "twice": 0}
    fit = esteq.fit(disguise(psi), y, X, init=init)
    assert tuple(fit.names) == ("level", "slopes.of[a]", "slopes.of[b]", "twice")
    assert_allclose(fit.se, [*ORACLE.bse, 2 * ORACLE.bse[2]], rtol=1e-8)


def test_counts_are_not_weights():
    def se(y=Y, **options):
        return esteq.fit(lambda y, mean: y - mean, y, init=0, **options).se[0]

    assert_allclose(
        [se(freq=[3, 1, 2, 4]), se(weights=[3, 1, 2, 4]), se(Y * 1e8) / 1e8], [0.8179, 1.5017, 1.1456], 1e-4
    )
    assert_allclose(se(np.r_[Y, np.nan, np.inf], weights=[1, 1, 1, 1, 0, 0]), se())


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((ols, y[1:], X), {}, "unequal lengths: y has 59, X has 60"),
        ((ols, y, X), {"weights": np.ones(9)}, "length of weights is 9"),
        ((ols, y, X), {"freq": np.full(n, 0.1)}, "weights="),
        ((ols, y, X), {"clustre": y}, "Did you mean 'cluster'"),
        ((ols, y, X), {"names": ["a", "a", "b"]}, "named 'a'"),
        ((ols, y, X), {"fixed": ["beta[7]"]}, "Unknown parameter"),
        ((ols, y, X), {"init": [0, np.nan, 0]}, "finite"),
        ((ols, pd.Series(y), X), {"weights": pd.Series(1.0, index=range(n, 0, -1))}, "indexes"),
        (
            (ols, pd.Series(y, index=range(100, 160), dtype="Float64").where(y > y.min()), X),
            {},
            r"y has NaN.*row 1\d\d",
        ),
        ((ols, y, pd.DataFrame(COLUMNS).assign(smoker="no")), {}, "'smoker' does not hold numbers"),
        ((lambda d, b: d["smokr"] - b, pd.DataFrame(COLUMNS)), {}, "Did you mean 'smoker'"),
        ((lambda y, X, b: X.T @ (y - X @ b), y, X), {}, "summed"),
        ((lambda y, X, b: (ols(y, X, b), y - b[0]), y, X), {}, "esteq.gmm"),
        ((lambda y, X, b: ols(y, X, b)[:, 1:], y, X), {}, "2 equations, but init has 3"),
        ((lambda y, X, b: None, y, X), {}, "returned None"),
        ((y, X), {}, "must be a function"),
        ((ols, y[:0], X[:0]), {}, "no rows"),
    ],
)
def test_bad_input_names_the_cause(arguments, options, words):
    with pytest.raises(esteq.EsteqError, match=words):
        esteq.fit(*arguments, **{"init": np.zeros(3), **options})


def test_rowwise_by_observation():
    def branching(y, x, beta):
        return x * (y - x @ beta) if y > 0 else x * y - x * (x @ beta)

    fits = [
        esteq.fit(esteq.rowwise(f), y, X, init=np.zeros(3))
        for f in (lambda y, x, b: x * (y - x @ b), branching)
    ]
    assert [fit.route for fit in fits] == ["factored", "numeric"]
    for fit in fits:
        assert_is_ols(fit)


def test_rowwise_by_cluster():
    frame = pd.DataFrame({**COLUMNS, "y": y, "site": rng.choice(list("abcdefghijk"), n)})

    def unit(d, beta):
        return d[list(COLUMNS)].T @ (d["y"] - d[list(COLUMNS)] @ beta)

    fit = esteq.fit(esteq.rowwise(unit, by=frame.site), frame, init=np.zeros(3))
    oracle = sm.OLS(y, X).fit(
        cov_type="cluster", cov_kwds={"groups": frame.site.factorize()[0], "use_correction": False}
    )
    assert (fit.route, fit.nobs) == ("general", 11)
    assert_allclose(fit.se, oracle.bse, rtol=1e-8)
    ragged = [part[list(COLUMNS)].to_numpy(float) for _, part in frame.groupby("site")]
    outcomes = [part.y for _, part in frame.groupby("site")]
    listed = esteq.fit(esteq.rowwise(lambda y, X, b: X.T @ (y - X @ b)), outcomes, ragged, init=np.zeros(3))
    assert_allclose(listed.se, oracle.bse, rtol=1e-8)


def test_an_error_pickles_with_its_history():
    error = pickle.loads(pickle.dumps(esteq.ConvergenceError("No root.", [np.ones(2)])))
    assert str(error) == "No root." and error.last.tolist() == [1, 1]


def test_importing_loads_no_heavy_library():
    code = "import sys, esteq; print(*{'pandas', 'scipy.stats', 'formulaic', 'sympy', 'dask'} & sys.modules.keys())"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "\n"
    )


def test_psi_that_uses_pandas_methods():
    frame = pd.DataFrame({"y": y, "a": X[:, 2], "note": "text"})

    def psi(d, t):
        treated = d.copy()
        treated["a"] = 1
        return (treated.loc[:, "a"] * d["y"]).values - t

    assert_allclose(esteq.fit(psi, frame, init=0).params, y.mean())
    assert (frame.a == X[:, 2]).all()


def test_a_table_of_counts_with_as_many_parameters_as_rows():
    def psi(y, a, b):
        return a * (y - b[0]), (1 - a) * (y - b[1]), b[0] - b[1] - b[2], b[0] / b[1] - b[3]

    outcome, arm, counts = np.array([[0, 1, 0, 1], [0, 0, 1, 1], [10, 20, 30, 5]])
    long = esteq.fit(psi, outcome.repeat(counts), arm.repeat(counts), init=np.zeros(4))
    assert_allclose(esteq.fit(psi, outcome, arm, freq=counts, init=np.zeros(4)).cov, long.cov, atol=1e-12)


def test_labels_that_disagree_are_refused():
    frame = pd.DataFrame(COLUMNS)
    with pytest.raises(esteq.InputError, match="same order"):
        esteq.fit(ols, y, frame, init=pd.Series(0.0, index=frame.columns[::-1]))
    with pytest.raises(esteq.InputError, match="indexes"):
        esteq.fit(
            esteq.rowwise(lambda y, m: (y - m).sum(), by=frame["body mass"]), pd.Series(y)[::-1], init=0
        )
