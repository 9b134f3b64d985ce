"""A record's scores and Jacobian, read in the pieces that ψ made them of.

To join `X * r[:, None]` and `r` into one matrix, or even to form that product, costs more than all the sums
by level. So the pieces stay apart, and a product stays a matrix and a weight for each row.

A *weight* is a column, or a float if it is the same in every row. Equal columns are made one object, so that
what is computed from them is computed once.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from esteq._once import once
from esteq._types import Array
from esteq.compiler.graph import ops
from esteq.compiler.graph.nodes import ROWS, Node
from esteq.compiler.lower.analysis import Analysis
from esteq.compiler.passes import Selection
from esteq.compiler.plans.plan import Plan
from esteq.linalg.cross_table import Weight
from esteq.linalg.tolerances import ROUNDING


def times(first: Any, second: Any) -> Any:
    """The product of two weights. The second may be None for one."""
    if second is None or (isinstance(second, float) and second == 1):
        return first
    return second if isinstance(first, float) and first == 1 else first * second


def identity(weight: Weight) -> Any:
    """A key that is the same for equal numbers, and for one array."""
    return repr(weight) if isinstance(weight, float) else id(weight)


def is_zero(weight: Weight) -> bool:
    return isinstance(weight, float) and weight == 0


def as_weight(column: Weight) -> Weight:
    """A number for a column that is constant."""
    if isinstance(column, float):
        return column
    is_constant = not column.strides[0] or (column[0] == column[-1] and (column == column[0]).all())
    return float(column[0]) if is_constant else column


def distinct(weights: Iterable[Weight], noise: float) -> list[Weight]:
    """The weights, with one object for those that are equal within this relative error, or within rounding."""

    def are_equal(first: Weight, second: Weight) -> bool:
        if first is second or isinstance(first, float) or isinstance(second, float):
            return first is second
        gap = first - second
        return bool(gap.dot(gap) <= max(ROUNDING, noise) ** 2 * first.dot(first) < np.inf)

    found: list[Weight] = []
    for weight in map(as_weight, weights):
        found.append(next((known for known in found if are_equal(known, weight)), weight))
    return found


class Scaled:
    """A matrix whose rows are multiplied by a weight. Its sums take `counts` as further weights."""

    def __init__(self, matrix: Array, weight: Weight = 1.0) -> None:
        self.matrix, self.weight = matrix, weight

    @once
    def dense(self) -> Array:
        weight = self.weight
        return times(self.matrix, weight if isinstance(weight, float) else weight[:, None])

    @once
    def by_rows(self) -> Array:
        """The matrix with each row contiguous, as a sparse product needs it."""
        return np.ascontiguousarray(self.matrix)

    def _column(self, counts: Array | None) -> Array:
        weight = times(self.weight, counts)
        return np.full(len(self.matrix), weight) if isinstance(weight, float) else weight

    def total(self, counts: Array | None) -> Array:
        return self._column(counts) @ self.matrix

    def squares(self, counts: Array | None) -> Array:
        return np.square(self._column(counts)) @ np.square(self.matrix)

    def cross(self, other: Scaled, counts: Array | None) -> Array:
        """The sum of the outer products of the rows."""
        weight = times(times(self.weight, other.weight), counts)
        if isinstance(weight, float):
            return weight * (self.matrix.T @ other.matrix)
        return (self.matrix * weight[:, None]).T @ other.matrix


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
    if whole is None:
        whole = Scaled(np.column_stack([np.empty((len(piece.matrix), 0)), *(columns[i] for i in wanted)]))
    return whole, [columns[i] for i in own]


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
    """`r` for `r[:, None]`."""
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


def _is_finite(values: Array) -> bool:
    is_broadcast = values.ndim and not values.strides[0]
    numbers = (values[:1] if is_broadcast else values).ravel("K")
    return bool(np.isfinite(numbers.dot(numbers)))


Recipes = list[tuple[float, list[int]]]  # for each piece, what `_factored` gives, by place among the outputs


def _outputs(matrices: Sequence[Node]) -> tuple[list[Node], Recipes] | None:
    """What a program must compute for the pieces of these matrices; None unless all are plain."""
    pieces = [piece for node in matrices for piece in _pieces(node)]
    if any(piece.shape[0] != ROWS or piece.ndim > 2 or piece.sparse for piece in pieces):
        return None
    factored = [_factored(piece) for piece in pieces]
    outputs = list(dict.fromkeys(node for _, nodes in factored for node in nodes))
    return outputs, [(sign, [*map(outputs.index, nodes)]) for sign, nodes in factored]


def _of_scores(analysis: Analysis) -> tuple[list[Node], Recipes] | None:
    return _outputs(analysis.outputs("scores"))


def _of_terms(analysis: Analysis) -> tuple[list[Node], Recipes] | None:
    return _outputs([*analysis.outputs("scores"), *analysis.outputs("factors")])


def read_pieces(plan: Plan, theta: Array, rows: Selection, terms: bool) -> list[Scaled] | None:
    """The pieces of some rows' scores, followed on request by those of the Jacobian's terms.

    None if they are not plain, or if one is not finite, since the whole record may mask that.
    """
    if (found := plan.custom(_of_terms if terms else _of_scores)) is None:
        return None
    program, recipes = found
    arrays = [np.asarray(x, float) for x in program.at(theta)(rows, None)]
    if not all(map(_is_finite, arrays)):
        return None
    pieces = []
    for weight, (matrix, *others) in recipes:
        for column in (arrays[place] for place in others):
            weight = times(weight, column if column.ndim == 1 else as_weight(column.reshape(-1)))
        pieces.append(Scaled(arrays[matrix], weight))
    return pieces
