"""NumPy's reductions, running totals and totals by group, in recorded form."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import Node, current, leaf, may_move
from esteq.compiler.graph.traced import (
    FUNCTIONS,
    METHODS,
    Traced,
    as_node,
    as_traced,
    concrete,
    stands_for,
)
from esteq.compiler.trace.shapes import cast


def _axes(x: Any, axis: Any) -> list[int]:
    return list(range(x.ndim)) if axis is None else [place % x.ndim for place in np.atleast_1d(axis).tolist()]


def _count(x: Any, axis: Any) -> Any:
    """The number of entries along some axes. Where sums are stacked, a mask's rows are counted by its sum."""
    picks = getattr(current.get(), "picks", {})
    counts = {chosen.size: np.sum(Traced(chosen.args[0])) for chosen in picks.values()}
    return math.prod(counts.get(x.shape[place], x.shape[place]) for place in _axes(x, axis))


def _reduce(ufunc: np.ufunc, x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    x = as_node(x) if dtype is None else cast(x, dtype)
    axes = _axes(x, axis)
    if ufunc is np.multiply and may_move(x):  # factor by factor, which has a derivative at zero too
        for place in sorted(axes, reverse=True):
            product = math.prod(Traced(ops.move(x, place, 0)))
            x = ops.reshape(as_node(product), (*x.shape[:place], 1, *x.shape[place + 1 :]))
        reduced = ops.reshape(x, tuple(size for place, size in enumerate(x.shape) if place not in axes))
    else:
        reduced = ops.reduce(ufunc, x, axes)
    kept = tuple(1 if place in axes else size for place, size in enumerate(x.shape))
    return Traced(ops.reshape(reduced, kept) if keepdims else reduced)


_REDUCTIONS: dict[Any, list[Any]] = {
    np.add: [np.sum],
    np.multiply: [np.prod],
    np.maximum: [np.max, np.amax],
    np.minimum: [np.min, np.amin],
    np.logical_and: [np.all],
    np.logical_or: [np.any],
}
for _ufunc, _functions in _REDUCTIONS.items():
    FUNCTIONS.update(dict.fromkeys(_functions, partial(_reduce, _ufunc)))
    FUNCTIONS[_ufunc.reduce] = lambda x, axis=0, ufunc=_ufunc, **options: _reduce(ufunc, x, axis, **options)


@stands_for(np.mean)
def _mean(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(as_traced(x), axis, dtype, keepdims=keepdims) / _count(as_traced(x), axis)


@stands_for(np.var)
def _var(x: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    squares = (x - _mean(x, axis, keepdims=True)) ** 2
    return np.sum(squares, axis, keepdims=keepdims) / (_count(x, axis) - ddof)


@stands_for(np.nanvar)
def _nanvar(x: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    x = as_traced(x)
    seen = ~np.isnan(x)
    squares = np.where(seen, np.where(seen, x, 0) - np.nanmean(x, axis, keepdims=True), 0) ** 2
    return np.sum(squares, axis, keepdims=keepdims) / (np.sum(seen, axis, keepdims=keepdims) - ddof)


@stands_for(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Any:
    given = [as_traced(x) for x in (m, y) if x is not None]
    columns = np.concatenate([x[:, None] if x.ndim == 1 else x.T if rowvar else x for x in given], axis=1)
    centred = columns - _mean(columns, 0)
    return np.squeeze(centred.T @ centred / (_count(columns, 0) - (int(not bias) if ddof is None else ddof)))


@stands_for(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    if not (cov := _cov(x, y, rowvar, bias=True)).ndim:
        return cov / cov
    spread = np.sqrt(np.diagonal(cov))
    return cov / spread[:, None] / spread


@stands_for(np.average)
def _average(x: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return _mean(x, axis)
    x, weights = as_traced(x), as_traced(weights)
    if weights.shape != x.shape:
        x, axis = np.moveaxis(x, axis, -1), -1
    return np.sum(x * weights, axis) / np.sum(weights, axis)


def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False) -> Any:
    a = as_traced(a) if b is None else np.broadcast_arrays(as_traced(a), b)[0]
    if a.tape is not None and a.tape.rows in [a.shape[place] for place in _axes(a, axis)]:
        top: Any = 0.0  # a sum over the rows can be stacked, and their maximum cannot
    else:
        top = Traced(ops.each(elementwise.shift, as_node(np.max(a, axis, keepdims=True))))
    terms = np.exp(a - top)
    result = np.log(np.sum(terms if b is None else b * terms, axis, keepdims=True)) + top
    return result if keepdims else np.squeeze(result, tuple(_axes(a, axis)))


FUNCTIONS[np.logaddexp.reduce] = lambda x, axis=0, keepdims=False: logsumexp(x, axis, keepdims=keepdims)
FUNCTIONS[np.std] = lambda *args, **options: np.sqrt(_var(*args, **options))
FUNCTIONS[np.nanstd] = lambda *args, **options: np.sqrt(_nanvar(*args, **options))
FUNCTIONS[np.nansum] = lambda x, *args, **options: np.sum(np.where(np.isnan(x), 0, x), *args, **options)
FUNCTIONS[np.nanmean] = lambda x, *args, **o: np.nansum(x, *args, **o) / np.sum(~np.isnan(x), *args, **o)
FUNCTIONS[np.count_nonzero] = lambda x, *args, **options: np.sum(x != 0, *args, **options)
FUNCTIONS[np.trace] = lambda x, *args, **options: np.sum(np.diagonal(x, *args, **options), -1)


@stands_for(np.cumsum)
def _cumsum(x: Any, axis: int | None = None) -> Node:
    return ops.cumsum(as_node(np.ravel(x) if axis is None else x), axis or 0)


@stands_for(np.cumprod)
def _cumprod(x: Any, axis: int | None = None) -> Any:
    products: list[Any] = []
    for factor in np.moveaxis(np.ravel(x) if axis is None else x, axis or 0, 0):
        products.append(products[-1] * factor if products else factor)
    return np.stack(products, axis or 0)


FUNCTIONS[np.add.accumulate] = lambda x, axis=0, dtype=None: _cumsum(x, axis)


@stands_for(np.diff)
def _diff(x: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    x = as_traced(x)
    edge = tuple(1 if place == axis % x.ndim else size for place, size in enumerate(x.shape))
    parts = [part for part in (prepend, x, append) if part is not None]
    x = np.concatenate([part if np.ndim(part) else np.broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        x = Traced(ops.along(x.node, axis, slice(1, None))) - Traced(ops.along(x.node, axis, slice(-1)))
    return x


@stands_for(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: float = 1.0, axis: int = -1) -> Any:
    y = np.moveaxis(as_traced(y), axis, -1)
    widths = dx if x is None else np.diff(x if np.ndim(x) == 1 else np.moveaxis(x, axis, -1))
    return np.sum((y[..., 1:] + y[..., :-1]) * widths, -1) / 2


@stands_for(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Node:
    size = max(int(minlength), int(np.max(concrete(x, "used as a group", escapes=False))) + 1)
    totals = ops.scatter(ops.ones(np.shape(x)) if weights is None else as_node(weights), as_node(x), size)
    return cast(totals, int) if weights is None else totals


@stands_for(np.add.at)
def _add_at(target: Any, groups: Any, values: Any) -> None:
    if not isinstance(target, Traced) or isinstance(groups, tuple) or np.ndim(groups) != 1:
        raise NotImplementedError
    values = ops.broadcast(as_node(values), (len(groups), *target.shape[1:]))
    target += Traced(ops.scatter(values, as_node(groups % len(target)), len(target)))


@stands_for(np.add.reduceat)
def _add_runs(x: Any, starts: Any, axis: int = 0, dtype: Any = None) -> Node:
    starts = np.asarray(concrete(starts, "the start of a run"))
    if starts[0] != 0 or (np.diff(starts) <= 0).any():
        raise NotImplementedError
    x = ops.move(as_node(x), axis, 0)
    groups = np.repeat(np.arange(len(starts)), np.diff(starts, append=x.shape[0]))
    return ops.move(ops.scatter(x, leaf(groups), len(starts)), 0, axis)


_AS_METHODS = "sum", "prod", "max", "min", "all", "any", "mean", "var", "std", "cumsum", "cumprod", "trace"
METHODS.update({name: getattr(np, name) for name in _AS_METHODS})


def _extreme(pick: Callable[..., Any], neutral: float, x: Any, axis: Any = None, **options: Any) -> Any:
    x = as_traced(x)
    if x.dtype.kind != "f":
        return pick(x, axis, **options)
    found = pick(np.where(np.isnan(x), neutral, x), axis, **options)
    return np.where(np.all(np.isnan(x), axis, **options), np.nan, found)


FUNCTIONS[np.nanmax] = partial(_extreme, np.max, -np.inf)
FUNCTIONS[np.nanmin] = partial(_extreme, np.min, np.inf)
FUNCTIONS[np.nanprod] = lambda x, *args, **options: np.prod(np.where(np.isnan(x), 1, x), *args, **options)
