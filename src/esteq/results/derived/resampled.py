"""The bootstrap replicates of any estimate, and the intervals that are made of them (Efron and Tibshirani, 1993).

A replicate of the fit is a shift along its directions. Whatever is linear on its working scale follows from
that shift exactly. Any other estimate keeps its `Recipe`, and that is applied to each replicate.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.cov.bootstrap import Bootstrap
from esteq.cov.variance import quadratic
from esteq.data.params import Layout, flatten
from esteq.errors import CovarianceError, InputError, unknown
from esteq.limits import require_memory
from esteq.linalg.tolerances import TINY

if TYPE_CHECKING:
    from esteq.results.estimate import Estimate

METHODS = ("wald", "percentile", "bootstrap-t")

_AT_ONCE = 10**6  # replicates times estimates; up to this, a function is applied before it can change
_STEP = 1e-4  # in standard errors, for the derivative of a function at a replicate
_SAME = 1e-9  # relative; a function that gives this again at the estimates has not changed
_ROUNDING = 1e-7  # of the fit's standard error; a replicate's error or shift under this is zero
_FEW_FOR_WILD = 30  # degrees of freedom, under which t is wider than the normal by over 4%


class Recipe(NamedTuple):
    """How some estimates are made of others."""

    parts: tuple[Estimate, ...]
    function: Callable[[Array], Array]  # of the parts side by side, with a row for each replicate

    @classmethod
    def of_function(cls, estimate: Estimate, f: Callable[[Any], Any], layout: Layout, size: int) -> Recipe:
        """That of `transform`. A replicate at which `f` is not defined has NaN."""

        def function(points: Array) -> Array:
            values = np.full((len(points), size), np.nan)
            for row in np.flatnonzero(~np.isnan(points).all(axis=1)):
                try:
                    values[row] = flatten(f(layout.unpack(points[row].copy())))[0]
                except (ArithmeticError, ValueError):
                    continue
            return values

        return cls((estimate,), function)

    @classmethod
    def of_places(cls, places: Any, *estimates: Estimate) -> Recipe | None:
        """That of some of these estimates, side by side. There is none if they are linear."""
        if all(map(_is_linear, estimates)):
            return None
        return cls(estimates, lambda points: points[:, places])


def _is_linear(estimate: Estimate) -> bool:
    """A pickle keeps the replicates, and not their recipe."""
    return estimate._recipe is None and estimate._replicates is None


def values_at(estimate: Estimate, shifts: Array) -> Array:
    """The estimates when the fit moves by each row of `shifts`."""
    if (recipe := estimate._recipe) is not None:
        with np.errstate(all="ignore"):
            return recipe.function(np.hstack([values_at(part, shifts) for part in recipe.parts]))
    working = estimate._working.inner + shifts @ estimate._contrast.T
    return working if estimate._scale is None else estimate._scale.natural(working)


def require_same_function(estimate: Estimate) -> None:
    again = values_at(estimate, np.zeros((1, estimate._contrast.shape[1])))[0]
    if (abs(again - estimate._point) > _SAME * (abs(estimate._point) + np.nan_to_num(estimate.se))).any():
        raise InputError(
            "The function given to transform has changed since, so it cannot be applied to other estimates. Bind "
            "loop variables, as in lambda b, k=k: ..., or call transform again."
        )


def replicates(estimate: Estimate) -> Array | None:
    """(replicates, m), with NaN where one failed; None unless the covariance is a bootstrap."""
    if isinstance(estimate._errors, str) or (shifts := estimate._errors.shifts) is None:
        return None
    if estimate._replicates is not None:
        return estimate._replicates
    require_memory(4 * len(shifts) * len(estimate.params), "The replicates", "Select some with [...].")
    require_same_function(estimate)
    values = values_at(estimate, shifts)
    values[:, estimate._undetermined.any(axis=1)] = np.nan
    return values


def with_recipe(estimate: Estimate, recipe: Recipe | None) -> Estimate:
    """These estimates, made by this recipe. Their replicates are found now, unless there are very many."""
    if recipe is None:
        return estimate
    estimate = estimate._replace(_recipe=recipe)
    if isinstance(estimate._errors, str) or (shifts := estimate._errors.shifts) is None:
        return estimate
    is_large = len(shifts) * max(len(e.params) for e in (estimate, *recipe.parts)) > _AT_ONCE
    if is_large and all(part._replicates is None for part in recipe.parts):
        return estimate
    parts: list[Any] = [
        values_at(part, shifts) if _is_linear(part) else replicates(part) for part in recipe.parts
    ]
    with np.errstate(all="ignore"):
        values = recipe.function(np.hstack(parts))
    values[:, estimate._undetermined.any(axis=1)] = np.nan
    return estimate._replace(_replicates=values)


def to_store(estimate: Estimate) -> Array | None:
    """The replicates that a pickle could not find again."""
    return None if _is_linear(estimate) else replicates(estimate)


def limits(estimate: Estimate, method: str, alpha: float, simultaneous: bool) -> Array:
    """The (m, 2) limits that leave alpha/2 to each side."""
    if not (isinstance(method, str) and method in METHODS):
        raise unknown("method", method, METHODS)
    if simultaneous:
        raise InputError(f"Simultaneous intervals are Wald's, so they cannot have method={method!r}.")
    variance = estimate._variance
    if (values := replicates(estimate)) is None:
        raise CovarianceError(
            f"method={method!r} needs bootstrap replicates, and this covariance ({variance.label}) keeps none. "
            "Call with_cov(esteq.cov.Bootstrap(999)) first."
        )
    if estimate._noise is not None:
        raise InputError(f"The replicates hold no new observations, so these have no {method} interval.")
    found = np.where(estimate._fixed[:, None], estimate.params[:, None], np.full((1, 2), np.nan))
    told = ~(estimate._fixed | estimate._unknown)
    if method == "percentile":
        if variance.degrees is not None and (estimate.df[told] < _FEW_FOR_WILD).any():
            warnings.warn(
                "With so few units the wild bootstrap's percentiles are too narrow. Use the default interval.",
                RuntimeWarning,
                stacklevel=4,
            )
        found[told] = _quantiles(values[:, told], alpha).T
        return found
    scale = estimate._working
    errors = np.array(list(_errors(estimate)))
    distances = scale.working(values) - scale.inner
    # A replicate without spread is infinitely far off, unless it is the estimate itself.
    errors[1:][errors[1:] < _ROUNDING * errors[0]] = 0
    with np.errstate(divide="ignore", invalid="ignore"):
        t = np.where(abs(distances) <= _ROUNDING * errors[0], 0, distances / errors[1:])
    ends = np.tile(scale.inner, (2, 1))
    ends[:, told] -= _quantiles(t[:, told], alpha) * errors[0, told]
    found[told] = np.sort(scale.natural(ends), axis=0).T[told]
    return found


def _errors(estimate: Estimate) -> Iterator[Array]:
    """The plain errors of the working values: those of the data, and then those of each replicate."""
    origin: Any = estimate._origin
    if origin is None or not isinstance(origin._covariance, Bootstrap):
        raise CovarianceError(
            "The bootstrap-t needs the data, which an unpickled function of a fit lacks. Derive it from the fit again."
        )
    variance, influence, contrast = estimate._variance, origin._influence, estimate._contrast
    assert variance.shifts is not None
    # A stored fit keeps its own directions, which need not be those of the fit that is made again.
    basis, turn = influence.basis, None
    if (
        hasattr(origin, "_root")
        and basis.shape == origin._contrast.shape
        and (basis != origin._contrast).any()
    ):
        turn = origin._coordinates(basis)
    require_same_function(estimate)
    shifts = np.vstack([np.zeros(contrast.shape[1]), variance.shifts])
    for shift, matrix in zip(shifts, origin._covariance.sandwiches(influence, variance), strict=True):
        if turn is not None and variance.degrees is None:
            matrix = turn @ matrix @ turn.T
        slopes = contrast
        if estimate._recipe is not None:
            steps = _STEP * np.sqrt(abs(variance.matrix.diagonal())).clip(TINY)
            around = values_at(estimate, np.vstack([shift, shift + np.diag(steps)]))
            around = estimate._working.working(around)
            with np.errstate(invalid="ignore"):
                slopes = (around[1:] - around[0]).T / steps
        yield np.sqrt(quadratic(slopes, matrix).clip(0))


def _quantiles(values: Array, alpha: float) -> Array:
    """Order statistics (B + 1)·alpha/2 from each end of each column, rounded outward. NaN is a failure."""
    counts = (~np.isnan(values)).sum(axis=0)
    if not len(counts):
        return np.empty((2, 0))
    ranks = np.floor((counts + 1) * alpha / 2 * (1 + _SAME)).astype(int)
    if ranks.min() < 1:
        raise CovarianceError(
            f"Limits at this level need {np.ceil(2 / alpha * (1 - _SAME)) - 1:,.0f} replicates with a value at "
            f"the very least, and there are {counts.min():,}. Ask Bootstrap for more."
        )
    if failed := len(values) - counts.min():
        warnings.warn(
            f"{failed:,} of {len(values):,} bootstrap replicates have no value and were left out. They may be the "
            f"most extreme, so up to {(1 - (1 - alpha) * (1 - failed / len(values))):.1%} of all replicates lie "
            f"outside these limits, not {alpha:.1%}. Bootstrap(kind='bayesian') seldom fails.",
            RuntimeWarning,
            stacklevel=5,
        )
    ordered = np.sort(values, axis=0)
    return np.take_along_axis(ordered, np.array([ranks - 1, counts - ranks]), axis=0)
