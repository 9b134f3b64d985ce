"""Solve each level's own equation with all else held, which gives a start and shows the infinite effects.

All the levels of a factor take their steps together, in one pass. A step is Newton's, corrected as if the
equation were a − b·exp(cα), which it is for a Poisson model and in the tails of most others. A bracket keeps
it safe. While all of a level's rows have one sign, it overshoots on purpose: either the sign changes, or ψ
is seen to fade to zero without changing sign, and then the level is *separated*.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.base import Data
from esteq.data.lazy import if_at_hand
from esteq.effects.equations import Chunk, Evaluation, Support
from esteq.effects.state import State
from esteq.linalg.cross_table import ByLevel
from esteq.linalg.matrices import scale_rows
from esteq.linalg.tolerances import ROUNDING

_MAX_PASSES = 60
_NEAR = 0.3  # the change in the logarithm of the slope over a step, below which Newton's method is safe
_AT_LIMIT = 1e-30  # the share of a level's ψ that is left where the search for a change of sign ends
_FADED = 1e-10  # the share that may be left if it must end sooner, because ψ rounds to zero or to NaN
_SPENT = 1e-8  # of the usual size of ψ and of its slopes, below which a row no longer links its levels
_GRADUAL = 0.01  # the first step leaves more than this share of a tail, and none of a finite root
_FAR = 48.0  # Newton's steps, which leave e⁻⁴⁸ of a tail
_SETTLED = 0.01  # the change in a row's ψ over those steps, beside the usual size, if the row takes no part


class AllSeparated(FloatingPointError):
    """No row is left once those that infinite effects fit exactly are left out."""


def _own_sums(state: State, f: int, active: Array) -> tuple[Array, Array, Array]:
    """For the `active` levels of a factor: Σψ, Σ|ψ| and the slope."""

    def sums(chunk: Chunk) -> tuple[Any, ...]:
        slope, own = chunk.slope(f, f), chunk.scaled_values[1][f]
        return chunk.sums(f, own), chunk.sums(f, abs(own)), chunk.sums(f, slope)

    return _on_levels(state, f, active).reduce(sums)


def _on_levels(state: State, f: int, marked: Array) -> State:
    """The state on the rows of some levels, where leaving out the others saves time."""

    def narrowed() -> State:
        data = state.support.data
        counted, codes = data.counted, state.equations.factors[f].codes
        return state.on(replace(state.support, data=data.only(counted[marked[codes[counted]]])))

    return state if marked.mean() > 0.5 else if_at_hand(narrowed) or state


def sweep(state: State) -> State:
    """The state with each factor's levels near their own roots, or left out if they have none."""
    waiting = list(range(len(state.alphas)))
    while waiting:
        f = waiting.pop(0)
        state, signs = _solve_levels(state, f)
        if signs.any():
            state = _without_levels(state, f, signs)
            waiting += [g for g in range(len(state.alphas)) if g != f and g not in waiting]
    return state


def _with(state: State, f: int, alpha: Array) -> State:
    return state.moved(state.beta, [alpha if g == f else other for g, other in enumerate(state.alphas)])


def _solve_levels(state: State, f: int) -> tuple[State, Array]:
    """The state with new effects for one factor, and the sign of each effect that is infinite."""
    start = state.alphas[f]
    found, signs, active = start.copy(), np.zeros(len(start), np.int8), np.ones(len(start), bool)
    total, size, slope = _own_sums(state, f, active)
    usual = -1.0 if slope.sum() <= 0 else 1.0
    places = np.flatnonzero(abs(total) > ROUNDING * size)
    search = _Search(total[places], size[places], slope[places], usual, np.maximum(abs(start[places]), 1))
    toward = -usual * np.sign(total[places])
    for _ in range(_MAX_PASSES):
        if not len(places):
            break
        trial = found.copy()
        trial[places] = start[places] + toward * search.trial
        active = np.zeros(len(start), bool)
        active[places] = True
        done = search.update(*(x[places] for x in _own_sums(_with(state, f, trial), f, active)))
        found[places] = start[places] + toward * search.best
        signs[places] = toward * search.has_faded
        places, toward = places[~done], toward[~done]
        search.keep(~done)
    return _with(state, f, found), signs


