"""Columns and frames from any library become read-only NumPy arrays."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral, Number
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from esteq._once import once
from esteq._types import Array
from esteq.data.labelled import Labelled, is_label, position, with_labels
from esteq.data.lazy import refuse_stray
from esteq.errors import InputError, listing

NUMERIC = "biuf"


def library(value: Any) -> str:
    """The top-level package that a value's type comes from."""
    return type(value).__module__.partition(".")[0]


def is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def read_only(array: Array) -> Array:
    """A view that cannot be written to."""
    view = array.view()
    view.flags.writeable = False
    return view


def wide_dtype(dtype: np.dtype[Any], values: Any = None) -> np.dtype[Any]:
    """The type in which arithmetic on such data neither wraps around early nor loses digits."""
    if dtype == np.uint64 and isinstance(values, np.ndarray) and values.max(initial=0) >= 2**63:
        return dtype
    return np.dtype({"f": np.float64, "i": np.int64, "u": np.int64}.get(dtype.kind, dtype))


def from_library(value: Any) -> Any:
    """A narwhals frame or series, or None where `value` is neither."""
    if isinstance(value, np.ndarray | Table | list | tuple | dict | str | Number | None):
        return None
    refuse_stray(value)
    import narwhals as nw

    if library(value) == "pyarrow":
        import pyarrow as pa

        if isinstance(value, pa.Array):
            value = pa.chunked_array([value])
        elif isinstance(value, pa.RecordBatch | pa.Table):
            _require_distinct(value.column_names)
            value = pa.table(value)
    elif library(value) == "pandas":
        import pandas as pd

        if isinstance(value, pd.Index | pd.api.extensions.ExtensionArray):
            value = pd.Series(value.to_flat_index() if isinstance(value, pd.MultiIndex) else value)
        elif isinstance(value, pd.DataFrame):
            _require_distinct(names := [str(name) for name in value.columns])
            value = value if names == list(value.columns) else value.set_axis(names, axis=1)
    wrapped = nw.from_native(value, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise InputError("A lazy frame holds no values yet. Call .collect() on it first.")
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def _require_distinct(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise InputError(f"The frame has more than one column named {listing(repeated)}. Rename them.")


def _from_series(series: Any) -> Array:
    if _holds_plain_numbers(native := series.to_native()):
        return native.to_numpy()
    if getattr(
        getattr(native, "dtype", None), "tz", None
    ):  # narwhals 2.0 gives some of pandas' zones as objects
        return native.dt.tz_convert(None).to_numpy()
    values = series.to_numpy()
    if series.null_count():  # pyarrow leaves any value at all in the gaps of a dictionary column
        values = _with_gaps(values, series.is_null().to_numpy())
    return _numbers_from_objects(values)


def _holds_plain_numbers(value: Any) -> bool:
    """Whether this is a Series of numbers just as NumPy stores them, which narwhals need not look at."""
    if type(value).__name__ != "Series":
        return False
    if library(value) == "polars":
        return type(value.dtype).__name__ in ("Float64", "Int64") and not value.has_nulls()
    return library(value) == "pandas" and isinstance(value.dtype, np.dtype) and value.dtype.kind in NUMERIC


def _with_gaps(values: Array, missing: Array) -> Array:
    """A copy with NaN, NaT or None in the places that are `missing`."""
    kind = values.dtype.kind
    filled = values.astype(float if kind in NUMERIC else values.dtype if kind in "mM" else object)
    filled[missing] = None
    return filled


def _numbers_from_objects(values: Array) -> Array:
    """Objects that are all numbers or missing become numbers; any others stay as they are."""
    if values.dtype != object or (values.size and isinstance(values.flat[0], str)):
        return values
    kinds = set(map(type, values.flat))
    gaps = {kind for kind in kinds if kind.__name__ in ("NoneType", "NAType")}
    if not all(issubclass(kind, Number | np.bool_) for kind in kinds - gaps):
        return values
    if gaps and any(isinstance(value, Integral) and abs(int(value)) > 2**53 for value in values.flat):
        return values  # long identifiers, which would run together as floats
    numbers = np.array([np.nan if type(value) in gaps else value for value in values.flat])
    return (numbers.astype(float) if numbers.dtype == object else numbers).reshape(values.shape)


class _Frame:
    """The user's frame. Asking it for anything is slow, so each column and each matrix is read once."""

    def __init__(self, native: Any, labels: Sequence[Any]) -> None:
        self.columns = tuple(map(str, labels))  # pandas' labels need not be text
        _require_distinct(self.columns)
        self.is_pandas = hasattr(type(native), "iloc")
        self.native = native.copy(deep=False) if self.is_pandas else native  # the user may add a column later
        self._own_names = dict(zip(self.columns, labels, strict=True))
        self._series: dict[str, Any] = {}
        self._arrays: dict[str | tuple[str, ...], Array] = {}
        self._labels: dict[tuple[str, ...], Any] = {}

    def series(self, name: str) -> Any:
        if name not in self._series:
            self._series[name] = self.native[self._own_names[name]]
        return self._series[name]

    @once
    def _dtypes(self) -> dict[str, Any]:
        if self.is_pandas:
            return dict(zip(self.columns, self.native.dtypes.tolist(), strict=True))
        return dict(from_library(self.native).schema)

    def column(self, name: str) -> Array:
        if name not in self._arrays:
            series = self.series(name)
            values = series.to_numpy() if _holds_plain_numbers(series) else _from_series(from_library(series))
            self._arrays[name] = read_only(values)
        return self._arrays[name]

    def holds_numbers(self, name: str) -> bool:
        """The common types tell, which saves converting a column that may never be used."""
        dtype = self._dtypes[name]
        if isinstance(dtype, np.dtype) and dtype.kind in NUMERIC:
            return True
        return type(dtype).__name__ not in ("StringDtype", "String") and _are_numbers(self.column(name))

    def matrix(self, names: tuple[str, ...]) -> Array:
        if names not in self._arrays:
            is_whole = self.is_pandas and names == self.columns
            if is_whole and all(dtype == np.float64 for dtype in self._dtypes.values()):
                self._arrays[names] = read_only(self.native.to_numpy())  # as a rule, without a copy
            else:
                self._arrays[names] = _side_by_side([self.column(name) for name in names])
        return self._arrays[names]

    def labels(self, names: tuple[str, ...]) -> Any:
        if names not in self._labels:
            places = position(self.columns, list(names))
            self._labels[names] = self.native.columns.take(places) if self.is_pandas else list(names)
        return self._labels[names]

    def part(self, rows: Array | slice | None, names: tuple[str, ...]) -> Any:
        """Some rows and columns, as a frame of the user's kind."""
        if rows is None and names == self.columns:
            return self.native
        rows = slice(None) if rows is None else rows
        if self.is_pandas:
            return self.native.iloc[rows, position(self.columns, list(names))]
        return from_library(self.native)[:, list(names)][rows].to_native()


def _are_numbers(column: Array) -> bool:
    return column.dtype.kind in NUMERIC and column.ndim == 1


def _side_by_side(columns: list[Array]) -> Array:
    return read_only(np.array(columns, dtype=float).T)


class Table(NDArrayOperatorsMixin):
    """Some rows and columns of a frame, converted on demand: a matrix that also answers `table["name"]`."""

    ndim = 2
    read_categories = False  # whether one of pandas' categorical columns has been asked for

    def __init__(
        self,
        frame: _Frame,
        columns: tuple[str, ...],
        rows: Array | slice | None = None,
        replaced: Mapping[str, Array] | None = None,
    ) -> None:
        self._frame, self.columns, self._rows = frame, columns, rows
        self._replaced = {name: values for name, values in (replaced or {}).items() if name in columns}
        self._converted = dict(self._replaced)
        self._selections: dict[tuple[str, ...], Table] = {}
        count = frame.native.shape[0]
        if rows is not None:
            count = len(range(count)[rows] if isinstance(rows, slice) else rows)
        self.shape = count, len(columns)

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            (Table.replacing, (self._unchanged(), self._replaced))
            if self._replaced
            else (as_data, (self.native,))
        )

    def _unchanged(self) -> Table:
        return Table(self._frame, self.columns, self._rows)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def native(self) -> Any:
        """These rows and columns as the user gave them."""
        return self._frame.part(self._rows, self.columns)

    @property
    def native_type(self) -> type:
        return type(self._frame.native)

    @property
    def native_labels(self) -> Any:
        """Those of the columns, in the form that the user's frame has."""
        return self._frame.labels(self.columns)

    def series(self, name: str) -> Any:
        """One column as the user gave it, with all the rows of the frame."""
        position(self.columns, name)
        series = self._frame.series(name)
        self.read_categories |= type(getattr(series, "dtype", None)).__name__ == "CategoricalDtype"
        return series

    def _on_rows(self, values: Array) -> Array:
        return values if self._rows is None else read_only(values[self._rows])

    def column(self, name: str) -> Array:
        if name not in self._converted:
            position(self.columns, name)
            self._converted[name] = self._on_rows(self._frame.column(name))
        return self._converted[name]

    @property
    def columns_read(self) -> list[str]:
        """Those that have been converted one by one, through any part of the frame."""
        return [name for name in self.columns if name in self._frame._arrays]

    def select(self, names: Sequence[str]) -> Table:
        if (key := tuple(names)) not in self._selections:
            position(self.columns, list(key))
            self._selections[key] = Table(self._frame, key, self._rows, self._replaced)
        return self._selections[key]

    def take(self, rows: Array | slice) -> Table:
        replaced = {name: values[rows] for name, values in self._replaced.items()}
        if self._rows is not None:
            rows = np.arange(self._frame.native.shape[0])[self._rows][rows]
        return Table(self._frame, self.columns, rows, replaced)

    def replacing(self, columns: Mapping[str, Array]) -> Table:
        """A copy with other values in some columns."""
        return Table(self._frame, self.columns, self._rows, {**self._replaced, **columns})

    @once
    def is_single_precision(self) -> bool:
        return all(self.column(name).dtype == np.float32 for name in self.columns)

    @once
    def text_columns(self) -> list[str]:
        def holds_numbers(name: str) -> bool:
            return (
                _are_numbers(self._replaced[name])
                if name in self._replaced
                else self._frame.holds_numbers(name)
            )

        return [name for name in self.columns if not holds_numbers(name)]

    @once
    def matrix(self) -> Array:
        if self.text_columns:
            raise InputError(
                f"The frame is used as a matrix, but column {listing(self.text_columns)} does not hold "
                "numbers. Convert it, encode it with a formula, or select the numeric columns."
            )
        if self._replaced:
            return _side_by_side([self.column(name) for name in self.columns])
        return self._on_rows(self._frame.matrix(self.columns))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.matrix, dtype=dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*(x.matrix if isinstance(x, Table) else x for x in inputs), **options)

    def __getitem__(self, key: Any) -> Any:
        if not is_label(key):
            return self.matrix[key]
        if isinstance(key, str):
            return self.column(key).astype(wide_dtype(self.column(key).dtype, self.column(key)), copy=False)
        return with_labels(self.select(key).matrix, key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name] if name in self.columns else getattr(self.matrix, name)


