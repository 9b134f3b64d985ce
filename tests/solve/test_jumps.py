"""ψ that jump: the estimate is a change of sign, and the errors match the asymptotic ones."""

import functools

import numpy as np
import pytest
from checks import assert_is_sandwich, unrecordable
from numpy.testing import assert_allclose
from oracles import reference, regressors
from scipy.optimize import linprog
from scipy.stats import norm
from statsmodels.api import QuantReg

import esteq

both_routes = pytest.mark.parametrize("disguise", [lambda psi: psi, unrecordable], ids=["exact", "numeric"])
z = np.random.default_rng(0).normal(size=20_001)


@both_routes
@pytest.mark.parametrize(("centre", "scale"), [(0, 1), (1e6, 1), (-3e-7, 1e-8), (0, 1e9)])
@pytest.mark.parametrize("tau", [0.5, 0.9])
def test_quantiles_from_zero_in_any_units(tau, centre, scale, disguise):
    y = centre + scale * z
    fit = esteq.fit(disguise(lambda y, q: tau - (y <= q)), y, init=0)
    assert_allclose(fit.params, np.quantile(y, tau, method="inverted_cdf"), rtol=1e-15)
    assert_allclose(fit.se, scale * np.sqrt(tau * (1 - tau) / len(y)) / norm.pdf(norm.ppf(tau)), rtol=0.1)
    assert "smoothed" in str(fit)


def test_the_median_of_an_even_number_is_the_midpoint():
    for fit in (
        esteq.fit(lambda y, m: np.sign(y - m), z[:50], init=9),
        esteq.minimize(lambda y, m: abs(y - m), z[:50], init=9),
    ):
        assert_allclose(fit.params, np.median(z[:50]), rtol=1e-12)


@both_routes
def test_a_stack_of_smooth_and_jumping_equations(disguise):
    def psi(y, t):
        return {
            "range": t["high"] - t["low"] - t["range"],
            "low": 0.25 - (y <= t["low"]),
            "high": 0.75 - (y <= t["high"]),
            "mean": y - t["mean"],
            "above": (y > t["mean"]) - t["above"],
        }

    fit = esteq.fit(disguise(psi), 50 + z, init=dict.fromkeys(["range", "low", "high", "mean", "above"], 0))
    density = norm.pdf(norm.ppf(0.25))
    variances = [0.25 / density**2, 3 / 16 / density**2, 3 / 16 / density**2, 1, 0.25 - 0.5 / np.pi]
    assert_allclose(fit.se, np.sqrt(np.array(variances) / len(z)), rtol=0.1)
    assert_allclose(fit.se[3], z.std() / np.sqrt(len(z)), rtol=1e-7)
    assert_allclose(fit.params[0], np.subtract(*np.quantile(z, [0.75, 0.25])), rtol=1e-3)


@pytest.mark.parametrize("shift", [0, 2000])
@pytest.mark.parametrize("n", [200, 5000])
def test_quantile_regression_from_zeros(n, shift):
    rng = np.random.default_rng(n)
    X = np.column_stack([np.ones(n), shift + rng.normal(size=n), rng.integers(2, size=n)])
    y = X @ [100, 2, -1] + rng.normal(size=n)
    fit = esteq.fit(lambda y, X, b: X * (0.3 - (y < X @ b))[:, None], y, X, init=np.zeros(3))
    centring = np.eye(3) + shift * np.outer([1, 0, 0], [0, 1, 0])
    se = np.sqrt(0.21 * np.diag(np.linalg.inv(X.T @ X))) / norm.pdf(norm.ppf(0.3))
    assert (
        abs(fit.params - np.linalg.solve(centring, QuantReg(y, X @ np.linalg.inv(centring)).fit(0.3).params))
        < 0.3 * se
    ).all()
    assert_allclose(fit.se, se, rtol=4 / n**0.4)


