"""Sums over a block of rows, and their derivatives, as a few matrix products.

A term `X * r[:, None]` sums to Xᵀr. If r depends on β through the sources ηₖ = Zₖβ, its Jacobian is
Σₖ Xᵀ diag(∂r/∂ηₖ) Zₖ, and the (rows, p) array is never built.
"""

from __future__ import annotations

import math

import numpy as np

from esteq._types import Array
from esteq.compiler.differentiate import forward
from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import BLOCK, FLOAT, ONE, ROWS, Node, ancestors, make
from esteq.compiler.graph.ops import PRODUCTS, SUMS
from esteq.compiler.graph.primitives import LINEAR
from esteq.compiler.lower.lowering import LinearPredictor, Lowering, as_matrix, flat, reached
from esteq.compiler.lower.terms import joined


def _in_block(node: Node) -> bool:
    return bool(node.deps & BLOCK)


def _is_input(node: Node) -> bool:
    """Whether a node is one of the sums in a function of sums, or a value that needs no rows."""
    return node.kind == "contract" or not _in_block(node)


def _column_sum(x: Node) -> Node:
    """The sum of a column, with signs and shared factors taken out, and a last product left to BLAS."""
    x = x.args[0] if x.kind == "reshape" else x
    function = x.function
    if function is np.negative:
        return ops.negative(_column_sum(x.args[0]))
    if function in (np.multiply, elementwise.chain) and all(arg.dtype == FLOAT for arg in x.args):
        a, b = sorted(x.args, key=_in_block)
        if not a.shape:
            return ops.each(function, a, _column_sum(b))
        if a.shape == b.shape:
            return ops.dot(flat(a), flat(b), function is elementwise.chain)
    return make("reduce", (flat(x),), (np.add, (0,)), (), FLOAT)


