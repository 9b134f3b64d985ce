"""NIST's certified least-squares problems."""

import numpy as np
from oracles import nist

import esteq


def digits(values, certified):
    certified = np.array(certified)
    return -np.log10(np.max(abs(values - certified) / np.where(certified, abs(certified), 1)) + 1e-16)


def runs(kind):
    for name, problem in nist(kind).items():
        x, y = (np.array(problem[key], float) for key in "xy")
        curve = eval(f"lambda x, b: {problem['model']}", {"np": np})
        for start in ("start1", "start2") if kind == "nonlinear" else (None,):
            yield name, curve, eval(problem["response"], {"np": np, "y": y}), x, problem.get(start), problem


def test_linear_problems():
    for name, curve, y, x, _, problem in runs("linear"):
        p = len(problem["certified_params"])
        X = np.column_stack([curve(x, unit) for unit in np.eye(p)])
        own = esteq.fit(lambda y, X, b: X * (y - X @ b)[:, None], y, X, init=np.zeros(p), cov="homoskedastic")
        for fit in (own, esteq.ols(y, X, cov="homoskedastic")):
            assert digits(fit.params, problem["certified_params"]) >= 6, name
            assert digits(fit.se, problem["certified_sd"]) >= 6, name


def test_nonlinear_problems_through_nls():
    for name, curve, y, x, start, problem in runs("nonlinear"):
        fit = esteq.nls(curve, y, x, init=start, cov="model")
        assert digits(fit.params, problem["certified_params"]) >= 6, name
        if name != "Lanczos1":  # its residuals, near 1e-13, have three digits in double precision
            assert digits(fit.se, problem["certified_sd"]) >= 6, name


def test_nonlinear_problems_through_minimize():
    solved = 0
    for name, curve, y, x, start, problem in runs("nonlinear"):
        fit = esteq.minimize(lambda y, x, b, curve=curve: (y - curve(x, b)) ** 2, y, x, init=start)
        solved += digits(fit.params, problem["certified_params"]) >= 6
        # The rest are the same optimum with its terms in another order.
        assert ((y - curve(x, fit.params)) ** 2).sum() <= problem["certified_rss"] * (1 + 1e-6) + 1e-24, name
    assert solved >= 50
