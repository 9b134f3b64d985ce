"""Derivations against the numeric engine, on samples in which the assumptions hold exactly."""

import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import esteq

sp = pytest.importorskip("sympy")

from esteq.derive import E, Var, derive, dot, expit, indicator, vector  # noqa: E402

y, x, z, a, e, mu, v, theta, s, k = sp.symbols("y x z a e mu v theta s k")
X, Z, beta, m = vector("X Z beta m")
W, alpha = vector("W alpha", "q")
r, p = y - X.T @ beta, expit(W.T @ alpha)
HALF = sp.Rational(3, 2)


@pytest.fixture(scope="module")
def sample():
    rng = np.random.default_rng(0)
    instruments = np.column_stack([np.ones(300), rng.normal(size=(300, 2))])
    design = instruments + [0, 0.5, 0.5] * rng.normal(size=(300, 3)) + instruments[:, [2]] * [0, 0.6, 0]
    outcome = np.exp(design @ [0.5, 0.3, -0.2]) * rng.gamma(4, 0.25, 300)
    columns = [outcome, rng.gamma(5, 1, 300) + outcome, design[:, 1], rng.binomial(1, 0.5, 300)]
    return dict(zip([y, x, z, a, X, Z, W], [*columns, design, instruments, design[:, :2]], strict=True))


CASES = {
    "ols": (X * r, [y, X], beta),
    "iv": (Z * r, [y, X, Z], beta),
    "ratio": (y - theta * x, [y, x], theta),
    "moments": ([y - mu, (y - mu) ** 2 - v, sp.sqrt(v) / mu - s], [y], [mu, v, s]),
    "scalar iv": ([mu - z, (y - theta * x) * (mu - z)], [y, x, z], [mu, theta]),
    "gamma": (X * (y * sp.exp(-X.T @ beta) - 1), [y, X], beta),
    "gamma shape": ([y - mu, sp.log(s * y / mu) - sp.digamma(s)], [y], [mu, s]),
    "ipw": (
        [W * (a - p), a / p * (y - mu), (1 - a) / (1 - p) * (y - mu + theta)],
        [y, a, W],
        [alpha, mu, theta],
    ),
    "one regressor apart": ([x * (r - mu * x), Z * (r - mu * x)], [y, x, X, Z], [mu, beta]),
    "intercept apart": ([r - mu, X * (r - mu * z**2)], [y, z, X], [mu, beta]),
    "ridge": (X * r - beta / 10, [y, X], beta),
    "spread of a vector": ([X - m, dot(X - m, X - m) - v], [X], [m, v]),
    "huber": (X * sp.Max(-HALF, sp.Min(HALF, r)), [y, X], beta),
    "absolute exponential": (abs(x * sp.exp(theta * y / 9)) - 9, [y, x], theta),
    "expectile": (abs(0.8 - indicator(y < theta)) * (y - theta), [y], theta),
    "cases": (sp.Piecewise((y - theta, (x > 4) & (z < 1)), (y / 2 - theta, True)), [y, x, z], theta),
    "many moments": (
        sp.Matrix([1, x, z, a]) * (y - mu - theta * x - s * z - v * a),
        [y, x, z, a],
        [mu, theta, s, v],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_formulas_give_the_engines_numbers(name, sample):
    derivation = derive(*CASES[name])
    init = {str(t): np.zeros(2 if t == alpha else 3) if t.is_Matrix else 1.0 for t in derivation.params}
    fit = esteq.fit(derivation.psi, *(sample[symbol] for symbol in derivation.data), init=init)
    values = sample | {key: fit[key].params.reshape(np.shape(start)) for key, start in init.items()}
    for formula, numbers in [(derivation.A, fit.bread), (derivation.B, fit.meat), (derivation.V, fit.cov)]:
        assert_allclose(
            derivation.evaluate(formula, values), numbers, rtol=1e-6, atol=1e-7 * abs(numbers).max()
        )


def test_the_numeric_psi_is_least_squares(sample):
    fit = esteq.fit(derive(X * r, [y, X], beta).psi, sample[y], sample[X], init=np.zeros(3))
    assert_allclose(fit.params, np.linalg.lstsq(sample[X], sample[y])[0], rtol=1e-8)
    assert_allclose(pickle.loads(pickle.dumps(fit)).with_cov("HC1").se, fit.se * np.sqrt(300 / 297))


@pytest.mark.parametrize("seed", range(3))
def test_no_simplification_changes_a_number(seed):
    """Random equations, on a population whose conditional moments are known exactly."""
    rng = np.random.default_rng(seed)
    errors = np.array([-1.0, -1.0, 2.0])  # mean 0, variance 2, third moment 2
    xs, zs, es = np.array(list(itertools.product([0.5, 1.0, 2.5], [-1.0, 0.2, 2.0], errors))).T
    ys = 1 + 0.5 * xs + es * xs + zs * (seed % 2)
    mean = 1 + x / 2 + z * (seed % 2)
    true = [
        {E(y, given=[x, z]): mean},
        {Var(y, given=[x, z]): 2 * x**2},
        {E((y - mean) ** 3, given=x): 2 * x**3},
    ]
    true += [{E(z, given=x): 0.4}, {E(x): sp.Rational(4, 3)}]
    stated = [true[0], *(fact for fact in true[1:] if rng.random() < 0.7)]
    weights = [1 + x, x**2, sp.exp(-x), 1 / (1 + x), expit(x + z), indicator(x > 0.7), 2 + z, 1 / x]
    g, h, w = (weights[i] for i in rng.choice(len(weights), 3, replace=False))
    psi = [g * (y - mu * x), h * ((y - mu * x) ** 2 - v) + w * (y - mu) / 7]
    derivation = derive(psi, [y, x, z], [mu, v], assume=stated)
    fit = esteq.fit(derivation.psi, ys, xs, zs, init=[1, 1])
    values = {y: ys, x: xs, z: zs, mu: fit.params[0], v: fit.params[1]}
    assert_allclose(derivation.evaluate(derivation.A, values), fit.bread, rtol=1e-6, atol=1e-7)
    assert_allclose(derivation.evaluate(derivation.B, values), fit.meat, rtol=1e-6, atol=1e-7)


def test_constants_reach_the_numeric_psi(sample):
    shifted = derive(y - k * mu, y, mu, constants={k: 2})
    assert_allclose(esteq.fit(shifted.psi, sample[y], init=0).params, sample[y].mean() / 2)
    with pytest.raises(esteq.InputError, match="value of 'k'"):
        derive(y - k * mu, y, mu, constants=k).psi  # noqa: B018


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: derive(y - k * mu, y, mu), "'k'"),
        (lambda: derive(y - mu, "y", mu), "takes symbols"),
        (lambda: derive(lambda y, mu: y - mu, y, mu), "SymPy expression"),
        (lambda: derive(y - mu - k, y, [mu, k]), "1 equations for 2"),
        (lambda: derive([y - mu, x - mu], [y, x], [mu, v]), "does not depend on 'v'"),
        (lambda: derive([y - mu - v, x - mu - v], [y, x], [mu, v]).V, "singular"),
        (lambda: derive([r - mu, X * r], [y, X], [beta, mu]), "order of the parameters"),
        (lambda: derive(y - mu, sp.Symbol("y", real=True), mu), "Two different symbols"),
        (lambda: derive(sp.floor(y - mu), y, mu), "cannot differentiate"),
        (lambda: derive(y - E(y) - mu, y, mu), "equation of its own"),
        (lambda: derive(y - mu, y, mu, assume={E(y - mu): 1}), "contradict"),
        (lambda: derive(y - mu, y, mu, assume={Var(y, given=x): v}), "conditional mean"),
        (lambda: derive(y - mu * x, [y, x], mu, assume={E(y): x}), "cannot vary with 'x'"),
        (lambda: derive(y - mu, y, mu, assume={y: y + e}), "in terms of itself"),
        (lambda: derive(X - m, X, m, assume={Var(X): v}), "shape"),
        (lambda: derive(y - mu, y, mu, asume={}), "Did you mean 'assume'"),
        (lambda: derive(X * (r - sp.Function("g")(beta)), [y, X], beta), "only through an inner product"),
        (lambda: E(y | x), "given=x"),
        (lambda: X.T @ W, "Cannot multiply"),
        (lambda: derive(y - mu, y, mu).evaluate(E(y * mu), {y: [1, 2]}), "value for 'mu'"),
        (lambda: esteq.fit(derive(X * r, [y, X], beta).psi, np.eye(9, 2), np.ones(9), init=[0, 0]), "y must"),
    ],
)
def test_errors_name_their_cause(call, words):
    with pytest.raises(esteq.EsteqError, match=words):
        call()


