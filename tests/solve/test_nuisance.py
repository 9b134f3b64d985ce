"""Parameters that are redundant, not unique or infinite cost only what depends on them."""

import numpy as np
import pytest
import statsmodels.api as sm
from checks import unrecordable
from numpy.testing import assert_allclose
from scipy.special import expit, ndtr

import esteq
from esteq.api.problem import pose
from esteq.solve.reweighted import reweighted_root

both_routes = pytest.mark.parametrize("disguise", [lambda psi: psi, unrecordable], ids=["exact", "numeric"])
n, rng = 120, np.random.default_rng(0)
x, site = rng.normal(size=n), np.arange(n) % 4
y = 1.0 * (rng.random(n) < expit(x))
X = np.column_stack([np.ones(n), x, np.eye(4)[site][:, 1:]])
LEVELS = [0, 2, 3, 4]


def logistic(y, X, b):
    return X * (y - expit(X @ b))[:, None]


def without(sites):
    """statsmodels' fit to the other sites, with the slope last."""
    kept = ~np.isin(site, sites)
    design = np.column_stack([np.delete(np.eye(4), sites, axis=1)[site], x])
    return sm.Logit(y[kept], design[kept]).fit(disp=0, cov_type="HC0", tol=1e-12)


@both_routes
@pytest.mark.parametrize("outcome", [0, 1])
@pytest.mark.parametrize("sites", [[0], [2], [1, 3]])
def test_a_separated_site_is_as_if_left_out(sites, outcome, disguise):
    data, oracle = (np.where(np.isin(site, sites), outcome, y), X), without(sites)
    fit = esteq.fit(disguise(logistic), *data, init=np.zeros(5), nuisance=LEVELS)
    assert_allclose([fit.params[1], fit.se[1]], [oracle.params[-1], oracle.bse[-1]], rtol=1e-6)
    assert np.flatnonzero(np.isnan(fit.params)).tolist() == (
        LEVELS if sites == [0] else [s + 1 for s in sites]
    )
    assert "infinite" in str(fit)
    again = esteq.sandwich(disguise(logistic), *data, at=fit._root.params, nuisance=LEVELS)
    assert_allclose(again.se, fit.se, rtol=1e-6)


def test_a_contrast_of_infinite_levels_may_be_finite():
    fit = esteq.fit(logistic, y * (site != 0), X, init=np.zeros(5), nuisance=LEVELS)
    gap = fit.transform(lambda b: b[3] - b[2])
    assert_allclose(gap.params, without([0]).params[1] - without([0]).params[0], rtol=1e-6)


def test_a_probit_likelihood_reaches_its_limit():
    def loglik(y, X, b):
        return np.log(ndtr((2 * y - 1) * (X @ b)))

    fit = esteq.mle(loglik, y * (site != 3), X, init=np.zeros(5), nuisance=LEVELS)
    oracle = sm.Probit(y[site != 3], X[site != 3, :4]).fit(disp=0, cov_type="HC0", tol=1e-12)
    assert_allclose([fit.params[:4], fit.se[:4]], [oracle.params, oracle.bse], rtol=1e-6)


def test_only_nuisances_may_be_undetermined():
    with pytest.raises(esteq.ConvergenceError, match=r"separation.*nuisance=\['beta\[4\]'\]"):
        esteq.fit(logistic, y * (site != 3), X, init=np.zeros(5), nuisance=[2])


