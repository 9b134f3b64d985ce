"""Coverage of 95% intervals for the estimators in Stefanski and Boos (2002), as a Markdown table.

Each example runs at n = 500. One that covers less than 93% runs again at four times the size, until it
does not. The distributions are ours.

Usage: python benchmarks/stefanski_boos.py [--reps N] [--write] [WORDS]
"""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import expit, ndtr, ndtri

import esteq

PAGE = Path(__file__).parent.parent / "docs" / "coverage.md"
HEAD = "| Example | n | Parameter | SE / SD | Coverage % | Failed |\n|---|--:|---|--:|--:|--:|"
SIZES = (500, 2000, 8000)


@dataclass(frozen=True)
class Example:
    name: str
    psi: Callable
    generate: Callable  # of (rng, n)
    truth: dict
    init: object = None  # by default 1 for each name in truth

    def fit(self, *data):
        init = np.ones(len(self.truth)) if self.init is None else self.init
        return esteq.fit(self.psi, *data, init=init, names=list(self.truth))

    def run(self, n, reps):
        return esteq.simulate(lambda rng: self.generate(rng, n), self.fit, self.truth, reps=reps, seed=2002)


def moments(y, t):
    return y - t[0], (y - t[0]) ** 2 - t[1]


def delta_method(y, t):
    return *moments(y, t), np.sqrt(t[1]) - t[2], np.log(t[1]) - t[3]


def ratio(y, x, t):
    return y - t[0], x - t[1], t[0] - t[2] * t[1]


def instrumental(y, w, z, t):
    return t[0] - z, t[1] - w, (y - t[2] * w) * (t[1] - w), (y - t[3] * w) * (t[0] - z)


def quantiles(y, t):
    return 0.5 - (y <= t[0]), 0.65 - (y <= t[1])


def positive_mean_deviation(y, t):
    return 2 * (y - t[1]) * (y > t[1]) - t[0], 0.5 - (y <= t[1])


def curve(y, x, t):
    decay = np.exp(-t[1] * x)
    return (y - t[0] * decay) * decay, -(y - t[0] * decay) * t[0] * x * decay


def equal_probabilities(y, trials, t):
    return (y - trials * t[1]) ** 2 / (trials * t[1] * (1 - t[1])) - t[0], y - trials * t[1]


def normal(rng, n):
    return rng.normal(5, 2, n)


def pairs(rng, n):
    x = rng.gamma(5, size=n)
    return 1 + 1.8 * x + rng.normal(size=n) * np.sqrt(x), x


def mismeasured(rng, n):
    x, (e, u, v) = rng.gamma(5, size=n), rng.normal(size=(3, n))
    return 2 + 3 * x + e, x + 0.5 * u, 2 + 1.5 * x + v


def decaying(rng, n):
    x = rng.uniform(0, 3, n)
    return 2 * np.exp(-0.7 * x) + rng.normal(size=n) * (0.4 - 0.1 * x), x


def regression(outcome):
    def generate(rng, n):
        X = np.column_stack([np.ones(n), rng.normal(size=n), rng.random(n) < 0.5])
        return outcome(rng, X @ list(SLOPES.values()), X), X

    return generate


def free_throws(rng, n):
    trials = rng.integers(4, 30, n)
    return rng.binomial(trials, 0.45), trials


SLOPES = {"intercept": 0.1, "x": 0.3, "group": 0.5}
EXAMPLES = [
    Example("Mean and variance, normal", moments, normal, {"mean": 5, "variance": 4}),
    Example(
        "Mean and variance, exponential",
        moments,
        lambda rng, n: rng.exponential(2, n),
        {"mean": 2, "variance": 4},
    ),
    Example("Ratio, one equation", lambda y, x, t: y - t[0] * x, pairs, {"ratio": 2}),
    Example("Ratio, three equations", ratio, pairs, {"mean of y": 10, "mean of x": 5, "ratio": 2}),
    Example(
        "Delta method",
        delta_method,
        normal,
        {"mean": 5, "variance": 4, "sd": 2, "log variance": np.log(4)},
        init=[4, 4, 1, 1],
    ),
    Example(
        "Instrumental variable",
        instrumental,
        mismeasured,
        {"mean of z": 9.5, "mean of w": 5, "naive slope": 3 * 5 / 5.25, "slope": 3},
    ),
    Example("Hodges–Lehmann influence curve", lambda y, t: ndtr((y - t[0]) / 2) - 0.5, normal, {"centre": 5}),
    Example(
        "Huber's location",
        lambda y, t: np.clip(y - t[0], -1.5, 1.5),
        lambda rng, n: 2 + rng.standard_t(3, n),
        {"centre": 2},
    ),
    Example("Quantiles", quantiles, normal, {"median": 5, "0.65 quantile": 5 + 2 * ndtri(0.65)}),
    Example(
        "Positive mean deviation",
        positive_mean_deviation,
        lambda rng, n: rng.exponential(2, n),
        {"deviation": 2, "median": 2 * np.log(2)},
    ),
    Example(
        "Least squares",
        lambda y, X, t: X * (y - X @ t)[:, None],
        regression(lambda rng, mean, X: rng.normal(mean, 0.5 + abs(X[:, 1]))),
        SLOPES,
    ),
    Example("Nonlinear least squares", curve, decaying, {"level": 2, "rate": 0.7}, init=[2, 0.5]),
    Example(
        "Robust regression",
        lambda y, X, t: X * np.clip(y - X @ t, -1.345, 1.345)[:, None],
        regression(lambda rng, mean, X: mean + rng.standard_t(3, len(X))),
        SLOPES,
        init=np.zeros(3),
    ),
    Example(
        "Logistic regression",
        lambda y, X, t: X * (y - expit(X @ t))[:, None],
        regression(lambda rng, eta, X: rng.binomial(1, expit(eta))),
        SLOPES,
        init=np.zeros(3),
    ),
    Example(
        "Poisson regression, overdispersed",
        lambda y, X, t: X * (y - np.exp(X @ t))[:, None],
        regression(lambda rng, eta, X: rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, len(X)))),
        SLOPES,
        init=np.zeros(3),
    ),
    Example(
        "Equal success probabilities",
        equal_probabilities,
        free_throws,
        {"dispersion": 1, "p": 0.45},
        [1, 0.5],
    ),
]


def rows(example, reps):
    for n in SIZES:
        result = example.run(n, reps)
        for j, (name, row) in enumerate(result.to_frame().droplevel("method").iterrows()):
            coverage = f"{100 * row.coverage:.1f}"
            coverage = coverage if 0.93 <= row.coverage <= 0.97 else f"**{coverage}**"
            lead = ("", "") if j else (example.name, f"{n:,}")
            yield f"| {' | '.join([*lead, name, f'{row.se / row.sd:.2f}', coverage, f'{row.failed:.0f}'])} |"
        if (result.coverage >= 0.93).all():
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="?", default="", help="run the examples whose names hold these")
    parser.add_argument("--reps", type=int, default=4000)
    parser.add_argument("--write", action="store_true", help="replace the table in the docs")
    arguments = parser.parse_args()
    table = [HEAD]
    print(HEAD)
    for example in EXAMPLES:
        for row in rows(example, arguments.reps) if arguments.words.lower() in example.name.lower() else ():
            print(row, flush=True)
            table.append(row)
    if arguments.write:
        old = re.compile(re.escape(HEAD) + r"(\n\|.*)*")
        PAGE.write_text(old.sub(lambda _: "\n".join(table), PAGE.read_text()))


if __name__ == "__main__":
    main()
