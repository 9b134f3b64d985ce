"""Find out which equations jump as the parameters move."""

from __future__ import annotations

import heapq
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.system.system import System

_ROWS = 5000  # looked at in all
_TRACKED = 256  # followed closely
_DEPTH = 14  # halvings after which a bend that has not shrunk is a jump
_SPLITS = 36


class Jump(NamedTuple):
    """ψ jumps in `equations` somewhere between two points that are very close."""

    equations: Array
    before: Array
    after: Array


def mixture(size: int, turn: int = 0) -> Array:
    """A unit vector with no special structure."""
    vector = np.cos((1.0 + turn) * np.arange(1, size + 1) ** 2)
    return vector / np.linalg.norm(vector)


def rows_at(system: System, beta: Array) -> Array:
    return np.concatenate(system.reduce(beta, lambda block: [block.scores]))


def find_jump(
    system: System, beta: Array, reach: Array, among: Array | None = None, *, fine: bool = True
) -> Jump | None:
    """Look for a jump between `beta - reach` and `beta + reach`, in the equations marked `among`.

    `fine` steps show only beside a slope, so they cannot be looked for in a function at its optimum.
    """
    if (system.size > 4 * _ROWS or system.partitioned) and (few := system.subsample(_ROWS)) is not None:
        system, reach = few, reach * (system.size / few.size) ** 0.3
    among = np.ones(1, bool) if among is None else among
    jump = _by_halving(system, beta, reach, among)
    return jump or (
        _by_slope(system, beta, reach, among) if fine and system.route.name != "numeric" else None
    )


def _by_slope(system: System, beta: Array, reach: Array, among: Array) -> Jump | None:
    """Steps too fine to be found one by one, as from np.round, still add up to a slope that the derivative lacks.

    A kink near `beta` would spoil the secants on one side only.
    """
    total, jacobian, meat, _ = system.sums(beta, jacobian=True, meat=True)
    step = np.linalg.lstsq(system.directions, reach)[0]
    allowed = 0.02 * abs(jacobian) @ abs(step) + 1e-9 * (
        np.sqrt(meat.diagonal()) + abs(jacobian) @ system.magnitude(beta)
    )
    for share in (1e-2, -1e-2, 1e-3, -1e-3):
        among = among & (
            abs((system.total(beta + share * reach) - total) / share - jacobian @ step) > allowed
        )
        if not among.any():
            return None
    return Jump(among, beta, beta)


def _by_halving(system: System, beta: Array, reach: Array, among: Array) -> Jump | None:
    """Follow the sharpest bend in the rows of ψ.

    When an interval is halved, the second difference of a row falls fourfold where ψ is smooth and twofold
    at a kink, and stays where it jumps. So the interval with the largest is halved again and again.
    """
    numeric = system.route.name == "numeric"
    floor = 2e-2 if numeric else 1e-4  # there, the check on finite differences shows small jumps
    reach = reach / 2 if numeric else reach
    values = {at: rows_at(system, beta + at * reach) for at in (-1.0, -0.5, 0.0, 0.5, 1.0)}
    size = np.sqrt(np.mean(values[0.0] ** 2, axis=0))
    watched = (np.ptp(values[0.0], axis=0) > 1e-9 * size) | (
        size > 1e-3 * abs(values[1.0] - values[0.0]).max(axis=0)
    )
    scale = np.where(watched & among, size, np.inf)

    def bends(centre: float, half: float) -> Array:
        for at in {centre - half, centre, centre + half} - values.keys():
            values[at] = rows_at(system, beta + at * reach)
        bend = abs(values[centre - half] - 2 * values[centre] + values[centre + half]) / scale
        return np.where(np.isfinite(bend), bend, 0)

    fourth = values[-1.0] + values[1.0] - 4 * (values[-0.5] + values[0.5]) + 6 * values[0.0]
    if (abs(fourth) < floor * scale).all():  # which a jump anywhere between would break
        return None
    first = bends(0.0, 1.0).max(axis=1)
    if len(first) > _TRACKED and system.route.name == "factored":
        tracked = np.sort(np.argpartition(first, -_TRACKED)[-_TRACKED:])
        system = replace(system, chosen=tracked if system.kept is None else system.kept[tracked])
        values = {at: rows[tracked] for at, rows in values.items()}
    queue = [(-first.max(), 0, 0.0)]
    for _ in range(_SPLITS):
        bend, depth, centre = heapq.heappop(queue)
        half = 0.5**depth
        if -bend < floor:
            return None
        if depth >= _DEPTH:
            if -bend > 100 * first.max():  # a pole
                return None
            largest = bends(centre, half).max(axis=0)
            beside = np.minimum(*(bends(centre + side * 3 * half, half / 16).max(axis=0) for side in (-1, 1)))
            equations = (largest > -bend / 100) & (beside < largest / 20)  # rounding errors are everywhere
            ends = beta + (centre - half) * reach, beta + (centre + half) * reach
            return Jump(equations, *ends) if equations.any() else None
        for inner in (centre - half / 2, centre + half / 2):
            # A slight preference for depth keeps the search on one jump among many of the same size.
            heapq.heappush(queue, (-bends(inner, half / 2).max() * 1.1 ** (depth + 1), depth + 1, inner))
    return None
