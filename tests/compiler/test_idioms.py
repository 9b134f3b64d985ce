"""What real ψ look like: each idiom is recorded, gives the plain function's values, and has its derivative."""

import functools
from types import SimpleNamespace

import autograd.numpy as anp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
import scipy.special as sp
from checks import slopes
from numpy import asarray, vstack
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, logsumexp, polygamma, softmax
from scipy.stats import norm

import esteq
from esteq.api.problem import pose
from esteq.compiler.graph.primitives import elementwise_kernel
from esteq.system.build import fallback

N = 40
rng = np.random.default_rng(0)
X0 = np.column_stack([np.ones(N), rng.normal(size=(N, 2))])
y0, g0 = rng.gamma(3, size=N), np.arange(N) % 3
AT = np.array([0.3, 0.5, -0.2])
FRAME = pd.DataFrame(X0, columns=["one", "u", "v"]).assign(y=y0)
SPARSE = scipy.sparse.csr_array(X0 * (rng.random((N, 3)) < 0.6))
GRID = np.linspace(0, 1, N)
M = np.array([[2.0, 0.3, 0.1], [0.3, 1.0, 0.2], [0.1, 0.2, 1.5]])
FROZEN = stats.t(5)


def by_column(y, X, g, b):
    out = np.zeros((len(y), 3))
    for j in range(3):
        out[:, j] = X[:, j] * (y - np.exp(X @ b))
    return out


def by_equation(y, X, g, b):
    out = np.empty((3, len(y)))
    out[0] = y - b[0]
    out[1:] = X[:, 1:].T * (y - X @ b)
    out[2] *= b[1]
    return out


def by_mask(y, X, g, b):
    r = np.zeros_like(y)
    r[g == 0] = y[g == 0] - np.exp(X[g == 0] @ b)
    r[g > 0] = np.log(y[g > 0]) - b[0] * X[g > 0, 1]
    return X * r[:, None]


def by_mask_on_residuals(y, X, g, b):
    r = y - X @ b
    far = abs(r) > 2
    r[far] = 2 * np.sign(r[far])
    r[r < -1.5] = -1.5
    return X * r[:, None]


def by_mask_and_column(y, X, g, b):
    out = np.zeros((len(y), 3))
    for j in range(3):
        out[g == j, j] = (y - b[j] ** 2)[g == j]
    return out


def counterfactuals(y, X, g, b):
    X1 = X.copy()
    X1[:, 1] = 1
    m1 = np.exp(X1 @ b)
    X1[:, 1] = 0
    m0 = np.exp(X1 @ b)
    return X * (y - m1 + 0.3 * m0)[:, None]


def unpacked(y, X, g, b):
    a, c, d = b
    return y - a, (y - a) ** 2 - c, a * c - d


def in_place(y, X, g, b):
    total = y.copy()
    total -= X @ b
    total /= 1 + b[0] ** 2
    return X * total[:, None]


def imports_inside(y, X, g, b):
    import numpy
    from scipy.stats import logistic

    return numpy.array([y - logistic.cdf(X @ b), y - b[1], y * b[2]])


def branches(y, X, g, b):
    scale = b[1] if b[1] > 0 else -2 * b[1]
    return X * (y - max(scale, 0.1) * (X @ b))[:, None]


def validates(y, X, g, b):
    if np.any(y < 0) or not np.isin(g, [0, 1, 2]).all():
        raise ValueError
    return X * (y - X @ b)[:, None]


def helper(X, b, power=1):
    return np.asarray(X @ np.asarray(b)) ** power


class Model:
    def mean(self, X, b):
        return np.exp(np.asarray(X @ b))

    def __call__(self, y, X, g, b):
        return X * (y - self.mean(X, b))[:, None]


SQUARED, LINKS = functools.partial(helper, power=2), {"log": lambda eta: np.exp(np.asarray(eta))}


def times_X(f):
    return lambda y, X, g, b: X * f(y, X, g, b)[:, None]


