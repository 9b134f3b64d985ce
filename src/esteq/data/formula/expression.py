"""Evaluate the Python in a term, and note which rows each step reads.

A term means the same on other data only if a row's value comes from that row, from the neighbours that a lag
names, and from what was remembered at the fit. So each step of the expression is one of:

- row-wise: an operator, a ufunc, or a function that `functions.py` lists;
- a statistic: columns become one number, or a table for a lookup. It is remembered, as a spline's knots are;
- a lag or one of its relatives;
- anything else, which is taken to mix the rows. That can be fitted, but not replayed.
"""

from __future__ import annotations

import ast
import builtins
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues
from pandas.api.typing import Rolling, SeriesGroupBy

from esteq._types import Array
from esteq.data.formula import functions as known
from esteq.data.formula.frame import Frame, missing, take
from esteq.data.formula.lags import Reach, periods_of, unit_codes
from esteq.errors import InputError, unknown

QUOTED = re.compile(r"`([^`]*)`")
_ALIAS = re.compile(r"_quoted_([0-9a-f]*)")

_ARITHMETIC = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}  # fmt: skip
_LOGIC = {
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Invert: operator.inv,
}
_COMPARISONS = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_OPERATORS: dict[type, Callable[..., Any]] = {**_ARITHMETIC, **_LOGIC, **_COMPARISONS}  # type: ignore[dict-item]
_COLLECTIONS = {ast.List: list, ast.Tuple: tuple, ast.Set: set}
_ACCESSORS = ("dt", "str", "cat")

State = dict[str, dict[str, Any]]  # what was learnt at the fit, under the text that learnt it


class Syntax(NamedTuple):
    """An expression, and what can be told of it without data."""

    tree: ast.expr
    columns: dict[ast.AST, str]  # the nodes that name a column
    grouping: frozenset[str]  # the columns that only say which rows belong together
    calls: frozenset[str]
    filled: frozenset[str]  # the columns in a call that says what becomes of missing values


def _called(node: ast.Call) -> str:
    return getattr(node.func, "id", None) or getattr(node.func, "attr", "")


def _unquoted(text: str) -> str:
    return _ALIAS.sub(lambda alias: f"`{bytes.fromhex(alias[1]).decode()}`", text)


def aliased(text: str) -> str:
    """The text with each name in backticks as a name that Python can parse."""
    return QUOTED.sub(lambda name: f"_quoted_{name[1].encode().hex()}", text)


def written(node: ast.AST) -> str:
    """A node's text, with its backticks back."""
    return _unquoted(ast.unparse(node))


def _groupers(call: ast.Call) -> list[ast.expr]:
    """The arguments that divide the rows into units."""
    given = [keyword.value for keyword in call.keywords if keyword.arg == "by"]
    given = {"lag": given, "groupby": given + call.args[:1]}.get(_called(call), [])
    return [item for node in given for item in getattr(node, "elts", [node])]


def _placers(call: ast.Call) -> list[ast.expr]:
    """The arguments that only say where a row lies in a panel: its units, and the time of a lag."""
    times = [keyword.value for keyword in call.keywords if keyword.arg == "time" and _called(call) == "lag"]
    return _groupers(call) + times


def _local_names(scope: ast.AST) -> list[ast.AST]:
    """The uses of the names that a lambda or a comprehension binds."""
    if isinstance(scope, ast.Lambda):
        bound, outside = {arg.arg for arg in scope.args.args}, []
    elif loops := getattr(scope, "generators", None):
        bound = {node.id for loop in loops for node in ast.walk(loop.target) if isinstance(node, ast.Name)}
        outside = list(ast.walk(loops[0].iter))
    else:
        return []
    return [node for node in ast.walk(scope) if getattr(node, "id", None) in bound and node not in outside]


class _DottedNames(ast.NodeTransformer):
    """Reads `wt.loss` as one name, as R does, unless `loss` is called or is an attribute of a column."""

    def __init__(self, tree: ast.expr) -> None:
        nodes = list(ast.walk(tree))
        self.spared: set[ast.AST] = {node.func for node in nodes if isinstance(node, ast.Call)}
        self.spared |= {name for scope in nodes for name in _local_names(scope)}

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        owner = node.value
        if not isinstance(owner, ast.Name) or owner.id in ("np", "contr") or {node, owner} & self.spared:
            return node
        if hasattr(pd.Series, node.attr):
            return node
        name = f"{_unquoted(owner.id).strip('`')}.{node.attr}"
        return ast.copy_location(ast.Name(f"_quoted_{name.encode().hex()}", ast.Load()), node)


