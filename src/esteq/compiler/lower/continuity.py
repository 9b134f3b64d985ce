"""Prove from a record that ψ is continuous in the parameters.

A discrete result, such as a comparison or a sign, may be a jump. It is none if a later operation cancels
it, as in `where(r > 0, a, b) * r`. That is an identity among a few elementwise operations, so it is tested
as identities are (Schwartz 1980): on random numbers in place of their inputs, on both sides of the switch.
The data play no part, so the answer holds for every row and every value of the parameters.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.differentiate.rules import is_step
from esteq.compiler.graph import elementwise
from esteq.compiler.graph.nodes import BETA, BLOCK, FLOAT, ROWS, ZERO, Node, ancestors
from esteq.compiler.graph.ops import ORDERINGS, equals, is_number
from esteq.compiler.lower.poles import bounds

_JUMPING = (np.remainder, np.fmod, np.copysign, np.arctan2)  # besides the steps
_ABSOLUTE = (np.absolute, np.fabs)
_LENGTHS = (*_ABSOLUTE, np.square, np.hypot)
_PIECEWISE = ("absolute", "fabs", "maximum", "minimum", "fmax", "fmin", "sign", "heaviside", "hypot", "huber")
_ALGEBRAIC = (np.add, np.subtract, np.multiply, np.divide, np.negative, np.square, elementwise.as_float)
_DOMAINS = {  # the argument that is restricted, and its limits
    **dict.fromkeys(["sqrt", "log", "log2", "log10", "power"], (0, 0, np.inf)),
    **dict.fromkeys(["arcsin", "arccos", "arctanh"], (0, -1, 1)),
    **dict.fromkeys(["logit", "ndtri"], (0, 0, 1)),
    "log1p": (0, -1, np.inf),
    "xlogy": (1, 0, np.inf),
}
_INVERSES: dict[Any, Any] = {  # for each argument, its value given the result and the other argument
    np.positive: (np.positive,),
    np.negative: (np.negative,),
    np.add: (np.subtract, np.subtract),
    np.subtract: (np.add, lambda result, first: first - result),
    np.multiply: (np.divide, np.divide),
    np.divide: (np.multiply, lambda result, first: first / result),
}

_DRAWS = 256  # they span both signs and many sizes, to reach each piece of a piecewise function
_SPAN = 7  # of the logarithms of their sizes, on either side of zero
_LARGE = 10  # a number beyond this is not passed by enough of them
_MOST_SWITCHES = 32  # each costs a walk over the record; a ψ with more is left to be measured
_OFFSETS = np.array([[-1e-7], [1e-7], [-1e-10], [1e-10]])  # from the switch: a wide pair and a narrow one
_SHRINKS = 0.1  # the narrow gap over the wide one: 1 at a jump, and at most 0.001 at a kink
_ROUNDING = 1e-13  # relative, in a value that took a few dozen operations


def switches(nodes: list[Node], *, by_row: bool = False) -> Iterator[Node]:
    """The operations whose result can jump as the parameters move. With `by_row`, any value may hold rows."""
    moving = [node for node in nodes if node.deps & BETA]
    yield from filter(_is_discontinuous, moving)
    if any(node.function in (np.divide, np.power) for node in moving):
        yield from _signs(moving, by_row)


def _is_discontinuous(node: Node) -> bool:
    function, args = node.function, node.args
    if function in _JUMPING or is_step(function) or node.kind == "discrete":
        return True
    if function is np.arctan:  # of a quotient, it goes from π/2 to −π/2 as the denominator passes zero
        return args[0].function is np.divide and bool(args[0].args[1].deps & BETA)
    if function in elementwise.NAN_TESTS or getattr(function, "func", None) is np.nan_to_num:
        return any(map(_may_leave_its_domain, ancestors(args, lambda part: not part.moves)))
    if node.dtype == FLOAT:
        return False
    return any(arg.dtype == FLOAT and arg.deps & BETA for arg in args)


def _may_leave_its_domain(node: Node) -> bool:
    """Whether a move of the parameters can turn a node into NaN. The gaps in the data stay where they are."""
    if node.name not in _DOMAINS:
        return False
    place, low, high = _DOMAINS[node.name]
    if node.function is np.power and is_number(node.args[1]) and not node.args[1].known % 1:
        return False
    least, greatest = bounds(node.args[place])
    return bool(node.args[place].moves) and (least < low or greatest > high)


def _signs(nodes: list[Node], by_row: bool) -> Iterator[Node]:
    """The quotients and powers that may amount to a sign, as r / |r| and |r| / r do."""
    lengths: set[Node] = set()  # nodes made from something like |r|, which can be zero where r is
    signed = set(map(_under_absolute_value, nodes))
    # To divide by r² is to divide by r twice, which makes a pole and no jump, unless |r| may cancel it.
    has_roots = may_kink(nodes) or any(node.function is np.sqrt for node in nodes)
    for node in nodes:
        function, args = node.function, node.args
        if function is np.divide:
            by_length = args[1] in lengths and (has_roots or args[1].function is not np.square)
            if by_length or (args[1] in signed and (by_row or args[1].deps & BLOCK)):
                yield node
        elif function is np.power:
            if args[0] in lengths:
                yield node
        elif (by_row or node.deps & BLOCK) and _is_length(node, lengths):
            lengths.add(node)


def _is_length(node: Node, lengths: set[Node]) -> bool:
    if node.function in _LENGTHS or (node.function is np.multiply and node.args[0] is node.args[1]):
        return True
    if node.function is np.add:
        return lengths.issuperset(node.args)
    return node.function in (None, np.sqrt, np.multiply) and not lengths.isdisjoint(node.args)


def _under_absolute_value(node: Node) -> Node | None:
    """r, if the node is |r| or √r², or the positive or the negative part of r."""
    if node.function in (np.maximum, np.minimum) and any(equals(arg, 0) for arg in node.args):
        return node.args[1] if equals(node.args[0], 0) else node.args[0]
    if node.function is np.sqrt and node.args[0].function is np.square:
        return node.args[0].args[0]
    return node.args[0] if node.function in _ABSOLUTE else None


def may_jump(nodes: list[Node], *, by_row: bool = False) -> bool:
    """False if the last of `nodes`, which are in the order of their making, is proved continuous."""
    found = list(switches(nodes, by_row=by_row))
    with np.errstate(all="ignore"):
        return len(found) > _MOST_SWITCHES or not all(_is_cancelled(switch, nodes) for switch in found)


def may_kink(nodes: list[Node]) -> bool:
    """Whether any operation on the parameters is made of pieces."""
    return any(
        node.name in _PIECEWISE
        or (node.kind == "reduce" and node.static[0] is not np.add)
        or node.dtype != FLOAT
        for node in nodes
        if node.deps & BETA
    )


def _is_elementwise(node: Node) -> bool:
    """Whether each entry comes from the entries at the same place, so that one number can stand for all."""
    if node.kind in ("reshape", "broadcast"):
        return node.args[0].size in (1, ROWS)
    return node.kind == "source" or (node.kind == "each" and not node.sparse and not node.args[0].sparse)


def _apply(node: Node, operands: list[Any]) -> Any:
    return operands[0] if node.function is None else node.function(*operands)


@lru_cache(maxsize=64)
def _random_numbers(seed: int) -> Array:
    random = np.random.default_rng(seed)
    return random.normal(size=_DRAWS) * np.exp(random.uniform(-_SPAN, _SPAN, _DRAWS))


def _sizes(nodes: list[Node]) -> Array:
    """A size for each draw: one, or a larger number that the record has, since a piece may begin there."""
    numbers = [abs(float(x.known)) for x in nodes if is_number(x)]
    sizes = [1.0, *{number for number in numbers if _LARGE < number < np.inf}]
    return np.resize(sizes, _DRAWS // 2).repeat(2)


class _Inputs:
    """Random values for nodes, which keep the algebraic relations among them."""

    def __init__(self, sizes: Array) -> None:
        self._sizes = sizes
        self._values: dict[Node, Any] = {}

    def __getitem__(self, node: Node) -> Any:
        def is_free(part: Node) -> bool:
            return not _is_elementwise(part) or part.function not in (None, *_ALGEBRAIC)

        for part in ancestors([node], lambda part: part in self._values or is_free(part)):
            if part not in self._values:
                self._values[part] = (
                    self._draw(part) if is_free(part) else _apply(part, [self._values[x] for x in part.args])
                )
        return self._values[node]

    def _draw(self, node: Node) -> Any:
        if node.kind == "constant" and not node.shape and not node.deps:
            return node.known
        values = _random_numbers(len(self._values)) * self._sizes
        if node.function in (*_ABSOLUTE, np.exp, np.sqrt):
            return abs(values)
        return values > 0 if node.dtype.kind == "b" else values.astype(node.dtype)


def _level(switch: Node) -> tuple[Node, Node] | None:
    """A value that moves, and the level at which it throws the switch."""
    if switch.function in ORDERINGS:
        moving, level = sorted(switch.args, key=lambda arg: (arg.deps & BETA, arg.size), reverse=True)
        return moving, level
    if switch.function in (np.sign, np.heaviside):
        return switch.args[0], ZERO
    if switch.function is np.divide and switch.args[1].function in _ABSOLUTE:
        return switch.args[1].args[0], ZERO
    return None


def _solved(node: Node, levels: Array, inputs: _Inputs) -> tuple[Node, Array]:
    """The earliest node that can be set so as to bring `node` to `levels`, and its values then."""
    while _is_elementwise(node):
        place = max(range(len(node.args)), key=lambda i: (node.args[i].deps & BETA, node.args[i].size))
        others = node.args[:place] + node.args[place + 1 :]
        if node.function in _ABSOLUTE:
            levels = np.where(levels < 0, np.nan, levels) * np.resize([1, -1], _DRAWS)
        elif node.function in _INVERSES and node.args[place] not in ancestors(others):
            levels = _INVERSES[node.function][place](levels, *(inputs[other] for other in others))
        elif node.function is not None:
            break
        node = node.args[place]
    return node, levels


def _is_cancelled(switch: Node, nodes: list[Node]) -> bool:
    """Whether the jump in `switch` is gone before it meets anything but elementwise operations."""
    if (pair := _level(switch)) is None:
        return False
    inputs = _Inputs(_sizes(nodes))
    free, levels = _solved(pair[0], inputs[pair[1]] + np.zeros(_DRAWS), inputs)
    values = {free: levels + _OFFSETS * np.where(levels == 0, 1, abs(levels))}
    jumps: dict[Node, bool] = defaultdict(bool)
    for node in nodes:
        inherits = any(jumps[arg] for arg in node.args)
        if node is not free and _is_elementwise(node) and any(arg in values for arg in node.args):
            values[node] = _apply(node, [values[arg] if arg in values else inputs[arg] for arg in node.args])
            jumps[node] = (inherits or node is switch) and _has_gap(values[node], np.isfinite(levels))
        elif inherits:
            return False
        if node is switch and not jumps[node]:  # it was not thrown, so nothing has been shown
            return False
    return not jumps[nodes[-1]]


def _has_gap(values: Array, reached: Array) -> bool:
    """Whether values at `_OFFSETS` differ across the switch however near they are, or have no limit there."""
    values = np.asarray(values, float)[:, reached]
    wide, narrow = abs(values[1] - values[0]), abs(values[3] - values[2])
    closes = narrow <= _SHRINKS * wide + _ROUNDING * abs(values[2])
    bounded = _SHRINKS * abs(values[2]) <= abs(values[0])
    return not (reached.any() and (closes & bounded).all())
