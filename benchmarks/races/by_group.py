"""Marginal effects and average predictions by group, from a fitted model."""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from harness import Peer, Race
from marginaleffects import avg_predictions, avg_slopes

import esteq

FORMULA = "y ~ x * a + z"


def numbers(table):
    table = table.sort("g")
    return table["estimate"].to_numpy(), table["std_error"].to_numpy()


def races(n=100_000):
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n), "a": rng.integers(2, size=n)})
    d = d.assign(g=rng.integers(10, size=n), y=1 * (d.x * (1 + d.a) + rng.logistic(size=n) > 0))
    ours, theirs = esteq.glm(FORMULA, d, family="binomial", cov="model"), smf.logit(FORMULA, d).fit(disp=0)
    for name, estimate, peer in [
        (
            "Marginal effects",
            lambda: ours.marginal_effects("x", by="g"),
            lambda: avg_slopes(theirs, variables="x", by="g"),
        ),
        (
            "Average predictions",
            lambda: ours.average_prediction(by="g"),
            lambda: avg_predictions(theirs, by="g"),
        ),
    ]:
        yield Race(
            f"{name} in 10 groups, {n:,} rows",
            lambda estimate=estimate: ((found := estimate()).params, found.se),
            [Peer("marginaleffects", lambda peer=peer: numbers(peer()), rtol=1e-3)],
        )
