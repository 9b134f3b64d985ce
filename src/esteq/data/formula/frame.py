"""The one place where formulas read a frame, whichever library it comes from."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from esteq._revival import is_reviving
from esteq._types import Array
from esteq.data.arrays import as_data, as_vector, from_library, library
from esteq.data.labels import is_categorical, require_distinct
from esteq.data.rows import Rows, pandas_index
from esteq.errors import InputError, listing, unknown

Column: TypeAlias = Array | pd.Categorical | pd.arrays.DatetimeArray  # the last for times in a zone
_SHARES_MEMORY = pd.__version__.startswith("2.")  # no copy on write, so the user's edits would reach the fit
_EXACT = 2**53  # as floats, longer integers such as identifiers would run together


def categorise(values: Any) -> pd.Categorical:
    """Values as a categorical, with sorted levels unless they have an order already."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return pd.Categorical(values)
    codes, levels = pd.factorize(values, sort=True)
    return pd.Categorical.from_codes(codes, pd.Index(levels), validate=False)


def take(column: Column, rows: Array | None) -> Any:
    return column if rows is None else column[rows]


def plain(column: Column) -> Array:
    """As a NumPy array, in which times are in UTC."""
    return np.asarray(column.tz_convert(None) if isinstance(column, pd.arrays.DatetimeArray) else column)


def missing(column: Column) -> Array:
    """Which rows lack a value."""
    if isinstance(column, pd.Categorical):
        return column.codes < 0
    gaps = pd.isna(column)
    return gaps.any(axis=1) if gaps.ndim == 2 else gaps


def _from_pandas(series: pd.Series) -> tuple[Column, bool]:
    """The values, and whether they are free text."""
    dtype = series.dtype
    if isinstance(dtype, pd.ArrowDtype):
        return _from_arrow(series.array.__arrow_array__())
    if isinstance(dtype, pd.CategoricalDtype | pd.DatetimeTZDtype):
        return series.array, False
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return as_data(series.to_numpy()), False
    if dtype.kind in "biuf" and not series.hasnans:
        return series.to_numpy(), False
    if dtype.kind in "bf" or (dtype.kind in "iu" and not (series.abs() > _EXACT).any()):
        return series.to_numpy(float, na_value=np.nan), False
    text = categorise(series)
    kind = text.categories.inferred_type
    if kind == "integer" and series.hasnans and (abs(text.categories) > _EXACT).any():
        return text, True
    if kind in ("date", "datetime"):
        zones = {str(getattr(time, "tzinfo", None)) for time in text.categories}
        return _from_pandas(pd.to_datetime(series, utc=len(zones) > 1))
    if kind != "string":
        values = as_data(series.to_numpy(object))
        if values.dtype != object:
            return values, False
    return text, True


def _from_arrow(column: Any) -> tuple[Column, bool]:
    series = column.to_pandas(date_as_object=False)
    if str(column.type).endswith("int64") and column.null_count and (series.abs() > _EXACT).any():
        series = pd.Series(column.to_pylist(), dtype=object)
    return _from_pandas(series)


def _from_polars(series: Any) -> tuple[Column, bool]:
    import polars as pl

    if zone := getattr(series.dtype, "time_zone", None):
        return pd.DatetimeIndex(series.to_numpy(), tz="UTC").tz_convert(zone).array, False
    text, ordered = series.dtype == pl.String, series.dtype == pl.Enum
    if text or series.dtype == pl.Categorical:  # whose own order is an accident of the session
        series = series.cast(pl.String)
        series = series.cast(pl.Enum(series.drop_nulls().unique().sort()))
    if series.dtype.is_integer() and series.null_count() and (series.abs() > _EXACT).any():
        return _from_pandas(pd.Series(series.to_list(), dtype=object))
    if series.dtype != pl.Enum:
        return _from_pandas(pd.Series(series.to_numpy(), copy=False))
    codes = series.to_physical().cast(pl.Int32).fill_null(-1).to_numpy()
    return pd.Categorical.from_codes(codes, series.dtype.categories.to_list(), ordered, validate=False), text


