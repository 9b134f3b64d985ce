"""The bordered bread, and the pass over the rows that makes it.

A is minus the Jacobian, and D is its block for the effects. With U = D⁻¹A_αβ and V = D⁻ᵀA_βαᵀ, the effects follow β
as dα = −U dβ, and the Schur complement S = A_ββ − A_βα U is the bread of β alone.
"""

from __future__ import annotations

from functools import reduce
from itertools import product
from operator import add
from typing import Any, NamedTuple

import numpy as np

from esteq._packing import StaysHome
from esteq._types import Array
from esteq.effects.chunks import Chunk, LevelSums, Term
from esteq.effects.columns import distinct, identity, is_zero
from esteq.linalg.cross_table import ByLevel, CrossTable, Weight
from esteq.linalg.matrices import or_one
from esteq.linalg.tolerances import ASYMMETRY, ROUNDING

Weights = dict[tuple[int, int], Weight]  # of the cells of D, for each pair of factors


class Totals(NamedTuple):
    """Sums of ψ over all rows."""

    beta: Array  # in β's equations
    levels: ByLevel
    squares: Array  # Σψ² in β's equations
    sizes: Array  # Σ|ψ| in each factor's equations


def totals_of(chunk: Chunk) -> tuple[Any, ...]:
    """A chunk's part of the `Totals`."""
    own = chunk.level_scores
    sizes = {key: abs(chunk.weighted(column)).sum() for key, column in {id(x): x for x in own}.items()}
    return (
        chunk.scores.total(chunk.counts),
        tuple(chunk.sums(f, column) for f, column in enumerate(own)),
        chunk.scores.squares(chunk.counts),
        np.array([sizes[id(column)] for column in own]),
    )


class Table(CrossTable, StaysHome):
    """D. It has a cell for each row, and no worker needs it."""


class BorderedBread:
    """U and V are found by `solve`, as closely as is asked."""

    def __init__(
        self, table: CrossTable, corner: Array, down: ByLevel, across: ByLevel, sizes: Array
    ) -> None:
        self.table, self.corner, self.down = table, corner, down  # D, A_ββ and A_αβ
        self.sizes = sizes  # the lengths of the columns of the rows' left and right factors
        self.across = down if self._is_mirrored(across) else across  # A_βαᵀ
        self.U: ByLevel = []
        self.V: ByLevel = []
        self.tolerance = np.inf

    def _noise(self, diagonal: Array) -> Array:
        """The error in each column of a factor's border. The diagonals bound the squares of a symmetric one."""
        return max(ROUNDING, self.table.noise) * np.sqrt(abs(self.corner.diagonal()) * abs(diagonal).max())

    def _is_mirrored(self, across: ByLevel) -> bool:
        """Whether A_βαᵀ is A_αβ within its error."""
        return all(
            own is other or (np.linalg.norm(own - other, axis=0) <= self._noise(diagonal)).all()
            for own, other, diagonal in zip(self.down, across, self.table.diagonals, strict=True)
        )

    @property
    def is_finite(self) -> bool:
        parts = self.corner, *self.table.diagonals, *self.down, *self.across
        return bool(np.isfinite(sum(part.sum() for part in parts)))

    @property
    def symmetric(self) -> bool:
        return self.across is self.down and self.table.symmetric

    @property
    def may_be_gradient(self) -> bool:
        """Whether recombining β's equations, or adding a factor's to them, could make the two borders alike."""
        if self.symmetric or not self.table.symmetric:
            return self.symmetric
        for down, across, diagonal in zip(self.down, self.across, self.table.diagonals, strict=True):
            span = np.column_stack([down, diagonal])
            span = span / or_one(np.linalg.norm(span, axis=0))
            missed = across - span @ np.linalg.lstsq(span, across)[0]
            allowed = ASYMMETRY * np.linalg.norm(across, axis=0) + self._noise(diagonal)
            if (np.linalg.norm(missed, axis=0) > allowed).any():
                return False
        return True

    def solve(self, totals: ByLevel, tolerance: float, floor: float, near: BorderedBread | None) -> ByLevel:
        """D⁻¹ of the levels' totals. U comes in the same solve, and then V, unless they are within the tolerance.

        Those of a bread `near` this one are the first guesses.
        """
        columns = [total[:, None] for total in totals]
        if self.tolerance <= tolerance:
            return [x[:, 0] for x in self.table.solve(columns, tolerance, floor)]
        near = self if self.U or near is None else near
        guess = [np.hstack([U, np.zeros((len(U), 1))]) for U in near.U] or None
        sides = [np.hstack(pair) for pair in zip(self.down, columns, strict=True)]
        found = self.table.solve(sides, tolerance, np.append(np.zeros(len(self.corner)), floor), guess)
        self.U = self.V = [np.ascontiguousarray(x[:, :-1]) for x in found]
        if not self.symmetric:
            self.V = self.table.transposed.solve(self.across, tolerance, 0.0, near.V or None)
        self.tolerance = tolerance
        return [x[:, -1] for x in found]

    @property
    def schur(self) -> Array:
        """S, but for the rounding of A_ββ."""
        return self.corner - sum(across.T @ U for across, U in zip(self.across, self.U, strict=True))

    def partialled(self, totals: Totals) -> Array:
        """The total of β's equations once the effects have taken their Newton step."""
        return totals.beta - sum(total @ V for total, V in zip(totals.levels, self.V, strict=True))


