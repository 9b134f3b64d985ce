"""The leverage of whole clusters: Hg = A⁻¹Ag, with Ag the cluster's own part of the bread."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from esteq._types import Array
from esteq.cov.scores import Scores
from esteq.data.groups import Groups, joined
from esteq.errors import CovarianceError
from esteq.limits import require_memory
from esteq.linalg.low_rank import LowRank, flip
from esteq.linalg.matrices import scale_rows
from esteq.linalg.power import Excess, excess
from esteq.solve.root import Root
from esteq.system.system import Block


def require_smooth(root: Root, label: str, instead: str) -> None:
    if root.smoothed:
        raise CovarianceError(
            f"{label} needs the effect of each unit on the estimates to be smooth, but psi jumps, as it does "
            f"for a quantile. Use {instead} or a Bootstrap."
        )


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

    def lone(self) -> Array:
        """As rows, the directions that one cluster alone determines."""
        k = self.influence.shape[1]
        if self.excess.dropped is None:
            return np.zeros((0, k))
        used = self.excess.dropped.any(axis=(1, 2))
        spans = flip(self.excess.dropped[used]) @ self.hat.left[used]
        _, lengths, axes = np.linalg.svd(spans, full_matrices=False)
        return axes[lengths > 1e-6 * lengths[:, :1]]


def batches(root: Root, groups: Groups, power: float) -> tuple[list[Batch], Array]:
    """Every cluster's leverage, and the unit in which each of the root's directions is measured there."""
    scale = Scores.of(root).scale
    to_influence = root.inverse.T / scale

    def rows(block: Block, codes: Array) -> list[tuple[Array, ...]]:
        left, right, _ = block.factors
        require_memory(root.system.n * root.k * len(left), "The leverage of the clusters", "Use CR1.")
        copies = np.ones(len(codes)) if block.freq is None else np.sqrt(block.freq)
        left = left if block.freq is None else left * block.freq[:, None]
        influence = scale_rows(block.scores @ to_influence, None if block.freq is None else copies)
        return [
            (codes, copies, influence, (left @ -to_influence).swapaxes(0, 1), (right * scale).swapaxes(0, 1))
        ]

    codes, copies, influence, left, right = map(joined, zip(*root.reduce(rows, groups.codes), strict=True))
    order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
    starts, alike = np.cumsum(sizes) - sizes, defaultdict(list)
    for size in np.flatnonzero(np.bincount(sizes)):
        members = np.flatnonzero(sizes == size)
        index = order[starts[members, None] + np.arange(size)]
        own = influence[index]
        hat = LowRank(*(part[index].reshape(len(members), -1, root.k) for part in (left, right)))
        totals = (copies[index][:, None] @ own)[:, 0]
        alike[min(size, root.k)].append((members, totals, hat.compressed(), LowRank(own, own).compressed()))

    def batch(
        members: list[Array], totals: list[Array], hats: list[LowRank], scatters: list[LowRank]
    ) -> Batch:
        hat = LowRank.join(hats)
        powers = excess(hat.right @ flip(hat.left), power)
        return Batch(joined(members), joined(totals), hat, LowRank.join(scatters), powers)

    return [batch(*map(list, zip(*parts, strict=True))) for parts in alike.values()], scale
