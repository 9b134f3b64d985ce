"""The coverage of 95% intervals for the treatment effects that no other tool computes.

Usage: python benchmarks/treatment_coverage.py [SAMPLES]
"""

import sys

import numpy as np
from scipy.special import expit, softmax
from sklearn.linear_model import LinearRegression

import esteq

N = 1_000


def draw(rng, n):
    x, z = rng.normal(size=(2, n))
    group, site = rng.integers(2, size=n), np.arange(n) * 4 // n
    a = 1 * (rng.random(n) < expit(0.6 * x - 0.3))
    arm = (rng.random(n)[:, None] > softmax(np.outer(x, [0, 0.3, 0.6]), axis=1).cumsum(axis=1)).sum(axis=1)
    blocked = rng.permuted(np.tile([0, 1], (n // 2, 1)), axis=1).ravel()  # in pairs, within sites
    y = x + z + a * (1 + x + group) + rng.normal(size=n)
    return {
        "x": x, "z": z, "group": group, "site": site, "a": a, "arm": arm, "blocked": blocked, "y": y,
        "dosed": x + arm * (1 + x) + rng.normal(size=n),
        "trial": 2 * site + blocked * (1 + x) + rng.normal(size=n),
        "ill": 1 * (rng.random(n) < expit(x + a - 1)),
        "late": np.where(rng.random(n) < expit(1 + 0.5 * z + 0.5 * a), y, np.nan),
    }  # fmt: skip


def cases():
    """Each one's call, and the truth of its first parameter."""
    x, weight = np.polynomial.hermite_e.hermegauss(60)
    e = expit(0.6 * x - 0.3)
    treated, overlap = (1.5 + np.average(x, weights=weight * h) for h in (e, e * (1 - e)))
    risks = np.array([np.average(expit(x + a - 1), weights=weight) for a in (1, 0)])
    odds = risks / (1 - risks)
    return {
        "On the treated, AIPW": ("y ~ x", {"estimand": "att"}, treated),
        "On the treated, weighting": ("y ~ x", {"estimand": "att", "method": "ipw"}, treated),
        "Overlap population": ("y ~ x", {"estimand": "overlap"}, overlap),
        "Overlap population, cross-fitted": (
            "y ~ x", {"estimand": "overlap", "outcome_model": LinearRegression(), "folds": 3}, overlap,
        ),
        "By group": ("y ~ x", {"by": "group"}, 1),
        "Odds ratio": ("ill ~ x", {"contrast": "odds_ratio"}, np.log(odds[0] / odds[1])),
        "Three arms": ("dosed ~ x", {"treatment": "arm"}, 1),
        "Censoring": ("late ~ x", {"censoring": "~ z + a"}, 1.5),
        "Permuted blocks in strata": ("trial ~ 1", {"treatment": "blocked", "strata": "site"}, 1),
    }  # fmt: skip


def main(samples):
    covered = dict.fromkeys(cases(), 0)
    for seed in range(samples):
        data = draw(np.random.default_rng(seed), N)
        for name, (formula, options, truth) in cases().items():
            low, high = esteq.ate(formula, data, **{"treatment": "a", **options})[0].conf_int()[0]
            covered[name] += low <= truth <= high
    print("| Estimand | Coverage |\n|---|--:|")
    for name, count in covered.items():
        print(f"| {name} | {100 * count / samples:.1f}% |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000)
