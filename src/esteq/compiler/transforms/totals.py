"""Find the sums over all rows in a record, and put a parameter in the place of each.

A sum Σuᵢ is nγ, where γ solves Σ(uᵢ − γ) = 0. A ratio of sums Σuᵢ / Σvᵢ, such as a weighted or a masked mean, is
the γ that solves Σ(uᵢ − γvᵢ) = 0. With those equations stacked under ψ, each row depends on its own data alone
(Stefanski and Boos, 2002, The American Statistician 56, 29–38).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import BETA, BOOL, DATA, FLOAT, INT, ZERO, Node, Tape, ancestors, make, scalar
from esteq.compiler.trace.assignment import unmasked

_SCALINGS = (np.multiply, np.divide, elementwise.chain)


class Terms(NamedTuple):
    """What each row adds to a sum: its row of `left`, or the outer product of that and its row of `right`."""

    left: Node  # (n, k)
    right: Node | None = None  # (n, l)
    symmetric: bool = False  # the outer product is, so that one triangle holds it all
    product: Callable[..., Array] = np.multiply

    @property
    def size(self) -> int:
        k = self.left.shape[1]
        return k if self.right is None else k * (k + 1) // 2 if self.symmetric else k * self.right.shape[1]

    def by_row(self) -> Node:
        """(n, size)."""
        left, right, n = self.left, self.right, self.left.shape[0]
        if right is None:
            return left
        if self.symmetric:
            first, second = np.triu_indices(left.shape[1])
            return ops.each(self.product, ops.take(left, first, 1), ops.take(right, second, 1))
        if left.shape[1] > 1 < right.shape[1]:
            left, right = ops.reshape(left, (*left.shape, 1)), ops.reshape(right, (n, 1, right.shape[1]))
        return ops.reshape(ops.each(self.product, left, right), (n, self.size))

    def total(self) -> Node:
        """(size,), without building the rows."""
        if self.right is None:
            return ops.reduce(np.add, self.left, [0])
        product = ops.dot(ops.move(self.left, 0, 1), self.right, self.product is elementwise.chain)
        flat = ops.reshape(product, (product.size,))
        return ops.take(flat, np.flatnonzero(np.tri(product.shape[0]).T), 0) if self.symmetric else flat

    def whole(self, values: Node) -> Node:
        """All the entries of the sum, from the `size` distinct ones."""
        if not self.symmetric:
            return values
        places = np.zeros((self.left.shape[1],) * 2, np.int64)
        places[np.triu_indices(len(places))] = range(self.size)
        return ops.take(values, np.maximum(places, places.T), 0)


class Total(NamedTuple):
    """The parameters that solve Σ(uᵢ − γvᵢ) = 0. Without a `denominator`, v is one."""

    numerator: Terms
    denominator: Terms | None
    depth: int  # 1 for a sum of the data, 2 for a sum whose terms hold such a sum, and so on
    line: str | None

    def equations(self, gamma: Node) -> Node:
        if self.denominator is not None:
            gamma = ops.each(np.multiply, self.denominator.by_row(), gamma)
        return ops.each(np.subtract, self.numerator.by_row(), gamma)

    def solution(self) -> Node:
        count = scalar(self.numerator.left.shape[0]) if self.denominator is None else self.denominator.total()
        return ops.each(np.divide, self.numerator.total(), count)


def summed_axis(node: Node, lengths: Sequence[int]) -> int | None:
    """The axis of its first argument that `node` adds up, if that has one of the rows' `lengths` and no other has."""
    if node.kind == "reduce" and node.static[0] is np.add:
        axes = [axis for axis in node.static[1] if node.args[0].shape[axis] in lengths]
    elif node.kind == "dot" and node.dtype != BOOL and node.args[0].shape[-1] in lengths:
        axes = [node.args[0].ndim - 1]
    else:
        return None
    is_sum = len(axes) == 1 and node.size and not any(size in lengths for size in node.shape)
    return axes[0] if is_sum and not any(arg.sparse for arg in node.args) else None


def _unshaped(node: Node) -> Node:
    return node.args[0] if node.kind == "reshape" else node


def _less_a_number(node: Node) -> tuple[Node, float]:
    """The parts of `count - ddof`, or else the node itself and zero."""
    if node.function is np.subtract and not (node.args[1].deps or node.args[1].shape):
        return node.args[0], float(node.args[1].value())
    return node, 0.0


def _unscaled(node: Node, axis: int) -> tuple[Node, int]:
    """The matrix, and the axis of its rows, of which `node` is each row times a number."""
    while True:
        if node.kind == "transpose":
            node, axis = node.args[0], node.static[axis]
        elif node.function is elementwise.as_float:
            node = node.args[0]
        elif node.function in _SCALINGS:
            wide = [arg for arg in node.args if arg.ndim > axis and arg.shape[-1 - axis] > 1]
            if len(wide) > 1 or not wide or wide[0].shape != node.shape:
                return node, axis
            if node.function is np.divide and wide[0] is not node.args[0]:
                return node, axis
            node = wide[0]
        else:
            return node, axis


def _are_one_matrix(a: tuple[Node, int], b: tuple[Node, int]) -> bool:
    """In a closure, `X.T` is computed by NumPy before the record sees it."""
    (first, rows), (second, other_rows) = a, b
    if first.kind == second.kind == "constant" and not (first.deps or second.deps):
        return np.array_equal(np.moveaxis(first.known, rows, 0), np.moveaxis(second.known, other_rows, 0))
    return first is second and rows == other_rows


