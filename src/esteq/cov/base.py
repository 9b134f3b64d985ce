"""What a covariance is: a rule from an `Influence` to a `Variance`."""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from esteq._types import Array
from esteq.cov.clipping import clip_negative
from esteq.cov.columns import Column, are_names
from esteq.cov.estimability import Units, vanishing
from esteq.cov.self_fitted import HIDDEN
from esteq.cov.variance import Variance
from esteq.data.base import Data
from esteq.data.groups import Groups
from esteq.errors import CovarianceError
from esteq.influence.base import Influence, Need
from esteq.influence.scores import Scores

__all__ = ["Covariance", "Meat", "Sandwich", "Variance"]


class Covariance(ABC):
    """A way to estimate the covariance of any estimate."""

    needs: tuple[Need, ...] = ()  # of the influence, beyond its scores
    model_based = False  # whether a model says what the meat is, so that the scores need not
    # A unit fits itself if its leverage is this near one. A correction for leverage sees further.
    gap = HIDDEN
    _needs_all_rows = ""  # why it needs the rows together and in order, if it does
    _columns: Mapping[str, Column] = {}

    @abstractmethod
    def estimate(self, influence: Influence) -> Variance: ...

    def require(self, influence: Influence) -> None:
        """Refuse an influence that lacks what this covariance needs."""
        self.require_rows(influence.data.require_all_rows)
        for need in self.needs:
            if why := influence.lacks.get(need):
                raise CovarianceError(f"{self!r} needs {need.value}, but {why}")

    def require_rows(self, require_all_rows: Callable[..., None]) -> None:
        """The part of `require` that can be asked of the data before a fit."""
        if self._needs_all_rows:
            instead = "Use HC0 to HC5, Cluster of kind CR0, CR1 or CR1S, or Survey."
            require_all_rows(repr(self), self._needs_all_rows, instead, CovarianceError)

    def units(self, influence: Influence) -> Array | None:
        """Codes of the groups inside which rows of ψ may depend on one another, if there are any."""
        return None

    def require_independent(self, influence: Influence) -> None:
        """Refuse rows of ψ that depend on one another in a way that this covariance does not allow for."""
        influence.require_independent(lambda: self.units(influence))

    @property
    def declares_dependence(self) -> bool:
        """Whether this covariance says that the rows are not a simple random sample."""
        return bool(self._columns)

    @property
    def is_design(self) -> bool:
        """Whether this covariance describes a survey, whose averages are those of its population."""
        return False

    @property
    def takes_rows_for_periods(self) -> bool:
        """Whether it takes the rows, in their order, for consecutive periods."""
        return False

    def variance_of_sum(self, scores: Scores) -> Array:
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
        return self._holding(
            {what: Column(values, what, rows) for what, values in (self.columns | {**columns}).items()}
        )

    def _holding(self, columns: Mapping[str, Column]) -> Self:
        if not (columns or self._columns):
            return self
        other = copy.copy(self)
        other._columns = columns
        return other

    def _hold(self, columns: Mapping[str, Any]) -> None:
        self._columns = {what: Column(values, what) for what, values in columns.items() if values is not None}

    def _named(self, role: str) -> dict[str, Column]:
        """The columns that `several` found for one role, such as "cluster 1" and "cluster 2"."""
        return {what: column for what, column in self._columns.items() if what.split()[0] == role}

    def _role(self, role: str, data: Data) -> list[Column]:
        """The same, once the data are known."""
        columns = list(self._named(role).values())
        given = [column.values for column in columns]
        if len(given) == data.n and are_names(given):  # so few rows that their labels looked like names
            return [Column(given, role)]
        return columns

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Those that make this covariance again. Each is an attribute or a role of the same name."""
        keywords = {}
        for name in inspect.signature(type(self)).parameters:
            if columns := [column.values for column in self._named(name).values()]:
                keywords[name] = columns if len(columns) > 1 else columns[0]
            elif hasattr(self, name):
                keywords[name] = getattr(self, name)
        return [], keywords

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"


class Meat(NamedTuple):
    """The variance of Σψ, and what it was made of."""

    variance: Variance  # whose matrix is the meat
    # Each way in which it groups the rows: the word for a group, the groups, and their totals of ψ.
    groupings: Sequence[tuple[str, Groups, Array]] = ()
    negative: str = ""  # why it may have negative eigenvalues, if it can
    clip: bool = False  # whether those are set to zero


class Sandwich(Covariance):
    """A covariance whose meat is made of the scores alone."""

    _sums_by_label = False  # whether `meat` needs only `Scores.totals`, and not the rows in their order

    @abstractmethod
    def meat(self, scores: Scores) -> Meat: ...

    def _at_hand(self, scores: Scores) -> tuple[Scores, Meat]:
        """The meat, and the scores that it was made from: rows that are elsewhere come as sums by label."""
        if self._sums_by_label:
            given = self.columns
            scores, columns = scores.data.collapse(scores, given)
            if columns is not given:
                return scores, self.with_columns(columns).meat(scores)
        return scores, self.meat(scores)

    def variance_of_sum(self, scores: Scores) -> Array:
        self.require_rows(scores.data.require_all_rows)
        meat = self._at_hand(scores)[1]
        return clip_negative(scores, meat.variance.matrix)[0] if meat.clip else meat.variance.matrix

    def estimate(self, influence: Influence) -> Variance:
        scores, meat = self._at_hand(influence.scores)
        units = tuple(Units(influence, self.gap, *grouping, scores) for grouping in meat.groupings)
        middle, notes = meat.variance.matrix, meat.variance.notes
        if meat.clip:
            directions = [way.self_fitted.right[: influence.k] for way in units if way.self_fitted]
            apart = (influence, np.hstack(directions)) if directions else None
            middle, notes = clip_negative(influence.scores, middle, apart)
        matrix = influence.sandwich(middle)
        negative = vanishing(influence, matrix, meat.negative) if meat.negative else ()
        return replace(meat.variance, matrix=matrix, notes=notes, not_estimable=negative, units=units)


def residual_df(nobs: int, k: int, label: str) -> int:
    if nobs <= k:
        raise CovarianceError(
            f"{label} needs more observations than parameters, but there are {nobs} and {k}. "
            "Use 'HC0', or a smaller model."
        )
    return nobs - k
