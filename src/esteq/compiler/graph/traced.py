"""A value that acts as a NumPy array and records what is done to it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from esteq._types import Array, Shape
from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import (
    BETA,
    DATA,
    FLOAT,
    Node,
    ancestors,
    current,
    leaf,
    refuse,
    require_at_hand,
    scalar,
)
from esteq.data.arrays import Table, as_data, is_sparse, wide_dtype
from esteq.data.labelled import is_label, position, with_labels

# What stands for each NumPy function, ufunc method and array method. The modules of `trace` fill these.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
METHODS: dict[str, Callable[..., Any]] = {}
FRAME_METHODS: dict[str, Callable[..., Any]] = {}  # those that mean something else in pandas and polars

_MOST_BRANCHES = 200  # on the parameters; more are a loop over rows, which no record would outlast
_VIEWING = frozenset(  # the functions whose result may share memory with their argument
    [
        *(np.reshape, np.ravel, np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d, np.atleast_3d),
        *(np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose, np.flip, np.fliplr, np.flipud),
        *(np.split, np.array_split, np.hsplit, np.vsplit, np.real, np.diagonal, np.diag, np.einsum),
        *(np.broadcast_to, np.broadcast_arrays),
    ]
)


def stands_for(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(implementation: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def widened(node: Node) -> Node:
    """`node` in double precision, or in 64-bit integers."""
    if node.dtype == FLOAT or node.dtype == wide_dtype(node.dtype, node.known):
        return node
    return ops.floats(node) if node.dtype.kind == "f" or node.sparse else ops.each(elementwise.as_int, node)


def holds_traced(value: Any) -> bool:
    return isinstance(value, Traced) or (isinstance(value, (list, tuple)) and any(map(holds_traced, value)))


def as_node(value: Any) -> Node:
    """The node for anything that NumPy would take as an array."""
    if isinstance(value, Traced):
        return value.node if value.tape is current.get() else leaf(np.asarray(value.node.value()))
    if isinstance(value, Node):
        return value
    if isinstance(value, (float, int, str, np.generic)):
        return scalar(value)
    if isinstance(value, (list, tuple)) and holds_traced(value):
        return ops.concatenate([ops.reshape(part, (1, *part.shape)) for part in map(as_node, value)], 0)
    if type(value) is not np.ndarray and isinstance(value, (np.ma.MaskedArray, np.matrix)):
        raise refuse(f"a {type(value).__name__} follows other rules than an array")
    labels = None
    if not isinstance(value, np.ndarray):
        value = as_data(value)
        labels = value.columns if isinstance(value, Table) else None
        if is_sparse(value):
            return widened(leaf(value))
    tape, array = current.get(), np.asarray(value)
    return widened(leaf(array, labels=labels) if tape is None else tape.capture(array, labels))


def as_traced(value: Any) -> Any:
    """A new handle on anything that NumPy would take as an array."""
    return Traced(as_node(value))


def wrap(result: Any) -> Any:
    if isinstance(result, (list, tuple)):
        return (list if isinstance(result, list) else tuple)(map(wrap, result))
    return Traced(result) if isinstance(result, Node) else result


def concrete(value: Any, use: str, *, escapes: bool = True) -> Any:
    """`value` with plain arrays for its recorded ones, none of which may depend on the parameters."""
    if isinstance(value, (list, tuple)):
        return type(value)(concrete(item, use, escapes=escapes) for item in value)
    if not isinstance(value, Traced):
        return value
    if value.live:
        if value.node.deps >= BETA:
            raise refuse(f"a value that depends on the parameters is {use}")
        value.tape.escaped |= escapes and bool(value.node.deps & DATA)
    require_at_hand([value.node])
    known = value.node.value()
    if isinstance(known, np.ndarray):
        known = known.view()
        known.flags.writeable = False
    return known


def outside(function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
    """Call a function that has no recorded form."""
    use = f"passed to {getattr(function, '__name__', function)}, which cannot be recorded"
    result = function(*concrete(tuple(args), use), **{key: concrete(x, use) for key, x in options.items()})

    def adopt(item: Any) -> Any:
        return Traced(as_node(item)) if type(item) is np.ndarray and current.get() else item

    return tuple(map(adopt, result)) if type(result) is tuple else adopt(result)


def call(function: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """Call a function's recorded form, or else the function itself on plain values."""
    if function in FUNCTIONS:
        try:
            return wrap(FUNCTIONS[function](*args, **options))
        except (TypeError, NotImplementedError):  # an option that the recorded form lacks
            pass
    return outside(function, args, options)


def _written(out: Any, result: Node) -> Traced:
    """`out` after a result has been written into it, in its own shape and type."""
    if not isinstance(out, Traced):  # a plain array cannot hold it, and ψ may go on to read that array
        out = as_traced(out)
        out.shares_memory = True
    out.assign(FUNCTIONS[operator.setitem](as_node(out), ..., result))
    return out


