"""ψ with effects, and its derivatives, on chunks of rows.

ψ gets `offset + δ` for each factor: the offset is a column with each row's own effect, and δ is one more
parameter, which stays at zero. Moving δ moves all of that factor's levels at once, so its derivative in a row
is the derivative with respect to that row's own level, on every route.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.psi import Psi
from esteq.compiler.transforms.gradient import Gradient
from esteq.compiler.transforms.rowwise import Batched
from esteq.data.base import Data, Span
from esteq.data.effects import Effects
from esteq.data.groups import Groups
from esteq.data.params import Layout
from esteq.data.window import Window
from esteq.effects.columns import Reader, Scaled, distinct, is_zero, split, times
from esteq.errors import InputError
from esteq.linalg.cross_table import ByLevel, Weight
from esteq.linalg.matrices import dense
from esteq.system.build import fallback
from esteq.system.numeric import Numeric
from esteq.system.pool import map_sum
from esteq.system.recorded import Recorded
from esteq.system.route import Equations

_CHUNK_ROWS = 32_768  # so that a chunk's arrays stay in the processor's cache
_FEW_ROWS = 2000  # for which a sparse matrix costs more to make than it saves


def with_offsets(function: Any, keys: tuple[Any, ...]) -> Any:
    """`function` with one more data argument for each of `keys`, which is added to the parameter of that key."""
    if type(function) is Gradient:
        return Gradient(with_offsets(function.values.function, keys), function.sign)
    if isinstance(function, Batched):
        if function.groups is not None:
            raise InputError(
                "Effects need a row of psi for each row of the data, so leave out rowwise's by=."
            )
        return Batched(with_offsets(function.function, keys), None)

    def psi(*arguments: Any) -> Any:
        *data, params = arguments
        offsets = dict(zip(keys, data[-len(keys) :], strict=True))
        own = {key: offsets[key] + value if key in offsets else value for key, value in params.items()}
        return function(*data[: -len(keys)], own)

    return psi


def psi_with_offsets(psi: Psi, effects: Mapping[Any, Effects], n: int) -> Psi:
    """ψ on `n` rows, with each factor's start for its offset."""
    offsets = [np.broadcast_to(one.start, n) for one in effects.values()]
    psi = psi.with_function(with_offsets(psi.function, tuple(effects)), psi.equations)
    psi = psi.with_data([*psi.data, *offsets])
    psi.origins = [*psi.origins, *[None] * len(effects)]
    psi.arguments = [*psi.arguments, *(f"the effects {key!r}" for key in effects)]
    return psi


class _Offsets(Window):
    """Each row's own effect, looked up only for the rows that are read."""

    def __init__(self, alpha: Array, codes: Array) -> None:
        super().__init__(alpha, len(codes))
        self._codes = codes

    def __getitem__(self, rows: slice | Array) -> Any:
        return self.values.take(self._codes[rows])


class LevelSums:
    """Sums for runs of levels, which add across chunks. A pass turns them into one array."""

    def __init__(self, size: int, runs: list[tuple[int, Array]]) -> None:
        self._size, self._runs = size, runs

    def __add__(self, other: LevelSums) -> LevelSums:
        (start, last), (other_start, first) = self._runs[-1], other._runs[0]
        if start == other_start and len(last) == len(first):
            return LevelSums(self._size, [*self._runs[:-1], (start, last + first), *other._runs[1:]])
        return LevelSums(self._size, self._runs + other._runs)

    def joined(self) -> Array:
        total = np.zeros((self._size, *self._runs[0][1].shape[1:]))
        for start, sums in self._runs:
            total[start : start + len(sums)] += sums
        return total


def _with_arrays(found: Any) -> Any:
    if type(found) is tuple:
        return tuple(map(_with_arrays, found))
    return found.joined() if isinstance(found, LevelSums) else found


class Term(NamedTuple):
    """One term of each row's Jacobian, outer(left, right), split between β and the factors.

    A factor's entry is a number if it is the same in every row.
    """

    scaled_left: Scaled
    scaled_right: Scaled
    lefts: list[Weight]
    rights: list[Weight]
    predictor: Array

    @property
    def left(self) -> Array:
        return self.scaled_left.dense

    @property
    def right(self) -> Array:
        return self.scaled_right.dense


@dataclass(frozen=True, eq=False)
class Support:
    """The rows that bear on the estimates, once those that separated levels fit exactly are left out."""

    data: Data
    signs: tuple[Array, ...] = ()  # by level: ±1 where an effect is infinite
    holds: bool = False  # whether rows of such levels are still in the data, for the sake of other equations


