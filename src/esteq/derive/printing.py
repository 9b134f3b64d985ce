"""Formulas as a statistician writes them: y − μ, not −μ + y."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy as sp
from sympy.printing.latex import LatexPrinter
from sympy.printing.str import StrPrinter


class _Shared:
    _print: Callable[[Any], str]

    def _print_Subs(self, value: sp.Subs) -> str:
        """g′(r), for an undefined function g of one argument."""
        derivative = value.expr
        if isinstance(derivative, sp.Derivative) and derivative.expr.args == tuple(value.variables[:1]):
            name = derivative.expr.func.__name__ + "'" * derivative.derivative_count
            return self._print(sp.Function(name)(*value.point))
        return super()._print_Subs(value)  # type: ignore[misc]

    def _as_ordered_terms(self, value: sp.Expr, order: str | None = None) -> list[sp.Expr]:
        return sorted(value.as_ordered_terms(), key=lambda term: term.could_extract_minus_sign())


class _Text(_Shared, StrPrinter):
    def _print_BlockMatrix(self, value: sp.BlockMatrix) -> str:
        return self._print_MatrixBase(value.blocks)

    def _print_MatrixBase(self, value: sp.MatrixBase) -> str:
        if value.shape == (1, 1):
            return self._print(value[0])
        return "[" + ",\n ".join(f"[{', '.join(map(self._print, row))}]" for row in value.tolist()) + "]"


class _Latex(_Shared, LatexPrinter):
    def _print_Inverse(self, value: sp.Inverse) -> str:
        text = self._print(value.arg)
        return (
            rf"\left({text}\right)^{{-1}}" if value.arg.is_Add or value.arg.is_Mul else f"{{{text}}}^{{-1}}"
        )

    def _print_MatMul(self, value: sp.MatMul) -> str:
        scalar, matrices = value.as_coeff_matrices()
        texts = [rf"\left({self._print(m)}\right)" if m.is_Add else self._print(m) for m in matrices]
        front = {1: "", -1: "- "}.get(scalar, self._print(scalar) + r"\, ")
        return (rf"\left({self._print(scalar)}\right) " if scalar.is_Add else front) + " ".join(texts)

    def _print_BlockMatrix(self, value: sp.BlockMatrix) -> str:
        return self._print_MatrixBase(value.blocks)

    def _print_MatrixBase(self, value: sp.MatrixBase) -> str:
        if value.shape == (1, 1):
            return self._print(value[0])
        rows = (" & ".join(map(self._print, row)) for row in value.tolist())
        return r"\begin{bmatrix}" + r" \\[4pt] ".join(rows) + r"\end{bmatrix}"

    def _print_Identity(self, value: sp.Identity) -> str:
        return "I"


def text(value: Any) -> str:
    return _Text().doprint(value)


def latex(value: Any) -> str:
    return _Latex().doprint(value)
