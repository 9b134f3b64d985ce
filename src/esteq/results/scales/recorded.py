"""The working scale of a function that ends in an inverse link, read from the function's record.

Each entry of each value in the record is described, where it can be, as (a·h + b) / (c·h + d), with h
an inverse link of some inner value u. Such linear fractions stay linear fractions under arithmetic
with constants, and those over one denominator under arithmetic with each other. So `1 / (1 + exp(-x))`,
`exp(x) / (1 + exp(x))` and `tanh(x)` are all found to be logistic, with no list of spellings.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.graph import elementwise
from esteq.compiler.graph.nodes import BETA, Node, ancestors
from esteq.linalg.tolerances import EPS
from esteq.results.scales.scale import CLOGLOG, IDENTITY, LOG, LOGIT, PROBIT, Scale

CONSTANT = -1  # in place of a link: the entry is b / d
ROUNDING = 64 * EPS  # numbers this close, relatively, are one number computed in two ways
NUDGE = 1e-6  # the relative move of the parameters that tells equal inner values from identical ones
_REARRANGING = ("reshape", "transpose", "broadcast", "slice", "take", "concatenate")


class Value(NamedTuple):
    """A node's entries at the estimates, and at a point beside them."""

    here: Array
    nudged: Array

    def times(self, factor: Any) -> Value:
        return Value(factor * self.here, factor * self.nudged)


class Form(NamedTuple):
    """(a·h + b) / (c·h + d) for each entry. Where `link` is IDENTITY, no such form is known."""

    link: Any
    inner: Any = 0.0
    nudged: Any = 0.0  # the inner value at the second point, by which two of them are told apart
    a: Any = 1.0
    b: Any = 0.0
    c: Any = 0.0
    d: Any = 1.0


_UNKNOWN = Form(IDENTITY)


def _of(link: int, inner: Value, **coefficients: Any) -> Form:
    return Form(link, inner.here, inner.nudged, **coefficients)


def _constant(value: Any) -> Form:
    return Form(CONSTANT, a=0.0, b=value)


def _where(chosen: Any, yes: Form, no: Form = _UNKNOWN) -> Form:
    count = np.count_nonzero(chosen)
    if count in (0, np.size(chosen)):
        return yes if count else no
    return Form(*(np.where(chosen, *pair) for pair in zip(yes, no, strict=True)))


def _close(x: Any, y: Any) -> Any:
    return abs(x - y) <= ROUNDING * abs(x)


def _sum(x: Any, y: Any) -> Any:
    """x + y, and exactly zero where they cancel: whether zero is in a function's range turns on it."""
    return np.where(_close(x, -y), 0.0, x + y)


def _same_inner(x: Form, y: Form) -> Any:
    return (x.link == y.link) & _close(x.nudged, y.nudged)


def _ratio(first: tuple[Any, Any], second: tuple[Any, Any]) -> Any:
    """The constant ratio of two linear functions of h, or NaN."""
    (a, b), (c, d) = first, second
    return np.where(_close(a * d, b * c), np.divide(a * c + b * d, c * c + d * d), np.nan)


def _scaled(x: Form, factor: Any) -> Form:
    return x._replace(a=factor * x.a, b=factor * x.b)


def _reciprocal(x: Form) -> Form:
    return x._replace(a=x.c, b=x.d, c=x.a, d=x.b)


def _exponential(x: Form) -> tuple[Any, Any, Value]:
    """Whether x is factor · exp(v), with the factor and v."""
    rising, falling = (x.b == 0) & (x.c == 0), (x.a == 0) & (x.d == 0)
    factor = np.where(rising, np.divide(x.a, x.d), np.divide(x.b, x.c))
    return (
        (x.link == LOG) & (rising | falling),
        factor,
        Value(x.inner, x.nudged).times(np.where(rising, 1, -1)),
    )


def _add(x: Form, y: Form) -> Form:
    """A constant is added to a form, or two forms of one h that have one denominator."""
    x, y = _where(x.link == CONSTANT, y, x), _where(x.link == CONSTANT, x, y)
    shift, ratio = np.divide(y.b, y.d), _ratio((x.c, x.d), (y.c, y.d))
    shifted = x._replace(a=_sum(x.a, shift * x.c), b=_sum(x.b, shift * x.d))
    joined = x._replace(a=_sum(x.a, ratio * y.a), b=_sum(x.b, ratio * y.b))
    return _where(y.link == CONSTANT, shifted, _where(_same_inner(x, y) & np.isfinite(ratio), joined))


