"""The sandwich of a bread and meat whose blocks are scalars, vectors and matrices."""

from __future__ import annotations

from collections.abc import Callable

import sympy as sp

from esteq.derive.expectations import Expectation
from esteq.derive.polynomials import Ring, factored
from esteq.derive.vectors import from_terms, inverse, product, size, terms, total, transposed
from esteq.errors import IdentificationError

Blocks = list[list[sp.Expr]]


def assembled(blocks: Blocks) -> sp.Expr:
    """One block as itself, scalars as a `Matrix`, and others as a `BlockMatrix`."""
    if len(blocks) == 1:
        return blocks[0][0]
    if _scalars(blocks):
        return sp.ImmutableMatrix(blocks)
    return sp.BlockMatrix([[b if b.is_Matrix else sp.ImmutableMatrix([b]) for b in row] for row in blocks])


def mapped(function: Callable[[sp.Expr], sp.Expr], blocks: Blocks) -> Blocks:
    return [list(map(function, row)) for row in blocks]


def simplified(block: sp.Expr) -> sp.Expr:
    parts = {word: factored(scalar) for word, scalar in terms(block).items()}
    return from_terms({word: scalar for word, scalar in parts.items() if scalar != 0}, size(block))


def sandwich(bread: Blocks, meat: Blocks, most: int | None = 6) -> Blocks | None:
    """A⁻¹BA⁻ᵀ, or None where it is better left as that product.

    The inverse of a bread of scalars runs to pages if it holds more than the `most` moments.
    """
    if most and _scalars(bread) and len(sp.Matrix(bread).atoms(Expectation)) > most:
        return None
    left = _scalar_inverse(bread) if _scalars(bread) else _block_inverse(bread)
    if left is None:
        return None
    right = [list(map(transposed, column)) for column in zip(*left, strict=True)]
    return _product(_product(left, meat), right)


def _scalars(blocks: Blocks) -> bool:
    return not any(block.is_Matrix for row in blocks for block in row)


def _product(left: Blocks, right: Blocks) -> Blocks:
    return [[total(list(map(product, row, column))) for column in zip(*right, strict=True)] for row in left]


def _singular() -> IdentificationError:
    return IdentificationError(
        "A is singular, so these equations do not determine the parameters. Look for an equation that "
        "repeats the others, or an assumption that makes a row or column of A zero."
    )


def _scalar_inverse(bread: Blocks) -> Blocks:
    matrix, ring = sp.Matrix(bread), Ring()
    matrix = matrix.applyfunc(ring.masked)
    determinant = factored(ring.unmasked(matrix.det(method="berkowitz")))
    if determinant == 0:
        raise _singular()
    return mapped(
        lambda cofactor: factored(ring.unmasked(cofactor) / determinant), matrix.adjugate().tolist()
    )


def _block_inverse(bread: Blocks) -> Blocks | None:
    """Gauss–Jordan elimination on those diagonal blocks that must be invertible if the whole is."""
    count = len(bread)
    rows = [
        [*row, *(from_terms({(): sp.S.One} if i == j else {}, size(block)) for j, block in enumerate(row))]
        for i, row in enumerate(bread)
    ]
    left = list(range(count))
    while left:
        if any(not any(terms(rows[i][j]) for j in left) for i in left):
            raise _singular()
        k = next((k for k in left if _is_pivot(rows, k, [other for other in left if other != k])), None)
        if k is None:
            return None
        left.remove(k)
        pivot = inverse(rows[k][k])
        rows[k] = [product(pivot, block) for block in rows[k]]
        for i in set(range(count)) - {k}:
            scale = product(-1, rows[i][k])
            rows[i] = [total([a, product(scale, b)]) for a, b in zip(rows[i], rows[k], strict=True)]
    return [row[count:] for row in rows]


def _is_pivot(rows: Blocks, k: int, others: list[int]) -> bool:
    alone = not any(terms(rows[k][j]) for j in others) or not any(terms(rows[i][k]) for i in others)
    return bool(terms(rows[k][k])) and (alone or (not rows[k][k].is_Matrix and bool(rows[k][k].is_nonzero)))
