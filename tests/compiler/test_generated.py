"""Generated ψ: the record's derivatives are those of the plain function, which its values cannot show."""

import re

import numpy as np
import pytest
import scipy.special as sp
from checks import slopes
from numpy.testing import assert_allclose
from scipy import stats

import esteq
from esteq.api.problem import pose
from esteq.compiler.graph.nodes import Unrecordable
from esteq.compiler.plans.batch import Batch

N = 23
rng = np.random.default_rng(0)
DATA = rng.gamma(3, 0.3, N), rng.normal(size=(N, 3)), np.arange(N) % 3, rng.random(N) < 0.5
AT, WEIGHTS = np.array([0.31, 0.57, -0.23, 0.83]), rng.uniform(0.5, 2, N)

# S is a number, V has shape (3,), Q (3, 3), C (n,) and M (n, 3). A is of the type that is being made.
ANY = [
    *["(A + A)", "(A - A)", "(A * A)", "(A * S)", "(S - A)", "(A / (2 + np.sin(A)))", "(-A)", "(A ** 2)"],
    *["np.tanh(A)", "sp.expit(A)", "np.exp(np.cos(A))", "np.log1p(A ** 2)", "np.logaddexp(A, S)"],
    *["np.maximum(A, 0.1)", "np.clip(A, -0.4, S ** 2 + 0.1)", "np.where(A > 0.15, A, S)", "abs(A - 0.05)"],
    *["((1 + A ** 2) ** np.sin(S))", "np.arctan2(A, 2 + np.sin(S))", "stats.norm.logcdf(A, S, 1 + S ** 2)"],
    *["sp.gammaln(1 + A ** 2)", "np.hypot(A, 1)", "np.heaviside(0 * y0, A)"],
]
LEAVES = {
    "S": ["b[0]", "b[1]", "b[2]", "b[-1]", "0.7"],
    "V": ["b[:3]", "b[1:]", "b[[2, 0, 2]]", "b[:0:-1]", "np.array([0.5, -1, 2])"],
    "Q": ["np.eye(3)", "np.diag(b[:3])"],
    "C": ["y", "X[:, 1]", "(X @ b[:3])", "(b[0] + b[1] * y - b[3] * X[:, 2])", "(1.0 * m)"],
    "M": ["X", "(X * b[1:])"],
}
ROW_BY_ROW = {
    "S": ["V.sum()", "(V @ V)", "V[1]", "V.prod()", "np.trace(Q)", "np.linalg.slogdet(definite(Q))[1]"],
    "V": ["np.array([S, S, 1.0])", "(Q @ V)", "np.cumsum(V)", "sp.softmax(V)", "np.cumprod(V)", "Q[1]"],
    "Q": [
        "np.outer(V, V)",
        "Q.T",
        "(Q @ Q)",
        "np.linalg.inv(definite(Q))",
        "np.linalg.cholesky(definite(Q))",
    ],
    "C": [
        *["(M @ V)", "(V @ M.T)", "M.sum(1)", "M.prod(1)", "M[:, 2]", "V[g]", "sp.logsumexp(M, axis=1)"],
        *["(M + [0.013, 0.029, 0]).max(1)", "M.var(1)", "M[np.arange(len(y)), g]", "np.where(m, C, C)"],
        *["masked(C, C, m)", "(S * C + S * y - S + X[:, 0] * S)", "np.einsum('ij,jk,ik->i', M, Q, M)"],
        *["np.where(m, np.where(m, y, np.nan) * C, 0)", "np.interp(C, [-1.01, 0.03, 1.07], V)"],
    ],
    "M": [
        *["(M * C[:, None])", "(M @ Q)", "np.outer(C, V)", "(M - V)", "np.column_stack([C, C, C])", "Q[g]"],
        *["np.vstack([C, C, y]).T", "M[:, ::-1]", "M.cumsum(1)", "np.linalg.solve(definite(Q), M.T).T"],
        *["(M[:, :, None] * M[:, None, :]).sum(1)", "np.where(m[:, None], M, V)", "spliced(M, C)"],
    ],
}
SUMS = {
    "S": ["C.mean()", "C[m].mean()", "np.average(C, weights=y)", "(C @ C / 23)", "np.var(C + y)"],
    "V": ["M.mean(0)", "(C @ M / 23)"],
    "Q": ["(M.T @ M / 23)", "(X.T * C @ X / 23)"],
    "M": ["(X - X.mean(0))"] * 3,
}
MIXING = {"C": ["np.roll(C, 1)", "(np.cumsum(C) / 9)", "(np.bincount(g, C)[g] / 9)", "C[::-1]"]}


