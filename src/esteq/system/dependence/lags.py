"""Tell lags from other dependence between rows, by what single rows of the data reach.

A lag slides along the data: each row reaches others at the same few distances, or with a force that
fades. A total within groups, running or not, does not: what one member reaches holds what the next does.
"""

from __future__ import annotations

import itertools

import numpy as np

from esteq._types import Array
from esteq.compiler.agreement import spread_rows
from esteq.system.dependence.probe import Probe, Reach

_WINDOW = 5  # neighbouring rows that are changed in turn
_TRACE = 0.01  # of the largest response, below which a distance is not counted as a lag
_FADED = 1e-3  # a running total's response falls only as one over the distance


def fault(probe: Probe) -> dict[str, int] | None:
    """None if the rows are valid; else two rows of one group, or nothing if they form no groups."""
    if probe.aligned and not len(spilt := probe.spill()):
        return None
    if probe.aligned:
        start = int(spilt[len(spilt) // 2]) - 3
    elif found := _reaches(probe, spread_rows(probe.inputs, min(6, probe.inputs)).tolist()):
        start = max(found, key=lambda row: len(_outside(probe, found[row]).rows))
    else:
        return None if _run_stays_near(probe, 0, 0) else {}
    sites = (0, min(start, probe.inputs - _WINDOW), int(0.618 * probe.inputs))
    rows = sorted({row for site in sites for row in range(site, site + _WINDOW) if 0 <= row < probe.inputs})
    reaches = _reaches(probe, rows)
    fades = any(_fades([reaches[row] for row in reaches if 0 <= row - site < _WINDOW]) for site in sites)
    offsets = {row: _offsets(probe, reach, fades) for row, reach in reaches.items()}
    farthest = max(probe.n // (2 if fades else 3), 1)
    if not offsets or max(map(len, offsets.values())) > farthest:
        return {}
    row = max(offsets, key=lambda row: len(offsets[row]))
    pair = {"changed": row, "other": int(reaches[row].own + offsets[row][:1].sum()) % probe.n}
    if probe.aligned and pair["other"] not in reaches:
        reaches |= _reaches(probe, [pair["other"]])
    overlap, slides = _overlaps(probe, list(reaches.values()))
    if overlap and not slides and not fades:
        return pair
    if probe.aligned and not _is_steady(offsets):
        return {}
    every = np.concatenate(list(offsets.values()))
    # Unless the rows are the data's, which is a row's own is a guess, and so is the direction of the others.
    seen, counts = np.unique(every if probe.aligned else abs(every), return_counts=True)
    lags = np.append(seen[(counts > 1) | (abs(seen) <= 3)], 0)
    low, high = 2 * lags.min() - 2, 2 * lags.max() + 2
    few = np.ptp(lags) <= farthest and ((low <= seen) & (seen <= high)).all()
    return None if few and _run_stays_near(probe, low, high) else {}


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


def _overlaps(probe: Probe, reaches: list[Reach]) -> tuple[bool, bool]:
    """Whether two rows reach the same two units, and whether reaches that overlap are ever not nested."""
    sets = [set(reach.rows.tolist()) for reach in reaches]
    pairs = list(itertools.combinations(sets, 2))
    overlap = any(len(set(probe.units[list(a & b)])) > 1 for a, b in pairs)
    return overlap, any(not (a <= b or b <= a) and any(a & c and b & c for c in sets) for a, b in pairs)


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
    for start in (probe.inputs * 3 // 8, probe.inputs * 5 // 8):
        run = start + np.arange(n // 8 + 1)
        sizes = probe.moved(run[run < probe.inputs])
        if not probe.aligned:
            return int(np.sum(sizes > _TRACE / n)) <= len(run) + 2 * (high - low + 1)
        sizes[np.isin(probe.units, probe.units[run[run < n]])] = 0
        reached = np.flatnonzero(sizes > _TRACE * sizes.max())
        beyond = _signed(reached[reached >= high] - start, n)
        if high - low <= n / 2 and ((beyond < low) | (beyond >= len(run) + high)).any():
            return False
    return True