@lru_cache(1024)
def syntax(text: str) -> Syntax:
    """A name is a column unless its place says otherwise, so that a column may be called `Treatment`."""
    tree = ast.parse(aliased(text), mode="eval").body
    tree = _DottedNames(tree).visit(tree)
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    others: set[ast.AST] = {call.func for call in calls}
    others |= {
        node.value for node in nodes
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("np", "contr")
    }  # fmt: skip
    others |= {node for scope in nodes for node in _local_names(scope)}
    for call in calls:
        options = [*call.args[isinstance(call.func, ast.Name) :], *(k.value for k in call.keywords)]
        names = known.CONTRASTS if _called(call) == "C" else known.TYPES
        others |= {node for node in options if getattr(node, "id", None) in names}
    groupers = [node for call in calls for node in _placers(call)]
    columns: dict[ast.AST, str] = {}
    for node in nodes:
        match node:
            case ast.Name(id=name) if node not in others:
                columns[node] = _unquoted(name).strip("`")
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=name)]):
                columns[node] = str(name)
            case ast.Constant(value=str(name)) if node in groupers:
                columns[node] = name
    grouping = set(columns.values()) - {name for node, name in columns.items() if node not in groupers}
    fills = (call for call in calls if _called(call) in known.FILL_GAPS)
    filled = {columns[node] for call in fills for node in ast.walk(call) if node in columns}
    return Syntax(tree, columns, frozenset(grouping), frozenset(map(_called, calls)), frozenset(filled))


@dataclass
class Reads:
    """What a term read besides each row itself. Each entry is the text of the step that did so."""

    statistics: list[str] = field(default_factory=list)  # computed here, not recalled
    bases: list[str] = field(default_factory=list)  # learnt, and not as moments that partitions can pool
    mixing: list[str] = field(default_factory=list)
    lags: list[Reach] = field(default_factory=list)  # the steps along the rows that do not name their units
    untimed: list[tuple[Reach, Array]] = field(default_factory=list)  # lags without time=, and their units


class Operand(NamedTuple):
    value: Any
    per_row: bool = False  # whether it comes from columns, other than through a statistic
    gaps: Any = False  # the rows in which something that it comes from is missing


def _joined(value: Any, operands: Iterable[Operand]) -> Operand:
    operands = list(operands)
    gaps = reduce(operator.or_, (operand.gaps for operand in operands), False)
    return Operand(value, any(operand.per_row for operand in operands), gaps)


def _is_one_value(value: Any) -> bool:
    return pd.api.types.is_scalar(value) and not np.ndim(value)  # formulaic's proxies pass for numbers


def _kind(value: Any) -> str:
    return getattr(getattr(value, "dtype", None), "kind", "")


def _as_count(value: Any) -> Any:
    return value.astype(float) if _kind(value) == "b" else value


def _as_flag(value: Any) -> Any:
    """Booleans with gaps are stored as floats."""
    return value == 1 if _kind(value) == "f" and (np.isin(value, (0, 1)) | np.isnan(value)).all() else value


