"""The functions of SciPy that bypass NumPy's dispatch, written with ones that do not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special as sp

from esteq.engine.exact import kernels, ops
from esteq.engine.record import algebra
from esteq.engine.record.arithmetic import logsumexp
from esteq.engine.record.tracer import Traced, as_node, holds_traced

Formulas = dict[str, Callable[..., Any]]

_LOG_2PI = np.log(2 * np.pi)


def _polygamma(n: int, x: Any) -> Any:
    if n <= 1:
        return Traced(ops.each(kernels.trigamma if n else sp.digamma, ops.floats(as_node(x))))
    return (-1.0) ** (n + 1) * sp.gamma(n + 1.0) * sp._ufuncs._zeta(n + 1.0, x)


def _log_softmax(x: Any, axis: Any = None) -> Any:
    return x - logsumexp(x, axis, keepdims=True)


def _cholesky(a: Any, lower: bool = False, **ignored: Any) -> Any:
    return algebra.cholesky(a) if lower else algebra.cholesky(a.T).T


def _solve_triangular(a: Any, b: Any, lower: bool = False, check_finite: bool = True) -> Any:
    return algebra.solve(np.tril(a) if lower else np.triu(a), b)


FUNCTIONS: Formulas = {
    "scipy.special.logsumexp": logsumexp,
    "scipy.special.log_softmax": _log_softmax,
    "scipy.special.softmax": lambda x, axis=None: np.exp(_log_softmax(x, axis)),
    "scipy.special.polygamma": _polygamma,
    "scipy.special.zeta": lambda x, q=1.0: sp._ufuncs._zeta(x, q),
    "scipy.special.softplus": lambda x: np.logaddexp(0.0, x),
    "scipy.special.factorial": lambda n: sp.gamma(n + 1.0),
    "scipy.special.comb": lambda N, k: sp.binom(N, k),
    "scipy.linalg.toeplitz": lambda c: Traced(as_node(c))[abs(np.subtract.outer(*[np.arange(len(c))] * 2))],
    "scipy.linalg.inv": algebra.inverse,
    "scipy.linalg.det": algebra.determinant,
    "scipy.linalg.solve": lambda a, b, assume_a=None: algebra.solve(a, b),
    "scipy.linalg.cholesky": _cholesky,
    "scipy.linalg.solve_triangular": _solve_triangular,
}


def _positive(x: Any, inside: Any, outside: float = -np.inf) -> Any:
    return np.where(x < 0, outside, inside)


def _from_hazard(hazard: Callable[..., Any], logpdf: Callable[..., Any]) -> Formulas:
    """A distribution on the positive numbers, from its cumulative hazard."""
    return {
        "logpdf": lambda x, *shapes: _positive(x, logpdf(x, *shapes)),
        "logsf": lambda x, *shapes: -hazard(np.maximum(x, 0.0), *shapes),
        "sf": lambda x, *shapes: np.exp(-hazard(np.maximum(x, 0.0), *shapes)),
        "cdf": lambda x, *shapes: -np.expm1(-hazard(np.maximum(x, 0.0), *shapes)),
    }


def _symmetric(logpdf: Callable[..., Any], **formulas: Callable[..., Any]) -> Formulas:
    mirrored = {name.replace("cdf", "sf"): _mirrored(formulas[name]) for name in formulas if "cdf" in name}
    return {"logpdf": logpdf, **formulas, **mirrored}


def _mirrored(formula: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *shapes: formula(-x, *shapes)


def _gamma(x: Any, a: Any) -> Any:
    return _positive(x, sp.xlogy(a - 1.0, x) - x - sp.gammaln(a))


def _choose(n: Any, k: Any) -> Any:
    return sp.gammaln(n + 1.0) - sp.gammaln(k + 1.0) - sp.gammaln(n - k + 1.0)


def _probability(p: Any, value: Any) -> Any:
    return np.where((p < 0) | (p > 1), np.nan, value)


# Each is standardised: location zero and scale one.
_DISTRIBUTIONS: dict[str, Formulas] = {
    "norm": _symmetric(lambda x: -0.5 * x**2 - _LOG_2PI / 2, cdf=sp.ndtr, logcdf=sp.log_ndtr, ppf=sp.ndtri),
    "logistic": _symmetric(
        lambda x: sp.log_expit(x) + sp.log_expit(-x), cdf=sp.expit, logcdf=sp.log_expit, ppf=sp.logit
    ),
    "cauchy": _symmetric(
        lambda x: -np.log(np.pi) - np.log1p(x**2), cdf=lambda x: np.arctan2(1.0, -x) / np.pi
    ),
    "laplace": _symmetric(
        lambda x: -abs(x) - np.log(2), cdf=lambda x: np.where(x < 0, np.exp(x) / 2, 1 - np.exp(-x) / 2)
    ),
    "t": _symmetric(
        lambda x, df: -sp.betaln(0.5, df / 2) - np.log(df) / 2 - (df + 1) / 2 * np.log1p(x**2 / df),
        cdf=lambda x, df: sp.stdtr(df, x),
    ),
    "gumbel_r": {"logpdf": lambda x: -x - np.exp(-x), "cdf": lambda x: np.exp(-np.exp(-x))},
    "gumbel_l": {
        "logpdf": lambda x: x - np.exp(x),
        "logsf": lambda x: -np.exp(x),
        "cdf": lambda x: -np.expm1(-np.exp(x)),
    },
    "expon": _from_hazard(lambda x: x, lambda x: -x),
    "weibull_min": _from_hazard(lambda x, c: x**c, lambda x, c: np.log(c) + sp.xlogy(c - 1.0, x) - x**c),
    "fisk": _from_hazard(
        lambda x, c: np.log1p(x**c), lambda x, c: np.log(c) + sp.xlogy(c - 1.0, x) - 2 * np.log1p(x**c)
    ),
    "lognorm": _from_hazard(
        lambda x, s: -sp.log_ndtr(-np.log(x) / s),
        lambda x, s: -0.5 * (np.log(x) / s) ** 2 - np.log(s * x) - _LOG_2PI / 2,
    ),
    "gamma": {"logpdf": _gamma, "cdf": lambda x, a: sp.gammainc(a, x), "sf": lambda x, a: sp.gammaincc(a, x)},
    "chi2": {
        "logpdf": lambda x, df: _gamma(x / 2, df / 2) - np.log(2),
        "cdf": lambda x, df: sp.gammainc(df / 2, x / 2),
    },
    "invgauss": {"logpdf": lambda x, mu: -_LOG_2PI / 2 - 1.5 * np.log(x) - (x / mu - 1) ** 2 / (2 * x)},
    "beta": {
        "logpdf": lambda x, a, b: sp.xlogy(a - 1.0, x) + sp.xlog1py(b - 1.0, -x) - sp.betaln(a, b),
        "cdf": lambda x, a, b: sp.betainc(a, b, x),
    },
    "poisson": {
        "logpmf": lambda k, mu: sp.xlogy(k, mu) - mu - sp.gammaln(k + 1.0),
        "cdf": lambda k, mu: sp.gammaincc(np.floor(k) + 1.0, mu),
        "sf": lambda k, mu: sp.gammainc(np.floor(k) + 1.0, mu),
    },
    "bernoulli": {"logpmf": lambda k, p: _probability(p, sp.xlogy(k, p) + sp.xlog1py(1 - k, -p))},
    "binom": {
        "logpmf": lambda k, n, p: _probability(p, _choose(n, k) + sp.xlogy(k, p) + sp.xlog1py(n - k, -p))
    },
    "nbinom": {
        "logpmf": lambda k, n, p: _probability(p, _choose(k + n - 1, k) + n * np.log(p) + sp.xlog1py(k, -p))
    },
    "geom": {"logpmf": lambda k, p: _probability(p, np.log(p) + sp.xlog1py(k - 1, -p))},
}


def _standard(formulas: Formulas, method: str) -> Callable[..., Any] | None:
    """A method's formula, or one made from its logarithm, its exponential or its complement."""
    if method in formulas:
        return formulas[method]
    if f"log{method}" in formulas:
        return lambda *args: np.exp(formulas[f"log{method}"](*args))
    if method == "sf" and "cdf" in formulas:
        return lambda *args: 1 - formulas["cdf"](*args)
    plain = _standard(formulas, method[3:]) if method.startswith("log") else None
    return plain and (lambda *args: np.log(plain(*args)))


