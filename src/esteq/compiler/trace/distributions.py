"""The distributions of `scipy.stats`, which bypass NumPy's dispatch, as formulas that do not.

The common ones are written here, so that they keep their digits and make no comparison. For any other continuous
one, the record follows the methods by which SciPy's subclasses of `rv_continuous` define it, such as `_logpdf`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import special as sp
from scipy.stats import rv_continuous

from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import ancestors, is_at_hand, may_move
from esteq.compiler.graph.traced import Traced, as_node, as_traced, holds_traced
from esteq.compiler.lower.poles import bounds
from esteq.compiler.trace import algebra

Formulas = dict[str, Callable[..., Any]]

_LOG_2PI = np.log(2 * np.pi)
_BEYOND = {"pdf": (0.0, 0.0), "pmf": (0.0, 0.0), "cdf": (0.0, 1.0), "sf": (1.0, 0.0)}  # below, above
_OPEN_AT_ZERO = "lognorm", "invgauss", "invgamma"
_SERIES = 0.05  # nearer zero, the derivative of log(1 + z) / z cancels; twelve terms of its series are exact


def _from_hazard(hazard: Callable[..., Any], logpdf: Callable[..., Any]) -> Formulas:
    """A distribution on the positive numbers, from its cumulative hazard."""
    return {
        "logpdf": logpdf,
        "logsf": lambda x, *shapes: -hazard(x, *shapes),
        "sf": lambda x, *shapes: np.exp(-hazard(x, *shapes)),
        "cdf": lambda x, *shapes: -np.expm1(-hazard(x, *shapes)),
    }


def _symmetric(logpdf: Callable[..., Any], **formulas: Callable[..., Any]) -> Formulas:
    mirrored = {name.replace("cdf", "sf"): _mirrored(formulas[name]) for name in formulas if "cdf" in name}
    return {"logpdf": logpdf, **formulas, **mirrored}


def _mirrored(formula: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *shapes: formula(-x, *shapes)


def _xlogy(x: Any, y: Any) -> Any:
    return x * Traced(y.node.args[0]) if y.node.function is np.exp else sp.xlogy(x, y)


def _gamma(x: Any, a: Any) -> Any:
    return sp.xlogy(a - 1.0, x) - x - sp.gammaln(a)


def _choose(n: Any, k: Any) -> Any:
    return sp.gammaln(n + 1.0) - sp.gammaln(k + 1.0) - sp.gammaln(n - k + 1.0)


def _pareto_hazard(x: Any, c: Any) -> Any:
    """log(1 + cx) / c, which is x where c is zero, and infinite beyond the end of the support."""
    z = c * x
    is_near = abs(z) < _SERIES
    series = x * algebra.polyval(1 / np.arange(12.0, 0, -1), -z)
    return np.where(is_near, series, np.log1p(np.maximum(z, -1.0)) / np.where(is_near, 1.0, c))


def _pareto(x: Any, c: Any) -> Any:
    return np.where(c * x < -1, -np.inf, -(1 + c) * _pareto_hazard(x, c))


def _normal_mass(a: Any, b: Any) -> Any:
    """The probability of an interval, from the tail in which it keeps its digits."""
    return np.where(a > 0, sp.ndtr(-a) - sp.ndtr(-b), sp.ndtr(b) - sp.ndtr(a))


# Each is standardised, with location zero and scale one, and holds inside the support.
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
    "gumbel_r": {
        "logpdf": lambda x: -x - np.exp(-x),
        "logcdf": lambda x: -np.exp(-x),
        "sf": lambda x: -np.expm1(-np.exp(-x)),
    },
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
    "genpareto": _from_hazard(_pareto_hazard, _pareto),
    "genextreme": {
        "logpdf": lambda x, c: _pareto(x, -c) - np.exp(-_pareto_hazard(x, -c)),
        "logcdf": lambda x, c: -np.exp(-_pareto_hazard(x, -c)),
        "sf": lambda x, c: -np.expm1(-np.exp(-_pareto_hazard(x, -c))),
    },
    "truncnorm": {"logpdf": lambda x, a, b: -0.5 * x**2 - _LOG_2PI / 2 - np.log(_normal_mass(a, b))},
    "vonmises": {"logpdf": lambda x, kappa: kappa * (np.cos(x) - 1) - np.log(sp.i0e(kappa)) - _LOG_2PI},
    "gamma": {"logpdf": _gamma, "cdf": lambda x, a: sp.gammainc(a, x), "sf": lambda x, a: sp.gammaincc(a, x)},
    "chi2": {
        "logpdf": lambda x, df: _gamma(x / 2, df / 2) - np.log(2),
        "cdf": lambda x, df: sp.gammainc(df / 2, x / 2),
        "sf": lambda x, df: sp.gammaincc(df / 2, x / 2),
    },
    "invgauss": {"logpdf": lambda x, mu: -_LOG_2PI / 2 - 1.5 * np.log(x) - (x / mu - 1) ** 2 / (2 * x)},
    "beta": {
        "logpdf": lambda x, a, b: sp.xlogy(a - 1.0, x) + sp.xlog1py(b - 1.0, -x) - sp.betaln(a, b),
        "cdf": lambda x, a, b: sp.betainc(a, b, x),
        "sf": lambda x, a, b: sp.betainc(b, a, 1 - x),
    },
    "invgamma": {"logpdf": lambda x, a: -(a + 1) * np.log(x) - 1 / x - sp.gammaln(a)},
    "skewnorm": {"logpdf": lambda x, a: np.log(2) - 0.5 * x**2 - _LOG_2PI / 2 + sp.log_ndtr(a * x)},
    "betabinom": {"logpmf": lambda k, n, a, b: _choose(n, k) + sp.betaln(k + a, n - k + b) - sp.betaln(a, b)},
    "poisson": {
        "logpmf": lambda k, mu: _xlogy(k, mu) - mu - sp.gammaln(k + 1.0),
        "cdf": lambda k, mu: sp.gammaincc(np.floor(k) + 1.0, mu),
        "sf": lambda k, mu: sp.gammainc(np.floor(k) + 1.0, mu),
    },
    "bernoulli": {"logpmf": lambda k, p: sp.xlogy(k, p) + sp.xlog1py(1 - k, -p)},
    "binom": {"logpmf": lambda k, n, p: _choose(n, k) + sp.xlogy(k, p) + sp.xlog1py(n - k, -p)},
    "nbinom": {"logpmf": lambda k, n, p: _choose(k + n - 1, k) + n * np.log(p) + sp.xlog1py(k, -p)},
    "geom": {"logpmf": lambda k, p: np.log(p) + sp.xlog1py(k - 1, -p)},
}


def _standard(formulas: Formulas, method: str) -> Callable[..., Any] | None:
    """A method's formula, or one made from its logarithm or its exponential."""
    if method in formulas:
        return formulas[method]
    if f"log{method}" in formulas:
        return lambda *args: np.exp(formulas[f"log{method}"](*args))
    plain = _standard(formulas, method[3:]) if method.startswith("log") else None
    return plain and (lambda *args: np.log(plain(*args)))


