"""Store results, and what follows from them, as a release computes them.

The files beside this script were written by running it on the first release, commit ef29b3e. Never write them
again: a later release adds files of its own.

    python store.py fits format-1-fits.pickle                       # under Python 3.11
    python store.py functions format-1-python-3.11.pickle           # and likewise under 3.12
    python store.py numbers numbers-0.1.0.json
"""

import json
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np

import esteq
from esteq import equations
from esteq.cov import HAC, Bootstrap, Jackknife

rng = np.random.default_rng(0)
n = 90
x, z, u = rng.normal(size=(3, n))
site = np.arange(n) // 6
X, Z = np.column_stack([np.ones(n), x]), np.column_stack([np.ones(n), x + z, x**2])
DATA = {
    "x": x,
    "z": x + z,
    "y": 1 + x + u,
    "a": 1.0 * (rng.random(n) < 0.6),
    "time": rng.exponential(np.exp(-x / 2)),
    "count": rng.negative_binomial(2, 2 / (6 + x)),
    "site": site,
    "town": np.array(["Bern", "BERN", "Sion"])[np.arange(n) % 3],
}
y = DATA["y"]
COUNTS = {"ill": [30, 15, 50, 31], "well": [70, 85, 50, 69], "x": [1, 0, 1, 0], "z": [0, 0, 1, 1]}


def fits():
    """None of these holds a function by value, so every version of Python can revive them."""
    logistic = partial(equations.glm, family="binomial")
    return {
        "jumping psi": esteq.fit(partial(equations.quantile, tau=0.4), y, X, init=[0, 0]),
        "quantile": esteq.quantile("y ~ x", DATA, tau=0.3),
        "robust": esteq.robust("y ~ x", DATA),
        "cox": esteq.cox("Surv(time, a) ~ x + z", DATA),
        "gee": esteq.gee("a ~ x", DATA, family="binomial", cluster="site", correlation="exchangeable"),
        "two-step gmm": esteq.gmm(equations.iv, y, X, Z, init=[0, 0]),
        "clustered gmm": esteq.gmm(equations.iv, y, X, Z, init=[0, 0], cluster=site),
        "iterated gmm": esteq.gmm(equations.iv, y, X, Z, init=[0, 0], steps="iterated"),
        "bootstrap": esteq.fit(logistic, DATA["a"], X, init=[0, 0], cov=Bootstrap(30, seed=1, workers=1)),
        "rows after clusters": esteq.ols("y ~ x", DATA, cluster="site").with_cov(Jackknife(workers=1)),
        "fixed": esteq.fit(equations.ols, y, X, init=[0, 0], names=["a", "b"], fixed={"b": 0.5}),
        "fixed, by position": esteq.fit(equations.iv, y, X, Z[:, :2], init=[0.5, 0], fixed=[0]),
        "iv": esteq.iv("y ~ [x ~ z]", DATA, cov=HAC(2)),
        "ate": esteq.ate("y ~ x", DATA, treatment="a"),
        "negative binomial": esteq.glm("count ~ x", DATA, family="negative_binomial"),
        "table of counts": esteq.glm("cbind(ill, well) ~ x + z", COUNTS, family="binomial"),
        "lag across clusters": esteq.ols("y ~ lag(x)", DATA, cluster="site"),
        "two spellings": esteq.ols("y ~ x + town", DATA),
        "statistic in a formula": esteq.ols("y ~ I(site - site.min())", DATA),
    }


def functions():
    """These hold functions by value, which ties their revival to one version of Python."""
    models = {name: fit for name, fit in fits().items() if name in ("cox", "gee", "ate", "quantile")}
    models["glm"] = esteq.glm("a ~ x", DATA, family="binomial", link="probit")
    models["nls"] = esteq.nls(lambda x, b: b[0] * np.exp(b[1] * x), DATA["time"], x, init=[1, 0])
    stored = {
        "lambda": esteq.fit(lambda y, X, b: X * (y - np.exp(X @ b))[:, None], DATA["time"], X, init=[0, 0]),
        "mle": esteq.mle(lambda t, b: b - t * np.exp(b), DATA["time"], init=0),
        "nls": models["nls"],
    }
    for name, fit in models.items():
        start = fit._layout.unpack(fit.params.copy())
        options = {"influence_rows": name == "cox", "cluster": site if name == "gee" else None}
        stored[f"psi of {name}"] = esteq.fit(fit.psi, *fit.data, init=start, **options)
    return stored


def with_answers(results):
    """Each result as a pickle of its own, beside its numbers and those of a covariance that revives it."""
    answers = {}
    for name, fit in results.items():
        clustered = fit.with_cov("CR0", cluster=site if fit.nobs > 4 else [0, 1, 2, 3])
        answers[name] = pickle.dumps(fit), fit.params, fit.se, fit.pvalues, str(fit), clustered.se
    return answers


def numbers():
    """The estimates and errors of the catalogue, and of the hard cases that were solved."""
    from catalogue import cases
    from hard_cases import CASES

    found = {f"catalogue: {name}": case.fit() for name, case in cases(400, p=3).items()}
    for case in CASES:
        try:
            found[f"hard: {case.name}"] = hard(case)
        except esteq.EsteqError:
            continue
    return {name: [fit.params.tolist(), fit.se.tolist()] for name, fit in found.items()}


def hard(case):
    if case.index is not None:
        raise esteq.InputError("Only the cases on plain arrays are stored.")
    options = {"cov": case.cov} if case.cluster is None else {"cluster": case.cluster, "cov": "CR0"}
    options["weights" if case.weight_kind == "sampling" else "freq"] = case.weights
    return esteq.fit(case.psi, *(column.copy() for column in case.data), init=case.init, **options)


if __name__ == "__main__":
    what, file = sys.argv[1], Path(sys.argv[2])
    if what == "numbers":
        lines = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in numbers().items()]
        file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    else:
        file.write_bytes(pickle.dumps(with_answers({"fits": fits, "functions": functions}[what]())))
