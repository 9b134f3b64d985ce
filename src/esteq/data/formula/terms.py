"""A formula's text becomes terms, and each factor of a term becomes values. formulaic parses both."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_eval

from esteq._types import Array
from esteq.data.formula.frame import Column, Frame, categorise
from esteq.errors import EsteqError, InputError, unknown

_QUOTED = re.compile(r"`([^`]*)`")
_WILDCARD = re.compile(r"(?<![\w.)\]`'\"])\.(?![\w.])")
_FILLS_GAPS = frozenset({"fillna", "isna", "isnull", "notna", "notnull", "isnan", "isfinite", "nan_to_num"})
_LOOKS_ALONG_ROWS = frozenset({"lag", "shift", "diff", "pct_change", "rolling"})


@dataclass(frozen=True)
class Marked:
    """What `C(...)` returns: values to be treated as categories."""

    values: pd.Categorical
    contrasts: Any = None
    levels: Any = None


def _mark(values: Any, contrasts: Any = None, *, levels: Any = None) -> Marked:
    return Marked(categorise(pd.Series(values)), contrasts, levels)


def _side_by_side(*columns: Any) -> Array:
    return np.column_stack(columns)


_FUNCTIONS = {
    **{name: value for name, value in TRANSFORMS.items() if name != "hashed"},
    **{name: getattr(np, name) for name in ("abs", "sqrt", "log1p", "expm1", "sin", "cos", "floor")},
    "exp10": partial(np.power, 10.0),  # formulaic's is x**10
    "C": _mark,
    "cbind": _side_by_side,
    "Surv": _side_by_side,
    "offset": TRANSFORMS["I"],
}
_ELSEWHERE = {  # what users of R write
    "factor": "Write C(...).",
    "ns": "For a natural spline, write cr(x, df=..., constraints='center').",
    "strata": "Pass strata= to cox.",
    "cluster": "Pass cluster=.",
}
STATEFUL = {name for name, f in _FUNCTIONS.items() if hasattr(f, "__is_stateful_transform__")} - {"Q"}


@dataclass(frozen=True)
class Factor:
    """A column's name, or a Python expression in columns."""

    text: str
    variables: tuple[str, ...]
    calls: frozenset[str] | None = None  # None for a plain name

    def _uses(self, names: Any) -> bool:
        return self.calls is not None and not self.calls.isdisjoint(names)

    @property
    def fills_gaps(self) -> bool:
        """Whether the expression itself says what becomes of missing values."""
        return self._uses(_FILLS_GAPS)

    @property
    def looks_along_rows(self) -> bool:
        """Whether a row's value comes from its neighbours, so that it can be missing when they are."""
        return self._uses(_LOOKS_ALONG_ROWS)

    @property
    def learns(self) -> bool:
        """Whether the expression takes knots or a centre from the data."""
        return self._uses(STATEFUL)

    def evaluate(self, frame: Frame, state: dict[str, Any], rows: Array | None = None) -> Any:
        """The values on these rows. What is learnt from the data is kept in `state`, and used if there."""
        if self.calls is None:
            return take(frame[self.text], rows)
        columns = {name: self._operand(frame, name, rows) for name in self.variables}
        aliases = {_alias(name): columns[name] for name in _QUOTED.findall(self.text)}
        scope = {**_FUNCTIONS, **columns, **aliases, "Q": columns.__getitem__}
        try:
            with np.errstate(all="ignore"):
                return stateful_eval(
                    _QUOTED.sub(lambda name: _alias(name[1]), self.text), scope, None, state, None
                )
        except NameError as error:
            if error.name in _ELSEWHERE:
                raise InputError(f"A formula has no {error.name}(...). {_ELSEWHERE[error.name]}") from error
            raise unknown("function in the formula,", error.name, _FUNCTIONS) from error
        except EsteqError:
            raise
        except Exception as error:
            text = [name for name in self.variables if frame.is_text(name)]
            hint = f" Column {text[0]!r} holds text; convert it if it is meant as numbers." if text else ""
            hint += " A power is written **, not ^." * ("^" in self.text)
            raise InputError(f"The term {self.text} could not be computed: {error}.{hint}") from error

    def _operand(self, frame: Frame, name: str, rows: Array | None) -> pd.Series:
        """A column in a type on which the expression's arithmetic cannot wrap around."""
        column = take(frame[name], rows)
        if isinstance(column, pd.Categorical):
            if frame.is_text(name) and not self.text.startswith((f"C({name})", f"C({name},")):
                column = np.asarray(column, object)
        elif column.dtype.kind == "f" or (column.dtype.kind in "iu" and not self.text.startswith("C(")):
            column = column.astype(float, copy=False)
        elif column.dtype.kind in "iu" or (
            column.dtype == bool and re.fullmatch(r"[^~]*[-+][^~]*", self.text)
        ):
            column = column.astype(np.int64, copy=False)
        return pd.Series(column, copy=False)


