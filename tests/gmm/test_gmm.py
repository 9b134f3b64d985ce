"""The generalised method of moments, against R's gmm, linearmodels and direct minimisation."""

import pickle

import numpy as np
import pytest
from linearmodels.iv import IV2SLS, IVGMM, IVLIML
from numpy.testing import assert_allclose
from oracles import design, reference
from scipy.optimize import least_squares, minimize
from scipy.special import expit

import esteq

RNG = np.random.default_rng(0)
Z = np.column_stack([np.ones(300), RNG.normal(size=(300, 3))])
NOISE = RNG.normal(size=300)
X = np.column_stack([np.ones(300), Z[:, 1:] @ [1, 0.5, 0.5] + NOISE])
Y = X @ [1, 2] + (NOISE + RNG.normal(size=300)) * (1 + abs(Z[:, 1]))
IDS = RNG.integers(40, size=300)
COUNTS = RNG.poisson(3, 300).astype(float)


def iv(y, X, Z, beta):
    return Z * (y - X @ beta)[:, None]


def poisson(y, mean):
    return y - mean, (y - mean) ** 2 - mean, (y == 0) - np.exp(-mean)


def fitted(y=Y, X=X, Z=Z, **options):
    return esteq.gmm(iv, y, X, Z, init=np.zeros(X.shape[1]), **options)


def peer(estimator, **options):
    return estimator(Y, X[:, :1], X[:, 1:], Z[:, 1:], **options)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("steps", [2, "iterated"])
@pytest.mark.parametrize("form", ["arguments", "closure", "transposed"])
def test_matches_r(steps, center, form):
    frame, values = reference(f"gmm_{'twostep' if steps == 2 else steps}_{'un' * (not center)}centred_mroz")
    y, X = frame.lwage.to_numpy(), design(frame, ["educ", "exper", "expersq"])
    Z = design(frame, ["motheduc", "fatheduc", "huseduc", "exper", "expersq"])
    psi = {
        "arguments": (iv, y, X, Z),
        "closure": (lambda beta: iv(y, X, Z, beta),),
        "transposed": (lambda y, X, beta: Z.T * (y - X @ beta), y, X),
    }
    fit = esteq.gmm(*psi[form], init=np.zeros(4), steps=steps, center=center, windmeijer=False)
    assert_allclose(fit.params, values["coef"], rtol=1e-7)
    assert_allclose(fit.se, values["se_sandwich"], rtol=1e-7)
    assert_allclose(fit.with_cov("model").se, values["se_efficient"], rtol=1e-7)
    assert_allclose(np.sqrt(np.diag(np.linalg.inv(fit.bread)) / len(y)), values["se_weight_only"], rtol=1e-7)
    assert_allclose([fit.j_test().statistic, fit.j_test().df], [values["j"], values["j_df"]], rtol=1e-7)
    assert_allclose(len(y) * fit.moments @ fit.weight_matrix @ fit.moments, values["j"], rtol=1e-7)


@pytest.mark.parametrize(
    ("ours", "kind", "theirs"),
    [
        ({}, "robust", {}),
        ({"cluster": IDS, "cov": "CR0"}, "clustered", {"clusters": IDS}),
        ({"cov": esteq.cov.HAC(lags=3)}, "kernel", {"bandwidth": 3}),
    ],
)
def test_weight_matrices_match_linearmodels(ours, kind, theirs):
    fit, other = (
        fitted(**ours, windmeijer=False),
        peer(IVGMM, weight_type=kind, **theirs).fit(cov_type=kind, **theirs),
    )
    assert_allclose([fit.params, fit.se], [other.params, other.std_errors], rtol=1e-7)
    assert_allclose(fit.j_test().pvalue, other.j_stat.pval, rtol=1e-7)