def definite(Q):
    return Q @ Q.T + np.eye(3)


def masked(a, b, m):
    a = a.copy()
    a[m] = np.sin(b[m])
    return a


def spliced(M, column):
    M = M.copy()
    M[:, 1] *= column
    return M


def expression(kind, depth, rng, more):
    if depth == 0 or rng.random() < 0.15:
        return str(rng.choice(LEAVES[kind]))
    own = ROW_BY_ROW[kind] + 3 * more.get(kind, [])
    form = str(rng.choice(ANY if rng.random() < 0.35 else own))
    inner = lambda found: expression(found[0].replace("A", kind), depth - 1, rng, more)  # noqa: E731
    text = re.sub(r"\b[ASVQCM]\b", inner, form)
    return text


def generated(form, seed, more):
    """A function of the data and four parameters, and its source."""
    rng = np.random.default_rng(seed)
    source = re.sub(r"\b[SVQCM]\b", lambda found: expression(found[0], 3, rng, more), form)
    names = {"np": np, "sp": sp, "stats": stats, "y0": np.float64(1), "__name__": __name__}
    names |= {"definite": definite, "masked": masked, "spliced": spliced}
    return eval(f"lambda y, X, g, m, b: {source}", names), source


def check(psi, source, *, sums=False):
    problem = pose(psi, DATA, AT, sums=sums)
    system, route, at = problem.system, problem.system.route, problem.start
    assert route.name in ("factored", "general"), (route.reason, source)

    def rows(beta):
        return route.psi.matrix(beta, route.arrangement)

    expected, rougher = slopes(rows, at, 1e-5), slopes(rows, at, 3e-5)
    allowed = 1e-6 * (1 + abs(expected).max())
    if not abs(expected - rougher).max() < allowed:
        pytest.skip("a row is at a kink")

    def close(actual, desired):
        assert_allclose(actual, desired, rtol=0, atol=N * allowed, err_msg=source)

    close(system.jacobian(at), expected.sum(axis=0))
    weighted = system.reweighted(WEIGHTS).sums(at, jacobian=True)
    close(weighted.total, WEIGHTS @ rows(at))
    close(weighted.jacobian, np.tensordot(WEIGHTS, expected, 1))
    left, right, _ = route.at(at).factors(slice(0, N))
    close(np.einsum("kia,kib->iab", left, right), expected)
    if route.name == "factored":
        try:
            batch = Batch(route.plan, at, None, WEIGHTS, 2)
        except Unrecordable:
            return
        copies = batch.sums(np.array([at, at]), np.c_[WEIGHTS, np.ones(N)], jacobian=True, probe=False)
        close(copies.jacobian, [weighted.jacobian, expected.sum(axis=0)])


FORMS = "np.column_stack([M, C])", "[M * C[:, None], y - S]", "[C, C * y, C, y * S - S]"
SEEDS = range(25)


@pytest.mark.parametrize("seed", SEEDS)
def test_rows_that_stay_apart(seed):
    check(*generated(FORMS[seed % 3], seed, {}))


@pytest.mark.parametrize("seed", SEEDS)
def test_rows_that_mix(seed):
    check(*generated(FORMS[seed % 3], seed, SUMS | MIXING))


@pytest.mark.parametrize("seed", SEEDS)
def test_stacked_sums(seed):
    check(*generated(FORMS[seed % 3], seed, SUMS), sums=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients(seed):
    loglik, source = generated("C - (y - S) ** 2", seed, {})
    check(esteq.score(loglik), source)
    expected = slopes(lambda beta: loglik(*DATA, beta), AT, 1e-6)
    assert_allclose(esteq.score(loglik)(*DATA, AT), expected, atol=1e-6 * (1 + abs(expected).max()))
