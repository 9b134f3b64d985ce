"""The bread, the meat and the sandwich of a symbolic ψ."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import sympy as sp

from esteq._keywords import checks_keywords
from esteq.derive.assumptions import Population, as_equations
from esteq.derive.blocks import (
    Blocks,
    assembled,
    mapped,
    nonzero_factors,
    sandwich,
    simplified,
    weighted_sandwich,
)
from esteq.derive.checks import (
    check_distinct,
    check_shapes,
    check_symbols,
    equations_in,
    has_surplus,
    weight_in,
)
from esteq.derive.expectations import Expectation, random_in, symbols_in
from esteq.derive.numeric import numeric_psi
from esteq.derive.printing import latex, text
from esteq.derive.sample import evaluated
from esteq.derive.vectors import entry, flipped, inverse, product, size, substituted, symbols_of, transposed
from esteq.errors import IdentificationError, InputError, unknown


@checks_keywords
def derive(
    psi: Any, data: Any, params: Any, *, constants: Any = (), assume: Any = (), weight: Any = None
) -> Derivation:
    r"""Derive the sandwich of an estimating function by algebra.

    With $A = -E[\partial\psi/\partial\theta^\top]$ and $B = E[\psi\psi^\top]$ at the true
    parameters, where $E[\psi] = 0$, the estimates have covariance $V = A^{-1} B A^{-\top} / n$.
    With more equations than parameters, V is that of GMM with the efficient weight, $(A^\top B^{-1} A)^{-1} / n$.

    Parameters
    ----------
    psi : SymPy expression, or a list or `sympy.Matrix` of them
        The equations for one observation, one for each parameter or more. Each is a scalar or a column vector.
    data : symbol or list of symbols
        The random variables, in the order that the numeric ψ is to take them.
    params : symbol or list of symbols
        The parameters.
    constants : list of symbols, or dict from symbol to value
        The other symbols in `psi`. Only the numeric ψ needs their values.
    assume : dict
        As for `Derivation.assume`.
    weight : SymPy matrix, optional
        A symmetric weight for surplus equations. ``E(Z @ Z.T)**-1`` gives two-stage least squares.

    Examples
    --------
    >>> from esteq.derive import E, Var, vector
    >>> y, e, sigma = sp.symbols("y e sigma")
    >>> X, beta = vector("X beta")
    >>> ols = derive(X * (y - X.T @ beta), data=[y, X], params=beta)
    >>> ols.A
    E[X*X.T]
    >>> ols.assume({y: X.T @ beta + e, E(e, given=X): 0, Var(e, given=X): sigma**2}).V
    (sigma**2/n)*E[X*X.T]**(-1)
    """
    data, params = symbols_in(data, "data"), symbols_in(params, "params")
    values = constants if isinstance(constants, Mapping) else {}
    constants = {symbol: values.get(symbol) for symbol in symbols_in(constants, "constants")}
    equations = equations_in(psi)
    check_symbols(equations, data, params, tuple(constants))
    check_shapes(equations, params)
    return Derivation(
        equations, data, params, constants, as_equations(assume), weight_in(weight, equations, params)
    )


class Derivation:
    """What `derive` returns. It displays as typeset mathematics in a notebook.

    `A`, `B` and `V` are SymPy expressions: a scalar or matrix for one parameter symbol, a `Matrix` for
    several scalars, and a `BlockMatrix` for a stack that holds vectors.

    Attributes
    ----------
    equations, data, params, assumptions : tuple
        As they were given.
    implied : dict
        The true values of the parameters that the assumptions settle.
    n : Symbol
        The sample size in `V`: ``n``, or ``N`` if that name is taken.
    """

    def __init__(
        self,
        equations: tuple[sp.Expr, ...],
        data: tuple[sp.Expr, ...],
        params: tuple[sp.Expr, ...],
        constants: dict[sp.Expr, Any],
        assumptions: tuple[sp.Eq, ...],
        weight: sp.Expr | None = None,
    ) -> None:
        self.equations, self.data, self.params, self.assumptions = equations, data, params, assumptions
        self._constants, self._weight = constants, weight
        symbols = symbols_of(sp.Tuple(*equations, *assumptions)) | {*data, *constants}
        check_distinct(symbols)
        taken = set(map(str, symbols))
        self.n = sp.Symbol(next((name for name in ("n", "N") if name not in taken), "n_obs"))
        self._population = population = Population(equations, assumptions, data, params, tuple(constants))
        if weight is not None and random_in(weight, frozenset(population.random)):
            raise InputError("weight= varies from row to row. Put the data in it inside E(...).")
        rows = [(entry(equation), size(equation)[0]) for equation in equations]
        self._bread = self._derivatives(rows)
        if nonzero := nonzero_factors(self._bread):  # A is invertible, so E[psi] = 0 may be divided by these
            population.know_nonzero(nonzero)
            self._bread = self._derivatives(rows)
        self.implied = population.implied
        # An equation without data is zero at the true parameters, and not just on average.
        rows = [(row if row.has(*data) else sp.S.Zero, m) for row, m in rows]
        self._meat: Blocks = [[] for _ in rows]
        for i, (row, m) in enumerate(rows):
            self._meat[i] += [transposed(above[i]) for above in self._meat[:i]]
            self._meat[i] += [
                simplified(population.mean(row * flipped(other), (m, k))) for other, k in rows[i:]
            ]

    def _derivatives(self, rows: list[tuple[sp.Expr, sp.Expr]]) -> Blocks:
        mean, derivative = self._population.mean, self._population.calculus.derivative
        return [
            [simplified(mean(-derivative(row, param), (m, size(param)[0]))) for param in self.params]
            for row, m in rows
        ]

    @checks_keywords
    def assume(self, assumptions: Any, *, constants: Any = ()) -> Derivation:
        """The derivation under further assumptions.

        Parameters
        ----------
        assumptions : dict
            From what is known to its value. A key is a moment (`E`, `Var`, `Cov` or `density`), a symbol
            that a model defines (``{y: X.T @ beta + e}``), or an expression whose value holds in every
            row (``{a**2: a}`` for a binary ``a``).
        constants : list of symbols
            A new symbol is taken as random unless it is listed here or is in the value of a moment.
        """
        fixed = dict.fromkeys(symbols_in(constants, "constants")) | self._constants
        check_symbols(self.equations, self.data, self.params, tuple(fixed))
        stated = self.assumptions + as_equations(assumptions)
        return Derivation(self.equations, self.data, self.params, fixed, stated, self._weight)

    @property
    def A(self) -> sp.Expr:
        """The bread, −E[∂ψ/∂θᵀ]."""
        return assembled(self._bread)

    @property
    def B(self) -> sp.Expr:
        """The meat, E[ψψᵀ]."""
        return assembled(self._meat)

    @cached_property
    def W(self) -> sp.Expr:
        """The weight of the equations: the one given, or else the efficient one, B⁻¹."""
        if self._weight is None:
            return sp.Inverse(self.B) if len(self._meat) > 1 else inverse(self.B)
        means = {
            mean: self._population.mean(entry(mean.integrand), size(mean))
            for mean in self._weight.atoms(Expectation)
        }
        if isinstance(self._weight, sp.MatrixBase):
            return self._weight.xreplace(means)
        return substituted(self._weight, means)

    @cached_property
    def V(self) -> sp.Expr:
        """The covariance of the estimates: A⁻¹BA⁻ᵀ/n, or that of GMM if there are surplus equations."""
        if self._sandwich is not None:
            return assembled(mapped(lambda block: product(1 / self.n, block), self._sandwich))
        return self._product(self.A, self.B, self.W)

    def _product(self, A: sp.Expr, B: sp.Expr, W: sp.Expr) -> sp.Expr:
        """V as a product that is not multiplied out."""
        if not has_surplus(self.equations, self.params):
            return sp.MatMul(1 / self.n, sp.Inverse(A), B, sp.Transpose(sp.Inverse(A)))
        outer = sp.Inverse(sp.MatMul(sp.Transpose(A), W, A))
        middle = () if self._weight is None else (sp.Transpose(A), W, B, W, A, outer)
        return sp.MatMul(1 / self.n, outer, *middle)

    def variance(self, param: sp.Expr | str) -> sp.Expr:
        """The diagonal block of `V` for one parameter, given as its symbol or name."""
        names = list(map(str, self.params))
        if str(param) not in names:
            raise unknown("parameter", str(param), names)
        place = names.index(str(param))
        blocks = self._sandwich or self._expanded(most=None)
        if blocks is None:
            raise InputError("V has no form by blocks whose inverses are sure to exist. Use V itself.")
        return product(1 / self.n, simplified(blocks[place][place]))

    def _expanded(self, **limit: int | None) -> Blocks | None:
        if not has_surplus(self.equations, self.params):
            return sandwich(self._bread, self._meat, **limit)
        if self._weight is None:
            return weighted_sandwich(self._bread, self._meat, None, **limit)
        weight = self.W.tolist() if isinstance(self.W, sp.MatrixBase) else [[self.W]]
        return weighted_sandwich(self._bread, self._meat, weight, **limit)

    @cached_property
    def _sandwich(self) -> Blocks | None:
        blocks = self._expanded()
        return blocks and mapped(lambda block: simplified(self._population.tidied(block)), blocks)

    @cached_property
    def psi(self) -> Callable[..., Any]:
        """ψ in NumPy, for ``esteq.fit(derivation.psi, *data, init=...)``.

        A scalar among the data is an (n,) array and a vector is an (n, p) array. `init` is a dict by the
        parameters' names, or a sequence if they are all scalars or one vector.
        """
        return numeric_psi(self.equations, self.data, self.params, self._constants)

    def evaluate(self, formula: Any, values: Mapping[Any, Any]) -> Any:
        """A formula as a float or an array, with each expectation replaced by a sample mean.

        Parameters
        ----------
        formula : SymPy expression
            Such as `A`, `B`, `V` or a part of one.
        values : dict
            From symbols, or their names, to data and estimates. `n` is the number of rows.

        Examples
        --------
        >>> y, mu = sp.symbols("y mu")
        >>> mean = derive(y - mu, data=y, params=mu)
        >>> mean.evaluate(mean.V, {y: [1, 2, 4, 7], mu: 3.5})
        1.3125
        """
        given = {**self._constants, **values}
        return evaluated(
            sp.sympify(formula, strict=True), given, self._population.random, self.params, self.n
        )

    def _lines(self, show: Callable[[Any], str], psi: str) -> list[tuple[str, str]]:
        column = [[equation] for equation in self.equations]
        try:
            blocks = self._sandwich
        except IdentificationError:
            blocks = None
        if blocks is None or len(text(assembled(blocks))) > 1200:
            last = ("V", show(self._formula()))
        else:
            last = ("V", show(self.V)) if len(blocks) == 1 else (f"{show(self.n)} V", show(assembled(blocks)))
        stated = [assumption.args for assumption in self.assumptions] + list(self.implied.items())
        return [
            (psi, show(assembled(column))),
            *((show(left), show(right)) for left, right in stated),
            *([] if self._weight is None else [("W", show(self.W))]),
            ("A", show(self.A)),
            ("B", show(self.B)),
            last,
        ]

    def _formula(self) -> sp.Expr:
        """V in the letters A, B and W."""
        A, B, W = (sp.MatrixSymbol(name, 2, 2) for name in "ABW")
        return self._product(A, B, B**-1 if self._weight is None else W)

    def __repr__(self) -> str:
        lines = self._lines(text, "psi")
        return "\n".join(f"{a} = " + b.replace("\n", "\n" + " " * (len(a) + 3)) for a, b in lines)

    def _repr_latex_(self) -> str:
        lines = self._lines(latex, r"\psi")
        psi, *stated = (f"{left} = {right}" for left, right in lines[:-3])
        rows = [psi.replace("=", "&=", 1)]
        rows += [r"& \text{if } " + r", \quad ".join(stated[k : k + 3]) for k in range(0, len(stated), 3)]
        rows += [f"{left} &= {right}" for left, right in lines[-3:]]
        return r"$\displaystyle \begin{aligned}" + r" \\[6pt] ".join(rows) + r"\end{aligned}$"

    _weight = None  # as in a derivation that was pickled without one

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "psi"}
