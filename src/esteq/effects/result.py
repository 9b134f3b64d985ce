"""What a fit knows of its absorbed effects."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.base import Data
from esteq.data.effects import as_index
from esteq.effects.chunks import Chunk
from esteq.effects.partialled import Partialled
from esteq.effects.solution import Solution
from esteq.effects.state import State
from esteq.errors import InputError, listing
from esteq.linalg.cross_table import ByLevel, level_sums
from esteq.linalg.matrices import or_one, scale_rows
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.solve.jumps import generic_direction
from esteq.solve.root import Root

_SHORT = 50  # rows for each level; the bias is of the order of one over this, so about 2%
_SAMPLE_ROWS = 2000  # of each part, in which the form of ψ is looked at
_UNLINKED = 1e-5  # of its terms, above which a sum of effects changes along the null vector


def effects_of(root: Root) -> Absorbed | None:
    """The effects of a root, if it has any."""
    return getattr(root.system.route, "result", None)


def _level_sizes(state: State, data: Data) -> ByLevel:
    """The number of observations in each level of each factor."""
    equations = state.equations

    def in_part(part: Data) -> tuple[Array, ...]:
        rows = slice(None) if part.kept is None else part.kept
        freq = None if part.freq is None else part.freq[rows]
        pairs = zip(equations.codes(part), equations.factors, strict=True)
        return tuple(np.bincount(codes[rows], freq, groups.size) for codes, groups in pairs)

    return list(data.map_reduce(in_part))


def _effects_in_each_level(state: State) -> ByLevel:
    """For each factor, how many effects a level has to fit its rows with. A redundant slope is none."""
    factors, diagonals = state.equations.factors, state.bread.table.diagonals
    are_free = [(diagonals[f] != 0) & ~state.basis.redundant.get(f, np.False_) for f in range(len(factors))]
    return [
        np.maximum(sum(free for free, other in zip(are_free, factors, strict=True) if other is groups), 1)
        for groups in factors
    ]


def _without_singletons(solution: Solution) -> tuple[Data, ByLevel]:
    """The data without the rows that add nothing to any sum once their own effects have fitted them, and the sizes
    of the levels then. Such rows are looked for in the levels that have no more rows than effects, again and again.
    """
    state, U, V = solution.state, solution.state.bread.U, solution.V
    data = state.data
    effects_each = _effects_in_each_level(state)
    small = NEGLIGIBLE_PART + 100 * state.bread.table.error
    usual_score = np.sqrt(solution.sums.meat.diagonal() / data.nobs)
    usual_residual = state.units * [abs(x).sum() / data.nobs for x in state.bread.table.diagonals]

    def singletons(are_short: ByLevel, chunk: Chunk) -> list[Array]:
        marked = np.any([levels[codes] for levels, codes in zip(are_short, chunk.codes, strict=True)], axis=0)
        if not (marked := marked & (chunk.copies == 1)).any():
            return []
        rows = Partialled(chunk := chunk.only(marked), U, V)
        slopes = sum(abs(left.dense) for left, _ in rows.terms)
        usual_slope = np.max(sum(abs(term.left.dense) for term in chunk.terms), axis=0)
        scores = abs(scale_rows(rows.scores.dense, chunk.weights))
        is_spent = ((slopes <= small * usual_slope) & (scores <= small * usual_score)).all(axis=1)
        residuals = abs(scale_rows(np.column_stack(chunk.level_scores), chunk.weights))
        return [chunk.positions[is_spent & (residuals <= small * usual_residual).all(axis=1)]]

    while True:
        sizes = _level_sizes(state, data)
        are_short = [(size > 0) & (size <= most) for size, most in zip(sizes, effects_each, strict=True)]
        found = state.on(data).reduce(partial(singletons, are_short)) if any(map(np.any, are_short)) else []
        if not 0 < sum(map(len, found)) < data.size:
            return data, sizes
        data = data.without(np.concatenate(found))


def _has_incidental_bias(state: State) -> bool:
    """Whether noise in the effects biases β (Neyman and Scott, 1948).

    It does not where ψ is linear in the effects, nor where they multiply all of its slopes alike, as in a
    Poisson model.
    """
    if state.equations.route.linear:
        return False
    amounts = state.units * (1 + generic_direction(len(state.alphas)) / 2)
    moves = [np.full(len(alpha), amount) for alpha, amount in zip(state.alphas, amounts, strict=True)]
    evaluators = state.evaluator(), state.stepped(moves, 0.1).evaluator()

    def in_part(part: Data) -> int:
        span = part.spans(_SAMPLE_ROWS)[0]
        before, after = (Chunk(evaluate(part), span).response(moves) for evaluate in evaluators)
        ratio = (before * after).sum(axis=0) / or_one((before**2).sum(axis=0))
        return int(
            not (abs(after - ratio * before).sum(axis=0) <= NEGLIGIBLE_PART * abs(after).sum(axis=0)).all()
        )

    with np.errstate(all="ignore"):
        return bool(state.data.map_reduce(in_part))


class Absorbed:
    """The effects at a root. `data` are the rows that count: those `given`, less separated rows and singletons."""

    def __init__(self, solution: Solution, given: Data) -> None:
        self.state, self._given = solution.state, given
        self.equations, self._table = self.state.equations, self.state.bread.table
        self.keys = list(self.equations.effects)
        self.data, sizes = _without_singletons(solution)
        self.levels = {key: np.count_nonzero(size) for key, size in zip(self.keys, sizes, strict=True)}
        self.n_separated = given.size - self.state.data.size
        self.n_singletons = self.state.data.size - self.data.size

    # Counts.

    @cached_property
    def _counting_table(self) -> Any:
        return self.state.on(self.data).bread.table if self.n_singletons else self._table

    @property
    def count(self) -> int:
        """The levels that are not redundant, among the rows that count."""
        return self._counting_table.rank

    def count_of(self, factors: list[int]) -> int:
        """The same for some of the factors alone."""
        return self.count if len(factors) == len(self.keys) else self._counting_table.only(factors).rank

    @cached_property
    def separated(self) -> Array:
        """The positions of the rows that infinite effects fit exactly."""
        return np.setdiff1d(self._given.counted, self.state.data.counted, assume_unique=True)

    # Values.

    @cached_property
    def _written(self) -> ByLevel:
        """For each factor, a column of effects followed by their slopes in β."""
        state, levels = self.state, [effects.levels for effects in self.equations.effects.values()]
        columns = [np.column_stack([alpha, -U]) for alpha, U in zip(state.alphas, state.bread.U, strict=True)]
        orders = {g: _order(levels[g]) for g in self._table.rest}
        return state.basis.as_written(self._table.normalised(columns, orders))

    @cached_property
    def _values(self) -> ByLevel:
        """The effects, with NaN for a level that has no rows or no slope, and the sign of one that is infinite."""
        found, state = [], self.state
        for f, columns in enumerate(self._written):
            used = level_sums(self._table.factors[f], 1.0) > 0
            if not self.equations.route.may_kink:  # with a kink, a level at its root may have no slope
                used &= (self._table.diagonals[f] != 0) | state.basis.redundant.get(f, False)
            signs = state.signs.get(f, 0)
            found.append(
                np.where(signs != 0, np.copysign(np.inf, signs), np.where(used, columns[:, 0], np.nan))
            )
        return found

    @property
    def by_label(self) -> dict[Any, Any]:
        import pandas as pd

        return {
            key: pd.Series(values, effects.levels, name=key).take(_order(effects.levels))
            for values, (key, effects) in zip(self._values, self.equations.effects.items(), strict=True)
        }

    def codes(self, key: Any, *columns: Any) -> Array:
        """The level of each of some new labels."""
        labels = as_index(columns)
        codes = self.equations.effects[key].levels.get_indexer(labels)
        unseen, f, factors = codes < 0, self.keys.index(key), self.equations.factors
        if not any(groups is factors[f] for groups in factors[:f]):  # a later trend may need no value
            unseen |= np.isnan(self._values[f][codes])
        if unseen.any():
            raise InputError(
                f"The fit has no effect of {key!r} for {listing(labels[unseen].unique().tolist())}. "
                "Leave out those rows, or fit with them."
            )
        return np.asarray(codes)

    # Sums of the effects in any rows, given their levels and the column that each sloped factor multiplies.

    def _columns(self, slopes: Mapping[Any, Array]) -> list[Any]:
        return [slopes.get(key, 1.0) for key in self.keys]

    def total(self, codes: list[Array], slopes: Mapping[Any, Array]) -> Array:
        terms = _terms(self._values, codes, self._columns(slopes))
        with np.errstate(invalid="ignore"):
            return np.where(np.isinf(terms).any(axis=0), np.nansum(terms, axis=0), terms.sum(axis=0))

    def is_determined(self, codes: list[Array], slopes: Mapping[Any, Array]) -> Array:
        """Whether each sum is the same in every solution."""
        terms = _terms(self._table.null_vector, codes, self.state.basis.columns(self._columns(slopes), codes))
        return abs(terms.sum(axis=0)) <= _UNLINKED * abs(terms).sum(axis=0)

    def responses(self, moves: Array, codes: list[Array], slopes: Mapping[Any, Array]) -> Array:
        """How each factor's part follows some moves of β, as a (factors, moves, rows) array."""
        return _terms([columns[:, 1:] @ moves for columns in self._written], codes, self._columns(slopes))

    # The display.

    def facts(self) -> list[tuple[str, str]]:
        levels = ", ".join(f"{key} ({count:,})" for key, count in self.levels.items())
        if redundant := sum(self.levels.values()) - self.count:
            levels += f"; {redundant:,} redundant"
        left_out = []
        if infinite := sum(map(np.count_nonzero, self.state.signs.values())):
            left_out.append(
                f"{_count(self.n_separated, 'separated row')} ({_count(infinite, 'infinite effect')})"
            )
        elif self.n_separated:
            left_out.append(_count(self.n_separated, "separated row"))
        if self.n_singletons:
            left_out.append(_count(self.n_singletons, "singleton"))
        return [("Effects", levels), *([("Left out", ", ".join(left_out))] if left_out else [])]

    def notes(self) -> list[str]:
        is_long = self.data.nobs >= _SHORT * sum(self.levels.values())  # this needs no count
        if (
            is_long
            or not _has_incidental_bias(self.state)
            or (each := self.data.nobs / max(self.count, 1)) >= _SHORT
        ):
            return []
        return [
            f"psi is not linear in the effects, and there are only {each:.1f} rows for each, so the estimates have "
            "incidental-parameter bias. It is of the order of one over that number, and no error allows for it."
        ]


@np.errstate(invalid="ignore")
def _terms(by_level: ByLevel, codes: list[Array], columns: list[Any]) -> Array:
    """Each row's own entries times its columns, as a (factors, ..., rows) array. A column of zero needs no entry."""
    parts = zip(by_level, codes, columns, strict=True)
    return np.array([np.where(column == 0, 0.0, x[own].T * column) for x, own, column in parts])


def _order(levels: Any) -> Array:
    try:
        return np.asarray(levels.argsort())
    except TypeError:  # labels of mixed types have no order
        return np.arange(len(levels))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
