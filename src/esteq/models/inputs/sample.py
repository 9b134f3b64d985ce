"""The aligned arrays that a model is fitted to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from esteq._types import Array
from esteq.api.problem import Problem, pose
from esteq.cov.base import Covariance
from esteq.data.arrays import as_numbers
from esteq.data.effects import Effects
from esteq.data.labels import encode
from esteq.data.rows import Rows
from esteq.errors import InputError
from esteq.linalg.matrices import dense
from esteq.models.inputs.keyword_columns import clusters_of, column_names
from esteq.models.inputs.over_rows import RowAccess
from esteq.models.inputs.selection import Selection
from esteq.results.calls import Call

if TYPE_CHECKING:
    from esteq.data.formula.absorbed import EffectTerm
    from esteq.models.inputs.source import Source


class Form(NamedTuple):
    """What a model expects of its outcome and its regressors."""

    outcomes: int | None = 1  # the most columns that the outcome may have; None if it needs none
    binary: bool = False  # an outcome with two categories is read as 0 for the first and 1 for the second
    follow_up: bool = False  # the outcome is a time and an event, whose labels are coded likewise
    may_lack_outcome: bool = False  # rows whose outcome is missing are kept, with NaN for it
    intercept: bool = True  # False to code the regressors as if beside an intercept, and leave it out
    grouped: bool = False  # the right of the formula names groups, as `by=` does, and the design is ones
    takes_offset: bool = False


@dataclass(frozen=True, eq=False)
class Design:
    """A design matrix, dense or CSR, and the outcome on the left of its formula, if any."""

    X: Any
    labels: tuple[str, ...] | None = None
    y: Any = None
    outcome: str = "y"
    encoding: Any = None  # how a formula made it
    levels: Any = None  # the categories that the outcome's last column codes as 0, 1 and so on
    nuisance: tuple[str, ...] = ()  # the columns that go with the levels of a categorical term

    @property
    def names(self) -> tuple[str, ...]:
        """A name for each column's coefficient."""
        return self.labels or tuple(f"beta[{place}]" for place in range(self.X.shape[1]))

    @property
    def terms(self) -> dict[str, tuple[str, ...]]:
        """The names of the columns of each term of the formula, if there is one."""
        columns = {} if self.encoding is None else self.encoding.coding.columns
        return {":".join(f.text for f in term) or "Intercept": names for term, names in columns.items()}


@dataclass(frozen=True, eq=False)
class Absorbed:
    """One effect for each combination of the `labels`. It multiplies `slope`, if there is one."""

    labels: tuple[Any, ...]
    effects: Effects
    slope: Array | None = None
    term: EffectTerm | None = None  # how a formula made it


