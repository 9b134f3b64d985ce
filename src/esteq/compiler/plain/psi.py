"""The user's function bound to its data, called as plain NumPy."""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from esteq._types import Array, Shape
from esteq.compiler.plain.agreement import agree
from esteq.compiler.plain.arguments import length, mapped
from esteq.compiler.plain.lines import line_of
from esteq.compiler.plain.returns import (
    TWO_SAMPLES,
    Arrangement,
    Blocks,
    arrange,
    as_block,
    blocks_of,
    is_refusal,
    readings,
)
from esteq.data.arrays import Table, as_data
from esteq.data.gaps import Gaps
from esteq.data.labelled import OtherOrder
from esteq.data.native import LabelsOrPositions, Origin, column_origin, has_nulls, origin_of, own, stand_in
from esteq.data.params import Layout
from esteq.data.rows import shared_index
from esteq.errors import EsteqError, InputError, PsiError
from esteq.linalg.matrices import dense

_PARAMETERS, _DATA = ("beta", "theta", "params"), ("y", "x", "data", "df")


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """What `function` calls its first `count` arguments, for messages."""
    function = inspect.unwrap(function) if hasattr(function, "__wrapped__") else function
    if isinstance(function, functools.partial):
        return argument_names(function.func, count + len(function.args))[len(function.args) :]
    code = getattr(function, "__code__", None)
    names = code.co_varnames[hasattr(function, "__self__") : code.co_argcount] if code else ()
    return list(names[:count]) if len(names) >= count else [f"argument {i + 1}" for i in range(count)]


def _wrong_order(names: list[str]) -> PsiError:
    first, *rest = names
    example = "*data, beta" if " " in first else ", ".join([*rest, first])
    return PsiError(
        f"psi takes the parameters first, but esteq passes them last: write it as psi({example})."
    )


