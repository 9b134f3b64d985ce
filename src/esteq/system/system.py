"""A system of estimating equations: all that solvers and covariances see of the engine."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.agreement import nudged, spread_rows
from esteq.data.rows import Rows
from esteq.linalg.matrices import dense, gram, scale_rows
from esteq.system.build import companion
from esteq.system.dependence.check import require_independent
from esteq.system.pool import map_sum, single_threaded_blas
from esteq.system.route import Factors, Point, Route, Selection, Want

EPS = float(np.finfo(float).eps)


class Sums(NamedTuple):
    """Sums over all rows. What was not asked for is None."""

    total: Array  # Σψ
    jacobian: Any  # Σ∂ψ/∂β
    meat: Any  # Σψψᵀ
    error: Array | None  # a bound on the Jacobian's error, where that exceeds plain rounding


def _product(first: Array | None, second: Array | None) -> Array | None:
    return first if second is None else second if first is None else first * second


def _combined(values: Any, by: Array | None) -> Any:
    """`values @ by.T`. An entry that `by` leaves out may be NaN."""
    if by is None:
        return values
    used = by.any(axis=0)
    return values @ by.T if used.all() else values[..., used] @ by[:, used].T


class Block:
    """Some rows of a system at one value of the parameters, computed on request.

    Scores and factors are those of one copy of each row: multiplied by `weights`, not by `freq`,
    and in the system's own equations and directions. Rows of weight zero are never in a block.
    """

    def __init__(self, system: System, point: Point, rows: Selection) -> None:
        self._system, self._point, self._rows = system, point, rows
        self.weights = None if system.weights is None else system.weights[rows]
        self.freq = None if system.freq is None else system.freq[rows]

    @property
    def rows(self) -> Array:
        """The positions of these rows among all stored rows."""
        return np.arange(self._rows.start, self._rows.stop) if isinstance(self._rows, slice) else self._rows

    @property
    def scores(self) -> Array:
        """(rows, equations). Not to be written to."""
        if "_scores" not in self.__dict__:
            self._scores = dense(self._weighted(self._point.scores(self._rows)))
        return self._scores

    @property
    def factors(self) -> Factors:
        if "_factors" not in self.__dict__:
            self._factors = self._projected(self._point.factors(self._rows))
        return self._factors

    def _weighted(self, scores: Any) -> Any:
        return scale_rows(_combined(scores, self._system.left), self.weights)

    def _projected(self, factors: Factors) -> Factors:
        system, (left, right, predictors) = self._system, factors
        right = right if system.right is None else _combined(right, system.right.T)
        return Factors(scale_rows(_combined(left, system.left), self.weights), right, predictors)

    def _precise_sums(self, want: Want) -> tuple[Any, ...]:
        """Project each row before summing, so that an ill-conditioned design is never squared."""
        total = scale_rows(self.scores, self.freq).sum(axis=0)
        meat = gram(self.scores, self.freq) if want.scores else None
        if not want.jacobian:
            return total, None, meat, None
        if self._system.route.name == "numeric":
            _, jacobian, _, error = self._system._project(*self._system._sums(self._point, want, self._rows))
            return total, jacobian, meat, error
        raw = self._point.factors(self._rows)
        left, right, _ = self._projected(raw)
        left = scale_rows(left, self.freq)
        raw_left = scale_rows(raw.left, _product(self.weights, self.freq))
        left_size, right_size, raw_left_size, raw_right_size = (
            np.sqrt(np.einsum("kij,kij->kj", part, part)) for part in (left, right, raw_left, raw.right)
        )
        assert self._system.left is not None and self._system.right is not None
        error = _combined(raw_left_size, abs(self._system.left)).T @ right_size
        error += left_size.T @ _combined(raw_right_size, abs(self._system.right.T))
        return total, np.tensordot(left, right, ((0, 1), (0, 1))), meat, EPS * error


@dataclass(frozen=True, eq=False)
class System:
    """Weighted sums of ψ over rows.

    A system may be a projection of ψ: its equations are `left @ ψ`, and it is differentiated along
    the columns of `right`. That serves fixed parameters, one block of a stack, GMM, and the
    well-conditioned basis of a nearly collinear design. `beta` is always the user's full vector.
    """

    route: Route
    weights: Array | None = None
    freq: Array | None = None
    left: Array | None = None
    right: Array | None = None
    precise: bool = False
    chosen: Array | None = None  # use these rows only
    influence_rows: bool = False  # the user's word that each row is its unit's whole influence

    passes_are_dear = False  # whether reading the rows costs more than differentiating them
    partitioned = False  # whether the rows are on Dask's workers, so that no array may have them all

    @property
    def n(self) -> int:
        """The number of stored rows, with those of weight zero."""
        return self.route.arrangement.n

    @property
    def rows(self) -> Rows:
        """For naming a row, and for checking that a column lines up."""
        return Rows(self.n, self.route.psi.index)

    @cached_property
    def kept(self) -> Array | None:
        """The positions of the rows that count, or None if all do."""
        counts = _product(self.weights, self.freq)
        if counts is None or counts.all():
            return self.chosen
        return np.flatnonzero(counts) if self.chosen is None else self.chosen[counts[self.chosen] != 0]

    @property
    def k(self) -> int:
        """The number of directions in which the parameters are free."""
        return self.route.psi.layout.size if self.right is None else self.right.shape[1]

    @cached_property
    def directions(self) -> Array:
        return np.eye(self.k) if self.right is None else self.right

    def nudged(self, beta: Array, by: float) -> Array:
        """A point near `beta` with no special structure, reached by moving the free parameters.

        A parameter at zero has no size of its own, so it gets one from how strongly ψ responds to it.
        """
        move = np.where(self.directions.any(axis=1), nudged(beta, by) - beta, 0)
        if (beta[move != 0] == 0).any():
            _, jacobian, meat, _ = self.sums(beta, jacobian=True, meat=True, rough=True)
            response = abs(jacobian) / np.sqrt(meat.diagonal() * self.nobs)[:, None]
            strongest = abs(self.directions) @ np.max(
                response, axis=0, where=np.isfinite(response), initial=1.0
            )
            move = np.where(beta == 0, move / np.maximum(strongest, 1), move)
        return beta + move

    @property
    def size(self) -> int:
        """The number of stored rows that count."""
        return self.n if self.kept is None else len(self.kept)

    @cached_property
    def nobs(self) -> int:
        """The number of observations: rows of weight zero count for none, and `freq` for many."""
        if self.freq is None:
            return self.size
        return round(self.freq[slice(None) if self.kept is None else self.kept].sum())

    @property
    def has_sampling_weights(self) -> bool:
        """Whether the weights do more than leave rows out."""
        return self.weights is not None and bool(((self.weights != 0) & (self.weights != 1)).any())

    @cached_property
    def _selections(self) -> list[Selection]:
        size = self.size
        count = max(1, round(size / self.route.block_rows))
        count += count % 2 * (count > 1)  # an even number keeps two threads busy to the end
        spans = [slice(size * i // count, size * (i + 1) // count) for i in range(count)]
        return [span if self.kept is None else self.kept[span] for span in spans]

    def keeping_cores(self) -> AbstractContextManager[Any]:
        """A context for work between passes, after which BLAS's own threads would spin on the pool's cores."""
        threaded = not self.partitioned and self.route.name == "factored" and len(self._selections) > 1
        return single_threaded_blas() if threaded else nullcontext()

    def reduce(self, beta: Array, f: Callable[..., Any], *aligned: Any) -> Any:
        """Add up `f(block, *slices)` over blocks of rows, in order.

        Each of `aligned` has one entry for each stored row, or is None. `f` runs on several threads.
        It returns anything that adds: an array, a list (these join), or a tuple of such.
        """
        point = self.route.at(beta)

        def task(rows: Selection) -> Any:
            return f(Block(self, point, rows), *(None if a is None else a[rows] for a in aligned))

        return map_sum(task, self._selections)

    def each(self, f: Callable[[System], Any]) -> Any:
        """Add up `f` over systems that share out the rows, each of which has its own in memory."""
        return f(self)

    def sums(self, beta: Array, *, jacobian: bool = False, meat: bool = False, rough: bool = False) -> Sums:
        """Σψ and, on request, its Jacobian and Σψψᵀ, in one pass."""
        want = Want(jacobian, meat, rough, self.right)
        if self.precise:
            return Sums(*self.reduce(beta, lambda block: block._precise_sums(want)))
        return self._project(*map_sum(partial(self._sums, self.route.at(beta), want), self._selections))

    def _sums(self, point: Point, want: Want, rows: Selection) -> tuple[Any, ...]:
        """The sums over some rows, in ψ's own equations."""
        weights = None if self.weights is None else self.weights[rows]
        freq = None if self.freq is None else self.freq[rows]
        total, jacobian, scores, error = point.sums(rows, _product(weights, freq), want)
        return total, jacobian, gram(scale_rows(scores, weights), freq) if want.scores else None, error

    def _project(self, total: Array, jacobian: Any, meat: Any, error: Array | None) -> Sums:
        if (left := self.left) is not None:
            total, meat = (
                _combined(total, left),
                None if meat is None else _combined(_combined(meat, left).T, left),
            )
            jacobian, error = (None if x is None else _combined(x.T, left).T for x in (jacobian, error))
        return Sums(total, jacobian, meat, None if error is None else abs(error))

    def total(self, beta: Array) -> Array:
        return self.sums(beta).total

    def jacobian(self, beta: Array) -> Array:
        return self.sums(beta, jacobian=True).jacobian

    def require_independent(self, beta: Array, units: Callable[[], Array | None]) -> None:
        """Refuse rows of ψ that depend on one another, unless through lags or inside `units`."""
        if not self.influence_rows:
            require_independent(self.route, beta, units)

    @cached_property
    def _coordinates(self) -> Array:
        assert self.right is not None
        scale = abs(self.right).max(axis=1, initial=1e-300)
        return abs(np.linalg.pinv(self.right / scale[:, None], rtol=0) / scale) * self.right.any(axis=1)

    def magnitude(self, beta: Array) -> Array:
        """The size of `beta` in each of the system's directions, to which its rounding is proportional."""
        return abs(beta) if self.right is None else self._coordinates @ abs(beta)

    def companion(self, function: Callable[..., Any], beta: Array, equations: int) -> System:
        """The system of another function of the same rows, with the same weights."""
        return System(companion(self.route, function, beta, equations), self.weights, self.freq)

    def reweighted(self, weights: Array) -> System:
        """The same equations with each row's weight multiplied by `weights`."""
        return replace(self, weights=_product(self.weights, weights))

    def projected(self, left: Array | None, right: Array | None, *, precise: bool = False) -> System:
        """The equations `left @ ψ` along the directions `right`, on top of any projection so far."""
        if self.left is not None:
            left = self.left if left is None else left @ self.left
        if self.right is not None:
            right = self.right if right is None else self.right @ right
        return replace(self, left=left, right=right, precise=precise or self.precise)

    def subsample(self, size: int) -> System | None:
        """The same equations on about `size` rows spread through the data, if that is cheaper."""
        rows = spread_rows(self.size, size)
        rows = rows if self.kept is None else self.kept[rows]
        cheaper = self.route.subsample(rows)
        if cheaper is None:
            return None
        route, chosen = cheaper
        if chosen is not None:
            return replace(self, route=route, chosen=chosen)
        weights, freq = (None if column is None else column[rows] for column in (self.weights, self.freq))
        return replace(self, route=route, weights=weights, freq=freq, chosen=None)
