"""The manual's recipes, as printed there, agree with answers that esteq did not compute."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.special import expit, ndtr

import esteq

DOCS = Path(__file__).parents[1] / "docs"


def run(page):
    """The variables that a page's examples leave behind."""
    variables = {}
    for code in re.findall(r"^```python\n(.*?)^```$", (DOCS / page).read_text("utf-8"), re.M | re.S):
        exec(code, variables)
    return SimpleNamespace(**variables)


@pytest.fixture(scope="module")
def bio():
    return run("biostatistics.md")


@pytest.fixture(scope="module")
def econ():
    return run("econometrics.md")


def jacobian(f, at, step=1e-30):
    """By complex steps, which are exact to rounding."""
    return np.column_stack([f(at + 1j * step * unit).imag / step for unit in np.eye(len(at))])


def influence(estimator, n, step=1e-4):
    """An estimator of weights, and its derivative in each of n weights, from refits: the infinitesimal jackknife."""
    slopes = [(estimator(1 + step * unit) - estimator(1 - step * unit)) / (2 * step) for unit in np.eye(n)]
    return estimator(np.ones(n)), np.array(slopes)


def assert_agrees(result, estimate, slopes, factor=1):
    assert_allclose(result.params, estimate, rtol=1e-6)
    assert_allclose(result.se, np.sqrt(factor * (slopes**2).sum(axis=0)), rtol=1e-6)


def with_ones(frame, *columns):
    return np.column_stack([np.ones(len(frame)), frame[list(columns)]])


def least_squares(y, X, w):
    return np.linalg.solve((X.T * w) @ X, (X.T * w) @ y)


def binary_regression(y, X, link):
    """Maximum likelihood as a function of weights near 1, by Newton's steps from statsmodels' unweighted fit."""
    model = {"logit": sm.Logit, "probit": sm.Probit}[link](np.asarray(y, float), X)
    start = model.fit(disp=0, tol=1e-12).params
    inverse = np.linalg.inv(model.hessian(start))

    def refit(w):
        beta = start
        for _ in range(2):
            beta = beta - inverse @ (w @ model.score_obs(beta))
        return beta

    return refit


def test_marginal_structural_model(bio):
    men = bio.men
    first, second = men["union86"].to_numpy(), men["union87"].to_numpy()
    parts = [  # the treatment, its regressors, and the power of its probability in the weight
        (first, with_ones(men, "union85", "lwage85"), -1),
        (second, with_ones(men, "union86", "union85", "lwage86"), -1),
        (first, with_ones(men), 1),
        (second, with_ones(men, "union86"), 1),
    ]
    refits = [binary_regression(a, W, "logit") for a, W, _ in parts]
    y, V = men["lwage87"].to_numpy(), np.column_stack([np.ones(len(men)), first + second])

    def estimator(w):
        weight = w
        for (a, W, power), refit in zip(parts, refits, strict=True):
            p = expit(W @ refit(w))
            weight = weight * np.where(a == 1, p, 1 - p) ** power
        return least_squares(y, V, weight)

    assert_agrees(bio.weighted, *influence(estimator, len(men)))


def test_iterated_g_computation(bio):
    y = bio.men["lwage87"].to_numpy()
    late = with_ones(bio.men, "union87", "union86", "union85", "lwage86", "lwage85")
    early = with_ones(bio.men, "union86", "union85", "lwage85")

    def mean_under(plan, w):
        outcome = y
        for X in late, early:
            beta = least_squares(outcome, X, w)
            outcome = X @ beta + (plan - X[:, 1]) * beta[1]
        return np.average(outcome, weights=w)

    assert_agrees(bio.gain, *influence(lambda w: mean_under(1, w) - mean_under(0, w), len(y)))


def test_transport(bio):
    trial, target = with_ones(bio.trial, "age", "risk"), with_ones(bio.target, "age", "risk")
    treated = (bio.trial["rx"] == "1_indomethacin").to_numpy()
    refit = binary_regression(
        bio.trial["outcome"] == "1_yes", np.hstack([trial, trial * treated[:, None]]), "logit"
    )

    def estimator(w):
        control, change = refit(w[: len(trial)]).reshape(2, -1)
        gains = expit(target @ (control + change)) - expit(target @ control)
        return np.average(gains, weights=w[len(trial) :])

    assert_agrees(bio.moved, *influence(estimator, len(trial) + len(target)))


def test_multiple_imputation(bio):
    columns = ["qsmk", "age", "sex", "sbp", "income"]
    fits = [
        sm.Logit(one["death"], with_ones(one, *columns)).fit(disp=0, cov_type="HC0") for one in bio.completed
    ]
    m, estimates = len(fits), np.array([fit.params for fit in fits])
    within = np.mean([fit.bse**2 for fit in fits], axis=0)
    between = (1 + 1 / m) * estimates.var(axis=0, ddof=1)
    missing, complete = between / (within + between), fits[0].df_resid
    observed = (complete + 1) / (complete + 3) * complete * (1 - missing)

    assert len(np.unique(estimates, axis=0)) == m
    assert_allclose(bio.pooled.params, estimates.mean(axis=0), rtol=1e-6)
    assert_allclose(bio.pooled.se, np.sqrt(within + between), rtol=1e-6)
    assert_allclose(bio.pooled.df, 1 / (missing**2 / (m - 1) + 1 / observed), rtol=1e-6)


def test_calibration(bio):
    # svymean(~math, calibrate(svydesign(~1, strata = ~grades, fpc = ~N, data = sample), ~lunch + income, totals))
    assert_allclose([*bio.calibrated.params, *bio.calibrated.se], [653.367622875, 1.656629336], rtol=1e-8)


