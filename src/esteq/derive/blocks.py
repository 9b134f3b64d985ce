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
    if len(blocks) == len(blocks[0]) == 1:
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
    left = _inverse(bread, most)
    return left and _product(_product(left, meat), _transposed(left))


def weighted_sandwich(
    bread: Blocks, meat: Blocks, weight: Blocks | None, most: int | None = 6
) -> Blocks | None:
    """Hansen's (1982) covariance of GMM, (AᵀWA)⁻¹AᵀWBWA(AᵀWA)⁻¹; without W, the efficient (AᵀB⁻¹A)⁻¹."""
    if weight is None:
        try:
            efficient = _inverse(meat, most)
        except IdentificationError:
            raise IdentificationError(
                "B is singular, so there is no efficient weight. Leave out an equation that has no data or "
                "repeats the others, or give weight=."
            ) from None
        return efficient and _inverse(_product(_product(_transposed(bread), efficient), bread), most)
    left, right = _product(_transposed(bread), weight), _product(weight, bread)
    outer = _inverse(_product(left, bread), most)
    return outer and _product(_product(outer, _product(_product(left, meat), right)), outer)


def nonzero_factors(bread: Blocks) -> frozenset[sp.Expr]:
    """The constants that cannot be zero if a square bread of scalars is invertible: its determinant's factors."""
    if not _scalars(bread) or len(bread) != len(bread[0]) or sp.Matrix(bread).has(Expectation):
        return frozenset()
    factors = sp.Mul.make_args(sp.numer(_determinant(bread)))
    return frozenset(factor.as_base_exp()[0] for factor in factors if factor != 0)


def _inverse(blocks: Blocks, most: int | None) -> Blocks | None:
    if not _scalars(blocks):
        return _block_inverse(blocks)
    return None if most and len(sp.Matrix(blocks).atoms(Expectation)) > most else _scalar_inverse(blocks)


def _transposed(blocks: Blocks) -> Blocks:
    return [list(map(transposed, column)) for column in zip(*blocks, strict=True)]


def _scalars(blocks: Blocks) -> bool:
    return not any(block.is_Matrix for row in blocks for block in row)


def _product(left: Blocks, right: Blocks) -> Blocks:
    return [[total(list(map(product, row, column))) for column in zip(*right, strict=True)] for row in left]


def _singular() -> IdentificationError:
    return IdentificationError(
        "A is singular, so these equations do not determine the parameters. Look for an equation that "
        "repeats the others, or an assumption that makes a row or column of A zero."
    )


def _determinant(blocks: Blocks) -> sp.Expr:
    ring = Ring()
    return factored(ring.unmasked(sp.Matrix(blocks).applyfunc(ring.masked).det(method="berkowitz")))


def _scalar_inverse(bread: Blocks) -> Blocks:
    if (determinant := _determinant(bread)) == 0:
        raise _singular()
    ring = Ring()
    matrix = sp.Matrix(bread).applyfunc(ring.masked)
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
