"""The sums by level at one point, and the bordered linear algebra on them.

A is minus the Jacobian. With U = D⁻¹A_αβ and V = D⁻ᵀA_βαᵀ, the effects follow β as dα = −U dβ, and a row's
partialled score is ψ_β − Σ V[level]·ψ_α. Each term of its Jacobian is partialled by V on the left and by U on
the right, and these add up to the Schur complement S without the cancellation of A_ββ − A_βα U.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product
from operator import add
from typing import Any, NamedTuple

import numpy as np

from esteq._packing import StaysHome
from esteq._types import Array
from esteq.compiler.passes import Factors
from esteq.effects.columns import Scaled, identity, is_zero, times
from esteq.effects.equations import Bordered, Chunk, LevelSums, Support, Term
from esteq.linalg.cross_table import TOLERANCE, ByLevel, CrossTable, Weight
from esteq.linalg.tolerances import ROUNDING
from esteq.solve.jumps import generic_direction

_LEAST_UNIT = 1e-4  # of an effect's size, in place of a smaller spread, as at a perfect fit
_SAME_SLOPE = 10  # times the error of the Jacobian, within which two derivatives are one


def _border(chunk: Chunk, f: int, down: bool) -> LevelSums:
    """One factor's rows of A_αβ, or else of A_βαᵀ."""
    pairs = [(x.lefts[f], x.scaled_right) if down else (x.rights[f], x.scaled_left) for x in chunk.terms]
    pairs = [pair for pair in pairs if not is_zero(pair[0])] or pairs[:1]
    return reduce(add, (chunk.sums(f, -weight, rows) for weight, rows in pairs))


def _is_symmetric(term: Term, noise: float) -> bool:
    """Whether a row's slope of β's equations in each effect equals that of the effect's equation in β."""
    first, second = term.scaled_left, term.scaled_right
    left, right = first.weight, second.weight
    if first.matrix is not second.matrix:
        probe = generic_direction(first.matrix.shape[1])
        left, right = left * (first.matrix @ probe), right * (second.matrix @ probe)
    pairs = {(identity(x), identity(y)): (x, y) for x, y in zip(term.lefts, term.rights, strict=True)}
    for own_left, own_right in pairs.values():
        one, other = np.broadcast_arrays(times(left, own_right), times(right, own_left))
        if not np.linalg.norm(one - other) <= max(ROUNDING, noise) * np.linalg.norm(one):
            return False
    return True


def _weights(chunk: Chunk, noise: float) -> dict[tuple[int, int], Weight]:
    """The rows' parts of D, in which those that are equal are one object."""
    found: dict[tuple[int, int], Weight] = {}
    known: dict[Any, Weight] = {}
    for f, g in product(range(len(chunk.codes)), repeat=2):
        sides = (x for term in chunk.terms for x in (term.lefts[f], term.rights[g]))
        key = tuple(map(identity, sides))
        if key not in known:
            weight = -chunk.weighted(chunk.slope(f, g))
            known[key] = next((x for x in known.values() if _is_same(x, weight, noise)), weight)
        if not is_zero(known[key]):
            found[f, g] = known[key]
    return found


def _is_same(first: Weight, second: Weight, noise: float) -> bool:
    if isinstance(first, float) or isinstance(second, float):
        return np.ndim(first) == np.ndim(second) and first == second
    size = noise * (abs(first) + abs(first).mean() * (noise > ROUNDING))
    return bool((abs(first - second) <= size).all())


def _joined(cells: list[tuple[Any, dict[Any, Weight]]]) -> dict[Any, Weight]:
    """The chunks' weights end to end, with those that are one object in every chunk still one."""
    lengths = [size if isinstance(size, int) else len(size[0]) for size, _ in cells]
    joined: dict[Any, Weight] = {}
    known: dict[Any, Weight] = {}
    for pair in dict.fromkeys(pair for _, weights in cells for pair in weights):
        parts = [weights.get(pair, 0.0) for _, weights in cells]
        key = tuple(map(identity, parts))
        if key not in known:
            is_one = len(set(key)) == 1 and (len(parts) == 1 or isinstance(parts[0], float))
            known[key] = parts[0] if is_one else np.concatenate([*map(np.broadcast_to, parts, lengths)])
        joined[pair] = known[key]
    return joined


class Totals(NamedTuple):
    """Sums of ψ over all rows."""

    beta: Array
    levels: ByLevel
    squares: Array  # of β's equations
    sizes: Array  # Σ|ψ| in each factor's equations

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.squares.sum() + self.sizes.sum()))


def _totals(chunk: Chunk) -> tuple[Any, ...]:
    scores, own = chunk.scaled_values
    sizes = {id(column): abs(chunk.weighted(column)).sum() for column in own}
    return (
        scores.total(chunk.counts),
        tuple(chunk.sums(f, column) for f, column in enumerate(own)),
        scores.squares(chunk.counts),
        np.array([sizes[id(column)] for column in own]),
    )