def test_post_stratification(bio):
    gap = (bio.sample[["lunch"]] > 50) - (bio.districts["lunch"] > 50).mean()
    init, weights = {"lambda": [0], "mean": 0}, bio.sample["N"] / 30
    mean = esteq.fit(bio.calibrate, bio.sample["math"], gap, init=init, weights=weights, cov=bio.design)[
        "mean"
    ]
    # svymean(~math, postStratify(design, ~poor, xtabs(~poor, districts))), where poor is lunch > 50
    assert_allclose([*mean.params, *mean.se], [654.738530170, 2.461666174], rtol=1e-8)


def test_raking(bio):
    y, gap, weights = bio.sample["math"].to_numpy(), bio.gap.to_numpy(), bio.sample["N"].to_numpy() / 30

    def psi(y, gap, t):
        factor = np.exp(gap @ t["lambda"])
        return {"lambda": gap * factor[:, None], "mean": factor * (y - t["mean"])}

    mean = esteq.fit(psi, y, gap, init={"lambda": [0, 0], "mean": 0}, weights=weights, cov=bio.design)["mean"]
    assert_allclose(mean.params, 653.466314001, rtol=1e-8)  # as above, with calfun = "raking"

    def estimator(w):
        raked = w * weights
        for _ in range(8):
            raked = raked * np.exp(-gap @ least_squares(np.ones(len(y)), gap, raked))  # a Newton step
        return np.average(y, weights=raked)

    slopes = pd.Series(influence(estimator, len(y))[1]).groupby(bio.sample["N"].to_numpy()).var()
    assert_allclose(mean.se**2, (30 * (1 - 30 / slopes.index) * slopes).to_numpy().sum(), rtol=1e-6)


def imputed_effects(states, D):
    """The mean of what the untreated rows' fit leaves over, in each column of D, as a function of states' weights."""
    y, untreated = states["l_homicide"].to_numpy(), 1 - states["post"].to_numpy()
    state = pd.factorize(states["sid"])[0]
    X = np.hstack([pd.get_dummies(states["sid"]), pd.get_dummies(states["year"], drop_first=True)]).astype(
        float
    )
    return lambda w: least_squares(y - X @ least_squares(y, X, w[state] * untreated), D, w[state])


def test_staggered_adoption(econ):
    estimator = imputed_effects(econ.states, econ.states[["post"]].to_numpy())
    assert_agrees(econ.staggered, *influence(estimator, 50), factor=50 / 49)


def test_staggered_adoption_by_time_since(econ):
    states = econ.states
    since = states.groupby("sid")["post"].cumsum().to_numpy()
    D = (since[:, None] == [1, 2, 3]).astype(float)

    def psi(y, treated, D, t):
        r = y - t["state"] - t["year"]
        return {
            "state": (1 - treated) * r,
            "year": (1 - treated) * r,
            "effect": D * (r - D @ t["effect"])[:, None],
        }

    init = econ.init | {"effect": np.zeros(3)}
    fit = esteq.fit(psi, states["l_homicide"], states["post"], D, init=init, cluster=states["sid"])
    assert_agrees(fit, *influence(imputed_effects(states, D), 50), factor=50 / 49)


def test_heckman(econ):
    women, works = econ.women, econ.women["inlf"].to_numpy() == 1
    Z = with_ones(women, *econ.selection.split(" + "))
    y, X = women["lwage"].to_numpy()[works], with_ones(women, "educ", "exper", "expersq")[works]
    refit = binary_regression(works, Z, "probit")

    def estimator(w):
        index = Z[works] @ refit(w)
        mills = np.exp(-(index**2) / 2) / np.sqrt(2 * np.pi) / ndtr(index)
        return least_squares(y, np.column_stack([X, mills]), w[works])

    assert_agrees(econ.wages, *influence(estimator, len(women)))


def test_simulated_moments(econ):
    share, n = econ.share.to_numpy(), len(econ.share)
    observed = np.column_stack([share, share == 0, share == 1])

    def rows(t):
        p = ndtr(t[0] + np.exp(t[1]) * econ.draws)
        return observed - np.mean([p, (1 - p) ** 8, p**8], axis=2).T

    def slopes(t):
        return jacobian(lambda t: rows(t).mean(axis=0), t)

    def gradient(t):
        return slopes(t).T @ np.linalg.solve(rows(t).T @ rows(t) / n, rows(t).mean(axis=0))

    estimate = optimize.fsolve(gradient, [-1, 0.5], xtol=1e-10)
    G, mean = slopes(estimate), rows(estimate).mean(axis=0)
    W = np.linalg.inv(rows(estimate).T @ rows(estimate) / n)

    assert_allclose(econ.taste.params, estimate, rtol=1e-6)
    assert_allclose(econ.taste.cov, np.linalg.inv(G.T @ W @ G) / n, rtol=1e-6)
    assert_allclose(econ.taste.j_test().statistic, n * mean @ W @ mean, rtol=1e-6)


def test_ratio_metrics(econ):
    # svycontrast(svytotal(~d1 + v1 + d0 + v0, svydesign(~zper, weights = ~1)), quote((d1/v1) / (d0/v0))),
    # where d1 and v1 are dollars and visits under free care, and d0 and v0 are those of the others
    assert_allclose([*econ.lift.params, *econ.lift.se], [0.9726660378318, 0.02373429172565], rtol=1e-8)


def test_the_gini_coefficient(econ):
    pay = econ.pay.to_numpy()
    gaps = abs(pay[:, None] - pay)
    estimate, moves = influence(lambda w: w @ gaps @ w / (2 * w.sum() * (w @ pay)), len(pay))
    assert_allclose([econ.gini.params[0], econ.gini.se[0]], [estimate, np.linalg.norm(moves)], rtol=1e-6)