def of_predictor(f):
    return lambda y, X, g, b: X * (y - f(expit(X @ b)))[:, None]


def spd(b):
    return M + np.outer(b, b)


RESIDUALS = {
    "dot": lambda y, X, g, b: y - np.dot(X, b) ** 2,
    "method dot": lambda y, X, g, b: y - X.dot(b) ** 2,
    "beta first": lambda y, X, g, b: y - (b @ X.T) ** 2,
    "sum of products": lambda y, X, g, b: y - np.sum(X * b, axis=1) ** 2,
    "einsum": lambda y, X, g, b: y - np.einsum("ij,jk,ik->i", X, spd(b), X),
    "tensordot and inner": lambda y, X, g, b: np.tensordot(X, b, 1) * np.inner(b, X),
    "column vector": lambda y, X, g, b: (y[:, None] - np.exp(X @ b.reshape(-1, 1))).ravel(),
    "by group": lambda y, X, g, b: y - np.exp(b[g]),
    "by table": lambda y, X, g, b: y - np.array([b[0], 1.0, b[1] * b[2]])[g - 1],
    "picked": lambda y, X, g, b: softmax(X * b, axis=1)[np.arange(len(y)), g],
    "take_along_axis": lambda y, X, g, b: np.take_along_axis(np.exp(X * b), g[:, None], 1)[:, 0],
    "logsumexp": lambda y, X, g, b: logsumexp(X * b, axis=1) + logsumexp([X @ b, y * b[0]], axis=0),
    "list in sum": lambda y, X, g, b: np.sum([X @ b, y * b[0] ** 2], axis=0),
    "polygamma": lambda y, X, g, b: sum(polygamma(k, y + b[1]) for k in range(3)),
    "clip with moving bounds": lambda y, X, g, b: np.clip(y - X @ b, -b[1], 3 * b[1]),
    "where that broadcasts": lambda y, X, g, b: np.where(g > 0, b[0] ** 2, X @ b),
    "select": lambda y, X, g, b: np.select([g == 0, g == 1], [X @ b, y * b[1]], b[2] ** 2),
    "nan_to_num": lambda y, X, g, b: np.nan_to_num(np.where(g == 0, np.nan, y) * np.exp(X @ b)),
    "masked divide": lambda y, X, g, b: np.divide(X @ b, g, out=np.zeros(len(y)), where=g > 0),
    "zero dose": lambda y, X, g, b: y - 1 / (1 + (g / b[0]) ** b[1]),
    "row statistics": lambda y, X, g, b: (X * b).max(1) + (X * b).std(1) + np.prod(X + b, axis=1),
    "row cumulation": lambda y, X, g, b: np.cumprod(X * b, 1)[:, -1] + np.diff(np.cumsum(X * b, 1))[:, 0],
    "norm": lambda y, X, g, b: np.linalg.norm(X - b, axis=1) / np.linalg.norm(b),
    "polyval and interp": lambda y, X, g, b: np.polyval(b, y) + np.interp(y, [0, 2, 5], b**2),
    "quadrature as long as the data": lambda y, X, g, b: np.exp((X @ b)[:, None] * GRID).mean(axis=1),
    "trapezoid": lambda y, X, g, b: np.trapezoid(np.exp(np.outer(X @ b, GRID[:7])), GRID[:7]),
    "solve": lambda y, X, g, b: np.linalg.solve(spd(b), X.T)[0] * np.linalg.slogdet(spd(b))[1],
    "inverse": lambda y, X, g, b: X @ scipy.linalg.inv(spd(b))[1] * np.linalg.det(spd(b)),
    "cholesky": lambda y, X, g, b: X @ np.linalg.cholesky(spd(b)) @ b,
    "a solve in each row": lambda y, X, g, b: np.linalg.solve(
        M + X[:, :, None] * X[:, None, :] * b[1], (X * b)[..., None]
    )[:, 0, 0],
    "diag and kron": lambda y, X, g, b: (
        X @ np.diag(b) @ np.kron(b, np.ones(2))[1:4] + np.trace(np.tril(spd(b)))
    ),
    "moved parameters": lambda y, X, g, b: (
        (X @ np.roll(b, 1)) * (X @ np.append(b[:2], 1)) * (X @ np.r_[0, b[1:]])
    ),
    "helper": lambda y, X, g, b: y - helper(X, b, 2),
    "partial": lambda y, X, g, b: y - SQUARED(X, b),
    "dict of functions": lambda y, X, g, b: y - LINKS["log"](X @ b),
    "frozen distribution": lambda y, X, g, b: FROZEN.cdf(X @ b) + norm(b[0], b[1]).logpdf(y),
    "multivariate normal": lambda y, X, g, b: stats.multivariate_normal.logpdf(X, b, spd(b)),
    "float of a condition": lambda y, X, g, b: (g == 1).astype(float) * np.exp(X @ b) + (y > 2) * b[0],
}
ELEMENTWISE = {
    **{
        f.__name__: f
        for f in (np.exp, np.expm1, np.exp2, np.log, np.log1p, np.log2, np.log10, np.sqrt, np.cbrt)
    },
    **{
        f.__name__: f
        for f in (np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan, np.sinc, np.reciprocal)
    },
    **{
        f.__name__: f for f in (np.sinh, np.cosh, np.tanh, np.arcsinh, np.arctanh, np.square, np.abs, np.fabs)
    },
    **{f.__name__: f for f in (sp.expit, sp.logit, sp.log_expit, sp.ndtr, sp.log_ndtr, sp.ndtri, sp.entr)},
    **{
        f.__name__: f
        for f in (sp.erf, sp.erfc, sp.erfcx, sp.erfinv, sp.erfcinv, sp.i0, sp.i1, sp.i0e, sp.i1e)
    },
    **{f.__name__: f for f in (sp.gamma, sp.rgamma, sp.gammaln, sp.loggamma, sp.digamma)},
    **{
        f.__name__: lambda u, f=f: f(u, 1 - u / 2)
        for f in (
            *(np.power, np.hypot, np.arctan2, np.logaddexp, np.maximum, np.minimum, np.fmax, np.copysign),
            *(
                sp.xlogy,
                sp.xlog1py,
                sp.betaln,
                sp.beta,
                sp.binom,
                sp.rel_entr,
                sp.kl_div,
                sp.huber,
                sp.boxcox,
            ),
        )
    },
    **{
        f.__name__: lambda u, f=f: f(2.5, u)
        for f in (sp.gammainc, sp.gammaincc, sp.stdtr, sp.pseudo_huber, sp.iv)
    },
    "betainc": lambda u: sp.betainc(2, 3, u),
}
SHAPES = {"t": (4,), "gamma": (2.5,), "chi2": (3,), "weibull_min": (1.5,), "fisk": (2,), "lognorm": (0.7,)}
for name in [*SHAPES, "norm", "logistic", "cauchy", "laplace", "gumbel_r", "gumbel_l", "expon"]:
    for method in ("pdf", "logpdf", "cdf", "logcdf", "sf", "logsf"):
        ELEMENTWISE[f"{name}.{method}"] = lambda u, name=name, method=method: getattr(
            getattr(stats, name), method
        )(1.3, *SHAPES.get(name, ()), loc=u / 2, scale=1 + u)