def _alias(name: str) -> str:
    """An identifier for this name alone. formulaic's make `a b` and `a-b` share their centres and knots."""
    return "_" + name.encode().hex()


def take(column: Column, rows: Array | None) -> Any:
    return column if rows is None else column[rows]


def _factor(parsed: Any) -> Factor:
    text = parsed.expr
    if parsed.eval_method.value == "lookup":
        return Factor(text, (text,))
    if parsed.eval_method.value == "literal":
        raise InputError(f"The formula has the constant {text} as a term. Put arithmetic inside I(...).")
    variables, calls = _QUOTED.findall(text), set()
    nodes = list(ast.walk(ast.parse(_QUOTED.sub("(0)", text))))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    for node in nodes:
        if isinstance(node, ast.Call):
            calls.add(name := getattr(node.func, "id", None) or getattr(node.func, "attr", ""))
            if name == "Q":
                variables += [str(a.value) for a in node.args if isinstance(a, ast.Constant)]
        elif isinstance(node, ast.Name) and node not in called and node.id not in _NOT_COLUMNS:
            variables.append(node.id)
    return Factor(text, tuple(dict.fromkeys(variables)), frozenset(calls))


_NOT_COLUMNS = {"np", "contr", "Treatment", "Sum", "Poly", "Helmert", "Diff", "float", "int", "str", "bool"}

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
    """Refuse `y - z ~` and `x**2`, which formulaic reads as plain y and x."""
    on_left = "~" in _QUOTED.sub("y", text).lstrip()[1:]
    for before, token in pairwise(tokenize(text)):
        if token.kind.value != "operator":
            continue
        on_left = on_left and "~" not in token.token
        power = token.token in ("**", "^") and before.kind.value in ("name", "python")
        if power or (on_left and token.token == "-"):
            raise InputError(
                f"In {text!r}, {token.token!r} is an operator on terms, and would change nothing. "
                "Put arithmetic inside I(...), as in I(y - z) or I(x**2)."
            )


@lru_cache(256)
def _parse(text: str, others: tuple[str, ...]) -> Formula:
    try:
        _refuse_arithmetic(text)
        parsed = formulaic.Formula(text, _context={"__formulaic_variables_available__": others})
        left, right = (parsed.lhs, parsed.rhs) if hasattr(parsed, "lhs") else ((), parsed)
        right = getattr(right, "root", right) if not isinstance(right, formulaic.SimpleFormula) else right
        outcomes = [] if isinstance(left, tuple) else list(_terms(left))
        parts = [list(_terms(side)) for side in (right if isinstance(right, tuple) else [right])]
    except (FormulaicError, SyntaxError) as error:
        raise InputError(
            f"The formula {text!r} cannot be read: {str(error).splitlines()[0]} "
            "Put a name with spaces or signs between backticks, as in `body mass`."
        ) from error
    if any(len(term) != 1 for term in outcomes) or (isinstance(left, tuple) and left):
        raise InputError(f"The left side of {text!r} is not an outcome. Put arithmetic inside I(...).")
    if any(term in outcomes for term in parts[0]):
        raise InputError(f"In {text!r}, the outcome is also a regressor. Take it off the right side.")
    offsets = [term for term in parts[0] if len(term) == 1 and term[0].text.startswith("offset(")]
    parts[0] = [term for term in parts[0] if term not in offsets]
    if any(factor.text.startswith("offset(") for part in parts for term in part for factor in term):
        raise InputError(f"In {text!r}, offset(...) must be a term of its own among the regressors.")
    return Formula(tuple(t[0] for t in outcomes), tuple(map(tuple, parts)), tuple(t[0] for t in offsets))


def parse(text: str, columns: tuple[str, ...]) -> Formula:
    """Read a formula, in which `.` stands for those of `columns` that are not outcomes."""
    return _parse(text, columns if _WILDCARD.search(text) else ())


@lru_cache(256)
def full_rank(
    terms: tuple[Term, ...], categorical: frozenset[str]
) -> tuple[tuple[tuple[tuple[str, bool], ...], ...], ...]:
    """For each term, the products of factors that it adds to the span. True marks a factor coded by contrasts.

    That depends only on which factors are categorical, so formulaic decides it on two made-up rows.
    """
    texts = list(dict.fromkeys(factor.text for term in terms for factor in term))
    alias = {text: f"x{place}" for place, text in enumerate(texts)}
    rows = {alias[text]: pd.Categorical([0, 1]) if text in categorical else [0.0, 1.0] for text in texts}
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
