"""Confidence sets, against closed forms and tests that are inverted by hand."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit

import esteq
from esteq.errors import CovarianceError, InputError

CRITICAL = stats.chi2.ppf(0.95, 1)


def fieller(y, x, groups=None, factor=1.0):
    """The t with (Σ(y − tx))² ≤ c Σ(y − tx)², in sums by group."""
    if groups is not None:
        y, x = np.bincount(groups, y), np.bincount(groups, x)
    c = CRITICAL * factor
    a, b, d = x.sum() ** 2 - c * x @ x, -2 * (x.sum() * y.sum() - c * x @ y), y.sum() ** 2 - c * y @ y
    if b * b < 4 * a * d:
        return np.array([[-np.inf, np.inf]])
    low, high = np.sort(np.roots([a, b, d]))
    return np.array([[low, high]] if a > 0 else [[-np.inf, low], [high, np.inf]])


def logistic(y, X, b):
    return X * (y - expit(X @ b))[:, None]


def binary(seed, n=120, slope=0.8):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 2))])
    return 1.0 * (rng.random(n) < expit(X @ [1.0, slope, 0.3])), X


@pytest.mark.parametrize(("top", "bottom", "pieces"), [(2, 1, 1), (2, 0, 2), (0, 0, 1), (50, 0, 2)])
@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("units", [1, 1e6])
def test_a_ratio_has_fiellers_set_however_it_is_written(top, bottom, pieces, clustered, units):
    rng = np.random.default_rng(3)
    y, x, groups = units * rng.normal(top, size=60), rng.normal(bottom, size=60), np.arange(60) % 20
    cluster = groups if clustered else None
    expected = fieller(y, x, cluster, 20 / 19 if clustered else 1)
    assert len(expected) == pieces
    direct = esteq.fit(lambda y, x, t: y - t * x, y, x, init=1, cluster=cluster)
    assert_allclose(direct.confidence_set(0), expected, 1e-8)
    for psi in (lambda y, x, t: (y - t["y"], x - t["x"]), lambda y, x, t: (3 * (t["x"] - x), y - t["y"])):
        means = esteq.fit(psi, y, x, init={"y": 0, "x": 0}, cluster=cluster)
        assert_allclose(means.confidence_set(lambda t: t["y"] / t["x"]), expected, 1e-7)
        assert_allclose(means.confidence_set("y / x"), expected, 1e-7)


@pytest.mark.parametrize("seed", range(6))
def test_the_search_finds_what_the_closed_form_does(seed):
    rng = np.random.default_rng(seed)
    y, x = rng.normal([0.3, 5, 40][seed % 3], size=40), rng.normal(0.1, size=40)
    opaque = esteq.fit(lambda y, x, t: y - float(t) * x, y, x, init=1.0)
    assert opaque.route == "numeric"
    assert_allclose(opaque.confidence_set(0), fieller(y, x), 1e-6)


@pytest.mark.parametrize("strength", [0, 0.2, 1])
@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_a_users_instruments_give_anderson_and_rubins_set(strength, order):
    rng = np.random.default_rng(1)
    z, u, e = rng.normal(size=(3, 80))
    x = 2 + strength * z + u
    y, X, Z = x + u + e, sm.add_constant(x), sm.add_constant(z)[:, order]
    fit = esteq.fit(lambda y, X, Z, b: Z * (y - X @ b)[:, None], y, X, Z, init=[0, 0])
    centred = z - z.mean()
    assert_allclose(fit.confidence_set(1), fieller(centred * (y - y.mean()), centred * (x - x.mean())), 1e-8)


@pytest.mark.parametrize(
    "options", [{}, {"cov": "HC3"}, {"cov": "information"}, {"cluster": np.arange(120) % 24}]
)
def test_the_limits_are_where_the_score_test_begins_to_reject(options):
    fit = esteq.fit(logistic, *binary(0), init=np.zeros(3), **options)
    (limits,) = fit.confidence_set(1, 0.9)
    assert_allclose([fit.score_test(1, value).pvalue for value in limits], 0.1, 1e-6)
    assert_allclose(fit.confidence_set(lambda b: np.exp(b[1]), 0.9), [np.exp(limits)], 1e-7)
    assert_allclose(fit.confidence_set(lambda b: -(b[1] ** 3), 0.9), [-(limits[::-1] ** 3)], 1e-6)


def test_raos_test_gives_wilsons_interval():
    y = np.arange(40) < 5
    fit = esteq.glm(1.0 * y, np.ones((40, 1)), family="binomial", cov="model")
    wilson = stats.binomtest(5, 40).proportion_ci(method="wilson")
    assert_allclose(fit.confidence_set(lambda b: expit(b[0])), [wilson], 1e-7)


@pytest.mark.parametrize("slope", [0.8, 0.0])
def test_the_median_effective_dose_has_the_profile_likelihoods_set(slope):
    y, X = binary(2, slope=slope)
    fit = esteq.glm(y, X[:, :2], family="binomial")
    found = fit.confidence_set(lambda b: -b[0] / b[1], test="likelihood")
    assert len(found) == (1 if slope else 2)
    for dose in found[np.isfinite(found)]:
        restricted = sm.Logit(y, X[:, 1] - dose).fit(disp=0)
        assert_allclose(2 * (fit.loglik - restricted.llf), CRITICAL, 1e-6)


def test_a_curved_function_has_its_profile_likelihood():
    y, X = binary(4)

    def loglik(y, X, b):
        return y * (X @ b) - np.logaddexp(0, X @ b)

    fit = esteq.mle(loglik, y, X, init=np.zeros(3))
    ((low, high),) = fit.confidence_set(lambda b: b[0] * b[1], test="likelihood")
    for product in (low, high):
        best = optimize.minimize(
            lambda v, t=product: -loglik(y, X, np.array([v[0], t / v[0], v[1]])).sum(), [1, 0]
        )
        assert_allclose(2 * (fit.loglik + best.fun), CRITICAL, 1e-6)


def test_a_function_whose_range_ends_is_not_extended():
    y = np.random.default_rng(0).normal(0.1, size=50)
    fit = esteq.fit(lambda y, t: y - t, y, init=0)
    ((low, high),) = fit.confidence_set(0)
    assert low < 0 < -low < high
    assert_allclose(fit.confidence_set(lambda t: t**2), [[0, high**2]], atol=1e-6)


@pytest.mark.parametrize("model", ["ols", "poisson", "negative_binomial", "cox", "probit"])
def test_profile_limits_agree_with_a_fit_with_an_offset(model):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(90, 2)), columns=["x", "w"])
    data = data.assign(
        y=rng.negative_binomial(2, 2 / (2 + np.exp(0.5 + 0.4 * data.x))), event=rng.random(90) < 0.8
    )

    def fitted(right, **options):
        if model == "ols":
            return esteq.ols(f"y ~ {right}", data, **options)
        if model == "cox":
            return esteq.cox(f"Surv(y + 1, event) ~ {right}", data, **options)
        if model == "probit":
            return esteq.glm(f"event ~ {right}", data, family="binomial", link="probit", **options)
        return esteq.glm(f"y ~ {right}", data, family=model, **options)

    fit = fitted("x + w")
    (limits,) = fit.confidence_set("x", test="likelihood")
    assert_allclose(
        [2 * (fit.loglik - fitted("w", offset=t * data.x).loglik) for t in limits], CRITICAL, 1e-6
    )


def test_frequencies_are_copies_and_a_pickle_revives():
    y, X = binary(1, 60)
    freq = np.arange(60) % 3
    fit = esteq.glm(y, X, family="binomial", freq=freq)
    copies = esteq.glm(y.repeat(freq), X.repeat(freq, axis=0), family="binomial")
    for test in ("score", "likelihood", "wild"):
        expected = copies.confidence_set(1, test=test, draws=199)
        assert_allclose(
            pickle.loads(pickle.dumps(fit)).confidence_set(1, test=test, draws=199), expected, 1e-4
        )


def test_sums_inside_psi_are_estimated_under_the_null_too():
    y = np.random.default_rng(0).normal(size=80)
    hidden = esteq.fit(lambda y, t: (y - y.mean()) ** 2 - t["v"], y, init={"v": 1})
    stacked = esteq.fit(lambda y, t: (y - t[0], (y - t[0]) ** 2 - t[1]), y, init=[0, 1])
    assert_allclose(hidden.confidence_set("v"), stacked.confidence_set(1), 1e-7)
    assert_allclose(hidden.confidence_set(lambda t: np.sqrt(t["v"])) ** 2, stacked.confidence_set(1), 1e-6)


def test_the_median_has_the_sign_tests_interval():
    y = np.sort(np.random.default_rng(0).normal(size=101))
    fit = esteq.fit(lambda y, t: 0.5 - (y <= t), y, init=0)
    counts = np.flatnonzero((np.arange(102) - 50.5) ** 2 <= CRITICAL * 101 / 4)
    assert_allclose(fit.confidence_set(0), [[y[counts[0] - 1], y[counts[-1]]]], atol=1e-6)


def test_gmm_inverts_its_score_test():
    rng = np.random.default_rng(0)
    Z, u = sm.add_constant(rng.normal(size=(150, 2))), rng.normal(size=150)
    X = sm.add_constant(Z[:, 1:].sum(axis=1) + u)
    fit = esteq.gmm(lambda y, X, Z, b: Z * (y - X @ b)[:, None], X[:, 1] + u * Z[:, 1], X, Z, init=[0, 0])
    (limits,) = fit.confidence_set(1)
    assert_allclose([fit.score_test(1, value).pvalue for value in limits], 0.05, 1e-7)


def test_a_set_is_not_cut_off_where_the_test_cannot_be_made():
    y = np.array([1.0, 2.0, 4.0])
    fit = esteq.fit(lambda y, t: y - np.sqrt(t), y, init=1)
    with pytest.warns(RuntimeWarning, match="includes all that lies beyond"):
        assert fit.confidence_set(0).tolist() == [[-np.inf, np.inf]]


def test_what_has_no_set_is_refused():
    y, X = binary(0)
    fit = esteq.fit(logistic, y, X, init=np.zeros(3))
    for arguments, error, words in [
        (([0, 1],), InputError, "one parameter"),
        (("nothing",), InputError, "Unknown"),
        ((1, 95), InputError, "level"),
        ((1, 0.95, "profile"), InputError, "Unknown test"),
        ((1, 0.95, "likelihood"), InputError, "needs a likelihood"),
        ((lambda b: 1.0,), InputError, "any free parameter"),
    ]:
        with pytest.raises(error, match=words):
            fit.confidence_set(*arguments)
    with pytest.raises(CovarianceError, match="not resampling"):
        fit.with_cov(esteq.cov.Bootstrap(20, kind="wild")).confidence_set(1)
    with pytest.raises(CovarianceError, match="dependent rows"):
        esteq.glm(y, X, family="binomial", cluster=np.arange(120) % 9).confidence_set(1, test="likelihood")
    y[:] = 1 - y
    with pytest.raises(InputError, match="changed"):
        fit.confidence_set(1)


@pytest.mark.parametrize("test", ["score", "wild"])
@pytest.mark.parametrize("function", [lambda b: b[1], lambda b: b[0] * np.exp(b[1]) - b[0]])
def test_values_where_the_test_has_no_power_add_no_piece(function, test):
    """Far from the estimate one row dominates exp(bx), and the statistic falls to one however bad the fit."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=300)
    y = 2 * np.exp(x / 2) + rng.normal(size=300)
    fit = esteq.nls(lambda x, b: b[0] * np.exp(b[1] * x), y, x, init=[1, 0.1])
    assert fit.score_test(1, value=6).pvalue > 0.05
    wald = fit.transform(function)
    found = fit.confidence_set(function, test=test, draws=499)
    assert_allclose(found, wald.conf_int(), atol=1.5 * wald.se[0])


