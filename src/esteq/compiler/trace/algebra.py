"""NumPy's products and linear algebra, in recorded form."""

from __future__ import annotations

import functools
import math
import string
from typing import Any

import numpy as np

from esteq.compiler.graph import elementwise, ops
from esteq.compiler.graph.nodes import Node, may_move
from esteq.compiler.graph.traced import FUNCTIONS, METHODS, Traced, as_node, as_traced, stands_for

_SMALL_MATRIX = 64  # rows, up to which an inverse costs nothing beside a pass over the data


@stands_for(np.matmul, np.linalg.matmul)
def _matmul(a: Any, b: Any) -> Any:
    a, b = as_node(a), as_node(b)
    if b.ndim <= 2:
        return ops.dot(a, b)
    return _einsum("j,...jk->...k" if a.ndim == 1 else "...ij,...jk->...ik", a, b)


@stands_for(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = as_node(a), as_node(b)
    if not a.shape or not b.shape:
        return ops.each(np.multiply, a, b)
    return ops.dot(a, b) if b.ndim <= 2 else _tensordot(a, b, ([-1], [-2]))


@stands_for(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_node(a), as_node(b)
    mine, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.atleast_1d, axes)
    left, right = list(string.ascii_lowercase[: a.ndim]), list(string.ascii_uppercase[: b.ndim])
    for i, j in zip(mine, theirs, strict=True):
        right[j] = left[i]
    kept = [letter for letter in left + right if (letter in left) != (letter in right)]
    return _einsum(f"{''.join(left)},{''.join(right)}->{''.join(kept)}", a, b)


FUNCTIONS[np.outer] = lambda a, b: as_traced(a).reshape(-1, 1) * as_traced(b).reshape(1, -1)
FUNCTIONS[np.inner] = lambda a, b: _tensordot(a, b, ([-1], [-1])) if np.ndim(a) and np.ndim(b) else a * b
FUNCTIONS[np.vecdot] = lambda a, b, axis=-1: np.sum(a * b, axis)
FUNCTIONS[np.linalg.multi_dot] = lambda arrays: functools.reduce(np.dot, arrays)
FUNCTIONS[np.vdot] = lambda a, b: np.ravel(a) @ np.ravel(b)


@stands_for(np.kron)
def _kron(a: Any, b: Any) -> Any:
    ndim = max(np.ndim(a), np.ndim(b))
    left, right = ((1,) * (ndim - np.ndim(x)) + np.shape(x) for x in (a, b))
    a = as_traced(a).reshape(*(k for i in left for k in (i, 1)))
    b = as_traced(b).reshape(*(k for j in right for k in (1, j)))
    return (a * b).reshape(*(i * j for i, j in zip(left, right, strict=True)))


def _letters(subscripts: str, nodes: list[Node]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with digits for an ellipsis."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    spare = [
        node.ndim - len(term) + 3 if "..." in term else 0 for term, node in zip(terms, nodes, strict=True)
    ]
    dots = string.digits[: max(spare)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in set(inputs) if c.isalpha() and inputs.count(c) == 1))
    terms = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, spare, strict=True)]
    return terms, output.replace("...", dots)


def _aligned(x: Node, letters: str, wanted: str) -> Node:
    """`x` with its axes in the order `wanted`, and of length one for those it lacks."""
    x = ops.transpose(x, [letters.index(letter) for letter in wanted if letter in letters])
    sizes = iter(x.shape)
    return ops.reshape(x, tuple(next(sizes) if letter in letters else 1 for letter in wanted))


def _pair(a: Node, left: str, b: Node, right: str, needed: str) -> tuple[Node, str]:
    """The product of two operands, summed over the letters not `needed`."""
    for x, mine, y, theirs in ((a, left, b, right), (b, right, a, left)):
        common = [letter for letter in theirs if letter in mine]
        if len(common) == 1 and common[0] not in needed and len(theirs) <= 2:
            free, other = mine.replace(common[0], ""), theirs.replace(common[0], "")
            x, y = _aligned(x, mine, free + common[0]), _aligned(y, theirs, common[0] + other)
            if x.shape[-1] == y.shape[0]:
                return ops.dot(x, y), free + other
    letters = "".join(dict.fromkeys(left + right))
    return ops.each(np.multiply, _aligned(a, left, letters), _aligned(b, right, letters)), letters


