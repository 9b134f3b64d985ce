"""Expressions as polynomials in their opaque parts, so that algebra never reaches inside those."""

from __future__ import annotations

from collections import defaultdict

import sympy as sp

from esteq.derive.expectations import Expectation, random_in
from esteq.derive.functions import Indicator
from esteq.derive.vectors import Entry

Polynomial = dict[sp.Expr, sp.Expr]  # from a product of random variables to its constant coefficient
_MOST_VARIABLES = 10  # in more, factoring can take minutes


class Ring:
    """Stands a variable for each function, denominator and residual that it meets."""

    def __init__(self, random: frozenset[sp.Expr] = frozenset()) -> None:
        self.random = random
        self.variables: dict[sp.Expr, sp.Dummy] = {}
        self.meanings: dict[sp.Dummy, sp.Expr] = {}
        self.residuals: set[sp.Dummy] = set()
        self.centred: dict[sp.Expr, sp.Expr] = {}
        self._depends: dict[sp.Expr, frozenset[sp.Expr]] = {symbol: frozenset([symbol]) for symbol in random}

    def variable(self, meaning: sp.Expr) -> sp.Dummy:
        if meaning not in self.variables:
            variable = self.variables[meaning] = sp.Dummy(positive=isinstance(meaning, sp.exp) or None)
            self.meanings[variable], self._depends[variable] = meaning, random_in(meaning, self.random)
        return self.variables[meaning]

    def centre(self, symbol: sp.Symbol, residual: sp.Expr) -> None:
        """From now on write `symbol` by way of `residual`, unless that would be circular."""
        rest = self.masked(symbol - residual)
        if symbol in self.centred or rest.has(symbol):
            return
        variable = self.variable(sp.UnevaluatedExpr(residual))
        self.meanings[variable] = residual
        self.residuals.add(variable)
        change = {symbol: variable + rest}
        self.centred = {old: new.xreplace(change) for old, new in self.centred.items()} | change

    def masked(self, value: sp.Expr) -> sp.Expr:
        if value.is_Symbol or value.is_number:
            return self.centred.get(value, value)
        if value.is_Add or value.is_Mul:
            return value.func(*map(self.masked, value.args))
        if isinstance(value, sp.exp):
            power, rest = value.exp.as_content_primitive()
            sign = -1 if rest.could_extract_minus_sign() else 1
            return self.variable(sp.exp(sign * rest)) ** (sign * power)
        if value.is_Pow and value.exp.is_Integer:
            return self.masked(value.base) ** value.exp if value.exp > 0 else self._reciprocal(value)
        return self.variable(value)

    def _reciprocal(self, value: sp.Pow) -> sp.Expr:
        result = sp.S.One
        for factor in sp.Mul.make_args(factored(value.base)):
            base, power = (factor.base, factor.exp) if factor.is_Pow else (factor, 1)
            opaque = base.is_Add or base in self.centred
            result *= (self.variable(base) if opaque else self.masked(base)) ** (power * value.exp)
        return result

    def unmasked(self, value: sp.Expr) -> sp.Expr:
        return value.xreplace(self.meanings)

    def depends(self, value: sp.Expr) -> frozenset[sp.Expr]:
        """The random symbols behind a masked value."""
        return frozenset().union(*(self._depends.get(variable, ()) for variable in value.free_symbols))

    def polynomial(self, value: sp.Expr) -> Polynomial:
        """A masked value, expanded."""
        result: Polynomial = defaultdict(lambda: sp.S.Zero)
        for term in sp.Add.make_args(sp.expand(value)):
            constant: list[sp.Expr] = []
            varying: list[sp.Expr] = []
            for factor in sp.Mul.make_args(term):
                base = factor.as_base_exp()[0]
                factor = base if isinstance(self.meanings.get(base), Indicator) else factor
                (varying if self.depends(base) else constant).append(factor)
            result[sp.Mul(*varying)] += sp.Mul(*constant)
        return {monomial: constant for monomial, constant in result.items() if constant != 0}

    def is_function(self, variable: sp.Expr) -> bool:
        """Whether a variable is other than a symbol, a residual, an entry of a vector or a δ."""
        plain = variable in self.residuals or variable not in self.meanings
        return not plain and not isinstance(self.meanings[variable], Entry | sp.DiracDelta)


def factored(value: sp.Expr) -> sp.Expr:
    """`value` in lowest terms, with 1 − π preferred to π − 1."""
    ring = Ring()

    def masked(part: sp.Expr) -> sp.Expr:
        if part.is_Add or part.is_Mul or (part.is_Pow and part.exp.is_Integer):
            return part.func(*map(masked, part.args))
        return ring.masked(part)

    ratio = sp.together(masked(value))
    if len(ratio.free_symbols) <= _MOST_VARIABLES:
        ratio = sp.factor(ratio)
    else:
        ratio = sp.factor_terms(sp.expand(sp.numer(ratio))) / sp.denom(ratio)
    factors, sign = [], 1
    for factor in sp.Mul.make_args(ratio):
        base, power = factor.as_base_exp()
        if base.is_Add and power.is_Integer and _reads_backwards(ring.unmasked(base)):
            factor, sign = (-base) ** power, sign * (-1) ** power
        factors.append(ring.unmasked(factor))
    return sp.Mul(sign, *factors)


def _reads_backwards(value: sp.Expr) -> bool:
    """Whether a sum is better negated: π − 1, or E[x]² − E[x²]."""
    if number := value.as_coeff_Add()[0]:
        return bool(number < 0)
    squares = [term for term in value.args if term.is_Pow and isinstance(term.base, Expectation)]
    negative = [term for term in value.args if term.could_extract_minus_sign()]
    return (
        bool(squares) if len(value.args) == 2 and len(negative) == 1 else 2 * len(negative) > len(value.args)
    )
