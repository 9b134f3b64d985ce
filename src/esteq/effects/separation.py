"""Leave out the rows that infinite effects fit exactly, as in a Poisson or logit group of zeros.

A row *fades* if its ψ and its slopes go to zero as some effects run off. One level's effect may do that, or a
combination of levels none of which is separated alone (Correia, Guimarães and Zylkin, 2019).
"""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.base import Data
from esteq.effects.chunks import Chunk
from esteq.effects.state import State
from esteq.linalg.matrices import scale_rows

FADED = 1e-10  # the share of ψ that may be left at its limit; further on, it may round to zero or to NaN
GRADUAL = 0.01  # Newton's first step leaves more than this share of a tail, and none of a finite root
_SPENT = 1e-8  # of the usual size of ψ and of its slopes, below which a row no longer links its levels
_FAR = 48.0  # Newton's steps, which leave e⁻⁴⁸ of a tail
_SETTLED = 0.01  # the change in a row's ψ over those steps, beside the usual size, if the row takes no part


class AllSeparated(FloatingPointError):
    """No row is left."""


def _sizes(chunk: Chunk) -> Array:
    """For each row: the size of ψ in each equation, and then that of its slopes."""
    slopes = sum(abs(term.whole_left) for term in chunk.terms)
    return np.hstack([abs(chunk.whole_scores), slopes])


def _without(state: State, rows: Array, copies: Array, **changes: Any) -> State:
    data = state.data.without(rows, round(copies.sum()))
    if not data.size:
        raise AllSeparated
    return state.on(data, **changes)


def _joined(found: list[tuple[Array, ...]]) -> list[Array]:
    return [np.concatenate(parts) for parts in zip(*found, strict=True)]


def without_levels(state: State, f: int, signs: Array) -> State:
    """Hold the levels with a sign where ψ has its limit, and leave out the rows that no other equation needs."""
    is_infinite, alpha = signs != 0, state.alphas[f]

    def rows_of(chunk: Chunk) -> list[tuple[Array, ...]]:
        if not (marked := is_infinite[chunk.codes[f]]).any():
            return []
        chunk = chunk.only(marked)
        return [(chunk.positions, chunk.copies, _sizes(chunk))]

    at_limit = state.on_levels(f, is_infinite)
    usual = 0.0 if is_infinite.all() else np.median(alpha[~is_infinite])
    rows, copies, after = _joined(at_limit.reduce(rows_of))
    *_, before = _joined(at_limit.with_effects(f, np.where(is_infinite, usual, alpha)).reduce(rows_of))
    spent = (after <= FADED * np.nan_to_num(before).max(axis=0)).all(axis=1)
    every = {**state.signs, f: signs + state.signs.get(f, 0)}
    return _without(state, rows[spent], copies[spent], signs=every, holds=state.holds or not spent.all())


def without_faded_rows(state: State) -> State | None:
    """Leave out the rows that are at their limit already, or give None if there are none.

    ψ and its slopes are rounding there, and no other row holds their effects in place.
    """
    table, totals, nobs = state.bread.table, state.totals, state.data.nobs
    own = {id(x): x for (f, g), x in table.weights.items() if f == g and not isinstance(x, float)}
    if not any((size := abs(weights)).min() <= _SPENT * size.mean() for weights in own.values()):
        return None
    null = table.null_vector
    usual_scores = np.sqrt(totals.squares / nobs), totals.sizes / nobs
    usual_slopes = state.bread.sizes[0] / nobs**0.5, [abs(x).sum() / nobs for x in table.diagonals]
    limits = _SPENT * np.concatenate([*usual_scores, *usual_slopes])

    def faded(chunk: Chunk) -> list[tuple[Array, ...]]:
        shifts = np.array([chunk.shifts(term, null) for term in chunk.terms])
        is_free = (abs(shifts.sum(axis=1)) > _SETTLED * abs(shifts).sum(axis=1)).any(axis=0)
        marked = is_free & (scale_rows(_sizes(chunk), chunk.weights) <= limits).all(axis=1)
        return [(chunk.positions[marked], chunk.copies[marked])]

    rows, copies = _joined(state.reduce(faded))
    return _without(state, rows, copies) if len(rows) else None


def without_fading_rows(state: State) -> State | None:
    """Leave out the rows that fade along Newton's step while the others stay as they are; None if none do."""
    step, totals, nobs = state.effects_step(), state.totals, state.data.nobs
    evaluators = [state.stepped(step, times).evaluator() for times in (0, 1, _FAR)]
    usual, p = np.append(np.sqrt(totals.squares / nobs), totals.sizes / nobs), len(state.beta)
    length = state.equations.chunk_rows

    def in_part(part: Data) -> list[tuple[Array, ...]]:
        sources = [evaluate(part) for evaluate in evaluators]
        found: list[tuple[Array, ...]] = []
        for span in part.spans(length):
            chunks = [Chunk(source, span) for source in sources]
            here, stepped, far = (chunk.whole_scores for chunk in chunks)
            with np.errstate(all="ignore"):
                first, last = stepped[:, p:] / here[:, p:], far[:, p:] / here[:, p:]
            fades = ((first > GRADUAL) & (first < 1) & (last >= 0)).any(axis=1)
            fades &= (abs(far) <= FADED * abs(here)).all(axis=1)
            stays = (abs(far - here) <= _SETTLED * usual + abs(here))[~fades].all()
            found.append((chunks[0].positions[fades], chunks[0].copies[fades], np.array([stays])))
        return found

    rows, copies, stays = _joined(state.data.map_reduce(in_part))
    return _without(state, rows, copies) if len(rows) and stays.all() else None
