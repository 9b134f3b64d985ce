"""Sums over rows inside a ψ on Dask data. Stacked, they need no more than a partition at a time."""

from __future__ import annotations

from esteq._types import Array
from esteq.compiler.plain.psi import Psi
from esteq.compiler.trace.recording import unless_unrecordable
from esteq.dask.data import CHECKED_ROWS, DaskData
from esteq.dask.route import Windowed, bound
from esteq.errors import PsiError
from esteq.system.build import choose_route
from esteq.system.stacking import stacked_route, weights_refusal


def equations_with_sums(rows: DaskData, psi: Psi, beta: Array) -> Windowed:
    """`rows.equations`, with those of any sums in ψ. The sample shows which there are."""
    try:
        return rows.equations(psi, beta)
    except PsiError:
        few = bound(psi, *rows.few(max(CHECKED_ROWS, 4 * psi.equations)))
        in_memory = unless_unrecordable(choose_route, few, beta)
        if in_memory is None or (stacked := stacked_route(in_memory, beta)) is None:
            raise
    if rows.counts is not None:
        raise weights_refusal(stacked)
    return rows.equations(stacked.psi, stacked.start)
