"""Sums over rows inside psi, against the same equations stacked by hand."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, softmax

import esteq
from esteq.combine.stack import stack as joined
from esteq.cov import HAC, Bootstrap, Jackknife, Survey

N = 90


def sample(seed=0, n=N):
    rng = np.random.default_rng(seed)
    x, w, a = rng.normal(2, 1.5, n), rng.uniform(0.5, 2, n), rng.integers(2, size=n)
    y = 1 + 0.5 * x + a + rng.normal(size=n) * w
    return {"x": x, "w": w, "a": a, "y": y, "X": np.c_[np.ones(n), x]}


def regress(z, y, b):
    r = y - b[0] - b[1] * z
    return r, r * z


def leverage(d, inverse):
    return np.sum(d["X"] @ inverse * d["X"], axis=1)


def symmetric(g):
    return np.array([[g[0], g[1]], [g[1], g[2]]])


def residual(d, b):
    return d["y"] - d["X"] @ b


def centred(d, g):
    return d["x"] - g[0], d["y"] - g[1]


# The number of parameters, psi with sums, a start for the sums, and psi stacked by hand.
FORMS = {
    "mean": (
        1,
        lambda d, b: d["y"] / d["x"].mean() - b[0],
        [1],
        lambda d, b, g: (d["y"] / g[0] - b[0], d["x"] - g[0]),
    ),
    "standardised": (
        2,
        lambda d, b: regress((d["x"] - d["x"].mean()) / d["x"].std(ddof=1), d["y"], b),
        [1, 1],
        lambda d, b, g: (
            *regress((d["x"] - g[0]) / np.sqrt(g[1]), d["y"], b),
            d["x"] - g[0],
            (d["x"] - g[0]) ** 2 * N / (N - 1) - g[1],
        ),
    ),
    "shares": (
        1,
        lambda d, b: d["w"] / d["w"].sum() * d["y"] - b[0] / N,
        [N],
        lambda d, b, g: (d["w"] / g[0] * d["y"] - b[0] / N, d["w"] - g[0] / N),
    ),
    "average": (
        2,
        lambda d, b: regress(d["x"] - np.average(d["x"], weights=d["w"]), d["y"], b),
        [1],
        lambda d, b, g: (*regress(d["x"] - g[0], d["y"], b), d["w"] * (d["x"] - g[0])),
    ),
    "masked": (
        1,
        lambda d, b: (
            (1 - d["a"]) * ((d["y"][d["a"] == 1].mean() - d["y"]) / d["y"][d["a"] == 1].std() - b[0])
        ),
        [1, 1],
        lambda d, b, g: (
            (1 - d["a"]) * ((g[0] - d["y"]) / np.sqrt(g[1]) - b[0]),
            d["a"] * (d["y"] - g[0]),
            d["a"] * ((d["y"] - g[0]) ** 2 - g[1]),
        ),
    ),
    "count": (
        1,
        lambda d, b: d["a"] * d["y"] * N**2 / (d["a"].sum() * d["a"].sum()) - b[0],
        [0.5],
        lambda d, b, g: (d["a"] * d["y"] / g[0] ** 2 - b[0], d["a"] - g[0]),
    ),
    "correlation": (
        1,
        lambda d, b: d["y"] * np.corrcoef(d["x"], d["y"])[0, 1] - b[0],
        [1, 1, 1, 0, 1],
        lambda d, b, g: (
            d["y"] * g[3] / np.sqrt(g[2] * g[4]) - b[0],
            *centred(d, g),
            *(centred(d, g)[i] * centred(d, g)[j] - g[2 + i + j] for i, j in [(0, 0), (0, 1), (1, 1)]),
        ),
    ),
    "inverse": (
        1,
        lambda d, b: d["y"] * leverage(d, np.linalg.inv(d["X"].T @ d["X"])) - b[0],
        [1, 0, 1],
        lambda d, b, g: (
            d["y"] * leverage(d, np.linalg.inv(N * symmetric(g))) - b[0],
            *(d["X"][:, i] * d["X"][:, j] - g[i + j] for i, j in [(0, 0), (0, 1), (1, 1)]),
        ),
    ),
    "of residuals": (
        3,
        lambda d, b: (
            d["X"] * residual(d, b[:2])[:, None],
            residual(d, b[:2]) ** 4 / np.mean(residual(d, b[:2]) ** 2) ** 2 - b[2],
        ),
        [1],
        lambda d, b, g: (
            d["X"] * residual(d, b[:2])[:, None],
            residual(d, b[:2]) ** 4 / g[0] ** 2 - b[2],
            residual(d, b[:2]) ** 2 - g[0],
        ),
    ),
    "an equation without rows": (
        2,
        lambda d, b: (d["y"] - b[0], np.mean(d["x"] * b[0]) - b[1]),
        [1],
        lambda d, b, g: (d["y"] - b[0], g[0] - b[1], d["x"] * b[0] - g[0]),
    ),
}

GROUPS = np.arange(N) % 15
COVARIANCES = [
    *({"cov": name} for name in ("HC0", "HC1", "HC2", "HC3", "HC4")),
    *({"cluster": GROUPS, "cov": kind} for kind in ("CR1", "CR1S", "CR2", "CR3")),
    {"cov": HAC(lags=3)},
    {"cov": Survey(GROUPS % 3, GROUPS)},
    {"cov": Jackknife(GROUPS, workers=1)},
    {"cov": Bootstrap(8, seed=1, workers=1)},
]


def both(name, d, entry=esteq.fit, **options):
    p, psi, start, by_hand = FORMS[name]
    stack = entry(lambda d, t: by_hand(d, t[:p], t[p:]), d, init=[0] * p + start, **options)
    return entry(psi, d, init=np.zeros(p), **options), stack


def assert_same(fit, stack, rtol=1e-8):
    p = len(fit.params)
    assert_allclose(fit.params, stack.params[:p], rtol=rtol, atol=1e-12)
    scale = np.outer(stack.se[:p], stack.se[:p])
    assert_allclose(fit.cov / scale, stack.cov[:p, :p] / scale, rtol=0, atol=rtol)


@pytest.mark.parametrize("name", FORMS)
def test_equals_the_stack_under_every_covariance(name):
    fit, stack = both(name, sample(len(name)))
    assert fit.route == "factored"
    assert len(fit.names) == len(fit.se) == FORMS[name][0]
    for options in COVARIANCES:
        ours, theirs = fit.with_cov(**options), stack.with_cov(**options)
        assert_same(ours, theirs)
        assert_allclose(ours.df, theirs.df[: len(ours.df)], rtol=1e-6)
    assert ours.replicates.shape == (8, len(fit.params))


@pytest.mark.parametrize("name", FORMS)
def test_the_parts_of_the_sandwich_are_the_users(name):
    fit, stack = both(name, sample(1))
    inverse = np.linalg.inv(fit.bread)
    assert_allclose(fit.influence, stack.influence[:, : len(fit.params)], atol=1e-8)
    assert_allclose(fit.scores @ inverse.T, fit.influence, atol=1e-8)
    assert_allclose(fit.meat, fit.scores.T @ fit.scores / N, atol=1e-8)
    at = esteq.sandwich(FORMS[name][1], sample(1), at=fit.params)
    assert_same(at, stack)
    assert_allclose(fit.score_test(0, 0.3).statistic, stack.score_test(0, 0.3).statistic, rtol=1e-6)


STATISTICS = [
    (lambda u: u.mean(), lambda u, g: (g[0], [u - g[0]]), 1),
    (lambda u: np.sum(u) / 50, lambda u, g: (g[0] * N / 50, [u - g[0]]), 1),
    (lambda u: u @ u / N, lambda u, g: (g[0], [u * u - g[0]]), 1),
    (lambda u: u.std(), lambda u, g: (g[1] ** 0.5, [u - g[0], (u - g[0]) ** 2 - g[1]]), 2),
]


@pytest.mark.parametrize("seed", range(8))
def test_random_sums_of_sums(seed):
    rng, d = np.random.default_rng(seed), sample(seed)
    chain = [STATISTICS[i] for i in rng.integers(len(STATISTICS), size=rng.integers(1, 4))]
    slope = rng.choice([0, 0.1])  # whether the sums depend on the parameter

    def psi(d, b):
        u = expit(d["x"] + slope * b) if slope else expit(d["x"])
        for statistic, _, _ in chain:
            u = expit(d["w"] * statistic(u) - d["x"] / 2)
        return d["y"] * u - b

    def by_hand(d, t):
        u, g, equations = expit(d["x"] + slope * t[0]), t[1:], []
        for _, stacked, count in chain:
            value, own = stacked(u, g)
            u, g, equations = expit(d["w"] * value - d["x"] / 2), g[count:], equations + own
        return [d["y"] * u - t[0], *equations]

    init = np.full(1 + sum(count for *_, count in chain), 0.3)
    for options in ({}, {"cov": "HC3"}, {"cov": "CR2", "cluster": GROUPS}):
        assert_same(esteq.fit(psi, d, init=0, **options), esteq.fit(by_hand, d, init=init, **options))


def test_the_display_names_the_line_and_a_pickle_revives():
    fit, stack = both("standardised", sample())
    assert "2 estimates" in (shown := " ".join(str(fit).split())) and "std(ddof=1)" in shown
    loaded = pickle.loads(pickle.dumps(fit.with_cov("HC1")))
    assert_same(loaded, stack.with_cov("HC1"))
    assert_same(loaded.with_cov("HC3"), stack.with_cov("HC3"))
    assert_allclose(loaded.influence, fit.influence, atol=1e-8)
    assert_allclose(fit[1].with_cov("HC3").se, stack.with_cov("HC3").se[1])
    assert fit.compare().ratio.shape[0] == 2


def test_confidence_sets_and_wild_tests_are_those_of_the_stack():
    fit, stack = both("standardised", sample(), cluster=GROUPS)
    assert_allclose(fit.confidence_set(-1), stack.confidence_set(1), rtol=1e-5)
    ours, theirs = (x.wild_test(1, value=0.5, draws=99, seed=1) for x in (fit, stack))
    assert ours.pvalue == theirs.pvalue
    ours, theirs = (x.with_cov(Bootstrap(99, seed=1, workers=1)) for x in (fit, stack))
    for method in ("percentile", "bootstrap-t"):
        assert_allclose(ours.conf_int(method=method), theirs.conf_int(method=method)[:2], rtol=1e-6)
    assert_same(fit.with_cov("small-sample"), stack.with_cov("small-sample"))


def test_a_fit_with_sums_joins_others():
    d = sample()
    other = esteq.fit(lambda d, mean: d["w"] - mean, d, init=0)
    ours, theirs = (joined({"first": other, "second": x[:2]}) for x in both("standardised", d))
    whole = joined({"first": other, "second": both("standardised", d)[0]})
    for cov in ("HC0", "HC1", "HC3", Jackknife(GROUPS, workers=1)):
        assert_same(ours.with_cov(cov), theirs.with_cov(cov))
        assert_same(whole.with_cov(cov), theirs.with_cov(cov))


def test_options_are_those_of_the_users_parameters():
    d = sample()

    def psi(x, y, t):
        return dict(
            zip(("slope", "level"), regress(x - x.mean(), y, [t["level"], t["slope"]])[::-1], strict=True)
        )

    init = {"level": 0, "slope": 0}
    fit = esteq.fit(psi, d["x"], d["y"], init=init, fixed={-1: 0.25}, bounds=[(None, 9), (None, None)])
    assert fit.names == ("level", "slope")
    assert_allclose(fit.params, [d["y"].mean(), 0.25])
    assert_allclose(fit.se, [d["y"].std() / N**0.5, 0])
    assert fit.score_test().df == 1


def test_a_jump_at_the_mean_has_its_density():
    y = np.random.default_rng(0).normal(size=4000)
    fit = esteq.fit(lambda y, share: (y > y.mean()) - share, y, init=0.5)
    assert_allclose(fit.se, np.sqrt((0.25 - 1 / (2 * np.pi)) / len(y)), rtol=0.1)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_columns_have_their_own_variance(frame):
    d = sample()
    df = frame({name: d[name] for name in "xyw"})
    fit = esteq.fit(
        lambda df, b: regress(((u := 2 * df["x"]) - u.mean()) / u.std(), df["y"], b), df, init=[0, 0]
    )
    stack = both("standardised", d)[1]
    for cov in ("HC1", "HC3"):
        assert_same(fit.with_cov(cov), stack.with_cov(cov))


def test_a_frame_is_summed_by_column_without_its_gaps():
    d = sample()
    X = pd.DataFrame({"x": d["x"], "w": np.where(d["a"], d["w"], np.nan)})
    fit = esteq.fit(lambda X, y, b: y * X.mean()["w"] / X.sum()["x"] - b, X, d["y"], init=0)
    stack = esteq.fit(
        lambda d, t: (d["y"] * t[1] / (N * t[2]) - t[0], d["a"] * (d["w"] - t[1]), d["x"] - t[2]),
        d,
        init=[0, 1, 1],
    )
    assert_same(fit, stack)


@pytest.mark.parametrize(
    ("of_frame", "of_arrays"),
    [
        (lambda d: d.loc[d.arm == "t", "x"].mean(), lambda d: d["x"][d["a"] == 1].mean()),
        (lambda d: d[d.arm == "t"]["x"].std(), lambda d: d["x"][d["a"] == 1].std(ddof=1)),
        (lambda d: d.x.corr(d.w), lambda d: np.corrcoef(d["x"], d["w"])[0, 1]),
        (lambda d: d.x.values.std() * np.std(d.w), lambda d: d["x"].std() * d["w"].std()),
        (lambda d: stats.zscore(d.x), lambda d: (d["x"] - d["x"].mean()) / d["x"].std()),
        (lambda d: softmax(d.w), lambda d: np.exp(d["w"]) / np.exp(d["w"]).sum()),
    ],
)
def test_other_ways_to_write_a_sum(of_frame, of_arrays):
    d = sample()
    df = pd.DataFrame({name: d[name] for name in "xyw"}).assign(arm=np.where(d["a"], "t", "c"))
    fit = esteq.fit(lambda d, b: d.y * of_frame(d) - b, df, init=0)
    assert_same(fit, esteq.fit(lambda d, b: d["y"] * of_arrays(d) - b, d, init=0))


def test_a_concentrated_likelihood_is_least_squares():
    d = sample()

    def loglik(y, X, b):
        r = y - X @ b
        return stats.norm.logpdf(r, scale=np.sqrt(np.mean(r**2)))

    for init in ([0, 0], [30, -40]):
        fit, plain = esteq.mle(loglik, d["y"], d["X"], init=init), esteq.ols(d["y"], d["X"], cov="HC0")
        assert fit.route == "factored"
        assert_same(fit, plain, 1e-7)
        assert_allclose(fit.loglik, loglik(d["y"], d["X"], plain.params).sum())
    with pytest.raises(esteq.CovarianceError, match="sums over rows"):
        fit.lr_test(fit)
    with pytest.raises(esteq.CovarianceError, match="sum over rows"):
        fit.with_cov("model")
    with pytest.raises(esteq.EsteqError):
        esteq.minimize(loglik, d["y"], d["X"], init=[0, 0], max_iter=30)


def standardised_loss(d, b):
    return (d["y"] - b[0] - b[1] * (d["x"] - d["x"].mean()) / d["x"].std(ddof=1)) ** 2


def test_a_loss_of_standardised_data():
    fit = esteq.minimize(standardised_loss, sample(), init=[0, 0], cov="HC3")
    assert_same(fit, both("standardised", sample(), cov="HC3")[1])


def moments(d, mean, b):
    r = d["y"] - b[0] - b[1] * (d["x"] - mean)
    return r, r * d["x"], r * d["w"]


@pytest.mark.parametrize("steps", [1, 2, "iterated"])
def test_gmm(steps):
    d = sample()
    fit = esteq.gmm(lambda d, b: moments(d, d["x"].mean(), b), d, init=[0, 0], steps=steps)
    stack = esteq.gmm(lambda d, t: (*moments(d, t[2], t), d["x"] - t[2]), d, init=[0, 0, 2], steps=steps)
    assert_same(fit, stack, 1e-6)
    assert fit.moments.shape == (3,) and fit.weight_matrix.shape == (3, 3)
    assert_allclose(fit.j_test().statistic, stack.j_test().statistic, rtol=1e-6)
    assert_allclose(fit.score_test(1).statistic, stack.score_test(1).statistic, rtol=1e-5)
    assert_same(pickle.loads(pickle.dumps(fit)).with_cov("HC1"), stack.with_cov("HC1"), 1e-6)


def test_a_given_weight_matrix_leaves_the_sums_at_their_values():
    d, options = sample(), {"init": [0, 0], "steps": 1, "first_weight": np.diag([1.0, 2, 3])}
    fit = esteq.gmm(lambda d, b: moments(d, d["x"].mean(), b), d, **options)
    mean = d["x"].mean()
    known = esteq.gmm(lambda d, b: moments(d, mean, b), d, **options)
    assert_allclose(fit.params, known.params, rtol=1e-7)
    shift = np.outer(d["x"] - mean, [known.params[1], 0])
    assert_allclose(fit.influence, known.influence + shift, atol=1e-5)


def test_dask():
    da = pytest.importorskip("dask.array")
    d = sample()
    lazy = {name: da.from_array(x, chunks=(35, *x.shape[1:])) for name, x in d.items()}
    for name in ("standardised", "shares", "masked", "inverse", "of residuals"):
        p, psi, *_ = FORMS[name]
        fit, stack = esteq.fit(psi, lazy, init=np.zeros(p), cov="HC3"), both(name, d, cov="HC3")[1]
        assert_same(fit, stack)
    assert_allclose(fit.scores.compute(), both(name, d)[0].scores, atol=1e-7)
    assert_same(esteq.sandwich(psi, lazy, at=fit.params, cov="HC3"), stack)
    assert_same(esteq.minimize(standardised_loss, lazy, init=[0, 0]), both("standardised", d)[1])
    with pytest.raises(esteq.PsiError, match="ambiguous"):
        esteq.fit(psi, lazy, init=np.zeros(p), weights=lazy["w"])


def test_delicatessens_meta_regression():
    meta = pytest.importorskip("delicatessen.estimating_equations").ee_meta_regression
    d = sample()
    y, X, v = d["y"], d["X"], d["w"] / 5

    def by_hand(t):
        w, r = 1 / (v + np.exp(t[2])), y - X @ t[:2]
        h = w * leverage(d, np.linalg.inv(N * symmetric(t[3:])))
        return X * (w * r)[:, None], w * r**2 - 1 + h, *(w * d["x"] ** k - t[3 + k] for k in range(3))

    fit = esteq.fit(lambda t: meta(t, point_est=y, var_est=v, X=X), init=[0.0, 0, -1], cov="HC1")
    assert fit.route == "factored"
    assert_same(fit, esteq.fit(by_hand, init=[*fit.params, 1, 0, 1], cov="HC1"))


def test_statsmodels_gamma_scores():
    sm = pytest.importorskip("statsmodels.api")
    d = sample()
    y = np.random.default_rng(0).gamma(3, np.exp(d["x"] / 4) / 3)
    theirs = sm.GLM(y, d["X"], sm.families.Gamma(sm.families.links.Log())).fit(
        method="newton", cov_type="HC0"
    )
    assert_allclose(esteq.sandwich(theirs.model.score_obs, at=theirs.params).se, theirs.bse, rtol=1e-6)
    assert_allclose(esteq.fit(theirs.model.score_obs, init=[0.0, 0]).se, theirs.bse, rtol=1e-6)


def test_cross_products_that_are_constant():
    d = sample()

    def psi(a, y, b):
        X = np.c_[np.ones(len(y)), a, a * y, (1 - a) * y]
        return y * np.sum(X @ np.linalg.inv(X.T @ X / len(y)) * X, axis=1) - b

    fit = esteq.fit(psi, d["a"], d["y"], init=0)
    others = [np.arange(N) != i for i in range(N)]
    deleted = [psi(d["a"][rows], d["y"][rows], 0).mean() for rows in others]
    assert_allclose(fit.with_cov(Jackknife(workers=1)).replicates[:, 0], deleted, rtol=1e-7)


def test_totals_by_cluster_stay_unstacked():
    d, D = sample(), np.eye(15)[GROUPS]

    def psi(x, y, D, b):
        r = y - x * b
        return x * (r - D @ (D.T @ r) / 6)

    assert esteq.fit(psi, d["x"], d["y"], D, init=0, cluster=GROUPS).route == "general"


def test_constants_stay_constants():
    d = sample()
    x, y = d["x"], d["y"]
    centre = x.mean()
    for fit in (
        esteq.fit(lambda y, b: y / centre - b, y, init=0),
        esteq.fit(lambda b: y / x.mean() - b, init=0),
    ):
        assert_allclose(fit.se, y.std() / centre / N**0.5)
    on_word = esteq.fit(lambda x, y, b: y / x.mean() - b, x, y, init=0, influence_rows=True)
    assert_allclose(on_word.se, fit.se)


@pytest.mark.parametrize(
    ("psi", "options", "message"),
    [
        (lambda x, y, b: y / x.mean() - b, {"weights": sample()["w"]}, "x.mean.*ambiguous"),
        (lambda x, y, b: y / x.mean() - b, {"freq": sample()["a"] + 1}, "ambiguous"),
        (lambda x, y, b: np.mean(y) - b, {}, "already summed"),
        (lambda x, y, b: y / x.mean() - np.median(x) - b, {}, "other rows"),
        (lambda x, y, b: y / x.mean() - x.max() - b, {}, "other rows"),
        (lambda x, y, b: y - x[x > 0].sum() / len(x[x > 0]) - b, {}, "mask.sum"),
        (lambda x, y, b: y - np.mean(x[:, None] > y) - b, {}, "other rows"),
        (lambda x, y, b: y - x[:50].mean() - b, {}, "other rows"),
        (lambda x, y, b: (np.arange(N) == 0) * x.sum() - b, {}, "other rows"),
        (lambda x, y, b: y - x[x > 99].mean() - b, {}, "picks no rows"),
        (lambda x, y, b: y - float(x.mean()) - b, {}, "other rows"),
    ],
)
def test_refusals(psi, options, message):
    d = sample()
    with pytest.raises(esteq.PsiError, match=message):
        esteq.fit(psi, d["x"], d["y"], init=0, **options)


def test_a_grid_as_long_as_the_data_is_no_sample():
    y, grid = sample()["y"], np.linspace(0, 1, N)
    fit = esteq.fit(lambda y, b: y - np.mean(np.exp(b * grid)), y, init=0)
    assert "Sums over rows" not in str(fit)


def test_a_missing_value_in_a_sum_is_named():
    d = sample()
    d["x"][7] = np.nan
    with pytest.raises(esteq.InputError, match=r"x has NaN.*row 7"):
        esteq.fit(lambda x, y, b: y / x.mean() - b, d["x"], d["y"], init=0)


def test_the_share_of_an_indicator_is_seen_without_a_record_however_it_falls():
    for seed in range(25):
        rng = np.random.default_rng(seed)
        y, a = rng.normal(3, size=60), rng.integers(0, 2, 60)
        with pytest.raises(esteq.PsiError, match="other rows"):
            esteq.fit(lambda y, a, mean: a * y / a.mean() - float(mean), y, a, init=0)


def test_missing_counts_filled_with_zero_are_no_comparison():
    counts = pd.Series([0, 2, np.nan, 1, 5, np.nan, 3, 0])
    assert esteq.fit(lambda k, mean: k.fillna(0) - mean, counts, init=0).params[0] == pytest.approx(11 / 8)
    with pytest.raises(esteq.InputError, match="NaN"):
        esteq.fit(lambda k, share: (k == 0) - float(share), counts, init=0)


def test_the_share_of_a_category_of_one_is_seen():
    y, a = np.random.default_rng(0).normal(3, size=200), 1 * (np.arange(200) == 50)
    with pytest.raises(esteq.PsiError, match="other rows"):
        esteq.fit(lambda y, a, mean: a * y / a.mean() - mean, y, a, init=0)


@pytest.mark.parametrize("total", [lambda y, mean: y.sum(), lambda y, mean: len(y) * mean])
def test_a_total_in_an_equation_without_data_needs_clusters_of_one_size(total):
    y = np.random.default_rng(0).normal(5, size=210)

    def fit(cluster):
        return esteq.fit(lambda y, b: (y - b[0], total(y, b[0]) - b[1]), y, init=[0, 0], cluster=cluster)

    with pytest.raises(esteq.PsiError, match="number of rows"):
        fit(np.repeat(np.arange(20), np.arange(1, 21)))
    totals = y.reshape(21, 10).sum(axis=1)
    assert fit(np.arange(210) // 10).se[1] == pytest.approx(np.sqrt(21 * totals.var(ddof=1)))
