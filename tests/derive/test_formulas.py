"""Derivations against the textbook's closed forms."""

import pytest

sp = pytest.importorskip("sympy")

from esteq.derive import Cov, E, Var, density, derive, expit, indicator, vector  # noqa: E402

y, x, z, a, e, mu, v, theta, gamma, tau, f, n = sp.symbols("y x z a e mu v theta gamma tau f n")
sigma, k = sp.symbols("sigma k", positive=True)
X, Z, beta, m = vector("X Z beta m")
W, alpha = vector("W alpha", "q")
r = y - X.T @ beta
OLS = derive(X * r, [y, X], beta)


def same(left, right):
    if isinstance(left, sp.MatrixExpr) and not isinstance(left, sp.MatrixBase):
        return (left - right).doit().is_ZeroMatrix
    return not any(sp.Matrix([left - right]).applyfunc(sp.simplify))


def test_ols_keeps_its_sandwich_without_assumptions():
    assert same(OLS.V, E(X @ X.T) ** -1 * E(r**2 * X @ X.T) * E(X @ X.T) ** -1 / n)


@pytest.mark.parametrize(
    "assumptions",
    [
        {y: X.T @ beta + e, E(e, given=X): 0, Var(e, given=X): sigma**2},
        {Var(y, given=X): sigma**2, E(y, given=X): X.T @ beta},
        {E(r**2, given=X): sigma**2},
        {E(r**2 * X @ X.T): sigma**2 * E(X @ X.T)},
        [sp.Eq(y, X.T @ beta + sigma * e), sp.Eq(E(e**2, given=[X, z]), 1)],
    ],
)
def test_ols_reduces_under_constant_variance(assumptions):
    assert same(OLS.assume(assumptions, constants=sigma).V, sigma**2 * E(X @ X.T) ** -1 / n)


@pytest.mark.parametrize(
    "assumptions",
    [{Var(r): sigma**2, E(r): 0}, {E(r**2, given=z): sigma**2}, {E(r, given=X): 0}],
    ids=["unconditional", "given something else", "mean only"],
)
def test_weaker_assumptions_do_not_reduce_ols(assumptions):
    assert same(OLS.assume(assumptions).B, OLS.B)


def test_an_undeclared_scale_in_a_model_stays_inside_the_expectation():
    meat = OLS.assume({y: X.T @ beta + sigma * e, E(e**2, given=X): 1}).B
    assert meat == E(sigma**2 * e**2 * X @ X.T)


def test_a_wrong_mean_adds_its_square_to_the_meat():
    wrong = OLS.assume({E(y, given=X): X.T @ m, Var(y, given=X): sigma**2})
    assert len(wrong.B.args) == 2
    assert wrong.B.has(m)


def test_a_coefficient_that_may_be_zero_is_not_divided_by():
    slope = derive(x * (y - theta * x), [y, x], theta, assume={E(y, given=x): gamma * x})
    assert E(x**2) == slope.A


def test_mean_and_variance():
    moments = derive([y - mu, (y - mu) ** 2 - v], y, [mu, v])
    third, fourth = E((y - mu) ** 3), E((y - mu) ** 4)
    assert sp.eye(2) == moments.A
    assert same(n * moments.V, sp.Matrix([[v, third], [third, fourth - v**2]]))
    assert same(n * moments.assume({third: 0, fourth: 3 * v**2}).V, sp.diag(v, 2 * v**2))


def test_equations_without_data_give_the_delta_method():
    s, log = sp.symbols("s l")
    stack = derive([y - mu, (y - mu) ** 2 - v, sp.sqrt(v) - s, sp.log(v) - log], y, [mu, v, s, log])
    assert same(stack.variance(s), (E((y - mu) ** 4) - v**2) / (4 * v * n))
    assert stack.assume({E((y - mu) ** 4): 3 * v**2}).variance("l") == 2 / n


def test_a_ratio_has_one_variance_however_it_is_written():
    mx, my, vx, vy, c = sp.symbols("m_x m_y v_x v_y c")
    spread = {Var(y): vy, Var(x): vx, Cov(x, y): c}
    expected = (vy - 2 * theta * c + theta**2 * vx) / (n * mx**2)
    assert same(derive(y - theta * x, [y, x], theta).V, E((y - theta * x) ** 2) / (n * E(x) ** 2))
    assert same(derive(y - theta * x, [y, x], theta, assume=spread).V.subs(E(x), mx), expected)
    stack = derive([y - my, x - mx, my - theta * mx], [y, x], [my, mx, theta], assume=spread)
    assert same(stack.variance(theta), expected)
    known = derive(y - theta * x, [y, x], theta, assume={E(y): my, E(x): mx, **spread})
    assert known.implied == {theta: my / mx}
    assert same(known.V, expected.subs(theta, my / mx))


