"""ψ and its derivatives on a chunk of rows, split between β and the factors, and their sums by level."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from esteq._once import once
from esteq._types import Array
from esteq.data.base import Data, Span
from esteq.effects.columns import Scaled, distinct, is_zero, read_pieces, split, times
from esteq.effects.equations import Bordered
from esteq.effects.trends import Basis
from esteq.linalg.cross_table import ByLevel, Weight
from esteq.linalg.matrices import dense
from esteq.system.route import Point, Selection

_FEW_ROWS = 2000  # for which a sparse matrix costs more to make than it saves


class LevelSums:
    """Sums for runs of levels, which add across chunks."""

    def __init__(self, size: int, runs: list[tuple[int, Array]]) -> None:
        self._size, self._runs = size, runs

    def __add__(self, other: LevelSums) -> LevelSums:
        (start, last), (other_start, first) = self._runs[-1], other._runs[0]
        if start == other_start and len(last) == len(first):
            return LevelSums(self._size, [*self._runs[:-1], (start, last + first), *other._runs[1:]])
        return LevelSums(self._size, self._runs + other._runs)

    def joined(self) -> Array:
        """One array, with a row for each level."""
        first = self._runs[0][1]
        if len(self._runs) == 1 and len(first) == self._size:
            return first
        total = np.zeros((self._size, *first.shape[1:]))
        for start, sums in self._runs:
            total[start : start + len(sums)] += sums
        return total


class Term(NamedTuple):
    """One term of each row's Jacobian, the outer product of a left and a right factor."""

    left: Scaled  # in β's equations
    right: Scaled  # in β
    lefts: list[Weight]  # in each factor's equation
    rights: list[Weight]  # in each factor's effect
    predictor: Array

    @property
    def whole_left(self) -> Array:
        """The left factor in all the equations, β's first."""
        return np.column_stack(
            [self.left.dense, *(np.broadcast_to(x, len(self.predictor)) for x in self.lefts)]
        )


class Evaluation:
    """ψ at one point, on the rows of one part of the data.

    The effects are in the `basis`. For some factors, `held` has a sign for the levels that stay at their limit.
    """

    def __init__(
        self,
        equations: Bordered,
        beta: Array,
        alphas: ByLevel,
        basis: Basis,
        held: Mapping[int, Array],
        part: Data,
    ) -> None:
        self.equations, self.basis, self.held, self.part = equations, basis, held, part
        self.codes = equations.codes(part)
        self._theta, self._alphas = equations.theta(beta), basis.as_written(alphas)
        self._plan = equations.plan_at(self._alphas)

    def read(self, rows: Selection, terms: bool) -> list[Scaled] | None:
        return None if self._plan is None else read_pieces(self._plan, self._theta, rows, terms)

    @cached_property
    def point(self) -> Point:
        """For the chunks that cannot be `read` in pieces."""
        return self.equations.route_at(self._alphas, self.part).at(self._theta)


