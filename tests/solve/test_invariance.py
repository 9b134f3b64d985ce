"""Generated problems: any answer is NumPy's sandwich, and no order of rows or equations changes the outcome."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checks import assert_is_sandwich, unrecordable
from numpy.testing import assert_allclose
from scipy.special import expit
from threadpoolctl import threadpool_info

import esteq

RESIDUALS = {
    "linear": lambda y, eta: y - eta,
    "logistic": lambda y, eta: (y > 0.5) - expit(eta),
    "poisson": lambda y, eta: np.floor(abs(y)) - np.exp(eta),
    "soft": lambda y, eta: np.tanh(y - eta),
}
LAST = {
    "variance": lambda r, t: r**2 - t[-1],
    "log variance": lambda r, t: r**2 - np.exp(t[-1]),
    "no data": lambda r, t: 0 * r + np.sin(t[0]) * t[1] - t[-1],
}


def generated(seed):
    """A regression with an equation stacked on it. Some are instrumented, collinear or separated."""
    rng = np.random.default_rng(seed)
    n, p = rng.choice([25, 60, 300]), rng.integers(2, 5)
    residual, last = RESIDUALS[rng.choice(list(RESIDUALS))], LAST[rng.choice(list(LAST))]
    X = np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])
    y = X @ rng.normal(0, 0.5, p) + rng.normal(size=n)
    trouble = rng.choice(["none", "instruments", "collinear", "rare"], p=[0.4, 0.3, 0.1, 0.2])
    if trouble == "collinear":
        X[:, -1] = X[:, :-1].sum(axis=1)
    if trouble == "rare":
        X[:, -1] = np.arange(n) < 6
        y[:6] = rng.uniform(-0.4, 0.4, 6)
    Z = X + 0.3 * rng.normal(size=X.shape) if trouble == "instruments" else X

    def psi(y, X, Z, t):
        r = residual(y, X @ t[:-1])
        return np.column_stack([Z * r[:, None], last(r, t)])

    return psi, (y, X, Z), np.zeros(p + 1), rng


def outcome(psi, data, init):
    try:
        return esteq.fit(psi, *data, init=init, withhold=False)
    except esteq.EsteqError as error:
        return error


@pytest.mark.parametrize("seed", range(40))
def test_a_generated_problem(seed):
    psi, data, init, rng = generated(seed)
    rows, equations = rng.permutation(len(data[0])), rng.permutation(len(init))
    disguise = unrecordable if seed % 4 == 0 else lambda psi: psi
    given = outcome(disguise(psi), data, init)
    shuffled = outcome(disguise(lambda *a: psi(*a)[:, equations]), [x[rows] for x in data], init)
    assert type(given) is type(shuffled)
    if isinstance(given, esteq.EsteqError):
        assert str(given).split(":")[0] == str(shuffled).split(":")[0]
    else:
        assert_is_sandwich(given, lambda t: psi(*data, t), rtol=1e-6)
        assert_allclose([given.params, given.se], [shuffled.params, shuffled.se], rtol=1e-6, atol=1e-9)


rng = np.random.default_rng(0)
w, z, noise = rng.normal(size=(3, 200))
X, Z = np.column_stack([np.ones(200), z + noise, w]), np.column_stack([np.ones(200), z, w])
y = X @ [1, 1, 1] + noise


@pytest.mark.parametrize("order", [[0, 1, 2], [0, 2, 1], [2, 0, 1]])
def test_fixed_drops_the_same_equation_in_any_order(order):
    for instruments in X, Z:
        fit = esteq.fit(
            lambda y, X, Z, b: Z * (y - X @ b)[:, None],
            y,
            X,
            instruments[:, order],
            init=np.zeros(3),
            fixed=[1],
        )
        assert_allclose(fit.params[::2], np.linalg.lstsq(X[:, ::2], y)[0])

    def stack(y, t):
        return np.column_stack([y - t[0], (y - t[0]) ** 2 - t[1], (y - t[0]) ** 3 - t[2]])[:, order]

    assert_allclose(
        esteq.fit(stack, y, init=np.zeros(3), fixed=[0]).params, [0, np.mean(y**2), np.mean(y**3)]
    )


def test_fixed_is_refused_unless_the_pairing_is_implied_or_stated():
    def psi(y, t):
        residual = y - t["a"] * X[:, 1] - t["b"] * (w + X[:, 1])
        return {"b": w * residual, "a": z * residual}

    with pytest.raises(esteq.InputError, match="Say so with a dict"):
        esteq.fit(lambda y, t: tuple(psi(y, t).values()), y, init={"a": 0, "b": 0}, fixed="a")
    assert_allclose(
        esteq.fit(psi, y, init={"a": 0, "b": 0}, fixed="a").params[1], w @ y / (w @ (w + X[:, 1]))
    )


def test_fixed_in_a_quantile_regression():
    fit = esteq.fit(lambda y, X, b: X * np.sign(y - X @ b)[:, None], y, X, init=np.zeros(3), fixed=[1])
    assert_allclose(fit.params[::2], esteq.quantile(y, X[:, ::2]).params, atol=0.02)


def test_another_blas_kernel_and_order_of_rows():
    """The tests that come nearest to rounding, on the kernel that every x86-64 processor of this century has."""
    is_openblas = any(pool["internal_api"] == "openblas" for pool in threadpool_info())
    kernel = {"OPENBLAS_CORETYPE": "Prescott"} if is_openblas and platform.machine() == "x86_64" else {}
    here = Path(__file__).parent
    files = [str(here / f"test_{name}.py") for name in ("diagnosis", "nist", "search", "nuisance")]
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "-k",
            "not rescaling and not rare",
            *files,
        ],
        env={**os.environ, **kernel, "ESTEQ_TEST_SHUFFLE": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-3000:]
