"""The user's function bound to its data, called as plain NumPy."""

from __future__ import annotations

import copy
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from esteq._pickling import Portable
from esteq._types import Array
from esteq.engine.returns import Arrangement, Blocks, arrange, as_block, blocks_of
from esteq.errors import EsteqError, InputError, PsiError
from esteq.inputs.arrays import Table, as_data, is_sparse, library, wide_dtype
from esteq.inputs.params import Layout
from esteq.inputs.rows import shared_index
from esteq.inputs.window import FrameWindow, Window

_WITH_ROWS = np.ndarray, Table, Window, FrameWindow
_NOT_THE_USERS = tuple(str(Path(file).parent) for file in (__file__, np.__file__))
_NOT_THE_USERS += tuple(str(Path(__file__).parents[1] / name) for name in ("api", "_keywords.py"))


def is_users(filename: str) -> bool:
    """Whether a line in this file is one that the user would recognise as part of ψ."""
    return not filename.startswith(_NOT_THE_USERS) and "site-packages/scipy" not in filename


def quote_line(filename: str, number: int | None) -> str:
    text = traceback.FrameSummary(filename, number, "").line
    return f"{Path(filename).name}, line {number}" + (f": `{text}`" if text else "")


def line_of(error: BaseException) -> str:
    """The innermost line of the user's code that an error passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    return quote_line(frames[-1].filename, frames[-1].lineno) if frames else "psi"


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """What `function` calls its first `count` arguments, for messages."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return argument_names(function.func, count + len(function.args))[len(function.args) :]
    code = getattr(function, "__code__", None)
    names = code.co_varnames[hasattr(function, "__self__") : code.co_argcount] if code else ()
    return list(names[:count]) if len(names) >= count else [f"argument {i + 1}" for i in range(count)]


def length(value: Any) -> int | None:
    """The number of rows in one argument, if it has rows."""
    if isinstance(value, dict):
        return max(filter(None, map(length, value.values())), default=None)
    has_rows = isinstance(value, _WITH_ROWS) or is_sparse(value)
    return value.shape[0] if has_rows and value.shape else None


def plain(value: Any, *, writable: bool = False) -> Any:
    """One argument as a plain call receives it."""
    if isinstance(value, dict):
        return {key: plain(item, writable=writable) for key, item in value.items()}
    if isinstance(value, Table):
        if writable:
            value = value.replacing({name: value.column(name).copy() for name in value.columns})
            if not value.text_columns:
                value.matrix = value.matrix.copy()
        return value.plain()
    if isinstance(value, np.ndarray) or is_sparse(value):
        return value.astype(wide_dtype(value.dtype), copy=writable)
    return value


def _as_pandas(value: Any) -> Any:
    import pandas as pd

    if isinstance(value, Table):
        return pd.DataFrame({name: value[name] for name in value.columns}, copy=True)
    return pd.Series(plain(value), copy=True)


