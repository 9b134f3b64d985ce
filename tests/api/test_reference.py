"""Cases fitted in R, written as a user's own ψ."""

import numpy as np
import pytest
from checks import unrecordable
from numpy.testing import assert_allclose
from oracles import CASES, design, reference, regressors
from scipy.special import expit, gammaln
from scipy.stats import norm

import esteq


def matches(fit, values, route="factored"):
    se = next(values[key] for key in ("se_HC0_observed", "se_HC0") if key in values)
    assert fit.route == route
    assert_allclose(fit.params, values["coef"], rtol=1e-7)
    assert_allclose(fit.se, se, rtol=1e-7)


def probit(y, eta):
    return norm.pdf(eta) * (y - norm.cdf(eta)) / (norm.cdf(eta) * norm.sf(eta))


RESIDUALS = {
    **dict.fromkeys(["ols_mtcars", "ols_leverage", "ols_longley", "wls_mtcars"], lambda y, eta: y - eta),
    **dict.fromkeys(["panel_petersen", "hac_macro", "hac_investment"], lambda y, eta: y - eta),
    **dict.fromkeys(["logit_swiss", "logit_cluster_ohio"], lambda y, eta: y - expit(eta)),
    "probit_swiss": probit,
    "cloglog_swiss": lambda y, eta: (y / -np.expm1(-np.exp(eta)) - 1) * np.exp(eta),
    "poisson_cluster_epil": lambda y, eta: y - np.exp(eta),
    "gamma_log_trees": lambda y, eta: y / np.exp(eta) - 1,
    "invgauss_log_trees": lambda y, eta: (y - np.exp(eta)) / np.exp(2 * eta),
    "invgauss_canonical_mtcars": lambda y, eta: y - eta**-0.5,
}


@pytest.mark.parametrize("route", ["factored", "numeric"])
@pytest.mark.parametrize("name", RESIDUALS)
def test_regressions(name, route):
    frame, values = reference(name)
    X, y = regressors(name), frame[CASES[name]["formula"].split(" ~")[0]]

    def psi(y, X, beta):
        return X * RESIDUALS[name](y, X @ beta)[:, None]

    init = np.eye(X.shape[1])[0] * 0.01 * ("canonical" in name)
    weights = frame.w if name.startswith("wls") else None
    matches(
        esteq.fit(psi if route == "factored" else unrecordable(psi), y, X, init=init, weights=weights),
        values,
        route,
    )


def test_offset_and_trials():
    frame, values = reference(name := "poisson_offset_insurance")
    X = regressors(name)
    fit = esteq.fit(
        lambda d, b: X.T * (d["Claims"] - np.exp(X @ b + d["log_holders"])), frame, init=np.zeros(6)
    )
    matches(fit, values)
    frame, values = reference(name := "binomial_trials_menarche")
    X = regressors(name)
    matches(esteq.fit(lambda d, b: X.T * (d.Menarche - d.Total * expit(X @ b)), frame, init=[0, 0]), values)


def test_instruments():
    frame, values = reference("iv_exact_mroz")
    X, Z = regressors("iv_exact_mroz"), design(frame, ["fatheduc", "exper", "expersq"])
    matches(
        esteq.fit(lambda y, X, Z, b: Z * (y - X @ b)[:, None], frame.lwage, X, Z, init=np.zeros(4)), values
    )


def test_two_stages_stacked():
    frame, values = reference("tsls_mroz")
    X, Z = regressors("tsls_mroz"), design(frame, ["motheduc", "fatheduc", "huseduc", "exper", "expersq"])

    def psi(y, X, Z, t):
        fitted = np.column_stack([X[:, 0], Z @ t["first"], X[:, 2:]])
        return fitted * (y - X @ t["second"])[:, None], Z * (X[:, 1] - Z @ t["first"])[:, None]

    fit = esteq.fit(psi, frame.lwage, X, Z, init={"second": np.zeros(4), "first": np.zeros(6)})
    assert_allclose(fit.params[:4], values["coef"], rtol=1e-7)
    assert_allclose(fit.se[:4], values["se_HC0_stacked"], rtol=1e-7)


def test_nonlinear_least_squares():
    frame, values = reference("nls_puromycin")

    def psi(y, x, b):
        share = x / (b[1] + x)
        return np.array([share, -b[0] * share / (b[1] + x)]) * (y - b[0] * share)

    matches(esteq.fit(psi, frame.rate, frame.conc, init=[200, 0.1]), values)
    fit = esteq.nls(lambda x, b: b[0] * x / (b[1] + x), frame.rate, frame.conc, init=[100, 1])
    matches(fit, values)
    assert_allclose(fit.with_cov("model").se, values["se_classical"], rtol=1e-7)
    assert_allclose([fit.rss, (fit.residuals**2).sum()], values["rss"], rtol=1e-9)
    assert_allclose(fit.predict(frame.conc).params, fit.fitted)


def test_likelihood():
    frame, values = reference("negbin_quine")
    X = design(frame, CASES["negbin_quine"]["coef_names"][1:-1])

    def loglik(y, X, t):
        mu, k = np.exp(X @ t["beta"]), t["theta"]
        return (
            gammaln(y + k)
            - gammaln(k)
            - gammaln(y + 1)
            + k * np.log(k / (k + mu))
            + y * np.log(mu / (k + mu))
        )

    fit = esteq.mle(loglik, frame.Days, X, init={"beta": np.zeros(7), "theta": 1})
    matches(fit, values)
    assert_allclose(fit.with_cov("model").se, values["se_model_observed"], rtol=1e-7)
    assert_allclose(fit.loglik, values["loglik"], rtol=1e-10)


@pytest.mark.parametrize("kind", ["ipw_hajek", "ipw_horvitz_thompson", "gformula", "aipw"])
def test_causal_stacks_from_zeros(kind):
    frame, values = reference(f"{kind}_nhefs")
    squared = [name + power for name in ("age", "smokeintensity", "smokeyrs", "wt71") for power in ("", "2")]
    W = design(frame, ["sex", "race", *squared])
    X, X1, X0 = (np.c_[W[:, 0], a, W[:, 1:], a * W[:, 5]] for a in (frame.qsmk, W[:, 0], 0 * W[:, 0]))

    def psi(y, a, t):
        equations = {"ate": t["mu1"] - t["mu0"] - t["ate"]}
        if "ps" in t:
            pi = expit(W @ t["ps"])
            equations["ps"] = W * (a - pi)[:, None]
        if "outcome" in t:
            equations["outcome"] = X * (y - X @ t["outcome"])[:, None]
        for key, arm in (("mu1", X1), ("mu0", X0)):
            weight = 0 if "ps" not in t else a / pi if key == "mu1" else (1 - a) / (1 - pi)
            mean = arm @ t["outcome"] if "outcome" in t else t[key] if "hajek" in kind else 0
            equations[key] = mean + weight * (y - mean) - t[key]
        return equations

    init = {"ate": 0, "mu1": 0, "mu0": 0}
    init |= {} if kind == "gformula" else {"ps": np.zeros(11)}
    init |= {} if kind.startswith("ipw") else {"outcome": np.zeros(13)}
    matches(esteq.fit(psi, frame.y, frame.qsmk, init=init), values)
