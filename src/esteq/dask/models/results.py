"""Regression results on Dask data: each statistic is the in-memory one, added up over the partitions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.dask.data import DaskData
from esteq.dask.first_pass import Part
from esteq.dask.models.reading import Whole, narrowed
from esteq.dask.partitions import Partitions, Piece
from esteq.data.lazy import by_partition_refusal, is_lazy, is_lazy_frame
from esteq.errors import InputError
from esteq.linalg.matrices import across, dense
from esteq.models import effects
from esteq.models.glm import GLMFit
from esteq.models.least_squares import constant_column
from esteq.models.ols_fit import OLSFit, normal_loglik
from esteq.models.regression import Regression
from esteq.models.sample import Sample
from esteq.models.source import dropped_rows
from esteq.results.estimate import Estimate
from esteq.results.fit import Fit
from esteq.solve.root import Root

_NOT_SENT = ("_call", "_sample", "_data", "_covariance", "_model", "_kind", "_whole")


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


class _InMemoryOnly(InputError, AttributeError):
    """So that `hasattr` answers."""


def _view(kind: type[Regression], state: dict[str, Any], sample: Sample, data: Any = ()) -> Any:
    """The model's own result, with the estimates of all the rows and the data of a few."""
    view = object.__new__(kind)
    view.__dict__.update(state, _sample=sample, _data=tuple(data))
    return view


def over_parts(root: Root, f: Callable[..., Any]) -> Any:
    """The sum of `f(root, sample, *data)` over the partitions in which a row counts."""
    root, dataset = replace(root, sealed=False), root.system.data  # type: ignore[attr-defined]

    def task(part: Part) -> Any:
        return f(root, part.source, *part.arguments.values()) if len(part.counted) else None

    return dataset.map_reduce(task, checked=True)


class PartitionedRegression(Fit):
    """A regression on Dask data. Values for each row are lazy, and each statistic costs one pass."""

    _sample: Sample
    _whole: Whole

    def __init__(self, fit: Regression) -> None:
        assert fit._sample.whole is not None
        self.__dict__.update(fit._stored())
        self._kind, self._whole = type(fit), fit._sample.whole

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(type(self), name) or not hasattr(self._kind, name):
            return object.__getattribute__(self, name)
        raise _InMemoryOnly(by_partition_refusal(f"{name!r}", "it works on all the rows together"))

    @property
    def _dataset(self) -> DaskData:
        return self._root.system.data  # type: ignore[attr-defined]

    @property
    def _viewer(self) -> Callable[..., Any]:
        state = {name: value for name, value in self._stored().items() if name not in _NOT_SENT}
        return partial(_view, self._kind, state | {"_root": replace(self._root, sealed=False)})

    def _sum(self, f: Callable[[Any], Any]) -> Any:
        view = self._viewer
        return over_parts(self._root, lambda _, sample, *data: f(view(sample, data)))

    def _lazy(self, f: Callable[[Any], Array], shape: tuple[int, ...] = ()) -> Any:
        view = self._viewer

        def rows(part: Part) -> Array:
            return f(view(part.source, part.arguments.values()))

        return self._dataset.lazily(rows, shape)

    @cached_property
    def fitted(self) -> Any:
        """The prediction for each row used, as a Dask array."""
        return self._lazy(lambda fit: fit.fitted)

    @cached_property
    def residuals(self) -> Any:
        """The outcome less `fitted`, as a Dask array."""
        return self._lazy(lambda fit: fit.residuals)

    def predict(self, new: Any = None, **options: Any) -> Estimate | LazyPredictions:
        """As in memory. For the rows used, or new Dask rows, the predictions and their errors are lazy."""
        if options.get("interval", "mean") != "mean":
            raise InputError("On Dask data, predict gives intervals for the mean only.")
        if new is not None and not is_lazy(new):
            return self._viewer(self._sample).predict(new, **options)
        offset = options.pop("offset", None)
        if new is None and offset is not None and np.ndim(offset):
            raise InputError("With a column as offset=, pass the Dask rows that it belongs to as well.")
        if new is None:
            return LazyPredictions(
                lambda f, shape: self._lazy(lambda fit: f(fit.predict(offset=offset, **options)), shape)
            )
        view, columns = self._viewer(self._whole.tiny()), {"new": self._narrowed(new, offset)}
        if is_lazy(offset) or np.ndim(offset):
            columns["offset"], offset = offset, None
        partitions, kind, state = Partitions(columns), self._kind, view.__dict__

        def predictions(f: Callable[[Estimate], Array], number: int, piece: Piece) -> Array:
            fit = _view(kind, state, state["_sample"])
            return f(fit.predict(piece["new"], offset=piece.get("offset", offset), **options))

        return LazyPredictions(lambda f, shape: partitions.stack(partial(predictions, f), None, shape))

    def _narrowed(self, new: Any, offset: Any) -> Any:
        source = self._sample.source
        if source is None or not is_lazy_frame(new):
            return new
        offsets = source.offset_variables if offset is None else [offset] * isinstance(offset, str)
        return narrowed(
            new, [*self._sample.designs["X"].encoding.variables, *offsets] or [str(new.columns[0])]
        )

    def average_prediction(self, at: Mapping[str, Any] | None = None) -> Estimate:
        """The mean prediction over the rows used, had every row the values in `at`."""

        def sums(fit: Any) -> tuple[float, Array]:
            sample = fit._sample
            mass = sample.rows.n if sample.counts is None else sample.counts.sum()
            return mass, mass * np.array([fit._average(*rows) for rows in effects.grid(sample, at or {})[1]])

        names, _ = effects.grid(self._sample, at or {})
        mass, table = self._sum(sums)
        return self._viewer(self._sample)._averages(names, table / mass, "Average predictions")

    def _chosen(self, cov: Any, cluster: Any) -> Any:
        """A covariance whose columns may be names in the frame."""
        return self._whole.resolve(super()._chosen(cov, cluster))

    def _details(self) -> list[tuple[str, str]]:
        census = self._whole.census
        return [("Missing", dropped_rows(census.n, census.stored, census.gaps))] * (census.n < census.stored)


