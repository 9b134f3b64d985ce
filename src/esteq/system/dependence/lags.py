"""Tell lags from other dependence between rows, by what single rows of the data reach.

A lag slides along the data: each row reaches others at the same few distances, or with a force that
fades. A total within groups, running or not, does not: what one member reaches holds what the next does.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.rows import spread_rows
from esteq.system.dependence.probe import Probe, Reach
from esteq.system.dependence.record import LONGEST_LAG

_WINDOW = 5  # neighbouring rows that are changed in turn, enough to cross the edge of a short group
_TRACE = 0.01  # of the largest response, below which a distance is not counted as a lag
_FADED = 1e-3  # a running total's response falls only as one over the distance, and stays above this
_NEAR = 3  # rows; a distance up to this is a lag even if it is seen once
_LARGEST_GROUP = 0.1  # as a share of the rows; a message offers clusters for a reach up to this
_RUN = 1 / 8  # of the rows: enough to move a median, and few enough to leave most rows far away


class Finding(NamedTuple):
    """What the probes showed. With invalid rows that form groups, `pair` is two rows of one group."""

    valid: bool
    lags: bool = False
    pair: tuple[int, int] | None = None


def classify(probe: Probe) -> Finding:
    if probe.aligned and not len(spilt := probe.spill()):
        return Finding(valid=True)
    if probe.aligned:
        start = int(spilt[len(spilt) // 2]) - _NEAR
    elif found := _reaches(probe, spread_rows(probe.inputs, min(_WINDOW + 1, probe.inputs)).tolist()):
        start = max(found, key=lambda row: len(_outside(probe, found[row]).rows))
    else:
        return Finding(valid=_run_stays_near(probe, 0, 0))
    # The first rows, those where dependence was seen, and some at no round number.
    sites = (0, min(start, probe.inputs - _WINDOW), int(0.618 * probe.inputs))
    rows = sorted({row for site in sites for row in range(site, site + _WINDOW) if 0 <= row < probe.inputs})
    if not (reaches := _reaches(probe, rows)):
        return Finding(valid=False)
    widest = max(len(reach.rows) for reach in reaches.values())
    if widest == 1 and probe.only_reorders():
        return Finding(valid=True)
    fades = any(_fades([reaches[row] for row in reaches if 0 <= row - site < _WINDOW]) for site in sites)
    offsets = {row: _offsets(probe, reach, fades) for row, reach in reaches.items()}
    farthest = max(int(probe.n * (0.5 if fades else LONGEST_LAG)), 1)
    row = max(offsets, key=lambda row: len(offsets[row]))
    if len(offsets[row]) > farthest:
        return Finding(valid=False)
    other = int(reaches[row].own + offsets[row][:1].sum()) % probe.n
    if probe.aligned and other not in reaches:
        reaches |= _reaches(probe, [other])
    if not fades and _are_nested(probe, list(reaches.values())):
        return Finding(valid=False, pair=(row, other))
    if _are_lags(probe, offsets, farthest):
        return Finding(valid=True, lags=True)
    return Finding(valid=False, pair=(row, other) if widest <= _LARGEST_GROUP * probe.n else None)


def _are_lags(probe: Probe, offsets: dict[int, Array], farthest: int) -> bool:
    """Whether the rows reach others at the same short distances, and a run of rows reaches no farther."""
    if probe.aligned and not _is_steady(offsets):
        return False
    every = np.concatenate(list(offsets.values()))
    # Unless the rows are the data's, which is a row's own is a guess, and so is the direction of the others.
    seen, counts = np.unique(every if probe.aligned else abs(every), return_counts=True)
    lags = np.append(seen[(counts > 1) | (abs(seen) <= _NEAR)], 0)
    low, high = 2 * lags.min() - 2, 2 * lags.max() + 2  # a response that fades ends at no fixed distance
    few = np.ptp(lags) <= farthest and ((low <= seen) & (seen <= high)).all()
    return bool(few) and _run_stays_near(probe, low, high)


def _outside(probe: Probe, reach: Reach) -> Reach:
    """The part of a reach that is in other units."""
    other = probe.units[reach.rows] != probe.units[reach.own]
    return Reach(reach.own, reach.rows[other], reach.sizes[other])


def _reaches(probe: Probe, rows: list[int]) -> dict[int, Reach]:
    """What each of `rows` reaches, if any reaches another unit. Labels are left alone if they can be."""
    for labels_too in (False, True):
        reaches = {row: probe.reach(row, labels_too=labels_too) for row in rows}
        if any(len(_outside(probe, reach).rows) for reach in reaches.values()):
            return reaches
        if not probe.aligned and any(len(reach.rows) for reach in reaches.values()):
            break
    return {}


def _signed(offsets: Array, n: int) -> Array:
    return (offsets + n // 2) % n - n // 2


def _offsets(probe: Probe, reach: Reach, fades: bool) -> Array:
    """How far away the rows of other units are that respond by more than a trace, the strongest first."""
    own, rows, sizes = _outside(probe, reach)
    if fades:  # a recursion may start from a statistic of all rows, and then forget it
        sizes = sizes * (rows >= min(own, probe.n // 4))
    order = np.argsort(-sizes, kind="stable")
    return _signed(rows[order][sizes[order] > _TRACE * sizes.max(initial=0)] - own, probe.n)


def _fades(reaches: list[Reach]) -> bool:
    """Whether the farthest rows that respond do so far less than the nearest."""
    ratios = []
    for own, rows, sizes in reaches:
        if quarter := len(rows) // 4:
            sizes = sizes[np.argsort(abs(rows - own))]
            ratios.append(np.median(sizes[-quarter:]) / np.median(sizes[:quarter]))
    return bool(ratios) and bool(np.median(ratios) < _FADED)


def _are_nested(probe: Probe, reaches: list[Reach]) -> bool:
    """Whether two rows reach the same two units, and of any two reaches that meet, one holds the other."""
    sets = [set(reach.rows.tolist()) for reach in reaches]
    pairs = list(itertools.combinations(sets, 2))
    overlap = any(len(set(probe.units[list(a & b)])) > 1 for a, b in pairs)
    return overlap and not any(
        not (a <= b or b <= a) and any(a & c and b & c for c in sets) for a, b in pairs
    )


def _is_steady(offsets: dict[int, Array]) -> bool:
    """Whether rows reach one way only, or else two neighbours have the same leads and the same lags."""
    sets = {row: set(distances.tolist()) for row, distances in offsets.items()}

    def two_sided(distances: set[int]) -> bool:
        return min(distances, default=0) < 0 < max(distances, default=0)

    if not two_sided(set().union(*sets.values())):
        return True
    return any(two_sided(distances) and distances == sets.get(row + 1) for row, distances in sets.items())


def _run_stays_near(probe: Probe, low: int, high: int) -> bool:
    """Whether lags from `low` to `high` explain all that a run of rows reaches, as a mean's effect is not."""
    n = probe.n
    # Where ψ has fewer rows than the data, a short run leaves more of them far away, and a long one moves a median.
    lengths = {int(_RUN * n) + 1, int(min(_RUN * probe.inputs, n / 2)) + 1}
    sites = (probe.inputs * 3 // 8, True), (probe.inputs * 5 // 8, False)
    for length, (start, upward) in itertools.product(lengths, sites):
        run = start + np.arange(length)
        sizes = probe.moved(run[run < probe.inputs], upward=upward)
        if not probe.aligned:
            if np.count_nonzero(sizes > _TRACE / n) > length + 2 * (high - low + 1):
                return False
            continue
        sizes[np.isin(probe.units, probe.units[run[run < n]])] = 0
        reached = np.flatnonzero(sizes > _TRACE * sizes.max())
        beyond = _signed(reached[reached >= high] - start, n)
        if high - low <= n / 2 and ((beyond < low) | (beyond >= len(run) + high)).any():
            return False
    return True
