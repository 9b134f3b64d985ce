"""Least squares on the effects alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.effects import Effects, shared_groups
from esteq.data.groups import sum_by
from esteq.errors import ConvergenceError
from esteq.linalg.cross_table import CrossTable, Weight
from esteq.linalg.graph_solver import Unsolved


def residuals(columns: Array, table: CrossTable, lefts: Sequence[Any], rights: Sequence[Any]) -> Array:
    """Columns less their fit by the effects, where a cell's weight in the table is `lefts[f] * rights[g]`."""
    matrix = columns.reshape(len(columns), -1)
    sums = [
        sum_by(groups.codes, matrix * np.reshape(left, (-1, 1)), groups.size)
        for groups, left in zip(table.factors, lefts, strict=True)
    ]
    try:
        fitted = table.solve(sums)
    except Unsolved:
        raise ConvergenceError("The linear equations of the effects did not converge.") from None
    for groups, right, by_level in zip(table.factors, rights, fitted, strict=True):
        matrix = matrix - by_level.take(groups.codes, axis=0) * np.reshape(right, (-1, 1))
    return matrix.reshape(columns.shape)


def partial_out(
    columns: Array,
    effects: Mapping[Any, Effects],
    weights: Array | None = None,
    times: Mapping[Any, Array] | None = None,
) -> Array:
    """The residuals of weighted least squares on the effects, some of which are multiplied by `times`."""
    rights: list[Any] = [np.asarray(times[key], float) if times and key in times else 1.0 for key in effects]
    plain = 1.0 if weights is None else weights
    lefts = [plain if isinstance(right, float) else plain * right for right in rights]
    cells: dict[tuple[int, int], Weight] = {}
    for f, g in combinations_with_replacement(range(len(rights)), 2):
        cells[f, g] = cells[g, f] = lefts[f] if isinstance(rights[g], float) else lefts[f] * rights[g]
    return residuals(np.asarray(columns, float), CrossTable(shared_groups(effects), cells), lefts, rights)
