"""The equations against R, statsmodels and closed forms, and what they do with impossible data."""

from functools import partial

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracles import CASES, design, reference
from scipy import stats
from scipy.special import expit
from statsmodels.miscmodels.ordinal_model import OrderedModel

import esteq
from esteq import equations as eq

rng = np.random.default_rng(0)
N = 500
X = np.column_stack([np.ones(N), rng.normal(size=(N, 3))])
ETA = X @ [0.3, 1, 0, -0.5]
Y = ETA + rng.normal(size=N)
A = rng.binomial(1, expit(ETA))


def assert_matches(fit, values):
    assert_allclose(fit.params, values["coef"], rtol=1e-7)
    assert_allclose(fit.se, values["se_HC0_observed"], rtol=1e-7)
    assert_allclose(fit.with_cov("information").se, values["se_model_observed"], rtol=1e-7)
    assert fit.route == "factored", fit.route_reason


def test_multinomial_matches_r():
    frame, values = reference("multinomial_women")
    y, X = esteq.design(CASES["multinomial_women"]["formula"], frame)
    assert_matches(esteq.fit(eq.multinomial, y, X, init=np.zeros((2, 3))), values)


def test_ordered_logit_matches_r():
    frame, values = reference("ordered_logit_wvs")
    X = frame[["religion", "degree", "male", "age"]]
    assert_matches(esteq.fit(eq.ordered, frame.y, X, init=[0, 0, 0, 0, 0, 1]), values)


def test_tobit_matches_r_from_zeros():
    frame, values = reference("tobit_affairs")
    y, X = esteq.design(CASES["tobit_affairs"]["formula"], frame)
    assert_matches(esteq.fit(partial(eq.tobit, lower=0), y, X, init=np.zeros(7)), values)


def test_weibull_matches_r_from_zeros():
    frame, values = reference("weibull_aft_lung")
    X = design(frame, ["age", "sex", "ecog"])
    assert_matches(esteq.fit(eq.aft, frame.time, frame.event, X, init=np.zeros(5)), values)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_ordered_matches_statsmodels(link):
    y = np.digitize(Y, [-1, 0, 1.5])
    fit = esteq.fit(partial(eq.ordered, link=link), y, X[:, 1:], init=[0, 0, 0, -1, 0, 1], cov="information")
    peer = OrderedModel(y, X[:, 1:], distr=link).fit(method="newton", disp=False)
    assert_allclose(fit.params[:3], peer.params[:3], rtol=1e-5)
    assert_allclose(fit.params[3:], peer.model.transform_threshold_params(peer.params)[1:-1], rtol=1e-5)
    assert_allclose(fit.se[:4], peer.bse[:4], rtol=1e-4)


def test_moments_match_scipy():
    fit = esteq.fit(eq.moments, Y, init=np.ones(4))
    assert_allclose(fit.params, [Y.mean(), *stats.moment(Y, [2, 3, 4])], rtol=1e-8)
    assert_allclose(fit.se[1], np.sqrt((stats.moment(Y, 4) - Y.var() ** 2) / N), rtol=1e-7)


def test_correlation_matches_its_influence_function():
    fit = esteq.fit(eq.correlation, ETA, Y, init=[0, 0, 1, 0, 1])
    u, v, r = stats.zscore(ETA), stats.zscore(Y), np.corrcoef(ETA, Y)[0, 1]
    assert_allclose(fit.params[0], r, rtol=1e-8)
    assert_allclose(fit.se[0], np.std(u * v - r * (u**2 + v**2) / 2) / np.sqrt(N), rtol=1e-7)


def test_ratio_gives_a_domain_mean():
    fit = esteq.fit(eq.ratio, A * Y, A, init=0)
    assert_allclose([*fit.params, *fit.se], [Y[A == 1].mean(), stats.sem(Y[A == 1], ddof=0)], rtol=1e-8)


def test_percentile_has_the_asymptotic_error():
    y = np.random.default_rng(1).normal(size=20_001)
    fit = esteq.fit(partial(eq.percentile, tau=0.25), y, init=0)
    assert abs((y <= fit.params[0]).sum() - 0.25 * len(y)) <= 1
    assert_allclose(fit.se, np.sqrt(0.25 * 0.75 / len(y)) / stats.norm.pdf(stats.norm.ppf(0.25)), rtol=0.1)


