"""Degrees of freedom for CR2: Satterthwaite's for one contrast, and those of the HTZ test for several.

Both match the variance of the estimated covariance to that of a Wishart matrix (Pustejovsky and Tipton,
2018). That needs a working model for the variance Ωg of each cluster's influence. Where the clusters'
breads are information matrices, however they are written (see recombined.py), it is A⁻¹AgA⁻¹,
which for least squares is independent errors of equal variance.
For any other ψ it is independent rows with the scores that were observed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from esteq._types import Array
from esteq.linalg.low_rank import LowRank, flip
from esteq.linalg.matrices import or_one
from esteq.linalg.tolerances import ASYMMETRY


@dataclass(frozen=True, eq=False)
class Satterthwaite:
    """Its fields are plain arrays, because results store them."""

    # For each batch of clusters: L and R of Hg = LᵀR; g(RLᵀ), as in `power`; and L and R of the rows' scatter.
    batches: Sequence[tuple[Array, ...]]
    scale: Array  # of the batches' directions
    information: Array | None  # A⁻¹ of the gradient that ψ is, or may be once its equations are recombined

    def narrowed(self, directions: Array) -> Satterthwaite:
        """The others still bear on the leverage, so they are put last, where `df` takes a contrast to be zero."""
        order = np.r_[directions, np.setdiff1d(np.arange(len(self.scale)), directions)]
        batches = [
            (left[..., order], right[..., order], excess, *(factor[..., order] for factor in scatter))
            for left, right, excess, *scatter in self.batches
        ]
        information = None if self.information is None else self.information[np.ix_(order, order)]
        return Satterthwaite(batches, self.scale[order], information)

    @cached_property
    def _working(self) -> tuple[list[LowRank], Array]:
        """Each Ωg, and their sum."""
        if self.information is not None:
            total = self.information / np.outer(self.scale, self.scale)
            parts = [LowRank(left, right @ total) for left, right, *_ in self.batches]
            if all(_could_be_variances(part, total) for part in parts):
                return parts, total
        parts = [LowRank(*batch[3:]) for batch in self.batches]
        return parts, np.sum(
            [np.tensordot(part.left, part.right, ((0, 1), (0, 1))) for part in parts], axis=0
        )

    def df(self, contrasts: Array) -> float:
        """The degrees of freedom of the Wishart law closest to that of the contrasts' covariance."""
        # Cluster g adds dg·dgᵀ to the covariance, with dg = ag·ug − bg·Σu and u the true influences.
        # So Cov(dg, dh) = [g = h] eg·agᵀ + bg·Ω·bhᵀ − eg·bhᵀ − bg·ehᵀ, where eg = ag·Ωg.
        parts, total = self._working
        extra = len(self.scale) - contrasts.shape[1]  # the directions of absorbed effects
        rows, scaled = [], np.pad(contrasts, ((0, 0), (0, extra))) * self.scale
        for (left, right, excess, *_), part in zip(self.batches, parts, strict=True):
            a = scaled + scaled @ flip(left) @ excess @ right
            rows.append((a, LowRank(left, right).after(a), part.after(a)))
        a, b, e = map(np.concatenate, zip(*rows, strict=True))
        x, y = np.concatenate([b, e], axis=2), np.concatenate([b @ total - e, -b], axis=2)
        shared = x @ flip(y)
        own = e @ flip(a) + shared
        try:
            whiten = np.linalg.inv(np.linalg.cholesky(own.sum(axis=0)))
        except np.linalg.LinAlgError:  # the contrasts have no variance, so nothing rests on the answer
            return len(a) - 1.0
        own, shared = (whiten @ part @ whiten.T for part in (own, shared))
        spread = _squares(own) - _squares(shared) + _all_pairs(whiten @ x, whiten @ y)
        q = len(contrasts)
        return q * (q + 1) / spread


def _could_be_variances(parts: LowRank, total: Array) -> bool:
    """Whether the matrices are symmetric along a generic direction, with no negative diagonal."""
    size = or_one(np.sqrt(np.diag(total)))
    probe = (1 + np.sqrt(np.arange(len(size)) + 0.5) % 1)[None] / size
    gap = (parts.after(probe) - LowRank(parts.right, parts.left).after(probe)) / size
    diagonals = np.einsum("gri,gri->gi", parts.left, parts.right) / size**2
    tolerance = ASYMMETRY * abs(diagonals).max()
    return bool(abs(gap).max() <= tolerance and diagonals.min() >= -tolerance)


def _squares(P: Array) -> float:
    """Σ tr(P²) + tr(P)² over a stack."""
    return float(np.einsum("gij,gji->", P, P) + (np.einsum("gii->g", P) ** 2).sum())


def _all_pairs(x: Array, y: Array) -> float:
    """`_squares` over xg·yhᵀ for all pairs of clusters, without forming them where clusters are many."""
    count, q, width = x.shape
    x, y = x.swapaxes(0, 1), y.swapaxes(0, 1)
    pairs = list(product(range(q), repeat=2))
    if count <= width:
        trace = np.tensordot(x, y, ((0, 2), (0, 2)))
        return float((trace**2).sum() + sum(np.vdot(x[s] @ y[t].T, x[t] @ y[s].T) for s, t in pairs))
    return float(sum(np.vdot(x[s].T @ x[t], (G := y[s].T @ y[t]) + G.T) for s, t in pairs))