def _multivariate_normal(x: Any, mean: Any = 0.0, cov: Any = 1.0) -> Any:
    if np.ndim(cov) != 2:
        raise NotImplementedError("multivariate_normal is recorded only with a covariance matrix")
    x = x - mean
    distance = np.sum(x @ algebra.inverse(cov) * x, -1)
    return -(distance + 2 * np.sum(np.log(np.diagonal(algebra.cholesky(cov)))) + x.shape[-1] * _LOG_2PI) / 2


class Distribution:
    """Stands for a distribution of `scipy.stats`, frozen at `args` and `options` if there are any."""

    def __init__(self, real: Any, *args: Any, **options: Any) -> None:
        self._real, self._args, self._options = real, args, options

    def __call__(self, *args: Any, **options: Any) -> Distribution:
        return Distribution(self._real, *args, **options)

    def __getattr__(self, method: str) -> Any:
        if not callable(real := getattr(self._real, method)):
            return real

        def evaluate(*args: Any, **options: Any) -> Any:
            args, options = (*args, *self._args), {**options, **self._options}
            recorded = self._recorded(method) if holds_traced([args, *options.values()]) else None
            return (recorded or real)(*args, **options)

        return evaluate

    def _recorded(self, method: str) -> Callable[..., Any] | None:
        if type(self._real).__name__ == "multivariate_normal_gen":
            return _standard({"logpdf": _multivariate_normal}, method)
        formula = _standard(_DISTRIBUTIONS.get(getattr(self._real, "name", ""), {}), method)
        if formula is None:
            return None
        shapes = (self._real.shapes or "").replace(",", " ").split()

        def located(*args: Any, **options: Any) -> Any:
            given = {**dict(zip(["x", *shapes, "loc", "scale"], args, strict=False)), **options}
            x = next(given[name] for name in "xkq" if name in given)
            x, loc, scale, *rest = (
                Traced(ops.floats(as_node(value)))
                for value in (
                    x,
                    given.get("loc", 0),
                    given.get("scale", 1),
                    *(given[name] for name in shapes),
                )
            )
            if "scale" in given:
                scale = scale * np.where(np.isnan(np.log(scale)), np.nan, 1.0)  # SciPy's answer below zero
            if method == "ppf":
                return loc + scale * formula(x, *rest)
            value = formula((x - loc) / scale if "scale" in given else x - loc, *rest)
            if "scale" not in given:
                return value
            return (
                value / scale if method == "pdf" else value - np.log(scale) if method == "logpdf" else value
            )

        return located
