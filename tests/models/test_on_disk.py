"""Memory-mapped and sparse designs are neither copied nor made dense."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.special import expit
from threadpoolctl import threadpool_limits

import esteq


def logistic(y, X, beta):
    return X * (y - expit(X @ beta))[:, None]


CALLS = {
    "fit": lambda y, X: esteq.fit(logistic, y, X, init=np.zeros(X.shape[1]), cluster=np.arange(len(y)) % 50),
    "mle": lambda y, X: esteq.mle(
        lambda y, X, b: y * (X @ b) - np.exp(X @ b), y, X, init=np.zeros(X.shape[1])
    ),
    "ols": lambda y, X: esteq.ols(y, X, cov="model"),
    "logit": lambda y, X: esteq.glm(y, X, family="binomial"),
    "gamma": lambda y, X: esteq.glm(y + 1, X, family="gamma", link="identity"),
}


def within(most, call, y, X):
    """The fit, which must be made and shown in at most so many bytes."""
    tracemalloc.start()
    try:
        fit = call(y, X)
        str(fit)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < most
    return fit


def same(fit, expected):
    assert_allclose(fit.params, expected.params, 1e-7, 1e-10)
    assert_allclose(fit.se, expected.se, 1e-7)


@pytest.fixture(autouse=True)
def one_thread():
    """Each thread holds a block of its own."""
    with threadpool_limits(1):
        yield


@pytest.mark.parametrize("dtype", ["float64", "float32", "int8"])
@pytest.mark.parametrize("call", CALLS)
def test_memmap(tmp_path, call, dtype):
    rng, (n, p) = np.random.default_rng(0), (150_000, 60)
    values = rng.integers(-2, 3, (n, p), np.int8)
    values[:, 0] = 1
    np.save(tmp_path / "X.npy", values.astype(dtype))
    y = (rng.random(n) < expit(0.2 * values[:, 1])).astype(float)
    fit = within(0.4 * 8 * n * p, CALLS[call], y, np.load(tmp_path / "X.npy", mmap_mode="r"))
    same(fit, CALLS[call](y, values.astype(float)))


def test_effects_on_a_memmap_of_integers(tmp_path):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(300, int), rng.integers(9, size=300)])
    np.save(tmp_path / "X.npy", X)
    y = rng.poisson(np.exp(X[:, 1] / 5))
    ours, theirs = (
        esteq.glm(y, x, family="poisson") for x in (np.load(tmp_path / "X.npy", mmap_mode="r"), X)
    )
    assert_allclose(ours.marginal_effects().params, theirs.marginal_effects().params)
    assert_allclose(ours.predict().se, theirs.predict().se)


@pytest.mark.parametrize("call", CALLS)
def test_sparse(call):
    rng, (n, p) = np.random.default_rng(0), (20_000, 150)
    X = scipy.sparse.hstack([np.ones((n, 1)), scipy.sparse.random(n, p - 1, 0.01, random_state=rng)], "csr")
    y = (rng.random(n) < 0.4).astype(float)
    expected = CALLS[call](y, X.toarray())
    same(CALLS[call](y, X), expected)
    fit = within(0.25 * 8 * 18 * n * p, CALLS[call], np.tile(y, 18), scipy.sparse.vstack(18 * [X], "csr"))
    assert_allclose(fit.params, expected.params, 1e-7, 1e-10)