@both_routes
@pytest.mark.parametrize("n", [60, 2000])
def test_a_median_of_counts_keeps_its_estimate_and_has_no_errors(n, disguise):
    y = np.random.default_rng(1).poisson(3.2, n)
    fit = esteq.fit(disguise(lambda y, m: 0.5 - (y <= m)), y, init=0)
    assert fit.params[0] == np.median(y)
    with pytest.raises(esteq.CovarianceError, match="jump together"):
        _ = fit.se


def test_finely_rounded_data_have_errors():
    fit = esteq.fit(lambda y, m: 0.5 - (y <= m), z[:400].round(2), init=0)
    assert_allclose(fit.se, np.sqrt(np.pi / 2 / 400), rtol=0.25)


@both_routes
@pytest.mark.parametrize("n", [50, 3000])
def test_kinks_keep_the_exact_derivative(n, disguise):
    def huber(y, m):
        return np.where(abs(y - m) < 1, y - m, np.sign(y - m))

    fit = esteq.fit(disguise(huber), z[:n], init=0)
    assert "smoothed" not in str(fit)
    assert_is_sandwich(fit, lambda m: huber(z[:n], m)[:, None], rtol=1e-6, step=1e-6)


@both_routes
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("residual", [np.sign, np.positive])
def test_rounding_in_a_collinear_design_is_not_a_jump(seed, residual, disguise):
    y, u, v = np.random.default_rng(seed).normal(size=(3, 80))
    X = np.column_stack([np.ones(80), u, v, 0.1 * u + 0.3 * v])
    with pytest.raises(esteq.IdentificationError, match="collinear"):
        esteq.fit(disguise(lambda y, X, b: X * residual(y - X @ b)[:, None]), y, X, init=np.zeros(4))


def test_leverage_is_refused():
    with pytest.raises(esteq.CovarianceError, match="jumps"):
        esteq.fit(lambda y, m: np.sign(y - m), z[:99], init=0, cov="HC3")


def test_sandwich_at_a_median():
    assert_allclose(
        esteq.sandwich(lambda y, m: np.sign(y - m), z, at=np.median(z)).se, 1.2533 / 141.4, rtol=0.1
    )
    with pytest.raises(esteq.InputError, match="not near a root"):
        esteq.sandwich(lambda y, m: np.sign(y - m), z, at=0.2)


def test_a_sign_written_as_a_ratio():
    y = z[:400]  # the root is a data point, where the spellings differ in one row
    assert_allclose = functools.partial(np.testing.assert_allclose, rtol=1 / len(y))
    expected = esteq.fit(lambda y, m: np.sign(y - m) + 0.3 * (y - m), y, init=0).se
    assert_allclose(esteq.fit(lambda y, m: (y - m) / abs(y - m) + 0.3 * (y - m), y, init=0).se, expected)
    assert_allclose(
        esteq.minimize(lambda y, m: np.sqrt((y - m) ** 2) + 0.15 * (y - m) ** 2, y, init=0).se, expected
    )


def test_fine_steps_keep_their_slope():
    fit = esteq.fit(
        lambda y, x, t: (y - t[0], x + 3 * np.round(t[0], 6) - t[1]), z[:500], z[500:1000], init=[0, 0]
    )
    assert_allclose(fit.se[1], (z[500:1000] + 3 * z[:500]).std() / np.sqrt(500), rtol=1e-3)


def test_the_median_of_a_small_group_among_many_rows():
    inside = np.arange(len(z)) < 200
    fit = esteq.fit(lambda y, inside, m: inside * np.sign(y - m), z, inside, init=0)
    assert_allclose(fit.se, np.sqrt(np.pi / 2 / 200), rtol=0.25)


@pytest.mark.parametrize("init", [[0, 0], [100, 1]])
@pytest.mark.parametrize("case", ["quantile_engel_25", "quantile_engel_50", "quantile_engel_90"])
def test_a_small_quantile_regression_finds_the_very_corner(case, init):
    frame, values = reference(case)
    fit = esteq.fit(
        lambda y, X, b: X.T * (values["tau"] - (y <= X @ b)), frame.foodexp, regressors(case), init=init
    )
    assert_allclose(fit.params, values["coef"], rtol=1e-6)