def test_small_sample_corrections_leave_the_weights_alone():
    plain = fitted(cluster=IDS, cov="CR0")
    for fit in (fitted(cluster=IDS), fitted(cluster=IDS, cov="CR3")):
        assert_allclose([*fit.params, fit.j_test().statistic], [*plain.params, plain.j_test().statistic])
        assert (fit.se > plain.se).all()
    assert_allclose(fitted(cov="model").se, fitted().with_cov("model").se)


def test_one_step_is_two_stage_least_squares():
    weights = 1 + np.arange(300) % 4
    fit, other = fitted(steps=1, weights=weights), peer(IV2SLS, weights=weights).fit()
    assert_allclose([fit.params, fit.se], [other.params, other.std_errors], rtol=1e-7)
    sargan = peer(IV2SLS).fit().sargan.stat
    assert_allclose(fitted(steps=1, cov="homoskedastic").j_test().statistic, sargan, rtol=1e-7)
    assert_allclose(fitted(steps=1).j_test().statistic, peer(IVGMM).fit().j_stat.stat, rtol=1e-7)


def test_a_first_weight_of_the_users():
    fit = fitted(steps=1, first_weight=np.eye(4))
    assert_allclose(fit.params, np.linalg.lstsq(Z.T @ X, Z.T @ Y)[0], rtol=1e-8)
    assert_allclose(fit.weight_matrix, np.eye(4), atol=1e-12)
    assert_allclose(fit.scores, iv(Y, X, Z, fit.params) @ Z.T @ X / 300, atol=1e-7)


def test_continuous_updating_with_constant_variance_is_liml():
    fit = fitted(steps="cue", weighting="homoskedastic")
    assert_allclose(fit.params, peer(IVLIML).fit().params, rtol=1e-7)


def test_nonlinear_moments():
    def moments(mean):
        return np.column_stack(poisson(COUNTS, mean))

    def objective(mean, at):
        total = moments(mean).sum(axis=0)
        return total @ np.linalg.solve(moments(at).T @ moments(at), total)

    def least(f):
        return minimize(
            lambda x: f(x[0]), [3.0], method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-14}
        )

    cue, iterated = (esteq.gmm(poisson, COUNTS, init=1, steps=steps) for steps in ("cue", "iterated"))
    best = least(lambda mean: objective(mean, mean))
    assert_allclose([*cue.params, cue.j_test().statistic], [*best.x, best.fun], rtol=1e-7)
    assert_allclose(iterated.params, least(lambda mean: objective(mean, iterated.params[0])).x, rtol=1e-7)
    mean = cue.params[0]
    slope, rows = np.array([-1, -2 * (COUNTS.mean() - mean) - 1, np.exp(-mean)]), moments(mean)
    assert_allclose(cue.se, (300**2 * slope @ np.linalg.solve(rows.T @ rows, slope)) ** -0.5, rtol=1e-7)


@pytest.mark.parametrize("steps", [1, 2, 3, "iterated", "cue"])
def test_units_and_the_start_do_not_matter(steps):
    first, second = fitted(steps=steps), fitted(X=X * [1, 1e-5], Z=Z * [1, 1e3, 1e-7, 1], steps=steps)
    assert_allclose([first.params, first.se], np.array([second.params, second.se]) * [1, 1e-5], rtol=1e-7)
    first = esteq.gmm(poisson, COUNTS, init=1, steps=steps)
    second = esteq.gmm(
        lambda y, m: np.column_stack(poisson(y, m)) * [1, 1e6, 1e-3], COUNTS, init=6, steps=steps
    )
    assert_allclose([first.params, first.se], [second.params, second.se], rtol=1e-7)


@pytest.mark.parametrize("steps", [2, "iterated", "cue"])
def test_nearly_collinear_instruments(steps):
    plain, shifted = fitted(steps=steps), fitted(Z=Z + np.array([0, 1e4, 0, 0]), steps=steps)
    assert_allclose([shifted.params, shifted.se], [plain.params, plain.se], rtol=1e-6)


