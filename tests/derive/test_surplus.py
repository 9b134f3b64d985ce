"""More equations than parameters, against Hansen's formulas in NumPy."""

import numpy as np
import pytest
import sympy as sp
from linearmodels import IV2SLS
from numpy.testing import assert_allclose

import esteq
from esteq.derive import E, Var, derive, vector

y, x, mu, e, sigma = sp.symbols("y x mu e sigma")
(X, beta), Z = vector("X beta"), vector("Z", "q")
rng = np.random.default_rng(0)
instruments = rng.normal(size=(200, 4))
regressors = instruments @ rng.normal(size=(4, 2)) + rng.normal(size=(200, 2))
outcome = regressors.sum(axis=1) + instruments[:, 0] * rng.normal(size=200)
VALUES = {y: outcome, X: regressors, Z: instruments, x: regressors[:, 0]}


def hansen(A, rows, W=None):
    B = rows.T @ rows / len(rows)
    left = A.T @ (np.linalg.inv(B) if W is None else W)
    left = np.linalg.solve(left @ A, left)
    return left @ B @ left.T / len(rows)


def test_two_stage_least_squares():
    theirs = IV2SLS(outcome, None, regressors, instruments).fit(cov_type="robust")
    ours = derive(Z * (y - X.T @ beta), [y, X, Z], beta, weight=E(Z @ Z.T) ** -1)
    assert_allclose(ours.evaluate(ours.V, VALUES | {beta: theirs.params}), theirs.cov)
    classical = ours.assume({y: X.T @ beta + e, E(e, given=Z): 0, Var(e, given=Z): sigma**2})
    assert str(classical.V).count("(-1)") == 2 and classical.V.has(sigma)
    assert "W = " in str(ours) and "W" in ours._repr_latex_()


@pytest.mark.parametrize("init", [np.zeros(2), {"beta": np.zeros(2)}])
def test_the_efficient_weight(init):
    ours = derive(Z * (y - X.T @ beta), [y, X, Z], beta)
    fit = esteq.gmm(ours.psi, outcome, regressors, instruments, init=init, steps="iterated")
    rows = instruments * (outcome - regressors @ fit.params)[:, None]
    values = VALUES | {beta: fit.params}
    assert_allclose(ours.evaluate(ours.V, values), hansen(instruments.T @ regressors / 200, rows))
    assert_allclose(ours.evaluate(ours.W, values), np.linalg.inv(rows.T @ rows / 200))


def test_two_measurements_are_weighted_by_their_precisions():
    a, b = sp.symbols("a b", positive=True)
    known = {Var(y): a, Var(x): b, E((y - mu) * (x - mu)): 0}
    best = derive([y - mu, x - mu], [y, x], mu, assume=known)
    plain = derive([y - mu, x - mu], [y, x], mu, assume=known, weight=sp.eye(2))
    assert sp.simplify(best.n * best.V - 1 / (1 / a + 1 / b)) == 0
    assert sp.simplify(plain.n * plain.variance(mu) - (a + b) / 4) == 0


def test_a_stack_of_a_vector_and_a_scalar():
    ours = derive([Z * (y - X.T @ beta), x * (y - X.T @ beta)], [y, X, Z, x], beta)
    both = np.column_stack([instruments, regressors[:, 0]])
    rows = both * (outcome - regressors.sum(axis=1))[:, None]
    assert_allclose(ours.evaluate(ours.V, VALUES | {beta: [1, 1]}), hansen(both.T @ regressors / 200, rows))
    assert "B**(-1)" in str(ours)


@pytest.mark.parametrize(
    ("psi", "weight", "words"),
    [
        ([y - mu], sp.eye(1), "more equations"),
        ([y - mu, x - mu], sp.eye(3), "2 equations"),
        ([y - mu, x - mu], sp.Matrix([[1, 1], [0, 1]]), "symmetric"),
        ([y - mu, x - mu], sp.diag(x, 1), "varies"),
        ([y - mu, x - mu], "optimal", "sympy.Matrix"),
        ([y - mu, 2 * (y - mu)], None, "B is singular"),
    ],
)
def test_bad_weights(psi, weight, words):
    with pytest.raises(esteq.EsteqError, match=words):
        _ = derive(psi, [y, x], mu, weight=weight).V


def test_one_vector_of_equations_for_several_parameters():
    ours = derive(Z * (y - mu * x - X.T @ beta), [y, x, X, Z], [mu, beta])
    design = np.column_stack([instruments[:, 0] ** 3, regressors])
    values = VALUES | {x: design[:, 0], mu: 0.0, beta: np.ones(2)}
    A, rows = instruments.T @ design / 200, instruments * (outcome - regressors.sum(axis=1))[:, None]
    assert_allclose(ours.evaluate(ours.A, values), A)
    assert_allclose(ours.evaluate(ours.V, values), hansen(A, rows))
