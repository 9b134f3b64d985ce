"""A ψ written term by term, or with a table of effects, has the derivatives of its matrix form, at its cost."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from checks import slopes
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

import esteq
from esteq.api.problem import pose

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 3))
y = 1.0 * (rng.random(40) < 0.5)

numbers = st.sampled_from(["b[0]", "b[1]", "b[2]", "np.exp(b[3])", "(b[0] * b[3])", "0.5"])
columns = st.sampled_from(
    ["X[:, 0]", "X[:, 1]", "(y > 0)", "X[:, 2] ** 2", "(X[:, 0] > b[1])", "np.sin(b[2] * y)"]
)
terms = (
    numbers | st.builds("{} * {}".format, numbers, columns) | st.builds("{} * {}".format, columns, numbers)
)
sums = st.recursive(
    terms,
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-"), inner) | inner.map("-({})".format)
    ),
    max_leaves=8,
)
shapes = st.sampled_from(
    [
        "[r, r * X[:, 0], X[:, 1] * r, r * (y > 0)]",
        "np.array([r * X[:, 0], r, r, np.sin(short) * r])",
        "np.column_stack([short, X * r[:, None]])",
        "[short * y, r * y, r * short, r * b[0]]",
    ]
)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(sums, sums, shapes, st.booleans())
def test_random_sums_of_terms(first, second, returned, as_loss):
    scope = {"np": np, "expit": expit}
    returned = "r * np.sin(short)" if as_loss else returned
    lines = f"short = y - b[0] * y + b[1] + {first}", f"r = y - expit(short + {second})", f"return {returned}"
    exec("def f(y, X, b): " + "; ".join(lines), scope)
    f, at, weights = scope["f"], np.array([0.3, -0.6, 0.8, 0.1]), np.linspace(0.5, 2, 40)

    def rows(b):
        if as_loss:
            return slopes(lambda b: f(y, X, b), b, 3e-4)
        values = np.asarray(f(y, X, b))
        return values if len(values) == 40 else values.T

    system = pose(esteq.score(f) if as_loss else f, (y, X), at, weights=weights).system
    assert system.route.name == "factored"
    found, each = system.sums(at, jacobian=True), slopes(rows, at, 3e-4) * weights[:, None, None]
    assert_allclose(found.total, weights @ rows(at), atol=1e-8)
    assert_allclose(found.jacobian, each.sum(axis=0), atol=1e-5)
    left, right, _ = system.reduce(at, lambda block: block.factors)
    assert_allclose(np.einsum("kij,kil->ijl", left, right), each, atol=1e-5)


def test_a_sum_of_terms_is_named_and_corrected_as_its_matrix_is():
    frame = pd.DataFrame(X, columns=["u", "v", "w"])

    def psi(y, d, b):
        r = y - b[0] - b[1] * d["u"] - d["v"] * b[2] - b[3] * d["w"]
        return r, r * d["u"], r * d["v"], r * d["w"]

    fit, oracle = esteq.fit(psi, y, frame, init=np.zeros(4)), sm.OLS(y, sm.add_constant(X)).fit()
    assert fit.names[1:] == ("u", "v", "w")
    assert_allclose(fit.with_cov("HC3").se, oracle.HC3_se)
    assert_allclose(fit.with_cov("homoskedastic").se, oracle.bse)


def test_a_statistic_of_all_rows_among_the_terms_is_refused():
    with pytest.raises(esteq.EsteqError, match="other rows"):
        esteq.minimize(
            lambda y, x, b: (y - b[0] - b[1] * x - b[2] * x.max() * x**2) ** 2, y, X[:, 0], init=[0, 0, 0]
        )


@pytest.mark.parametrize("whole", [False, True])
def test_a_table_of_effects(whole):
    g, x = np.arange(1200) % 60, rng.normal(size=1200)
    count = rng.poisson(np.exp(1 + g / 60 + 0.3 * x))

    def loglik(count, x, g, t):
        eta = (t[g] if whole else t[:-1][g - 60]) + t[-1] * x
        return count * eta - np.exp(eta)

    fit = esteq.mle(loglik, count, x, g, init=np.ones(61), cluster=np.arange(1200) // 7, cov="CR0")
    options = {"groups": np.arange(1200) // 7, "use_correction": False}
    oracle = sm.Poisson(count, np.column_stack([np.eye(60)[g], x])).fit(
        disp=0, cov_type="cluster", cov_kwds=options
    )
    assert_allclose(fit.params, oracle.params, rtol=1e-8)
    assert_allclose(fit.se, oracle.bse, rtol=1e-7)


def test_a_large_table_of_effects_has_no_dense_indicators():
    g, z = np.arange(30_000) % 500, rng.normal(size=30_000)
    tracemalloc.start()
    fit = esteq.minimize(lambda z, g, t: (z - t[g]) ** 2, z, g, init=np.zeros(500))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(fit.params, np.bincount(g, z) / 60)
    assert peak < 30_000 * 500 * 8 / 3


@pytest.mark.parametrize(
    "predictor", [lambda Z, b: Z @ b, lambda Z, b: sum(b[j] * Z[:, j] for j in range(3))]
)
@pytest.mark.parametrize("cov", ["HC0", "HC3"])
def test_rows_of_zeros_under_a_square_root_count_for_nothing(predictor, cov):
    def loss(y, Z, b):
        return (y - np.sqrt(predictor(Z, b))) ** 2

    kept = y > 0
    Z = np.exp(X) * kept[:, None]
    outcome = np.sqrt(Z.sum(axis=1)) + 0.05 * np.sin(np.arange(len(Z)))
    fit, without = (
        esteq.minimize(loss, outcome[rows], Z[rows], init=np.ones(3), cov=cov) for rows in (slice(None), kept)
    )
    assert_allclose([fit.params, fit.se], [without.params, without.se], rtol=1e-7)
