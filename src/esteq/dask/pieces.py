"""A column as pieces, one for each partition, which Dask computes when a task needs them."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import dask
import numpy as np

from esteq.data.arrays import from_library, is_sparse, library
from esteq.data.lazy import is_lazy
from esteq.errors import InputError, listing

SHUFFLED = "Dask's merge, set_index, sort_values and shuffle may leave rows in another order each time"
# Dask tells of these steps only through the names of its tasks.
_ON_DISK = "zpartd-"  # a shuffle that delivers rows as they come; the others keep them in a fixed order
_ANY_SORT, _INDEX_SORT = "set_partitions_pre-", "sort_index-"


def is_lazy_array(value: Any) -> bool:
    return is_lazy(value) and hasattr(type(value), "chunks")


def is_lazy_frame(value: Any) -> bool:
    return is_lazy(value) and not is_lazy_array(value) and value.ndim == 2


def is_lazy_number(value: Any) -> bool:
    """Whether this is a statistic of a Dask frame, such as `frame["x"].mean()`."""
    return type(value).__module__.startswith("dask") and type(value).__name__ == "Scalar"


def take(value: Any, rows: Any) -> Any:
    """Some rows of an array or a pandas object, by position."""
    if is_sparse(value):
        return value.tocsr()[rows]
    return value.iloc[rows] if hasattr(type(value), "iloc") else value[rows]


def row_count(value: Any) -> int | None:
    """The number of rows of a value in memory, if it has rows."""
    if isinstance(value, list | tuple | range):
        return len(value)
    shape = getattr(value, "shape", None) or ((len(value),) if library(value) == "pyarrow" else ())
    return shape[0] if shape else None


def join(*values: Any) -> Any:
    """Pieces of one column, end to end. Categories that differ between pieces are sorted."""
    values = tuple(value for value in values if value.shape[0]) or values[:1]
    if len(values) == 1:
        return values[0]
    if hasattr(type(values[0]), "iloc"):
        from dask.dataframe.dispatch import concat

        joined = concat(list(values), uniform=True, ignore_order=True)
        if joined.ndim == 1:
            return _with_categories(joined, values)
        for name in joined.select_dtypes("category"):
            joined[name] = _with_categories(joined[name], [value[name] for value in values])
        return joined
    if is_sparse(values[0]):
        from scipy.sparse import vstack

        return vstack(values, format="csr")
    return (np.ma if any(map(np.ma.isMaskedArray, values)) else np).concatenate(values)


def _with_categories(joined: Any, pieces: Sequence[Any]) -> Any:
    if joined.dtype != "category":
        return joined
    first = pieces[0].cat
    if all(first.categories.equals(piece.cat.categories) for piece in pieces):
        return joined.cat.reorder_categories(first.categories, ordered=first.ordered)
    return joined.cat.reorder_categories(joined.cat.categories.sort_values(), ordered=first.ordered)


class Column:
    """A Dask collection, or values in memory as one piece, and the lengths of its pieces once known."""

    def __init__(self, value: Any, name: str) -> None:
        self.value, self.name = value, name
        self.lengths: list[int] | None = None
        if not is_lazy(value):
            self.value = _sliceable(value)
            self.lengths = [self.value.shape[0]]
        elif not value.ndim:
            raise InputError(f"{name} is one number that Dask has yet to compute. Call .compute() on it.")
        elif type(value).__name__ == "Index":
            self.value = value.to_series()
        elif is_lazy_array(value) and not np.isnan(value.shape[0]):
            self.lengths = list(value.chunks[0])

    @property
    def width(self) -> int:
        if self.value.ndim == 1:
            return 1
        return math.prod(self.value.shape[1:]) if is_lazy_array(self.value) else len(self.value.columns)

    def cut(self, pieces: list[Any], lengths: list[int]) -> list[Any]:
        """Its `pieces`, cut afresh to these lengths."""
        assert self.lengths is not None
        edges = list(accumulate(self.lengths, initial=0))

        def between(start: int, stop: int) -> Any:
            if not is_lazy(self.value):
                return dask.delayed(take(self.value, slice(start, stop)), traverse=False)
            parts = [
                dask.delayed(take)(pieces[i], slice(max(start - edges[i], 0), stop - edges[i]))
                for i in range(bisect_right(edges, start) - 1, bisect_left(edges, stop))
            ]
            return dask.delayed(join)(*parts or [dask.delayed(take)(pieces[0], slice(0, 0))])

        return [between(*span) for span in pairwise(accumulate(lengths, initial=0))]


def _sliceable(value: Any) -> Any:
    if isinstance(value, np.ndarray) or is_sparse(value) or library(value) == "pandas":
        return value
    if isinstance(value, list | tuple) and any(isinstance(item, str) for item in value):
        return np.array(value, object)
    wrapped = from_library(value)
    return np.asarray(value) if wrapped is None else wrapped.to_pandas()


def pieces_of(columns: Sequence[Column]) -> dict[Column, list[Any]]:
    """The pieces of each column, as its own partitions fall, with their rows in one order."""
    for optimised in (True, False):  # the optimiser may give each selection of columns a shuffle of its own
        pieces = _delayed(columns, optimised)
        count = len(shuffles(own[0] for own in pieces.values())) if len(columns) > 1 else 0
        if not count or all(len(shuffles([column.value])) >= count for column in columns):
            return pieces
    raise InputError(
        f"The rows of {listing([column.name for column in columns])} cannot be paired: {SHUFFLED}. Pass "
        "columns of the one frame that results, not arrays, or call .persist() on that frame first."
    )


def _delayed(columns: Sequence[Column], optimised: bool) -> dict[Column, list[Any]]:
    pieces: dict[Column, list[Any]] = {}
    frames: dict[int, list[Column]] = defaultdict(list)
    for column in columns:
        if not is_lazy(value := column.value):
            pieces[column] = [value]
        elif is_lazy_array(value):
            whole = value.rechunk(dict.fromkeys(range(1, value.ndim), -1)) if value.ndim > 1 else value
            pieces[column] = whole.to_delayed().ravel().tolist()
        else:
            frames[value.simplify().npartitions].append(column)  # a filter can skip whole files
    # Tuning merges files by the number of columns read, so that one pass would not line up with the next.
    with dask.config.set({"optimization.tune.active": False}):
        for group in frames.values():
            pieces.update(zip(group, _together([column.value for column in group], optimised), strict=True))
    return pieces


def _together(frames: Sequence[Any], optimised: bool) -> list[list[Any]]:
    """The pieces of each frame, from one graph. Apart, each would repeat the work that they share."""
    if len(frames) == 1:
        return [frames[0].to_delayed(optimised)]
    from dask.dataframe import map_partitions

    options = {"enforce_metadata": False, "align_dataframes": False, "clear_divisions": True}
    bundles = map_partitions(_bundle, *frames, meta=("bundle", object), **options).to_delayed(optimised)
    return [[bundle[place] for bundle in bundles] for place in range(len(frames))]


def _bundle(*pieces: Any) -> tuple[Any, ...]:
    return pieces


def shuffles(collections: Iterable[Any]) -> set[str]:
    """The steps behind these collections that leave the order of a partition's rows open."""
    graphs = (
        collection.__dask_graph__() for collection in collections if dask.is_dask_collection(collection)
    )
    names = {str(key[0] if isinstance(key, tuple) else key) for graph in graphs for key in graph}
    found = {name for name in names if name.startswith(_ON_DISK)}
    # sort_values is done another way when a frame is computed whole, and then tied rows fall in another order.
    if sum(_ANY_SORT in name for name in names) > sum(_INDEX_SORT in name for name in names):
        found.add("sort_values")
    return found
