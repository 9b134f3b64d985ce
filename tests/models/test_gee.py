import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracles import CASES, reference, regressors
from scipy.special import expit

import esteq

STRUCTURES = [{}, {"correlation": "exchangeable"}, {"correlation": "ar1", "time": "t"}]


def panel(groups=60, seed=0):
    """Unbalanced clusters with gaps in time, in no order."""
    rng = np.random.default_rng(seed)
    id, t = np.nonzero(rng.random((groups, 6)) < 0.7)
    x, shared = rng.normal(size=len(id)), rng.normal(size=groups)[id]
    frame = pd.DataFrame({"id": id, "t": t, "x": x, "y": 1 + x + shared + rng.normal(size=len(id))})
    frame = frame.assign(count=rng.poisson(np.exp(0.5 + 0.3 * x + 0.5 * shared)), w=1 + id % 3)
    return frame.sample(frac=1, random_state=0)


def assert_same(first, second):
    assert_allclose([*first.params, first.alpha], [*second.params, second.alpha], rtol=1e-7)
    assert_allclose(first.se, second.se, rtol=1e-7)


def fitted(name):
    frame, values = reference(name)
    _, family, correlation = name.split("_")
    options = {"family": family, "correlation": correlation, "time": "wave", "cov": "CR0"}
    cluster = "Pig" if family == "gaussian" else "id"
    return esteq.gee(CASES[name]["formula"], frame, cluster=cluster, **options), frame, values


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("gee")])
def test_reference(name):
    fit, _, values = fitted(name)
    assert_allclose(fit.params, values["coef"], rtol=1e-7)
    assert_allclose(fit.se, values["se_robust"], rtol=1e-7)
    assert_allclose(fit.with_cov("model").se, values["se_model"], rtol=1e-7)
    assert_allclose([fit.alpha, fit.scale], [values.get("alpha", 0), values["scale"]], rtol=1e-7)
    assert fit.route == "factored"


@pytest.mark.parametrize("correlation", ["exchangeable", "ar1"])
def test_a_psi_with_a_row_for_each_cluster_gives_the_observed_bread(correlation):
    name = f"gee_binomial_{correlation}"
    fit, frame, values = fitted(name)
    lags = abs(np.arange(4)[:, None] - np.arange(4))
    inverse = np.linalg.inv(fit.alpha ** (lags if correlation == "ar1" else lags > 0))

    def psi(y, X, beta):
        mu = expit(X @ beta)
        sd = np.sqrt(mu * (1 - mu))
        return (X * (sd * (((y - mu) / sd) @ inverse))[:, :, None]).sum(axis=1)

    data = frame.resp.to_numpy().reshape(-1, 4), regressors(name).reshape(-1, 4, 3)
    assert_allclose(esteq.fit(psi, *data, init=fit.params).se, values["se_robust_observed"], rtol=1e-7)


def test_poisson_with_an_offset_matches_statsmodels_at_its_alpha():
    frame = panel().sort_values("id")
    structure, offset = sm.cov_struct.Exchangeable(), frame.t.to_numpy() / 10
    model = sm.GEE.from_formula(
        "count ~ x", "id", frame, offset=offset, family=sm.families.Poisson(), cov_struct=structure
    )
    peer = model.fit(ctol=1e-12, maxiter=200)
    options = {"correlation": "exchangeable", "alpha": structure.dep_params, "offset": offset}
    fit = esteq.gee("count ~ x", frame, cluster="id", family="poisson", cov="CR0", **options)
    assert_allclose(fit.params, peer.params, rtol=1e-7)
    assert_allclose(fit.se, peer.bse, rtol=1e-7)


@pytest.mark.parametrize("jitter", [0, 0.4])
def test_ar1_with_uneven_gaps_is_gls_at_the_least_squares_alpha(jitter):
    frame = panel().sort_values(["id", "t"])
    frame["t"] += jitter * np.sin(np.arange(len(frame)))
    fit = esteq.gee("y ~ x", frame, cluster="id", correlation="ar1", time="t", cov="model")
    id, t = frame.id.to_numpy(), frame.t.to_numpy()
    same, lags = id[:, None] == id, abs(t[:, None] - t) / frame.groupby("id").t.diff().quantile(0.5, "lower")
    peer = sm.GLS(frame.y, sm.add_constant(frame.x), sigma=same * fit.alpha**lags).fit()
    assert_allclose(fit.params, peer.params, rtol=1e-7)
    assert_allclose(fit.cov, fit.scale * peer.normalized_cov_params, rtol=1e-7)
    products = np.outer(fit.residuals, fit.residuals) / fit.scale
    losses = [(np.triu(same * (products - (fit.alpha + h) ** lags), 1) ** 2).sum() for h in (-1e-5, 0, 1e-5)]
    assert np.argmin(losses) == 1


