"""Absorbed effects, from a frame to clustered errors, against pyfixest and R's fixest.

fixest is run by the Rscript that the environment variable RSCRIPT names, or else by the one on the path.
"""

import multiprocessing
import os
import select
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyfixest as pf
from harness import PATIENCE, Peer, Race

import esteq

PROBLEMS = [*((10**6, firms) for firms in ("none", "at random", "chain", "few movers")), (10**4, "at random")]
REGRESSORS = [f"x{j}" for j in range(5)]
AGREEMENT = 1e-3  # the peers stop at their default tolerances, which on a chain leave three or four digits

# R reads the data once, and then fits for each line that it is sent. Labels are integers, its fastest kind.
FIXEST = """
suppressMessages(library(fixest))
given <- commandArgs(TRUE)
columns <- strsplit(given[2], ",")[[1]]
d <- as.data.frame(matrix(readBin(given[1], "double", file.size(given[1]) / 8), ncol = length(columns)))
names(d) <- columns
for (name in c("person", "year", "firm")) d[[name]] <- as.integer(d[[name]])
setFixest_nthreads(as.integer(given[5]))
input <- file("stdin", "r")
cat("ready\\n")
while (length(readLines(input, 1))) {
  m <- get(given[3])(as.formula(given[4]), d, vcov = ~person, ssc = ssc(K.adj = FALSE), notes = FALSE, lean = TRUE)
  cat(sprintf("%.15g", c(coef(m), se(m))), "\\n")
}
"""


def panel(n, firms):
    """Ten years of each person. Their firms are drawn at random, form a chain, or seldom change."""
    rng, row, count = np.random.default_rng(0), np.arange(n), n // 230
    person, year = np.divmod(row, 10)
    if firms == "chain":
        firm = row % count
    elif firms == "few movers":  # one person in twenty moves, once
        before, after = rng.integers(count, size=(2, n // 10))
        firm = np.where((rng.random(n // 10) < 0.05)[person] & (year >= 5), after[person], before[person])
    else:
        firm = rng.integers(count, size=n)
    effects = sum(rng.normal(0, 0.4, codes.max() + 1)[codes] for codes in (person, year, firm))
    X = rng.normal(size=(len(REGRESSORS), n)) + 0.5 * effects
    eta = 0.1 * X.sum(axis=0) + effects
    columns = {"person": person, "year": year, "firm": firm, **dict(zip(REGRESSORS, X, strict=True))}
    return pd.DataFrame(columns).assign(y=eta + rng.normal(size=n), count=rng.poisson(np.exp(eta)))


def built_in(formula, frame, poisson):
    model = partial(esteq.glm, family="poisson") if poisson else esteq.ols
    fit = model(formula, frame, cluster="person")
    return fit.params, fit.se


def own_poisson(frame, factors):
    def psi(y, X, t):
        residual = y - np.exp(X @ t["beta"] + sum(t[name] for name in factors))
        return {"beta": X * residual[:, None], **dict.fromkeys(factors, residual)}

    init = {"beta": np.zeros(len(REGRESSORS)), **{name: esteq.Effects(frame[name]) for name in factors}}
    fit = esteq.fit(psi, frame["count"], frame[REGRESSORS], init=init, cluster=frame["person"])
    return fit.params, fit.se


def _serve_pyfixest(pipe, formula, frame, poisson, demeaner):
    pipe.send("ready")
    while pipe.recv():
        try:
            fit = (pf.fepois if poisson else pf.feols)(
                formula, frame, vcov={"CRV1": "person"}, ssc=pf.ssc(k_adj=False), demeaner=demeaner,
                copy_data=False, store_data=False, lean=True,
            )  # fmt: skip
        except ValueError:  # its demeaning did not converge, so it has no answer in any time
            continue
        pipe.send((fit.coef().to_numpy(), fit.se().to_numpy()))


@contextmanager
def pyfixest(*problem):
    """In another process, so that it can be stopped."""
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    process = context.Process(target=_serve_pyfixest, args=(there, *problem), daemon=True)
    process.start()
    there.close()
    here.recv()

    def run():
        here.send(True)
        if not here.poll(PATIENCE):
            process.kill()
            raise TimeoutError
        return here.recv()

    try:
        yield run
    finally:
        process.kill()
        process.join()


@contextmanager
def fixest(formula, frame, poisson):
    """None where there is no R with fixest."""
    if not (rscript := shutil.which(os.environ.get("RSCRIPT", "Rscript"))):
        yield None
        return
    with tempfile.TemporaryDirectory() as folder:
        data, script = Path(folder, "data"), Path(folder, "fit.R")
        frame.to_numpy(float).T.tofile(data)
        script.write_text(FIXEST)
        given = [data, ",".join(frame), "fepois" if poisson else "feols", formula, str(os.cpu_count())]
        pipes = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.DEVNULL,
            "text": True,
        }
        with subprocess.Popen([rscript, script, *given], **pipes) as r:

            def run():
                print(file=r.stdin, flush=True)
                if not select.select([r.stdout], [], [], PATIENCE)[0]:
                    r.kill()
                    raise TimeoutError
                return np.array(r.stdout.readline().split(), float).reshape(2, -1)

            yield run if r.stdout.readline() else None


def races():
    for n, firms in PROBLEMS:
        frame, factors = panel(n, firms), ["person", "year", "firm"][: 2 if firms == "none" else 3]
        where = f"{n:,} rows, people and years" + ("" if firms == "none" else f", firms: {firms}")
        # Alternating projections are pyfixest's faster method unless the levels are poorly connected.
        demeaner = pf.LsmrDemeaner() if firms in ("chain", "few movers") else pf.MapDemeaner()
        for poisson in False, True:
            formula = f"{'count' if poisson else 'y'} ~ {' + '.join(REGRESSORS)} | {' + '.join(factors)}"
            ours = partial(built_in, formula, frame, poisson)
            with pyfixest(formula, frame, poisson, demeaner) as python, fixest(formula, frame, poisson) as r:
                peers = [Peer("pyfixest", python, rtol=AGREEMENT)]
                peers += [Peer("fixest", r, 10 if firms == "chain" else 2, AGREEMENT)] if r else []
                yield Race(f"{'Poisson' if poisson else 'OLS'} with effects, {where}", ours, peers)
            if poisson and firms in ("none", "at random"):
                own = partial(own_poisson, frame, factors)
                yield Race(f"Own Poisson ψ with effects, {where}", own, [Peer("esteq.glm", ours, 0.5)])
