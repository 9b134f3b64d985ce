"""Which of the user's rows an estimate was made from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.choose import NAMED
from esteq.cov.columns import Column
from esteq.data.rows import Rows
from esteq.results.calls import Call


@dataclass(frozen=True, eq=False)
class Sampled:
    """The rows of the data as given, and those of them that an `Influence` has."""

    given: Rows
    kept: Array | None = None  # their positions, unless they are all
    lookup: Callable[[str], Any] | None = None  # a column's values by name, for the rows given or kept
    resolver: Callable[[Covariance], Covariance] | None = None
    has_labels: bool = True  # False where another library has lost the index, and perhaps some rows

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
        return own  # type: ignore[no-any-return]
    rows = origin._influence.data.rows
    if (model := origin._foreign) is not None:
        kept = None if model.used is None else np.flatnonzero(model.used)
        given = rows if kept is None else Rows(len(model.used), getattr(model.frame, "index", None))
        return Sampled(given, kept, model.column, model.resolve, model.labels is not None)
    return (
        Sampled(rows) if (sample := getattr(origin, "_sample", None)) is None else Sampled.of_sample(sample)
    )


def stored_covariance(covariance: Covariance | None) -> str | bytes | None:
    """A covariance whose columns are lined up already, as a pickle holds it."""
    if covariance is None:
        return None
    for name, named in NAMED.items():
        if named == covariance:
            return name
    columns = {role: (column.values, column.rows) for role, column in covariance._columns.items()}
    return Call("with_cov", [covariance, columns], {}).dumps()


def loaded_covariance(stored: str | bytes | None) -> Covariance | None:
    if not isinstance(stored, bytes):
        return None if stored is None else NAMED[stored]
    covariance: Covariance
    covariance, columns = Call.loads(stored, 2).arguments
    return covariance._holding({role: Column(values, role, rows) for role, (values, rows) in columns.items()})
