"""A user's own ψ on Dask data gives the answer in memory, or is refused."""

import pickle
from functools import partial

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from by_partition import COLUMNS, cut, logistic, same
from numpy.testing import assert_allclose
from scipy.special import expit

import esteq
from esteq.api.problem import pose
from esteq.cov import HAC, Bootstrap, Cluster, Conley, DriscollKraay, Jackknife, Survey
from esteq.errors import CovarianceError, EsteqError, InputError, PsiError

pytestmark = pytest.mark.usefixtures("in_process")
ZERO = np.zeros(3)


def both(frame, call, **options):
    ours, memory = call(cut(frame)), call(frame)
    same(ours, memory, **options)
    return ours, memory


def logit(d, **options):
    return esteq.fit(logistic, d["y"], d[COLUMNS], init=ZERO, **options)


COVARIANCES = {
    **{name: lambda d, name=name: name for name in ("HC0", "HC1", "HC2", "HC3", "HC4", "HC5")},
    "cluster": lambda d: Cluster(d["firm"]),
    "text labels": lambda d: Cluster(d["name"], kind="CR1S"),
    "categories": lambda d: Cluster(d["name"].astype("category"), kind="CR0"),
    "two ways": lambda d: Cluster(d["name"], d["year"]),
    "three ways": lambda d: Cluster(d[["firm", "year", "g"]]),
    "psu": lambda d: Survey(d["stratum"], d["firm"], fpc=100),
    "two stages": lambda d: Survey(d["stratum"], [d["firm"], d["year"]], [d["one"] * 50, d["one"] * 20]),
    "strata": lambda d: Survey(d["name"], fpc=d["firm"] + 500),
    "no design": lambda d: Survey(),
}


@pytest.mark.parametrize("cov", COVARIANCES)
@pytest.mark.parametrize("counts", [{}, {"weights": "w"}, {"weights": "w", "freq": "f"}], ids=len)
def test_covariances(frame, cov, counts):
    both(frame, lambda d: logit(d, cov=COVARIANCES[cov](d), **{role: d[c] for role, c in counts.items()}))


def test_each_argument_chunked_its_own_way(frame):
    y, X = frame["y"].to_numpy(), frame[COLUMNS].to_numpy()
    memory = esteq.fit(logistic, y, X, init=ZERO, weights=frame["w"], cluster=frame["name"])
    others = (0, 5, 6, 7, 8, 3000, 3001, 3002, 4000)  # as many partitions, at other rows
    for data, weights, cluster in [
        ((da.from_array(y, 333), da.from_array(X, (1500, 2))), frame["w"], list(frame["name"])),
        ((cut(frame, others)["y"], cut(frame)[COLUMNS].values), cut(frame)["w"], cut(frame, others)["name"]),
        (
            (y, cut(frame)[COLUMNS].values),
            da.from_array(frame["w"].to_numpy(), 77),
            cut(frame, (0, 4000))["name"],
        ),
    ]:
        same(esteq.fit(logistic, *data, init=ZERO, weights=weights, cluster=cluster), memory)


def test_len_is_that_of_all_the_rows(frame):
    def ridge(y, x, beta):
        X = np.column_stack([np.ones(len(y)), x])
        return X * (y - expit(X @ beta))[:, None] - 300 * beta / x.shape[0]

    both(frame, lambda d: esteq.fit(ridge, d["y"], d["x"], init=[0, 0]))


def test_frames_dicts_and_shared_arguments(frame):
    def psi(d, more, powers, t):
        residual = d["wage"] - d[["x", "u"]] @ t["slopes"] - t["a"] * (d["g"] == "a")
        return {
            "slopes": d[["x", "u"]] * residual[:, None],
            "a": (d["g"] == "a") * residual,
            "moments": more["u"][:, None] ** powers - t["moments"],
        }

    init = {"slopes": [0, 0], "a": 0, "moments": [1, 1]}
    both(frame, lambda d: esteq.fit(psi, d, {"u": d["u"]}, np.array([1, 2]), init=init))


def test_sparse_chunks(frame):
    y, X = frame["y"].to_numpy(), frame[COLUMNS].to_numpy()
    chunks = da.from_array(X, (900, 3)).map_blocks(scipy.sparse.csr_array)
    same(esteq.fit(logistic, y, chunks, init=ZERO), esteq.fit(logistic, y, X, init=ZERO))


