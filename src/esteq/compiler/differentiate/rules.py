"""The derivatives of elementwise functions: autograd's rules, and ours where it has none or they lose digits.

autograd's table of forward rules, `autograd.core.primitive_jvps`, is the one private name that is used. Its rules
are called on recorded values, so no box or trace of autograd's is made, and threads are safe.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import Node, Unrecordable
from esteq.compiler.graph.traced import Traced, as_node

Rule = Callable[..., Any]  # (result, *arguments) -> the derivative in one argument; None is zero
Rules = dict[Callable[..., Any], tuple[Rule | None, ...]]

_STEPS = frozenset(
    [
        *(np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal),
        *(np.sign, np.floor, np.ceil, np.rint, np.round, np.trunc, np.floor_divide, np.heaviside, np.signbit),
    ]
)

_LOG_ROOT_2PI = 0.5 * np.log(2 * np.pi)
_BOXCOX_SERIES = 0.1  # nearer zero the closed form cancels, and ten terms of the series are exact to rounding


def is_step(function: Any) -> bool:
    """Whether an elementwise function is flat between jumps."""
    return getattr(function, "func", function) in _STEPS


def _apply(function: Callable[..., Any], *args: Any) -> Traced:
    return Traced(ops.each(function, *map(as_node, args)))


def _missing(*args: Any) -> None:
    """Stands for a derivative that SciPy's functions cannot express."""


def _chain(a: Any, b: Any) -> Traced:
    return _apply(elementwise.chain, a, b)


_OURS: Rules = {
    np.divide: (lambda ans, x, y: 1.0 / y, lambda ans, x, y: -(ans / y)),
    np.power: (
        lambda ans, x, y: _chain(y, x ** (y - 1.0)),
        lambda ans, x, y: _chain(ans, np.log(x)),
    ),
    np.absolute: (lambda ans, x: np.sign(x),),
    np.sqrt: (lambda ans, x: 0.5 / ans,),
    np.cbrt: (lambda ans, x: 1 / (3 * ans**2),),
    np.hypot: (lambda ans, x, y: x / ans, lambda ans, x, y: y / ans),
    np.copysign: (lambda ans, x, y: np.sign(x) * np.sign(ans), None),
    np.remainder: (lambda ans, x, y: 1.0, lambda ans, x, y: -np.floor(x / y)),
    np.fmod: (lambda ans, x, y: 1.0, lambda ans, x, y: -np.trunc(x / y)),
    np.heaviside: (None, lambda ans, x, at_zero: 1.0 * (x == 0)),
    np.expm1: (lambda ans, x: np.exp(x),),
    np.logaddexp: (
        lambda ans, x, y: _apply(elementwise.logistic, x - y),
        lambda ans, x, y: _apply(elementwise.logistic, y - x),
    ),
    elementwise.logistic: (lambda ans, x: ans * (1.0 - ans),),
    elementwise.log_expit: (lambda ans, x: _apply(elementwise.logistic, -x),),
    elementwise.one_unless_nan: (None,),
    elementwise.shift: (None,),
}
_OURS[np.float_power] = _OURS[np.power]


