"""A model's sample on Dask data: each statistic is the one in memory, added up over the partitions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np

from esteq._packing import StaysHome
from esteq._types import Array
from esteq.api.problem import Problem
from esteq.cov.base import Covariance
from esteq.dask.data import DaskData
from esteq.dask.first_pass import Part, Summary, summarise
from esteq.dask.partitions import Partitions, Piece
from esteq.dask.pieces import is_lazy_frame, take
from esteq.dask.route import windowed
from esteq.data.lazy import is_lazy, refuse_all_rows
from esteq.data.rows import Rows
from esteq.data.window import Absent
from esteq.errors import InputError, unknown
from esteq.models.inputs.sample import Arguments, Sample
from esteq.models.inputs.selection import dropped_rows
from esteq.results.estimate import Estimate
from esteq.system.system import System

_NOT_SENT = ("_call", "_sample", "_data", "_covariance", "_declared", "_model")  # may hold whole columns


@dataclass(frozen=True, eq=False)
class LazyPredictions:
    """Predictions for Dask rows. `params`, `se` and `conf_int()` are Dask arrays."""

    _stack: Callable[..., Any]

    @property
    def params(self) -> Any:
        return self._stack(lambda estimate: estimate.params, ())

    @property
    def se(self) -> Any:
        return self._stack(lambda estimate: estimate.se, ())

    def conf_int(self, level: float = 0.95) -> Any:
        return self._stack(lambda estimate: estimate.conf_int(level), (2,))


def narrowed(frame: Any, names: Iterable[str]) -> Any:
    """Only these columns, so that no others are read from disk."""
    known, names = {str(name): name for name in frame.columns}, list(names)
    for name in names:
        if name not in known:
            raise unknown("column", name, known)
    return frame if known.keys() <= set(names) else frame[[known[name] for name in known if name in names]]


def _view(kind: type, state: dict[str, Any], sample: Sample, data: Iterable[Any] = ()) -> Any:
    """A result with the estimates of all the rows and the data of some."""
    view: Any = object.__new__(kind)
    view.__dict__.update(state, _sample=sample, _data=tuple(data))
    return view


def _viewer(fit: Any) -> Callable[..., Any]:
    """`_view` of a fit, for the workers, which check each partition as they read it."""
    state = fit._stored() | dict.fromkeys(_NOT_SENT) | {"_root": replace(fit._root, sealed=False)}
    return partial(_view, type(fit), state)


@dataclass(frozen=True, eq=False, kw_only=True)
class DaskSample(Sample, StaysHome):
    """A few rows in memory, and the partitions that they were drawn from. See `RowAccess`."""

    partitions: Partitions
    summary: Summary
    reader: Any  # makes a `Sample` or a `Part` of any partition
    frame: Any  # if there was a formula
    set_aside: Sample | None = None  # the few rows, once a result holds this sample

    @property
    def pilot(self) -> Any:
        return self.set_aside or Sample(**{field.name: getattr(self, field.name) for field in fields(Sample)})

    @property
    def total_mass(self) -> float:
        return self.summary.mass

    @property
    def nobs(self) -> int:
        return self.summary.nobs

    def known_for_all(self, flags: Array) -> bool:
        return False

    def raise_if_conclusive(self, error: Exception) -> None:
        pass

    def require_all_rows(self, what: str, why: str = "it works on all the rows together") -> NoReturn:
        refuse_all_rows(what, why)

    def for_result(self, data: Sequence[Any]) -> tuple[Self, tuple[Any, ...]]:
        def absent(value: Any) -> Any:
            return None if value is None else Absent((self.summary.n, *getattr(value, "shape", ())[1:]))

        emptied = replace(
            self,
            designs={role: replace(d, X=absent(d.X), y=absent(d.y)) for role, d in self.designs.items()},
            rows=Rows(self.summary.n),
            columns={role: absent(column) for role, column in self.columns.items()},
            set_aside=self.pilot,
            **{role: absent(getattr(self, role)) for role in ("weights", "freq", "offset", "source")},
        )
        return emptied, tuple(map(absent, data))

    def resolve(self, covariance: Covariance) -> Covariance:
        names = {role: name for role, name in covariance.columns.items() if isinstance(name, str)}
        if self.frame is None or not names:
            return covariance
        frame = narrowed(self.frame, names.values())
        return covariance.with_columns({role: frame[name] for role, name in names.items()})

    def missing(self) -> str | None:
        summary = self.summary
        return dropped_rows(summary.n, summary.stored, summary.gaps) if summary.n < summary.stored else None

    def selected(self) -> None:
        return None

    def as_read(self, call: Any) -> Any:
        return call

    # Passes.

    def _data(self, arguments: Arguments | None, *, recount: bool = False) -> DaskData:
        read, summary = partial(self.reader.part, arguments), self.summary
        if recount:
            summary = replace(summarise(self.partitions, read), gaps=summary.gaps)
        return DaskData.of(self.partitions, summary, read)

    def pose_by_part(
        self,
        psi: Callable[..., Any],
        arguments: Arguments,
        init: Any,
        names: Sequence[str] | None = None,
        *,
        made: Any = None,
        recount: bool = False,
    ) -> Problem:
        problem = self.pilot.pose_by_part(psi, arguments, init, names, made=made)
        data = self._data(arguments, recount=recount)
        return replace(problem, system=System(windowed(data, problem.system.route.psi, problem.start), data))

    def map_reduce(self, f: Callable[[Any], Any]) -> Any:
        return self._data(None).map_reduce(lambda part: f(part.source))

    def sum_at(self, root: Any, f: Callable[..., Any], *data: Any) -> Any:
        root = replace(root, sealed=False)
        return root.system.data.map_reduce(
            lambda part: f(root, part.source, *part.arguments.values()), checked=True
        )

    def sum_of(self, fit: Any, f: Callable[[Any], Any]) -> Any:
        view = _viewer(fit)
        return self.sum_at(fit._root, lambda _, sample, *data: f(view(sample, data)))

    def rows_of(self, fit: Any, f: Callable[[Any], Array], shape: tuple[int, ...] = ()) -> Any:
        view = _viewer(fit)

        def rows(part: Part) -> Array:
            return f(view(part.source, part.arguments.values()))

        return fit._root.system.data.lazily(rows, shape)

    def predictions_of(self, fit: Any, predict: Callable[..., Any], new: Any, options: dict[str, Any]) -> Any:
        """For the rows used, or new Dask rows, the predictions and their errors are lazy."""
        if options.get("interval", "mean") != "mean":
            raise InputError("On Dask data, predict gives intervals for the mean only.")
        if new is not None and not is_lazy(new):
            view = _view(type(fit), fit._stored(), self.pilot)
            return predict(view, new, **options)._replace(_derived_from=fit)
        offset = options.pop("offset", None)
        offset_has_rows = is_lazy(offset) or np.ndim(offset) > 0
        if new is None:
            if offset_has_rows:
                raise InputError("With a column as offset=, pass the Dask rows that it belongs to as well.")
            own = partial(predict, offset=offset, **options)
            return LazyPredictions(lambda f, shape: self.rows_of(fit, lambda part: f(own(part)), shape))
        columns = {"new": self._narrowed(new, offset)}
        if offset_has_rows:
            columns["offset"], offset = offset, None
        partitions, view = Partitions(columns), _viewer(fit)
        head = {role: take(value, slice(0, 2)) for role, value in self.summary.sample.piece.items()}
        encoded = self.reader.sample(head)  # two rows, which carry the encoding to the workers

        def predictions(f: Callable[[Estimate], Array], number: int, piece: Piece) -> Array:
            return f(predict(view(encoded), piece["new"], offset=piece.get("offset", offset), **options))

        return LazyPredictions(lambda f, shape: partitions.stack(partial(predictions, f), None, shape))

    def _narrowed(self, new: Any, offset: Any) -> Any:
        source = self.pilot.source
        if source is None or not is_lazy_frame(new):
            return new
        needed = list(self.designs["X"].encoding.variables)
        if offset is None:
            needed += source.offset_variables
        elif isinstance(offset, str):
            needed.append(offset)
        return narrowed(new, needed or [str(new.columns[0])])