def _sizes(chunk: Chunk, corner: Any) -> Array:
    """The squared lengths of the columns of the left and right factors. A symmetric `corner` shows their product."""
    first = chunk.terms[0]
    if corner is not None and first.scaled_left.matrix is first.scaled_right.matrix:
        return abs(np.array([corner.diagonal()] * 2))
    return np.sum(
        [[x.scaled_left.squares(chunk.counts), x.scaled_right.squares(None)] for x in chunk.terms], axis=0
    )


class _Table(CrossTable, StaysHome):
    """It has a cell for each row, and no worker needs it."""


class Bread:
    """The bordered bread. U and V are found by `solve`, as closely as is asked."""

    def __init__(
        self, table: CrossTable, corner: Array, down: ByLevel, across: ByLevel, sizes: Array
    ) -> None:
        self.table, self.corner = table, corner  # D and A_ββ
        self.down, self.across = down, across  # A_αβ and A_βαᵀ, which are one list if they are equal
        self.sizes = sizes  # the lengths of the columns of the rows' left and right factors
        self.U: ByLevel = []
        self.V: ByLevel = []
        self.tolerance = np.inf

    @property
    def symmetric(self) -> bool:
        return self.across is self.down and self.table.symmetric

    def solve(self, totals: ByLevel, tolerance: float, floor: float, near: Bread | None = None) -> ByLevel:
        """D⁻¹ of the levels' totals, in one solve with U if that is not yet within the tolerance."""
        columns = [total[:, None] for total in totals]
        if self.tolerance <= tolerance:
            return [x[:, 0] for x in self.table.solve(columns, tolerance, floor)]
        near = self if self.U or near is None else near
        guess = [np.hstack([U, np.zeros((len(U), 1))]) for U in near.U] or None
        floors = np.append(np.zeros(len(self.corner)), floor)
        found = self.table.solve(
            [*map(np.hstack, zip(self.down, columns, strict=True))], tolerance, floors, guess
        )
        self.U = [np.ascontiguousarray(x[:, :-1]) for x in found]
        self.V = (
            self.U
            if self.symmetric
            else self.table.transposed.solve(self.across, tolerance, 0.0, near.V or None)
        )
        self.tolerance = tolerance
        return [x[:, -1] for x in found]

    @property
    def schur(self) -> Array:
        """S, but for the rounding of A_ββ."""
        return self.corner - sum(across.T @ U for across, U in zip(self.across, self.U, strict=True))

    def partialled(self, totals: Totals) -> Array:
        return totals.beta - sum(total @ V for total, V in zip(totals.levels, self.V, strict=True))


class Partialled:
    """A chunk with the effects partialled out. Ask for `terms` first if they are needed at all."""

    def __init__(self, chunk: Chunk, U: ByLevel, V: ByLevel) -> None:
        self.chunk, self._U, self._V = chunk, U, V
        self._known: dict[Any, Array] = {}

    def _gather(self, by_level: ByLevel, factors: list[int]) -> Array:
        """The sum of each row's own rows of `by_level`, for some factors."""
        first, *others = (by_level[f].take(self.chunk.codes[f], axis=0) for f in factors)
        for other in others:
            first += other
        return first

    def _without(self, scaled: Scaled, weights: list[Any], by_level: ByLevel) -> Scaled:
        """The rows less each one's own row of `by_level` times its weight, for each factor."""
        sharing: dict[Any, list[int]] = {}
        for f, weight in enumerate(weights):
            if not is_zero(weight):
                sharing.setdefault(identity(weight), []).append(f)
        if [*sharing] == [
            identity(scaled.weight)
        ]:  # as in a regression, whose X is then partialled only once
            factors = sharing[identity(scaled.weight)]
            if (key := (id(scaled.matrix), id(by_level), *factors)) not in self._known:
                fitted = self._gather(by_level, factors)
                self._known[key] = np.subtract(scaled.matrix, fitted, out=fitted)
            return Scaled(self._known[key], scaled.weight)
        matrix = scaled.dense
        for factors in sharing.values():
            matrix = matrix - Scaled(self._gather(by_level, factors), weights[factors[0]]).dense
        return Scaled(matrix)

    @cached_property
    def scaled_scores(self) -> Scaled:
        return self._without(*self.chunk.scaled_values, self._V)

    @property
    def scores(self) -> Array:
        return self.scaled_scores.dense

    @cached_property
    def _scaled_terms(self) -> list[tuple[Scaled, Scaled]]:
        return [
            (self._without(x.scaled_left, x.lefts, self._V), self._without(x.scaled_right, x.rights, self._U))
            for x in self.chunk.terms
        ]

    @property
    def terms(self) -> list[tuple[Array, Array]]:
        return [(left.dense, right.dense) for left, right in self._scaled_terms]

    @property
    def factors(self) -> Factors:
        sides = (*zip(*self.terms, strict=True), [term.predictor for term in self.chunk.terms])
        return Factors(*(side[0][None] if len(side) == 1 else np.array(side) for side in sides))

    @property
    def jacobian(self) -> Array:
        return np.sum([left.cross(right, self.chunk.counts) for left, right in self._scaled_terms], axis=0)


