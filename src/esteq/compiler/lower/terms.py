"""Find the matrix products in a ψ that is written term by term, so that its cost grows as p and not as p²."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import ONE, ROWS, Node

FEWEST = 3  # terms, for a matrix to be worth building
Moves = Callable[[Node], bool]


class Term(NamedTuple):
    """±coefficient × column, where the coefficient is one number that moves, and the column does not move."""

    negative: bool
    coefficient: Node
    column: Node


def is_sum(node: Node) -> bool:
    return node.function in ops.SUMS


def _factors(node: Node) -> list[tuple[Node, ...]]:
    """Both orders of the factors of a product."""
    product = node.function in (np.multiply, elementwise.chain)
    return [node.args, node.args[::-1]] if product else []


def linear_terms(total: Node, moves: Moves) -> list[Term] | None:
    """The terms that move in a vector such as `y - b0 - b1 * x1 - b2 * x2`, if it is of that form."""
    terms: list[Term] = []
    waiting, seen = [(False, total)], set()
    while waiting:
        negative, node = waiting.pop()
        if not moves(node):
            continue
        if not node.shape:
            terms.append(Term(negative, node, ONE))
        elif node.shape != total.shape or node in seen:  # sums of repeated sums can be exponentially long
            return None
        elif is_sum(node):
            seen.add(node)
            waiting += [(negative, arg) for arg in node.args[:-1]]
            waiting.append((negative != (node.static is not np.add), node.args[-1]))
        elif found := [(b, x) for b, x in _factors(node) if not b.shape and not moves(x)]:
            terms.append(Term(negative, *found[0]))
        else:
            return None
    return terms[::-1]


def design(columns: list[Node]) -> Node:
    """The columns of a block, side by side."""
    full = (ops.broadcast(ops.floats(x), (ROWS,)) if not x.shape else ops.floats(x) for x in columns)
    return ops.concatenate([ops.reshape(column, (ROWS, 1)) for column in full], 1)


def _split(part: Node, moves: Moves) -> tuple[Node, Node]:
    """An equation in a block as a factor that moves, and a column that does not."""
    inner = part.args[0] if part.kind == "reshape" else part
    if part.size == ROWS:
        for factor, column in _factors(inner):
            if factor.size == column.size == ROWS and not moves(column):
                return factor, column
    return inner, ONE


def joined(parts: tuple[Node, ...], moves: Moves) -> Iterator[Node]:
    """Equations side by side, with each run such as `r, r * x1, r * x2` made one product."""
    pairs = [(part, *_split(part, moves)) for part in parts]
    for factor, group in itertools.groupby(pairs, key=lambda pair: pair[1]):
        run = list(group)
        if len(run) >= FEWEST and factor.size == ROWS:
            yield ops.each(
                np.multiply, design([column for *_, column in run]), ops.reshape(factor, (ROWS, 1))
            )
        else:
            yield from (part for part, *_ in run)
