"""Each of delicatessen's equations beside ours, on simulated data. The tests and the races share these."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from delicatessen import MEstimator
from delicatessen import estimating_equations as ee
from delicatessen.utilities import additive_design_matrix
from scipy.special import expit

import esteq
from esteq import equations as eq


@dataclass(frozen=True)
class Case:
    psi: Any
    data: tuple
    init: Any
    peer: Any  # delicatessen's function of the parameters alone
    peer_init: Any = None  # where it is not ours
    view: Any = None  # from our parameters to the peer's first few, where they differ
    rtol: float = 2e-6

    def fit(self, data=None, **options):
        return esteq.fit(self.psi, *(self.data if data is None else data), init=self.init, **options)

    def ours(self):
        fit = self.fit() if self.view is None else self.fit().transform(self.view)
        return fit.params, fit.se

    def theirs(self, **options):
        start = self.init if self.peer_init is None else self.peer_init
        peer = MEstimator(lambda theta: self.peer(theta), list(np.ravel(start)))
        peer.estimate(**options)
        return np.atleast_1d(peer.theta), np.sqrt(np.diag(np.atleast_2d(peer.variance)))


def cases(n, p=5, seed=0):
    """The cases by delicatessen's name, with a variant after a colon."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])
    eta = X @ np.linspace(0.4, -0.4, p)
    parts = (_summaries, _regressions, _penalties, _survival, _doses, _incomplete, _causal)
    return {name: case for part in parts for name, case in part(rng, X, eta, n, p).items()}


def _summaries(rng, X, eta, n, p):
    y, v = rng.gamma(3, size=n), rng.uniform(0.2, 1, n)
    effect, ones = eta + rng.normal(size=n) * np.sqrt(v + 0.5), X[:, :1]
    meta = partial(eq.meta_regression, studies=n)
    return {
        "ee_mean": Case(eq.mean, (y,), [0.0], partial(ee.ee_mean, y=y)),
        "ee_mean_variance": Case(eq.moments, (y,), [0.0, 1.0], partial(ee.ee_mean_variance, y=y)),
        "ee_mean_geometric": Case(
            lambda y, g: eq.mean(np.log(y), np.log(g)), (y,), [1.0], partial(ee.ee_mean_geometric, y=y)
        ),
        "ee_mean_robust": Case(
            partial(eq.robust, k=2, scale=1), (y, ones), [2.0], partial(ee.ee_mean_robust, y=y, k=2)
        ),
        "ee_meta_random": Case(
            meta, (effect, v, ones), np.zeros(2), partial(ee.ee_meta_random, point_est=effect, var_est=v)
        ),
        "ee_meta_regression": Case(
            meta,
            (effect, v, X),
            np.zeros(p + 1),
            partial(ee.ee_meta_regression, point_est=effect, var_est=v, X=X),
            rtol=1e-3,  # the peer's equation for tau^2 has the same sum, and rows that differ by O(1/n)
        ),
    }


def _regressions(rng, X, eta, n, p):
    y, binary, count = eta + rng.normal(size=n), rng.binomial(1, expit(eta)), rng.poisson(np.exp(eta))
    category = np.argmax(np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(n, 3)), axis=1)
    share, limited = rng.beta(5 * expit(eta), 5 * expit(-eta)).clip(1e-9, 1 - 1e-9), y.clip(-0.5, 1.5)
    zeros, more = np.zeros(p), np.zeros(p + 1)
    return {
        "ee_regression:linear": Case(
            eq.ols, (y, X), zeros, partial(ee.ee_regression, X=X, y=y, model="linear")
        ),
        "ee_regression:logistic": Case(
            partial(eq.glm, family="binomial"),
            (binary, X),
            zeros,
            partial(ee.ee_regression, X=X, y=binary, model="logistic"),
        ),
        "ee_glm": Case(
            partial(eq.glm, family="poisson"),
            (count, X),
            zeros,
            partial(ee.ee_glm, X=X, y=count, distribution="poisson", link="log"),
        ),
        "ee_robust_regression": Case(
            partial(eq.robust, k=1.5, scale=1),
            (y, X),
            zeros,
            partial(ee.ee_robust_regression, X=X, y=y, model="linear", k=1.5),
        ),
        "ee_expectile_regression": Case(
            partial(eq.expectile, tau=0.8),
            (y, X),
            zeros,
            partial(ee.ee_expectile_regression, X=X, y=y, model="linear", tau=0.8),
        ),
        "ee_mlogit": Case(
            eq.multinomial, (category, X), np.zeros((2, p)), partial(ee.ee_mlogit, X=X, y=np.eye(3)[category])
        ),
        "ee_beta_regression": Case(
            eq.beta_regression, (share, X), more, partial(ee.ee_beta_regression, X=X, y=share)
        ),
        "ee_tobit": Case(
            partial(eq.tobit, lower=-0.5, upper=1.5),
            (limited, X),
            more,
            partial(ee.ee_tobit, X=X, y=limited, lower=-0.5, upper=1.5),
        ),
    }


