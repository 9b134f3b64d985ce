"""The value of a formula in a sample, where each expectation is a mean."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import sympy as sp

from esteq._types import Array
from esteq.data.rows import pandas_index, shared_index
from esteq.derive.expectations import Covariance, Expectation
from esteq.derive.numeric import compiled
from esteq.derive.vectors import Inner, symbols_of, terms
from esteq.errors import InputError, listing


def evaluated(
    formula: sp.Expr,
    values: Mapping[Any, Any],
    random: Sequence[sp.Expr],
    params: Sequence[sp.Expr],
    n: sp.Symbol,
) -> Any:
    """`formula` at `values`, which are keyed by symbols or their names. `n` stands for the number of rows."""
    given = {str(key): value for key, value in values.items() if value is not None}
    symbols = symbols_of(formula) | {s for s in (*random, *params) if str(s) in given}
    given = _lined_up(given, [str(symbol) for symbol in random if str(symbol) in given])
    arrays = {symbol: np.array(given[str(symbol)], float) for symbol in symbols if str(symbol) in given}
    data = {symbol: array for symbol, array in arrays.items() if symbol in random}
    lengths = {array.shape[:1] for array in data.values()}
    if len(lengths) > 1 or any(array.ndim != 1 + symbol.is_Matrix for symbol, array in data.items()):
        names = listing(sorted(map(str, data)))
        raise InputError(f"{names} need the same rows, with shape (n,) or, for a vector, (n, p).")
    if rows := lengths.pop()[0] if lengths else 0:
        arrays.setdefault(n, np.array(float(rows)))
    if missing := sorted(map(str, symbols - arrays.keys())):
        raise InputError(f"The formula needs a value for {listing(missing)}.")
    if formula.has(Covariance) or any(mean.given for mean in formula.atoms(Expectation)):
        raise InputError("Only an unconditional E(...) has a sample mean to stand for it.")
    return _Sample(arrays, random, rows).value(formula)


def _lined_up(given: dict[str, Any], data: Sequence[str]) -> dict[str, Any]:
    """The `data` must have one index, and a Series that is labelled by a frame's columns is put in their order."""
    shared_index({name: given[name] for name in data})
    columns = [list(given[name].columns) for name in data if hasattr(given[name], "columns")]
    ordered = dict(given)
    for name, value in given.items():
        if name not in data and (labels := pandas_index(value)) is not None and labels.is_unique:
            ordered[name] = next((value.loc[own] for own in columns if set(own) == set(labels)), value)
    return ordered


class _Sample:
    """Values for symbols. Those in `random` have a row for each observation, and E is their mean."""

    def __init__(self, values: Mapping[sp.Expr, Array], random: Sequence[sp.Expr], n: int) -> None:
        self.values, self.random, self.n = values, random, n

    def value(self, formula: sp.Expr) -> Any:
        """A float, or a two-dimensional array."""
        if isinstance(formula, Expectation):
            return self._mean(formula.integrand)
        if isinstance(formula, sp.MatrixBase | sp.BlockMatrix):
            grid = formula.tolist() if isinstance(formula, sp.MatrixBase) else formula.blocks.tolist()
            return np.block([[np.atleast_2d(self.value(block)) for block in row] for row in grid])
        if not formula.is_Matrix:
            if np.ndim(value := self._rows(formula)):
                raise InputError(f"{formula} has a value in each row. Put it inside E(...).")
            return float(value)
        if formula in self.random:
            raise InputError(f"{formula} has a value in each row. Put it inside E(...), in inner products.")
        if formula.is_symbol:
            return self.values[formula].reshape(self._length(formula.rows), -1)
        if formula.is_Identity or formula.is_ZeroMatrix:
            return np.eye(self._length(formula.rows), self._length(formula.cols)) * bool(formula.is_Identity)
        if isinstance(formula, sp.MatPow):
            return np.linalg.matrix_power(self.value(formula.base), int(formula.exp))
        parts = [self.value(part) for part in formula.args]
        if isinstance(formula, sp.Transpose):
            return parts[0].T
        return sum(parts) if isinstance(formula, sp.MatAdd) else reduce(np.dot, parts)

    def _length(self, size: sp.Expr) -> int:
        if size.is_number:
            return int(size)
        return next(
            x.shape[-1] for symbol, x in self.values.items() if symbol.is_Matrix and symbol.rows == size
        )

    def _rows(self, scalar: sp.Expr) -> Any:
        """A scalar in each row, or once if it is constant."""
        values = dict(self.values)

        def constant(part: sp.Expr) -> sp.Expr:
            if isinstance(part, Inner) and len(part.args) == 2 and not part.has(Expectation):
                return part
            if not isinstance(part, Expectation | Inner):
                return part.func(*map(constant, part.args)) if part.has(Expectation, Inner) else part
            symbol = sp.Dummy(real=True)
            values[symbol] = np.squeeze(
                self.value(sp.MatMul(*part.args) if isinstance(part, Inner) else part)
            )
            return symbol

        scalar = constant(scalar)
        return compiled(scalar, list(values), self.random)(*values.values())

    def _mean(self, integrand: sp.Expr) -> Any:
        means = []
        for word, scalar in terms(integrand).items():
            weights = np.broadcast_to(self._rows(scalar), self.n) / self.n
            left, right = np.ones((self.n, 1)), np.ones((self.n, 1))
            for factor in word:
                if factor.cols == 1:
                    left = left * self.values[factor]
                else:
                    right = right * self.values[factor.T]
            mean = (left * weights[:, None]).T @ right
            is_identity = integrand.is_Matrix and not word
            means.append(mean * np.eye(self._length(integrand.rows)) if is_identity else mean)
        return sum(means) if integrand.is_Matrix else float(np.sum(means))
