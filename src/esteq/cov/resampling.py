"""What the jackknife and the bootstrap share: their units, and refitting with other weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.cluster import Cluster, clusters
from esteq.cov.columns import several
from esteq.cov.estimability import Units, lost_parameters
from esteq.cov.options import whole
from esteq.cov.survey import CERTAIN, Survey, first_stage
from esteq.cov.variance import Variance
from esteq.data.base import Data
from esteq.data.groups import Groups, compact, cross
from esteq.errors import CovarianceError, InputError
from esteq.influence.base import Influence, Need, to_directions
from esteq.linalg.power import NEAR_ONE

# The weight of a unit that fits itself, in a replicate that leaves it out. It then still fits its own dummy,
# and moves nothing else by more than this share of what it did.
_TRACE = 1e-8
_ROUGH_TRACE = 1e-5  # where rows have no Jacobians, the solver cannot resolve a direction as flat as that


@dataclass(frozen=True, eq=False)
class Population:
    """What is resampled: clusters or rows, in order of first appearance whatever their labels."""

    groups: Groups
    first: Array  # the first row of each
    copies: Array  # how many independent units each stands for

    @property
    def count(self) -> int:
        return round(self.copies.sum())


class Strata(NamedTuple):
    """The units of a `Population`, followed by one for those of each stratum in which no row counts.

    They stay in the design, since how much of a stratum falls in a domain is a matter of chance.
    """

    codes: Array  # the stratum of each
    copies: Array
    shares: Array  # for each stratum, 1 less its sampling fraction

    @property
    def sizes(self) -> Array:
        return np.bincount(self.codes, self.copies)

    @property
    def in_words(self) -> str:
        count = len(self.shares)
        corrected = " with fpc" if (self.shares < 1).any() else ""
        return f"in {count:,} {'strata' if count > 1 else 'stratum'}{corrected}"


class Resampling(Covariance):
    _needs_all_rows = "it draws from all the rows, for each of many fits"
    _notes: tuple[str, ...] = ()
    _keeps_strata = True
    _fpc: float | None = None  # a survey's, if it is one number and so not among the columns
    _labels_repeat = False  # between strata, as those of a survey's PSUs may

    def __init__(self, cluster: Any, workers: int | None) -> None:
        self.workers = None if workers is None else whole(workers, "workers", 1)
        self.cluster = False if cluster is False else None  # False asks for rows; labels are in the columns
        self._hold({} if cluster is None or cluster is False else several("cluster", cluster))

    @property
    def is_clustered(self) -> bool:
        return bool(self._named("cluster"))

    @property
    def takes_clusters(self) -> bool:
        """Whether `cluster=` beside this covariance can say what it resamples."""
        return not self.is_clustered and self.cluster is not False

    @property
    def draws_independently(self) -> bool:
        """Whether the rows or clusters are taken to be a simple random sample."""
        return not (self._named("strata") or self._named("fpc") or self._fpc)

    @property
    def is_design(self) -> bool:
        return self._labels_repeat

    @property
    def inherits(self) -> bool:
        """Whether an earlier covariance of the fit says what it resamples."""
        return self.takes_clusters

    def after(self, declared: Covariance) -> Self:
        """This resampling, of the units that an earlier covariance declared."""
        other, columns = copy(self), declared._columns
        if isinstance(declared, Survey):
            if declared._named("strata") and self._named("strata"):
                raise InputError(
                    "This fit's survey has strata already. Leave out strata=, or name the PSUs too."
                )
            psus = list(declared._named("psu").values())
            columns = declared._named("strata") | ({"cluster": psus[0]} if psus else {})
            # Resampled PSUs carry the variance of later stages only in full if they get no correction.
            if self._keeps_strata and len(psus) <= 1 and not self._named("strata"):
                columns, other._fpc = columns | declared._named("fpc"), declared.fpc
            other._notes, other._labels_repeat = self._notes_on(declared, columns, other._fpc), True
        elif isinstance(declared, Resampling) and not getattr(declared, "block", None):
            other._labels_repeat, other._fpc = declared._labels_repeat, declared._fpc
        elif declared._named("replicate_weights"):
            raise InputError(
                f"This fit has {declared!r}, whose design {self!r} would ignore. Keep the replicate weights, which "
                "are resamples already, or name the PSUs as cluster=."
            )
        elif declared.declares_dependence and not isinstance(declared, Cluster):
            name = type(self).__name__
            raise InputError(
                f"This fit has {declared!r}, but {name} would treat its rows as independent. Resample stretches of "
                f"time with Bootstrap(block=length), or long blocks of time or space with {name}(cluster=blocks), or "
                f"ask for rows with {name}(cluster=False)."
            )
        if self._named("strata"):  # they take the place of any earlier ones
            earlier, other._fpc = {"fpc", *declared._named("strata")}, None
            columns = {role: column for role, column in columns.items() if role not in earlier}
        other._columns = {**columns, **self._columns}
        return other

    def _notes_on(self, survey: Survey, kept: Mapping[str, Any], fpc: float | None) -> tuple[str, ...]:
        ignored = ["strata"] if survey._named("strata") and not self._keeps_strata else []
        ignored += ["fpc"] if (survey.fpc or survey._named("fpc")) and not (fpc or "fpc" in kept) else []
        return (
            (f"The survey's PSUs are resampled without regard to {' or '.join(ignored)}.",) if ignored else ()
        )

    def units(self, influence: Influence) -> Array | None:
        return None if self._noun == "row" else self._population(influence.data).groups.codes

    @property
    def _noun(self) -> str:
        return "cluster" if self.is_clustered else "period" if "time" in self._columns else "row"

    def _too_many_dimensions(self, count: int) -> str:
        name = type(self).__name__
        return (
            f"{name} resamples one dimension of clusters, and there are {count}. Name one, as in "
            f"{name}(cluster=...), or use Cluster."
        )

    def _population(self, data: Data) -> Population:
        columns = self._role("cluster", data)
        if len(columns) > 1:
            raise InputError(self._too_many_dimensions(len(columns)))
        groups = clusters(columns[0], data) if columns else compact(np.arange(data.n), data.kept)
        for strata in self._role("strata", data):
            cells = cross(strata.groups(data), groups, data.kept)
            if cells.size > groups.size and not self._labels_repeat:
                raise InputError(
                    "Some clusters lie in more than one stratum, so they cannot be drawn within strata. If the "
                    "labels only repeat between strata, give each cluster its own."
                )
            groups = cells
        first, codes = np.unique(groups.first_rows(data.kept), return_inverse=True)
        copies = np.ones(groups.size) if columns or data.freq is None else data.freq[first]
        return Population(Groups(codes[groups.codes], groups.size), first, copies)

    def _strata(self, data: Data, population: Population) -> Strata | None:
        """Numbered by first appearance, so that draws do not depend on the labels."""
        if not self._keeps_strata or self.draws_independently:
            return None
        design = {role.replace("cluster", "psu"): column for role, column in self._columns.items()}
        stage = first_stage(design, self._fpc, data)
        labels = stage.strata[stage.units.codes[population.first]]
        first, inverse = np.unique(labels, return_index=True, return_inverse=True)[1:]
        codes, first = np.argsort(np.argsort(first))[inverse], np.sort(first)
        absent = stage.sizes[labels[first]] - np.bincount(codes, population.copies)
        short = np.flatnonzero(absent)
        strata = Strata(
            np.append(codes, short), np.append(population.copies, absent[short]), stage.shares[labels[first]]
        )
        if (lonely := (strata.sizes < 2) & (strata.shares > CERTAIN)).any():
            row = int(population.first[first[lonely.argmax()]])
            name = ", ".join(column.label(row) for column in self._role("strata", data))
            raise CovarianceError(
                f"There is only one {self._noun} in stratum {name}, so it cannot be resampled. Merge it with a "
                "similar one."
            )
        return strata

    def _units(self, influence: Influence, population: Population, gap: float) -> Units:
        if self._noun == "row":
            return Units(influence, gap)
        return Units.of(influence, gap, self._noun, population.groups)

    def _refit(
        self, influence: Influence, population: Population, multipliers: Callable[[int], Array], count: int
    ) -> tuple[Array, dict[int, str]]:
        """`Influence.refits`, with a multiplier for each unit."""
        codes, least = population.groups.codes, self._least(influence, population)
        label = type(self).__name__.lower()
        if least.any() or not np.array_equal(codes, np.arange(len(least))):
            return influence.refits(
                lambda i: _at_least(multipliers(i), least)[codes], count, self.workers, label
            )
        return influence.refits(multipliers, count, self.workers, label)

    def _least(self, influence: Influence, population: Population) -> Array:
        """The multiplier of each unit in a replicate that leaves it out."""
        units, least = self._units(influence, population, NEAR_ONE), np.zeros(population.groups.size)
        if fitted := units.self_fitted:
            places = fitted.units if units.groups else population.groups.codes[fitted.units]
            least[places] = _ROUGH_TRACE if Need.LEVERAGE in influence.lacks else _TRACE
        return least

    def _finished(
        self, variance: Variance, influence: Influence, population: Population, lost: Array
    ) -> Variance:
        """With its units, and without what rests on the parameters that are `lost` in too many replicates."""
        remedy = "Use a plain sandwich, or Bootstrap(kind='bayesian'), which leaves no row out."
        return replace(
            variance,
            notes=self._notes + variance.notes,
            rank=min(variance.rank, population.count - 1),
            not_estimable=lost_parameters(influence, variance.matrix, lost, self._noun, remedy),
            clusters=(population.count,) if self.is_clustered else (),
            units=() if self._noun == "row" else (self._units(influence, population, self.gap),),
        )


def _at_least(multipliers: Array, least: Array) -> Array:
    """Numbers of copies stay integers, unless one has to be raised."""
    return multipliers if (multipliers >= least).all() else np.maximum(multipliers, least)


def shifts_of(estimates: Array, influence: Influence) -> Array:
    """How far each replicate is from the estimate, in its directions. An undetermined parameter stays put."""
    return np.nan_to_num(estimates - influence.params) @ to_directions(influence.basis).T
