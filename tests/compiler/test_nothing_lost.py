"""A record never takes a value that moves for a constant, and is compared with the user's function on every row."""

import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import esteq
from esteq.compiler.delta import differentiate
from esteq.data.params import flatten

rng = np.random.default_rng(0)
X = np.c_[np.ones(400), rng.normal(size=(400, 2))]
y = X @ [0.3, 0.5, -0.4] + rng.normal(size=400)
GRID = np.linspace(-5, 5, 2001)


@pytest.fixture(scope="module")
def fit():
    return esteq.ols(y, X)


def bisect(b, turns, low=-9.0, high=9.0):
    for _ in range(turns):
        middle = (low + high) / 2
        low, high = (low, middle) if b[0] + b[1] * middle > 0 else (middle, high)
    return middle


@pytest.mark.parametrize(
    ("written", "meant", "tolerance"),
    [
        (lambda b: X[:2].astype(object) @ b, lambda b: X[:2] @ b, 1e-7),
        (lambda b: abs(b[0] + 1j * b[1]), lambda b: np.hypot(b[0], b[1]), 1e-7),
        (lambda b: np.exp(b.astype("float32")), np.exp, 1e-3),
        *(
            (lambda b, places=places: np.round(np.exp(b), places), np.exp, max(10.0 ** (1 - places), 1e-3))
            for places in range(2, 14)
        ),
        (lambda b: round(float(b[1]), 4) + b[0], lambda b: b[1] + b[0], 1e-3),
        (lambda b: float(f"{b[1]:.3f}"), lambda b: b[1], 1e-2),
        (lambda b: (1e4 * b).astype(int), lambda b: 1e4 * b, 1e-3),
        (lambda b: GRID[np.argmax(b[1] * GRID + b[2] * GRID**2)], lambda b: -b[1] / 2 / b[2], 0.03),
        (lambda b: GRID[np.searchsorted(GRID, b[1])], lambda b: b[1], 0.03),
        *((lambda b, k=k: bisect(b, k), lambda b: -b[0] / b[1], 1e-3) for k in (18, 25, 30, 50)),
    ],
)
def test_a_transform_keeps_its_slope(fit, written, meant, tolerance):
    assert_allclose(fit.transform(written).se, fit.transform(meant).se, tolerance)


@pytest.mark.parametrize("coarse", [lambda b: np.round(b[1]), lambda b: 1.0 * (b[1] > 0.3), np.argmax])
def test_a_coarse_step_is_refused(fit, coarse):
    with pytest.raises(esteq.CovarianceError, match="jumps near the estimates"):
        fit.transform(coarse)


@pytest.mark.parametrize("gap", [-2, -0.4, -0.01, 0.01, 0.1, 0.6])
def test_a_kink_or_a_pole_near_the_estimates_keeps_the_derivative(fit, gap):
    edge, se = fit.params[1] - gap * fit.se[1], fit.se[1]
    assert_allclose(fit.transform(lambda b: max(b[1], edge) + b[1]).se, se * (1 + (gap > 0)), 1e-12)
    assert_allclose(fit.transform(lambda b: 1 / float(b[1] - edge)).se, 1 / (gap**2 * se), 1e-6)


def test_random_draws_are_held_fixed_or_refused(fit):
    assert_allclose(
        fit.transform(lambda b: np.mean(b[0] + b[1] * rng.normal(size=10**5))).se, fit.se[0], 0.01
    )
    with pytest.raises(esteq.InputError, match="called twice"):
        fit.transform(lambda b: rng.normal(b[0], 1, 1000).mean())


def test_many_values_are_differentiated_along_few_directions():
    at, layout = flatten(rng.normal(size=10**5))
    directions = rng.normal(size=(10**5, 2))
    directions[0] = at[0] = 0  # a parameter that is fixed where there is no slope
    found = differentiate(lambda b: np.cbrt(b), layout, at, np.full(10**5, 0.01), directions)
    assert found.record is not None
    assert not found.derivative[0].any()
    assert_allclose(found.derivative[1:], directions[1:] / (3 * np.cbrt(at[1:, None]) ** 2))


