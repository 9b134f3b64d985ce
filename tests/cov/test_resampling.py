"""The bootstraps and the jackknife."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import esteq
from esteq import CovarianceError, InputError
from esteq.cov import Bootstrap, Jackknife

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
    with pytest.raises(CovarianceError, match=r"\d+ of 40 bootstrap replicates failed, too many"):
        rare(1).with_cov(Bootstrap(40, seed=0, workers=1))


def test_the_jackknife_names_the_unit_that_it_cannot_leave_out():
    with pytest.raises(CovarianceError, match=r"1 of 20 failed.*Without cluster 'site 0'"):
        rare(1).with_cov(Jackknife([f"site {i}" for i in ids], workers=1))


@pytest.mark.parametrize(
    "options", [{"replicates": 1}, {"kind": "bayes"}, {"seed": -1}, {"workers": 0}, {"max_failed": 5}]
)
def test_bad_options(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Bootstrap(**options)
