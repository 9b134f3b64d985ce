"""The few primitive operations on nodes. Every NumPy function that is recorded reduces to these."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from esteq._types import Array, Shape
from esteq.compiler.graph.elementwise import as_dense, as_float, chain, scale_sparse, without_overflow
from esteq.compiler.graph.nodes import (
    BOOL,
    DATA,
    FLOAT,
    INT,
    ONE,
    ZERO,
    Node,
    ancestors,
    current,
    leaf,
    make,
    scalar,
)

ALL = slice(None)
SUMS = (np.add, np.subtract, np.negative)
ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)
PRODUCTS = (np.multiply, chain, scale_sparse)
_GROWING = {ufunc: partial(without_overflow, ufunc) for ufunc in (np.multiply, np.power, np.square)}
UNGUARDED = {guarded: ufunc for ufunc, guarded in _GROWING.items()}
_NEUTRAL: dict[Any, int] = {np.add: 0, np.subtract: 0, np.multiply: 1, chain: 1, np.divide: 1, np.power: 1}
_COMMUTING = (np.add, np.multiply, chain)
_FEW_DIRECTIONS = 64  # up to which an identity matrix is kept for good
_PICKED = 10_007  # added to a length to mark it; more than any number of parameters


@lru_cache(maxsize=1024)
def _result_type(function: Callable[..., Any], *dtypes: np.dtype[Any]) -> np.dtype[Any]:
    with np.errstate(all="ignore"):
        return function(*(np.ones(1, dtype) for dtype in dtypes)).dtype


_broadcast_shapes = lru_cache(maxsize=1024)(np.broadcast_shapes)


def is_number(node: Node) -> bool:
    return node.kind == "constant" and not node.shape and node.dtype.kind in "fi"


def equals(node: Node, number: int) -> bool:
    return is_number(node) and float(node.known) == number


def dense(x: Node) -> Node:
    return make("each", (x,), as_dense, x.shape, x.dtype) if x.sparse else x


def floats(x: Node) -> Node:
    if x.dtype == FLOAT:
        return x
    if x.kind == "constant" and not x.shape:
        return scalar(float(x.known))
    if not x.sparse:
        return each(as_float, x)
    cast = make("each", (x,), as_float, x.shape, FLOAT)
    cast.sparse = True
    return cast


def each(function: Callable[..., Any], *args: Node) -> Node:
    """An elementwise function, with NumPy's broadcasting."""
    shape: Shape = ()
    dtypes, is_special = [], False
    for arg in args:
        if arg.shape and arg.shape != shape:
            shape = _broadcast_shapes(shape, arg.shape) if shape else arg.shape
        if arg.kind == "broadcast" or arg.sparse or not (arg.shape or arg.args):
            is_special = True
        dtypes.append(arg.dtype)
    dtype = _result_type(function, *dtypes)
    if is_special and (simpler := _simplified(function, args, shape, dtype)):
        return simpler
    if dtype is not FLOAT and dtype == INT:
        function = _GROWING.get(function, function)  # type: ignore[call-overload]
    return make("each", args, function, shape, dtype)


def _simplified(
    function: Callable[..., Any], args: tuple[Node, ...], shape: Shape, dtype: Any
) -> Node | None:
    """A cheaper node with the same values, where an operand is broadcast, sparse or a constant number."""
    for arg in args:
        if arg.kind == "broadcast":  # compute on the small value, and broadcast the result
            return broadcast(each(function, *[a.args[0] if a is arg else a for a in args]), shape)
        if arg.sparse:
            return _each_sparse(function, args, shape)
    if len(args) != 2:
        return None
    x, number = args[::-1] if function in _COMMUTING and equals(args[0], _NEUTRAL[function]) else args
    if x.dtype != dtype:
        return None
    if function in _NEUTRAL and equals(number, _NEUTRAL[function]):
        return x
    return each(np.square, x) if function is np.power and equals(number, 2) else None


def negative(x: Node) -> Node:
    return x.args[0] if x.function is np.negative else each(np.negative, x)


def _each_sparse(function: Callable[..., Any], args: tuple[Node, ...], shape: Shape) -> Node:
    matrix, *others = sorted(args, key=lambda arg: not arg.sparse)
    if function not in PRODUCTS or others[0].sparse or matrix.shape != shape:
        return each(function, *map(dense, args))
    product = make("each", (floats(matrix), others[0]), scale_sparse, shape, FLOAT)
    product.sparse = True
    return product


