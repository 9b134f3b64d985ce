"""The influence of a root with absorbed effects: the partialled scores, and a count of the levels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.self_fitted import SelfFitted
from esteq.data.groups import Groups
from esteq.data.lazy import if_at_hand
from esteq.effects.leverage import Widened, widened
from esteq.effects.partialled import Partialled
from esteq.effects.result import Absorbed
from esteq.effects.solution import Solution
from esteq.influence.base import Need
from esteq.influence.residuals import residual_sums
from esteq.influence.root import RootInfluence, SystemScores, require_unchanged
from esteq.influence.scores import Scores
from esteq.linalg.matrices import scale_rows
from esteq.linalg.rank import SVD
from esteq.linalg.tolerances import NEGLIGIBLE_PART, TINY
from esteq.solve.root import Root
from esteq.system.dependence.check import require_independent
from esteq.system.system import Block, System

# A unit that alone determines a contrast has most of its partialled leverage, unless it is most of the data.
_SUSPECT = 1 / 3
_SAMPLE_ROWS = 4000  # or 200 for each parameter
_SAME_DIRECTION = 1e-3  # the angle under which two computed eigenvectors are one
_SAMPLE_SHARE = 0.7  # a sample that misses such a unit has less than this share of the bread in its direction
_NO_LEVERAGE = "the absorbed effects have leverage too. Use 'HC1', 'CR1' or a Jackknife."


def _traces(beta: Array, inverse: Array, all_copies: bool, system: System) -> Array:
    """The trace of each stored row's partialled leverage."""
    traces = np.zeros(system.data.n)

    def fill(block: Block) -> None:
        left, right, _ = block.factors
        own = np.einsum("rij,rij->i", left, right @ -inverse)
        traces[block.rows] = own * block.freq if all_copies and block.freq is not None else own

    system.reduce(beta, fill)
    return traces


class PartialledScores(SystemScores):
    """Their `k` counts the levels too, which takes a solve and so waits until it is needed."""

    @property
    def absorbed(self) -> Absorbed:
        return self.system.route.result  # type: ignore[attr-defined]

    @property
    def k(self) -> int:
        return self.system.k + self.absorbed.count

    @k.setter
    def k(self, value: int) -> None:
        pass

    def add(self, f: Callable[[System, Any], Any]) -> Any:
        """`f(system, cells)`, as for collapsed scores. Here each row is a cell of its own."""
        return f(self.system, slice(None))

    def _require_room(self, rows: int) -> None:
        Scores(self.data, self.reduce, self.system.k)._require_room(rows)

    def residual_sums(self) -> tuple[tuple[float, float, Array], tuple[str, ...]]:
        """An effect's own equation is the residual, which the partialled scores alone would not always show."""
        route: Any = self.system.route
        left = self.system.left

        def sums(rows: Partialled) -> tuple[Any, ...]:
            chunk, (term, *others) = rows.chunk, rows.chunk.terms
            plain = [f for f, slope in enumerate(term.lefts) if isinstance(slope, float) and slope]
            if others or not plain:
                return np.nan, np.nan, np.nan
            slope, scores = term.lefts[plain[0]], rows.scores.dense
            Z, r = rows.terms[0][0].dense * np.sign(slope), chunk.level_scores[plain[0]] / abs(slope)
            if not (abs(scores - Z * r[:, None]) <= NEGLIGIBLE_PART * abs(scores).max(axis=0)).all():
                return np.nan, np.nan, np.nan
            weights = np.ones(len(r)) if chunk.weights is None else chunk.weights
            return residual_sums(Z if left is None else Z @ left.T, r, weights, chunk.copies)

        if route.linear:
            if self.root is not None:
                require_unchanged(self.root)
            if np.isfinite((found := route.solution(self.beta).reduce(sums, self.data))[0]):
                return found, ()
        return super().residual_sums()

    def nested(self, ways: Sequence[Groups], cells: Any = None) -> list[int]:
        """The factors each of whose levels lies in one group, of any of these groupings of the rows or the `cells`."""
        equations = self.absorbed.equations

        def extremes(system: System, own: Any) -> tuple[list[Array], ...]:
            """For each factor and grouping: the largest of each level's groups, and of their negatives."""
            rows = system.data.counted
            groups = [[way.codes[own][rows], -way.codes[own][rows]] for way in ways]
            found = [
                np.full((len(ways), 2, factor.size), -len(ways[0].codes)) for factor in equations.factors
            ]
            for largest, codes in zip(found, equations.codes(system.data), strict=True):
                for way, side in np.ndindex(len(ways), 2):
                    np.maximum.at(largest[way, side], codes[rows], groups[way][side])
            return tuple([largest] for largest in found)

        ranges = (np.max(parts, axis=0).sum(axis=1) for parts in (cells or self).add(extremes))
        return [f for f, by_way in enumerate(ranges) if (by_way <= 0).all(axis=1).any()]

    def counted(self, ways: Sequence[Groups], cells: Any = None) -> int:
        """The parameters that CR1S counts: as in fixest, nested levels count as one constant."""
        nested = self.nested(ways, cells)
        return self.k - (max(self.absorbed.count_of(nested) - 1, 0) if nested else 0)

    def bread(self, multipliers: Array) -> Array | None:
        def part(block: Block, times: Array) -> Array:
            left, right, _ = block.factors
            times = times if block.freq is None else times * block.freq
            return -np.tensordot(scale_rows(left, times), right, ((0, 1), (0, 1)))

        return self.system.reduce(self.beta, part, multipliers)


