"""The leverage of rows and of whole clusters: Hg = A⁻¹Ag, with Ag the unit's own part of the bread."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from esteq._types import Array
from esteq.data.groups import Groups, joined
from esteq.influence.base import Influence
from esteq.influence.scores import Block
from esteq.limits import require_memory
from esteq.linalg.low_rank import LowRank, flip
from esteq.linalg.matrices import or_one, scale_rows
from esteq.linalg.power import Excess, excess


@dataclass(frozen=True, eq=False)
class Batch:
    """Clusters whose matrices have one shape, so that NumPy can treat them together."""

    members: Array  # their codes
    influence: Array  # A⁻¹ψg
    hat: LowRank  # Hg
    scatter: LowRank  # the sum of squares of the rows' influence
    excess: Excess  # of (I − Hg)^(−s) over the identity

    def adjusted(self) -> Array:
        """(I − Hg)^(−s) A⁻¹ψg."""
        inner = self.excess.matrices @ (self.hat.right @ self.influence[:, :, None])
        return self.influence + (flip(inner) @ self.hat.left)[:, 0]


def row_hats(block: Block, inverse: Array) -> tuple[Array, Array, Array]:
    """L, R and RLᵀ for one copy of each row, where AᵢA⁻¹ = LᵀR."""
    left, right = block.factors.left, block.factors.right @ -inverse
    if len(left) == 1:
        return left, right, np.einsum("ij,ij->i", left[0], right[0])[:, None, None]
    return left, right, right.swapaxes(0, 1) @ left.transpose(1, 2, 0)


def row_scores(block: Block, left: Array, right: Array, matrices: Array) -> Array:
    """(I − AᵢA⁻¹)^(−s) ψᵢ, from `row_hats` and the `excess` of that power."""
    shares = np.einsum("irs,si->ri", matrices, np.einsum("sij,ij->si", right, block.scores))
    adjusted = np.einsum("ri,rij->ij", shares, left)
    adjusted += block.scores
    return adjusted


def by_size(codes: Array) -> Iterator[tuple[Array, Array]]:
    """The groups of each size, and a matrix with the positions of each one's rows."""
    order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
    starts = np.cumsum(sizes) - sizes
    for size in np.flatnonzero(np.bincount(sizes)):
        members = np.flatnonzero(sizes == size)
        yield members, order[starts[members, None] + np.arange(size)]


def batches(influence: Influence, groups: Groups, power: float) -> tuple[list[Batch], Array]:
    """Every cluster's leverage, and the unit in which each of the directions is measured there."""
    scale = or_one(np.sqrt(influence.inverse**2 @ influence.meat.diagonal()))
    to_influence = influence.inverse.T / scale

    def rows(block: Block, codes: Array) -> list[tuple[Array, ...]]:
        left, right, _ = block.factors
        require_memory(influence.data.n * influence.k * len(left), "The leverage of the clusters", "Use CR1.")
        copies = np.ones(len(codes)) if block.freq is None else np.sqrt(block.freq)
        left = left if block.freq is None else left * block.freq[:, None]
        values = scale_rows(block.scores @ to_influence, None if block.freq is None else copies)
        left, right = (left @ -to_influence).swapaxes(0, 1), (right * scale).swapaxes(0, 1)
        return [(codes, copies, values, left, right)]

    blocks = influence.scores.reduce(rows, groups.codes)
    codes, copies, values, left, right = map(joined, zip(*blocks, strict=True))
    del blocks  # they are as large again
    alike = defaultdict(list)
    for members, index in by_size(codes):
        own = values[index]
        hat = LowRank(*(part[index].reshape(len(members), -1, influence.k) for part in (left, right)))
        totals = (copies[index][:, None] @ own)[:, 0]
        rank = min(index.shape[1], influence.k)
        alike[rank].append((members, totals, hat.compressed(), LowRank(own, own).compressed()))
    found = []
    for parts in alike.values():
        each, sums, hats, scatters = map(list, zip(*parts, strict=True))
        hat = LowRank.join(hats)
        powers = excess(hat.right @ flip(hat.left), power)
        found.append(Batch(joined(each), joined(sums), hat, LowRank.join(scatters), powers))
    return found, scale
