"""Refuse a symbolic ψ whose symbols or shapes do not fit its data and parameters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from esteq.derive.assumptions import exact
from esteq.derive.expectations import Covariance, Expectation
from esteq.derive.printing import text
from esteq.derive.vectors import Vector, product, size, symbols_of
from esteq.errors import IdentificationError, InputError, PsiError, listing


def equations_in(psi: Any) -> tuple[sp.Expr, ...]:
    items = list(psi) if isinstance(psi, list | tuple | sp.MatrixBase) else [psi]
    equations: list[sp.Expr] = []
    for item in items:
        if isinstance(item, list | tuple | sp.MatrixBase):
            equations += equations_in(item)
        elif not isinstance(item, sp.Expr):
            raise InputError(f"psi must be a SymPy expression or a list of them, not {type(item).__name__}.")
        elif item.has(Expectation, Covariance):
            raise PsiError(f"{item} holds a moment. Give that moment a parameter and an equation of its own.")
        else:
            equations.append(product(1, exact(item)))
    return tuple(equations)


def check_symbols(equations: Sequence[sp.Expr], *declared: tuple[sp.Expr, ...]) -> None:
    data, params, constants = declared
    everything = [*data, *params, *constants]
    if not data or not params:
        raise InputError("derive needs at least one symbol in data and one in params.")
    if repeated := [str(symbol) for symbol, count in Counter(everything).items() if count > 1]:
        raise InputError(f"{listing(repeated)} is listed more than once in data, params and constants.")
    used = symbols_of(sp.Tuple(*equations))
    check_distinct(used | set(everything))
    if stray := sorted(map(str, used - set(everything))):
        raise InputError(f"psi holds {listing(stray)}. List each symbol in data, params or constants.")
    if ignored := [str(param) for param in params if param not in used]:
        raise IdentificationError(f"psi does not depend on {listing(ignored)}.")
    plain = all(isinstance(symbol, sp.Symbol | Vector) for symbol in used)
    if not plain or sp.Tuple(*equations).has(MatrixElement, sp.Trace, sp.Determinant, sp.MatPow):
        raise PsiError(
            "psi may hold scalars, whole vectors from esteq.derive.vector, and their inner products."
        )


def weight_in(weight: Any, equations: Sequence[sp.Expr], params: Sequence[sp.Expr]) -> sp.Expr | None:
    """The weight matrix, with a row for each equation, or None for the efficient one."""
    if weight is None:
        return None
    if not has_surplus(equations, params):
        raise InputError("weight= changes nothing unless there are more equations than parameters.")
    rows = sum(size(equation)[0] for equation in equations)
    written_out = isinstance(weight, sp.MatrixBase)
    if not (written_out or (isinstance(weight, sp.MatrixExpr) and len(equations) == 1)):
        raise InputError(
            "weight= is a sympy.Matrix for scalar equations, or a matrix expression such as E(Z @ Z.T)**-1 "
            f"for one vector equation; got {weight!r}."
        )
    if weight.shape != (rows, rows):
        raise InputError(f"weight= has shape {weight.shape}, but there are {rows} equations.")
    if written_out and sp.simplify(weight - weight.T) != sp.zeros(rows):
        raise InputError("weight= must be symmetric.")
    return exact(sp.ImmutableMatrix(weight)) if written_out else weight


def check_distinct(symbols: set[sp.Expr]) -> None:
    if twins := [name for name, count in Counter(map(str, symbols)).items() if count > 1]:
        raise InputError(
            f"Two different symbols are named {listing(twins)}, as when one is declared positive and the "
            "other is not. Create each symbol once."
        )


def has_surplus(equations: Sequence[sp.Expr], params: Sequence[sp.Expr]) -> bool:
    """Whether there may be more equations than parameters, as with q instruments for p coefficients."""
    surplus = sum(size(equation)[0] for equation in equations) - sum(size(param)[0] for param in params)
    return not sp.sympify(surplus).is_nonpositive


def check_shapes(equations: Sequence[sp.Expr], params: Sequence[sp.Expr]) -> None:
    if has_surplus(equations, params) and all(size(equation)[1] == 1 for equation in equations):
        return
    if len(equations) != len(params):
        raise PsiError(f"psi has {len(equations)} equations for {len(params)} parameters. Give one for each.")
    for equation, param in zip(equations, params, strict=True):
        if size(equation) != size(param):
            raise PsiError(
                f"The equation {text(equation)} has shape {size(equation)}, but its parameter {param} has "
                f"shape {size(param)}. List the equations in the order of the parameters."
            )