class _Search:
    """For each of some levels, the distance from its start at which its equation, made positive there, is zero."""

    def __init__(self, total: Array, size: Array, slope: Array, usual: float, reach: Array) -> None:
        self.sign, self.usual = np.sign(total), np.full(len(total), usual)
        self.first_size, self.slope = size, slope * usual
        self.at, self.low, self.high = np.zeros(len(total)), np.zeros(len(total)), np.full(len(total), np.inf)
        self.trial = np.where(self.slope > 0, np.minimum(abs(total) / self.slope, reach), reach)
        self.best, self.has_faded = self.at, np.zeros(len(total), bool)
        # Whether every row has had one sign at every point, and whether a point on the tail has been seen.
        self.one_sided, self.has_tail = abs(total) >= (1 - ROUNDING) * size, np.zeros(len(total), bool)

    def keep(self, marked: Array) -> None:
        self.__dict__.update({name: values[marked] for name, values in vars(self).items()})

    def update(self, total: Array, size: Array, slope: Array) -> Array:
        """Take in the sums at `trial`, and choose the next. Returns which levels are done."""
        at, total, slope = self.trial, total * self.sign, slope * self.usual
        finite = np.isfinite(size + slope)
        left = size / self.first_size
        self.one_sided &= ~finite | (total >= (1 - ROUNDING) * size)
        self.has_tail |= self.one_sided & (left > _GRADUAL) & (slope > 0)
        fading = self.one_sided & self.has_tail
        has_faded = fading & (left <= _FADED) & (slope <= _FADED * self.first_size / at)
        self.has_faded = np.where(finite, has_faded, self.has_faded)
        before = finite & (total > 0)
        self.low, self.high = np.where(before, at, self.low), np.where(before, self.high, at)

        newton, bend = total / slope, np.log(slope / self.slope) / (at - self.at)
        growth = bend * newton
        step = np.where(abs(growth) > ROUNDING, np.log1p(growth) / bend, newton)
        is_near = (abs(growth) < _NEAR) & ~self.one_sided
        is_root = finite & (abs(total) <= ROUNDING * self.first_size) & ~self.one_sided
        is_root |= (total == 0) & ~fading
        is_open = self.high == np.inf
        further = np.where(
            (slope > 0) & ~self.one_sided & (step > 0), at + step, 2 * at + np.fmin(2 * abs(newton), 6 * at)
        )
        middle = np.sinh((np.arcsinh(self.low) + np.arcsinh(self.high)) / 2)
        inside = (self.low < at + step) & (at + step < self.high)
        self.trial = np.where(is_open, further, np.where(inside, at + step, middle))
        is_near &= inside
        self.best = np.where(is_near, at + step, np.where(finite, at, self.best))
        self.at, self.slope = np.where(finite, at, self.at), np.where(finite, slope, self.slope)
        return is_near | is_root | (self.has_faded & ~(left > _AT_LIMIT))


def _sizes(chunk: Chunk) -> Array:
    """For each row and equation: the size of ψ, and of its slopes."""
    sizes = [
        abs(np.column_stack([x.left, *(np.broadcast_to(own, len(x.left)) for own in x.lefts)]))
        for x in chunk.terms
    ]
    scores, own = chunk.values
    return np.hstack([abs(np.column_stack([scores, *own])), sum(sizes)])


def _dropped(state: State, rows: Array, copies: Array, **changes: Any) -> State:
    data = state.support.data.without(rows, round(copies.sum()))
    if not data.size:
        raise AllSeparated
    return state.on(replace(state.support, data=data, **changes))