def _penalties(rng, X, eta, n, p):
    y, strength = eta + rng.normal(size=n), np.r_[0, np.full(p - 1, 0.3)]

    def penalised(power, strength=strength):
        return lambda y, X, beta: eq.ols(y, X, beta) - eq.penalty(beta, strength=strength, power=power)

    bridge = partial(ee.ee_bridge_regression, X=X, y=y, model="linear", penalty=n * strength, gamma=3)
    ridge = partial(ee.ee_ridge_regression, X=X, y=y, model="linear", penalty=n * strength)
    splines = [None, {"knots": [-1, 0, 1], "penalty": 0.05 * n}, *[None] * (p - 2)]
    basis, amounts = additive_design_matrix(X, splines, return_penalty=True)
    additive = partial(ee.ee_additive_regression, X=X, y=y, specifications=splines, model="linear")
    return {
        "ee_additive_regression": Case(
            penalised(2, np.divide(amounts, n)), (y, basis), np.zeros(len(amounts)), additive
        ),
        "ee_ridge_regression": Case(penalised(2), (y, X), np.zeros(p), ridge),
        "ee_bridge_regression": Case(penalised(3), (y, X), np.zeros(p), bridge),
    }


def _survival(rng, X, eta, n, p):
    latent, censoring = np.exp(eta) * rng.weibull(1.3, n), rng.uniform(0.5, 6, n)
    time, event = np.minimum(latent, censoring), 1.0 * (latent <= censoring)
    period, names = (
        np.ceil(time),
        {"weibull": "weibull", "lognormal": "log-normal", "loglogistic": "log-logistic"},
    )
    basis = np.column_stack([np.ones(6), np.arange(6.0)])
    return {
        **{
            f"ee_aft:{name}": Case(
                partial(eq.aft, distribution=name),
                (time, event, X),
                np.zeros(p + 1),
                partial(ee.ee_aft, X=X, t=time, delta=event, distribution=theirs),
                np.r_[np.linspace(0.3, -0.3, p), 0.4],  # it diverges from zeros
                lambda t: t * np.r_[np.ones(p), -1],
            )
            for name, theirs in names.items()
        },
        "ee_survival_model": Case(
            partial(eq.aft, distribution="exponential"),
            (time, event, X[:, :1]),
            [0.0],
            partial(ee.ee_survival_model, t=time, delta=event, distribution="exponential"),
            [1.0],
            lambda t: np.exp(-t),
        ),
        "ee_plogit": Case(
            partial(eq.pooled_logistic, basis=basis),
            (period, event, X[:, 1:]),
            np.zeros(p + 1),
            partial(ee.ee_plogit, X=X[:, 1:], t=period, delta=event, S=basis),
        ),
    }