ELEMENTWISE |= {
    "norm.ppf": lambda u: norm.ppf(u, 1, 2),
    "beta.logpdf": lambda u: stats.beta.logpdf(0.3, u, 2 * u),
    "gamma in its shape": lambda u: stats.gamma.logpdf(0.3, a=u),
    "t in its shape": lambda u: stats.t.logpdf(0.3, df=3 * u),
    "invgauss": lambda u: stats.invgauss.logpdf(0.3, u, scale=2),
    "poisson": lambda u: stats.poisson.logpmf(3, u) + stats.poisson.cdf(1, u) + stats.poisson.pmf(k=2, mu=u),
    "binomials": lambda u: stats.binom.logpmf(2, 5, u) + stats.bernoulli.pmf(1, u) + stats.geom.logpmf(2, u),
    "nbinom": lambda u: stats.nbinom.logpmf(4, 3 * u, u),
}
FACTORED = {
    **{name: times_X(f) for name, f in RESIDUALS.items()},
    **{name: of_predictor(f) for name, f in ELEMENTWISE.items()},
    **{
        f.__name__: f
        for f in (by_column, by_equation, by_mask, by_mask_on_residuals, by_mask_and_column, counterfactuals)
    },
    **{f.__name__: f for f in (unpacked, in_place, imports_inside, branches, validates)},
    "callable object": Model(),
    "bound method": Model().__call__,
    "rows are equations": lambda y, X, g, b: X.T * (y - np.exp(X @ b)),
    "vstack": lambda y, X, g, b: vstack(
        [y - b[0], X[:, 1] * asarray(y - b[1]), np.ones(len(y)) * b[0] * b[2]]
    ),
    "array of rows": lambda y, X, g, b: np.array([y - b[0], y * b[1] ** 2, np.full(len(y), b[2] * b[0])]),
    "c_": lambda y, X, g, b: np.c_[y - b[0], X[:, 1:] * (y - np.exp(X @ b))[:, np.newaxis]],
    "stack": lambda y, X, g, b: np.stack([y - b[0], y * b[1], np.repeat(b[2] ** 2, len(y))], axis=-1),
    "hstack": lambda y, X, g, b: np.hstack([X[:, :2] * (X @ b)[:, None], np.tile(b[2] ** 2, (len(y), 1))]),
    "autograd.numpy": lambda y, X, g, b: anp.vstack(
        [y - anp.exp(anp.dot(X, b)), anp.array(y * b[1]), y - b[2]]
    ),
    "dummies": lambda y, X, g, b: np.eye(3)[g] * (y - np.exp(b)[g])[:, None],
    "penalty": lambda y, X, g, b: X * (y - X @ b)[:, None] - 3 * b**3 / len(y),
    "vector of means": lambda y, X, g, b: (X - b) ** 2 - y[:, None] * b,
    "moving design": lambda y, X, g, b: (
        np.column_stack([X @ b, X[:, 1:]]) * (y - np.c_[X @ b, X[:, 1:]] @ b)[:, None]
    ),
    "outer product": lambda y, X, g, b: (
        X[:, :, None] * softmax(X @ np.outer(b, [1, 2]), axis=1)[:, None, :]
    ).reshape(len(y), -1)[:, 1:4],
    "projected": lambda y, X, g, b: (X * (y - X @ b)[:, None]) @ spd(b),
    "masked design": lambda y, X, g, b: np.nan_to_num(
        np.where(g[:, None] == 0, np.nan, X) * np.exp(X @ b)[:, None]
    ),
    "NaN in a masked design": lambda y, X, g, b: (
        X * np.where(g, np.exp(np.where(g[:, None], X, np.nan) @ b), 0)[:, None]
    ),
    "score": lambda y, X, g, b: esteq.score(lambda y, X, b: norm.logpdf(y, X[:, :2] @ b[:2], np.exp(b[2])))(
        y, X, b
    ),
    "score in a stack": lambda y, X, g, b: (
        esteq.score(lambda y, t: y * t["a"] * b[2] - np.exp(t["a"] * t["c"] * y / 9))(
            y, {"a": b[0], "c": b[1] ** 2}
        ),
        y - b[2],
    ),
    "score by group": lambda y, X, g, b: esteq.score(lambda y, g, b: -((y - np.exp(b[g]) * b[0]) ** 2))(
        y, g, b
    ),
    "rowwise": esteq.rowwise(lambda y, x, g, b: np.outer(x, x) @ b**2 - x * y * b[g] + x[g] * np.exp(x @ b)),
    "rowwise algebra": esteq.rowwise(lambda y, x, g, b: np.linalg.solve(M + np.outer(x, x) * b[1], b) * y),
}
GENERAL = {
    "lag": lambda y, X, g, b: X[1:] * (y[1:] - b[0] * (y - X @ b)[:-1])[:, None],
    "roll": times_X(lambda y, X, g, b: np.roll(np.exp(X @ b), 1)),
    "centred": times_X(lambda y, X, g, b: np.exp(X @ b) - np.exp(X @ b).mean()),
    "risk sets": lambda y, X, g, b: (
        X - np.cumsum(X * np.exp(X @ b)[:, None], 0) / np.cumsum(np.exp(X @ b))[:, None]
    ),
    "risk matrix": times_X(lambda y, X, g, b: np.log((y[:, None] <= y) @ np.exp(X @ b))),
    "bincount": times_X(lambda y, X, g, b: np.bincount(g, np.exp(X @ b))[g]),
    "sorted": times_X(lambda y, X, g, b: np.sort(X @ b) + np.median(X @ b)),
    "pairs": lambda y, X, g, b: (X * np.exp(X @ b)[:, None]).reshape(-1, 2, 3).sum(axis=1),
    "reduceat": lambda y, X, g, b: np.add.reduceat(X * np.exp(X @ b)[:, None], np.arange(0, N, 4)),
    "loop over clusters": lambda y, X, g, b: np.array(
        [
            X[i : i + 4].T @ np.linalg.solve(np.eye(4) + b[1], y[i : i + 4] - X[i : i + 4] @ b)
            for i in range(0, N, 4)
        ]
    ),
    "list of rows": lambda y, X, g, b: [x * (v - np.exp(x @ b)) for v, x in zip(y, X, strict=True)],
    "rowwise by cluster": esteq.rowwise(
        lambda y, X, g, b: X.T @ np.linalg.solve(np.eye(len(y)) + b[1], y - X @ b), by=rng.integers(9, size=N)
    ),
    "score of risk sets": esteq.score(lambda y, X, g, b: X @ b - np.log(np.cumsum(np.exp(X @ b)))),
}
CLOSED_OVER = {
    "dot method": lambda b: X0 * (y0 - np.exp(X0.dot(b)))[:, None],
    "pandas operands": lambda b: (
        np.asarray(FRAME[["one", "u", "v"]]).T * np.asarray(FRAME["y"] - np.exp(X0 @ b))
    ),
    "frame on the left": lambda b: X0.T * np.asarray(FRAME.y - np.exp(FRAME[["one", "u", "v"]] @ b)),
    "series blocks": lambda b: [FRAME.y - b[0], FRAME.u * b[1] ** 2, b[2] * b[0] * FRAME["v"]],
    "mask": lambda b: by_mask(y0, X0, g0, b),
    "writes": lambda b: counterfactuals(y0, X0, g0, b),
    "known mean": lambda b: X0 * (y0 - y0.mean() - np.exp(X0 @ b))[:, None],
    "sparse": lambda b: SPARSE * (y0 - np.exp(SPARSE @ b))[:, None],
    "namespace": lambda b, d=SimpleNamespace(X=X0, y=y0): d.X * (d.y - np.exp(d.X @ b))[:, None],  # noqa: B008
}


