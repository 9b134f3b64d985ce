"""NumPy's choices, tables and orderings, in recorded form."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from esteq.compiler.graph import ops
from esteq.compiler.graph.nodes import Node
from esteq.compiler.graph.traced import FUNCTIONS, METHODS, Traced, as_node, as_traced, concrete, stands_for
from esteq.compiler.trace.shapes import cast


@stands_for(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    return ops.where(cast(condition, bool), *map(as_node, choices)) if choices else _nonzero(condition)


@stands_for(np.nonzero)
def _nonzero(x: Any) -> tuple[Node]:
    if x.ndim != 1:
        raise NotImplementedError
    return (ops.nonzero(cast(x, bool)),)


FUNCTIONS[np.flatnonzero] = lambda x: _nonzero(np.ravel(x))[0]


@stands_for(np.select)
def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = _where(condition, choice, default)
    return default


FUNCTIONS[np.choose] = lambda a, choices: _select(
    [a == place for place in range(len(choices))], list(choices)
)


@stands_for(np.piecewise)
def _piecewise(x: Any, condlist: Sequence[Any], funclist: Sequence[Any]) -> Any:
    if not isinstance(condlist, list | tuple) or x.dtype != float:
        raise NotImplementedError
    pieces = [piece(x) if callable(piece) else piece for piece in funclist]
    *pieces, otherwise = pieces if len(pieces) > len(condlist) else [*pieces, 0.0]
    return cast(_select(condlist[::-1], pieces[::-1], otherwise), float)  # the last that holds is taken


@stands_for(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    if not isinstance(a, Traced) or a.ndim != 2:
        raise NotImplementedError
    a.assign(_where(np.eye(*a.shape, dtype=bool), val, a))


@stands_for(np.clip)
def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for ufunc, bound in ((np.maximum, a_min), (np.maximum, min), (np.minimum, a_max), (np.minimum, max)):
        x = x if bound is None else ufunc(x, bound)
    return x


@stands_for(np.nan_to_num)
def _nan_to_num(x: Any, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    fills = concrete((nan, posinf, neginf), "a value for np.nan_to_num to fill in")
    result = ops.each(_cleaner(*fills), as_node(x))
    if not copy and x.shape:
        x.assign(result)
    return result


@functools.cache
def _cleaner(nan: float, posinf: float | None, neginf: float | None) -> Callable[..., Any]:
    return partial(np.nan_to_num, nan=nan, posinf=posinf, neginf=neginf)


@stands_for(np.round, np.around)
def _round(x: Any, decimals: int = 0) -> Any:
    return ops.each(_rounder(operator.index(decimals)), as_node(x))


@functools.cache
def _rounder(decimals: int) -> Callable[..., Any]:
    return partial(np.round, decimals=decimals)


@stands_for(np.isclose)
def _isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)


def _lookup(function: Callable[..., Any], x: Any, table: Any) -> Node:
    """An elementwise function of `x` that is set by a constant table."""
    table = concrete(table, "used as a table")
    return ops.each(lambda values: function(values, table), as_node(x))


FUNCTIONS[np.isin] = lambda x, table, invert=False: _lookup(partial(np.isin, invert=invert), x, table)
FUNCTIONS[np.digitize] = lambda x, bins, right=False: _lookup(partial(np.digitize, right=right), x, bins)
FUNCTIONS[np.searchsorted] = lambda a, v, side="left": _lookup(lambda v, a: np.searchsorted(a, v, side), v, a)


@stands_for(np.sinc)
def _sinc(x: Any) -> Any:
    angle = np.pi * np.where(x == 0, 1.0, x)
    return np.where(x == 0, 1.0, np.sin(angle) / angle)


@stands_for(np.interp)
def _interp(x: Any, xp: Any, fp: Any) -> Any:
    knots, fp = np.asarray(concrete(xp, "used as the knots of np.interp"), float), as_traced(fp)
    x = np.clip(as_traced(x), knots[0], knots[-1])
    low = np.clip(np.searchsorted(knots, x, "right") - 1, 0, len(knots) - 2)
    start, width = as_traced(knots)[low], as_traced(np.diff(knots))[low]
    return fp[low] + (x - start) / width * (fp[low + 1] - fp[low])


def _positions(function: Callable[..., Any], x: Any, *args: Any, **options: Any) -> Node:
    return ops.discrete(lambda values: function(values, *args, **options), as_node(x))


FUNCTIONS.update({f: partial(_positions, f) for f in (np.argsort, np.argmax, np.argmin)})


@stands_for(np.sort)
def _sort(x: Any, axis: int = -1) -> Any:
    return x[np.argsort(x)] if x.ndim == 1 else np.take_along_axis(x, np.argsort(x, axis), axis)


@stands_for(np.quantile)
def _quantile(x: Any, q: Any) -> Any:
    place = np.asarray(concrete(q, "used as a probability")) * (x.size - 1)
    ordered, low, high = np.sort(np.ravel(x)), np.floor(place).astype(int), np.ceil(place).astype(int)
    return ordered[low] + (place - low) * (ordered[high] - ordered[low])


FUNCTIONS[np.median] = lambda x: _quantile(x, 0.5)
FUNCTIONS[np.percentile] = lambda x, q: _quantile(x, np.divide(q, 100))

METHODS.update(
    {name: getattr(np, name) for name in ("clip", "round", "argsort", "argmax", "argmin", "nonzero")}
)