@cache
def _special() -> Rules:
    from scipy import special as sp

    def density(x: Any) -> Any:
        return np.exp(-0.5 * x**2 - _LOG_ROOT_2PI)

    def gamma_density(a: Any, x: Any) -> Any:
        return _apply(elementwise.gamma_density, a, x)

    def t_density(df: Any, x: Any) -> Any:
        return np.exp(-sp.betaln(0.5, df / 2) - 0.5 * np.log(df) - (df + 1) / 2 * np.log1p(x**2 / df))

    def beta_density(a: Any, b: Any, x: Any) -> Any:
        return np.exp(sp.xlogy(a - 1.0, x) + sp.xlog1py(b - 1.0, -x) - sp.betaln(a, b))

    def beta_slope(a: Any, b: Any) -> Any:
        return sp.digamma(a) - sp.digamma(a + b)

    def boxcox_slope(log: Any, power: Any) -> Any:
        z = power * log
        near = abs(z) < _BOXCOX_SERIES
        series = np.polyval([(k + 1) / sp.gamma(k + 3) for k in range(9, -1, -1)], z)
        z = np.where(near, 1.0, z)
        return log**2 * np.where(near, series, (np.exp(z) * (z - 1) + 1) / z**2)

    def zeta(s: Any, x: Any) -> Any:
        return _apply(elementwise.zeta, s, x)

    return {
        sp.expit: _OURS[elementwise.logistic],
        sp.log_expit: _OURS[elementwise.log_expit],
        sp.logit: (lambda ans, x: 1 / (x * (1.0 - x)),),
        sp.ndtr: (lambda ans, x: density(x),),
        sp.log_ndtr: (lambda ans, x: _apply(elementwise.inverse_mills, x),),
        elementwise.inverse_mills: (lambda ans, x: -_chain(ans, x + ans),),
        sp.ndtri: (lambda ans, x: 1 / density(ans),),
        sp.erf: (lambda ans, x: 2 / np.sqrt(np.pi) * np.exp(-(x**2)),),
        sp.erfc: (lambda ans, x: -2 / np.sqrt(np.pi) * np.exp(-(x**2)),),
        sp.erfcx: (lambda ans, x: 2 * x * ans - 2 / np.sqrt(np.pi),),
        sp.erfinv: (lambda ans, x: np.sqrt(np.pi) / 2 * np.exp(ans**2),),
        sp.erfcinv: (lambda ans, x: -np.sqrt(np.pi) / 2 * np.exp(ans**2),),
        sp.gamma: (lambda ans, x: ans * sp.digamma(x),),
        sp.rgamma: (lambda ans, x: -ans * sp.digamma(x),),
        sp.gammaln: (lambda ans, x: sp.digamma(x),),
        sp.loggamma: (lambda ans, x: sp.digamma(x),),
        sp.digamma: (lambda ans, x: _apply(elementwise.trigamma, x),),
        elementwise.trigamma: (lambda ans, x: _apply(elementwise.tetragamma, x),),
        elementwise.tetragamma: (lambda ans, x: 6 * zeta(4.0, x),),
        elementwise.zeta: (_missing, lambda ans, s, x: -s * zeta(s + 1.0, x)),
        sp.betaln: (lambda ans, a, b: beta_slope(a, b), lambda ans, a, b: beta_slope(b, a)),
        sp.beta: (lambda ans, a, b: ans * beta_slope(a, b), lambda ans, a, b: ans * beta_slope(b, a)),
        sp.binom: (
            lambda ans, n, k: ans * (sp.digamma(n + 1.0) - sp.digamma(n - k + 1.0)),
            lambda ans, n, k: ans * (sp.digamma(n - k + 1.0) - sp.digamma(k + 1.0)),
        ),
        sp.xlogy: (lambda ans, x, y: np.log(y), lambda ans, x, y: _chain(x, 1.0 / y)),
        sp.xlog1py: (lambda ans, x, y: np.log1p(y), lambda ans, x, y: _chain(x, 1 / (1.0 + y))),
        sp.boxcox: (lambda ans, x, k: x ** (k - 1.0), lambda ans, x, k: boxcox_slope(np.log(x), k)),
        sp.entr: (lambda ans, x: -1 - np.log(x),),
        sp.rel_entr: (lambda ans, x, y: np.log(x / y) + 1, lambda ans, x, y: -x / y),
        sp.kl_div: (lambda ans, x, y: np.log(x / y), lambda ans, x, y: 1 - x / y),
        sp.gammainc: (_missing, lambda ans, a, x: gamma_density(a, x)),
        sp.gammaincc: (_missing, lambda ans, a, x: -gamma_density(a, x)),
        elementwise.gamma_density: (
            lambda ans, a, x: _chain(ans, np.log(x) - sp.digamma(a)),
            lambda ans, a, x: _chain(ans, (a - 1.0) / x - 1),
        ),
        sp.betainc: (_missing, _missing, lambda ans, a, b, x: beta_density(a, b, x)),
        sp.stdtr: (_missing, lambda ans, df, x: t_density(df, x)),
        sp.log1p: (lambda ans, x: 1 / (1.0 + x),),
        sp.expm1: _OURS[np.expm1],
        sp.i0: (lambda ans, x: sp.i1(x),),
        sp.i1: (lambda ans, x: (sp.i0(x) + sp.iv(2.0, x)) / 2,),
        sp.i0e: (lambda ans, x: sp.i1e(x) - np.sign(x) * ans,),
        sp.i1e: (lambda ans, x: (sp.i0e(x) + sp.ive(2.0, x)) / 2 - np.sign(x) * ans,),
        sp.iv: (_missing, lambda ans, v, x: (sp.iv(v - 1.0, x) + sp.iv(v + 1.0, x)) / 2),
        sp.ive: (
            _missing,
            lambda ans, v, x: (sp.ive(v - 1.0, x) + sp.ive(v + 1.0, x)) / 2 - np.sign(x) * ans,
        ),
        sp.huber: (
            lambda ans, k, r: np.maximum(abs(r) - k, 0.0),
            lambda ans, k, r: np.clip(r, -k, k),
        ),
        sp.pseudo_huber: (_missing, lambda ans, k, r: r / np.sqrt(1 + (r / k) ** 2)),
    }


@cache
def _from_autograd(function: Callable[..., Any], place: int) -> Rule:
    import autograd.numpy
    from autograd.core import primitive_jvps

    name = getattr(function, "__name__", "")
    primitive = getattr(autograd.numpy, name, None)
    if autograd.numpy.exp not in primitive_jvps:
        raise ImportError("esteq cannot read the derivative rules of this version of autograd.")
    if getattr(np, name, None) is not function or primitive not in primitive_jvps:
        return _missing
    return lambda ans, *args: primitive_jvps[primitive]((place,), (1.0,), ans, args, {})


def slope(node: Node, place: int) -> Node | None:
    """The derivative of an elementwise node in one of its arguments, or None if that is zero."""
    function = node.static
    rules = _OURS.get(function)
    if rules is None and is_step(function):
        return None
    if rules is None and "scipy.special" in sys.modules:
        rules = _special().get(function)
    rule = _from_autograd(function, place) if rules is None else rules[place]
    if rule is _missing:
        name = getattr(function, "__name__", "a function")
        raise Unrecordable(
            f"there is no derivative rule for argument {place + 1} of {name}, at {node.where()}"
        )
    operands = [Traced(ops.floats(arg)) for arg in node.args]
    return None if rule is None else as_node(rule(Traced(node), *operands))
