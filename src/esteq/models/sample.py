"""From a model's arguments, `(y, X)` or `(formula, frame)`, to aligned arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._keywords import P, R
from esteq._types import Array
from esteq.api.keywords import entry_point
from esteq.api.problem import Problem, pose
from esteq.cov.base import Covariance
from esteq.cov.choose import choose
from esteq.errors import InputError, listing
from esteq.inputs.arrays import NUMERIC, Table, as_data, as_numbers, as_vector, is_sparse, read_only
from esteq.inputs.lazy import by_partition_refusal, holds_lazy
from esteq.inputs.matrices import dense
from esteq.inputs.rows import Rows, as_freq, as_weights, shared_index

if TYPE_CHECKING:
    from esteq.models.partitioned.reading import Whole
    from esteq.models.source import Source


@dataclass(frozen=True, eq=False)
class Design:
    """A design matrix, dense or CSR, and the outcome on the left of its formula, if any."""

    X: Any
    labels: tuple[str, ...] | None = None
    y: Any = None
    outcome: str = "y"
    encoding: Any = None  # how a formula made it
    levels: tuple[Any, Any] | None = None  # the categories that the outcome codes as 0 and 1

    @property
    def names(self) -> tuple[str, ...]:
        """A name for each column's coefficient."""
        return self.labels or tuple(f"beta[{place}]" for place in range(self.X.shape[1]))


@dataclass(frozen=True, eq=False)
class Learnt:
    """For reading one partition: what a formula has learnt from them all."""

    state: dict[str, Any] = field(default_factory=dict)
    designs: dict[str, Design] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Sample:
    """All that a model is fitted to, on the same rows."""

    designs: dict[str, Design]  # the model's own is "X"
    rows: Rows
    weights: Array | None
    freq: Array | None
    offset: Array | None
    columns: dict[str, Any]
    covariance: Covariance | None  # None stands for "model", which is known only after the fit
    source: Source | None = None  # the frame, if there was a formula
    notes: list[str] = field(default_factory=list)
    whole: Whole | None = None  # the Dask data, if these are only a few rows drawn from them

    @property
    def y(self) -> Array:
        return self.designs["X"].y

    @property
    def X(self) -> Any:
        return self.designs["X"].X

    @property
    def names(self) -> tuple[str, ...]:
        return self.designs["X"].names

    def names_with(self, extra: str) -> tuple[str, ...]:
        """The coefficients' names, and then one for a further parameter."""
        while extra in self.names:
            extra += "_"
        return *self.names, extra

    @property
    def outcome(self) -> str:
        return self.designs["X"].outcome

    @property
    def counts(self) -> Array | None:
        """How much each row counts: `weights` times `freq`."""
        if self.weights is None or self.freq is None:
            return self.freq if self.weights is None else self.weights
        return self.weights * self.freq

    def total(self, values: Array, *, weighted: bool = True) -> float:
        """The sum over the rows that count, each `freq` times. The others may be NaN."""
        counts = self.counts
        if counts is None:
            return float(values.sum())
        values, by = np.where(counts > 0, values, 0), counts if weighted else self.freq
        return float(values.sum() if by is None else by @ values)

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
            with np.errstate(all="ignore"):
                if design.encoding is not None or np.isfinite(design.X.sum()):
                    continue
            for place in np.flatnonzero(~np.isfinite(design.X.sum(axis=0))):
                column = dense(design.X[:, [place]])[:, 0]
                name = design.labels[place] if design.labels else f"{key}[:, {place}]"
                self.require(np.isfinite(column), column, name, "must be finite", _USE_A_FORMULA)

    def pose(
        self,
        psi: Callable[..., Any],
        data: Sequence[Any],
        init: Any,
        names: Sequence[str] | None = None,
        **options: Any,
    ) -> Problem:
        """`api.problem.pose` with this sample's weights, and its labels for the rows."""
        options = {"weights": self.weights, "freq": self.freq, **options}
        problem = pose(psi, data, init, names=names, **options)
        problem.system.route.psi.index = self.rows.index
        return problem

    def pose_all(
        self,
        psi: Callable[..., Any],
        data: Sequence[Any],
        arguments: Arguments,
        init: Any,
        names: Sequence[str],
        *,
        recount: bool = False,
    ) -> Problem:
        """`pose`, but on the `whole` if there is one, where `arguments` makes each partition's `data`."""
        if self.whole is None:
            return self.pose(psi, data, init, names)
        return self.whole.pose(psi, self.whole.dataset(arguments, recount=recount), init, names)


