"""From formulas to functions in plain NumPy."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef
from sympy.printing.numpy import SciPyPrinter

from esteq.derive.checks import has_surplus
from esteq.derive.functions import Indicator
from esteq.derive.vectors import Inner, terms
from esteq.errors import InputError, listing

_SETTINGS = {"fully_qualified_modules": False, "inline": True}  # as lambdify makes its own printer


class _Printer(SciPyPrinter):
    """Writes cases with `where`, which the engine can record."""

    def _call(self, name: str, *parts: Any) -> str:
        texts = (part if isinstance(part, str) else self._print(part) for part in parts)
        return f"{self._module_format(name)}({', '.join(texts)})"

    def _print(self, value: Any, **keywords: Any) -> str:
        if isinstance(value, Indicator):
            return self._call("numpy.where", value.condition, "1.0", "0.0")
        if isinstance(value, sp.And | sp.Or | sp.Max | sp.Min):
            name = {sp.And: "logical_and", sp.Or: "logical_or", sp.Max: "maximum", sp.Min: "minimum"}
            return reduce(lambda a, b: self._call(f"numpy.{name[value.func]}", a, b), value.args)
        return super()._print(value, **keywords)

    def _print_Piecewise(self, value: sp.Piecewise) -> str:
        *cases, last = value.args
        return reduce(lambda rest, c: self._call("numpy.where", c.cond, c.expr, rest), cases[::-1], last.expr)

    def _print_expit(self, value: sp.Expr) -> str:
        return self._call("scipy.special.expit", *value.args)

    def _print_Rational(self, value: sp.Rational) -> str:
        return f"({float(value)!r})"

    _print_Half = _print_Rational


def compiled(value: sp.Expr, symbols: Sequence[sp.Expr], rows: Sequence[sp.Expr]) -> Callable[..., Any]:
    """A scalar as a function of `symbols`, of which those in `rows` have a row for each observation."""
    if unknown := value.atoms(AppliedUndef, sp.DiracDelta):
        raise InputError(
            f"{listing(sorted(map(str, unknown)))} has no numeric value. Write its formula instead."
        )
    inners = sorted(value.atoms(Inner), key=str)
    plain = {part: sp.Symbol(f"x{place}") for place, part in enumerate([*inners, *symbols])}
    with sp.evaluate(False):
        renamed = value.xreplace(plain)
    function = sp.lambdify(list(plain.values()), renamed, ["scipy", "numpy"], printer=_Printer(_SETTINGS))
    pairs = [
        (symbols.index(row.T), symbols.index(column)) for row, column in (inner.args for inner in inners)
    ]
    varies = [symbol in rows for symbol in symbols]

    def inner(values: Sequence[Any], a: int, b: int) -> Any:
        if varies[a] and varies[b]:
            return np.sum(values[a] * values[b], axis=1)
        return values[b] @ values[a] if varies[b] else values[a] @ values[b]

    return lambda *values: function(*(inner(values, a, b) for a, b in pairs), *values)


def numeric_psi(
    equations: Sequence[sp.Expr],
    data: Sequence[sp.Expr],
    params: Sequence[sp.Expr],
    constants: Mapping[sp.Expr, Any],
) -> Callable[..., Any]:
    """ψ(*data, θ), with θ a number, a flat vector or a dict by name."""
    used = [constant for constant in constants if any(equation.has(constant) for equation in equations)]
    if missing := [str(constant) for constant in used if constants[constant] is None]:
        raise InputError(
            f"A numeric psi needs the value of {listing(missing)}: pass constants={{{missing[0]}: ...}}."
        )
    symbols, fixed = [*data, *params, *used], [np.asarray(constants[constant], float) for constant in used]
    blocks = [
        [
            (compiled(scalar, symbols, data), scalar.has(*data), symbols.index(word[0]) if word else None)
            for word, scalar in terms(equation).items()
        ]
        for equation in equations
    ]
    data_names, names = [str(symbol) for symbol in data], [str(symbol) for symbol in params]
    ranks = [int(symbol.is_Matrix) for symbol in [*data, *params]]

    def psi(*arguments: Any) -> Any:
        *columns, theta = arguments
        if len(columns) != len(data_names):
            raise InputError(f"This psi takes the data {listing(data_names)}, in that order.")
        columns = [1.0 * x if x.dtype == bool else x for x in columns]  # NumPy's True + True is True
        values = [*columns, *_unpacked(theta, names, ranks[len(columns) :]), *fixed]
        for name, value, rank in zip(data_names, columns, ranks, strict=False):
            if value.ndim != rank + 1:
                raise InputError(f"{name} must have shape {'(n, p)' if rank else '(n,)'}; got {value.shape}.")
        results = []
        for block in blocks:
            parts = []
            for function, has_rows, vector in block:
                scalar = function(*values)
                parts.append(
                    scalar if vector is None else values[vector] * (scalar[:, None] if has_rows else scalar)
                )
            results.append(sum(parts[1:], parts[0]))
        if isinstance(theta, Mapping) and not has_surplus(equations, params):
            return dict(zip(names, results, strict=True))
        return results if len(results) > 1 else results[0]

    return psi


def _unpacked(theta: Any, names: list[str], ranks: list[int]) -> list[Any]:
    if isinstance(theta, Mapping):
        by_name = {str(key): value for key, value in theta.items()}
        if by_name.keys() == set(names):
            return [by_name[name] for name in names]
    elif len(names) == 1 and theta.ndim == ranks[0]:
        return [theta]
    elif not any(ranks) and theta.shape == (len(names),):
        return [theta[place] for place in range(len(names))]
    example = ", ".join(
        f"{name!r}: {'np.zeros(p)' if rank else 0}" for name, rank in zip(names, ranks, strict=True)
    )
    raise InputError(f"init does not match the parameters of this psi. Use init={{{example}}}.")