def _doses(rng, X, eta, n, p):
    dose = rng.choice([0.25, 0.5, 1, 2, 4, 8, 16], n)
    y = 1 + 4 * dose / (2 + dose) + 0.3 * rng.normal(size=n)

    def with_ed90(y, dose, t):
        return eq.dose_response(y, dose, t[:-1]), eq.effective_dose(t[:-1], fraction=0.9) - t[-1]

    def emax_ed90(t):
        return np.vstack([ee.ee_emax(t[:3], dose, y), ee.ee_emax_ed(t[3], dose, 0.9, t[2])])

    def loglogistic_ed90(t):  # limits of 0 and 1, since the peer's ED50 is the curve's only if the lower is 0
        return np.vstack(
            [ee.ee_loglogistic(t[:4], dose, y), ee.ee_loglogistic_ed(t[4], dose, 0.9, 0, 1, *t[2:4])]
        )

    def rise(t):
        return t - t[0] * np.eye(len(t))[1]

    def falling(t):
        return t * np.where(np.arange(len(t)) == 3, -1, 1)

    start, emax, curve = [1.2, 4.5, 1.8], partial(ee.ee_emax, dose=dose, response=y), [1.2, 4.5, 1.8, -1]
    return {
        "ee_emax": Case(eq.dose_response, (y, dose), start, emax, view=rise),
        "ee_emax_ed": Case(with_ed90, (y, dose), [*start, 10], emax_ed90, view=rise),
        "ee_loglogistic": Case(
            eq.dose_response,
            (y, dose),
            [*start, 1],
            partial(ee.ee_loglogistic, dose=dose, response=y),
            curve,
            falling,
        ),
        "ee_loglogistic_ed": Case(
            with_ed90, (y, dose), [*start, 1, 10], loglogistic_ed90, [*curve, 10], falling
        ),
    }


def _incomplete(rng, X, eta, n, p):
    y = eta + rng.normal(size=n)
    seen, main = rng.random(n) < expit(1 + eta), rng.random(n) < 0.6
    partly, truth = np.where(seen, y, np.nan), rng.binomial(1, 0.4, n)
    test, known = rng.binomial(1, np.where(truth, 0.85, 0.2)), np.where(main, np.nan, truth)
    outcome, ones, start = np.where(main, truth + rng.normal(size=n), np.nan), X[:, :1], np.eye(p)[0]

    def calibration(t):
        design = np.column_stack([test, ones])
        naive = ee.ee_regression(t[3:], design, np.nan_to_num(outcome), "linear", weights=main)
        return np.vstack([ee.ee_regression_calibration(t[:3], t[3], known, test, 1 * main), naive])

    return {
        "ee_mean_sensitivity_analysis": Case(
            partial(eq.missing_mean, tilt=lambda y: 0.3 * y),
            (partly, X),
            {"mean": 0, "response": np.zeros(p)},
            partial(
                ee.ee_mean_sensitivity_analysis,
                y=partly,
                delta=1 * seen,
                X=X,
                q_eval=0.3 * np.nan_to_num(partly),
                H_function=expit,
            ),
            np.zeros(p + 1),
        ),
        "ee_rogan_gladen": Case(
            eq.misclassified,
            (test, known, ones),
            {"prevalence": 0.5, "sensitivity": [1], "specificity": [1]},
            partial(ee.ee_rogan_gladen, y=known, y_star=test, r=1 * main),
            [0.5, 0.5, 0.75, 0.75],
            lambda t: t["prevalence"],
        ),
        "ee_rogan_gladen_extended": Case(
            eq.misclassified,
            (test, known, X),
            {"prevalence": 0.5, "sensitivity": start, "specificity": start},
            partial(ee.ee_rogan_gladen_extended, y=known, y_star=test, r=1 * main, X=X),
            [0.5, *start, *start],
        ),
        "ee_regression_calibration": Case(
            eq.calibrated,
            (outcome, known, test, ones),
            {"outcome": [0, 0], "calibration": [1, 0]},
            calibration,
            [0, 1, 0, 0, 0],
            lambda t: t["outcome"][0],
        ),
    }


