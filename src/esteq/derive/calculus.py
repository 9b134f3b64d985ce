"""Derivatives of ψ that keep the density terms of its jumps."""

from __future__ import annotations

from collections.abc import Sequence

import sympy as sp

from esteq.derive.functions import AtMost, Below, Equal, Indicator, indicator
from esteq.derive.vectors import Entry, Inner, entry, from_terms
from esteq.errors import PsiError

_BROKEN = (sp.floor, sp.ceiling, sp.frac, sp.Mod, sp.atan2, sp.arg, sp.KroneckerDelta, sp.DiracDelta)


class Calculus:
    """Knows which symbols are random, in the user's order, and which are parameters."""

    def __init__(self, random: Sequence[sp.Expr], params: Sequence[sp.Expr]) -> None:
        self.random, self.params = tuple(random), tuple(params)

    def stepped(self, value: sp.Expr, *, inside: bool = False) -> sp.Expr:
        """`value` with every case distinction written by indicators, each in one standard form.

        With `inside`, that goes for the conditions of indicators too, so that every boundary is smooth.
        """
        if not value.args or isinstance(value, Inner | Entry):
            return value
        if isinstance(value, Indicator):
            u = value.args[0]
            return self._oriented(type(value), self.stepped(u, inside=True) if inside else u, inside)
        if isinstance(value, sp.DiracDelta):
            scale, u = self._standard(value.args[0])
            return sp.DiracDelta(u, *value.args[1:]) / abs(scale) if len(value.args) == 1 else value
        if (cases := _as_cases(value)) is not None:
            return self.stepped(cases, inside=inside or isinstance(value, sp.Max | sp.Min))
        return value.func(*(self.stepped(part, inside=inside) for part in value.args))

    def _oriented(self, kind: type[Indicator], u: sp.Expr, inside: bool) -> sp.Expr:
        if inside and (steps := u.atoms(Indicator)):
            step = min(steps, key=sp.default_sort_key)
            on, off = (
                self._oriented(kind, u.xreplace({step: side}), inside) for side in (sp.S.One, sp.S.Zero)
            )
            return step * on + (1 - step) * off
        scale, u = self._standard(u)
        if kind is not Equal and u.has(*self.params):  # ψ has a derivative only if no row is on the boundary
            return AtMost(u) if scale > 0 else 1 - AtMost(u)
        if scale > 0 or kind is Equal:
            return kind(u)
        return 1 - (Below if kind is AtMost else AtMost)(u)

    def _standard(self, u: sp.Expr) -> tuple[sp.Expr, sp.Expr]:
        """A number and `u` over it, in which the first random symbol has coefficient one."""
        u = sp.expand_mul(u, deep=False) if not u.is_Add else sp.Add(*(t.expand(deep=False) for t in u.args))
        parts = sorted(sp.Add.make_args(u), key=lambda term: sp.default_sort_key(term.as_coeff_Mul()[1]))
        lead = next((term for symbol in self.random for term in parts if term.has(symbol)), parts[0])
        scale = lead.as_coeff_Mul()[0] or sp.S.One
        return scale, sp.Add(*(term / scale for term in parts))

    def derivative(self, value: sp.Expr, param: sp.Expr) -> sp.Expr:
        """The derivative of entry i of ψ in entry j of a parameter, with a δ for each jump."""
        for part in value.atoms(*_BROKEN, Equal):
            if part.has(param):
                raise PsiError(
                    f"derive cannot differentiate {part} in {param}. Write each jump with an inequality, "
                    "as in indicator(y <= theta)."
                )
        outside = value.xreplace({part: sp.Dummy() for part in value.atoms(Inner, Entry)})
        if param.is_Matrix and outside.has(param):
            raise PsiError(
                f"A function can take {param} only through an inner product, as in g(X.T @ {param})."
            )
        result = _pointwise(self.stepped(value), param)
        split = self.stepped(value, inside=True)
        for step in split.atoms(AtMost):
            u = step.args[0]
            if u.has(param) and u.has(*self.random):
                jump = split.xreplace({step: sp.S.Zero}) - split.xreplace({step: sp.S.One})
                result += self._on_boundary(jump * _pointwise(u, param), u) * sp.DiracDelta(u)
        return result

    def _on_boundary(self, jump: sp.Expr, u: sp.Expr) -> sp.Expr:
        """`jump` where u = 0. At a kink it is zero."""
        variables = [s for s in self.random if s.is_Symbol] + sorted(u.atoms(Inner), key=str)
        slopes = ((v, u.diff(v)) for v in variables if u.has(v) and v.has(*self.random))
        solved = next(({v: sp.expand_mul(v - u / k)} for v, k in slopes if not k.has(*self.random)), {})
        for other in jump.atoms(Indicator):
            moved = other.args[0].xreplace(solved)
            if sp.simplify(moved) == 0 or (not solved and moved.has(*self.params)):
                raise PsiError(
                    f"derive cannot tell whether psi's boundaries {u} = 0 and {other.args[0]} = 0 are "
                    "distinct. Write each boundary in one way, linear in one of the data."
                )
        jump = self.stepped(jump.xreplace(solved))
        return sp.S.Zero if sp.expand(jump) == 0 else jump


def _as_cases(value: sp.Expr) -> sp.Expr | None:
    """A function that SymPy defines by cases, as a sum over indicators."""
    x = value.args[0]
    match value:
        case sp.Abs():
            return x * (1 - 2 * Below(x))
        case sp.Pow() if x.is_Pow and x.exp.is_even and not value.exp.is_integer:
            return sp.Abs(x.base, evaluate=False) ** (x.exp * value.exp)
        case sp.Pow() if isinstance(x, sp.Abs) and value.exp.is_Integer:
            return x.args[0] ** value.exp * (1 - 2 * Below(x.args[0])) ** (value.exp % 2)
        case sp.sign():
            return 1 - AtMost(x) - Below(x)
        case sp.Heaviside():
            return 1 - AtMost(x) + value.args[1] * (AtMost(x) - Below(x))
        case sp.Max() | sp.Min():
            rest = value.func(*value.args[1:])
            first = AtMost(rest - x if isinstance(value, sp.Max) else x - rest)
            return first * x + (1 - first) * rest
        case sp.Piecewise():
            if value.args[-1].cond is not sp.true:
                raise PsiError(
                    f"{value} is not defined everywhere. Make True the condition of its last case."
                )
            result = sp.S.Zero
            for branch, condition in reversed(value.args):
                holds = indicator(condition)
                result = holds * branch + (1 - holds) * result
            return result
    return None


def _pointwise(value: sp.Expr, param: sp.Expr) -> sp.Expr:
    if param.is_Symbol:
        return value.diff(param)
    result = (
        value.diff(Entry(param)) * Entry(sp.Identity(param.rows)) if value.has(Entry(param)) else sp.S.Zero
    )
    for inner in value.atoms(Inner):
        for word in (inner.args, tuple(factor.T for factor in reversed(inner.args))):
            if word[-1] == param:
                other = from_terms({word[:-1]: sp.S.One}, (1, param.rows))
                result += value.diff(inner) * entry(other)
    return result
