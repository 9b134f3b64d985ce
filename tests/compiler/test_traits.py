"""What a record tells about ψ: whether it jumps, where its poles are, and which equations have no data."""

import math

import numpy as np
import pytest
from scipy import special

import esteq
from esteq.api.problem import pose
from esteq.compiler.plain.psi import Psi
from esteq.data.params import flatten
from esteq.system.build import choose_route

rng = np.random.default_rng(0)
X = np.c_[np.ones(60), rng.normal(size=60)]
y = X @ [1, 0.5] + rng.normal(size=60)
ONES = np.ones(60)


def equations(psi, init):
    start, layout = flatten(init)
    return choose_route(Psi(psi, (y, X), layout), start)


def of_residual(f):
    return equations(lambda y, X, b: X * f(y - X @ b, X[:, 1], b)[:, None], [0.0, 0.0])


@pytest.mark.parametrize(
    "f",
    [
        lambda r, x, b: np.where(r >= 0, 0.15, 0.85) * r,
        lambda r, x, b: abs(0.15 - (r < 0)) * r,
        lambda r, x, b: (r > 0) * r * 0.2 + (r <= 0) * r * 0.8,
        lambda r, x, b: np.sign(r) * np.minimum(abs(r), 1),
        lambda r, x, b: np.where(abs(r) <= 1.3, r, 1.3 * np.sign(r)),
        lambda r, x, b: np.where(abs(r / np.exp(b[0])) <= 2, r, 2 * np.exp(b[0]) * np.sign(r)),
        lambda r, x, b: np.where(abs(r) < 4.7, r * (1 - (r / 4.7) ** 2) ** 2, 0),
        lambda r, x, b: np.minimum(1, 1.3 / abs(r)) * r,
        lambda r, x, b: r + (x > b[1]) * (x - b[1]),
        lambda r, x, b: r + np.sign(b[0]) * abs(b[0]),
        lambda r, x, b: r * x / (b[1] + x) ** 2,
    ],
)
def test_a_kink_is_proved_continuous(f):
    assert not of_residual(f).may_jump


@pytest.mark.parametrize(
    "f",
    [
        lambda r, x, b: 0.5 - (r < 0),
        lambda r, x, b: np.sign(r),
        lambda r, x, b: r / abs(r),
        lambda r, x, b: r + 1e-4 * (r > 0),
        lambda r, x, b: np.where(abs(r) < 2, r, 0),
        lambda r, x, b: np.where(abs(r) < 2, r, 2),  # on one side only
        lambda r, x, b: np.where(abs(r) <= 1.3, r, 1.31 * np.sign(r)),
        lambda r, x, b: np.where(r > 0, 1, 2) * (r - 1e-3),
        lambda r, x, b: r + (r > 0) * np.maximum(x - 1e9, 0),  # not in these data, but in others
        lambda r, x, b: r + (r > 0) * (x > b[0] + 50),
        lambda r, x, b: r + np.logical_not(np.maximum(r, 0)),
        lambda r, x, b: np.round(r, 3),
        lambda r, x, b: abs(r) / r,
        lambda r, x, b: np.sqrt(r**2) / r,
        lambda r, x, b: r * abs(r) / r**2,
        lambda r, x, b: r / r**2 * np.sqrt(r**2),
        lambda r, x, b: (r > 0) * r[::-1],
    ],
)
def test_a_jump_is_never_proved_continuous(f):
    assert of_residual(f).may_jump