# Takes a sample to the same with the weights that ψ has, and ψ's data.
Arguments = Callable[[Sample], tuple[Sample, tuple[Any, ...]]]

_USE_A_FORMULA = "Drop or impute such rows first; a formula drops those with missing values."


def model_entry(function: Callable[P, R]) -> Callable[P, R]:
    """An entry point whose `y` and `X` also answer to `formula=`, and to `data=` or `frame=`."""
    checked = entry_point(function)

    @functools.wraps(function)
    def renamed(*args: P.args, **keywords: P.kwargs) -> R:
        for alias, name in ("formula", "y"), ("data", "X"), ("frame", "X"):
            if alias in keywords and name not in keywords:
                keywords[name] = keywords.pop(alias)
        return checked(*args, **keywords)

    return renamed


def read(
    y: Any,
    X: Any,
    *,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: Any = None,
    offset: Any = None,
    columns: Mapping[str, Any] | None = None,
    designs: Mapping[str, Any] | None = None,
    intercept: bool = True,
    outcomes: int | None = 1,
    binary: bool = False,
    takes_offset: bool = False,
    on_disk: bool = False,
    why_not_dask: str | None = None,
    learnt: Learnt | None = None,
) -> Sample:
    """Check and align a model's arguments. With a formula, incomplete rows are dropped from all together.

    Parameters
    ----------
    columns
        Further columns by role, each a name, values or None.
    designs
        Further matrices by role: formulas, or matrices beside `(y, X)`. Those that are None take the
        formula's parts after `|` in turn, and are absent from the sample if there is none.
    intercept
        False to code the regressors as if beside an intercept, and leave it out.
    outcomes
        The most columns that the outcome may have. With more than one, `y` is a matrix. With None,
        the formula needs no outcome.
    binary
        Whether an outcome with two categories is read as 0 for the first and 1 for the second.
    takes_offset
        Whether the model has any use for `offset(...)` in the formula.
    on_disk
        Whether the model can use a memmap of any type as it is, through `matrices.times` and the like.
    why_not_dask
        What stops the model from working by partition. Otherwise, it must heed `Sample.whole`.
    learnt
        Given when the data are one partition of many.
    """
    given = {"weights": weights, "freq": freq, "offset": offset, **(columns or {})}
    given = {role: value for role, value in given.items() if value is not None}
    covariance = None if cluster is None and isinstance(cov, str) and cov == "model" else choose(cov, cluster)
    if holds_lazy(y, X, designs):
        if why_not_dask is not None:
            raise InputError(by_partition_refusal("This model", why_not_dask))
        from esteq.models.partitioned.reading import read_partitions

        options = {
            "intercept": intercept,
            "outcomes": outcomes,
            "binary": binary,
            "takes_offset": takes_offset,
        }
        return read_partitions(y, X, given, designs or {}, covariance, **options)
    source, notes = None, list[str]()
    if isinstance(y, str):
        from esteq.models.source import from_formula

        source, found, given, notes = from_formula(
            {"X": y, **(designs or {})},
            X,
            given,
            covariance,
            intercept=intercept,
            binary=binary,
            learnt=learnt,
        )
        rows, covariance = source.rows, covariance and source.resolve(covariance)
    else:
        found, rows, given = _from_arrays(y, {"X": X, **(designs or {})}, given, on_disk)
    rows = rows if learnt is None else replace(rows, partial=True)
    if "offset" in given and offset is None and not takes_offset:
        raise InputError("offset(...) has no use here. For a linear model, write I(y - offset) ~ x.")
    own = found["X"]
    if outcomes and own.y is None:
        raise InputError(f"The formula {y!r} has no outcome. Write it as 'outcome ~ regressors'.")
    if outcomes and own.y.ndim == 2 and own.y.shape[1] > outcomes:
        raise InputError(
            f"The outcome {own.outcome!r} has {own.y.shape[1]} columns; this model takes {outcomes}."
        )
    if not own.X.shape[1]:
        raise InputError("The model has no regressors. Give at least one, or an intercept.")
    weights, freq = as_weights(given.pop("weights", None), rows), as_freq(given.pop("freq", None), rows)
    offset = as_numbers(given.pop("offset"), "offset") if "offset" in given else None
    sample = Sample(found, rows, weights, freq, offset, given, covariance, source, notes)
    if source is None:
        for column in own.y.reshape(rows.n, -1).T:
            sample.require(np.isfinite(column), column, own.outcome, "must be finite", _USE_A_FORMULA)
    if offset is not None:
        sample.require(np.isfinite(offset), offset, "offset", "must be finite")
    return sample


