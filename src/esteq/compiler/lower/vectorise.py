"""Rewrite a block's computation so that each NumPy call serves many copies of the parameters and the weights.

Every value that depends on either gains a last axis, with an entry for each copy, or one entry that all share.
The data stay as they are. So Xβ becomes one matrix product for all the copies, and so does Xᵀdiag(s)X: it is
the products of pairs of columns, transposed, times the copies' slopes s.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from esteq._types import Array, Shape
from esteq.compiler.graph.nodes import BLOCK, FLOAT, ROWS, Node, Unrecordable, ancestors
from esteq.compiler.graph.primitives import elementwise_kernel
from esteq.compiler.graph.products import Kernel
from esteq.compiler.lower.program import WEIGHTS


def vectorised(outputs: Sequence[Node], beta: Node) -> list[Node]:
    """`outputs`, each with the axis of copies. Raises `Unrecordable` if an operation has no rule for it."""
    copies = _Copies(beta)
    for node in ancestors(outputs):
        if any(arg in copies.twins for arg in node.args):
            if node.kind not in _RULES or any(part.sparse for part in (node, *node.args)):
                raise Unrecordable(f"{node.kind} cannot serve several copies at once")
            copies.twins[node] = _RULES[node.kind](copies, node)
    return [copies.lifted(node) for node in outputs]


def _call(like: Node, function: Kernel, *args: Node) -> Node:
    return Node("call", args, function, like.shape, like.dtype)


class _Copies:
    """The nodes that have been rewritten. Their `shape` still leaves out the axis of copies."""

    def __init__(self, beta: Node) -> None:
        self.twins = {beta: beta, WEIGHTS: WEIGHTS}
        self._pairs: dict[tuple[Node, ...], Node] = {}

    def lifted(self, node: Node) -> Node:
        """A node with the last axis, which has one entry if the node is the same for all the copies."""
        return self.twins.get(node) or _call(node, lambda x: np.asarray(x)[..., None], node)

    def call(self, node: Node, function: Kernel) -> Node:
        return _call(node, function, *map(self.lifted, node.args))

    def pairs(self, left: Node, right: Node) -> Node:
        """Each row's products of a column of `left` and one of `right`; each pair once, if they are the same."""
        if (left, right) not in self._pairs:
            first, second = _pairs_of(left, right)
            self._pairs[left, right] = Node(
                "call", (left, right), lambda a, b: (a.T[first] * b.T[second]).T, (ROWS, len(first)), FLOAT
            )
        return self._pairs[left, right]


def _pairs_of(left: Node, right: Node) -> tuple[Array, ...]:
    grid = np.ones((left.shape[1], right.shape[1]))
    return np.nonzero(np.triu(grid) if left is right else grid)


def _free(shape: Shape, rows: int = -1) -> Shape:
    return tuple(rows if size == ROWS else size for size in shape)


def _unchanged(copies: _Copies, node: Node) -> Node:
    """An operation on the leading axes of its first argument."""
    if any(arg in copies.twins for arg in node.args[1:]):
        raise Unrecordable("the copies pick different positions")
    return _call(node, node.runner(), copies.twins[node.args[0]], *node.args[1:])


def _each(copies: _Copies, node: Node) -> Node:
    operands = (copies.lifted(x) if x.shape else copies.twins.get(x, x) for x in node.args)
    return _call(node, elementwise_kernel(node.function, ()), *operands)


def _reshape(copies: _Copies, node: Node) -> Node:
    shape = _free(node.shape)
    return copies.call(node, lambda x: x.reshape(*shape, x.shape[-1]))


def _broadcast(copies: _Copies, node: Node) -> Node:
    def broadcast(x: Array, weights: Any = ()) -> Array:
        return np.broadcast_to(x, (*_free(node.shape, len(weights)), x.shape[-1]))

    twin = copies.twins[node.args[0]]
    if node.deps & BLOCK:  # the weights tell how many rows there are
        return _call(node, broadcast, twin, WEIGHTS)
    return _call(node, broadcast, twin)


