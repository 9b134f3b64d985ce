"""Sums over a block of rows, and their derivatives, as a few matrix products.

A term `X * r[:, None]` sums to Xᵀr. If r depends on β through the sources ηₖ = Zₖβ, its Jacobian is
Σₖ Xᵀ diag(∂r/∂ηₖ) Zₖ, and the (rows, p) array is never built.
"""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.differentiate import forward
from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import BLOCK, FLOAT, ONE, ROWS, Node, ancestors, make
from esteq.compiler.graph.ops import PRODUCTS, SUMS
from esteq.compiler.graph.primitives import LINEAR
from esteq.compiler.lower.affine import affine_in_sources
from esteq.compiler.lower.logarithms import without_logs_of_exponentials
from esteq.compiler.lower.lowering import LinearPredictor, Lowering, raised
from esteq.compiler.lower.terms import joined


def _in_block(node: Node) -> bool:
    return bool(node.deps & BLOCK)


def _flat(x: Node) -> Node:
    """(rows,) for one number in each row, and otherwise (rows, numbers)."""
    return ops.reshape(x, (ROWS,) if x.size == ROWS else (ROWS, x.size // ROWS))


def _matrix(x: Node) -> Node:
    return ops.reshape(x, (ROWS, x.size // ROWS))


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
            return ops.dot(_flat(a), _flat(b), function is elementwise.chain)
    return make("reduce", (_flat(x),), (np.add, (0,)), (), FLOAT)


def _order(outputs: list[Node], held: Container[Node] = ()) -> list[Node]:
    """The nodes through which the sources reach `outputs`."""
    return ancestors(outputs, lambda node: not node.moves or node.kind in ("rows", "source") or node in held)


class Term(NamedTuple):
    """Part of the rows' Jacobians, in the layout of `Factors`, with a leading axis for its rank."""

    left: Node
    right: Node
    predictors: Node


class Factoring:
    """The sums and derivatives of lowered nodes."""

    def __init__(self, rows: Lowering) -> None:
        assert rows.variable is not None
        self.rows, self.variable, self.p = rows, rows.variable, rows.variable.size
        self._sums: dict[tuple[Node, Node], Node] = {}
        self._contractions: dict[Node, None] = {}

    def _contract(self, right: Node, left: Node | None = None) -> Node:
        right = ops.floats(ops.broadcast(right, (ROWS,)) if not right.shape else right)
        args = (right,) if left is None else (right, ops.floats(_matrix(left)))
        shape = (1 if left is None else left.size // ROWS, right.size // ROWS)
        node = make("contract", args, None, shape, FLOAT)
        self._contractions[node] = None
        return node

    def sum(self, x: Node, weight: Node = ONE) -> Node:
        """Σᵢ weightᵢ xᵢ, with an axis of length one in place of the rows."""
        if (x, weight) not in self._sums:
            total = self._distributed(x, weight) or self._direct(x, weight)
            self._sums[x, weight] = ops.broadcast(total, (1, *x.shape[1:]))
        return self._sums[x, weight]

    def _direct(self, x: Node, weight: Node) -> Node:
        if x.size == ROWS:
            summed = self._contract(ops.each(np.multiply, _flat(x), weight))
        elif not self.rows.moves(x):
            summed = self._contract(weight, x)
        else:
            summed = self._contract(ops.each(np.multiply, _flat(ops.dense(x)), forward.lift(weight, (1,))))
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
                return self._operand(a, ops.each(times, weight, ops.floats(_flat(b))))
            outer = times is not np.divide and _in_block(a) and a.size * b.size == ROWS * x.size
            if outer and x.ndim == 3 and not self.rows.moves(a):
                summed = self._contract(ops.each(np.multiply, _flat(b), forward.lift(weight, (1,))), a)
                return ops.reshape(summed if a.shape[2] == 1 else ops.move(summed, 0, 1), (1, *x.shape[1:]))
        return None

    def _target(self, source: LinearPredictor) -> Array | Node:
        """The parameters that a source's coefficients are, or else the coefficients' Jacobian."""
        places = self.rows.positions(source.coefficient)
        if places is not None:
            return places
        return ops.reshape(
            forward.jacobian(source.coefficient, self.variable), (source.coefficient.size, self.p)
        )

    def jacobian(self, total: Node) -> Node:
        """The derivative of a function of sums."""
        used = set(ancestors([total], lambda node: node in self._contractions))
        sums = [node for node in self._contractions if node in used]
        pieces: dict[Node, list[tuple[Array, Node]]] = {node: [] for node in sums}
        order = _order([node.args[0] for node in sums])
        for source in self.rows.sources.values():
            target, slopes = self._target(source), forward.propagate(order, source.seeds, source.batch)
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
        """A function of sums, once it has been differentiated, with its columns summed the quick way."""
        twins: dict[Node, Node] = {}
        for node in ancestors([total], lambda node: node in self._contractions or not _in_block(node)):
            if node in self._contractions and [arg.shape for arg in node.args] == [(ROWS,)]:
                twins[node] = ops.reshape(_column_sum(node.args[0]), node.shape)
            elif not twins.keys().isdisjoint(node.args):
                twins[node] = ops.rebuilt(node, [twins.get(arg, arg) for arg in node.args], node.shape)
        return twins.get(total, total)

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

    def gradient(self, x: Node) -> Node:
        """The derivative of one number in each row: (rows, p)."""
        terms, order = [], _order([x])
        for source in self.rows.sources.values():
            if slope := forward.propagate(order, source.seeds, source.batch).get(x):
                slope = _matrix(forward.spread(slope, x, source.batch))
                terms.append((self._target(source), self._outer(source.design, slope)))
        return self._gathered(terms)

    def _outer(self, design: Node | None, slope: Node) -> Node:
        if design is None:
            return slope
        if slope.size == ROWS:
            return ops.each(elementwise.chain, design, slope)
        slope = ops.reshape(slope, (ROWS, 1, slope.shape[1]))
        return _matrix(ops.each(elementwise.chain, forward.lift(design, (1,)), slope))

    def _gathered(self, terms: list[tuple[Array | Node, Node]]) -> Node:
        """Put each term's columns at its parameters, by joining them where no two overlap."""
        by_place: dict[tuple[int, ...], list[Node]] = {}
        products = []
        for target, term in terms:
            if isinstance(target, Node):
                products.append(ops.dot(term, target, True))
            else:
                by_place.setdefault(tuple(target.tolist()), []).append(term)
        places: list[int] = []
        parts = []
        for key in sorted(by_place):
            if set(key).isdisjoint(places):
                places += key
                parts.append(ops.total(by_place[key]))
            else:
                selection = ops.take(ops.identity(self.p), np.array(key), 0)
                products.append(ops.dot(ops.total(by_place[key]), selection, True))
        if parts or not products:
            first, others = min(places, default=0), sorted(set(range(self.p)).difference(places))
            places = [*others[:first], *places, *others[first:]]
            before, after = (ops.zeros((ROWS, count)) for count in (first, len(others) - first))
            wide = ops.concatenate([before, *parts, after], 1)
            products.append(wide if places == sorted(places) else ops.take(wide, np.argsort(places), 1))
        return ops.total(products)

    def factors(self, scores: Node) -> list[Term]:
        """Each row's Jacobian in low rank, through the fewest linear predictors."""
        affine = affine_in_sources(_order([scores]), self.rows)

        def is_predictor(node: Node) -> bool:
            summed = node.function in (np.add, np.subtract)
            return node in affine and node.size == ROWS and (summed or node in self.rows.sources)

        held = dict.fromkeys(node for node in ancestors([scores], is_predictor) if is_predictor(node))
        terms, order = [], _order([scores], held)
        for node in held:
            if slope := forward.propagate(order, held | {node: ONE}, ()).get(scores):
                parts = forward.spread(slope, scores, ()), self.gradient(node), _flat(node)
                terms.append(Term(*(ops.reshape(part, (1, *part.shape)) for part in parts)))
        for source in self.rows.sources.values():
            if slope := forward.propagate(order, source.seeds | held, source.batch).get(scores):
                terms.append(self._term(source, forward.spread(slope, scores, source.batch)))
        return terms or [Term(*(ops.zeros((1, *shape)) for shape in (scores.shape, (ROWS, self.p), (ROWS,))))]

    def _term(self, source: LinearPredictor, slope: Node) -> Term:
        rank, design = math.prod(source.batch), source.design
        slopes = forward.jacobian(source.coefficient, self.variable)
        if design is None:
            right = ops.broadcast(ops.reshape(slopes, (rank, self.p)), (ROWS, rank, self.p))
            values = ops.broadcast(ops.reshape(source.coefficient, (rank,)), (ROWS, rank))
        else:
            right = forward.dot_right(design, ops.reshape(slopes, (design.shape[1], rank, self.p)), (self.p,))
            values = ops.dot(design, ops.reshape(source.coefficient, (design.shape[1], rank)))
        left = ops.reshape(slope, (*slope.shape[:2], rank))
        return Term(ops.move(left, 2, 0), ops.move(right, 1, 0), ops.move(values, 1, 0))


def row_gradients(values: Node, variable: Node, sign: int) -> Node:
    """`sign` times the derivative of each entry of the vector `values`: (n, p)."""
    rows, values = Lowering(values.size, variable), without_logs_of_exponentials(values)
    lowered = rows.lower(values if sign > 0 else ops.negative(values), 0)
    return raised(Factoring(rows).gradient(lowered), values.size)


def _as_slice(places: Array) -> slice | Array:
    span = range(int(places[0]), int(places[0]) + len(places))
    return slice(span.start, span.stop) if places.tolist() == list(span) else places