class Evaluation:
    """One expression on some rows of a frame. What it learns is kept in `state`, and used if it is there."""

    def __init__(self, text: str, frame: Frame, state: State, rows: Array | None) -> None:
        self.text, self.frame, self.state, self.rows = text, frame, state, rows
        self.syntax, self.reads = syntax(text), Reads()
        has_lags = not self.syntax.calls.isdisjoint(known.NEIGHBOURS)
        # A term that says what becomes of some columns' gaps may still have those of its other columns.
        self.filled = frozenset[str]() if has_lags else self.syntax.filled
        self.tracks_gaps = has_lags or bool(self.filled)
        self.n = frame.rows.n if rows is None else len(rows)

    def result(self) -> Operand:
        result = self._operand(self.syntax.tree, widen=True)
        value = result.value.values if isinstance(result.value, known.Marked) else result.value
        if not result.per_row:
            self.reads.mixing.append(self.text)  # values that go by position, such as np.arange(100)
        elif (
            isinstance(value, pd.Series)
            and len(value) == self.n
            and not value.index.equals(pd.RangeIndex(self.n))
        ):
            raise InputError(f"The term {self.text} puts the rows in another order. Compute it beforehand.")
        return result

    def _operand(self, node: ast.AST, widen: bool) -> Operand:
        """The value of a node. Without `widen`, floats keep the width that they have in the frame."""
        if node in self.syntax.columns:
            return self._column(self.syntax.columns[node], widen)
        return self._remembered(node, widen, whatever_its_shape=False)

    def _remembered(self, node: ast.AST, widen: bool, *, whatever_its_shape: bool) -> Operand:
        """A step's value, which is a statistic if it makes one number of columns, or serves as a table."""
        if isinstance(node, ast.Constant | ast.Name) and node not in self.syntax.columns:
            return self._step(node, widen)
        key = f"{self.text} at {node.col_offset}:{node.end_col_offset}"  # type: ignore[attr-defined]
        if key in self.state:
            return Operand(self.state[key]["statistic"])
        outer, self.reads = self.reads, Reads()
        operand = self._operand(node, widen) if node in self.syntax.columns else self._step(node, widen)
        inner, self.reads = self.reads, outer
        if operand.per_row and (whatever_its_shape or _is_one_value(operand.value)):
            self.state[key] = {"statistic": operand.value}
            outer.statistics.append(written(node))
            return Operand(operand.value)
        for name, steps in vars(inner).items():
            getattr(outer, name).extend(steps)
        return operand

    def _column(self, name: str, widen: bool) -> Operand:
        """A column in the type that it had at the fit, and in which arithmetic cannot wrap around."""
        column = take(self.frame.like(name, self.state.setdefault(f"column {name}", {})), self.rows)
        gaps = self.tracks_gaps and name not in self.filled and missing(column)
        if isinstance(column, pd.Categorical) and "dtype" not in self.state[f"column {name}"]:
            column = np.asarray(column, object)
        elif column.dtype.kind in "iu":
            column = column.astype(np.int64 if self.text.startswith("C(") else float, copy=False)
        elif column.dtype.kind == "f" and widen:
            column = column.astype(float, copy=False)
        return Operand(pd.Series(column, copy=False), True, gaps)

    def _labels(self, node: ast.AST, *, as_units: bool = False) -> Operand:
        """Labels need no arithmetic, so a column of them is used as it is stored."""
        if node not in self.syntax.columns:
            return self._operand(node, widen=True)
        name = self.syntax.columns[node]
        column = take(self.frame.labels(name) if as_units else self.frame[name], self.rows)
        return Operand(pd.Series(column, copy=False), True, self.tracks_gaps and missing(column))

    def _step(self, node: ast.AST, widen: bool) -> Operand:
        match node:
            case ast.Constant(value=value):
                return Operand(value)
            case ast.Name(id=name):
                return Operand(_function(name))
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
                operands = [self._operand(item, widen) for item in items]
                return _joined(_COLLECTIONS[type(node)](x.value for x in operands), operands)
            case ast.BinOp(op=op, left=left, right=right) if type(op) in _OPERATORS:
                return self._operation(node, type(op), [left, right], widen)
            case ast.UnaryOp(op=op, operand=only) if type(op) in _OPERATORS:
                return self._operation(node, type(op), [only], widen)
            case ast.Compare(ops=[op], left=left, comparators=[right]) if type(op) in _OPERATORS:
                _refuse_unbracketed(node, left, right)
                return self._operation(node, type(op), [left, right], widen=False)
            case ast.Attribute():
                return self._attribute(node, widen)
            case ast.Subscript():
                return self._item(node, widen)
            case ast.Call():
                return self._call(node, widen)
        return self._plain_python(node)

    def _noting(self, node: ast.AST, result: Operand, *, row_wise: bool) -> Operand:
        if result.per_row and not row_wise:
            self.reads.mixing.append(written(node))
            if self.tracks_gaps and getattr(result.value, "shape", None) == (self.n,):
                return result._replace(gaps=_absent(result.value))  # a lag may be hidden in the step
        return result

    def _operation(self, node: ast.AST, op: type, nodes: list[ast.expr], widen: bool) -> Operand:
        operands = [self._operand(child, widen) for child in nodes]
        values = [operand.value for operand in operands]
        if op in (ast.Add, ast.Sub, ast.USub):
            values = list(map(_as_count, values))
        elif op in _LOGIC and op is not ast.BitXor:  # x^2 must stay an error
            values = list(map(_as_flag, values))
        return self._noting(node, _joined(_OPERATORS[op](*values), operands), row_wise=_aligned(operands))

    def _attribute(self, node: ast.Attribute, widen: bool) -> Operand:
        owner = self._operand(node.value, widen)
        row_wise = node.attr in (*_ACCESSORS, "values") or _accessor(node.value) == "dt"
        if node.attr == "codes":  # which mean the same only where the categories are remembered
            name = self.syntax.columns.get(getattr(node.value, "value", node))
            if row_wise := name is not None:
                self.state[f"column {name}"]["closed"] = True
        return self._noting(node, owner._replace(value=getattr(owner.value, node.attr)), row_wise=row_wise)

    def _item(self, node: ast.Subscript, widen: bool) -> Operand:
        owner, key = self._operand(node.value, widen), self._operand(node.slice, widen)
        of_columns = (
            isinstance(key.value, tuple) and isinstance(key.value[0], slice) and key.value[0] == slice(None)
        )
        within_rows = of_columns or isinstance(owner.value, Mapping) or _accessor(node.value) == "str"
        row_wise = not owner.per_row or (within_rows and not key.per_row)
        return self._noting(node, _joined(owner.value[key.value], [owner, key]), row_wise=row_wise)

    def _plain_python(self, node: ast.AST) -> Operand:
        """A lambda, a comprehension, a dict or the like."""
        used = {child: self.syntax.columns[child] for child in ast.walk(node) if child in self.syntax.columns}
        operands = {child: self._column(name, widen=True) for child, name in used.items()}
        scope = {getattr(child, "id", ""): operand.value for child, operand in operands.items()}
        scope["Q"] = lambda name: self._column(name, widen=True).value
        code = f"np.s_[{ast.unparse(node)}]" if isinstance(node, ast.Slice) else ast.unparse(node)
        value = eval(code, {**known.FUNCTIONS, **scope})
        return self._noting(node, _joined(value, operands.values()), row_wise=False)

    def _call(self, node: ast.Call, widen: bool) -> Operand:
        name = _called(node)
        widen = name in known.LEARNERS or (widen and name not in known.DISCRETE)
        if isinstance(node.func, ast.Attribute):
            owner = self._operand(node.func.value, widen)
            owner = owner if _sees_one_row(name) else _blanked(owner)
            function, operands = getattr(owner.value, name), [owner] if owner.per_row else []
        else:
            function, operands = self._operand(node.func, widen).value, []
        first = len(operands)
        keywords = [keyword.arg or "**" for keyword in node.keywords]
        for key, child in [*((None, x) for x in node.args), *((k.arg, k.value) for k in node.keywords)]:
            is_subject = not operands if key is None else key in ("x", "data")
            operands.append(self._argument(node, child, widen, is_subject=is_subject))
        values = [_as_count(x.value) if name in known.COUNTING else x.value for x in operands[first:]]
        values, options = values[: len(node.args)], dict(zip(keywords, values[len(node.args) :], strict=True))
        options |= options.pop("**", {})
        if isinstance(function, np.ufunc) and len(values) > function.nin:  # NumPy would write into the last
            raise InputError(
                f"{written(node)} has too many arguments. For a logarithm to base b, write I(log(x) / log(b))."
            )
        if name in known.LEARNERS and isinstance(node.func, ast.Name):
            return _joined(self._learn(node, function, values, options), operands)
        if function is known.lag and options.get("time") is not None:
            options["time"] = periods_of(options["time"], self.state.setdefault(written(node), {}))
        result = _joined(function(*values, **options), operands)
        if self.tracks_gaps and result.per_row and _fills_gaps(node):
            result = result._replace(gaps=_absent(result.value))
        if (
            self.filled
            and result.per_row
            and (name in known.CHOICES | known.SKIP_GAPS or "fill_value" in options)
        ):
            hidden = _gaps_of_choice(*operands) if function is np.where else _hidden_gaps(operands)
            result = result._replace(gaps=_absent(result.value) | hidden)
        if not result.per_row or name == "groupby":
            return result

        subject = operands[0].value
        if function is known.lag and "time" not in options:
            others = function(np.arange(self.n), *values[1:], **options).fillna(-1).to_numpy(np.intp)
            self.reads.untimed.append((Reach(written(node), others), unit_codes(options.get("by"), self.n)))
        within_units = (
            "by" in options or options.get("time") is not None or isinstance(subject, SeriesGroupBy)
        )
        if name in known.NEIGHBOURS | known.RUNNING and not within_units:
            others = _rows_read(name, subject, values[1 - first :], options, self.n)
            self.reads.lags += [Reach(written(node), rows) for rows in others]
        if name == "rolling":  # whose values come from the next call
            return result
        if name in known.NEIGHBOURS or isinstance(subject, Rolling):
            value = result.value
            if isinstance(subject, Rolling) and value.index.nlevels > 1:  # after groupby, unit by unit
                value = value.set_axis(value.index.get_level_values(-1)).reindex(range(self.n))
            return Operand(value, True, _absent(value))
        return self._noting(node, result, row_wise=_is_row_wise(node, function, operands, options))

    def _argument(self, call: ast.Call, node: ast.expr, widen: bool, *, is_subject: bool) -> Operand:
        """An argument: the units of a lag, the table of a lookup, or a plain operand."""
        name, groupers = _called(call), _groupers(call)
        if groupers and (node in groupers or getattr(node, "elts", None) == groupers):
            units = [self._labels(grouper, as_units=True) for grouper in groupers]
            return Operand([unit.value for unit in units], True) if units[0].per_row else units[0]
        if name in known.LOOKUPS and not is_subject:
            return self._remembered(node, widen, whatever_its_shape=True)
        operand = self._labels(node) if name == "C" else self._operand(node, widen)
        if name == "lag" and isinstance(operand.value, known.Marked):
            raise InputError("C(...) must be outermost. Write C(lag(x)), not lag(C(x)).")
        return operand if _sees_one_row(name) else _blanked(operand)

    def _learn(self, node: ast.Call, function: Any, values: list[Any], options: dict[str, Any]) -> Any:
        """Call one of formulaic's stateful transforms, on the rows in which its argument is not missing."""
        name, text = _called(node), written(node)
        subject, *rest = values or [options.pop("x", options.pop("data", None))]
        state = self.state.setdefault(text, {})
        absent = missing(np.asarray(subject))
        if absent.all():
            return np.full(len(absent), np.nan)
        value = function(subject[~absent] if absent.any() else subject, *rest, **options, _state=state)
        if not state and name != "poly":  # whose raw powers need none
            raise RuntimeError(f"This version of formulaic does not report what {name}(...) learns.")
        nested = any(
            _called(x) in known.LEARNERS for x in ast.walk(node) if isinstance(x, ast.Call) and x is not node
        )
        if name in known.MOMENTS:
            settled = not (rest or options or nested)
        else:
            fixed = {"knots", "lower_bound", "upper_bound"} <= options.keys() and "constraints" not in options
            settled = fixed or not state
        if not settled:
            self.reads.bases.append(text)
        if name in known.SPLINES:
            return Basis({key: _spread(column, absent) for key, column in value.items()})
        if isinstance(value, FactorValues):  # poly, whose columns are named for their degrees
            return FactorValues(_spread(np.asarray(value), absent), column_names=range(1, value.shape[1] + 1))
        return _spread(value, absent)


