"""Restrictions written as text, such as "educ = 2 * exper", become functions of the parameters."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from esteq.data.params import Layout
from esteq.errors import InputError
from esteq.results.selection import is_known, places, term_of

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: lambda value: value,
}
_FUNCTIONS = {"exp": np.exp, "log": np.log, "sqrt": np.sqrt}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


class Restrictions:
    """Equations between parameters. Called with the flat parameters, it gives each one's left minus right.

    A side may use names, keys of `init`, a formula's terms, numbers, + - * / ^, exp, log and sqrt. A side
    alone is given as it is. The text is parsed and never executed.
    """

    def __init__(self, texts: Sequence[str], layout: Layout, names: Sequence[str]) -> None:
        self._layout, self._names = layout, names
        keys = (".".join(map(str, p.path[: i + 1])) for p in layout.parts for i in range(len(p.path)))
        self._known = {*names, *keys, *map(term_of, names)}
        self._places: list[list[int]] = []
        self._equations = [(text, sides) for text in texts for sides in self._parse(text)]

    def _symbol(self, name: str) -> str:
        self._places.append(places(name, self._layout, self._names))
        return f"_{len(self._places) - 1}"

    def _parse(self, text: str) -> list[list[ast.expr]]:
        # Names need not be identifiers, so the longest that fits is replaced by a symbol first.
        squeezed = text.replace(" ", "")
        present = (
            name
            for name in self._known
            if name.strip() and name.replace(" ", "") in squeezed and not re.fullmatch(_NUMBER, name)
        )
        names = "|".join(map(_pattern, sorted(present, key=len, reverse=True))) or "(?!)"
        token = (
            rf"`([^`]+)`|(?<![\w.])({names})(?!\w)|{_NUMBER}|(?:exp|log|sqrt)\s*\(|(\w[\w.:]*(?:\[[^]]*\])?)"
        )

        def replaced(match: re.Match[str]) -> str:
            name = match[1] or match[2] or match[3]
            return self._symbol(name) if name else match[0]

        code = (
            self._symbol(text) if is_known(text, self._layout, self._names) else re.sub(token, replaced, text)
        )
        if re.search(rf"(?<![\w.]){_NUMBER},\d", code):
            raise InputError(
                f"The restriction {text!r} has a comma between digits. Write numbers as in 1000 or 1.5, and "
                "separate restrictions with a semicolon."
            )
        pieces = re.split("[,;\n]", code.strip().replace("^", "**"))
        if any(piece.strip() and "_" not in piece for piece in pieces):
            raise InputError(
                f"The restriction {text!r} has a part without any parameter, so there is nothing to test. "
                "A comma separates restrictions; write numbers as in 1000 or 1.5."
            )
        try:
            return [
                [ast.parse(side.strip(), mode="eval").body for side in re.split("==?", equation)]
                for equation in pieces
            ]
        except SyntaxError:
            raise _unreadable(text) from None

    def _value(self, node: ast.expr, beta: Any, text: str) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return np.float64(number)
            case ast.Name(symbol) if symbol[1:].isdigit():
                return beta[np.array(self._places[int(symbol[1:])])]
            case ast.UnaryOp(op, inner) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._value(inner, beta, text))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](
                    *_matched([self._value(n, beta, text) for n in (left, right)], text)
                )
            case ast.Call(ast.Name(name), [inner], []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](self._value(inner, beta, text))
        raise _unreadable(text)

    def _gaps(self, beta: Any) -> Iterator[tuple[Any, bool]]:
        """Each gap or lone side, and whether it is a gap."""
        for text, sides in self._equations:
            values = _matched([self._value(side, beta, text) for side in sides], text)
            for gap in [left - right for left, right in pairwise(values)] or values:
                yield gap, len(sides) > 1

    def __call__(self, beta: Any) -> dict[int, Any]:
        return dict(enumerate(gap for gap, _ in self._gaps(beta)))

    def equated(self) -> list[bool]:
        """Whether each value is the gap between two sides."""
        with np.errstate(all="ignore"):
            return [is_gap for gap, is_gap in self._gaps(np.ones(self._layout.size)) for _ in range(gap.size)]


def _pattern(name: str) -> str:
    """A formula puts spaces of its own into a term such as `I(x**2)`."""
    return re.escape(name).replace(r"\ ", " ?") if "(" in name else re.escape(name)


def _matched(values: list[Any], text: str) -> list[Any]:
    if len(sizes := {value.shape[0] for value in values if value.shape} - {1}) > 1:
        raise InputError(f"The restriction {text!r} pairs {min(sizes)} parameters with {max(sizes)}.")
    return values


def _unreadable(text: str) -> InputError:
    if "<" in text or ">" in text:
        return InputError(
            f"The restriction {text!r} cannot be read. For a one-sided test, write the null hypothesis as an "
            "equation such as 'a = 0', and pass alternative='less' or 'greater'."
        )
    return InputError(
        f"The restriction {text!r} cannot be read. Write an equation such as 'a = 2 * b', with + - * / ^, "
        "exp, log and sqrt, and put backticks around an odd name; or pass a function of the parameters."
    )