def _multiply(x: Form, y: Form) -> Form:
    """Exponentials add their inner values. Two forms of one h must cancel a factor, or one be a constant."""
    (pure_x, factor_x, u), (pure_y, factor_y, v) = _exponential(x), _exponential(y)
    product = _where(pure_x & pure_y, Form(LOG, u.here + v.here, u.nudged + v.nudged, factor_x * factor_y))
    for one, other in (x, y), (y, x):
        ratio = _ratio((other.a, other.b), (one.c, one.d))  # one's denominator cancels other's numerator
        cancelled = _scaled(one._replace(c=other.c, d=other.d), ratio)
        product = _where(_same_inner(x, y) & np.isfinite(ratio), cancelled, product)
        product = _where(other.link == CONSTANT, _scaled(one, np.divide(other.b, other.d)), product)
    return product


def _to_power(x: Form, exponent: Any) -> Form:
    pure, factor, inner = _exponential(x)
    power = _where(pure, _of(LOG, inner.times(exponent), a=np.power(factor, exponent)))
    return _where(exponent == 1, x, _where(exponent == -1, _reciprocal(x), power))


def _exp(x: Form, value: Value) -> Form:
    """exp(x), which for x = −exp(u) is the complement of the inverse of cloglog."""
    pure, factor, inner = _exponential(x)
    survival = _of(CLOGLOG, Value(*(part + np.log(-factor) for part in inner)), a=-1.0, b=1.0)
    return _where(pure & (factor < 0), survival, _of(LOG, value))


def _power(base: Form, exponent: Form, base_value: Value, value: Value) -> Form:
    logarithm = np.log(base_value.here)
    of_constant = _where(base.link == CONSTANT, _exp(_scaled(exponent, logarithm), value.times(logarithm)))
    return _where(exponent.link == CONSTANT, _to_power(base, value.here), of_constant)


Rule = Callable[..., Form]  # of the arguments' forms, and then of their values


@cache
def _inverse_links() -> dict[Any, Rule]:
    """The functions that start a form."""
    from scipy import special

    def in_base(base: float, x: Form, value: Value) -> Form:
        return _power(_constant(base), x, Value(np.array(base), np.array(base)), value)

    return {
        np.exp: _exp,
        **dict.fromkeys([np.expm1, special.expm1], lambda x, v: _add(_exp(x, v), _constant(-1.0))),
        **dict.fromkeys([np.exp2, special.exp2], partial(in_base, 2.0)),
        special.exp10: partial(in_base, 10.0),
        **dict.fromkeys([np.power, np.float_power], _power),
        **dict.fromkeys([special.expit, elementwise.logistic], lambda x, v: _of(LOG, v, c=1.0)),
        np.tanh: lambda x, v: _of(LOG, v.times(2), b=-1.0, c=1.0),
        special.ndtr: lambda x, v: _of(PROBIT, v),
        special.erf: lambda x, v: _of(PROBIT, v.times(np.sqrt(2)), a=2.0, b=-1.0),
        special.erfc: lambda x, v: _of(PROBIT, v.times(-np.sqrt(2)), a=2.0),
    }


# The functions that carry a form on.
_ARITHMETIC: dict[Any, Rule] = {
    np.add: lambda x, y, *_: _add(x, y),
    np.subtract: lambda x, y, *_: _add(x, _scaled(y, -1.0)),
    np.multiply: lambda x, y, *_: _multiply(x, y),
    np.divide: lambda x, y, *_: _multiply(x, _reciprocal(y)),
    np.negative: lambda x, _: _scaled(x, -1.0),
    np.reciprocal: lambda x, _: _reciprocal(x),
    np.square: lambda x, _: _to_power(x, 2.0),
    np.sqrt: lambda x, _: _to_power(x, 0.5),
    **dict.fromkeys([np.positive, elementwise.as_float, np.round], lambda x, _: x),
    np.where: lambda _, x, y, chosen, *values: _where(chosen.here, x, y),
    np.maximum: lambda x, y, u, v: _where(u.here >= v.here, x, y),
    np.minimum: lambda x, y, u, v: _where(u.here <= v.here, x, y),
}


def _function(node: Node) -> Any:
    """The elementwise function that a node applies, without its options; None for another operation."""
    return getattr(node.static, "func", node.static) if node.kind == "each" else None


def _rule(node: Node) -> Rule | None:
    return _ARITHMETIC.get(_function(node)) or _inverse_links().get(_function(node))


