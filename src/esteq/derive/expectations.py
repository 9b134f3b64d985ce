"""Expectations, variances and densities, as symbols."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import sympy as sp
from sympy.core.kind import NumberKind

from esteq.derive.printing import latex, text
from esteq.derive.vectors import from_terms, product, size, terms, transposed
from esteq.errors import InputError


class Expectation(sp.Expr):
    """The mean of `integrand` when the symbols in `given` are held fixed."""

    @property
    def integrand(self) -> sp.Expr:
        return self.args[0]

    @property
    def given(self) -> frozenset[sp.Expr]:
        return frozenset(self.args[1])

    def doit(self, **hints: Any) -> Expectation:
        return self

    def _latex(self, printer: Any, exp: str | None = None) -> str:
        given = ", ".join(map(printer._print, self.args[1]))
        inside = latex(self.integrand) + (given and rf" \,\middle|\, {given}")
        return rf"\operatorname{{E}}\!\left[{inside}\right]" + (f"^{{{exp}}}" if exp else "")

    def _sympystr(self, printer: Any) -> str:
        given = ", ".join(map(printer._print, self.args[1]))
        return f"E[{text(self.integrand)}{given and ' | '}{given}]"


class ScalarMean(Expectation):
    is_commutative = is_real = True
    kind = NumberKind


class MatrixMean(Expectation, sp.MatrixExpr):
    @property
    def shape(self) -> tuple[sp.Expr, sp.Expr]:
        return self.integrand.shape

    def _eval_transpose(self) -> MatrixMean:
        return MatrixMean(transposed(self.integrand), self.args[1])

    def _eval_inverse(self) -> sp.Inverse:
        return sp.Inverse(self)


class Covariance(sp.Expr):
    """Cov(left, right | given), which only an assumption may hold."""

    is_commutative = True

    def _printed(self, printer: Any) -> tuple[str, str, str]:
        left, right, given = self.args
        name, inside = ("Var", [left]) if left == right else ("Cov", [left, right])
        return name, ", ".join(map(printer._print, inside)), ", ".join(map(printer._print, given))

    def _latex(self, printer: Any) -> str:
        name, inside, given = self._printed(printer)
        given = given and rf" \,\middle|\, {given}"
        return rf"\operatorname{{{name}}}\!\left[{inside}{given}\right]"

    def _sympystr(self, printer: Any) -> str:
        name, inside, given = self._printed(printer)
        return f"{name}[{inside}{given and ' | '}{given}]"


def E(value: Any, given: Any = ()) -> sp.Expr:
    """The expectation of a scalar, vector or matrix, conditional on the symbols in `given`.

    >>> y, x = sp.symbols("y x")
    >>> E(y**2, given=x)
    E[y**2 | x]
    """
    value = _operand(value)
    kind = MatrixMean if value.is_Matrix else ScalarMean
    return kind(value, sp.Tuple(*symbols_in(given, "given")))


def Var(value: Any, given: Any = ()) -> sp.Expr:
    """The variance of a scalar or vector, conditional on the symbols in `given`, for an assumption.

    >>> Var(*sp.symbols("y x"))
    Var[y | x]
    """
    return Cov(value, value, given)


def Cov(left: Any, right: Any, given: Any = ()) -> sp.Expr:
    """The covariance of two scalars or vectors, conditional on the symbols in `given`, for an assumption.

    >>> Cov(*sp.symbols("y x"))
    Cov[y, x]
    """
    return Covariance(_operand(left), _operand(right), sp.Tuple(*symbols_in(given, "given")))


def density(value: Any, at: Any, given: Any = ()) -> sp.Expr:
    """The density of `value` at a point, which is E[δ(value − at)]. The bread of a ψ that jumps holds one.

    >>> density(*sp.symbols("y z"))
    E[DiracDelta(y - z)]
    """
    return E(sp.DiracDelta(_operand(value) - at), given)


def outer(left: sp.Expr, right: sp.Expr) -> sp.Expr:
    return product(left, transposed(right))


def random_in(value: sp.Basic, random: frozenset[sp.Expr]) -> frozenset[sp.Expr]:
    """The random symbols that a value varies with: an expectation varies only with what it is given."""
    if isinstance(value, Expectation):
        return value.given
    if not value.has(Expectation):
        return random & value.free_symbols
    return frozenset().union(*(random_in(part, random) for part in value.args))


def symbols_in(symbols: Any, what: str) -> tuple[sp.Expr, ...]:
    """One symbol or several, as a tuple."""
    several = isinstance(symbols, Iterable | sp.MatrixBase) and not isinstance(symbols, str)
    found = tuple(symbols) if several else (symbols,)
    for symbol in found:
        if not isinstance(symbol, sp.Symbol | sp.MatrixSymbol):
            raise InputError(
                f"{what} takes symbols from sympy.symbols or esteq.derive.vector; got {symbol!r}."
            )
    return found


def _operand(value: Any) -> sp.Expr:
    if isinstance(value, sp.Or):
        raise InputError("Write a conditional moment as E(y, given=x), not E(y | x).")
    if not isinstance(value, sp.Expr | int | float) or isinstance(value, sp.MatrixBase):
        raise InputError(
            f"A moment takes one expression in scalars or esteq.derive.vector symbols; got {value!r}."
        )
    value = sp.sympify(value)
    return from_terms(terms(value), size(value))