def test_a_derivation_displays_and_pickles():
    ols = derive(X * r, [y, X], beta, assume={E(r**2, given=X): v})
    assert r"V &= \frac{v}{n}\, {\operatorname{E}\!\left[X {X}^\top\right]}^{-1}" in ols._repr_latex_()
    assert callable(ols.psi)
    assert repr(pickle.loads(pickle.dumps(ols))) == repr(ols)


def test_sympy_loads_on_first_use_and_its_absence_names_the_extra():
    code = "import sys, esteq; assert 'sympy' not in sys.modules; sys.modules['sympy'] = None; esteq.derive"
    assert "[derive]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert esteq.derive(y - mu, y, mu).A == 1


def test_boolean_data_add_up_as_numbers():
    first, second = np.random.default_rng(0).random((2, 50)) < 0.5
    fit = esteq.fit(derive(a + z - mu, [a, z], mu).psi, first, second, init=0.0)
    assert_allclose(fit.params, first.mean() + second.mean())


def test_an_identity_inside_an_expectation_adds_to_the_diagonal():
    design = np.random.default_rng(0).normal(size=(50, 2))
    value = derive(X - m, X, m).evaluate(E(X @ X.T + 3 * sp.Identity(X.rows)), {X: design})
    assert_allclose(value, design.T @ design / 50 + 3 * np.eye(2))
