"""Rewrite a record as a computation on one block of rows.

Starting from an output and its row axis, each operation says which axis of each argument holds those
rows, so an axis is never taken for the rows because of its length. The rewritten node has the rows
first, with length `ROWS`. An argument without rows is *shared*. A node that cannot be computed row by
row is computed whole and then sliced: that is the general route.

β reaches the rows only through a few *sources*: linear predictors X @ β, and values that all rows share.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field

import numpy as np

from esteq._types import Array, Shape
from esteq.compiler.differentiate import forward
from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import BLOCK, DATA, FLOAT, ONE, ROWS, Node, ancestors, leaf, make
from esteq.compiler.graph.ops import ALL
from esteq.compiler.graph.primitives import REARRANGING
from esteq.compiler.lower import terms

_NO_VARIABLE = leaf(np.zeros(0))
_DENSE_LEVELS = 40  # beyond so many, indicators are a sparse matrix
_DEEPEST = 60  # nested rules; each takes five of the thousand frames that Python allows


class _TooDeep(Exception):
    """Its arguments are a node and an axis, to be lowered before another try."""


@dataclass(eq=False)
class LinearPredictor:
    """Values `design @ coefficient` in each row, or the coefficient itself where there is no design.

    `seeds` are the tangents that a unit change in those values gives, in each of `batch` directions.
    """

    design: Node | None
    coefficient: Node
    batch: Shape
    seeds: dict[Node, Node | None] = field(default_factory=dict)


def flat(x: Node) -> Node:
    """(rows,) for one number in each row, and otherwise (rows, numbers)."""
    return ops.reshape(x, (ROWS,) if x.size == ROWS else (ROWS, x.size // ROWS))


def as_matrix(x: Node) -> Node:
    """(rows, numbers)."""
    return ops.reshape(x, (ROWS, x.size // ROWS))


def reached(outputs: list[Node], held: Container[Node] = ()) -> list[Node]:
    """The nodes through which the sources reach `outputs`."""
    return ancestors(outputs, lambda node: not node.moves or node.kind in ("rows", "source") or node in held)


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _shifted(other: int, axis: int) -> int:
    """Where axis `other` goes when `axis` moves to the front."""
    return other + (other < axis)


def _unit(shape: Shape) -> tuple[Shape, Node]:
    """The batch and the tangent that move each entry of a value in turn."""
    size = math.prod(shape)
    return ((), ONE) if size == 1 else ((size,), ops.reshape(ops.identity(size), (*shape, size)))


def is_plain_index(node: Node, p: int) -> bool:
    """Whether a node is a short constant that may hold positions of parameters, which the analysis reads."""
    return not node.args and not node.deps and node.dtype.kind != "f" and node.size <= p and not node.sparse


def _positions(node: Node, variable: Node) -> Array | None:
    """Replay the operations that lead to `node` on the variable's positions, if all of them only rearrange."""
    p = variable.size

    def rearranges(part: Node) -> bool:
        if part.kind == "take":
            return is_plain_index(part.args[1], p)
        if part.kind == "concatenate":
            return all(arg.dtype == FLOAT for arg in part.args)
        return bool(part.args) and (part.kind in REARRANGING or part.kind in ("variable", "source"))

    if node.size > p:
        return None
    known = {variable: np.arange(p)}
    for part in ancestors([node], lambda part: part is variable or not rearranges(part)):
        if part is variable:
            continue
        if rearranges(part):
            known[part] = part.runner()(*[known[arg] for arg in part.args])
        elif is_plain_index(part, p):
            known[part] = part.known
        else:
            return None
    places = known[node].ravel()
    return places if len(set(places.tolist())) == len(places) else None


