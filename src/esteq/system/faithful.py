"""Compare the record of ψ with the function that it was made from, in every row."""

from __future__ import annotations

from functools import cache

import numpy as np

from esteq._types import Array
from esteq.compiler.passes import Want, blocks
from esteq.compiler.plain.agreement import agree, nudged
from esteq.compiler.unrecorded.secants import mixture
from esteq.system.recorded import Recorded

_CHECKED_ENTRIES = 2**18  # of ψ in a block that is checked, which then stays in cache
_FEW_ENTRIES = 40_000  # of ψ; fewer are compared one by one as quickly
_MOVED = 1e-5  # relative; a move whose effect on ψ is far above the tolerance of the comparison
_SAME_SUM = 1e-11  # relative; a row that is off by a billionth of its size moves a block's sum by more


@cache
def _irregular_weights(bits: int) -> Array:
    return mixture(2**bits)


def _matches_by_blocks(route: Recorded, beta: Array) -> bool:
    """Compare every row, with ψ called on one block at a time, so that the (n, q) array is never built.

    The rows are compared through a sum with irregular weights (Freivalds 1977), which the record gives cheaply.
    False means only that this did not show it: a ψ that uses len(y) is another function on a block.
    """
    n, q = route.arrangement.n, route.arrangement.q
    count = max(1, n // max(min(route.block_rows, _CHECKED_ENTRIES // q), 4 * q))
    if route.psi.n_data != n or n * q < _FEW_ENTRIES or n < 8 * q or route.name != "factored":
        return False
    point, weights = route.at(beta), _irregular_weights((n // count).bit_length())
    for rows in (slice(n * i // count, n * (i + 1) // count) for i in range(count)):
        try:
            plain = route.psi.on_rows(rows).arranged(beta)[1]
        except Exception:  # ψ needs all the rows
            return False
        some = weights[: rows.stop - rows.start]
        if plain.shape != (len(some), q):
            return False
        total = some @ plain
        close = abs(point.sums(rows, some, Want()).total - total) <= _SAME_SUM * abs(total)
        if not ((close & np.isfinite(total)).all() or agree(plain, point.scores(rows))):
            return False
    return True


def _matches(route: Recorded, beta: Array) -> bool:
    """Whether the record gives what the user's function gives, in every row."""
    if _matches_by_blocks(route, beta):
        return True
    returned = [value for _, value in route.psi.blocks(beta)]
    if tuple(value.shape for value in returned) != route.arrangement.shapes:
        return False
    plain, point = route.arrangement.matrix(returned), route.at(beta)
    return all(
        agree(plain[rows], point.scores(rows)) for rows in blocks(route.arrangement.n, route.block_rows)
    )


def is_faithful(route: Recorded, beta: Array) -> bool:
    """Whether the record matches at `beta`, or else beside it, since at a perfect fit or on a jump rounding decides.

    A record that took a parameter for a constant still matches where it was made, so each must have moved.
    """
    shown = len(beta) - route.psi.hidden  # the user's code never sees the parameters of stacked sums
    moved = np.count_nonzero((abs(beta - route.recorded_at(beta)) > _MOVED * abs(beta))[:shown])
    if not (moved and _matches(route, beta)):
        return _matches(route, nudged(beta))
    try:
        return moved == shown or _matches(route, nudged(beta))
    except Exception:  # ψ allows no other value of a parameter that is held fixed
        return True