def as_matrix(value: Any, what: str, *, on_disk: bool = False) -> Design:
    """A matrix of floats, with its column labels. With `on_disk`, a memmap keeps its own type."""
    data, labels = as_data(value), None
    if isinstance(data, Table):
        labels, data = data.columns, data.matrix
    elif isinstance(data, np.ndarray) and data.ndim == 1:
        data, labels = data[:, None], (name,) if (name := _name(value)) else None
    if (
        not (isinstance(data, np.ndarray) or is_sparse(data))
        or data.ndim != 2
        or data.dtype.kind not in NUMERIC
    ):
        got = f"{data.dtype} of shape {data.shape}" if isinstance(data, np.ndarray) else repr(value)[:60]
        raise InputError(f"{what} must be a matrix of numbers, with a row for each observation; got {got}.")
    return Design(
        data if on_disk and isinstance(value, np.memmap) else data.astype(float, copy=False), labels
    )


def repeated(value: Any, n: int) -> Any:
    """A column, from one number for every row."""
    return np.full(n, value) if isinstance(value, Real) else value


def _name(column: Any) -> str | None:
    name = getattr(column, "name", None)
    return name if isinstance(name, str) and name else None


def _from_arrays(
    y: Any, matrices: Mapping[str, Any], given: Mapping[str, Any], on_disk: bool
) -> tuple[dict[str, Design], Rows, dict[str, Any]]:
    if named := [role for role, value in {**matrices, **given}.items() if isinstance(value, str)]:
        raise InputError(
            f"{listing(named)} is given as text, which needs the form (formula, frame). "
            "Beside (y, X), pass the values themselves."
        )
    found = {
        key: as_matrix(X, key, on_disk=on_disk) for key, X in matrices.items() if X is not None or key == "X"
    }
    outcome = as_matrix(y, _name(y) or "y")
    rows = Rows(found["X"].X.shape[0], shared_index({"y": y, **matrices, **given}))
    columns = {role: as_vector(repeated(value, rows.n), role) for role, value in given.items()}
    for role, array in {"y": outcome.X, **{key: d.X for key, d in found.items()}, **columns}.items():
        if array.shape[0] != rows.n:
            raise InputError(
                f"The data have unequal lengths: {role} has {array.shape[0]} rows and X has {rows.n}. "
                "Pass the same rows of each."
            )
    if not rows.n:
        raise InputError("The data have no rows.")
    values = read_only(outcome.X[:, 0] if outcome.X.shape[1] == 1 else outcome.X)
    found["X"] = Design(found["X"].X, found["X"].labels, values, ", ".join(outcome.labels or "y"))
    return found, rows, columns
