"""No invalid sandwich: rows may depend on each other only through lags or inside clusters."""

import numpy as np
import pytest
from checks import assert_is_sandwich, unrecordable
from numpy.testing import assert_allclose
from scipy.stats import rankdata

import esteq

n, rng = 240, np.random.default_rng(0)
pair = rng.permutation(n) // 2
x = rng.normal(size=n)
y = 2 * x + rng.normal(size=n // 2)[pair] + rng.normal(size=n)
both_routes = pytest.mark.parametrize("disguise", [lambda psi: psi, unrecordable], ids=["exact", "numeric"])


def cox(t, x, b):
    risk = (t[:, None] <= t) * np.exp(b * x)
    return x - risk @ x / risk.sum(axis=1)


def within(y, x, g, b):
    r = y - b * x
    return x * (r - (np.bincount(g, r) / 2)[g])


ALL_ROWS = {
    "mean": lambda y, x, b: y - b * (1 + x - x.mean()),
    "normalised weights": lambda y, x, b: abs(x) / abs(x).sum() * (y - b),
    "median": lambda y, x, b: y - np.median(x) - b,
    "maximum": lambda y, x, b: y / x.max() - b,
    "ranks": lambda y, x, b: rankdata(x) * (y - b),
    "float": lambda y, x, b: y / float(np.std(x)) - b,
    "residual scale": lambda y, x, b: np.tanh((y - b) / np.std(y - b * x)),
    "risk sets": cox,
    "sorted risk sets": lambda y, x, b: x - np.cumsum(x * np.exp(b * x)) / np.cumsum(np.exp(b * x)),
}


@both_routes
@pytest.mark.parametrize("name", ALL_ROWS)
@pytest.mark.parametrize("cluster", [None, pair], ids=["rows", "clusters"])
def test_a_statistic_of_all_rows_is_refused_with_both_remedies(name, cluster, disguise):
    with pytest.raises(esteq.PsiError, match=r"(?s)other rows.*stack its equation.*outside psi"):
        esteq.fit(disguise(ALL_ROWS[name]), y, x, init=0.5, cluster=cluster)


@both_routes
def test_a_scalar_block_that_hides_a_sum(disguise):
    def psi(y, x, t):
        return {"mean": y - t["mean"], "effect": np.mean(y - x) - t["effect"]}

    with pytest.raises(esteq.PsiError, match="by row"):
        esteq.fit(disguise(psi), y, x, init={"mean": 0, "effect": 0})


def test_mixing_is_seen_inside_a_closure():
    for psi in (lambda b: cox(y, x, b), lambda b: within(y, x, pair, b)):
        with pytest.raises(esteq.PsiError, match="other rows"):
            esteq.fit(psi, init=0.0)
    with pytest.raises(esteq.PsiError, match="other rows"):
        esteq.fit(lambda t: (y - t[0], np.mean(x * t[0]) + t[0] - t[1]), init=[0, 0])
    assert esteq.fit(lambda b: within(y, x, pair, b), init=0.0, cluster=pair).route == "general"


@both_routes
def test_rows_may_mix_inside_the_clusters_alone(disguise):
    psi = disguise(within)
    fit = esteq.fit(psi, y, x, pair, init=0.0, cluster=pair, cov="CR0")
    assert_is_sandwich(fit, lambda b: np.bincount(pair, within(y, x, pair, b[0]))[:, None])
    assert fit.with_cov(cluster=pair // 3).se > 0
    for attempt in (lambda: fit.with_cov("HC0"), lambda: fit.with_cov(cluster=np.arange(n) % 20)):
        with pytest.raises(esteq.PsiError, match="cluster=groups"):
            attempt()
    with pytest.raises(esteq.PsiError, match="cluster=groups"):
        esteq.fit(psi, y, x, np.arange(n) // 2, init=0.0)


def smoothed(y, x, b):
    level, levels = 0.0, []
    for value in y:
        levels.append(level)
        level = 0.5 * level + 0.5 * value
    return y - b * (1 + np.array(levels))


VALID = {
    "lag": lambda y, x, b: x[:-1] * (y[1:] - b * x[:-1]),
    "lagged residual": lambda y, x, b: x * (y - b * x - 0.3 * np.r_[0, (y - b * x)[:-1]]),
    "recursion": smoothed,
    "one row for each pair": lambda y, x, b: np.bincount(pair, x * (y - b * x)),
    "len": lambda y, x, b: y - b - b / len(y),
    "known constant": lambda y_, x_, b: y_ - b * (1 + x_ - x.mean()),
    "grid as long as the data": lambda y, x, b: y**2 - np.mean(np.exp(np.linspace(0, 1, n) * b)),
}


@both_routes
@pytest.mark.parametrize("name", VALID)
def test_valid_rows_are_accepted(name, disguise):
    fit = esteq.fit(disguise(VALID[name]), y, x, init=0.5)
    assert_is_sandwich(fit, lambda b: VALID[name](y, x, b[0])[:, None])


def test_rows_declared_to_be_influence_are_accepted():
    fit = esteq.fit(ALL_ROWS["normalised weights"], y, x, init=0, influence_rows=True)
    assert_allclose(fit.se, esteq.fit(lambda y, b: y - b, y, init=0, weights=abs(x)).se)


treated = (x > 0.8).astype(int)
match = np.array([np.argmin(abs(y - y[i]) + 1e9 * (treated == treated[i])) for i in range(n)])
SUBTLE = {
    "median split": lambda y, x, a, b: (x > np.median(x)) * (y - b),
    "winsorised": lambda y, x, a, b: np.clip(y, *np.percentile(y, [10, 90])) - b,
    "length of a subset": lambda y, x, a, b: a * y * len(a) / len(y[a == 1]) - b,
    "matching with replacement": lambda y, x, a, b: a * (y - y[match] - b),
    "mean of the controls": lambda y, x, a, b: treated * (y - np.mean(y[treated == 0]) - b),
}


@both_routes
@pytest.mark.parametrize("name", SUBTLE)
def test_dependence_that_runs_one_way_is_not_always_a_lag(name, disguise):
    with pytest.raises(esteq.PsiError, match="other rows"):
        esteq.fit(disguise(SUBTLE[name]), y, x, treated, init=0.0)


def test_a_closure_that_cannot_be_recorded_is_probed_too():
    for psi in (
        lambda t: (y - t[0], np.mean((y - t[0]) ** 2) - t[1]),
        lambda t: (y - t[0] - (y - t[0]).mean() / 2, x - t[1]),
        lambda t: (within(y, x, pair, t[0]), x - t[1]),
    ):
        with pytest.raises(esteq.PsiError, match="other rows"):
            esteq.fit(unrecordable(psi), init=[0, 0])
    known = esteq.fit(unrecordable(lambda b: y - x.mean() - b), init=0)
    assert_allclose(known.se, y.std() / np.sqrt(n))


def test_the_mean_of_a_second_sample_is_not_a_constant():
    with pytest.raises(esteq.PsiError, match="second sample"):
        esteq.fit(lambda u, v, t: u - v.mean() - t, y, x[:50], init=0)


def test_one_row_for_each_matched_set():
    def loglik(case, x, g, b):
        return np.bincount(g, case * x * b) - np.log(np.bincount(g, np.exp(x * b)))

    data = np.arange(n) % 4 == 0, x, np.arange(n) // 4
    assert_is_sandwich(esteq.mle(loglik, *data, init=0), lambda b: esteq.score(loglik)(*data, b))