@pytest.mark.parametrize(
    ("psi", "start", "end", "expected"),
    [
        (lambda y, X, b: 1 / b - y, 1, -2, True),
        (lambda y, X, b: 1 / b - y, 1, 30, False),
        (lambda y, X, b: y / b**2 - 1, 1, -2, True),
        (lambda y, X, b: y * b**-1.0 - 1, 1, -2, True),
        (lambda y, X, b: special.digamma(b) - y, 1, -0.5, True),
        (lambda y, X, b: 1 / (np.exp(b) - 2) - y, 0, 5, True),
        (lambda y, X, b: y - 1 / (b + X[:, 1]), 9, 0, True),
        (lambda y, X, b: y - 1 / (b + X[:, 1]), 9, 8, False),
        (lambda y, X, b: (np.exp(b * y) - 1) / b - 1, 1, -2, False),
        (lambda y, X, b: (y - b) * np.minimum(1, 1 / abs(y - b)), 3, -2, False),
        (lambda y, X, b: y - 1 / (1 + np.exp(-b)), 3, -2, False),
        (lambda y, X, b: y - 1 / np.where(y > 1, special.expit(b), 1 - special.expit(b)), 3, -2, False),
        (lambda y, X, b: y - 1 / np.where(y > 1, special.expit(b), b), 3, -2, True),
        (lambda y, X, b: 1 / float(b) - y, 1, -2, True),
        (lambda y, X, b: math.expm1(b) / b - y, 1, -2, False),
    ],
)
def test_poles(psi, start, end, expected):
    assert equations(psi, start).crosses_pole(np.array([start], float), np.array([end], float)) is expected


@pytest.mark.parametrize("number", [lambda t: t, float])
@pytest.mark.parametrize(
    "spread",
    [
        lambda v, y: v * np.ones(len(y)),
        lambda v, y: v * ONES,
        lambda v, y: v + 0 * y,
        lambda v, y: np.full_like(y, v),
    ],
)
def test_equations_without_data(spread, number):
    def psi(y, X, t):
        return -np.vstack([y - t[0], spread(number(t[0]) - t[1], y), X[:, 1] * t[0] - t[2]])

    assert equations(psi, [0, 0, 0]).deterministic.tolist() == [False, True, False]


def test_a_start_far_from_the_data_hides_no_data():
    assert not equations(lambda y, X, t: (y < t) - 0.5, 100).deterministic.any()


@pytest.mark.parametrize(("seed", "start"), [(1, -1), (8, -3), (16, -3)])
def test_a_pole_that_cancels_in_most_rows(seed, start):
    rng = np.random.default_rng(seed)
    X = np.c_[np.ones(200), rng.uniform(0, 1, 200)]
    y = rng.random(200) < np.exp(X @ [-1.5, 1.2])

    def log_binomial(y, X, beta):
        risk = np.exp(X @ beta)
        return X * ((y - risk) / (1 - risk))[:, None]

    # The likelihood is concave, so there is one root at which every row without the event has a risk below 1.
    assert (X[~y] @ esteq.fit(log_binomial, y, X, init=[start, 0]).params < 0).all()


def test_a_branch_is_no_jump_among_points_on_one_side_of_it():
    def plan(condition):
        def psi(y, b):
            return y - b[0] * (1 if condition(b[0]) else 2)

        return pose(psi, [np.arange(9.0)], [3.0]).system.route.plan

    near, far = np.array([[3.0], [5.0]]), np.array([[-1.0], [5.0]])
    assert not plan(lambda b: 2 * b > 1).may_jump_among(near)
    assert plan(lambda b: 2 * b > 1).may_jump_among(far)
    assert plan(lambda b: abs(b - 3.5) > 0.1).may_jump_among(near)


@pytest.mark.parametrize(
    ("psi", "jumps"),
    [
        (lambda y, b: (y > b) * np.maximum(b - 1e4, 0) + y - b, True),
        (lambda y, b: np.where(y > b, np.maximum(y - b / 2 - 1e4, 0), 0) + y - b, True),
        (lambda y, b: np.maximum(y - b, 0) / (y - b) + y - b, True),
        (lambda y, b: np.nansum([1 + np.sqrt(y - b), y - b], axis=0), True),
        (lambda y, b: np.nan_to_num(1 + (y - b) ** 0.5) + y - b, True),
        (lambda y, b: np.where(abs(y - b) < 1e4, y - b, 1e4 * np.sign(y - b)), False),
        (lambda y, b: np.nan_to_num(np.log(y) - np.log(np.exp(b) + 1) ** 3), False),
    ],
)
def test_jumps_among_large_numbers_and_at_the_edge_of_a_domain(psi, jumps):
    route = pose(psi, [np.linspace(1, 9e4, 20)], 5.0).system.route
    assert (route.name, route.may_jump) == ("factored", jumps)
