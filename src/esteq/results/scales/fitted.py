"""The working scale of a function that cannot be recorded, from its values along a line.

A rescaled inverse link of a linear combination of the working values is a straight line on its own
scale. Each candidate scale is put to that test.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.linalg.tolerances import EPS
from esteq.results.scales.scale import LOG, Scale

STEPS = np.linspace(-1, 1, 5)[:, None]  # along the line, in standard errors unless the line is stretched
LEAST_CHANGE = 0.01  # relative; over less, any smooth function would pass for a rescaled exponential
STRETCHES = 3  # the most times that the line is drawn, each for the values that have changed too little
MARGIN = 1.5  # a stretch goes so many times further than seems needed, since the function bends
STRAIGHT = 1e-6  # the share of a function's curvature that its own scale may leave
CURVED = 1e3 * EPS / STRAIGHT  # the least relative curvature of which that share can be seen past rounding
ROUNDED_CURVE = 30  # a rounded function must bend by this many units of its last decimal place
_RANGES = ((0, 1), (1, 0), (-1, 1), (0, 100), (100, 0))  # of probabilities, correlations and percentages


def _last_place(values: Array) -> Array:
    """The unit that the function has rounded each of its values to, or 0."""
    unit = np.zeros(values.shape[1])
    for decimals in range(8, -1, -1):
        unit[(abs(np.round(values, decimals) - values) <= EPS * abs(values)).all(axis=0)] = 10.0**-decimals
    return unit


def _candidates(values: Array, unit: Array) -> Iterator[Scale]:
    first, centre, last = values[::2]
    asymptote = (first * last - centre**2) / (first + last - 2 * centre)  # Aitken's, exact for exponentials
    for low in (0, -1, 1, -100, 100, np.where(unit > 0, np.nan, asymptote)):
        yield Scale.around("log", centre, low, low + np.sign(centre - low))
    for link in ("logit", "probit", "cloglog"):
        for low, high in _RANGES:
            yield Scale.around(link, centre, low, high)


def _off_line(scale: Scale, values: Array) -> Array:
    """How far the values are from the straight line, on this scale, between the first and the last."""
    first, last = scale.working(values[0]), scale.working(values[-1])
    line = (first + last) / 2 + STEPS * (last - first) / 2
    return abs(values - scale.natural(line)).max(axis=0)


def _with_origin(scale: Scale, value: Array, origin: Array) -> Scale:
    """A multiple of an exponential is 1 at a working value of zero: take that to be where all are zero."""
    moved = replace(scale, high=np.where(abs(origin) <= STRAIGHT * abs(scale.low), 0.0, origin)).at(value)
    return moved.where((scale.link == LOG) & np.isfinite(moved.inner), scale)


def fitted_scale(function: Callable[[Array], Array], value: Array, given: Scale, step: Array) -> Scale:
    """The scale of each of a function's values. `step` moves its working parameters by a standard error."""

    def at(inner: Any) -> Array:
        try:
            return function(given.natural(inner)).reshape(value.shape)
        except Exception:  # the user's function need be defined only near the estimates
            return np.full(value.shape, np.nan)

    found = plain = Scale.of("identity", value)
    waiting = np.ones(len(value), bool)
    with np.errstate(all="ignore"):
        for _ in range(STRETCHES):
            values = np.array([at(inner) for inner in given.inner + STEPS * step])
            change, curvature = np.ptp(values, axis=0) / abs(value), _off_line(plain, values)
            unit = _last_place(values)
            # How many times longer the line must be for each value to be judged.
            short = np.fmax(LEAST_CHANGE / change, np.sqrt(ROUNDED_CURVE * unit / np.fmax(curvature, unit)))
            judged = waiting & (short <= 1) & (curvature > CURVED * abs(value))
            for scale in _candidates(values, unit) if judged.any() else ():
                straight = _off_line(scale, values) < STRAIGHT * curvature + 2 * unit
                found = scale.where(judged & straight & found.is_identity, found)
            waiting &= (short > 1) & np.isfinite(short)
            if not waiting.any():
                break
            step = step * MARGIN * short[waiting].min()
        return _with_origin(found, value, at(0 * given.inner)) if (found.link == LOG).any() else found
