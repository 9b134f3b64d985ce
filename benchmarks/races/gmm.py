"""Two-step GMM from a user's ψ, against linearmodels' built-in estimator."""

import numpy as np
from harness import Peer, Race, design
from linearmodels.iv import IVGMM

import esteq


def psi(y, X, Z, beta):
    return Z * (y - X @ beta)[:, None]


def race(n, p, q):
    rng = np.random.default_rng(0)
    Z, shared = design(rng, n, q), rng.standard_normal(n)
    X = np.column_stack([Z[:, : p - 1], Z[:, p - 1 :].mean(axis=1) + shared])
    y = X.sum(axis=1) + (shared + rng.standard_normal(n)) * (1 + abs(Z[:, 1]))

    def ours():
        fit = esteq.gmm(psi, y, X, Z, init=np.zeros(p), windmeijer=False)
        return fit.params, fit.se, fit.j_test().statistic

    def linearmodels():
        fit = IVGMM(y, X[:, :-1], X[:, -1], Z[:, p - 1 :]).fit()
        return fit.params, fit.std_errors, fit.j_stat.stat

    return Race(f"Two-step GMM, {n:,} × {p}, {q} moments", ours, [Peer("linearmodels", linearmodels)])


def races():
    yield race(500, 4, 6)
    yield race(100_000, 10, 15)
