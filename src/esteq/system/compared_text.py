"""Refuse missing text or dates that ψ compares, and so counts as unlike every other value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.agreement import AGREEMENT
from esteq.compiler.plain.psi import Psi
from esteq.data.gaps import Gaps, gaps_in
from esteq.data.rows import Rows
from esteq.errors import InputError
from esteq.linalg.matrices import dense


def take_part(scores: Array) -> Array:
    """The rows that are not zero in every equation with data. The others have left themselves out."""
    has_data = (scores != scores[:1]).any(axis=0)
    return np.logical_or.reduce(scores[:, has_data] != 0, axis=1)


def require_no_compared_text(psi: Psi, scores: Callable[[], Any], rows: Array | None) -> None:
    """It is so if one of these `rows` of `scores` changes when each comparison with its gap is turned round."""
    gappy = {name: x for name, x in psi.columns(read=True) if x.ndim == 1 and gaps_in(x).any()}
    if not gappy:
        return
    gaps = Gaps()
    with gaps.run():
        actual = dense(scores()).copy()
    for name, column in gappy.items():
        if len(column) != len(actual) or not gaps.was_compared(column):
            continue
        gaps.are_filled = name in psi.filled_nulls
        try:
            with gaps.run(flipped=column):
                other = dense(scores())
        except Exception:  # the answers pick the rows of a group, and a gap is in none
            continue
        # With a NaN, the comparison was what kept the gap out of ψ.
        same = (np.isclose(actual, other, rtol=AGREEMENT, atol=0) | np.isnan(other)).all(axis=1)
        found = np.flatnonzero(gaps_in(column) & ~same & take_part(actual))
        if len(found := found if rows is None else np.intersect1d(found, rows)):
            raise InputError(
                f"{name} is missing in {Rows(len(column), psi.index).label(int(found[0]))}, and it affects psi: a "
                "comparison quietly counts a missing value as unlike every other. Drop those rows, or fill that "
                "column's gaps before it is compared."
            )
