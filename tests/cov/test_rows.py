"""Independent rows: weights, leverage, and the model-based covariances."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit

import esteq
from esteq import CovarianceError, InputError

Y = np.array([1.0, 2, 4, 7])
rng = np.random.default_rng(3)
x, z, noise = rng.normal(size=(3, 40))
w, y = rng.uniform(0.5, 2, 40), 1 + x + noise
X = np.column_stack([np.ones(40), x, z])


def mean(y, b):
    return y - b


def ols(y, X, b):
    return X * (y - X @ b)[:, None]


def logistic(y, X, b):
    return X * (y - expit(X @ b))[:, None]


def unrecorded(psi):
    return lambda y, X, b: psi(y, X, np.array([float(value) for value in b]))


def fit(psi, y=y, X=X, **options):
    return esteq.fit(psi, y, X, init=np.zeros(X.shape[1]), **options)


def test_counts_are_not_weights():
    assert esteq.fit(mean, Y, init=0, freq=[3, 1, 2, 4]).se == pytest.approx(0.8179, abs=1e-4)
    assert esteq.fit(mean, Y, init=0, weights=[3, 1, 2, 4]).se == pytest.approx(1.5017, abs=1e-4)
    with pytest.raises(InputError, match="weights="):
        esteq.fit(mean, Y, init=0, freq=[0.1] * 4)


@pytest.mark.parametrize("cov", ["HC0", "HC1", "HC2", "HC3", "HC4", "HC4m", "HC5", "homoskedastic"])
def test_zero_weights_and_the_scale_of_weights(cov):
    padded = esteq.fit(mean, [*Y, 90, np.nan], init=0, weights=[1, 1, 1, 1, 0, 0], cov=cov)
    assert_allclose(padded.se, esteq.fit(mean, Y, init=0, cov=cov).se)
    assert_allclose(fit(ols, weights=10 * w, cov=cov).se, fit(ols, weights=w, cov=cov).se)


def test_everything_follows_the_option():
    plain = fit(logistic, y > 1)
    corrected = plain.with_cov("HC3")
    assert (corrected.se > 1.02 * plain.se).all() and (corrected.pvalues > plain.pvalues).all()
    assert (np.diff(corrected.conf_int()) > np.diff(plain.conf_int())).all()
    assert corrected.wald().statistic < plain.wald().statistic and "HC3" in str(corrected)
    with pytest.raises(InputError, match="Did you mean 'homoskedastic'"):
        plain.with_cov("homoscedastic")


@pytest.mark.parametrize("psi", [ols, unrecorded(ols)])
@pytest.mark.parametrize("cov", ["HC2", "HC3", "HC5"])
def test_leverage_one_names_the_row(psi, cov):
    result = fit(psi, Y, np.column_stack([np.ones(4), [0, 0, 0, 1]]), cov=cov)
    assert result.se[0] > 0 and np.isnan(result.se[1]) and "exact in row 3" in " ".join(str(result).split())


def test_leverage_above_one():
    def ratio(y, x, b):
        return y - b * x

    for options in ({"cov": "HC3"}, {"cov": "CR2", "cluster": [1, 1, 2, 3]}):
        with pytest.raises(CovarianceError, match=r"(row|cluster) 3 has 2,"):
            esteq.fit(ratio, Y, np.array([-1.0, -1, 0, 4]), init=0, **options)


@pytest.mark.parametrize(
    "cov", ["HC2", "information", esteq.cov.Jackknife(), esteq.cov.Cluster(x > 0, kind="CR2")]
)
def test_a_psi_that_jumps_has_no_leverage(cov):
    sample = np.random.default_rng(0).normal(size=40)
    with pytest.raises(CovarianceError, match="jumps"):
        esteq.fit(lambda y, b: 0.5 - (y <= b), sample, init=0, cov=cov)


def test_sign_is_kept():
    cov = esteq.fit(lambda y, b: (y - b[0], -y - b[1]), Y, init=[0, 0], cov="HC3").cov
    assert cov[0, 1] == pytest.approx(-cov[0, 0])


WRITINGS = [
    ols,
    unrecorded(ols),
    lambda y, X, b: -2 / 40 * X * (y - X @ b)[:, None],
    lambda y, X, b: X.T * (y - np.dot(X, b)),
    lambda y, X, b: X * y[:, None] - X * (X @ b)[:, None],
    lambda y, X, b: [
        X[:, j] * (y - sum(X[:, i] * b[i] for i in range(X.shape[1]))) for j in range(X.shape[1])
    ],
]


@pytest.mark.parametrize("psi", WRITINGS)
@pytest.mark.parametrize(
    "design", [X, X[:, 1:], np.eye(3)[np.arange(40) % 3]], ids=["intercept", "none", "dummies"]
)
def test_homoskedastic_however_least_squares_is_written(psi, design):
    result, truth = fit(psi, y, design, weights=w, cov="homoskedastic"), sm.WLS(y, design, w).fit()
    assert_allclose([result.se, result.pvalues], [truth.bse, truth.pvalues], rtol=1e-7)
    assert "precisions" in str(result)


@pytest.mark.parametrize(
    "psi",
    [
        lambda y, X, b: X * np.nan_to_num(y - X @ b)[:, None],
        lambda y, X, b: X * np.where(np.isnan(y), 0, y - X @ b)[:, None],
        lambda y, X, b: X * (~np.isnan(y) * (np.nan_to_num(y) - X @ b))[:, None],
    ],
)
def test_homoskedastic_leaves_out_masked_rows(psi):
    result, truth = (
        fit(psi, np.where(z > -1, y, np.nan), cov="homoskedastic"),
        sm.OLS(y[z > -1], X[z > -1]).fit(),
    )
    assert_allclose([result.se, result.pvalues], [truth.bse, truth.pvalues], rtol=1e-7)


def test_homoskedastic_through_the_origin():
    for column in (x, np.where(x > 0, x, 0)):
        result = esteq.fit(lambda y, x, b: x * (y - x * b), y, column, init=0, cov="homoskedastic")
        assert_allclose(result.se, sm.OLS(y, column).fit().bse)


@pytest.mark.parametrize(
    ("psi", "reason"),
    [
        (lambda y, X, b: X * (abs(y) - np.exp(X @ b))[:, None], "not linear"),
        (unrecorded(lambda y, X, b: X * (abs(y) - np.exp(X @ b))[:, None]), "not linear"),
        (lambda y, X, b: X * np.clip(y - X @ b, -50, 50)[:, None], "not linear"),
        (lambda y, X, b: ols(y, X, b) - b / 10, "one residual"),
        (lambda y, X, b: X - b, "one residual"),
        (lambda y, X, b: X * (w * (y - X @ b))[:, None], "weights="),
    ],
)
def test_homoskedastic_is_refused_with_the_reason(psi, reason):
    with pytest.raises(CovarianceError, match=reason):
        fit(psi, cov="homoskedastic")


def test_information():
    truth = sm.Logit(y > 1, X).fit(disp=0).bse
    for psi in (logistic, lambda y, X, b: -logistic(y, X, b)):
        result = fit(psi, y > 1, cov="information")
        assert_allclose(result.se, truth, rtol=1e-7)
    assert "your word" in str(result)
    with pytest.raises(CovarianceError, match="not definite"):
        esteq.fit(lambda y, b: (y - b[0], b[1] - y), Y, init=[0, 0], cov="information")


def test_a_nearly_collinear_design_loses_nothing():
    """Shifting a regressor changes no slope's error, though it changes the solver's coordinates."""
    far, ids = X + np.array([0, 1e6, 0]), np.arange(40) % 8
    for psi, outcome, model in [(ols, y, "homoskedastic"), (logistic, y > 1, "information")]:
        near, shifted = fit(psi, outcome), fit(psi, outcome, far)
        for cov in (model, "HC3", esteq.cov.Cluster(ids, kind="CR2"), esteq.cov.Jackknife(ids)):
            first, second = near.with_cov(cov), shifted.with_cov(cov)
            assert_allclose([second.se[1:], second.df[1:]], [first.se[1:], first.df[1:]], rtol=1e-6)


@pytest.mark.parametrize("cov", ["HC3", "homoskedastic", esteq.cov.HAC(1), esteq.cov.Bootstrap(5)])
def test_changed_data_are_refused(cov):
    outcome = y.copy()
    result = fit(ols, outcome)
    outcome[0] += 1
    with pytest.raises(InputError, match="changed since the fit"):
        result.with_cov(cov)
