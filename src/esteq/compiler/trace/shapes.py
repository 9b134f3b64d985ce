"""NumPy's functions that make, join and rearrange arrays, in recorded form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from esteq._types import Shape
from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import BOOL, FLOAT, INT, Node, scalar
from esteq.compiler.graph.traced import FUNCTIONS, METHODS, Traced, as_node, concrete, stands_for
from esteq.compiler.trace.indexing import getitem, pick, rearranged


def _shape(shape: Any) -> Shape:
    return tuple(map(int, shape)) if isinstance(shape, (list, tuple)) else (int(shape),)


def _outline(x: Any) -> Any:
    """An array of the same shape that takes no memory, on which NumPy works out new shapes."""
    return np.broadcast_to(False, as_node(x).shape)


def _reshaping(function: Callable[..., Any]) -> Callable[..., Node]:
    return lambda x, *args, **options: ops.reshape(as_node(x), function(_outline(x), *args, **options).shape)


def _reordering(function: Callable[..., Any]) -> Callable[..., Node]:
    def reorder(x: Any, *args: Any, **options: Any) -> Node:
        numbered = np.broadcast_to(False, range(1, as_node(x).ndim + 1))
        return ops.transpose(as_node(x), [size - 1 for size in function(numbered, *args, **options).shape])

    return reorder


FUNCTIONS.update(
    {f: _reshaping(f) for f in (np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d, np.atleast_3d)}
)
FUNCTIONS.update({f: _reordering(f) for f in (np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose)})
FUNCTIONS.update({np.shape: lambda x: x.shape, np.ndim: lambda x: x.ndim})
FUNCTIONS[np.size] = lambda x, axis=None: np.size(np.broadcast_to(False, x.shape), axis)
FUNCTIONS[np.iscomplexobj] = lambda x: False
FUNCTIONS[np.result_type] = lambda *xs: np.result_type(*(x.dtype if isinstance(x, Traced) else x for x in xs))
FUNCTIONS[np.broadcast_to] = lambda x, shape: ops.broadcast(as_node(x), _shape(shape))
FUNCTIONS[np.copy] = FUNCTIONS[np.real] = FUNCTIONS[np.conjugate] = lambda x, order=None: as_node(x)


@stands_for(np.broadcast_arrays)
def _broadcast_arrays(*arrays: Any) -> tuple[Node, ...]:
    shape = np.broadcast_shapes(*(as_node(x).shape for x in arrays))
    return tuple(ops.broadcast(as_node(x), shape) for x in arrays)


@stands_for(np.reshape)
def _reshape(x: Any, shape: Any, order: str = "C") -> Node:
    shape = _outline(x).reshape(_shape(shape)).shape
    return as_node(np.reshape(x.T, shape[::-1]).T) if order == "F" else ops.reshape(as_node(x), shape)


@stands_for(np.ravel)
def _ravel(x: Any, order: str = "C") -> Node:
    return _reshape(x, -1, order)


@stands_for(np.astype)
def cast(x: Any, dtype: Any, **ignored: Any) -> Node:
    x, dtype = as_node(x), np.dtype(dtype)
    if dtype == x.dtype:
        return x
    if dtype == FLOAT:
        return ops.floats(x)
    if dtype == BOOL:
        return ops.each(np.not_equal, x, scalar(0))
    if dtype == INT or (dtype.kind in "iu" and x.dtype == BOOL):
        return ops.each(elementwise.as_int, x)
    raise NotImplementedError


def full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = None) -> Node:
    return ops.broadcast(as_node(fill_value) if dtype is None else cast(fill_value, dtype), _shape(shape))


@stands_for(np.full_like)
def _full_like(x: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Node:
    return full(np.shape(x) if shape is None else shape, fill_value, dtype or as_node(x).dtype)


for _function, _fill in {np.zeros_like: 0.0, np.empty_like: 0.0, np.ones_like: 1.0}.items():
    FUNCTIONS[_function] = lambda x, dtype=None, shape=None, fill=_fill: _full_like(x, fill, dtype, shape)


def _padded(x: Any, ndim: int) -> Node:
    x = as_node(x)
    return ops.reshape(x, (1,) * (ndim - x.ndim) + x.shape)


@stands_for(np.concatenate)
def _concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Node:
    return ops.concatenate([_ravel(x) if axis is None else as_node(x) for x in arrays], axis or 0)


@stands_for(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0) -> Node:
    return ops.concatenate([FUNCTIONS[np.expand_dims](x, axis) for x in arrays], axis)


@stands_for(np.hstack)
def _hstack(arrays: Sequence[Any]) -> Node:
    parts = [_padded(x, 1) for x in arrays]
    return ops.concatenate(parts, 0 if parts[0].ndim == 1 else 1)


@stands_for(np.column_stack)
def _column_stack(arrays: Sequence[Any]) -> Node:
    parts = map(as_node, arrays)
    return ops.concatenate([x if x.ndim > 1 else ops.reshape(x, (x.size, 1)) for x in parts], 1)


FUNCTIONS[np.vstack] = lambda arrays: ops.concatenate([_padded(x, 2) for x in arrays], 0)
FUNCTIONS[np.dstack] = lambda arrays: ops.concatenate([FUNCTIONS[np.atleast_3d](x) for x in arrays], 2)
FUNCTIONS[np.append] = lambda arr, values, axis=None: _concatenate([arr, values], axis)


@stands_for(np.block)
def _block(arrays: list[Any]) -> Node:
    if isinstance(arrays[0], list):
        return ops.concatenate([_padded(_block(row), 2) for row in arrays], -2)
    ndim = max(1, *(as_node(x).ndim for x in arrays))
    return ops.concatenate([_padded(x, ndim) for x in arrays], -1)


@stands_for(np.split, np.array_split)
def _split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Node]:
    x = as_node(x)
    runs = np.array_split(np.arange(x.shape[axis]), concrete(indices_or_sections, "a place to split at"))
    return [
        ops.along(x, axis, slice(int(run[0]), int(run[-1]) + 1) if len(run) else slice(0)) for run in runs
    ]


FUNCTIONS[np.hsplit] = lambda x, sections: _split(x, sections, min(1, x.ndim - 1))
FUNCTIONS[np.vsplit] = _split


@stands_for(np.tile)
def _tile(x: Any, reps: Any) -> Node:
    reps = _shape(reps)
    x = _padded(x, len(reps))
    for axis, count in enumerate(reps, x.ndim - len(reps)):
        x = _repeated(x, count, axis, axis)
    return x


def _repeated(x: Node, count: int, axis: int, at: int) -> Node:
    """Copies along `axis`: of the whole axis where `at` is `axis`, of each entry where it is the next."""
    copies = ops.broadcast(
        ops.reshape(x, (*x.shape[:at], 1, *x.shape[at:])), (*x.shape[:at], count, *x.shape[at:])
    )
    return ops.reshape(copies, (*x.shape[:axis], count * x.shape[axis], *x.shape[axis + 1 :]))


@stands_for(np.repeat)
def _repeat(x: Any, repeats: Any, axis: int | None = None) -> Node:
    x, axis = (_ravel(x), 0) if axis is None else (as_node(x), axis % np.ndim(x))
    if isinstance(repeats, (int, np.integer)):
        return _repeated(x, int(repeats), axis, axis + 1)
    return rearranged(x, partial(np.repeat, repeats=concrete(repeats, "a number of repeats")), axis)


@stands_for(np.take)
def _take(x: Any, indices: Any, axis: int | None = None) -> Node:
    x, axis = (_ravel(x), 0) if axis is None else (as_node(x), axis % np.ndim(x))
    return getitem(x, (slice(None),) * axis + (indices,))


@stands_for(np.take_along_axis)
def _take_along_axis(x: Any, indices: Any, axis: int = -1) -> Node:
    x, places = as_node(x), ops.move(as_node(indices), axis, 0)
    return ops.move(pick(x, places, axis), 0, axis)


def _moving(function: Callable[..., Any]) -> Callable[..., Node]:
    def move(x: Any, *args: Any, **options: Any) -> Node:
        settings = concrete(args, f"a setting of {function.__name__}")
        axis = options.pop("axis") if type(options.get("axis")) is int else None
        if options.get("constant_values", 0) != 0 or options.get("mode", "edge") not in _COPYING_MODES:
            raise NotImplementedError
        if any(isinstance(setting, str) and setting not in _COPYING_MODES for setting in settings):
            raise NotImplementedError
        return rearranged(as_node(x), lambda numbers: function(numbers, *settings, **options), axis)

    return move


_COPYING_MODES = ("constant", "edge", "wrap")
FUNCTIONS.update({f: _moving(f) for f in (np.roll, np.flip, np.delete, np.diag, np.diagflat, np.pad)})
FUNCTIONS[np.fliplr] = lambda x: x[:, ::-1]
FUNCTIONS[np.flipud] = lambda x: x[::-1]
FUNCTIONS[np.tril] = lambda x, k=0: np.where(np.tri(x.shape[-2], x.shape[-1], k, dtype=bool), x, 0)
FUNCTIONS[np.triu] = lambda x, k=0: np.where(np.tri(x.shape[-2], x.shape[-1], k - 1, dtype=bool), 0, x)


@stands_for(np.diagonal)
def _diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Node:
    x = as_node(np.moveaxis(x, (axis1, axis2), (-2, -1)))
    places = np.arange(x.shape[-2] * x.shape[-1]).reshape(x.shape[-2:]).diagonal(offset)
    return ops.take(ops.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1])), places, x.ndim - 2)


@stands_for(np.insert)
def _insert(x: Any, obj: int, values: Any, axis: int | None = None) -> Node:
    if type(obj) is not int or (np.ndim(values) and np.ndim(x) > 1):
        raise NotImplementedError
    x, axis = (_ravel(x), 0) if axis is None else (as_node(x), axis % np.ndim(x))
    new = full((*x.shape[:axis], as_node(values).size, *x.shape[axis + 1 :]), values, x.dtype)
    return ops.concatenate([ops.along(x, axis, slice(obj)), new, ops.along(x, axis, slice(obj, None))], axis)


def _listed(function: Callable[..., Any]) -> Callable[..., Any]:
    """A method that takes its sizes or axes as one tuple or one by one."""
    return lambda x, *args, **options: function(x, *(args if len(args) <= 1 else [args]), **options)


METHODS.update(
    reshape=_listed(np.reshape),
    transpose=_listed(np.transpose),
    astype=cast,
    flatten=np.ravel,
    copy=np.copy,
    to_numpy=lambda x, dtype=None: as_node(x) if dtype is None else cast(x, dtype),
    toarray=lambda x: ops.dense(as_node(x)),
    multiply=np.multiply,
    tocsr=np.copy,
    item=lambda x: float(x) if x.dtype.kind == "f" else int(x),
    fill=lambda x, value: x.assign(full(x.shape, value, x.dtype)),
    **{name: getattr(np, name) for name in ("ravel", "squeeze", "swapaxes", "repeat", "take", "diagonal")},
)