class Basis(dict[Any, Array]):
    """The columns of a spline."""


def _function(name: str) -> Any:
    if name in known.FUNCTIONS:
        return known.FUNCTIONS[name]
    if name in known.ELSEWHERE:
        raise InputError(f"A formula has no {name}(...). {known.ELSEWHERE[name]}")
    if not hasattr(builtins, name):
        raise unknown("function in the formula,", name, known.FUNCTIONS)
    return getattr(builtins, name)


def _refuse_unbracketed(comparison: ast.Compare, left: ast.expr, right: ast.expr) -> None:
    """R reads `a == 1 & b` as two conditions, and Python as `a == (1 & b)`."""
    for side, inner in (left, "right"), (right, "left"):
        is_joined = isinstance(side, ast.BinOp) and isinstance(side.op, ast.BitAnd | ast.BitOr)
        if is_joined and not isinstance(getattr(side, inner), ast.Compare):
            raise InputError(
                f"In {written(comparison)}, Python would join {written(side)} before it compares. Join conditions as "
                "in (a > 0) & (b < 1), with each in parentheses."
            )


def _accessor(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) and node.attr in _ACCESSORS else None


def _aligned(operands: Iterable[Operand]) -> bool:
    """Whether none is a vector from outside the frame, which would meet the rows by position."""
    return all(
        x.per_row or not isinstance(x.value, np.ndarray | range) or not np.ndim(x.value) for x in operands
    )