def as_data(value: Any) -> Any:
    """One argument of ψ: an array, a `Table`, a sparse array, a dict of those, or else as it came."""
    if type(value) is np.ndarray and value.dtype.kind in NUMERIC:
        return read_only(value)
    if isinstance(value, Labelled) and value._table is not None:
        return value._table
    if _holds_plain_numbers(value):
        return read_only(value.to_numpy())
    if isinstance(value, np.ndarray):
        if value.dtype.names:
            return {name: as_data(value[name]) for name in value.dtype.names}
        values = np.asarray(value)
        if isinstance(value, np.ma.MaskedArray) and value.mask.any():
            values = _with_gaps(values, np.ma.getmaskarray(value))
        if (values := _numbers_from_objects(values)).dtype.kind == "c":
            raise InputError("The data are complex. Pass the real and imaginary parts as two columns.")
        return read_only(values)
    if isinstance(value, Mapping):
        return {key: as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range) and not hasattr(value, "_fields"):  # ψ reads those by name
        return _from_sequence(value)
    if is_sparse(value):
        return sys.modules["scipy.sparse"].csr_array(value)
    if library(value) == "pandas" and type(value).__name__ == "DataFrame":  # narwhals need not look at it
        return _table(value, value.columns.tolist())
    wrapped = from_library(value)
    if wrapped is None:
        return value
    if len(wrapped.shape) == 1:
        return as_data(_from_series(wrapped))
    return _table(wrapped.to_native(), wrapped.columns)


