"""The delta method: a function of some estimates, with its derivative and its working scale."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.compiler.delta import Derivative, differentiate
from esteq.data.params import Layout, flatten
from esteq.errors import CovarianceError, InputError, listing, unknown
from esteq.limits import require_memory
from esteq.linalg.rank import square_root
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.results.derived.by_label import require_labels_in_order
from esteq.results.derived.resampled import Recipe, with_recipe
from esteq.results.scales.fitted import fitted_scale
from esteq.results.scales.recorded import has_link, recorded_scale
from esteq.results.scales.scale import Scale

if TYPE_CHECKING:
    from esteq.results.estimate import Estimate

Function = Callable[[Any], Any]

# The scales that may be asked for, and the values that each can hold.
SCALES = {"identity": "", "log": "positive", "logit": "between 0 and 1", "cloglog": "between 0 and 1"}
MOST_NEW_OBSERVATIONS = 20_000  # in one function that mixes them, whose time goes as their number squared
BEND_REACH = 3  # standard errors; the truth is seldom further from the estimates
_BATCH = 2**21  # numbers held at once


class Linearisation(NamedTuple):
    value: Array  # (m,)
    derivative: Array  # (m, directions), of the values themselves
    layout: Layout
    scale: Scale


def _errors(estimate: Estimate) -> Array:
    """The distances over which a function of the estimates should be smooth; zero where none is known."""
    return np.zeros(len(estimate.params)) if isinstance(estimate._errors, str) else np.fmax(estimate.se, 0)


def argument_of(estimate: Estimate) -> Layout:
    """The structure that a function gets. A plain vector also answers to its names."""
    part = estimate._layout.parts[0]
    if not part.path and len(part.shape) == 1 and part.labels is None:
        return Layout((replace(part, labels=estimate.names),))
    return estimate._layout


def _tags(estimate: Estimate) -> Array:
    """An arbitrary number from ½ to 1½ for each estimate, which only its copies share; 0 if it is fixed."""
    rng, contrast = np.random.default_rng(0), estimate._contrast
    if estimate._noise is not None:
        return rng.uniform(0.5, 1.5, len(contrast))
    along, length = np.vecdot(contrast, rng.uniform(-0.5, 0.5, contrast.shape[1])), abs(contrast).sum(axis=1)
    # Among estimates on a scale, a fixed one without it is at that scale's bound, as survival is before any event.
    # Taken for a constant, it would lend a difference the other estimate's scale, and so the wrong null.
    plain = estimate._working.is_identity
    return np.where(estimate._fixed & (plain.all() | ~plain), 0, 1 + along / np.where(length > 0, length, 1))


def linearised(estimate: Estimate, f: Function, layout: Layout | None, directions: Array) -> Linearisation:
    """`f` of the estimates, in `layout` or else their own, and its derivative along each of `directions`."""
    if not callable(f):
        raise InputError(f"Give a function of the parameters, such as lambda b: b[0] / b[1]; got {f!r}.")
    argument = layout or argument_of(estimate)
    delta = differentiate(f, argument, estimate._point.copy(), _errors(estimate), directions)
    require_labels_in_order(f, argument, estimate._point, delta.value)
    if not (smooth := np.isfinite(delta.derivative).all(axis=1)).all():
        where = listing(np.array(delta.layout.names(stem="value"))[~smooth])
        raise CovarianceError(
            f"The function has no finite derivative at the estimates, in {where}, so the delta method does "
            "not apply."
        )
    scale = _scale_of(estimate, f, argument, delta)
    return Linearisation(delta.value, delta.derivative, delta.layout, scale)


def _scale_of(estimate: Estimate, f: Function, argument: Layout, delta: Derivative) -> Scale:
    plain = Scale.of("identity", delta.value)
    if delta.record is None:
        given, se = estimate._working, _errors(estimate)
        step = np.divide(se, given.slope, np.zeros(len(se)), where=se > 0) * _tags(estimate)
        scale = fitted_scale(lambda at: flatten(f(argument.unpack(at)))[0], delta.value, given, step)
    elif estimate._scale is not None or has_link(delta.record):
        scale = recorded_scale(delta.record, delta.value, estimate._working, _tags(estimate))
    else:
        return plain
    # Where a link is flat to rounding, the working value's derivative cannot be had from the function's.
    return scale.where(scale.slope != 0, plain)


def _asked_scale(name: str, plain: Estimate) -> Scale:
    """The scale that the user named, for estimates that are not yet on any."""
    scale = Scale.around(name, plain._point)
    outside = ~np.isfinite(scale.inner)
    if (refused := outside & (_errors(plain) > 0)).any():
        raise InputError(
            f"scale={name!r} needs values that are {SCALES[name]}, which {listing(np.array(plain.names)[refused])} "
            f"{'is' if refused.sum() == 1 else 'are'} not: the first is {plain._point[refused][0]:.4g}. "
            "Choose another scale, such as 'identity'."
        )
    return scale.where(~outside, plain._working)


def _own_errors(estimate: Estimate, f: Function, argument: Layout, size: int) -> Array:
    """What new observations' own errors add to a function's covariance: a matrix, or else its diagonal."""
    assert estimate._noise is not None
    at, se = estimate._point.copy(), _errors(estimate)
    spread, count = estimate._working.slope * np.sqrt(estimate._noise), len(at)
    if size == count:  # a function is elementwise if weighting each argument weights its own value alike
        weights = np.column_stack([np.ones(count), np.random.default_rng(0).uniform(1, 2, count)])
        first, second = (differentiate(f, argument, at, se, spread[:, None] * weights).derivative / weights).T
        if (abs(first - second) <= NEGLIGIBLE_PART * abs(first)).all():
            return first**2
    if count > MOST_NEW_OBSERVATIONS:
        raise InputError(
            f"A function may mix the predictions of {MOST_NEW_OBSERVATIONS:,} new observations at most, and "
            f"there are {count:,}. Select fewer with [...], or predict their means."
        )
    require_memory(size**2, f"The covariance of {size:,} estimates")
    total, width = np.zeros((size, size)), max(1, _BATCH // max(count, size))
    for start in range(0, count, width):
        directions = spread[:, None] * np.eye(count, min(width, count - start), -start)
        loadings = differentiate(f, argument, at, se, directions).derivative
        total += loadings @ loadings.T
    return total if size > 1 else total[0]


def _steep_sides(estimate: Estimate, f: Function, layout: Layout, found: Linearisation) -> Array:
    """For each value that is flat here but bends nearby, as max(b, 0) does, its derivative past the bend; else zero.

    The delta method would give such a value no error at all. The steep side's is safe, and is what the value would
    have had if the estimate had fallen just across the bend.
    """
    slopes, waiting = np.zeros(found.derivative.shape), ~found.derivative.any(axis=1)
    if isinstance(estimate._errors, str) or not waiting.any():
        return slopes
    k, axes = estimate._contrast.shape[1], square_root(estimate._errors.matrix).factor
    tangents, se = estimate._tangents, _errors(estimate)
    # These go √k times the reach along each of k axes, so one of them crosses any hyperplane within that reach.
    far = BEND_REACH * np.sqrt(axes.shape[1]) * axes.T
    for shift in (*far, *-far):
        at = estimate._point + tangents[:, :k] @ shift
        with suppress(Exception), np.errstate(all="ignore"):  # the function need be defined only nearby
            if not (changed := waiting & (flatten(f(layout.unpack(at.copy())))[0] != found.value)).any():
                continue
            there = differentiate(f, layout, at, se, tangents)
            gap = abs(there.value - there.derivative[:, :k] @ shift - found.value)
            is_near = changed & (gap < BEND_REACH * np.linalg.norm(there.derivative[:, :k] @ axes, axis=1))
            slopes[is_near], waiting = there.derivative[is_near], waiting & ~changed
    return slopes


def transform(estimate: Estimate, f: Function, names: Sequence[str] | None, scale: str | None) -> Estimate:
    if scale is not None and not (isinstance(scale, str) and scale in SCALES):
        raise unknown("scale", scale, SCALES)
    elementwise = isinstance(f, np.ufunc)
    layout = estimate._flat if elementwise and estimate._layout.parts[0].path else argument_of(estimate)
    found = linearised(estimate, f, layout, estimate._tangents)
    if names is not None:
        names = found.layout.names(names)
    elif elementwise and found.value.shape == estimate.params.shape:
        names = [f"{f.__name__}({name})" for name in estimate.names]
    own = None if estimate._noise is None else _own_errors(estimate, f, layout, len(found.value))
    steep = _steep_sides(estimate, f, layout, found)
    result = estimate._from_tangents(
        found.value, found.derivative + steep, own, names, found.layout, "Delta method"
    )
    if (bent := steep.any(axis=1)).any():
        which = listing(np.array(result.names)[bent])
        note = f"The function is flat at the estimates in {which}, but bends nearby. The error is that past the bend."
        result = result._replace(_notes=(*result._notes, note))
    result = result._on_scale(found.scale if scale is None else _asked_scale(scale, result))
    if result._errors is not estimate._errors:  # new observations have errors of their own
        return result
    return with_recipe(result, Recipe.of_function(estimate, f, layout, len(found.value)))