@pytest.mark.parametrize("options", STRUCTURES)
def test_forms_order_and_zero_weights_do_not_matter(options):
    frame = panel()
    fit = esteq.gee("y ~ x", frame, cluster="id", weights="w", **options)
    assert (fit.df == 59).all()
    tidy = frame.sort_values(["id", "t"])
    dates = (
        {"time": pd.Timestamp("2020-01-01") + pd.to_timedelta(7 * tidy.t, "D")} if "time" in options else {}
    )
    arrays = {"cluster": "c" + tidy.id.astype(str), "weights": 10 * tidy.w, **options, **dates}
    assert_same(fit, esteq.gee(tidy.y, sm.add_constant(tidy.x), **arrays))
    padded = pd.concat([frame, frame[:9].assign(y=99, w=0), frame[:4].assign(x=np.nan)])
    assert_same(fit, esteq.gee("y ~ x", padded, cluster="id", weights="w", **options))
    assert_same(fit.with_cov("CR2"), pickle.loads(pickle.dumps(fit)).with_cov("CR2", cluster="id"))


@pytest.mark.parametrize("options", STRUCTURES[:2])
def test_freq_repeats_a_row_in_its_cluster(options):
    frame = panel().assign(k=lambda d: d.t % 3)
    repeated = frame.loc[frame.index.repeat(frame.k)]
    options = {"cluster": "id", "family": "poisson", **options}
    assert_same(
        esteq.gee("count ~ x", frame, freq="k", **options), esteq.gee("count ~ x", repeated, **options)
    )


def test_jackknife_estimates_alpha_again():
    frame, options = panel(15), {"cluster": "id", "correlation": "exchangeable"}
    fit = esteq.gee("y ~ x", frame, cov=esteq.cov.Jackknife(cluster="id"), **options)
    left_out = np.array([esteq.gee("y ~ x", frame[frame.id != g], **options).params for g in range(15)])
    spread = [np.sqrt(14 * ((left_out - c) ** 2).mean(axis=0)) for c in (fit.params, left_out.mean(axis=0))]
    assert any(np.allclose(fit.se, se, rtol=1e-7) for se in spread)