def test_ill_conditioned_design(frame):
    def psi(y, x, beta):
        X = (1000 + x[:, None]) ** np.arange(3)
        return X * (y - X @ beta)[:, None]

    both(frame, lambda d: esteq.fit(psi, d["wage"], d["x"], init=ZERO, cluster=d["firm"]), rtol=1e-6)


def test_fixed_bounds_and_tests(frame):
    ours, memory = both(frame, lambda d: logit(d, fixed={"u": 0.1}, bounds={"x": (-5, 5)}, cluster=d["firm"]))
    assert_allclose(ours.score_test().statistic, memory.score_test().statistic, 1e-7)


def test_sandwich_at_estimates_from_elsewhere(frame):
    at = logit(frame).params
    both(frame, lambda d: esteq.sandwich(logistic, d["y"], d[COLUMNS], at=at, cluster=d["firm"]))


def test_mle_and_minimize(frame):
    def loglik(y, X, beta):
        return y * (X @ beta) - np.logaddexp(0, X @ beta)

    ours, memory = both(
        frame, lambda d: esteq.mle(loglik, d["y"], d[COLUMNS], init=ZERO, freq=d["f"], cov="model")
    )
    assert_allclose(ours.loglik, memory.loglik, 1e-12)
    both(frame, lambda d: esteq.minimize(lambda y, m: np.sqrt(1 + (y - m) ** 2), d["wage"], init=0))


@pytest.mark.parametrize("steps", [1, 2, "iterated"])
@pytest.mark.parametrize("mean", [lambda eta: eta, np.exp], ids=["linear", "exponential"])
def test_gmm(frame, steps, mean):
    def psi(y, X, Z, beta):
        return Z * (y - mean(X @ beta))[:, None]

    def call(d):
        data = d["visits"], d[["one", "x"]], d[["one", "z1", "z2"]]
        return esteq.gmm(psi, *data, init=[0, 0], steps=steps, cluster=d["firm"], center=steps == 2)

    ours, memory = both(frame, call, rtol=1e-7)
    if steps != 1:
        assert_allclose(ours.j_test().statistic, memory.j_test().statistic, 1e-6)


def test_homoskedastic_and_compare(frame):
    def call(d):
        return esteq.fit(esteq.equations.ols, d["wage"], d[COLUMNS], init=ZERO, cov="homoskedastic")

    ours, memory = both(frame, call)
    assert_allclose(ours.compare().se, memory.compare().se, 1e-8)
    assert "HC3" in str(ours.compare())


def test_a_psi_that_jumps(frame):
    ours, memory = (esteq.fit(lambda y, m: 0.5 - (y <= m), d["wage"], init=0) for d in (cut(frame), frame))
    assert abs(ours.params - memory.params) < 0.05 * memory.se
    assert_allclose(ours.se, memory.se, 0.05)


def test_ready_made_equations(frame):
    def effect(d):
        W, treated, control = (d.assign(y=a)[["one", "y", "x"]] for a in (d["y"], 1, 0))
        init = {"treated": 0, "control": 0, "propensity": np.zeros(2), "outcome": ZERO}
        return esteq.fit(
            esteq.equations.aipw, d["wage"], d["y"], d[["one", "x"]], W, treated, control, init=init
        )

    both(frame, effect)
    median = partial(esteq.equations.quantile, tau=0.5)
    ours, memory = (
        esteq.fit(median, d["wage"], d[["one", "x"]], init=[0, 0])
        for d in (cut(frame, (0, 999, 4000)), frame)
    )
    assert (abs(ours.params - memory.params) < 0.2 * memory.se).all()


def test_scores_and_influence_are_lazy(frame):
    ours, memory = both(frame, lambda d: logit(d, weights=d["w"]))
    passes = ours.passes
    assert isinstance(ours.scores, da.Array) and isinstance(ours.influence, da.Array)
    assert ours.passes == passes and f"{passes} passes" in str(ours)
    assert_allclose(ours.scores.compute(), memory.scores, 1e-7, 1e-10)
    assert_allclose(ours.influence.compute(), memory.influence, 1e-7, 1e-10)


def test_passes_are_few_and_honestly_counted(frame):
    reads = []

    def logged(part):
        reads.append(len(part))
        return part

    data = cut(frame, (0, 1000, 2000, 3000, 4000)).map_partitions(logged, meta=frame.iloc[:0])
    fit = esteq.fit(lambda d, beta: logistic(d["y"], d[COLUMNS], beta), data, init=ZERO)
    assert sum(reads) == fit.passes * len(frame) and fit.passes <= 5


