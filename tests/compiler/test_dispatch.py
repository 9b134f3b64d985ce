"""A recorded value follows NumPy's and SciPy's own rules: for `out=`, types, views and the ends of a support."""

import numpy as np
import pytest
from checks import slopes
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import esteq
from esteq.api.problem import pose
from esteq.compiler.graph.nodes import ancestors
from esteq.compiler.graph.traced import FUNCTIONS, as_node
from esteq.compiler.plans.provenance import data_of, span
from esteq.compiler.trace.frames import traced
from esteq.compiler.trace.recording import attempt

N, rng = 12, np.random.default_rng(0)
X0, AT = rng.normal(size=(N, 3)), np.array([0.3, -0.5, 0.8])
NAMES = {"np": np, "special": special, "integrate": integrate, "M": rng.normal(size=(3, 3))}
NAMES |= {"g": np.arange(N) % 4, "order": rng.permutation(N)}

# Each makes an (n, 3) array from one or two others.
BY_ROW = [
    "np.tanh({})",
    "({})[:, ::-1]",
    "np.roll({}, 1, axis=1)",
    "({})[..., [2, 0, 0]]",
    "np.cumsum({}, -1)",
    "np.diff({}, prepend=1.0)",
    "({}) @ M",
    "np.einsum('ij,kj', {}, M)",
    "np.clip({}, -0.7, 0.9)",
    "np.pad({}, ((0, 0), (1, 0)))[:, :3]",
    "np.tile({}, 2)[:, 2:5]",
    "np.repeat({}, 2, 1)[:, 1:4]",
    "np.insert({}, 1, 2.0, 1)[:, :3]",
    "np.sort({}, axis=1)",
    "special.softmax({}, 1)",
    "np.polynomial.polynomial.polyval(np.sin({}), b)",
    "integrate.cumulative_trapezoid({}, [0, 1, 3], initial=0)",
    "({}) * np.mean({}, 1, keepdims=True)",
    "({}) - np.max({}, axis=-1)[:, None]",
    "({}) + integrate.simpson({}, dx=0.3)[:, None]",
    "np.where(({}) > 0.1, {}, 2)",
    "np.logaddexp({}, {})",
    "np.stack([{}, {}], 2).prod(2)",
    "np.hstack([{}, {}])[:, ::2]",
    "np.vstack([({}).T, ({}).T])[1:4].T",
    "np.add({}, 1, out=({}).copy(), where=X > 0)",
    "np.piecewise({}, [X < 0, ({}) > 0.3], [np.sin, 4, np.cos])",
    "({}) @ np.linalg.pinv(M + np.outer(b, b)) + np.maximum({}, 0.2)",
]
ACROSS_ROWS = [
    "np.roll({}, 2, axis=0)",
    "np.cumsum({}, 0)",
    "({})[order]",
    "({}).reshape(3, -1, order='F').reshape(-1, 3)",
    "np.repeat(({}).reshape(-1, 2, 3).sum(1), 2, axis=0)",
    "np.concatenate([({})[5:], ({})[:5]])",
    "({}) - np.var({}, axis=0)",
    "({}) * np.bincount(g, ({})[:, 0])[g, None]",
]


def expressions(forms):
    def extended(inner):
        return st.builds(lambda form, a, b: form.format(a, b), st.sampled_from(forms), inner, inner)

    return st.recursive(
        st.sampled_from(["X * b", "np.cos(X + b)", "X + (X @ b)[:, None]"]), extended, max_leaves=6
    )


@settings(max_examples=150, derandomize=True, deadline=None)
@given(expressions(BY_ROW + ACROSS_ROWS))
def test_random_compositions_have_numpys_values_and_their_slopes(source):
    psi = eval(f"lambda X, b: {source}", NAMES)
    system = pose(psi, (X0,), AT).system
    assert system.route.name != "numeric", system.route.reason
    assert_allclose(system.route.at(AT).scores(slice(0, N)), psi(X0, AT), rtol=1e-11, atol=1e-12)
    weights = np.linspace(1, 2, N)
    expected = slopes(lambda b: weights @ psi(X0, b), AT, 1e-6)
    assert_allclose(system.reweighted(weights).jacobian(AT), expected, atol=1e-6 * (1 + abs(expected).max()))

    plan = system.route.plan
    if reached := span(plan, data_of(plan), np.arange(N)):  # a row outside those bounds must have no effect
        for row in range(N):
            moved = (psi(X0 + (np.arange(N) == row)[:, None], AT) != psi(X0, AT)).any(axis=1)
            assert ((reached[0] <= row) & (row <= reached[1]))[moved].all()


def recorded(function, *arrays):
    """The value that a record gives, and its tape."""

    def run(tape, stand_in):
        return as_node(stand_in(function)(*(traced(array, 0) for array in arrays))), tape

    node, tape = attempt(run)
    assert any(leaf.known is array for leaf in ancestors([node]) for array in arrays)
    return node.value(), tape


