"""What leaving out each unit does to the estimates, and the small-sample variance that is made of it.

Plain influence values give too small a variance, and deleted ones too large a one (Efron and Stein, 1981).
Rows take the deleted values, since their heavy tails need the margin. Clusters take the mean of the two,
which to first order in the leverage is CR2, and exists for any leverage.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.degrees import Degrees
from esteq.cov.leverage import batches, by_size, row_hats, row_scores
from esteq.data.groups import Groups, compact
from esteq.influence.base import Influence, Need
from esteq.influence.scores import Block
from esteq.limits import require_memory
from esteq.linalg.bread import Bread
from esteq.linalg.low_rank import LowRank, flip
from esteq.linalg.matrices import gram, scale_rows
from esteq.linalg.power import NEAR_ONE, Excess, excess

_DROPPED = 1e-10  # a singular value of I − H that is this share of the largest belongs to a leverage of one


def has_leverage(influence: Influence) -> bool:
    return not (Need.LEVERAGE in influence.lacks or Need.DERIVATIVES in influence.lacks)


class Deletion:
    """`effects` are the estimates less those without each unit, to one Newton step: (I − Hg)⁻¹A⁻¹ψg.

    They are for one copy of a unit. What a unit alone determines stays where it is.
    """

    def __init__(self, influence: Influence, groups: Groups, copies: Array) -> None:
        data = influence.data
        require_memory(data.n * influence.k, "The effect of each unit", "Use 'HC1' or CR1.")
        self._copies, self._by_rows = copies, round(copies.sum()) == data.nobs
        if self._by_rows and has_leverage(influence):
            self.effects = _of_rows(influence, groups)
            return
        self._plain = influence.scores.totals(groups)[0] @ influence.inverse.T / copies[:, None]
        self._roots, self._owners = _scatter(influence, groups)
        self.effects, self._deleted_roots = self._plain.copy(), self._roots.copy()
        ranks = np.bincount(self._owners)
        starts = np.cumsum(ranks) - ranks
        for members, hat, matrices, scale in _leverages(influence, groups, copies):
            index = starts[members, None] + np.arange(ranks[members[0]])
            both = np.concatenate([self._plain[members, None], self._roots[index]], axis=1)
            both += flip(matrices @ (hat.right @ flip(both / scale))) @ hat.left * scale
            self.effects[members], self._deleted_roots[index] = both[:, 0], both[:, 1:]
        if not has_leverage(influence) and _design(influence) is None:  # the leverage of a mean
            rest = 1 - shares_of(influence, groups, copies)[:, None]
            self.effects, self._deleted_roots = self._plain / rest, self._roots / rest[self._owners]
        if not has_leverage(influence) and influence.parts:
            self.effects = _fit_by_fit(influence, groups, self._by_rows)
        elif self._by_rows:  # such a leverage leaves out any absorbed parameters, so count them as HC1 does
            factor = (data.nobs - influence.k) / max(data.nobs - influence.scores.k, 1)
            self.effects *= np.sqrt(max(factor, 1))

    def degrees(self) -> Degrees:
        """The effects whose sum of squares is the variance. Their factor makes it exact for a mean of equal units."""
        count = self._copies.sum()
        if not self._by_rows:
            factor = np.sqrt(count * (count - 1)) / (2 * count - 1)
            roots = self._roots + self._deleted_roots
            return Degrees(factor * (self._plain + self.effects), self._copies, roots, self._owners)
        return Degrees(np.sqrt((count - 1) / count) * self.effects, self._copies)


def _of_rows(influence: Influence, groups: Groups) -> Array:
    def of_block(block: Block, codes: Array) -> list[tuple[Array, Array]]:
        left, right, K = row_hats(block, influence.inverse)
        return [(codes, row_scores(block, left, right, _inverted(K, excess(K, 1.0))))]

    effects = np.empty((groups.size, influence.k))
    for codes, scores in influence.scores.reduce(of_block, groups.codes):
        effects[codes] = scores @ influence.inverse.T
    return effects


def _fit_by_fit(influence: Influence, groups: Groups, by_rows: bool) -> Array:
    """The effects of joined fits, each by whatever leverage it has, where some has none in its Jacobian."""
    effects, counted = np.zeros((groups.size, influence.k)), influence.data.counted
    for part, component in zip(influence.parts, influence.components, strict=True):
        data = part.influence.data
        own = compact(np.arange(data.n) if by_rows else part.own(groups.codes), data.kept)
        copies = data.freq[data.counted] if by_rows and data.freq is not None else np.ones(own.size)
        moves = Deletion(part.influence, own, copies).effects @ component.loading.T
        # The copies of one of its rows may lie in several joint rows.
        rows = counted if part.rows is None else part.rows[counted]
        has = np.isin(rows, data.counted)
        units, first = np.unique(groups.codes[counted[has]], return_index=True)
        effects[units] += moves[own.codes[rows[has][first]]]
    return effects


def _scatter(influence: Influence, groups: Groups) -> tuple[Array, Array]:
    """At most k rows for each unit with the same sum of squares as its rows' influence, and their units in order."""
    data, roots, owners = influence.data, [], []
    values = scale_rows(influence.scores.gather(), None if data.freq is None else np.sqrt(data.freq))
    values = (values if data.kept is None else values[data.kept]) @ influence.inverse.T
    for members, index in by_size(groups.codes[influence.data.counted]):
        own: Any = values[index] if index.shape[1] <= influence.k else np.linalg.qr(values[index], mode="r")
        roots.append(own.reshape(-1, influence.k))
        owners.append(np.repeat(members, own.shape[1]))
    order = np.argsort(np.concatenate(owners), kind="stable")
    return np.concatenate(roots)[order], np.concatenate(owners)[order]