@dataclass(frozen=True, eq=False)
class State:
    """ψ at one point. Its `bread` may be that of another point if ψ is linear."""

    equations: Bordered
    support: Support
    beta: Array
    alphas: ByLevel
    known: Bread | None = None  # the bread at a point nearby

    def reduce(self, f: Any) -> Any:
        return self.equations.reduce(self.support, self.beta, self.alphas, f)

    def moved(self, beta: Array, alphas: ByLevel) -> State:
        return replace(self, beta=beta, alphas=alphas, known=self.__dict__.get("bread", self.known))

    def following(self, beta: Array) -> State:
        """At another β, with the effects that the bread predicts there."""
        return self.moved(
            beta, [x - U @ (beta - self.beta) for x, U in zip(self.alphas, self.bread.U, strict=True)]
        )

    def on(self, support: Support) -> State:
        return State(self.equations, support, self.beta, self.alphas)

    @cached_property
    def totals(self) -> Totals:
        total, levels, *sizes = self.reduce(_totals)
        return Totals(total, list(levels), *sizes)

    @cached_property
    def bread(self) -> Bread:
        """In a pass that gives the totals too. Raises `FloatingPointError` if either is not finite."""
        equations, factors = self.equations, range(len(self.alphas))
        if self.known is not None and equations.route.linear:
            return self.known
        noise, known = _SAME_SLOPE * equations.noise, self.known
        has_sizes = known is not None  # they only set a scale, so those nearby will do

        def sums(chunk: Chunk) -> tuple[Any, ...]:
            terms = chunk.terms
            down = tuple(_border(chunk, f, True) for f in factors)
            is_symmetric = len(terms) == 1 and _is_symmetric(terms[0], noise)
            across = down if is_symmetric else tuple(_border(chunk, f, False) for f in factors)
            corner, sizes = -sum(x.scaled_left.cross(x.scaled_right, chunk.counts) for x in terms), None
            if not has_sizes:
                sizes = _sizes(chunk, corner if is_symmetric else None)
            cells = [equations.tabulated(chunk.codes, _weights(chunk, noise))]
            return _totals(chunk), down, across, int(not is_symmetric), corner, sizes, cells

        (total, levels, *spread), down, across, asymmetric, corner, sizes, cells = self.reduce(sums)
        self.__dict__["totals"] = Totals(total, list(levels), *spread)
        groups = equations.cells(self.support.data, [codes for codes, _ in cells])
        learnt = None if known is None or known.table is None else known.table.learnt  # a worker has no table
        table = _Table(groups, _joined(cells), equations.noise, learnt)
        down = list(down)
        across = list(across) if asymmetric and not all(map(np.array_equal, across, down)) else down
        if not (
            self.totals.is_finite
            and np.isfinite([x.sum() for x in (corner, *table.diagonals, *down, *across)]).all()
        ):
            raise FloatingPointError
        return Bread(table, corner, down, across, np.sqrt(sizes) if known is None else known.sizes)

    @cached_property
    def units(self) -> Array:
        """For each factor, about how far one row's noise would move an effect."""
        bread = self.bread
        weights = np.array([abs(diagonal).sum() for diagonal in bread.table.diagonals])
        terms = [
            abs(diagonal) @ abs(alpha) + (abs(down) @ abs(self.beta)).sum()
            for diagonal, alpha, down in zip(bread.table.diagonals, self.alphas, bread.down, strict=True)
        ]
        return (self.totals.sizes + _LEAST_UNIT * np.array(terms)) / np.where(
            weights > 0, weights, 1
        ) + 1e-150

    def imbalance(self, totals: Totals) -> float:
        """The root mean square of the steps that the levels would take one by one, in `units`."""
        found = 0.0
        for total, diagonal, unit in zip(totals.levels, self.bread.table.diagonals, self.units, strict=True):
            weights = abs(diagonal)
            found += (total / unit) ** 2 @ (1 / np.where(weights > 0, weights, np.inf)) / (weights.sum() or 1)
        return float(np.sqrt(found))

    def effects_step(self, tolerance: float = TOLERANCE, floor: float = ROUNDING) -> ByLevel:
        """Newton's step in the effects alone. It is taken for zero if it is under `floor` of their units."""
        bread = self.bread
        size = np.sqrt(
            sum(abs(d).sum() * unit**2 for d, unit in zip(bread.table.diagonals, self.units, strict=True))
        )
        return bread.solve(self.totals.levels, tolerance, floor * size, self.known)
