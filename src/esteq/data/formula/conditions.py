"""Conditions on rows, written as in pandas' `query`.

A comparison with a missing value is neither true nor false. As in R and SQL, `or` is still true if its other
side is, and `and` is still false if its other side is.
"""

from __future__ import annotations

import ast
import io
import tokenize
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from esteq._types import Array
from esteq.data.formula.coding import evaluate
from esteq.data.formula.expression import aliased, written
from esteq.data.formula.frame import Frame, missing, plain
from esteq.data.formula.terms import Factor, expression
from esteq.errors import InputError

_WORDS = {"&": "and", "|": "or"}  # so that they bind less tightly than a comparison


class Truth(NamedTuple):
    """The rows in which a condition is known to be true, and those in which it is known to be false."""

    true: Array
    false: Array

    def negated(self) -> Truth:
        return Truth(self.false, self.true)


def truth(text: str, frame: Frame, what: str) -> Truth:
    """Evaluate a column's name or a condition, which was given as the keyword `what`."""
    if text in frame.names:
        return _of_factor(Factor(text, (text,)), frame)
    source = aliased(text := text.strip())
    try:
        ast.parse(source, mode="eval")
    except SyntaxError as error:
        raise InputError(
            f'{what}={text!r} cannot be read: {error.msg}. Write it as in "age >= 18".'
        ) from None
    tokens = [token.string for token in tokenize.generate_tokens(io.StringIO(source).readline)]
    if "lambda" in tokens or "for" in tokens:  # plain Python, whose operators keep their meaning
        return _of_factor(expression(text), frame)
    tree = ast.parse(" ".join(_WORDS.get(token, token) for token in tokens).strip(), mode="eval")
    return _of_node(_Comparisons().visit(tree.body), frame)


def _of_node(node: ast.expr, frame: Frame) -> Truth:
    match node:
        case ast.UnaryOp(op=ast.Not() | ast.Invert(), operand=operand):
            return _of_node(operand, frame).negated()
        case ast.BoolOp(op=ast.And(), values=values):
            return _all([_of_node(value, frame) for value in values])
        case ast.BoolOp(values=values):
            return _all([_of_node(value, frame).negated() for value in values]).negated()
    return _of_factor(expression(written(_Operators().visit(node))), frame)


def _all(parts: list[Truth]) -> Truth:
    true, false = zip(*parts, strict=True)
    return Truth(np.all(true, axis=0), np.any(false, axis=0))


def _of_factor(factor: Factor, frame: Frame) -> Truth:
    values = evaluate(factor, frame, {})
    flags = np.asarray(plain(values.column))
    if flags.ndim != 1 or not np.isin(flags[~pd.isna(flags)], (0, 1)).all():
        raise InputError(f"{factor.text} must be true or false in each row, as age >= 18 is.")
    known = ~pd.isna(flags)
    if not factor.fills_gaps:
        gaps = [values.gaps] if factor.looks_along_rows else [missing(frame[x]) for x in factor.variables]
        known &= ~np.any(gaps, axis=0)
    return Truth(known & (flags == 1), known & (flags == 0))


class _Comparisons(ast.NodeTransformer):
    """Spells out `a < b < c`, `a in [...]` and `a == [...]`."""

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        pairs = zip(pairwise([node.left, *node.comparators]), node.ops, strict=True)
        parts = [_comparison(left, op, right) for (left, right), op in pairs]
        return ast.BoolOp(ast.And(), parts) if len(parts) > 1 else parts[0]


def _comparison(left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    is_list = isinstance(right, ast.List | ast.Tuple | ast.Set)
    if not (isinstance(op, ast.In | ast.NotIn) or (is_list and isinstance(op, ast.Eq | ast.NotEq))):
        return ast.Compare(left, [op], [right])
    choices = ast.List([right]) if isinstance(right, ast.Constant) else right
    among = ast.Call(ast.Attribute(left, "isin"), [choices], [])
    return among if isinstance(op, ast.In | ast.Eq) else ast.UnaryOp(ast.Not(), among)


class _Operators(ast.NodeTransformer):
    """Writes `and`, `or` and `not` inside a larger expression as the operators that columns have."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        op = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        return reduce(lambda left, right: ast.BinOp(left, op, right), node.values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return ast.UnaryOp(ast.Invert(), node.operand) if isinstance(node.op, ast.Not) else node
