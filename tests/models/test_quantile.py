"""Quantile regression against R's rq and a general linear-programming solver."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import reference
from scipy import sparse
from scipy.optimize import linprog
from scipy.stats import norm

import esteq
from esteq.models.regression.linear_program import _solve, check_loss, minimise


@pytest.mark.parametrize("percent", [25, 50, 90])
def test_matches_r(percent):
    frame, r = reference(f"quantile_engel_{percent}")
    fit = esteq.quantile("foodexp ~ income", frame, tau=r["tau"])
    assert_allclose([*fit.params, fit.loss], [*r["coef"], r["objective"]], 1e-10)
    for se in fit.se, fit.with_cov("model").se:
        assert (se > 0.75 * np.array(r["se_low"])).all() and (se < 1.25 * np.array(r["se_high"])).all()


def _problem(seed, n):
    """Continuous or tied data, with heavy tails, a rare category and uneven weights."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 2)) * [1, 1e4], np.arange(n) < 3])
    X = np.round(X) if seed % 2 else X
    y = X[:, 1] + rng.standard_cauchy(n)
    weights = rng.exponential(size=n) if seed % 3 == 0 else np.ones(n)
    return np.round(y) if seed % 4 == 1 else y, X, rng.choice([0.01, 0.25, 0.5, 0.9]), weights


@pytest.mark.parametrize("seed", range(24))
def test_the_loss_is_the_least_there_is(seed):
    y, X, tau, w = _problem(seed, 20 + 7 * seed)
    least = -linprog(-y, A_eq=X.T, b_eq=np.zeros(4), bounds=np.outer(w, [tau - 1, tau])).fun
    for design in X, sparse.csr_array(X):
        assert_allclose(w @ check_loss(y - X @ minimise(y, design, tau, w), tau), least, 1e-10)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("width", [3, 4])
def test_screening_rows_changes_nothing(seed, width):
    y, X, tau, _ = _problem(seed, 12_000)
    X = X[:, :width]
    screened, whole = (check_loss(y - X @ solve(y, X, tau), tau).sum() for solve in (minimise, _solve))
    assert_allclose(screened, whole, 1e-12)


def test_the_search_does_not_cycle():
    rng = np.random.default_rng(0)
    for n, p in [(50, 2)] * 80 + [(100, 4)] * 80 + [(200, 10)] * 80:
        X = np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])
        y = X.sum(axis=1) + rng.normal(size=n)
        assert (abs(y - X @ minimise(y, X, 0.5)) < 1e-12).sum() == p


def test_the_median_of_an_even_sample_is_a_minimiser():
    y = np.random.default_rng(0).normal(size=200)
    low, high = np.sort(y)[99:101]
    assert low <= esteq.quantile(y, np.ones(200)).params[0] <= high


def test_errors_are_near_the_asymptotic_ones():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(20_000), rng.normal(size=(20_000, 2))])
    fit = esteq.quantile(X @ [1, 2, 3] + rng.normal(size=20_000), X)
    assert_allclose(fit.se, np.sqrt(np.pi / 2 / 20_000), 0.12)


def test_the_bootstrap_refits_exactly_after_a_pickle():
    frame, r = reference("quantile_engel_50")
    fit = pickle.loads(pickle.dumps(esteq.quantile("foodexp ~ income", frame)))
    assert_allclose(fit.with_cov(esteq.cov.Bootstrap(200, seed=0)).se, r["se_boot"], 0.25)


def test_a_discrete_outcome_keeps_its_estimate_and_gets_no_errors():
    fit = esteq.quantile("y ~ 1", {"y": np.random.default_rng(0).poisson(3, 500)})
    assert_allclose(fit.params, 3)
    with pytest.raises(esteq.CovarianceError):
        _ = fit.se


def test_bad_input_names_its_cause():
    frame, _ = reference("quantile_engel_50")
    with pytest.raises(esteq.InputError, match="tau must be"):
        esteq.quantile("foodexp ~ income", frame, tau=50)
    with pytest.raises(esteq.IdentificationError, match=r"I\(2 \* income\)"):
        esteq.quantile("foodexp ~ income + I(2 * income)", frame)
    with pytest.raises(esteq.InputError, match=r"'income' must be finite.*row 0"):
        esteq.quantile(frame.foodexp, frame[["income"]].shift())


