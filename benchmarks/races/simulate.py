"""A coverage study: the same draws, estimates, sandwich errors and intervals on both sides."""

import numpy as np
from harness import Peer, Race, design
from scipy.special import expit

import esteq

REPS, TRUTH = 2000, np.array([0.3, -0.5, 0.4, 0.0, 0.2])


def generate(rng):
    X = design(rng, 500, 5)
    return (rng.random(500) < expit(X @ TRUTH)).astype(float), X


def logistic(y, X):
    return esteq.fit(lambda y, X, beta: X * (y - expit(X @ beta))[:, None], y, X, init=np.zeros(5))


def ours():
    result = esteq.simulate(generate, logistic, TRUTH, reps=REPS)
    return result.bias[0], result.se[0], result.coverage[0]


def loop():
    import statsmodels.api as sm  # here, since each worker imports this module

    rows = []
    for seed in np.random.SeedSequence(0).spawn(REPS):
        fit = sm.Logit(*generate(np.random.default_rng(seed))).fit(disp=False, cov_type="HC0")
        rows.append((fit.params - TRUTH, fit.bse))
    misses, se = np.swapaxes(rows, 0, 1)
    return misses.mean(axis=0), np.sqrt((se**2).mean(axis=0)), (abs(misses) <= 1.959964 * se).mean(axis=0)


def races():
    yield Race("simulate, 2,000 logistic replicates of 500 × 5", ours, [Peer("statsmodels in a loop", loop)])
