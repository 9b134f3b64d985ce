"""Which of the user's rows a model uses."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.survey import Survey
from esteq.data.arrays import NUMERIC, as_vector
from esteq.data.labels import is_categorical
from esteq.data.rows import Rows
from esteq.errors import InputError

if TYPE_CHECKING:
    from esteq.data.formula.frame import Frame


@dataclass(frozen=True, eq=False)
class Selection:
    """The rows as `given`, and the positions of those that are `kept`: the complete ones in any subset."""

    given: Rows
    kept: Array | None = None  # None if all are
    frame: Frame | None = None  # in which to look up a column's name
    incomplete: int = 0  # the number of rows in the subset that were dropped
    gaps: dict[str, int] = field(default_factory=dict)  # the number of missing values in each column with any

    @cached_property
    def rows(self) -> Rows:
        """The rows that are kept, under the labels that they had."""
        if self.kept is None:
            return self.given
        import pandas as pd

        index = self.given.index
        return Rows(len(self.kept), pd.Index(self.kept) if index is None else index[self.kept])

    @property
    def positions(self) -> Array:
        """`kept`, with all the rows in place of None."""
        return np.arange(self.given.n) if self.kept is None else self.kept

    def take(self, column: Any) -> Any:
        """The kept rows of a column that has all those given."""
        return column if self.kept is None else column[self.kept]

    def align(self, value: Any, what: str, *, labels: bool = False) -> Any:
        """A column on the kept rows, from its name, or from a value for each row that is kept or given."""
        if isinstance(value, str) and self.frame is not None:
            return self.take(self.frame.labels(value) if labels else self.frame[value])
        require_values({what: value})
        column = as_column(value, what)
        is_whole = len(column) != self.rows.n
        if is_whole and len(column) != self.given.n:
            kept = "" if self.kept is None else f", or for each of the {self.rows.n} that are used"
            raise InputError(
                f"The length of {what} is {len(column)}. Give a value for each of the {self.given.n} rows{kept}."
            )
        (self.given if is_whole else self.rows).check(value, len(column), what)
        return self.take(column) if is_whole else column

    def where(self, condition: Any, what: str) -> Array:
        """The positions, among the kept rows, where a condition is true. Where it is missing, it is not."""
        if isinstance(condition, str) and self.frame is not None:
            from esteq.data.formula.conditions import truth

            return np.flatnonzero(self.take(truth(condition, self.frame, what).true))
        flags = np.asarray(self.align(condition, what))
        if flags.dtype.kind not in NUMERIC or not (np.isin(flags, (0, 1)) | np.isnan(flags)).all():
            raise InputError(f"{what} must be true or false in each row, as in frame['age'] >= 18.")
        return np.flatnonzero(flags == 1)

    def subset(self, condition: Any) -> Array | None:
        """`where`, for the keyword `subset=`."""
        if condition is not None and not len(condition := self.where(condition, "subset")):
            raise InputError("subset is false in every row, so no data are left.")
        return condition

    def resolve(self, covariance: Covariance) -> Covariance:
        """A covariance whose columns, which may be names or as long as the data given, line up with the rows."""
        if isinstance(covariance, Survey) and self.kept is not None:
            covariance = covariance.of_rows(self.given.n)
        columns = covariance.columns
        if (self.frame is None and self.kept is None) or all(
            not isinstance(value, str) and len(value) == self.rows.n for value in columns.values()
        ):
            return covariance
        return covariance.with_columns({role: self._whole(x, role) for role, x in columns.items()}, self.kept)

    def _whole(self, value: Any, what: str) -> Any:
        """A covariance's column on all the rows given."""
        if self.frame is None:
            require_values({what: value})
            self.given.check(value, len(value), what)
            return value
        if isinstance(value, str):
            import pandas as pd

            return pd.Series(self.frame.labels(value), self.given.index, copy=False)
        self.frame.require_rows(value, what)
        return value

    def selected(self) -> str | None:
        """The size of the subset, in words, if there is one."""
        chosen = self.rows.n + self.incomplete
        return f"{chosen:,} of {self.given.n:,} rows" if chosen < self.given.n else None

    def missing(self) -> str | None:
        """The incomplete rows, in words, if there are any."""
        return dropped_rows(self.rows.n, self.rows.n + self.incomplete, self.gaps) if self.gaps else None


def dropped_rows(kept: int, given: int, gaps: dict[str, int]) -> str:
    counts = ", ".join(f"{name} ({count:,})" for name, count in gaps.items())
    return f"{given - kept:,} of {given:,} rows dropped: {counts}"


def as_column(value: Any, what: str) -> Any:
    """`as_vector`, but a categorical column stays one."""
    if not is_categorical(value):
        return as_vector(value, what)
    from esteq.data.formula.frame import as_categorical

    return as_categorical(value)


def require_values(given: dict[str, Any]) -> None:
    """Refuse a column's name where there is no frame to look it up in."""
    for what, value in given.items():
        if isinstance(value, str):
            raise InputError(
                f"{what} is given as text, {value!r}, which needs the form (formula, frame). "
                "Beside (y, X), pass the values themselves."
            )
