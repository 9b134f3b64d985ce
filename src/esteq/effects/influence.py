"""The influence of a root with absorbed effects.

Sandwiches need only the partialled scores and a count of the levels. Leverage needs more, since partialled
rows lack the effects' own part of it. `Widened` puts that back, exactly, where it is small enough.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.passes import Factors
from esteq.compiler.plain.agreement import spread_rows
from esteq.cov.base import Covariance
from esteq.cov.bootstrap import Bootstrap
from esteq.cov.cluster import clusters
from esteq.cov.jackknife import Jackknife
from esteq.cov.self_fitted import SelfFitted
from esteq.cov.small_sample import SmallSample
from esteq.cov.variance import NotEstimable, Variance
from esteq.data.groups import Groups
from esteq.data.lazy import if_at_hand
from esteq.effects.equations import Chunk
from esteq.effects.profile import Profile
from esteq.effects.result import Absorbed
from esteq.effects.state import Partialled
from esteq.errors import CovarianceError
from esteq.influence.base import Influence, Need
from esteq.influence.residuals import residual_sums
from esteq.influence.root import RootInfluence, SystemScores, require_unchanged
from esteq.influence.scores import Scores
from esteq.limits import MAX_BYTES
from esteq.linalg.matrices import dense, scale_rows
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.solve.root import Root
from esteq.system.dependence.check import require_independent
from esteq.system.system import Block, System

MAX_EXPLICIT = 1000  # levels that are given columns of their own; the work grows as the square
# A unit that alone determines a contrast has most of its partialled leverage, unless it is most of the data.
_SUSPECT = 1 / 3
_SAMPLE_ROWS = 4000
_SAMPLE_SHARE = 0.7  # a sample that misses such a unit has less than this share of the bread in its direction
_NO_LEVERAGE = "the absorbed effects have leverage too. Use 'HC1', 'CR1' or a Jackknife."


def _is_nested(inner: Groups, outer: Array, kept: Array | None) -> bool:
    codes, outer = (inner.codes, outer) if kept is None else (inner.codes[kept], outer[kept])
    outer_of = np.empty(inner.size, outer.dtype)
    outer_of[codes] = outer
    return bool((outer == outer_of[codes]).all())


def _traces(beta: Array, inverse: Array, all_copies: bool, system: System) -> Array:
    """The trace of each stored row's partialled leverage."""
    traces = np.zeros(system.n)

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
        profile, left = self.system.route.profile(self.beta), self.system.left  # type: ignore[attr-defined]
        U, V = profile.state.bread.U, profile.V

        def sums(chunk: Chunk) -> tuple[Any, ...]:
            (term, *others), rows = chunk.terms, Partialled(chunk, U, V)
            plain = [f for f, slope in enumerate(term.lefts) if isinstance(slope, float) and slope]
            if others or not plain:
                return np.nan, np.nan, np.nan
            slope = term.lefts[plain[0]]
            Z, r = rows.terms[0][0] * np.sign(slope), chunk.values[1][plain[0]] / abs(slope)
            if not (
                abs(rows.scores - Z * r[:, None]) <= NEGLIGIBLE_PART * abs(rows.scores).max(axis=0)
            ).all():
                return np.nan, np.nan, np.nan
            weights = np.ones(len(r)) if chunk.weights is None else chunk.weights
            return residual_sums(Z if left is None else Z @ left.T, r, weights, chunk.copies)

        if self.system.route.linear:
            if self.root is not None:
                require_unchanged(self.root)
            state = profile.state
            if np.isfinite((found := state.on(replace(state.support, data=self.data)).reduce(sums))[0]):
                return found, ()
        return super().residual_sums()

    def nested(self, ways: Sequence[Groups]) -> list[int]:
        """The factors each of whose levels lies in one group, of any of these groupings."""
        factors, kept = self.absorbed.equations.factors, self.data.kept
        return [f for f, own in enumerate(factors) if any(_is_nested(own, way.codes, kept) for way in ways)]

    def _nested_in_cells(self, ways: Sequence[Groups], cells: Any) -> list[int]:
        """The same on Dask, where the groups are of `cells`: a level is nested if its codes have no variance."""
        sizes = [groups.size for groups in self.absorbed.equations.factors]

        def moments(system: Any, own: Array) -> tuple[Array, ...]:
            rows = system.data.counted
            outer = [way.codes[own[rows]] + 0.0 for way in ways]
            return tuple(
                np.array([[np.bincount(codes[rows], x**power, size) for x in outer] for power in range(3)])
                for codes, size in zip(system.data.codes, sizes, strict=True)
            )

        found = enumerate(cells.add(moments))
        return [
            f for f, (n, x, xx) in found if (xx == n * np.round(x / np.maximum(n, 1)) ** 2).all(axis=1).any()
        ]

    def counted(self, ways: Sequence[Groups], cells: Any = None) -> int:
        """The parameters that CR1S counts: as in fixest, nested levels count as one constant."""
        nested = self.nested(ways) if cells is None else self._nested_in_cells(ways, cells)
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
    def profile(self) -> Profile:
        return self.system.route.profile(self.source.params)  # type: ignore[attr-defined]

    @property
    def deletion_is_linear(self) -> bool:
        return False

    def require_independent(self, units: Callable[[], Array | None]) -> None:
        state = self.profile.state
        own = System(state.equations.route_at(state.alphas), state.support.data)
        theta = state.equations.theta(state.beta)
        require_independent(replace(own, influence_rows=self.system.influence_rows), theta, units)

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
        scale = np.sqrt(abs(self.inverse.diagonal())) + 1e-300
        scaled = right / scale / np.linalg.norm(right / scale, axis=1, keepdims=True)
        ranks = [np.linalg.matrix_rank(scaled[: i + 1], NEGLIGIBLE_PART**0.5) for i in range(len(right))]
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
        data, size = self.data, max(_SAMPLE_ROWS, 200 * self.k)
        if data.size < 10 * size:
            return False
        rows = spread_rows(data.size, size)
        sample = self.system.only(rows if data.kept is None else data.kept[rows])
        factor = data.nobs / sample.nobs
        shares = np.linalg.eigvals(-factor * self.inverse @ sample.jacobian(self.source.params))
        traces = _traces(self.source.params, self.inverse, groups is not None, sample)[sample.kept]
        traces = traces if groups is None else np.bincount(groups.codes[sample.kept], traces)
        return bool(shares.real.min() > _SAMPLE_SHARE and factor * traces.max() < _SUSPECT / 2)

    def _bread_without(self, rows: Array) -> Array:
        """S, with the effects partialled out of the other rows alone."""
        state, left = self.profile.state, self.system.left
        rest = state.on(replace(state.support, data=state.support.data.without(rows)))
        if rest.support.data.size <= 0:
            return np.zeros_like(self.bread)
        with np.errstate(all="ignore"):
            rest.bread.solve([np.zeros(len(alpha)) for alpha in rest.alphas], state.bread.tolerance, 0.0)
            bread = -Profile(rest).sums_of_all.jacobian @ self.basis
        return bread if left is None else left @ bread

    # Leverage.

    def widened(self, covariance: Covariance) -> Widened | None:
        """The influence with the effects' leverage, for a covariance that needs it or gains by it."""
        needs = Need.LEVERAGE in covariance.needs
        gains = (
            isinstance(covariance, SmallSample)
            or (isinstance(covariance, Jackknife) and self.system.route.linear and self.source.refit is None)
            or (isinstance(covariance, Bootstrap) and covariance.kind == "wild")
        )
        if not (needs or gains):
            return None
        why, instead = "the leverage of effects needs all their rows", "Use HC0, HC1, CR0, CR1 or CR1S."
        self.data.require_all_rows(repr(covariance), why, instead, CovarianceError)
        columns = covariance._role("cluster", self.data)
        if (
            len(columns) > 1
            or getattr(covariance, "kind", None) == "FG"
            or (columns and not needs and "strata" in covariance.columns)
        ):
            return None
        table = self.profile.state.bread.table
        eliminated = self.scores.nested([clusters(columns[0], self.data)]) if columns else table.first
        explicit = [f for f in range(len(table.factors)) if f not in eliminated]
        count = sum(table.factors[f].size for f in explicit)
        if count <= MAX_EXPLICIT and 8 * count * self.data.rows.n <= MAX_BYTES / 4:
            return Widened(self, eliminated, explicit, by_rows=not columns)
        if not needs:
            return None
        which = "are not nested in the clusters" if columns else "are beside the largest factor"
        raise CovarianceError(
            f"{covariance!r} needs the exact leverage of the effects, and {count:,} levels {which}: too many for "
            f"{self.data.rows.n:,} rows. Use {'CR1 or CR1S' if columns else 'HC1'}, or a Bootstrap."
        )


