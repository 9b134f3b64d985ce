"""Find out which equations jump as the parameters move, as opposed to bending or having a kink.

When an interval is halved, the second difference of a row of ψ falls fourfold where ψ is smooth and twofold at a
kink, and stays where it jumps. So the interval with the largest is halved again and again.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.base import Data
from esteq.data.rows import Rows
from esteq.linalg.tolerances import EPS
from esteq.system.system import Sums, System

_PILOT_ROWS = 5000  # looked at first, since most jumps show in any few rows
_CHUNK_ENTRIES = 2**19  # of ψ, held at one time
_TRACKED = 256  # rows that are followed once the first differences have picked them
_DIRECTIONS = 3  # each misses a threshold among a few hundred rows about once in ten to thirty times
_DEPTH = 14  # halvings after which a second difference that has not shrunk is a jump
_DEPTH_PREFERENCE = 1.1  # keeps the search on one jump among many of the same size
_SPLITS = 36  # halvings in all, so that a few false leads may be followed

# The smallest jump that is looked for, beside the root mean square of its equation. Where the Jacobian comes
# from finite differences, their own check shows smaller ones.
_SMALLEST, _SMALLEST_WITH_DIFFERENCES = 1e-4, 2e-2
_POLE = 100  # a second difference that grows so many times over is at a pole
_ALONE = 20  # a jump is so many times the second differences beside it, unlike rounding, which is everywhere
_UNEXPLAINED = 0.02  # the share of a short secant that the derivative may miss
_ROUNDING_OF_PSI = 1e-9  # relative; generous, since a short secant magnifies it
_SOLVED = 1e-3  # of its change over the reach; a constant equation that is smaller counts as zero

# Short secants on both sides, as shares of the reach. Fine steps must show in all of them.
_SHORT_SECANTS = (1e-2, -1e-2, 1e-3, -1e-3)
# The relative error of differences that cross a few steps, as those of ranks do. A smooth ψ leaves far less.
_UNEVEN = 1e-4
_BELOW_DIFFERENCES = 1e-4  # takes those secants inside one such step
_LONGER_SECANT = 0.2  # on each side
_PIECES = 8  # of that secant, at whose ends the derivative is taken; so many that two kinks seldom share one
# A slope that is off by so many times what the others are, and by a third of its size, is at no kink.
_LOST = 3

# Rows that jump by at least this share of the largest jump take part in it.
_TAKES_PART = 0.01


class Jump(NamedTuple):
    """ψ jumps in `equations` somewhere between two points that are very close."""

    equations: Array
    before: Array
    after: Array


def generic_direction(size: int, turn: int = 0) -> Array:
    """A unit vector with no special structure; another for each `turn`."""
    vector = np.cos((1.0 + turn) * np.arange(1, size + 1) ** 2)
    return vector / np.linalg.norm(vector)


@lru_cache(maxsize=64)
def search_directions(size: int, turn: int = 0) -> tuple[Array, ...]:
    """The directions in which to look for a jump, in units of the axes of the estimates' covariance.

    Any one direction may all but miss the combination of parameters that sets a threshold. So the first is followed
    by others at right angles, whose length makes up for being shared among many axes.
    """
    several = [generic_direction(size, turn + more) for more in range(min(size, _DIRECTIONS))]
    return several[0], *(size / 2) ** 0.5 * np.linalg.qr(np.transpose(several))[0].T[1:]


def _rows_at(system: System, beta: Array) -> Array:
    blocks = system.reduce(beta, lambda block: [block.scores])
    # Without a record each block is a copy already.
    return blocks[0] if len(blocks) == 1 and system.route.name == "numeric" else np.concatenate(blocks)


def _scales(at_root: Array, away: Array) -> Array:
    """The size of each equation, with which a jump is compared; infinite for one that has none."""
    size = np.sqrt(np.einsum("ij,ij->j", at_root, at_root) / len(at_root))
    # A solved equation without data is zero in every row. Two rows show most equations to be no such thing.
    for place in np.flatnonzero(~(abs(at_root[-1] - at_root[0]) > _ROUNDING_OF_PSI * size)):
        column = at_root[:, place]
        varies = np.ptp(column) > _ROUNDING_OF_PSI * size[place]
        if not (varies or size[place] > _SOLVED * abs(away[:, place] - column).max()):
            size[place] = np.inf
    return size


def find_jump(
    system: System,
    beta: Array,
    reach: Array,
    among: Array | None = None,
    *,
    fine: bool = True,
    sums: Sums | None = None,
) -> Jump | None:
    """A jump in any row between `beta - reach` and `beta + reach`, in the equations marked `among`.

    `reach` may have several rows, which are searched in one pass.
    `fine` steps show only beside a slope, so they cannot be looked for in a function at its optimum.
    `sums` are those at `beta`, with the Jacobian and the meat, if the caller has them.
    """
    reaches = [r for r in np.atleast_2d(reach) if system.route.may_jump_among([beta, beta - r, beta + r])]
    if not reaches:
        return None
    marked = np.ones(1, bool) if among is None else among

    def first_in(local: System) -> list[Jump]:
        jumps = (_by_halving(chunk, beta, reaches, marked) for chunk in _chunks(local))
        return next(([jump] for jump in jumps if jump), [])

    pilot = system.pilot(_PILOT_ROWS, above=4 * _PILOT_ROWS)
    if found := (pilot and first_in(pilot)) or system.map_reduce(first_in):
        return found[0]
    if not fine:
        return None
    sums = sums or system.sums(beta, jacobian=True, meat=True)
    return next(filter(None, (_by_slope(system, beta, one, marked, sums) for one in reaches)), None)


def is_tied(system: System, jump: Jump) -> bool:
    """Whether more rows take part in a jump than a plane can pass through by chance."""

    def gaps(local: System) -> Array:
        return abs(_rows_at(local, jump.after) - _rows_at(local, jump.before))[:, jump.equations]

    def count(local: System) -> float:
        together = (gaps(local) > _TAKES_PART * largest).any(axis=1)
        counted = slice(None) if local.data.kept is None else local.data.kept
        return together.sum() if local.data.freq is None else local.data.freq[counted][together].sum()

    largest = np.max(system.map_reduce(lambda local: [gaps(local).max(axis=0)]), axis=0)
    return bool(system.map_reduce(count) > 2 * system.k + 1)


def _chunks(system: System) -> Iterator[System]:
    count = -(-system.size * system.route.arrangement.q // _CHUNK_ENTRIES)
    if count == 1 or system.route.name != "factored":
        yield system
    else:
        yield from map(system.only, np.array_split(system.data.counted, count))


def _on_rows(system: System, rows: Array) -> System:
    """The system on these of its rows, if ψ can be evaluated on them alone."""
    if system.route.name == "factored":
        return system.only(rows)
    if system.size <= 4 * _PILOT_ROWS or (cheaper := system.route.subsample(rows)) is None:
        return system
    weights, freq = (
        None if column is None else column[rows] for column in (system.data.weights, system.data.freq)
    )
    data = Data(Rows(len(rows)), weights, freq)
    return replace(system, route=cheaper[0], data=data)


def _by_slope(system: System, beta: Array, reach: Array, among: Array, sums: Sums) -> Jump | None:
    """Steps too fine or too many to be found one by one add up to a slope that the derivative lacks."""
    total, jacobian, meat, error = sums
    step, spread = np.linalg.lstsq(system.directions, reach)[0], np.sqrt(meat.diagonal())
    rounding = _ROUNDING_OF_PSI * (spread + abs(jacobian) @ system.magnitude(beta)) + EPS * spread.max()
    slope, size = jacobian @ step, abs(jacobian) @ abs(step)
    allowed = _UNEXPLAINED * size + rounding

    # The finest steps show in every short secant, and a kink near `beta` on one side only. Differences see them
    # too, and are then accurate, or else uneven. Secants that are shorter still tell why.
    stepped, shorter = among & system.route.exact, 1.0
    if not system.route.exact and error is not None:
        stepped, shorter = among & (abs(error) @ abs(step) > _UNEVEN * size), _BELOW_DIFFERENCES
    for share in shorter * np.array(_SHORT_SECANTS):
        if stepped.any():
            stepped = stepped & (abs((system.total(beta + share * reach) - total) / share - slope) > allowed)
    if stepped.any():
        return Jump(stepped, beta, beta)

    # Others need a longer secant. For a continuous ψ that is the mean of the derivative along it.
    move = _LONGER_SECANT * reach
    secant = (system.total(beta + move) - system.total(beta - move)) / (2 * _LONGER_SECANT)
    if not (stepped := among & (abs(secant - slope) > allowed)).any():
        return None
    along, places = system.restricted(None, step[:, None]), np.linspace(-1, 1, _PIECES + 1)
    slopes = np.array([along.jacobian(beta + place * move)[:, 0] if place else slope for place in places])
    # The trapezoid rule errs by at most half a piece of the derivative's total variation.
    mean, variation = np.trapezoid(slopes, axis=0) / _PIECES, abs(np.diff(slopes, axis=0)).sum(axis=0)
    is_missed = abs(secant - mean) > allowed + variation / (2 * _PIECES)
    # Differences whose step is longer elsewhere may see the steps everywhere but at `beta`.
    elsewhere = np.median(abs(slopes[places != 0] - secant), axis=0)
    is_lost_here = abs(slope - secant) > _LOST * elsewhere + (size + abs(secant)) / _LOST
    stepped &= is_missed | is_lost_here
    return Jump(stepped, beta, beta) if stepped.any() else None


def _by_halving(system: System, beta: Array, reaches: list[Array], among: Array) -> Jump | None:
    """The search that the module describes, along each of some lines through `beta`."""
    smallest = _SMALLEST if system.route.exact else _SMALLEST_WITH_DIFFERENCES
    at_root, scale = _rows_at(system, beta), None
    for reach in reaches:
        line = _Line(system, beta, reach if system.route.exact else reach / 2, {0.0: at_root})
        if scale is None:
            scale = np.where(among, _scales(at_root, line.rows(1.0)), np.inf)
        if not line.is_smooth(0.0, 1.0, smallest * scale) and (jump := _halve(line, scale, smallest)):
            return jump
    return None


class _Line(NamedTuple):
    """The rows of ψ at places on a line, which are multiples of `reach` from −1 to 1. Each is computed once."""

    system: System
    beta: Array
    reach: Array
    known: dict[float, Array]

    def point(self, place: float) -> Array:
        return self.beta + place * self.reach

    def rows(self, place: float) -> Array:
        if place not in self.known:
            self.known[place] = _rows_at(self.system, self.point(place))
        return self.known[place]

    def is_smooth(self, centre: float, half: float, least: Array) -> bool:
        """Whether all fourth differences over an interval are below `least`, as a jump in it would not be."""
        ends, inner = (self.rows(centre - by) + self.rows(centre + by) for by in (half, half / 2))
        inner *= 4
        ends -= inner
        ends += np.multiply(self.rows(centre), 6, out=inner)
        return bool((np.abs(ends, out=ends) < least).all())

    def bends(self, centre: float, half: float, scale: Array) -> Array:
        """The second differences over an interval, in units of `scale`; zero where they are not finite."""
        bend = abs(self.rows(centre - half) - 2 * self.rows(centre) + self.rows(centre + half)) / scale
        return bend if bend.max() < np.inf else np.where(np.isfinite(bend), bend, 0)


def _halve(line: _Line, scale: Array, smallest: float) -> Jump | None:
    first = line.bends(0.0, 1.0, scale).max(axis=1)
    if len(first) > _TRACKED:
        tracked = np.sort(np.argpartition(first, -_TRACKED)[-_TRACKED:])
        if (fewer := _on_rows(line.system, line.system.data.counted[tracked])) is not line.system:
            line = line._replace(system=fewer, known={})
    # A smooth row's fourth difference falls sixteenfold in each half, and the search needs those points anyway.
    if all(line.is_smooth(centre, 0.5, smallest * scale) for centre in (-0.5, 0.5)):
        return None
    queue = [(-first.max(), 0, 0.0)]
    for _ in range(_SPLITS):
        priority, depth, centre = heapq.heappop(queue)
        bend, half = -priority, 0.5**depth
        if bend < smallest or (depth >= _DEPTH and bend > _POLE * first.max()):
            return None
        if depth >= _DEPTH:
            largest = line.bends(centre, half, scale).max(axis=0)
            beside = [line.bends(centre + side * 3 * half, half / 16, scale).max(axis=0) for side in (-1, 1)]
            equations = (largest > _TAKES_PART * bend) & (_ALONE * np.minimum(*beside) < largest)
            return (
                Jump(equations, line.point(centre - half), line.point(centre + half))
                if equations.any()
                else None
            )
        for inner in (centre - half / 2, centre + half / 2):
            bend = line.bends(inner, half / 2, scale).max() * _DEPTH_PREFERENCE ** (depth + 1)
            heapq.heappush(queue, (-bend, depth + 1, inner))
    return None
