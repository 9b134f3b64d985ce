"""Store a result of every kind, and what follows from it, in format 2.

The file beside this script was written by running it on commit 807fcc2, under Python 3.11. Never write it again.

    python -m released.store_format_2 format-2.pickle.gz
"""

import gzip
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from released.store import DATA, X, Z, n, site, x, y

import esteq
from esteq import equations
from esteq.cov import HAC, Bootstrap, Jackknife, Replicates, Survey

FRAME = pd.DataFrame(DATA).assign(year=np.arange(n) % 6, w=1 + site % 3, town=np.resize(list("abcbc"), n))
FRAME["cause"] = pd.Categorical(FRAME.a.astype(int) * (1 + np.arange(n) % 2))


def models():
    return {
        "quantile": esteq.quantile("y ~ x", FRAME, tau=0.3),
        "robust": esteq.robust("y ~ x", FRAME),
        "cox": esteq.cox("Surv(time, a) ~ x + z", FRAME),
        "gee": esteq.gee("a ~ x", FRAME, family="binomial", cluster="site", correlation="exchangeable"),
        "gmm": esteq.gmm(equations.iv, y, X, Z, init=[0, 0]),
        "bootstrap": esteq.ols("y ~ x", FRAME, cov=Bootstrap(30, seed=1, workers=1)),
        "fixed": esteq.fit(equations.ols, y, X, init=[0, 0], names=["a", "b"], fixed={"b": 0.5}),
        "iv": esteq.iv("y ~ [x ~ z]", FRAME, cov=HAC(2)),
        "ate": esteq.ate("y ~ x", FRAME, treatment="a"),
        "negative binomial": esteq.glm("count ~ x", FRAME, family="negative_binomial"),
        "glm": esteq.glm("a ~ x + town", FRAME, family="binomial", link="probit"),
        "absorbed": esteq.ols("y ~ x | site + year", FRAME),
        "absorbed counts": esteq.glm("count ~ x | year", FRAME, family="poisson", cluster="site"),
        "redundant level": esteq.ols("y ~ x + C(site) + C(w)", FRAME),
        "survey": esteq.ols("y ~ x", FRAME, weights="w", cov=Survey(strata="w", psu="site")),
        "replicates": esteq.ols(
            "y ~ x", FRAME, cov=Replicates(1.5 * (site[:, None] % 3 != range(3)), scale=1)
        ),
        "small sample": esteq.ols("y ~ x", FRAME, cluster="site").with_cov("small-sample"),
        "att": esteq.ate("y ~ x", FRAME, treatment="a", estimand="att"),
        "ate by group": esteq.ate("y ~ x", FRAME, treatment="a", by="town"),
        "stratified cox": esteq.cox("Surv(time, a) ~ x", FRAME, strata="town"),
        "statsmodels": esteq.sandwich(smf.logit("a ~ x", FRAME).fit(disp=False)),
        "total": esteq.total(FRAME.y, weights=FRAME.w, cov=Survey(psu=site)),
    }


def derived(fit):
    logistic, cox = fit["glm"], fit["cox"]
    curves = esteq.survival("Surv(time, a) ~ town", FRAME)
    crude, adjusted = esteq.ols("y ~ x", FRAME), esteq.ols("y ~ x + z", FRAME)
    return {
        "ratios": logistic.exp(),
        "transform": fit["bootstrap"].transform(lambda b: b[0] / b[1]),
        "average effect": logistic.marginal_effects("x"),
        "average prediction": logistic.average_prediction({"x": [0, 1]}),
        "prediction": crude.predict({"x": [0, 1]}),
        "cox survival": cox.survival([0.3, 0.6], at={"x": [0, 1]}),
        "baseline hazard": cox.baseline_hazard([0.3, 0.6]),
        "survival": curves.at(0.5),
        "restricted mean": curves.rmst(0.5),
        "curves": curves,
        "competing risks": esteq.survival("Surv(time, cause) ~ 1", FRAME),
        "stack": esteq.stack({"crude": crude, "adjusted": adjusted}),
        "stack with a curve": esteq.stack({"ols": crude, "curve": curves.at(0.5)}),
        "pool": esteq.pool([crude, esteq.ols("y ~ x", FRAME[5:])]),
        "published": esteq.Estimate.from_cov([1, 2], np.eye(2), df=9),
        "influence": esteq.Estimate.from_influence(y.mean(), y - y.mean(), cluster=site),
        "distance": crude.minimum_distance(lambda t: [t, t], 0),
        "wild test": crude.wild_test("x", draws=99, seed=1),
        "comparison": crude.compare(),
        "table": esteq.table(crude, adjusted),
        "simulation": esteq.simulate(lambda rng: rng.normal(size=9), np.mean, 0, reps=5),
    }


def functions(fit):
    """These hold functions by value, which ties their revival to one version of Python."""
    stored = {
        "sums": esteq.fit(lambda y, x, b: y - b * (x - x.mean()) ** 2, y, x, init=0),
        "given": esteq.fit(
            lambda y, t: y - t["m"] * t["f"][0], y, init={"m": 1}, given={"f": fit["robust"]}, units="rows"
        ),
        "effects": esteq.fit(
            lambda y, x, t: {"b": x * (e := y - t["b"] * x - t["g"]), "g": e},
            y, x, init={"b": 0, "g": esteq.Effects(site)},
        ),
        "minimize": esteq.minimize(lambda y, m: (y - m) ** 4, y, init=0),
        "mle": esteq.mle(lambda t, b: b - t * np.exp(b), DATA["time"], init=0),
        "nls": esteq.nls(lambda x, b: b[0] * np.exp(b[1] * x), DATA["time"], x, init=[1, 0]),
        "score": esteq.fit(esteq.score(lambda y, b: (y - b) ** 2), y, init=0),
        "catalogue": esteq.fit(partial(equations.glm, family="poisson"), DATA["count"], X, init=[0, 0]),
    }  # fmt: skip
    for name in ("glm", "cox", "gee", "ate", "quantile", "robust", "iv", "negative binomial", "fixed"):
        if hasattr(model := fit[name], "psi"):
            options = {"influence_rows": name == "cox", "cluster": site if name == "gee" else None}
            start = model._layout.unpack(model.params.copy())
            stored[f"psi of {name}"] = esteq.fit(model.psi, *model.data, init=start, **options)
    return stored


def numbers(estimate):
    return np.array([estimate.params, estimate.se, estimate.pvalues, *estimate.conf_int().T])


QUESTIONS = {
    "numbers": numbers,
    "clustered": lambda result: result.with_cov("CR1", cluster=site).se,
    "refitted": lambda result: result.with_cov(Jackknife(site % 5, workers=1)).se,
    "percentiles": lambda result: result.conf_int(0.8, method="percentile"),
    "curves": lambda result: numbers(result.with_cov(cluster=site).at(0.5)),
    "incidence": lambda result: numbers(result.at(0.5, cause=1)),
    "frame": lambda result: result.to_frame().select_dtypes("number").to_numpy(float),
    "p-value": lambda result: result.pvalue,
}


def answers(stored):
    """What a pickle says to each question that applies to it."""
    found = {}
    for name, question in QUESTIONS.items():
        try:
            found[name] = question(pickle.loads(stored))
        except (esteq.EsteqError, AttributeError, TypeError):
            continue
    return found


if __name__ == "__main__":
    fit = models()
    pickles = {name: pickle.dumps(result) for name, result in (fit | derived(fit) | functions(fit)).items()}
    content = {name: (stored, answers(stored)) for name, stored in pickles.items()}
    Path(sys.argv[1]).write_bytes(gzip.compress(pickle.dumps(content)))