def test_mean_deviation_has_the_asymptotic_error():
    y = np.random.default_rng(1).normal(size=20_001)
    fit = esteq.fit(eq.mean_deviation, y, init=[1, 0.1])
    assert_allclose(fit.params[0], 2 * np.maximum(y - np.median(y), 0).mean(), rtol=1e-3)
    influence = 2 * np.maximum(y, 0) - np.sign(y) * np.sqrt(np.pi / 2)
    assert_allclose(fit.se[0], influence.std() / np.sqrt(len(y)), rtol=0.1)


@pytest.mark.parametrize(
    ("psi", "data", "init"),
    [
        (eq.correlation, (ETA, Y), [0, 0, 1, 0, 1]),
        (eq.ratio, (Y, A), 0),
        (eq.ordered, (np.digitize(Y, [0, 1]), X[:, 1:]), [0, 0, 0, 0, 1]),
        (partial(eq.percentile, tau=0.3141), (Y,), 0),
    ],
)
def test_freq_of_two_is_a_duplicated_row(psi, data, init):
    freq = 1 + np.arange(N) % 2
    counted = esteq.fit(psi, *data, init=init, freq=freq)
    repeated = esteq.fit(psi, *(column.repeat(freq, axis=0) for column in data), init=init)
    assert_allclose(counted.params, repeated.params, rtol=1e-7)
    assert_allclose(counted.se, repeated.se, rtol=1e-6)
    assert counted.route != "numeric", counted.route_reason


def test_pooled_logistic_is_a_clustered_logit_on_the_long_data():
    period = 1 + np.digitize(Y, [-0.5, 0.5, 1.5])
    fit = esteq.fit(partial(eq.pooled_logistic, basis=np.eye(4)), period, A, X[:, 1:], init=np.zeros(7))
    person, k = np.nonzero(period[:, None] > np.arange(4))
    long = sm.Logit(A[person] * (k + 1 == period[person]), np.hstack([X[person, 1:], np.eye(4)[k]]))
    peer = long.fit(disp=False, cov_type="cluster", cov_kwds={"groups": person, "use_correction": False})
    assert_allclose(fit.params, peer.params, rtol=1e-7)
    assert_allclose(fit.se, peer.bse, rtol=1e-7)


def test_robust_dose_response_with_a_zero_dose_matches_scipy():
    from scipy.optimize import least_squares

    dose = np.resize([0, 0.5, 1, 2, 4, 8, 16], N)

    def curve(t):
        return t[0] + (t[1] - t[0]) * dose ** t[3] / (t[2] ** t[3] + dose ** t[3])

    y = curve([1, 5, 2, 1.5]) + 0.3 * np.random.default_rng(2).standard_t(2, N)
    psi = partial(eq.dose_response, influence=lambda r: np.clip(r, -0.5, 0.5))
    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "jac": "3-point"}
    peer = least_squares(lambda t: y - curve(t), [1, 5, 2, 1], loss="huber", f_scale=0.5, **tight)
    assert_allclose(esteq.fit(psi, y, dose, init=[1, 5, 2, 1]).params, peer.x, rtol=1e-6)


def test_additive_model_is_penalised_least_squares_and_leaves_a_line_alone():
    x = X[:, 1]
    basis, roughness = eq.pspline(x, size=8)
    Z, S = np.column_stack([np.ones(N), basis]), 0.01 * np.pad(roughness, (1, 0))

    def smooth(y):
        return esteq.fit(lambda y, Z, b: eq.ols(y, Z, b) - eq.penalty(b, strength=S), y, Z, init=np.zeros(9))

    y = np.sin(2 * x) + Y - ETA
    assert_allclose(smooth(y).params, np.linalg.solve(Z.T @ Z + N * S, Z.T @ y), rtol=1e-7)
    noise = Y - Z @ np.linalg.lstsq(Z, Y)[0]
    assert_allclose(Z @ smooth(1 + 2 * x + noise).params, 1 + 2 * x, atol=1e-7)
    assert_allclose(eq.pspline(x[:5], size=8, span=(x.min(), x.max()))[0], basis[:5])


