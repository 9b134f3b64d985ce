"""A contrast is withheld only for its part in what the data cannot tell, however the model is coded."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import esteq
from esteq.cov import Bootstrap, Jackknife

rng = np.random.default_rng(0)
g, x = np.repeat(np.arange(12), 20), rng.normal(size=240)
signal = x / 3 + rng.normal(size=12)[g] / 3
PANEL = pd.DataFrame(
    {
        "g": g,
        "x": x,
        "y": signal + rng.normal(size=240),
        "count": rng.poisson(np.exp(1 + signal)),
        "time": rng.exponential(np.exp(-signal)),
        "event": 1,
        "one": (np.arange(240) == 7) * 1.0,
    }
)
Y, ONE, TREATED = PANEL["y"].to_numpy() + 5, PANEL["one"].to_numpy(), (g == 3) * 1.0


def words(fit):
    return " ".join(str(fit).split())


@pytest.mark.parametrize("coding", ["x + C(g)", "0 + C(g) + x", "x + C(g, contr.sum)"])
def test_a_marginal_effect_hardly_rests_on_cluster_dummies(coding):
    fit = esteq.glm(f"count ~ {coding}", PANEL, family="poisson", cluster="g")
    assert_allclose(fit.marginal_effects("x").se, fit["x"].se * PANEL["count"].mean(), rtol=1e-6)
    assert np.isnan(fit.average_prediction().se)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("clustered", [False, True])
def test_the_decision_is_the_same_in_any_basis(seed, clustered):
    rng = np.random.default_rng(seed)
    levels = np.append(np.arange(4), rng.integers(4, 7, size=56))
    X, y = np.column_stack([np.eye(7)[levels], rng.normal(size=60)]), rng.normal(size=60)
    ids = np.where(levels == 4, 0, 1 + np.arange(60) % 15) if clustered else None
    contrasts = rng.normal(size=(40, 8)) * np.geomspace(1e-2, 1, 40)[:, None] ** (np.arange(8) < 5)
    decisions = [
        np.isnan(esteq.ols(y, X @ T, cluster=ids).transform(lambda b, T=T: contrasts @ T @ b).se).tolist()
        for T in (np.eye(8), rng.normal(size=(8, 8)))
    ]
    assert decisions[0] == decisions[1] and 0 < sum(decisions[0]) < 40


def test_the_line_is_half_of_the_variance_that_is_seen():
    X = np.column_stack([1 - ONE, ONE])  # variances σ²/239 and σ²
    mixes = np.column_stack([np.ones(2), np.sqrt(np.array([0.45, 0.55]) / 239)])
    assert np.isnan(esteq.ols(Y, X).transform(lambda b: mixes @ b).se).tolist() == [False, True]


def test_a_heavy_singleton_is_no_better_known():
    assert np.isnan(esteq.ols(Y, np.column_stack([ONE**0, ONE]), weights=1 + 5000 * ONE).se).tolist() == [
        False,
        True,
    ]


def test_withhold_false_gives_the_textbook_number_and_says_so():
    X = np.column_stack([x**0, x, TREATED])
    fit = esteq.ols(Y, X, cluster=g, cov="CR1S")
    textbook = fit.with_cov("CR1S", withhold=False)
    assert np.isnan(fit.se[2]) and "withhold=False" in words(textbook) and "not valid" in words(textbook)
    assert_allclose(textbook.se, sm.OLS(Y, X).fit(cov_type="cluster", cov_kwds={"groups": g}).bse)


@pytest.mark.parametrize("cov", ["HC2", "HC3", Jackknife(workers=1)], ids=repr)
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_singleton_leaves_the_others_their_corrected_errors(family, cov):
    fit = esteq.glm("count ~ x + one", PANEL, family=family, cov=cov)
    without = esteq.glm("count ~ x", PANEL[ONE == 0], family=family, cov=cov)
    assert np.isnan(fit.se[2])
    assert_allclose(fit.se[:2], without.se, rtol=1e-4)  # the jackknife has one more replicate


@pytest.mark.parametrize(
    "model",
    [
        lambda frame, **options: esteq.ols("y ~ x + C(g)", frame, **options),
        lambda frame, **options: esteq.glm("count ~ x + C(g)", frame, family="poisson", **options),
        lambda frame, **options: esteq.cox("Surv(time, event) ~ x + C(g)", frame, **options),
    ],
    ids=["ols", "poisson", "cox"],
)
def test_a_deleted_cluster_takes_its_dummy_with_it(model):
    fit = model(PANEL, cluster="g", cov=Jackknife(workers=1))
    deleted = np.array([model(PANEL[g != left_out])["x"].params[0] for left_out in range(12)])
    assert_allclose(fit["x"].se, np.sqrt(11 * deleted.var()), rtol=1e-4)
    resampled = fit.with_cov(Bootstrap(40, seed=0, workers=1))
    assert np.isfinite(resampled.se).sum() == np.isfinite(fit.se).sum() == 1
    assert_allclose(resampled["x"].se, fit["x"].se, rtol=0.4)


def test_kaplan_meier_with_hazards_of_zero():
    time, event, grid = np.array([1] * 20 + [2] + [3] * 79), np.arange(100) < 20, np.arange(1, 4)

    def psi(time, event, hazards):
        return (time[:, None] >= grid) * ((time[:, None] == grid) * event[:, None] - hazards)

    survival = esteq.fit(psi, time, event, init=np.zeros(3)).transform(lambda h: np.prod(1 - h))
    assert survival.se == pytest.approx(0.04)  # Greenwood's


def horvitz_thompson(y, a, t):
    return a - t[0], a * y / t[0] - (1 - a) * y / (1 - t[0]) - t[1]


@pytest.mark.parametrize(("a", "cluster"), [(ONE, None), (TREATED, g)])
@pytest.mark.parametrize(
    "psi",
    [
        horvitz_thompson,
        lambda y, a, t: horvitz_thompson(y, a, t)[::-1],
        lambda y, a, t: (a - t[0], a * (y - t[1])),
        lambda y, a, t: (a - t[0], a * y - t[0] * t[1]),
    ],
)
def test_a_mean_of_one_unit_however_it_is_written(psi, a, cluster):
    assert np.isnan(esteq.fit(psi, Y, a, init=[0.1, 1], cluster=cluster).se).tolist() == [False, True]
    sound = np.maximum(a, g >= 9)
    assert np.isfinite(esteq.fit(psi, Y, sound, init=[0.1, 1], cluster=cluster).se).all()


def test_a_ratio_of_two_means_that_one_row_carries():
    fit = esteq.fit(lambda y, a, t: (a * y - t[0], a - t[1]), Y, ONE, init=[1, 1])
    assert np.isfinite(fit.se).all() and np.isnan(fit.transform(lambda t: t[0] / t[1]).se)


@pytest.mark.parametrize(("a", "cluster"), [(ONE, None), (TREATED, g)])
def test_leverage_just_short_of_one(a, cluster):
    fit = esteq.ols(Y, np.column_stack([x**0, x, a]), ridge=1e-3, cluster=cluster)
    assert np.isnan(fit.se).tolist() == [False, False, True]


def test_two_treated_clusters_are_never_taken_for_one():
    for other in range(1, 12):
        assert np.isfinite(esteq.ols(Y, np.column_stack([x**0, np.isin(g, [0, other])]), cluster=g).se).all()


def test_an_outlier_withholds_nothing():
    y = Y + 1e4 * ONE
    assert np.isfinite(esteq.ols(y, np.column_stack([x**0, x + 2000])).se).all()
    assert np.isfinite(esteq.fit(lambda y, t: (y - t[0], (y - t[0]) ** 2 - t[1]), y, init=[0, 1]).se).all()


def test_an_equation_that_is_always_zero_is_not_blamed_on_a_singleton():
    X = np.column_stack([x**0, x, ONE])

    def psi(b):
        return np.vstack(
            [np.arange(2.0)[:, None] * np.tanh(X @ b[2:] / 9) - b[:2, None], X.T * (Y - X @ b[2:])]
        )

    se = esteq.fit(psi, init=np.zeros(5)).se
    assert se[0] < 1e-12 and np.isnan(se).tolist() == [False] * 4 + [True]


def test_a_saturated_fit_has_no_sandwich():
    counts, X = np.array([12, 5, 7, 20]), np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 1, 1]])
    fit = esteq.glm(counts, X, family="poisson", cov="HC0")
    assert np.isnan(fit.se).all()
    assert fit.with_cov("model").se[3] == pytest.approx(np.sqrt((1 / counts).sum()))  # Woolf's


def test_a_stack_may_have_more_parameters_than_rows():
    X, days = np.column_stack([x**0, x])[:9], Y[:54].reshape(6, 9)
    fit = esteq.fit(
        lambda b: np.vstack([X.T * (y - X @ b[2 * j : 2 * j + 2]) for j, y in enumerate(days)]),
        init=np.zeros(12),
    )
    assert_allclose(fit.se, np.ravel([sm.OLS(y, X).fit().HC0_se for y in days]), rtol=1e-6)


def test_one_inflated_row_costs_the_other_group_no_digits():
    rng, group = np.random.default_rng(1), np.arange(400) % 2
    z = rng.normal(size=400)
    z[1] = 30
    fit = esteq.ols(z + rng.normal(size=400), np.column_stack([z**0, group, z, group * z]), cov="HC5")
    assert_allclose(fit.se[[0, 2]], [0.0739, 0.0784], atol=5e-5)  # in 100-digit arithmetic


def test_a_singleton_is_found_beside_equations_of_the_other_sign():
    X = np.column_stack([x**0, ONE])

    def psi(y, x, X, t):
        return 30 * x - t[0], X * (X @ t[1:] - y)[:, None]

    assert np.isnan(esteq.fit(psi, Y, x, X, init=np.zeros(3)).se).tolist() == [False, False, True]


@pytest.mark.parametrize("order", [slice(None), np.argsort(Y)])
def test_rows_that_cancel_leave_no_other_fitting_itself(order):
    z = np.sign(x)
    z[1:] -= (z[1:] @ Y[1:] - 0.005 * Y[0]) / Y[1:].sum()  # the first row has a leverage of 0.995
    z[0] = 1
    fit = esteq.fit(lambda y, x, z, b: z * (y - b * x), x[order], Y[order], z[order], init=0)
    residuals = x - Y * (z @ x) / (z @ Y)
    assert_allclose(fit.se, np.linalg.norm(z * residuals) / abs(z @ Y))


def test_replicate_weights_cannot_tell_what_one_psu_determines():
    from scipy.linalg import hadamard

    fay = 1 + hadamard(8)[:, 1:7].T[g // 2] * np.where(g % 2, 0.5, -0.5)[:, None]
    fit = esteq.ols(Y, np.column_stack([1 - TREATED, TREATED]), cov=esteq.cov.Replicates(fay, scale=1 / 2))
    assert np.isnan(fit.se).tolist() == [False, True]


def test_a_block_bootstrap_keeps_the_slope_beside_period_dummies():
    fit = esteq.ols("y ~ x + C(g)", PANEL, cov=Bootstrap(99, block=2, time="g", seed=0, workers=1))
    assert np.isfinite(fit.se).sum() == 1
    assert_allclose(fit["x"].se, fit.with_cov(esteq.cov.DriscollKraay("g", lags=1))["x"].se, rtol=0.3)


@pytest.mark.parametrize("cov", [esteq.cov.Cluster("g"), esteq.cov.DriscollKraay("g", lags=1)], ids=repr)
def test_a_member_within_one_group_is_withheld_with_its_contrasts(cov):
    one = esteq.quantile("y ~ 1", PANEL, subset=g == 3)
    both = esteq.stack({"one": one, "all": esteq.ols("y ~ 1", PANEL)}, cov=cov)
    assert np.isnan(both.se).tolist() == [True, False]
    assert np.isnan(both.transform(lambda t: t["one"][0] - t["all"][0]).se)


def test_the_display_doubts_the_zero_error_of_a_group_without_events():
    events = (Y > 5) * (1 - TREATED)
    fit = esteq.fit(lambda y, a, p: (a * (y - p[0]), (1 - a) * (y - p[1])), events, TREATED, init=[0.5, 0.5])
    assert "The error of 'beta[0]' is zero" in words(fit) and "is zero" not in words(fit[1])