class Lowering:
    """The block form of nodes with `n` rows, and the sources through which `variable` reaches them."""

    def __init__(self, n: int, variable: Node = _NO_VARIABLE) -> None:
        self.n, self.variable, self.size = n, variable, variable.size
        self.bit = 1 << variable.deps.bit_length() >> 1  # its own bit is the highest that it has
        self.sources: dict[object, LinearPredictor] = {}
        self.mixing: list[Node] = []  # where rows may depend on other rows
        self._positions: dict[Node, Array | None] = {}
        self._bases: dict[Node, Node | None] = {variable: variable if self.size == 1 else None}
        self._depth = 0
        self._done: dict[tuple[Node, int], Node] = {}

    def moves(self, node: Node) -> bool:
        """Whether a node has a derivative in the variable."""
        return bool(node.moves & self.bit)

    def lower(self, node: Node, axis: int) -> Node:
        """`node` on a block of the rows that lie along `axis`."""
        if (node, axis) in self._done:
            return self._done[node, axis]
        if self._depth:
            return self._apply_rule(node, axis)
        waiting = [(node, axis)]  # a long recursion in ψ is lowered in stages, from its start
        while waiting:
            try:
                self._apply_rule(*waiting[-1])
                waiting.pop()
            except _TooDeep as stop:
                waiting.append(stop.args)
        return self._done[node, axis]

    def _apply_rule(self, node: Node, axis: int) -> Node:
        if self._depth > _DEEPEST:
            raise _TooDeep(node, axis)
        self._depth += 1
        try:
            rule = _RULES.get(node.kind)
            lowered = rule and rule(self, node, axis, (ROWS, *_without(node.shape, axis)))
        finally:
            self._depth -= 1
        self._done[node, axis] = lowered or self._whole(node, axis)
        return self._done[node, axis]

    def _whole(self, node: Node, axis: int) -> Node:
        whole = ops.move(node, axis, 0)
        rows = make("rows", (whole,), None, (ROWS, *whole.shape[1:]), node.dtype)
        rows.sparse = node.sparse
        if node.args and node.deps:
            self.mixing.append(node)
        if self.moves(node):
            slopes = forward.jacobian(whole, self.variable)
            slopes = make("rows", (slopes,), None, (ROWS, *slopes.shape[1:]), FLOAT)
            if rows.size == ROWS:
                design = ops.reshape(slopes, (ROWS, self.size))
                self.sources[rows] = LinearPredictor(design, self.variable, (), {rows: ONE})
            else:
                self._source(self.variable, self.variable, self.variable.shape).seeds[rows] = slopes
        return rows

    def _source(self, key: object, coefficient: Node, batch: Shape) -> LinearPredictor:
        return self.sources.setdefault(key, LinearPredictor(None, coefficient, batch))

    def spans_rows(self, node: Node, grid: Shape = ()) -> bool:
        """Whether a value without rows is computed from the rows.

        Data that ψ closes over are known only by their length, which is at least n. An axis of another
        length that is in `grid` holds something else, such as the times of a survival curve.
        """
        if node.deps & DATA or not node.deps:
            return bool(node.deps)
        for other in ancestors([node], lambda node: not node.deps):
            for size in other.shape:
                is_long = size == self.n or (size > self.n and size not in grid)
                if is_long and not (other.deps and size == self.size):  # parameters may be as many as rows
                    return True
        return False

    def watched(self, node: Node) -> Node:
        """A value that all rows use, noted as mixing them if it is computed from them."""
        if self.spans_rows(node, grid=node.shape):  # every row gets the whole of such an axis
            self.mixing.append(node)
        return node

    def shared(self, node: Node) -> Node:
        """A value that all rows use, marked as a source if it moves."""
        if not self.moves(self.watched(node)):
            return node
        marker = make("source", (node,), None, node.shape, FLOAT)
        if (base := self._scalar_base(node)) is not None:
            places = self.positions(base)
            source = self._source(base if places is None else int(places[0]), base, ())
            source.seeds[marker] = forward.jvp(node, {base: ONE})
        elif node.size > self.size:
            source = self._source(self.variable, self.variable, self.variable.shape)
            source.seeds[marker] = forward.jacobian(node, self.variable)
        else:
            batch, unit = _unit(node.shape)
            self._source(marker, node, batch).seeds[marker] = unit
        return marker

    def _scalar_base(self, node: Node) -> Node | None:
        """The earliest single number through which the variable reaches `node`, if there is one."""
        known = self._bases
        for part in ancestors([node], lambda part: part in known or not self.moves(part)):
            if part not in known and self.moves(part):
                bases = {known[arg] for arg in part.args if self.moves(arg)}
                base = bases.pop() if len(bases) == 1 else None
                known[part] = base or (part if part.size == 1 else None)
        return known[node]

    def predictor(self, node: Node, design: Node, coefficient: Node) -> Node:
        """Note that `node` is `design @ coefficient`."""
        batch, unit = _unit(coefficient.shape[1:])
        self.sources[node] = LinearPredictor(ops.floats(design), coefficient, batch, {node: unit})
        return node

    def positions(self, node: Node) -> Array | None:
        """Which entries of the variable `node` consists of, if it only rearranges distinct ones."""
        if node not in self._positions:
            self._positions[node] = _positions(node, self.variable)
        return self._positions[node]

    def target(self, source: LinearPredictor) -> Array | Node:
        """The parameters that a source's coefficients are, or else the coefficients' Jacobian."""
        if (places := self.positions(source.coefficient)) is not None:
            return places
        slopes = forward.jacobian(source.coefficient, self.variable)
        return ops.reshape(slopes, (source.coefficient.size, self.size))

    def operand(self, arg: Node, node: Node, axis: int) -> Node:
        """An argument that NumPy broadcasts against `node`."""
        missing = node.ndim - arg.ndim
        if axis < missing:
            return self.shared(arg)
        if arg.shape[axis - missing] == 1:
            return self.shared(ops.reshape(arg, _without(arg.shape, axis - missing)))
        lowered = self.lower(arg, axis - missing)
        return ops.reshape(lowered, (ROWS, *[1] * missing, *lowered.shape[1:])) if missing else lowered