@pytest.mark.parametrize("steps", [2, "cue"])
def test_freq_and_refits_equal_repeated_rows(steps):
    freq = np.arange(300) % 3
    rows = np.repeat(np.arange(300), freq)
    counted, repeated = fitted(freq=freq, steps=steps), fitted(Y[rows], X[rows], Z[rows], steps=steps)
    assert_allclose([counted.params, counted.se], [repeated.params, repeated.se], rtol=1e-7)
    assert_allclose(counted.j_test().statistic, repeated.j_test().statistic, rtol=1e-7)
    stored = pickle.loads(pickle.dumps(fitted(steps=steps)))
    assert_allclose(stored._root.refit(freq.astype(float)), repeated.params, rtol=1e-7)
    assert_allclose(stored.j_test().statistic, fitted(steps=steps).j_test().statistic)


@pytest.mark.parametrize("steps", [2, "iterated"])
def test_a_fixed_parameter(steps):
    fit, smaller = fitted(fixed={0: 1.0}, steps=steps), fitted(Y - 1, X[:, 1:], steps=steps)
    assert_allclose([fit.params, fit.se], [[1, *smaller.params], [0, *smaller.se]], rtol=1e-7)
    assert_allclose([fit.j_test().statistic, fit.j_test().df], [smaller.j_test().statistic, 3], rtol=1e-7)
    assert_allclose(fit.bread[1:, 1:], smaller.bread, rtol=1e-7)
    combined = esteq.fit(iv, Y, X, Z @ fit.weight_matrix @ Z.T @ X, init=fit.params, fixed=[0])
    assert_allclose(fit.score_test().statistic, combined.score_test().statistic, rtol=1e-6)


def test_nonlinear_instruments_start_from_two_stage_least_squares():
    y = np.exp(X @ [0.5, 0.2]) + NOISE
    fit = esteq.gmm(lambda y, X, Z, b: Z * (y - np.exp(X @ b))[:, None], y, X, Z, init=[0, 0], steps=1)
    axes = np.linalg.qr(Z)[0]
    best = least_squares(
        lambda b: axes.T @ (y - np.exp(X @ b)), [0, 0], "cs", ftol=1e-15, xtol=1e-15, gtol=1e-15
    )
    assert_allclose(fit.params, best.x, rtol=1e-7)


def test_as_many_moments_as_parameters():
    fit, plain = fitted(Z=Z[:, :2]), esteq.fit(iv, Y, X, Z[:, :2], init=[0, 0])
    assert_allclose([fit.params, fit.se], [plain.params, plain.se], rtol=1e-7)
    assert "Hansen" not in repr(fit) and "Hansen's J" in repr(fitted())
    with pytest.raises(esteq.CovarianceError, match="nothing to test"):
        fit.j_test()