def _table(native: Any, labels: Sequence[Any]) -> Table:
    frame = _Frame(native, labels)
    return Table(frame, frame.columns)


def _from_sequence(items: Sequence[Any]) -> Any:
    """An array, or a list where the items differ in shape. Frames, such as one for each cluster, stay as they are."""
    if len(items) and hasattr(type(items[0]), "columns") and library(items[0]) != "esteq":
        return items
    try:
        values = np.array(items)
    except ValueError:
        return [as_data(item) for item in items]
    if values.dtype.kind == "U" and not all(isinstance(x, str) for x in np.array(items, object).flat):
        values = np.array(items, object)  # or NaN would become the text "nan"
    elif values.ndim > 1 and any(map(np.ma.is_masked, items)):
        values = np.ma.array(items)
    return as_data(values)


def as_vector(value: Any, what: str) -> Array:
    """One value for each row, of any type, from a column in any form."""
    data = as_data(value)
    if isinstance(data, Table) and data.shape[1] == 1:
        data = data.column(data.columns[0])
    if isinstance(data, np.ndarray) and data.ndim == 2 and data.shape[1] == 1:
        data = data[:, 0]
    if not isinstance(data, np.ndarray) or data.ndim != 1:
        got = f"shape {data.shape}" if hasattr(data, "shape") else repr(value)[:60]
        raise InputError(f"{what} must be one column, with a value for each row; got {got}.")
    return data


def as_numbers(value: Any, what: str) -> Array:
    """One float for each row."""
    values = as_vector(value, what)
    if values.dtype.kind not in NUMERIC:
        raise InputError(f"{what} must hold numbers, not values such as {values[0]!r}. Convert it first.")
    return values.astype(float, copy=False)
