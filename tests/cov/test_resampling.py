"""The bootstraps and the jackknife."""

import re
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import esteq
from esteq import CovarianceError, InputError
from esteq.cov import HAC, Bootstrap, Jackknife, Survey

rng = np.random.default_rng(0)
ids = np.arange(60) % 20
y, freq = rng.normal(size=60) + rng.normal(size=20)[ids], rng.integers(1, 9, 60)


def mean(**options):
    return esteq.fit(lambda y, b: y - b, y, init=0, **options)


def rare(rows):
    X = np.column_stack([np.ones(60), np.arange(60) < rows])
    return esteq.fit(lambda y, X, b: X * (y - X @ b)[:, None], y, X, init=[0, 0])


@pytest.mark.parametrize("kind", ["pairs", "bayesian", "wild"])
@pytest.mark.parametrize("options", [{}, {"freq": freq}, {"weights": freq}, {"cluster": ids, "cov": "CR0"}])
def test_bootstrap_of_a_mean_approaches_the_sandwich(kind, options):
    fit = mean(**options)
    bootstrap = Bootstrap(500, kind, cluster=options.get("cluster"), seed=1, workers=1)
    assert_allclose(fit.with_cov(bootstrap).se, fit.se, rtol=0.12)


def test_the_seed_fixes_the_answer_whatever_the_workers():
    first, second, other = (
        mean(cov=Bootstrap(50, seed=s, workers=n)).se for s, n in [(1, 1), (1, 2), (2, 1)]
    )
    assert_array_equal(first, second)
    assert first != other


def test_a_drawn_seed_is_shown_and_repeats():
    fit = mean(cov=Bootstrap(20))
    seed = int(re.search(r"seed\s+(\d+)", str(fit))[1])
    assert_array_equal(mean(cov=Bootstrap(20, seed=seed)).se, fit.se)


def test_failed_replicates_are_counted():
    with pytest.warns(RuntimeWarning, match=r"\d+ of 100 bootstrap replicates failed"):
        fit = rare(3).with_cov(Bootstrap(100, seed=0, workers=1))
    assert "replicates failed" in str(fit) and np.isfinite(fit.se).all()


def test_a_category_that_resamples_often_lose_costs_only_its_own_error():
    fit = rare(2).with_cov(Bootstrap(200, seed=0, workers=1))
    assert np.isnan(fit.se[1]) and "undetermined" in str(fit)
    assert fit.se[0] == pytest.approx(rare(2).se[0], rel=0.15)


def test_the_jackknife_names_the_unit_that_it_cannot_leave_out():
    def psi(x, b):
        return x - b**2

    x = np.where(ids == 0, 40.0, -1.0)
    with pytest.raises(CovarianceError, match=r"1 of 20 failed.*Without cluster 'site 0'"):
        esteq.fit(psi, x, init=1, cov=Jackknife([f"site {i}" for i in ids], workers=1))


@pytest.mark.parametrize("make", [partial(Jackknife, workers=1), partial(Bootstrap, 20, seed=1, workers=1)])
def test_declared_clusters_are_resampled(make):
    clustered, expected = mean(cluster=ids), mean(cov=make(cluster=ids)).se
    for fit in (
        clustered.with_cov(make()),
        clustered.with_cov("HC0").with_cov(make()),
        clustered.with_cov(Jackknife()).with_cov("CR2").with_cov(make()),
        mean(cluster=ids, cov=make()),
        mean(cov=Survey(psu=ids)).with_cov(make()),
        clustered.with_cov("small-sample").with_cov(make()),
        esteq.ols("y ~ 1", {"y": [np.nan, *y], "g": [0, *ids]}, cluster="g").with_cov(make()),
        esteq.ols("y ~ 1", {"y": [np.nan, *y], "g": [0, *ids]}, cluster="g", cov=make()),
    ):
        assert_allclose([fit.se, fit.df], [expected, [19]])
    assert_allclose(clustered.with_cov(make(cluster=False)).se, mean(cov=make()).se)
    with pytest.raises(InputError, match="cluster=False"):
        mean(cov=HAC(2)).with_cov(make())
    with pytest.raises(InputError, match="one dimension"):
        mean(cluster=[ids, np.arange(60) % 7]).with_cov(make())


@pytest.mark.parametrize(
    "options", [{"replicates": 1}, {"kind": "bayes"}, {"seed": -1}, {"workers": 0}, {"max_failed": 5}]
)
def test_bad_options(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Bootstrap(**options)


@pytest.mark.parametrize("seed", [1, 2**40])
def test_each_replicate_has_numpys_own_spawned_stream(seed):
    from esteq.cov.draws import generator

    children = np.random.default_rng(seed).spawn(3)
    assert [generator(seed, number).random() for number in range(3)] == [one.random() for one in children]


def test_cluster_false_asks_for_rows_under_any_covariance():
    import pickle

    clustered = mean(cluster=np.arange(len(mean().scores)) % 4)
    for cov in None, "HC3", Bootstrap(20, seed=1):
        rows = clustered.with_cov(cov, cluster=False)
        assert_array_equal(rows.se, mean(cov=cov).se)
        assert_array_equal(pickle.loads(pickle.dumps(rows)).with_cov(withhold=False).se, rows.se)


def test_fits_that_were_made_in_a_loop_are_jackknifed_as_they_were_fitted():
    rng = np.random.default_rng(0)
    x, jackknife = rng.normal(1, 1, 200), Jackknife(groups := rng.integers(8, size=200))
    first, _ = (esteq.fit(lambda x, t: x**k - t, x, init=0) for k in (1, 2))  # noqa: B023
    means = [x[groups != group].mean() for group in range(8)]
    assert_allclose(first.with_cov(jackknife).se, np.sqrt(7 * np.var(means)))