def where(condition: Node, yes: Node, no: Node) -> Node:
    return each(np.where, condition, yes, no)


def total(terms: Sequence[Node]) -> Node:
    """The sum, in which a negated term is subtracted, and any sign that is left is outermost."""
    result = terms[0]
    for term in terms[1:]:
        if result.function is term.function is np.negative:
            result = negative(each(np.add, result.args[0], term.args[0]))
        elif result.function is np.negative:
            result = each(np.subtract, term, result.args[0])
        elif term.function is np.negative:
            result = each(np.subtract, result, term.args[0])
        else:
            result = each(np.add, result, term)
    return result


def reshape(x: Node, shape: Shape) -> Node:
    if x.kind == "reshape":
        x = x.args[0]
    if x.shape == shape:
        return x
    if math.prod(shape) != x.size:
        raise ValueError(f"cannot reshape {x.shape} into {shape}")
    if x.kind == "broadcast" and x.args[0].size == 1:
        return broadcast(reshape(x.args[0], ()), shape)
    return make("reshape", (dense(x),), None, shape, x.dtype)


def transpose(x: Node, order: Sequence[int]) -> Node:
    if x.kind == "transpose":
        x, order = x.args[0], [x.static[axis] for axis in order]
    if list(order) == list(range(x.ndim)):
        return x
    node = make("transpose", (x,), tuple(order), tuple([x.shape[axis] for axis in order]), x.dtype)
    node.sparse = x.sparse
    return node


def move(x: Node, source: int, destination: int) -> Node:
    if source == destination:
        return x
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(destination % x.ndim, source % x.ndim)
    return transpose(x, order)


def broadcast(x: Node, shape: Shape) -> Node:
    if x.shape == shape:
        return x
    if x.shape and _broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"cannot broadcast {x.shape} to {shape}")
    return make("broadcast", (x.args[0] if x.kind == "broadcast" else dense(x),), None, shape, x.dtype)


def zeros(shape: Shape) -> Node:
    return broadcast(ZERO, shape)


def ones(shape: Shape) -> Node:
    return broadcast(ONE, shape)


@cache
def _small_identity(size: int) -> Node:
    return leaf(np.eye(size))


def identity(size: int) -> Node:
    return _small_identity(size) if size <= _FEW_DIRECTIONS else leaf(np.eye(size))


def cut(x: Node, key: Sequence[int | slice]) -> Node:
    """Basic indexing of the leading axes."""
    shape, parts = [], []
    for size, part in zip(x.shape, key, strict=False):
        picked = range(size)[part]
        if isinstance(picked, range):
            shape.append(len(picked))
            part = ALL if picked == range(size) else part
        parts.append(part)
    if all(part is ALL for part in parts):
        return x
    whole = (*shape, *x.shape[len(key) :])
    if x.kind == "broadcast" and not x.args[0].shape:
        return broadcast(x.args[0], whole)
    return make("slice", (dense(x),), tuple(parts), whole, x.dtype, key=repr(parts))


def along(x: Node, axis: int, part: int | slice) -> Node:
    return cut(x, [ALL] * (axis % x.ndim) + [part])


def take(x: Node, places: Node | Array, axis: int) -> Node:
    places = places if isinstance(places, Node) else leaf(places)
    if places.dtype.kind not in "iu":
        raise IndexError("an array of positions must hold integers")
    shape = (*x.shape[:axis], *places.shape, *x.shape[axis + 1 :])
    return make("take", (dense(x), places), axis, shape, x.dtype)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0].shape
    axis = range(len(first))[axis]
    before, after, length, dtypes = first[:axis], first[axis + 1 :], 0, set()
    for part in parts:
        shape = part.shape
        if len(shape) != len(first) or shape[:axis] != before or shape[axis + 1 :] != after:
            raise ValueError("the arrays to join have different shapes")
        length += shape[axis]
        dtypes.add(part.dtype)
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*{part.dtype for part in parts})
    return make("concatenate", tuple(map(dense, parts)), axis, (*before, length, *after), dtype)