def _from_columns(columns: Any) -> pd.DataFrame:
    """A frame from a structured array, or from a dict of columns or of one row's values."""
    if isinstance(columns, Mapping) and all(map(pd.api.types.is_scalar, columns.values())):
        columns = {name: [value] for name, value in columns.items()}
    try:
        frame = pd.DataFrame(columns)
    except ValueError as error:
        raise InputError(f"The columns do not make a frame: {error}.") from error
    for name in frame:
        listed = isinstance(columns[name], list | tuple)
        if listed and frame[name].dtype == float and (frame[name].abs() > _EXACT).any():
            frame[name] = np.array(columns[name], object)
    return frame


def _in_zone(column: Column, name: str, zone: Any) -> Column:
    """Times, or text that spells them, in this zone. A time with no zone is read on that zone's clock."""
    if column.dtype.kind in "biuf":
        raise InputError(f"{name!r} held dates in the fit, but holds numbers here.")
    times = pd.DatetimeIndex(np.asarray(column) if isinstance(column, pd.Categorical) else column)
    if zone is None and times.tz is not None:
        raise InputError(f"{name!r} had no time zone in the fit, but has one here. Remove it first.")
    return (times.tz_localize(zone) if times.tz is None else times.tz_convert(zone)).array


_READERS = {"pandas": _from_pandas, "polars": _from_polars, "pyarrow": _from_arrow}


def as_categorical(value: Any) -> Column:
    """A categorical column from any library, with its categories in their order."""
    series = from_library(value).to_native()
    return _READERS[library(series)](series)[0]


def _parts(name: str) -> list[str]:
    return [part.strip() for part in name.split("^")]


def _combinations(columns: list[Column]) -> pd.Categorical:
    """A level for each combination of labels that occurs, and none where one of them is missing."""
    cells = pd.MultiIndex.from_arrays(columns)
    places = pd.Series(0, cells).groupby(level=list(range(len(columns))), observed=True).ngroup()
    codes = places.fillna(-1).to_numpy(np.intp)
    found, first = np.unique(codes, return_index=True)
    labels = pd.Index(cells[first[found >= 0]].tolist(), tupleize_cols=False)
    return pd.Categorical.from_codes(codes, labels)


