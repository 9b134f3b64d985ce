"""The built-in regressions, from a frame and a formula to standard errors."""

from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import Peer, Race, design
from linearmodels.iv import IV2SLS
from scipy.special import expit

import esteq

COLUMNS = [f"x{i}" for i in range(1, 10)]
RIGHT = " + ".join(COLUMNS)


def simulate(n):
    rng = np.random.default_rng(0)
    X = design(rng, n, 10)
    eta, (z1, z2, u) = X @ np.linspace(0.3, -0.2, 10), rng.standard_normal((3, n))
    return pd.DataFrame(X[:, 1:], columns=COLUMNS).assign(
        y=eta + u + rng.standard_t(4, n),
        event=(rng.random(n) < expit(eta)).astype(int),
        count=rng.poisson(np.exp(eta)),
        clumped=rng.poisson(rng.gamma(2, np.exp(eta))),
        amount=rng.gamma(4, np.exp(eta)),
        cost=rng.gamma(rng.poisson(np.exp(eta))),
        group=rng.choice(list("abcde"), n),
        z1=z1,
        z2=z2,
        d=z1 + z2 + u,
    )


def ours(model, *data, **options):
    fit = model(*data, **options)
    return fit.params, fit.se


def theirs(model, *data, fit=None, **options):
    result = model(*data, **options).fit(**{"cov_type": "HC0"} if fit is None else fit)
    return result.params, result.bse


def on_a_frame(n, size, target):
    frame = simulate(n)

    def race(name, outcome, model, options, peers, rtol=1e-4):
        formula = f"{outcome} {RIGHT}"
        field = [Peer(peer, partial(run, formula, frame), target, rtol) for peer, run in peers.items()]
        return Race(f"{name} by formula, {size} × 10", partial(ours, model, formula, frame, **options), field)

    def discrete(model, **fit):
        return partial(theirs, model, fit={"cov_type": "HC0", "disp": 0, **fit})

    def glm(family):
        return partial(theirs, smf.glm, family=family)

    def negative_binomial(formula, frame):
        params, se = map(np.array, discrete(smf.negativebinomial, gtol=1e-7, maxiter=200)(formula, frame))
        params[-1], se[-1] = 1 / params[-1], se[-1] / params[-1] ** 2
        return params, se

    def huber(formula, frame):
        result = smf.rlm(formula, frame).fit(scale_est=sm.robust.HuberScale(d=1.345))
        return (np.append(result.params, result.scale), result.bse)[:1]

    def median(formula, frame):
        return theirs(smf.quantreg, formula, frame, fit={})[:1]

    def two_stage():
        result = IV2SLS.from_formula(f"y ~ 1 + {RIGHT} + [d ~ z1 + z2]", frame).fit()
        return result.params, result.std_errors

    log, binomial = sm.families.links.Log(), {"family": "binomial"}
    yield race("ols", "y ~", esteq.ols, {}, {"statsmodels": partial(theirs, smf.ols)})
    yield race("ols with a factor", "y ~ group +", esteq.ols, {}, {"statsmodels": partial(theirs, smf.ols)})
    for name, outcome, options, peer in [
        ("logit", "event", binomial, discrete(smf.logit)),
        ("probit", "event", {**binomial, "link": "probit"}, discrete(smf.probit)),
        ("Poisson", "count", {"family": "poisson"}, discrete(smf.poisson)),
        ("gamma", "amount", {"family": "gamma", "link": "log"}, glm(sm.families.Gamma(log))),
        ("Tweedie", "cost", {"family": "tweedie", "power": 1.5}, glm(sm.families.Tweedie(log, 1.5))),
        ("negative binomial", "clumped", {"family": "negative_binomial"}, negative_binomial),
    ]:
        yield race(f"glm, {name},", f"{outcome} ~", esteq.glm, options, {"statsmodels": peer})
    yield race("robust", "y ~", esteq.robust, {}, {"statsmodels": huber})
    yield race("quantile", "y ~", esteq.quantile, {}, {"statsmodels": median}, rtol=1e-2)
    run = partial(ours, esteq.iv, f"y ~ {RIGHT} + [d ~ z1 + z2]", frame)
    yield Race(f"iv by formula, {size} × 11", run, [Peer("linearmodels", two_stage, target)])


def wide_ols():
    import pyfixest

    rng = np.random.default_rng(0)
    X = design(rng, 10**6, 50)
    y = X @ np.linspace(1, -1, 50) + rng.standard_normal(len(X))
    frame = pd.DataFrame(X[:, 1:], columns=[f"x{i}" for i in range(1, 50)])
    formula = "y ~ " + " + ".join(frame.columns)
    frame["y"] = y

    def fixest():
        options = {"ssc": pyfixest.ssc(k_adj=False, G_adj=False), "copy_data": False, "store_data": False}
        result = pyfixest.feols(formula, frame, vcov="hetero", **options)
        return result.coef(), result.se()

    peers = [
        Peer("statsmodels", partial(theirs, sm.OLS, y, X, hasconst=True), 8),
        Peer("pyfixest", fixest, 3),
    ]
    return Race("OLS with HC0, 10⁶ × 50", partial(ours, esteq.ols, y, X), peers)


def races():
    yield from on_a_frame(200, "200", 1)
    yield from on_a_frame(10**5, "10⁵", 2)
    yield wide_ols()
