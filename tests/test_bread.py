"""The one answer to whether a matrix is singular."""

import numpy as np
import pytest

from esteq.linalg.bread import Bread, condition_number
from esteq.linalg.tolerances import SINGULAR_CONDITION


def test_an_inverse_that_rounding_made_up_is_not_believed():
    """Two singular blocks, and the inverse of the same matrix with rounding between them."""
    matrix = np.kron(np.eye(2), np.ones((2, 2)))
    null = np.kron(np.eye(2), [[1.0], [-1.0]])
    made_up = matrix / 4 + 1e15 * null @ [[0, 1], [1, 0]] @ null.T
    assert abs(made_up * matrix.T).max() < 1
    assert condition_number(matrix, made_up) > SINGULAR_CONDITION


def test_units_do_not_matter():
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(6, 6)) + 6 * np.eye(6)
    scaled = matrix * np.logspace(-9, 9, 6)[:, None] * np.logspace(7, -7, 6)
    assert Bread(scaled).condition < 1000
    both = np.stack([matrix, scaled])
    assert condition_number(both, np.stack([Bread(one).inverse for one in both])).shape == (2,)


@pytest.mark.parametrize("seed", range(20))
def test_redundant_dummies_are_singular(seed):
    rng = np.random.default_rng(seed)
    firm, year = np.divmod(rng.permutation(60)[:54], 5)
    X = np.column_stack([rng.normal(size=54), np.eye(12)[firm], np.eye(15)[firm % 3 * 5 + year]])
    assert Bread(X.T @ X).is_singular
