"""The terms of absorbed effects: `firm`, `region:year` or `region^year`, `state[year]` and `state[[year]]`."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

from esteq._types import Array
from esteq.data.formula.bars import split
from esteq.data.formula.encoding import Evaluated
from esteq.data.formula.frame import Column, take
from esteq.data.formula.terms import Factor, parse
from esteq.errors import InputError

_SLOPES = re.compile(r"(?P<labels>.+?)\s*(\[\[(?P<alone>.+)\]\]|\[(?P<beside>.+)\])", re.DOTALL)


@dataclass(frozen=True)
class EffectTerm:
    """One effect for each combination of the `labels`. It multiplies `slope`, if there is one."""

    name: str
    labels: tuple[Factor, ...]
    slope: Factor | None = None

    @property
    def columns(self) -> list[str]:
        """The labels that are columns of the frame. They are used as stored, so they may be dates."""
        return [factor.text for factor in self.labels if factor.calls is None]

    @property
    def factors(self) -> tuple[Factor, ...]:
        """All that must be evaluated, besides `columns`."""
        computed = tuple(factor for factor in self.labels if factor.calls is not None)
        return computed if self.slope is None else (*computed, self.slope)

    @property
    def variables(self) -> set[str]:
        return {*self.columns, *(name for factor in self.factors for name in factor.variables)}

    def labels_in(self, evaluated: Evaluated) -> tuple[Column, ...]:
        return tuple(
            take(evaluated.frame.labels(factor.text), evaluated.kept)
            if factor.calls is None
            else evaluated.values[factor.text].column
            for factor in self.labels
        )

    def slope_in(self, evaluated: Evaluated) -> Array | None:
        return None if self.slope is None else evaluated.numbers(self.slope)


def _factor(text: str, effects: str) -> Factor:
    formula = parse(f"~ 0 + {text}", ()) if text else None
    if formula is None or formula.offsets or [len(term) for term in formula.parts[0]] != [1]:
        raise InputError(
            f"The effects {effects!r} cannot be read at {text!r}. Join them with '+'. Each is a column, a "
            "combination such as region:year, or either with slopes, as in state[year]."
        )
    return formula.parts[0][0][0]


def _labels(text: str, effects: str) -> Factor:
    """`C(firm)` is just `firm` here."""
    factor = _factor(text, effects)
    if len(factor.variables) == 1 and factor.text.replace("`", "") == f"C({factor.variables[0]})":
        return Factor(factor.variables[0], factor.variables)
    return factor


@lru_cache(256)
def _parse(text: str) -> tuple[EffectTerm, ...]:
    """As in fixest, `state[year]` is an intercept and a slope for each state, and `state[[year]]` the slope."""
    terms: list[EffectTerm] = []
    for piece in [] if text == "0" else split(text, "+"):
        found = _SLOPES.fullmatch(piece)
        name = found["labels"] if found else piece
        labels = tuple(_labels(part, text) for part in split(name, ":^"))
        name = name.replace("`", "")
        if not found or found["beside"]:
            terms.append(EffectTerm(name, labels))
        for part in split(found["alone"] or found["beside"], ",") if found else ():
            slope = _factor(part, text)
            terms.append(EffectTerm(f"{name}[{slope.text}]", labels, slope))
    return tuple(terms)


def effect_terms(texts: Sequence[str], columns: Collection[str]) -> list[EffectTerm]:
    """The distinct terms in some texts, each of which is a column's name or what may follow a bar."""
    found: dict[tuple[frozenset[Factor], Factor | None], EffectTerm] = {}
    for text in texts:
        for term in [EffectTerm(text, (Factor(text, (text,)),))] if text in columns else _parse(text):
            found.setdefault((frozenset(term.labels), term.slope), term)
    return list(found.values())
