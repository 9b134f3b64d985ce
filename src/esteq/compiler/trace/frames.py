"""What ψ is given in place of its arrays and frames while it is recorded."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Shape
from esteq.compiler.graph import current, leaf, refuse
from esteq.compiler.trace.tracer import Traced, widened
from esteq.data.arrays import Table, as_data, is_sparse, library
from esteq.data.labelled import is_label
from esteq.data.window import FrameWindow, Window
from esteq.errors import InputError


class TracedTable(Traced):
    """A frame. Its matrix is built only if ψ uses it as one."""

    def __init__(self, table: Table | FrameWindow, deps: int) -> None:
        self.tape, self.columns = current.get(), table.columns
        self._table, self._deps = table, deps
        self._parts: dict[Any, Any] = {}

    @property
    def ndim(self) -> int:
        return 2

    @property
    def shape(self) -> Shape:
        return self._table.shape

    def __getattr__(self, name: str) -> Any:
        if name != "node":
            return super().__getattr__(name)
        try:
            self.node = leaf(self._table.matrix, self._deps, self.columns)
        except InputError:  # which the plain call raises too, unless ψ needs pandas itself
            raise refuse("it uses a frame with text in it as a whole") from None
        return self.node

    def __getitem__(self, key: Any) -> Any:
        if not is_label(key):
            return super().__getitem__(key)
        name = key if isinstance(key, str) else tuple(key)
        if name not in self._parts:
            part = self._table.column(key) if isinstance(key, str) else self._table.select(key)
            self._parts[name] = traced(part, self._deps, key if isinstance(key, str) else None)
        return self._parts[name]


def traced(value: Any, deps: int, label: str | None = None) -> Any:
    """What ψ is given in place of an array, a frame or a dict of them."""
    if isinstance(value, np.ndarray | Window) or is_sparse(value):
        return (
            Traced(widened(leaf(value, deps, None if label is None else (label,)))) if value.shape else value
        )
    if isinstance(value, dict):
        return {key: traced(item, deps, str(key)) for key, item in value.items()}
    if isinstance(value, Table | FrameWindow):
        return TracedTable(value, deps)
    return (
        traced(as_data(value), deps, label)
        if library(value) == "pandas" and hasattr(value, "iloc")
        else value
    )
