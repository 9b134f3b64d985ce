"""The recipes in the manual, against the tools themselves."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from linearmodels import IV2SLS, PooledOLS
from numpy.testing import assert_allclose
from scipy.special import expit

import esteq
from esteq.cov import HAC, Cluster, DriscollKraay, Survey

n, k, T = 360, 3, 18
rng = np.random.default_rng(4)
firm, year, region = np.arange(n) // T, np.arange(n) % T, rng.integers(15, size=n)
x, z, noise = (
    rng.normal(size=(3, n))
    + rng.normal(size=(3, 20))[:, firm]
    + rng.normal(size=(3, T))[:, year]
    + rng.normal(size=(3, 15))[:, region]
)
X, y = np.column_stack([np.ones(n), x, z]), x + noise


def ols(X=X, **options):
    return esteq.fit(lambda y, X, b: X * (y - X @ b)[:, None], y, X, init=np.zeros(X.shape[1]), **options)


@pytest.mark.parametrize(
    ("ours", "factor", "cov_type", "keywords"),
    [
        ("homoskedastic", 1, "nonrobust", None),
        *((kind, 1, kind, None) for kind in ("HC0", "HC1", "HC2", "HC3")),
        (Cluster(firm, kind="CR1S"), 1, "cluster", {"groups": firm}),
        (
            Cluster(firm, year, kind="CR1S", clip=False),
            1,
            "cluster",
            {"groups": np.column_stack([firm, year])},
        ),
        (HAC(lags=4), 1, "HAC", {"maxlags": 4}),
        (HAC(lags=4, adjust=True), 1, "HAC", {"maxlags": 4, "use_correction": True}),
        (
            DriscollKraay(year, 2),
            T / (T - 1) * (n - 1) / (n - k),
            "hac-groupsum",
            {"time": year, "maxlags": 2},
        ),
    ],
)
def test_statsmodels(ours, factor, cov_type, keywords):
    theirs = sm.OLS(y, X).fit(cov_type=cov_type, cov_kwds=keywords)
    assert_allclose(ols(cov=ours).cov * factor, theirs.cov_params(), rtol=1e-7)


def test_statsmodels_glm_with_clusters():
    theirs = sm.Logit(y > 0, X).fit(cov_type="cluster", cov_kwds={"groups": firm}, disp=0)
    ours = esteq.fit(
        lambda y, X, b: X * (y - expit(X @ b))[:, None], y > 0, X, init=np.zeros(k), cluster=firm, cov="CR1S"
    )
    assert_allclose(ours.se, theirs.bse, rtol=1e-7)


def test_linearmodels():
    model = IV2SLS(y, X, None, None)
    for ours, options in [
        (Cluster(firm, kind="CR0"), {"cov_type": "clustered", "clusters": firm}),
        (HAC(4, "parzen"), {"cov_type": "kernel", "kernel": "parzen", "bandwidth": 4}),
        (
            HAC(kernel="quadratic-spectral", bandwidth=4),
            {"cov_type": "kernel", "kernel": "qs", "bandwidth": 4},
        ),
    ]:
        assert_allclose(ols(cov=ours).se, model.fit(**options).std_errors, rtol=1e-7)
    index = pd.MultiIndex.from_arrays([firm, year])
    panel = PooledOLS(pd.Series(y, index), pd.DataFrame(X, index)).fit(cov_type="kernel", bandwidth=2)
    assert_allclose(ols(cov=DriscollKraay(year, 2, adjust=True)).se, panel.std_errors, rtol=1e-7)


SCRIPT = """
suppressMessages({library(sandwich); library(clubSandwich); library(survey)})
d <- read.csv(file("stdin"))
show <- function(v) cat(sprintf("%.15g", v), "\\n")
se <- function(V) show(sqrt(diag(as.matrix(V))))
fit <- lm(y ~ x + z, d)
se(vcovCL(fit, cluster = d[c("firm", "year", "region")], multi0 = FALSE))
se(kernHAC(fit, kernel = "Bartlett", tol = 0))
se(kernHAC(fit, kernel = "Parzen", bw = bwNeweyWest, tol = 0))
se(vcov(svyglm(y ~ x + z, svydesign(~firm + third + year, strata = ~half, fpc = ~a + b + c, data = d))))
test <- coef_test(lm(y ~ x + z + factor(region), d), "CR2", cluster = d$region, coefs = 2:3)
show(c(test$SE, test$df_Satt))
test <- coef_test(lm(y ~ x + z, d, weights = w), "CR2", cluster = d$firm, inverse_var = TRUE)
show(c(test$SE, test$df_Satt))
"""
R_PACKAGES = "for (p in c('sandwich', 'clubSandwich', 'survey')) find.package(p)"


def test_r():
    if (
        not shutil.which("Rscript")
        or subprocess.run(["Rscript", "-e", R_PACKAGES], capture_output=True).returncode
    ):
        pytest.skip("R with sandwich, clubSandwich and survey is not installed")
    d = pd.DataFrame({"y": y, "x": x, "z": z, "firm": firm, "year": year, "region": region})
    d = d.assign(half=firm % 2, third=year // 6, a=25, b=5, c=10 + firm, w=1 + firm % 3)
    run = subprocess.run(
        ["Rscript", "-e", SCRIPT], input=d.to_csv(), capture_output=True, text=True, check=True
    )

    defaults = {"importance": [0, 1, 1], "prewhite": True, "adjust": True}
    stages = Survey(d.half, d[["firm", "third", "year"]], d[["a", "b", "c"]])
    dummies = ols(np.column_stack([x, z, np.eye(15)[region]]), cluster=region, cov="CR2")
    weighted = ols(weights=d.w, cluster=firm, cov="CR2")
    ours = [
        ols(cov=Cluster(firm, year, region, kind="CR1S", clip=False)).se,
        ols(cov=HAC(**defaults)).se,
        ols(cov=HAC(kernel="parzen", bandwidth="newey-west", **defaults)).se,
        ols(weights=d.c, cov=stages).se,
        [*dummies.se[:2], *dummies.df[:2]],
        [*weighted.se, *weighted.df],
    ]
    for mine, line in zip(ours, run.stdout.splitlines(), strict=True):
        assert_allclose(mine, np.array(line.split(), float), rtol=1e-7)
