"""Steps that are too many or too fine to be found one by one still count in the bread."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import esteq

ROUTES = {"recorded": lambda value: value, "numeric": float}
each_route = pytest.mark.parametrize("plain", ROUTES.values(), ids=ROUTES)


def readings(count, seed):
    """Normal readings of 100 units, and the error of the share that lie below their mean."""
    U = np.random.default_rng(seed).normal(size=(100, count))
    return U, ((U.mean() > U) + norm.pdf(0) * U).mean(axis=1).std() / 10


@each_route
@pytest.mark.parametrize("count", [80, 1000, 3000])
@pytest.mark.parametrize("seed", [0, 5])
def test_a_row_that_sums_many_indicators(plain, count, seed):
    U, error = readings(count, seed)

    def share(U, t):
        return (plain(t["mean"]) > U).mean(axis=1) - t["share"]

    stacked = esteq.fit(
        lambda U, t: (U.mean(axis=1) - t["mean"], share(U, t)), U, init={"mean": 0, "share": 0}
    )
    mean = esteq.fit(lambda U, mean: U.mean(axis=1) - mean, U, init=0)
    second = esteq.fit(share, U, init={"share": 0}, given={"mean": mean})
    assert_allclose(
        [stacked.se[1], second.se[0]], error, 0.15
    )  # taking the mean as known gives 1.65 times that


def test_effects_refuse_such_rows():
    def psi(U, t):
        share = (t["mean"] > U).mean(axis=1) - t["share"]
        return {"mean": U.mean(axis=1) - t["mean"], "share": share, "site": U[:, 0] - t["site"]}

    with pytest.raises(esteq.PsiError, match="jumps"):
        esteq.fit(
            psi, readings(1000, 0)[0], init={"mean": 0, "share": 0, "site": esteq.Effects(np.arange(100) % 5)}
        )


@each_route
@pytest.mark.parametrize("digits", [2, 3, 4, 8])
def test_a_rounded_parameter_keeps_its_slope(plain, digits):
    y = np.random.default_rng(0).normal(5, 1, 500)
    fit = esteq.fit(lambda y, t: (y - t[0], y * np.round(plain(t[0]), digits) - t[1]), y, init=[0, 0])
    assert_allclose(fit.se[1], 2 * y.mean() * y.std() / 500**0.5, 0.02)


def test_a_jump_in_what_was_given_counts_beside_effects():
    u, site = np.random.default_rng(0).normal(size=2000), np.arange(2000) % 10
    x, dummies = np.exp(-(u**2)) + u, np.eye(10)[site]
    options = {"given": {"cut": esteq.Estimate.from_cov({"at": 0.5}, [[0.01]])}, "cov": "HC0"}

    def absorbed(u, x, t):
        residual = (u > t["cut"]["at"]) - t["slope"] * x - t["site"]
        return {"slope": x * residual, "site": residual}

    def explicit(u, x, dummies, t):
        rows = absorbed(u, x, {**t, "site": dummies @ t["site"]})
        return {**rows, "site": dummies * rows["site"][:, None]}

    fit = esteq.fit(absorbed, u, x, init={"slope": 0, "site": esteq.Effects(site)}, **options)
    other = esteq.fit(explicit, u, x, dummies, init={"slope": 0, "site": np.zeros(10)}, **options)
    assert_allclose(fit.se[0], other.se[0], 0.05)


@pytest.mark.parametrize("seed", range(8))
def test_rank_regression_without_a_record_has_its_asymptotic_error(seed):
    from scipy.stats import rankdata

    rng, n = np.random.default_rng(seed), 400
    x = rng.normal(size=n)
    y = x + rng.normal(size=n)

    def wilcoxon(x, y, b):
        return (x - x.mean()) * (rankdata(y - b * x) / (n + 1) - 0.5)

    fit = esteq.fit(wilcoxon, x, y, init=0, influence_rows=True)
    assert_allclose(fit.se, np.sqrt(np.pi / 3 / n), rtol=0.3)
