"""Find changes of sign along lines, which needs neither a derivative nor a scale."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from esteq._types import Array

_NEAR_ENOUGH = 0.05  # the share of a sum that a rough search may leave, since later sweeps undo finer work
_WIDENINGS = 64  # each fourfold, which spans any scale that a first step may have missed
_ROUGH_HALVINGS, _EXACT_HALVINGS = 40, 200  # the latter reach adjacent numbers from the widest bracket
_CUTS = 36  # for each squared parameter; they shrink an ellipsoid's axes by e⁻¹⁸, or about eight digits

Along = Callable[[Array], float]  # a sum of ψ, as a function of the parameters


def _bracket(value: Along, beta: Array, step: Array, slack: float) -> tuple[Array, Array] | None:
    """Points on the line through `beta` where `value` is positive and negative, as near it as any found."""
    ends: dict[bool, Array] = {}
    if abs(first := value(beta)) > slack:
        ends[first > 0] = beta
    for power in range(_WIDENINGS):
        for point in (beta + 4.0**power * step, beta - 4.0**power * step):
            if abs(found := value(point)) > slack:
                ends.setdefault(found > 0, point)
            if len(ends) == 2:
                return ends[True], ends[False]
    return None


def near_crossing(value: Along, beta: Array, step: Array) -> Array | None:
    """A point on the line where `value` is a small part of what it is at `beta`, or changes sign."""
    enough = _NEAR_ENOUGH * abs(value(beta))
    if (ends := _bracket(value, beta, step, enough)) is None:
        return None
    above, below = ends
    for _ in range(_ROUGH_HALVINGS):
        middle = (above + below) / 2
        if abs(found := value(middle)) <= enough:
            break
        above, below = (middle, below) if found > 0 else (above, middle)
    return middle


def exact_crossing(value: Along, beta: Array, step: Array, slack: float) -> Array | None:
    """The very point where `value` changes sign; the middle, if it is zero on an interval."""

    def edge(above: Array, below: Array, level: float) -> tuple[Array, Array]:
        for _ in range(_EXACT_HALVINGS):
            middle = (above + below) / 2
            if (middle == above).all() or (middle == below).all():
                break
            above, below = (middle, below) if value(middle) > level else (above, middle)
        return above, below

    if (ends := _bracket(value, beta, step, slack)) is None:
        return None
    above, beyond = edge(*ends, slack)
    if value(beyond) >= -slack:
        return (beyond + edge(beyond, ends[1], -slack)[0]) / 2
    # These are adjacent numbers, and the rounder one is the value in the data.
    return min((above, beyond), key=lambda point: (math.isnan(value(point)), len(repr(point.tolist()))))


def ellipsoid_method(slope: Callable[[Array], Array], axes: Array) -> Array:
    """The very corner where the gradient of a convex loss changes sign (Shor, 1977).

    It starts from zero with these half-axes. `slope` is minus the gradient.
    """
    k, centre = len(axes), np.zeros(len(axes))
    for _ in range(_CUTS * k * k):
        towards = slope(centre) @ axes
        if not (length := np.linalg.norm(towards)) > 0:
            break
        move = axes @ towards / length
        centre = centre + move / (k + 1)
        axes = axes - (1 - ((k - 1) / (k + 1)) ** 0.5) * np.outer(move, towards / length)
        axes *= k / (k * k - 1) ** 0.5
    return centre