@pytest.mark.parametrize("top", [2, 50])
def test_a_weakly_identified_nonlinear_psi_keeps_its_far_piece(top):
    rng = np.random.default_rng(3)
    y, x = top + rng.normal(size=100), rng.normal(size=100)
    x += 0.18 * x.std() - x.mean()  # 1.8 standard errors from zero
    fit = esteq.fit(lambda y, x, r: y - (r + np.tanh(r)) * x, y, x, init=1)
    found = fit.confidence_set(0)
    assert_allclose(found + np.tanh(found), fieller(y, x), rtol=1e-6)
    assert len(found) == 2


def test_a_set_stays_where_the_likelihood_is_finite():
    y = np.r_[1.0, 1, np.zeros(28)]
    fit = esteq.mle(lambda y, p: y * np.log(p) + (1 - y) * np.log(1 - p), y, init=0.5, cov="model")
    assert_allclose(fit.confidence_set(0)[:, 0], [0], atol=1e-4)
    with pytest.raises(InputError, match="not finite under this null"):
        fit.score_test(0, value=-0.01)


def test_a_variance_component_keeps_its_bounds_and_needs_information():
    y, v = np.array([[0.1, 0.5, -0.2, 0.6, 0.3, 0, 0.75], [0.04, 0.05, 0.08, 0.1, 0.02, 0.06, 0.07]])
    fit = esteq.mle(
        lambda y, v, t: stats.norm.logpdf(y, t["mu"], np.sqrt(v + t["tau2"])), y, v,
        init={"mu": 0, "tau2": 0.1}, bounds={"tau2": (0, None)}, cov="model",
    )  # fmt: skip

    def profile(tau2):
        return stats.norm.logpdf(y, np.average(y, weights=1 / (v + tau2)), np.sqrt(v + tau2)).sum()

    upper = optimize.brentq(lambda tau2: 2 * (fit.loglik - profile(tau2)) - CRITICAL, 0.05, 1)
    assert_allclose(fit.confidence_set("tau2", test="likelihood"), [[0, upper]], atol=1e-7)
    for value in 0.08, 0.1:  # the observed information passes through zero between these
        with pytest.raises(CovarianceError, match="cannot be told from zero"):
            fit.score_test("tau2", value)
    with pytest.raises(CovarianceError, match="Use the likelihood ratio"):
        fit.confidence_set("tau2")
