"""Least squares against R, NIST, statsmodels and closed forms."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracles import CASES, nist, reference
from scipy import sparse

import esteq
from esteq import CovarianceError, IdentificationError, InputError


@pytest.fixture
def cars():
    return reference("wls_mtcars")[0]


@pytest.fixture
def arrays():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(40), rng.normal(size=(40, 2))])
    return X @ [1, 2, -1] + rng.normal(size=40), X


@pytest.mark.parametrize("name", ["ols_mtcars", "ols_leverage", "ols_longley", "wls_mtcars"])
def test_matches_r(name):
    frame, r = reference(name)
    fit = esteq.ols(CASES[name]["formula"], frame, weights="w" if name == "wls_mtcars" else None)
    classical = fit.with_cov("model")
    ours = {
        "coef": fit.params,
        "se_classical": classical.se,
        "p_classical": classical.pvalues,
        "ci95_classical": classical.conf_int(),
        "hat_first5": fit.leverage[:5],
        **{key: getattr(fit, key) for key in ("rss", "sigma2", "df_resid", "r2", "r2_adj", "loglik")},
        **{key: fit.with_cov(key[3:]).se for key in r if key.startswith("se_HC")},
    }
    assert fit.names == ("Intercept", *CASES[name]["coef_names"][1:])
    assert_allclose(fit.se, r["se_HC0"], 1e-7)
    assert_allclose(fit.with_cov("homoskedastic").se, r["se_classical"], 1e-7)
    for key in ours.keys() & r.keys():
        assert_allclose(ours[key], r[key], 1e-7, err_msg=key)


def test_the_overall_f_matches_r():
    frame, r = reference("ols_mtcars")
    test = esteq.ols("mpg ~ wt + hp + qsec", frame, cov="model")[1:].wald()
    assert_allclose([test.statistic, test.df, test.denominator], list(r["f"].values()), 1e-7)


def test_both_intervals_match_r():
    frame, r = reference("ols_mtcars")
    fit = esteq.ols("mpg ~ wt + hp + qsec", frame)
    new = pd.DataFrame(r["new_x"], columns=fit.names)
    mean, observation = fit.with_cov("model").predict(new), fit.predict(new, interval="observation")
    assert_allclose(mean.se, r["predict_se_mean"], 1e-7)
    assert_allclose(np.c_[mean.params, mean.conf_int()], r["predict_mean95"], 1e-7)
    assert_allclose(np.c_[observation.params, observation.conf_int()], r["predict_obs95"], 1e-7)
    assert "constant variance" in str(observation)


def test_a_new_observation_needs_its_weight(cars):
    fit = esteq.ols("mpg ~ wt", cars, weights=cars.w)
    with pytest.raises(InputError, match="its own weight"):
        fit.predict(cars[:3], interval="observation")
    X = sm.add_constant(cars.wt)
    oracle = sm.WLS(cars.mpg, X, cars.w).fit().get_prediction(X[:3], weights=cars.w[:3]).conf_int(obs=True)
    assert_allclose(fit.predict(cars[:3], interval="observation", weights="w").conf_int(), oracle, 1e-8)
    named = esteq.ols("mpg ~ wt", cars, weights="w")
    assert_allclose(named.predict(cars[:3], interval="observation").conf_int(), oracle, 1e-8)


def test_ar1_and_a_known_covariance_match_r():
    frame, r = reference("gls_ar1_known")
    times = np.arange(len(frame))
    for options in {"ar1": 0.8}, {"sigma": 0.8 ** abs(times[:, None] - times)}:
        fit = esteq.ols("level ~ t", frame, cov="model", **options)
        assert_allclose(fit.params, r["coef"], 1e-7)
        assert_allclose(fit.cov, r["cov_classical"], 1e-7)
        assert_allclose(fit.sigma2, r["sigma2"], 1e-7)
        assert_allclose(fit.fitted, fit.params[0] + fit.params[1] * frame.t)


def test_a_missing_row_is_a_gap_in_an_ar1_series():
    frame, _ = reference("gls_ar1_known")
    frame.loc[[5, 6, 40], "level"] = np.nan
    kept = frame.dropna(subset="level")
    times = kept.index.to_numpy()
    oracle = sm.GLS(kept.level, sm.add_constant(kept.t), 0.7 ** abs(times[:, None] - times)).fit()
    fit = esteq.ols("level ~ t", frame, ar1=0.7, cov="model")
    assert_allclose([*fit.params, *fit.se, fit.r2], [*oracle.params, *oracle.bse, oracle.rsquared], 1e-7)


def test_an_estimated_autocorrelation_is_a_fixed_point():
    frame, _ = reference("gls_ar1_known")
    fit = esteq.ols("level ~ t", frame, ar1="estimate")
    e = fit.residuals
    assert_allclose(fit.rho, e[1:] @ e[:-1] / (e[:-1] @ e[:-1]), 1e-7)
    assert_allclose(fit.params, esteq.ols("level ~ t", frame, ar1=fit.rho).params)


def test_ridge_spares_the_intercept(arrays):
    y, X = arrays
    weights = np.linspace(1, 3, len(y))
    fit = esteq.ols(y, X, ridge=7, weights=weights)
    inverse = np.linalg.inv(X.T * weights @ X + np.diag([0, 7, 7]))
    assert_allclose(fit.params, inverse @ X.T @ (weights * y), 1e-8)
    assert_allclose(fit.leverage, np.diag(X @ inverse @ X.T) * weights, 1e-7)
    with pytest.raises(CovarianceError, match="no 'model'"):
        fit.with_cov("model")


def test_r2_is_about_the_mean_whenever_a_constant_is_spanned(cars):
    cars["g"] = np.arange(len(cars)) % 3
    assert_allclose(esteq.ols("mpg ~ 0 + C(g) + wt", cars).r2, esteq.ols("mpg ~ C(g) + wt", cars).r2)
    assert_allclose(esteq.ols("mpg ~ 0 + wt", cars).r2, sm.OLS(cars.mpg, cars.wt).fit().rsquared)


def test_freq_repeats_rows_and_weight_zero_drops_them(arrays):
    y, X = arrays
    freq = np.arange(len(y)) % 4
    y = np.where(freq == 0, np.nan, y)
    fit, long = esteq.ols(y, X, freq=freq), esteq.ols(y.repeat(freq), X.repeat(freq, axis=0))
    for key in "params", "se", "rss", "sigma2", "r2", "r2_adj", "loglik", "nobs":
        assert_allclose(getattr(fit, key), getattr(long, key), 1e-8, err_msg=key)
    assert_allclose(fit.leverage.repeat(freq), long.leverage, 1e-7)
    assert_allclose(fit.with_cov("model").se, long.with_cov("model").se, 1e-8)


def test_columns_of_a_frame_name_coefficients_and_are_matched_by_name(cars):
    fit = esteq.ols(cars.mpg, cars[["wt", "hp"]])
    assert fit.names == ("wt", "hp")
    assert_allclose(fit.predict(cars[["hp", "wt"]]).params, fit.fitted)
    assert_allclose(fit.predict([2, 100]).params, fit.params @ [2, 100])


def test_a_sparse_design_gives_the_dense_result(arrays):
    y, X = arrays
    fit, plain = esteq.ols(y, sparse.csr_array(X)), esteq.ols(y, X)
    for key in "params", "se", "leverage", "r2", "fitted":
        assert_allclose(getattr(fit, key), getattr(plain, key), 1e-7, err_msg=key)
    assert_allclose(fit.predict().se, plain.predict().se, 1e-7)


def test_the_result_pickles_and_notices_changed_data(arrays):
    y, X = arrays
    fit = esteq.ols(y, X)
    copy = pickle.loads(pickle.dumps(fit))
    y += 1
    assert_allclose(copy.with_cov("model").se, sm.OLS(y, X).fit().bse, 1e-8)
    with pytest.raises(InputError, match="changed since the fit"):
        _ = fit.r2
    assert "beta[1]" in str(fit)


def test_nist_has_six_digits():
    for name, problem in nist("linear").items():
        x, certified = np.array(problem["x"]), problem["certified_params"]
        X = np.column_stack([eval(problem["model"], {"x": x, "b": b}) for b in np.eye(len(certified))])
        fit = esteq.ols(problem["y"], X, cov="model")
        assert_allclose(fit.params, certified, 1e-6, err_msg=name)
        assert_allclose(
            fit.se, problem["certified_sd"], 1e-6, 1e-8 * (problem["certified_rss"] == 0), err_msg=name
        )


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda y, X: {"y": y[1:]}, InputError, "unequal lengths"),
        (lambda y, X: {"y": np.where(y > 3, np.nan, y)}, InputError, "'y' must be finite"),
        (lambda y, X: {"X": np.where(X > 1.5, np.nan, X)}, esteq.EsteqError, "NaN|finite|missing"),
        (lambda y, X: {"X": np.c_[X, X[:, 1]]}, IdentificationError, r"beta\[3\]"),
        (lambda y, X: {"y": X}, InputError, "3 columns"),
        (lambda y, X: {"weights": "w"}, InputError, "formula, frame"),
        (lambda y, X: {"cluster": np.where(y > 3, np.nan, y > 0)}, InputError, "missing"),
        (lambda y, X: {"ridge": -1}, InputError, "zero or more"),
        (lambda y, X: {"ar1": 1.0}, InputError, "between -1 and 1"),
        (lambda y, X: {"sigma": np.ones((40, 40))}, InputError, "positive definite"),
        (lambda y, X: {"ar1": 0.5, "weights": y**2}, InputError, "without weights"),
        (lambda y, X: {"wieghts": y}, InputError, "Did you mean 'weights'"),
    ],
)
def test_bad_input_names_its_cause(arrays, change, error, words):
    with pytest.raises(error, match=words):
        esteq.ols(**{"y": arrays[0], "X": arrays[1], **change(*arrays)})
