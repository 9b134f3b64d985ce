"""The block-triangular form of a bread: the steps of a stack, each of which could be solved in turn."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import TopologicalSorter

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
    """The form of Dulmage and Mendelsohn (1958).

    Iterating gives each block's equations and the directions that they are paired with, in an order in which
    a block needs only those before it.
    """

    equations: Array  # the one paired with each direction
    pattern: Array  # whether the equation of each direction involves each other direction
    labels: Array  # the block of each direction

    @classmethod
    def of(cls, matrix: Array) -> BlockTriangular:
        """Pair so that the diagonal has the largest product (Duff and Koster, 2001), as a definite matrix's does.

        If every pairing has a zero on the diagonal, all is one block.
        """
        from scipy.optimize import linear_sum_assignment
        from scipy.sparse.csgraph import connected_components

        try:
            with np.errstate(divide="ignore"):
                equations = linear_sum_assignment(-np.log(abs(matrix.T), dtype=float))[1]
        except ValueError:
            return cls(np.arange(len(matrix)), matrix != 0, np.zeros(len(matrix), int))
        pattern = matrix[equations] != 0
        return cls(equations, pattern, connected_components(pattern, connection="strong")[1])

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        labels = self.labels
        needs = {
            label: set(labels[self.pattern[labels == label].any(axis=0)].tolist()) - {label}
            for label in range(labels.max() + 1)
        }
        for label in TopologicalSorter(needs).static_order():
            directions = np.flatnonzero(labels == label)
            yield self.equations[directions], directions

    def directions_of(self, equations: Array) -> Array:
        return np.argsort(self.equations)[equations]

    def downstream(self, moved: Array) -> Array:
        """Marks the directions that can follow when those marked move."""
        while ((more := moved | self.pattern[:, moved].any(axis=1)) != moved).any():
            moved = more
        return moved
