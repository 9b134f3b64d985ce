"""What a fit knows of its absorbed effects."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.base import Data
from esteq.data.effects import as_index
from esteq.effects.checks import has_incidental_bias
from esteq.effects.equations import Chunk
from esteq.effects.profile import Profile
from esteq.effects.projection import residuals
from esteq.effects.state import Partialled, State
from esteq.errors import InputError, listing
from esteq.linalg.cross_table import level_sums
from esteq.linalg.matrices import scale_rows
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.solve.root import Root

_SHORT = 50  # rows for each level; the bias is of the order of one over this, so about 2%


def effects_of(root: Root) -> Absorbed | None:
    """The effects of a root, if it has any."""
    return getattr(root.system.route, "result", None)


def _without_singletons(profile: Profile) -> tuple[Data, Array]:
    """The data without the rows that add nothing to any sum once their own effects have fitted them, and those.

    They are looked for in the levels that have no more rows than effects, again and again.
    """
    state, U, V = profile.state, profile.state.bread.U, profile.V
    factors, data = state.equations.factors, state.support.data
    most = [sum(other is groups for other in factors) for groups in factors]
    small = NEGLIGIBLE_PART + 100 * state.bread.table.error
    usual, found = np.sqrt(profile.sums_of_all.meat.diagonal() / data.nobs), [np.zeros(0, np.intp)]

    def spent(few: list[Array], chunk: Chunk) -> list[Array]:
        marked = np.logical_or.reduce([own[codes] for own, codes in zip(few, chunk.codes, strict=True)])
        if not (marked := marked & (chunk.copies == 1)).any():
            return []
        rows = Partialled(chunk.only(marked), U, V)
        lefts, whole = sum(abs(left) for left, _ in rows.terms), sum(abs(x.left) for x in rows.chunk.terms)
        scores = scale_rows(rows.scores, rows.chunk.weights)
        return [
            rows.chunk.positions[
                ((lefts <= small * np.max(whole, axis=0)) & (abs(scores) <= small * usual)).all(axis=1)
            ]
        ]

    while True:
        few = [(x > 0) & (x <= limit) for x, limit in zip(_sizes(state), most, strict=True)]
        rows = np.concatenate(
            [found[0], *(state.reduce(partial(spent, few)) if any(map(np.any, few)) else ())]
        )
        if not 0 < len(rows) < data.size:
            return data, np.sort(np.concatenate(found))
        data, found = data.without(rows), [*found, rows]
        state = state.on(replace(state.support, data=data))


def _sizes(state: State) -> list[Array]:
    """The number of observations in each level of each factor."""
    equations = state.equations

    def in_part(part: Data) -> tuple[Array, ...]:
        rows = slice(None) if part.kept is None else part.kept
        pairs = zip(equations.codes(part), equations.factors, strict=True)
        freq = None if part.freq is None else part.freq[rows]
        return tuple(np.bincount(codes[rows], freq, groups.size) for codes, groups in pairs)

    return list(state.support.data.map_reduce(in_part))


class Absorbed:
    """The effects at a root. `data` are the rows that count, without separated rows and singletons."""

    def __init__(self, profile: Profile, given: Data) -> None:
        self.profile, self.state, self._given = profile, profile.state, given
        self.equations, self.table = self.state.equations, self.state.bread.table
        self.keys = list(self.equations.effects)
        self.data, self.singletons = _without_singletons(profile)

    @cached_property
    def _counting(self) -> State:
        """On the rows that count."""
        return (
            self.state.on(replace(self.state.support, data=self.data)) if len(self.singletons) else self.state
        )

    def release(self) -> None:
        """Free what was kept while the fit was made."""
        self.profile.release()

    # Counts.

    @cached_property
    def count(self) -> int:
        """The levels that are not redundant, among the rows that count."""
        return self._counting.bread.table.rank

    def count_of(self, factors: list[int]) -> int:
        """The same for some of the factors alone."""
        if len(factors) == len(self.keys):
            return self.count
        return self._counting.bread.table.only(factors).rank

    @cached_property
    def levels(self) -> dict[Any, int]:
        """How many levels each factor has among the rows that count."""
        return dict(zip(self.keys, map(int, map(np.count_nonzero, _sizes(self._counting))), strict=True))

    @property
    def redundant(self) -> int:
        return sum(self.levels.values()) - self.count

    @cached_property
    def separated(self) -> Array:
        """The positions of the rows that infinite effects fit exactly."""
        return np.setdiff1d(_positions(self._given), _positions(self.state.support.data), assume_unique=True)

    @property
    def n_separated(self) -> int:
        return self._given.size - self.state.support.data.size

    @property
    def n_singletons(self) -> int:
        return self.state.support.data.size - self.data.size

    # Values.

    @cached_property
    def _normalised(self) -> list[Array]:
        """For each factor, a column of effects followed by their slopes in β."""
        pairs = zip(self.state.alphas, self.state.bread.U, strict=True)
        levels = [effects.levels for effects in self.equations.effects.values()]
        orders = {g: _order(levels[g]) for g in self.table.rest}
        return self.table.normalised([np.column_stack([alpha, -U]) for alpha, U in pairs], orders)

    @cached_property
    def values(self) -> dict[Any, Array]:
        found, signs = {}, self.state.support.signs
        for f, key in enumerate(self.keys):
            used = level_sums(self.table.factors[f], 1.0) > 0
            if (
                not self.equations.route.may_kink
            ):  # a kink can leave a level that has its root without a slope
                used &= self.table.diagonals[f] != 0
            found[key] = np.where(used, self._normalised[f][:, 0], np.nan)
            if signs:
                found[key] = np.where(signs[f] != 0, np.copysign(np.inf, signs[f]), found[key])
        return found

    @property
    def slopes(self) -> dict[Any, Array]:
        return {key: columns[:, 1:] for key, columns in zip(self.keys, self._normalised, strict=True)}

    @property
    def by_label(self) -> dict[Any, Any]:
        import pandas as pd

        return {
            key: pd.Series(self.values[key], effects.levels, name=key).take(_order(effects.levels))
            for key, effects in self.equations.effects.items()
        }

    def rows(self, key: Any) -> Array:
        """Each stored row's own effect."""
        self._given.require_all_rows("The effect of each row", "the labels are in the partitions")
        f = self.keys.index(key)
        rows = self.values[key][self.equations.factors[f].codes]
        if self.n_separated:  # a row that one level separates keeps its infinite sum, and any other has none
            signs, out = self.state.support.signs, self.separated
            by_level = np.zeros(len(out), bool)
            for own, groups in zip(signs, self.equations.factors, strict=False):
                by_level |= own[groups.codes[out]] != 0
            rows[out] = np.where(by_level, np.where(np.isnan(rows[out]), 0, rows[out]), np.nan)
        return rows

    def codes(self, key: Any, *columns: Any) -> Array:
        """The level of each of some new labels."""
        labels = as_index(columns)
        codes = self.equations.effects[key].levels.get_indexer(labels)
        if (unseen := (codes < 0) | np.isnan(self.values[key][codes])).any():
            raise InputError(
                f"The fit has no effect of {key!r} for {listing(labels[unseen].unique().tolist())}. "
                "Leave out those rows, or fit with them."
            )
        return np.asarray(codes)

    def is_determined(self, codes: Mapping[Any, Array], times: Mapping[Any, Array] | None = None) -> Array:
        """Whether the sum of each row's effects is the same in every solution."""
        null = dict(zip(self.keys, self.table.null_vector, strict=True))
        terms = np.array([null[key][codes[key]] * (times or {}).get(key, 1.0) for key in codes])
        return abs(terms.sum(axis=0)) <= NEGLIGIBLE_PART**0.5 / 100 * abs(terms).sum(axis=0)

    def partial_out(self, columns: Array) -> Array:
        """The residuals of some columns from the effects, under the rows' own weights in the bread."""
        data, m = self.state.support.data, range(len(self.keys))
        data.require_all_rows("Partialling out a column", "it is in memory")

        def slopes(chunk: Any) -> list[Array]:
            term, *others = chunk.terms
            if others:
                raise InputError("Effects can be partialled out only where psi has one linear predictor.")
            lefts = [-chunk.weighted(x) for x in term.lefts]
            return [np.array([np.broadcast_to(x, len(term.left)) for x in (*lefts, *term.rights)])]

        both, rows = np.hstack(self.state.reduce(slopes)), slice(None) if data.kept is None else data.kept
        found = np.zeros(np.shape(columns))
        found[rows] = residuals(
            np.asarray(columns, float)[rows], self.table, [*both[: len(m)]], [*both[len(m) :]]
        )
        return found

    def influence_of_sum(self, slopes: Mapping[Any, Array]) -> tuple[Array, Array]:
        """For a sum with these derivatives in each row's effects: its gradient in β through them, and each
        row's influence on it through them at a fixed β."""
        data, factors = self.state.support.data, self.equations.factors
        sums = [
            level_sums(groups, slopes.get(key, 0.0))[:, None]
            for key, groups in zip(self.keys, factors, strict=True)
        ]
        solved, rows = self.table.transposed.solve(sums), np.zeros(data.rows.n)

        def fill(chunk: Any) -> None:
            pairs = zip(solved, chunk.codes, chunk.values[1], strict=True)
            rows[chunk.rows] = sum(x[codes, 0] * own for x, codes, own in pairs)

        self.state.reduce(fill)
        gradient = -sum(total[:, 0] @ U for total, U in zip(sums, self.state.bread.U, strict=True))
        return np.asarray(gradient), rows if data.weights is None else rows * data.weights

    # The display.

    def facts(self) -> list[tuple[str, str]]:
        levels = ", ".join(f"{key} ({count:,})" for key, count in self.levels.items())
        facts = [("Effects", levels + f"; {self.redundant:,} redundant" * bool(self.redundant))]
        signs, left_out = self.state.support.signs, []
        if self.n_separated or signs:
            infinite = sum(map(np.count_nonzero, signs))
            levels = f" ({_count(infinite, 'infinite effect')})" * bool(infinite)
            left_out.append(_count(self.n_separated, "separated row") + levels)
        if self.n_singletons:
            left_out.append(_count(self.n_singletons, "singleton"))
        return facts + [("Left out", ", ".join(left_out))] * bool(left_out)

    def notes(self) -> list[str]:
        if not self._is_biased or (each := self.data.nobs / max(self.count, 1)) >= _SHORT:
            return []
        return [
            f"psi is not linear in the effects, and there are only {each:.1f} rows for each, so the estimates have "
            "incidental-parameter bias. It is of the order of one over that number, and no error allows for it."
        ]

    @cached_property
    def _is_biased(self) -> bool:
        return has_incidental_bias(self.state)


def _order(levels: Any) -> Array:
    try:
        return np.asarray(levels.argsort())
    except TypeError:  # labels of mixed types have no order
        return np.arange(len(levels))


def _positions(data: Data) -> Array:
    return np.arange(data.rows.n) if data.kept is None else data.kept


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