def test_a_fit_pickles(frame):
    copy = pickle.loads(pickle.dumps(logit(cut(frame), cluster=cut(frame)["firm"])))
    same(copy.with_cov("HC3"), logit(frame, cov="HC3"))


@pytest.mark.parametrize(
    ("psi", "words"),
    [
        (lambda y, m: y - y.max() - m, r"combined with other rows.*y\.max\(\)"),
        (lambda y, m: y - np.roll(y, 1) * m, r"np\.roll"),
        (lambda y, m: y - np.median(y) - m, r"np\.median"),
        (lambda y, m: y - float(y.max()) * m, r"y\.max"),
        (lambda y, m: y[y > 0] - m, r"y\[y > 0\]"),
        (lambda y, m: y[1:] - m, "one Dask partition at a time"),
        (lambda y, m: y - m if y.min() < 0 else y + m, r"y\.min"),
        (lambda y, m: (y - m, y * m), "4000 rows of 2 equations"),
        (lambda y, m: y - float(m), r"float\(m\)"),
        (lambda y, m: y - m + isinstance(y, np.ndarray), "computes something else"),
    ],
)
def test_what_needs_other_rows_is_refused_with_its_line(frame, psi, words):
    with pytest.raises(PsiError, match=words):
        esteq.fit(psi, cut(frame)["wage"], init=0.5)


def test_a_second_sample_is_refused(frame):
    with pytest.raises(PsiError, match="second sample"):
        esteq.fit(lambda y, x, m: y - x.mean() - m, cut(frame)["wage"], frame["x"].to_numpy()[:50], init=0)


def test_dask_is_never_gathered(frame):
    lazy, x = da.from_array(frame["wage"].to_numpy(), 1000), frame["x"].to_numpy()
    for call in (
        lambda: esteq.fit(lambda m: lazy - m, init=0),
        lambda: esteq.fit(lambda y, m: y - m, x, init=0, weights=abs(lazy)),
        lambda: esteq.fit(lambda y, m: y - m, x, init=0, cluster=cut(frame)["firm"]),
    ):
        with pytest.raises(InputError, match="never gathers"):
            call()
    with pytest.raises(PsiError, match="not in a closure"):
        esteq.fit(lambda y, m: y - x * m, lazy, init=0)
    with pytest.raises(EsteqError, match="all the rows"):
        logit(cut(frame)).plot_influence()


@pytest.mark.parametrize(
    "cov",
    [
        lambda d: Cluster(d["firm"], kind="CR2"),
        lambda d: HAC(lags=2),
        lambda d: DriscollKraay(d["year"], lags=1),
        lambda d: Conley(d["x"], d["u"], cutoff=100),
        lambda d: Bootstrap(),
        lambda d: Jackknife(),
    ],
)
def test_covariances_that_need_all_rows_are_refused(frame, cov):
    with pytest.raises(CovarianceError, match="one Dask partition at a time"):
        logit(cut(frame), cov=cov(cut(frame)))


def test_bad_input_is_named(frame):
    def spoilt(column, value):
        return cut(
            frame.astype({column: float}).assign(**{column: lambda d: d[column].mask(d.index == 2501, value)})
        )

    with pytest.raises(InputError, match=r"partition 5: X\['x'\] has NaN.*row 2501"):
        logit(spoilt("x", np.nan))
    with pytest.raises(InputError, match=r"partition 5: y has NaN.*quietly counts"):
        esteq.fit(lambda y, m: (y > 0) - m, spoilt("x", np.nan)["x"], init=0)
    with pytest.raises(InputError, match="partition 5: weights has a negative value"):
        logit(cut(frame), weights=spoilt("w", -1)["w"])
    with pytest.raises(InputError, match="partition 5: cluster has a missing value in row 2501"):
        logit(cut(frame), cluster=spoilt("firm", np.nan)["firm"])
    with pytest.raises(InputError, match="unequal lengths: y has 3,000 rows and X has 4,000"):
        esteq.fit(logistic, cut(frame, (0, 3000))["y"], cut(frame)[COLUMNS], init=ZERO)
    with pytest.raises(InputError, match=r"indexes of .* differ"):
        esteq.fit(logistic, cut(frame[::-1])["y"], cut(frame)[COLUMNS], init=ZERO)
    with pytest.raises(InputError, match="no rows"):
        logit(cut(frame, (0, 0, 0)))
    with pytest.raises(InputError, match="weight of zero"):
        logit(cut(frame), weights=0 * cut(frame)["w"])
    with pytest.raises(CovarianceError, match="only one cluster"):
        logit(cut(frame), cluster=cut(frame)["one"])


