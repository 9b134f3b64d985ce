"""Minimum distance, against generalised least squares by hand."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import esteq

VALUES, MATRIX = np.array([1.0, 2.2, 2.9]), np.array([[0.04, 0.01, 0], [0.01, 0.09, 0.02], [0, 0.02, 0.16]])
DESIGN = np.array([[1.0, 0], [1, 1], [1, 2]])
PAPER = esteq.Estimate.from_cov(VALUES, MATRIX, names=list("abc"))
WEIGHTS = {
    "efficient": np.linalg.inv(MATRIX),
    "diagonal": np.diag(1 / MATRIX.diagonal()),
    "identity": np.eye(3),
}


@pytest.mark.parametrize("weight", [*WEIGHTS, np.diag([1.0, 2, 3])])
def test_a_linear_function_is_generalised_least_squares(weight):
    W = WEIGHTS[weight] if isinstance(weight, str) else weight
    solve, efficient = (
        np.linalg.solve(DESIGN.T @ M @ DESIGN, DESIGN.T @ M) for M in (W, WEIGHTS["efficient"])
    )
    found = PAPER.minimum_distance(
        lambda t: {"c": t[0] + 2 * t[1], "a": t[0], "b": t[0] + t[1]}, [0, 0], weight=weight
    )
    found, gaps = pickle.loads(pickle.dumps(found)), VALUES - DESIGN @ efficient @ VALUES
    assert_allclose(found.params, solve @ VALUES)
    assert_allclose(found.cov, solve @ MATRIX @ solve.T)
    assert_allclose(found.j_test().statistic, gaps @ WEIGHTS["efficient"] @ gaps)


@pytest.mark.parametrize(
    ("f", "init", "weight", "message"),
    [
        (lambda t: [t[0] + t[1]] * 3, [0, 0], "efficient", "do not determine"),
        (lambda t: [t, t], 0, "efficient", "each of the 3 estimates"),
        (lambda t: {"a": t, "b": t, "z": t}, 0, "efficient", "but the estimates are"),
        (lambda t: t[:3], np.zeros(4), "efficient", "cannot determine 4"),
        (lambda t: [t, t, t], 0, -np.eye(3), "positive definite"),
    ],
)
def test_refusals(f, init, weight, message):
    with pytest.raises(esteq.EsteqError, match=message):
        PAPER.minimum_distance(f, init, weight=weight)