@pytest.mark.parametrize("seed", [3, 4, 7, 11])
def test_rounding_in_the_rows_on_the_plane_does_not_move_the_errors(seed):
    rng = np.random.default_rng(seed)
    y, X, freq = rng.normal(size=120), np.vander(rng.normal(size=120), 2), rng.integers(1, 4, 120)
    counted = esteq.quantile(y, X, tau=0.4, freq=freq)
    repeated = esteq.quantile(y.repeat(freq)[::-1], X.repeat(freq, axis=0)[::-1], tau=0.4)
    assert_allclose(counted.se, repeated.se, rtol=1e-6)


@pytest.mark.parametrize(("size", "tau"), [(6, 0.5), (25, 0.1)])
def test_intervals_for_a_small_group_with_its_own_scale_cover(size, tau):
    rng, inside = np.random.default_rng(0), np.arange(100) < size
    X = np.column_stack([np.ones(100), inside])
    errors = (rng.normal(size=(100, 100)) - norm.ppf(tau)) * np.where(inside, 3, 1)
    fits = [esteq.quantile(y, X, tau=tau) for y in errors]
    effect, se = np.array([(fit.params[1], fit.se[1]) for fit in fits]).T
    shown = np.isfinite(se)
    assert shown.mean() > 0.8 and (abs(effect) < 1.96 * se)[shown].mean() > 0.89
    asymptotic = np.sqrt(tau * (1 - tau) * (9 / size + 1 / (100 - size))) / norm.pdf(norm.ppf(tau))
    assert_allclose(np.median(se[shown]), asymptotic, rtol=0.2)


@pytest.mark.parametrize("sizes", [[60, 60, 1], [60, 2, 60, *[1] * 8], [1, 60, 60]])
def test_tiny_categories_lose_their_own_errors_only(sizes):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    frame = {"g": g, "x": rng.normal(size=len(g)), "y": rng.normal(size=len(g))}
    fit, large = esteq.quantile("y ~ C(g) + x", frame), np.array(sizes) > 2
    assert np.isfinite(fit.se).tolist() == [*(large & large[0]), True]
    assert "too few rows" in str(fit)
    levels = fit.predict({"g": np.flatnonzero(large), "x": [0, 0]})
    assert_allclose(levels.se, np.sqrt(np.pi / 2 / 60), rtol=0.4)


def test_the_upper_tail_mirrors_the_lower():
    frame, _ = reference("quantile_engel_50")
    upper = esteq.quantile("foodexp ~ income", frame, tau=0.9)
    assert_allclose(esteq.quantile("I(-foodexp) ~ income", frame, tau=0.1).se, upper.se, rtol=1e-6)


def test_a_design_in_raw_years_has_the_errors_of_a_centred_one():
    rng = np.random.default_rng(0)
    frame = {"year": rng.uniform(1990, 2020, 400), "y": rng.normal(size=400)}
    raw, centred = (esteq.quantile(f"y ~ year + I((year - {c})**2)", frame) for c in (0, 2005))
    assert_allclose(raw.se[2], centred.se[2], rtol=1e-3)


def test_counts_about_a_line_get_no_errors():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    for y in rng.poisson(3, 300) + x / 2, x > 0.5, np.round(3 * rng.normal(size=300)):
        fit = esteq.quantile("y ~ x" if y.dtype == float else "y ~ 1", {"y": y, "x": x})
        with pytest.raises(esteq.CovarianceError, match="jump together"):
            _ = fit.se
    assert not fit.params.any()


def test_many_groups_whose_medians_are_not_unique():
    rng, n = np.random.default_rng(0), 4000
    groups = sparse.csr_array((np.ones(n), (np.arange(n), rng.integers(150, size=n))))
    X, y = sparse.hstack([np.ones((n, 1)), groups[:, 1:], rng.normal(size=(n, 2))], "csr"), rng.normal(size=n)
    least = -linprog(-y, A_eq=X.T, b_eq=np.zeros(X.shape[1]), bounds=(-0.5, 0.5)).fun
    assert_allclose(check_loss(y - X @ minimise(y, X, 0.5), 0.5).sum(), least, 1e-10)
