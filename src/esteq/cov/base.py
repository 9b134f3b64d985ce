"""What a covariance is: a rule from a root to a `Variance`."""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from esteq._types import Array
from esteq.cov.columns import Column, are_names
from esteq.cov.scores import Scores
from esteq.cov.variance import Variance
from esteq.data.lazy import by_partition_refusal
from esteq.errors import CovarianceError
from esteq.solve.root import Root
from esteq.system.system import System

__all__ = ["Covariance", "Sandwich", "Variance"]


class Covariance(ABC):
    """A way to estimate the covariance of any root."""

    model_based = False  # whether a model says what the meat is, so that the scores need not
    _columns: Mapping[str, Column] = {}
    _needs_all_rows = ""  # why it cannot be computed by partition

    @abstractmethod
    def estimate(self, root: Root) -> Variance: ...

    def units(self, root: Root) -> Array | None:
        """Codes of the groups inside which rows of ψ may depend on one another, if there are any."""
        return None

    def require_independent(self, root: Root) -> None:
        """Refuse rows of ψ that depend on one another in a way that this covariance does not allow for."""
        root.system.require_independent(root.params, lambda: self.units(root))

    def meat(self, system: System, beta: Array, *, centred: bool = False) -> Array:
        """The variance of Σψ at any parameters, however many equations there are."""
        raise CovarianceError(
            f"{self!r} needs a fitted model, so it gives no covariance of the moments themselves. Use 'HC0', "
            "'HC1', Cluster of kind CR0, CR1 or CR1S, HAC, DriscollKraay, Conley or Survey."
        )

    @property
    def columns(self) -> dict[str, Any]:
        """The columns that this covariance was given, by role. A string names a column of a frame."""
        return {what: column.values for what, column in self._columns.items()}

    def with_columns(self, columns: Mapping[str, Any], rows: Array | None = None) -> Self:
        """A copy with other values for `columns`, of which the fit has kept the positions `rows`."""
        other = copy.copy(self)
        other._columns = {
            what: Column(values, what, rows) for what, values in (self.columns | {**columns}).items()
        }
        return other

    def require_possible(self, *, partitioned: bool) -> None:
        if partitioned and self._needs_all_rows:
            instead = "Use HC0 to HC5, Cluster of kind CR0, CR1 or CR1S, or Survey."
            raise CovarianceError(by_partition_refusal(repr(self), self._needs_all_rows, instead))

    def _hold(self, columns: Mapping[str, Any]) -> None:
        self._columns = {what: Column(values, what) for what, values in columns.items() if values is not None}

    def _role(self, role: str, system: System) -> list[Column]:
        """The columns that `several` found for one role."""
        columns = [column for what, column in self._columns.items() if what.split()[0] == role]
        given = [column.values for column in columns]
        if len(given) == system.n and are_names(given):  # so few rows that their labels looked like names
            return [Column(given, role)]
        return columns

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Those that make this covariance again. Each is an attribute or a role of the same name."""
        keywords = {}
        for name in inspect.signature(type(self)).parameters:
            if columns := [values for what, values in self.columns.items() if what.split()[0] == name]:
                keywords[name] = columns if len(columns) > 1 else columns[0]
            elif hasattr(self, name):
                keywords[name] = getattr(self, name)
        return [], keywords

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"


class Sandwich(Covariance):
    """A covariance whose meat is made of the scores alone."""

    _sums_by_label = False  # whether `_spread` needs only `Scores.totals`, and not the rows in their order

    @abstractmethod
    def _spread(self, scores: Scores) -> Variance:
        """The variance of Σψ: its `matrix` is the meat."""

    def _spread_anywhere(self, scores: Scores) -> Variance:
        """Where the rows are on Dask's workers, they are first collapsed to their labels."""
        self.require_possible(partitioned=scores.system.partitioned)
        if scores.system.partitioned and self._sums_by_label:
            from esteq.dask.cells import by_cells

            return by_cells(self, scores)
        return self._spread(scores)

    def meat(self, system: System, beta: Array, *, centred: bool = False) -> Array:
        return self._spread_anywhere(Scores.at(system, beta, centred)).matrix

    def estimate(self, root: Root) -> Variance:
        spread = self._spread_anywhere(Scores.of(root))
        return replace(spread, matrix=root.sandwich(spread.matrix))
