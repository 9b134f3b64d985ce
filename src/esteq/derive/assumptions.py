"""From ψ and the user's assumptions to facts about moments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy as sp

from esteq.derive.calculus import Calculus
from esteq.derive.expectations import Covariance, Expectation, outer, random_in
from esteq.derive.moments import Fact, Moments
from esteq.derive.polynomials import factored
from esteq.derive.vectors import (
    Entry,
    commuting,
    entry,
    flipped,
    from_entry,
    size,
    substituted,
    symbols_of,
    transposed,
)
from esteq.errors import InputError, listing


def as_equations(assumptions: Any) -> tuple[sp.Eq, ...]:
    """A dict, an equation or several, with each side of one shape."""
    if isinstance(assumptions, list | tuple):
        return tuple(equation for item in assumptions for equation in as_equations(item))
    if isinstance(assumptions, sp.Eq):
        assumptions = {assumptions.lhs: assumptions.rhs}
    if not isinstance(assumptions, Mapping):
        raise InputError(f"Give assumptions as a dict, such as {{E(e, given=x): 0}}; got {assumptions!r}.")
    equations = []
    for left, right in assumptions.items():
        if not isinstance(left, sp.Expr) or not isinstance(right, sp.Expr | int | float):
            raise InputError(
                f"Both sides of an assumption must be SymPy expressions; got {left!r}: {right!r}."
            )
        right = exact(right)
        shape = size(outer(*left.args[:2]) if isinstance(left, Covariance) else left)
        if right != 0 and size(right) != shape:
            raise InputError(f"{left} has shape {shape}, but its value {right} has shape {size(right)}.")
        equations.append(sp.Eq(left, right, evaluate=False))
    return tuple(equations)


def exact(value: Any) -> sp.Expr:
    """`value` with each decimal as the fraction that it reads as, so that 0.1 + 0.2 − 0.3 cancels.

    Every symbol is real, though SymPy takes a plain one for complex and writes |exp(x)| as exp(re(x)).
    """
    value = commuting(sp.sympify(value, strict=True))
    value = value.replace(sp.re, sp.Id).replace(sp.conjugate, sp.Id).replace(sp.im, lambda _: sp.S.Zero)
    return value.xreplace({number: sp.Rational(str(float(number))) for number in value.atoms(sp.Float)})


class Population:
    """What is known of one observation: the assumptions, and that ψ has mean zero.

    `implied` holds the parameters whose true values the assumptions settle.
    """

    def __init__(
        self,
        equations: Sequence[sp.Expr],
        assumptions: Sequence[sp.Eq],
        data: Sequence[sp.Expr],
        params: Sequence[sp.Expr],
        constants: Sequence[sp.Expr],
    ) -> None:
        self.params = params
        self.random = (*_latent(assumptions, {*data, *params, *constants}), *data)
        self.calculus = Calculus(self.random, params)
        self.implied: dict[sp.Expr, sp.Expr] = {}
        self._model: dict[sp.Expr, sp.Expr] = {}
        self._symmetric: dict[sp.Expr, sp.Expr] = {}
        for assumption in assumptions:
            if assumption.lhs.is_symbol:
                self._define(assumption.lhs, assumption.rhs)
        stated = [self._fact(assumption) for assumption in assumptions if not assumption.lhs.is_symbol]
        roots = [Fact(entry(equation), frozenset()) for equation in equations if equation.has(*data)]
        self._facts = [
            both for fact in stated + roots for both in dict.fromkeys([fact, fact.mapped(flipped)])
        ]
        self.know_nonzero(frozenset())

    def know_nonzero(self, constants: frozenset[sp.Expr]) -> None:
        """Let the facts be divided by these constants from now on."""
        self._nonzero = constants
        while self._settle():
            pass

    def mean(self, value: sp.Expr, shape: tuple[sp.Expr, sp.Expr]) -> sp.Expr:
        """The expectation of the block whose (i, j) entry is `value`, in the shortest of its equal forms."""
        value = self._modelled(value)
        stepped = self.calculus.stepped(value)
        centred = self._moments(stepped)
        ways = [centred, *(self._moments(stepped, plain=symbol) for symbol in centred.ring.centred)]
        forms, assumed = zip(*(moments.reduced(stepped) for moments in ways), strict=True)
        best = min(forms, key=lambda form: (_moments_in(form), len(sp.Add.make_args(form))))
        written = centred.as_written(value)
        if not any(assumed) and _moments_in(written) < _moments_in(best):
            best = written
        return self.tidied(from_entry(best, shape))

    def tidied(self, value: sp.Expr) -> sp.Expr:
        return substituted(value, self._symmetric)

    def _modelled(self, value: sp.Expr) -> sp.Expr:
        return entry(substituted(from_entry(value), self._model)) if self._model else value

    def _moments(self, like: sp.Expr = sp.S.Zero, plain: sp.Expr | None = None) -> Moments:
        facts = [
            fact.mapped(lambda value: self.calculus.stepped(self._modelled(value))) for fact in self._facts
        ]
        return Moments(facts, self.random, like, plain, self._nonzero)

    def _define(self, symbol: sp.Expr, value: sp.Expr) -> None:
        value = sp.ZeroMatrix(*symbol.shape) if value == 0 and symbol.is_Matrix else value
        value = substituted(value, self._model)
        if symbol in self._model or value.has(symbol):
            raise InputError(f"The assumptions define {symbol} twice, or in terms of itself.")
        if symbol not in self.random and (varying := random_in(value, frozenset(self.random))):
            raise InputError(f"{symbol} is a constant, but its value {value} varies with {_names(varying)}.")
        self._model = {old: substituted(new, {symbol: value}) for old, new in self._model.items()}
        self._model[symbol] = value

    def _fact(self, assumption: sp.Eq) -> Fact:
        moment, value = assumption.args
        random = frozenset(self.random)
        means: tuple[sp.Expr, ...] = ()
        if isinstance(moment, Covariance):
            left, right, given = moment.args
            integrand, means = outer(left, right), (entry(left), entry(transposed(right)))
        elif isinstance(moment, Expectation):
            integrand, given = moment.integrand, moment.given
        elif random_in(moment, random) and not moment.has(Expectation, Covariance):
            integrand, given = moment, random  # holds in every row, as a**2 = a does
        else:
            raise InputError(
                f"Put one E, Var, Cov or density alone on the left of the assumption on {moment}."
            )
        if value.has(Covariance) or any(mean.given for mean in value.atoms(Expectation)):
            raise InputError(
                f"The value of {moment} may hold unconditional E(...) terms, but no other moments."
            )
        if stray := random_in(value, random) - set(given):
            raise InputError(f"{moment} cannot vary with {_names(stray)}. Add that to given=.")
        if isinstance(value, sp.MatrixSymbol) and value.is_square and transposed(integrand) == integrand:
            self._symmetric[value.T] = value
        return Fact(entry(integrand) - entry(value), frozenset(given), assumption, *means)

    def _settle(self) -> bool:
        """Put in the true value of one more parameter, if the facts give it."""
        for zero, fact in self._moments().identities:
            if not zero.free_symbols:
                culprit = "the estimating equations" if fact.stated is None else fact.stated.lhs
                raise InputError(f"The assumptions contradict {culprit}: they imply {zero} = 0.")
            if (solution := self._solved(sp.numer(zero))) is not None:
                self._define(*solution)
                self.implied = {p: self._model[p] for p in (*self.implied, solution[0])}
                return True
        return False

    def _solved(self, zero: sp.Expr) -> tuple[sp.Expr, sp.Expr] | None:
        for param in self.params:
            variable = entry(param)
            hidden = {part: sp.Dummy() for part in zero.atoms(Expectation, Entry) - {variable}}
            slope = zero.xreplace(hidden).diff(variable) if zero.has(variable) else sp.S.Zero
            if slope != 0 and not slope.has(*self.params, *hidden.values()):
                value = factored(variable - zero / slope)
                if not value.has(param):
                    return param, from_entry(value, size(param))
        return None


def _moments_in(value: sp.Expr) -> int:
    return len(value.atoms(Expectation))


def _latent(assumptions: Sequence[sp.Eq], declared: set[sp.Expr]) -> list[sp.Expr]:
    """The random symbols that the assumptions bring in: all but those that give a moment's value.

    Taking a constant for a random variable can only hold a simplification back.
    """
    everything: set[sp.Expr] = set()
    values: set[sp.Expr] = set()
    conditions: set[sp.Expr] = set()
    for left, right in (assumption.args for assumption in assumptions):
        everything |= symbols_of(left) | symbols_of(right)
        if isinstance(left, Expectation | Covariance):
            values |= random_in(right, frozenset(symbols_of(right)))
            conditions |= set(left.args[-1])
    return sorted(everything - (values - conditions) - declared, key=str)


def _names(symbols: frozenset[sp.Expr]) -> str:
    return listing(sorted(map(str, symbols)))
