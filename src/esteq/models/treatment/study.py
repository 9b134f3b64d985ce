"""Who was in which arm and group, and whose outcome was seen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.groups import sum_by
from esteq.errors import InputError, listing
from esteq.models.columns import dense_design
from esteq.models.inputs.grouping import Grouping, Levels, indicators
from esteq.models.inputs.sample import Sample

MOST_ARMS = 20  # a treatment with more values is a dose, and needs a model of its own
_MANY_GROUPS, _MANY_CELLS = 12, 10**5  # past both, sparse arithmetic is the faster for their working models


class Arms(NamedTuple):
    """One value for each of two arms."""

    treated: Any
    control: Any


def by_group(X: Any, groups: Grouping) -> Any:
    """Each column of X times each group's indicator."""
    from scipy.sparse import csr_array

    X, count = csr_array(X), groups.size
    columns = X.indices * count + groups.codes.repeat(np.diff(X.indptr))
    X = csr_array((X.data, columns, X.indptr), (X.shape[0], X.shape[1] * count))
    return X if count >= _MANY_GROUPS and X.shape[0] * X.shape[1] > _MANY_CELLS else dense_design(X)


@dataclass(frozen=True, eq=False)
class Study:
    """The arms are in the order of their means, with the control last."""

    sample: Sample
    arms: Levels
    groups: Grouping
    observed: Array | None  # 1 where the outcome is known, if it is not everywhere

    def __post_init__(self) -> None:
        self.groups.require_counted(self.sample.counts)
        seen = self.sample.mass * (1 if self.observed is None else self.observed)
        totals = sum_by(self.groups.codes, self.assigned * seen[:, None], self.groups.size)
        for group, arm in np.argwhere(totals == 0):
            who = f"The group {self.groups.names[group]!r}" if self.is_grouped else "The study"
            raise InputError(
                f"{who} has no outcome in the arm {self.arms.values[arm]!r}, so there is nothing to compare. "
                "Merge or leave it out."
            )

    @cached_property
    def assigned(self) -> Array:
        """(rows, arms): 1 for the arm that each row was in."""
        return indicators(self.arms.codes, len(self.arms.values))

    @property
    def is_grouped(self) -> bool:
        return bool(self.groups.levels)

    def in_each_group(self, X: Any) -> Any:
        return by_group(X, self.groups) if self.is_grouped else X

    @property
    def arm_names(self) -> Sequence[str]:
        return Arms._fields if len(self.arms.values) == 2 else [str(arm) for arm in self.arms.values]

    def indicators(self) -> dict[str, Any]:
        """Those of the arms, of any groups and of any censoring, by their roles in ψ."""
        groups = self.in_each_group(np.ones((self.sample.rows.n, 1))) if self.is_grouped else None
        found = {"assigned": self.assigned, "groups": groups, "observed": self.observed}
        return {role: columns for role, columns in found.items() if columns is not None}

    def labelled(self, stem: str, labels: Sequence[str] = ("",)) -> list[str]:
        """Names for parameters that have these labels in each group."""
        inside = [": ".join(filter(None, [group, label])) for label in labels for group in self.groups.names]
        return [f"{stem}[{text}]" if text else stem for text in inside]


def arms_of(sample: Sample, treated: Any, control: Any) -> Levels:
    """The arms, with `treated` first and `control` last. Among more than two, the control is the first value."""
    groups = Grouping.of(sample, {"The treatment": sample.columns["treatment"]})
    labels = groups.labels["The treatment"]
    values = [
        label for label, mass in zip(labels, np.bincount(groups.codes, sample.counts), strict=True) if mass
    ]
    if len({isinstance(value, str) for value in values}) > 1:
        raise InputError("The treatment mixes numbers and text. Give it values of one type.")
    if not 2 <= len(values) <= MOST_ARMS:
        raise InputError(
            f"The treatment must take from two values to {MOST_ARMS}, but it has {listing(values)}. "
            "For a dose, use a regression or equations.msm."
        )
    is_binary = set(values) == {0, 1}
    for given, keyword in (treated, "treated"), (control, "control"):
        if given is not None and given not in values:
            raise InputError(f"{keyword}={given!r} is not among the treatment's values, {listing(values)}.")
    if len(values) == 2 and treated is None and control is None and not is_binary:
        raise InputError(
            f"The treatment's values are {listing(values)}. Say which is treated, with treated=."
        )
    if control is None:
        control = next(value for value in (sorted(values) if is_binary else values) if value != treated)
    if control == treated:
        raise InputError(f"treated= and control= are both {control!r}.")
    ordered = sorted(values, key=lambda value: (value == control, value != treated))
    places = np.array([ordered.index(label) if label in values else -1 for label in labels])
    return Levels(places[groups.codes], ordered)