@dataclass(frozen=True, eq=False)
class Bordered:
    """`route` is ψ with offsets. Its parameters θ are β and each factor's δ, in the order of `init`."""

    route: Any
    effects: Mapping[Any, Effects]
    factors: Sequence[Groups]  # those with the same labels are one object
    layout: Layout  # of β
    _cells: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def shifts(self) -> list[int]:
        """The place of each δ in θ."""
        return [part.start for part in self.route.psi.layout.parts if part.path[0] in self.effects]

    @cached_property
    def own(self) -> list[int]:
        """The place of each factor's equation: under its key, or else where its parameter is."""
        arrangement = self.route.arrangement
        starts = dict(zip(arrangement.keys, np.cumsum([0, *arrangement.widths]).tolist(), strict=False))
        return [starts.get(str(key), place) for key, place in zip(self.effects, self.shifts, strict=True)]

    @cached_property
    def others(self) -> tuple[list[int], list[int]]:
        """The places of β's equations, and of β in θ."""
        places = range(self.route.arrangement.q)
        return [i for i in places if i not in self.own], [i for i in places if i not in self.shifts]

    @property
    def noise(self) -> float:
        return float(self.route.jacobian_error)

    @cached_property
    def are_sorted(self) -> list[bool]:
        """Whether each factor's rows are so nearly in order that a short chunk has a short run of its many levels."""
        return [
            groups.size > _CHUNK_ROWS
            and len(groups.codes) > 0
            and all(np.ptp(x[:_CHUNK_ROWS]) <= _CHUNK_ROWS for x in np.array_split(groups.codes, 4))
            for groups in self.factors
        ]

    def theta(self, beta: Array) -> Array:
        theta = np.zeros(len(beta) + len(self.factors))
        theta[self.others[1]] = beta
        return theta

    def route_at(self, alphas: ByLevel, part: Data | None = None, *, lazily: bool = False) -> Equations:
        """The equations in θ with these effects for offsets. Those made `lazily` can only be run by blocks."""
        look_up = (
            _Offsets if lazily and self.route.name == "factored" and not self.route.may_jump else np.take
        )
        offsets = [look_up(alpha, groups.codes) for alpha, groups in zip(alphas, self.factors, strict=True)]
        psi = self.route.psi.with_data([*self.route.psi.data[: -len(offsets)], *offsets])
        psi.n_data = self.route.psi.n_data
        if isinstance(self.route, Numeric):
            return replace(self.route, psi=psi)
        return Recorded(psi, self.route.start)

    def fallback(self, data: Data, alphas: ByLevel, theta: Array) -> Equations | None:
        """Another route, if this one is not the plain ψ in every row."""
        return fallback(self.route_at(alphas), theta)

    def codes(self, part: Data) -> list[Array]:
        """The level of each stored row of a part."""
        return [groups.codes for groups in self.factors]

    def cells(self, data: Data, found: list[list[Array]]) -> list[Groups]:
        """The factors on the cells of a pass, whose chunks have `found` these codes."""
        if data.kept is None:
            return list(self.factors)
        if self._cells.get("kept") is not data.kept:
            fewer = {id(groups): Groups(groups.codes[data.kept], groups.size) for groups in self.factors}
            self._cells.update(kept=data.kept, factors=[fewer[id(groups)] for groups in self.factors])
        return list(self._cells["factors"])

    def tabulated(self, codes: list[Array], weights: dict[Any, Weight]) -> tuple[Any, dict[Any, Weight]]:
        """What a chunk reports of its cells. In memory, they are its rows."""
        return len(codes[0]), weights

    def reduce(self, support: Support, beta: Array, alphas: ByLevel, f: Callable[[Chunk], Any]) -> Any:
        """One pass: the sum of `f` over chunks of rows."""
        # A chunk's sums cost as much as its run of levels is long, so it has at least that many rows.
        runs = [
            0 if short else groups.size for groups, short in zip(self.factors, self.are_sorted, strict=True)
        ]
        length = max(
            min(self.route.block_rows, _CHUNK_ROWS)
            if self.route.name == "factored"
            else self.route.block_rows,
            *runs,
        )
        signs = support.signs if support.holds else ()

        def over_part(part: Data) -> Any:
            rows = Evaluation(self, part, beta, alphas, signs)
            return map_sum(lambda span: f(rows.chunk(span)), part.spans(length))

        return _with_arrays(support.data.map_reduce(over_part))


class Evaluation:
    """ψ at one point, on the rows of one part of the data."""

    def __init__(
        self, equations: Bordered, part: Data, beta: Array, alphas: ByLevel, signs: tuple[Array, ...] = ()
    ) -> None:
        self.equations, self.signs, self.codes = equations, signs, equations.codes(part)
        self.route, self.theta = equations.route_at(alphas, part, lazily=True), equations.theta(beta)
        self.start = getattr(part, "start", 0)  # the position of its first row
        self.point = self.route.at(self.theta)
        self.runs: list[Callable[[Any], list[Scaled] | None]] = []
        if isinstance(self.route, Recorded) and self.route.name == "factored":
            plan = self.route.plan
            if plan.holds_at(self.theta):
                self.runs = [reader.at(plan, self.theta) for reader in Reader.pair(plan) or ()]

    def chunk(self, span: Span) -> Chunk:
        return Chunk(self, span)


