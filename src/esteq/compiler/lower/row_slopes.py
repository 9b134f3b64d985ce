"""The derivatives of single rows: a likelihood's gradient, and the Jacobians of ψ in low rank.

Both follow the chain rule through the sources ηₖ = Zₖβ, so that a row's derivative is Σₖ outer(∂ψ/∂ηₖ, Zₖ).
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.differentiate import forward
from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import ONE, ROWS, Node, ancestors
from esteq.compiler.lower.affine import affine_in_sources
from esteq.compiler.lower.logarithms import without_logs_of_exponentials
from esteq.compiler.lower.lowering import LinearPredictor, Lowering, as_matrix, flat, raised, reached


class LowRank(NamedTuple):
    """Part of the rows' Jacobians, in the layout of `Factors`, with a leading axis for its rank."""

    left: Node
    right: Node
    predictors: Node


def row_gradients(values: Node, variable: Node, sign: int) -> Node:
    """`sign` times the derivative of each entry of the vector `values`: (n, p)."""
    rows, values = Lowering(values.size, variable), without_logs_of_exponentials(values)
    lowered = rows.lower(values if sign > 0 else ops.negative(values), 0)
    return raised(_gradient(rows, lowered), values.size)


def _gradient(rows: Lowering, x: Node) -> Node:
    """The derivative of one number in each row: (rows, p)."""
    terms, order = [], reached([x])
    for source in rows.sources.values():
        if slope := forward.propagate(order, source.seeds, source.batch).get(x):
            slope = as_matrix(forward.spread(slope, x, source.batch))
            terms.append((rows.target(source), _outer(source.design, slope)))
    return _gathered(terms, rows.size)


def _outer(design: Node | None, slope: Node) -> Node:
    """Each row's products of a column of the design and one of the slopes."""
    if design is None:
        return slope
    if slope.size == ROWS:
        return ops.each(elementwise.chain, design, slope)
    slope = ops.reshape(slope, (ROWS, 1, slope.shape[1]))
    return as_matrix(ops.each(elementwise.chain, forward.lift(design, (1,)), slope))


def _gathered(terms: list[tuple[Array | Node, Node]], p: int) -> Node:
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
            selection = ops.take(ops.identity(p), np.array(key), 0)
            products.append(ops.dot(ops.total(by_place[key]), selection, True))
    if parts or not products:
        first, others = min(places, default=0), sorted(set(range(p)).difference(places))
        places = [*others[:first], *places, *others[first:]]
        before, after = (ops.zeros((ROWS, count)) for count in (first, len(others) - first))
        wide = ops.concatenate([before, *parts, after], 1)
        products.append(wide if places == sorted(places) else ops.take(wide, np.argsort(places), 1))
    return ops.total(products)


def factors(rows: Lowering, scores: Node) -> list[LowRank]:
    """Each row's Jacobian in low rank, through the fewest linear predictors."""
    affine = affine_in_sources(reached([scores]), rows)

    def is_predictor(node: Node) -> bool:
        summed = node.function in (np.add, np.subtract)
        return node in affine and node.size == ROWS and (summed or node in rows.sources)

    held = dict.fromkeys(node for node in ancestors([scores], is_predictor) if is_predictor(node))
    terms, order = [], reached([scores], held)
    for node in held:
        if slope := forward.propagate(order, held | {node: ONE}, ()).get(scores):
            parts = forward.spread(slope, scores, ()), _gradient(rows, node), flat(node)
            terms.append(LowRank(*(ops.reshape(part, (1, *part.shape)) for part in parts)))
    for source in rows.sources.values():
        if slope := forward.propagate(order, source.seeds | held, source.batch).get(scores):
            terms.append(_term(source, forward.spread(slope, scores, source.batch), rows.variable))
    return terms or [
        LowRank(*(ops.zeros((1, *shape)) for shape in (scores.shape, (ROWS, rows.size), (ROWS,))))
    ]


def _term(source: LinearPredictor, slope: Node, variable: Node) -> LowRank:
    """The term of a source that is in no predictor, with a rank for each of its directions."""
    rank, design, p = math.prod(source.batch), source.design, variable.size
    slopes = forward.jacobian(source.coefficient, variable)
    if design is None:
        right = ops.broadcast(ops.reshape(slopes, (rank, p)), (ROWS, rank, p))
        values = ops.broadcast(ops.reshape(source.coefficient, (rank,)), (ROWS, rank))
    else:
        right = forward.dot_right(design, ops.reshape(slopes, (design.shape[1], rank, p)), (p,))
        values = ops.dot(design, ops.reshape(source.coefficient, (design.shape[1], rank)))
    left = ops.reshape(slope, (*slope.shape[:2], rank))
    return LowRank(ops.move(left, 2, 0), ops.move(right, 1, 0), ops.move(values, 1, 0))
