"""Clusters and surveys on partitioned data.

One pass collapses the rows to *cells*, the distinct combinations of a covariance's labels. The covariance
then runs as it always does, with the cells for its rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.cov.base import Sandwich
from esteq.cov.columns import Column
from esteq.cov.groups import Groups, compact, cross, sum_by
from esteq.cov.scores import Scores
from esteq.cov.variance import Variance
from esteq.engine.limits import require_memory
from esteq.engine.partitioned.census import Part
from esteq.engine.system import System
from esteq.inputs.arrays import as_vector
from esteq.inputs.matrices import scale_rows
from esteq.inputs.pieces import take
from esteq.inputs.rows import Rows


def _grouped(codes: Sequence[Array], n: int, present: Array | None = None) -> Groups:
    ways = [compact(part, present) for part in codes] or [Groups(np.zeros(n, np.intp), 1)]
    return reduce(partial(cross, kept=present), ways)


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
        labels = [_joined(*pair) for pair in zip(self.labels, other.labels, strict=True)]
        require_memory(
            self.values.size + other.values.size, "The sum of psi for each combination of labels", _COARSER
        )
        copies = None if self.copies is None or other.copies is None else np.append(self.copies, other.copies)
        both = Cells(
            labels,
            np.concatenate([self.values, other.values]),
            np.append(self.counted, other.counted),
            copies,
        )
        groups = _grouped([Column(column, "labels").codes for column in labels], len(both.values))
        return both.merged(groups)

    def merged(self, groups: Groups) -> Cells:
        first, counted = groups.first_rows(), np.bincount(groups.codes, self.counted) > 0
        if self.copies is None:
            return Cells(
                [x[first] for x in self.labels], sum_by(groups.codes, self.values, groups.size), counted
            )
        cells, values, copies = _stand_ins(groups, self.values, self.copies)
        return Cells([x[first[cells]] for x in self.labels], values, counted[cells], copies)


_COARSER = "Cluster in fewer dimensions, or at a coarser level."


def _joined(first: Array, second: Array) -> Array:
    alike = first.dtype.kind == second.dtype.kind  # or long integers could be rounded to floats
    return np.concatenate([first, second], dtype=None if alike else object)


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


class _Rows(NamedTuple):
    """What a covariance asks of a system, with cells for rows."""

    n: int
    kept: Array | None
    freq: Array | None
    rows: Rows
    nobs: int
    left: Array | None
    partitioned: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class _CellScores(Scores):
    cells: Cells
    whole: Scores

    def outer(self) -> Array:
        return self.whole.outer()

    def totals(self, *groupings: Groups) -> list[Array]:
        values = scale_rows(self.cells.values, self.cells.copies)
        return [sum_by(groups.codes, values, groups.size) for groups in groupings]


def _collapse(
    scores: Scores, roles: list[str], by_row: bool, number: int, part: Part, *pieces: Any
) -> Cells | None:
    """The cells of one partition. Rows of weight zero, and those that a formula dropped, keep theirs."""
    whole: Any = scores.system
    local: System | None = whole.on(number, part)
    columns = [Column(piece, role, part.kept) for role, piece in zip(roles, pieces, strict=True)]
    stored = part.stored
    rows = slice(None) if part.kept is None else part.kept
    copies, counted = np.ones(stored), np.zeros(stored, bool)
    copies[rows] = 1 if part.freq is None else part.freq
    counted[part.in_piece(part.counted)] = True
    for column in columns:
        if local is not None:
            column.align(column.codes, column.codes < 0, local)
        copies[column.codes < 0] = 0
    if not copies.any():
        return None
    present = None if copies.all() else np.flatnonzero(copies)
    groups = _grouped([column.codes for column in columns], stored, present)
    first = groups.first_rows(present)
    labels = [as_vector(take(piece, first), role) for role, piece in zip(roles, pieces, strict=True)]
    counted = np.bincount(groups.codes, counted, groups.size) > 0
    own = local and Scores(
        local, partial(local.reduce, scores.beta), scores.k, scores.beta, centre=scores.centre
    )
    width = whole.route.arrangement.q if whole.left is None else len(whole.left)
    if not by_row:
        totals = (
            own.totals(Groups(groups.codes[rows], groups.size))[0] if own else np.zeros((groups.size, width))
        )
        return Cells(labels, totals, counted)
    values, used = np.zeros((stored, width)), slice(None) if present is None else present
    values[rows] = own.gather() if own else 0
    cells, values, copies = _stand_ins(Groups(groups.codes[used], groups.size), values[used], copies[used])
    return Cells([column[cells] for column in labels], values, counted[cells], copies)


def by_cells(covariance: Sandwich, scores: Scores, *, by_row: bool = False) -> Variance:
    """`covariance._spread` on partitioned scores. With `by_row`, each row is a sampling unit."""
    system: Any = scores.system
    columns = {role: column.given() for role, column in covariance._columns.items()}
    cells: Cells = system.dataset.add(partial(_collapse, scores, list(columns), by_row), columns)
    if scores.root is not None and scores.root.sealed:
        scores.root.require_same(scale_rows(cells.values, cells.copies).sum(axis=0))
    n, kept = len(cells.values), None if cells.counted.all() else np.flatnonzero(cells.counted)
    rows: Any = _Rows(n, kept, cells.copies, Rows(n), system.nobs, system.left)
    collapsed = _CellScores(
        rows, scores.reduce, scores.k, scores.beta, scores.root, cells=cells, whole=scores
    )
    return covariance.with_columns(dict(zip(columns, cells.labels, strict=True)))._spread(collapsed)
