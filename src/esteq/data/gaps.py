"""Tell the missing values that ψ hands to pandas on purpose from those that it compares by accident.

A compared NaN is found by filling the gaps and seeing whether ψ changes. `frame.max(axis=1)` would change too.
So in those trials, each method that is defined for missing values is given back the gaps that it had.
Text and dates have no range to fill from, so there each comparison with a gap is given the other answer.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any

import numpy as np

from esteq._types import Array

GAP_METHODS = frozenset({"fillna", "max", "min", "mean", "median", "sum", "prod", "std", "var", "count"})
COMPARING_METHODS = frozenset({"isin", "eq", "ne", "lt", "le", "gt", "ge", "between"})


def gaps_in(values: Array) -> Any:
    """Where a column of text or dates has no value. False for any other column."""
    if values.dtype == object:
        return np.equal(values, np.array(None))
    return np.isnat(values) if values.dtype.kind in "mM" else np.False_


class Gaps:
    """The gaps that each call of such a method met in the first run of ψ, in the order of the calls."""

    def __init__(self) -> None:
        self._masks: list[Array] = []
        self._calls, self._runs, self.flips = 0, 0, False

    @contextmanager
    def run(self, *, flips: bool = False) -> Iterator[None]:
        """Encloses one call of ψ. The first must be on the data as they are. With `flips`, see `answered`."""
        self._calls, self._runs, self.flips = 0, self._runs + 1, flips
        token = watching.set(self)
        try:
            yield
        finally:
            watching.reset(token)

    def call(self, name: str, receiver: Any, /, *args: Any, **options: Any) -> Any:
        """A method of a pandas Series or DataFrame, with the gaps of the first run."""
        return getattr(receiver.mask(self._as_at_first(np.asarray(receiver.isna()))), name)(*args, **options)

    def filled(self, answers: Array, fill: bool) -> Array:
        """A comparison has no gaps here. In (y > 0).fillna(False), the answers that are False are as ψ wants them."""
        return np.where(self._as_at_first(answers == fill), fill, answers)

    def _as_at_first(self, mask: Array) -> Array:
        """The mask that this call had in the first run."""
        if self._runs == 1:
            self._masks.append(mask)
        elif self._calls < len(self._masks) and self._masks[self._calls].shape == mask.shape:
            mask = self._masks[self._calls]
        self._calls += 1
        return mask


watching: ContextVar[Gaps | None] = ContextVar("gaps", default=None)


def answered(answers: Any, operands: Sequence[Any]) -> Any:
    """The answers of a comparison; in a run that flips, the opposite ones where text or a date is missing."""
    if (
        (gaps := watching.get()) is None
        or not gaps.flips
        or getattr(answers, "dtype", None) != np.dtype(bool)
    ):
        return answers
    if any(x is None for x in operands) or (len(operands) == 2 and operands[0] is operands[1]):
        return answers  # it asks whether the value is missing
    columns = [x.view(np.ndarray) for x in operands if isinstance(x, np.ndarray) and x.shape == answers.shape]
    return answers ^ reduce(np.logical_or, map(gaps_in, columns), np.False_)