class Frame:
    """Named columns, each read when first used: numbers and dates as arrays, the rest as categoricals.

    As in fixest, the name "a^b" stands for the combinations of two columns.
    """

    def __init__(self, data: Any) -> None:
        if isinstance(data, Mapping) or getattr(getattr(data, "dtype", None), "names", None):
            data = _from_columns(data)
        wrapped = from_library(data)
        if wrapped is None or len(wrapped.shape) != 2:
            raise InputError(
                "A formula needs a data frame (pandas, polars or pyarrow) to take its columns from; "
                f"got {type(data).__name__}."
            )
        native = wrapped.to_native() if library(wrapped.to_native()) in _READERS else wrapped.to_pandas()
        # A shallow copy, so that sorting the user's frame in place cannot move these rows.
        self._native = native.copy(deep=False) if library(native) == "pandas" else native[:]
        self.names: tuple[str, ...] = tuple(wrapped.columns)
        self.rows = Rows(len(wrapped), pandas_index(self._native))
        levels = () if self.rows.index is None else self.rows.index.names
        # The named levels of an index can be used as columns, but `.` does not stand for them.
        self._levels = tuple(name for name in levels if isinstance(name, str) and name not in self.names)
        self._read: dict[str, tuple[Column, bool]] = {}
        self._copies: dict[str, pd.Series] = {}
        self._from_pickle = is_reviving()

    def _column(self, name: str) -> tuple[Column, bool]:
        if name not in self._read:
            if name in self.names:
                column = self._native[name]
            elif name in self._levels:
                column = pd.Series(self.rows.index.get_level_values(name), copy=False)
            elif "^" in name:
                self._read[name] = _combinations([self.labels(part) for part in _parts(name)]), False
                return self._read[name]
            elif self._from_pickle:
                raise InputError(
                    f"This fit was loaded from a pickle, which holds only the columns that it used: "
                    f"{listing(self.names)}. Pass the column itself, as in frame[{name!r}]."
                )
            else:
                raise unknown("column", name, [*self.names, *self._levels])
            if _SHARES_MEMORY and isinstance(column, pd.Series):
                column = self._copies[name] = column.copy()
            self._read[name] = _READERS[library(self._native)](column)
        return self._read[name]

    @property
    def used(self) -> frozenset[str]:
        """The names of the columns that have been read so far."""
        return frozenset(self._read)

    def as_read(self, wanted: Collection[str]) -> Any:
        """The `wanted` columns alone, each as it was when first used."""
        wanted = {*wanted, *(part for name in wanted for part in _parts(name))}
        names = [name for name in self.names if name in wanted]
        if library(self._native) != "pandas":
            return self._native.select(names)
        columns = {name: self._copies.get(name, self._native[name]).array for name in names}
        return pd.DataFrame(columns, self._native.index, copy=False)

    def only(self, rows: Array | None) -> Frame:
        """The rows at these positions, or all. What is read from them does not count as `used`."""
        return Frame(self._native if rows is None else from_library(self._native)[rows].to_native())

    def __getitem__(self, name: str) -> Column:
        return self._column(name)[0]

    def is_text(self, name: str) -> bool:
        """Whether a column is a categorical only because it holds text."""
        return self._column(name)[1]

    def like(self, name: str, learnt: dict[str, Any]) -> Column:
        """A column with the categories or time zone that it had at the fit, which are kept in `learnt`.

        Otherwise `grade >= "mid"` or `time.dt.hour` would mean something else on new data.
        """
        column = self[name]
        if "seen" not in learnt:
            learnt["seen"] = True
            if not self.is_text(name) and (isinstance(column, pd.Categorical) or column.dtype.kind == "M"):
                learnt["dtype"] = column.dtype
        dtype = learnt.get("dtype")
        if isinstance(dtype, pd.CategoricalDtype):
            column = categorise(column)
            new = column.remove_unused_categories().categories.difference(dtype.categories, sort=False)
            if len(new) and (dtype.ordered or learnt.get("closed")):
                raise InputError(
                    f"{name!r} has the level {listing(new)}, which has no place among the model's: "
                    f"{listing(dtype.categories)}. Recode those rows, or leave them out."
                )
            categories = dtype.categories.append(new) if len(new) else dtype.categories
            return column.set_categories(categories, ordered=dtype.ordered)
        if dtype is None or dtype == column.dtype:
            return column
        return _in_zone(column, name, getattr(dtype, "tz", None))

    def labels(self, name: str) -> Column:
        """A column of labels, unless it is text with two spellings of one."""
        column: Any = self[name]
        if self.is_text(name):
            require_distinct(column.categories.to_numpy(object).tolist(), f"Column {name!r}")
        return column

    def column(self, value: Any, what: str) -> Column:
        """The column that `value` names, or `value` itself if it lines up with the rows."""
        if isinstance(value, str):
            return self[value]
        if isinstance(value, list) and any(isinstance(item, str | tuple) for item in value):
            value = pd.Series(value, self.rows.index if len(value) == self.rows.n else None, object)
        values = as_categorical(value) if is_categorical(value) else as_vector(value, what)
        self.require_rows(value, what)
        return values

    def require_rows(self, column: Any, what: str) -> None:
        if len(column) != self.rows.n:
            raise InputError(
                f"The length of {what} is {len(column)}, but the frame has {self.rows.n} rows. "
                "Give a column's name, or one value for each row of the frame."
            )
        self.rows.check(column, len(column), what)

    def assign(self, values: Mapping[str, Any]) -> Frame:
        """A frame with other values, one for all rows or one for each, in some columns."""
        twin = object.__new__(Frame)
        twin.__dict__.update(self.__dict__, _read=dict(self._read))
        twin.names = tuple(dict.fromkeys([*self.names, *values]))
        for name, value in values.items():
            if np.ndim(value):
                column = pd.Series(self.column(value, repr(name)), copy=False)
            else:
                column = pd.Series([value]).repeat(self.rows.n)
            twin._read[name] = _from_pandas(column)
        return twin
