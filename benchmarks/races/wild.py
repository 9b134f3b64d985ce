"""The wild cluster bootstrap-t from data to p-value, against wildboottest, which pyfixest also calls."""

import numpy as np
from harness import Peer, Race, design
from wildboottest.wildboottest import WildboottestCL

import esteq

DRAWS = 9999


def race(n, p, clusters):
    rng = np.random.default_rng(0)
    X, labels = design(rng, n, p), rng.integers(clusters, size=n)
    y = X[:, 2:].sum(axis=1) + rng.standard_normal(clusters)[labels] + rng.standard_normal(n)

    def ours():
        test = esteq.ols(y, X, cluster=labels, cov="CR1S").wild_test(1, draws=DRAWS, seed=1)
        return test.statistic, test.pvalue

    def wildboottest():
        test = WildboottestCL(X, y, labels, np.eye(p)[1], DRAWS, seed=1)
        test.get_scores("11", impose_null=True)
        test.get_weights("rademacher")
        for step in ("numer", "denom", "tboot", "vcov", "tstat", "pvalue"):
            getattr(test, f"get_{step}")()
        return test.t_stat, test.pvalue

    # The two draw different signs, so their p-values agree only to the error of simulation.
    peer = Peer("wildboottest", wildboottest, rtol=0.05)
    return Race(f"Wild bootstrap test, {n:,} × {p}, {clusters} clusters", ours, [peer])


def races():
    yield race(100_000, 10, 12)
    yield race(100_000, 10, 50)
