"""Forward-mode differentiation, from nodes to nodes.

A tangent has the shape of its node followed by `batch`, which is () for one direction and (K,) for K
at once. It may be any node that broadcasts to that shape. None is a tangent of zero.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from esteq._types import Shape
from esteq.compiler.differentiate.rules import slope
from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import ONE, ZERO, Node, Unrecordable, ancestors, current
from esteq.compiler.graph.primitives import LINEAR, REARRANGING

Tangents = Sequence[Node | None]

_UNIT_SLOPE = (np.add, np.subtract, np.positive, elementwise.as_float, elementwise.as_dense)


def lift(x: Node, batch: Shape) -> Node:
    """`x`, made to broadcast against values with a batch axis."""
    return ops.reshape(ops.dense(x), (*x.shape, 1)) if batch and x.shape else x


def _times(factor: Node, tangent: Node, batch: Shape) -> Node:
    """The product, with any sign outermost. There it may cancel, or be changed once in a sum over rows."""
    is_negative = False
    if factor.function is np.negative:
        factor, is_negative = factor.args[0], True
    if tangent.function is np.negative and (tangent.shape or tangent.args[0] is ONE):
        tangent, is_negative = tangent.args[0], not is_negative
    factor = lift(ops.floats(ops.dense(factor)), batch)
    product = factor if tangent is ONE else ops.each(elementwise.chain, factor, tangent)
    return ops.negative(product) if is_negative else product


def _slope(node: Node, place: int) -> Node | None:
    tape = current.get()
    assert tape is not None
    if (node, place) not in tape.slopes:
        tape.slopes[node, place] = slope(node, place)
    return tape.slopes[node, place]


def _each(node: Node, tangents: Tangents, batch: Shape) -> Node | None:
    function, args = node.function, node.args
    if function is np.where:
        _, yes, no = tangents
        return ops.where(lift(args[0], batch), yes or ZERO, no or ZERO) if yes or no else None
    terms = []
    for place, tangent in enumerate(tangents):
        if tangent is None:
            continue
        if function in ops.PRODUCTS:
            terms.append(_times(args[1 - place], tangent, batch))
        elif function is np.negative or (function is np.subtract and place):
            terms.append(ops.negative(tangent))
        elif function in _UNIT_SLOPE:
            terms.append(tangent)
        elif getattr(function, "func", None) is np.nan_to_num:
            terms.append(ops.where(lift(ops.each(np.isfinite, args[0]), batch), tangent, ZERO))
        elif (factor := _slope(node, place)) is not None:
            terms.append(_times(factor, tangent, batch))
    return ops.total(terms) if terms else None


def spread(tangent: Node | None, like: Node, batch: Shape) -> Node:
    """A tangent at its full shape."""
    return ops.broadcast(tangent or ZERO, like.shape + batch)


def linear(node: Node, operands: Sequence[Node], batch: Shape) -> Node:
    """Apply a rearrangement or a sum to operands that have a batch axis."""
    static = (*node.static, *range(node.ndim, node.ndim + len(batch))) if node.kind == "transpose" else ...
    return ops.rebuilt(node, operands, node.shape + batch, static)


def _linear(node: Node, tangents: Tangents, batch: Shape) -> Node | None:
    if node.kind == "concatenate":
        return linear(node, [spread(*pair, batch) for pair in zip(tangents, node.args, strict=True)], batch)
    tangent = tangents[0]
    if tangent is None or node.kind == "broadcast" or (node.kind in REARRANGING and not tangent.shape):
        return tangent
    return linear(node, [spread(tangent, node.args[0], batch), *node.args[1:]], batch)


def dot_left(a: Node, b: Node, batch: Shape) -> Node:
    """`a @ b`, where `a` has the batch axis."""
    if not batch:
        return ops.dot(a, b, in_chain=True)
    product = ops.dot(ops.move(a, -1, -2), b, in_chain=True)
    return product if b.ndim == 1 else ops.move(product, -1, -2)


def dot_right(a: Node, b: Node, batch: Shape) -> Node:
    """`a @ b`, where `b` has the batch axis."""
    if b.ndim <= 2:
        return ops.dot(a, b, in_chain=True)
    flat = ops.dot(a, ops.reshape(b, (b.shape[0], b.size // b.shape[0])), in_chain=True)
    return ops.reshape(flat, a.shape[:-1] + b.shape[1:])


def _dot(node: Node, tangents: Tangents, batch: Shape) -> Node:
    (a, b), (da, db) = node.args, tangents
    terms = [dot_left(spread(da, a, batch), b, batch)] if da else []
    return ops.total(terms + ([dot_right(a, spread(db, b, batch), batch)] if db else []))


def _reduce(node: Node, tangents: Tangents, batch: Shape) -> Node | None:
    (ufunc, axes), x = node.static, node.args[0]
    if ufunc is np.add:
        return _linear(node, tangents, batch)
    if ufunc not in (np.maximum, np.minimum):
        raise Unrecordable(f"there is no derivative rule for {ufunc.__name__}.reduce")
    kept = ops.reshape(node, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))
    chosen = ops.floats(ops.each(np.equal, x, kept))
    share = ops.each(np.divide, chosen, ops.reshape(ops.reduce(np.add, chosen, axes), kept.shape))
    return ops.reduce(np.add, _times(share, spread(tangents[0], x, batch), batch), axes)


def _solve(node: Node, tangents: Tangents, batch: Shape) -> Node:
    (a, b), (da, db) = node.args, tangents
    change = spread(db, b, batch)
    if da is not None:
        da = ops.reshape(spread(da, a, batch), (*a.shape, 1, *batch))
        x = ops.reshape(node, (*node.shape[:-2], 1, *node.shape[-2:]))
        change = ops.each(np.subtract, change, ops.reduce(np.add, _times(x, da, batch), [a.ndim - 1]))
    wide = ops.reshape(change, (*b.shape[:-1], change.size // (b.size // b.shape[-1])))
    return ops.reshape(ops.solve(a, wide), change.shape)


def _logdet(node: Node, tangents: Tangents, batch: Shape) -> Node | None:
    if not node.static:  # the sign
        return None
    a = node.args[0]
    inverse = ops.solve(ops.move(a, -1, -2), ops.identity(a.shape[-1]))
    return ops.reduce(np.add, _times(inverse, spread(tangents[0], a, batch), batch), [a.ndim - 2, a.ndim - 1])


_RULES: dict[str, Callable[[Node, Tangents, Shape], Node | None]] = {
    **dict.fromkeys(LINEAR, _linear),
    **dict.fromkeys(["variable", "source"], lambda node, tangents, batch: tangents[0]),
    "discrete": lambda node, tangents, batch: None,
    "each": _each,
    "dot": _dot,
    "reduce": _reduce,
    "solve": _solve,
    "logdet": _logdet,
}


def propagate(
    order: Sequence[Node], seeds: Mapping[Node, Node | None], batch: Shape
) -> dict[Node, Node | None]:
    """The tangents of the nodes in `order` that the `seeds` reach. A seed of None holds its node fixed."""
    tangents = {node: tangent for node, tangent in seeds.items() if tangent is not None}
    reached = tangents.keys()
    for node in order:
        if reached.isdisjoint(node.args) or not node.moves or node in seeds:
            continue
        if node.kind not in _RULES:
            raise Unrecordable(f"there is no derivative rule for {node.kind}")
        if tangent := _RULES[node.kind](node, [*map(tangents.get, node.args)], batch):
            tangents[node] = tangent
    return tangents  # type: ignore[return-value]


def jvp(output: Node, seeds: Mapping[Node, Node | None], batch: Shape = ()) -> Node | None:
    """The Jacobian-vector product: the tangent of `output`, from those of `seeds`."""
    order = ancestors([output], lambda node: not node.moves or node in seeds)
    return propagate(order, seeds, batch).get(output)


def jacobian(output: Node, variable: Node) -> Node:
    """The derivative of `output` in the vector `variable`, along a new last axis."""
    tangent = jvp(output, {variable: ops.identity(variable.size)}, variable.shape)
    return spread(tangent, output, variable.shape)