class Chunk:
    """Some rows of ψ, without their weights. `terms` gives the values too, so ask for it first if at all."""

    def __init__(self, source: Evaluation, span: Span) -> None:
        self._source, self._equations = source, source.equations
        self.rows, self.weights, self.freq, self.counts = span
        self.codes = [codes[self.rows] for codes in source.codes]
        self._runs: dict[int, tuple[int, Array, int]] = {}

    @property
    def _stored(self) -> Array:
        return np.arange(self.rows.start, self.rows.stop) if isinstance(self.rows, slice) else self.rows

    @property
    def positions(self) -> Array:
        """Of these rows among all the rows of the data."""
        return self._stored + self._source.part.start

    @property
    def copies(self) -> Array:
        """How many observations each row stands for."""
        return np.ones(len(self.codes[0])) if self.freq is None else self.freq

    def only(self, marked: Array) -> Chunk:
        columns = (None if x is None else x[marked] for x in (self.weights, self.freq, self.counts))
        return Chunk(self._source, Span(self._stored[marked], *columns))

    def weighted(self, values: Any) -> Any:
        return times(values, self.counts)

    # Values and derivatives.

    def _unless_held(self, columns: list[Any]) -> list[Any]:
        """A column for each factor, which is zero in a level that is held at its limit."""
        for f, signs in self._source.held.items():
            columns[f] = np.where(signs[self.codes[f]] != 0, 0.0, columns[f])
        return columns

    def _split_values(self, pieces: Iterator[Scaled]) -> tuple[Scaled, list[Array]]:
        scores, own = split(pieces, self._equations.beta_equations, self._equations.level_equations)
        return scores, self._unless_held(self._source.basis.equations(own, self.codes))

    @once
    def _values(self) -> tuple[Scaled, list[Array]]:
        source = self._source
        pieces = source.read(self.rows, False) or [Scaled(dense(source.point.scores(self.rows)))]
        return self._split_values(iter(pieces))

    @property
    def scores(self) -> Scaled:
        """ψ in β's equations."""
        return self._values[0]

    @property
    def level_scores(self) -> list[Array]:
        """ψ in each factor's equation."""
        return self._values[1]

    @property
    def whole_scores(self) -> Array:
        """ψ in all the equations, β's first."""
        return np.column_stack([self.scores.dense, *self.level_scores])

    @once
    def terms(self) -> list[Term]:
        source, equations = self._source, self._equations
        if found := source.read(self.rows, True):
            pieces = iter(found)
            self.__dict__["_values"] = self._split_values(pieces)
        else:
            pieces = map(Scaled, chain(*zip(*source.point.factors(self.rows), strict=True)))
        terms, noise = [], equations.route.jacobian_error
        for first in pieces:
            left, lefts = split(chain([first], pieces), equations.beta_equations, equations.level_equations)
            right, rights = split(pieces, equations.betas, equations.deltas)
            left.weight, *own_lefts = distinct([left.weight, *lefts], noise)
            right.weight, *own_rights = distinct([right.weight, *rights], noise)
            own_lefts = self._unless_held(source.basis.equations(own_lefts, self.codes))
            own_rights = self._unless_held(source.basis.columns(own_rights, self.codes, noise))
            terms.append(Term(left, right, own_lefts, own_rights, next(pieces).matrix.ravel()))
        return terms

    def slope(self, f: int, g: int) -> Weight:
        """The derivative of each row's equation for one factor, in its effect of another."""
        pairs = ((term.lefts[f], term.rights[g]) for term in self.terms)
        products = [times(*pair) for pair in pairs if not any(map(is_zero, pair))]
        return sum(products[1:], products[0]) if products else 0.0

    def shifts(self, term: Term, moves: ByLevel) -> Array:
        """How far each factor's `moves` shift the term's predictor, as a (factors, rows) array."""
        return np.array(
            [x * move[codes] for x, move, codes in zip(term.rights, moves, self.codes, strict=True)]
        )

    def response(self, moves: ByLevel) -> Array:
        """How each row of `whole_scores` responds, to first order, to moves of its own effects."""
        return np.sum(
            [term.whole_left * self.shifts(term, moves).sum(axis=0)[:, None] for term in self.terms], 0
        )

    # Sums by level.

    def _run(self, f: int) -> tuple[int, Array, int]:
        """The first of a run of levels that holds these rows', their places in it, and its length."""
        if f not in self._runs:
            codes = self.codes[f]
            self._runs[f] = 0, codes, self._equations.factors[f].size
            if self._equations.are_sorted[f]:
                start = int(codes.min())
                self._runs[f] = start, codes - start, int(codes.max()) + 1 - start
        return self._runs[f]

    def sums(self, f: int, values: Weight, rows: Scaled | None = None) -> LevelSums:
        """The weighted sum in each level of a factor: of a column, or of that times the rows of a matrix."""
        start, codes, size = self._run(f)
        values = times(self.weighted(values), None if rows is None else rows.weight)
        values = np.full(len(codes), values) if isinstance(values, float) else values
        sums: Array
        if rows is None:
            sums = np.bincount(codes, values, size)
        elif len(codes) < _FEW_ROWS or rows.matrix.shape[1] == 1:
            sums = np.empty((size, rows.matrix.shape[1]))
            for place, column in enumerate(rows.matrix.T):
                sums[:, place] = np.bincount(codes, column * values, size)
        else:
            from scipy.sparse import csc_array

            entries = np.ascontiguousarray(values), codes, np.arange(len(codes) + 1)
            sums = csc_array(entries, (size, len(codes))) @ rows.by_rows
        return LevelSums(self._equations.factors[f].size, [(start, sums)])
