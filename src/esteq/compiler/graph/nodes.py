"""The record of a computation: nodes that know their shape, and compute values only on request."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Container, Iterable
from contextvars import ContextVar
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array, Shape
from esteq.compiler.graph.kernels import kernel
from esteq.compiler.plain.lines import is_users, quote_line
from esteq.data.arrays import is_sparse, wide_dtype
from esteq.data.window import Window

# What a node depends on, as bits. Each variable that `score` differentiates takes a further bit.
DATA, BLOCK, BETA = 1, 2, 4

# The number of rows in a block, whatever it turns out to be. No real axis has this length.
ROWS = 2**31 + 11

FLOAT, BOOL, INT = np.dtype(float), np.dtype(bool), np.dtype(np.int64)

_SMALL = 50_000  # entries; an array up to this size is cheap to copy or to keep
_BUDGET = 40_000  # operands; past this many, ψ is a Python loop and gains nothing from a record
_NEVER_AT_FAULT = frozenset([np.add, np.subtract, np.multiply, np.divide, np.negative, np.exp, np.log])
_serial = itertools.count()
_by_serial = attrgetter("serial")


class Unrecordable(Exception):
    """ψ did something that a record cannot hold."""


class TooLong(Unrecordable):
    """The record would cost more than it saves."""


class Node:
    """One operation. `kind` picks its kernel and its rules; `static` holds its fixed options."""

    __slots__ = ("args", "deps", "dtype", "kind", "known", "line", "serial", "shape", "sparse", "static")

    def __init__(
        self,
        kind: str,
        args: tuple[Node, ...],
        static: Any,
        shape: Shape,
        dtype: np.dtype[Any],
        deps: int = 0,
    ) -> None:
        for arg in args:
            deps |= arg.deps
        self.kind, self.args, self.static, self.shape, self.dtype = kind, args, static, shape, dtype
        self.deps: int = deps
        self.serial = next(_serial)
        self.known: Any = None  # the value at the parameters of the recording, once computed
        self.line: tuple[str, int] | None = None
        self.sparse = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def function(self) -> Any:
        """The function that an elementwise node applies, and None for any other."""
        return self.static if self.kind == "each" else None

    def runner(self) -> Callable[..., Any]:
        """The function from the arguments' values to this node's."""
        if self.kind == "unit":
            raise refuse("it needs one row's own values, as `if y > 0` does; np.where would not")
        return kernel(self.kind, self.static, _with_free_rows(self.shape))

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


@lru_cache(maxsize=1024)
def _with_free_rows(shape: Shape) -> Shape:
    return tuple(-1 if size == ROWS else size for size in shape)


def require_at_hand(nodes: Iterable[Node]) -> None:
    """Refuse to compute whole values from data of which only one partition is here."""
    for node in nodes:
        if type(node.known) is Window:
            raise refuse("it uses the values of the data in a way that cannot be recorded")


def ancestors(nodes: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """`nodes` and all that they are computed from, arguments first, not looking behind a `stop`."""
    seen, waiting = set(), list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            if stop is None or not stop(node):
                waiting += node.args
    return sorted(seen, key=_by_serial)


def leaf(value: Any, deps: int = 0, labels: Any = None, kind: str = "constant") -> Node:
    node = Node(kind, (), labels, value.shape, value.dtype, deps)
    node.known, node.sparse = (
        value,
        not isinstance(value, np.ndarray) and is_sparse(value.values if type(value) is Window else value),
    )
    return node


ZERO, ONE = leaf(np.float64(0)), leaf(np.float64(1))


def _fingerprint(array: Array) -> bytes:
    return array[tuple(slice(None, None, 1 + size // 256) for size in array.shape)].tobytes()


class Tape:
    """The nodes made so far, so that an operation that is repeated is the same node."""

    def __init__(self) -> None:
        self.nodes: dict[Any, Node] = {}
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