@pytest.mark.parametrize(
    ("family", "y", "peer"),
    [
        ("gaussian", Y, sm.families.Gaussian()),
        ("binomial", A, sm.families.Binomial()),
        ("poisson", np.round(np.exp(3 + ETA / 3)), sm.families.Poisson()),
    ],
)
def test_lasso_matches_statsmodels_with_exact_zeros(family, y, peer):
    strength, psi = np.array([0, 0.06, 0.2, 0.06]), partial(eq.glm, family=family)
    ours = eq.lasso(psi, y, X, init=np.zeros(4), strength=strength)
    model = sm.GLM(y, X, peer)
    theirs = model.fit_regularized(
        alpha=strength, cnvrg_tol=1e-12, maxiter=500, start_params=model.fit().params
    )
    assert_allclose(ours, theirs.params, atol=1e-5)
    assert ours[2] == 0
    freq = 1 + np.arange(N) % 2
    assert_allclose(
        eq.lasso(psi, y, X, init=np.zeros(4), strength=strength, freq=freq),
        eq.lasso(psi, y.repeat(freq), X.repeat(freq, axis=0), init=np.zeros(4), strength=strength),
    )


@pytest.mark.parametrize("power", [1, 1.003, 1.5])
def test_a_penalty_with_a_cusp_gets_no_interval(power):
    with pytest.raises(esteq.InputError, match="lasso"):
        esteq.fit(lambda y, mu: y - mu - eq.penalty(mu, strength=1, power=power), Y, init=0)


def spoilt(column, value):
    return np.where(np.arange(N) == 7, value, column)


WEIGHTING = {"treated": 0, "control": 0, "propensity": np.zeros(4)}


@pytest.mark.parametrize(
    ("psi", "data", "init"),
    [
        (eq.percentile, (spoilt(Y, np.nan),), 0),
        (eq.multinomial, (spoilt(A, 2), X), np.zeros((1, 4))),
        (eq.multinomial, (spoilt(A, np.nan), X), np.zeros((1, 4))),
        (eq.ordered, (spoilt(A, 0.5), X[:, 1:]), np.zeros(4)),
        (eq.beta_regression, (spoilt(expit(Y), 1), X), np.zeros(5)),
        (partial(eq.tobit, lower=0), (spoilt(Y, np.nan), X), np.zeros(5)),
        (eq.aft, (np.exp(Y), spoilt(A, 2), X), np.zeros(5)),
        (eq.aft, (spoilt(np.exp(Y), -1), A, X), np.zeros(5)),
        (partial(eq.pooled_logistic, basis=np.eye(1)), (spoilt(np.ones(N), 2), A, X[:, 1:]), np.zeros(4)),
        (eq.dose_response, (Y, spoilt(np.exp(ETA), -1)), [0, 1, 1]),
        (eq.ipw, (Y, spoilt(A, 2), X), WEIGHTING),
    ],
)
def test_an_impossible_value_is_refused_by_its_row(psi, data, init):
    with pytest.raises(esteq.EsteqError, match="row 7"):
        esteq.fit(psi, *data, init=init)


@pytest.mark.parametrize(
    ("psi", "data", "init", "message"),
    [
        (eq.tobit, (Y, X), np.zeros(5), "lower="),
        (eq.aft, (np.exp(Y), A, X), np.zeros(4), "log sigma"),
        (partial(eq.aft, distribution="wiebull"), (np.exp(Y), A, X), np.zeros(5), "'weibull'"),
        (eq.multinomial, (A, X), np.zeros(4), "categories - 1"),
        (eq.multinomial, (np.where(A, "yes", "no"), X), np.zeros((1, 4)), "coded 0, 1"),
        (partial(eq.expectile, tau=80), (Y, X), np.zeros(4), "tau"),
        (partial(eq.ipw, clip=0.1), (Y, A, X), WEIGHTING, "clip"),
    ],
)
def test_a_bad_option_is_named(psi, data, init, message):
    with pytest.raises(esteq.InputError, match=message):
        esteq.fit(psi, *data, init=init)
