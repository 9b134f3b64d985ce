"""gee, cox and ate, from a frame to estimates and errors."""

from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import Peer, Race, design
from lifelines import CoxPHFitter
from scipy.special import expit
from statsmodels.treatment.treatment_effects import TreatmentEffect

import esteq

COLUMNS = ["x1", "x2", "x3", "x4"]
TERMS = " + ".join(COLUMNS)


def simulated(n):
    rng = np.random.default_rng(0)
    X = design(rng, n, 5)
    eta, cluster = X @ [0.2, 0.4, -0.3, 0.2, 0.1], np.arange(n) // 5
    a = rng.binomial(1, expit(eta))
    return pd.DataFrame(X[:, 1:], columns=COLUMNS).assign(
        cluster=cluster,
        ill=rng.binomial(1, expit(eta + rng.normal(size=n // 5)[cluster])),
        days=np.ceil(200 * rng.exponential(np.exp(-eta))),
        died=rng.binomial(1, 0.7, n),
        a=a,
        y=a + eta + rng.normal(size=n),
    )


def our_gee(frame, correlation):
    options = {"cluster": "cluster", "family": "binomial", "correlation": correlation, "cov": "CR0"}
    fit = esteq.gee(f"ill ~ {TERMS}", frame, **options)
    return fit.params, fit.se


def their_gee(frame, correlation):
    structure = getattr(sm.cov_struct, correlation.capitalize())()
    fit = smf.gee(
        f"ill ~ {TERMS}", "cluster", frame, family=sm.families.Binomial(), cov_struct=structure
    ).fit()
    return fit.params, fit.bse


def our_cox(frame):
    """With model-based errors, since both peers' robust ones take far longer."""
    fit = esteq.cox(f"Surv(days, died) ~ {TERMS}", frame, cov="model")
    return fit.params, fit.se


def phreg(frame):
    fit = smf.phreg(f"days ~ {TERMS}", frame, status="died", ties="efron").fit()
    return fit.params, fit.bse


def lifelines(frame):
    fit = CoxPHFitter().fit(frame[["days", "died", *COLUMNS]], "days", "died")
    return fit.params_, fit.standard_errors_


def our_ate(frame):
    fit = esteq.ate(f"y ~ {TERMS}", frame, treatment="a", method="ipw")
    return fit.params[:1], fit.se[:1]


def their_ate(frame):
    propensity = smf.logit(f"a ~ {TERMS}", frame).fit(disp=False)
    fit = TreatmentEffect(smf.ols("y ~ 1", frame), frame.a.to_numpy(), results_select=propensity).ipw()
    return fit.effect[:1], fit.sd[:1]


def races():
    for n in (200, 100_000):
        frame, small = simulated(n), n == 200
        for correlation in ("independence", "exchangeable"):
            # statsmodels takes the number of coefficients off the counts behind its correlation.
            peer = Peer(
                "statsmodels", partial(their_gee, frame, correlation), 1 if small else 20, rtol=2 / n + 1e-5
            )
            yield Race(f"gee, {correlation}, {n:,} rows", partial(our_gee, frame, correlation), [peer])
        target = 1 if small else 2
        peers = [
            Peer("statsmodels", partial(phreg, frame), target),
            Peer("lifelines", partial(lifelines, frame), target, rtol=1e-3),
        ]
        yield Race(f"cox, {n:,} rows", partial(our_cox, frame), peers)
        peer = Peer("statsmodels", partial(their_ate, frame), target, rtol=1e-3)
        yield Race(f"ate by weighting, {n:,} rows", partial(our_ate, frame), [peer])