def test_instruments_transpose_the_bread():
    iv = derive(Z * r, [y, X, Z], beta, assume={E(r, given=Z): 0, Var(r, given=Z): sigma**2})
    assert same(iv.V, sigma**2 / n * E(Z @ X.T) ** -1 * E(Z @ Z.T) * E(X @ Z.T) ** -1)


@pytest.mark.parametrize("link", [expit, lambda t: 1 / (1 + sp.exp(-t)), lambda t: 1 - 1 / (1 + sp.exp(t))])
def test_the_information_equality_follows_for_a_binary_outcome(link):
    p = link(X.T @ beta)
    logistic = derive(X * (y - p), [y, X], beta, assume={E(y, given=X): p, y**2: y})
    assert logistic.A == logistic.B
    assert same(logistic.V, logistic.A**-1 / n)


def test_estimating_the_propensity_subtracts_from_the_variance():
    p = expit(W.T @ alpha)
    ipw = derive([W * (a - p), a / p * (y - mu)], [y, a, W], [alpha, mu], assume={a**2: a, E(a, given=W): p})
    h = E(a * (1 - p) * (y - mu) / p * W)
    terms = (n * ipw.variance(mu)).args
    assert E(a * (y - mu) ** 2 / p**2) in terms
    assert [(-term).args for term in terms if term.is_Mul] == [(h.T, E((1 - p) * p * W @ W.T) ** -1, h)]


@pytest.mark.parametrize(
    "psi",
    [
        tau - indicator(y <= theta),
        indicator(2 * y > 2 * theta) + tau - 1,
        sp.Piecewise((tau - 1, y < theta), (tau, True)),
        tau - sp.Heaviside(theta - y),
        tau + (sp.sign(y - theta) - 1) / 2,
        tau + ((y - theta) / sp.sqrt((y - theta) ** 2) - 1) / 2,
    ],
)
def test_a_jump_puts_a_density_in_the_bread(psi):
    quantile = derive(psi, y, theta, constants=tau, assume={density(y, theta): f})
    assert same(quantile.V, tau * (1 - tau) / (f**2 * n))


def test_quantile_regression():
    below = indicator(y <= X.T @ beta)
    stated = {E(below, given=X): tau, density(y, X.T @ beta, given=X): f}
    regression = derive(X * (tau - below), [y, X], beta, constants=tau, assume=stated)
    assert same(regression.V, tau * (1 - tau) / (f**2 * n) * E(X @ X.T) ** -1)


def test_a_kink_has_no_density_and_a_cut_has_two():
    inside = abs(y - theta) <= k
    huber = derive(sp.Piecewise((y - theta, inside), (k * sp.sign(y - theta), True)), y, theta, constants=k)
    assert E(indicator(inside)) == huber.A
    skipped = derive((y - theta) * indicator(inside), y, theta, constants=k)
    assert same(skipped.A, huber.A - k * density(y, theta + k) - k * density(y, theta - k))


def test_a_named_covariance_matrix_is_symmetric():
    Q = sp.MatrixSymbol("Q", X.rows, X.rows)
    assert same(derive(X - m, X, m, assume={Var(X): Q}).V, Q / n)
    assert same(OLS.assume({E(r**2, given=X): v, E(X @ X.T): Q}).V, v / n * Q**-1)


def test_an_undefined_function_keeps_its_derivative():
    assert "E[g'(y - theta)]" in repr(derive(sp.Function("g")(y - theta), y, theta))


def test_the_sample_size_does_not_take_a_name_in_use():
    pooled = derive(y - n * theta, [y, n], theta)
    assert same(pooled.V, E((y - n * theta) ** 2) / (sp.Symbol("N") * E(n) ** 2))


def test_weights_that_undo_an_unknown_variance_function_are_efficient():
    h = sp.Function("h")
    weighted = derive(X * (r / h(X)), [y, X], beta, assume={E(r, given=X): 0, Var(r, given=X): h(X)})
    assert same(weighted.V, weighted.A**-1 / n)
    assert str(weighted.A) == "E[1/h(X)*X*X.T]"