def reduce(ufunc: np.ufunc, x: Node, axes: Sequence[int]) -> Node:
    axes = tuple(sorted(range(x.ndim)[axis] for axis in axes))
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    if ufunc is np.add and x.function is np.multiply and axes == (x.ndim - 1,):
        for matrix, vector in (x.args, x.args[::-1]):
            if matrix.shape == x.shape and x.ndim > 1 and vector.shape[-1:] == (vector.size,) == x.shape[-1:]:
                return dot(matrix, reshape(vector, (vector.size,)))
    logical = ufunc in (np.logical_and, np.logical_or)
    dtype = BOOL if logical else INT if x.dtype == BOOL and ufunc in (np.add, np.multiply) else x.dtype
    return make("reduce", (dense(x),), (ufunc, axes), shape, dtype)


def cumsum(x: Node, axis: int) -> Node:
    return make("cumsum", (dense(x),), range(x.ndim)[axis], x.shape, INT if x.dtype == BOOL else x.dtype)


def dot(a: Node, b: Node, in_chain: bool = False) -> Node:
    """`a @ b` for a vector or matrix `b`."""
    if not a.shape or b.ndim not in (1, 2) or a.shape[-1] != b.shape[0]:
        raise ValueError(f"cannot multiply {a.shape} by {b.shape}")
    if a.sparse and b.sparse:
        b = dense(b)
    dtype = np.promote_types(a.dtype, b.dtype)
    args = (floats(a), floats(b)) if dtype == FLOAT else (a, b)
    return make("dot", args, in_chain, (*a.shape[:-1], *b.shape[1:]), dtype)


def scatter(values: Node, groups: Node, size: int) -> Node:
    """The sums of the rows of `values` in each of `size` groups."""
    return make("scatter", (floats(dense(values)), groups), None, (size, *values.shape[1:]), FLOAT)


def solve(a: Node, b: Node) -> Node:
    """a⁻¹b for stacks of matrices."""
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (broadcast(floats(dense(x)), stack + x.shape[-2:]) for x in (a, b))
    return make("solve", (a, b), None, b.shape, FLOAT)


def slogdet(a: Node) -> tuple[Node, Node]:
    """The sign of each determinant, and the logarithm of its size."""
    sign, logarithm = (make("logdet", (floats(dense(a)),), part, a.shape[:-2], FLOAT) for part in (0, 1))
    return sign, logarithm


def nonzero(mask: Node) -> Node:
    """The flat positions where `mask` holds. Their number is known only from its values."""
    tape = current.get()
    if tape is not None and mask.shape == (tape.rows,):
        # The rows that it picks are only to be summed. A length that no other axis has tells them apart.
        key = mask if mask.deps else mask.value().tobytes()
        length = mask.size + _PICKED + len(tape.picks)
        return tape.picks.setdefault(key, make("nonzero", (mask,), None, (length,), INT))
    count = int(np.count_nonzero(mask.value()))
    if mask.deps & DATA and tape is not None:
        tape.counts.add(count)
    return make("nonzero", (mask,), None, (count,), INT)


def discrete(function: Callable[..., Any], *args: Node) -> Node:
    """Any function whose derivative is zero, such as argsort."""
    known = np.asarray(function(*(arg.value() for arg in args)))
    node = make("discrete", args, function, known.shape, known.dtype)
    node.known = known
    return node


def rebuilt(node: Node, args: Sequence[Node], shape: Shape, static: Any = ...) -> Node:
    """The same kind of operation on other arguments."""
    if node.kind == "reshape":
        return reshape(args[0], shape)
    if node.kind == "broadcast":
        return broadcast(args[0], shape)
    static = node.static if static is ... else static
    key = repr(static) if node.kind == "slice" else None
    twin = make(node.kind, tuple(args), static, shape, node.dtype, key)
    twin.sparse = node.sparse
    return twin


def rewritten(output: Node, rule: Callable[[Node], Node | None], stop: Callable[[Node], bool]) -> Node:
    """`output`, with each node replaced by what `rule` gives for it, if anything, not looking behind a `stop`."""
    twins: dict[Node, Node] = {}
    for node in ancestors([output], stop):
        twin = node
        if not twins.keys().isdisjoint(node.args) and not stop(node):
            twin = rebuilt(node, [twins.get(arg, arg) for arg in node.args], node.shape)
        if (twin := rule(twin) or twin) is not node:
            twins[node] = twin
    return twins.get(output, output)