def _linear_predictor(rows: Lowering, node: Node) -> Node | None:
    """A sum of columns times numbers, computed as it is written and differentiated as one product."""
    found = terms.linear_terms(node, rows.moves) or []
    if len(found) < terms.FEWEST or any(rows.spans_rows(term.coefficient) for term in found):
        return None
    columns = (rows.operand(term.column, node, 0) for term in found)
    signed = [
        ops.each(np.negative, ops.floats(x)) if t.negative else x for t, x in zip(found, columns, strict=True)
    ]
    coefficients = ops.concatenate([ops.reshape(term.coefficient, (1,)) for term in found], 0)

    lowered: dict[Node, Node] = {}
    for part in ancestors([node], lambda part: not (rows.moves(part) and part.shape)):
        if not rows.moves(part):
            lowered[part] = rows.operand(part, node, 0)
        elif part.shape:
            lowered[part] = ops.rebuilt(part, [lowered.get(arg, arg) for arg in part.args], (ROWS,))
    # The copy keeps this sum apart from a longer one that begins with it.
    return rows.predictor(ops.each(np.positive, lowered[node]), terms.design(signed), coefficients)


def _each(rows: Lowering, node: Node, axis: int, shape: Shape) -> Node:
    if node.ndim == 1 and terms.is_sum(node) and (predictor := _linear_predictor(rows, node)):
        return predictor
    return ops.rebuilt(node, [rows.operand(arg, node, axis) for arg in node.args], shape)


def _reshape(rows: Lowering, node: Node, axis: int, shape: Shape) -> Node | None:
    x, before = node.args[0], math.prod(node.shape[:axis])
    for place, size in enumerate(x.shape):
        if size == node.shape[axis] and math.prod(x.shape[:place]) == before:
            return ops.reshape(rows.lower(x, place), shape)
    return None


def _transpose(rows: Lowering, node: Node, axis: int, shape: Shape) -> Node:
    source = node.static[axis]
    order = [0, *(_shifted(other, source) for other in node.static if other != source)]
    return ops.transpose(rows.lower(node.args[0], source), order)


def _slice(rows: Lowering, node: Node, axis: int, shape: Shape) -> Node | None:
    x = node.args[0]
    key = [*node.static, *[ALL] * (x.ndim - len(node.static))]
    source = [place for place, part in enumerate(key) if isinstance(part, slice)][axis]
    if key[source] is not ALL:
        return None
    return ops.cut(rows.lower(x, source), [ALL, *key[:source], *key[source + 1 :]])


