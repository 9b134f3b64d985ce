"""Rows of ψ with the effects partialled out.

A row's partialled score is ψ_β − Σ V[level]·ψ_α. Each term of its Jacobian is partialled by V on the left and by U on
the right, and these add up to the Schur complement S without the cancellation of A_ββ − A_βα U.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._once import once
from esteq._types import Array
from esteq.effects.chunks import Chunk
from esteq.effects.columns import Scaled, identity, is_zero
from esteq.linalg.cross_table import ByLevel, Weight


class Partialled:
    """Of one chunk. As there, ask for `terms` first if at all."""

    def __init__(self, chunk: Chunk, U: ByLevel, V: ByLevel) -> None:
        self.chunk, self._U, self._V = chunk, U, V
        self._known: dict[Any, Array] = {}

    def _gather(self, by_level: ByLevel, factors: list[int]) -> Array:
        """The sum of each row's own rows of `by_level`, for some factors."""
        first, *others = (by_level[f].take(self.chunk.codes[f], axis=0) for f in factors)
        for other in others:
            first += other
        return first

    def _without(self, rows: Scaled, weights: list[Any], by_level: ByLevel) -> Scaled:
        """The rows less each one's own row of `by_level` times its weight, for each factor."""
        sharing: dict[Weight, list[int]] = {}
        for f, weight in enumerate(weights):
            if not is_zero(weight):
                sharing.setdefault(identity(weight), []).append(f)
        if list(sharing) == [identity(rows.weight)]:  # as in a regression, whose X is partialled once
            (factors,) = sharing.values()
            if (key := (id(rows.matrix), id(by_level), *factors)) not in self._known:
                fitted = self._gather(by_level, factors)
                self._known[key] = np.subtract(rows.matrix, fitted, out=fitted)
            return Scaled(self._known[key], rows.weight)
        matrix = rows.dense
        for factors in sharing.values():
            matrix = matrix - Scaled(self._gather(by_level, factors), weights[factors[0]]).dense
        return Scaled(matrix)

    @once
    def scores(self) -> Scaled:
        return self._without(self.chunk.scores, self.chunk.level_scores, self._V)

    @once
    def terms(self) -> list[tuple[Scaled, Scaled]]:
        """The left and the right factor of each term."""
        return [
            (self._without(term.left, term.lefts, self._V), self._without(term.right, term.rights, self._U))
            for term in self.chunk.terms
        ]
