"""The influence of a root with absorbed effects: the partialled scores, and a count of the levels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.data.groups import Groups
from esteq.effects.leverage import Widened, widened
from esteq.effects.partialled import Partialled
from esteq.effects.result import Absorbed
from esteq.effects.self_fitted import SelfFittedSearch
from esteq.effects.solution import Solution
from esteq.influence.base import Need
from esteq.influence.residuals import residual_sums
from esteq.influence.root import RootInfluence, SystemScores, require_unchanged
from esteq.influence.scores import Scores
from esteq.linalg.matrices import scale_rows
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.solve.root import Root
from esteq.system.dependence.check import require_independent
from esteq.system.system import Block, System

_NO_LEVERAGE = "the absorbed effects have leverage too. Use 'HC1', 'CR1' or a Jackknife."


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

    @cached_property
    def find_self_fitted(self) -> SelfFittedSearch:  # type: ignore[override]
        return SelfFittedSearch(self.source, self.solution)

    def widened(self, covariance: Covariance) -> Widened | None:
        return widened(self, covariance)
