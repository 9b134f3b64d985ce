"""Refuse a second sample among the arguments of ψ, whose error the sandwich would leave out.

An argument without ψ's rows may be a known constant. It is a sample if ψ treats its rows as one: it is
the same with them in another order or with each of them twice, it changes when one of them is repeated, and
their values are not the nodes of a grid.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.agreement import agree, departure, nudged
from esteq.compiler.plain.arguments import held
from esteq.compiler.plain.psi import Psi
from esteq.compiler.plain.returns import TWO_SAMPLES, Arrangement
from esteq.data.arrays import NUMERIC, Table, as_data, is_sparse
from esteq.errors import PsiError, listing
from esteq.linalg.matrices import dense
from esteq.system.changes import Inputs, is_continuous, is_grid

_FEWEST = 5  # rows in a sample
_MOVED = 1e-9  # of an equation's typical size, which is far above rounding


def _columns(value: Any, axis: int) -> Iterator[Array]:
    """Those that could hold observations, as numbers. Text whose values seldom repeat holds names."""
    value = as_data(value)  # a frame inside a list or an object is still the user's own
    if is_sparse(value):
        value, axis = value.sum(axis=1 - axis), 0
    for array in (
        map(value.column, value.columns) if isinstance(value, Table) else [np.moveaxis(value, axis, 0)]
    ):
        for column in array.reshape(len(array), -1).T:
            if column.dtype.kind in NUMERIC:
                yield np.nan_to_num(column, nan=np.fmin.reduce(column))
            elif 2 * (codes := np.unique(column.astype(str), return_inverse=True)[1]).max() < len(codes):
                yield codes


def _is_rough(column: Array) -> bool:
    """Whether distinct values go up and down as measurements do, two times in three, and no weights of nodes do."""
    turns = int(np.count_nonzero(np.diff(np.diff(column.astype(float)) > 0)))
    return 2 * min(turns, len(np.unique(column))) > len(column)


def _is_sample(inputs: Inputs, columns: list[Array], beta: Array, arrangement: Arrangement) -> bool:
    grids = [is_grid(column) for column in columns]
    has_nodes = any(grid and is_continuous(x) for grid, x in zip(grids, columns, strict=True))
    if all(grids) or (has_nodes and not any(map(_is_rough, columns))):
        return False  # what goes with the nodes of a grid is their weights

    def on(rows: Array) -> Array | None:
        try:
            return dense(inputs.only(rows).matrix(beta, arrangement)).copy()
        except Exception:  # ψ insists on their order or their number
            return None

    every, varied = np.arange(inputs.rows), columns[grids.index(False)]
    if (actual := on(every)) is None:
        return True  # a copy of ψ does not run, so nothing shows them to be constants
    alike = (on(rows) for rows in (np.roll(every[::-1], inputs.rows // 3), every.repeat(2)))
    if not any(other is not None and agree(actual, other) for other in alike):
        return False
    for row in (varied.argmax(), varied.argmin()):
        other = on(np.sort(np.r_[every, [row] * inputs.rows]))
        other = on(np.full(inputs.rows, row)) if other is None else other
        if other is None or np.count_nonzero(departure(actual, other) > _MOVED) > 1:
            return True
    return False


def require_one_sample(psi: Psi, beta: Array, arrangement: Arrangement) -> None:
    """The first sample has ψ's rows, or else is the longest argument, from which ψ makes a row for each group."""
    first = arrangement.n, max(arrangement.n, psi.n_data or 0)
    others: dict[int, dict[str, list[Array]]] = defaultdict(dict)
    for name, value in zip(psi.arguments, psi.data, strict=True):
        for item in held(value, arrangement.n):
            if item.shape[0] in first or arrangement.n in item.shape:
                continue
            is_wide = isinstance(item, np.ndarray) and len(item) < _FEWEST  # as a tuple of columns is
            axis = int(np.argmax(item.shape)) if is_wide else 0
            if item.shape[axis] >= _FEWEST:
                others[item.shape[axis]].setdefault(name, []).extend(_columns(item, axis))
    for rows, arguments in others.items():
        columns = [column for own in arguments.values() for column in own]
        if columns and _is_sample(Inputs(psi, rows), columns, nudged(beta), arrangement):
            raise PsiError(
                f"The {arrangement.n} rows of psi depend on other rows: a statistic of the {rows} in "
                f"{listing(arguments)}. The error of a second sample would be ignored. {TWO_SAMPLES}\n"
                "If they are simulated draws, which have an error too, give each row draws of its own, in an array "
                "of shape (rows, draws). Only if they are known exactly, let psi close over them."
            )
