"""The three routes agree, whatever the blocks and threads, and a record is never trusted over ψ itself."""

import functools
import gc
import math
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checks import assert_is_sandwich, unrecordable
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, ndtr
from threadpoolctl import threadpool_info, threadpool_limits

import esteq
from esteq.api.problem import pose
from esteq.compiler.plans import plan


def data(n, p=3, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])
    return (rng.random(n) < expit(X @ np.linspace(-0.5, 0.5, p))).astype(float), X


def logistic(y, X, beta):
    return X * (y - expit(X @ beta))[:, None]


columns = st.recursive(
    st.sampled_from(["y", "X[:, 1]", "X @ b", "X[:, :2] @ b[1:]", "b[0]", "b[2]", "X @ b**2", "b[g]", "0.7"]),
    lambda inner: (
        st.builds(
            "{}({})".format, st.sampled_from(["np.tanh", "expit", "np.sin", "ndtr", "-", "np.arcsinh"]), inner
        )
        | st.builds("({}) {} ({})".format, inner, st.sampled_from("+-*"), inner)
        | st.builds("({}) / (1 + ({}) ** 2)".format, inner, inner)
        | st.builds("np.where(y > 0, {}, {})".format, inner, inner)
    ),
    max_leaves=5,
).map("(0 * y + {})".format)
psis = (
    st.builds("X * {}[:, None]".format, columns)
    | st.builds("(X.T * {} - b[:, None] * {}).T".format, columns, columns)
    | st.builds("np.column_stack([{}, X[:, 1:] / (2 + np.cos({}))[:, None]])".format, columns, columns)
    | st.builds("np.array([{}, {}, {}]).T".format, columns, columns, columns)
    | st.builds("np.sin(X * b) * {}[:, None]".format, columns)
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(psis)
def test_routes_agree_on_random_psi(source):
    psi = eval(f"lambda y, X, g, b: {source}", {"np": np, "expit": expit, "ndtr": ndtr})
    variants = {
        "factored": psi,
        "general": lambda *arguments: np.flipud(np.flipud(psi(*arguments) + 0 * arguments[-1])),
        "numeric": unrecordable(psi),
    }
    at, sums = np.array([0.3, -0.6, 0.8]), []
    for route, variant in variants.items():
        system = pose(variant, (*data(30), np.arange(30) % 3), at, weights=np.linspace(0, 2, 30)).system
        assert system.route.name == route
        sums.append(system.sums(at, jacobian=True, meat=True))
    for other in sums[1:]:
        for mine, theirs in zip(sums[0][:3], other, strict=False):
            assert_allclose(theirs, mine, rtol=1e-7, atol=1e-8 * (1 + abs(mine).max()))


def test_results_do_not_depend_on_threads_or_blocks(monkeypatch):
    y, X = data(100_000, 6)

    def fit(threads):
        with threadpool_limits(threads):
            return esteq.fit(logistic, y, X, init=np.zeros(6))

    one, four = fit(1), fit(4)
    assert_array_equal(one.params, four.params)
    assert_array_equal(one.cov, four.cov)
    monkeypatch.setattr(plan.Plan, "block_rows", 777)
    assert_allclose(fit(2).params, one.params, rtol=1e-11)
    assert_allclose(fit(2).cov, one.cov, rtol=1e-10)


def test_a_record_of_the_same_form_uses_its_own_data_and_numbers():
    for seed, order, scale in [(0, [0, 1, 2], 1), (1, [0, 1, 2], 1), (1, [2, 0, 1], 1), (1, [2, 0, 1], 3)]:
        y, X = data(80, seed=seed)

        def psi(y, b, X=X, order=order, scale=scale):
            return logistic(y, X, b[order]) * scale - b

        assert_is_sandwich(esteq.fit(psi, y, init=np.zeros(3)), functools.partial(psi, y))


def test_no_data_outlive_their_fit():
    y, X = data(30_000)
    esteq.fit(logistic, y, X, init=np.zeros(3), cov="HC3")
    alive = weakref.ref(X)
    del X
    gc.collect()
    assert alive() is None


def test_the_array_of_scores_never_exists():
    y, X = data(400_000, 50)
    with threadpool_limits(2):
        tracemalloc.start()
        esteq.fit(logistic, y, X, init=np.zeros(50))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 0.25 * X.nbytes


def test_a_subsample_that_misses_a_category_costs_only_time():
    y, X = data(60_000)
    X = np.column_stack([X, np.isin(np.arange(len(y)), [11, 12, 13])])
    y[11:14] = 0, 1, 1
    assert_is_sandwich(esteq.fit(logistic, y, X, init=np.zeros(4)), functools.partial(logistic, y, X))


def asks_the_type(y, X, b):
    eta = X @ b
    return X * (y - (expit(eta) if isinstance(eta, np.ndarray) else eta))[:, None]


def tries_float(y, X, b):
    try:
        shift = float(b[1])
    except Exception:
        shift = 0.0
    return X * (y - expit(X @ b + shift))[:, None]


def writes_through_a_view(y, X, b):
    out = np.zeros(X.shape)
    for j, column in enumerate(out.T):
        column[:] = X[:, j] * (y - expit(X @ b))
    return out


def uses_math(y, X, b):
    return X * (y - expit(X @ b) * math.exp(b[1] / 9))[:, None]


@pytest.mark.parametrize("n", [200, 20_000])
@pytest.mark.parametrize("psi", [asks_the_type, tries_float, writes_through_a_view, uses_math])
def test_a_record_that_differs_is_not_used(psi, n):
    y, X = data(n)
    for fit in (esteq.fit(psi, y, X, init=np.zeros(3)), esteq.fit(lambda b: psi(y, X, b), init=np.zeros(3))):
        assert fit.route == "numeric"
        assert_is_sandwich(fit, functools.partial(psi, y, X))


def test_a_cache_means_what_it_means_in_plain_numpy():
    (y, X), cache = data(200), {}

    def psi(y, X, b):
        weight = cache.setdefault("weight", np.exp(X @ b))
        return logistic(y, X, b) * weight[:, None]

    init = np.array([0.0, 0.5, 0.0])
    assert_is_sandwich(
        esteq.fit(psi, y, X, init=init), lambda b: logistic(y, X, b) * np.exp(X @ init)[:, None]
    )


@pytest.mark.parametrize("n", [50, 40_000])
def test_an_array_that_psi_fills_twice(n):
    y, X = data(n)
    work = X.copy()

    def psi(t):
        means = []
        for value in (1, 0):
            work[:, 1] = value
            means.append(expit(work @ t[:3]))
        return np.column_stack([logistic(y, X, t[:3]), means[0] - means[1] - t[3]])

    fit = esteq.fit(psi, init=np.zeros(4))
    assert fit.route == "factored"
    assert_is_sandwich(fit, psi)


def test_a_branch_on_the_parameters_is_followed():
    y = np.random.default_rng(0).normal(-3, size=100)

    def psi(y, b):
        return y - (b if b > 0 else 2 * b)

    fit = esteq.fit(psi, y, init=1.0)
    assert fit.route == "factored"
    assert_allclose([fit.params[0], fit.se[0]], [y.mean() / 2, y.std() / 20])


def test_random_psi_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(esteq.PsiError, match="called twice"):
        esteq.fit(lambda y, b: y - b + rng.normal(size=len(y)), np.arange(20.0), init=0)


def test_the_reason_quotes_the_line():
    y, X = data(100)
    assert "math.exp(b[1] / 9)" in esteq.fit(uses_math, y, X, init=np.zeros(3)).route_reason
    assert "y[:-1]" in esteq.fit(lambda y, b: y[1:] - b * y[:-1], X[:, 1], init=0).route_reason
    assert esteq.fit(logistic, y, X, init=np.zeros(3)).route_reason is None


def test_an_error_in_psi_keeps_its_type_and_traceback():
    def psi(y, b):
        return {}["missing"]

    with pytest.raises(KeyError) as caught:
        esteq.fit(psi, np.arange(9.0), init=0)
    assert caught.traceback[-1].name == "psi"
    assert caught.value.__context__ is None


def test_integer_arithmetic_does_not_overflow_or_truncate():
    x = np.arange(100_000, 100_050)

    def truncating(x, b):
        out = np.zeros_like(x)
        out[:] = x / 7 - b
        return out

    assert_allclose(esteq.fit(lambda x, b: x**4 - b, x, init=0).params, np.mean((1.0 * x) ** 4))
    assert_allclose(esteq.fit(truncating, x, init=0).params, x.mean() / 7)


def test_data_changed_after_the_fit_are_refused():
    y, X = data(100)
    fit = esteq.fit(logistic, y, X, init=np.zeros(3))
    y[0] = 1 - y[0]
    with pytest.raises(esteq.InputError, match="changed since the fit"):
        fit.with_cov("HC3")


def blas_threads():
    return [library["num_threads"] for library in threadpool_info()]


def test_fits_in_several_threads():
    problems, before = [data(n, seed=seed) for seed, n in enumerate([300, 90_000] * 4)], blas_threads()
    barrier = threading.Barrier(4)

    def fit(problem):
        return esteq.mle(
            lambda y, X, b: y * (X @ b) - np.log1p(np.exp(X @ b)), *problem, init=np.zeros(3)
        ).cov

    with ThreadPoolExecutor(4, initializer=barrier.wait) as pool:
        together = list(pool.map(fit, problems))
    assert_allclose(together, [fit(problem) for problem in problems], rtol=1e-12)
    assert blas_threads() == before


def test_an_interrupt_stops_the_pass_and_restores_blas():
    system, seen = pose(logistic, data(2_000_000), np.zeros(3)).system, []

    def interrupt(block):
        seen.append(block)
        raise KeyboardInterrupt

    with threadpool_limits(2):
        with pytest.raises(KeyboardInterrupt):
            system.reduce(np.zeros(3), interrupt)
        assert set(blas_threads()) == {2}
    assert len(seen) < 20


def test_sizes_past_the_limits_are_refused_at_once():
    with pytest.raises(esteq.InputError, match="limit is 10,000"):
        esteq.fit(lambda b: b, init=np.zeros(10_001))
    x = np.ones(1_000_000)
    with pytest.raises(esteq.PsiError, match="broadcast"):
        esteq.fit(lambda y, x, b: x * (y - b * x), x[:, None], x, init=0)
    with pytest.raises(esteq.InputError, match="GiB"):
        esteq.fit(lambda y, x, b: (y - b * x[::-1]).sum(axis=0)[::-1], x[:, None], x, init=0)


@pytest.mark.parametrize("through_a_view", [True, False])
def test_a_difference_in_rare_rows_is_seen(through_a_view):
    y, X = data(20_000)
    X[[7, 5001, 12345], 1] = 60

    def psi(y, X, b):
        if through_a_view:
            X = X.copy()
            column = X[:, 1]
            column[column > 5] = 5
        elif isinstance(X, np.ndarray):
            X = np.minimum(X, 5)
        return logistic(y, X, b)

    assert_is_sandwich(esteq.fit(psi, y, X, init=np.zeros(3)), functools.partial(psi, y, X))


def test_a_table_of_positions_is_not_taken_from_another_fit():
    _, X = data(100)
    for table in np.array([[[0, 1], [1, 2]], [[0, 2], [2, 1]]]):

        def psi(X, b, table=table):
            S = b[table]
            return np.column_stack(
                [X[:, 1] ** 2 - S[0, 0], X[:, 1] * X[:, 2] - S[0, 1], 9 * X[:, 2] - S[1, 1]]
            )

        assert_is_sandwich(esteq.fit(psi, X, init=np.ones(3)), functools.partial(psi, X))


def test_a_solver_backs_off_where_psi_raises():
    y = np.random.default_rng(0).exponential(0.01, 200)
    assert_allclose(
        esteq.fit(lambda y, r: np.log(y) - math.log(r), y, init=1).params, np.exp(np.log(y).mean())
    )

    def fragile(y, b):
        if float(b) != 0:
            raise ValueError("mine")
        return y - b

    with pytest.raises(ValueError, match="mine"):
        esteq.fit(fragile, y, init=0)


def test_a_nan_that_is_taken_for_true_or_false():
    y = np.where(np.arange(90) % 7, np.arange(90.0), np.nan)
    with pytest.raises(esteq.InputError, match="affects psi"):
        esteq.fit(lambda a, m: np.where(a, np.arange(90) - m, 0), y, init=0)
    with pytest.raises(esteq.InputError, match="affects psi"):
        esteq.fit(lambda m: (y > 40) - float(m), init=0)


@pytest.mark.parametrize(
    "psi", [lambda b, y, X: logistic(y, X, b), lambda beta, y, X: X * (y - np.sum(X * beta, -1))[:, None]]
)
def test_parameters_written_first(psi):
    with pytest.raises(esteq.PsiError, match=r"parameters first.*psi\(y, X, b"):
        esteq.fit(psi, *data(50), init=np.zeros(3))


def test_parameters_written_first_where_that_would_run():
    with pytest.raises(esteq.PsiError, match="parameters first"):
        esteq.fit(lambda theta, y: y - np.exp(theta), np.arange(9.0), init=0)


@pytest.mark.parametrize("by", [None, np.arange(60) // 4])
def test_the_score_of_one_unit(by):
    y, X = data(60)
    psi = esteq.rowwise(esteq.score(lambda y, x, b: y * (x @ b) - np.log1p(np.exp(x @ b))), by=by)
    expected = esteq.fit(
        logistic, y, X, init=np.zeros(3), cluster=np.arange(60) if by is None else by, cov="CR0"
    )
    assert_allclose(esteq.fit(psi, y, X, init=np.zeros(3)).cov, expected.cov)


def test_pythons_sum_over_the_rows_is_stacked():
    y = np.random.default_rng(0).gamma(3, size=80)
    ours = esteq.fit(lambda y, b: y**2 / (sum(y) / 80) - b, y, init=1)
    assert_allclose(ours.se, esteq.fit(lambda y, b: y**2 / y.mean() - b, y, init=1).se)


def test_one_infinite_number_marks_impossible_parameters():
    y = np.random.default_rng(0).normal(size=80) / 10

    def loglik(y, t):
        return -np.inf if t[1] <= 0 else -np.log(t[1]) - ((y - t[0]) / t[1]) ** 2 / 2

    def psi(y, t):
        return np.nan if t[0] <= 0 else np.log(y**2 / t[0])

    assert_allclose(esteq.mle(loglik, y, init=[0, 5]).params, [y.mean(), y.std()])
    assert_allclose(esteq.fit(psi, y, init=[5]).params, np.exp(np.log(y**2).mean()))
    with pytest.raises(esteq.EsteqError, match="one number -inf"):
        esteq.mle(loglik, y, init=[0, -1])


def test_an_estimate_used_as_a_number_is_named():
    y = np.arange(9.0)
    first = esteq.fit(lambda y, b: y - b, y, init=0)
    with pytest.raises(esteq.EsteqError, match="given="):
        esteq.fit(lambda y, b: y - first - b, y, init=0)
