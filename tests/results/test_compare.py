"""The cross-check of model-based and sandwich errors."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracles import reference, regressors
from scipy.special import expit
from statsmodels.stats.diagnostic import het_white

import esteq

RNG = np.random.default_rng(0)
X = np.column_stack([np.ones(400), RNG.normal(size=400), RNG.random(400) < 0.3])
EVEN = X @ [1, 2, 3] + RNG.normal(size=400)
FANNED = X @ [1, 2, 3] + RNG.normal(size=400) * (0.3 + abs(X[:, 1]))
COUNTS = RNG.poisson(np.exp(X @ [0.5, 0.5, 0.3]))
SPREAD = RNG.poisson(np.exp(X @ [0.5, 0.5, 0.3]) * RNG.gamma(2, 0.5, 400))


def ols(y, X, beta):
    return X * (y - X @ beta)[:, None]


def poisson(y, X, beta):
    return X * (y - np.exp(X @ beta))[:, None]


def fitted(psi, y, X=X, **options):
    return esteq.fit(psi, y, X, init=np.zeros(X.shape[1]), **options)


def test_the_default_picks_what_applies():
    compared, theirs = fitted(ols, FANNED).compare(), sm.OLS(FANNED, X).fit()
    assert compared.labels == ("homoskedastic", "HC0", "HC3")
    assert_allclose(compared.se.T, [theirs.bse, theirs.HC0_se, theirs.HC3_se], rtol=1e-7)
    assert_allclose(compared.to_frame()["HC3 / homoskedastic"], theirs.HC3_se / theirs.bse, rtol=1e-7)
    assert_allclose(compared.rav, (theirs.HC0_se / theirs.bse) ** 2 * 400 / 397, rtol=1e-7)
    assert_allclose(pickle.loads(pickle.dumps(compared)).rav_pvalues, compared.rav_pvalues)
    assert esteq.ols(FANNED, X).compare().labels == ("model", "HC0", "HC3")


def test_information_is_never_picked_for_the_user():
    compared = fitted(poisson, COUNTS).compare()
    assert compared.labels == ("HC0", "HC3") and "add 'information'" in repr(compared)
    with pytest.raises(esteq.CovarianceError, match="model-based"):
        _ = compared.white


def test_dependent_rows_are_compared_and_not_tested():
    compared = fitted(ols, EVEN, cluster=np.arange(400) // 8).compare()
    assert compared.labels == ("homoskedastic", "HC0", "CR1") and "independent rows" in repr(compared)


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
def test_white_matches_r_and_statsmodels():
    frame, values = reference("ols_mtcars")
    white = fitted(ols, frame.mpg, regressors("ols_mtcars")).compare().white
    assert_allclose([white.statistic, white.df, white.pvalue], list(values["white"].values()), rtol=1e-7)
    for fit in (fitted(ols, FANNED), esteq.ols(FANNED, X)):
        white = fit.compare().white
        assert white.df == 4  # the dummy is its own square
        assert_allclose(
            [white.statistic, white.pvalue], het_white(sm.OLS(FANNED, X).fit().resid, X)[:2], rtol=1e-6
        )


@pytest.mark.parametrize("n", [60, 400])
def test_rav_matches_a_plain_permutation_test(n):
    theirs = sm.OLS(EVEN[:n], X[:n]).fit()
    squares = theirs.resid**2 / (1 - theirs.get_influence().hat_matrix_diag)
    loads = np.linalg.pinv(X[:n]).T ** 2
    shuffled = np.random.default_rng(1).permuted(np.tile(squares, (20_000, 1)), axis=1) @ loads
    above = (shuffled >= squares @ loads).mean(axis=0)
    assert_allclose(
        fitted(ols, EVEN[:n], X[:n]).compare().rav_pvalues, 2 * np.minimum(above, 1 - above), atol=0.05
    )


@pytest.mark.parametrize("n", [60, 400])
def test_white_matches_a_plain_permutation_test(n):
    y = np.random.default_rng(4).standard_t(4, n)
    squares = sm.OLS(y, X[:n]).fit().resid ** 2
    axes = np.linalg.qr(np.column_stack([X[:n], X[:n, 1:] * X[:n, [1]]]))[0][:, 1:]
    shuffled = np.random.default_rng(1).permuted(np.tile(squares, (20_000, 1)), axis=1) @ axes
    expected = np.mean((shuffled**2).sum(axis=1) >= ((squares @ axes) ** 2).sum())
    assert fitted(ols, y, X[:n]).compare().white.permutation_pvalue == pytest.approx(expected, abs=0.04)


def test_wrong_models_are_found_and_right_ones_are_not():
    for psi, model, right, wrong in [
        (ols, "homoskedastic", EVEN, FANNED),
        (poisson, "information", COUNTS, SPREAD),
    ]:
        right, wrong = (fitted(psi, y).compare(model, "HC0") for y in (right, wrong))
        assert min(right.white.pvalue, *right.rav_pvalues) > 0.01
        assert max(wrong.white.pvalue, wrong.rav_pvalues[1]) < 0.05
    assert_allclose(wrong.rav, wrong.ratio[:, 1] ** 2)


def test_with_one_parameter_the_information_test_is_that_of_dispersion():
    compared = fitted(poisson, SPREAD, X[:, :1]).compare("information", "HC0")
    excess, ratio = (SPREAD - SPREAD.mean()) ** 2 - SPREAD, SPREAD.var() / SPREAD.mean()
    z = ratio * np.log(ratio) / (excess.std() / 20 / SPREAD.mean())
    assert compared.white.df == pytest.approx(1)
    assert_allclose(compared.white.statistic, z**2, rtol=1e-4)


@pytest.mark.parametrize(
    ("psi", "y", "model"), [(ols, EVEN, "homoskedastic"), (poisson, COUNTS, "information")]
)
def test_the_tests_are_free_of_units_order_and_the_form_of_repeats(psi, y, model):
    freq = np.arange(400) % 3
    rows = np.random.default_rng(2).permutation(np.repeat(np.arange(400), freq))
    first = fitted(psi, y, freq=freq).compare(model, "HC0")
    second = fitted(psi, y[rows], X[rows] * [1, 1e4, 1e-3]).compare(model, "HC0")
    assert_allclose([*first.rav, first.white.pvalue], [*second.rav, second.white.pvalue], rtol=1e-4)
    assert_allclose(first.rav_pvalues, second.rav_pvalues, rtol=1e-3)


def test_a_dispersion_is_allowed_for():
    y = np.random.default_rng(3).gamma(5, np.exp(X @ [3, 0.5, 0.3]) / 5)
    compared = esteq.glm(y, X, family="gamma", link="log").compare()
    assert min(compared.white.pvalue, *compared.rav_pvalues) > 0.01
    y = np.random.default_rng(3).gamma(shape := np.where(X[:, 2], 1, 20), np.exp(X @ [3, 0.5, 0.3]) / shape)
    assert esteq.glm(y, X, family="gamma", link="log").compare().white.pvalue < 0.01


def test_nonlinear_least_squares_is_tested():
    mean, noise = 2 * np.exp(0.3 * X[:, 1]), EVEN - X @ [1, 2, 3]
    right, wrong = (
        esteq.nls(lambda x, b: b[0] * np.exp(b[1] * x), y, X[:, 1], init=[1, 0]).compare().white.pvalue
        for y in (mean + noise, mean + noise * mean)
    )
    assert wrong < 0.01 < right


def test_variances_that_cannot_differ_are_not_tested():
    saturated = fitted(lambda y, X, b: X * (y - expit(X @ b))[:, None], 1.0 * (EVEN > 2), X[:, ::2])
    assert "whatever the data" in repr(saturated.compare("information", "HC0"))
    assert np.isnan(fitted(ols, EVEN, X[:, :1]).compare().rav_pvalues).all()


def test_errors_from_elsewhere():
    frame = pd.DataFrame(X, columns=["const", "x", "d"])
    fit = fitted(ols, EVEN, names=["Intercept", "x", "d"])
    theirs = sm.OLS(EVEN, frame[["d", "const", "x"]]).fit(cov_type="HC0")
    compared = fit.compare(
        "HC0",
        theirs,
        fit,
        series=theirs.bse,
        matrix=theirs.cov_params(),
        plain=list(fit.se),
        by_name={**theirs.bse},
    )
    assert compared.labels == ("HC0", "statsmodels", "HC0 (2)", "series", "matrix", "plain", "by_name")
    assert_allclose(compared.ratio, 1, rtol=1e-7)
    assert "other estimates" not in repr(compared)
    assert fit.compare(theirs).labels == ("homoskedastic", "HC0", "HC3", "statsmodels")
    assert "other estimates" in repr(fit.compare(sm.OLS(EVEN, X[:, ::-1]).fit()))
    assert "<i>" not in fit.compare(**{"<i>": fit.se})._repr_html_()


@pytest.mark.parametrize(
    ("column", "words"),
    [
        ("HC33", "Did you mean 'HC3'"),
        ([1, 2], "3 standard errors"),
        (-np.ones(3), "negative"),
        (None, "NoneType"),
    ],
)
def test_bad_columns(column, words):
    with pytest.raises(esteq.InputError, match=words):
        fitted(ols, EVEN).compare("HC0", column)
