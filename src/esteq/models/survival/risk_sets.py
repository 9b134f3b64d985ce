"""Cox's partial likelihood and its derivatives, in O(n log n)."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.limits import require_memory
from esteq.linalg.matrices import gram

# Times are tied if they agree to this many digits, which is more than a few sums or differences lose.
SAME_TIME = 1e-11
# The widest range of the linear predictor that one scale can serve: exp(-2 × this) is far from underflow.
ONE_SCALE = 200.0
# Keys that span more than this for each one are searched, and others are looked up in a table.
_SCATTERED = 20
# With fewer rows than this in a stratum, a loop over the strata is slower than a tree.
_LONG_RUN = 30


def resolution(times: Array) -> Array:
    """For each time, the gap within which another differs only by rounding, as 0.1 + 0.2 does from 0.3."""
    return SAME_TIME * np.minimum(abs(times), np.nanmax(times) - np.nanmin(times))


def _grouping(groups: Array, rows: Array, shape: tuple[int, int]) -> Any:
    """The sparse matrix that adds each of `rows` into its group."""
    from scipy.sparse import csc_array

    ends = np.append(0, np.bincount(rows, minlength=shape[1]).cumsum())
    return csc_array((np.ones(len(rows)), groups[np.argsort(rows, kind="stable")], ends), shape)


class _RunningRisks:
    """The matrix R[t, i] = exp(ηᵢ − shift[t]) if row i is at risk at event time t, and otherwise zero.

    Here the times fall in `runs`, as those of strata do. Row i is at risk from the start of one run until just
    before `stop[i]`, or never if that is 0, so products with R are running sums.
    """

    def __init__(self, stop: Array, leaving: Any, runs: list[slice], eta: Array) -> None:
        self.shift = np.full(leaving.shape[0] - 1, eta.max())
        self._stop, self._runs, self._risk = stop, runs, np.exp(eta - self.shift[0])
        self._leaving = _with_entries(leaving, self._risk)

    def over_rows(self, values: Array) -> Array:
        """R @ values, for a matrix of values."""
        sums = (self._leaving @ values)[1:]
        for run in self._runs:
            np.cumsum(backwards := sums[run][::-1], axis=0, out=backwards)
        return sums

    def over_times(self, values: Array) -> Array:
        """Rᵀ @ values."""
        running = np.zeros((len(values) + 1, values.shape[1]))
        for run in self._runs:
            np.cumsum(values[run], axis=0, out=running[1:][run])
        rows = running.take(self._stop, axis=0)
        rows *= self._risk[:, None]
        return rows


def _with_entries(matrix: Any, entries: Array) -> Any:
    """A sparse matrix of the same pattern."""
    other = copy.copy(matrix)
    other.data = entries
    return other


def _segment_cover(start: Array, stop: Array, times: int) -> Any:
    """The sparse (nodes, rows) matrix that cuts each span of times into the nodes of a segment tree.

    Node 1 is the root, node j has the children 2j and 2j + 1, and the second half are the leaves.
    """
    leaves = 1 << (times - 1).bit_length()
    rows, low, high = np.arange(len(start)), start + leaves, stop + leaves
    nodes, members = [rows[:0]], [rows[:0]]
    while len(live := np.flatnonzero(low < high)):
        rows, low, high = rows[live], low[live], high[live]
        first, last = np.flatnonzero(low & 1), np.flatnonzero(high & 1)
        nodes += [low[first], high[last] - 1]
        members += [rows[first], rows[last]]
        low, high = (low + 1) >> 1, high >> 1
    return _grouping(np.concatenate(nodes), np.concatenate(members), (2 * leaves, len(start)))


class _TreeRisks:
    """`_RunningRisks` for any spans of time and any range of η, by a segment tree.

    A difference of running sums would lose a small risk set in the rounding of the large risks that came
    and went before it. Where η is too wide for one scale, each node has its own, as in log-sum-exp: the
    largest η of the rows that are at risk throughout its times.
    """

    def __init__(self, cover: Any, times: int, eta: Array) -> None:
        leaves = cover.shape[0] // 2
        self._leaves = slice(leaves, leaves + times)
        self._levels = [1 << level for level in range(leaves.bit_length() - 1)]
        self._rescale: Array | None = None  # from the scale of each node's parent to its own
        spans = np.diff(cover.indptr)
        if np.ptp(eta) <= ONE_SCALE:
            self.shift = np.full(times, eta.max())
            self._cover = _with_entries(cover, np.exp(eta - self.shift[0]).repeat(spans))
            return
        scale, entries = np.full(2 * leaves, eta.min()), eta.repeat(spans)
        np.maximum.at(scale, cover.indices, entries)
        for width in self._levels:
            children = scale[2 * width : 4 * width]
            np.maximum(children, scale[width : 2 * width].repeat(2), out=children)
        self.shift = scale[self._leaves]
        self._cover = _with_entries(cover, np.exp(entries - scale[cover.indices]))
        self._rescale = np.exp(scale[:leaves].repeat(2) - scale)[:, None]

    def _rescaled(self, values: Array, nodes: slice) -> Array:
        return values if self._rescale is None else values * self._rescale[nodes]

    def over_rows(self, values: Array) -> Array:
        tree = self._cover @ values
        for width in self._levels:
            children = slice(2 * width, 4 * width)
            tree[children] += self._rescaled(tree[width : 2 * width].repeat(2, axis=0), children)
        return tree[self._leaves]

    def over_times(self, values: Array) -> Array:
        tree = np.zeros((self._cover.shape[0], values.shape[1]))
        tree[self._leaves] = values
        for width in reversed(self._levels):
            children = slice(2 * width, 4 * width)
            below = self._rescaled(tree[children], children)
            tree[width : 2 * width] = below[::2] + below[1::2]
        return self._cover.T @ tree


def _ranks(times: Array) -> tuple[Array, int]:
    """Whole numbers in the order of the times, equal where those are tied, and a bound on them."""
    clock, rank = np.unique(times, return_inverse=True)
    if (same := np.diff(clock) <= resolution(clock)[1:]).any():
        rank = np.append(0, np.cumsum(~same))[rank]
    return rank, len(clock)


def spans_at_risk(
    time: Array, failed: Array, entry: Array | None, strata: Array | None
) -> tuple[Array, Array]:
    """`start` and `stop`, such that each row is at risk at the times of events in `range(start, stop)`.

    Those are the distinct times of the rows `failed`, numbered in order within one stratum after another.
    """
    rank, size = _ranks(time if entry is None else np.concatenate([time, entry]))
    origin = 0 if strata is None else strata * size
    leaves = rank[: len(time)] + origin
    before = _counter(leaves[failed], size * (1 if strata is None else strata.max() + 1))
    start = before(origin if entry is None else origin + rank[len(time) :] + 1)
    return np.broadcast_to(start, time.shape), before(leaves + 1)


def span_totals(start: Array, stop: Array, times: int) -> Callable[[Array], Array]:
    """A function of a value for each row, which gives at each time the total over the spans that hold it."""
    if not start.any():
        return lambda values: np.bincount(stop, values, times + 1)[:0:-1].cumsum()[::-1]
    tree = _TreeRisks(_segment_cover(start, stop, times), times, np.zeros(len(stop)))
    return lambda values: tree.over_rows(values[:, None])[:, 0]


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
        self.weighted = bool((self.mass != 1).any())
        self._start, self._stop = _, stop = spans_at_risk(time, self.failed, entry, strata)
        self.slot = stop[self.failed] - 1
        times = int(self.slot.max()) + 1
        self.failures = np.bincount(self.slot, self.mass[self.failed])
        steps = np.bincount(self.slot, freq[self.failed]).astype(np.int64) if efron else np.ones(times, int)
        require_memory(8 * int(steps.sum()), "Efron's method for this many events", 'Use ties="breslow".')
        self.step_slot = np.arange(times).repeat(steps)
        self.step_mass = (self.failures / steps)[self.step_slot]
        first_steps = steps.cumsum() - steps
        self.share = (np.arange(steps.sum()) - first_steps[self.step_slot]) / steps[self.step_slot]
        self.tied = np.flatnonzero(steps > 1)
        rows = self.failed[steps[self.slot] > 1]
        self.tied_rows, self._tied_slots = rows, stop[rows] - 1

    @cached_property
    def examples(self) -> Array:
        """A row that fails at each time. The times are in order within each stratum, and so are the strata."""
        rows = np.empty(len(self.failures), np.intp)
        rows[self.slot] = self.failed
        return rows

    def components(self) -> Array:
        """A code for each row, from 1, that is shared along chains of overlapping risk sets; 0 if it is in none."""
        start, stop, times = self._start, self._stop, len(self.failures)
        at_risk = start < stop
        if not start.any():
            return at_risk.astype(np.intp)
        # A row links each of its times, but the first, to the time before.
        begun, ended = (np.bincount(ends[at_risk], minlength=times + 1) for ends in (start + 1, stop))
        links = begun - ended
        return np.cumsum(links.cumsum() == 0)[start] * at_risk

    @cached_property
    def _ties(self) -> Any:
        """Adds up the events of each time with ties."""
        places = np.searchsorted(self.tied, self._tied_slots)
        return _grouping(places, self.tied_rows, (len(self.tied), len(self._stop)))

    @cached_property
    def _running(self) -> tuple[Array, Any, list[slice]] | None:
        """The arguments of `_RunningRisks`, unless some rows enter late or the strata are too small for it."""
        times, at_risk = len(self.failures), self._start < self._stop
        firsts = np.flatnonzero(np.bincount(self._start[at_risk]))
        ends, stop = np.append(firsts[1:], times), self._stop * at_risk
        limit = ends.repeat(ends - firsts).take(self._start, mode="clip")  # the end of each row's run
        if len(firsts) > 1 + len(stop) / _LONG_RUN or (stop > limit).any():
            return None
        return (
            stop,
            _grouping(stop, np.arange(len(stop)), (times + 1, len(stop))),
            list(map(slice, firsts, ends)),
        )

    @cached_property
    def _cover(self) -> Any:
        return _segment_cover(self._start, self._stop, len(self.failures))

    def risks(self, eta: Array) -> _RunningRisks | _TreeRisks:
        """The relative risks of the rows in each risk set."""
        if self._running is not None and np.ptp(eta) <= ONE_SCALE:
            return _RunningRisks(*self._running, eta)
        return _TreeRisks(self._cover, len(self.failures), eta)

    def tied_risks(self, eta: Array, shift: Array) -> Any:
        """The part of `risks` that is the events of the times with ties, as a sparse matrix."""
        if not len(self.tied):
            return np.zeros((0, len(eta)))
        return _with_entries(self._ties, np.exp(eta[self.tied_rows] - shift[self._tied_slots]))


def _counter(keys: Array, size: int) -> Callable[[Any], Array]:
    """How many distinct `keys` lie below a value, for whole numbers from 0 to `size`."""
    if size > _SCATTERED * len(keys):
        return np.unique(keys).searchsorted
    return np.append(0, np.cumsum(np.bincount(keys, minlength=size) > 0)).take


class PartialLikelihood:
    """The log partial likelihood at β, and its derivatives on request."""

    def __init__(self, sets: RiskSets, X: Array, eta: Array, factors: Array | None = None) -> None:
        """Derivatives are in the coefficients of `X`, and `eta` is the linear predictor.

        `factors`, of zero or more, multiply each time's term in the derivatives.
        """
        self._factors = factors
        self._sets, self._X, self._eta, self._risks = sets, X, eta, sets.risks(eta)
        self._tied = sets.tied_risks(eta, self._risks.shift)
        at_risk, leaving = self._risks.over_rows(sets.mass[:, None])[:, 0], np.zeros(len(sets.failures))
        leaving[sets.tied] = self._tied @ sets.mass
        self._size = at_risk[sets.step_slot] - sets.share * leaving[sets.step_slot]
        own = eta[sets.failed] - self._risks.shift[sets.slot]
        self.loglik = float(sets.mass[sets.failed] @ own - sets.step_mass @ np.log(self._size))

    def with_factors(self, factors: Array) -> PartialLikelihood:
        return PartialLikelihood(self._sets, self._X, self._eta, factors)

    def _over_steps(self, power: int, count: int) -> list[Array]:
        """Σ mass · shareᵏ / size^power over the steps of each time, for k below `count`."""
        sets, term = self._sets, self._sets.step_mass / self._size**power
        if self._factors is not None:
            term *= self._factors[sets.step_slot]
        return [np.bincount(sets.step_slot, term * sets.share**k)[:, None] for k in range(count)]

    @cached_property
    def _hazards(self) -> list[Array]:
        return self._over_steps(1, 2)

    @cached_property
    def _expected(self) -> Array:
        """Each row's expected number of events."""
        hazard, spared = self._hazards
        return self._over_times(hazard, spared[self._sets.tied])[:, 0]

    def _over_times(self, values: Array, spared: Array) -> Array:
        """For each row, Σ risk · values over its times, less what Efron's method spares a tied event."""
        rows = self._risks.over_times(values)
        if len(spared):
            rows[self._sets.tied_rows] -= self._tied.data[:, None] * spared.take(self._tied.indices, axis=0)
        return rows

    @cached_property
    def _sums(self) -> tuple[Array, Array]:
        """Σ mass · risk · x over each risk set, and over the events of each time with ties."""
        values = self._X * self._sets.mass[:, None] if self._sets.weighted else self._X
        return self._risks.over_rows(values), self._tied @ values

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
        residuals[self._sets.failed] += 1 if self._factors is None else self._factors[self._sets.slot]
        return residuals

    def curvatures(self) -> Array:
        """Minus the second derivative in each row's own η, per unit of its mass: zero if it swamps its risk sets."""
        sets, (q0, q1, q2) = self._sets, self._over_steps(2, 3)
        squared = sets.risks(2 * self._eta)
        rescale = np.exp(squared.shift - 2 * self._risks.shift)[:, None]
        shares = squared.over_times(q0 * rescale)
        shares -= sets.tied_risks(2 * self._eta, 2 * self._risks.shift).T @ (2 * q1 - q2)[sets.tied]
        return np.maximum(self._expected - sets.mass * shares[:, 0], 0)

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
        residuals = self._over_times(centres, spared)
        residuals += self._X * self.martingale[:, None]
        residuals[sets.failed] -= (means / sets.failures[:, None])[sets.slot]
        return residuals

    @cached_property
    def log_hazards(self) -> Array:
        """The logarithm of the jump at each time in the cumulative hazard where η is zero."""
        return np.log(self._hazards[0][:, 0]) - self._risks.shift

    @property
    def means(self) -> Array:
        """The mean of X in each risk set, which is minus the derivative of `log_hazards` in β."""
        return self._centres[0] / self._hazards[0]

    def through_hazards(self, slopes: Array) -> tuple[Array, Array]:
        """The derivatives of `log_hazards @ slopes` in each row's mass, (rows, m), and in β, (m, p)."""
        sets, (q0, q1) = self._sets, self._over_steps(2, 2)
        per_hazard = slopes / self._hazards[0]
        by_row = -self._over_times(per_hazard * q0, (per_hazard * q1)[sets.tied])
        by_row[sets.failed] += (slopes / sets.failures[:, None])[sets.slot]
        return by_row, -slopes.T @ self.means
