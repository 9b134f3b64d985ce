"""What leaving out each unit does to the estimates, without fitting again."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.cov.leverage import batches, row_hats, row_scores
from esteq.data.groups import Groups
from esteq.influence.base import Influence, Need
from esteq.influence.scores import Block
from esteq.limits import require_memory
from esteq.linalg.bread import Bread
from esteq.linalg.low_rank import LowRank, flip
from esteq.linalg.matrices import gram
from esteq.linalg.power import NEAR_ONE, Excess, excess


def has_leverage(influence: Influence) -> bool:
    return not (Need.LEVERAGE in influence.lacks or Need.DERIVATIVES in influence.lacks)


def deleted_effects(influence: Influence, groups: Groups, copies: Array, by_rows: bool) -> Array:
    """(I − Hg)⁻¹A⁻¹ψg for one copy of each unit: the estimates less those without it, to one Newton step.

    What a unit alone determines stays where it is. Units that are `by_rows` are those that count, in order.
    """
    require_memory(groups.size * influence.k, "The effect of each unit", "Use 'HC1' or CR1.")
    if not has_leverage(influence):
        return _without_jacobians(influence, groups, copies)
    effects = np.empty((groups.size, influence.k))
    if by_rows:

        def of_block(block: Block, codes: Array) -> list[tuple[Array, Array]]:
            left, right, K = row_hats(block, influence.inverse)
            return [(codes, row_scores(block, left, right, _inverted(K, excess(K, 1.0))))]

        for codes, scores in influence.scores.reduce(of_block, groups.codes):
            effects[codes] = scores @ influence.inverse.T
        return effects
    parts, scale = batches(influence, groups, 1.0)
    for part in parts:
        effects[part.members] = _adjusted(part.influence, part.hat, part.excess) * scale
    return effects


def _inverted(K: Array, found: Excess) -> Array:
    """`found.matrices`, also for leverages above one. Instruments can have them, and deletion still works."""
    if not (above := found.largest > 1 + NEAR_ONE).any():
        return found.matrices
    matrices = found.matrices.copy()
    matrices[above] = np.linalg.pinv(np.eye(K.shape[1]) - K[above], rcond=NEAR_ONE**1.5)
    return matrices


def _adjusted(effects: Array, hat: LowRank, found: Excess | None = None) -> Array:
    K = hat.right @ flip(hat.left)
    inner = _inverted(K, found or excess(K, 1.0)) @ (hat.right @ effects[:, :, None])
    return effects + (flip(inner) @ hat.left)[:, 0]


def shares_of(influence: Influence, groups: Groups, copies: Array) -> Array:
    """The share of the total weight that one copy of each unit has."""
    data = influence.data
    rows = ... if data.kept is None else data.kept
    sizes = np.bincount(groups.codes[rows], None if data.counts is None else data.counts[rows], groups.size)
    return sizes / sizes.sum() / copies


def _without_jacobians(influence: Influence, groups: Groups, copies: Array) -> Array:
    """The leverage is that of least squares on the design if there is one, and else that of a mean."""
    data, X = influence.data, influence.design()
    effects = influence.scores.totals(groups)[0] @ influence.inverse.T / copies[:, None]
    rows = ... if data.kept is None else data.kept
    counts = np.ones(data.size) if data.counts is None else data.counts[rows]
    if not isinstance(X, np.ndarray) or X.shape[1] != influence.k or Bread(gram(X, counts)).is_singular:
        return effects / (1 - shares_of(influence, groups, copies))[:, None]
    codes = groups.codes[rows]
    left = X @ Bread(gram(X, counts)).inverse * (counts / copies[codes])[:, None]
    order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
    starts = np.cumsum(sizes) - sizes
    for size in np.unique(sizes):
        members = np.flatnonzero(sizes == size)
        index = order[starts[members, None] + np.arange(size)]
        effects[members] = _adjusted(effects[members], LowRank(left[index], X[index]).compressed())
    return effects


def jackknife_factor(influence: Influence, count: int, by_rows: bool) -> float:
    """(G − 1)/G, which makes the sum of squares exact for a mean, and a factor for absorbed parameters.

    Where those have no part in the leverage, rows allow for them as HC1 does.
    """
    n, absorbed = influence.data.nobs, (influence.scores.k - influence.k) * (not has_leverage(influence))
    spare = n - influence.k
    return (count - 1) / count * (spare / max(spare - absorbed, 1) if by_rows and absorbed > 0 else 1.0)
