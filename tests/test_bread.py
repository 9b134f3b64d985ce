"""The one answer to whether a matrix is singular or symmetric, and to its rank."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from esteq.linalg.bread import Bread, condition_number, is_symmetric
from esteq.linalg.rank import SVD, pivots, square_root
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


@pytest.mark.parametrize("shape", [(6, 6), (8, 5), (4, 7)])
def test_rank_and_null_spaces_in_any_units(shape):
    rng = np.random.default_rng(0)
    plain = rng.normal(size=(shape[0], 3)) @ rng.normal(size=(3, shape[1]))
    rows, columns = np.logspace(-8, 8, shape[0])[:, None], np.logspace(6, -6, shape[1])
    parts = SVD.equilibrated(matrix := plain * rows * columns)
    assert parts.rank == 3 and parts.null_space.shape == (shape[1], shape[1] - 3)
    assert (abs(matrix @ parts.null_space) <= 1e-10 * abs(matrix) @ abs(parts.null_space)).all()
    assert (abs(parts.left_null_space @ matrix) <= 1e-10 * abs(parts.left_null_space) @ abs(matrix)).all()
    assert_allclose(matrix @ parts.inverse @ matrix, matrix, rtol=1e-8)
    held = pivots(parts.null_space.T * parts.columns)
    assert np.linalg.matrix_rank(np.delete(plain, held, axis=1)) == 3


def test_the_square_root_of_a_singular_covariance():
    factor = np.random.default_rng(0).normal(size=(5, 2)) * np.array([1e-9, 1, 0, 1e9, 3])[:, None]
    root = square_root(covariance := factor @ factor.T)
    assert root.rank == 2
    assert_allclose(np.delete(root.factor, 2, 0) @ root.factor[3], np.delete(covariance[3], 2))
    assert_allclose(root.whitening @ covariance @ root.whitening.T, np.eye(2), atol=1e-10)


def test_symmetry_of_a_stack():
    stack = np.array([[[1e-12, 0.5], [0.5, 1e12]]] * 2)
    assert is_symmetric(stack)
    stack[1, 0, 1] = 0.51
    assert not is_symmetric(stack)
