"""Tell the missing values that ψ hands to pandas on purpose from those that it compares by accident.

A compared NaN is found by filling the gaps and seeing whether ψ changes. `frame.max(axis=1)` would change too.
So in those trials, each method that is defined for missing values is given back the gaps that it had.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from esteq._types import Array

GAP_METHODS = frozenset({"fillna", "max", "min", "mean", "median", "sum", "prod", "std", "var", "count"})


class Gaps:
    """The gaps that each call of such a method met in the first run of ψ, in the order of the calls."""

    def __init__(self) -> None:
        self._masks: list[Array] = []
        self._calls, self._runs = 0, 0

    @contextmanager
    def run(self) -> Iterator[None]:
        """Encloses one call of ψ. The first must be on the data as they are."""
        self._calls, self._runs = 0, self._runs + 1
        token = watching.set(self)
        try:
            yield
        finally:
            watching.reset(token)

    def call(self, name: str, receiver: Any, /, *args: Any, **options: Any) -> Any:
        """A method of a pandas Series or DataFrame, with the gaps of the first run."""
        fill = args[0] if args else options.get("value")
        # A comparison has no gaps here. In (y > 0).fillna(False), the answers that are False are as ψ wants them.
        is_answer = name == "fillna" and np.asarray(receiver).dtype == bool and isinstance(fill, int)
        if self._runs == 1:
            self._masks.append(np.asarray(receiver == fill if is_answer else receiver.isna()))
        elif self._calls < len(self._masks) and (mask := self._masks[self._calls]).shape == receiver.shape:
            receiver = receiver.mask(mask, bool(fill)) if is_answer else receiver.mask(mask)
        self._calls += 1
        return getattr(receiver, name)(*args, **options)


watching: ContextVar[Gaps | None] = ContextVar("gaps", default=None)
