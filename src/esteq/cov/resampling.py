"""What the jackknife and the bootstrap share: their units, and refitting with other weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from esteq._types import Array
from esteq._workers import run_all
from esteq.cov.base import Covariance
from esteq.cov.cluster import clusters
from esteq.cov.columns import several
from esteq.cov.lone import alone, blind_spots, lone_directions
from esteq.cov.options import whole
from esteq.cov.scores import Scores, require_unchanged
from esteq.cov.variance import Blind
from esteq.data.groups import Groups, compact
from esteq.errors import EsteqError, InputError
from esteq.linalg.matrices import gram
from esteq.solve.root import Root
from esteq.solve.search import solve


@dataclass(frozen=True, eq=False)
class Units:
    """What is resampled: clusters or rows, in order of first appearance whatever their labels."""

    groups: Groups
    first: Array  # the first row of each
    copies: Array  # how many independent units each stands for

    @property
    def count(self) -> int:
        return round(self.copies.sum())


class Resampling(Covariance):
    _needs_all_rows = "it draws from all the rows, for each of many fits"

    def __init__(self, cluster: Any, workers: int | None) -> None:
        self.workers = None if workers is None else whole(workers, "workers", 1)
        self._hold({} if cluster is None else several("cluster", cluster))

    def units(self, root: Root) -> Array | None:
        return self._units(root).groups.codes if self._columns else None

    def _units(self, root: Root) -> Units:
        system, columns = root.system, self._role("cluster", root.system)
        if len(columns) > 1:
            raise InputError(
                f"{type(self).__name__} resamples one dimension of clusters. For more, use Cluster."
            )
        groups = clusters(columns[0], system) if columns else compact(np.arange(system.n), system.kept)
        first, codes = np.unique(groups.first_rows(system.kept), return_inverse=True)
        copies = np.ones(groups.size) if columns or system.freq is None else system.freq[first]
        return Units(Groups(codes[groups.codes], groups.size), first, copies)

    def _refit(
        self, root: Root, units: Units, multipliers: Callable[[int], Array], count: int, label: str
    ) -> tuple[Array, dict[int, str]]:
        """The estimates under each set of multipliers for the units; NaN, and why, where there are none."""
        require_unchanged(root)
        results = run_all(
            lambda number: _replicate(root, multipliers(number)[units.groups.codes]),
            count,
            self.workers,
            label,
        )
        estimates, failures = np.full((count, len(root.params)), np.nan), {}
        for number, result in enumerate(results):
            if isinstance(result, str):
                failures[number] = result
            else:
                estimates[number] = result
        return estimates, failures

    def _blind(self, root: Root, units: Units, matrix: Array) -> tuple[Blind, ...]:
        if not self._columns:
            return ()
        scores = Scores.of(root)
        lone = lone_directions(scores, units.groups, gram(scores.totals(units.groups)[0]))
        return blind_spots(root, matrix, alone("cluster"), lone)


def _replicate(root: Root, multipliers: Array) -> Array | str:
    try:
        if root.refit is not None:
            return root.refit(multipliers)
        system = root.system.reweighted(multipliers)
        if 0 < system.nobs <= root.k:  # too few rows for errors, but a replicate needs only its root
            system = replace(
                system, freq=np.full(system.n, root.k + 1.0) * (1 if system.freq is None else system.freq)
            )
        return solve(system, root.params, root.names).params
    except (EsteqError, np.linalg.LinAlgError) as error:
        return str(error)