def test_a_loss_that_itself_jumps_is_refused():
    with pytest.raises(esteq.PsiError, match="itself jumps"):
        esteq.minimize(lambda y, m: (y - m) ** 2 + 3 * (y > m), z[:400], init=0)


def _regression(seed, n, p):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])
    return X.sum(axis=1) + rng.normal(size=n), X, rng.permutation(n)


def _upper(y, X, b):
    return X * (0.8 - (y < X @ b))[:, None]


@pytest.mark.parametrize("seed", range(6))
def test_the_order_of_the_rows_changes_nothing(seed):
    y, X, order = _regression(seed, 120, 3 + seed)
    corner = esteq.quantile(y, X, tau=0.8).params
    for run in functools.partial(esteq.fit, init=0 * corner), functools.partial(esteq.sandwich, at=corner):
        given, shuffled = run(_upper, y, X), run(_upper, y[order], X[order])
        assert_allclose([given.params, given.se], [shuffled.params, shuffled.se], rtol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_five_rows_for_each_parameter_are_solved(seed):
    y, X, _ = _regression(seed, 40, 8)
    exact = esteq.quantile(y, X, tau=0.8)
    assert_allclose(esteq.fit(_upper, y, X, init=np.zeros(8)).params, exact.params, atol=0.1)


def test_a_group_of_two_loses_its_own_error_only():
    y, X, _ = _regression(0, 200, 2)
    X = np.column_stack([X, np.arange(200) < 2])
    fit = esteq.fit(lambda y, X, b: X * np.sign(y - X @ b)[:, None], y, X, init=np.zeros(3))
    assert_allclose(fit.se, [0.089, 0.089, np.nan], rtol=0.3)


def test_a_quantile_past_the_data_has_no_error():
    with pytest.raises(esteq.CovarianceError, match="too few rows lie on one side"):
        _ = esteq.fit(lambda y, q: 0.99 - (y <= q), z[:60], init=0).se


@pytest.mark.parametrize("seed", range(3))
def test_counts_about_a_plane_have_no_errors_but_gross_outliers_do(seed):
    y, X, _ = _regression(seed, 1000, 2)
    rng = np.random.default_rng(seed)
    counts = esteq.fit(_upper, rng.poisson(3.6, 1000) + X[:, 1] / 2, X, init=np.zeros(2))
    assert_allclose(counts.params, [5, 0.5], atol=1e-4)
    with pytest.raises(esteq.CovarianceError, match="psi jumps"):
        _ = counts.se
    spoilt = esteq.fit(_upper, y - 1e7 * (rng.random(1000) < 0.1), X, init=np.zeros(2))
    assert_allclose(spoilt.se, 0.047, rtol=0.35)


def _quartiles(y, t):
    return 0.25 - (y <= t[0]), 0.75 - (y <= t[1])


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_weights_on_an_equation_without_data_leave_the_errors_alone(seed, inside):
    y, w = np.random.default_rng(seed).lognormal(0, 0.8, (2, 400))
    alone = esteq.fit(_quartiles, y, init=[1, 1], weights=w)

    def psi(y, w, t):
        return np.vstack([*_quartiles(y, t), np.ones(400) * (t[1] / t[0] - t[2])]) * (w if inside else 1)

    stack = esteq.fit(psi, y, w, init=[1, 1, 0], weights=None if inside else w)
    assert_allclose(stack.se, [*alone.se, *alone.transform(lambda t: t[1] / t[0]).se], rtol=0.2)


@pytest.mark.parametrize("weighted", [False, True])
def test_an_equation_that_repeats_another_leaves_the_errors_alone(weighted):
    y, w = np.random.default_rng(1).lognormal(0, 0.8, (2, 400))
    fit = functools.partial(esteq.fit, weights=w if weighted else None)
    alone = fit(lambda y, t: (0.5 - (y <= t[0]), y - t[1]), y, init=[0, 0])
    stack = fit(lambda y, t: (0.5 - (y <= t[0]), y - t[1], y - t[0] - t[2]), y, init=[0, 0, 0])
    assert_allclose(stack.to_frame().iloc[2, :2], alone.transform(np.diff).to_frame().iloc[0, :2], rtol=0.15)


def test_a_long_tail_still_bounds_one_quantile():
    y = np.array([0.08, 0.13, 0.42, 0.57, 0.64, 0.79, 0.81, 1.52, 7.7, 27.74])
    assert 0.1 < esteq.fit(lambda y, q: 0.5 - (y <= q), y, init=0).se[0] < 2


@pytest.mark.parametrize("seed", [1, 10])
def test_secants_through_the_same_rows_are_not_taken_for_ties(seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(50), rng.normal(size=(50, 2))])
    y = X[:, 2] + rng.normal(size=50)
    fit = esteq.fit(lambda y, X, b: X * (0.9 - (y < X @ b))[:, None], y, X, init=np.zeros(3))
    assert_allclose(fit.se, esteq.quantile(y, X, tau=0.9).se, rtol=0.7)


