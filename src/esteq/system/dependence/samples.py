"""Refuse a second sample among the arguments of ψ, whose error the sandwich would leave out.

An argument without ψ's rows may be a known constant. It is a sample if ψ treats its rows as one: their
order does not matter, how often each occurs does, and their values are not the nodes of a grid.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.agreement import agree, departure, nudged
from esteq.compiler.arguments import held
from esteq.compiler.psi import Psi
from esteq.compiler.returns import Arrangement
from esteq.data.arrays import NUMERIC, Table
from esteq.errors import PsiError, listing
from esteq.linalg.matrices import dense
from esteq.system.changes import Inputs, is_continuous, is_grid

_FEWEST = 5  # rows in a sample
_MOVED = 1e-9  # of an equation's typical size, which is far above rounding


def _columns(value: Any) -> Iterator[Array]:
    arrays = map(value.column, value.columns) if isinstance(value, Table) else [np.asarray(value)]
    for array in arrays:
        if array.dtype.kind in NUMERIC:
            yield from array.reshape(len(array), -1).T


def _is_sample(inputs: Inputs, columns: list[Array], beta: Array, arrangement: Arrangement) -> bool:
    grids = [is_grid(column) for column in columns]
    if all(grids) or any(grid and is_continuous(x) for grid, x in zip(grids, columns, strict=True)):
        return False  # what goes with the nodes of a grid is their weights

    def on(rows: Array) -> Array:
        return dense(inputs.changed(lambda column: column[rows]).matrix(beta, arrangement)).copy()

    every, varied = np.arange(inputs.rows), columns[grids.index(False)]
    try:
        actual = on(every)
        if not agree(actual, on(np.roll(every[::-1], inputs.rows // 3))):
            return False
        repeated = (np.r_[every, [row] * inputs.rows] for row in (varied.argmax(), varied.argmin()))
        return any(np.count_nonzero(departure(actual, on(rows)) > _MOVED) > 1 for rows in repeated)
    except Exception:  # ψ insists on their order or their number, as it does not with a sample
        return False


def require_one_sample(psi: Psi, beta: Array, arrangement: Arrangement) -> None:
    others: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, value in zip(psi.arguments, psi.data, strict=True):
        for item in held(value, arrangement.n):
            if (rows := item.shape[0]) != arrangement.n and rows >= _FEWEST:
                others[rows].setdefault(name, []).append(item)
    for rows, arguments in others.items():
        columns = [column for items in arguments.values() for item in items for column in _columns(item)]
        if columns and _is_sample(Inputs(psi, rows), columns, nudged(beta), arrangement):
            raise PsiError(
                f"The {arrangement.n} rows of psi depend on other rows: a statistic of the {rows} in "
                f"{listing(arguments)}. If those are a second sample, its error would be ignored: join the samples, "
                "with an indicator, and give each its equation, as in first * (y - t[0]), (1 - first) * (y - t[1]). "
                "If they are simulated draws, which have an error too, give each row draws of its own, in an array "
                "of shape (rows, draws). Only if they are known exactly, let psi close over them."
            )
