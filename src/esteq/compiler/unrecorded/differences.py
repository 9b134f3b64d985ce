"""Finite differences with steps that are found, not assumed, and an estimate of their error."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from esteq._types import Array

Along = Callable[[float], Array]  # a function of the distance moved in one direction

_CHANGE = 1e-5  # the relative change in a function at which truncation and rounding are both small
_LEEWAY = 20  # the factor by which a step may miss that
_ENOUGH = 3e-8  # the relative error of a central difference at which the search for a better step ends
_FIRST_STEP = 1e-4  # relative to the parameter, where nothing else gives a scale
LEAST_STEP = 1e-7  # likewise; a shorter step loses more than half its digits when it is added
_LONGEST_STEP = 1e12  # a function that has not changed by then does not depend on the parameter
_RETREAT = 1e3  # the factor by which a step that left the function's domain is cut
_RESCALING = 1e-4, 1e6  # the limits on the factor by which one trial divides the step
_TRIALS = 12  # enough, within those limits, to span any scale
_DECADES = 6  # by which extrapolation may move its step
_RICHARDSON = 100  # extrapolation cancels the leading error, so its best step is longer by this factor
_BEND = 0.1  # the share of the change over such a step that curvature may explain
_RATIO = 1.9  # not 2, at which both steps could round alike and hide the error


class Slope(NamedTuple):
    value: Array
    error: Array  # of the plain central difference, with its sign
    step: float


def _relative(values: Array, scale: Array) -> float:
    """The largest entry in units of `scale`, over the entries that have a scale and a value."""
    ratio = abs(values) / scale
    largest = ratio.max()
    return float(largest if largest < np.inf else np.max(ratio, where=np.isfinite(ratio), initial=0.0))


def are_slight(values: Array, centre: Array, scale: Array) -> Array:
    """Whether each of several values is finite, and as far from `centre` as a good step would take it."""
    ratios = (abs(values - centre) / scale).reshape(len(values), -1)
    change, finite = np.fmax.reduce(ratios, axis=1) / _CHANGE, np.isfinite(values).reshape(ratios.shape)
    return (change > 1 / _LEEWAY) & (change < _LEEWAY) & finite.all(axis=1)


def find_step(
    along: Along, centre: Array, scale: Array, step: float, least: float, first: Array | None = None
) -> tuple[float, Array]:
    """A step of at least `least` that changes the function slightly beside `scale`, and the value there.

    `first` is the value at the first `step`, if that is known.
    """
    short, long = 0.0, np.inf  # the best steps so far on either side, which bracket the search
    for turn in range(_TRIALS):
        value = along(step) if turn or first is None else first
        if not np.isfinite(value).all() and (np.isfinite(centre) & ~np.isfinite(value)).any():
            step, least = step / _RETREAT, least / _RETREAT
            continue
        change = _relative(value - centre, scale) / _CHANGE
        if 1 / _LEEWAY < change < _LEEWAY or (change >= _LEEWAY and step <= least):
            return step, value
        if not change and ((value != centre).any() or step > _LONGEST_STEP):
            return step, value
        short, long = (step, long) if change < 1 else (short, step)
        step = max(least, step / float(np.clip(change, *_RESCALING)))
        if short and long < np.inf and not _LEEWAY * short < step < long / _LEEWAY:
            step = float(np.sqrt(short * long))  # the change is far from proportional to the step
    return step, along(step)


def extrapolate(along: Along, step: float, scale: Array) -> Slope:
    """The slope at zero by Richardson's rule, at the step near `step` where its error is least."""

    def attempt(h: float) -> tuple[float, Slope]:
        near = (along(h) - along(-h)) / (2 * h)
        far = (along(_RATIO * h) - along(-_RATIO * h)) / (2 * _RATIO * h)
        error = (near - far) / (_RATIO**2 - 1)
        if (np.isfinite(near) & ~np.isfinite(far)).any() or not np.isfinite(near).any():
            return np.inf, Slope(near, np.full_like(near, np.inf), h)
        size = _relative(near, scale)
        return (_relative(error, scale) / size if size else 0.0), Slope(near + error, error, h)

    worst, best = attempt(step)
    for factor in (1 / 10, 10):
        moved = False
        for _ in range(_DECADES):
            if worst <= _ENOUGH:
                return best
            error, slope = attempt(best.step * factor)
            if (error >= worst and np.isfinite(worst)) or not slope.value.any():
                break
            worst, best, moved = error, slope, True
        if moved:
            break
    return best


def slope_near(along: Along, step: float, change: Array, scale: Array, stretch: float) -> Slope:
    """The slope at zero, given the `change` over a `step` from `find_step`, which is far above rounding.

    A step `stretch` times as long keeps more digits. But where a parameter has little effect, as log σ has near
    σ = 0, it may reach an asymptote, whose slope has a small error too. So that slope must explain the change.
    """
    for start, allowed in (stretch * step, _BEND), (step, _LEEWAY):
        found = extrapolate(along, start, scale)
        if _relative(found.value * step - change, scale) <= allowed * _relative(change, scale):
            return found
    central = (along(step) - along(-step)) / (2 * step)  # it is flat here, and steep further on
    return Slope(central, central, step)


def jacobian(function: Callable[[Array], Array], at: Array, steps: Array | None = None) -> Array:
    """The derivative of each entry of `function`, with the parameters along a new last axis."""
    with np.errstate(all="ignore"):
        centre = function(at)
        scale = np.full(centre.shape, np.sqrt(np.mean(np.nan_to_num(centre) ** 2)) or 1.0)
        slopes = []
        for place, direction in enumerate(np.eye(len(at))):

            def along(h: float, direction: Array = direction) -> Array:
                return function(at + h * direction)

            if steps is None or not steps[place]:
                size = abs(float(at[place]))
                step, ahead = find_step(along, centre, scale, _FIRST_STEP * (size or 1), LEAST_STEP * size)
                slopes.append(slope_near(along, step, ahead - centre, scale, _RICHARDSON).value)
            else:
                slopes.append(extrapolate(along, steps[place], scale).value)
    return np.stack(slopes, axis=-1)
