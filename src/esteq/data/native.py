"""Arrays that stand in for the user's columns and frames, and keep their meaning.

ψ is written in NumPy, so a Series must answer `y[:, None]`. But an array forgets three things: labels, types
such as ordered categories, and the library whose methods were meant. A stand-in remembers them. NumPy does
what is positional: arithmetic on operands whose labels agree, its own functions, masks and slices. Every
other operation is put to the user's own kind of object, and goes to NumPy only if that object rejects it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial, partialmethod
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.arrays import NUMERIC, Table, as_data, is_sparse, library, wide_dtype
from esteq.data.gaps import COMPARING_METHODS, GAP_METHODS, NULL_METHODS, Gaps, answered, gaps_in, watching
from esteq.data.labelled import Labelled, columns_first, position, require_same_order
from esteq.data.rows import is_reordering, pandas_index
from esteq.errors import InputError

WITH_METHODS = "pandas", "polars"
ORDERINGS: dict[Any, Callable[..., Any]] = {
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}
COMPARISONS: dict[Any, Callable[..., Any]] = {**ORDERINGS, np.equal: operator.eq, np.not_equal: operator.ne}
_OPERATORS: dict[Any, Callable[..., Any]] = {
    **COMPARISONS,
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.matmul: operator.matmul,
}
# The methods that both an array and a Series have, with other defaults or another treatment of gaps.
_BY_AXIS = "sum", "prod", "mean", "var", "std", "min", "max", "all", "any", "cumsum", "cumprod"
_SHARED_METHODS = (*_BY_AXIS, "argmin", "argmax", "argsort", "clip", "round", "searchsorted")
_INDEXERS = "loc", "iloc", "at", "iat"
# The methods of pandas and polars that change their object without being asked to by a keyword.
_IN_PLACE = "insert", "pop", "update", "scatter", "insert_column", "replace_column", "drop_in_place"
# NumPy hands these to a pandas object's own methods, which skip missing values, with these defaults.
_DELEGATED: dict[Any, dict[str, int]] = {
    **{function: {} for function in (np.sum, np.prod, np.mean, np.min, np.max)},
    **{function: {"ddof": 0} for function in (np.var, np.std)},
}


class LabelsOrPositions(Exception):
    """A Series of `length` with an index of its own met numbers. What they are must hold for the whole of ψ.

    They are positions if some are not in the index. On the data's own rows they may be either.
    """

    def __init__(self, length: int, *, ambiguous: bool) -> None:
        self.length, self.ambiguous = length, ambiguous


class Origin(NamedTuple):
    """What a column or a frame knew that its array does not."""

    library: str
    axes: tuple[Any, ...]  # the labels along each axis, or None where there are none
    name: Any = None
    is_data: bool = False  # it has ψ's rows, and is no table to look values up in
    dtype: Any = None  # a column's own type, if it holds categories, dates, or polars' nulls
    nullable: bool = False  # it holds numbers in one of pandas' nullable types

    @property
    def is_categorical(self) -> bool:
        return "Categorical" in (name := type(self.dtype).__name__) or name == "Enum"

    def with_rows(self, labels: Any) -> Origin:
        return self._replace(axes=(labels, *self.axes[1:]))


def origin_of(value: Any) -> Any:
    """The origin of one argument, or a dict of those; None for an array, which forgets nothing."""
    if type(value) is np.ndarray:
        return None
    if isinstance(value, Mapping):
        return {key: origin_of(item) for key, item in value.items()}
    if isinstance(value, Table):
        value = value.native
    if is_sparse(value):
        return Origin("sparse matrix", ()) if type(value).__name__.endswith("_matrix") else None
    if (source := library(value)) not in WITH_METHODS:
        return None
    index = getattr(value, "index", None) if source == "pandas" else None
    if hasattr(type(value), "columns"):
        return Origin(source, (index, value.columns))
    if not hasattr(value, "dtype"):
        return None
    return Origin(source, (index,), getattr(value, "name", None), False, *_types(value))


def column_origin(table: Table, name: str, frame: Origin | None) -> Origin | None:
    """The origin of one column of a frame."""
    if frame is None:
        return None
    series = table.series(name)
    return Origin(frame.library, frame.axes[:1], name, frame.is_data, *_types(series))


def _takes_na(dtype: Any) -> bool:
    """Whether it is one of pandas' nullable types."""
    return type(getattr(dtype, "na_value", None)).__name__ == "NAType"