def _inheriting(result: Any, operands: Sequence[Any], *, any_shape: bool = False) -> Any:
    """`result`, which is a column or a frame if an operand of its shape is, as it would be in a plain call."""
    for x in operands:
        if isinstance(x, Traced) and x.from_frame and (any_shape or x.node.shape == result.node.shape):
            result.from_frame = x.from_frame if result.ndim in (1, 2) else ""
    return result


def _binary(ufunc: np.ufunc) -> tuple[Callable[..., Any], ...]:
    def apply(a: Any, b: Any) -> Traced:
        if ufunc is np.matmul:
            return _inheriting(wrap(FUNCTIONS[ufunc](a, b)), (a, b), any_shape=True)
        return _inheriting(Traced(ops.each(ufunc, as_node(a), as_node(b))), (a, b))

    def in_place(self: Traced, other: Any) -> Traced:
        if not self.ndim:  # it stands for a number, which cannot be changed
            return apply(self, other)
        return _written(self, apply(self, other).node)

    return apply, lambda self, other: apply(other, self), in_place


def _unary(ufunc: np.ufunc) -> Callable[[Traced], Traced]:
    return lambda self: _inheriting(Traced(ops.each(ufunc, as_node(self))), (self,))


def _is_of_some_rows(condition: Node) -> bool:
    """Whether a condition is on a slice, or is computed in any number of steps from a single row."""
    if any(node.kind == "slice" for node in (condition, *condition.args)):
        return True
    return any(node.kind == "slice" and type(node.static[0]) is int for node in ancestors([condition]))


class _ByMask:
    """pandas' `.loc`, as far as it needs no labels of rows."""

    def __init__(self, values: Traced) -> None:
        self._values = values

    def __getitem__(self, key: Any) -> Any:
        rows, *columns = key if isinstance(key, tuple) else (key,)
        is_mask = isinstance(rows, Traced) and rows.dtype == bool
        if not (is_mask and all(map(is_label, columns))):
            if self._values.original is None or holds_traced(key):
                raise refuse("it looks rows up by their labels")
            return self._values.own_attribute("loc")[key]
        return (self._values[columns[0]] if columns else self._values)[rows]


