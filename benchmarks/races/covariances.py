"""Robust covariances for a user's own least-squares psi, from data to standard errors."""

import select
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import statsmodels.api as sm
from harness import PATIENCE, Peer, Race, design

import esteq
from esteq.cov import HAC, Cluster

# R loads its packages and the data once, and then fits for each line that it is sent.
CLUB_SANDWICH = """
suppressMessages(library(clubSandwich))
d <- read.csv(commandArgs(TRUE)[1])
input <- file("stdin", "r")
cat("ready\\n")
while (length(readLines(input, 1))) {
  test <- coef_test(lm(y ~ . - id, d), "CR2", cluster = d$id)
  cat(sprintf("%.15g", c(test$beta, test$SE, test$df_Satt)), "\\n")
}
"""


def psi(y, X, beta):
    return X * (y - X @ beta)[:, None]


def fit(y, X, cov):
    return esteq.fit(psi, y, X, init=np.zeros(X.shape[1]), cov=cov)


def against_statsmodels(name, y, X, cov, cov_type, **keywords):
    def ours():
        result = fit(y, X, cov())
        return result.params, result.se

    def theirs():
        result = sm.OLS(y, X, hasconst=True).fit(cov_type=cov_type, cov_kwds=keywords or None)
        return result.params, result.bse

    return Race(f"OLS with {name}, 10⁶ × 20", ours, [Peer("statsmodels", theirs, target=4)])


@contextmanager
def club_sandwich(y, X, ids):
    with tempfile.TemporaryDirectory() as folder:
        data, script = Path(folder, "data.csv"), Path(folder, "fit.R")
        header = ",".join(["y", "id", *(f"x{j}" for j in range(1, X.shape[1]))])
        np.savetxt(data, np.column_stack([y, ids, X[:, 1:]]), delimiter=",", header=header, comments="")
        script.write_text(CLUB_SANDWICH)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(["Rscript", script, data], **pipes) as r:

            def run():
                print(file=r.stdin, flush=True)
                if not select.select([r.stdout], [], [], PATIENCE)[0]:
                    r.kill()
                    raise TimeoutError
                return np.array(r.stdout.readline().split(), float).reshape(3, -1)

            yield run if r.stdout.readline() else None


def races():
    rng = np.random.default_rng(0)
    n = 10**6
    X, (firm, year) = design(rng, n, 20), rng.integers([[10_000], [50]], size=(2, n))
    y = X.sum(axis=1) + rng.normal(size=n) + X[:, 1] * rng.normal(size=10_000)[firm]
    both = np.column_stack([firm, year])
    yield against_statsmodels("HC3", y, X, lambda: "HC3", "HC3")
    yield against_statsmodels(
        "10,000 clusters", y, X, lambda: Cluster(firm, kind="CR1S"), "cluster", groups=firm
    )
    yield against_statsmodels(
        "two-way clusters", y, X, lambda: Cluster(both, kind="CR1S"), "cluster", groups=both
    )
    yield against_statsmodels("HAC(20)", y, X, lambda: HAC(lags=20), "HAC", maxlags=20)

    for n, size in [(20_000, "2·10⁴"), (100_000, "10⁵")] if shutil.which("Rscript") else []:
        data = y[:n], X[:n, :5].copy(), firm[:n] % 100

        def ours(data=data):
            result = fit(*data[:2], Cluster(data[2], kind="CR2"))
            return result.params, result.se, result.df

        with club_sandwich(*data) as theirs:
            if theirs:
                problem = f"OLS with CR2 and Satterthwaite, {size} × 5, 100 clusters"
                yield Race(problem, ours, [Peer("clubSandwich", theirs, target=10)])
