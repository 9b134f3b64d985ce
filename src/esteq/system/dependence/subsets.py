"""Rows are independent if ψ gives the same ones when the rest of the data is taken away.

Each function here returns True if it has shown that, False if the rows differ, and None if ψ does not run.
False is no verdict: a lag or `len(y)` changes the rows too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.agreement import agree
from esteq.compiler.plain.returns import Arrangement
from esteq.linalg.matrices import dense
from esteq.system.changes import Inputs, is_continuous

_SCRAMBLE = 0x61C8864680B583EB  # Knuth's multiplicative hash: 2⁶⁴ over the square of the golden ratio
_MOST_HALVES = 16  # which tell 12,870 units apart; with more, few pairs are never parted
_SAME_ROW = 1e-9  # in units of the equations' typical sizes: far above rounding, and far below 1 / n
_NEAR_THE_CUT = 0.2  # the share of rows that lags may change when a series is cut in two


def halves(units: Array) -> Iterator[Array]:
    """Masks of half of the units, such that for any two, some mask has the first and not the second.

    `units` are numbered from zero. Each gets a different set of half of the masks (a Sperner family).
    """
    size = units.max() + 1
    count = next((k for k in range(2, _MOST_HALVES) if math.comb(k, k // 2) >= size), _MOST_HALVES)
    words = np.flatnonzero(np.bitwise_count(np.arange(2**count)) == count // 2)
    words = np.resize(np.random.default_rng(0).permutation(words), size)[units]
    return filter(np.any, (words >> bit & 1 == 1 for bit in range(count)))


def rows_stand_alone(inputs: Inputs, arrangement: Arrangement, beta: Array, actual: Array) -> bool | None:
    """Whether each half of the rows keeps its ψ, in reverse order, when the other half is gone: three calls.

    The places left are filled with new rows, which have one row's labels and the next one's measurements. So
    `len(y)` stays as it is, and every group gets a new member. That leaves the share of ones in an indicator as
    it was about one time in ten, so the last call fills the places with copies of one row.
    """
    if inputs.rows != arrangement.n:
        return False
    turns = np.arange(arrangement.n)
    chosen = (turns + 1) ** 2 * _SCRAMBLE < 0  # the product wraps round

    def keeps(half: Array, mode: Literal["wrap", "clip"] = "wrap") -> bool:
        labels, measures = half.take((turns, turns + (turns >= len(half))), mode=mode)
        psi = inputs.changed(lambda x: x.take(measures if is_continuous(x, None) else labels, 0), labels)
        return agree(actual.take(half, 0), dense(psi.matrix(beta, arrangement)[: len(half)]))

    try:
        return keeps(turns[chosen][::-1]) and keeps(turns[~chosen][::-1]) and keeps(turns[chosen], "clip")
    except Exception:
        return None


def _in_two_parts(inputs: Inputs, beta: Array, chosen: Array, actual: Array) -> tuple[Array, Array] | None:
    """One number for each row of ψ, sorted: on all the data, and on the `chosen` rows and the others apart."""
    try:
        parts = [
            inputs.only(np.flatnonzero(mask)).rows_at(beta, actual.shape[1]) for mask in (chosen, ~chosen)
        ]
    except Exception:
        return None
    typical = abs(actual).mean(axis=0)
    mixture = np.cos(np.arange(len(typical)) ** 2) / np.where(typical > 0, typical, 1)
    return np.sort(actual @ mixture), np.sort(np.concatenate(parts) @ mixture)


def units_stand_alone(inputs: Inputs, beta: Array, actual: Array, units: Array | None) -> bool | None:
    """Whether ψ gives the same rows, in whatever order, however the units are split in two.

    The rows keep their order and their values, so the data pass any check that ψ makes of those.
    """
    if units is None or len(units) != inputs.rows:
        units = np.arange(inputs.rows)
    for chosen in halves(np.unique(units, return_inverse=True)[1]):
        if (found := _in_two_parts(inputs, beta, chosen, actual)) is None:
            return None
        if found[0].shape != found[1].shape or not np.allclose(*found, rtol=_SAME_ROW, atol=_SAME_ROW):
            return False
    return True


def ends_stand_alone(inputs: Inputs, beta: Array, actual: Array) -> bool | None:
    """Whether the data before a cut and those after it give the rows of ψ, but for those near the cut."""
    middle = inputs.rows // 2
    for cut in (middle, middle + 1):  # at one cut, both parts may have the same share of ones by chance
        if (found := _in_two_parts(inputs, beta, np.arange(inputs.rows) < cut, actual)) is None:
            return None
        whole, parts = found
        lost = parts.searchsorted(whole - _SAME_ROW) == parts.searchsorted(whole + _SAME_ROW)
        if lost.sum() > _NEAR_THE_CUT * np.count_nonzero(whole):
            return False
    return True
