"""Read a record's scores and Jacobian in the pieces that ψ made them of.

To join `X * r[:, None]` and `r` into one matrix, or even to form that product, costs more than all the sums
by level. So the pieces stay apart, and a product stays a matrix and a weight for each row.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.graph import ops
from esteq.compiler.graph.nodes import ROWS, Node
from esteq.compiler.lower.program import Program
from esteq.compiler.plans.plan import Plan
from esteq.linalg.cross_table import Weight


def times(first: Any, second: Any) -> Any:
    """The product of two weights, either of which may be None for one."""
    if second is None or (isinstance(second, float) and second == 1):
        return first
    return second if isinstance(first, float) and first == 1 else first * second


def identity(weight: Weight) -> Any:
    """A key that is the same for equal numbers, and for one array."""
    return repr(weight) if isinstance(weight, float) else id(weight)


def is_zero(weight: Weight) -> bool:
    return isinstance(weight, float) and weight == 0


class Scaled:
    """A matrix whose rows are multiplied by a weight."""

    def __init__(self, matrix: Array, weight: Weight = 1.0) -> None:
        self.matrix, self.weight = matrix, weight

    @cached_property
    def dense(self) -> Array:
        if isinstance(self.weight, float):
            return self.matrix if self.weight == 1 else self.matrix * self.weight
        return self.matrix * self.weight[:, None]

    def _column(self, counts: Array | None) -> Array:
        weight = times(self.weight, counts)
        return np.full(len(self.matrix), weight) if isinstance(weight, float) else weight

    def total(self, counts: Array | None) -> Array:
        return self._column(counts).dot(self.matrix)

    def squares(self, counts: Array | None) -> Array:
        return np.square(self._column(counts)).dot(np.square(self.matrix))

    def cross(self, other: Scaled, counts: Array | None) -> Array:
        """The weighted sum of the outer products of the rows."""
        weight = times(times(self.weight, other.weight), counts)
        if isinstance(weight, float):
            return weight * self.matrix.T.dot(other.matrix)
        return (self.matrix * weight[:, None]).T.dot(other.matrix)


def _pieces(node: Node) -> Iterator[Node]:
    """The arrays that are joined side by side to make a node."""
    while node.kind == "reshape" and node.shape[0] == 1:
        node = node.args[0]
    if node.kind == "concatenate" and node.ndim == 2 and node.shape[0] == ROWS:
        for part in node.args:
            yield from _pieces(part)
    elif node.size:
        yield _column(node)


def _column(node: Node) -> Node:
    return node.args[0] if node.kind == "reshape" and node.args[0].shape == (ROWS,) else node


def _factored(node: Node) -> tuple[float, list[Node]]:
    """A piece as a sign, and a matrix followed by the numbers or columns that multiply its rows."""
    if node.kind == "each" and node.size > ROWS:
        if node.static is np.negative:
            sign, nodes = _factored(node.args[0])
            return -sign, nodes
        for matrix, weight in (node.args, node.args[::-1]) if node.static in ops.PRODUCTS else ():
            if matrix.shape == node.shape and weight.shape in ((), (ROWS, 1)) and not matrix.sparse:
                sign, nodes = _factored(matrix)
                return sign, [*nodes, _column(weight)]
    return 1.0, [node]


class Reader:
    """Computes the pieces of some of a record's matrices, in order."""

    def __init__(self, pieces: list[Node], places: Mapping[Node, int]) -> None:
        factored = [_factored(node) for node in pieces]
        distinct = {node: None for _, nodes in factored for node in nodes}
        slots = {node: slot for slot, node in enumerate(distinct)}
        self._program = Program(list(distinct), inputs=places)
        self._recipes = [(sign, [slots[node] for node in nodes]) for sign, nodes in factored]

    @staticmethod
    def pair(plan: Plan) -> tuple[Reader, Reader] | None:
        """For the scores, and for those followed by each term of the Jacobian; None unless all are plain."""
        if Reader not in plan._facts:
            outputs = *plan.analysis.outputs("scores"), *plan.analysis.outputs("factors")
            scores, every = [*_pieces(outputs[0])], [piece for node in outputs for piece in _pieces(node)]
            plain = all(x.shape[0] == ROWS and x.ndim <= 2 and not x.sparse for x in every)
            plan._facts[Reader] = (
                (Reader(scores, plan._places), Reader(every, plan._places)) if plain else None
            )
        return plan._facts[Reader]

    def at(self, plan: Plan, theta: Array) -> Any:
        """The function from rows to pieces. It gives None where one is not finite, since that may be masked."""
        run = self._program.given(plan._nodes).at(theta)

        def pieces(rows: Any) -> list[Scaled] | None:
            arrays = [np.asarray(x, float) for x in run(rows, None)]
            if not all(map(_is_finite, arrays)):
                return None
            weights = [
                as_weight(x.reshape(-1)) if x.ndim != 1 and x.shape[1:] in ((), (1,)) else x for x in arrays
            ]
            found = []
            for weight, (matrix, *others) in self._recipes:
                for slot in others:
                    weight = times(weight, weights[slot])
                found.append(Scaled(arrays[matrix], weight))
            return found

        return pieces


def _is_finite(values: Array) -> bool:
    numbers = values[:1] if values.ndim and not values.strides[0] else values
    numbers = numbers if numbers.ndim < 2 else numbers.ravel("K")
    return bool(np.isfinite(np.vdot(numbers, numbers)))


def as_weight(column: Array) -> Weight:
    """A number for a column that is constant."""
    if not column.strides[0] or (column[0] == column[-1] and (column == column[0]).all()):
        return float(column[0])
    return column


def split(pieces: Iterator[Scaled], wanted: list[int], own: list[int]) -> tuple[Scaled, list[Array]]:
    """From the next pieces of a matrix: its `wanted` columns together, and its `own` ones as vectors."""
    columns: list[Any] = []
    whole = None
    while len(columns) < len(wanted) + len(own):
        piece = next(pieces)
        if piece.matrix.ndim == 1:
            columns.append(piece.matrix)
        elif wanted == list(range(len(columns), len(columns) + piece.matrix.shape[1])):
            whole, columns = piece, columns + [None] * len(wanted)
        else:
            columns += list(piece.dense.T)
    return whole or Scaled(np.column_stack([columns[i] for i in wanted])), [columns[i] for i in own]


def distinct(columns: list[Any], noise: float) -> list[Weight]:
    """Numbers for the columns that are constant, and one array for those that are equal within the noise."""
    found: list[Weight] = []
    for column in columns:
        column = column if isinstance(column, float) else as_weight(column)
        found.append(next((x for x in found if _are_equal(x, column, noise)), column))
    return found


def _are_equal(first: Weight, second: Weight, noise: float) -> bool:
    if first is second or isinstance(first, float) or isinstance(second, float):
        return first is second
    allowed = noise * abs(first).max() if noise else 0
    return all((abs(first[:stop] - second[:stop]) <= allowed).all() for stop in (16, None))
