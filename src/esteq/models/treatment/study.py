"""Who was in which arm and group, and whose outcome was seen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.errors import InputError, listing
from esteq.models.inputs.grouping import Levels, levels_of
from esteq.models.inputs.sample import Sample

MOST_ARMS = 20  # a treatment with more values is a dose, and needs a model of its own


class Arms(NamedTuple):
    """One value for each of two arms."""

    treated: Any
    control: Any


@dataclass(frozen=True, eq=False)
class Study:
    """The arms are in the order of their means, with the control last."""

    sample: Sample
    arms: Levels
    groups: Levels | None
    observed: Array | None  # 1 where the outcome is known, if it is not everywhere

    def __post_init__(self) -> None:
        seen = self.sample.mass * (1 if self.observed is None else self.observed)
        for name, rows in self.each_group():
            totals = seen[rows] @ self.assigned[rows]
            if not totals.all():
                raise InputError(
                    f"{f'The group {name!r}' if name else 'The study'} has no outcome in the arm "
                    f"{self.arms.values[totals.argmin()]!r}, so there is nothing to compare. Merge or leave it out."
                )

    @cached_property
    def assigned(self) -> Array:
        """(rows, arms): 1 for the arm that each row was in."""
        return self.arms.indicators

    @property
    def arm_names(self) -> Sequence[str]:
        return Arms._fields if len(self.arms.values) == 2 else [str(arm) for arm in self.arms.values]

    def each_group(self) -> list[tuple[str, Any]]:
        """Each group's name and rows; without groups, no name and all the rows."""
        if self.groups is None:
            return [("", slice(None))]
        return [(name, self.groups.codes == code) for code, name in enumerate(self.groups.values)]

    def labelled(self, stem: str, labels: Sequence[str] = ("",)) -> list[str]:
        """Names for parameters that have these labels in each group."""
        inside = [
            ": ".join(filter(None, [group, label])) for label in labels for group, _ in self.each_group()
        ]
        return [f"{stem}[{text}]" if text else stem for text in inside]


def arms_of(sample: Sample, treated: Any, control: Any) -> Levels:
    """The arms, with `treated` first and `control` last. Among more than two, the control is the first value."""
    column, counted = sample.columns["treatment"], sample.mass > 0
    try:
        values = levels_of(column[counted], "The treatment", None).values
    except TypeError:
        raise InputError("The treatment mixes numbers and text. Give it values of one type.") from None
    if not 2 <= len(values) <= MOST_ARMS:
        raise InputError(
            f"The treatment must take from two values to {MOST_ARMS}, but it has {listing(values)}. "
            "For a dose, use a regression or equations.msm."
        )
    is_binary = values == [0, 1]
    for given, keyword in (treated, "treated"), (control, "control"):
        if given is not None and given not in values:
            raise InputError(f"{keyword}={given!r} is not among the treatment's values, {listing(values)}.")
    if len(values) == 2 and treated is None and control is None and not is_binary:
        raise InputError(
            f"The treatment's values are {listing(values)}. Say which is treated, with treated=."
        )
    if control is None:
        control = next(value for value in values if value != treated)
    if control == treated:
        raise InputError(f"treated= and control= are both {control!r}.")
    ordered = sorted(values, key=lambda value: (value == control, value != treated))
    codes = np.full(len(column), -1)
    for code, value in enumerate(ordered):
        codes[np.asarray(column == value)] = code
    return Levels(codes, ordered)