class Chunk:
    """Some rows of ψ, without their weights. Ask for `terms` first if they are needed at all."""

    def __init__(self, source: Evaluation, span: Span) -> None:
        self._source, (self.rows, self.weights, self.freq, self.counts) = source, span
        self.codes = [codes[self.rows] for codes in source.codes]
        self.sizes = [groups.size for groups in source.equations.factors]
        self._runs: dict[int, tuple[int, Array, int]] = {}
        self._values: tuple[Scaled, list[Array]] | None = None

    @property
    def positions(self) -> Array:
        """Of these rows among all the rows of the data."""
        rows = np.arange(self.rows.start, self.rows.stop) if isinstance(self.rows, slice) else self.rows
        return rows + self._source.start

    @property
    def copies(self) -> Array:
        """How many observations each row stands for."""
        return np.ones(len(self.codes[0])) if self.freq is None else self.freq

    def only(self, marked: Array) -> Chunk:
        columns = (None if x is None else x[marked] for x in (self.weights, self.freq, self.counts))
        return Chunk(self._source, Span(self.positions[marked] - self._source.start, *columns))

    def _read_scores(self, pieces: Iterator[Scaled]) -> None:
        equations = self._source.equations
        scores, own = split(pieces, equations.others[0], equations.own)
        self._values = scores, self._live(own)

    def _live(self, columns: list[Any]) -> list[Any]:
        """Zero for a level that is held at its limit."""
        if not self._source.signs:
            return columns
        held = (signs[codes] != 0 for signs, codes in zip(self._source.signs, self.codes, strict=True))
        return [np.where(rows, 0.0, x) if rows.any() else x for rows, x in zip(held, columns, strict=True)]

    @property
    def scaled_values(self) -> tuple[Scaled, list[Array]]:
        """ψ in β's equations, and in each factor's."""
        if self._values is None:
            source = self._source
            pieces = source.runs[0](self.rows) if source.runs else None
            self._read_scores(iter(pieces or [Scaled(dense(source.point.scores(self.rows)))]))
        assert self._values is not None
        return self._values

    @property
    def values(self) -> tuple[Array, list[Array]]:
        return self.scaled_values[0].dense, self.scaled_values[1]

    @cached_property
    def terms(self) -> list[Term]:
        source, equations, terms = self._source, self._source.equations, []
        if source.runs and (found := source.runs[1](self.rows)):
            self._read_scores(pieces := iter(found))
        else:
            pieces = (
                Scaled(part) for term in zip(*source.point.factors(self.rows), strict=True) for part in term
            )
        noise = 0.0 if equations.route.exact else equations.noise
        for first in pieces:
            left, lefts = split(chain([first], pieces), equations.others[0], equations.own)
            right, rights = split(pieces, equations.others[1], equations.shifts)
            left.weight, *own_lefts = distinct([left.weight, *lefts], noise)
            right.weight, *own_rights = distinct([right.weight, *rights], noise)
            terms.append(
                Term(left, right, self._live(own_lefts), self._live(own_rights), next(pieces).matrix)
            )
        return terms

    def weighted(self, values: Any) -> Any:
        return values if self.counts is None else values * self.counts

    def _run(self, f: int) -> tuple[int, Array, int]:
        """The first of a run of levels that holds these rows', their places in it, and its length."""
        if f not in self._runs:
            codes = self.codes[f]
            self._runs[f] = 0, codes, self.sizes[f]
            if self._source.equations.are_sorted[f]:
                start = int(codes.min())
                self._runs[f] = start, codes - start, int(codes.max()) + 1 - start
        return self._runs[f]

    def sums(self, f: int, values: Weight, rows: Scaled | None = None) -> LevelSums:
        """The weighted sum in each level of a factor: of a column, or of that times the rows of a matrix."""
        start, codes, size = self._run(f)
        values = times(times(values, self.counts), None if rows is None else rows.weight)
        values = np.full(len(codes), values) if isinstance(values, float) else values
        if rows is None:
            sums = np.bincount(codes, values, size)
        elif len(codes) < _FEW_ROWS or not rows.matrix.flags.c_contiguous or rows.matrix.shape[1] == 1:
            sums = np.column_stack([np.bincount(codes, column * values, size) for column in rows.matrix.T])
        else:
            from scipy.sparse import csc_array

            pointers = np.arange(len(codes) + 1)
            sums = (
                csc_array((np.ascontiguousarray(values), codes, pointers), (size, len(codes))) @ rows.matrix
            )
        return LevelSums(self.sizes[f], [(start, sums)])

    def slope(self, f: int, g: int) -> Weight:
        """The derivative of each row's equation for one factor, in its effect of another."""
        products = [
            times(x.lefts[f], x.rights[g])
            for x in self.terms
            if not (is_zero(x.lefts[f]) or is_zero(x.rights[g]))
        ]
        return sum(products[1:], products[0]) if products else 0.0
