"""Clusters: their labels, degenerate designs, and corrections for few of them."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import fractional_matrix_power

import esteq
from esteq import CovarianceError, InputError
from esteq.cov import Bootstrap, Cluster, Conley, DriscollKraay, Jackknife, Survey
from esteq.data.groups import Totals
from esteq.linalg.power import excess

Y, IDS = np.array([1.0, 2, 4, 7, 3, 9]), np.array([1, 2, 3, 1, 2, 3])
TEXT = ["b", "c", "a"] * 2


def mean(y, **options):
    return esteq.fit(lambda y, b: y - b, y, init=0, **options)


def ols(y, X, **options):
    return esteq.fit(lambda y, X, b: X * (y - X @ b)[:, None], y, X, init=np.zeros(X.shape[1]), **options)


def words(fit):
    return " ".join(str(fit).split())


def panel(count=8, size=6, seed=0):
    rng = np.random.default_rng(seed)
    ids = rng.permutation(np.arange(count * size) % count)
    x = rng.normal(size=len(ids))
    return x + rng.normal(size=len(ids)) + rng.normal(size=count)[ids], x, ids


def test_row_order_and_reference_distribution():
    order = np.argsort(IDS)
    for rows in (slice(None), order):
        assert mean(Y[rows], cluster=IDS[rows], cov="CR0").se == pytest.approx(0.9526, abs=1e-4)
    fit = mean(Y, cluster=IDS)
    assert [*fit.se, *fit.pvalues, *fit.df] == pytest.approx([1.1667, 0.0654, 2], abs=1e-4)


@pytest.mark.parametrize(
    "labels",
    [
        TEXT,
        tuple(TEXT),
        np.array(TEXT),
        np.array(TEXT, object)[:, None],
        IDS[:, None],
        IDS[:, None].tolist(),
        IDS / 7,
        IDS - 2,
        IDS + 2**62,
        IDS * 10**12,
        (IDS * 100 - 200).astype(np.int8),
        IDS.astype(np.uint64) + np.uint64(2**63),
        IDS.astype("datetime64[D]"),
        [1, "one", 2.5] * 2,
        [(1, 11), (11, 1), (1, 1)] * 2,
        pd.Series(TEXT),
        pd.Index(TEXT),
        pd.Categorical(TEXT, categories=list("zcba")),
        pd.Series(IDS + 2**62, dtype="Int64"),
        pd.DataFrame({"id": TEXT}),
        pd.MultiIndex.from_arrays([TEXT, IDS]),
        pl.Series(TEXT),
        pl.Series(TEXT, dtype=pl.Enum(list("zcba"))),
        pl.Series(IDS / 7),
        pl.DataFrame({"id": IDS}),
        pa.array(TEXT),
        pa.array(TEXT).dictionary_encode(),
        pa.chunked_array([TEXT[:2], TEXT[2:]]),
        pa.DictionaryArray.from_arrays([0, 1, 2, 3, 1, 2], list("abca")),
        pl.Series(IDS).cast(pl.Decimal(38, 0)),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_form_of_labels(labels):
    assert mean(Y, cluster=labels).se == pytest.approx(7 / 6)
    draws = (mean(Y, cov=Bootstrap(9, "wild", cluster=ids, seed=1)).se for ids in (labels, IDS))
    assert_allclose(*draws)


@pytest.mark.parametrize(
    "labels",
    [
        [1, 2, np.nan, np.nan],
        np.array([1, 2, np.nan, np.nan]),
        ["a", "b", np.nan, np.nan],
        ["a", "b", None, None],
        np.array(["a", "b", pd.NA, pd.NA]),
        np.ma.masked_equal([1, 2, 0, 0], 0),
        np.array(["2020", "2021", "NaT", "NaT"], "datetime64[D]"),
        pd.Series([1, 2, None, None], dtype="Int64"),
        pd.Categorical(["a", "b", None, None]),
        pl.Series(["a", "b", None, None]),
        pl.Series([1.0, 2.0, np.nan, None]),
        pa.array([1, 2, None, None]),
        pa.array([1.0, 2.0, np.nan, None]),
        pa.array(["a", "b", None, None]).dictionary_encode(null_encoding="encode"),
        pd.Series(pd.arrays.ArrowExtensionArray(pa.array([1.0, 2.0, np.nan, None]))),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_missing_labels(labels):
    with pytest.raises(InputError, match="cluster has a missing value in row 2 and 1 more"):
        mean(Y[:4], cluster=labels)
    assert mean(Y[:4], cluster=labels, weights=[1, 1, 0, 0]).se == pytest.approx(0.5)


@pytest.mark.parametrize("dtype", [str, bytes, object])
def test_many_text_labels(dtype):
    y, _, ids = panel(700, 3)
    assert_allclose(mean(y, cluster=ids.astype(str).astype(dtype)).se, mean(y, cluster=ids).se)


def test_few_distinct_labels_are_not_taken_for_names():
    assert mean(Y[:4], cluster=list("abcd")).se == pytest.approx(Y[:4].std(ddof=1) / 2)
    with pytest.raises(InputError, match="Pass the column itself"):
        mean(Y, cluster="firm")


def test_columns_must_line_up():
    with pytest.raises(InputError, match="length of cluster is 12"):
        mean(Y, cluster=np.tile(IDS, 2))
    with pytest.raises(InputError, match="indexes"):
        mean(pd.Series(Y), cluster=pd.Series(IDS, index=range(5, -1, -1)))


@pytest.mark.parametrize("form", [np.array, list, pd.Series, pl.Series])
def test_later_changes_to_the_labels_do_not_count(form):
    labels = form(IDS.copy())
    covariance = Cluster(labels)
    labels[0] = 2
    assert mean(Y, cov=covariance).se == pytest.approx(7 / 6)


def test_columns_by_name_with_dropped_rows():
    named = Cluster(["firm", "year"])
    assert named.columns == {"cluster 1": "firm", "cluster 2": "year"}
    found = Cluster("firm").with_columns({"cluster": [None, *IDS]}, rows=np.arange(1, 7))
    assert mean(Y, cov=found).se == pytest.approx(7 / 6)


def test_zero_weights_count_in_neither_n_nor_g():
    y, weights, ids = [*Y, 50, np.nan], [1] * 6 + [0, 0], [*IDS, 4, 1]
    for kind in ("CR1", "CR1S", "CR2", "CR3", "FG"):
        dropped, zeroed = mean(Y, cluster=IDS, cov=kind), mean(y, weights=weights, cluster=ids, cov=kind)
        assert_allclose([zeroed.se, zeroed.df], [dropped.se, dropped.df])


def test_one_cluster():
    with pytest.raises(CovarianceError, match="only one cluster"):
        mean(Y, cluster=np.zeros(6))
    with pytest.raises(CovarianceError, match="only one cluster"):
        mean(Y, cluster=IDS, weights=IDS == 1)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize(
    "covariance",
    [
        *(lambda ids, kind=kind: Cluster(ids, kind=kind) for kind in ("CR0", "CR1", "CR2", "CR3", "FG")),
        lambda ids: Survey(psu=ids),
        lambda ids: DriscollKraay(ids, lags=1),
        Jackknife,
        *(
            lambda ids, kind=kind: Bootstrap(20, kind, cluster=ids, seed=0)
            for kind in ("pairs", "bayesian", "wild")
        ),
    ],
)
def test_a_dummy_for_each_cluster_and_nothing_else(covariance, intercept):
    y, _, ids = panel(2)
    with pytest.raises(CovarianceError):
        ols(y, np.column_stack([ids, np.ones(12) if intercept else 1 - ids]), cov=covariance(ids))


@pytest.mark.parametrize("kind", ["CR2", "CR3"])
@pytest.mark.parametrize("size", [4, 20])
def test_leverage_withholds_the_dummies_alone(kind, size):
    y, x, ids = panel(size=size)
    dummies = np.eye(8)[ids]
    fit = ols(y, np.column_stack([x * 1e4, dummies]), cluster=ids, cov=kind)
    y, x = (v - dummies @ (v @ dummies) / size for v in (y, x))
    within = ols(y, x[:, None] * 1e4, cluster=ids, cov=kind)
    assert_allclose([fit.se[0], fit.df[0]], [within.se[0], within.df[0]], rtol=1e-7)
    assert np.isnan(fit.se[1:]).all() and "one cluster alone" in words(fit)
    with pytest.raises(CovarianceError, match="one cluster alone"):
        fit.wald(np.eye(9)[:2])


@pytest.mark.parametrize("slopes", [1, 9])
@pytest.mark.parametrize(
    "covariance",
    [
        Cluster,
        lambda ids: Cluster(ids, kind="FG"),
        lambda ids: Cluster(ids, np.arange(48) % 7),
        lambda ids: Survey(psu=ids),
        lambda ids: DriscollKraay(ids, lags=1),
        lambda ids: Conley(ids, 0 * ids, 200),
        lambda ids: Bootstrap(20, "wild", cluster=ids, seed=0),
        lambda ids: Bootstrap(20, "bayesian", cluster=ids, seed=0, workers=1),
    ],
)
def test_dummies_are_withheld_and_the_slopes_are_those_of_demeaned_data(covariance, slopes):
    y, _, ids = panel()
    X, dummies = np.random.default_rng(1).normal(size=(48, slopes)), np.eye(8)[ids]
    fit = ols(y, np.column_stack([X, np.ones(48), dummies[:, 1:]]), cov=covariance(ids))
    within = ols(*(v - dummies @ (dummies.T @ v) / 6 for v in (y, X)), cov=covariance(ids))
    assert np.isnan(fit.se[slopes:]).all() and "alone determines" in words(fit)
    assert np.isfinite([fit.se[:slopes], within.se]).all()
    if "FG" not in words(fit):  # its correction is not the same in other coordinates
        assert_allclose(fit.se[:slopes], within.se, rtol=1e-7)


@pytest.mark.parametrize("model", ["ols", "numeric", "iv", "poisson", "quantile", "cox"])
@pytest.mark.parametrize("treated", [1, 7])
def test_a_treatment_that_sets_one_cluster_apart_is_withheld(model, treated):
    y, x, ids = panel(size=30)
    X = np.column_stack([x * 1e3, ids < treated, x**0])
    Z = np.column_stack([x**0, ids < treated, x + np.cos(np.arange(240))])
    fit = {
        "ols": lambda: ols(y, X, cluster=ids),
        "numeric": lambda: esteq.fit(
            lambda b: X * (y - X @ b + 0 * float(b[0]))[:, None], init=[0] * 3, cluster=ids
        ),
        "iv": lambda: esteq.fit(esteq.equations.iv, y, X, Z, init=[0] * 3, cluster=ids),
        "poisson": lambda: esteq.glm(np.exp(y / 3), X, family="poisson", cluster=ids),
        "quantile": lambda: esteq.quantile(y, X, cluster=ids),
        "cox": lambda: esteq.cox(np.exp(y), X[:, :2], event=x**0, cluster=ids),
    }[model]()
    assert np.isnan(fit.se).tolist() == [False, True, treated == 7][: len(fit.se)]


@pytest.mark.parametrize("kind", ["CR1", "CR2"])
def test_averages_hardly_rest_on_a_rare_category_inside_one_cluster(kind):
    y, x, ids = panel(100, 20)
    rare = np.isin(np.arange(2000), np.flatnonzero(ids == 0)[:3])
    frame = {"y": np.exp(y / 3), "x": x, "rare": rare}
    fit, without = (
        esteq.glm(f, frame, family="poisson", cluster=ids, cov=kind) for f in ("y ~ x + rare", "y ~ x")
    )
    assert np.isnan(fit.se).tolist() == [False, False, True]
    assert np.array_equal(np.isnan(fit.predict().se), rare)
    assert_allclose(fit.marginal_effects("x").se, without.marginal_effects("x").se, 0.02)


def test_one_large_treated_cluster_among_very_unequal_ones():
    ids = np.append(np.repeat([0, 1, 2, 3], 3000), np.arange(4, 3000))
    y = np.sin(ids**2) + np.cos(np.arange(len(ids))) / 10
    assert np.isnan(ols(y, np.column_stack([ids * 0 + 1, ids == 0]), cluster=ids).se).tolist() == [
        False,
        True,
    ]


def test_rows_may_mix_inside_either_dimension():
    y, x, ids = panel()
    years, average = np.arange(48) % 7, (ids[:, None] == ids) / 6

    def within(y, x, b):
        return x * (y - b * x - average @ (y - b * x))

    for ways in (ids, years), (years, ids):
        assert esteq.fit(within, y, x, init=0, cov=Cluster(*ways)).se > 0
        fit = esteq.gee(y, np.column_stack([x**0, x]), cluster=ids, cov=Cluster(*ways))
        assert_allclose(fit.cov, ols(y, np.column_stack([x**0, x]), cov=Cluster(*ways)).cov)
    with pytest.raises(CovarianceError, match="dependent within"):
        fit.with_cov(Cluster(years, np.arange(48) % 5))


def test_a_resample_of_one_row_has_a_root():
    assert np.isfinite(mean(Y[:3], cov=Bootstrap(50, seed=1, workers=1)).replicates).all()


def test_a_mean_within_one_cluster_is_withheld_beside_a_sound_one():
    fit = esteq.fit(lambda y, g, b: (y - b[0], (g == 1) * (y - b[1])), Y, IDS, init=[0, 0], cluster=IDS)
    assert fit.se[0] == pytest.approx(7 / 6) and np.isnan(fit.se[1])


def test_rounding_in_large_values_is_not_taken_for_a_variance():
    y, _, ids = panel(2, 60)
    with pytest.raises(CovarianceError, match="sum to zero"):
        ols(y + 1e12, np.eye(2)[ids], cluster=ids)


@pytest.mark.parametrize("kind", ["CR1", "CR2"])
def test_a_perfect_fit_has_no_error(kind):
    _, x, ids = panel()
    assert_allclose(ols(0.1 + x / 3, np.column_stack([x**0, x]), cluster=ids, cov=kind).se, 0, atol=1e-14)


def test_fay_graubard_says_when_centring_matters():
    y, x, ids = panel()
    for shift in (0, 100):
        fit = ols(y, np.column_stack([x**0, x + shift]), cluster=ids, cov="FG")
        assert ("centre them" in words(fit)) == bool(shift)


def test_more_restrictions_than_clusters():
    y, x, ids = panel(2, 20)
    with pytest.raises(CovarianceError, match="3 restrictions"):
        ols(y, np.column_stack([x, x**2, x**3]), cluster=ids).wald(np.eye(3))


def test_two_way_labels_do_not_collide():
    first, second = np.array([1, 11, 1, 11, 2, 2]), np.array([11, 1, 1, 11, 1, 11])
    r = Y - Y.mean()
    meat = r @ ((first[:, None] == first) | (second[:, None] == second)) @ r
    for ids in [(first, second), (np.column_stack([first, second]),), ([first.astype(str), second],)]:
        assert mean(Y, cov=Cluster(*ids, kind="CR0")).se == pytest.approx(np.sqrt(meat) / 6)


def test_three_ways():
    y, x, ids = panel(30, 10)
    ways = [ids, np.digitize(y, np.linspace(-3, 3, 20)), np.digitize(x, np.linspace(-2, 2, 20))]
    r = y - y.mean()
    meat = r @ np.any([way[:, None] == way for way in ways], axis=0) @ r
    assert mean(y, cov=Cluster(*ways, kind="CR0")).se == pytest.approx(np.sqrt(meat) / 300)


def test_negative_variance():
    rows, columns, y = [0, 0, 1, 1], [0, 1, 0, 1], np.array([1.0, -1, -1, 1])
    for clip in (True, False):
        with pytest.raises(CovarianceError, match="zero or negative"):
            mean(y, cov=Cluster(rows, columns, clip=clip))


def test_clipping_is_said_and_is_free_of_units():
    y, x, ids = panel(4, 12, seed=1)
    X, ways = np.column_stack([x**0, x, x**2, x**3]), Cluster(ids, np.arange(48) % 3)
    fit, units = ols(y, X, cov=ways), np.array([1, 1e5, 1e-4, 1])
    assert "clipped" in str(fit) and np.linalg.eigvalsh(fit.cov).min() > -1e-12
    assert_allclose(ols(y, X * units, cov=ways).se * units, fit.se, rtol=1e-6)


def test_options_that_do_not_go_together():
    with pytest.raises(InputError, match="Did you mean 'CR2'"):
        mean(Y, cluster=IDS, cov="cr2")
    with pytest.raises(InputError, match="cannot be combined with cov='HC3'"):
        mean(Y, cluster=IDS, cov="HC3")
    with pytest.raises(InputError, match="needs clusters"):
        mean(Y, cov="CR2")
    with pytest.raises(CovarianceError, match="one dimension"):
        mean(Y, cov=Cluster(IDS, IDS, kind="CR2"))


def test_cr2_pickles_and_is_free_of_units():
    y, x, ids = panel()

    def psi(y, x, b):
        return y - b[0], x * (y - b[0]) - b[1]

    fit, scaled = (esteq.fit(psi, y * c, x * c, init=[0, 0], cluster=ids, cov="CR2") for c in (1, 1e5))
    assert_allclose([scaled.se / [1e5, 1e10], scaled.df], [fit.se, fit.df], rtol=1e-6)
    assert_allclose(pickle.loads(pickle.dumps(fit)).df, fit.df)


@pytest.mark.parametrize("power", [0.5, 1.0, 1.7])
def test_powers_of_matrices_without_eigenvectors(power):
    jordan = np.array([[0.6, 1, 0], [0, 0.6, 0], [0, 0, 0.2]])
    K = np.array(
        [jordan, jordan / 10, [[0.1, -0.8, 0], [0.8, 0.1, 0], [0, 0, 0]], 0.9 * np.eye(3)[[1, 2, 0]]]
    )
    truth = [fractional_matrix_power(np.eye(3) - H, -power).real for H in K]
    assert_allclose(np.eye(3) + K @ excess(K, power).matrices, truth, atol=1e-10)
    jordan[2, 2], truth[0][2, 2] = 1, 0
    assert_allclose(np.eye(3) + jordan @ excess(jordan[None], power).matrices[0], truth[0], atol=1e-10)


@pytest.mark.parametrize("size", [3, 700, 9000])
def test_totals_do_not_depend_on_the_blocks(size):
    rng = np.random.default_rng(size)
    codes, values = rng.integers(size, size=9000), rng.normal(size=(9000, 2))
    first, *others = (Totals(codes[i : i + 500], values[i : i + 500], size) for i in range(0, 9000, 500))
    truth = np.zeros((size, 2))
    np.add.at(truth, codes, values)
    assert_allclose(sum(others, first).result(), truth, atol=1e-12)
