"""A system whose blocks of rows are on Dask's workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from esteq._types import Array
from esteq.compiler.psi import Psi, argument_names
from esteq.dask.dataset import Dataset, Witness
from esteq.dask.first_pass import Part, take_census
from esteq.dask.jobs import AtHome
from esteq.dask.partitions import Partitions, Piece
from esteq.dask.pieces import row_count, take
from esteq.dask.route import (
    Excerpt,
    bound,
    filled,
    record,
    require_faithful,
    windowed,
)
from esteq.data.arrays import as_data
from esteq.data.lazy import is_lazy, is_lazy_number
from esteq.data.params import Layout
from esteq.data.rows import Rows, as_freq, as_weights, shared_index
from esteq.data.window import Window, needs_all_rows
from esteq.limits import require_parameters
from esteq.system.dependence.samples import require_one_sample
from esteq.system.nonfinite import require_no_hidden_nan
from esteq.system.recorded import Recorded
from esteq.system.system import Sums, System

_CHECKED = 2000  # rows on which the record is compared with the plain ψ


@dataclass(frozen=True, eq=False, kw_only=True)
class Partitioned(System):
    """`route` knows the shapes alone, and `weights` and `freq` only say whether there are any."""

    dataset: Dataset
    power: float = 1.0  # to which the weights are raised
    witness: AtHome = field(default_factory=AtHome)  # of the last pass, by this system or a projection

    partitioned = True

    @property
    def passes_are_dear(self) -> bool:  # type: ignore[override]
        """Unless the workers hold a large design as it is, whose Jacobian costs several passes."""
        source = self.dataset.sample.source
        ready = self.dataset.partitions.persisted and (source is None or source.source is None)
        return not (ready and self.size * self.k > 10**7)

    @classmethod
    def of(cls, psi: Psi, dataset: Dataset, beta: Array) -> Partitioned:
        """The system of a ψ, whose arguments with rows are replaced by the dataset's."""
        require_parameters(len(beta))
        n, part = dataset.census.n, dataset.sample
        few = bound(psi, *dataset.few(max(_CHECKED, 4 * psi.equations)))
        route = record(windowed(psi, dataset.few(2)[0], n), few, beta)
        weights, freq = (None if x is None else Window(np.empty(0), n) for x in (part.weights, part.freq))
        require_faithful(few, beta)
        return cls(route, weights, freq, dataset=dataset)  # type: ignore[arg-type]

    def verify(self, beta: Array) -> None:
        """Check the record against the plain ψ: on the sample, and on every row if it is in doubt.

        From then on, values for each row are refused unless the data are those of the last pass.
        """
        self.dataset.witness = self.witness.value
        assert isinstance(self.route, Recorded)
        q = self.route.arrangement.q
        few = bound(self.route.psi, *self.dataset.few(max(_CHECKED, 4 * q)))
        require_faithful(few, beta)
        require_one_sample(few, beta, few.arranged(beta)[0])
        if self.route.plan_at(beta).tape.doubtful:
            self.each(lambda local: require_faithful(local.route.psi, beta) if local.n > 2 * q else None)

    def require_independent(self, beta: Array, units: Any) -> None:
        """Rows that mix were refused when ψ was recorded."""

    @property
    def passes(self) -> int:
        return self.dataset.partitions.passes

    @property
    def kept(self) -> NoReturn:
        needs_all_rows()

    @property
    def size(self) -> int:
        return self.dataset.census.size

    @property
    def nobs(self) -> int:
        return self.dataset.census.nobs

    @property
    def has_sampling_weights(self) -> bool:
        return self.dataset.census.has_sampling_weights

    def on(self, number: int, part: Part) -> System | None:
        """The ordinary system of one partition, or None if none of its rows counts."""
        if not part.rows.n:
            return None
        assert isinstance(self.route, Recorded)
        psi, start = self.route.psi, sum(self.dataset.census.lengths[:number])
        whole = Recorded(windowed(psi, part.data, self.n, start), self.route.start)
        own = bound(psi, part.data, part.rows.n)
        own.index = part.rows.index
        weights = part.weights if part.weights is None or self.power == 1 else part.weights**self.power
        local = System(Excerpt(whole, own, start), weights, part.freq, self.left, self.right, self.precise)
        return local if local.size else None

    def each(self, f: Callable[[System], Any]) -> Any:
        return self.dataset.add(lambda number, part: (local := self.on(number, part)) and f(local))

    def reduce(self, beta: Array, f: Callable[..., Any], *aligned: Any) -> Any:
        if any(column is not None for column in aligned):
            needs_all_rows()
        return self.each(lambda local: local.reduce(beta, f, *aligned))

    def sums(self, beta: Array, *, jacobian: bool = False, meat: bool = False, rough: bool = False) -> Sums:
        def task(number: int, part: Part) -> tuple[Any, ...] | None:
            if (local := self.on(number, part)) is None:
                return None
            sums = local.sums(beta, jacobian=jacobian, meat=meat)
            if meat and np.isfinite(sums.total).all():  # checked on the way, to save a pass at the root
                require_no_hidden_nan(local, beta)
            return *sums, [(number, _signature(sums))] if meat else None

        *added, found = self.dataset.add(task)
        sums = Sums(*added)
        if meat and np.isfinite(sums.total).all():
            rounding = 1e-13 * abs(sums.jacobian) @ self.magnitude(beta) if jacobian else 0
            slack = 1e-6 * _signature(sums)[1] + rounding
            self.witness.value = Witness(partial(self._measure, beta.copy()), dict(found), slack)
        return sums

    def _measure(self, beta: Array, number: int, part: Part) -> Any:
        local = self.on(number, part)
        return 0 if local is None else _signature(local.sums(beta, meat=True))

    def stack(self, f: Callable[[System], Array], width: int) -> Any:
        """A Dask array with the rows `f(local)` for each partition, and zeros where none counts."""

        def rows(number: int, part: Part) -> Array:
            local = self.on(number, part)
            return np.zeros((part.rows.n, width)) if local is None else f(local)

        return self.dataset.stack(rows, (width,))

    def values(self, beta: Array) -> Any:
        """A Dask array of ψ in every row, whatever its weight."""

        def rows(number: int, part: Part) -> Array:
            local = self.on(number, replace(part, weights=None, freq=None))
            assert local is not None
            return np.concatenate(local.reduce(beta, lambda block: [block.scores]))

        return self.dataset.stack(rows, (self.route.arrangement.q,))

    def companion(self, function: Callable[..., Any], beta: Array, equations: int) -> Partitioned:
        """Another function of the same rows, with the same weights."""
        return Partitioned.of(self.route.psi.with_function(function, equations), self.dataset, beta)

    def reweighted(self, weights: Array) -> NoReturn:
        needs_all_rows()

    def subsample(self, size: int) -> System | None:
        """The sample that the census drew, whatever the `size`."""
        part, shares = self.dataset.sample, self.dataset.census.sample.weights
        local = self.on(0, part)
        return local if local is None or np.ptp(shares) < 0.01 else local.reweighted(shares)


