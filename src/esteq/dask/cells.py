"""Clusters and surveys on partitioned data.

One pass collapses the rows to *cells*, the distinct combinations of a covariance's labels. The covariance
then runs as it always does, with the cells for its rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from esteq._types import Array
from esteq.cov.columns import Column
from esteq.cov.survey import refuse_unknown_copies
from esteq.dask.first_pass import Part
from esteq.dask.pieces import take
from esteq.dask.route import Windowed
from esteq.data.arrays import as_vector
from esteq.data.base import Data
from esteq.data.groups import Groups, compact, cross, sum_by
from esteq.data.labels import encode, is_categorical
from esteq.data.rows import Rows
from esteq.influence.root import SystemScores
from esteq.influence.scores import Scores
from esteq.limits import require_memory
from esteq.linalg.matrices import scale_rows
from esteq.system.dependence.counts import require_harmless_size
from esteq.system.system import System

_ADDED_ROWS = 20  # one in so many, for the slope of ψ in the number of rows


def _grouped(codes: Sequence[Array], n: int, present: Array | None = None) -> Groups:
    ways = [compact(part, present) for part in codes] or [Groups(np.zeros(n, np.intp), 1)]
    return reduce(partial(cross, kept=present), ways)


def _join(first: list[Array], second: list[Array], n: int) -> tuple[list[Array], Groups]:
    """Two sets of labels end to end, n in all, and the groups of those that agree."""
    labels = [
        # As objects where their types differ, or long integers could be rounded to floats.
        np.concatenate([a, b], dtype=None if a.dtype.kind == b.dtype.kind else object)
        for a, b in zip(first, second, strict=True)
    ]
    return labels, _grouped([encode(column, "labels", meant=True) for column in labels], n)


@dataclass(frozen=True, eq=False)
class Cells:
    """Sums of ψ by label, which add across partitions.

    With `copies`, each row is a sampling unit of its own, so that the scatter inside a cell matters too.
    A cell is then a few made-up rows with the count, the sum and the sum of squares of the real ones.
    """

    labels: list[Array]
    values: Array
    counted: Array  # whether a cell has a row whose weight is not zero
    copies: Array | None = None

    def __add__(self, other: Cells) -> Cells:
        require_memory(
            self.values.size + other.values.size,
            "The sum of psi for each combination of labels",
            "Cluster in fewer dimensions, or at a coarser level.",
        )
        values = np.concatenate([self.values, other.values])
        labels, groups = _join(self.labels, other.labels, len(values))
        counted = np.append(self.counted, other.counted)
        if self.copies is not None and other.copies is not None:
            return _condensed(labels, groups, values, counted, np.append(self.copies, other.copies))
        first, counted = groups.first_rows(), np.bincount(groups.codes, counted) > 0
        return Cells([x[first] for x in labels], sum_by(groups.codes, values, groups.size), counted)


def _condensed(labels: list[Array], groups: Groups, values: Array, counted: Array, copies: Array) -> Cells:
    """Cells with `copies`, from rows. Those that count stay apart, for a domain's degrees of freedom."""
    groups = compact(2 * groups.codes + counted, None)
    cells, values, copies = _stand_ins(groups, values, copies)
    rows = groups.first_rows()[cells]
    return Cells([column[rows] for column in labels], values, counted[rows], copies)


def _stand_ins(groups: Groups, values: Array, copies: Array) -> tuple[Array, Array, Array]:
    """At most 2k + 1 rows for each group, with its moments: their groups, values and copies."""
    k, sizes = values.shape[1], np.bincount(groups.codes)
    few = sizes[groups.codes] <= 2 * k + 1
    found = [(groups.codes[few], values[few], copies[few])]
    order, ends = np.argsort(groups.codes, kind="stable"), np.cumsum(sizes)
    for group in np.flatnonzero(sizes > 2 * k + 1):
        rows = order[ends[group] - sizes[group] : ends[group]]
        own, counts = values[rows], copies[rows]
        mean = counts @ own / counts.sum()
        spread = np.linalg.qr(scale_rows(own - mean, np.sqrt(counts / 2)), "r")
        made_up = np.vstack([mean + spread, mean - spread, mean])
        found.append((np.full(2 * k + 1, group), made_up, np.append(np.ones(2 * k), counts.sum() - 2 * k)))
    cells, values, copies = map(np.concatenate, zip(*found, strict=True))
    return cells, values, copies


@dataclass(frozen=True, eq=False)
class _CellData(Data):
    """Cells for rows. A cell has weight one if any of its rows counts."""

    observations: int = 0

    @property
    def nobs(self) -> int:
        return self.observations


class _CellScores(Scores):
    def __init__(self, whole: SystemScores, cells: Cells, columns: dict[str, Any]) -> None:
        data = _CellData(
            Rows(len(cells.values)), 1.0 * cells.counted, cells.copies, observations=whole.data.nobs
        )
        super().__init__(data, whole.reduce, whole.k)
        self.whole, self.cells, self.columns = whole, cells, columns

    def outer(self) -> Array:
        return self.whole.outer()

    def totals(self, *groupings: Groups) -> list[Array]:
        values = scale_rows(self.cells.values, self.cells.copies)
        return [sum_by(groups.codes, values, groups.size) for groups in groupings]

    def add(self, f: Callable[[System, Array], Any]) -> Any:
        """One pass: the sum of `f(system, cells)` over the partitions, given the cell of each of their rows."""
        return _add(
            self.whole, self.columns, partial(_with_cells, f, self.cells.labels, len(self.cells.values))
        )

    def counted(self, ways: Sequence[Groups], cells: Any = None) -> int:
        """The parameters that CR1S counts, which leaves out absorbed levels that are nested in the clusters."""
        return self.whole.counted(ways, self)

    def bread(self, multipliers: Array) -> Array:
        beta = self.whole.beta
        return -self.add(lambda system, cells: system.reweighted(multipliers[cells]).jacobian(beta))