class Traced:
    """A handle on a node. Writing to it points it at a new node, so what was recorded never changes."""

    __array_priority__ = 1000
    __pandas_priority__ = 10_000
    __hash__ = None  # type: ignore[assignment]
    columns: tuple[str, ...] = ()
    shares_memory = False
    from_frame = ""  # "pandas" or "polars", if it stands for a column or a frame of theirs
    original: Callable[[], Any] | None = None  # makes that object, if this is an argument and is unchanged

    def __init__(self, node: Node) -> None:
        self.node = node
        self.tape: Any = current.get()

    def assign(self, node: Node) -> None:
        self.node, self.tape, self.original = node, current.get(), None
        if self.shares_memory and self.tape is not None:  # the other handles do not see this write
            self.tape.doubtful = True

    def viewed(self, result: Any) -> Any:
        """`result`, noted as sharing memory with this array, as it would in NumPy."""
        for part in result if isinstance(result, (list, tuple)) else (result,):
            if isinstance(part, Traced) and part.ndim:
                part.shares_memory = self.shares_memory = True
        return result

    @property
    def live(self) -> bool:
        """Whether its recording is still going on. Afterwards it is simply its value."""
        return self.tape is not None and self.tape is current.get()

    @property
    def shape(self) -> Shape:
        if self.tape is not None and not self.tape.counts.isdisjoint(self.node.shape):
            self.tape.escaped = True
        return self.node.shape

    @property
    def ndim(self) -> int:
        return self.node.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.node.dtype

    @property
    def T(self) -> Traced:
        turned = Traced(ops.transpose(as_node(self), range(self.ndim)[::-1]))
        turned.from_frame = self.from_frame
        return self.viewed(turned)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return (self[place] for place in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        if by_label := is_label(key):
            if not self.columns and (self.from_frame or self.ndim == 2):
                raise refuse("it picks by name from a frame or a column that it has computed")
            key = (..., position(self.columns, key))
        part = Traced(FUNCTIONS[operator.getitem](as_node(self), key))
        picks_rows = part.ndim == self.ndim and type(key) is not tuple
        if self.from_frame and part.ndim and (by_label or picks_rows):
            part.from_frame = self.from_frame
        return part if part.node.kind == "take" and self.node.kind != "take" else self.viewed(part)

    def __setitem__(self, key: Any, value: Any) -> None:
        if is_label(key):
            raise refuse("a named column is assigned to")
        self.assign(FUNCTIONS[operator.setitem](as_node(self), key, as_node(value)))

    def __getattr__(self, name: str) -> Any:
        if name in METHODS:
            return partial(self._method, name)
        if name == "values" and self.from_frame:
            return self.viewed(Traced(as_node(self)))
        if name in ("values", "real"):
            return self
        if name in self.columns:
            return self[name]
        if self.from_frame and name in FRAME_METHODS:
            return partial(FRAME_METHODS[name], self)
        if self.from_frame and name == "loc":
            return _ByMask(self)
        if name.startswith("_"):
            raise AttributeError(name)
        if not hasattr(np.ndarray, name):
            return self.own_attribute(name)
        return getattr(concrete(self, f"asked for .{name}, which cannot be recorded"), name)

    def own_attribute(self, name: str) -> Any:
        """An attribute of the user's own column or frame. Whatever comes of it is a constant to the record."""
        if self.original is None or not self.live:
            raise AttributeError(name)
        found = getattr(self.original(), name)
        self.tape.escaped = True
        return found

    def _method(self, name: str, /, *args: Any, **options: Any) -> Any:
        try:
            if self.from_frame and name in FRAME_METHODS:
                return FRAME_METHODS[name](self, *args, **options)
            result = wrap(METHODS[name](self, *args, **options))
        except (TypeError, NotImplementedError):  # an option that the recorded form lacks
            return outside(getattr(np.ndarray, name), (self, *args), options)
        if name in ("astype", "copy", "clip", "round", "dot"):
            result = _inheriting(result, (self,), any_shape=True)
        return self.viewed(result) if name == "to_numpy" or options.get("copy") is False else result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(concrete(self, "turned into a plain array"), dtype=dtype, copy=copy)

    def __float__(self) -> float:
        return float(concrete(self, "turned into a Python float"))

    def __int__(self) -> int:
        return int(concrete(self, "turned into a Python int"))

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError("only an integer can be used as an index")
        return operator.index(concrete(self, "used as a Python index", escapes=False))

    def __bool__(self) -> bool:
        outcome = bool(self.node.value())
        if self.live and self.node.deps >= BETA:
            self.tape.guards.append((self.node, outcome))
            if len(self.tape.guards) > _MOST_BRANCHES:
                raise refuse("it branches on the parameters row by row")
        elif self.live and not self.tape.escaped and _is_of_some_rows(self.node):
            self.tape.escaped = True  # Python code may be counting or comparing rows
        return outcome

    def _printed(self) -> Any:
        if self.live and self.node.deps >= BETA:
            self.tape.printed = True
        elif self.live and self.node.deps & DATA:  # ψ may read a statistic back from the text
            self.tape.escaped = True
        return self.node.value()

    def __repr__(self) -> str:
        return repr(self._printed())

    def __format__(self, specification: str) -> str:
        return format(self._printed(), specification)

    def __copy__(self) -> Traced:
        return Traced(as_node(self))

    def __deepcopy__(self, memo: Any) -> Traced:
        return Traced(as_node(self))

    def __array_function__(self, function: Any, types: Any, args: Any, options: dict[str, Any]) -> Any:
        result = call(function, args, options)
        return self.viewed(result) if function in _VIEWING or options.get("copy") is False else result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "outer":
            first = as_traced(inputs[0])
            return ufunc(first.reshape(first.shape + (1,) * np.ndim(inputs[1])), inputs[1], **options)
        elementwise = method == "__call__" and ufunc.nout == 1 and not ufunc.signature
        if elementwise and not options:
            return _inheriting(Traced(ops.each(ufunc, *map(as_node, inputs))), inputs)
        if not elementwise and ("where" in options or ufunc.nout > 1):
            return outside(getattr(ufunc, method), inputs, options)
        (out,), mask = options.pop("out", (None,)), options.pop("where", None)
        dtype = options.get("dtype")
        if elementwise and (dtype is None or np.dtype(dtype) == FLOAT):
            operands = map(as_node, inputs)
            result = Traced(ops.each(ufunc, *(operands if dtype is None else map(ops.floats, operands))))
        else:
            result = call(ufunc if method == "__call__" else getattr(ufunc, method), inputs, options)
        if mask is not None:
            result = Traced(ops.where(as_node(mask), as_node(result), as_node(0.0 if out is None else out)))
        return result if out is None else _written(out, as_node(result))

    __add__, __radd__, __iadd__ = _binary(np.add)
    __sub__, __rsub__, __isub__ = _binary(np.subtract)
    __mul__, __rmul__, __imul__ = _binary(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _binary(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary(np.floor_divide)
    __mod__, __rmod__, __imod__ = _binary(np.remainder)
    __pow__, __rpow__, __ipow__ = _binary(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _binary(np.matmul)
    __and__, __rand__, __iand__ = _binary(np.bitwise_and)
    __or__, __ror__, __ior__ = _binary(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _binary(np.bitwise_xor)
    __lt__, __gt__, _ = _binary(np.less)
    __le__, __ge__, _ = _binary(np.less_equal)
    __eq__, __ne__ = _binary(np.equal)[0], _binary(np.not_equal)[0]
    __neg__, __pos__, __abs__, __invert__ = map(_unary, (np.negative, np.positive, np.absolute, np.invert))


@with_labels.register
def _(values: Traced, labels: Sequence[str]) -> Traced:
    labelled = Traced(values.node)
    labelled.columns = tuple(labels)
    return labelled