def _indicators(places: Node, size: int) -> Node:
    """A column for each of `size` positions, which is one in the rows that pick it."""
    column = ops.reshape(ops.each(np.remainder, places, leaf(np.int64(size))), (ROWS, 1))
    if size <= _DENSE_LEVELS:
        return ops.each(np.equal, column, leaf(np.arange(size)))
    design = make("each", (column,), elementwise.indicators(size), (ROWS, size), FLOAT)
    design.sparse = True
    return design


def _take(rows: Lowering, node: Node, axis: int, shape: Shape) -> Node | None:
    (x, places), at = node.args, node.static
    if not at <= axis < at + places.ndim:
        source = axis if axis < at else axis - places.ndim + 1
        return ops.take(rows.lower(x, source), rows.watched(places), _shifted(at, source))
    if rows.spans_rows(x):
        return None
    places, table = rows.lower(places, axis - at), ops.move(x, at, 0)
    if rows.moves(table) and places.ndim == 1 and table.ndim <= 2:
        design = _indicators(places, x.shape[at])
        taken = rows.predictor(ops.take(table, places, 0), design, table)
    else:
        taken = ops.take(rows.shared(table), places, 0)
    picked, others = range(1, places.ndim), range(places.ndim, taken.ndim)
    return ops.transpose(taken, [0, *others[:at], *picked, *others[at:]])


def _concatenate(rows: Lowering, node: Node, axis: int, shape: Shape) -> Node | None:
    if node.static == axis:
        return None
    return ops.concatenate([rows.lower(part, axis) for part in node.args], _shifted(node.static, axis))


def _reduce(rows: Lowering, node: Node, axis: int, shape: Shape) -> Node:
    (ufunc, axes), x = node.static, node.args[0]
    source = [place for place in range(x.ndim) if place not in axes][axis]
    static = ufunc, tuple(_shifted(other, source) for other in axes)
    return ops.rebuilt(node, [rows.lower(x, source)], shape, static)


def _cumsum(rows: Lowering, node: Node, axis: int, shape: Shape) -> Node | None:
    if node.static == axis:
        return None
    return ops.cumsum(rows.lower(node.args[0], axis), _shifted(node.static, axis))


def _dot(rows: Lowering, node: Node, axis: int, shape: Shape) -> Node | None:
    a, b = node.args
    if axis >= a.ndim - 1:  # the rows are the columns of b
        if a.ndim > 2:
            return None
        a, b, axis = b, ops.move(a, 0, -1), 1
    if rows.spans_rows(b):
        return None
    a = rows.lower(a, axis)
    if rows.moves(b) and a.ndim == 2:
        return rows.predictor(ops.dot(a, b, node.static), a, b)
    return ops.dot(a, rows.shared(b), node.static)


def _stacked(rows: Lowering, node: Node, axis: int, shape: Shape) -> Node | None:
    """Linear algebra on one matrix for each row."""
    if axis >= node.args[0].ndim - 2:
        return None
    return ops.rebuilt(node, [rows.lower(arg, axis) for arg in node.args], shape)


# Each takes a node, the axis of its rows and its lowered shape. None means that it cannot be computed by row.
_RULES: dict[str, Callable[[Lowering, Node, int, Shape], Node | None]] = {
    "each": _each,
    "broadcast": _each,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "take": _take,
    "concatenate": _concatenate,
    "reduce": _reduce,
    "cumsum": _cumsum,
    "dot": _dot,
    "solve": _stacked,
    "logdet": _stacked,
}


def raised(node: Node, n: int, whole: Callable[[Node], Node] = lambda node: node) -> Node:
    """The inverse of lowering: a block's computation on all `n` rows, each input passed through `whole`."""
    twins: dict[Node, Node] = {}
    for old in ancestors([node], lambda old: old.kind in ("rows", "source") or not old.deps):
        if old.kind in ("rows", "source"):
            twins[old] = whole(old.args[0]) if old.kind == "rows" else old.args[0]
        elif old.deps & BLOCK or any(arg in twins for arg in old.args):
            shape = tuple(n if size == ROWS else size for size in old.shape)
            twins[old] = ops.rebuilt(old, [twins.get(arg, arg) for arg in old.args], shape)
    return twins[node]
