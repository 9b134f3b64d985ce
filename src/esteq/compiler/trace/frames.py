"""What ψ is given in place of its arrays and frames while it is recorded."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partialmethod
from typing import Any

import numpy as np

from esteq._types import Shape
from esteq.compiler.graph.nodes import current, leaf, refuse
from esteq.compiler.graph.traced import Traced, concrete, widened
from esteq.data import native
from esteq.data.arrays import Table, as_data, is_sparse, library
from esteq.data.labelled import is_label, position
from esteq.data.native import Origin
from esteq.data.window import FrameWindow, Window
from esteq.errors import InputError


class TracedColumn(Traced):
    """A column of categories, dates or single-precision numbers, which compares as the user's own does."""

    def __init__(self, values: Any, deps: int, origin: Origin | None, labels: Any) -> None:
        super().__init__(widened(leaf(values, deps, labels)))
        self._values, self._origin, self._unchanged = values, origin, self.node

    def _compare(self, ufunc: np.ufunc, other: Any) -> Traced:
        if self.node is self._unchanged:
            if type(other) is float and self._values.dtype.kind == "f":
                other = float(self._values.dtype.type(other))
            is_number = not hasattr(other, "__len__") or isinstance(other, str)
            if is_number and native.needs_own_type(ufunc, self._values, self._origin):
                whole = self._values
                at_hand = whole.values if isinstance(whole, Window) else whole
                outcome: Any = np.asarray(ufunc(native.stand_in(at_hand, self._origin), other))
                if isinstance(whole, Window):
                    outcome = Window(outcome, whole.shape[0], whole.start)
                return Traced(leaf(outcome, self.node.deps))
        return getattr(Traced, f"__{native.COMPARISONS[ufunc].__name__}__")(self, other)


for _ufunc, _operator in native.COMPARISONS.items():
    setattr(TracedColumn, f"__{_operator.__name__}__", partialmethod(TracedColumn._compare, _ufunc))


class TracedSparseMatrix(Traced):
    """One of SciPy's sparse matrices, whose `*` is the product of matrices."""

    def __mul__(self, other: Any) -> Any:
        return self @ other if native.is_matrix_product(self.shape, other) else super().__mul__(other)


class TracedTable(Traced):
    """A frame. Its matrix is built only if ψ uses it as one."""

    def __init__(self, table: Table | FrameWindow, deps: int, origin: Origin | None = None) -> None:
        self.tape, self.columns = current.get(), table.columns
        self._table, self._deps, self._origin = table, deps, origin
        self._parts: dict[Any, Any] = {}
        self._written = False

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

    def __iter__(self) -> Iterator[Traced]:
        return iter(Traced(self.node))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, Traced) and key.dtype == bool and key.ndim == 1:
            return _MaskedTable(self, key)
        if isinstance(key, Traced) and key.dtype.kind in "UO":  # names that ψ was given as an argument
            key = concrete(key, "the name of a column").tolist()
        name = native.column_name(self._origin, self.columns, key)
        if name is None or self._written:
            return super().__getitem__(key if name is None else name)
        if (known := name if isinstance(name, str) else tuple(name)) not in self._parts:
            self._parts[known] = self._part(name)
        return self._parts[known]

    def _part(self, name: str | list[str]) -> Any:
        table, origin = self._table, self._origin
        if not isinstance(name, str):
            return traced(table.select(name), self._deps, native.selected(origin, self.columns, name))
        origin = native.column_origin(table if isinstance(table, Table) else table._table, name, origin)
        column = traced(table.column(name), self._deps, origin, name)
        column.from_frame = self.from_frame
        return column

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(name := native.column_name(self._origin, self.columns, key), str):
            if name not in self.columns:
                raise refuse("a column is added to a frame")
            key = slice(None), position(self.columns, name)
        super().__setitem__(key, value)

    def copy(self, order: Any = None) -> TracedTable:
        copy = TracedTable(self._table, self._deps, self._origin)
        copy.node, copy._written, copy.from_frame = self.node, self._written, self.from_frame
        return copy

    def assign(self, node: Any = None, /, **columns: Any) -> Any:
        """pandas' copy with other columns; or, given a node, the write that every recorded array has."""
        if node is not None:
            self._written = True
            return super().assign(node)
        copy = self.copy()
        for name, value in columns.items():
            copy[name] = value(copy) if callable(value) else value
        return copy


class _MaskedTable(Traced):
    """The rows of a frame that a mask picks. Its matrix too is built only if ψ uses it as one."""

    def __init__(self, table: TracedTable, mask: Traced) -> None:
        self.tape, self.columns, self.from_frame = table.tape, table.columns, table.from_frame
        self._whole, self._mask = object.__new__(TracedTable), Traced(mask.node)  # ψ may write to either
        vars(self._whole).update(vars(table))

    def __getattr__(self, name: str) -> Any:
        if name != "node":
            return super().__getattr__(name)
        self.node = Traced(self._whole.node)[self._mask].node
        return self.node

    def __getitem__(self, key: Any) -> Any:
        is_unread = is_label(key) and "node" not in vars(self)
        return self._whole[key][self._mask] if is_unread else super().__getitem__(key)


def traced(value: Any, deps: int, origin: Any = None, label: str | None = None) -> Any:
    """What ψ is given in place of an array, a frame or a dict of them."""
    if isinstance(value, dict):
        return {key: traced(item, deps, (origin or {}).get(key), str(key)) for key, item in value.items()}
    result = _traced(value, deps, origin, label)
    if origin is not None and origin.library in native.WITH_METHODS:
        result.from_frame = origin.library
        if isinstance(value, (Table, np.ndarray)):  # not a window on one partition
            result.original = lambda: native.own(native.stand_in(value, origin))
    return result


def _traced(value: Any, deps: int, origin: Origin | None, label: str | None) -> Any:
    if isinstance(value, (Table, FrameWindow)):
        return TracedTable(value, deps, origin)
    if library(value) == "pandas" and hasattr(value, "iloc"):
        return traced(as_data(value), deps, native.origin_of(value), label)
    if not (isinstance(value, (np.ndarray, Window)) or is_sparse(value)) or not value.shape:
        return value
    label = label or (origin.name if origin and isinstance(origin.name, str) else None)
    labels = (label,) if label else None
    typed = origin is not None and origin.dtype is not None
    if typed or (value.dtype.kind == "f" and value.dtype.itemsize < 8 and not is_sparse(value)):
        return TracedColumn(value, deps, origin if typed else None, labels)
    is_matrix = origin is not None and origin.library == "sparse matrix"
    return (TracedSparseMatrix if is_matrix else Traced)(widened(leaf(value, deps, labels)))
