"""Columns and frames from any library become read-only NumPy arrays."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral, Number
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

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
    """Whether this is a pandas Series over a NumPy array of numbers, which narwhals need not look at."""
    dtype = value.dtype if library(value) == "pandas" and type(value).__name__ == "Series" else None
    return isinstance(dtype, np.dtype) and dtype.kind in NUMERIC


def _with_gaps(values: Array, missing: Array) -> Array:
    """A copy with NaN, NaT or None in the places that are `missing`."""
    kind = values.dtype.kind
    filled = values.astype(float if kind in NUMERIC else values.dtype if kind in "mM" else object)
    filled[missing] = None
    return filled


def _numbers_from_objects(values: Array) -> Array:
    """Objects that are all numbers or missing become numbers; any others stay as they are."""
    if values.dtype != object:
        return values
    kinds = set(map(type, values.flat))
    gaps = {kind for kind in kinds if kind.__name__ in ("NoneType", "NAType")}
    if not all(issubclass(kind, Number | np.bool_) for kind in kinds - gaps):
        return values
    if gaps and any(isinstance(value, Integral) and abs(int(value)) > 2**53 for value in values.flat):
        return values  # long identifiers, which would run together as floats
    numbers = np.array([np.nan if type(value) in gaps else value for value in values.flat])
    return (numbers.astype(float) if numbers.dtype == object else numbers).reshape(values.shape)


class Table(NDArrayOperatorsMixin):
    """A frame, converted one column at a time: a matrix that also answers `table["name"]`."""

    ndim = 2
    read_categories = False  # whether one of pandas' categorical columns has been asked for

    def __init__(self, frame: Any, labels: Any = None) -> None:
        self._frame, self._labels = frame, labels  # pandas' labels of the columns, if they are not text
        self._converted: dict[str, Array] = {}
        self._replaced: dict[str, Array] = {}
        self._natives: dict[str, Any] = {}
        self._selections: dict[tuple[str, ...], Table] = {}
        self.columns: tuple[str, ...] = tuple(frame.columns)
        self.shape: tuple[int, int] = frame.shape

    def __reduce__(self) -> tuple[Any, ...]:
        return as_data, (self.native,)

    @property
    def native(self) -> Any:
        """The frame as the user gave it."""
        native = self._frame.to_native()
        return native if self._labels is None else native.set_axis(self._labels, axis=1)

    def series(self, name: str) -> Any:
        """One column as the user gave it."""
        series = self._series(name)
        self.read_categories |= getattr(getattr(series, "dtype", None), "name", None) == "category"
        return series

    def _series(self, name: str) -> Any:
        if name not in self._natives:
            position(self.columns, name)
            self._natives[name] = self._frame.to_native()[name]
        return self._natives[name]

    def __len__(self) -> int:
        return self.shape[0]

    def column(self, name: str) -> Array:
        if name not in self._converted:
            plain = _holds_plain_numbers(series := self._series(name))
            values = series.to_numpy() if plain else _from_series(self._frame.get_column(name))
            self._converted[name] = read_only(values)
        return self._converted[name]

    def select(self, names: Sequence[str]) -> Table:
        if (key := tuple(names)) not in self._selections:
            self._selections[key] = self._selected(names)
        return self._selections[key]

    def _selected(self, names: Sequence[str]) -> Table:
        places = position(self.columns, list(names))
        table = Table(self._frame[:, list(names)], None if self._labels is None else self._labels[places])
        return table._with({name: self._replaced[name] for name in names if name in self._replaced})

    def take(self, rows: Array | slice) -> Table:
        return Table(self._frame[rows], self._labels)._with({k: x[rows] for k, x in self._replaced.items()})

    def replacing(self, columns: Mapping[str, Array]) -> Table:
        """A copy with other values in some columns."""
        table = Table(self._frame, self._labels)
        table._converted, table._natives = self._converted.copy(), self._natives
        return table._with({**self._replaced, **columns})

    def _with(self, replaced: dict[str, Array]) -> Table:
        self._replaced = replaced
        self._converted.update(replaced)
        return self

    @cached_property
    def _block(self) -> Array | None:
        """The values, where pandas can hand them over as one array of numbers."""
        native = self._frame.to_native()
        if self._replaced or library(native) != "pandas":
            return None
        return native.to_numpy() if all(dtype == np.float64 for dtype in set(native.dtypes)) else None

    @property
    def is_single_precision(self) -> bool:
        return self._block is None and all(self.column(name).dtype == np.float32 for name in self.columns)

    @cached_property
    def text_columns(self) -> list[str]:
        if self._block is not None:
            return []
        columns = zip(self.columns, map(self.column, self.columns), strict=True)
        return [name for name, values in columns if values.dtype.kind not in NUMERIC or values.ndim > 1]

    @cached_property
    def matrix(self) -> Array:
        if self.text_columns:
            raise InputError(
                f"The frame is used as a matrix, but column {listing(self.text_columns)} does not hold "
                "numbers. Convert it, encode it with a formula, or select the numeric columns."
            )
        if self._block is not None:
            return read_only(self._block)
        return read_only(np.array([self.column(name) for name in self.columns], dtype=float).T)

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
    if isinstance(value, Labelled) and value.table is not None:
        return value.table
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
    wrapped = from_library(value)
    if wrapped is None:
        return value
    if len(wrapped.shape) == 1:
        return as_data(_from_series(wrapped))
    renamed = library(value) == "pandas" and wrapped.to_native() is not value
    return Table(wrapped, value.columns if renamed else None)


def _from_sequence(items: Sequence[Any]) -> Any:
    """An array, or a list where the items differ in shape."""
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
