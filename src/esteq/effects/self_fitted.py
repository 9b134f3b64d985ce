"""Find the directions that only one unit can tell from the effects, as for one treated cluster.

Partialling spreads such a unit's leverage over the others, so it is not one. The unit still has much of it,
which makes it a suspect, and deleting each suspect in turn shows whether the bread loses a direction.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.groups import Groups
from esteq.data.lazy import if_at_hand
from esteq.effects.solution import Solution
from esteq.influence.base import SelfFitted
from esteq.linalg.matrices import scale_rows, unit_rows
from esteq.linalg.rank import SVD
from esteq.linalg.tolerances import NEGLIGIBLE_PART, TINY
from esteq.solve.root import Root
from esteq.system.block import Block
from esteq.system.system import System

# A unit that alone determines a contrast has most of its partialled leverage, unless it is most of the data.
_SUSPECT = 1 / 3
_SAMPLE_ROWS = 4000  # or 200 for each parameter
_SAMPLE_SHARE = 0.7  # a sample that misses such a unit has less than this share of the bread in its direction
_SAME_DIRECTION = 1e-3  # the angle under which two computed eigenvectors are one


def _leverages(beta: Array, inverse: Array, system: System) -> tuple[Array, Array]:
    """The trace of the partialled leverage of one copy of each stored row, and the sum of all the leverages."""
    traces = np.zeros(system.data.n)

    def of_block(block: Block) -> Array:
        total, own = 0.0, 0.0
        for left, right in zip(*block.factors[:2], strict=True):
            left = left @ -inverse.T
            own = own + np.einsum("ij,ij->i", left, right)
            total = total + scale_rows(left, block.freq).T @ right
        traces[block.rows] = own
        return np.asarray(total)

    return traces, system.reduce(beta, of_block)


class SelfFittedSearch:
    """For one root. The rows and any groups of them share one pass."""

    def __init__(self, root: Root, solution: Solution) -> None:
        self._root, self._solution, self._data = root, solution, root.system.data
        self._leverages = partial(_leverages, root.params, root.inverse)
        self._is_in_memory = if_at_hand(lambda: self._data.counted) is not None

    def __call__(self, groups: Groups | None, gap: float, cells: Any) -> SelfFitted | None:
        """`groups` are of the rows of the scores `cells`, which on Dask are sums by label."""
        if self._sample_is_spread(groups):
            return None
        root, found = self._root, []
        for unit, rows in self._suspect_rows() if groups is None else self._suspect_groups(groups, cells):
            values, vectors = np.linalg.eig(root.inverse @ self._bread_without(rows))
            lost = abs(values) <= max(gap, NEGLIGIBLE_PART)
            found += [(vector.real + vector.imag, unit) for vector in vectors.T[lost]]
        if not found:
            return None
        right, units = map(np.array, zip(*found, strict=True))
        # Two clusters can each be the only control of the other, and then have one direction between them.
        scaled = unit_rows(right / (np.sqrt(abs(root.inverse.diagonal())) + TINY))
        ranks = [SVD(scaled[: i + 1], tolerance=0, floor=_SAME_DIRECTION).rank for i in range(len(right))]
        new = np.diff([0, *ranks]) > 0
        return SelfFitted(right[new].T, root.bread.T @ right[new].T, units[new])

    @cached_property
    def _sample(self) -> tuple[Array, Array] | None:
        """Some rows and their traces, scaled up to the whole, if they have their share of the bread everywhere."""
        size = max(_SAMPLE_ROWS, 200 * self._root.k)
        if not self._is_in_memory or (sample := self._data.sample(size, above=10 * size)) is None:
            return None
        rows, factor = sample.counted, self._data.nobs / sample.nobs
        traces, total = self._leverages(self._root.system.only(rows))
        is_full = np.linalg.eigvals(factor * total).real.min() > _SAMPLE_SHARE
        return (rows, factor * traces[rows]) if is_full else None

    def _sample_is_spread(self, groups: Groups | None) -> bool:
        if self._sample is None:
            return False
        rows, traces = self._sample
        if groups is not None:
            freq = self._data.freq
            traces = np.bincount(groups.codes[rows], traces if freq is None else traces * freq[rows])
        return bool(traces.max() < _SUSPECT / 2)

    @cached_property
    def _traces(self) -> Callable[[System], Array]:
        """Gives those of any part of the data. In memory the only part is the whole, and they are kept."""
        leverages = self._leverages
        if not self._is_in_memory:
            return lambda system: leverages(system)[0]
        traces = leverages(self._root.system)[0]
        return lambda system: traces

    def _suspect_rows(self) -> list[tuple[int, Array]]:
        traces = self._traces

        def high(system: Any) -> list[int]:
            return (np.flatnonzero(traces(system) > _SUSPECT) + system.data.start).tolist()

        return [(row, np.array([row])) for row in self._root.system.map_reduce(high)]

    def _suspect_groups(self, groups: Groups, cells: Any) -> list[tuple[int, Array]]:
        """Each with the positions of its rows."""
        traces = self._traces

        def sums(system: Any, own: Any) -> Array:
            values, freq = traces(system), system.data.freq
            return np.bincount(groups.codes[own], values if freq is None else values * freq, groups.size)

        def rows_of(unit: int, system: Any, own: Any) -> list[Array]:
            return [np.flatnonzero(groups.codes[own] == unit) + system.data.start]

        suspects = np.flatnonzero(cells.add(sums) > _SUSPECT).tolist()
        return [(unit, np.concatenate(cells.add(partial(rows_of, unit)))) for unit in suspects]

    def _bread_without(self, rows: Array) -> Array:
        """S, with the effects partialled out of the other rows alone."""
        state, left = self._solution.state, self._root.system.left
        rest = state.on(state.data.without(rows))
        if rest.data.size <= 0:
            return np.zeros_like(self._root.bread)
        with np.errstate(all="ignore"):
            zeros = [np.zeros(len(alpha)) for alpha in rest.alphas]
            rest.bread.solve(zeros, state.bread.tolerance, 0.0, None)
            bread = -Solution(rest).sums.jacobian @ self._root.basis
        return bread if left is None else left @ bread