class Psi:
    """ψ(*data, β) as a function of the flat parameter vector.

    `equations` is how many ψ should return; with `extra` it may return more.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        data: Sequence[Any],
        layout: Layout,
        equations: int | None = None,
        *,
        extra: bool = False,
    ) -> None:
        if not callable(function):
            raise InputError(
                f"The first argument must be a function psi(*data, beta), not {type(function).__name__}."
            )
        self.function, self.layout, self.extra = function, layout, extra
        self.equations = layout.size if equations is None else equations
        self.arguments = argument_names(function, len(data))
        self.index = shared_index({**dict(self._named(data)), **getattr(function, "aligned", {})})
        self.series_names = [_series_name(value) for value in data]
        self.data = tuple(map(as_data, data))
        self._from_pandas = [library(value) == "pandas" for value in data]
        self._writes = self._wants_pandas = self._ran = False
        self.repeats: int | None = None  # the length of freq, whose rows need not outnumber the equations
        self.raised: list[Exception] = []  # the last error that ψ raised at a point that a solver tried
        self._plain: list[Any] | None = None
        lengths = [size for size in map(length, self.data) if size is not None]
        self.n_data: int | None = max(lengths, default=None)
        if self.n_data == 0:
            raise InputError("The data have no rows.")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_plain": None, "raised": [], "function": Portable(self.function)}

    def __copy__(self) -> Psi:
        twin = object.__new__(Psi)
        twin.__dict__.update(self.__dict__, _plain=None)
        return twin

    def _named(self, data: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        for name, value in zip(self.arguments, data, strict=True):
            if isinstance(value, Mapping):
                yield from ((f"{name}[{key!r}]", item) for key, item in value.items())
            else:
                yield name, value

    def columns(self) -> Iterator[tuple[str, Array]]:
        """Each array or frame column that has the data's rows, under the name that ψ knows it by."""
        for name, value in self._named(self.data):
            if length(value) != self.n_data:
                continue
            if isinstance(value, Table):
                yield from ((f"{name}[{column!r}]", value.column(column)) for column in value.columns)
            elif isinstance(value, np.ndarray):
                yield name, value

    def with_function(self, function: Callable[..., Any], equations: int) -> Psi:
        twin = copy.copy(self)
        twin.function, twin.equations = function, equations
        return twin

    def with_data(self, data: Sequence[Any]) -> Psi:
        twin = copy.copy(self)
        twin.data = tuple(data)
        twin.n_data = max(filter(None, map(length, data)), default=None)
        return twin

    def changed(self, change: Callable[[Array], Array]) -> Psi:
        """ψ on data in which `change` has been applied to each of `columns`."""

        def apply(value: Any) -> Any:
            if length(value) != self.n_data:
                return value
            if isinstance(value, dict):
                return {key: apply(item) for key, item in value.items()}
            if isinstance(value, Table):
                return value.replacing({name: change(value.column(name)) for name in value.columns})
            return change(value) if isinstance(value, np.ndarray) else value

        return self.with_data([apply(value) for value in self.data])

    def on_rows(self, rows: Array) -> Psi:
        def take(value: Any) -> Any:
            if length(value) != self.n_data:
                return value
            if isinstance(value, dict):
                return {key: take(item) for key, item in value.items()}
            return value.take(rows) if isinstance(value, Table) else value[rows]

        return self.with_data([take(value) for value in self.data])

    def _call(self, beta: Array) -> Any:
        if self._wants_pandas:
            arguments = [
                _as_pandas(x) if was else plain(x)
                for x, was in zip(self.data, self._from_pandas, strict=True)
            ]
        else:
            if self._plain is None or self._writes:
                self._plain = [plain(value, writable=self._writes) for value in self.data]
            arguments = self._plain
        with np.errstate(all="ignore"):
            return self.function(*arguments, self.layout.unpack(beta.copy()))

    def blocks(self, beta: Array) -> Blocks:
        """Call ψ. One that writes to its arguments gets copies, and one that needs pandas gets pandas."""
        try:
            returned = self._call(beta)
        except (ValueError, IndexError, AttributeError) as error:
            if "read-only" in str(error) and not self._writes:
                self._writes = True
                return self.blocks(beta)
            self._blame_lengths(error)
            if self._wants_pandas or self._ran or not any(self._from_pandas):
                raise
            self._wants_pandas = True
            try:
                returned = self._call(beta)
            except Exception:
                self._wants_pandas = False
                raise error from None
        self._ran = True
        return [(key, as_block(value)) for key, value in blocks_of(returned, self.layout)]

    def _blame_lengths(self, error: Exception) -> None:
        lengths = {name: size for name, value in self._named(self.data) if (size := length(value))}
        mentioned = {size for size in lengths.values() if str(size) in str(error)}
        if len(mentioned) > 1 and not isinstance(error, EsteqError):
            shown = ", ".join(f"{name} has {size}" for name, size in lengths.items())
            raise InputError(
                f"The data have unequal lengths: {shown} rows. Pass the same rows of each."
            ) from error

    def arrange(self, blocks: Blocks) -> Arrangement:
        return arrange(blocks, self.equations, self.n_data, extra=self.extra, repeats=self.repeats)

    def arranged(self, beta: Array) -> tuple[Arrangement, Any]:
        """Where ψ's rows are and its (n, q) array, from one call."""
        blocks = self.blocks(beta)
        arrangement = self.arrange(blocks)
        return arrangement, arrangement.matrix([value for _, value in blocks])

    def matrix(self, beta: Array, arrangement: Arrangement) -> Any:
        """The (n, q) array of ψ."""
        values = [value for _, value in self.blocks(beta)]
        if tuple(value.shape for value in values) != arrangement.shapes:
            raise PsiError(
                "The shape of psi changes with the parameters. Keep every row, and use np.where to set "
                "those that do not contribute to zero."
            )
        return arrangement.matrix(values)


def _series_name(value: Any) -> str | None:
    name = getattr(value, "name", None) if library(value) in ("pandas", "polars") else None
    return name if isinstance(name, str) and name else None
