"""999 bootstrap refits of a user's own ψ, with the drawing of the resamples, against loops that start warm."""

import numpy as np
import statsmodels.api as sm
from delicatessen import MEstimator
from harness import Peer, Race
from races.engine import aipw, logistic, logistic_data

import esteq
from esteq.cov import Bootstrap

REPLICATES = 999
MONTE_CARLO = 0.15  # each side draws its own resamples, so their errors agree only so far


def ours(psi, *data, init):
    fit = esteq.fit(psi, *data, init=init)
    return fit.params, lambda: (fit.with_cov(Bootstrap(REPLICATES, seed=1)).se,)


def loop(refit, n):
    def run():
        rng = np.random.default_rng(1)
        return (np.std([refit(rng.integers(n, size=n)) for _ in range(REPLICATES)], axis=0, ddof=1),)

    return run


def logistic_race(n, p, target):
    y, X = logistic_data(n, p)
    start, run = ours(logistic, y, X, init=np.zeros(p))

    def refit(rows):
        return sm.Logit(y[rows], X[rows]).fit(start_params=start, disp=0).params

    peer = Peer("statsmodels Logit in a loop", loop(refit, n), target, MONTE_CARLO)
    return Race(f"999 bootstrap refits of a logistic ψ, {n:,} × {p}", run, [peer])


def aipw_race(n=500):
    a, W = logistic_data(n, 4)
    X, X1, X0 = (np.column_stack([W, arm]) for arm in (a, np.ones(n), np.zeros(n)))
    data = X @ np.linspace(-1, 1, 5) + np.random.default_rng(0).normal(size=n), a, W, X, X1, X0
    start, run = ours(aipw, *data, init=np.zeros(12))

    def refit(rows):
        resample = [column[rows] for column in data]
        fit = MEstimator(lambda theta: aipw(*resample, theta).T, init=start)
        fit.estimate(solver="hybr")
        return fit.theta

    peer = Peer("delicatessen in a loop", loop(refit, n), 15, MONTE_CARLO)
    return Race(f"999 bootstrap refits of an AIPW ψ, {n} rows, 12 parameters", run, [peer])


def races():
    yield logistic_race(500, 5, 15)
    yield logistic_race(5000, 10, 8)
    yield aipw_race()