def _is_from_pandas(error: Exception) -> bool:
    """Whether it arose beneath pandas' own code, which takes a stand-in for a bare array."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith("pandas.") for module in modules)


class Psi:
    """ψ(*data, β) as a function of the flat parameter vector.

    `equations` is how many ψ should return; with `extra` it may return more.
    """

    stacks_sums = False  # see `StackedPsi`
    filled_nulls: tuple[str, ...] = ()  # the columns of `_with_nulls`, if ψ is finite in spite of them
    hidden = 0  # the parameters and equations of those sums, which come last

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
        *self.arguments, last = argument_names(function, len(data) + 1)
        if data and self.arguments[0] in _PARAMETERS and last.lower() in _DATA:  # it might run, and be wrong
            raise _wrong_order([*self.arguments, last])
        self.index = shared_index(dict(self.named(data), **getattr(function, "aligned", {})))
        self.origins = [*map(origin_of, data)]
        self.data = tuple(map(as_data, data))
        self._writes = self._wants_own = self._wants_nulls = self._ran = False
        self._by_position: tuple[int, ...] = ()  # the lengths of the Series that ψ indexes as arrays
        self.repeats: int | None = None  # the length of freq, whose rows need not outnumber the equations
        self.row_axes: tuple[int | None, ...] | None = None  # of the blocks, where their shapes do not tell
        self.raised: list[Exception] = []  # the last error that ψ raised at a point that a solver tried
        self._plain: list[Any] | None = None
        lengths = [size for size in map(length, self.data) if size is not None]
        self.n_data: int | None = max(lengths, default=None)
        if self.n_data == 0:
            raise InputError("The data have no rows.")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_plain": None, "raised": []}

    def _twin(self) -> Psi:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _plain=None)
        return twin

    def named(self, data: Sequence[Any] | None = None) -> Iterator[tuple[str, Any]]:
        """Each argument, or each item of one that is a dict, under the name that ψ knows it by."""
        for name, value in zip(self.arguments, self.data if data is None else data, strict=True):
            if type(value) is not np.ndarray and isinstance(value, Mapping):
                yield from ((f"{name}[{key!r}]", item) for key, item in value.items())
            else:
                yield name, value

    def columns(self, *, read: bool = False) -> Iterator[tuple[str, Array]]:
        """Each array or frame column that has the data's rows, under the name that ψ knows it by.

        With `read`, a frame's columns that nothing has asked for yet are left out.
        """
        for name, value in self.named():
            if length(value) != self.n_data:
                continue
            if isinstance(value, Table):
                columns = value.columns_read if read else value.columns
                yield from ((f"{name}[{column!r}]", value.column(column)) for column in columns)
            elif isinstance(value, np.ndarray):
                yield name, value

    def with_function(self, function: Callable[..., Any], equations: int) -> Psi:
        twin = self._twin()
        twin.function, twin.equations = function, equations
        twin.row_axes = self.row_axes if equations == self.equations else None
        return twin

    def with_data(self, data: Sequence[Any]) -> Psi:
        twin = self._twin()
        twin.data = tuple(data)
        twin.n_data = max(filter(None, map(length, data)), default=None)
        return twin

    def on_rows(self, rows: Array | slice) -> Psi:
        def take(value: Any) -> Any:
            if length(value) != self.n_data:
                return value
            return value.take(rows) if isinstance(value, Table) else value[rows]

        def relabel(origin: Origin | None) -> Origin | None:
            if origin is None or not origin.axes or (index := origin.axes[0]) is None:
                return origin
            return origin.with_rows(index[rows]) if len(index) == self.n_data else origin

        twin = self.with_data([mapped(take, value) for value in self.data])
        twin.origins = [mapped(relabel, origin) for origin in self.origins]
        return twin

    def given(self, *, writable: bool = False) -> list[Any]:
        """The data as ψ receives them."""

        def placed(origin: Origin | None) -> Origin | None:
            if origin is None or not origin.axes or (index := origin.axes[0]) is None:
                return origin
            if len(index) in self._by_position:
                return origin.with_rows(None)
            return origin._replace(is_data=len(index) == self.n_data)

        pairs = zip(self.data, [mapped(placed, origin) for origin in self.origins], strict=True)
        standing = [stand_in(value, origin, writable=writable) for value, origin in pairs]
        return [own(x, nulls=self._wants_nulls) for x in standing] if self._wants_own else standing

    def _call(self, beta: Array) -> Any:
        return self.call(self.layout.unpack(beta.copy()))  # ψ may write to its parameters

    def call(self, params: Any) -> Any:
        """What ψ returns, as it is, for parameters in the user's structure."""
        if self._plain is None or self._writes or self._wants_own:
            self._plain = self.given(writable=self._writes)
        with np.errstate(all="ignore"):
            return self.function(*self._plain, params)

    def _returned(self, beta: Array) -> Any:
        """Call ψ. One that writes to its arguments gets copies, and one that no stand-in serves, the real thing."""
        try:
            returned = self._call(beta)
        except LabelsOrPositions as doubt:
            if _is_from_pandas(doubt) and (returned := self._on_own_objects(beta)) is not None:
                self._wants_own = self._ran = True
                return returned
            if doubt.length in self._by_position or (
                doubt.ambiguous and self._on_own_objects(beta) is not None
            ):
                raise InputError(
                    f"At {line_of(doubt)}, a Series with an index of its own is indexed by numbers, which may be "
                    "labels or positions. Write .loc[...] for labels, or .to_numpy()[...] for positions."
                ) from None
            self._by_position, self._plain = (*self._by_position, doubt.length), None
            return self._returned(beta)
        except OtherOrder:
            raise
        except Exception as error:
            if "read-only" in str(error) and not self._writes:
                self._writes = True
                return self._returned(beta)
            self._blame_lengths(error)
            if (returned := self._on_own_objects(beta)) is None:
                raise
            self._wants_own = True
        else:
            returned = returned if self._ran else self._as_its_library_means(beta, returned)
        self._ran = True
        return returned

    def _as_its_library_means(self, beta: Array, returned: Any) -> Any:
        """What ψ returns on the user's own objects, where they know what an array does not.

        pandas' functions, such as get_dummies, see a stand-in without its categories. And where a nullable column
        has no value, nor has what is computed from it, which ψ may go on to test or fill.
        """
        if nullable := tuple(self._with_nulls()):
            with (gaps := Gaps()).run():
                returned = self._call(beta)
            self._wants_nulls = gaps.were_asked_for  # otherwise it is written for NaN, as y != y is
        if not (self._wants_nulls or any(map(_has_categories, self.data, self.origins))):
            return returned
        if (theirs := self._on_own_objects(beta)) is None:
            return returned
        blocks = self._blocks(theirs)
        if self._wants_nulls and all(np.isfinite(dense(block)).all() for _, block in blocks):
            self.filled_nulls = nullable
        self._wants_own = _contradicts(blocks, self._blocks(returned))
        return theirs if self._wants_own else returned

    def _with_nulls(self) -> Iterator[str]:
        """The columns that ψ has read and that have nulls."""
        if not any(self.origins):
            return
        for (name, value), (_, origin) in zip(self.named(), self.named(self.origins), strict=False):
            if isinstance(value, Table):
                # A copy, so that looking at a categorical column is not taken for ψ's doing.
                aside = value._unchanged()
                for column in value.columns_read:
                    if has_nulls(value.column(column), column_origin(aside, column, origin)):
                        yield f"{name}[{column!r}]"
            elif isinstance(value, np.ndarray) and has_nulls(value, origin):
                yield name

    def _on_own_objects(self, beta: Array) -> Any:
        """What ψ returns on real columns and frames, the first time that it is called; None if it fails."""
        if self._ran or self._wants_own or not any(self.origins):
            return None
        twin = self._twin()
        twin._wants_own = True
        try:
            return twin._call(beta)
        except Exception:
            return None

    def _blocks(self, returned: Any) -> Blocks:
        return [(key, as_block(value)) for key, value in blocks_of(returned, self.layout)]

    def blocks(self, beta: Array) -> Blocks:
        return self._blocks(self._returned(beta))

    def _blame_lengths(self, error: Exception) -> None:
        lengths = {name: size for name, value in self.named() if (size := length(value))}
        mentioned = {size for size in lengths.values() if str(size) in str(error)}
        if len(mentioned) > 1 and not isinstance(error, EsteqError):
            shown = ", ".join(f"{name} has {size}" for name, size in lengths.items())
            raise InputError(
                f"The data have unequal lengths: {shown} rows. Pass the same rows of each. {TWO_SAMPLES}"
            ) from error

    def require_data_first(self, beta: Array) -> None:
        """Refuse a ψ that fails as it is, but would run if it were given the parameters first."""
        if not self.n_data or (self.layout.size == 1 and not self.layout.parts[0].path):
            return  # one number broadcasts like a column, so such a ψ may run either way round
        turned = self.with_function(lambda *given: self.function(given[-1], *given[:-1]), self.equations)
        try:
            rows = turned.arranged(beta)[0].n
        except Exception:  # so that is not the cause
            return
        if rows == self.n_data:
            raise _wrong_order(argument_names(self.function, len(self.data) + 1)) from None

    def arrange(self, blocks: Blocks) -> Arrangement:
        found = arrange(*_outline(blocks), self.equations, self.n_data, self.extra, self.repeats)
        return found if self.row_axes is None else replace(found, axes=self.row_axes)

    def find_row_axes(self, beta: Array, arrangement: Arrangement) -> bool:
        """Tell the rows of a square block from its equations, by which axis grows with one more row of data."""
        n = arrangement.n
        try:
            shapes = [block.shape for _, block in self.on_rows(np.arange(n + 1) % n).blocks(beta)]
        except Exception:  # ψ insists on the number of rows
            return False
        if all(shape.count(n + 1) <= 1 for shape in shapes) and any(n + 1 in shape for shape in shapes):
            self.row_axes = tuple(shape.index(n + 1) if n + 1 in shape else None for shape in shapes)
        return self.row_axes is not None

    def arranged(self, beta: Array) -> tuple[Arrangement, Any]:
        """Where ψ's rows are and its (n, q) array, from one call."""
        blocks = self.blocks(beta)
        arrangement = self.arrange(blocks)
        return arrangement, arrangement.matrix([value for _, value in blocks])

    def rows_at(self, beta: Array, equations: int) -> Array:
        """ψ as a dense array of so many equations, however few rows it has."""
        blocks = self.blocks(beta)
        found = (reading for reading in readings(*_outline(blocks), self.n_data) if reading.q == equations)
        return dense(next(found).matrix([value for _, value in blocks])).copy()

    def matrix(self, beta: Array, arrangement: Arrangement) -> Any:
        """The (n, q) array of ψ."""
        returned = self._returned(beta)
        values = (
            [as_block(returned)] if type(returned) is np.ndarray else [x for _, x in self._blocks(returned)]
        )
        if tuple([value.shape for value in values]) != arrangement.shapes:
            if len(values) == 1 and is_refusal(values[0]):
                return np.full((arrangement.n, arrangement.q), np.nan)
            raise PsiError(
                "The shape of psi changes with the parameters. Keep every row, and use np.where to set "
                "those that do not contribute to zero."
            )
        return arrangement.matrix(values)


def _outline(blocks: Blocks) -> tuple[tuple[str, ...], tuple[Shape, ...]]:
    return tuple([key for key, _ in blocks]), tuple([value.shape for _, value in blocks])


def _has_categories(value: Any, origin: Any) -> bool:
    if isinstance(origin, dict):
        return any(map(_has_categories, value.values(), origin.values()))
    if origin is None or origin.library != "pandas":
        return False
    return value.read_categories if isinstance(value, Table) else origin.is_categorical


def _contradicts(theirs: Blocks, ours: Blocks) -> bool:
    """Whether ψ on the user's own objects has the shape that it has on the stand-ins, and other numbers."""
    if [block.shape for _, block in theirs] != [block.shape for _, block in ours]:
        return False
    first, second = (np.concatenate([dense(x).ravel() for _, x in side])[:, None] for side in (theirs, ours))
    return bool(np.isfinite(first).all()) and not agree(first, second)