@pytest.mark.parametrize("seed", [1, 2, 3, 7])
@pytest.mark.parametrize("stacked", [True, False])
def test_a_threshold_is_found_whichever_way_the_estimates_are_correlated(seed, stacked):
    y = np.random.default_rng(seed).normal(size=120)
    if stacked:
        fit = esteq.fit(lambda y, t: ((y > t[1]) - t[0], y - t[1]), y, init=[0, 0])
    else:
        fit = esteq.fit(lambda y, share: (y > y.mean()) - share, y, init=0)
    # With the mean taken as known, the error would be 1.66 times as large.
    assert fit.se[0] == pytest.approx(np.sqrt((0.25 - 0.5 / np.pi) / 120), rel=0.3)


@pytest.mark.parametrize("seed", range(12))
def test_a_threshold_that_several_parameters_set_is_found_in_a_loss(seed):
    y, z = np.random.default_rng(seed).normal(size=(2, 120))

    def loss(y, z, t):
        return (y - t[0]) ** 2 + (z - t[1]) ** 2 + ((y > t[0] + t[1]) - t[2]) ** 2

    with pytest.raises(esteq.PsiError, match="itself jumps"):
        esteq.minimize(loss, y + seed % 3, z, init=[0, 0, 0.5])


def test_errors_that_settle_only_under_narrower_secants():
    rng = np.random.default_rng(18)
    X = np.c_[np.ones(60), rng.lognormal(size=(60, 2))]
    y = X.sum(axis=1) + X[:, 1] * rng.standard_t(2, size=60)
    at = esteq.quantile(y, X).params
    fit = esteq.sandwich(lambda y, X, b: X * (0.5 - (y < X @ b))[:, None], y, X, at=at)
    assert np.isfinite(fit.se).any()


@pytest.mark.parametrize("order", [(1, 2, 3, 0), (3, 2, 1, 0)])
@pytest.mark.parametrize("seed", range(3))
def test_median_regression_with_its_equations_in_any_order(order, seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(300), rng.normal(size=(300, 3))])
    y = X.sum(axis=1) + rng.standard_t(3, 300)
    exact = -linprog(-y, A_eq=X.T, b_eq=np.zeros(4), bounds=(-0.5, 0.5)).eqlin.marginals
    fit = esteq.fit(lambda y, X, b: X[:, order] * (0.5 - (y <= X @ b))[:, None], y, X, init=np.zeros(4))
    assert (abs(fit.params - exact) < 0.5 * fit.se).all()
    assert_allclose(fit.scores, X[:, order] * (0.5 - (y <= X @ fit.params))[:, None])
