"""The values z that a test does not reject, as a list of intervals. The estimate is near z = 0, on a scale of one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from esteq._types import Array

Pieces = list[tuple[float, float]]

# Where the test is tried on each side: closely where limits usually are, and then out to where it has settled.
_GRID = (0.5, 1, 1.6, 2.3, 3.2, 4.5, 6.5, 10, 16, 30, 60, 150, 500, 3e3, 3e4, 1e6)
_FAR = 60  # from here on, a statistic is near enough to its limit for that to be extrapolated
_CLEARLY = 1.1  # a limit that is so many times the critical value is a rejection that has settled
_HALVINGS = 40  # of a step that fails, while the test has not rejected
_HALVINGS_ONCE_REJECTED = 1
_PROBES = (-7.3, 61.0)  # where a form that seems quadratic is checked
_SAME_FORM = 1e-8  # relative; the rounding that extrapolating to the probes can leave
_FARTHEST_ROOT = 1e13  # one beyond this is an infinite eigenvalue but for rounding


class Untestable(Exception):
    """The test cannot be made at this value."""


class Found(NamedTuple):
    """A set, and the last value that could be tested on each side where that was not rejected."""

    pieces: Pieces
    untested: tuple[float, ...] = ()


def joined(pieces: Pieces) -> Pieces:
    """The union of intervals, in order."""
    union: Pieces = []
    for low, high in sorted(pieces):
        if union and low <= union[-1][1]:
            low, high = union[-1][0], max(high, union.pop()[1])
        union.append((low, high))
    return union


def quadratic_set(
    score: Callable[[float], tuple[Array, Array]], critical: float, unit: float = 1.0
) -> Pieces | None:
    """The z with m(z)ᵀV(z)⁻¹m(z) ≤ `critical`, if `score` gives an m that is linear and a V that is quadratic.

    The limits are roots of det(critical · V − mmᵀ), which is a quadratic eigenvalue problem. With one
    restriction it is Fieller's (1954) quadratic.
    """
    from scipy.linalg import eigvals

    def terms(z: float) -> Array:
        gaps, variance = score(unit * z)
        return np.array([variance, np.outer(gaps, gaps)])

    behind, constant, ahead = map(terms, (-1.0, 0.0, 1.0))
    powers = np.array([constant, (ahead - behind) / 2, (ahead + behind) / 2 - constant])
    size = np.sqrt((ahead + behind)[0].diagonal())
    if not (size > 0).all():
        return None
    units = np.outer(size, size)
    for z in _PROBES:
        misses = abs(terms(z) - np.tensordot([1, z, z * z], powers, 1)) / units
        if not (misses <= _SAME_FORM * z * z * max(1, abs(powers / units).max())).all():
            return None
    forms = (critical * powers[:, 0] - powers[:, 1]) / units
    identity, zero = np.eye(len(size)), np.zeros(units.shape)
    roots = eigvals(
        np.block([[zero, identity], [-forms[0], -forms[1]]]), np.block([[identity, zero], [zero, forms[2]]])
    )
    ends = [-np.inf, *np.unique(roots[abs(roots) < _FARTHEST_ROOT].real), np.inf]

    def is_accepted(low: float, high: float) -> bool:
        z = np.tan((np.arctan(low) + np.arctan(high)) / 2)
        return bool(np.linalg.eigvalsh(np.tensordot([1, z, z * z], forms, 1))[0] >= 0)

    return joined([(unit * low, unit * high) for low, high in pairwise(ends) if is_accepted(low, high)])


def _march(
    statistic: Callable[[float], float], critical: float, unit: float, known: dict[float, float]
) -> float | None:
    """Add the statistic along one side to `known`. Gives the last value if it is not rejected and none can follow."""
    waiting, last, failures = [unit * z for z in _GRID[::-1]], 0.0, 0
    while waiting:
        try:
            known[waiting[-1]] = statistic(waiting[-1])
            before, last = last, waiting.pop()
            # A statistic nears its limit as 1/z does zero. Further out, ψ's rounding would only blur a rejection.
            limit = (last * known[last] - before * known[before]) / (last - before)
            if abs(last) >= _FAR * abs(unit) and min(limit, known[last]) > _CLEARLY * critical:
                break
        except Untestable:
            failures, is_rejected = failures + 1, known[last] > critical
            has_rejected = any(z * unit > 0 and value > critical for z, value in known.items())
            if failures > (_HALVINGS_ONCE_REJECTED if has_rejected else _HALVINGS):
                return None if is_rejected else last
            waiting.append((last + waiting[-1]) / 2)
    return None


def _turning_points(known: dict[float, float], critical: float) -> list[float]:
    """Where a narrow piece or gap may lie between the points tried.

    The statistic can have a sharp peak, but z²(critical / statistic − 1) is nearly a parabola, and exactly
    one in Fieller's problem. Its vertex is worth a look if it has another sign than the points around it.
    """
    points = np.array(sorted(z for z in known if z and 0 < known[z] < np.inf))
    margins = points**2 * (critical / np.array([known[z] for z in points]) - 1)
    found = []
    for first in range(len(points) - 2):
        z, margin = points[first : first + 3], margins[first : first + 3]
        slopes = np.diff(margin) / np.diff(z)
        if slopes[0] != slopes[1] and len(set(margin > 0)) == 1:
            curvature = (slopes[1] - slopes[0]) / (z[2] - z[0])
            vertex = (z[0] + z[1] - slopes[0] / curvature) / 2
            height = margin[0] + (vertex - z[0]) * (slopes[0] + curvature * (vertex - z[1]))
            if z[0] < vertex < z[2] and height * margin[0] < margin[0] ** 2 / 2:
                found.append(vertex)
    return found


def searched_set(
    statistic: Callable[[float], float], critical: float, tolerance: float, unit: float = 1.0
) -> Found:
    """The z with `statistic(z)` ≤ `critical`, by a search outward from zero in steps of `unit` and more.

    The verdict at the last value that can be tested holds from there on, so no set is cut off.
    """
    from scipy.optimize import brentq

    known = {0.0: statistic(0.0)}
    untested = [_march(statistic, critical, side * unit, known) for side in (-1, 1)]
    for z in _turning_points(known, critical):
        with suppress(Untestable):
            known[z] = statistic(z)

    def excess(z: float) -> float:
        """Zero counts as not rejected, and so does a value that cannot be tested."""
        try:
            value = known[z] if z in known else statistic(z)
        except Untestable:
            value = 0.0
        return float(np.sqrt(value) - np.sqrt(critical)) or -tolerance

    points = sorted(known)
    ends = [-np.inf] if excess(points[0]) < 0 else []
    for low, high in pairwise(points):
        if (excess(low) < 0) != (excess(high) < 0):
            ends.append(brentq(excess, low, high, xtol=tolerance * unit, rtol=tolerance, disp=False))
    if len(ends) % 2:
        ends.append(np.inf)
    return Found(list(zip(ends[::2], ends[1::2], strict=True)), tuple(z for z in untested if z is not None))
