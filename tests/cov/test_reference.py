"""Every covariance that R computed, through a user's own psi."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import CASES, design, reference, regressors
from scipy.special import expit

import esteq
from esteq.cov import HAC, Cluster, DriscollKraay, Jackknife, Survey


def close(actual, expected, rtol=1e-7):
    assert_allclose(actual, expected, rtol=rtol)


def regression(y, X, Z=None, mean=lambda eta: eta, start=0.0, **options):
    def psi(y, X, Z, beta):
        return Z * (y - mean(X @ beta))[:, None]

    init = np.zeros(X.shape[1])
    init[0] = start
    return esteq.fit(psi, np.asarray(y, float), X, X if Z is None else Z, init=init, **options)


def case(name, **options):
    d, r = reference(name)
    weights = d["w"] if "weights = w" in CASES[name]["setup"][0] else None
    y = d[CASES[name]["formula"].split(" ~")[0]]
    return regression(y, regressors(name), weights=weights, **options), d, r


def check_rows(fit, r):
    kinds = [kind for kind in ("HC0", "HC1", "HC2", "HC3", "HC4", "HC4m", "HC5") if f"se_{kind}" in r]
    assert kinds
    for kind in kinds:
        close(fit.with_cov(kind).se, r[f"se_{kind}"])


@pytest.mark.parametrize("name", ["ols_mtcars", "ols_leverage", "ols_longley", "wls_mtcars"])
def test_least_squares(name):
    fit, _, r = case(name)
    check_rows(fit, r)
    classical = fit.with_cov("homoskedastic")
    close(classical.se, r["se_classical"])
    if "p_classical" in r:
        close(classical.pvalues, r["p_classical"], 1e-6)
        close(classical.conf_int(), r["ci95_classical"], 1e-6)


def test_row_jackknife_and_satterthwaite():
    fit, d, r = case("ols_mtcars")
    close(fit.with_cov("HC3").cov, r["cov_HC3"])
    close(fit.with_cov(Jackknife()).se, r["se_jackknife_mean"])
    close(fit.with_cov(Jackknife(center="estimate")).se, r["se_jackknife_estimate"])
    close(fit.with_cov("CR2", cluster=np.arange(len(d))).df, r["df_satterthwaite_HC2"])


@pytest.mark.parametrize(
    ("name", "mean", "ids"),
    [
        ("logit_swiss", expit, None),
        ("logit_cluster_ohio", expit, "id"),
        ("poisson_cluster_epil", np.exp, "subject"),
    ],
)
def test_canonical_glm(name, mean, ids):
    fit, d, r = case(name, mean=mean)
    check_rows(fit, r)
    if ids:
        for kind, rtol in {"CR0": 1e-7, "CR1": 1e-7, "CR2": 6e-3, "CR3": 6e-3}.items():
            close(fit.with_cov(kind, cluster=d[ids]).se, r[f"se_{kind}"], rtol)


def test_glm_with_offset_trials_or_an_inverse_link():
    d, r = reference("poisson_offset_insurance")
    offset = d["log_holders"].to_numpy()
    check_rows(
        regression(d["Claims"], regressors("poisson_offset_insurance"), mean=lambda e: np.exp(e + offset)), r
    )
    d, r = reference("binomial_trials_menarche")
    check_rows(regression(d.Menarche / d.Total, design(d, ["Age"]), mean=expit, weights=d.Total), r)
    fit, _, r = case("invgauss_canonical_mtcars", mean=lambda eta: eta**-0.5, start=0.002)
    check_rows(fit, r)


@pytest.mark.parametrize(
    ("name", "instruments"),
    [
        ("iv_exact_mroz", ["fatheduc", "exper", "expersq"]),
        ("tsls_mroz", ["motheduc", "fatheduc", "huseduc", "exper", "expersq"]),
        ("tsls_cluster_cigarettes", ["salestax", "cigtax", "lincome"]),
    ],
)
def test_instruments(name, instruments):
    Z, X = design(reference(name)[0], instruments), regressors(name)
    fit, d, r = case(name, Z=Z @ np.linalg.lstsq(Z, X)[0])
    check_rows(fit, r)
    close(fit.with_cov("homoskedastic").se, r["se_classical"])
    if "se_CR0" in r:
        for kind, rtol in {"CR0": 1e-7, "CR1": 1e-7, "CR1S": 1e-7, "CR2": 6e-3, "CR3": 6e-3}.items():
            close(fit.with_cov(kind, cluster=d["state_id"]).se, r[f"se_{kind}"], rtol)


@pytest.mark.parametrize(
    ("name", "ids"), [("cluster_chicks", "Chick"), ("panel_grunfeld", "firm_id"), ("panel_petersen", "firm")]
)
def test_one_way_clusters(name, ids):
    fit, d, r = case(name)
    for kind in ("CR0", "CR1", "CR1S", "CR2", "CR3"):
        close(fit.with_cov(kind, cluster=d[ids]).se, r[f"se_{kind}"])
    if "htz" in r:
        small = fit.with_cov("CR2", cluster=d[ids])
        close(small.cov, r["cov_CR2"], 1e-6)
        close(small.df, r["df_satterthwaite_CR2"])
        close(small.pvalues, r["p_satterthwaite_CR2"], 1e-6)
        test = small.wald(np.eye(len(fit.params))[r["htz_tested"]])
        close(
            [test.statistic, test.denominator, test.pvalue],
            [r["htz"][k] for k in ("Fstat", "df_denom", "p_val")],
        )


def test_cluster_jackknife():
    fit, d, r = case("cluster_chicks")
    for center in ("mean", "estimate"):
        close(fit.with_cov(Jackknife(d.Chick, center=center)).se, r[f"se_jackknife_{center}"])


def test_weighted_clusters():
    fit, d, r = case("cluster_chicks_weighted")
    for kind, key in {
        "CR0": "CR0",
        "CR1": "CR1",
        "CR1S": "CR1S",
        "CR2": "CR2_whitened",
        "CR3": "CR3",
    }.items():
        close(fit.with_cov(kind, cluster=d.Chick).se, r[f"se_{key}"])


@pytest.mark.parametrize(("name", "ids"), [("panel_grunfeld", "firm_id"), ("panel_petersen", "firm")])
def test_panels(name, ids):
    fit, d, r = case(name)
    for kind in ("CR0", "CR1S"):
        close(fit.with_cov(Cluster(d[ids], d.year, kind=kind)).se, r[f"se_twoway_{kind}"])
    close(fit.with_cov(DriscollKraay(d.year, lags=2)).se, r["se_driscoll_kraay_lag2"])
    close(fit.with_cov(DriscollKraay(d.year, lags=2, adjust=True)).se, r["se_driscoll_kraay_lag2_adjusted"])


SLOPES, QS = [0, 1, 1], "quadratic-spectral"
HACS = {
    "NW_lag1": HAC(lags=1),
    "NW_lag4": HAC(lags=4),
    "NW_lag4_adjusted": HAC(lags=4, adjust=True),
    "NW_lag4_prewhite": HAC(lags=4, prewhite=True),
    "NW_auto": HAC(bandwidth="newey-west", importance=SLOPES),
    "NW_auto_prewhite": HAC(bandwidth="newey-west", importance=SLOPES, prewhite=True),
    "QS_bw3": HAC(kernel=QS, bandwidth=3),
    "parzen_bw5": HAC(kernel="parzen", bandwidth=5),
    "QS_andrews": HAC(kernel=QS, importance=SLOPES),
    "QS_andrews_prewhite_adjusted": HAC(kernel=QS, importance=SLOPES, prewhite=True, adjust=True),
}


@pytest.mark.parametrize("key", HACS)
@pytest.mark.parametrize("name", ["hac_macro", "hac_investment"])
def test_hac(name, key):
    fit, _, r = case(name, cov=HACS[key])
    close(fit.se, r[f"se_{key}"])


DESIGNS = {
    "survey_stratified": lambda d: Survey(strata=d.stype, fpc=d.fpc),
    "survey_stratified_nofpc": lambda d: Survey(strata=d.stype),
    "survey_weights_only": lambda d: Survey(),
    "survey_cluster": lambda d: Survey(psu=d.dnum, fpc=d.fpc),
    "survey_strata_psu_fpc": lambda d: Survey(strata=d.stype, psu=d.dnum, fpc=d.fpc),
    "survey_two_stage": lambda d: Survey(psu=[d.dnum, d.snum], fpc=d[["fpc1", "fpc2"]]),
}


@pytest.mark.parametrize("name", DESIGNS)
def test_survey(name):
    d, r = reference(name)
    X, options = regressors(name), {"weights": d.pw, "cov": DESIGNS[name](d)}
    fit = regression(d.api00, X, **options)
    close(fit.cov, r["cov_design"], 1e-6)
    close(fit.se, r["se_design"])
    close(fit.df, r["df_design"])
    close(fit.wald(np.eye(4)[[1, 3]]).statistic, r["wald_ell_mobility"]["Ftest"])
    close(regression(d.met, X, mean=expit, **options).se, r["logit_se_design"])

    def ratio(y, x, b):
        return y - b * x

    one = np.ones(len(d))
    close(esteq.fit(ratio, d.api00, one, init=0, **options).se, r["se_mean_api00"])
    close(esteq.fit(ratio, d.api00, d.api99, init=0, **options).se, r["se_ratio_api00_api99"])
    domain = esteq.fit(ratio, d.api00, one, init=0, weights=d.pw * (d.meals > 50), cov=options["cov"])
    close(domain.se, r["se_domain_mean_api00"])
    share = 1 / len(d)  # of the total: the same for every PSU, so that centring removes it
    if "dnum" in CASES[name]["setup"][0]:
        units = d.groupby(["stype", "dnum"] if "strata" in name else "dnum")
        share = 1 / (units.ngroups * units.pw.transform("size"))
    total = esteq.fit(lambda wy, share, t: wy - share * t, d.pw * d.api00, share, init=0, cov=options["cov"])
    close([total.params, total.se], [[r["total_api00"]], [r["se_total_api00"]]])
