"""The influence of averages over a fit's rows, in which the effects move with β and have errors of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.groups import Groups, cross, sum_by
from esteq.effects.chunks import Chunk
from esteq.effects.state import State
from esteq.influence.base import Component, Influence, Need
from esteq.influence.values import ValueInfluence
from esteq.linalg.matrices import gram, or_one

_NESTED = (
    "This average depends on the absorbed effects, whose error the covariance cannot tell: their scores sum "
    "to zero within its groups. The coefficients, and differences that the effects cancel from, have errors."
)
_VALUES_ALONE = (
    "of an average over absorbed effects only the influence values are known. Use HC0, HC1, clusters of kind CR0, "
    "CR1 or CR1S, HAC, DriscollKraay, Conley or Survey."
)


def through_effects(state: State, derivatives: Array, slopes: Mapping[Any, Array]) -> tuple[Array, Array]:
    """For statistics with these (rows, statistics) derivatives in each row's sum of effects: their gradients in β by
    way of the effects, and each row's influence on them at a fixed β, before its weight."""
    equations, bread = state.equations, state.bread
    columns = state.basis.columns(
        [slopes.get(key, 1.0) for key in equations.effects], equations.codes(state.data)
    )
    pairs = zip(equations.factors, columns, strict=True)
    sums = [sum_by(groups.codes, (derivatives.T * column).T, groups.size) for groups, column in pairs]
    solved, own = bread.table.transposed.solve(sums), np.zeros(derivatives.shape)

    def fill(chunk: Chunk) -> None:
        parts = zip(solved, chunk.codes, chunk.level_scores, strict=True)
        own[chunk.rows] = sum(by_level[codes] * scores[:, None] for by_level, codes, scores in parts)

    state.reduce(fill)
    return -np.sum([total.T @ U for total, U in zip(sums, bread.U, strict=True)], axis=0), own


class AverageInfluence(ValueInfluence):
    """Of the errors in the directions of a `fit`, followed by the effects' `own` part of some averages' errors."""

    def __init__(self, fit: Influence, own: Array, factors: Sequence[Groups]) -> None:
        values = fit.scores.gather() @ fit.inverse.T
        if (weights := fit.data.weights) is not None:
            values /= or_one(weights)[:, None]
        values = np.hstack([values, own])
        super().__init__(np.zeros(values.shape[1]), values, fit.data, count=fit.scores.k)
        self.scores.counted = fit.scores.counted  # type: ignore[method-assign]
        self.lacks, self.components = (
            dict.fromkeys(Need, _VALUES_ALONE),
            [Component(fit, self.basis[: fit.k].T)],
        )
        self._fit, self._own, self._factors = fit, own, factors

    def require_independent(self, units: Callable[[], Array | None]) -> None:
        self._fit.require_independent(units)

    def unseen(self, groups: Groups, totals: Array) -> list[tuple[Array, Array, str]]:
        """The effects' scores sum to zero in each level, so groups of whole levels hide that part of the variance."""
        data, k = self.data, self._fit.k
        copies = np.ones(data.n) if data.freq is None else data.freq
        weights = np.ones(data.n) if data.weights is None else data.weights
        shares = [_nested_share(levels, groups, copies * (weights > 0)) for levels in self._factors]
        directions = self.basis[k:]  # an average without an error of its own has none
        hidden = directions.T @ gram(self._own, copies * weights**2 * np.max(shares, axis=0)) @ directions
        return [(gram(totals), hidden, _NESTED)]


def _nested_share(levels: Groups, groups: Groups, copies: Array) -> Array:
    """For each row, the share of its level's pairs of rows that lie in one group, beyond that of random groups.

    That is 1 for a level that is nested in a group, and about 0 where levels and groups are crossed.
    """
    cells = cross(levels, groups)
    in_cell, in_level = np.bincount(cells.codes, copies), np.bincount(levels.codes, copies)
    together = np.bincount(levels.codes, copies * (in_cell[cells.codes] - 1))
    share, by_chance = together / or_one(in_level * (in_level - 1)), 1 / groups.size
    return np.maximum((share - by_chance) / (1 - by_chance), 0)[levels.codes]
