"""How each kind of node computes its value."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from esteq._types import Array, Shape
from esteq.compiler.graph.elementwise import chain
from esteq.compiler.graph.products import (
    Kernel,
    careful_chain,
    chain_dot,
    contract,
    gram_kernel,
    with_careful,
)
from esteq.compiler.plain.returns import side_by_side
from esteq.linalg.matrices import NARROW, product

_MANY = 1500  # entries, from which several quick NumPy calls beat one slow one


def _place(positions: tuple[Any, ...], shape: Shape, *pieces: Array) -> Array:
    placed = np.zeros(shape)
    for columns, piece in zip(positions, pieces, strict=True):
        placed[..., columns] += piece
    return placed


def _scatter(size: int, values: Array, groups: Array) -> Array:
    """Add the rows of `values` by group."""
    flat = values.reshape(len(values), -1)
    sums = [np.bincount(groups, column, size) for column in flat.T]
    return np.stack(sums, axis=-1).reshape(size, *values.shape[1:])


def _solve(a: Array, b: Array) -> Array:
    try:
        return np.linalg.solve(a, b)
    except np.linalg.LinAlgError:  # a solver backs off from NaN
        return np.full(np.broadcast_shapes(a.shape[:-1], b.shape[:-1]) + b.shape[-1:], np.nan)


def _broadcast(shape: Shape, x: Array, rows: int = 0) -> Array:
    return np.broadcast_to(x, [rows if size < 0 else size for size in shape])


def _identity(x: Any) -> Any:
    return x


def _is_narrow(shape: Shape) -> bool:
    """Whether a block's value is best laid out by column, since its rows are too short for NumPy's loops."""
    wide = [size for size in shape[1:] if size > 1]
    return bool(wide) and shape[0] == -1 and wide[-1] <= NARROW


def _expit(expit: Kernel, x: Array) -> Array:
    """SciPy's formula, with NumPy's exponential, which takes several entries at a time."""
    if type(x) is not np.ndarray or x.size < _MANY or x.dtype != float:
        return expit(x)
    values = np.negative(x)
    with np.errstate(over="ignore"):
        np.exp(values, out=values)
    values += 1
    return np.divide(1, values, out=values)


def quickest(function: Kernel) -> Kernel:
    """An elementwise function, or a quicker way to the same values."""
    is_expit = (
        isinstance(function, np.ufunc) and function.__name__ == "expit"
    )  # so SciPy need not be imported
    return partial(_expit, function) if is_expit else function


def _each(function: Kernel, shape: Shape) -> Kernel:
    plain = np.multiply if function is chain else quickest(function)
    fast = partial(plain, order="F") if _is_narrow(shape) and isinstance(plain, np.ufunc) else plain
    return with_careful(careful_chain)(partial(fast)) if function is chain else fast


def _flatten(width: int, x: Array) -> Array:
    """A matrix with the rows of `x`, which is still laid out by column if `x` is."""
    return np.moveaxis(x, 0, -1).reshape(width, -1).T if x.flags.f_contiguous else x.reshape(-1, width)


def _reshape(static: None, shape: Shape) -> Kernel:
    wide_block = len(shape) == 2 and shape[0] == -1 and shape[1] > NARROW
    return partial(_flatten, shape[1]) if wide_block else methodcaller("reshape", shape)


def _concatenate(axis: int, shape: Shape, *parts: Array) -> Array:
    if shape[0] != -1 or not (_is_narrow(shape) or math.prod(shape[1:]) <= 2 * len(parts)):
        return np.concatenate(parts, axis)
    out = np.empty((len(parts[0]), *shape[1:]), np.result_type(*{part.dtype for part in parts}), order="F")
    return np.concatenate(parts, axis, out)


_KERNELS: dict[str, Callable[[Any, Shape], Kernel]] = {
    "variable": lambda static, shape: _identity,
    "source": lambda static, shape: _identity,
    "each": _each,
    "discrete": lambda function, shape: function,
    "call": lambda function, shape: function,
    "nonzero": lambda static, shape: np.flatnonzero,
    "slice": lambda key, shape: itemgetter(key),
    "take": lambda axis, shape: lambda x, places: np.take(x, places, axis),
    "reshape": _reshape,
    "transpose": lambda order, shape: lambda x: x.T if order == (1, 0) else x.transpose(order),
    "broadcast": lambda static, shape: partial(_broadcast, shape),
    "concatenate": lambda axis, shape: partial(_concatenate, axis, shape),
    "reduce": lambda static, shape: lambda x: static[0].reduce(x, static[1]),
    "cumsum": lambda axis, shape: lambda x: x.cumsum(axis),
    "dot": lambda in_chain, shape: chain_dot if in_chain else product,
    "scatter": lambda static, shape: partial(_scatter, shape[0]),
    "solve": lambda static, shape: _solve,
    "logdet": lambda part, shape: lambda a: np.linalg.slogdet(a)[part],
    "hstack": lambda static, shape: side_by_side,
    "contract": lambda static, shape: contract,
    "gram": gram_kernel,
    "place": lambda positions, shape: partial(_place, positions, shape),
}


def kernel(kind: str, static: Any, shape: Shape) -> Kernel:
    """The function for a node. In `shape`, -1 stands for the rows of a block."""
    return _KERNELS[kind](static, shape)