def _without_levels(state: State, f: int, signs: Array) -> State:
    """Hold separated levels where ψ has its limit, and leave out the rows that no other equation needs."""
    support: Support = state.support
    known = support.signs or tuple(np.zeros(len(alpha), np.int8) for alpha in state.alphas)
    known = tuple(own + signs if g == f else own for g, own in enumerate(known))

    def rows_of(chunk: Chunk) -> list[tuple[Array, ...]]:
        marked = signs[chunk.codes[f]] != 0
        return [((some := chunk.only(marked)).positions, some.copies, _sizes(some))] if marked.any() else []

    limit = _on_levels(state, f, signs != 0)
    rows, copies, after = map(np.concatenate, zip(*limit.reduce(rows_of), strict=True))
    origin = np.where(
        signs != 0, np.median(state.alphas[f][signs == 0]) if not signs.all() else 0, state.alphas[f]
    )
    before = np.concatenate([sizes for *_, sizes in _with(limit, f, origin).reduce(rows_of)])
    spent = (after <= _FADED * np.nan_to_num(before).max(axis=0)).all(axis=1)
    return _dropped(state, rows[spent], copies[spent], signs=known, holds=support.holds or not spent.all())


def without_faded_rows(state: State) -> State | None:
    """Leave out the rows that are at their limit already: ψ and its slopes are rounding there, and no other row
    holds their effects in place. None if there are none."""
    table, nobs = state.bread.table, state.support.data.nobs
    weights = [
        abs(x) for f in range(len(state.alphas)) if not isinstance(x := table.weights.get((f, f), 0.0), float)
    ]
    if not any((x <= _SPENT * x.mean()).any() for x in weights):
        return None
    null, totals = table.null_vector, state.totals
    squares = state.bread.sizes[0] ** 2
    usual = [np.sqrt(totals.squares / nobs), totals.sizes / nobs, np.sqrt(squares / nobs)]
    limits = _SPENT * np.concatenate([*usual, [abs(x).sum() / nobs for x in table.diagonals]])

    def faded(chunk: Chunk) -> list[tuple[Array, Array]]:
        moves = np.array(
            [
                [x * own[codes] for x, own, codes in zip(term.rights, null, chunk.codes, strict=True)]
                for term in chunk.terms
            ]
        )
        is_free = (abs(moves.sum(axis=1)) > _SETTLED * abs(moves).sum(axis=1)).any(axis=0)
        marked = is_free & (scale_rows(_sizes(chunk), chunk.weights) <= limits).all(axis=1)
        return [(chunk.positions[marked], chunk.copies[marked])]

    rows, copies = map(np.concatenate, zip(*state.reduce(faded), strict=True))
    return _dropped(state, rows, copies) if len(rows) else None


def without_fading_rows(state: State, step: ByLevel) -> State | None:
    """Leave out the rows in which ψ is shown to fade along Newton's step, while the other rows stay as they are.

    That is separation by a combination of levels, none of which is separated alone (Correia, Guimarães and
    Zylkin, 2019). None if the step shows no such thing.
    """
    equations, support, beta, m = state.equations, state.support, state.beta, len(step)
    points = [
        [x + steps * move for x, move in zip(state.alphas, step, strict=True)] for steps in (0, 1, _FAR)
    ]
    usual = np.append(
        state.totals.sizes / support.data.nobs, np.sqrt(state.totals.squares / support.data.nobs)
    )
    signs = support.signs if support.holds else ()

    def in_part(part: Data) -> list[tuple[Array, Array, bool]]:
        sources, found = [Evaluation(equations, part, beta, alphas, signs) for alphas in points], []
        for span in part.spans(equations.route.block_rows):
            chunks = [source.chunk(span) for source in sources]
            here, next_, far = (np.column_stack([*x.values[1], x.values[0]]) for x in chunks)
            with np.errstate(all="ignore"):
                first, last = next_[:, :m] / here[:, :m], far[:, :m] / here[:, :m]
            fades = ((first > _GRADUAL) & (first < 1) & (last >= 0)).any(axis=1)
            fades &= (abs(far) <= _FADED * abs(here)).all(axis=1)
            stays = (abs(far - here) <= _SETTLED * usual + abs(here))[~fades].all()
            found.append((chunks[0].positions[fades], chunks[0].copies[fades], stays))
        return found

    rows, copies, stays = zip(*support.data.map_reduce(in_part), strict=True)
    if not (all(stays) and any(map(len, rows))):
        return None
    return _dropped(state, np.concatenate(rows), np.concatenate(copies))