def _is_row_wise(call: ast.Call, function: Any, operands: list[Operand], options: Mapping[str, Any]) -> bool:
    """Whether each row of a call's result is known to come from that row of its `operands` alone."""
    name, subject, axis = _called(call), operands[0].value, options.get("axis")
    if isinstance(subject, SeriesGroupBy) or not options.keys().isdisjoint(("method", "limit")):
        return False  # pandas' options for filling a gap from other rows
    if name in known.LOOKUPS:
        return name != "apply" or callable(operands[-1].value)  # text would name any method at all
    if name in known.TABLE_FIRST:
        return not operands[0].per_row
    if _accessor(getattr(call.func, "value", call)):
        return name != "get_dummies"
    if name in known.ELEMENTWISE or (isinstance(function, np.ufunc) and function.signature is None):
        return _aligned(operands)
    # A reduction may run over several columns and not over the rows, as in np.mean([a, b], axis=0).
    if isinstance(subject, list | tuple):
        return axis == 0 or (axis is None and (name == "reduce" or function is sum))
    return axis in (1, -1) and np.ndim(subject) == 2


def _fills_gaps(call: ast.Call) -> bool:
    """Whether a call says what becomes of missing values: by itself, or as a choice by whether they are missing."""
    if _called(call) in known.CHOICES and call.args:
        return any(
            _called(node) in known.FILL_GAPS for node in ast.walk(call.args[0]) if isinstance(node, ast.Call)
        )
    return _called(call) in known.FILL_GAPS


