"""The solver: invariances, stacks, fixed parameters, bounds, optima and diagnoses."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from checks import assert_is_sandwich, unrecordable
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import curve_fit
from scipy.special import digamma, expit

import esteq

n, rng = 150, np.random.default_rng(0)
X = np.column_stack([np.ones(n), rng.normal(size=(n, 2))])
y = (rng.random(n) < expit(X @ [0.3, 1, -0.5])).astype(float)
quick = settings(max_examples=20, phases=[Phase.generate], derandomize=True, deadline=None)


def logistic(y, X, beta):
    return X * (y - expit(X @ beta))[:, None]


BASE = esteq.fit(logistic, y, X, init=np.zeros(3))


def assert_same(fit, params=BASE.params, cov=BASE.cov, rtol=1e-7):
    assert_allclose(fit.params, params, rtol=rtol)
    assert_allclose(fit.cov, cov, rtol=rtol)


@quick
@given(st.floats(-8, 8), st.floats(-8, 8), st.floats(-1e5, 1e5), st.booleans())
def test_rescaling_and_shifting_columns(first, second, shift, numeric):
    change = np.diag([1, 10**first, 10**second])
    change[0, 1] = shift * 10**first
    back = np.linalg.inv(change)
    fit = esteq.fit(unrecordable(logistic) if numeric else logistic, y, X @ change, init=np.zeros(3))
    assert_allclose(fit.params, back @ BASE.params, rtol=1e-7)
    assert_allclose(fit.se, np.sqrt(np.diag(back @ BASE.cov @ back.T)), rtol=1e-6 if numeric else 1e-7)


@quick
@given(st.permutations(range(n)), st.permutations(range(3)), st.floats(-8, 8))
def test_permuting_rows_and_permuting_or_rescaling_equations(rows, equations, power):
    scale = np.array([1, 10**power, -1])
    assert_same(esteq.fit(lambda *a: logistic(*a)[:, equations] * scale, y[rows], X[rows], init=np.zeros(3)))


@quick
@given(st.integers(0, 10**6))
def test_freq_is_repeated_rows(seed):
    freq = np.random.default_rng(seed).integers(4, size=n)
    repeated = esteq.fit(logistic, y.repeat(freq), X.repeat(freq, axis=0), init=np.zeros(3))
    fit = esteq.fit(logistic, y, X, init=np.zeros(3), freq=freq)
    assert_same(fit, repeated.params, repeated.cov)
    assert fit.nobs == freq.sum()


@quick
@given(st.floats(0.2, 5))
def test_reparametrising_is_the_delta_method(rate):
    fit = esteq.fit(lambda y, X, t: logistic(y, X, np.log(t) / rate), y, X, init=np.ones(3))
    expected = BASE.transform(lambda beta: np.exp(rate * beta))
    assert_same(fit, expected.params, expected.cov)


def test_a_stack_that_is_undefined_at_zeros():
    u, v = 5 + X[:, 1], 2 + X[:, 2]

    def psi(u, v, t):
        return np.column_stack(
            np.broadcast_arrays(
                np.log(t[1] / t[2]) - t[0],
                u - t[1],
                v - t[2],
                (u - t[1]) ** 2 - t[3] ** 2,
                (u / t[3]) ** 2 - t[4],
            )
        )

    for variant in (psi, unrecordable(psi)):
        fit = esteq.fit(variant, u, v, init=np.zeros(5))
        assert_allclose(fit.params[[0, 3]], [np.log(u.mean() / v.mean()), u.std()])
        assert_is_sandwich(fit, lambda t: psi(u, v, t))


def test_fixed_parameters():
    fit = esteq.fit(logistic, y, X, init=np.zeros(3), names=["a", "b", "c"], fixed={"b": 0.8})
    oracle = sm.Logit(y, X[:, ::2], offset=0.8 * X[:, 1]).fit(disp=0, cov_type="HC0")
    assert_allclose(fit.params, np.insert(oracle.params, 1, 0.8))
    assert_allclose(fit.se, np.insert(oracle.bse, 1, 0))


def loglik(y, t):
    return -np.log(t["sd"]) - ((y - t["mean"]) / t["sd"]) ** 2 / 2


@pytest.mark.parametrize("solver", [esteq.mle, lambda f, *a, **k: esteq.fit(esteq.score(f), *a, **k)])
def test_bounds(solver):
    u, init = 0.01 * X[:, 1] + 3, {"mean": 0, "sd": 5}
    assert_allclose(solver(loglik, u, init=init, bounds={"sd": (1e-9, None)}).params, [u.mean(), u.std()])
    with pytest.raises(esteq.ConvergenceError, match="'mean' on its bound"):
        solver(loglik, u, init=init, bounds={"sd": (1e-9, None), "mean": (None, 2)})
    with pytest.raises(esteq.InputError, match="'sd' is outside"):
        solver(loglik, u, init=init, bounds={"sd": (6, 7)})


def test_mle_goes_uphill_where_newton_finds_a_minimum():
    u = np.r_[X[:70, 1], 12 + X[:60, 1]] / 2
    fit = esteq.mle(lambda y, m: -np.log1p((y - m) ** 2), u, init=3.2)
    assert fit.bread[0, 0] > 0 and min(abs(fit.params[0]), abs(fit.params[0] - 6)) < 0.5


def test_the_wrong_kind_of_extremum_is_refused():
    with pytest.raises(esteq.EsteqError, match="sign of the function"):
        esteq.mle(lambda y, m: (y - m) ** 2, X[:, 1], init=0)
    with pytest.raises(esteq.EsteqError, match="sign of the function"):
        esteq.minimize(
            lambda X, t: (X[:, 1] - t[0]) ** 2 - (X[:, 2] - t[1]) ** 2, X, init=X[:, 1:].mean(axis=0)
        )


def test_a_loss_that_cannot_be_recorded():
    fit = esteq.mle(
        unrecordable(lambda y, X, b: y * (X @ b) - np.logaddexp(0, X @ b)), y, X, init=np.zeros(3)
    )
    assert fit.route == "numeric"
    assert_same(fit, rtol=1e-6)


def test_a_summed_loss_is_refused():
    with pytest.raises(esteq.PsiError, match="summed"):
        esteq.minimize(lambda y, m: np.sum((y - m) ** 2), y, init=0)


def test_failure_carries_the_last_iterate_and_history():
    with pytest.raises(esteq.ConvergenceError, match="max_iter=1") as caught:
        esteq.fit(logistic, y, X, init=np.zeros(3), max_iter=1)
    assert len(caught.value.history) == 2 and caught.value.last.any()


@pytest.mark.parametrize(
    "inverse", [expit, lambda eta: 1 / (1 + np.exp(-eta)), lambda eta: (1 + np.tanh(eta / 2)) / 2]
)
@pytest.mark.parametrize("outcome", [0, 1])
@pytest.mark.parametrize("baseline", [False, True])
@pytest.mark.parametrize("start", [0, 45])
def test_separation_is_never_a_root(inverse, outcome, baseline, start):
    rare = np.arange(n) < 9
    frame = pd.DataFrame({"one": 1.0, "x": X[:, 1], "flag": rare != baseline})
    init = start * (2 * outcome - 1) * np.array([1, 0, -1] if baseline else [0, 0, 1])
    with pytest.raises(esteq.EsteqError, match="separation" if start else r"'flag' diverges? .*separation"):
        esteq.fit(
            lambda y, X, b: X * (y - inverse(X @ b))[:, None], np.where(rare, outcome, y), frame, init=init
        )


def test_collinear_columns_are_named():
    frame = pd.DataFrame({"one": 1.0, "age": X[:, 1], "male": y, "female": 1 - y})
    with pytest.raises(esteq.IdentificationError, match="'one', 'male' and 'female'"):
        esteq.fit(logistic, X[:, 2] > 0, frame, init=np.zeros(4))


def test_sandwich_at_estimates_from_elsewhere():
    assert_same(esteq.sandwich(logistic, y, X, at=sm.Logit(y, X).fit(disp=0).params))
    assert_allclose(esteq.sandwich(logistic, y, X, at=BASE.params.round(3)).params, BASE.params.round(3))
    with pytest.raises(esteq.InputError, match=r"not near a root.*beta\[1\]"):
        esteq.sandwich(logistic, y, X, at=BASE.params + np.array([0, 0.1, 0]))


def test_a_variance_at_zero_has_no_error_of_zero():
    def meta(y, t):
        return -np.log(2 + t["tau"] ** 2) - (y - t["mean"]) ** 2 / (2 + t["tau"] ** 2)

    with pytest.raises(esteq.IdentificationError, match="'tau' is zero in every row"):
        esteq.mle(meta, X[:, 1], init={"mean": 0, "tau": 0.5})


def test_coupled_blocks_from_zeros():
    for seed in range(6):
        u = X @ [2, 1, -1] + np.exp(X @ [0.5, 0.4, -0.3]) * np.random.default_rng(seed).normal(size=n)

        def psi(t, u=u):
            r, precision = u - X @ t[:3], np.exp(-X @ t[3:])
            return np.hstack([X * (r * precision)[:, None], X * (r**2 * precision - 1)[:, None]])

        assert_is_sandwich(esteq.fit(psi, init=np.zeros(6)), psi)


def test_a_two_step_stack_in_natural_units():
    income = 2e4 * np.exp(X[:, 1] / 2)
    Z = np.column_stack([np.ones(n), income])

    def psi(t):
        fitted = np.column_stack([np.ones(n), expit(Z @ t[:2])])
        return np.hstack([logistic(y, Z, t[:2]), fitted * (X[:, 2] - fitted @ t[2:])[:, None]])

    second = sm.OLS(X[:, 2], sm.add_constant(sm.Logit(y, Z).fit(disp=0).predict())).fit()
    assert_allclose(esteq.fit(psi, init=np.zeros(4)).params[2:], second.params, rtol=1e-7)


def test_a_rare_category_and_a_poor_start_cost_time_alone():
    def cauchy(y, X, b):
        return X * ((y - X @ b) / (1 + (y - X @ b) ** 2))[:, None]

    rng = np.random.default_rng(1)
    X = np.column_stack([np.ones(20_000), rng.normal(size=20_000), np.isin(np.arange(20_000), [3, 4, 5, 6])])
    y = 6.5 + 0.2 * X[:, 1] + rng.standard_t(3, len(X))
    near = esteq.fit(cauchy, y, X, init=[6.5, 0.2, 0])
    assert_allclose(esteq.fit(cauchy, y, X, init=np.zeros(3)).params, near.params, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_a_zero_of_rounding_error_is_not_a_root(seed):
    def negative_binomial(y, x, t):  # at a huge size, the digammas cancel to noise
        mean, size = np.exp(t[0] + t[1] * x), np.exp(t[2])
        r = (y - mean) / (1 + mean / size)
        return r, r * x, size * (digamma(y + size) - digamma(size) - np.log1p(mean / size)) - r

    rng = np.random.default_rng(seed)
    x = rng.normal(size=4000)
    y = rng.poisson(np.exp(0.5 + 0.2 * x) * rng.gamma(30, 1 / 30, len(x)))
    near, far = (esteq.fit(negative_binomial, y, x, init=[0.5, 0.2, start]) for start in (3, 10))
    assert_allclose(far.params, near.params, rtol=1e-6)


def test_a_curve_with_many_rows_that_has_no_slope_at_zero():
    def hill(x, b):
        return b[0] + (b[1] - b[0]) / (1 + (x / b[2]) ** b[3])

    rng = np.random.default_rng(0)
    x = 10 ** rng.uniform(-1, 3, 30_000)
    y = hill(x, [5, 100, 20, 1.3]) + 5 * rng.normal(size=len(x))
    expected = curve_fit(lambda x, *b: hill(x, b), x, y, [5, 100, 20, 1.3])[0]
    assert_allclose(hill(x, esteq.nls(hill, y, x, init=np.ones(4)).params), hill(x, expected), rtol=1e-6)


@pytest.mark.parametrize(("start", "unit"), [(1, 1), (0, 1e30)])
def test_a_start_far_out_in_a_tail(start, unit):
    raw, cost = X * [1, 15, 15] + [0, 50, 130], np.exp(X[:, 1] / 3) * (1 + y)
    fit = esteq.fit(
        lambda y, X, b: X * (y * np.exp(-X @ b) - 1)[:, None], unit * cost, raw, init=np.full(3, start)
    )
    expected = sm.GLM(cost, raw, sm.families.Gamma(sm.families.links.Log())).fit(tol=1e-12)
    assert_allclose(fit.params[1:], expected.params[1:], rtol=1e-5)


def test_a_start_with_a_symmetry_that_every_step_would_keep():
    u = 3 * X[:, 1]
    fit = esteq.mle(lambda y, t: stats.norm.logpdf(y, t[0], np.sqrt(1 + t[1] ** 2)), u, init=[0, 0])
    assert_allclose([fit.params[0], 1 + fit.params[1] ** 2], [u.mean(), u.var()])
