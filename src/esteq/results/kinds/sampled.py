"""Which of the user's rows an estimate was made from."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.choose import NAMED
from esteq.cov.columns import Column
from esteq.data.lazy import if_at_hand
from esteq.data.rows import Rows, pandas_index
from esteq.errors import InputError, unknown
from esteq.results.calls import dumps
from esteq.results.migrations import loads

Inputs = tuple[tuple[Any, Any], ...]  # each of the user's data objects, and a snapshot of it


@dataclass(frozen=True, eq=False)
class Sampled:
    """The rows of the data as given, and those of them that an `Influence` has."""

    given: Rows
    kept: Array | None = None  # their positions, unless they are all
    lookup: Callable[[str], Any] | None = None  # a column's values by name, for the rows given or kept
    resolver: Callable[[Covariance], Covariance] | None = None
    has_labels: bool = True  # False where another library has lost the index, and perhaps some rows
    inputs: Inputs = ()

    @classmethod
    def of_sample(cls, sample: Any) -> Sampled:
        """That of a built-in model's `Sample`."""
        lookup = None if sample.source is None else sample.source.frame.labels
        return cls(sample.given, sample.kept, lookup, sample.resolve)

    @property
    def size(self) -> int:
        return self.given.n if self.kept is None else len(self.kept)

    def resolve(self, covariance: Covariance) -> Covariance:
        """A covariance whose columns, which may be names or as long as the data given, line up with the rows."""
        if self.resolver is not None:
            return self.resolver(covariance)
        columns = covariance.columns
        if self.kept is None or all(isinstance(x, str) or len(x) == self.size for x in columns.values()):
            return covariance
        for role, values in columns.items():
            self.given.check(values, len(values), role)
        return covariance.with_columns({}, self.kept)

    def plain(self) -> dict[str, Any]:
        """For a pickle, which holds no frame."""
        return {"n": self.given.n, "index": self.given.index, "kept": self.kept, "labels": self.has_labels}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Sampled:
        return cls(Rows(plain["n"], plain["index"]), plain["kept"], has_labels=plain["labels"])


def sampled_of(origin: Any) -> Sampled:
    """That of a fit, or of any other estimate that has its own influence values."""
    if (own := getattr(origin, "_sampled", None)) is not None:
        return replace(own, inputs=own.inputs or origin._inputs)
    rows = origin._influence.data.rows
    if origin._foreign is not None:
        return _of_foreign(origin._foreign, rows)
    sample = getattr(origin, "_sample", None)
    if sample is not None and (own := if_at_hand(partial(Sampled.of_sample, sample))):
        return replace(own, inputs=origin._inputs)
    if rows.index is not None and len(rows.index) != rows.n:  # ψ has lags, or a row for each group
        rows = Rows(rows.n)
    return Sampled(rows, lookup=partial(_among_arguments, origin._inputs, rows.n), inputs=origin._inputs)


def _among_arguments(inputs: Inputs, n: int, name: str) -> Any:
    """A column of one of the frames that ψ was given."""
    known: list[str] = []
    for _, data in inputs:
        names = (
            data if isinstance(data, Mapping) else getattr(data, "column_names", getattr(data, "columns", ()))
        )
        if name in list(names) and len(data[name]) == n:
            return data[name]
        known += map(str, names)
    if not known:
        raise InputError(
            f"It was fitted to no frame in which to look up {name!r}. Pass the values themselves."
        )
    raise unknown("column", name, known)


def _of_foreign(model: Any, rows: Rows) -> Sampled:
    """Another library's frame is the user's own, so it is relied on only while it has the model's rows."""
    kept = None if model.used is None else np.flatnonzero(model.used)
    n, frame = rows.n if model.used is None else len(model.used), model.frame
    used = slice(None) if kept is None else kept
    is_changed = frame is not None and not _still_holds(model, n, used)
    lookup = _changed if is_changed else model.whole_column
    if model.labels is None:  # it was fitted to arrays, or else it has lost the index
        arrays = ((model.y, model.y), (model.X, model.X)) if kept is None else ()
        return Sampled(Rows(n), kept, lookup, model.resolve, model.library != "pyfixest", arrays)
    if model.index is None or len(model.index) != n or not model.index[used].equals(model.labels):
        return Sampled(
            Rows(rows.n, model.labels), None, _changed if is_changed else model.column, model.resolve
        )
    inputs = () if is_changed or frame is None else ((frame, frame),)
    return Sampled(Rows(n, model.index), kept, lookup, model.resolve, inputs=inputs)


def _still_holds(model: Any, n: int, rows: Any) -> bool:
    if (index := pandas_index(frame := model.frame)) is None or model.labels is None:
        return True
    if len(index) != n or not index[rows].equals(model.labels):
        return False
    named = [(place, name) for place, name in enumerate(model.names[: model.X.shape[1]]) if name in frame]
    return all(np.array_equal(frame[name].to_numpy()[rows], model.X[:, place]) for place, name in named)


def _changed(name: str) -> Any:
    raise InputError(
        f"Its frame has changed since it was fitted, so {name!r} cannot be looked up. Fit it again."
    )


def stored_covariance(covariance: Covariance | None) -> str | bytes | None:
    """A covariance whose columns are lined up already, as a pickle holds it."""
    if covariance is None:
        return None
    for name, named in NAMED.items():
        if type(named) is type(covariance) and vars(named) == vars(covariance):
            return name
    columns = {role: (column.values, column.rows) for role, column in covariance._columns.items()}
    return dumps((covariance, columns))


def loaded_covariance(stored: str | bytes | None) -> Covariance | None:
    if not isinstance(stored, bytes):
        return None if stored is None else NAMED[stored]
    covariance: Covariance
    covariance, columns = loads(stored)
    return covariance._holding({role: Column(values, role, rows) for role, (values, rows) in columns.items()})