def _rebuilt(node: Node, args: list[Node]) -> Node:
    """`node` on other arguments, which may be floats where a count had been a whole number."""
    if node.dtype != INT or node.kind in ("discrete", "nonzero") or FLOAT not in (arg.dtype for arg in args):
        return ops.rebuilt(node, args, node.shape)
    if node.kind == "each":
        if node.static is elementwise.as_int and node.args[0].dtype == INT:
            return args[0]
        return ops.each(ops.UNGUARDED.get(node.static, node.static), *args)
    return make(node.kind, tuple(args), node.static, node.shape, FLOAT, key=repr(node.static))


class Rewriting:
    """A record of ψ on `n` rows, with `estimate(total)` in the place of each sum over them.

    A sum counts if it is of the data arguments. Where there are none, it must involve the parameters, since
    a statistic of closed-over data alone is a known constant, and an array that ψ's own rows are made of,
    since another of that length may be a grid.
    """

    def __init__(
        self, tape: Tape, outputs: Sequence[Node], n: int, estimate: Callable[[Total], Node], *, closure: bool
    ) -> None:
        self._n, self._estimate = n, estimate
        self._masks = {node.size: node for node in tape.picks.values()}
        self._lengths = (n, *self._masks)
        self._twins: dict[Node, Node] = {}
        self._depths: dict[Node, int] = {}
        self._stacked: dict[tuple[Node, Node | None, float], tuple[Node, int]] = {}
        self._arrays: set[Node] | None = None
        if closure:
            by_row = ancestors(
                outputs, lambda node: not node.deps or summed_axis(node, self._lengths) is not None
            )
            self._arrays = {node for node in ancestors(x for x in by_row if not x.deps) if n in node.shape}
        self.totals: list[Total] = []
        self.outputs = [self._rewritten(node) for node in outputs]

    def _is_sum(self, node: Node) -> bool:
        if summed_axis(node, self._lengths) is None:
            return False
        if self._arrays is None:
            return bool(node.deps & DATA)
        return node.deps >= BETA and not self._arrays.isdisjoint(ancestors([node]))

    def _is_ratio(self, node: Node) -> bool:
        if node.function is not np.divide:
            return False
        top, bottom = node.args
        sums = _unshaped(top), _unshaped(_less_a_number(bottom)[0])
        alike = bottom.size == 1 or (bottom.shape == top.shape and sums[0].kind == sums[1].kind == "reduce")
        return alike and top.size == node.size and all(map(self._is_sum, sums))

    def _rewritten(self, output: Node) -> Node:
        twins, depths = self._twins, self._depths

        def is_estimate(node: Node) -> bool:
            return self._is_ratio(node) or self._is_sum(node)

        for node in ancestors([output], lambda node: node in twins or not node.deps or is_estimate(node)):
            if node in twins:
                continue
            if node.deps and is_estimate(node):
                twins[node], depths[node] = self._replaced(node)
            elif node.deps and (depth := max((depths[arg] for arg in node.args), default=0)):
                twins[node], depths[node] = _rebuilt(node, [twins[arg] for arg in node.args]), depth
            else:
                twins[node], depths[node] = node, 0
        return twins[output]

    def _replaced(self, node: Node) -> tuple[Node, int]:
        """A sum or a ratio of sums, in terms of its parameters, and their depth."""
        top, (bottom, less) = node, (None, 0.0)
        if node.kind == "each":
            top, (bottom, less) = _unshaped(node.args[0]), _less_a_number(node.args[1])
        key = top, bottom and _unshaped(bottom), less
        if key not in self._stacked:  # with keepdims or without, it is the same estimate
            self._stacked[key] = self._stack(*key)
        value, depth = self._stacked[key]
        value = ops.reshape(value, node.shape)
        return value if bottom else ops.each(np.multiply, value, scalar(self._n)), depth

    def _stack(self, top: Node, bottom: Node | None, less: float) -> tuple[Node, int]:
        terms, denominator = self._terms(top), None
        factors = [factor for factor in (terms.left, terms.right) if factor is not None]
        numerator = Terms(
            self._rewritten(terms.left), terms.right and self._rewritten(terms.right), *terms[2:]
        )
        if bottom is not None:
            factors.append(ops.each(np.subtract, self._terms(bottom).by_row(), scalar(less / self._n)))
            denominator = Terms(self._rewritten(factors[-1]))
        depth = 1 + max(self._depths[factor] for factor in factors)
        self.totals.append(Total(numerator, denominator, depth, top.where() if top.line else None))
        return numerator.whole(self._estimate(self.totals[-1])), depth

    def _terms(self, node: Node) -> Terms:
        axis, x = summed_axis(node, self._lengths), node.args[0]
        assert axis is not None
        if node.kind == "reduce":
            others = [other + (other < axis) for other in node.static[1] if other != axis]
            rows = ops.floats(self._rows(x, axis))
            return Terms(self._matrix(ops.reduce(np.add, rows, others) if others else rows))
        y = node.args[1]
        symmetric = x.ndim == y.ndim == 2 and _are_one_matrix(_unscaled(x, 1), _unscaled(y, 0))
        left, right = self._matrix(self._rows(x, axis)), self._matrix(self._rows(y, 0))
        return Terms(left, right, symmetric, elementwise.chain if node.static else np.multiply)

    def _rows(self, x: Node, axis: int) -> Node:
        """`x` with all the rows along its first axis, and zeros in those that a mask left out."""
        if (chosen := self._masks.get(x.shape[axis])) is None:
            return ops.move(x, axis, 0)
        mask = ops.reshape(chosen.args[0], (self._n, *[1] * (x.ndim - 1)))
        return ops.where(mask, ops.floats(unmasked(x, axis, chosen)), ZERO)

    def _matrix(self, rows: Node) -> Node:
        return ops.floats(ops.reshape(rows, (self._n, rows.size // self._n)))