def _leverages(
    influence: Influence, groups: Groups, copies: Array
) -> Iterator[tuple[Array, LowRank, Array, Any]]:
    """Batches of units with their Hg = LᵀR, (I − RLᵀ)⁻¹, and the unit of each direction.

    Where rows have no Jacobians, the leverage of least squares on the design stands in, if there is one.
    """
    if has_leverage(influence):
        parts, scale = batches(influence, groups, 1.0)
        for part in parts:
            yield part.members, part.hat, _inverted(part.hat.right @ flip(part.hat.left), part.excess), scale
    elif (found := _design(influence)) is not None:
        X, left = found
        for members, index in by_size(groups.codes[influence.data.counted]):
            hat = LowRank(left[index] / copies[members, None, None], X[index]).compressed()
            K = hat.right @ flip(hat.left)
            yield members, hat, _inverted(K, excess(K, 1.0)), 1.0


def _design(influence: Influence) -> tuple[Array, Array] | None:
    """X and WX(XᵀWX)⁻¹."""
    data, X = influence.data, influence.design()
    if not isinstance(X, np.ndarray) or X.shape[1] != influence.k:
        return None
    counts = None if data.counts is None else data.counts[data.counted]
    bread = Bread(gram(X, counts))
    return None if bread.is_singular else (X, scale_rows(X @ bread.inverse, counts))


def _inverted(K: Array, found: Excess) -> Array:
    """`found.matrices`, also for leverages above one. Instruments can have them, and deletion still works."""
    if not (above := found.largest > 1 + NEAR_ONE).any():
        return found.matrices
    matrices = found.matrices.copy()
    matrices[above] = np.linalg.pinv(np.eye(K.shape[1]) - K[above], rcond=_DROPPED)
    return matrices


def shares_of(influence: Influence, groups: Groups, copies: Array) -> Array:
    """The share of the total weight that one copy of each unit has."""
    data, rows = influence.data, influence.data.counted
    sizes = np.bincount(groups.codes[rows], None if data.counts is None else data.counts[rows], groups.size)
    return sizes / sizes.sum() / copies
