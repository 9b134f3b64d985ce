"""The block-triangular form of a bread: the steps of a stack, each of which could be solved in turn."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from esteq._types import Array


def may_be_reducible(matrix: Array) -> bool:
    """False where one equation has every parameter and one parameter is in every equation: a regression."""
    pattern = matrix != 0
    if pattern.all():
        return False
    return not (pattern.diagonal().all() and (pattern.all(axis=0) & pattern.all(axis=1)).any())


@dataclass(frozen=True, eq=False)
class BlockTriangular:
    """Iterating gives each block's equations, and the directions that they are paired with."""

    equations: Array  # the one paired with each direction
    pattern: Array  # whether the equation of each direction involves each other direction
    labels: Array  # the block of each direction

    @classmethod
    def of(cls, matrix: Array) -> BlockTriangular:
        """Pair so that the diagonal has the largest product (Duff and Koster, 2001), as a definite matrix's does."""
        from scipy.optimize import linear_sum_assignment
        from scipy.sparse.csgraph import connected_components

        with np.errstate(divide="ignore"):
            equations = linear_sum_assignment(-np.log(abs(matrix.T)))[1]
        pattern = matrix[equations] != 0
        return cls(equations, pattern, connected_components(pattern, connection="strong")[1])

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        for label in range(self.labels.max() + 1):
            directions = np.flatnonzero(self.labels == label)
            yield self.equations[directions], directions

    def directions_of(self, equations: Array) -> Array:
        return np.argsort(self.equations)[equations]

    def downstream(self, moved: Array) -> Array:
        """Marks the directions that can follow when those marked move."""
        while ((more := moved | self.pattern[:, moved].any(axis=1)) != moved).any():
            moved = more
        return moved
