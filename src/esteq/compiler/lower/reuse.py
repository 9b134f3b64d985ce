"""Keep what a block of rows computes from the data alone, for the passes of one search."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from esteq.compiler.passes import Selection

_BUDGET = 2**22  # bytes; more would not stay in the processor's cache


class Reuse:
    """A context in which the data do not change. What it holds goes when it ends."""

    def __init__(self, budget: int = _BUDGET) -> None:
        self._kept: dict[Any, tuple[Selection, list[Any]]] = {}
        self._room = budget

    def __enter__(self) -> None:
        self._token = current.set(self)

    def __exit__(self, *error: object) -> None:
        current.reset(self._token)

    @staticmethod
    def _key(owner: object, rows: Selection) -> Any:
        return (owner, rows.start, rows.stop) if isinstance(rows, slice) else (owner, id(rows))

    def get(self, owner: object, rows: Selection) -> list[Any] | None:
        found = self._kept.get(self._key(owner, rows))
        return found and found[1]

    def offer(self, owner: object, rows: Selection, values: list[Any], size: int) -> None:
        """Keep `values`, which take `size` bytes, if there is room."""
        if size <= self._room:
            self._room -= size
            self._kept[self._key(owner, rows)] = rows, values  # holding the rows keeps their id unique


current: ContextVar[Reuse | None] = ContextVar("reuse", default=None)
