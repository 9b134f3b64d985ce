"""Refuse a function that pairs estimates with labelled values by position, where their labels pair them otherwise.

The function gets NumPy arrays, and pandas pairs those with a Series by position. So it is called once more with
Series, which pandas pairs by label.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np

from esteq._revival import is_reviving
from esteq._types import Array
from esteq.data.arrays import library
from esteq.data.labelled import is_label, position
from esteq.data.params import Layout, Part, leaves
from esteq.errors import InputError
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.system.changes import closed_over_values


def require_labels_in_order(f: Callable[[Any], Any], layout: Layout, at: Array, value: Array) -> None:
    """`value` is `f` of the arrays."""
    if is_reviving() or not _may_meet(f, layout):
        return
    by_label = _with_series(f, layout, at, lambda part: part.labels)
    if by_label is None or by_label.shape != value.shape or _same(by_label, value):
        return
    # Series differ from arrays in other ways too, as in `.std()`. Those do not depend on what the labels are.
    unrelated = _with_series(f, layout, at, lambda part: [f"{part.key} {label}" for label in part.labels])
    if unrelated is None or unrelated.shape != value.shape or not _same(by_label, unrelated):
        raise InputError(
            "The function pairs the estimates by position with values that have their names in another order. Put "
            "those in the order of the estimates, as in x[list(fit.names)] @ b; or write fit @ x, or "
            "both['a'] - both['b'] for members of a stack, which match by name."
        )


def _may_meet(f: Callable[[Any], Any], layout: Layout) -> bool:
    """Whether some named estimates share their names with others, or with pandas data that `f` can reach."""
    own = [part.labels for part in layout.parts if part.labels and len(part.labels) > 1]
    if not own:
        return False
    if any(first != second and len({*first} & {*second}) > 1 for first, second in combinations(set(own), 2)):
        return True
    try:
        reached = closed_over_values(f)
    except InputError:  # something that it holds will not be looked at
        return True
    axes = (axis for x in reached if library(x) == "pandas" for axis in getattr(x, "axes", ()))
    return any(
        axis.dtype.kind not in "iufM" and axis.isin(labels).sum() > 1 for axis in axes for labels in own
    )


def _same(first: Array, second: Array) -> bool:
    """But for their order, since pandas may sort the labels."""
    return np.allclose(np.sort(first), np.sort(second), 0, NEGLIGIBLE_PART * abs(second).max())


def _with_series(
    f: Callable[[Any], Any], layout: Layout, at: Array, index_of: Callable[[Any], Sequence[str]]
) -> Array | None:
    """The values of `f` when its named vectors are Series, if it has any that are finite."""

    def cut(part: Part) -> Any:
        values = part.cut(at.copy())
        if not part.labels or len(part.shape) != 1:
            return values
        series = _series_type()(np.array(values), list(index_of(part)))
        series.attrs["names"] = part.labels
        return series

    try:
        with np.errstate(all="ignore"):
            found = np.concatenate([np.ravel(x) for _, x in leaves(f(layout.filled(cut)))]).astype(float)
    except Exception:  # it needs arrays
        return None
    return found if np.isfinite(found).all() else None


@cache
def _series_type() -> Any:
    import pandas as pd

    class Estimates(pd.Series):
        """It is indexed as the array is: by position, or by the estimates' own names."""

        def __getitem__(self, key: Any) -> Any:
            key = key.tolist() if isinstance(key, pd.Index) else key
            return self.iloc[position(self.attrs["names"], key) if is_label(key) else key]

    return Estimates