@both_routes
@pytest.mark.parametrize("separated", [[], [3]])
def test_a_redundant_dummy(separated, disguise):
    design, oracle = np.column_stack([X, site == 0]), without(separated)
    outcome = y * ~np.isin(site, separated)
    fit = esteq.fit(disguise(logistic), outcome, design, init=np.zeros(6), nuisance=[*LEVELS, 5])
    assert np.isnan(fit.params).tolist() == [True, False, True, True, True, True]
    assert_allclose([fit.params[1], fit.se[1]], [oracle.params[-1], oracle.bse[-1]], rtol=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_a_flat_level_gives_the_same_slope_however_it_is_coded(seed):
    rng = np.random.default_rng(seed)
    group, u = np.arange(40) // 2, rng.normal(size=40)
    outcome = u + rng.standard_t(2, 40)

    def fit(columns, shift=0):
        def huber(y, X, b):
            return X * np.clip(y - X @ b, -1, 1)[:, None]

        design = np.column_stack([u + shift, columns])
        return esteq.fit(huber, outcome, design, init=np.zeros(21), nuisance=range(1, 21))

    cells = np.eye(20)[group]
    first, second = fit(cells), fit(np.column_stack([np.ones(40), cells[:, 1:]]), shift=5)
    assert np.isnan(first.params).any()
    assert_allclose([first.params[0], first.se[0]], [second.params[0], second.se[0]], rtol=1e-6)


def test_a_deleted_cluster_takes_only_its_own_dummy():
    root = pose(logistic, (y, X), np.zeros(5)).solve()
    estimates = reweighted_root(root, 1.0 * (site != 2)).estimates
    assert np.isnan(estimates).tolist() == [False, False, False, True, False]
    assert_allclose(estimates[1], without([2]).params[-1], rtol=1e-6)
    assert np.isnan(reweighted_root(root, 1.0 * (site != 0)).estimates).tolist() == [
        True,
        False,
        True,
        True,
        True,
    ]


def test_estimates_from_elsewhere_where_zero_is_outside_the_domain():
    y = np.random.default_rng(0).gamma(2, size=40)
    X = np.c_[np.ones(40), np.eye(2)[np.arange(40) % 2], np.linspace(0, 1, 40)]

    def psi(y, X, beta):
        return X * (y - 1 / (X @ beta))[:, None]

    plain = esteq.fit(psi, y, X[:, 1:], init=[0.5, 0.5, 0])
    given = esteq.sandwich(psi, y, X, at=np.r_[0, plain.params], nuisance=[0, 1, 2])
    assert given.se[3] == pytest.approx(plain.se[2], rel=1e-4)


@pytest.mark.parametrize("depths", [(-35, -50), (-48, -36), (-70, -70)])
def test_levels_that_start_at_their_limit_are_all_undetermined(depths):
    rng = np.random.default_rng(0)
    level, x = np.arange(200) % 5, rng.normal(size=200)
    y = rng.poisson(2, 200) * (level < 3)
    coding = np.c_[np.ones(5), np.r_[np.eye(4), -np.ones((1, 4))]]  # contrasts that sum to zero
    X, init = np.c_[x, coding[level]], np.r_[0, np.linalg.solve(coding, [0.7, 0.7, 0.7, *depths])]

    def psi(y, X, beta):
        return X * (y - np.exp(X @ beta))[:, None]

    fit = esteq.fit(psi, y, X, init=init, nuisance=[1, 2, 3, 4, 5])
    rest = esteq.fit(psi, y[level < 3], np.c_[x, np.eye(5)[level, :3]][level < 3], init=np.zeros(4))
    assert np.isnan(fit.params[1:]).all()
    assert (fit.params[0], fit.se[0]) == pytest.approx((rest.params[0], rest.se[0]), rel=1e-5)


@pytest.mark.parametrize("level", [0, 3])
@pytest.mark.parametrize("rate", [1e-4, 1e-9])
def test_a_level_that_is_far_out_is_not_infinite(level, rate):
    flows = np.exp(x / 2 + np.cos(np.arange(n))) * np.where(site == level, rate, 1)

    def psi(y, X, b):
        return X * (y - np.exp(X @ b))[:, None]

    fit = esteq.fit(psi, flows, X, init=np.zeros(5), nuisance=LEVELS)
    assert_allclose(np.bincount(site, np.exp(X @ fit.params)), np.bincount(site, flows), rtol=1e-5)
