"""Size and power of the tests in `Fit.compare`. Prints a Markdown table of rejection rates at the 5% level.

Usage: python benchmarks/cross_check.py [REPLICATES]
"""

import sys

import numpy as np
from scipy.special import expit

import esteq

BETA = np.array([0.3, 0.7, -0.5, 0.4])


def least_squares(y, X):
    return esteq.ols(y, X).compare("model", "HC0")


def glm(family, **options):
    return lambda y, X: esteq.glm(y, X, family=family, **options).compare("model", "HC0")


def linear(noise, fan=0.0):
    return lambda rng, X: X @ BETA + noise(rng, len(X)) * np.sqrt(1 + fan * X[:, 1] ** 2)


def normal(rng, n):
    return rng.standard_normal(n)


def binary(bend=0.0):
    return lambda rng, X: 1.0 * (rng.random(len(X)) < expit(X @ BETA + bend * (X[:, 1] ** 2 - 1)))


def counts(mixed=False):
    return lambda rng, X: rng.poisson(np.exp(X @ BETA) * (rng.gamma(4, 1 / 4, len(X)) if mixed else 1))


def gamma(fan=0.0):
    def draw(rng, X):
        shape = 5 / (1 + fan * X[:, 1] ** 2)
        return rng.gamma(shape, np.exp(X @ BETA) / shape)

    return draw


# The model, the data, whether the model's covariance is right for them, the outcome and the comparison.
SCENARIOS = [
    ("OLS", "normal errors", True, linear(normal), least_squares),
    ("OLS", "t(5) errors", True, linear(lambda rng, n: rng.standard_t(5, n)), least_squares),
    ("OLS", "exponential errors", True, linear(lambda rng, n: rng.exponential(size=n)), least_squares),
    ("Logistic", "as modelled", True, binary(), glm("binomial")),
    ("Poisson", "as modelled", True, counts(), glm("poisson")),
    ("Gamma", "as modelled", True, gamma(), glm("gamma", link="log")),
    ("OLS", "variance 1 + x²/2", False, linear(normal, 0.5), least_squares),
    ("Logistic", "x² left out", False, binary(0.5), glm("binomial")),
    ("Poisson", "negative binomial", False, counts(mixed=True), glm("poisson")),
    ("Gamma", "dispersion ∝ 1 + x²", False, gamma(1), glm("gamma", link="log")),
]


def pvalues(rng, n, outcome, compare):
    X = np.column_stack([np.ones(n), rng.standard_normal((n, 2)), rng.random(n) < 0.3])
    compared = compare(outcome(rng, X), X)
    return compared.white.pvalue, compared.white.permutation_pvalue or np.nan, *compared.rav_pvalues[[1, 3]]


def rate(column):
    return "" if np.isnan(column).all() else f"{np.mean(column <= 0.05):.1%}"


def main(replicates=1000):
    print("| Model | Data | Measures | n | White | White, permuted | RAV of x | RAV of the dummy |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for seed, (model, data, right, outcome, compare) in enumerate(SCENARIOS):
        for n in (100, 500) if right else (500,):
            rng = np.random.default_rng([seed, n])
            found = np.array([pvalues(rng, n, outcome, compare) for _ in range(replicates)])
            cells = model, data, "size" if right else "power", str(n), *map(rate, found.T)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