class PartitionedOLS(PartitionedRegression):
    _data: tuple[Any, ...]
    _ridge: bool

    sigma2, r2, r2_adj = OLSFit.sigma2, OLSFit.r2, OLSFit.r2_adj

    def _nearest_constant(self) -> Array:
        """The coefficients whose fitted values come closest to 1 in every row."""
        identity = np.eye(self._sample.X.shape[1])
        if (found := constant_column(self._sample.X)) is not None:
            return identity[found[0]] / found[1]

        def totals(fit: Any) -> Array:
            X, counts = fit._sample.X, fit._sample.counts
            counts = np.ones(X.shape[0]) if counts is None else counts
            return across(X[counts > 0], counts[counts > 0])

        first, second = self._viewer(self._sample)._solved(identity)
        return first @ (second.T @ self._sum(totals))

    @cached_property
    def _squares(self) -> tuple[float, float, float, bool]:
        """RSS, the sum of the weights' logarithms, TSS, and whether the regressors span a constant."""
        constant = self._nearest_constant()
        middle = self._data[0].mean()  # about which sums of squares lose no digits

        def sums(fit: Any) -> Array:
            (y, X), weights, total = fit._data, fit._sample.weights, fit._sample.total
            rows = np.ones(len(y)), y - middle, (y - middle) ** 2, abs(X @ constant - 1) > 1e-7
            logs = 0 if weights is None else total(np.log(np.where(weights > 0, weights, 1)), weighted=False)
            return np.array([fit.rss, logs, *map(total, rows)])

        rss, logs, mass, first, second, misses = self._sum(sums)
        shift = -middle if misses else first / mass
        return rss, logs, second - 2 * shift * first + mass * shift**2, not misses

    @property
    def rss(self) -> float:
        return self._squares[0]

    @property
    def _null(self) -> tuple[float, bool]:
        return self._squares[2:]

    @property
    def loglik(self) -> float:
        return super().loglik if self._ridge else normal_loglik(self.rss, self.nobs, self._squares[1])

    @cached_property
    def df_resid(self) -> float:
        def leverage(fit: Any) -> float:
            first, second = fit._solved(fit._sample.X)
            return fit._sample.total(np.einsum("ij,ij->i", first, dense(second)))

        return self.nobs - (self._sum(leverage) if self._ridge else len(self.params))


class PartitionedGLM(PartitionedRegression):
    @cached_property
    def deviance(self) -> float:
        return self._sum(lambda fit: fit.deviance)

    @cached_property
    def dispersion(self) -> float:
        return self._sum(lambda fit: fit.dispersion)  # each part is divided by the whole's n − p

    @cached_property
    def _loglik(self) -> float:
        return self._sum(lambda fit: fit.loglik)

    @property
    def loglik(self) -> float:
        self._viewer(self._sample).loglik  # noqa: B018  (it refuses here, before any pass)
        return self._loglik


def partitioned(fit: Regression) -> PartitionedRegression:
    kinds: dict[type, type[PartitionedRegression]] = {OLSFit: PartitionedOLS, GLMFit: PartitionedGLM}
    return kinds.get(type(fit), PartitionedRegression)(fit)
