"""Coverage of 95% intervals for survival estimands, and the size of the test of proportional hazards.

Run as `python benchmarks/survival_coverage.py [samples]`. Each sample has 400 subjects. The hazard is
rate × exp(0.7x − 0.5·arm), where x is normal and raises the chance of arm 1. The true curves come by quadrature.
"""

import sys

import numpy as np
import pandas as pd
from scipy.special import expit

import esteq

N, TIME = 400, 1.0
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(60)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


def hazard(x, arm, rate=1.0):
    return rate * np.exp(0.7 * x - 0.5 * arm)


def subjects(rng, x, rate=1.0):
    arm = rng.binomial(1, expit(0.8 * x))
    death, lost = rng.exponential(1 / hazard(x, arm, rate)), rng.exponential(3, len(x))
    return pd.DataFrame({"x": x, "arm": arm, "time": np.minimum(death, lost), "died": (death < lost) * 1})


def curves(rates=(1.0,)):
    """The true survival at TIME in each arm."""
    return np.mean(
        [[WEIGHTS @ np.exp(-TIME * hazard(NODES, arm, rate)) for arm in (0, 1)] for rate in rates], 0
    )


def plain(rng):
    return esteq.cox("Surv(time, died) ~ arm + x", subjects(rng, rng.normal(size=N))), curves()


def tied(rng):
    frame = subjects(rng, rng.normal(size=N))
    # Times are known to the next twentieth, and a subject is lost only at the end of one.
    lost = np.ceil(20 * rng.exponential(3, N)) / 20
    death = np.ceil(20 * rng.exponential(1 / hazard(frame.x, frame.arm))) / 20
    frame = frame.assign(time=np.minimum(death, lost), died=(death <= lost) * 1)
    return esteq.cox("Surv(time, died) ~ arm + x", frame), curves()


def strata(rng):
    site = rng.integers(2, size=N)
    frame = subjects(rng, rng.normal(size=N), 0.5 + site)
    return esteq.cox("Surv(time, died) ~ arm + x", frame, strata=site), curves((0.5, 1.5))


def weighted(rng):
    """Subjects with a positive x are three times as likely to be sampled."""
    x = abs(rng.normal(size=N)) * rng.choice([-1, 1], N, p=[0.25, 0.75])
    return esteq.cox("Surv(time, died) ~ arm + x", subjects(rng, x), weights=np.where(x > 0, 1, 3)), curves()


def clustered(rng):
    """80 clusters, within which x is correlated by one half."""
    cluster = np.arange(N) // 5
    x = (rng.normal(size=N // 5)[cluster] + rng.normal(size=N)) / np.sqrt(2)
    return esteq.cox("Surv(time, died) ~ arm + x", subjects(rng, x), cluster=cluster), curves()


def late_entry(rng):
    """Half enter by time 0.5. The hazard has no memory, so those who do enter still have a normal x."""
    frame, entry = subjects(rng, rng.normal(size=N)), np.maximum(rng.uniform(-0.5, 0.5, N), 0)
    return esteq.cox("Surv(entry, entry + time, died) ~ arm + x", frame.assign(entry=entry)), curves()


def outcomes(design, rng):
    """Whether each interval covers, and whether each test rejects."""
    fit, truth = design(rng)
    both = fit.survival(TIME, at={"arm": [0, 1]}, over=True)
    limits = np.vstack([both.conf_int(), (both[1] - both[0]).conf_int()])
    truth = np.append(truth, truth[1] - truth[0])
    return [*((limits[:, 0] < truth) & (truth < limits[:, 1])), fit.ph_test().pvalue < 0.05]


def main(samples):
    print("| Design | Arm 0 | Arm 1 | Difference | `ph_test` rejects |\n|---|--:|--:|--:|--:|")
    for seed, design in enumerate([plain, tied, strata, weighted, clustered, late_entry]):
        rng = np.random.default_rng(seed)
        shares = np.mean([outcomes(design, rng) for _ in range(samples)], axis=0)
        print(
            f"| {design.__name__} | " + " | ".join(f"{100 * share:.1f}" for share in shares) + " |",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