def _overrides(real: Any, name: str) -> bool:
    """Whether a continuous distribution has a method of its own by this name."""
    return isinstance(real, rv_continuous) and getattr(type(real), name) is not getattr(rv_continuous, name)


def _formulas(real: Any) -> Formulas:
    if (name := getattr(real, "name", "")) in _DISTRIBUTIONS:
        return _DISTRIBUTIONS[name]
    methods = "pdf", "cdf", "sf", "logpdf", "logcdf", "logsf"
    found = {method: getattr(real, f"_{method}") for method in methods if _overrides(real, f"_{method}")}
    return {"sf": real._sf} | found if "cdf" in found else found  # that is 1 − cdf


def _multivariate_normal(x: Any, mean: Any = 0.0, cov: Any = 1.0) -> Any:
    x, mean, cov = map(as_traced, (x, mean, cov))
    if cov.ndim != 2:
        cov = cov * np.eye(mean.shape[-1])
    x = x - mean
    distance = np.sum(x @ algebra.inverse(cov) * x, -1)
    return -(distance + 2 * np.sum(np.log(np.diagonal(algebra.cholesky(cov)))) + x.shape[-1] * _LOG_2PI) / 2


def _otherwise(is_outside: Any, constant: float, value: Any) -> Any:
    """`constant` where `is_outside`. The choice is left out of the record if the data show that it is never made."""
    node = is_outside.node
    if not may_move(node) and is_at_hand(ancestors([node])) and not node.value().any():
        return value
    return np.where(is_outside, constant, value)