class EffectsInfluence(RootInfluence):
    scores: PartialledScores

    def __init__(self, root: Root, estimate: Array | None = None) -> None:
        super().__init__(root, estimate)
        self.scores = PartialledScores(root.system, root.params, root)
        self.lacks = {**self.lacks, Need.LEVERAGE: _NO_LEVERAGE}

    @cached_property
    def solution(self) -> Solution:
        return self.system.route.solution(self.source.params)  # type: ignore[attr-defined]

    @property
    def deletion_is_linear(self) -> bool:
        return False

    def require_independent(self, units: Callable[[], Array | None]) -> None:
        state = self.solution.state
        route = state.equations.route
        route = state.equations.route_at(state.offsets) if route.may_mix else route
        own = System(route, state.data, influence_rows=self.system.influence_rows)
        require_independent(own, state.equations.theta(state.beta), units)

    # Units that fit themselves.

    def self_fitted(self, groups: Groups | None, gap: float, scores: Any = None) -> SelfFitted | None:
        """A direction that no other unit can tell from the effects, as for one treated cluster.

        Partialling spreads such a unit's leverage over the others, so each suspect is deleted in turn.
        """
        if if_at_hand(partial(self._sample_is_spread, groups)):
            return None
        found = []
        for unit, rows in self._suspects(groups, scores or self.scores):
            values, vectors = np.linalg.eig(self.inverse @ self._bread_without(rows))
            lost = abs(values) <= max(gap, NEGLIGIBLE_PART)
            found += [(vector.real + vector.imag, unit) for vector in vectors.T[lost]]
        if not found:
            return None
        right, units = map(np.array, zip(*found, strict=True))
        # Two clusters can each be the only control of the other, and then have one direction between them.
        scale = np.sqrt(abs(self.inverse.diagonal())) + TINY
        scaled = right / scale / np.linalg.norm(right / scale, axis=1, keepdims=True)
        ranks = [SVD(scaled[: i + 1], tolerance=0, floor=_SAME_DIRECTION).rank for i in range(len(right))]
        new = np.diff([0, *ranks]) > 0
        return SelfFitted(right[new].T, self.bread.T @ right[new].T, units[new])

    def _suspects(self, groups: Groups | None, cells: Any) -> list[tuple[int, Array]]:
        """The units with much of the partialled leverage, each with the positions of its rows."""
        traces = partial(_traces, self.source.params, self.inverse, groups is not None)
        if groups is None:

            def high(system: Any) -> list[int]:
                return (np.flatnonzero(traces(system) > _SUSPECT) + system.data.start).tolist()

            return [(row, np.array([row])) for row in self.system.map_reduce(high)]

        def add(f: Callable[[Any, Array], Any]) -> Any:
            return cells.add(lambda system, own: f(system, groups.codes[own]))

        def rows_of(unit: int, system: Any, codes: Array) -> list[Array]:
            return [np.flatnonzero(codes == unit) + system.data.start]

        totals = add(lambda system, codes: np.bincount(codes, traces(system), groups.size))
        return [
            (unit, np.concatenate(add(partial(rows_of, unit))))
            for unit in np.flatnonzero(totals > _SUSPECT).tolist()
        ]

    def _sample_is_spread(self, groups: Groups | None) -> bool:
        """Whether a sample of rows has its share of the bread in every direction, from many units."""
        size = max(_SAMPLE_ROWS, 200 * self.k)
        if (rows := self.data.sample(size, above=10 * size)) is None:
            return False
        sample, factor = self.system.only(rows.counted), self.data.nobs / rows.nobs
        shares = np.linalg.eigvals(-factor * self.inverse @ sample.jacobian(self.source.params))
        traces = _traces(self.source.params, self.inverse, groups is not None, sample)[rows.counted]
        traces = traces if groups is None else np.bincount(groups.codes[rows.counted], traces)
        return bool(shares.real.min() > _SAMPLE_SHARE and factor * traces.max() < _SUSPECT / 2)

    def _bread_without(self, rows: Array) -> Array:
        """S, with the effects partialled out of the other rows alone."""
        state, left = self.solution.state, self.system.left
        rest = state.on(state.data.without(rows))
        if rest.data.size <= 0:
            return np.zeros_like(self.bread)
        with np.errstate(all="ignore"):
            rest.bread.solve(
                [np.zeros(len(alpha)) for alpha in rest.alphas], state.bread.tolerance, 0.0, None
            )
            bread = -Solution(rest).sums.jacobian @ self.basis
        return bread if left is None else left @ bread

    def widened(self, covariance: Covariance) -> Widened | None:
        return widened(self, covariance)
