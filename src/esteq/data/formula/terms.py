"""A formula's text becomes terms, and each factor of a term becomes values. formulaic parses both."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import formulaic
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize

from esteq.data.formula.bars import WILDCARD
from esteq.data.formula.expression import QUOTED, syntax, written
from esteq.data.formula.functions import FILL_GAPS, LEARNERS, NEIGHBOURS
from esteq.errors import InputError


@dataclass(frozen=True)
class Factor:
    """A column's name, or a Python expression in columns."""

    text: str
    variables: tuple[str, ...]
    calls: frozenset[str] | None = None  # None for a plain name
    grouping: frozenset[str] = frozenset()  # the variables that only say which rows a lag stays within

    def _uses(self, names: Any) -> bool:
        return self.calls is not None and not self.calls.isdisjoint(names)

    @property
    def fills_gaps(self) -> bool:
        """Whether the expression itself says what becomes of missing values."""
        return self._uses(FILL_GAPS)

    @property
    def looks_along_rows(self) -> bool:
        """Whether a row's value comes from its neighbours, so that it can be missing when they are."""
        return self._uses(NEIGHBOURS)

    @property
    def learns(self) -> bool:
        """Whether the expression takes knots or a centre from the data."""
        return self._uses(LEARNERS)


def expression(text: str) -> Factor:
    read = syntax(text)
    return Factor(text, tuple(dict.fromkeys(read.columns.values())), read.calls, read.grouping)


def _factor(parsed: Any) -> Factor:
    text = parsed.expr
    if parsed.eval_method.value == "lookup":
        return Factor(text, (text,))
    if parsed.eval_method.value == "literal":
        raise InputError(f"The formula has the constant {text} as a term. Put arithmetic inside I(...).")
    return expression(text)


def _outcomes(factor: Factor) -> list[Factor]:
    """The arguments of `Surv(time, event)` are outcomes of their own, so that the event may be text."""
    read = syntax(factor.text) if factor.calls else None
    match read and read.tree:
        case ast.Call(func=ast.Name(id="Surv"), args=arguments, keywords=keywords) if read:
            named = {keyword.arg: keyword.value for keyword in keywords}
            arguments = [*arguments, *(named.pop(key) for key in ("time", "time2", "event") if key in named)]
            if named or not arguments:
                return [factor]
            names = [read.columns.get(node) for node in arguments]
            pairs = zip(names, arguments, strict=True)
            return [Factor(name, (name,)) if name else expression(written(node)) for name, node in pairs]
    return [factor]


Term = tuple[Factor, ...]  # a product of factors; the empty one is the intercept


@dataclass(frozen=True)
class Formula:
    """`outcomes ~ parts[0] | parts[1] | ...`, with the `offset(...)` terms set apart."""

    outcomes: tuple[Factor, ...]
    parts: tuple[tuple[Term, ...], ...]
    offsets: tuple[Factor, ...]


def _terms(side: Any) -> Iterator[Term]:
    for term in side:
        yield () if str(term) == "1" else tuple(map(_factor, term.factors))


def _refuse_arithmetic(text: str) -> None:
    """Refuse what formulaic reads otherwise than it is meant, such as `y - z ~` and `x**2` as plain y and x."""
    on_left = "~" in QUOTED.sub("y", text).lstrip()[1:]
    for before, token in pairwise(tokenize(text)):
        if before.token.endswith("-") and token.token.startswith("offset("):
            raise InputError(f"In {text!r}, '-' would drop the offset. To subtract x, write + offset(-x).")
        if token.kind.value != "operator":
            continue
        on_left = on_left and "~" not in token.token
        if token.token == "in":  # to which formulaic adds a main effect, and R does not
            raise InputError(f"In {text!r}, write a:b for R's a %in% b, or b/a to have the effect of b too.")
        power = token.token in ("**", "^") and before.kind.value in ("name", "python")
        if power or (on_left and token.token == "-"):
            raise InputError(
                f"In {text!r}, {token.token!r} is an operator on terms, and would change nothing. "
                "Put arithmetic inside I(...), as in I(y - z) or I(x**2)."
            )


@lru_cache(256)
def _parse(text: str, others: tuple[str, ...]) -> Formula:
    if re.search(r"[~+]\s*\(\s*[01]\s*(\+[^()|]*)?\|", text):
        raise InputError(
            f"{text!r} has a random effect, and esteq fits no mixed models. Pass the groups as cluster=, to a "
            "regression or to esteq.gee; or absorb their effects, as in 'y ~ x | subject'."
        )
    try:
        _refuse_arithmetic(text)
        parsed = formulaic.Formula(text, _context={"__formulaic_variables_available__": others})
        left, right = (parsed.lhs, parsed.rhs) if hasattr(parsed, "lhs") else ((), parsed)
        right = getattr(right, "root", right) if not isinstance(right, formulaic.SimpleFormula) else right
        outcomes = [] if isinstance(left, tuple) else list(_terms(left))
        parts = [list(_terms(side)) for side in (right if isinstance(right, tuple) else [right])]
    except (FormulaicError, SyntaxError) as error:
        remedy = (
            "Put a chain of calls inside I(...), as in I(x.rolling(3).mean())."
            if ")." in text
            else "Put arithmetic inside I(...), and a name with spaces or signs between backticks, as in `body mass`."
        )
        raise InputError(
            f"The formula {text!r} cannot be read: {str(error).splitlines()[0]} {remedy}"
        ) from error
    if any(len(term) != 1 for term in outcomes) or (isinstance(left, tuple) and left):
        raise InputError(f"The left side of {text!r} is not an outcome. Put arithmetic inside I(...).")
    if any(term in outcomes for term in parts[0]):
        raise InputError(f"In {text!r}, the outcome is also a regressor. Take it off the right side.")
    offsets = [term for term in parts[0] if len(term) == 1 and term[0].text.startswith("offset(")]
    parts[0] = [term for term in parts[0] if term not in offsets]
    if any(factor.text.startswith("offset(") for part in parts for term in part for factor in term):
        raise InputError(f"In {text!r}, offset(...) must be a term of its own among the regressors.")
    columns = tuple(column for (factor,) in outcomes for column in _outcomes(factor))
    return Formula(columns, tuple(map(tuple, parts)), tuple(factor for (factor,) in offsets))


def parse(text: str, columns: tuple[str, ...]) -> Formula:
    """Read a formula, in which `.` stands for those of `columns` that are not outcomes."""
    return _parse(text, columns if WILDCARD.search(text) else ())


@lru_cache(256)
def full_rank(
    terms: tuple[Term, ...], spanning: frozenset[str]
) -> tuple[tuple[tuple[tuple[str, bool], ...], ...], ...]:
    """For each term, the products of factors that it adds to the span. True marks a factor coded by contrasts.

    That depends only on which factors are `spanning` a constant, as a category's dummies and some splines do.
    So formulaic decides it on two made-up rows.
    """
    texts = list(dict.fromkeys(factor.text for term in terms for factor in term))
    alias = {text: f"x{place}" for place, text in enumerate(texts)}
    rows = {alias[text]: pd.Categorical([0, 1]) if text in spanning else [0.0, 1.0] for text in texts}
    spec = formulaic.Formula(
        [":".join(alias[f.text] for f in term) or "1" for term in terms], _ordering="none"
    )
    structure = spec.get_model_matrix(pd.DataFrame(rows, index=[0, 1]), output="numpy").model_spec.structure
    return tuple(
        tuple(
            tuple((texts[int(scoped.factor.expr[1:])], scoped.reduced) for scoped in product.factors)
            for product in term.scoped_terms
        )
        for term in structure
    )