def test_psi_stacks_and_clusters_cannot_be_split():
    frame = panel()
    fit = esteq.gee("y ~ x", frame, cluster="id", correlation="exchangeable")
    assert_allclose(esteq.fit(fit.psi, *fit.data, init=[0, 0], cluster=fit.column("id")).se, fit.se)
    assert (fit.with_cov(cluster=frame.id // 2).df == 29).all()
    for options in ({"cov": "HC0"}, {"cov": "HC3"}, {"cluster": "t"}):
        with pytest.raises(esteq.CovarianceError, match="dependent within"):
            fit.with_cov(**options)
    assert "exchangeable, α" in str(fit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": None}, "cluster="),
        ({"correlation": "exchangable"}, "'exchangeable'"),
        ({"correlation": "ar1"}, "time="),
        ({"correlation": "ar1", "time": "w"}, "repeated"),
        ({"correlation": "ar1", "time": "t", "freq": "w"}, "repeated"),
        ({"correlation": "exchangeable", "weights": "t"}, "constant within"),
        ({"correlation": "exchangeable", "alpha": -0.5}, "between -0.2 and 1"),
        ({"family": "binomial"}, "'y' must be between 0 and 1"),
        ({"cov": "model", "weights": "w"}, "sampling weights"),
    ],
)
def test_faults_are_named(options, message):
    with pytest.raises(esteq.EsteqError, match=message):
        esteq.gee("y ~ x", panel(), **{"cluster": "id", **options})


def test_bootstrap_agrees_with_the_sandwich_after_rows_are_dropped():
    frame = panel().assign(x=lambda d: d.x.where(d.index % 40 > 0))
    fit = esteq.gee("y ~ x", frame, cluster="id", correlation="ar1", time="t").with_cov("CR0")
    resampled = fit.with_cov(esteq.cov.Bootstrap(200, cluster="id", seed=0, workers=1))
    assert_allclose(resampled.se, fit.se, rtol=0.15)


def test_many_uneven_lags_recover_the_correlation():
    rng = np.random.default_rng(0)
    time = np.cumsum(rng.uniform(0.5, 1.5, (40, 60)), axis=1)
    covariances = 0.6 ** abs(time[:, :, None] - time[:, None, :])
    y = (np.linalg.cholesky(covariances) @ rng.normal(size=(40, 60, 1))).ravel()
    fit = esteq.gee(y, np.ones(2400), cluster=np.arange(2400) // 60, correlation="ar1", time=time.ravel())
    assert_allclose(fit.alpha, 0.6, atol=0.06)


@pytest.mark.parametrize(
    "options", [{}, {"correlation": "exchangeable"}, {"correlation": "ar1", "time": "t"}]
)
@pytest.mark.parametrize(("level", "outcome"), [(0, 0), (2, 0), (2, 1)])
def test_a_level_without_events_costs_only_its_own_coefficient(options, level, outcome):
    frame = panel().assign(site=lambda d: d.id % 3)
    frame["y"] = np.where(frame.site == level, outcome, frame.y > frame.y.median())
    fit, without = (
        esteq.gee("y ~ x + C(site)", d, cluster="id", family="binomial", cov="CR0", **options)
        for d in (frame, frame[frame.site != level])
    )
    ours, theirs = ([f["x"].params[0], f["x"].se[0], f.alpha, f.scale] for f in (fit, without))
    assert_allclose(ours, theirs, rtol=1e-6)
    assert np.isnan(fit.params[-1])


def test_a_redundant_level_and_a_cluster_that_takes_its_level_with_it():
    frame = panel(15).assign(site=lambda d: np.minimum(d.id, 2), region=lambda d: d.id > 1)
    options = {"cluster": "id", "correlation": "exchangeable", "cov": esteq.cov.Jackknife("id", workers=1)}
    fit, plain = (esteq.gee(f"y ~ x + C(site){more}", frame, **options) for more in (" + C(region)", ""))
    assert_allclose([fit["x"].params, fit["x"].se], [plain["x"].params, plain["x"].se], rtol=1e-6)
    assert np.isfinite(fit["x"].se).all() and np.isnan(fit.params[-1])


def test_a_stored_fit_is_revived_at_its_own_estimates():
    fit = esteq.gee("y ~ x", panel(), cluster="id", correlation="exchangeable", alpha=0.95)
    assert_allclose(pickle.loads(pickle.dumps(fit)).with_cov("CR0").se, fit.with_cov("CR0").se)


def test_binomial_counts_match_geeglm():
    """The answers are geepack's with corstr="fixed" at 0.3."""
    i = np.arange(1, 25)
    frame = pd.DataFrame({"id": (i - 1) // 3, "x": i * 7 % 5, "n": 3 + i * 5 % 11})
    frame["y"] = i * 13 % 17 % (frame.n + 1)
    options = {"cluster": "id", "family": "binomial", "correlation": "exchangeable", "cov": "CR0"}
    fit = esteq.gee("cbind(y, n - y) ~ x", frame, alpha=0.3, **options)
    assert_allclose(fit.params, [-0.80559280243, 0.14854501519], 1e-7)
    assert_allclose(fit.se, [0.32128807135, 0.15558615876], 1e-7)
    assert_allclose(fit.residuals, frame.y / frame.n - fit.fitted)

    fit = esteq.gee("y ~ x", frame, trials="n", **options)
    pearson = (fit.residuals * np.sqrt(frame.n / (fit.fitted * (1 - fit.fitted)))).to_numpy().reshape(8, 3)
    assert_allclose(fit.scale, np.mean(pearson**2))
    assert_allclose(fit.alpha, np.mean(pearson * np.roll(pearson, 1, axis=1)) / fit.scale)
    no_trials = pd.concat([frame, frame[:1].assign(y=0, n=0)])
    assert_same(esteq.gee("y ~ x", no_trials, trials="n", **options), fit)


def test_a_correlation_that_is_too_negative_gives_way_to_independence():
    sizes = [4, 4, 4, 4, 4, 4, 30]
    frame = pd.DataFrame({"id": np.repeat(range(7), sizes), "x": np.sin(np.arange(54))})
    frame["y"] = np.tile([1, -1], 27) * np.where(frame.id < 6, 3, 1) + frame.x
    fit = esteq.gee("y ~ x", frame, cluster="id", correlation="exchangeable")
    expected = sm.OLS(frame.y, sm.add_constant(frame.x)).fit(
        cov_type="cluster", cov_kwds={"groups": frame.id, "use_correction": False}
    )
    assert "not possible" in " ".join(str(fit).split())
    for found in fit, pickle.loads(pickle.dumps(fit)):
        assert_allclose([found.params, found.with_cov("CR0").se], [expected.params, expected.bse])


@pytest.mark.parametrize(
    "times", [[201911, 201912, 202001, 202002], pd.period_range("2019-11", periods=4, freq="M")]
)
def test_months_across_the_new_year_are_one_lag_apart(times):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.repeat(np.arange(40), 4), "visit": np.tile(np.arange(4), 40)})
    frame = frame.assign(x=rng.normal(size=160), y=rng.normal(size=(40, 4)).cumsum(axis=1).ravel())
    frame = frame.assign(month=pd.Index(times)[frame.visit]).sample(frac=1, random_state=0)
    spelt, counted = (
        esteq.gee("y ~ x", frame, cluster="id", correlation="ar1", time=time) for time in ("month", "visit")
    )
    assert_allclose([spelt.alpha, *spelt.params, *spelt.se], [counted.alpha, *counted.params, *counted.se])