TYPED = [
    "x > 0",
    "(x > 0) + (k > 1)",
    "(x > 0) * 2 - k",
    "k / 2 + k // 2 + k % 3",
    "k**2",
    "np.add(k, k, order='C')",
    "np.add(k, k, dtype=float)",
    "np.greater(x, 0, out=np.zeros_like(x))",
    "np.add(x > 0, k > 1, out=np.zeros_like(k))",
    "np.exp(x[0], out=np.zeros_like(x))",
    "np.add.reduce(k > 1)",
    "np.cumsum(k > 1)",
    "np.mean(k)",
    "np.where(x > 0, k, 0)",
    "np.where(x > 0, k, 0.5)",
    "np.clip(k, 1, 2.5)",
    "np.full_like(k, 2) + k",
    "np.concatenate([k, x > 0])",
    "np.bincount(k) + k[0]",
    "np.round(x, 1)",
    "(3 * x).astype(int)",
]


@pytest.mark.parametrize("source", TYPED)
def test_types_and_shapes_are_numpys(source):
    function, arrays = eval(f"lambda x, k: {source}", NAMES), (X0[:, 0], NAMES["g"])
    np.testing.assert_array_equal(recorded(function, *arrays)[0], function(*arrays), strict=True)


ALIASES = [
    "Z.T.T",
    "Z.ravel().reshape(Z.shape)",
    "np.flip(Z, 0)",
    "Z.astype(float, copy=False)",
    "np.array(Z, copy=False)",
    "np.split(Z, 2)[0]",
    "Z[None][0]",
    "Z.copy()",
    "Z.astype(float)",
    "Z[order]",
    "Z * 1",
]


@pytest.mark.parametrize("alias", ALIASES)
def test_a_write_is_followed_or_else_checked_on_every_row(alias):
    other = eval(f"lambda Z: {alias}", NAMES)

    def write(X):
        Z = X.copy()
        other(Z)[0] = 7
        return Z

    value, tape = recorded(write, X0)
    assert tape.doubtful == (value != write(X0)).any()


def test_a_result_written_to_a_plain_array_is_checked_on_every_row():
    buffer = np.zeros(X0.shape)
    assert recorded(lambda X: np.exp(X, out=buffer, where=X > 2), X0)[1].doubtful


CONTINUOUS = {
    "t": (4,),
    "gamma": (2.5,),
    "chi2": (3,),
    "weibull_min": (1.5,),
    "fisk": (2,),
    "lognorm": (0.7,),
    "genpareto": (0.3,),
    "genextreme": (0.3,),
    "pareto": (2,),
    "lomax": (2,),
    "truncexpon": (3,),
    "johnsonsu": (-1, 2),
}
CONTINUOUS |= dict.fromkeys(["norm", "logistic", "cauchy", "laplace", "gumbel_r", "gumbel_l", "expon"], ())
DENSITIES = {"beta": (2, 3), "invgauss": (0.7,), "invgamma": (2,), "skewnorm": (-2,)}
DENSITIES |= {"truncnorm": (0.2, 3), "vonmises": (2,), "f": (3, 5)}
COUNTS = {"poisson": (2.5,), "bernoulli": (0.3,), "binom": (5, 0.3), "nbinom": (2.5, 0.3), "geom": (0.3,)}
COUNTS |= {"betabinom": (5, 2, 3)}


@pytest.mark.parametrize("name", CONTINUOUS | DENSITIES | COUNTS)
def test_distributions_are_scipys_outside_their_support_and_domain(name):
    methods = ["pmf"] if name in COUNTS else ["pdf"] if name in DENSITIES else ["pdf", "cdf", "sf"]
    x = np.array([-3, -0.5, 0, 0.4, 1, 2, 2.5, 5, 6, 11, np.nan])
    shapes = (CONTINUOUS | DENSITIES | COUNTS)[name]
    for method in (*methods, *(f"log{method}" for method in methods)):
        for sign, options in (
            (1, {}),
            (1, {"loc": 1} if name in COUNTS else {"loc": 1, "scale": 2}),
            (-1, {}),
        ):

            def function(x, method=method, sign=sign, options=options):
                return getattr(getattr(stats, name), method)(x, *(sign * np.array(shapes)), **options)

            value, tape = recorded(function, x)
            assert not tape.escaped
            assert_allclose(value, function(x), rtol=1e-9, atol=1e-15, err_msg=f"{method} {sign} {options}")


@pytest.mark.parametrize("rare", [-1.0, 0.0, 1e6])
def test_rowwise_is_compared_with_its_function_on_rare_units(rare, monkeypatch):
    def wrongly(x):
        return np.where(x == rare, 99.0, np.minimum(x, np.inf))

    monkeypatch.setitem(FUNCTIONS, np.copy, wrongly)
    y = np.random.default_rng(0).uniform(1, 2, 400)
    y[[234, 77]] = rare, -0.5
    fit = esteq.fit(esteq.rowwise(lambda y, mean: np.copy(y) - mean), y, init=0)
    assert_allclose(fit.params, y.mean())
