"""The record of a computation: nodes that know their shape, and compute values only on request."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Container, Iterable
from contextvars import ContextVar
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array, Shape
from esteq.compiler.graph.primitives import PRIMITIVES
from esteq.compiler.graph.primitives import ROWS as ROWS
from esteq.compiler.plain.lines import is_users, quote_line
from esteq.data.arrays import is_sparse, wide_dtype
from esteq.data.window import Window

# What a node depends on, as bits: the data arguments, the block of rows, its weights, and the parameters.
# Each variable that `score` differentiates takes a further bit.
DATA, BLOCK, WEIGHTED, BETA = 1, 2, 4, 8

FLOAT, BOOL, INT = np.dtype(float), np.dtype(bool), np.dtype(np.int64)

_SMALL = 50_000  # entries; an array up to this size is cheap to copy or to keep
_WATCHED = 256  # entries along each axis of a larger one, in which a write is looked for
_BUDGET = 40_000  # operands; past this many, ψ is a Python loop and gains nothing from a record
_NEVER_AT_FAULT = frozenset([np.add, np.subtract, np.multiply, np.divide, np.negative, np.exp, np.log])
_serial = itertools.count()
_by_serial = attrgetter("serial")


class Unrecordable(Exception):
    """ψ did something that a record cannot hold."""


class TooLong(Unrecordable):
    """The record would cost more than it saves."""


class Node:
    """One operation. `kind` names its primitive, and `static` holds its fixed options."""

    __slots__ = (
        *("args", "deps", "dtype", "function", "kind", "known", "line"),
        *("moves", "ndim", "serial", "shape", "size", "sparse", "static"),
    )

    def __init__(
        self,
        kind: str,
        args: tuple[Node, ...],
        static: Any,
        shape: Shape,
        dtype: np.dtype[Any],
        deps: int = 0,
    ) -> None:
        moves = deps if deps >= BETA else 0
        for arg in args:
            deps |= arg.deps
            moves |= arg.moves
        self.kind = kind
        self.args = args
        self.static = static
        self.shape = shape
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.dtype = dtype
        self.deps: int = deps  # all that it depends on
        self.moves: int = moves if dtype is FLOAT or dtype == FLOAT else 0  # those in which it has a slope
        self.function = static if kind == "each" else None  # what an elementwise node applies
        self.serial = next(_serial)
        self.known: Any = None  # the value at the parameters of the recording, once computed
        self.line: tuple[str, int] | None = None
        self.sparse = False

    @property
    def name(self) -> str:
        """That of an elementwise node's function, by which SciPy's are known without importing it."""
        return getattr(self.function, "__name__", "")

    def runner(self) -> Callable[..., Any]:
        """The function from the arguments' values to this node's."""
        return PRIMITIVES[self.kind].kernel(self.static, self.shape)

    def where(self) -> str:
        return quote_line(*self.line) if self.line else "psi"

    def value(self) -> Any:
        """Compute the whole value, at the parameters of the recording."""
        if self.known is None:
            values: dict[Node, Any] = {}
            order = ancestors([self], lambda node: node.known is not None)
            require_at_hand(order)
            last_use = {arg: node for node in order for arg in node.args}
            with np.errstate(all="ignore"):
                for node in order:
                    if node.known is not None:
                        values[node] = node.known
                        continue
                    run = node.runner()
                    values[node] = getattr(run, "careful", run)(*(values[arg] for arg in node.args))
                    if node is self or node.size <= _SMALL:
                        node.known = values[node]
                    for arg in node.args:
                        if last_use[arg] is node:
                            values.pop(arg, None)
        return self.known


def is_at_hand(nodes: Iterable[Node]) -> bool:
    """False if any of them holds data of which only one partition is here, or stands for any one unit's."""
    return all(type(node.known) is not Window and node.kind != "unit" for node in nodes)


