"""The same engine through other interfaces, sizes and ψ than those of the headline rows."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import statsmodels.api as sm
from harness import Peer, Race
from races.engine import delicatessen, logistic, logistic_data, ours, statsmodels
from scipy import stats
from scipy.optimize import curve_fit
from scipy.special import expit, gammaln, log_ndtr, logsumexp

import esteq

N = 100_000
FIRST_CALL = """
import numpy as np
X = np.random.default_rng(0).normal(size=(1000, 5))
y = 1.0 * (X[:, 0] + np.sin(np.arange(1000)) > 0)
"""


def logit(y, X, target=2):
    return statsmodels(lambda: sm.Logit(y, X, check_rank=False, hasconst=True), target)


def interfaces():
    (y, X), init = logistic_data(N, 10), np.zeros(10)
    for name, matrix in {
        "Fortran order": np.asfortranarray(X),
        "float32": X.astype(np.float32),
        "integers": np.round(3 * X).astype(int),
        "pandas": pd.DataFrame(X),
    }.items():
        yield Race(f"Logistic ψ, 10⁵ × 10, {name}", ours(logistic, y, matrix, init=init), [logit(y, matrix)])
    for name, run in {
        "polars": ours(logistic, pl.Series(y), pl.DataFrame(X), init=init),
        "a closure": ours(lambda beta: logistic(y, X, beta), init=init),
        "named parameters": ours(lambda y, X, t: {"b": logistic(y, X, t["b"])}, y, X, init={"b": init}),
        "`rowwise`": ours(esteq.rowwise(lambda y, x, beta: x * (y - expit(x @ beta))), y, X, init=init),
    }.items():
        yield Race(f"Logistic ψ, 10⁵ × 10, {name}", run, [logit(y, X)])


def sizes():
    for n, p, size in [(100, 2, "100 × 2"), (10**7, 3, "10⁷ × 3"), (20_000, 1000, "2·10⁴ × 1,000")]:
        y, X = logistic_data(n, p)
        yield Race(
            f"Logistic ψ, {size}", ours(logistic, y, X, init=np.zeros(p)), [logit(y, X, 1 + (n > 100))]
        )
    y, X = logistic_data(2_000_000, 5)
    for count, name in [(10, "10"), (10**6, "10⁶")]:
        ids = np.arange(len(y)) % count

        def theirs(ids=ids):
            options = {"groups": ids, "use_correction": False}
            fit = sm.Logit(y, X, check_rank=False).fit(disp=0, cov_type="cluster", cov_kwds=options)
            return fit.params, fit.bse

        run = ours(logistic, y, X, init=np.zeros(5), cluster=ids, cov="CR0")
        yield Race(f"Logistic ψ, 2·10⁶ × 5, {name} clusters", run, [Peer("statsmodels Logit", theirs)])


def negative_binomial(y, X, t):
    mu, k = np.exp(X @ t[:-1]), 1 / t[-1]
    return gammaln(y + k) - gammaln(k) + k * np.log(k / (k + mu)) + y * np.log(mu / (k + mu))


def five_models(y, a, seen, count, X, t):
    """Models for treatment, follow-up, a count and the outcome, then a weighted mean."""
    treated, followed, rate, outcome = (X @ t[i : i + 5] for i in range(0, 20, 5))
    weight = seen * a / (expit(treated) * expit(followed))
    residuals = a - expit(treated), seen - expit(followed), count - np.exp(rate), weight * (y - outcome)
    return np.column_stack([*(X * r[:, None] for r in residuals), outcome * np.exp(rate) - t[20]])


def within(y, X, g, beta):
    r = y - X @ beta
    return X * (r - (np.bincount(g, r) / np.bincount(g))[g])[:, None]


def multinomial(Y, X, B):
    eta = np.column_stack([np.zeros(len(X)), X @ B.T])
    return (Y * eta).sum(axis=1) - logsumexp(eta, axis=1)


def term_by_term(y, u, v, w, b):
    r = y - expit(b[0] + b[1] * u + b[2] * v + b[3] * w)
    return r, r * u, r * v, r * w


def with_effects(count, x, g, t):
    eta = t["effect"][g] + t["slope"] * x
    return count * eta - np.exp(eta)


def likelihoods(n, size):
    """Models that statsmodels has built in, written as a user would."""
    rng, (a, X), target = np.random.default_rng(0), logistic_data(n, 5), 1 + (n >= 10_000)
    count = rng.poisson(np.exp(0.5 + X[:, 1] / 3))
    category = np.argmax(np.outer(X[:, 1], [0, 1, -1, 0.5]) + rng.gumbel(size=(n, 4)), axis=1)

    def race(name, f, data, init, model, y, design=X, entry=esteq.mle):
        def theirs():
            fit = model(y, design, check_rank=False).fit(disp=0, cov_type="HC0")
            return fit.params.T.ravel(), fit.bse.T.ravel()

        peer = Peer(f"statsmodels {model.__name__}", theirs, target)
        return Race(f"{name}, {size} rows", ours(f, *data, init=init, entry=entry), [peer])

    def probit(a, X, b):
        return log_ndtr((2 * a - 1) * (X @ b))

    def poisson(count, X, b):
        return stats.poisson.logpmf(count, np.exp(X @ b))

    yield race("Probit `mle`", probit, (a, X), np.zeros(5), sm.Probit, a)
    yield race("Poisson `mle` by `scipy.stats`", poisson, (count, X), np.zeros(5), sm.Poisson, count)
    yield race(
        "Multinomial `mle`", multinomial, (np.eye(4)[category], X), np.zeros((3, 5)), sm.MNLogit, category
    )
    columns = a, *X[:, 1:4].T.copy()
    yield race(
        "Logistic ψ, term by term",
        term_by_term,
        columns,
        np.zeros(4),
        sm.Logit,
        a,
        X[:, :4].copy(),
        esteq.fit,
    )
    g = np.arange(n) % (levels := min(200, n // 50))
    init, dummies = {"effect": np.zeros(levels), "slope": 0}, np.column_stack([np.eye(levels)[g], X[:, 1]])
    yield race(
        f"Poisson `mle`, {levels} effects",
        with_effects,
        (count, X[:, 1], g),
        init,
        sm.Poisson,
        count,
        dummies,
    )


def curves(n, size):
    rng = np.random.default_rng(0)
    dose = np.exp(rng.normal(size=n))
    response = 1 + 3 * dose / (1 + dose) + rng.normal(size=n)

    options = {} if n > 10_000 else {"ftol": 1e-11}  # on few rows, its default stops short of four digits

    def theirs():
        params, cov = curve_fit(lambda x, a, b, c: a + b * x / (c + x), dose, response, [0, 1, 2], **options)
        return params, np.sqrt(np.diag(cov))

    def curve(x, b):
        return b[0] + b[1] * x / (b[2] + x)

    run = ours(curve, response, dose, init=[0, 1, 2], entry=esteq.nls, cov="model")
    yield Race(
        f"`nls`, 3 parameters, {size} rows", run, [Peer("SciPy curve_fit", theirs, 1 + (n >= 10_000), 1e-4)]
    )


def other_psi():
    rng, (a, X) = np.random.default_rng(0), logistic_data(N, 5)
    y, count = X.sum(axis=1) + rng.normal(size=N), rng.negative_binomial(3, 3 / (3 + np.exp(1 + X[:, 1] / 3)))

    def counts():
        fit = sm.NegativeBinomial(count, X, check_rank=False).fit(disp=0, cov_type="HC0", gtol=1e-7)
        return fit.params, fit.bse

    run = ours(negative_binomial, count, X, init=[0, 0, 0, 0, 0, 1], entry=esteq.mle)
    yield Race("Negative binomial `mle`, 10⁵ × 5", run, [Peer("statsmodels", counts, rtol=1e-4)])

    data = y, a, 1.0 * (rng.random(N) < 0.8), count, X
    peer = delicatessen(lambda theta: five_models(*data, theta).T, 21, 2)
    yield Race("A stack of five models, 10⁵ rows", ours(five_models, *data, init=np.zeros(21)), [peer])

    g, Z = np.arange(N) // 10, X[:, 1:].copy()
    peer = delicatessen(lambda theta: np.add.reduceat(within(y, Z, g, theta), np.arange(0, N, 10)).T, 4, 2)
    run = ours(within, y, Z, g, init=np.zeros(4), cluster=g, cov="CR0")
    yield Race("A ψ that mixes rows inside clusters, 10⁵ × 4", run, [peer])


def fresh_process(code):
    command = [sys.executable, "-c", f"{FIRST_CALL}{code}\nprint(*se)"]
    return lambda: (np.array(subprocess.check_output(command, text=True).split(), float),)


def races():
    yield from interfaces()
    yield from sizes()
    yield from other_psi()
    for n, size in [(500, "500"), (10_000, "10⁴"), (N, "10⁵")]:
        yield from likelihoods(n, size)
        yield from curves(n, size)
    psi = "X.T * (y - 1 / (1 + np.exp(-(X @ theta))))"
    mine = f"import esteq\nse = esteq.fit(lambda theta: {psi}, init=np.zeros(5)).se"
    theirs = (
        f"from delicatessen import MEstimator\nfit = MEstimator(lambda theta: {psi}, init=[0] * 5)\n"
        "fit.estimate()\nse = np.sqrt(np.diag(fit.variance))"
    )
    peer = Peer("delicatessen", fresh_process(theirs), target=1, rtol=1e-4)
    yield Race("A first fit in a new process, with imports", fresh_process(mine), [peer])
