"""ψ at one value of β and the effects: passes over its rows, and the sums that they give."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from esteq._once import once
from esteq._types import Array
from esteq.data.base import Data
from esteq.data.lazy import if_at_hand
from esteq.effects.bread import (
    BorderedBread,
    Table,
    Totals,
    borders_of,
    joined_weights,
    sizes_of,
    totals_of,
    weights_of,
)
from esteq.effects.chunks import Chunk, Evaluation, LevelSums
from esteq.effects.equations import Bordered
from esteq.effects.trends import Basis
from esteq.linalg.cross_table import TOLERANCE, ByLevel
from esteq.linalg.matrices import or_one
from esteq.linalg.tolerances import ROUNDING, TINY
from esteq.system.pool import map_sum
from esteq.system.system import System

_LEAST_UNIT = 1e-4  # of an effect's size, in place of a smaller spread, as at a perfect fit
_SAME_SLOPE = 10  # times the error of the Jacobian, within which two derivatives are one
# A basis bounds its error by the worst case. The cross-table takes eigenvalues under 100 times its noise for zero,
# so to allow for more than this would lose the real ones of a chain of a thousand levels.
_MOST_NOISE = 1e-7


def _as_arrays(found: Any) -> Any:
    if type(found) is tuple:
        return tuple(map(_as_arrays, found))
    return found.joined() if isinstance(found, LevelSums) else found


@dataclass(frozen=True, eq=False)
class State:
    """`data` are the rows that bear on the estimates: those that infinite effects fit exactly are left out."""

    equations: Bordered
    data: Data
    beta: Array
    alphas: ByLevel  # in the `basis`
    basis: Basis = field(default_factory=Basis)
    signs: Mapping[int, Array] = field(default_factory=dict)  # by factor, ±1 where an effect is infinite
    holds: bool = False  # whether rows of such levels are still in the data, for the sake of other equations
    known: BorderedBread | None = None  # the bread at a point nearby, on the same rows

    # Other states.

    def moved(self, beta: Array, alphas: ByLevel) -> State:
        return replace(self, beta=beta, alphas=alphas, known=self.__dict__.get("bread", self.known))

    def with_effects(self, f: int, alpha: Array) -> State:
        return self.moved(self.beta, [alpha if g == f else other for g, other in enumerate(self.alphas)])

    def stepped(self, moves: ByLevel, times: float) -> State:
        return self.moved(self.beta, [x + times * move for x, move in zip(self.alphas, moves, strict=True)])

    def following(self, beta: Array) -> State:
        """At another β, with the effects that the bread predicts there."""
        step = beta - self.beta
        return self.moved(
            beta, [alpha - U @ step for alpha, U in zip(self.alphas, self.bread.U, strict=True)]
        )

    def nudged(self, beta: Array) -> State:
        """The same, so nearby that the sums here will do."""
        state = self.following(beta)
        state.__dict__.update(bread=self.bread, totals=self.totals)
        return state

    def on(self, data: Data, **changes: Any) -> State:
        return replace(self, data=data, known=None, **changes)

    def on_levels(self, f: int, marked: Array) -> State:
        """On the rows of some levels of a factor, and on the others too unless leaving them out saves time."""

        def narrowed() -> State:
            counted = self.data.counted
            return self.on(self.data.only(counted[marked[self.equations.factors[f].codes[counted]]]))

        return self if marked.mean() > 1 / 2 else if_at_hand(narrowed, lambda: self)

    # Passes.

    @property
    def offsets(self) -> ByLevel:
        """The effects as ψ gets them."""
        return self.basis.as_written(self.alphas)

    def evaluator(self) -> Callable[[Data], Evaluation]:
        """For any part of the data. It holds no sums, so it is light to send to a worker."""
        held = self.signs if self.holds else {}
        return partial(Evaluation, self.equations, self.beta, self.alphas, self.basis, held)

    def reduce(self, f: Callable[[Chunk], Any]) -> Any:
        """One pass: the sum of `f` over chunks of rows, with an array in place of any `LevelSums`."""
        evaluate, length = self.evaluator(), self.equations.chunk_rows

        def over_part(part: Data) -> Any:
            source = evaluate(part)
            return map_sum(lambda span: f(Chunk(source, span)), part.spans(length))

        return _as_arrays(self.data.map_reduce(over_part))

    def over_systems(self, f: Callable[[System, Array], Any]) -> Any:
        """The sum over parts of `f(system, theta)`, with ψ itself as the system and these effects as offsets."""
        equations, offsets, theta = self.equations, self.offsets, self.equations.theta(self.beta)
        return self.data.map_reduce(lambda part: f(System(equations.route_at(offsets, part), part), theta))

    @once
    def totals(self) -> Totals:
        return Totals(*self.reduce(totals_of))

    @once
    def bread(self) -> BorderedBread:
        """From a pass that gives the totals too. Raises `FloatingPointError` if either is not finite."""
        equations, known = self.equations, self.known
        if known is not None and equations.route.linear:
            return known
        noise = max(equations.route.jacobian_error, min(self.basis.error, _MOST_NOISE))
        needs_sizes = known is None  # they only set a scale, so those nearby will do

        def sums(chunk: Chunk) -> tuple[Any, ...]:
            corner, down, across = borders_of(chunk)
            cells = equations.tabulated(chunk.codes, weights_of(chunk, _SAME_SLOPE * noise))
            sizes = sizes_of(chunk, corner) if needs_sizes else None
            return totals_of(chunk), corner, down, across, sizes, [cells]

        totals, corner, down, across, sizes, cells = self.reduce(sums)
        self.__dict__["totals"] = Totals(*totals)
        codes, each = map(list, zip(*cells, strict=True))
        learnt = None if known is None or known.table is None else known.table.learnt  # a worker has no table
        weights = joined_weights(each, [len(own[0]) for own in codes])
        table = Table(equations.cells(self.data, codes), weights, noise, learnt)
        bread = BorderedBread(table, corner, down, across, np.sqrt(sizes) if known is None else known.sizes)
        if not (bread.is_finite and np.isfinite(self.totals.squares.sum() + self.totals.sizes.sum())):
            raise FloatingPointError
        return bread

    # Lengths, and the Newton step.

    @once
    def _weights(self) -> ByLevel:
        """The size of each level's slope in its own effect."""
        return [abs(diagonal) for diagonal in self.bread.table.diagonals]

    @once
    def units(self) -> Array:
        """For each factor, about how far one row's noise would move an effect."""
        terms = [
            weights @ abs(alpha) + (abs(down) @ abs(self.beta)).sum()
            for weights, alpha, down in zip(self._weights, self.alphas, self.bread.down, strict=True)
        ]
        slopes = np.array([weights.sum() for weights in self._weights])
        return (self.totals.sizes + _LEAST_UNIT * np.array(terms)) / or_one(slopes) + TINY

    def imbalance(self, totals: Totals) -> float:
        """The root mean square of the steps that the levels would take one by one, in `units`."""
        found = 0.0
        for total, weights, unit in zip(totals.levels, self._weights, self.units, strict=True):
            found += ((total / unit) ** 2 / np.where(weights > 0, weights, np.inf)).sum() / (
                weights.sum() or 1
            )
        return float(np.sqrt(found))

    def effects_step(self, tolerance: float = TOLERANCE, floor: float = ROUNDING) -> ByLevel:
        """Newton's step in the effects alone. It is taken for zero if it is under `floor` of their units."""
        size = np.sqrt(np.array([weights.sum() for weights in self._weights]) @ self.units**2)
        return self.bread.solve(self.totals.levels, tolerance, floor * size, self.known)
