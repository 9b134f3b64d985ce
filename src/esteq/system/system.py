"""A system of estimating equations: all that solvers and covariances see of the engine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.agreement import nudged
from esteq.data.base import Data, Span
from esteq.data.rows import Rows, is_nested
from esteq.linalg.matrices import dense, gram, scale_rows
from esteq.linalg.tolerances import EPS
from esteq.system.build import companion
from esteq.system.dependence.check import require_independent
from esteq.system.passes import Sums, add_blocks, span_sums, sums_of
from esteq.system.route import Equations, Factors, Point, Want

# Each thread holds a few arrays of a block's size. With fewer rows, the time would go to Python.
_DENSE_ENTRIES, _DENSE_ROWS = 2**19, 2048


__all__ = ["Block", "Sums", "System"]

_nested = is_nested  # going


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

    def __init__(self, system: System, point: Point, span: Span, start: int = 0) -> None:
        self._system, self._point, self._span, self._start = system, point, span, start
        self._rows, self.weights, self.freq, _ = span

    @property
    def rows(self) -> Array:
        """The positions of these rows among the system's stored rows."""
        rows = np.arange(self._rows.start, self._rows.stop) if isinstance(self._rows, slice) else self._rows
        return rows + self._start if self._start else rows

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
        if not (self._system.route.exact and self._system.route.has_factors):
            _, jacobian, _, error = self._system._project(
                *span_sums(want, self._system.data, self._point, self._span)
            )
            return total, jacobian, meat, error
        raw = self._point.factors(self._rows)
        left, right, _ = self._projected(raw)
        left = scale_rows(left, self.freq)
        raw_left = scale_rows(raw.left, self._span.counts)
        left_size, right_size, raw_left_size, raw_right_size = (
            np.sqrt(np.einsum("kij,kij->kj", part, part)) for part in (left, right, raw_left, raw.right)
        )
        assert self._system.left is not None and self._system.right is not None
        error = _combined(raw_left_size, abs(self._system.left)).T @ right_size
        error += left_size.T @ _combined(raw_right_size, abs(self._system.right.T))
        return total, np.tensordot(left, right, ((0, 1), (0, 1))), meat, EPS * error


