"""The effects' own part of the leverage, which partialled rows lack. It is put back exactly, as further directions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._once import once
from esteq._types import Array
from esteq.compiler.passes import Factors
from esteq.cov.base import Covariance
from esteq.cov.bootstrap import Bootstrap
from esteq.cov.cluster import clusters
from esteq.cov.jackknife import Jackknife
from esteq.cov.small_sample import SmallSample
from esteq.cov.variance import Variance
from esteq.data.groups import Groups
from esteq.effects.solution import PartialledRows
from esteq.errors import CovarianceError
from esteq.influence.base import Influence, Need, SelfFitted
from esteq.influence.scores import Scores
from esteq.limits import MAX_BYTES
from esteq.linalg.cross_table import ByLevel
from esteq.linalg.matrices import dense, scale_rows
from esteq.linalg.rank import SVD
from esteq.system.system import Block

if TYPE_CHECKING:
    from esteq.effects.influence import EffectsInfluence, PartialledScores

_MAX_EXPLICIT = 1000  # levels that are given columns of their own; the work grows as the square
_REDUNDANT = 1e-9  # an eigenvalue of those levels' block, beside a diagonal of one


def widened(influence: EffectsInfluence, covariance: Covariance) -> Widened | None:
    """The influence with the effects' leverage, for a covariance that needs it or gains by it."""
    needs, data = Need.LEVERAGE in covariance.needs, influence.data
    gains = (
        isinstance(covariance, SmallSample)
        or (
            isinstance(covariance, Jackknife)
            and influence.system.route.linear
            and influence.source.refit is None
        )
        or (isinstance(covariance, Bootstrap) and covariance.kind == "wild")
    )
    if not (needs or gains):
        return None
    why, instead = "the leverage of effects needs all their rows", "Use HC0, HC1, CR0, CR1 or CR1S."
    data.require_all_rows(repr(covariance), why, instead, CovarianceError)
    columns = covariance._role("cluster", data)
    is_stratified = bool(columns) and not needs and bool(covariance._named("strata"))
    if len(columns) > 1 or is_stratified or getattr(covariance, "kind", None) == "FG":
        return None
    table = influence.solution.state.bread.table
    eliminated = influence.scores.nested([clusters(columns[0], data)]) if columns else table.first
    explicit = [f for f in range(len(table.factors)) if f not in eliminated]
    count = sum(table.factors[f].size for f in explicit)
    if count <= _MAX_EXPLICIT and 8 * count * data.n <= MAX_BYTES / 4:
        return Widened(influence, eliminated, explicit, by_rows=not columns)
    if not needs:
        return None
    which = "are not nested in the clusters" if columns else "are beside the largest factor"
    raise CovarianceError(
        f"{covariance!r} needs the exact leverage of the effects, and {count:,} levels {which}: too many for "
        f"{data.n:,} rows. Use {'CR1 or CR1S' if columns else 'HC1'}, or a Bootstrap."
    )


def _beside(first: Array, size: int) -> Array:
    """A matrix with an identity after it on the diagonal."""
    return np.block([[first, np.zeros((len(first), size))], [np.zeros((size, first.shape[1])), np.eye(size)]])


class _WideBlock:
    def __init__(self, block: Block, influence: Widened) -> None:
        self.rows, self.weights, self.freq = block.rows, block.weights, block.freq
        self._block, self._influence = block, influence

    @once
    def _extra(self) -> tuple[Array, Array, Array]:
        return self._influence.columns(self.rows)

    @once
    def scores(self) -> Array:
        return np.hstack([self._block.scores, scale_rows(self._extra[0], self.weights)])

    @once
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
        self._table = table = narrow.solution.state.bread.table
        self._rows = PartialledRows(narrow.solution, narrow.solution.state.data)
        self._starts = np.cumsum([0, *(table.factors[g].size for g in explicit)])
        self._U: ByLevel = []
        self._V: ByLevel = []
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
        """Find U and V of the dummies, and bases of their equations and directions in which their bread is one."""
        table, explicit, eliminated = self._table, self._explicit, self._eliminated
        schur = np.block([[dense(table.table(g, h)) for h in explicit] for g in explicit])
        scale = np.sqrt(abs(schur.diagonal()))
        if eliminated:
            inner = table.only(eliminated)
            down = [np.hstack([dense(table.table(f, g)) for g in explicit]) for f in eliminated]
            across = [np.hstack([dense(table.table(g, f)).T for g in explicit]) for f in eliminated]
            self._U = inner.solve(down)
            self._V = self._U if table.symmetric else inner.transposed.solve(across)
            schur -= sum(x.T @ U for x, U in zip(across, self._U, strict=True))
        parts = SVD(schur, scale, scale, tolerance=0, floor=max(_REDUNDANT, 100 * table.error))
        self._left, self._right = (
            x / np.sqrt(parts.values) / parts.rows[:, None] for x in (parts.U, parts.V)
        )

    def columns(self, rows: Array) -> tuple[Array, Array, Array]:
        """The further columns of the scores and of the left and right factors, without weights."""
        chunk = self._rows.chunk(rows)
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

        U, V = self._U, self._V
        return (
            spread(chunk.level_scores, V, self._left, np.asarray),
            np.array([spread(term.lefts, V, self._left, np.asarray) for term in terms]),
            np.array([spread(term.rights, U, self._right, through_inverse) for term in terms]),
        )

    def narrowed(self, variance: Variance) -> Variance:
        """A variance in β's directions alone."""
        return variance.narrowed(np.arange(self.narrow.k), np.arange(len(self.narrow.params)))

    def magnitude(self) -> Array:
        return np.append(self.narrow.magnitude(), np.zeros(self._extra))

    def require_independent(self, units: Callable[[], Array | None]) -> None:
        self.narrow.require_independent(units)

    def find_self_fitted(self, groups: Groups | None, gap: float, scores: Scores) -> SelfFitted | None:
        if (found := self.narrow.find_self_fitted(groups, gap, self.narrow.scores)) is None:
            return None
        right, left = (np.pad(x, ((0, self._extra), (0, 0))) for x in (found.right, found.left))
        return found._replace(right=right, left=left)

    def may_be_gradient(self) -> bool:
        return self.narrow.solution.state.bread.may_be_gradient

    def information(self) -> Array | str:
        information = self.narrow.information()
        if not self.narrow.solution.state.bread.symmetric and not isinstance(information, str):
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