def test_data_changed_since_the_fit(frame):
    y = frame["wage"].to_numpy().copy()
    lazy = da.arange(len(y), chunks=1000).map_blocks(lambda rows: y[rows], dtype=float)
    fit = esteq.fit(lambda y, m: y - m, lazy, init=0)
    y[:50] += 1
    for options in ({"cov": "HC3"}, {"cluster": frame["firm"]}):
        with pytest.raises(InputError, match="changed since the fit"):
            fit.with_cov(**options)
    for rows in (fit.scores, fit.influence):
        with pytest.raises(InputError, match="partition 0: The data have changed since the fit"):
            rows.compute()


def test_the_number_of_rows_is_a_statistic_of_unequal_clusters():
    groups = np.repeat(np.arange(15), 2 * np.arange(15) + 2)
    y = da.from_array(5 + np.random.default_rng(0).normal(size=len(groups)), 100)
    with pytest.raises(esteq.PsiError, match="number of rows"):
        esteq.fit(lambda y, total: y - total / len(y), y, init=0, cluster=groups)
    with pytest.raises(esteq.PsiError, match="rows that are stored"):
        esteq.fit(lambda y, m: y - m - 30 * m / len(y), y, init=0, freq=1 + groups % 3)
    for psi, labels in (
        (lambda y, t: y - t / len(y), np.arange(240) // 8),
        (lambda y, b: y - b - b / len(y), groups),
    ):
        ours, memory = (esteq.fit(psi, values, init=0, cluster=labels) for values in (y, y.compute()))
        assert_allclose(ours.se, memory.se)


def test_a_pole_is_seen_in_a_row_outside_the_sample():
    x = np.random.default_rng(0).uniform(5, 6, 50_000)
    x[12_345] = 1.0
    for data in x, da.from_array(x, 20_000):
        system = pose(lambda x, b: 1 / (x - b) - 0.2, [data], 0.0).system
        assert system.crosses_pole(np.zeros(1), np.full(1, 2.0))
        assert not system.crosses_pole(np.zeros(1), np.full(1, 0.5))


def test_a_row_that_fits_itself_is_treated_as_in_memory():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(300), rng.normal(size=300), np.arange(300) == 234])
    y, weights = rng.normal(size=300), rng.uniform(0.2, 5, 300)
    ours, memory = (esteq.ols(y, design, weights=weights) for design in (da.from_array(X, (100, 3)), X))
    assert_allclose(ours.se, memory.se)
    assert np.isnan(ours.se[2]) and "row 234" in " ".join(str(ours).split())


def test_the_display_reads_no_rows_but_shows_what_is_known():
    y, X = np.sin(np.arange(300)), np.column_stack([np.ones(300), np.arange(300)])
    fit = esteq.ols(y, da.from_array(X, (100, 2)))
    passes = fit.passes
    assert "R²" not in str(fit) and fit.passes == passes
    assert f"{fit.r2:.4f}" in str(fit)


def test_shared_draws_are_judged_by_all_the_rows():
    rng = np.random.default_rng(0)
    y, draws = da.from_array(1 + rng.normal(size=40_000), 20_000), rng.normal(size=4000)
    with pytest.raises(PsiError, match="simulated draws"):
        esteq.fit(lambda y, t: y - np.exp(t + 0.3 * draws).mean(), y, init=0)


def test_sums_are_not_stacked_in_rows_that_are_declared_to_be_influence():
    with pytest.raises(PsiError, match="one Dask partition at a time"):
        esteq.fit(lambda y, t: y - y.mean() + 1 - t, da.arange(100.0, chunks=50), init=0, influence_rows=True)


def test_rows_that_cannot_be_cut_with_the_partitions_are_refused():
    x = np.random.default_rng(0).normal(size=100)
    with pytest.raises(PsiError, match="all the rows"):
        esteq.fit(lambda y, X, b: y - X[0].mean() - b, da.from_array(x**2, 50), (x, x), init=0)
