import json
import pickle
import shutil
import subprocess

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from oracles import CASES, reference

import esteq

FORMULA = "Surv(time, event) ~ x + z"


def cohort(n=150, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=n), rng.integers(2, size=n)
    time = np.ceil(8 * rng.exponential(np.exp(-0.5 * x + 0.3 * z)))
    return pd.DataFrame(
        {
            "time": time,
            "entry": np.floor(time * rng.random(n)),
            "event": rng.binomial(1, 0.75, n),
            "x": x,
            "z": z,
            "site": rng.choice(list("abc"), n),
            "id": rng.integers(40, size=n),
            "w": rng.uniform(0.3, 3, n),
            "k": rng.integers(0, 4, n),
            "o": rng.normal(size=n) / 3,
        }
    )


def assert_same(first, second, rtol=1e-8):
    assert_allclose(first.params, second.params, rtol=rtol)
    assert_allclose(first.se, second.se, rtol=rtol)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("cox")])
def test_reference(name):
    frame, values = reference(name)
    clustered = {"cluster": "id", "cov": "CR0"} if "cluster" in name else {}
    fit = esteq.cox(CASES[name]["formula"], frame, ties=name.split("_")[-1], **clustered)
    assert list(fit.names) == CASES[name]["coef_names"]
    assert_allclose(fit.params, values["coef"], rtol=1e-8)
    assert_allclose(fit.cov, values["cov_robust"], rtol=1e-7)
    assert_allclose(fit.with_cov("model").se, values["se_model"], rtol=1e-8)
    assert_allclose(fit.partial_loglik, values["loglik"], rtol=1e-12)
    assert_allclose(fit.scores[:5], values["score_residuals_first5"], rtol=1e-7)
    assert_allclose(fit.params @ np.linalg.solve(fit.cov, fit.params), values["wald_test_robust"], rtol=1e-7)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_score_tests_match_r(ties):
    frame, values = reference(f"cox_lung_{ties}")
    fit = esteq.cox("Surv(time, event) ~ age + sex + ecog", frame, ties=ties)
    null = dict.fromkeys(fit.names, 0)
    assert_allclose(fit.score_test(null).statistic, values["score_test_robust"], rtol=1e-7)
    assert_allclose(fit.with_cov("model").score_test(null).statistic, values["score_test"], rtol=1e-7)


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")
@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_strata_entry_weights_and_offset_match_r(ties, tmp_path):
    frame = cohort()
    frame.to_csv(tmp_path / "d.csv")
    script = f"""library(survival); d <- read.csv("d.csv")
    f <- coxph(Surv(entry, time, event) ~ x + z + strata(site) + offset(o), d, weights = w, cluster = id,
               ties = "{ties}", control = coxph.control(eps = 1e-13, toler.chol = 1e-15))
    cat("[", paste(sprintf("%.15g", c(coef(f), f$var, f$loglik[2], resid(f))), collapse = ","), "]")"""
    run = subprocess.run(["Rscript", "-e", script], cwd=tmp_path, capture_output=True, check=True)
    formula = "Surv(entry, time, event) ~ x + z + offset(o)"
    fit = esteq.cox(formula, frame, strata="site", weights="w", cluster="id", cov="CR0", ties=ties)
    ours = [*fit.params, *fit.cov.ravel(), fit.partial_loglik, *fit.residuals]
    assert_allclose(ours, json.loads(run.stdout), rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("options", [{}, {"entry": "entry", "strata": "site"}, {"cluster": "id"}])
def test_freq_repeats_rows_and_zero_drops_them(ties, options):
    frame = cohort()
    counted = esteq.cox(FORMULA, frame, freq="k", weights="w", ties=ties, **options)
    repeated = esteq.cox(FORMULA, frame.loc[frame.index.repeat(frame.k)], weights="w", ties=ties, **options)
    assert_same(counted, repeated)
    assert (counted.nobs, counted.events) == (repeated.nobs, repeated.events)


def test_forms_order_and_units_do_not_matter():
    frame = cohort()
    fit = esteq.cox(FORMULA, frame, strata="site")
    assert_same(fit, esteq.cox(frame.time, frame[["x", "z"]], event=frame.event == 1, strata=frame.site))
    assert_same(fit, esteq.cox(FORMULA, pl.from_pandas(frame.sample(frac=1, random_state=0)), strata="site"))
    moved = esteq.cox(FORMULA, frame.assign(x=1e6 * frame.x + 1e11, w=1e-9), strata="site", weights="w")
    assert_allclose(moved.se * [1e6, 1], fit.se, rtol=1e-7)
    assert_same(fit, pickle.loads(pickle.dumps(fit)).with_cov("HC0"))


def test_splitting_follow_up_changes_nothing_even_under_huge_later_risks():
    frame = cohort().assign(id=np.arange(150), entry=0, o=0)
    early = frame.assign(time=np.minimum(frame.time, 4), event=frame.event * (frame.time <= 4))
    late = frame[frame.time > 4].assign(entry=4, o=60)
    split = esteq.cox(FORMULA, pd.concat([early, late]), entry="entry", offset="o", cluster="id", cov="CR0")
    assert_same(split, esteq.cox(FORMULA, frame))


def test_jackknife_refits_the_risk_sets():
    frame = cohort(40)
    fit = esteq.cox(FORMULA, frame, cov=esteq.cov.Jackknife())
    left_out = np.array([esteq.cox(FORMULA, frame.drop(i)).params for i in frame.index])
    spread = [np.sqrt(39 * ((left_out - c) ** 2).mean(axis=0)) for c in (fit.params, left_out.mean(axis=0))]
    assert any(np.allclose(fit.se, se, rtol=1e-7) for se in spread)


def test_psi_stacks():
    fit = esteq.cox(FORMULA, cohort(), weights="w", strata="site")

    def stacked(time, event, X, t):
        return {"cox": fit.psi(time, event, X, t["cox"]), "total": t["cox"].sum() - t["total"]}

    init = {"cox": fit.params, "total": 0}
    both = esteq.fit(stacked, *fit.data, init=init, weights=fit.weights, influence_rows=True)
    assert_allclose(both.se, [*fit.se, np.sqrt(fit.cov.sum())], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov": "HC3"}, "risk sets"),
        ({"cov": "CR2", "cluster": "id"}, "risk sets"),
        ({"cov": "homoskedastic"}, None),
        ({"cov": "model", "weights": "w"}, "sampling weights"),
    ],
)
def test_invalid_covariances_are_refused(options, message):
    with pytest.raises(esteq.CovarianceError, match=message):
        esteq.cox(FORMULA, cohort(), **options)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("time ~ x", {}, "event="),
        ("Surv(time, event + 1) ~ x", {}, "0 or 1"),
        ("Surv(time, 0 * event) ~ x", {}, "no events"),
        (FORMULA, {"entry": "time"}, "before"),
        (FORMULA, {"ties": "efrom"}, "'efron'"),
        (FORMULA, {"strata": "z"}, "'z' is constant"),
        (FORMULA + " + I(x - z)", {}, "combination"),
        ("Surv(time, event * z) ~ x + z", {}, "'z' diverges"),
        ("Surv(exp(x), event) ~ x", {}, "'x' diverges"),
    ],
)
def test_faults_are_named(formula, options, message):
    with pytest.raises(esteq.EsteqError, match=message):
        esteq.cox(formula, cohort(), **options)