def has_nulls(values: Array, origin: Origin | None) -> bool:
    """Whether a column has gaps that, unlike NaN and None, its library hands on through a comparison."""
    if origin is None:
        return False
    if not (origin.nullable or _takes_na(origin.dtype) or (origin.library == "polars" and origin.dtype)):
        return False
    return bool((np.isnan(values) if values.dtype.kind == "f" else gaps_in(values)).any())


def _types(series: Any) -> tuple[Any, bool]:
    """The `dtype` and `nullable` of a column's origin."""
    return _special_dtype(series), _takes_na(series.dtype) and series.dtype.kind in NUMERIC


def _special_dtype(series: Any) -> Any:
    """The type of a pandas or polars column, if it holds categories, dates or nulls."""
    dtype = series.dtype
    if getattr(dtype, "name", None) == "string":
        return dtype if series.isna().any() else None
    if hasattr(dtype, "kind"):
        return dtype if dtype.kind in "mM" or type(dtype).__name__ == "CategoricalDtype" else None
    return dtype if not dtype.is_numeric() or series.has_nulls() else None


def _rebuilt(values: Array, origin: Origin) -> Any:
    """The user's own kind of object, with these values."""
    index, dtype = origin.axes[0], origin.dtype
    if origin.library == "polars":
        import polars as pl

        if values.ndim == 2:
            return pl.DataFrame(values, schema=origin.axes[1] and list(origin.axes[1]), orient="row")
        listed = values.tolist() if values.dtype == object else values
        series = pl.Series(origin.name or "", listed, nan_to_null=dtype is not None)
        return series if dtype is None or dtype.is_numeric() else series.cast(dtype)
    import pandas as pd

    if values.ndim == 2:
        return pd.DataFrame(values, index, origin.axes[1], copy=True)
    series = pd.Series(values, index, name=origin.name, copy=True)
    if getattr(dtype, "tz", None) is not None:  # the array holds universal time
        return pd.to_datetime(series, utc=True).dt.tz_convert(dtype.tz)
    return series if dtype is None else series.astype(dtype)


def own(value: Any, *, nulls: bool = False) -> Any:
    """The user's own kind of object for a stand-in. Anything else stays as it is.

    pandas' nullable numbers come back as NumPy's, with NaN, unless their `nulls` are asked for.
    """
    if isinstance(value, dict):
        return {key: own(item, nulls=nulls) for key, item in value.items()}
    if not isinstance(value, StandIn | MixedFrame):
        return value
    origin, table = value._origin, value._table
    if origin is None:
        return _array(value)
    if table is None:
        column = _rebuilt(_array(value) if value._narrow is None else value._narrow, origin)
        return column.astype("Float64") if nulls and origin.nullable and column.hasnans else column
    columns = {name: own(_column(table, name, origin.with_rows(None)), nulls=nulls) for name in table.columns}
    if origin.library == "polars":
        return table.native_type(columns)
    frame = table.native_type(columns).set_axis(origin.axes[1], axis=1)
    return frame if origin.axes[0] is None else frame.set_axis(origin.axes[0])


def _array(value: Any) -> Any:
    """NumPy's own array for a stand-in, also inside a list."""
    if isinstance(value, StandIn):
        return value.view(np.ndarray)
    return type(value)(map(_array, value)) if type(value) in (list, tuple) else value