def test_the_other_methods_of_a_fit():
    fit = fitted()
    inverse = np.linalg.inv(fit.bread)
    assert_allclose(inverse @ fit.meat @ inverse.T / 300, fit.cov, rtol=1e-8)
    combined = esteq.fit(iv, Y, X, Z @ fit.weight_matrix @ Z.T @ X, init=[0, 0])
    assert_allclose(fit.score_test(1, 1.9).statistic, combined.score_test(1, 1.9).statistic, rtol=1e-6)
    assert fit.compare().labels == ("model", "HC0", "HC3")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": 0}, "steps must be"),
        ({"steps": "iterate"}, "Did you mean 'iterated'"),
        ({"step": 2}, "Did you mean 'steps'"),
        ({"first_weight": np.eye(3)}, "4 × 4"),
        ({"first_weight": np.ones((4, 4))}, "positive definite"),
        ({"weighting": "HC3"}, "no covariance of the moments"),
        ({"cluster": IDS % 3}, "clusters, than moments"),
        ({"Z": Z[:, [0, 1, 2, 2]]}, "equations 2 and 3"),
        ({"X": X[:, [0, 1, 1]]}, r"'beta\[1\]' and 'beta\[2\]'"),
        ({"Z": Z[:, :1]}, "parameters"),
        ({"y": np.where(IDS == 0, np.nan, Y)}, "NaN"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(esteq.EsteqError, match=words):
        fitted(**options)


def test_fit_points_to_gmm():
    with pytest.raises(esteq.EsteqError, match="gmm"):
        esteq.fit(iv, Y, X, Z, init=[0, 0])


def test_a_restriction_without_data_is_refused():
    with pytest.raises(esteq.PsiError, match="substitute"):
        esteq.gmm(lambda y, X, Z, b: (iv(y, X, Z, b), b[1] - 2 * b[0]), Y, X, Z, init=[0, 0])


def test_moments_that_jump_are_refused():
    with pytest.raises(esteq.EsteqError, match="jump"):
        esteq.gmm(lambda y, m: (y - m, (y < m) - 0.5), NOISE, init=0)


@pytest.mark.parametrize("steps", [1, 2, "iterated", "cue"])
@pytest.mark.parametrize("units", [1, 1e9])
@pytest.mark.parametrize("options", [{}, {"cluster": IDS, "weights": 1 + IDS % 3}])
def test_an_equation_without_data_is_the_delta_method(steps, units, options):
    def psi(y, X, Z, t):
        return units * np.exp(t["b"][1]) - t["ratio"], iv(y, X, Z, t["b"])

    fit = esteq.gmm(psi, Y, X, Z, init={"b": [0, 0], "ratio": 1}, steps=steps, **options)
    plain = fitted(steps=steps, **options)
    assert_allclose(fit.j_test().statistic, plain.j_test().statistic, rtol=1e-6)
    assert fit.j_test().df == 2
    for cov in ["HC0"] if steps == 1 else ["HC0", "model"]:
        truth = plain.with_cov(cov).transform(lambda b: (b[0], b[1], units * np.exp(b[1])))
        assert_allclose([fit.params, fit.with_cov(cov).se], [truth.params, truth.se], rtol=1e-6)


@pytest.mark.parametrize("steps", [1, 2, "iterated", "cue"])
def test_bounds_pick_a_minimum_and_refuse_one_on_the_edge(steps):
    def psi(y, root):
        return poisson(y, root**2)

    free = esteq.gmm(psi, COUNTS, init=1, steps=steps)
    bounded = esteq.gmm(psi, COUNTS, init=-0.1, steps=steps, bounds=[(None, -0.1)])
    assert_allclose([-bounded.params, bounded.se], [free.params, free.se], rtol=1e-6)
    assert_allclose(fitted(steps=steps, bounds={1: (0, 9)}).params, fitted(steps=steps).params, rtol=1e-6)
    with pytest.raises(esteq.ConvergenceError, match="on its bound"):
        esteq.gmm(psi, COUNTS, init=1, steps=steps, bounds=[(0, 1.5)])
    with pytest.raises(esteq.ConvergenceError, match="on its bound"):
        fitted(steps=steps, bounds={1: (0, 1)})


def test_a_step_outside_the_domain_is_taken_back():
    """SciPy's least_squares shrinks its region at a residual that is not finite, but does not say so."""
    u = np.random.default_rng(0).lognormal(size=(200, 2))
    far, near = (esteq.gmm(lambda u, b: np.log(u) - np.log(b), u, init=start) for start in (500.0, 1.0))
    assert_allclose([far.params, far.se], [near.params, near.se], rtol=1e-6)


def test_one_iteration_is_an_error():
    with pytest.raises(esteq.ConvergenceError, match="max_iter"):
        esteq.gmm(poisson, COUNTS, init=20, max_iter=1)


def test_the_moments_of_a_quantile_are_told_that_they_jump():
    with pytest.raises(esteq.PsiError, match="psi jumps"):
        esteq.gmm(lambda y, X, Z, b: Z * (0.5 - (y <= X @ b))[:, None], Y, X, Z, init=[1, 2])


@pytest.mark.parametrize("init", [[0], [0, 0]])
def test_minimum_distance_is_told_that_it_needs_rows(init):
    with pytest.raises(esteq.EsteqError, match="minimum distance"):
        esteq.gmm(lambda t: np.array([1, 2.1, 2.9]) - t[-1] * np.arange(3), init=init, first_weight=np.eye(3))


def test_a_start_at_which_the_jacobian_is_singular():
    fit = esteq.gmm(lambda y, X, Z, b: Z * (y - b[0] * (1 + b[1] * X[:, 1]))[:, None], Y, X, Z, init=[0, 0])
    plain = fitted().transform(lambda b: (b[0], b[1] / b[0]))
    assert_allclose(fit.params, plain.params, rtol=1e-7)


@pytest.mark.parametrize("steps", [1, 2, "iterated", "cue"])
@pytest.mark.parametrize(
    "mean", [lambda eta: eta, lambda eta: eta + np.tanh(eta) / 5], ids=["linear", "curved"]
)
def test_a_full_set_of_dummies_may_be_nuisances(steps, mean):
    def psi(y, X, Z, beta):
        return Z * (y - mean(X @ beta))[:, None]

    dummies = np.eye(3)[IDS % 3]
    full, less = (np.c_[X, dummies], np.c_[Z, dummies]), (np.c_[X, dummies[:, 1:]], np.c_[Z, dummies[:, 1:]])
    fit = esteq.gmm(psi, Y, *full, init=np.zeros(5), steps=steps, nuisance=[0, 2, 3, 4])
    plain = esteq.gmm(psi, Y, *less, init=np.zeros(4), steps=steps)
    assert_allclose([fit.params[1], fit.se[1]], [plain.params[1], plain.se[1]], rtol=1e-6)
    assert_allclose([fit.j_test().statistic, fit.j_test().df], [plain.j_test().statistic, 2], rtol=1e-6)
    assert np.isnan(fit.params[[0, 2, 3, 4]]).all() and "redundant" in str(fit)
    assert_allclose(pickle.loads(pickle.dumps(fit)).with_cov("HC0").se, fit.se, rtol=1e-6)
    with pytest.raises(esteq.IdentificationError, match="nuisance="):
        esteq.gmm(psi, Y, *full, init=np.zeros(5), steps=steps, nuisance=[2, 3, 4])


@pytest.mark.parametrize("init", [[0.05, 1], [1, 1], [0.01, 2]])
def test_no_step_crosses_a_pole(init):
    t = 100 * np.random.default_rng(0).weibull(1.2, 200)

    def score(t, b):
        return 1 / b[0] - t ** b[1], 1 / b[1] + np.log(t) - b[0] * t ** b[1] * np.log(t)

    assert_allclose(
        esteq.gmm(score, t, init=init).params, esteq.fit(score, t, init=[0.004, 1.2]).params, rtol=1e-6
    )


def test_steps_that_overshoot_a_minimum_still_end_there():
    rng = np.random.default_rng(3)
    X = np.c_[np.ones(1000), rng.normal(size=(1000, 3))]
    a = rng.random(1000) < expit(X @ [0, -1, 0.5, -0.25])

    def balance(b):
        p = expit(X @ b)
        return np.c_[X * (a - p)[:, None], X * ((a - p) / p / (1 - p))[:, None]]

    start = np.array([0.058, -0.2, 0.06, 0.045])
    weight = np.linalg.inv(balance(start).T @ balance(start))
    found = esteq.gmm(balance, init=start, steps=1, first_weight=weight).params
    whiten = np.linalg.cholesky(weight).T
    expected = least_squares(lambda b: whiten @ balance(b).sum(axis=0), start, xtol=1e-14, ftol=1e-14)
    assert_allclose(found, expected.x, atol=1e-5)
