"""Rows that are in Dask partitions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from esteq._packing import AtHome
from esteq._types import Array
from esteq.compiler.plain.agreement import spread_rows
from esteq.compiler.plain.psi import Psi
from esteq.dask.cells import collapse
from esteq.dask.first_pass import Part, Summary
from esteq.dask.jobs import Job
from esteq.dask.partitions import Partitions, Piece
from esteq.dask.route import Arguments, Windowed, bound, require_faithful
from esteq.data.arrays import Table
from esteq.data.base import Data, Span
from esteq.data.checksum import NEGLIGIBLE_CHANGE, Checksum
from esteq.data.lazy import refuse_all_rows
from esteq.data.rows import Rows
from esteq.data.window import Window, needs_all_rows
from esteq.limits import require_parameters
from esteq.system.dependence.samples import require_one_sample
from esteq.system.nonfinite import require_no_hidden_nan
from esteq.system.route import Want
from esteq.system.system import Sums, System

CHECKED_ROWS = 2000  # on which the record is compared with the plain ψ
LARGE_DESIGN = 10**7  # entries, past which a Jacobian takes longer than scheduling a pass
COST_IF_HELD, COST_IF_READ = 0.5, 10.0  # see `Data.pass_cost`
PARAMETER_ROUNDING = 1e-13  # relative; what the sums of a few hundred products can lose
EVEN_CHANCES = 0.01  # a sample whose weights differ by less than this is as good as unweighted


class _Checksums(NamedTuple):
    """What a pass over `system` at `beta` found in each partition, by its number."""

    system: System
    beta: Array
    found: Mapping[int, Checksum]
    rounding: Array

    def require_same(self, part: Part) -> None:
        nothing = np.zeros_like(self.rounding)
        total = squares = nothing
        if part.size:
            sums = self.system.on(part).sums(self.beta, meat=True)
            total, squares = sums.total, sums.meat.diagonal()
        self.found.get(part.number, Checksum(nothing, nothing)).require_same(total, squares, self.rounding)


@dataclass(eq=False)
class _Seal:
    """Shared by all the ways of weighting the same rows."""

    latest: AtHome = field(default_factory=lambda: AtHome({}))  # checksums of the last pass, by equations
    checksums: _Checksums | None = None  # those of the fit, once there is one


@dataclass(frozen=True, eq=False, kw_only=True)
class DaskData(Data):
    """Partitions, and how to `read` each as a `Part`. `weights` and `freq` only say whether there are any."""

    partitions: Partitions
    summary: Summary
    read: Job
    sample: AtHome  # the rows that the first pass drew, as a `Part`
    seal: _Seal = field(default_factory=_Seal)
    reweight: Callable[[Any], Any] | None = None  # done to each part
    dropped: Array | None = None  # the positions, in order, of rows that absorbed effects have set aside

    @classmethod
    def of(cls, partitions: Partitions, summary: Summary, read: Callable[[Piece], Part]) -> DaskData:
        sample, n = read(summary.sample.piece), summary.n
        columns: list[Any] = [x if x is None else Window(x[:0], n) for x in (sample.weights, sample.freq)]
        return cls(
            Rows(n), *columns, partitions=partitions, summary=summary, read=Job(read), sample=AtHome(sample)
        )

    @property
    def pass_cost(self) -> float:
        """Low only where the workers hold a large design as it is, with no formula to evaluate."""
        sample = self.sample.value
        width = sum(np.prod(value.shape[1:]) for value in sample.arguments.values())
        is_ready = self.partitions.persisted and (sample.source is None or sample.source.source is None)
        return COST_IF_HELD if is_ready and self.size * width > LARGE_DESIGN else COST_IF_READ

    @property
    def passes(self) -> int:
        return self.partitions.passes

    @property
    def size(self) -> int:
        return self.summary.size

    @property
    def nobs(self) -> int:
        return self.summary.nobs

    @property
    def has_sampling_weights(self) -> bool:
        return self.summary.has_sampling_weights

    @property
    def counts(self) -> Any:
        return self.freq if self.weights is None else self.weights

    @property
    def kept(self) -> NoReturn:
        needs_all_rows()

    only = reweighted = needs_all_rows
    require_all_rows = staticmethod(refuse_all_rows)

    def spans(self, length: int) -> list[Span]:
        return []

    def with_root_weights(self) -> DaskData:
        return replace(self, reweight=Part.with_root_weights)

    def unweighted(self) -> DaskData:
        return replace(self, weights=None, freq=None, reweight=Part.unweighted)

    def without(self, rows: Array, nobs: int | None = None) -> DaskData:
        lost = len(rows) if nobs is None else nobs
        summary = replace(self.summary, size=self.size - len(rows), nobs=self.nobs - lost)
        return replace(
            self,
            summary=summary,
            dropped=np.union1d(rows[:0] if self.dropped is None else self.dropped, rows),
        )

    # Passes.

    def _part(self, number: int, piece: Piece, checked: bool) -> Part:
        part = replace(self.read(piece), number=number, start=sum(self.summary.lengths[:number]))
        if checked and self.seal.checksums is not None:
            self.seal.checksums.require_same(part)
        if self.dropped is not None:
            low, high = np.searchsorted(self.dropped, [part.start, part.start + part.rows.n])
            part = part.without(self.dropped[low:high] - part.start)
        return part if self.reweight is None else self.reweight(part)

    def over_parts(
        self, f: Callable[..., Any], beside: Mapping[str, Any] | None = None, *, checked: bool = False
    ) -> Any:
        """The sum of `f(part, *pieces)` over all the parts, with a piece of each column `beside`.

        If `checked`, a partition that has changed since the fit is refused.
        """
        names = list(beside or ())

        def task(number: int, piece: Piece) -> Any:
            others = [piece.pop(("beside", name)) for name in names]
            return f(self._part(number, piece, checked), *others)

        return self.partitions.add(task, beside)

    def map_reduce(self, f: Callable[[Any], Any], *, checked: bool = False) -> Any:
        return self.over_parts(lambda part: f(part) if part.size else None, checked=checked)

    def lazily(self, f: Callable[[Part], Array], shape: tuple[int, ...] = ()) -> Any:
        """A Dask array whose rows in each partition are `f(part)`, unless that has changed since the fit."""
        return self.partitions.stack(
            lambda number, piece: f(self._part(number, piece, checked=True)), self.summary.lengths, shape
        )

    def per_row(self, f: Callable[[Data], Array], shape: tuple[int, ...] = ()) -> Any:
        return self.lazily(lambda part: f(part) if part.size else np.zeros((part.rows.n, *shape)), shape)

    def add_sums(self, system: System, beta: Array, want: Want) -> Sums:
        """A pass that gives the meat may be a fit's last, so it also makes the checks that are due at a root.

        The first such pass on each branch of ψ compares the record with the plain ψ in every row.
        """
        route: Any = system.route
        if route.name == "profiled":  # the checks are made on ψ itself
            route.profile(beta)
            return Sums(*self.map_reduce(lambda part: tuple(system.on(part).sums_at_hand(beta, want))))
        last = self.seal.latest.value.get(route)
        is_first = want.scores and (last is None or not route.plan_at(last.beta).holds_at(beta))

        def task(part: Part) -> tuple[Any, ...]:
            local = system.on(part)
            sums = local.sums(beta, jacobian=want.jacobian, meat=want.scores)
            if not want.scores:
                return *sums, None
            if np.isfinite(sums.total).all():
                require_no_hidden_nan(local, beta)
                if is_first:
                    _require_faithful(beta, local)
            return *sums, [(part.number, Checksum(sums.total, sums.meat.diagonal().copy()))]

        *added, found = self.map_reduce(task)
        sums = Sums(*added)
        if want.scores and np.isfinite(sums.total).all():
            terms = abs(sums.jacobian) @ system.magnitude(beta) if want.jacobian else 0
            rounding = PARAMETER_ROUNDING * terms + NEGLIGIBLE_CHANGE * np.sqrt(abs(sums.meat.diagonal()))
            self.seal.latest.value[route] = _Checksums(system, beta.copy(), dict(found), rounding)
        return sums

    def collapse(self, scores: Any, columns: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
        return collapse(scores, columns)

    # Work on the sample.

    def few(self, size: int) -> tuple[Arguments, int]:
        """ψ's arguments on at most `size` rows of the sample, and how many rows that is."""
        part = self.sample.value
        rows = spread_rows(part.rows.n, min(size, part.rows.n))
        taken = {key: x.take(rows) if isinstance(x, Table) else x[rows] for key, x in part.arguments.items()}
        return taken, len(rows)

    def equations(self, psi: Psi, beta: Array) -> Windowed:
        """The record of a ψ whose arguments with rows are replaced by these data's."""
        require_parameters(len(beta))
        few = bound(psi, *self.few(max(CHECKED_ROWS, 4 * psi.equations)))
        return Windowed(few, self.few(2)[0], self.rows.n, beta)

    def companion(self, system: System, function: Callable[..., Any], beta: Array, equations: int) -> Any:
        return self.equations(system.route.psi.with_function(function, equations), beta)

    def pilot(self, system: System, size: int, above: int) -> System | None:
        """The sample that the first pass drew, whatever the `size`, since any pass costs more."""
        if system.route.name == "profiled":  # a sample has too few rows of each level
            return None
        part, weights = self.sample.value, self.summary.sample.weights
        part = part if self.reweight is None else self.reweight(part)
        if not part.size:
            return None
        return system.on(part if np.ptp(weights) < EVEN_CHANCES else part.reweighted(weights))

    def verify(self, system: System, beta: Array, check: Callable[[System, Array], None]) -> None:
        """Compare the record with the plain ψ again at the root, on the sample.

        The last pass has looked for hidden NaNs in every row, and its checksums become the fit's.
        """
        route: Any = system.route
        self.seal.checksums, q = self.seal.latest.value.get(route), route.arrangement.q
        few = bound(route.psi, *self.few(max(CHECKED_ROWS, 4 * q)))
        require_faithful(few, beta)
        require_one_sample(few, beta, few.arranged(beta)[0])


def _require_faithful(beta: Array, local: System) -> None:
    if local.n > 2 * local.route.arrangement.q:  # with fewer rows, the axes of ψ's result are ambiguous
        require_faithful(local.route.psi, beta)
