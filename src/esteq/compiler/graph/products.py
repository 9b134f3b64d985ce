"""The products of the chain rule, and their sums over a block of rows.

A kernel with a `careful` twin may turn 0 × NaN or 0 × ∞ into NaN. The twin gives 0, as a derivative
needs where a value is masked, and is run only when a result comes out not finite.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from esteq._types import Array, Shape
from esteq.compiler.graph.elementwise import scale_sparse
from esteq.linalg.matrices import dense, gram, product, scale_rows

Kernel = Callable[..., Any]

_MOST_PAIRS = 144  # of columns, whose products are worth forming once for several slopes
_WIDE = 8  # columns, beyond which a symmetric product repays the square roots that it needs


def with_careful(careful: Kernel) -> Callable[[Kernel], Kernel]:
    def attach(fast: Kernel) -> Kernel:
        fast.careful = careful  # type: ignore[attr-defined]
        return fast

    return attach


def careful_chain(a: Array, b: Array) -> Array:
    return np.where((a == 0) | (b == 0), 0.0, a * b)


def _masked(values: Any, by: Any) -> Any:
    """`values`, with zeros in the rows where all of `by` is zero. A sparse matrix masks nothing."""
    if not (isinstance(values, np.ndarray) and isinstance(by, np.ndarray)):
        return values
    return np.where(by.reshape(len(values), -1).any(axis=1), values.T, 0.0).T


def _careful_dot(a: Any, b: Any) -> Array:
    plain = a @ b
    if not isinstance(a, np.ndarray) or np.isfinite(plain).all():
        return plain
    a_bad, b_bad = ~np.isfinite(a), ~np.isfinite(b)
    spoilt = (1.0 * a_bad) @ (b != 0) + (1.0 * (a != 0)) @ b_bad
    return np.where(spoilt, plain, np.where(a_bad, 0, a) @ np.where(b_bad, 0, b))


@with_careful(_careful_dot)
def chain_dot(a: Any, b: Any) -> Array:
    return product(a, b)


def _careful_contract(right: Array, left: Any = None) -> Array:
    return contract(_masked(right, left), _masked(left, right))


@with_careful(_careful_contract)
def contract(right: Array, left: Any = None) -> Array:
    """Σᵢ outer(leftᵢ, rightᵢ), where no `left` means ones."""
    if left is None:
        total = np.add.reduce(right) if right.ndim == 1 else product(np.ones(len(right)), right)
        return total.reshape(1, -1)
    return product(left.T, right).reshape(left.shape[1], -1)


def _cross(left: Any, slope: Array, design: Any, careful: bool) -> Array:
    """leftᵀ diag(slope) design."""
    if slope.ndim == 0:
        return slope * dense(product(left.T, design))
    if careful:
        slope = _masked(_masked(slope, design), left)
        left, design = _masked(left, slope), _masked(design, slope)
    if not isinstance(design, np.ndarray):
        return dense(left.T @ scale_sparse(design, slope[:, None]))
    if left is design and design.shape[1] > _WIDE:  # a symmetric product is half the work
        sign = 1 if slope.min() >= 0 else -1 if slope.max() <= 0 else 0
        if sign:
            return sign * gram(scale_rows(design, np.sqrt(abs(slope))))
    return product(left.T, scale_rows(design, slope))


def _single_gram(careful: bool, slope: Array, left: Any, design: Any) -> Array:
    """With both matrices, and one slope in each row."""
    return _cross(left, slope.ravel() if slope.ndim > 1 else slope, design, careful)[:, None]


def _double_gram(columns: int, directions: int, careful: bool, slope: Array, left: Any, design: Any) -> Array:
    """With both matrices, and several slopes in each row."""
    slope = slope.reshape(-1, columns, directions)
    rows, k, m = len(slope), left.shape[1], design.shape[1]
    is_dense = type(left) is type(design) is np.ndarray
    if is_dense and not careful and k <= columns * directions and k * m <= _MOST_PAIRS:
        pairs = np.multiply(left.T[:, None], design.T, order="C").reshape(k * m, rows)
        by_slope = pairs.dot(slope.reshape(rows, -1, order="F")).reshape(k, m, directions, columns)
        return by_slope.transpose(0, 3, 1, 2).reshape(k, columns, -1)
    sums = np.zeros((k, columns, m, directions))
    for i, j in zip(*np.nonzero(slope.any(axis=0)), strict=True):
        sums[:, i, :, j] = _cross(left, slope[:, i, j], design, careful)
    return sums.reshape(k, columns, -1)


def _half_gram(
    columns: int, directions: int, has_design: bool, careful: bool, slope: Array, *matrix: Any
) -> Array:
    """With one of the two matrices, or neither."""
    flat = slope if slope.ndim == 1 else slope.reshape(len(slope), -1)
    sums = (_careful_contract if careful else contract)(flat, *matrix).reshape(-1, columns, directions)
    return sums.transpose(1, 0, 2).reshape(1, columns, -1) if has_design else sums


def gram_kernel(static: tuple[bool, bool, int, int], shape: Shape) -> Kernel:
    """Σᵢ leftᵢ ⊗ slopeᵢ ⊗ designᵢ, as (left, slope's columns, design × slope's directions)."""
    has_left, has_design, columns, directions = static
    sums: Kernel = partial(_half_gram, columns, directions, has_design)
    if has_left and has_design:
        sums = _single_gram if columns * directions == 1 else partial(_double_gram, columns, directions)
    return with_careful(partial(sums, True))(partial(sums, False))