def require_at_hand(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if node.kind == "unit":
            raise refuse("it needs one row's own values, as `if y > 0` does; np.where would not")
        if type(node.known) is Window:
            raise refuse("it uses the values of the data in a way that cannot be recorded")


def any_nan(nodes: Iterable[Node]) -> bool:
    """Whether any array among the leaves holds a NaN."""
    arrays = (node for node in nodes if not node.args and node.dtype.kind == "f" and node.shape and node.size)
    return any(np.isnan(node.known.min()) for node in arrays)


def ancestors(nodes: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """`nodes` and all that they are computed from, arguments first, not looking behind a `stop`."""
    seen, found = set(), list(nodes)
    for node in found:  # which grows as it is read
        if node not in seen:
            seen.add(node)
            if stop is None or not stop(node):
                found += node.args
    return sorted(seen, key=_by_serial)


def leaf(value: Any, deps: int = 0, labels: Any = None, kind: str = "constant") -> Node:
    node = Node(kind, (), labels, value.shape, value.dtype, deps)
    node.known = value
    if not isinstance(value, np.ndarray):
        node.sparse = is_sparse(value.values if type(value) is Window else value)
    return node


ZERO, ONE = leaf(np.float64(0)), leaf(np.float64(1))


def _fingerprint(array: Array) -> bytes:
    return array[tuple(slice(None, None, 1 + size // _WATCHED) for size in array.shape)].tobytes()


class Tape:
    """The nodes made so far, so that an operation that is repeated is the same node."""

    def __init__(self) -> None:
        self.nodes: dict[Any, Node] = {}
        self.slopes: dict[tuple[Node, int], Node | None] = {}  # of elementwise nodes, in each argument
        self.recording = False  # the user's code is running
        self.guards: list[tuple[Node, bool]] = []  # the branches taken on values that depend on β
        self.escaped = False  # the data reached code that the record cannot see into
        self.counts: set[int] = set()  # lengths that masks of the data gave: statistics, if ψ reads them
        self.rows: int | None = None  # their number, where sums over them are to be stacked
        self.picks: dict[Any, Node] = {}  # the positions that each mask of those rows gives
        self.doubtful = False  # ψ asked for a type or wrote through a view, which the record may not follow
        self.printed = False  # a value that depends on β became text, from which ψ might read it back
        self.refusal: Unrecordable | None = None
        self.variables = BETA
        self._spent = 0
        self._borrowed: dict[int, tuple[Array, bytes, Node]] = {}

    def __enter__(self) -> Tape:
        self._token = current.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        current.reset(self._token)
        self.recording = False

    def spend(self, operands: int) -> None:
        self._spent += operands
        if self._spent > _BUDGET:
            raise refuse("it takes too many small steps, as a Python loop over rows does", TooLong)

    def capture(self, array: Array, labels: Any = None) -> Node:
        """A constant. A small one is copied, since ψ may write to it; a large one is watched."""
        if array.size <= _SMALL:
            earlier = self.nodes.get(id(array))
            if earlier is None or earlier.shape != array.shape or earlier.known.tobytes() != array.tobytes():
                earlier = self.nodes[id(array)] = leaf(array.copy(order="K"), labels=labels)
            return earlier
        if id(array) not in self._borrowed:
            self._borrowed[id(array)] = array, _fingerprint(array), leaf(array, labels=labels)
        self.check_borrowed([id(array)])
        return self._borrowed[id(array)][2]

    def check_borrowed(self, which: Container[int] | None = None) -> None:
        for key, (array, fingerprint, _) in self._borrowed.items():
            if (which is None or key in which) and _fingerprint(array) != fingerprint:
                raise refuse("it writes to a large array that it has already used")


class Record(NamedTuple):
    """What one run of ψ on stand-ins leaves: the parameters, and each block that it returned with its key."""

    tape: Tape
    beta: Node
    blocks: list[tuple[str, Node]]


current: ContextVar[Tape | None] = ContextVar("tape", default=None)


def refuse(why: str, kind: type[Unrecordable] = Unrecordable) -> Unrecordable:
    """The error to raise. The tape keeps it, in case ψ catches it and carries on differently."""
    error, tape = kind(why), current.get()
    if tape is not None and tape.refusal is None:
        tape.refusal = error
    return error


def may_move(node: Node) -> bool:
    """Whether a node depends on the parameters, or might once the sums over rows have become parameters."""
    tape = current.get()
    return node.deps >= BETA or bool(node.deps and tape is not None and tape.rows)


def _users_line() -> tuple[str, int] | None:
    frame: Any = sys._getframe(3)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def make(
    kind: str, args: tuple[Node, ...], static: Any, shape: Shape, dtype: np.dtype[Any], key: Any = None
) -> Node:
    """The node for an operation. `key` stands for a `static` that cannot be hashed."""
    tape = current.get()
    identity = (kind, args, static if key is None else key, shape)
    node = None if tape is None else tape.nodes.get(identity)
    if node is None:
        node = Node(kind, args, static, shape, dtype, BLOCK if ROWS in shape else 0)
        if dtype is not FLOAT and node.deps >= BETA and dtype != FLOAT and dtype.kind not in "biu":
            raise refuse(f"a value that depends on the parameters has the type {dtype}")
        if tape is not None:
            tape.nodes[identity] = node
            if tape.recording:
                tape.spend(len(args))
                if kind != "each" or static not in _NEVER_AT_FAULT:
                    node.line = _users_line()
    return node


def scalar(value: Any) -> Node:
    """A constant number, or another value without axes."""
    if type(value) is float and value in (0.0, 1.0):
        return ONE if value else ZERO
    tape, identity = current.get(), (type(value), value)
    node = None if tape is None else tape.nodes.get(identity)
    if node is None:
        array = np.asarray(value)
        node = leaf(array.astype(wide_dtype(array.dtype, array), copy=False))
        if tape is not None:
            tape.nodes[identity] = node
    return node