def _signature(sums: Sums) -> Array:
    """Σψ and √Σψ², neither of which depends on the order of the rows."""
    return np.array([sums.total, np.sqrt(abs(sums.meat.diagonal()))])


def partitioned_system(
    function: Callable[..., Any],
    data: Sequence[Any],
    layout: Layout,
    start: Array,
    weights: Any,
    freq: Any,
    *,
    extra: bool,
) -> Partitioned:
    """The system of a ψ some of whose arguments are Dask collections."""
    data = [value.compute() if is_lazy_number(value) else value for value in data]
    given: dict[Any, Any] = {}
    names: dict[Any, str] = {}
    for place, (name, value) in enumerate(zip(argument_names(function, len(data)), data, strict=True)):
        items = (
            {(place, key): value[key] for key in value} if isinstance(value, Mapping) else {(place,): value}
        )
        given.update(items)
        names.update({key: name + "".join(f"[{item!r}]" for item in key[1:]) for key in items})
    counts = {role: value for role, value in (("weights", weights), ("freq", freq)) if value is not None}
    names.update({role: role for role in counts})
    lazy = {key: value for key, value in given.items() if is_lazy(value)}
    partitions = Partitions({**lazy, **counts}, names)
    for key, value in given.items():  # an array in memory has rows if it is as long as the data
        if key not in lazy and (length := row_count(value)) and length == partitions.rows():
            partitions.include(key, value, names[key])

    def read(piece: Piece) -> Part:
        own = {key: value for key, value in piece.items() if isinstance(key, tuple)}
        n = next(iter(own.values())).shape[0]
        rows = Rows(n, shared_index({names[key]: value for key, value in own.items()}), partial=True)
        arguments = {key: as_data(value) for key, value in own.items()}
        return Part(rows, as_weights(piece.get("weights"), rows), as_freq(piece.get("freq"), rows), arguments)

    census = take_census(partitions, read)
    head = {key: take(x, slice(0, 2)) for key, x in census.sample.piece.items() if isinstance(key, tuple)}
    psi = Psi(function, filled(tuple(data), head), layout, extra=extra)
    return Partitioned.of(psi, Dataset(partitions, census, read), start)
