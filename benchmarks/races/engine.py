"""A user's own ψ, from data to standard errors."""

import math

import numpy as np
import statsmodels.api as sm
from delicatessen import MEstimator
from harness import Peer, Race, design
from scipy.special import expit

import esteq


def logistic(y, X, beta):
    return X * (y - expit(X @ beta))[:, None]


def logistic_data(n, p):
    rng = np.random.default_rng(n + p)
    X = design(rng, n, p)
    return (rng.random(n) < expit(X @ rng.normal(size=p) / math.sqrt(p))).astype(float), X


def ours(psi, *data, init, entry=esteq.fit, **options):
    def run():
        fit = entry(psi, *data, init=init, **options)
        return fit.params, fit.se

    return run


def delicatessen(rows, p, target, init=None):
    """Its fastest solver here is hybr, and its default derivative is faster than its exact one."""

    def run():
        fit = MEstimator(rows, init=np.zeros(p) if init is None else init)
        fit.estimate(solver="hybr")
        return fit.theta, np.sqrt(np.diag(fit.variance))

    return Peer("delicatessen", run, target, 1e-4)


def statsmodels(model, target, name="statsmodels Logit"):
    def run():
        fit = model().fit(disp=0, cov_type="HC0")
        return fit.params, fit.bse

    return Peer(name, run, target)


def logistic_race(n, p, size, *, built_in=None, custom=None):
    y, X = logistic_data(n, p)
    peers = (
        [statsmodels(lambda: sm.Logit(y, X, check_rank=False, hasconst=True), built_in)] if built_in else []
    )
    peers += [delicatessen(lambda theta: X.T * (y - expit(X @ theta)), p, custom)] if custom else []
    return Race(f"Logistic ψ, {size}", ours(logistic, y, X, init=np.zeros(p)), peers)


def aipw(y, a, W, X, X1, X0, t, xp=np, expit=expit):
    k = W.shape[1]
    alpha, beta = t[3 : 3 + k], t[3 + k :]
    pi, m1, m0 = expit(W @ alpha), X1 @ beta, X0 @ beta
    return xp.column_stack(
        [
            xp.ones(len(y)) * (t[1] - t[2] - t[0]),
            m1 + a * (y - m1) / pi - t[1],
            m0 + (1 - a) * (y - m0) / (1 - pi) - t[2],
            W * (a - pi)[:, None],
            X * (y - X @ beta)[:, None],
        ]
    )


def jax_by_hand(psi, data, p, target):
    """Newton's method and the sandwich, each compiled before the clock starts."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    data = [jnp.asarray(x) for x in data]

    def rows(t, data):
        return psi(*data, t, jnp, jax.nn.sigmoid)

    def total(t, data):
        return rows(t, data).sum(axis=0)

    step = jax.jit(lambda t, data: jnp.linalg.solve(jax.jacfwd(total)(t, data), total(t, data)))

    @jax.jit
    def errors(t, data):
        inverse, scores = jnp.linalg.inv(jax.jacfwd(total)(t, data)), rows(t, data)
        return jnp.sqrt(jnp.diag(inverse @ (scores.T @ scores) @ inverse.T))

    def run():
        t, move = jnp.zeros(p), jnp.ones(p)
        while abs(move).max() > 1e-6:
            t = t - (move := step(t, data))
        return np.asarray(t), np.asarray(errors(t, data))

    run()
    return Peer("JAX by hand, compiled beforehand", run, target)


def aipw_race(n=200_000):
    a, W = logistic_data(n, 10)
    X, X1, X0 = (np.column_stack([W[:, :9], arm]) for arm in (a, np.ones(n), np.zeros(n)))
    data = X @ np.linspace(-1, 1, 10) + np.random.default_rng(0).normal(size=n), a, W, X, X1, X0
    peers = [delicatessen(lambda theta: aipw(*data, theta).T, 23, 50), jax_by_hand(aipw, data, 23, 10)]
    return Race("AIPW ψ, 2·10⁵ rows, 23 parameters", ours(aipw, *data, init=np.zeros(23)), peers)


def unrecordable_race(n, p, size):
    y, X = logistic_data(n, p)

    def psi(y, X, beta):
        return logistic(y, X, np.array([float(b) for b in beta]))

    peer = delicatessen(lambda theta: psi(y, X, theta).T, p, 1)
    return Race(f"A ψ that cannot be recorded, {size}", ours(psi, y, X, init=np.zeros(p)), [peer])


def likelihood_race(n, p, size):
    y, X = logistic_data(n, p)

    def loglik(y, X, beta):
        eta = X @ beta
        return y * eta - np.logaddexp(0, eta)

    by_hand = Peer("esteq with the score by hand", ours(logistic, y, X, init=np.zeros(p)), 1 / 1.5)
    return Race(f"Logistic `mle`, {size}", ours(loglik, y, X, init=np.zeros(p), entry=esteq.mle), [by_hand])


def races():
    yield logistic_race(500, 5, "500 × 5", built_in=1, custom=2)
    yield logistic_race(10_000, 10, "10⁴ × 10", built_in=2)
    yield logistic_race(100_000, 20, "10⁵ × 20", built_in=2, custom=40)
    yield logistic_race(1_000_000, 50, "10⁶ × 50", built_in=5)
    yield aipw_race()
    yield unrecordable_race(500, 5, "500 × 5")
    yield unrecordable_race(100_000, 10, "10⁵ × 10")
    yield likelihood_race(500, 5, "500 × 5")
    yield likelihood_race(100_000, 20, "10⁵ × 20")
