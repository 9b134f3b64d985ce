"""Print the coverage and length of 95% intervals from small samples, as Markdown tables.

Usage: python benchmarks/small_samples.py [TABLE [SAMPLES]], where TABLE is rows, clusters, models, joint or bootstrap.
"""

import sys
import warnings
from functools import partial

import numpy as np
from scipy.special import expit, ndtr

import esteq
from esteq.cov import Bootstrap

N = 50


def ones(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def regression(y, X, mean=lambda eta: eta, Z=None):
    init = np.zeros(X.shape[1])
    return esteq.fit(
        lambda y, X, Z, b: Z * (y - mean(X @ b))[:, None], y, X, X if Z is None else Z, init=init
    )


def mean_of(y):
    return esteq.fit(lambda y, m: y - m, y, init=0)


def weighted_effect(y, a, W):
    def psi(y, a, W, t):
        p = expit(W @ t[2:])
        return a / p * (y - t[1] - t[0]), (1 - a) / (1 - p) * (y - t[1]), W * (a - p)[:, None]

    return esteq.fit(psi, y, a, W, init=np.zeros(2 + W.shape[1]))


# Each design gives a fit, the position of its target, and the truth.


def variance(rng):
    y = rng.exponential(size=N)
    return esteq.fit(lambda y, t: (y - t[0], (y - t[0]) ** 2 - t[1]), y, init=[1, 1]), 1, 1


def ratio(rng):
    return esteq.fit(lambda y, x, r: y - r * x, rng.exponential(2, N), rng.exponential(1, N), init=1), 0, 2


def high_leverage(rng):
    x = rng.lognormal(size=N)
    return regression(x * rng.normal(size=N), ones(x)), 1, 0


def five_treated(rng):
    x = 1.0 * (np.arange(N) < 5)
    return regression((1 + x) * rng.normal(size=N), ones(x)), 1, 0


def poisson(rng):
    x = rng.normal(size=(N, 3))
    return (
        regression(rng.negative_binomial(2, 2 / (2 + np.exp(0.5 + 0.5 * x[:, 0]))), ones(x), np.exp),
        1,
        0.5,
    )


def logistic(rng):
    x = rng.normal(size=(N, 3))
    return regression(1.0 * (rng.random(N) < expit(-0.5 + 0.7 * x[:, 0])), ones(x), expit), 1, 0.7


def confounded(rng):
    x = rng.normal(size=N)
    a = 1.0 * (rng.random(N) < expit(x))
    return weighted_effect(x + a + rng.normal(size=N), a, ones(x)), 0, 1


def weak_instrument(rng):
    z, u, e = rng.normal(size=(3, N))
    return regression(0.9 * u + 0.44 * e, ones(0.35 * z + u), Z=ones(z)), 1, 0


ROWS = {
    "Log-normal mean": lambda rng: (mean_of(rng.lognormal(size=N)), 0, np.exp(0.5)),
    "Variance of exponential data": variance,
    "Proportion of 0.08": lambda rng: (mean_of(1.0 * (rng.random(N) < 0.08)), 0, 0.08),
    "Ratio of means": ratio,
    "OLS, high leverage": high_leverage,
    "OLS, five treated": five_treated,
    "Poisson, overdispersed": poisson,
    "Logistic": logistic,
    "Weighted effect": confounded,
    "Weak instrument": weak_instrument,
}


def clustered(rng, ids, share):
    """Standard normal values, with this share of their variance between clusters."""
    return np.sqrt(share) * rng.normal(size=ids[-1] + 1)[ids] + np.sqrt(1 - share) * rng.normal(size=len(ids))


def labels(count):
    return np.repeat(np.arange(count), np.geomspace(6, 90, count).round().astype(int))


def in_clusters(count, model, rng):
    ids = labels(count)
    X = ones(clustered(rng, ids, 0.5), clustered(rng, ids, 0.1))

    def flags(eta):  # correlated within clusters, with a marginal mean of exactly expit(eta)
        return 1.0 * (ndtr(clustered(rng, ids, 0.2)) < expit(eta))

    noise = clustered(rng, ids, 0.2)
    if model == "OLS, treated clusters":
        X[:, 1] = (rng.permutation(count) < 0.4 * count)[ids]
    if model.startswith("OLS"):
        return regression(X @ [1, 0.5, 0.5] + noise, X).with_cov(cluster=ids), 1, 0.5
    if model == "Logistic":
        return regression(flags(X @ [0, 0.5, 0.5]), X, expit).with_cov(cluster=ids), 1, 0.5
    if model == "Median regression":
        return esteq.quantile(X @ [1, 0.5, 0.5] + noise, X, cluster=ids), 1, 0.5
    if model == "Cox":
        return cox(-np.log(ndtr(noise)), X[:, 1], cluster=ids), 0, 0.5
    a = flags(X @ [0, 0.4, 0.4])
    return weighted_effect(0.5 * a + X @ [1, 0.5, 0.5] + noise, a, X).with_cov(cluster=ids), 0, 0.5


def cox(exponential, x, **options):
    time = exponential * np.exp(-0.5 * x)
    return esteq.cox("Surv(t, e) ~ x", {"t": time.clip(max=2), "e": time < 2, "x": x}, **options)


def correlation(rng):
    x, e = rng.normal(size=(2, 20))

    def psi(x, y, t):
        return (
            x - t[0],
            y - t[1],
            (x - t[0]) ** 2 - t[2],
            (y - t[1]) ** 2 - t[3],
            (x - t[0]) * (y - t[1]) - t[4],
        )

    fit = esteq.fit(psi, x, 0.6 * x + 0.8 * e, init=np.ones(5))
    return fit.transform(lambda t: t[4] / np.sqrt(t[2] * t[3])), 0, 0.6


def two_moments(rng):
    z, u = rng.normal(size=(N, 3)), rng.normal(size=N)
    X, y = ones(z.sum(axis=1) / 2 + u), (u + rng.normal(size=N)) * (1 + abs(z[:, 0]))
    return esteq.gmm(lambda y, X, Z, b: Z * (y - X @ b)[:, None], y, X, ones(z), init=[0, 0]), 1, 0


CLUSTERS = {
    f"{model}, {count} clusters": partial(in_clusters, count, model)
    for count in (10, 15)
    for model in ("OLS", "OLS, treated clusters", "Logistic", "Weighted effect")
}
# These took no part in choosing the method.
MODELS = {
    "Correlation, 20 rows": correlation,
    "Mean of t(3), 15 rows": lambda rng: (mean_of(rng.standard_t(3, 15)), 0, 0),
    "Two-step GMM, 50 rows": two_moments,
    "Cox, 25 rows": lambda rng: (cox(rng.exponential(size=25), rng.normal(size=25), cov="HC0"), 0, 0.5),
    "Cox, 10 clusters": partial(in_clusters, 10, "Cox"),
    "Median regression, 50 rows": lambda rng: (
        esteq.quantile(rng.normal(size=N), ones(rng.normal(size=N))),
        1,
        0,
    ),
    "Median regression, 10 clusters": partial(in_clusters, 10, "Median regression"),
}


def under(cov):
    return lambda fit, seed: (fit if cov is None else fit.with_cov(cov)).conf_int()


def drawn(kind, method):
    return lambda fit, seed: fit.with_cov(Bootstrap(399, kind, seed=seed, workers=1)).conf_int(method=method)


SMALL = {"small-sample": under("small-sample")}
TABLES = {
    "rows": (ROWS, {"HC0": under(None), "HC3": under("HC3"), **SMALL}, 4000),
    "clusters": (
        CLUSTERS,
        {"CR1": under(None), "CR2": under("CR2"), **SMALL, "Wild": drawn("wild", "wald")},
        1000,
    ),
    "models": (MODELS, {"HC0 or CR1": under(None), **SMALL}, 600),
    "bootstrap": (
        {name: ROWS[name] for name in list(ROWS)[:2]},
        {"HC0": under(None), **{method: drawn("pairs", method) for method in ("percentile", "bootstrap-t")}},
        300,
    ),
}


def limits(design, methods, seed):
    """Each method's limits less the truth; NaN where it, or the fit, was refused."""
    found = np.full((len(methods), 2), np.nan)
    try:
        fit, place, truth = design(np.random.default_rng(seed))
    except esteq.EsteqError:
        return found
    for row, method in enumerate(methods.values()):
        try:
            found[row] = method(fit, seed)[place] - truth
        except esteq.EsteqError:
            continue
    return found


def coverage_table(designs, methods, samples):
    """Coverage in percent among the samples with an interval, and the median length over the first column's."""
    print(f"| Estimator | {' | '.join(methods)} |\n|---|{'--:|' * len(methods)}")
    for name, design in designs.items():
        low, high = np.transpose([limits(design, methods, seed) for seed in range(samples)])
        covers = ((low <= 0) & (high >= 0)).sum(axis=1) / (~np.isnan(low)).sum(axis=1)
        lengths = np.nanmedian(high - low, axis=1)
        cells = [
            f"{100 * c:.1f} ({length / lengths[0]:.2f})" for c, length in zip(covers, lengths, strict=True)
        ]
        print(f"| {name} | {100 * covers[0]:.1f} | {' | '.join(cells[1:])} |", flush=True)


def joint_table(samples=1000):
    """How often a 5% Wald test rejects that q slopes are zero, when they are."""
    print("| Units | Restrictions | HC0 or CR1 | small-sample |\n|---|--:|--:|--:|")
    for units, ids in {
        "30 rows": np.arange(30),
        "10 clusters": labels(10),
        "15 clusters": labels(15),
    }.items():
        for q in (2, 5):
            pvalues = []
            for rng in map(np.random.default_rng, range(samples)):
                X = ones(*(clustered(rng, ids, 0.5) for _ in range(q)))
                fit = esteq.ols(clustered(rng, ids, 0.2), X, cov="HC0")
                fit = fit if "rows" in units else fit.with_cov(cluster=ids)
                pvalues.append([each[1:].wald().pvalue for each in (fit, fit.with_cov("small-sample"))])
            rates = 100 * np.mean(np.array(pvalues) < 0.05, axis=0)
            print(f"| {units} | {q} | {rates[0]:.1f} | {rates[1]:.1f} |", flush=True)


def main(table=None, samples=None):
    warnings.simplefilter("ignore", RuntimeWarning)
    for name in [table] if table else [*TABLES, "joint"]:
        if name == "joint":
            joint_table(int(samples or 1000))
        else:
            designs, methods, default = TABLES[name]
            coverage_table(designs, methods, int(samples or default))
        print()


if __name__ == "__main__":
    main(*sys.argv[1:])
