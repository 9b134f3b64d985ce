"""Two functions that estimating equations need and SymPy lacks."""

from __future__ import annotations

import math
from typing import Any

import sympy as sp

from esteq.errors import InputError


class expit(sp.Function):
    """The logistic function, 1 / (1 + exp(−x)).

    >>> expit(sp.Symbol("x")).diff()
    (1 - expit(x))*expit(x)
    """

    nargs = 1
    is_positive = True

    @classmethod
    def eval(cls, x: sp.Expr) -> sp.Expr | None:
        return 1 / (1 + sp.exp(-x)) if x.is_number else None

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return self * (1 - self)


class Indicator(sp.Function):
    """One where the argument stands in `relation` to zero. Its jump is not part of its derivative."""

    nargs = 1
    is_real = True
    relation: Any

    @classmethod
    def eval(cls, x: sp.Expr) -> sp.Expr | None:
        holds = cls.relation(x, 0)
        return None if holds.is_Relational else sp.Integer(bool(holds))

    @property
    def condition(self) -> sp.Rel:
        parts = sp.Add.make_args(self.args[0])
        right = -sp.Add(*(part for part in parts if part.could_extract_minus_sign()))
        return self.relation(self.args[0] + right, right, evaluate=False)

    def _eval_power(self, exponent: sp.Expr) -> sp.Expr | None:
        return self if exponent.is_positive else None

    def _eval_derivative(self, variable: sp.Expr) -> sp.Expr:
        return sp.S.Zero

    def _latex(self, printer: Any) -> str:
        return rf"\mathbf{{1}}\!\left\{{{printer._print(self.condition)}\right\}}"

    def _sympystr(self, printer: Any) -> str:
        return f"indicator({printer._print(self.condition)})"


class AtMost(Indicator):
    relation = sp.Le


class Below(Indicator):
    relation = sp.Lt


class Equal(Indicator):
    relation = sp.Eq


def indicator(condition: Any) -> sp.Expr:
    """One where a condition holds and zero elsewhere.

    >>> y, theta = sp.symbols("y theta")
    >>> indicator(y <= theta) ** 2
    indicator(y <= theta)
    """
    if condition is sp.true or condition is sp.false:
        return sp.Integer(bool(condition))
    match condition:
        case sp.Le() | sp.Ge():
            return AtMost(condition.lts - condition.gts)
        case sp.Lt() | sp.Gt():
            return Below(condition.lts - condition.gts)
        case sp.Eq():
            return Equal(condition.lhs - condition.rhs)
        case sp.Ne() | sp.Not():
            return 1 - indicator(~condition)
        case sp.And():
            return math.prod(map(indicator, condition.args))
        case sp.Or():
            return 1 - math.prod(1 - indicator(part) for part in condition.args)
        case sp.ITE() | sp.Xor():
            return indicator(condition.to_nnf())
    raise InputError(
        f"indicator needs a condition on symbols, such as y <= theta or sympy.Eq(a, 1); got {condition!r}."
    )
