"""Standard errors from elsewhere, lined up with a fit's parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import NUMERIC, as_data, library
from esteq.data.rows import pandas_index
from esteq.errors import InputError, listing
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.results.estimate import Estimate
from esteq.results.selection import label_order

# Where statsmodels, linearmodels, lifelines, esteq and pyfixest, and delicatessen keep them.
_ERRORS = ("bse", "std_errors", "standard_errors_", "se", "variance")
_ESTIMATES = ("params", "params_", "coef", "theta")
_INTERCEPTS = ("Intercept", "const", "(Intercept)")
OTHER_ESTIMATE = 0.05  # in standard errors; a looser solver of the same equations comes closer than this


def _first(source: Any, attributes: tuple[str, ...]) -> Any:
    if pandas_index(source) is not None:  # a Series answers to its labels as attributes
        return None
    if isinstance(source, Estimate):
        return source.se if attributes is _ERRORS else source.params
    value = next((getattr(source, name) for name in attributes if hasattr(source, name)), None)
    return value() if callable(value) else value


def _order(theirs: Sequence[Any], ours: Sequence[str]) -> list[int]:
    """Their position for each of our names, or -1. Where both have equally many, the unmatched go in order."""
    if order := label_order(theirs, ours):
        return order
    places = {str(name): place for place, name in enumerate(theirs)}
    if intercept := next((name for name in _INTERCEPTS if name in places and name not in ours), None):
        places = dict.fromkeys(_INTERCEPTS, places[intercept]) | places
    shared = {places[name] for name in ours if name in places}
    rest = (place for place in range(len(theirs)) if place not in shared and len(theirs) == len(ours))
    return [places[name] if name in places else next(rest, -1) for name in ours]


def outside_errors(fit: Estimate, source: Any, label: str | None) -> tuple[str, Array, list[str]]:
    """A heading, the errors and any notes, from a result, a vector of errors or a covariance matrix."""
    errors, estimates, p = _first(source, _ERRORS), _first(source, _ESTIMATES), len(fit.params)
    index: Any
    if isinstance(source, Estimate):
        label, index = label or source._variance.label, source.names
    else:
        label = label or ("other" if errors is None else library(source))
        errors = source if errors is None else errors
        index = list(errors) if isinstance(errors, Mapping) else pandas_index(errors)
    se = np.asarray(as_data(list(errors.values()) if isinstance(errors, Mapping) else errors))
    order = np.arange(p) if index is None else np.array(_order(list(index), fit.names))
    size = len(index) if index is not None and order.max() >= 0 else p
    if se.dtype.kind not in NUMERIC or se.shape not in ((size,), (size, size), () if size == 1 else (size,)):
        raise InputError(
            f"The column {label!r} must be a covariance's name, a fitted result, {p} standard errors or a "
            f"{p} × {p} covariance matrix, or else share some names with this fit; got "
            f"{type(source).__name__} of shape {se.shape}."
        )
    if ((np.diag(se) if se.ndim == 2 else se) < 0).any():
        raise InputError(f"The column {label!r} has a negative error or variance.")
    se = np.append(np.sqrt(np.diag(se)) if se.ndim == 2 else se, np.nan)[order]
    notes = []
    if np.shape(estimates) == (size,):
        gaps = abs(np.asarray(estimates, float)[order] - fit.params)
        apart = gaps > OTHER_ESTIMATE * se + NEGLIGIBLE_PART * abs(fit.params)
        if apart.any():
            notes.append(
                f"{label} has other estimates of {listing(np.array(fit.names)[apart])}: it is another "
                "estimator, or its parameters are in another order."
            )
    return label, se, notes
