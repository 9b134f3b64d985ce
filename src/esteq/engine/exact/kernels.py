"""How each kind of node computes its value.

A kernel with a `careful` twin may turn 0 × NaN or 0 × ∞ into NaN. The twin gives 0, as a derivative
needs where a value is masked, and is run only when a result comes out not finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from esteq._types import Array, Shape
from esteq.engine.returns import side_by_side
from esteq.inputs.matrices import NARROW, dense, gram, product, scale_rows

Kernel = Callable[..., Any]


def _with_careful(careful: Kernel) -> Callable[[Kernel], Kernel]:
    def attach(fast: Kernel) -> Kernel:
        fast.careful = careful  # type: ignore[attr-defined]
        return fast

    return attach


def _careful_chain(a: Array, b: Array) -> Array:
    return np.where((a == 0) | (b == 0), 0.0, a * b)


def chain(a: Array, b: Array) -> Array:
    """A product in the chain rule."""
    return a * b


def inverse_mills(x: Array) -> Array:
    """The normal density over its distribution function, to full precision in both tails."""
    from scipy.special import erfcx, ndtr

    if np.min(x, initial=0) > -30:  # this is quicker, and underflows further out
        return np.exp(-0.5 * x * x) / (np.sqrt(2 * np.pi) * ndtr(x))
    return np.sqrt(2 / np.pi) / erfcx(x * -np.sqrt(0.5))


def logistic(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def shift(top: Array) -> Array:
    """What is taken out before exponentiating. It cancels, so its derivative is taken as zero."""
    return np.where(np.isfinite(top), top, 0.0)


def trigamma(x: Array) -> Array:
    """The derivative of digamma: several times faster than SciPy's, which goes through Hurwitz's zeta."""
    if np.any(x <= 0):  # by reflection, since zeta would take a step for each unit below zero
        mirrored = trigamma(np.where(x > 0, x, 1 - x))
        return np.where(x > 0, mirrored, (np.pi / np.sin(np.pi * (x - np.rint(x)))) ** 2 - mirrored)
    total = 0.0
    for _ in range(10):  # ψ₁(x) = 1/x² + ψ₁(x + 1), until the asymptotic series is exact to rounding
        total, x = total + 1 / (x * x), x + 1
    inverse = 1 / (x * x)
    series = np.polyval([7 / 6, -691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6, 1], inverse)
    return total + inverse / 2 + series / x


def tetragamma(x: Array) -> Array:
    """The derivative of `trigamma`, likewise by reflection."""
    from scipy.special import zeta

    mirrored, angle = -2 * zeta(3.0, np.where(x > 0, x, 1 - x)), np.pi * (x - np.rint(x))
    with np.errstate(all="ignore"):
        return np.where(x > 0, mirrored, mirrored - 2 * np.pi**3 * np.cos(angle) / np.sin(angle) ** 3)


def as_float(x: Any) -> Any:
    return x.astype(float)


def as_int(x: Any) -> Any:
    return x.astype(np.int64)


def as_dense(x: Any) -> Array:
    return x.toarray()


def scale_sparse(matrix: Any, by: Array) -> Any:
    if matrix.format != "csr" or np.shape(by) != (matrix.shape[0], 1):
        return matrix.multiply(by).tocsr()
    data = matrix.data * np.repeat(by[:, 0], np.diff(matrix.indptr))
    return type(matrix)((data, matrix.indices, matrix.indptr), shape=matrix.shape)


@cache
def indicators(size: int) -> Kernel:
    """The function from a column of positions to a sparse matrix with a one at each."""
    from scipy.sparse import csr_array

    return lambda at: csr_array((np.ones(len(at)), at.ravel(), np.arange(len(at) + 1)), (len(at), size))


def without_overflow(ufunc: np.ufunc, *operands: Array) -> Array:
    """Integer arithmetic that moves to floats where it would wrap around."""
    result = ufunc(*operands, dtype=float)
    return result.astype(np.int64) if np.max(abs(result), initial=0) < 2**53 else result


def _unmasked(design: Any, factor: Array) -> Any:
    """`design`, with zeros in the rows that a zero `factor` masks."""
    if not isinstance(design, np.ndarray):
        return design
    return np.where(factor.reshape(len(design), -1).any(axis=1, keepdims=True), design, 0.0)


def _careful_dot(a: Any, b: Any) -> Array:
    plain = a @ b
    if not isinstance(a, np.ndarray) or np.isfinite(plain).all():
        return plain
    a_bad, b_bad = ~np.isfinite(a), ~np.isfinite(b)
    spoilt = (1.0 * a_bad) @ (b != 0) + (1.0 * (a != 0)) @ b_bad
    return np.where(spoilt, plain, np.where(a_bad, 0, a) @ np.where(b_bad, 0, b))


@_with_careful(_careful_dot)
def _chain_dot(a: Any, b: Any) -> Array:
    return product(a, b)


def _careful_contract(right: Array, left: Any = None) -> Array:
    return _contract(right, _unmasked(left, right))


@_with_careful(_careful_contract)
def _contract(right: Array, left: Any = None) -> Array:
    """Σᵢ outer(leftᵢ, rightᵢ), where no `left` means ones."""
    if left is None:
        return (np.add.reduce(right) if right.ndim == 1 else product(np.ones(len(right)), right)).reshape(
            1, -1
        )
    return product(left.T, right).reshape(left.shape[1], -1)


def _cross(left: Any, slope: Array, design: Any, careful: bool) -> Array:
    """leftᵀ diag(slope) design."""
    if slope.ndim == 0:
        return slope * dense(product(left.T, design))
    if careful:
        left, design = _unmasked(left, slope), _unmasked(design, slope)
    if not isinstance(design, np.ndarray):
        return dense(left.T @ scale_sparse(design, slope[:, None]))
    if left is design and design.shape[1] >= 12:  # a symmetric product is half the work
        sign = 1 if slope.min() >= 0 else -1 if slope.max() <= 0 else 0
        if sign:
            return sign * gram(scale_rows(design, np.sqrt(abs(slope))))
    return product(left.T, scale_rows(design, slope))


def _single_gram(careful: bool, slope: Array, left: Any, design: Any) -> Array:
    return _cross(left, slope.ravel() if slope.ndim > 1 else slope, design, careful)[:, None]


def _double_gram(columns: int, directions: int, careful: bool, slope: Array, left: Any, design: Any) -> Array:
    slope = slope.reshape(-1, columns, directions)
    sums = np.zeros((left.shape[1], columns, design.shape[1], directions))
    for i, j in zip(*np.nonzero(slope.any(axis=0)), strict=True):
        sums[:, i, :, j] = _cross(left, slope[:, i, j], design, careful)
    return sums.reshape(left.shape[1], columns, -1)


def _half_gram(
    columns: int, directions: int, has_design: bool, careful: bool, slope: Array, *matrix: Any
) -> Array:
    flat = slope if slope.ndim == 1 else slope.reshape(len(slope), -1)
    sums = (_careful_contract if careful else _contract)(flat, *matrix).reshape(-1, columns, directions)
    return sums.transpose(1, 0, 2).reshape(1, columns, -1) if has_design else sums


def _gram(static: tuple[bool, bool, int, int], shape: Shape) -> Kernel:
    """Σᵢ leftᵢ ⊗ slopeᵢ ⊗ designᵢ, as (left, slope's columns, design × slope's directions)."""
    has_left, has_design, columns, directions = static
    sums: Kernel = partial(_half_gram, columns, directions, has_design)
    if has_left and has_design:
        sums = _single_gram if columns * directions == 1 else partial(_double_gram, columns, directions)
    return _with_careful(partial(sums, True))(partial(sums, False))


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


def _each(function: Kernel, shape: Shape) -> Kernel:
    plain = np.multiply if function is chain else function
    fast = partial(plain, order="F") if _is_narrow(shape) and isinstance(plain, np.ufunc) else plain
    return _with_careful(_careful_chain)(partial(fast)) if function is chain else fast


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
    "nonzero": lambda static, shape: np.flatnonzero,
    "slice": lambda key, shape: itemgetter(key),
    "take": lambda axis, shape: lambda x, places: np.take(x, places, axis),
    "reshape": _reshape,
    "transpose": lambda order, shape: lambda x: x.T if order == (1, 0) else x.transpose(order),
    "broadcast": lambda static, shape: partial(_broadcast, shape),
    "concatenate": lambda axis, shape: partial(_concatenate, axis, shape),
    "reduce": lambda static, shape: lambda x: static[0].reduce(x, static[1]),
    "cumsum": lambda axis, shape: lambda x: x.cumsum(axis),
    "dot": lambda in_chain, shape: _chain_dot if in_chain else product,
    "scatter": lambda static, shape: partial(_scatter, shape[0]),
    "solve": lambda static, shape: _solve,
    "logdet": lambda part, shape: lambda a: np.linalg.slogdet(a)[part],
    "hstack": lambda static, shape: side_by_side,
    "contract": lambda static, shape: _contract,
    "gram": _gram,
    "place": lambda positions, shape: partial(_place, positions, shape),
}


def kernel(kind: str, static: Any, shape: Shape) -> Kernel:
    """The function for a node. In `shape`, -1 stands for the rows of a block."""
    return _KERNELS[kind](static, shape)
