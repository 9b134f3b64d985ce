"""Tell the missing values that ψ hands to pandas on purpose from those that it compares by accident.

A compared NaN is found by filling the gaps and seeing whether ψ changes. `frame.max(axis=1)` would change too.
So in those trials, each method that is defined for missing values is given back the gaps that it had.
Text and dates have no range to fill from, so there each comparison with a gap is given the other answer.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from esteq._types import Array

GAP_METHODS = frozenset({"fillna", "max", "min", "mean", "median", "sum", "prod", "std", "var", "count"})
NULL_METHODS = frozenset(
    {
        "isna",
        "isnull",
        "notna",
        "notnull",
        "fillna",
        "dropna",
        "is_null",
        "is_not_null",
        "fill_null",
        "drop_nulls",
    }
)
COMPARING_METHODS = frozenset({"isin", "eq", "ne", "lt", "le", "gt", "ge", "between"})


def gaps_in(values: Array) -> Any:
    """Where a column of text or dates has no value. False for any other column."""
    if values.dtype == object:
        return np.asarray(np.frompyfunc(operator.is_, 2, 1)(values, np.array(None)), bool)
    return np.isnat(values) if values.dtype.kind in "mM" else np.False_


def _is_same(first: Array, second: Array) -> bool:
    if first.dtype != second.dtype or not np.array_equal(gaps := gaps_in(first), gaps_in(second)):
        return False
    return np.array_equal(first[~gaps], second[~gaps])


class Gaps:
    """The gaps that each call of such a method met in the first run of ψ, in the order of the calls."""

    def __init__(self) -> None:
        self.were_asked_for = False  # whether ψ called one of the `NULL_METHODS`
        self.are_filled = False  # whether ψ fills the null answers of the flipped column
        self._masks: list[Array] = []
        self._calls, self._runs = 0, 0
        self._compared: list[Array] = []
        self._flipped: Array | None = None

    @contextmanager
    def run(self, *, flipped: Array | None = None) -> Iterator[None]:
        """Encloses one call of ψ. The first must be on the data as they are, with no column `flipped`."""
        self._calls, self._runs, self._flipped = 0, self._runs + 1, flipped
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

    def turned(self, operands: list[Array]) -> Any:
        """The rows in which a comparison of these columns gets the other answer. One with itself gets none."""
        if self._runs == 1:
            self._compared += operands
        if self._flipped is None or sum(_is_same(x, self._flipped) for x in operands) != 1:
            return np.False_
        return gaps_in(self._flipped)

    def was_compared(self, column: Array) -> bool:
        return any(_is_same(x, column) for x in self._compared)

    def _as_at_first(self, mask: Array) -> Array:
        """The mask that this call had in the first run."""
        if self._runs == 1:
            self._masks.append(mask)
        elif self._calls < len(self._masks) and self._masks[self._calls].shape == mask.shape:
            mask = self._masks[self._calls]
        self._calls += 1
        return mask


watching: ContextVar[Gaps | None] = ContextVar("gaps", default=None)


def answered(answers: Any, operands: Sequence[Any], *, is_membership: bool = False) -> Any:
    """The answers of a comparison, which a trial may turn round where text or a date is missing."""
    if (gaps := watching.get()) is None or getattr(answers, "dtype", None) != np.dtype(bool):
        return answers
    asks_for_gaps = any(x is None for x in operands)
    if asks_for_gaps or (gaps.are_filled and not is_membership):
        return answers
    arrays = [x.view(np.ndarray) for x in operands if isinstance(x, np.ndarray) and x.shape == answers.shape]
    turned = gaps.turned([x for x in arrays if gaps_in(x).any()])
    # A gap that is found in a list was asked for.
    return answers | turned if is_membership else answers ^ turned