def _concatenate(axis: int, *parts: Array) -> Array:
    count = max(part.shape[-1] for part in parts)
    full = [x if x.shape[-1] == count else np.broadcast_to(x, (*x.shape[:-1], count)) for x in parts]
    return np.concatenate(full, axis)


def _place(node: Node, *pieces: Array) -> Array:
    placed = np.zeros((*node.shape, max(piece.shape[-1] for piece in pieces)))
    for (columns, _), piece in zip(node.static, pieces, strict=True):
        placed[..., columns, :] += piece
    return placed


def _on_stacks(copies: _Copies, node: Node) -> Node:
    """Linear algebra, which takes a stack of matrices along the leading axes."""
    run = node.runner()
    return copies.call(node, lambda *args: np.moveaxis(run(*(np.moveaxis(x, -1, 0) for x in args)), 0, -1))


def _times(shared: Array, x: Array) -> Array:
    """The sum over the last axis of `shared` and the first of `x`."""
    return shared.dot(x.reshape(len(x), -1)).reshape(*shared.shape[:-1], *x.shape[1:])


def _dot(copies: _Copies, node: Node) -> Node:
    a, b = node.args
    if a not in copies.twins:
        return _call(node, _times, a, copies.twins[b])
    if b not in copies.twins:
        return _call(node, lambda a, b: b.T @ a, copies.twins[a], b)
    return copies.call(node, partial(np.einsum, "...kc,kc->...c" if b.ndim == 1 else "...kc,kmc->...mc"))


def _sum_over_rows(copies: _Copies, slope: Node, matrices: Sequence[Node]) -> Node:
    """Σᵢ leftᵢ ⊗ designᵢ ⊗ slopeᵢ, for up to two matrices. The caller gives the result its shape."""
    values = copies.lifted(slope)
    if not matrices:
        return _call(slope, lambda x: _times(np.ones(len(x)), x), values)
    if any(matrix in copies.twins for matrix in matrices):
        formula = "ilc,imc->lmc" if len(matrices) == 1 else "ilc,idc,imc->ldmc"

        def by_copy(x: Array, *factors: Array) -> Array:
            return np.einsum(formula, *factors, x.reshape(len(x), -1, x.shape[-1]))

        return _call(slope, by_copy, values, *map(copies.lifted, matrices))
    if len(matrices) == 1:
        return _call(slope, lambda matrix, x: _times(matrix.T, x), matrices[0], values)
    left, design = matrices
    summed = _call(slope, lambda pairs, x: _times(pairs.T, x), copies.pairs(left, design), values)
    if left is not design:
        return summed
    first, second = _pairs_of(left, design)
    places = np.empty((left.shape[1],) * 2, int)
    places[first, second] = places[second, first] = np.arange(len(first))
    return _call(slope, itemgetter(places), summed)


def _contract(copies: _Copies, node: Node) -> Node:
    summed = _sum_over_rows(copies, node.args[0], node.args[1:])
    return _call(node, lambda x: x.reshape(*node.shape, -1), summed)


def _gram(copies: _Copies, node: Node) -> Node:
    (slope, *matrices), (_, _, columns, directions) = node.args, node.static
    if not slope.shape:
        raise Unrecordable("a sum has no weights")

    def arranged(x: Array) -> Array:
        x = x.reshape(node.shape[0], -1, columns, directions, x.shape[-1])
        return x.swapaxes(1, 2).reshape(*node.shape, -1)

    return _call(node, arranged, _sum_over_rows(copies, slope, matrices))


_RULES: dict[str, Callable[[_Copies, Node], Node]] = {
    **dict.fromkeys(["variable", "source"], lambda copies, node: copies.twins[node.args[0]]),
    **dict.fromkeys(["slice", "take", "reduce", "cumsum"], _unchanged),
    **dict.fromkeys(["solve", "logdet"], _on_stacks),
    "each": _each,
    "reshape": _reshape,
    "transpose": lambda copies, node: copies.call(node, lambda x: x.transpose(*node.static, -1)),
    "broadcast": _broadcast,
    "concatenate": lambda copies, node: copies.call(node, partial(_concatenate, node.static)),
    "place": lambda copies, node: copies.call(node, partial(_place, node)),
    "dot": _dot,
    "contract": _contract,
    "gram": _gram,
}