def check(psi, data, route):
    system = pose(psi, data, AT).system
    assert (system.route.name, fallback(system.route, AT)) == (route, None), system.route.reason
    weights = np.linspace(0.5, 2, system.data.n)

    def rows(beta):
        scores = system.route.psi.matrix(beta, system.route.arrangement)
        return (scores.toarray() if scipy.sparse.issparse(scores) else scores) * weights[:, None]

    expected = slopes(rows, AT, 1e-4)
    close = functools.partial(assert_allclose, rtol=1e-7, atol=1e-8 * max(abs(expected).max(), 1))
    sums = system.reweighted(weights).sums(AT, jacobian=True, meat=True)
    close(sums.total, rows(AT).sum(axis=0))
    close(sums.meat, rows(AT).T @ rows(AT))
    close(sums.jacobian, expected.sum(axis=0))
    close(system.jacobian(AT), (expected / weights[:, None, None]).sum(axis=0))
    left, right, _ = system.reweighted(weights).reduce(AT, lambda block: [block.factors])[0]
    close(np.einsum("kia,kib->iab", left, right), expected)


@pytest.mark.parametrize("name", FACTORED)
def test_independent_rows_are_factored(name):
    check(FACTORED[name], (y0, X0, g0), "factored")


@pytest.mark.parametrize("name", GENERAL)
def test_rows_that_mix_are_exact(name):
    check(GENERAL[name], (y0, X0, g0), "general")


