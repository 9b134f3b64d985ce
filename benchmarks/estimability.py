"""Is an error withheld where it should be? Seeded designs in which single units fit themselves.

For each contrast this gives the coverage that its 95% interval would have, and how often it is printed. It
should be printed where it would cover 92% or more, and withheld where it would cover less than 85%. Each
design is fitted under three codings of its factor, and the decision must be the same under all.

    python benchmarks/estimability.py [samples]
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import esteq

PRINT_ABOVE, WITHHOLD_BELOW = 0.92, 0.85


class Design(NamedTuple):
    """Least squares on a factor and other columns. Every true coefficient is zero."""

    name: str
    levels: np.ndarray
    others: np.ndarray
    clusters: np.ndarray | None
    noise: Callable[[np.random.Generator], np.ndarray]
    contrasts: dict[str, np.ndarray]  # weights on the levels' means, and then on the other columns


def codings(design: Design) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The design matrix and the contrasts: with a mean for each level, and with the first or last as reference."""
    count = design.levels.max() + 1
    X = np.column_stack([np.eye(count)[design.levels], design.others])
    contrasts = np.array(list(design.contrasts.values()))
    yield X, contrasts
    for reference in (0, count - 1):
        change = np.eye(X.shape[1])
        change[:count, reference] = 1
        yield X @ change, contrasts @ change


def singletons(count: int) -> Design:
    levels = np.append(np.arange(count), count + np.arange(200 - count) % 4)
    x, axes = np.random.default_rng(0).normal(size=(200, 1)), np.eye(count + 5)
    contrasts = {
        "slope": axes[-1],
        "singleton against a level": axes[0] - axes[count],
        "two sound levels": axes[count] - axes[count + 1],
        "mean over rows": np.append(np.bincount(levels) / 200, 0),
        "mean over levels": np.append(np.full(count + 4, 1 / (count + 4)), 0),
    }
    return Design(f"{count} singletons in 200 rows", levels, x, None, lambda r: r.normal(size=200), contrasts)


def one_treated(size: int) -> Design:
    ids = np.append(np.zeros(size, int), np.repeat(np.arange(1, 30), 10))
    contrasts, x = {"effect": np.array([1, -1]), "controls": np.array([0, 1])}, np.zeros((len(ids), 0))

    def noise(rng: np.random.Generator) -> np.ndarray:
        return rng.normal(size=len(ids)) + rng.normal(size=30)[ids] / 2

    return Design(f"one treated cluster of {size}, 29 of 10", np.minimum(ids, 1), x, ids, noise, contrasts)


def cluster_dummies() -> Design:
    ids, axes = np.repeat(np.arange(30), 6), np.eye(31)
    x, mean = np.random.default_rng(0).normal(size=(180, 1)), np.append(np.full(30, 1 / 30), 0)
    contrasts = {"slope": axes[-1], "two clusters": axes[0] - axes[1]}
    contrasts |= {f"mean prediction at x = {at}": mean + at * axes[-1] for at in (0, 0.5, 3)}
    return Design("30 cluster dummies", ids, x, ids, lambda r: r.normal(size=180), contrasts)


def cohorts(single: int) -> Design:
    """Changes from before to after adoption: 30 states never adopt, 20 do in two cohorts, and some alone."""
    states = np.concatenate([np.arange(single), np.repeat(single + np.arange(3), [10, 10, 30])])
    ids, treated = np.repeat(np.arange(len(states)), 3), np.bincount(states)[:-1]
    contrasts = {
        "effect, over states": np.append(treated / treated.sum(), -1),
        "effect, over cohorts": np.append(np.full(len(treated), 1 / len(treated)), -1),
    }

    def noise(rng: np.random.Generator) -> np.ndarray:
        return rng.normal(size=len(ids)) + rng.normal(size=len(states))[ids]

    return Design(f"{single} one-state cohorts", states[ids], np.zeros((len(ids), 0)), ids, noise, contrasts)


def measure(design: Design, samples: int) -> tuple[np.ndarray, np.ndarray]:
    """The coverage of each contrast, and the share of samples in which it is printed."""
    rng, coded, covered, printed = np.random.default_rng(1), list(codings(design)), [], []
    for sample in range(samples):
        y, (X, C) = design.noise(rng), coded[sample % len(coded)]
        fit = esteq.ols(y, X, cluster=design.clusters, cov="HC1" if design.clusters is None else "CR1")
        textbook = fit.with_cov("HC1" if design.clusters is None else "CR1", withhold=False)
        low, high = textbook.transform(lambda b, C=C: C @ b).conf_int().T
        covered.append((low < 0) & (high > 0))
        printed.append(np.isfinite(fit.transform(lambda b, C=C: C @ b).se))
    return np.mean(covered, axis=0), np.mean(printed, axis=0)


def main(samples: int) -> int:
    designs = [*map(singletons, (1, 20, 120)), *map(one_treated, (10, 600)), cluster_dummies()]
    wrong = 0
    print("| Design | Contrast | Would cover | Printed |\n|---|---|--:|--:|")
    for design in [*designs, *map(cohorts, (1, 4, 40))]:
        for name, coverage, printed in zip(design.contrasts, *measure(design, samples), strict=True):
            right = printed in (0, 1) and (coverage >= WITHHOLD_BELOW if printed else coverage < PRINT_ABOVE)
            wrong += not right
            print(f"| {design.name} | {name} | {coverage:.0%} | {printed:.0%}{'' if right else ' WRONG'} |")
    return wrong


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000))
