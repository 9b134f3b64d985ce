"""How often `wild_test` rejects a true null, and how often a score set covers the truth.

Usage: python benchmarks/tests_and_sets.py [samples] [wild | sets]
"""

import sys

import numpy as np
from scipy.special import expit

import esteq

ROWS = 500


def with_ones(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def unequal_clusters(count):
    """Labels of clusters whose sizes grow geometrically, the largest ten times the smallest."""
    sizes = np.geomspace(1, 10, count)
    return np.repeat(np.arange(count), np.round(ROWS * sizes / sizes.sum()).astype(int))


def shared(rng, labels, share):
    """Standard normal values with this correlation within clusters."""
    return share**0.5 * rng.normal(size=labels.max() + 1)[labels] + (1 - share) ** 0.5 * rng.normal(
        size=len(labels)
    )


def least_squares(rng, labels):
    x, w = shared(rng, labels, 0.7), shared(rng, labels, 0.3)
    return esteq.ols(1 + w + shared(rng, labels, 0.3), with_ones(x, w), cluster=labels), 1, 0


def treated_clusters(rng, labels):
    treated, w = rng.permutation(labels.max() + 1)[labels] % 2, shared(rng, labels, 0.3)
    return esteq.ols(1 + w + shared(rng, labels, 0.3), with_ones(treated, w), cluster=labels), 1, 0


def logistic(rng, labels):
    x, w = shared(rng, labels, 0.7), shared(rng, labels, 0.3)
    y = 1.0 * (0.7 * w + 1.7 * shared(rng, labels, 0.3) > 0.5)
    return esteq.glm(y, with_ones(x, w), family="binomial", cluster=labels), 1, 0


def weighted_effect(rng, labels):
    def psi(y, a, W, t):
        p = expit(W @ t[:2])
        return W * (a - p)[:, None], (1 - a) / (1 - p) * (y - t[2]), a / p * (y - t[2] - t[3])

    x = shared(rng, labels, 0.3)
    a = 1.0 * (rng.random(len(x)) < expit(x))
    y = x + a * (1 + 0.5 * shared(rng, labels, 1)) + shared(rng, labels, 0.3)
    return esteq.fit(psi, y, a, with_ones(x), init=[0, 1, 0, 1], cluster=labels), 3, 1


def instrumented(rng, labels):
    z, u = shared(rng, labels, 0.5), shared(rng, labels, 0.3)
    x = 0.5 * z + u
    y = x + 0.8 * u + 0.6 * shared(rng, labels, 0.3)
    return esteq.iv(y, with_ones(x), with_ones(z), cluster=labels), 1, 1


def sizes(samples):
    print(f"{'Rejected at 5%':20}{'clusters':>9}{'CR1':>7}{'wild':>7}")
    for design in (least_squares, treated_clusters, logistic, weighted_effect, instrumented):
        for count in (10, 15):
            rng, labels, pvalues = np.random.default_rng(count), unequal_clusters(count), []
            for _ in range(samples):
                fit, place, truth = design(rng, labels)
                fit = fit.with_cov(withhold=False)
                wild = fit.wild_test(place, truth, draws=399, seed=rng)
                pvalues.append([fit[place].wald(value=truth).pvalue, wild.pvalue])
            plain, wild = 100 * (np.array(pvalues) <= 0.05).mean(axis=0)
            print(f"{design.__name__:20}{count:9}{plain:7.1f}{wild:7.1f}")


def coverage(samples, n=200):
    print(f"{'Covered by 95%':20}{'instruments':>12}{'Wald':>7}{'set':>7}{'unbounded':>11}")
    for name, strength, count in [
        ("irrelevant", 0, 1),
        ("weak", 0.1, 1),
        ("irrelevant", 0, 4),
        ("weak", 0.1, 4),
    ]:
        rng, outcomes = np.random.default_rng(count), []
        for _ in range(samples):
            Z, u = rng.normal(size=(n, count)), rng.normal(size=n)
            x = strength * Z.sum(axis=1) + u
            y = x + (0.9 * u + 0.44 * rng.normal(size=n)) * np.sqrt(0.5 + Z[:, 0] ** 2 / 2)
            fit = esteq.iv(y, with_ones(x), with_ones(*Z.T))
            sets = fit[1].conf_int(), fit.confidence_set(1)
            outcomes.append(
                [*(((s[:, 0] <= 1) & (s[:, 1] >= 1)).any() for s in sets), np.isinf(sets[1]).any()]
            )
        wald, score, unbounded = 100 * np.mean(outcomes, axis=0)
        print(f"{name:20}{count:12}{wald:7.1f}{score:7.1f}{unbounded:11.1f}")


if __name__ == "__main__":
    samples, parts = int(sys.argv[1]) if sys.argv[1:] else 2000, sys.argv[2:] or ["wild", "sets"]
    if "wild" in parts:
        sizes(samples)
    if "sets" in parts:
        coverage(samples)