def _hidden_gaps(operands: Iterable[Operand]) -> Any:
    """Those that show as no missing value, because a comparison has made them false. No call can allow for them."""
    columns = (x for x in operands if np.ndim(x.gaps) and getattr(x.value, "ndim", 0))
    return reduce(operator.or_, (x.gaps & ~_absent(x.value) for x in columns), False)


def _gaps_of_choice(condition: Operand, yes: Operand, no: Operand) -> Array:
    """Those of `np.where`: a gap matters only in the branch that is taken."""
    return condition.gaps | np.where(condition.value, yes.gaps, no.gaps)


def _sees_one_row(name: str) -> bool:
    """Whether a function of this name leaves a gap in its own row. Any other may carry it to the rest."""
    is_ufunc = isinstance(getattr(np, name, None), np.ufunc)
    return is_ufunc or name in known.ONE_ROW


def _blanked(operand: Operand) -> Operand:
    """With NaN in its gaps, where a comparison or a choice such as `np.where` will have left a value."""
    value = operand.value
    is_column = isinstance(value, np.ndarray | pd.Series | pd.DataFrame | pd.Categorical)
    if not (
        is_column and np.any(operand.gaps) and value.shape[:1] == np.shape(operand.gaps) and value.ndim < 3
    ):
        return operand
    if value.ndim == 2:
        blanked = pd.DataFrame(value).apply(lambda column: _as_count(column).mask(operand.gaps))
    else:
        blanked = _as_count(pd.Series(value)).mask(operand.gaps)
    return operand._replace(value=blanked.to_numpy() if isinstance(value, np.ndarray) else blanked)


def _absent(value: Any) -> Array:
    return missing(np.column_stack(list(value.values())) if isinstance(value, Mapping) else np.asarray(value))


def _spread(values: Array, absent: Array) -> Array:
    if not absent.any():
        return values
    spread = np.full((len(absent), *values.shape[1:]), np.nan)
    spread[~absent] = values
    return spread


def _rows_read(name: str, subject: Any, values: list[Any], options: dict[str, Any], n: int) -> list[Array]:
    """For a step that runs along the rows, the nearest and the farthest other row that each row reads."""
    places = pd.Series(np.arange(n, dtype=float))
    if name in known.SHIFTS:
        lengths = [options[key] for key in ("k", "offset", "periods") if key in options]
        reached = [places.shift([*values, *lengths, 1][0])]
    elif name in known.FILLS:
        present = places.mask(_absent(subject))
        reached = [present.ffill()] * (name != "bfill") + [present.bfill()] * (name != "ffill")
    elif name == "rolling":
        window = places.rolling(*values, **options)
        reached = [window.min(), window.max(), places.shift().where(window.count() > 1)]
    else:
        reached = [places.shift()]
    return [rows.fillna(-1).to_numpy(np.intp) for rows in reached]
