"""Coverage of 95% intervals for estimates that are joined or chained.

python benchmarks/combining_coverage.py [samples]
"""

import sys

import numpy as np
from scipy.special import expit, ndtr
from scipy.stats import rankdata

import esteq


def hausman(rng, n=500):
    """Least squares less instrumental variables, under endogeneity and unequal variances. Returns its limit too."""
    z, v, e = rng.normal(size=(3, n))
    x = z + v
    y = x + v / 2 + e * np.sqrt((1 + z**2) / 2)
    data = {"y": y, "x": x, "z": z}
    both = esteq.stack({"ols": esteq.ols("y ~ x", data), "iv": esteq.iv("y ~ 1 + [x ~ z]", data)})
    naive = np.sqrt(abs(both["iv.x"].se ** 2 - both["ols.x"].se ** 2))
    return both["ols.x"] - both["iv.x"], 0.25, naive


def heckman(rng, n=1000):
    """The slope of an outcome that is seen only in those who select."""
    x, z, u, e = rng.normal(size=(4, n))
    seen, W = 1.0 * (x + z + u > 0), np.column_stack([np.ones(n), x, z])
    y = seen * (1 + x + 0.95 * u + 0.3 * e)
    probit = esteq.glm(seen, W, family="binomial", link="probit")

    def second(y, seen, W, index, t):
        mills = np.exp(-(index**2) / 2) / np.sqrt(2 * np.pi) / ndtr(index)
        residual = seen * (y - t["b"][0] - t["b"][1] * W[:, 1] - t["b"][2] * mills)
        return residual, residual * W[:, 1], residual * mills

    init = {"b": np.zeros(3)}
    fit = esteq.fit(
        lambda y, s, W, t: second(y, s, W, W @ t["p"], t), y, seen, W, init=init, given={"p": probit}
    )
    return fit[1], 1.0, esteq.fit(second, y, seen, W, W @ probit.params, init=init).se[1]


def prevalence(rng, n=2000):
    """Rogan and Gladen's correction, with a sensitivity and a specificity from studies of 300 and 600."""
    sizes = np.array([300, 600])
    found = rng.binomial(sizes, [0.8, 0.9]) / sizes
    paper = esteq.Estimate.from_cov(found, np.diag(found * (1 - found) / sizes), names=["se", "sp"])
    positive = rng.random(n) < 0.3 * 0.8 + 0.7 * 0.1

    def psi(y, t):
        return y - t["p"] * t["test"]["se"] - (1 - t["p"]) * (1 - t["test"]["sp"])

    fit = esteq.fit(psi, positive, init={"p": 0.5}, given={"test": paper})
    return fit, 0.3, positive.std() / np.sqrt(n) / (found.sum() - 1)


def prediction_powered(rng, labelled=300, unlabelled=1000):
    """A mean from biased predictions, corrected on a few labelled rows."""
    x, others = rng.normal(size=labelled), rng.normal(size=unlabelled)
    y = 1 + x + rng.normal(size=labelled) / 2
    predicted = esteq.fit(lambda f, m: f - m, 1.3 + 0.9 * others, init=0)
    errors = y - (1.3 + 0.9 * x)
    fit = esteq.fit(
        lambda error, t: t["predicted"] + error - t["mean"], errors, init={"mean": 0},
        given={"predicted": predicted}, units="independent",
    )  # fmt: skip
    return fit, 1.0, errors.std() / np.sqrt(labelled)


def auc(rng, n=400):
    """The area under the ROC curve, from DeLong's placement values."""
    case = rng.random(n) < expit(-0.5)
    score = rng.normal(size=n) + case
    below = rankdata(score)
    below[case] -= rankdata(score[case])
    below[~case] -= rankdata(score[~case])
    placement = np.where(case, below / (~case).sum(), 1 - below / case.sum())
    area = placement[case].mean()
    influence = (placement - area) / np.where(case, case.mean(), 1 - case.mean())
    return esteq.Estimate.from_influence(area, influence), ndtr(0.5**0.5), np.nan


def main(samples):
    print(f"{'':20}  esteq  usual shortcut  ({samples:,} samples)")
    failed = False
    for design in hausman, heckman, prevalence, prediction_powered, auc:
        rng, covered = np.random.default_rng(2027), []
        for _ in range(samples):
            estimate, truth, naive = design(rng)
            low, high = estimate.conf_int()[0]
            covered.append(
                [low <= truth <= high, abs(estimate.params[0] - truth) <= 1.96 * np.ravel(naive)[0]]
            )
        ours, shortcut = np.mean(covered, axis=0)
        print(f"{design.__name__:20} {ours:6.1%}  " + ("" if np.isnan(naive) else f"{shortcut:6.1%}"))
        failed |= not 0.93 <= ours <= 0.97
    return failed


if __name__ == "__main__":
    sys.exit(int(main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)))
