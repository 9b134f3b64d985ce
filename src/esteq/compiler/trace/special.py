"""The functions of SciPy that bypass NumPy's dispatch, written with ones that do not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special as sp

from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.traced import Traced, as_node, as_traced, concrete
from esteq.compiler.trace import algebra
from esteq.compiler.trace.sums import logsumexp

_MOST_NODES = 2000  # of an integral, whose weights come from an identity matrix of that size


def _zeta(x: Any, q: Any = 1.0) -> Any:
    return Traced(ops.each(elementwise.zeta, as_node(x), as_node(q)))


def _polygamma(n: int, x: Any) -> Any:
    if n <= 1:
        return Traced(ops.each(elementwise.trigamma if n else sp.digamma, ops.floats(as_node(x))))
    return (-1.0) ** (n + 1) * sp.gamma(n + 1.0) * _zeta(n + 1.0, x)


def _unless_negative(value: Any, *counts: Any) -> Any:
    """SciPy's counting functions are zero where a count is negative."""
    for count in counts:
        value = np.where(count < 0, 0.0, value)
    return value


def _log_softmax(x: Any, axis: Any = None) -> Any:
    return x - logsumexp(x, axis, keepdims=True)


def _cholesky(a: Any, lower: bool = False, **ignored: Any) -> Any:
    return algebra.cholesky(a) if lower else algebra.cholesky(as_traced(a).T).T


def _solve_triangular(a: Any, b: Any, lower: bool = False, check_finite: bool = True) -> Any:
    return algebra.solve(np.tril(a) if lower else np.triu(a), b)


def _cho_solve(c_and_lower: tuple[Any, bool], b: Any, check_finite: bool = True) -> Any:
    factor, lower = c_and_lower
    factor = np.tril(factor if lower else factor.T)
    return algebra.solve(factor @ factor.T, b)


def _quadrature(name: str) -> Callable[..., Any]:
    """A rule that is linear in its values, so that its weights are what it gives for the identity."""

    def integrate(y: Any, x: Any = None, *, axis: int = -1, **options: Any) -> Any:
        from scipy import integrate

        y, x = np.moveaxis(as_traced(y), axis, -1), concrete(x, "used as the nodes of an integral")
        if np.ndim(x) > 1 or y.shape[-1] > _MOST_NODES:
            raise NotImplementedError(f"{name} is recorded only on one short grid")
        result = y @ getattr(integrate, name)(np.eye(y.shape[-1]), x=x, **options)
        return np.moveaxis(result, -1, axis) if result.ndim == y.ndim else result

    return integrate


BY_NAME: dict[str, Callable[..., Any]] = {
    **{
        f"scipy.integrate.{name}": _quadrature(name)
        for name in ("simpson", "trapezoid", "cumulative_trapezoid")
    },
    "scipy.special.logsumexp": logsumexp,
    "scipy.special.log_softmax": _log_softmax,
    "scipy.special.softmax": lambda x, axis=None: np.exp(_log_softmax(x, axis)),
    "scipy.special.polygamma": _polygamma,
    "scipy.special.zeta": _zeta,
    "scipy.special.softplus": lambda x: np.logaddexp(0.0, x),
    "scipy.special.factorial": lambda n: _unless_negative(sp.gamma(n + 1.0), n),
    "scipy.special.comb": lambda N, k: _unless_negative(sp.binom(N, k), N, k, N - k),
    "scipy.linalg.toeplitz": lambda c: as_traced(c)[abs(np.subtract.outer(*[np.arange(len(c))] * 2))],
    "scipy.stats.zscore": lambda a, axis=0, ddof=0: (
        (a - np.mean(a, axis, keepdims=True)) / np.std(a, axis, ddof=ddof, keepdims=True)
    ),
    "scipy.linalg.inv": algebra.inverse,
    "scipy.linalg.det": algebra.determinant,
    "scipy.linalg.solve": lambda a, b, assume_a=None: algebra.solve(a, b),
    "scipy.linalg.cho_factor": lambda a, lower=False, **ignored: (_cholesky(a, lower), lower),
    "scipy.linalg.cho_solve": _cho_solve,
    "scipy.linalg.cholesky": _cholesky,
    "scipy.linalg.solve_triangular": _solve_triangular,
}
