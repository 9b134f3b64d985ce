"""ψ with effects, and its derivatives, on chunks of rows.

ψ gets `offset + δ` for each factor: the offset is a column with each row's own effect, and δ is one more
parameter, which stays at zero. Moving δ moves all of that factor's levels at once, so its derivative in a row
is the derivative with respect to that row's own level, on every route.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.batching import Batched
from esteq.compiler.gradient import Gradient
from esteq.compiler.graph import ROWS, Node
from esteq.compiler.lower.analysis import Analysis
from esteq.compiler.lower.program import Program
from esteq.compiler.psi import Psi
from esteq.data.base import Data, Span
from esteq.data.effects import Effects
from esteq.data.groups import Groups
from esteq.data.params import Layout
from esteq.data.window import Window
from esteq.errors import InputError
from esteq.linalg.cross_table import ByLevel, Weight
from esteq.linalg.matrices import dense
from esteq.system.numeric import Numeric
from esteq.system.pool import map_sum
from esteq.system.recorded import Recorded
from esteq.system.route import Equations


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
    offsets = [np.full(n, one.start) for one in effects.values()]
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


class Term(NamedTuple):
    """One term of each row's Jacobian, outer(left, right), split between β and the factors.

    A factor's entry is a number if it is the same in every row.
    """

    left: Array
    right: Array
    lefts: list[Weight]
    rights: list[Weight]
    predictor: Array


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
        # A chunk's sums by level cost as much as there are levels, so it has at least that many rows.
        length = max(self.route.block_rows, *(groups.size for groups in self.factors))
        signs = support.signs if support.holds else ()

        def over_part(part: Data) -> Any:
            rows = Evaluation(self, part, beta, alphas, signs)
            return map_sum(lambda span: f(rows.chunk(span)), part.spans(length))

        return support.data.map_reduce(over_part)


def _columns(node: Node) -> Iterator[Node]:
    """The arrays that are joined side by side to make a node, since joining them costs more than all else."""
    while node.kind == "reshape" and node.shape[0] == 1:
        node = node.args[0]
    if node.kind == "concatenate" and node.ndim == 2 and node.shape[0] == ROWS:
        for part in node.args:
            yield from _columns(part)
    elif node.size:
        yield node.args[0] if node.kind == "reshape" and node.args[0].shape == (ROWS,) else node


class _Programs(NamedTuple):
    """For the columns of the scores, for those followed by the columns of each term of the Jacobian, and for
    those of the latter that concern the effects."""

    programs: tuple[Program, Program, Program]
    skipped: dict[int, int]  # the place and the width of each array that the last leaves out


def _programs(
    analysis: Analysis, places: Mapping[Node, int], own: list[int], shifts: list[int]
) -> _Programs | None:
    matrices = [[*_columns(node)] for node in (*analysis.outputs("scores"), *analysis.outputs("factors"))]
    nodes = [node for matrix in matrices for node in matrix]
    if any(node.sparse or node.shape[0] != ROWS or node.ndim > 2 for node in nodes):
        return None
    needed = []
    for matrix, wanted in zip(matrices, [own, *[own, shifts, []] * (len(matrices) // 3)], strict=True):
        ends = np.cumsum([0, *(node.size // ROWS for node in matrix)])
        needed += [any(start <= place < stop for place in wanted) for start, stop in pairwise(ends)]
    outputs = matrices[0], nodes, list(compress(nodes, needed))
    skipped = {place: node.size // ROWS for place, node in enumerate(nodes) if not needed[place]}
    return _Programs(tuple(Program(x, inputs=places) for x in outputs), skipped)  # type: ignore[arg-type]


def _split(pieces: Iterator[Array], wanted: list[int], own: list[int]) -> tuple[Array, list[Array]]:
    """From the next pieces of a matrix: its `wanted` columns as a matrix, and its `own` ones as vectors."""
    columns: list[Array] = []
    whole = None
    while len(columns) < len(wanted) + len(own):
        piece = next(pieces)
        width = piece.size // len(piece)
        if wanted == list(range(len(columns), len(columns) + width)):
            whole = piece.reshape(len(piece), width)
        columns += [piece] if piece.ndim == 1 else list(piece.T)
    if whole is None:
        whole = np.column_stack([columns[place] for place in wanted])
    return whole.astype(float, copy=False), [columns[place] for place in own]


def _distinct(columns: list[Array], noise: float) -> list[Weight]:
    """A number for a column that is constant, and one array for those that are equal."""
    found: list[Weight] = []
    for column in columns:
        if not column.strides[0] or (column[0] == column[-1] and (column == column[0]).all()):
            found.append(float(column[0]))
        else:
            found.append(next((x for x in found if _are_equal(x, column, noise)), column))
    return found


def _are_equal(first: Weight, second: Array, noise: float) -> bool:
    if first is second or isinstance(first, float):
        return first is second
    allowed = noise * abs(first).max() if noise else 0
    return all((abs(first[:stop] - second[:stop]) <= allowed).all() for stop in (16, None))


def _is_finite(values: Any) -> bool:
    numbers = np.ravel(values, "K")
    return bool(np.isfinite(numbers.dot(numbers)))


class Evaluation:
    """ψ at one point, on the rows of one part of the data."""

    def __init__(
        self, equations: Bordered, part: Data, beta: Array, alphas: ByLevel, signs: tuple[Array, ...] = ()
    ) -> None:
        self.equations, self.signs, self.codes = equations, signs, equations.codes(part)
        self.route, self.theta = equations.route_at(alphas, part, lazily=True), equations.theta(beta)
        self.start = getattr(part, "start", 0)  # the position of its first row
        self.point = self.route.at(self.theta)
        self.runs: list[Callable[..., list[Any]]] = []
        if isinstance(self.route, Recorded) and self.route.name == "factored":
            plan = self.route.plan
            if plan.holds_at(self.theta):
                key = _programs, *equations.own, *equations.shifts
                if key not in plan._facts:
                    plan._facts[key] = _programs(plan.analysis, plan._places, equations.own, equations.shifts)
                if (found := plan._facts[key]) is not None:
                    self.runs = [program.given(plan._nodes).at(self.theta) for program in found.programs]
                    self.skipped = found.skipped

    def chunk(self, span: Span) -> Chunk:
        return Chunk(self, span)


class Chunk:
    """Some rows of ψ, without their weights. Ask for `terms` first if they are needed at all."""

    def __init__(self, source: Evaluation, span: Span) -> None:
        self._source, (self.rows, self.weights, self.freq, self.counts) = source, span
        self.codes = [codes[self.rows] for codes in source.codes]
        self.sizes = [groups.size for groups in source.equations.factors]
        self._values: tuple[Array, list[Array]] | None = None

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

    def _read_scores(self, pieces: Iterator[Array]) -> None:
        equations = self._source.equations
        scores, own = _split(pieces, equations.others[0], equations.own)
        self._values = scores, self._live(own)

    def _live(self, columns: list[Any]) -> list[Any]:
        """Zero for a level that is held at its limit."""
        if not self._source.signs:
            return columns
        held = (signs[codes] != 0 for signs, codes in zip(self._source.signs, self.codes, strict=True))
        return [np.where(rows, 0.0, x) if rows.any() else x for rows, x in zip(held, columns, strict=True)]

    @property
    def values(self) -> tuple[Array, list[Array]]:
        """ψ in β's equations, and in each factor's."""
        if self._values is None:
            source = self._source
            pieces = (
                source.runs[0](self.rows, None) if source.runs else [dense(source.point.scores(self.rows))]
            )
            self._read_scores(iter(pieces))
        assert self._values is not None
        return self._values

    @cached_property
    def terms(self) -> list[Term]:
        source = self._source
        if source.runs:
            pieces = iter(source.runs[1](self.rows, None))
            self._read_scores(pieces)
            terms = self._read_terms([*pieces])
            if all(_is_finite(term.left) and _is_finite(term.right) for term in terms):
                return terms
        factors = source.point.factors(self.rows)  # which also masks a NaN that has no effect
        return self._read_terms([part for term in zip(*factors, strict=True) for part in term])

    def own_part(self, f: int) -> tuple[Array, Weight]:
        """A factor's equation and its slope in that factor, without the work that only β needs."""
        source = self._source
        if source.runs:
            arrays = source.runs[2](self.rows, None)
            for place, width in source.skipped.items():
                arrays.insert(place, np.broadcast_to(0.0, (len(self.codes[f]), width)))
            light, pieces = copy.copy(self), iter(arrays)
            light._read_scores(pieces)
            light.terms = light._read_terms([*pieces])
            if _is_finite(slope := light.slope(f, f)):
                return light.values[1][f], slope
        slope = self.slope(f, f)
        return self.values[1][f], slope

    def _read_terms(self, arrays: list[Array]) -> list[Term]:
        equations, pieces, terms = self._source.equations, iter(arrays), []
        noise = 0.0 if equations.route.exact else equations.noise
        for first in pieces:
            left, lefts = _split(_after(first, pieces), equations.others[0], equations.own)
            right, rights = _split(pieces, equations.others[1], equations.shifts)
            lefts, rights = (self._live(_distinct(columns, noise)) for columns in (lefts, rights))
            terms.append(Term(left, right, lefts, rights, next(pieces)))
        return terms

    def weighted(self, values: Any) -> Any:
        return values if self.counts is None else values * self.counts

    def sums(self, f: int, values: Weight) -> Array:
        """The weighted sum of a column in each level of a factor."""
        values = np.broadcast_to(self.weighted(values), len(self.codes[f]))
        return np.bincount(self.codes[f], values, self.sizes[f])

    def slope(self, f: int, g: int) -> Weight:
        """The derivative of each row's equation for one factor, in its effect of another."""
        products = [
            x.lefts[f] * x.rights[g] for x in self.terms if not (is_zero(x.lefts[f]) or is_zero(x.rights[g]))
        ]
        return sum(products[1:], products[0]) if products else 0.0


def is_zero(weight: Weight) -> bool:
    return isinstance(weight, float) and weight == 0


def _after(first: Array, rest: Iterator[Array]) -> Iterator[Array]:
    yield first
    while True:  # `yield from` would close the rest
        yield next(rest)