def _is_opaque(node: Node) -> bool:
    """Whether no form of the node follows from those of its arguments."""
    return node.deps < BETA or not (node.kind in _REARRANGING or _rule(node))


def _nudged(at: Array, tags: Array) -> Array:
    return at + NUDGE * tags * np.where(at == 0, 1, at)


def _values(record: Node, tags: Array) -> dict[Node, Value]:
    values: dict[Node, Value] = {}
    for node in ancestors([record], lambda node: node.deps < BETA):
        if node.deps < BETA:
            values[node] = Value(node.value(), node.value())
        elif not node.args:  # the parameters
            at = node.value()
            values[node] = Value(at, _nudged(at, tags))
        else:
            points = zip(*(values[arg] for arg in node.args), strict=True)
            values[node] = Value(*(node.runner()(*arguments) for arguments in points))
    return values


def _of_parameters(scale: Scale, tags: Array, value: Value) -> Form:
    """The parameters start in the forms that their own scales give them."""
    inner, odds = scale.inner - scale.origin, np.exp(scale.origin)
    logistic = Form(LOG, inner, inner, odds * scale.high, scale.low, odds)
    form = _where(
        scale.link == LOGIT, logistic, Form(scale.link, scale.inner, 0.0, scale.high - scale.low, scale.low)
    )
    return _where(tags == 0, _constant(value.here), form._replace(nudged=_nudged(inner, tags)))


def _rearranged(node: Node, forms: list[Form], values: list[Value]) -> Form:
    """An operation that only moves entries about moves their forms alike."""
    moved, positions = (node.args[:1], [values[1].here]) if node.kind == "take" else (node.args, [])

    def field(parts: tuple[Any, ...]) -> Any:
        if len(parts) == 1 and not np.ndim(parts[0]):  # the same for every entry
            return parts[0]
        return node.runner()(*map(np.broadcast_to, parts, (arg.shape for arg in moved)), *positions)

    return Form(*map(field, zip(*forms[: len(moved)], strict=True)))


def _as_scale(form: Form, plain: Scale) -> Scale:
    """A form is a scale if it is linear in h, or is a fraction of exp(u) with no pole, which is logistic."""
    falling = (form.link == LOG) & (form.d == 0)  # it is linear in exp(−u)
    form = _where(falling, Form(LOG, -form.inner, 0.0, form.b, form.a, form.d, form.c), form)
    link, inner, _, a, b, c, d = np.broadcast_arrays(*form, plain.inner)[:-1]
    logistic = (link == LOG) & (c * d > 0)
    shift = np.log(c / d)
    found = Scale(np.full(link.shape, LOGIT), inner + shift, b / d, a / c, shift).where(
        logistic, Scale(link, inner, b / d, _sum(a, b) / d, np.zeros(link.shape))
    )
    finite = np.isfinite(found.inner) & np.isfinite(found.high - found.low)
    return found.where((link > IDENTITY) & (logistic | (c == 0)) & finite & (found.low != found.high), plain)


def has_link(record: Node) -> bool:
    """Whether any entry of a record may end in an inverse link."""
    return any(_function(node) in _inverse_links() for node in ancestors([record], _is_opaque))


def recorded_scale(record: Node, value: Array, given: Scale, tags: Array) -> Scale:
    """The scale of each entry of a record, whose parameters have the `given` scales.

    `tags` has a number near 1 for each parameter, which only copies of it share, and 0 for a fixed one.
    """
    forms: dict[Node, Form] = {}
    with np.errstate(all="ignore"):
        values = _values(record, tags)
        for node in ancestors([record], _is_opaque):
            if node.deps < BETA:
                forms[node] = _constant(values[node].here)
            elif not node.args:
                forms[node] = _of_parameters(given, tags, values[node])
            elif _is_opaque(node):
                forms[node] = _UNKNOWN
            else:
                forms[node] = _applied(node, [forms[arg] for arg in node.args], values)
        return _as_scale(forms[record], Scale.of("identity", value))


def _applied(node: Node, forms: list[Form], values: dict[Node, Value]) -> Form:
    arguments = [values[arg] for arg in node.args]
    if (rule := _rule(node)) is None:
        return _rearranged(node, forms, arguments)
    constant = np.all(np.broadcast_arrays(*(form.link == CONSTANT for form in forms)), axis=0)
    return _where(constant, _constant(values[node].here), rule(*forms, *arguments))