@dataclass(frozen=True, eq=False)
class System:
    """Equations on data, in a basis: weighted sums of ψ over rows.

    A system may be a restriction of ψ: its equations are `left @ ψ`, and it is differentiated along
    the columns of `right`. That serves fixed parameters, one block of a stack, GMM, and the
    well-conditioned basis of a nearly collinear design. `beta` is always the user's full vector.
    """

    route: Equations
    data: Data
    left: Array | None = None
    right: Array | None = None
    precise: bool = False  # change the basis in each row, before the rows are summed
    influence_rows: bool = False  # the user's word that each row is its unit's whole influence

    # Passes over the rows.

    def sums(self, beta: Array, *, jacobian: bool = False, meat: bool = False, rough: bool = False) -> Sums:
        """Σψ and, on request, its Jacobian and Σψψᵀ, in one pass."""
        want = Want(jacobian, meat, rough, self.right)
        if self.precise:
            return Sums(*self.reduce(beta, lambda block: block._precise_sums(want)))
        return self._project(*sums_of(self.route, self.data, beta, want))

    def total(self, beta: Array) -> Array:
        return self.sums(beta).total

    def jacobian(self, beta: Array) -> Array:
        return self.sums(beta, jacobian=True).jacobian

    def reduce(self, beta: Array, f: Callable[..., Any], *aligned: Any) -> Any:
        """Add up `f(block, *slices)` over blocks of rows, in order.

        Each of `aligned` has one entry for each stored row, or is None. `f` runs on several threads.
        It returns anything that adds: an array, a list (these join), or a tuple of such.
        """
        if any(column is not None for column in aligned):
            self.data.require_all_rows("This", "it pairs the rows with a column in memory")

        def of_block(part: Data, point: Point, span: Span) -> Any:
            block = Block(self, point, span, part.start - self.data.start)
            return f(block, *(None if a is None else a[span.rows] for a in aligned))

        length = self.route.block_rows
        if self.route.name == "factored":  # a `Block` is dense, even where a sparse design has long blocks
            length = min(length, max(_DENSE_ENTRIES // self.route.arrangement.q, _DENSE_ROWS))
        return add_blocks(self.route, self.data, beta, of_block, length)

    def map_reduce(self, f: Callable[[System], Any]) -> Any:
        """Add up `f` over systems that share out the rows, each of which has its own in memory."""
        return self.data.map_reduce(lambda part: f(self.on(part)))

    def per_row(self, f: Callable[[System], Array], shape: tuple[int, ...] = ()) -> Any:
        """The arrays that `f` gives for such systems, end to end: an entry of this shape for each stored row."""
        return self.data.per_row(lambda part: f(self.on(part)), shape)

    def values(self, beta: Array) -> Any:
        """ψ itself in every stored row, whatever its weight."""

        def rows(local: System) -> Array:
            return np.concatenate(local.reduce(beta, lambda block: [block.scores]))

        return System(self.route, self.data.unweighted()).per_row(rows, (self.route.arrangement.q,))

    def crosses_pole(self, beta: Array, other: Array) -> bool:
        """Whether a step would pass through infinite values of ψ, to a root that does not belong to the start."""
        return self.route.crosses_pole(
            beta, other, self.data, None if self.left is None else self.left.any(axis=0)
        )

    # Other systems.

    def on(self, part: Data) -> System:
        """The same equations on one part of the data."""
        return self if part is self.data else replace(self, route=part.bind(self.route), data=part)

    def only(self, rows: Array) -> System:
        """The same equations on the stored rows at these positions."""
        return replace(self, data=self.data.only(rows))

    def reweighted(self, weights: Array) -> System:
        """The same equations with each row's weight multiplied by `weights`."""
        route, data = self.route, self.data.reweighted(weights)
        if hasattr(route, "reweighted"):  # the weights act inside these equations too, as in Cox's risk sets
            route = route.reweighted(weights)
        return replace(self, route=route, data=data)

    def restricted(self, left: Array | None, right: Array | None, *, precise: bool = False) -> System:
        """The equations `left @ ψ` along the directions `right`, on top of any restriction so far."""
        if self.left is not None:
            left = self.left if left is None else left @ self.left
        if self.right is not None:
            right = self.right if right is None else self.right @ right
        return replace(self, left=left, right=right, precise=precise or self.precise)

    def pilot(self, size: int, *, above: int = 0) -> System | None:
        """The same equations on a sample in memory, of about `size` rows spread through the data.

        None if that saves nothing: the equations need all the rows, or no more than `above` are at hand.
        """
        sample = self.data.sample(size, above)
        if sample is None or (cheaper := self.route.subsample(rows := sample.counted)) is None:
            return None
        route, chosen = cheaper
        if chosen is not None:
            return replace(self, route=sample.bind(route), data=sample)
        weights, freq = (None if column is None else column[rows] for column in (sample.weights, sample.freq))
        return replace(self, route=route, data=Data(Rows(route.arrangement.n), weights, freq))

    def companion(self, function: Callable[..., Any], beta: Array, equations: int) -> System:
        """The system of another function of the same rows, with the same weights."""
        return System(companion(self.route, self.data, function, beta, equations), self.data)

    # Checks.

    def require_independent(self, beta: Array, units: Callable[[], Array | None]) -> None:
        """Going: see `dependence.check.require_independent`."""
        require_independent(self, beta, units)

    # The rows, as `Data` has them.

    @property
    def n(self) -> int:
        """The number of stored rows, with those of weight zero."""
        return self.data.rows.n

    @property
    def rows(self) -> Rows:
        """For naming a row, and for checking that a column lines up."""
        return self.data.rows

    @property
    def weights(self) -> Array | None:
        return self.data.weights

    @property
    def freq(self) -> Array | None:
        return self.data.freq

    @property
    def kept(self) -> Array | None:
        return self.data.kept

    @property
    def size(self) -> int:
        return self.data.size

    @property
    def nobs(self) -> int:
        return self.data.nobs

    @property
    def has_sampling_weights(self) -> bool:
        return self.data.has_sampling_weights

    # The basis.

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
            spread = np.sqrt(meat.diagonal())
            spread = np.where(spread > EPS * abs(jacobian).max(axis=1), spread, np.inf)  # noise sets no scale
            response = abs(jacobian) / (spread * self.nobs**0.5)[:, None]
            strongest = abs(self.directions) @ np.max(
                response, axis=0, where=np.isfinite(response), initial=1.0
            )
            move = np.where(beta == 0, move / np.maximum(strongest, 1), move)
        return beta + move

    @cached_property
    def _coordinates(self) -> Array:
        assert self.right is not None
        scale = abs(self.right).max(axis=1, initial=np.finfo(float).tiny)
        return abs(np.linalg.pinv(self.right / scale[:, None], rtol=0) / scale) * self.right.any(axis=1)

    def magnitude(self, beta: Array) -> Array:
        """The size of `beta` in each of the system's directions, to which its rounding is proportional."""
        return abs(beta) if self.right is None else self._coordinates @ abs(beta)

    def _project(self, total: Array, jacobian: Any, meat: Any, error: Array | None) -> Sums:
        if (left := self.left) is not None:
            total, meat = (
                _combined(total, left),
                None if meat is None else _combined(_combined(meat, left).T, left),
            )
            jacobian, error = (None if x is None else _combined(x.T, left).T for x in (jacobian, error))
        return Sums(total, jacobian, meat, None if error is None else abs(error))
