"""The columns that a model is given beside its design. Each has a role, such as "weights" or "by sex"."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np

from esteq.cov.base import Covariance
from esteq.cov.columns import are_names, several

# A role that starts with one of these words holds labels. Its text must have one spelling for each label, and
# its categories keep their order.
LABELS = frozenset({"absorb", "by", "cluster", "folds", "strata", "treatment"})


def holds_labels(role: str) -> bool:
    return role.partition(" ")[0] in LABELS


def headed(value: Any, heading: str) -> dict[str, Any]:
    """From `by=` or `strata=`, which is one or more columns or names, each column under its heading."""
    if value is None:
        return {}
    found = {}
    for role, column in several(heading, value).items():
        name = column if isinstance(column, str) else getattr(column, "name", None)
        found[name if isinstance(name, str) and name and name not in found else role] = column
    return found


def roles_for(keyword: str, value: Any, heading: str, *, formula: bool) -> dict[str, Any]:
    """The same columns by role, for `read`. `Sample.labels(keyword)` gives them back."""
    if are_names(value) and not formula:  # a few rows' own labels
        value = np.array(value)
    return {f"{keyword} {name}": column for name, column in headed(value, heading).items()}


def repeated(value: Any, n: int) -> Any:
    """A column, from one number for every row."""
    return np.full(n, value) if isinstance(value, Real) else value


def column_names(value: Any) -> set[str]:
    """The columns that a covariance, or a value of `cluster=`, refers to by name."""
    if isinstance(value, Covariance):
        return {name for name in value.columns.values() if isinstance(name, str)}
    return {value} if isinstance(value, str) else set(value) if are_names(value) else set()


def clusters_of(covariance: Covariance | None) -> list[Any]:
    """The columns of labels within which a covariance lets rows depend on one another."""
    columns = {} if covariance is None else covariance.columns
    return [labels for role, labels in columns.items() if role.split()[0] in ("cluster", "psu", "unit")]
