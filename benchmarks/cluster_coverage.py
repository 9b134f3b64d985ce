"""Print the coverage of 95% intervals with 15 unequal clusters, as a Markdown table.

Usage: python benchmarks/cluster_coverage.py [REPLICATES]
"""

import sys

import numpy as np
from scipy.special import expit, ndtr

import esteq

SIZES = np.round(np.geomspace(8, 120, 15)).astype(int)
IDS = np.repeat(np.arange(15), SIZES)
KINDS = ("CR0", "CR1", "CR2", "CR3", "FG")


def clustered(rng, share):
    """Standard normal values, with this share of their variance between clusters."""
    return np.sqrt(share) * rng.normal(size=15)[IDS] + np.sqrt(1 - share) * rng.normal(size=len(IDS))


def design(rng):
    return np.column_stack([np.ones(len(IDS)), clustered(rng, 0.5), clustered(rng, 0.1)])


def logistic_draws(rng, eta):
    """Outcomes that are correlated within clusters, and whose marginal mean is exactly expit(eta)."""
    return 1.0 * (ndtr(clustered(rng, 0.2)) < expit(eta))


def ols(rng):
    X = design(rng)
    y = X @ [1, 0.5, 0.5] + clustered(rng, 0.2)
    return esteq.fit(lambda y, X, b: X * (y - X @ b)[:, None], y, X, init=np.zeros(3)), 1


def logistic(rng):
    X = design(rng)
    y = logistic_draws(rng, X @ [0, 0.5, 0.5])
    return esteq.fit(lambda y, X, b: X * (y - expit(X @ b))[:, None], y, X, init=np.zeros(3)), 1


def ipw(rng):
    def psi(y, a, W, t):
        pi = expit(W @ t[2:])
        return a / pi * (y - t[0] - t[1]), (1 - a) / (1 - pi) * (y - t[1]), W * (a - pi)[:, None]

    W = design(rng)
    a = logistic_draws(rng, W @ [0, 0.4, 0.4])
    y = 0.5 * a + W @ [1, 0.5, 0.5] + clustered(rng, 0.2)
    return esteq.fit(psi, y, a, W, init=np.zeros(5)), 0


def covers(draw, seed):
    """Whether each kind's interval holds the target, which is 0.5 in every model."""
    fit, target = draw(np.random.default_rng(seed))
    limits = (fit.with_cov(kind, cluster=IDS)[target].conf_int()[0] for kind in KINDS)
    return [low <= 0.5 <= high for low, high in limits]


def main(replicates=2000):
    print(f"| Estimator | {' | '.join(KINDS)} |\n|---|{'--:|' * len(KINDS)}")
    for name, draw in {"OLS slope": ols, "Logistic slope": logistic, "Stacked IPW effect": ipw}.items():
        rates = np.mean([covers(draw, seed) for seed in range(replicates)], axis=0)
        print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
