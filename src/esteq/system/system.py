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
from esteq.data.rows import Rows
from esteq.linalg.tolerances import EPS, TINY
from esteq.system.block import Block, projected
from esteq.system.build import companion
from esteq.system.passes import Sums, add_blocks, sums_of
from esteq.system.route import Equations, Point, Want

# Each thread holds a few arrays of a block's size. With fewer rows, the time would go to Python.
_DENSE_ENTRIES, _DENSE_ROWS = 2**19, 2048


__all__ = ["Block", "Sums", "System"]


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
            return Sums(*self.reduce(beta, lambda block: block.precise_sums(want)))
        return projected(sums_of(self.route, self.data, beta, want), self.left)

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
        equations: Any = None if self.left is None else self.left.any(axis=0)
        return self.route.crosses_pole(beta, other, self.data, equations)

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

    # The size of the problem, and the basis.

    @property
    def size(self) -> int:
        """The number of stored rows that count."""
        return self.data.size

    @property
    def nobs(self) -> int:
        return self.data.nobs

    @cached_property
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
        scale = abs(self.right).max(axis=1, initial=TINY)
        return abs(np.linalg.pinv(self.right / scale[:, None], rtol=0) / scale) * self.right.any(axis=1)

    def magnitude(self, beta: Array) -> Array:
        """The size of `beta` in each of the system's directions, to which its rounding is proportional."""
        return abs(beta) if self.right is None else self._coordinates @ abs(beta)
