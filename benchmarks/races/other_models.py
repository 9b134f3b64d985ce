"""`sandwich` of another library's result, against the time that library took to fit it."""

from functools import partial

import numpy as np
import statsmodels.api as sm
from harness import Peer, Race, design

import esteq


def race(name, model, n, p=10):
    rng = np.random.default_rng(0)
    X = design(rng, n, p)
    y = 1.0 * (X @ np.full(p, 0.2) + rng.logistic(size=n) > 0)
    result = model(y, X)

    def ours():
        fit = esteq.sandwich(result)
        return fit.params, fit.se

    return Race(
        f"`sandwich` of {name}, {n:,} × {p}", ours, [Peer("its own fit", lambda: (model(y, X).params,), 1)]
    )


def fitted(model, y, X, **options):
    return model(y, X).fit(**options)


def races():
    for n in 10_000, 1_000_000:
        yield race("statsmodels OLS", partial(fitted, sm.OLS), n)
        yield race("statsmodels Logit", partial(fitted, sm.Logit, disp=0), n)
