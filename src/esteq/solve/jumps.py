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
from esteq.system.system import System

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
    system: System, beta: Array, reach: Array, among: Array | None = None, *, fine: bool = True
) -> Jump | None:
    """A jump in any row between `beta - reach` and `beta + reach`, in the equations marked `among`.

    `fine` steps show only beside a slope, so they cannot be looked for in a function at its optimum.
    """
    if not system.route.may_jump_among([beta, beta - reach, beta + reach]):
        return None
    marked = np.ones(1, bool) if among is None else among

    def first_in(local: System) -> list[Jump]:
        jumps = (_by_halving(chunk, beta, reach, marked) for chunk in _chunks(local))
        return next(([jump] for jump in jumps if jump), [])

    pilot = system.pilot(_PILOT_ROWS, above=4 * _PILOT_ROWS)
    if found := (pilot and first_in(pilot)) or system.map_reduce(first_in):
        return found[0]
    return _by_slope(system, beta, reach, marked) if fine and system.route.exact else None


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


def _by_slope(system: System, beta: Array, reach: Array, among: Array) -> Jump | None:
    """Steps too fine to be found one by one, as from np.round, still add up to a slope that the derivative lacks.

    A kink near `beta` would spoil the secants on one side only.
    """
    total, jacobian, meat, _ = system.sums(beta, jacobian=True, meat=True)
    step = np.linalg.lstsq(system.directions, reach)[0]
    rounding = _ROUNDING_OF_PSI * (np.sqrt(meat.diagonal()) + abs(jacobian) @ system.magnitude(beta))
    allowed = _UNEXPLAINED * abs(jacobian) @ abs(step) + rounding
    for share in _SHORT_SECANTS:
        secant = (system.total(beta + share * reach) - total) / share
        if not (among := among & (abs(secant - jacobian @ step) > allowed)).any():
            return None
    return Jump(among, beta, beta)


def _by_halving(system: System, beta: Array, reach: Array, among: Array) -> Jump | None:
    """The search that the module describes. Places on the line are multiples of `reach`, from −1 to 1."""
    smallest = _SMALLEST if system.route.exact else _SMALLEST_WITH_DIFFERENCES
    reach = reach if system.route.exact else reach / 2
    values = {at: _rows_at(system, beta + at * reach) for at in (-1.0, -0.5, 0.0, 0.5, 1.0)}
    scale = np.where(among, _scales(values[0.0], values[1.0]), np.inf)

    def second_differences(centre: float, half: float) -> Array:
        for at in {centre - half, centre, centre + half} - values.keys():
            values[at] = _rows_at(system, beta + at * reach)
        bend = abs(values[centre - half] - 2 * values[centre] + values[centre + half]) / scale
        return bend if bend.max() < np.inf else np.where(np.isfinite(bend), bend, 0)

    fourth = values[-1.0] + values[1.0] - 4 * (values[-0.5] + values[0.5]) + 6 * values[0.0]
    if (abs(fourth) < smallest * scale).all():  # which a jump anywhere between would break
        return None
    first = second_differences(0.0, 1.0).max(axis=1)
    if len(first) > _TRACKED:
        tracked = np.sort(np.argpartition(first, -_TRACKED)[-_TRACKED:])
        if (fewer := _on_rows(system, system.data.counted[tracked])) is not system:
            system, values = fewer, {}
    queue = [(-first.max(), 0, 0.0)]
    for _ in range(_SPLITS):
        priority, depth, centre = heapq.heappop(queue)
        bend, half = -priority, 0.5**depth
        if bend < smallest or (depth >= _DEPTH and bend > _POLE * first.max()):
            return None
        if depth >= _DEPTH:
            largest = second_differences(centre, half).max(axis=0)
            beside = [second_differences(centre + side * 3 * half, half / 16).max(axis=0) for side in (-1, 1)]
            equations = (largest > _TAKES_PART * bend) & (_ALONE * np.minimum(*beside) < largest)
            ends = beta + (centre - half) * reach, beta + (centre + half) * reach
            return Jump(equations, *ends) if equations.any() else None
        for inner in (centre - half / 2, centre + half / 2):
            bend = second_differences(inner, half / 2).max() * _DEPTH_PREFERENCE ** (depth + 1)
            heapq.heappush(queue, (-bend, depth + 1, inner))
    return None
