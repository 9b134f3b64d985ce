"""The primitive operations that a record is made of, with one entry for each in `PRIMITIVES`.

An entry says how the operation is computed, and has the traits from which the stages derive their common rules.
A rule that is peculiar to one primitive stands in its stage's table, under the same name.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
from operator import attrgetter, itemgetter, methodcaller
from typing import Any, NamedTuple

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

# The number of rows in a block, whatever it turns out to be. No real axis has this length.
ROWS = 2**31 + 11

_MANY = 1500  # entries, from which several quick NumPy calls beat one slow one


def _place(spans: tuple[tuple[Any, bool], ...], shape: Shape, *pieces: Array) -> Array:
    """Add each piece into its columns. Its span has those, and whether an earlier piece has any of them."""
    placed = np.zeros(shape)
    for (columns, overlaps), piece in zip(spans, pieces, strict=True):
        placed[..., columns] = placed[..., columns] + piece if overlaps else piece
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
    shape = tuple([rows if size == ROWS else size for size in shape])
    if not x.shape and x.dtype.kind == "f":  # the same view, in a fifth of the time
        return np.ndarray(shape, x.dtype, x.tobytes(), strides=(0,) * len(shape))
    return np.broadcast_to(x, shape)


def _rows_of(whole: Any, rows: slice | Array) -> Any:
    if type(rows) is not slice and isinstance(whole, np.ndarray) and whole.flags.c_contiguous:
        return whole.take(rows, axis=0)
    return whole[rows]


def _identity(x: Any) -> Any:
    return x


def _is_narrow(shape: Shape) -> bool:
    """Whether a block's value is best laid out by column, since its rows are too short for NumPy's loops."""
    wide = [size for size in shape[1:] if size > 1]
    return bool(wide) and shape[0] == ROWS and wide[-1] <= NARROW


def _expit(expit: Kernel, x: Array) -> Array:
    """SciPy's formula, with NumPy's exponential, which takes several entries at a time."""
    if type(x) is not np.ndarray or x.size < _MANY or x.dtype != float:
        return expit(x)
    values = np.negative(x)
    with np.errstate(over="ignore"):
        np.exp(values, out=values)
    values += 1
    return np.divide(1, values, out=values)


def _gammaln(gammaln: Kernel, x: Array) -> Array:
    """From a table where the entries are small counts, as in the factorials of a likelihood."""
    if type(x) is not np.ndarray or x.size < _MANY or x.flat[0] % 1:
        return gammaln(x)
    counts = x.astype(np.intp)
    if counts.min() < 0 or (top := counts.max()) > x.size // 2 or (counts != x).any():
        return gammaln(x)
    return gammaln(np.arange(top + 1.0)).take(counts)


def _times_log(log: Kernel, exact: Kernel, x: Array, y: Array) -> Array:
    """x·log(y) with NumPy's logarithm, which is quicker too. SciPy's is needed for 0·log(0)."""
    if np.size(x) >= _MANY or np.size(y) >= _MANY:
        with np.errstate(all="ignore"):
            if math.isfinite((values := x * log(y)).sum()):
                return values
    return exact(x, y)


_QUICKER: dict[str, Kernel] = {  # by name, so that SciPy need not be imported
    "expit": _expit,
    "gammaln": _gammaln,
    "xlogy": partial(_times_log, np.log),
    "xlog1py": partial(_times_log, np.log1p),
}


@lru_cache(maxsize=1024)
def elementwise_kernel(function: Kernel, shape: Shape) -> Kernel:
    """An elementwise function, or a quicker way to the same values."""
    if isinstance(function, np.ufunc) and function.__name__ in _QUICKER:
        return partial(_QUICKER[function.__name__], function)
    plain = np.multiply if function is chain else function
    fast = partial(plain, order="F") if _is_narrow(shape) and isinstance(plain, np.ufunc) else plain
    return with_careful(careful_chain)(partial(fast)) if function is chain else fast


def _flatten(width: int, x: Array) -> Array:
    """A matrix with the rows of `x`, which is still laid out by column if `x` is."""
    return np.moveaxis(x, 0, -1).reshape(width, -1).T if x.flags.f_contiguous else x.reshape(-1, width)


@lru_cache(maxsize=1024)
def _reshape(static: None, shape: Shape) -> Kernel:
    if len(shape) == 2 and shape[0] == ROWS and shape[1] > NARROW:
        return partial(_flatten, shape[1])
    return methodcaller("reshape", tuple(-1 if size == ROWS else size for size in shape))


def _concatenate(axis: int, shape: Shape) -> Kernel:
    if shape[0] != ROWS:
        return lambda *parts: np.concatenate(parts, axis)
    width = math.prod(shape[1:])
    is_narrow = _is_narrow(shape) or width <= 2 * NARROW

    def join(*parts: Array) -> Array:
        if not is_narrow and width > 2 * len(parts):
            return np.concatenate(parts, axis)
        dtype = np.result_type(*{part.dtype for part in parts})
        return np.concatenate(parts, axis, np.empty((len(parts[0]), *shape[1:]), dtype, order="F"))

    return join


def _product_by_column(a: Any, b: Any) -> Array:
    return product(b.T, a.T).T if type(a) is np.ndarray and a.ndim == b.ndim == 2 else a @ b


def _dot(in_chain: bool, shape: Shape) -> Kernel:
    if in_chain:
        return chain_dot
    return _product_by_column if len(shape) == 2 and _is_narrow(shape) else product


class Primitive(NamedTuple):
    kernel: Callable[[Any, Shape], Kernel]  # from a node's `static` and shape, the function of its arguments
    rearranges: bool = False  # each entry of the result is an entry of an argument
    adds: bool = False  # each entry of the result is a sum of entries of the first argument


def _always(function: Kernel) -> Callable[[Any, Shape], Kernel]:
    return lambda static, shape: function


# Each comment gives the arguments, and after a semicolon what `static` holds. A "constant" is a leaf with its value.
PRIMITIVES = {
    # What a record is made of.
    "variable": Primitive(_always(_identity)),  # the parameters, or (x) marked for differentiation
    "each": Primitive(elementwise_kernel),  # any operands, broadcast together; an elementwise function
    "slice": Primitive(lambda key, shape: itemgetter(key), rearranges=True),  # x; ints and slices
    "take": Primitive(  # x, positions; the axis
        lambda axis, shape: lambda x, places: x.take(places, axis), rearranges=True
    ),
    "reshape": Primitive(_reshape, rearranges=True),  # x
    "transpose": Primitive(  # x; the order of its axes. A sparse matrix has only .T
        lambda order, shape: attrgetter("T") if order == (1, 0) else methodcaller("transpose", order),
        rearranges=True,
    ),
    "broadcast": Primitive(lambda static, shape: partial(_broadcast, shape), rearranges=True),  # x
    "concatenate": Primitive(_concatenate, rearranges=True),  # the parts; the axis
    "reduce": Primitive(lambda static, shape: partial(static[0].reduce, axis=static[1])),  # x; a ufunc, axes
    "cumsum": Primitive(lambda axis, shape: methodcaller("cumsum", axis), adds=True),  # x; the axis
    "scatter": Primitive(lambda static, shape: partial(_scatter, shape[0]), adds=True),  # x, its rows' groups
    "dot": Primitive(_dot),  # a, and a vector or matrix b; whether it is a product of the chain rule
    "solve": Primitive(_always(_solve)),  # stacks of matrices a and b
    "logdet": Primitive(lambda part, shape: lambda a: np.linalg.slogdet(a)[part]),  # a; 0 for the sign, or 1
    "nonzero": Primitive(_always(np.flatnonzero)),  # a mask
    "discrete": Primitive(lambda function, shape: function),  # any; a function whose derivative is zero
    # What lowering adds.
    "rows": Primitive(_always(_rows_of)),  # x, of which a block takes its rows
    "source": Primitive(_always(_identity)),  # x, which moves with β and is shared by the rows
    "hstack": Primitive(_always(side_by_side)),  # matrices, some of them sparse
    "contract": Primitive(_always(contract)),  # right, and perhaps left: Σᵢ outer(leftᵢ, rightᵢ)
    "gram": Primitive(gram_kernel),  # slope, and perhaps left and design; see `gram_kernel`
    "place": Primitive(lambda spans, shape: partial(_place, spans, shape)),  # the pieces; their spans
    "call": Primitive(lambda function, shape: function),  # any; a function that `vectorise` made
}
REARRANGING = frozenset(kind for kind, primitive in PRIMITIVES.items() if primitive.rearranges)
LINEAR = REARRANGING | {kind for kind, primitive in PRIMITIVES.items() if primitive.adds}