def _adopted(result: Any) -> Any:
    """A stand-in for what a method of the user's object returned, if that is a column or a frame."""
    origin = origin_of(result) if library(result) in WITH_METHODS else None
    return result if origin is None else stand_in(as_data(result), origin, writable=True)


def _call_own(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    return _adopted(function(*map(own, args), **own(options)))


def _own_attribute(value: Any, name: str) -> Any:
    if name.startswith("_") or value._origin is None:
        raise AttributeError(f"This array has no attribute or column {name!r}.")
    if (gaps := watching.get()) and (watched := _watched_method(value, name, gaps)):
        return watched
    found = getattr(mine := own(value), name)
    if name in _INDEXERS:
        return _Indexer(value, mine, found)
    return partial(_call_method, value, mine, name, found) if hasattr(found, "__func__") else _adopted(found)


def _watched_method(value: Any, name: str, gaps: Gaps) -> Callable[..., Any] | None:
    """A method that fills, skips or compares gaps, as it is while they are being looked for."""
    is_column = isinstance(value, StandIn)
    gaps.were_asked_for |= name in NULL_METHODS

    def plain(receiver: Any, *args: Any, **options: Any) -> Any:
        return _call_method(value, mine := own(receiver), name, getattr(mine, name), *args, **options)

    def fill_answers(*args: Any, **options: Any) -> Any:
        fill = args[0] if args else options.get("value")
        answers = (
            gaps.filled(_array(value), bool(fill))
            if isinstance(fill, int | float | np.bool_)
            else _array(value)
        )
        return plain(value._derived(answers, value._origin), *args, **options)

    def compare(*args: Any, **options: Any) -> Any:
        return answered(plain(value, *args, **options), [value, *args], is_membership=name == "isin")

    if is_column and name in ("fillna", "fill_null") and value.dtype == bool:
        return fill_answers
    if is_column and name in COMPARING_METHODS:
        return compare
    if name in GAP_METHODS and value._origin.library == "pandas":
        return partial(_call_method, value, mine := own(value), name, partial(gaps.call, name, mine))
    return None


def _call_method(value: Any, mine: Any, name: str, method: Any, /, *args: Any, **options: Any) -> Any:
    """Call a method of `mine`, which is `own(value)`. If that changes in place, so does the stand-in."""
    _require_parameters_in_order((value, *args))
    result = _call_own(method, *args, **options)
    if name in _IN_PLACE or options.get("inplace") or options.get("in_place"):
        value._become(mine)
    return result


class _Indexer:
    """pandas' `.loc` and its like on `mine`, which is `own(value)`. A write reaches the stand-in too."""

    def __init__(self, value: Any, mine: Any, indexer: Any) -> None:
        self._value, self._mine, self._indexer = value, mine, indexer

    def __getitem__(self, key: Any) -> Any:
        return self._indexer[key]

    def __setitem__(self, key: Any, values: Any) -> None:
        self._indexer[_array(key)] = own(values)
        self._value._become(self._mine)


def _labels_conflict(operands: tuple[Any, ...]) -> bool:
    """Whether two operands have the same pandas labels in another order, so that pandas would realign them."""
    earlier: list[Any] = []
    for operand in operands:
        origin = (
            operand._origin
            if isinstance(operand, StandIn | MixedFrame)
            else hasattr(operand, "ndim") and origin_of(operand)
        )
        if origin and origin.library == "pandas":
            axes = [labels for labels in origin.axes if labels is not None]
            if earlier and any(is_reordering(a, b) for a in earlier for b in axes):
                return True
            earlier += axes
    return False


def _require_parameters_in_order(operands: Sequence[Any]) -> None:
    """For a frame, however ψ came by it, that meets parameters with the names of its columns."""
    if len(operands) == 2 and Labelled in map(type, operands):
        frame, parameters = operands[::-1] if type(operands[0]) is Labelled else operands
        require_same_order(parameters.columns, getattr(frame, "columns", ()))


def needs_own_type(ufunc: np.ufunc, values: Any, origin: Origin | None) -> bool:
    """Whether an operation depends on the order of a column's categories, or on its calendar."""
    if origin is None or origin.dtype is None:
        return False
    return ufunc in ORDERINGS if origin.is_categorical else values.dtype.kind in "mM"


def _are_polars_flags(value: Any) -> bool:
    origin = getattr(value, "_origin", None)
    return origin is not None and origin.library == "polars" and value.dtype == bool


def _in_both_precisions(ufunc: np.ufunc, inputs: tuple[Any, ...]) -> tuple[Any, Any]:
    """The result, and the same in single precision if the user's own objects would give that."""
    narrow = [x._narrow if isinstance(x, StandIn) and x._narrow is not None else x for x in inputs]
    result = ufunc(*_array(narrow if ufunc in COMPARISONS else inputs))
    stays_single = all(type(x) in (int, float) or _is_single(x) for x in narrow)
    return result, ufunc(*narrow) if stays_single and np.result_type(result).kind == "f" else None


class StandIn(Labelled):
    """A column, or a frame of numbers. A view that NumPy makes of it has no origin, and is a plain array."""

    _origin: Origin | None = None
    _narrow: Array | None = None  # the values in single precision, in which the user's object compares them

    __pandas_priority__ = 5000  # so that `series * stand_in` is decided here too

    def _derived(self, values: Any, origin: Origin | None, narrow: Any = None) -> Any:
        if type(values) is not np.ndarray or (origin is None and narrow is None):
            return values
        derived = values.view(StandIn)
        derived._origin, derived._narrow = origin, narrow
        if origin is not None and values.ndim == 2 and origin.axes[1] is self._column_labels:
            derived.columns = self.columns
        return derived

    @property
    def _column_labels(self) -> Any:
        return self._origin.axes[-1] if self._origin else None

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        _require_parameters_in_order(inputs)
        result = self._applied(ufunc, method, inputs, options)
        return answered(result, inputs) if ufunc in COMPARISONS else result

    def _applied(self, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        standing = [x for x in inputs if isinstance(x, StandIn)]
        if method != "__call__" or options:
            if "out" in options and _labels_conflict(inputs):
                raise InputError("The operands have their labels in different orders. Align them first.")
            out = options.get("out", ())
            plain = {key: _array(value) for key, value in options.items()}
            result = getattr(ufunc, method)(*_array(inputs), **plain)
            if len(out) == 1 and isinstance(out[0], StandIn):
                out[0]._table = out[0]._narrow = None
            return out[0] if len(out) == 1 else result
        if _labels_conflict(inputs) or any(needs_own_type(ufunc, x, x._origin) for x in standing):
            try:
                result = _call_own(_OPERATORS.get(ufunc, ufunc), *inputs)
                return result == 1 if ufunc in COMPARISONS and result.dtype != bool else result
            except Exception:
                if any(x.dtype == object for x in standing):  # alphabetical order is no substitute
                    raise
        if ufunc is np.add and all(
            map(_are_polars_flags, inputs)
        ):  # polars counts them, and NumPy takes "or"
            inputs = inputs[0].astype(int), inputs[1]
        if any(x._narrow is not None for x in standing):
            result, narrow = _in_both_precisions(ufunc, inputs)
        else:
            result, narrow = ufunc(*map(_array, inputs)), None
        return self._derived(result, self._origin_of(ufunc, inputs, getattr(result, "shape", ())), narrow)

    def _origin_of(self, ufunc: np.ufunc, inputs: tuple[Any, ...], shape: tuple[int, ...]) -> Origin | None:
        if self._origin is None or len(shape) not in (1, 2):
            return None
        if ufunc is np.matmul:
            rows = self._origin.axes[0] if self is inputs[0] and self.ndim == 2 else None
            return Origin(self._origin.library, (rows, None)[: len(shape)], is_data=self._origin.is_data)
        for x in inputs:
            if isinstance(x, StandIn) and x._origin and x.shape == shape:
                return x._origin if x._origin.dtype is None else x._origin._replace(dtype=None)
        return None

    def _reflected(self, ufunc: np.ufunc, other: Any) -> Any:
        """`other * self`, which pandas would go on to compute as if this had no labels."""
        return (
            self.__array_ufunc__(ufunc, "__call__", other, self)
            if library(other) == "pandas"
            else ufunc(other, self)
        )

    @property
    def _may_skip_gaps(self) -> bool:
        is_pandas = self._origin is not None and self._origin.library == "pandas" and self.dtype.kind == "f"
        return is_pandas and bool(watching.get() or np.isnan(_array(self)).any())

    def __array_function__(self, function: Any, types: Any, args: Any, options: Mapping[str, Any]) -> Any:
        if function in _DELEGATED and 0 < len(args) <= 2 and args[0] is self and self._may_skip_gaps:
            defaults = {"axis": args[1] if len(args) == 2 else None} | _DELEGATED[function]
            return self._shared_method(function.__name__, **defaults | dict(options))
        _require_parameters_in_order(args)
        result = function(*_array(args), **{key: _array(value) for key, value in options.items()})
        return answered(result, args[:1], is_membership=True) if function is np.isin else result

    def __iter__(self) -> Iterator[Any]:
        return iter(_array(self))

    def __getitem__(self, key: Any) -> Any:
        origin = self._origin
        if self.columns and (name := column_name(origin, self.columns, key)) is not None:
            return self._named(name)
        index = origin.axes[0] if origin and self.ndim == 1 else None
        if index is not None and (found := self._looked_up(key, index)) is not None:
            return found
        picked = _array(self)[_array(key)]
        same_axes = origin is not None and np.ndim(picked) == self.ndim and not isinstance(key, tuple)
        narrow = None if self._narrow is None else self._narrow[_array(key)]
        return self._derived(picked, origin.with_rows(None) if origin and same_axes else None, narrow)

    def _named(self, name: str | list[str]) -> Any:
        if self._table is not None:
            return _columns(self._table, name, self._origin)
        origin, part = self._origin, _array(self)[:, position(self.columns, name)].view(StandIn)
        if isinstance(name, str):
            part._origin = origin and origin._replace(axes=origin.axes[:1], name=name)
        else:
            part._origin, part.columns = selected(origin, self.columns, name), tuple(name)
        return part

    def _looked_up(self, key: Any, index: Any) -> Any:
        """The values with these labels, where pandas would look them up and not count positions."""
        if key is None or key is ... or isinstance(key, slice | tuple):
            return None
        keys = np.asarray(key)
        if keys.dtype.kind == "b" or keys.ndim > 1 or _counts_rows(index):
            return None
        are_numbers = keys.dtype.kind in "iu"
        if are_numbers and self._origin is not None and self._origin.is_data:
            raise LabelsOrPositions(len(self), ambiguous=True)
        try:
            found = own(self)[keys[()]]
        except KeyError:
            if are_numbers:
                raise LabelsOrPositions(len(self), ambiguous=False) from None
            raise
        return _adopted(found.reset_index(drop=True)) if hasattr(found, "iloc") else found

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.columns and (name := column_name(self._origin, self.columns, key)) is not None:
            if _labels_conflict((self, value)):
                value = own(value).reindex(own(self).index)
            key = slice(None), position(self.columns, name)
        _array(self)[_array(key)] = _array(value)
        self._table = self._narrow = None

    def _become(self, changed: Any) -> None:
        """Take the values of the user's kind of object. If no array can, the error has ψ run on those objects."""
        new, index = _adopted(changed), pandas_index(changed)
        is_alike = isinstance(new, StandIn) and (new.shape, new.dtype) == (self.shape, self.dtype)
        if not (
            is_alike and new.columns == self.columns and (index is None or index.equals(own(self).index))
        ):
            raise InputError(
                "psi changes the labels or the type of a column or frame in place. Use the form that returns a "
                "new one, as in X = X.drop(...) or X = X.assign(...)."
            )
        self[...] = new

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.columns and name != "columns":
            self[name] = value
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in self.columns:
            return self[name]
        if name == "values" and self._is_plain and self._origin.library == "pandas":  # type: ignore[union-attr]
            return _array(self).copy("K")
        return self._to_numpy if name == "to_numpy" and self._is_plain else _own_attribute(self, name)

    @property
    def _is_plain(self) -> bool:
        """Whether the user's own object would hold this very array, and so need not be built to give it."""
        if self._origin is None or self._origin.dtype is not None or self._narrow is not None:
            return False
        columns = [self] if self._table is None else map(self._table.column, self.columns)
        return all(column.dtype == float for column in columns)

    def _to_numpy(self, *args: Any, **options: Any) -> Any:
        return (
            _own_attribute(self, "to_numpy")(*args, **options) if args or options else _array(self).copy("K")
        )

    def _shared_method(self, name: str, /, *args: Any, **options: Any) -> Any:
        if self._origin is not None:
            by_axis = {"axis": args[0]} if name in _BY_AXIS and len(args) == 1 else {}
            try:
                return _own_attribute(self, name)(*args[len(by_axis) :], **by_axis, **options)
            except (TypeError, ValueError, AttributeError):  # it was written for an array
                if self.dtype.kind not in NUMERIC:
                    raise
        return getattr(_array(self), name)(*_array(args), **options)

    def copy(self, order: Any = "C") -> Any:
        copy = _array(self).copy(order).view(StandIn)
        copy._origin, copy.columns, copy._narrow = self._origin, self.columns, self._narrow
        return copy

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        if self._origin is not None and (self.dtype.kind not in NUMERIC or str(dtype) == "category"):
            return self._shared_method("astype", dtype, *args, **options)
        origin = self._origin and self._origin._replace(dtype=None)
        return self._derived(_array(self).astype(dtype, *args, **options), origin)

    def dot(self, other: Any, out: Any = None) -> Any:
        return self @ other if np.ndim(other) in (1, 2) and out is None else np.dot(self, other, out)

    @property
    def T(self) -> Any:
        if self.ndim < 2:
            return self
        origin = self._origin and self._origin._replace(axes=self._origin.axes[::-1])
        return self._derived(_array(self).T, origin, None if self._narrow is None else self._narrow.T)


for _name in _SHARED_METHODS:
    setattr(StandIn, _name, partialmethod(StandIn._shared_method, _name))
for _ufunc in (np.add, np.subtract, np.multiply, np.divide):
    setattr(StandIn, f"__r{_OPERATORS[_ufunc].__name__}__", partialmethod(StandIn._reflected, _ufunc))


@columns_first("column", "matrix", "native", "series")
class MixedFrame(Table):
    """A frame with text or dates in it, which no array can stand for."""

    def __init__(self, table: Table, origin: Origin | None, writable: bool) -> None:
        self.__dict__.update(table.__dict__, _table=table, _origin=origin, _writable=writable)

    def __getitem__(self, key: Any) -> Any:
        if (name := column_name(self._origin, self.columns, key)) is not None:
            return _columns(self._table, name, self._origin)
        if self._origin is None or isinstance(key, tuple):
            return self._table.matrix[key]
        return _adopted(own(self)[_array(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        frame = own(self)
        frame[key] = own(value) if _labels_conflict((self, value)) else _array(value)
        self._become(frame)

    def _become(self, changed: Any) -> None:
        if not self._writable:
            raise ValueError("The frame is read-only.")
        self.__dict__.clear()
        MixedFrame.__init__(self, as_data(changed), origin_of(changed), writable=True)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.columns:
            self[name] = value
        else:
            super().__setattr__(name, value)

    def __contains__(self, key: Any) -> bool:
        return str(key) in self.columns

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name] if name in self.columns else _own_attribute(self, name)


def column_name(origin: Origin | None, columns: tuple[str, ...], key: Any) -> Any:
    """The name, or the list of names, of the columns that `frame[key]` means; None if it means rows."""
    if isinstance(key, list):
        names = [column_name(origin, columns, item) for item in key]
        return names if names and None not in names else None
    if isinstance(key, str):
        return key
    if origin is None or origin.library != "pandas" or isinstance(key, bool) or not np.isscalar(key):
        return None
    labels = origin.axes[1]
    return columns[labels.get_loc(key)] if labels is not None and key in labels else None


def selected(origin: Origin | None, columns: tuple[str, ...], names: list[str]) -> Origin | None:
    """The origin of some of a frame's columns."""
    return origin and origin._replace(
        axes=(origin.axes[0], _picked(origin.axes[1], position(columns, names)))
    )


def _counts_rows(index: Any) -> bool:
    """Whether each label is its own position, as in pandas' default index."""
    return type(index).__name__ == "RangeIndex" and (index.start, index.step) == (0, 1)


def _picked(labels: Any, places: list[int]) -> Any:
    return [labels[place] for place in places] if isinstance(labels, list) else labels.take(places)


def _column(table: Table, name: str, frame: Origin | None) -> Any:
    return stand_in(table.column(name), column_origin(table, name, frame))


def _columns(table: Table, name: str | list[str], frame: Origin | None) -> Any:
    if isinstance(name, str):
        return _column(table, name, frame)
    part = table.select(name)
    return stand_in(part, frame and frame._replace(axes=(frame.axes[0], part.native_labels)))


def _is_single(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind == "f" and dtype.itemsize < 8


def is_matrix_product(shape: tuple[int, ...], other: Any) -> bool:
    """Whether `matrix * other` is valid as a product of matrices, which it is for SciPy's sparse matrices."""
    return np.shape(other)[:1] == shape[1:]


@cache
def _sparse_matrix_type() -> type:
    from scipy import sparse

    class SparseMatrix(sparse.csr_array):
        def __mul__(self, other: Any) -> Any:
            return self @ other if is_matrix_product(self.shape, other) else super().__mul__(other)

    return SparseMatrix


def stand_in(value: Any, origin: Any = None, *, writable: bool = False) -> Any:
    """What a plain call of ψ receives for the result of `as_data`. Numbers are widened to 64 bits."""
    if isinstance(value, dict):
        return {key: stand_in(x, (origin or {}).get(key), writable=writable) for key, x in value.items()}
    if is_sparse(value):
        wide = value.astype(wide_dtype(value.dtype), copy=writable)
        return wide if origin is None else _sparse_matrix_type()(wide)
    if not isinstance(value, np.ndarray | Table):
        return value
    if origin is not None and origin.axes[0] is not None and len(origin.axes[0]) != len(value):
        origin = origin.with_rows(None)  # these are other rows than the user's
    if isinstance(value, Table):
        return _frame_stand_in(value, origin, writable)
    wide = value.astype(float if value.dtype == float else wide_dtype(value.dtype, value), copy=writable)
    if origin is None and not _is_single(value):
        return wide
    column = wide.view(StandIn)
    column._origin, column._narrow = origin, value if _is_single(value) else None
    return column


def _frame_stand_in(table: Table, origin: Origin | None, writable: bool) -> Any:
    if writable:
        table = table.replacing({name: table.column(name).copy() for name in table.columns})
    if table.text_columns:
        return MixedFrame(table, origin, writable)
    frame = (table.matrix.copy() if writable else table.matrix).view(StandIn)
    frame._origin, frame.columns, frame._table = origin, table.columns, table
    if table.is_single_precision:
        frame._narrow = table.matrix.astype(np.float32)
    return frame