def _support(real: Any, shapes: list[Any]) -> tuple[Any, Any]:
    """The limits of the standardised distribution, but for those that its formula has within it."""
    if real.name in ("genpareto", "genextreme", "vonmises"):
        return 0.0 if real.name == "genpareto" else -np.inf, np.inf
    return real._get_support(*shapes)


def _inside(real: Any, method: str, x: Any, scale: Any, shapes: list[Any], value: Any) -> Any:
    """`value`, but for SciPy's own constants outside the support. `x` is not yet divided by its scale."""
    below, above = _BEYOND[method.removeprefix("log")]
    if method.startswith("log"):
        below, above = (0.0 if limit else -np.inf for limit in (below, above))
    low, high = _support(real, shapes)
    if isinstance(low, Traced) or low not in (0, -np.inf):
        value = _otherwise(x < low * scale, below, value)
    elif low == 0:  # whatever the scale, so that the comparison does not depend on the parameters
        value = _otherwise(x <= 0 if real.name in _OPEN_AT_ZERO else x < 0, below, value)
    if isinstance(high, Traced) or high < np.inf:
        value = _otherwise(x > high * scale, above, value)
    return _otherwise(x > np.floor(x), below, value) if method.endswith("pmf") else value


def _possible(real: Any, given: dict[str, Any], shapes: list[Any]) -> Any:
    """One, or NaN where a parameter is outside its domain. A root makes no comparison, which counts as a jump."""
    has_own_domain = _overrides(real, "_argcheck")
    roots = [np.where(real._argcheck(*shapes), 0.0, np.nan)] if has_own_domain else []
    for name, x in given.items():
        if name == "scale" or not (has_own_domain or name in ("x", "loc")):
            low, high = bounds(x.node)
            if low < 0 or (name == "p" and high > 1):
                roots.append(np.sqrt(x * (1 - x) if name == "p" else x))
    return Traced(ops.each(elementwise.one_unless_nan, as_node(sum(roots)))) if roots else 1.0


def _evaluate(real: Any, method: str, formula: Callable[..., Any], *args: Any, **options: Any) -> Any:
    names = (real.shapes or "").replace(",", " ").split()
    given = dict(zip(["x", *names, "loc", "scale"], args, strict=False)) | options
    given = {"x" if name in ("k", "q") else name: Traced(ops.floats(as_node(x))) for name, x in given.items()}
    x, loc, scale = given["x"], given.get("loc", 0.0), given.get("scale", 1.0)
    shapes = [given[name] for name in names]
    if method == "ppf":
        return (loc + scale * formula(x, *shapes)) * _possible(real, given, shapes)
    x = x - loc
    value = _inside(real, method, x, scale, shapes, formula(x / scale if "scale" in given else x, *shapes))
    if "scale" in given and method.endswith("pdf"):
        value = value / scale if method == "pdf" else value - np.log(scale)
    return value * _possible(real, given, shapes)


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
        formula = _standard(_formulas(self._real), method)
        if formula is None:
            return None
        return partial(_evaluate, self._real, method, formula)