class Factoring:
    """The sums of lowered nodes over their rows, and the Jacobians of those."""

    def __init__(self, rows: Lowering) -> None:
        self.rows, self.variable, self.p = rows, rows.variable, rows.size
        self._sums: dict[tuple[Node, Node], Node] = {}

    def _contract(self, right: Node, left: Node | None = None) -> Node:
        right = ops.floats(ops.broadcast(right, (ROWS,)) if not right.shape else right)
        args = (right,) if left is None else (right, ops.floats(as_matrix(left)))
        shape = (1 if left is None else left.size // ROWS, right.size // ROWS)
        return make("contract", args, None, shape, FLOAT)

    def sum(self, x: Node, weight: Node = ONE) -> Node:
        """Σᵢ weightᵢ xᵢ, with an axis of length one in place of the rows."""
        if (x, weight) not in self._sums:
            total = self._distributed(x, weight) or self._direct(x, weight)
            self._sums[x, weight] = ops.broadcast(total, (1, *x.shape[1:]))
        return self._sums[x, weight]

    def _direct(self, x: Node, weight: Node) -> Node:
        if x.size == ROWS:
            summed = self._contract(ops.each(np.multiply, flat(x), weight))
        elif not self.rows.moves(x):
            summed = self._contract(weight, x)
        else:
            summed = self._contract(ops.each(np.multiply, flat(ops.dense(x)), forward.lift(weight, (1,))))
        return ops.reshape(summed, (1, *x.shape[1:]))

    def _operand(self, x: Node, weight: Node) -> Node:
        if _in_block(x):
            return self.sum(x, weight)
        return ops.each(np.multiply, x, ops.reshape(self._contract(weight), ()))

    def _distributed(self, x: Node, weight: Node) -> Node | None:
        """Move the sum inside an operation that is linear, where that saves work."""
        shape = (1, *x.shape[1:])
        if x.kind == "broadcast":
            return ops.broadcast(self._operand(x.args[0], weight), shape)
        if x.function is elementwise.as_dense:
            return self.sum(x.args[0], weight)
        if x.size == ROWS or x.dtype != FLOAT:
            return None
        if x.function in (*PRODUCTS, np.divide):
            return self._product(x, weight)
        if not self.rows.moves(x):
            return None
        if x.function in SUMS:
            return ops.each(x.static, *(self._operand(arg, weight) for arg in x.args))
        if x.kind == "concatenate":
            parts = joined(x.args, self.rows.moves) if x.ndim == 2 else x.args
            return ops.concatenate([self.sum(part, weight) for part in parts], x.static)
        is_linear = x.kind in LINEAR or x.kind == "dot" or (x.kind == "reduce" and x.static[0] is np.add)
        if is_linear and not any(map(_in_block, x.args[1:])):
            return ops.rebuilt(x, [self.sum(x.args[0], weight), *x.args[1:]], shape)
        return None

    def _product(self, x: Node, weight: Node) -> Node | None:
        times = np.multiply if x.static is elementwise.scale_sparse else x.static
        for a, b in [x.args] if times is np.divide else [x.args, x.args[::-1]]:
            if not _in_block(b):
                return ops.each(times, self.sum(a, weight), b)
            if b.size == ROWS:
                return self._operand(a, ops.each(times, weight, ops.floats(flat(b))))
            outer = times is not np.divide and _in_block(a) and a.size * b.size == ROWS * x.size
            if outer and x.ndim == 3 and not self.rows.moves(a):
                summed = self._contract(ops.each(np.multiply, flat(b), forward.lift(weight, (1,))), a)
                return ops.reshape(summed if a.shape[2] == 1 else ops.move(summed, 0, 1), (1, *x.shape[1:]))
        return None

    def jacobian(self, total: Node) -> Node:
        """The derivative of a function of sums."""
        sums = [node for node in ancestors([total], _is_input) if node.kind == "contract"]
        pieces: dict[Node, list[tuple[Array, Node]]] = {node: [] for node in sums}
        order = reached([node.args[0] for node in sums])
        for source in self.rows.sources.values():
            target, slopes = self.rows.target(source), forward.propagate(order, source.seeds, source.batch)
            for node in sums:
                if slope := slopes.get(node.args[0]):
                    gram = self._gram(node, slope, source)
                    if isinstance(target, Node):
                        gram = ops.dot(ops.reshape(gram, (*node.shape, target.shape[0])), target, True)
                    pieces[node].append((np.arange(self.p) if isinstance(target, Node) else target, gram))
        seeds = {node: self._placed(node, found) for node, found in pieces.items()}
        tangent = forward.jvp(total, {**seeds, self.variable: ops.identity(self.p)}, (self.p,))
        return forward.spread(tangent, total, (self.p,))

    def fused(self, total: Node) -> Node:
        """A function of sums, with its columns summed the quick way."""

        def quicker(node: Node) -> Node | None:
            is_of_column = node.kind == "contract" and [arg.shape for arg in node.args] == [(ROWS,)]
            return ops.reshape(_column_sum(node.args[0]), node.shape) if is_of_column else None

        return ops.rewritten(total, quicker, _is_input)

    def _gram(self, contraction: Node, slope: Node, source: LinearPredictor) -> Node:
        """The derivative of a contraction in a source's coefficients, which is a number if both are."""
        if slope.function is np.negative:  # the sign is changed once, and not in every row
            return ops.negative(self._gram(contraction, slope.args[0], source))
        right, *matrices = contraction.args
        matrices += [] if source.design is None else [source.design]
        columns, directions = right.size // ROWS, math.prod(source.batch)
        if slope.shape or len(matrices) < 2 or columns * directions > 1:
            slope = forward.spread(slope, right, source.batch)
        if not matrices and slope.size == ROWS:
            return _column_sum(slope)
        static = len(contraction.args) == 2, source.design is not None, columns, directions
        return make("gram", (slope, *matrices), static, (*contraction.shape, source.coefficient.size), FLOAT)

    def _placed(self, contraction: Node, pieces: list[tuple[Array, Node]]) -> Node | None:
        if not pieces:
            return None
        spans, taken, shape = [], set[int](), (*contraction.shape, self.p)
        for places, _ in pieces:
            spans.append((_as_slice(places), not taken.isdisjoint(listed := places.tolist())))
            taken.update(listed)
        if len(pieces) == 1 and listed == list(range(self.p)):
            return ops.reshape(pieces[0][1], shape)
        return Node("place", tuple([piece for _, piece in pieces]), tuple(spans), shape, FLOAT)


def _as_slice(places: Array) -> slice | Array:
    span = range(int(places[0]), int(places[0]) + len(places))
    return slice(span.start, span.stop) if places.tolist() == list(span) else places