@dataclass(frozen=True, eq=False)
class Learnt:
    """For reading one partition: what a formula has learnt from them all."""

    state: dict[str, Any] = field(default_factory=dict)
    designs: dict[str, Design] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Sample(RowAccess):
    """All that a model is fitted to, on the same rows."""

    designs: dict[str, Design]  # the model's own is "X"
    rows: Rows
    weights: Array | None
    freq: Array | None
    offset: Array | None
    columns: dict[str, Any]
    covariance: Covariance | None  # None stands for "model", which is known only after the fit
    source: Source | None = None  # the frame, if there was a formula
    subset: Selection | None = None  # the rows chosen, if there was none
    declared_nuisance: tuple[Any, ...] = ()  # the user's nuisance=, as names or positions
    withhold: bool = True
    absorbed: dict[str, Absorbed] = field(default_factory=dict)  # by the key of their effects

    @property
    def y(self) -> Array:
        return self.designs["X"].y

    @property
    def X(self) -> Any:
        return self.designs["X"].X

    @property
    def names(self) -> tuple[str, ...]:
        return self.designs["X"].names

    @property
    def outcome(self) -> str:
        return self.designs["X"].outcome

    @property
    def notes(self) -> list[str]:
        """For the display."""
        levels = self.designs["X"].levels
        is_binary = levels is not None and self.y.ndim == 1
        return [f"{self.outcome} is coded 1 for {levels[1]} and 0 for {levels[0]}."] if is_binary else []

    def with_design(self, **changes: Any) -> Self:
        """With other values for some fields of the model's own design."""
        return replace(self, designs={**self.designs, "X": replace(self.designs["X"], **changes)})

    # Where the rows came from.

    @property
    def selection(self) -> Selection:
        return self.source or self.subset or Selection(self.rows)

    @property
    def given(self) -> Rows:
        return self.selection.given

    @property
    def kept(self) -> Array | None:
        return self.selection.kept

    def resolve(self, covariance: Covariance) -> Covariance:
        return self.selection.resolve(covariance)

    def selected(self) -> str | None:
        return self.selection.selected()

    def missing(self) -> str | None:
        return self.selection.missing()

    def left_out(self) -> list[tuple[str, str]]:
        """The display's lines on the rows that are not used."""
        lines = {"Subset": self.selected(), "Missing": self.missing()}
        return [(label, line) for label, line in lines.items() if line]

    def as_read(self, call: Call) -> Call:
        """The call to store, with only those columns of its frame that it uses, as they were when read."""
        if self.source is None:
            return call
        used = set(self.source.columns)
        for cov, cluster, *_ in call.changes:
            used |= column_names(cluster) | column_names(None if isinstance(cov, str) else cov)
        frame = self.source.frame.as_read(used)
        if "X" in call.keywords:
            return call._replace(keywords=call.keywords | {"X": frame})
        return call._replace(arguments=[call.arguments[0], frame, *call.arguments[2:]])

    @property
    def nuisance(self) -> tuple[Any, ...]:
        """The names or positions of the parameters that may be redundant or infinite."""
        return *self.designs["X"].nuisance, *self.declared_nuisance

    def names_with(self, extra: str) -> tuple[str, ...]:
        """The coefficients' names, and then one for a further parameter."""
        while extra in self.names:
            extra += "_"
        return *self.names, extra

    # How much each row counts.

    @cached_property
    def counts(self) -> Array | None:
        """How much each row counts: `weights` times `freq`."""
        if self.weights is None or self.freq is None:
            return self.freq if self.weights is None else self.weights
        return self.weights * self.freq

    @cached_property
    def counted(self) -> Array | None:
        """The positions of the rows that count, or None if all do."""
        return None if self.counts is None or self.counts.all() else np.flatnonzero(self.counts)

    @property
    def mass(self) -> Array:
        """`counts`, with ones in place of None."""
        return np.ones(self.rows.n) if self.counts is None else self.counts

    @property
    def weights_and_freq(self) -> tuple[Array, Array]:
        """Both columns, with ones in place of None."""
        ones = np.ones(self.rows.n)
        return ones if self.weights is None else self.weights, ones if self.freq is None else self.freq

    @property
    def shift(self) -> Array | float:
        """The offset, or zero."""
        return 0.0 if self.offset is None else self.offset

    def total(self, values: Array, *, weighted: bool = True) -> float:
        """The sum over the rows that count, each `freq` times. The others may be NaN."""
        counts = self.counts
        if counts is None:
            return float(values.sum())
        values, by = np.where(counts > 0, values, 0), counts if weighted else self.freq
        return float(values.sum() if by is None else by @ values)

    # Further columns, and checks.

    def labels(self, keyword: str) -> dict[str, Any]:
        """The columns that `by=` or `strata=` gave, each under its heading."""
        start = keyword + " "
        return {role.removeprefix(start): x for role, x in self.columns.items() if role.startswith(start)}

    def cluster_codes(self, covariance: Covariance | None) -> list[Array]:
        """For each dimension of a covariance's clusters, the code of each row."""
        codes = [encode(labels, "cluster") for labels in clusters_of(covariance)]
        return [column if len(column) == self.rows.n else column[self.kept] for column in codes]

    def numbers(self, name: str) -> Array | None:
        """One of `columns` as finite floats, or None if it was not given."""
        if name not in self.columns:
            return None
        values = as_numbers(self.columns[name], name)
        self.require(np.isfinite(values), values, name, "must be finite")
        return values

    def require(self, valid: Array, values: Array, name: str, rule: str, remedy: str = "") -> None:
        """Refuse the first row that counts and is not `valid`, as "'name' must be ..., but it is ..."."""
        if not valid.all() and (bad := ~valid if self.counts is None else ~valid & (self.counts > 0)).any():
            row = int(bad.argmax())
            raise InputError(
                f"{name!r} {rule}, but it is {values[row]:g} in {self.rows.label(row)}. "
                + (remedy or "Correct such rows, or leave them out.")
            )

    def require_finite(self) -> None:
        """Refuse gaps in a matrix that was given as such. For a model that computes with it outside ψ."""
        for key, design in self.designs.items():
            with np.errstate(all="ignore"):  # a sum needs no copy of a matrix that is on disk
                if design.encoding is not None or np.isfinite(design.X.sum()):
                    continue
            for place in np.flatnonzero(~np.isfinite(design.X.sum(axis=0))):
                column = dense(design.X[:, [place]])[:, 0]
                name = design.labels[place] if design.labels else f"{key}[:, {place}]"
                self.require(np.isfinite(column), column, name, "must be finite", USE_A_FORMULA)

    def pose(
        self,
        psi: Callable[..., Any],
        data: Sequence[Any],
        init: Any,
        names: Sequence[str] | None = None,
        **options: Any,
    ) -> Problem:
        """`api.problem.pose` with this sample's weights, its nuisances, and its labels for the rows.

        Without `names`, the equations are an auxiliary model's, and have only the nuisances in `options`.
        """
        if names is not None:
            levels = set(names).intersection(self.designs["X"].nuisance)
            options["nuisance"] = [*levels, *self.declared_nuisance, *options.get("nuisance", ())]
        options = {"weights": self.weights, "freq": self.freq, **options}
        problem = pose(psi, data, init, names=names, **options)
        problem.system.route.psi.index = self.rows.index
        labelled = replace(problem.system.data, rows=self.rows)
        return replace(problem, system=replace(problem.system, data=labelled))


# Takes a sample to the same with the weights that ψ has, and ψ's data.
Arguments = Callable[[Sample], tuple[Sample, tuple[Any, ...]]]

USE_A_FORMULA = "Drop or impute such rows first; a formula drops those with missing values."
