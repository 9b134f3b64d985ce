"""autograd as the engine for what cannot be recorded, and as the oracle for what can."""

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from autograd.extend import defjvp, defvjp, primitive
from autograd.scipy import special as asp
from numpy.testing import assert_allclose
from scipy import special

import esteq
from esteq.compiler.differentiate import rules
from esteq.compiler.passes import Want
from esteq.compiler.plain.psi import Psi
from esteq.data.params import flatten
from esteq.system.build import choose_route

rng = np.random.default_rng(0)
X = np.c_[np.ones(80), rng.normal(size=80)]
y = 1.0 * rng.poisson(np.exp(X @ [0.3, 0.4]))


def exponential(slope=1.0):
    """exp as a primitive that no record can see into, with a rule that is right if `slope` is one."""
    function = primitive(lambda x: np.exp(np.asarray(x, complex)).real)
    defvjp(function, lambda ans, x: lambda g: slope * g * ans)
    return function


opaque = exponential()
forward_only = primitive(lambda x: np.exp(np.asarray(x, complex)).real)
defjvp(forward_only, lambda g, ans, x: g * ans)


@primitive
def searched(x):
    """exp by bisection, which can be recorded, but with a slope of zero."""
    low, high = 0 * x, 0 * x + 100
    for _ in range(60):
        middle = (low + high) / 2
        low, high = np.where(np.log(middle) > x, low, middle), np.where(np.log(middle) > x, middle, high)
    return middle


defvjp(searched, lambda ans, x: lambda g: g * ans)


class Model:
    def mean(self, X, b):
        return opaque(X @ b)

    def psi(self, y, X, b):
        return X.T * (y - self.mean(X, b))


def poisson(**options):
    return esteq.fit(lambda y, X, b: X * (y - np.exp(X @ b))[:, None], y, X, init=np.zeros(2), **options)


@pytest.mark.parametrize(
    "psi",
    [
        lambda y, X, b: X * autograd.elementwise_grad(lambda e: y * e - anp.exp(e))(anp.dot(X, b))[:, None],
        lambda y, X, b: X * (y - opaque(anp.dot(X, b)))[:, None],
        lambda y, X, b: [y - opaque(X @ b), X[:, 1] * (y - opaque(X @ b))],
        lambda y, X, b: X * (y - searched(X @ b))[:, None],
        lambda y, X, b: np.vstack([np.where(y >= 0, y - opaque(X @ b), 0) * x for x in X.T]),
        lambda y, X, b: X * (y - forward_only(X @ b))[:, None],
        Model().psi,
        esteq.score(lambda y, X, b: y * (X @ b) - opaque(X @ b)),
    ],
)
@pytest.mark.parametrize("options", [{}, {"cov": "HC3"}, {"weights": np.arange(80) % 3}])
def test_what_autograd_follows_has_exact_derivatives(psi, options):
    fit, expected = esteq.fit(psi, y, X, init=np.zeros(2), **options), poisson(**options)
    assert fit.route == "autograd"
    assert_allclose(fit.params, expected.params, rtol=1e-8)
    assert_allclose(fit.cov, expected.cov, rtol=1e-7)
    assert "exact" in str(fit)


def test_a_likelihood():
    fit = esteq.mle(lambda y, X, t: y * (X @ t["b"]) - opaque(X @ t["b"]), y, X, init={"b": np.zeros(2)})
    assert fit.route == "autograd"
    assert_allclose(fit.cov, poisson().cov, rtol=1e-7)


def test_a_transform():
    fit = poisson()
    assert_allclose(
        fit.transform(lambda b: opaque(b) + b[0]).se, fit.transform(lambda b: np.exp(b) + b[0]).se, 1e-14
    )


def test_a_wrong_rule_is_not_believed():
    wrong, expected = exponential(slope=1.01), poisson()
    fit = esteq.fit(lambda y, X, b: X * (y - wrong(X @ b))[:, None], y, X, init=np.zeros(2))
    likelihood = esteq.mle(lambda y, X, b: y * (X @ b) - wrong(X @ b), y, X, init=np.zeros(2))
    assert fit.route == likelihood.route == "numeric"
    assert_allclose([fit.se, likelihood.se], [expected.se] * 2, rtol=1e-5)
    assert_allclose(expected.transform(wrong).se, expected.transform(np.exp).se, rtol=1e-6)


def test_a_missing_name_in_autograd_is_not_hidden(monkeypatch):
    monkeypatch.delattr(autograd.core, "primitive_jvps")
    rules._from_autograd.cache_clear()
    with pytest.raises(ImportError, match="primitive_jvps"):
        esteq.fit(lambda y, b: y - 3.217 * np.sinh(b), y, init=0)


UNARY = [anp.sin, anp.tanh, anp.arctan, asp.expit, asp.erf, anp.abs, lambda v: anp.log1p(v**2)]
UNARY += [lambda v: asp.gammaln(1 + v**2), lambda v: anp.where(v > 0.2, v**2, -v), lambda v: v % 1.3]
BINARY = [anp.add, anp.subtract, anp.multiply, anp.maximum, anp.logaddexp, lambda u, v: u / (2 + anp.cos(v))]


@pytest.mark.parametrize("seed", range(40))
def test_whole_jacobians_of_generated_equations(seed):
    def psi(y, X, b):
        choose = np.random.default_rng(seed).choice
        columns = [anp.dot(X, b[:2]), anp.dot(X, b[1:3] * b[3]), b[2] * y, b[3] + X[:, 1]]
        for _ in range(6):
            u, v = (columns[place] for place in choose(len(columns), 2, replace=False))
            columns.append(choose(UNARY)(choose(BINARY)(u, v)))
        return anp.concatenate([X * columns[-1][:, None], anp.stack(columns[-3:-1], 1) - b[:2]], 1)

    at, layout = flatten(np.random.default_rng(seed).normal(size=4))
    weights = np.random.default_rng(seed).uniform(size=len(y))
    route = choose_route(Psi(psi, (y, X), layout), at)
    point, rows = route.at(at), slice(0, len(y))
    expected = autograd.jacobian(lambda b: weights @ psi(y, X, b))(at)
    left, right, _ = point.factors(rows)
    assert route.name == "factored"
    assert_allclose(point.sums(rows, weights, Want(jacobian=True)).jacobian, expected, 1e-10, 1e-11)
    assert_allclose(np.einsum("i,kiq,kip->qp", weights, left, right), expected, 1e-10, 1e-11)


def test_a_record_needs_no_private_name_of_scipy():
    fit = esteq.fit(lambda y, b: y / 9 - special.polygamma(3, b), y, init=3)
    slope = special.polygamma(4, fit.params[0])
    assert fit.route == "factored"
    assert_allclose(fit.se, np.std(y / 9) / np.sqrt(len(y)) / abs(slope))


def test_a_likelihood_that_does_not_mention_autograd_is_not_given_to_it():
    def loglik(y, b):
        return -((y - float(b)) ** 2)

    def looped(y, b):
        return np.array([-((value - b) ** 2) for value in y])

    y = np.random.default_rng(0).normal(size=400)
    for function in (loglik, looped):
        fit = esteq.mle(function, y, init=1.0)
        assert fit.route == "numeric"
        assert_allclose([fit.params[0], fit.se[0]], [y.mean(), y.std() / 20], rtol=1e-6)