def test_an_object_array_inside_psi():
    def se(sin):
        return esteq.fit(lambda y, t: y - t - 0.5 * sin(t + 0 * y), y, init=0).se

    assert_allclose(se(lambda v: np.frompyfunc(math.sin, 1, 1)(v).astype(float)), se(np.sin), 1e-6)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda k: np.round(k, -2), np.array([149, 251, 300, -350])),
        (lambda M: np.einsum("ij,ij->i", M, M), np.tri(4, 3, -1, dtype=bool)),
        (lambda M: np.einsum("ij,i->i", M, M[:, 0] * 1.0), np.tri(4, 3, -1, dtype=bool)),
        (lambda N: special.comb(N, 2), np.array([-30, 1.5, 2, 4.5])),
        (special.factorial, np.array([-2.5, -0.5, 0, 3])),
    ],
)
def test_recorded_functions_at_their_edges(f, x):
    fit = esteq.fit(lambda x, m: f(x) - m, x, init=0)
    assert fit.route == "factored"
    assert_allclose(fit.params, f(x).mean())


@pytest.mark.parametrize("row", [0, 40_001, 99_999])
@pytest.mark.parametrize("counts", [False, True])
def test_a_record_that_differs_in_one_row_is_not_used(row, counts):
    x = np.random.default_rng(1).normal(size=100_000)
    x[row] = 50

    def psi(x, m):
        kept = np.minimum(x, 49.9) if type(x) is np.ndarray else x
        return (kept - m) / (len(x) if counts else 1)

    assert_allclose(esteq.fit(psi, x, init=0).params, np.minimum(x, 49.9).mean(), 1e-8)


@pytest.mark.parametrize("others", [0.0, 1e-13])
def test_a_parameter_that_the_record_lost_is_noticed_when_it_starts_at_its_root(others):
    def psi(y, t):
        mean = float(f"{t[0]:.17g}")
        return y - t[0], y - mean + 1 - t[1]

    fit = esteq.fit(psi, y, init=[y.mean() + others, 0])
    assert fit.se[1] < 1e-6


def test_every_row_is_checked_without_the_whole_array():
    wide = np.random.default_rng(2).normal(size=(200_000, 20))
    tracemalloc.start()
    esteq.fit(lambda y, X, b: X * (y - X @ b)[:, None], wide[:, 0] ** 2, wide, init=np.zeros(20))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < wide.nbytes / 2


def test_a_long_recursion_on_a_parameter():
    def size(rate):
        value = 1.0
        for _ in range(60):
            value = value + rate * value * (1 - value / 100)
        return value

    fit = esteq.fit(lambda y, rate: y + 20 - size(rate), y, init=0.05)
    assert fit.route == "factored"
    assert_allclose(size(fit.params[0]), y.mean() + 20)


def test_a_long_recursion_in_each_row():
    def grown(size, rate):
        for _ in range(400):
            size = size + rate / 400 * size
        return size

    fit = esteq.fit(lambda x, rate: grown(x, rate) - 3, y**2, init=1)
    assert fit.route == "factored"
    assert_allclose(fit.params, 400 * ((3 / np.mean(y**2)) ** (1 / 400) - 1))


def test_parameters_that_are_shuffled_many_times(fit):
    def psi(y, X, b):
        for _ in range(60):
            b = np.array([b[1], b[2], b[0]])
        return X * (y - X @ b)[:, None]

    assert_allclose(esteq.fit(psi, y, X, init=np.zeros(3)).params, fit.params)


def test_a_wrapped_angle():
    fit = esteq.fit(lambda a, mu: (a - mu + np.pi) % (2 * np.pi) - np.pi, y / 10, init=0.5)
    assert_allclose([fit.params[0], fit.se[0]], [y.mean() / 10, y.std() / 200])


def test_a_shared_factor_beside_a_block_of_equations():
    def psi(b):
        return np.vstack([np.array([[1.0], [2]]) * np.exp(X @ b[2:]) - b[:2, None], X.T * (y - X @ b[2:])])

    assert esteq.fit(psi, init=np.zeros(5)).route == "factored"


def test_a_grid_with_more_times_than_rows():
    times = np.linspace(0, 1, 500)[:, None]
    fit = esteq.fit(lambda b: (y - np.exp(b * times)).mean(0) + 1, init=0)
    assert fit.route == "factored"
    assert_allclose(np.exp(fit.params * times).mean(), y.mean() + 1)