def test_display_counts_events_and_dropped_rows():
    frame = cohort()
    frame.loc[:2, "site"] = None
    text = str(esteq.cox(FORMULA, frame, strata="site"))
    assert "3 of 150 rows dropped" in text
    assert f"{frame.event[3:].sum()} in 3 strata" in text


def test_bootstrap_agrees_with_the_sandwich():
    fit = esteq.cox(FORMULA, cohort(), cluster="id", cov="CR0")
    resampled = fit.with_cov(esteq.cov.Bootstrap(300, cluster="id", seed=0, workers=1))
    assert_allclose(resampled.se, fit.se, rtol=0.15)


def test_times_that_differ_only_by_rounding_are_tied():
    rng = np.random.default_rng(0)
    born, entry, span = rng.integers(19_000, 19_500, 200), rng.integers(20, size=200), rng.integers(1, 9, 200)
    x, event = rng.normal(size=200), rng.random(200) < 0.7
    exact = esteq.cox(entry + span, x, event=event, entry=entry)
    start, stop = ((born + tenths) / 10 - born / 10 for tenths in (entry, entry + span))
    assert len(np.unique(stop)) > len(np.unique(entry + span))
    assert_allclose(esteq.cox(stop, x, event=event, entry=start).params, exact.params, rtol=1e-10)