def _beside(first: Array, size: int) -> Array:
    """A matrix with an identity after it on the diagonal."""
    return np.block([[first, np.zeros((len(first), size))], [np.zeros((size, first.shape[1])), np.eye(size)]])


class _WideBlock:
    def __init__(self, block: Block, influence: Widened) -> None:
        self.rows, self.weights, self.freq = block.rows, block.weights, block.freq
        self._block, self._influence = block, influence

    @cached_property
    def _extra(self) -> tuple[Array, Array, Array]:
        return self._influence.columns(self.rows)

    @cached_property
    def scores(self) -> Array:
        return np.hstack([self._block.scores, scale_rows(self._extra[0], self.weights)])

    @cached_property
    def factors(self) -> Factors:
        (left, right, predictors), (_, more_left, more_right) = self._block.factors, self._extra
        more_left = scale_rows(more_left, self.weights)
        return Factors(
            np.concatenate([left, more_left], 2), np.concatenate([right, more_right], 2), predictors
        )


class _WideScores(Scores):
    def __init__(self, narrow: PartialledScores, reduce: Callable[..., Any], extra: int) -> None:
        super().__init__(narrow.data, reduce, narrow.k)
        self._narrow, self._extra = narrow, extra

    def _require_room(self, rows: int) -> None:
        pass  # it has been checked

    def bread(self, multipliers: Array) -> Array | None:
        return _beside(self._narrow.bread(multipliers), self._extra)  # type: ignore[arg-type]

    def deterministic(self, combinations: Array) -> Array:
        own = combinations[:, : combinations.shape[1] - self._extra]
        return self._narrow.deterministic(own) | ~own.any(axis=1)


