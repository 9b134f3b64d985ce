"""A model from another library, in plain arrays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.survey import Survey
from esteq.data.arrays import as_vector, library
from esteq.data.edits import is_same_column
from esteq.data.rows import pandas_index
from esteq.errors import InputError, unknown
from esteq.results.frozen import Stored

_WRITE_IT = """Write its estimating function, and pass the estimates as `at`:

    def psi(y, X, beta):
        return X * (y - mean(X @ beta))[:, None]  # one row of scores for each observation

    esteq.sandwich(psi, y, X, at=estimates)

If it maximises a likelihood, psi is esteq.score(loglik), where loglik returns one value for each row."""


def unsupported(what: str) -> InputError:
    return InputError(f"sandwich cannot read {what}. {_WRITE_IT}")


def not_fitted(model: Any) -> InputError:
    return InputError(f"This {type(model).__name__} has not been fitted. Pass what its .fit() returns.")


@dataclass(frozen=True, eq=False)
class ForeignModel(Stored, kind="ForeignModel"):
    """All that is needed to check the model's root and to line further columns up with its rows."""

    library: str
    title: str
    method: str  # "ols", "glm", "iv", or the name of one of `likelihoods.SCORES`
    y: Array
    X: Any
    names: tuple[str, ...]  # the columns of X come first
    params: Array
    se: Array | None  # the library's own
    options: dict[str, Any] = field(default_factory=dict)  # keywords of `method`
    labels: Any = None  # the pandas index of the rows used, if the library kept it
    used: Array | None = None  # which rows of the user's data those are, if some were dropped
    frame: Any = None  # the user's data, in which a column may be named
    index: Any = None  # its pandas index, which a pickle keeps
    named: dict[str, Any] = field(default_factory=dict)  # the columns that have been, for pickles
    dependence: str | None = None  # the library's name for its covariance, if that allows for dependent rows
    nuisance: tuple[str, ...] = ()  # the columns that go with the levels of a formula's categorical terms

    def _plain(self) -> dict[str, Any]:
        return {**vars(self), "frame": None}

    def resolve(self, covariance: Covariance) -> Covariance:
        """The covariance with its columns lined up. Dropped rows stay in them, and so in a survey's design."""
        if isinstance(covariance, Survey) and self.used is not None:
            covariance = covariance.of_rows(len(self.used))
        if not covariance.columns:
            return covariance
        whole = {role: self.whole_column(x) for role, x in covariance.columns.items()}
        if self.used is not None and all(map(self._has_every_row, whole.values())):
            return covariance.with_columns(whole, np.flatnonzero(self.used))
        named = any(isinstance(values, str) for values in covariance.columns.values())
        if named and self.used is not None and self.library == "pyfixest" and isinstance(covariance, Survey):
            raise InputError(
                "pyfixest does not keep the rows that it dropped, but they belong to the survey's design. Give Survey "
                "the columns of the whole frame, as in psu=df['psu'], and not their names."
            )
        return covariance.with_columns({role: self.column(x) for role, x in whole.items()})

    def _has_every_row(self, values: Any) -> bool:
        if self.used is None or not hasattr(values, "__len__") or len(values) != len(self.used):
            return False
        index = pandas_index(values)
        return index is None or self.labels is None or bool(index[self.used].equals(self.labels))

    def whole_column(self, values: Any) -> Any:
        """A column with any dropped rows, from its name or its values."""
        if isinstance(values, str):
            return self._by_name(values)
        if self.labels is None and library(values) == "pandas" and self._is_reordered(values):
            raise InputError(
                f"The column {values.name!r} is in another order than when this model was fitted, and "
                f"{self.library} kept no index to match its rows by. Pass the column's name."
            )
        return values

    def _is_reordered(self, values: Any) -> bool:
        """Whether a pandas column holds the values of its namesake in the model's frame, but in other rows."""
        if values.ndim != 1 or values.name not in getattr(self.frame, "columns", ()):
            return False
        own = self.frame[values.name]
        used = values[self.used] if self.used is not None and len(values) == len(self.used) else values
        if len(used) != len(own) or is_same_column(own, used):
            return False
        needed, held = (column.astype(object).value_counts() for column in (own, values))
        return bool((needed <= held.reindex(needed.index, fill_value=0)).all())

    def column(self, values: Any) -> Any:
        """A column on the rows used, from its name, or from its values on those rows or on all."""
        values = self.whole_column(values)
        if not hasattr(values, "__len__"):
            return values
        indexed = pandas_index(values) is not None
        if self.used is not None and len(values) == len(self.used):
            rows = np.flatnonzero(self.used)
            values = values.iloc[rows] if indexed else _subscriptable(values)[rows]
        return values.reset_index(drop=True) if indexed and self.labels is None else values

    def _by_name(self, name: str) -> Any:
        if name not in self.named:
            if self.frame is None:
                raise InputError(
                    f"This model holds no frame with a column {name!r}. Pass the column's values."
                )
            names = list(self.frame if isinstance(self.frame, Mapping) else self.frame.columns)
            if name not in names:
                raise unknown("column", name, map(str, names))
            self.named[name] = self.frame[name]
        return self.named[name]


def weighting(weights: Any, *, repeats: bool = False) -> dict[str, Array]:
    """The keyword for a library's weights, which it holds as ones if there are none."""
    if weights is None or (np.asarray(weights) == 1).all():
        return {}
    weights = np.asarray(weights, float).ravel()
    return {"freq" if repeats and (weights == np.round(weights)).all() else "weights": weights}


def _subscriptable(column: Any) -> Any:
    """A column that takes an array of positions. A categorical one stays so."""
    return column if library(column) in ("pandas", "polars") else as_vector(column, "the column")
