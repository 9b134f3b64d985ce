"""Cox's partial likelihood and its derivatives, in O(n log n)."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.limits import require_memory
from esteq.linalg.matrices import gram


def resolution(times: Array) -> Array:
    """For each time, the gap within which another differs only by rounding, as 0.1 + 0.2 does from 0.3."""
    return 1e-11 * np.minimum(abs(times), np.nanmax(times) - np.nanmin(times))


def _grouping(groups: Array, rows: Array, shape: tuple[int, int]) -> Any:
    """The sparse matrix that adds each of `rows` into its group."""
    from scipy.sparse import coo_array

    return coo_array((np.ones(len(rows)), (groups, rows)), shape).tocsc()


class _Prefixes:
    """Rows that are at risk at each of the first `stop` event times."""

    def __init__(self, stop: Array, times: int) -> None:
        self._stop, self._leaving = stop, _grouping(stop, np.arange(len(stop)), (times + 1, len(stop)))

    def over_rows(self, values: Array) -> Array:
        """For each time, the sum over the rows at risk."""
        return np.cumsum((self._leaving @ values)[:0:-1], axis=0)[::-1]

    def over_times(self, values: Array) -> Array:
        """For each row, the sum over the times at which it is at risk."""
        running = np.zeros((len(values) + 1, *values.shape[1:]))
        np.cumsum(values, axis=0, out=running[1:])
        return running.take(self._stop, axis=0)


class _Spans:
    """Rows that are at risk from event time `start` up to `stop`, with the methods of `_Prefixes`.

    Each span is cut into the nodes of a binary tree. A difference of running sums would be simpler, but
    it loses a small risk set in the rounding of the large risks that came and went before it.
    """

    def __init__(self, start: Array, stop: Array, times: int) -> None:
        self._times, self._leaves = times, 1 << (times - 1).bit_length()
        self._levels = [1 << level for level in range((times - 1).bit_length())]
        rows, low, high = np.arange(len(start)), start + self._leaves, stop + self._leaves
        nodes, members = [], []
        while len(live := np.flatnonzero(low < high)):
            rows, low, high = rows[live], low[live], high[live]
            first, last = np.flatnonzero(low & 1), np.flatnonzero(high & 1)
            nodes += [low[first], high[last] - 1]
            members += [rows[first], rows[last]]
            low, high = (low + 1) >> 1, high >> 1
        self._cover = _grouping(
            np.concatenate(nodes), np.concatenate(members), (2 * self._leaves, len(start))
        )

    def over_rows(self, values: Array) -> Array:
        tree = self._cover @ values
        for width in self._levels:
            tree[2 * width : 4 * width] += tree[width : 2 * width].repeat(2, axis=0)
        return tree[self._leaves : self._leaves + self._times]

    def over_times(self, values: Array) -> Array:
        tree = np.zeros((2 * self._leaves, *values.shape[1:]))
        tree[self._leaves : self._leaves + self._times] = values
        for width in reversed(self._levels):
            tree[width : 2 * width] = tree[2 * width : 4 * width : 2] + tree[2 * width + 1 : 4 * width : 2]
        return self._cover.T @ tree


class RiskSets:
    """Who is at risk, and who fails, at each distinct time of an event in each stratum.

    A row is at risk over (entry, time]. All rows have positive weight, and at least one has an event.
    Efron's method takes the d tied events of a time in d steps, removing a share of their risk at each.
    """

    def __init__(
        self,
        time: Array,
        event: Array,
        entry: Array | None,
        strata: Array | None,
        weights: Array,
        freq: Array,
        efron: bool,
    ) -> None:
        self.mass, self.failed = weights * freq, np.flatnonzero(event)
        clock, rank = np.unique(time if entry is None else np.concatenate([time, entry]), return_inverse=True)
        if (same := np.diff(clock) <= resolution(clock)[1:]).any():
            rank = np.append(0, np.cumsum(~same))[rank]
        origin = np.zeros(len(time), np.intp) if strata is None else strata * len(clock)
        leaves = rank[: len(time)] + origin
        before = _counter(leaves[self.failed], len(clock) * (1 if strata is None else strata.max() + 1))
        stop = before(leaves + 1)
        self.slot = stop[self.failed] - 1
        times = int(self.slot.max()) + 1
        if entry is None and strata is None:
            self.at_risk: _Prefixes | _Spans = _Prefixes(stop, times)
        else:
            self.at_risk = _Spans(
                before(origin + (0 if entry is None else rank[len(time) :] + 1)), stop, times
            )
        self.failures = np.bincount(self.slot, self.mass[self.failed])
        steps = np.bincount(self.slot, freq[self.failed]).astype(np.int64) if efron else np.ones(times, int)
        require_memory(8 * int(steps.sum()), "Efron's method for this many events", 'Use ties="breslow".')
        self.step_slot = np.arange(times).repeat(steps)
        self.step_mass = (self.failures / steps)[self.step_slot]
        self.share = (np.arange(steps.sum()) - (steps.cumsum() - steps)[self.step_slot]) / steps[
            self.step_slot
        ]
        self.tied = np.flatnonzero(steps > 1)
        rows = self.failed[steps[self.slot] > 1]
        self.tied_rows = _grouping(
            np.searchsorted(self.tied, stop[rows] - 1), rows, (len(self.tied), len(time))
        )


def _counter(keys: Array, size: int) -> Callable[[Array], Array]:
    """How many distinct `keys` lie below a value, for whole numbers from 0 to `size`."""
    if size > 20 * len(keys):
        return np.unique(keys).searchsorted
    return np.append(0, np.cumsum(np.bincount(keys, minlength=size) > 0)).take


class PartialLikelihood:
    """The log partial likelihood at β, and its derivatives on request."""

    def __init__(self, sets: RiskSets, X: Array, offset: Array | float, beta: Array) -> None:
        self._sets, self._X, self.beta = sets, X, beta
        eta = X @ beta + offset
        eta -= eta.max()
        self._risk = np.exp(eta)
        self._massed = sets.mass * self._risk
        at_risk, leaving = sets.at_risk.over_rows(self._massed), np.zeros(len(sets.failures))
        leaving[sets.tied] = sets.tied_rows @ self._massed
        self._size = at_risk[sets.step_slot] - sets.share * leaving[sets.step_slot]
        self.loglik = float(sets.mass[sets.failed] @ eta[sets.failed] - sets.step_mass @ np.log(self._size))

    def _over_steps(self, power: int, count: int) -> list[Array]:
        """Σ mass · shareᵏ / size^power over the steps of each time, for k below `count`."""
        sets, term = self._sets, self._sets.step_mass / self._size**power
        return [np.bincount(sets.step_slot, term * sets.share**k)[:, None] for k in range(count)]

    @cached_property
    def _hazards(self) -> list[Array]:
        return self._over_steps(1, 2)

    @cached_property
    def _expected(self) -> Array:
        """Each row's expected number of events."""
        sets, (hazard, spared) = self._sets, self._hazards
        exposure = sets.at_risk.over_times(hazard[:, 0])
        exposure[sets.failed] -= spared[sets.slot, 0]
        return self._risk * exposure

    @cached_property
    def _sums(self) -> tuple[Array, Array]:
        """Σ mass · risk · x over each risk set, and over the events of each time with ties."""
        values = self._X * self._massed[:, None]
        return self._sets.at_risk.over_rows(values), self._sets.tied_rows @ values

    @cached_property
    def _centres(self) -> tuple[Array, Array]:
        """Σ hazard · x̄ over the steps of each time, and the part of it that tied events are spared."""
        (everyone, leaving), tied = self._sums, self._sets.tied
        q0, q1, q2 = self._over_steps(2, 3)
        centres = q0 * everyone
        centres[tied] -= q1[tied] * leaving
        return centres, q1[tied] * everyone[tied] - q2[tied] * leaving

    @cached_property
    def martingale(self) -> Array:
        """Observed minus expected events in each row."""
        residuals = -self._expected
        residuals[self._sets.failed] += 1
        return residuals

    @cached_property
    def score(self) -> Array:
        return (self._sets.mass * self.martingale) @ self._X

    @cached_property
    def second_moment(self) -> Array:
        """The information, before the means of the risk sets are taken off."""
        return gram(self._X, self._sets.mass * self._expected)

    @cached_property
    def information(self) -> Array:
        (everyone, leaving), (centres, spared) = self._sums, self._centres
        information = self.second_moment - centres.T @ everyone + spared.T @ leaving
        return (information + information.T) / 2

    @cached_property
    def residuals(self) -> Array:
        """Lin and Wei's score residuals ∫(xᵢ − x̄(t)) dMᵢ(t): each row's whole influence on the score."""
        sets, (everyone, leaving), (centres, spared) = self._sets, self._sums, self._centres
        means = self._hazards[0] * everyone
        means[sets.tied] -= self._hazards[1][sets.tied] * leaving
        residuals = sets.at_risk.over_times(centres) - sets.tied_rows.T @ spared
        residuals *= self._risk[:, None]
        residuals += self._X * self.martingale[:, None]
        residuals[sets.failed] -= (means / sets.failures[:, None])[sets.slot]
        return residuals