class Widened(Influence):
    """β's directions, followed by dummies for the `explicit` factors, from which the `eliminated` are partialled.

    An effect that is nested in a cluster has a leverage of one there, and so drops out of CR2 and CR3
    (Pustejovsky and Tipton, 2018). Where the units are rows, the largest factor is eliminated, and each row's
    own level of it has the last directions. The bread is block diagonal, and the identity beside S.
    """

    def __init__(
        self, narrow: EffectsInfluence, eliminated: list[int], explicit: list[int], by_rows: bool
    ) -> None:
        self.narrow, self._eliminated, self._explicit, self._by_rows = narrow, eliminated, explicit, by_rows
        self._table = table = narrow.profile.state.bread.table
        self._starts = np.cumsum([0, *(table.factors[g].size for g in explicit)])
        self._left = self._right = np.zeros((0, 0))
        if explicit:
            self._partial_dummies()
        extra = self._right.shape[1] + len(eliminated) * by_rows

        def reduce(f: Callable[..., Any], *aligned: Any) -> Any:
            return narrow.scores.reduce(lambda block, *slices: f(_WideBlock(block, self), *slices), *aligned)

        params, total = (np.append(x, np.zeros(extra)) for x in (narrow.params, narrow.total))
        matrices = (_beside(x, extra) for x in (narrow.basis, narrow.bread, narrow.inverse))
        super().__init__(_WideScores(narrow.scores, reduce, extra), params, *matrices, total)  # type: ignore[call-arg]
        self.lacks = {need: why for need, why in narrow.lacks.items() if need is not Need.LEVERAGE}
        self.withheld, self._extra = narrow.withheld, extra

    def _partial_dummies(self) -> None:
        table, explicit, eliminated = self._table, self._explicit, self._eliminated
        schur = np.block([[dense(table.table(g, h)) for h in explicit] for g in explicit])
        scale = np.sqrt(abs(schur.diagonal()))
        scale[scale == 0] = 1
        self._U = self._V = []
        if eliminated:
            inner = table.only(eliminated)
            down = [np.hstack([dense(table.table(f, g)) for g in explicit]) for f in eliminated]
            across = [np.hstack([dense(table.table(g, f)).T for g in explicit]) for f in eliminated]
            self._U = inner.solve(down)
            self._V = self._U if table.symmetric else inner.transposed.solve(across)
            schur -= sum(x.T @ U for x, U in zip(across, self._U, strict=True))
        left, values, right = np.linalg.svd(schur / scale / scale[:, None])
        kept = values > max(NEGLIGIBLE_PART**1.5, 100 * table.error)
        self._left, self._right = (
            x / np.sqrt(values[kept]) / scale[:, None] for x in (left[:, kept], right[kept].T)
        )

    def columns(self, rows: Array) -> tuple[Array, Array, Array]:
        """The further columns of the scores and of the left and right factors, without weights."""
        chunk = self.narrow.profile.partialled(rows).chunk
        terms, size = chunk.terms, len(rows)

        def spread(
            entries: list[Any], by_level: list[Array], basis: Array, last: Callable[[Array], Array]
        ) -> Array:
            entries = [np.broadcast_to(x, size) for x in entries]
            dummies = np.zeros((size, self._starts[-1]))
            for g, start in zip(self._explicit, self._starts, strict=False):
                dummies[np.arange(size), start + chunk.codes[g]] = entries[g]
            for f, fitted in zip(self._eliminated, by_level, strict=False):
                dummies -= fitted[chunk.codes[f]] * entries[f][:, None]
            own = [last(np.column_stack([entries[f] for f in self._eliminated]))] if self._by_rows else []
            return np.hstack([dummies @ basis, *own])

        def through_inverse(right: Array) -> Array:
            return np.einsum("if,ifg->ig", right, self._table.first_inverse[chunk.codes[self._eliminated[0]]])

        U, V = (self._U, self._V) if self._explicit else ([], [])
        return (
            spread(chunk.values[1], V, self._left, np.asarray),
            np.array([spread(term.lefts, V, self._left, np.asarray) for term in terms]),
            np.array([spread(term.rights, U, self._right, through_inverse) for term in terms]),
        )

    def narrowed(self, variance: Variance) -> Variance:
        """A variance in β's directions alone."""
        k, p, replicates, shifts = (
            self.narrow.k,
            len(self.narrow.params),
            variance.replicates,
            variance.shifts,
        )
        parts = [
            NotEstimable(seen[:k, :k], floor[:k, :k], why) for seen, floor, why in variance.not_estimable
        ]
        return replace(
            variance,
            matrix=variance.matrix[:k, :k],
            not_estimable=tuple(parts),
            replicates=None if replicates is None else replicates[:, :p],
            shifts=None if shifts is None else shifts[:, :k],
            degrees=variance.degrees and variance.degrees.narrowed(k),
        )

    def magnitude(self) -> Array:
        return np.append(self.narrow.magnitude(), np.zeros(self._extra))

    def require_independent(self, units: Callable[[], Array | None]) -> None:
        self.narrow.require_independent(units)

    def self_fitted(self, groups: Groups | None, gap: float, scores: Any = None) -> SelfFitted | None:
        if (found := self.narrow.self_fitted(groups, gap)) is None:
            return None
        right, left = (np.pad(x, ((0, self._extra), (0, 0))) for x in (found.right, found.left))
        return found._replace(right=right, left=left)

    def information(self) -> Array | str:
        information = self.narrow.information()
        if not self.narrow.profile.state.bread.symmetric and not isinstance(information, str):
            return "The bread is not symmetric in the effects."
        return information if isinstance(information, str) else _beside(information, self._extra)

    @property
    def deletion_is_linear(self) -> bool:
        return self.narrow.system.route.linear and self.narrow.source.refit is None

    def refits(
        self, multipliers: Callable[[int], Array], count: int, workers: int | None, label: str
    ) -> tuple[Array, dict[int, str]]:
        estimates, failures = self.narrow.refits(multipliers, count, workers, label)
        return np.pad(estimates, ((0, 0), (0, self._extra))), failures
