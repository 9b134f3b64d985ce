"""Refits in batches: the roots that each copy has on its own, by other programs or by the ordinary search."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, gammaln, log_ndtr, logsumexp, softmax

import esteq
from esteq.solve import refits as module
from esteq.solve.refits import refits

N = 300
rng = np.random.default_rng(0)
X = np.column_stack([np.ones(N), rng.normal(size=(N, 2))])
a = 1.0 * (rng.random(N) < expit(X @ [0.2, 0.5, -0.5]))
y = X @ [1.0, 0.5, -0.3] + a + rng.normal(size=N)
counts, group = rng.poisson(np.exp(0.5 + 0.3 * X[:, 1]) * rng.gamma(2, 0.5, N)), rng.integers(3, size=N)
w, zeros = rng.random(N) * (rng.random(N) > 0.1), np.zeros(3)


def logistic(a, X, beta):
    return X * (a - expit(X @ beta))[:, None]


def aipw(y, a, X, t):
    e, m1, m0 = np.clip(expit(X @ t[:3]), 0.15, 0.85), X @ t[3:6], X @ t[6:9]
    effect = m1 - m0 + a * (y - m1) / e - (1 - a) * (y - m0) / (1 - e) - t[9]
    return np.vstack([X.T * (a - expit(X @ t[:3])), X.T * a * (y - m1), X.T * (1 - a) * (y - m0), effect])


def two_stages(y, a, X, t):
    Z = np.column_stack([np.ones(len(y)), expit(X @ t[:3])])
    return logistic(a, X, t[:3]), Z * (y - Z @ t[3:])[:, None]


def multinomial(group, X, t):
    shares = softmax(np.column_stack([np.zeros(len(X)), X @ t.reshape(3, 2)]), axis=1)
    return (X[:, :, None] * ((group[:, None] == [1, 2]) - shares[:, 1:])[:, None]).reshape(len(X), -1)


def negative_binomial(k, X, t):
    mean, size = np.exp(X @ t[:3]), np.exp(t[3])
    return (
        gammaln(k + size) - gammaln(size) + size * t[3] + k * np.log(mean) - (k + size) * np.log(size + mean)
    )


def bivariate_normal(Y, t):
    cov, r = np.array([[np.exp(t[2]), t[4]], [t[4], np.exp(t[3])]]), Y - t[:2]
    return -0.5 * (r @ np.linalg.inv(cov) * r).sum(axis=1) - 0.5 * np.linalg.slogdet(cov)[1]


def choice(group, Z, t):
    utility = Z * t[0] + np.cumsum(np.concatenate([[0.0], t[1:]]))
    return (utility * (group[:, None] == np.arange(3))).sum(axis=1) - logsumexp(utility, axis=1)


FITS = {
    "logistic": lambda: esteq.fit(logistic, a, X, init=zeros),
    "weights": lambda: esteq.fit(logistic, a, X, init=zeros, weights=w, freq=group + 1),
    "fixed": lambda: esteq.fit(logistic, a, X, init=zeros, fixed={1: 0.3}),
    "closure": lambda: esteq.fit(lambda b: logistic(a, X, b), init=zeros),
    "mean": lambda: esteq.fit(lambda y, m: y - m, y, init=0),
    "ratio": lambda: esteq.fit(
        lambda y, a, t: (y - t[0], a - t[1], t[0] / t[1] - t[2]), y, a, init=[1, 1, 1]
    ),
    "by group": lambda: esteq.fit(
        lambda y, g, t: (g[:, None] == [0, 1, 2]) * (y - np.exp(t[g]))[:, None], y, group, init=zeros
    ),
    "term by term": lambda: esteq.fit(
        lambda a, x, z, t: [(r := a - expit(t[0] + t[1] * x + t[2] * z)), r * x, r * z],
        a,
        X[:, 1],
        X[:, 2],
        init=zeros,
    ),
    "huber": lambda: esteq.fit(lambda y, X, b: X * np.clip(y - X @ b, -1.3, 1.3)[:, None], y, X, init=zeros),
    "aipw": lambda: esteq.fit(aipw, y, a, X, init=np.zeros(10)),
    "two stages": lambda: esteq.fit(two_stages, y, a, X, init=np.zeros(5)),
    "multinomial": lambda: esteq.fit(multinomial, group, X, init=np.zeros(6)),
    "redundant": lambda: esteq.fit(logistic, a, X[:, [0, 1, 2, 2]], init=np.zeros(4), nuisance=[2, 3]),
    "probit": lambda: esteq.mle(lambda a, X, b: log_ndtr((2 * a - 1) * (X @ b)), a, X, init=zeros),
    "negative binomial": lambda: esteq.mle(negative_binomial, counts, X, init=np.zeros(4)),
    "bivariate normal": lambda: esteq.mle(bivariate_normal, X[:, 1:], init=np.zeros(5)),
    "choice": lambda: esteq.mle(choice, group, X, init=zeros),
    "ols": lambda: esteq.ols(y, X, weights=w),
    "glm": lambda: esteq.glm(counts, X, family="poisson"),
}


def draws(count, n=N):
    return np.random.default_rng(1).multinomial(n, np.ones(n) / n, count).astype(float)


@pytest.fixture
def searches(monkeypatch):
    """The multipliers of the copies that went to the ordinary search."""
    seen, alone = [], module._alone
    monkeypatch.setattr(module, "_alone", lambda *args: seen.append(args[1]) or alone(*args))
    return seen


def one_by_one(root, multipliers):
    return refits(
        replace(root, refit=lambda m: module.reweighted_root(root, m).estimates),
        multipliers.__getitem__,
        len(multipliers),
        1,
        "",
    )


@pytest.mark.parametrize("name", FITS)
def test_a_batch_finds_the_roots_of_the_ordinary_search(name, searches):
    root, multipliers = replace(FITS[name]()._root, unrestricted=None), draws(12)
    estimates, failures = refits(root, multipliers.__getitem__, 12, 1, "")
    assert len(searches) <= 3
    assert not failures
    assert_allclose(estimates, one_by_one(root, multipliers)[0], rtol=1e-8, atol=1e-9)


def test_refits_are_those_of_statsmodels():
    multipliers = draws(5)
    estimates, _ = refits(FITS["logistic"]()._root, multipliers.__getitem__, 5, 1, "")
    for found, times in zip(estimates, multipliers.astype(int), strict=True):
        assert_allclose(
            found, sm.Logit(a.repeat(times), X.repeat(times, axis=0)).fit(disp=0).params, atol=1e-9
        )


def test_neither_the_batch_nor_the_workers_change_the_results(monkeypatch):
    root, multipliers = FITS["aipw"]()._root, draws(300)
    serial, _ = refits(root, multipliers.__getitem__, 300, 1, "")
    assert_array_equal(refits(root, multipliers.__getitem__, 300, None, "")[0], serial)
    monkeypatch.setattr(module, "_COPIES", 17)
    assert_allclose(refits(root, multipliers.__getitem__, 300, 1, "")[0], serial, rtol=0, atol=1e-12)


rare = np.column_stack([X[:40, :2], np.arange(40) < 4])
shifted = X[:30, 1] - X[:30, 1].mean() + 0.15
AWKWARD = {
    "separation": lambda: esteq.fit(logistic, np.r_[0, 1, 0, 1, a[4:40]], rare, init=zeros),
    "an empty category": lambda: esteq.fit(
        lambda y, X, b: X * (y - X @ b)[:, None], y[:40], rare, init=zeros
    ),
    "a pole": lambda: esteq.fit(lambda x, t: x - 1 / t, shifted, init=5),
    "a root whatever the data": lambda: esteq.fit(
        lambda x, s: (s - 1) * (x - (s - 1) ** 2), shifted, init=1.4
    ),
    "a flat stretch": lambda: esteq.fit(
        lambda y, m: np.clip(y - m, -1, 1), np.array([0, 0.3, 5, 5.2, 2.4, 2.9]), init=2.5
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_copy_without_a_sound_root_is_left_to_the_ordinary_search(name):
    root = AWKWARD[name]()._root
    multipliers = draws(40, root.nobs)
    if name == "an empty category":
        multipliers[0, :4] = 0
    estimates, failures = refits(root, multipliers.__getitem__, 40, 1, "")
    expected, expected_failures = one_by_one(root, multipliers)
    assert np.isnan(expected).any()
    assert failures == expected_failures
    assert_allclose(estimates, expected, rtol=1e-7, atol=1e-9)


def test_a_gee_is_the_same_with_its_first_stage_in_batches(monkeypatch):
    fit = esteq.gee(a, X, cluster=np.arange(N) // 5, family="binomial", correlation="exchangeable")
    batched = fit.with_cov(esteq.cov.Bootstrap(10, seed=1, workers=1)).se
    monkeypatch.setattr(module, "_MAX_PARAMETERS", 0)
    assert_allclose(batched, fit.with_cov(esteq.cov.Bootstrap(10, seed=1, workers=1)).se, rtol=1e-7)


@pytest.mark.parametrize("cov", [esteq.cov.Bootstrap(50, seed=1), esteq.cov.Jackknife(np.arange(N) // 10)])
def test_resampling_goes_through_batches(cov, searches):
    fit = FITS["logistic"]()
    assert_allclose(fit.with_cov(cov).se, fit.se, rtol=0.35)
    assert not searches


def test_refits_keep_to_the_bounds():
    y = np.random.default_rng(6).normal(size=240) * 1.5

    def psi(y, b):
        return y - b[0], (y - b[0]) ** 2 - 1.9 - b[1]

    root = esteq.fit(psi, y, init=[0, 1], bounds={1: (0, None)})._root
    counts = np.random.default_rng(1).multinomial(240, np.full(240, 1 / 240), 100)
    excess = np.array([np.repeat(y, times).var() - 1.9 for times in counts])
    estimates, failures = refits(root, counts.__getitem__, 100, 1, "")
    assert failures and sorted(failures) == np.flatnonzero(excess < 0).tolist()
    assert all("on its bound" in why for why in failures.values())
    assert_allclose(estimates[excess > 0, 1], excess[excess > 0], rtol=1e-6)


@pytest.mark.parametrize("as_likelihood", [True, False])
@pytest.mark.parametrize("recorded", [True, False])
def test_a_resample_keeps_to_the_maximum_among_several_roots(as_likelihood, recorded):
    y = np.random.default_rng(4).standard_cauchy(30)
    counts = np.random.default_rng(0).multinomial(30, np.ones(30) / 30, 999).astype(float)
    plain = (lambda centre: centre) if recorded else float

    def loglik(y, centre):
        return -np.log1p((y - centre) ** 2)

    def score(y, centre):
        return (y - plain(centre)) / (1 + (y - plain(centre)) ** 2)

    if as_likelihood:
        fit = esteq.mle(lambda y, centre: loglik(y, plain(centre)), y, init=np.median(y))
    else:
        fit = esteq.fit(score, y, init=np.median(y))
    grid = np.arange(-10, 10, 0.002)
    best = grid[(counts @ loglik(y[:, None], grid)).argmax(axis=1)]
    found = refits(fit._root, counts.__getitem__, len(counts), 1, "")[0][:, 0]
    # A few resamples have two maxima close together, and either will do.
    assert np.mean(abs(found - best) < 0.01) > 0.98
    assert_allclose(np.nanstd(found), best.std(), rtol=0.03)


def test_a_negative_binomials_refits_find_a_finite_theta_wherever_a_fit_does():
    rng = np.random.default_rng(5)
    x = rng.normal(size=150)
    data = {"x": x, "y": rng.poisson(np.exp(0.4 + 0.2 * x) * rng.gamma(4, 1 / 4, 150))}
    counts = rng.multinomial(150, np.full(150, 1 / 150), 60)
    design = esteq.cov.Replicates(counts.T, scale=1 / 60)
    fit = esteq.glm("y ~ x", data, family="negative_binomial", cov=design)
    for times, replicate in zip(counts, fit.replicates, strict=True):
        try:
            expected = esteq.glm("y ~ x", data, family="negative_binomial", freq=times).params
        except esteq.IdentificationError:
            assert np.isnan(replicate[-1])
            assert np.isnan(fit.se[-1])
        else:
            assert_allclose(replicate, expected, rtol=1e-4)