def _causal(rng, W, eta, n, p):
    a, z, hidden = rng.binomial(1, expit(eta)), rng.binomial(1, 0.5, n), rng.normal(size=n)
    y = 1 + a + eta + rng.normal(size=n)
    taken = 1 * (2 * z + hidden + rng.normal(size=n) > 1)
    response, positive = taken + eta + hidden, rng.gamma(2, np.exp(0.3 * a + eta) / 2)
    X, X1, X0 = (np.column_stack([W, np.ones(n) * value]) for value in (a, 1, 0))
    V, ones, zeros, arms = X[:, [0, -1]], W[:, :1], np.zeros(p), {"treated": 0, "control": 0}
    weighting, outcome = {**arms, "propensity": zeros}, {"outcome": np.zeros(p + 1)}
    nested = {"effect": np.zeros(2), "propensity": zeros}

    def difference(t):
        return t["treated"] - t["control"]

    return {
        "ee_cbps": Case(eq.balance, (a, W), zeros, partial(ee.ee_cbps, X=W, y=a)),
        "ee_cbps:treated": Case(
            partial(eq.balance, target="treated"), (a, W), zeros, partial(ee.ee_cbps, X=W, y=a, balance_to=1)
        ),
        "ee_ipw": Case(
            partial(eq.ipw, normalize=False, clip=(0.3, 0.8)),
            (y, a, W),
            weighting,
            partial(ee.ee_ipw, y=y, A=a, W=W, truncate=(0.3, 0.8)),
            np.zeros(p + 3),
            difference,
        ),
        "ee_ipw_cbps": Case(
            partial(eq.ipw, balanced=True),
            (y, a, W),
            weighting,
            partial(ee.ee_ipw_cbps, y=y, A=a, W=W, weight_type="hajek"),
            np.zeros(p + 3),
            difference,
        ),
        "ee_gformula": Case(
            eq.gformula,
            (y, X, X1, X0),
            arms | outcome,
            partial(ee.ee_gformula, y=y, X=X, X1=X1, X0=X0),
            np.zeros(p + 4),
            difference,
        ),
        "ee_aipw": Case(
            eq.aipw,
            (y, a, W, X, X1, X0),
            weighting | outcome,
            partial(ee.ee_aipw, y=y, A=a, W=W, X=X, X1=X1, X0=X0),
            np.zeros(2 * p + 4),
            difference,
        ),
        "ee_ipw_msm": Case(
            eq.msm,
            (y, a, W, V),
            nested,
            partial(ee.ee_ipw_msm, y=y, A=a, W=W, V=V, distribution="normal", link="identity"),
            np.zeros(p + 2),
        ),
        "ee_gestimation_snmm": Case(
            eq.snmm,
            (y, a, a, W, W[:, :2]),
            nested | {"outcome": zeros},
            partial(ee.ee_gestimation_snmm, y=y, A=a, W=W, V=W[:, :2], X=W),
            np.zeros(2 * p + 2),
        ),
        "ee_gestimation_snmm:log": Case(
            partial(eq.snmm, link="log"),
            (positive, a, a, W, W[:, :2]),
            nested,
            partial(ee.ee_gestimation_snmm, y=positive, A=a, W=W, V=W[:, :2], model="poisson"),
            np.zeros(p + 2),
        ),
        "ee_gestimation_snmm_iv": Case(
            eq.snmm,
            (response, taken, z, W, W[:, :2]),
            nested,
            partial(ee.ee_gestimation_snmm_iv, y=response, Z=z, A=taken, W=W, V=W[:, :2]),
            np.zeros(p + 2),
        ),
        "ee_iv_causal": Case(
            eq.iv,
            (response, np.column_stack([taken, ones]), np.column_stack([z, ones])),
            np.zeros(2),
            partial(ee.ee_iv_causal, y=response, A=taken, Z=z),
            [0, 0.5],
            lambda t: t[0],
        ),
        "ee_2sls": Case(
            eq.iv,
            (response, np.column_stack([taken, W]), np.column_stack([z, W])),
            np.zeros(p + 1),
            partial(ee.ee_2sls, y=response, A=taken, Z=z[:, None], W=W),
            np.full(2 * p + 2, 0.1),
        ),
    }