# One chunk's part of the bread.


def _is_plainly_symmetric(terms: list[Term]) -> bool:
    """Whether the two borders are products of the very same arrays."""
    left, right, lefts, rights, _ = terms[0]
    if len(terms) > 1 or left.matrix is not right.matrix:
        return False
    return all(
        {identity(own_left), identity(right.weight)} == {identity(own_right), identity(left.weight)}
        for own_left, own_right in zip(lefts, rights, strict=True)
    )


def _border(chunk: Chunk, f: int, down: bool) -> LevelSums:
    """One factor's rows of A_αβ, or else of A_βαᵀ."""
    pairs = [(x.lefts[f], x.right) if down else (x.rights[f], x.left) for x in chunk.terms]
    pairs = [pair for pair in pairs if not is_zero(pair[0])] or pairs[:1]
    return reduce(add, (chunk.sums(f, -weight, rows) for weight, rows in pairs))


def borders_of(chunk: Chunk) -> tuple[Any, ...]:
    """A_ββ, A_αβ and A_βαᵀ."""
    factors = range(len(chunk.codes))
    down = tuple(_border(chunk, f, True) for f in factors)
    across = down if _is_plainly_symmetric(chunk.terms) else tuple(_border(chunk, f, False) for f in factors)
    return -sum(term.left.cross(term.right, chunk.counts) for term in chunk.terms), down, across


def sizes_of(chunk: Chunk, corner: Array) -> Array:
    """The squared lengths of the columns of the left and right factors. A symmetric corner shows their product."""
    if _is_plainly_symmetric(chunk.terms):
        return abs(np.array([corner.diagonal()] * 2))
    return np.sum([[x.left.squares(chunk.counts), x.right.squares(None)] for x in chunk.terms], axis=0)


def weights_of(chunk: Chunk, noise: float) -> Weights:
    """The rows' parts of D, in which those that are equal within the noise are one object."""
    keys = {
        (f, g): tuple(identity(x) for term in chunk.terms for x in (term.lefts[f], term.rights[g]))
        for f, g in product(range(len(chunk.codes)), repeat=2)
    }
    pairs = {key: pair for pair, key in keys.items()}  # one of those that are products of the same arrays
    weights = distinct((-chunk.weighted(chunk.slope(*pair)) for pair in pairs.values()), noise)
    by_key = dict(zip(pairs, weights, strict=True))
    return {pair: by_key[key] for pair, key in keys.items() if not is_zero(by_key[key])}


def joined_weights(chunks: list[Weights], lengths: list[int]) -> Weights:
    """The chunks' weights end to end, with those that are one object in every chunk still one."""
    joined: Weights = {}
    known: dict[Any, Weight] = {}
    for pair in dict.fromkeys(pair for weights in chunks for pair in weights):
        parts = [weights.get(pair, 0.0) for weights in chunks]
        key = tuple(map(identity, parts))
        if key not in known:
            is_one = len(set(key)) == 1 and (len(parts) == 1 or isinstance(parts[0], float))
            known[key] = parts[0] if is_one else np.concatenate([*map(np.broadcast_to, parts, lengths)])
        joined[pair] = known[key]
    return joined
