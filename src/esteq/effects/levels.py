"""Solve each level's own equation with all else held, which gives a start and shows the infinite effects.

All the levels of a factor take their steps together, in one pass. A step is Newton's, corrected as if the
equation were a − b·exp(cα), which it is for a Poisson model and in the tails of most others. A bracket keeps
it safe. While all of a level's rows have one sign, it overshoots on purpose: either the sign changes, or ψ
is seen to fade to zero without changing sign, and then the level is *separated*.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.effects.chunks import Chunk
from esteq.effects.separation import FADED, GRADUAL, without_levels
from esteq.effects.state import State
from esteq.linalg.tolerances import ROUNDING

_MAX_PASSES = 60
_BALANCED = 0.2  # |Σψ| / Σ|ψ|, below which a level is near enough to its root for Newton's method
_NEAR = 0.3  # the change in the logarithm of the slope over a step, below which that is so too
_AT_LIMIT = 1e-30  # the share of a level's ψ that is left where the search for a change of sign ends


def sweep(state: State) -> State:
    """The state with each factor's levels near their own roots, or left out if they have none."""
    waiting = list(range(len(state.alphas)))
    while waiting:
        f = waiting.pop(0)
        state, signs = _solve_levels(state, f)
        if signs.any():
            state = without_levels(state, f, signs)
            waiting += [g for g in range(len(state.alphas)) if g != f and g not in waiting]
    return state


def _own_sums(state: State, f: int) -> Array:
    """For each level of a factor: Σψ, Σ|ψ| and the slope."""

    def sums(chunk: Chunk) -> tuple[Any, ...]:
        slope, own = chunk.slope(f, f), chunk.level_scores[f]
        return chunk.sums(f, own), chunk.sums(f, abs(own)), chunk.sums(f, slope)

    return np.array(state.reduce(sums))


def _solve_levels(state: State, f: int) -> tuple[State, Array]:
    """The state with new effects for one factor, and the sign of each effect that is infinite."""
    start = state.alphas[f]
    found, signs = start.copy(), np.zeros(len(start), np.int8)
    total, size, slope = _own_sums(state, f)
    usual = -1.0 if slope.sum() <= 0 else 1.0  # the sign of a slope, as the equation is written
    places = np.flatnonzero(abs(total) > np.where(usual * slope > 0, _BALANCED, ROUNDING) * size)
    toward = -usual * np.sign(total[places])
    search = _Search(total[places], size[places], usual * slope[places], np.maximum(abs(start[places]), 1))
    for _ in range(_MAX_PASSES):
        if not len(places):
            break
        trial, is_active = found.copy(), np.zeros(len(start), bool)
        trial[places], is_active[places] = start[places] + toward * search.trial, True
        total, size, slope = _own_sums(state.with_effects(f, trial).on_levels(f, is_active), f)[:, places]
        done = search.update(total, size, usual * slope)
        found[places], signs[places] = start[places] + toward * search.best, toward * search.has_faded
        places, toward = places[~done], toward[~done]
        search.keep(~done)
    return state.with_effects(f, found), signs


class _Search:
    """For each of some levels, the distance from its start at which its equation is zero.

    Each equation is turned to be positive at the start, and a positive slope then takes it toward zero. The first
    trial goes no further than `reach`.
    """

    def __init__(self, total: Array, size: Array, slope: Array, reach: Array) -> None:
        self.sign, self.first_size = np.sign(total), size
        self.at, self.slope = np.zeros(len(total)), slope  # of the last finite trial
        self.low, self.high = self.at, np.full(len(total), np.inf)  # the bracket
        self.trial = np.where(slope > 0, np.minimum(abs(total) / slope, reach), reach)
        self.best = self.at
        self.one_sided = abs(total) >= (1 - ROUNDING) * size  # every row has had one sign, at every trial
        self.has_tail = self.has_faded = np.zeros(len(total), bool)

    def keep(self, marked: Array) -> None:
        self.__dict__.update({name: values[marked] for name, values in vars(self).items()})

    def update(self, total: Array, size: Array, slope: Array) -> Array:
        """Take in the sums at `trial`, and choose the next. Returns which levels are done."""
        at, total, finite = self.trial, total * self.sign, np.isfinite(size + slope)
        left = size / self.first_size
        self.one_sided &= ~finite | (total >= (1 - ROUNDING) * size)
        self.has_tail = self.has_tail | (self.one_sided & (left > GRADUAL) & (slope > 0))
        fading = self.one_sided & self.has_tail
        has_faded = fading & (left <= FADED) & (slope <= FADED * self.first_size / at)
        self.has_faded = np.where(finite, has_faded, self.has_faded)
        is_root = finite & (abs(total) <= ROUNDING * self.first_size) & ~self.one_sided
        is_root |= (total == 0) & ~fading

        is_short = finite & (total > 0)
        self.low, self.high = np.where(is_short, at, self.low), np.where(is_short, self.high, at)
        newton, bend = total / slope, np.log(slope / self.slope) / (at - self.at)  # c in the model above
        growth = bend * newton
        step = np.where(abs(growth) > ROUNDING, np.log1p(growth) / bend, newton)
        inside = (self.low < at + step) & (at + step < self.high)
        is_near = inside & (abs(growth) < _NEAR) & ~self.one_sided

        # Without a bracket, overshoot by up to eight times. With one, bisect on a scale that is logarithmic far out.
        overshoot = 2 * at + np.fmin(2 * abs(newton), 6 * at)
        further = np.where((slope > 0) & ~self.one_sided & (step > 0), at + step, overshoot)
        middle = np.sinh((np.arcsinh(self.low) + np.arcsinh(self.high)) / 2)
        self.trial = np.where(self.high == np.inf, further, np.where(inside, at + step, middle))
        self.best = np.where(is_near, at + step, np.where(finite, at, self.best))
        self.at, self.slope = np.where(finite, at, self.at), np.where(finite, slope, self.slope)
        return is_near | is_root | (self.has_faded & ~(left > _AT_LIMIT))
