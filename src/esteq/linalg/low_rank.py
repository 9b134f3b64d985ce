"""Stacks of matrices of low rank."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.groups import joined


def flip(stack: Array) -> Array:
    return stack.transpose(0, 2, 1)


class LowRank(NamedTuple):
    """A stack of k × k matrices, each held as LᵀR."""

    left: Array  # (matrices, rank, k)
    right: Array

    def compressed(self) -> LowRank:
        """The same matrices in no more than k terms."""
        count, rank, k = self.left.shape
        if rank < k:
            return self
        return LowRank(flip(self.right) @ self.left, np.broadcast_to(np.eye(k), (count, k, k)))

    def after(self, rows: Array) -> Array:
        """`rows` times each matrix."""
        return rows @ flip(self.left) @ self.right

    @staticmethod
    def join(stacks: list[LowRank]) -> LowRank:
        return LowRank(*map(joined, zip(*stacks, strict=True)))
