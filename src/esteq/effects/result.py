"""What a fit knows of its absorbed effects."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.base import Data
from esteq.data.effects import as_index
from esteq.data.groups import Groups
from esteq.effects.checks import has_incidental_bias
from esteq.effects.profile import Profile
from esteq.effects.projection import residuals
from esteq.errors import InputError, listing
from esteq.linalg.cross_table import level_sums
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.solve.root import Root

_SHORT = 50  # rows for each level; the bias is of the order of one over this, so about 2%


def effects_of(root: Root) -> Absorbed | None:
    """The effects of a root, if it has any."""
    return getattr(root.system.route, "result", None)


def _alone(factors: list[Groups], data: Data) -> Array:
    """The rows of levels with no more rows than effects, and of those that become so without these."""
    rows = np.arange(data.rows.n) if data.kept is None else data.kept
    freq, found = None if data.freq is None else data.freq[rows], [rows[:0]]
    cells = {id(x): (x.codes if data.kept is None else x.codes[rows], x) for x in factors}
    while True:
        marked = np.zeros(len(rows), bool)
        for codes, groups in cells.values():
            counts = np.bincount(codes, freq, groups.size)
            if (few := (counts > 0) & (counts <= sum(other is groups for other in factors))).any():
                marked |= few[codes]
        if not marked.any():
            return np.sort(np.concatenate(found))
        found.append(rows[marked])
        rows, freq = rows[~marked], None if freq is None else freq[~marked]
        cells = {key: (codes[~marked], groups) for key, (codes, groups) in cells.items()}


class Absorbed:
    """The effects at a root. `data` are the rows that count, without separated rows and singletons."""

    def __init__(self, profile: Profile, given: Data) -> None:
        self.profile, self.state, self._given = profile, profile.state, given
        self.equations, self.table = self.state.equations, self.state.bread.table
        self.keys = list(self.equations.effects)
        self.data = solved_on = self.state.support.data
        self.singletons, self._fitted = np.zeros(0, np.intp), 0
        if not solved_on.pass_cost and len(alone := _alone(list(self.equations.factors), solved_on)):
            self._set_aside(alone)

    def _set_aside(self, alone: Array) -> None:
        """Leave out those of these rows that add nothing to any sum once their own effects have fitted them."""
        rows, meat = self.profile.partialled(alone), self.profile.sums_of_all.meat
        small, nobs = NEGLIGIBLE_PART + 100 * self.table.error, self.data.nobs
        lefts = sum(abs(left) for left, _ in rows.terms)
        spent = (lefts <= small * sum(abs(term.left) for term in rows.chunk.terms).max(axis=0)).all(axis=1)
        weights = 1 if self.data.weights is None else self.data.weights[alone, None]
        spent &= (abs(rows.scores * weights) <= small * np.sqrt(meat.diagonal() / nobs)).all(axis=1)
        if self.data.freq is not None:
            spent &= self.data.freq[alone] == 1
        if not spent.any():
            return
        m = range(len(self.keys))
        own = np.array([[np.broadcast_to(rows.chunk.slope(f, g), len(alone))[spent] for g in m] for f in m])
        self._fitted = int(np.linalg.matrix_rank(own.transpose(2, 0, 1), rtol=small).sum())
        self.singletons = alone[spent]
        self.data = self.data.only(np.setdiff1d(_positions(self.data), self.singletons, assume_unique=True))

    def release(self) -> None:
        """Forget the rows that were kept while the fit was made."""
        self.profile.release()

    # Counts.

    @cached_property
    def count(self) -> int:
        """The levels that are not redundant, among the rows that count."""
        return self.table.rank - self._fitted

    def count_of(self, factors: list[int]) -> int:
        """The same for some of the factors alone."""
        if len(factors) == len(self.keys):
            return self.count
        table = self.table.only(factors)
        if len(self.singletons):
            counts = ~np.isin(_positions(self.state.support.data), self.singletons)
            fewer = {id(weight): weight * counts for weight in table.weights.values()}
            table = type(table)(
                table.factors, {at: fewer[id(x)] for at, x in table.weights.items()}, table.error
            )
        return table.rank

    @cached_property
    def levels(self) -> dict[Any, int]:
        """How many levels each factor has among the rows that count."""
        cells = self.table.factors if not len(self.singletons) else self.equations.cells(self.data, [])
        return {
            key: int(np.count_nonzero(level_sums(groups, 1.0)))
            for key, groups in zip(self.keys, cells, strict=True)
        }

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
        return self.table.normalised([np.column_stack([alpha, -U]) for alpha, U in pairs])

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

        found = {}
        for key, effects in self.equations.effects.items():
            series = pd.Series(self.values[key].copy(), effects.levels, name=key)
            try:
                found[key] = series.sort_index()
            except TypeError:  # labels of mixed types have no order
                found[key] = series
        return found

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
        found[rows] = residuals(np.asarray(columns, float)[rows], self.table, both[: len(m)], both[len(m) :])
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
        each = self.data.nobs / max(self.count, 1)
        if each >= _SHORT or not self._is_biased:
            return []
        return [
            f"psi is not linear in the effects, and there are only {each:.1f} rows for each, so the estimates have "
            "incidental-parameter bias. It is of the order of one over that number, and no error allows for it."
        ]

    @cached_property
    def _is_biased(self) -> bool:
        return has_incidental_bias(self.state)


def _positions(data: Data) -> Array:
    return np.arange(data.rows.n) if data.kept is None else data.kept


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)