@stands_for(np.einsum)
def _einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Node:
    nodes = [as_node(x) for x in operands]
    if not isinstance(subscripts, str):
        raise NotImplementedError
    terms, output = _letters(subscripts, nodes)
    if np.result_type(*(node.dtype for node in nodes)).kind != "b":  # booleans count, unless all are boolean
        nodes = [ops.each(elementwise.as_int, node) if node.dtype == bool else node for node in nodes]
    for place, term in enumerate(terms):
        for letter in {letter for letter in term if term.count(letter) > 1}:
            nodes[place] = as_node(
                np.diagonal(Traced(nodes[place]), 0, term.index(letter), term.rindex(letter))
            )
            term = terms[place] = term.replace(letter, "") + letter
    result, letters = nodes[0], terms[0]
    for place in range(len(nodes)):
        needed = output + "".join(terms[place + 1 :])
        if place:
            result, letters = _pair(result, letters, nodes[place], terms[place], needed)
        if summed := [axis for axis, letter in enumerate(letters) if letter not in needed]:
            result = ops.reduce(np.logical_or if result.dtype == bool else np.add, result, summed)
            letters = "".join(letter for letter in letters if letter in needed)
    return _aligned(result, letters, output)


@stands_for(np.linalg.inv)
def inverse(a: Any) -> Any:
    return Traced(ops.solve(as_node(a), as_node(np.eye(np.shape(a)[-1]))))


@stands_for(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    a, b = as_traced(a), as_traced(b)
    if b.ndim == 1:
        return Traced(ops.solve(a.node, b[:, None].node))[..., 0]
    if a.ndim == 2 and len(a) <= _SMALL_MATRIX:  # as a product, in which the columns of b stay apart
        return inverse(a) @ b
    return Traced(ops.solve(a.node, b.node))


@stands_for(np.linalg.slogdet)
def _slogdet(a: Any) -> tuple[Any, Any]:
    return type(np.linalg.slogdet(np.eye(1)))(*map(Traced, ops.slogdet(as_node(a))))


@stands_for(np.linalg.det)
def determinant(a: Any) -> Any:
    sign, logarithm = _slogdet(a)
    return sign * np.exp(logarithm)


@stands_for(np.linalg.cholesky)
def cholesky(a: Any) -> Any:
    a, size = as_traced(a), np.shape(a)[-1]
    columns: list[Any] = []
    for j in range(size):
        column = a[..., j] - sum(done * done[..., j, None] for done in columns)
        columns.append(np.where(np.arange(size) >= j, column / np.sqrt(column[..., j, None]), 0.0))
    return np.stack(columns, -1)


@stands_for(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None and x.ndim > 1 and not isinstance(axis, int):
        raise NotImplementedError
    if ord == math.inf:
        return np.max(abs(x), axis, keepdims=keepdims)
    if ord in (None, 2):
        return np.sqrt(np.sum(x**2, axis, keepdims=keepdims))
    return np.sum(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


@stands_for(np.linalg.pinv)
def _pinv(a: Any) -> Any:
    """As the inverse. If the matrix is singular, the record differs from ψ and is not used."""
    if a.shape[-1] != a.shape[-2] or not may_move(a.node):
        raise NotImplementedError
    return inverse(a)


@stands_for(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    return functools.reduce(lambda value, term: value * x + term, p, np.zeros_like(as_traced(x), float))


FUNCTIONS[np.vander] = lambda x, N, increasing=False: x[:, None] ** np.arange(N)[:: 1 if increasing else -1]
FUNCTIONS[np.linspace] = lambda a, b, num=50: a + np.multiply.outer(np.linspace(0, 1, num), b - a)
METHODS["dot"] = np.dot