class _Labelled(NamedTuple):
    """The cells of one partition. Rows of weight zero, and those that a formula dropped, keep theirs."""

    system: System | None  # None if no row counts
    groups: Groups  # for all the partition's rows
    labels: list[Array]  # for each cell
    counted: Array  # for all the partition's rows
    copies: Array  # for all the partition's rows
    rows: Array | slice  # those of the system among them


def _add(scores: SystemScores, columns: dict[str, Any], f: Callable[[_Labelled], Any]) -> Any:
    """One pass: the sum of `f` over the partitions."""
    whole: Any = scores.system
    return whole.data.over_parts(partial(_on_partition, whole, list(columns), f), columns)


def _on_partition(
    whole: Any, roles: list[str], f: Callable[[_Labelled], Any], part: Part, *pieces: Any
) -> Any:
    system: System | None = whole.on(part) if part.size else None
    columns = [Column(piece, role, part.complete) for role, piece in zip(roles, pieces, strict=True)]
    rows = slice(None) if part.complete is None else part.complete
    copies, counted = np.ones(part.stored), np.zeros(part.stored, bool)
    copies[rows] = 1 if part.freq is None else part.freq
    counted[part.in_piece(part.counted)] = True
    for column in columns:
        if system is not None:
            column.align(column.codes, column.codes < 0, system.data)
        copies[column.codes < 0] = 0
    if not copies.any():
        return None
    present = None if copies.all() else np.flatnonzero(copies)
    groups = _grouped([column.codes for column in columns], part.stored, present)
    first = groups.first_rows(present)
    labels = [as_vector(take(piece, first), role) for role, piece in zip(roles, pieces, strict=True)]
    return f(_Labelled(system, groups, labels, counted, copies, rows))


def _collapse(beta: Array, centre: Array | None, width: int, by_row: bool, part: _Labelled) -> Cells:
    system, groups, labels, counted, copies, rows = part
    scores = system and SystemScores(system, beta, centre=centre)
    if not by_row:
        own = Groups(groups.codes[rows], groups.size)
        totals = scores.totals(own)[0] if scores else np.zeros((groups.size, width))
        return Cells(labels, totals, np.bincount(groups.codes, counted, groups.size) > 0)
    values, used = np.zeros((len(copies), width)), copies > 0
    values[rows] = scores.gather() if scores else 0
    own = Groups(groups.codes[used], groups.size)
    return _condensed([x[own.codes] for x in labels], own, values[used], counted[used], copies[used])


def _with_cells(f: Callable[[System, Array], Any], labels: list[Array], count: int, part: _Labelled) -> Any:
    """`f` of a partition's system and of each row's place among all `count` cells, which have these labels."""
    if part.system is None:
        return None
    groups = _join(labels, part.labels, count + part.groups.size)[1]
    known, own = np.split(groups.codes, [count])
    place = np.zeros(groups.size, np.intp)
    place[known] = np.arange(count)
    return f(part.system, place[own][part.groups.codes[part.rows]])


@np.errstate(all="ignore")
def _require_fixed_size(scores: _CellScores, route: Windowed, data: Any) -> None:
    """`counts.require_fixed_size`. It takes passes only if the sample shows that ψ reads the number of rows."""
    beta, added = scores.whole.beta, 1 + data.n // _ADDED_ROWS
    if (longer := route.lengthened(data, beta, added)) is None:
        return
    slope = (System(longer, data).total(beta) - System(route, data).total(beta)) / added
    count = len(scores.cells.values)

    def sums(system: System, cells: Array) -> tuple[Array, Array]:
        totals = SystemScores(System(system.route, system.data), beta).totals(Groups(cells, count))[0]
        return totals, np.bincount(cells, minlength=count)

    totals, sizes = scores.add(sums)
    require_harmless_size(System(route, data), beta, totals, sizes, slope)


def collapse(scores: SystemScores, columns: Any) -> tuple[Scores, dict[str, Array]]:
    """`Data.collapse`, in one pass."""
    system, root = scores.system, scores.root
    by_row = not any(role.startswith(("cluster", "psu")) for role in columns)  # each row is a sampling unit
    data: Any = system.data
    if by_row and data.nobs != data.size and data.summary.n < data.summary.stored:
        refuse_unknown_copies()
    width = system.route.arrangement.q if system.left is None else len(system.left)
    cells: Cells = _add(scores, columns, partial(_collapse, scores.beta, scores.centre, width, by_row))
    if root is not None and root.sealed:
        root.require_same(scale_rows(cells.values, cells.copies).sum(axis=0))
    collapsed = _CellScores(scores, cells, columns)
    if root is not None and not by_row and isinstance(system.route, Windowed):
        _require_fixed_size(collapsed, system.route, system.data)
    return collapsed, {
        role: pd.Categorical(labels) if is_categorical(column) else labels  # which says that they are meant
        for (role, column), labels in zip(columns.items(), cells.labels, strict=True)
    }
