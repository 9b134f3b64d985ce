"""Take expectations, using what is known about moments.

Every fact has the form E[g | C] = 0, and so E[h·g] = 0 for each function h of C. It becomes a rule that
replaces one term of g, times any such h, by the other terms. No step changes the expectation, so a fact
that goes unused leaves a longer answer, never a wrong one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import sympy as sp

from esteq.derive.expectations import E, random_in
from esteq.derive.polynomials import Polynomial, Ring, factored
from esteq.derive.vectors import Entry, by_entries, entry, from_entry
from esteq.errors import InputError

Symbols = frozenset[sp.Expr]
_DEEPEST = 60  # rules that undo one another stop here


@dataclass(frozen=True)
class Fact:
    """E[zero | given] = E[left | given] E[right | given], of which the right side is usually nothing."""

    zero: sp.Expr
    given: Symbols
    stated: sp.Eq | None = None  # the user's assumption; the other facts are E[ψ] = 0
    left: sp.Expr = sp.S.Zero
    right: sp.Expr = sp.S.Zero

    def mapped(self, change: Callable[[sp.Expr], sp.Expr]) -> Fact:
        return Fact(change(self.zero), self.given, self.stated, change(self.left), change(self.right))


@dataclass(frozen=True)
class Rule:
    lead: sp.Expr
    rest: sp.Expr
    given: Symbols
    stated: bool


class Moments:
    """The rules that some facts imply, in variables centred as they are in `like`, all but `plain`.

    `identities` holds the facts that came down to a relation between constants. The constants in `nonzero`
    may be divided by.
    """

    def __init__(
        self,
        facts: Sequence[Fact],
        random: Sequence[sp.Expr],
        like: sp.Expr = sp.S.Zero,
        plain: sp.Expr | None = None,
        nonzero: frozenset[sp.Expr] = frozenset(),
    ) -> None:
        self.random, self._nonzero = frozenset(random), nonzero
        self.ring = Ring(self.random)
        self.rules: list[Rule] = []
        self.identities: list[tuple[sp.Expr, Fact]] = []
        self._used_stated = False
        stated = [fact.zero for fact in facts if fact.stated is not None and fact.given != self.random]
        for value in [*stated, like, *(fact.zero for fact in facts if fact.stated is None)]:
            for residual in _sums(value):
                self._centre(residual, random, facts, plain)
        for fact in sorted(facts, key=self._priority):
            self._learn(fact)

    def reduced(self, value: sp.Expr) -> tuple[sp.Expr, bool]:
        """The expectation of an entry, and whether an assumption bore on it."""
        self._used_stated = False
        return self._expectation(self._reduce(self.ring.masked(value), frozenset())), self._used_stated

    def as_written(self, value: sp.Expr) -> sp.Expr:
        """The expectation of an entry, by linearity alone."""
        parts = by_entries(value).items()
        return sp.Add(
            *(self._mean_of_product(e, term) for e, scalar in parts for term in sp.Add.make_args(scalar))
        )

    def _centre(
        self, residual: sp.Expr, order: Sequence[sp.Expr], facts: Sequence[Fact], plain: sp.Expr | None
    ) -> None:
        needs = random_in(residual, self.random)
        for symbol in order:
            sign = residual.coeff(symbol) if symbol.is_Symbol else 0
            if sign not in (1, -1):
                continue
            rest = symbol - sign * residual
            hidden = any(symbol in fact.given and not needs <= fact.given for fact in facts)
            if not (hidden or rest.is_number or rest.has(symbol, Entry)):
                if symbol != plain:
                    self.ring.centre(symbol, sign * residual)
                return

    def _priority(self, fact: Fact) -> tuple:
        """A fact can be reduced by those that condition on more, and a variance needs its mean."""
        degree = max(map(_degree, self.ring.polynomial(self.ring.masked(fact.zero))), default=0)
        return -len(fact.given), fact.left != 0, degree, fact.stated is None

    def _learn(self, fact: Fact) -> None:
        ring = self.ring
        means = self._conditional(fact.left, fact) * self._conditional(fact.right, fact)
        zero = self._reduce(ring.masked(fact.zero) - means, fact.given)
        constants = {monomial: factored(ring.unmasked(constant)) for monomial, constant in zero.items()}
        zero = {monomial: constant for monomial, constant in constants.items() if constant != 0}
        if zero.keys() == {1}:
            self.identities.append((zero[sp.S.One], fact))
            return
        # A coefficient that might be zero is no divisor: (γ − β) E[x²] = 0 says nothing of E[x²].
        leads = [m for m, constant in zero.items() if m != 1 and self._is_nonzero(constant)]
        if leads:
            lead = max(leads, key=lambda monomial: self._rank(monomial, fact.given))
            rest = sp.Add(*(-m * ring.masked(c / zero[lead]) for m, c in zero.items() if m != lead))
            self.rules.append(Rule(lead, rest, fact.given, fact.stated is not None))
        elif zero and fact.stated is not None:
            raise InputError(
                f"The assumption on {fact.stated.lhs} cannot be used without dividing by something that "
                "may be zero. Declare that symbol with nonzero=True or positive=True."
            )

    def _is_nonzero(self, constant: sp.Expr) -> bool:
        factors = sp.Mul.make_args(sp.numer(constant))
        return all(factor.is_nonzero or factor.as_base_exp()[0] in self._nonzero for factor in factors)

    def _conditional(self, value: sp.Expr, fact: Fact) -> sp.Expr:
        """E[value | given], masked."""
        reduced = self._reduce(self.ring.masked(value), fact.given)
        if not fact.given:
            return self.ring.masked(self._expectation(reduced))
        if not all(self.ring.depends(monomial) <= fact.given for monomial in reduced):
            assert fact.stated is not None
            raise InputError(
                f"{fact.stated.lhs} can be used only with the conditional mean. "
                f"Add an assumption on {E(from_entry(value), sorted(fact.given, key=str))}."
            )
        return sp.Add(*(monomial * constant for monomial, constant in reduced.items()))

    def _rank(self, monomial: sp.Expr, given: Symbols) -> tuple:
        factors = sp.Mul.make_args(monomial)
        free = sp.Mul(*(factor for factor in factors if not self.ring.depends(factor) <= given))
        residuals = sp.Mul(*(factor for factor in factors if factor.has(*self.ring.residuals)))
        name = sp.default_sort_key(self.ring.unmasked(monomial))
        return free != 1, _degree(free), _degree(residuals), _degree(monomial), name

    def _reduce(self, value: sp.Expr, given: Symbols, path: tuple[sp.Expr, ...] = ()) -> Polynomial:
        """A polynomial with the same expectation, conditional on `given`, as a masked value."""
        result: Polynomial = defaultdict(lambda: sp.S.Zero)
        for monomial, constant in self.ring.polynomial(value).items():
            rule = next((r for r in self.rules if given <= r.given and self._applies(r, monomial)), None)
            parts = {monomial: sp.S.One}
            if rule is not None and monomial not in path and len(path) < _DEEPEST:
                self._used_stated |= rule.stated
                parts = self._reduce(monomial / rule.lead * rule.rest, given, (*path, monomial))
            for part, scale in parts.items():
                result[part] += sp.expand(constant * scale)
        return {monomial: constant for monomial, constant in result.items() if constant != 0}

    def _applies(self, rule: Rule, monomial: sp.Expr) -> bool:
        powers = monomial.as_powers_dict()
        divides = all(
            power < 0 or powers[base] >= power for base, power in rule.lead.as_powers_dict().items()
        )
        return divides and self.ring.depends(monomial / rule.lead) <= rule.given

    def _expectation(self, polynomial: Polynomial) -> sp.Expr:
        """Terms that differ only in their functions share an expectation, as in E[π(1 − π)x²]."""
        ring = self.ring
        groups: dict[tuple[sp.Expr, sp.Expr], sp.Expr] = defaultdict(lambda: sp.S.Zero)
        for monomial, constant in polynomial.items():
            factors = sp.Mul.make_args(monomial)
            functions = sp.Mul(*(factor for factor in factors if ring.is_function(factor.as_base_exp()[0])))
            for term in sp.Add.make_args(constant):
                number, rest = term.as_coeff_Mul()
                groups[rest, monomial / functions] += number * functions
        means = (
            ring.unmasked(constant)
            * self._mean_of_product(factored(ring.unmasked(sums)), ring.unmasked(plain))
            for (constant, plain), sums in groups.items()
        )
        return sp.Add(*means)

    def _mean_of_product(self, *values: sp.Expr) -> sp.Expr:
        """The expectation of a product as it stands, with its constants outside."""
        constant: list[sp.Expr] = []
        varying: list[sp.Expr] = []
        for factor in (factor for value in values for factor in sp.Mul.make_args(value)):
            if factor.is_Add:
                scale, factor = factor.primitive()
                sign = -1 if factor.as_coeff_Add()[0] < 0 and not self.random & set(factor.args) else 1
                constant.append(sign * scale)
                factor *= sign
            (varying if random_in(factor, self.random) else constant).append(factor)
        return sp.Mul(*constant) * (entry(E(from_entry(sp.Mul(*varying)))) if varying else 1)


def _degree(monomial: sp.Expr) -> sp.Expr:
    return sum(abs(power) for base, power in monomial.as_powers_dict().items() if base != 1)


def _sums(value: sp.Expr) -> Iterator[sp.Expr]:
    """The sums in an expression and outside its functions, innermost first."""
    if value.is_Add or value.is_Mul or value.is_Pow:
        for part in value.args:
            yield from _sums(part)
    if value.is_Add:
        yield value.primitive()[1]
