"""Anderson and Rubin's set, LIML, Hansen's J and the effective F."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from linearmodels.iv import IV2SLS, IVGMM, IVLIML
from numpy.testing import assert_allclose
from scipy import optimize, stats

import esteq

FORMULA, INSTRUMENTS = "y ~ w + [d ~ z0 + z1 + z2]", ["z0", "z1", "z2"]


def drawn(strength, seed=0, n=240):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 7)), columns=["w", *INSTRUMENTS, "u", "e", "v"])
    data = data.assign(
        one=1.0, g=np.arange(n) % 40, year=rng.integers(4, size=n), weight=rng.uniform(1, 3, n)
    )
    data["d"] = strength * (data.z0 + data.z1 / 2) + data.w + data.u
    data["d2"] = strength * (data.z2 - data.z1) + data.v
    return data.assign(y=1 + data.d + data.w + (2 * data.u + data.e) * (1 + abs(data.z0)) / 2)


def partialled(data, columns):
    W = data[["one", "w"]].to_numpy()
    return columns - W @ np.linalg.lstsq(W, columns)[0]


def anderson_rubin(data, residual, clustered=False):
    scores = partialled(data, data[INSTRUMENTS].to_numpy()) * partialled(data, residual.to_numpy())[:, None]
    totals = np.eye(40)[data.g].T @ scores if clustered else scores
    return scores.sum(axis=0) @ np.linalg.solve(totals.T @ totals, scores.sum(axis=0))


def assert_inverts(found, statistic, critical):
    assert_allclose([statistic(t) for t in found[np.isfinite(found)]], critical, 1e-6)
    for t in np.tan(np.linspace(-1.57, 1.57, 41)):
        assert ((found[:, 0] <= t) & (t <= found[:, 1])).any() == (statistic(t) <= critical)


@pytest.mark.parametrize(("strength", "seed"), [(0, 0), (0, 5), (0.1, 1), (0.2, 2), (1, 3)])
@pytest.mark.parametrize("clustered", [False, True])
def test_the_set_is_anderson_and_rubins(strength, seed, clustered):
    data = drawn(strength, seed)
    fit = esteq.iv(FORMULA, data, **({"cluster": "g", "cov": "CR0"} if clustered else {}))
    found = fit.confidence_set("d")
    assert_inverts(
        found, lambda t: anderson_rubin(data, data.y - t * data.d, clustered), stats.chi2.isf(0.05, 3)
    )
    assert ("Anderson–Rubin" in repr(fit)) == (strength < 1)


@pytest.mark.parametrize("method", ["2sls", "liml"])
def test_the_classical_set_inverts_the_f_test(method):
    data = drawn(0.2)

    def f_test(t):
        return (
            sm.OLS(data.y - t * data.d, data[["one", "w", *INSTRUMENTS]]).fit().f_test(np.eye(5)[2:]).fvalue
        )

    found = esteq.iv(FORMULA, data, cov="model", method=method).confidence_set("d", 0.9)
    assert_inverts(found, f_test, stats.f.isf(0.1, 3, 235))


@pytest.mark.parametrize("cov", ["HC0", "HC1", esteq.cov.HAC()])
def test_with_one_instrument_it_is_the_score_set(cov):
    fit = esteq.iv("y ~ w + [d ~ z0]", drawn(0.3), cov=cov)
    found = fit.confidence_set("d")
    assert_allclose(
        [fit.score_test("d", t).pvalue for t in found.ravel()], 0.05, 0.2 if "HAC" in repr(cov) else 1e-7
    )
    assert_allclose(fit.effective_f, fit.first_stage["d"].statistic)


def test_instruments_that_contradict_one_another_leave_an_empty_set():
    data = drawn(0.2)
    fit = esteq.iv(FORMULA, data.assign(y=data.y + 5 * data.z2, d=data.d + 0.1 * data.z0))
    assert fit.confidence_set("d").shape == (0, 2)
    assert fit.j_test().pvalue < 1e-3


@pytest.mark.parametrize("strength", [0.05, 0.4])
def test_other_instrumented_regressors_are_minimised_out(strength):
    data = drawn(strength)
    found = esteq.iv("y ~ w + [d + d2 ~ z0 + z1 + z2]", data).confidence_set("d")

    def least(t):
        def at(angle):
            return anderson_rubin(data, np.cos(angle) * (data.y - t * data.d) + np.sin(angle) * data.d2)

        start = min(np.linspace(0, np.pi, 12), key=at)
        return optimize.minimize_scalar(at, bounds=(start - 0.3, start + 0.3), options={"xatol": 1e-7}).fun

    critical = stats.chi2.isf(0.05, 2)
    assert_allclose([least(t) for t in found[np.isfinite(found)]], critical, 1e-5)
    assert np.isinf(found).any() == (strength < 0.1) == (least(1e4) < critical)


@pytest.mark.parametrize("weights", [None, "weight"])
@pytest.mark.parametrize("endogenous", [["d"], ["d", "d2"]])
def test_liml_and_j_agree_with_linearmodels(weights, endogenous):
    data, formula = drawn(0.5), f"y ~ w + [{' + '.join(endogenous)} ~ z0 + z1 + z2]"
    arguments, options = (
        (data.y, data[["one", "w"]], data[endogenous], data[INSTRUMENTS]),
        {"weights": data.get(weights)},
    )
    fit, theirs = esteq.iv(formula, data, method="liml", weights=weights), IVLIML(*arguments, **options)
    classical = theirs.fit(cov_type="unadjusted", debiased=True)
    assert_allclose([fit.kappa, *fit.params], [classical.kappa, *classical.params], 1e-8)
    assert_allclose(fit.with_cov("model").se, classical.std_errors, 1e-8)
    # Their meat has the fitted values of 2SLS, and ours the instruments that LIML's equations use.
    assert_allclose(fit.se, theirs.fit().std_errors, 0.01)
    fit = esteq.iv(formula, data, weights=weights)
    assert_allclose(fit.j_test().statistic, IVGMM(*arguments, **options).fit().j_stat.stat, 1e-8)
    clustered = IVGMM(*arguments, **options, weight_type="clustered", clusters=data.g).fit()
    assert_allclose(fit.with_cov(cluster="g").j_test().pvalue, clustered.j_stat.pval, 1e-8)
    assert_allclose(
        fit.with_cov("model").j_test().statistic, IV2SLS(*arguments, **options).fit().sargan.stat, 1e-8
    )


def test_liml_is_resampled_whole_and_revives():
    data = drawn(0.5, n=40)
    fit = esteq.iv(FORMULA, data, method="liml", cov=esteq.cov.Jackknife(cluster=data.year))
    deleted = [
        esteq.iv(FORMULA, data[data.year != year], method="liml").params for year in data.year.unique()
    ]
    assert_allclose(fit.replicates, deleted, 1e-8)
    assert pickle.loads(pickle.dumps(fit)).kappa == pytest.approx(fit.kappa)
    assert esteq.iv("y ~ w + [d ~ z0]", data, method="liml").kappa == 1


def test_the_effective_f_has_its_definition():
    data = drawn(0.3)
    first = sm.OLS(data.d, data[["one", "w", *INSTRUMENTS]]).fit(
        cov_type="cluster", cov_kwds={"groups": data.g}
    )
    Z, slopes = partialled(data, data[INSTRUMENTS].to_numpy()), first.params.to_numpy()[2:]
    expected = slopes @ Z.T @ Z @ slopes / np.trace(first.cov_params().to_numpy()[2:, 2:] @ Z.T @ Z)
    fit = esteq.iv(FORMULA, data, cluster="g", cov="CR1S")
    assert_allclose(fit.effective_f, expected)
    assert_allclose(fit.with_cov("model").effective_f, fit.with_cov("model").first_stage["d"].statistic)


def diagnostics(formula, data, **options):
    fit, liml = (esteq.iv(formula, data, method=method, **options) for method in ("2sls", "liml"))
    tests = fit.j_test().pvalue, fit.effective_f, fit.first_stage["d"].pvalue
    return [*fit.confidence_set("d").ravel(), *tests, liml.kappa, float(liml["d"]), liml["d"].se[0]]


def test_frequencies_are_copies():
    data = drawn(0.3)
    copies = data.loc[data.index.repeat(data.year)]
    assert_allclose(diagnostics(FORMULA, data, freq="year"), diagnostics(FORMULA, copies), 1e-7)


def test_redundant_instruments_do_not_count():
    data = drawn(0.3).assign(court=lambda data: data.year // 2)
    data = data.assign(a=data.year == 1, b=data.year == 3)
    expected = diagnostics("y ~ C(court) + [d ~ z0 + a + b]", data)
    assert_allclose(diagnostics("y ~ C(court) + [d ~ z0 + C(year)]", data), expected, 1e-7)


@pytest.mark.parametrize("options", [{"cov": "HC1"}, {"cov": "model"}, {"cluster": "g", "weights": "weight"}])
def test_absorbed_effects_are_dummies(options):
    data = drawn(0.3)
    expected = diagnostics("y ~ w + C(g) + C(year) + [d ~ z0 + z1 + z2]", data, **options)
    assert_allclose(diagnostics(f"{FORMULA} | g + year", data, **options), expected, 1e-6)


def test_dask_gives_the_same_diagnostics():
    dd = pytest.importorskip("dask.dataframe")
    data = drawn(0.3)
    fits = [esteq.iv(FORMULA, frame, cluster="g") for frame in (data, dd.from_pandas(data, npartitions=2))]
    assert_allclose(
        *([*fit.confidence_set("d").ravel(), fit.j_test().pvalue, fit.effective_f] for fit in fits), 1e-7
    )