@pytest.mark.parametrize("name", CLOSED_OVER)
def test_closures_are_factored(name):
    check(CLOSED_OVER[name], (), "factored")


@pytest.mark.parametrize("name", [*RESIDUALS, *ELEMENTWISE])
def test_second_derivatives(name):
    f = RESIDUALS.get(name) or (lambda y, X, g, b: ELEMENTWISE[name](expit(X @ b)))
    assert_allclose(
        esteq.score(f)(y0, X0, g0, AT), slopes(lambda b: f(y0, X0, g0, b), AT, 1e-4), rtol=1e-7, atol=1e-8
    )
    check(esteq.score(f), (y0, X0, g0), "factored")


@pytest.mark.parametrize(
    "loglik",
    [
        lambda y, X, g, b: stats.multivariate_normal.logpdf(X[:, 1:], b[:2], [[1 + b[0], b[2]], [b[2], 1]]),
        lambda y, X, g, b: scipy.linalg.cho_solve(scipy.linalg.cho_factor(M + np.diag(b)), X.T)[0] * y,
        lambda y, X, g, b: scipy.linalg.solve_triangular(scipy.linalg.cholesky(M + np.diag(b)), X.T)[0] * y,
        lambda y, X, g, b: stats.poisson.logpmf(g, np.exp(X @ b)) + stats.binom.logpmf(g, 4, expit(X @ b)),
        lambda y, X, g, b: g * np.log(expit(X @ b)) + y * np.log(1 - expit(X @ b)) + np.log(np.exp(b[0] * y)),
        lambda y, X, g, b: stats.genextreme.logpdf(y, b[2], X @ b, 3 + b[0]),
        lambda y, X, g, b: stats.genpareto.logsf(y, b[0] - AT[0], scale=np.exp(X @ b)),
        lambda y, X, g, b: stats.truncnorm.logpdf(y, -(X @ b) / (2 + b[0]), np.inf, X @ b, 2 + b[0]),
        lambda y, X, g, b: stats.vonmises.logpdf(y, b[1], X @ b) + stats.lomax.logsf(y, b[0], scale=b[1]),
        lambda y, X, g, b: stats.gamma.cdf(np.where(g, y, np.inf), 2, scale=np.exp(X @ b)),
        lambda y, X, g, b: np.nanmax([X @ b, b[0] * y], axis=0) * np.average([y, y * b[1]], axis=0),
    ],
)
def test_likelihoods(loglik):
    check(esteq.score(loglik), (y0, X0, g0), "factored")
    expected = slopes(lambda b: loglik(y0, X0, g0, b), AT, 1e-5)
    assert_allclose(esteq.score(loglik)(y0, X0, g0, AT), expected, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("shift", [0, 0.5, -30, 1e9])
def test_gammaln_of_many_counts(shift):
    x = np.arange(4000) % 17 + 1.0
    x[-1] += shift
    assert_allclose(elementwise_kernel(sp.gammaln, ())(x), sp.gammaln(x), rtol=0)


@pytest.mark.parametrize("function", [sp.xlogy, sp.xlog1py])
@pytest.mark.parametrize("last", [0.5, 0.0, -1.0, np.nan])
def test_a_product_with_many_logarithms(function, last):
    x, y = np.arange(4000.0)[::-1], np.linspace(0.1, 3, 4000)
    y[-1] = last
    assert_allclose(elementwise_kernel(function, ())(x, y), function(x, y), rtol=1e-14)
