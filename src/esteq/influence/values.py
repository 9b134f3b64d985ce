"""The influence of an estimate that is known by its influence values alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from esteq._types import Array
from esteq._workers import run_all
from esteq.data.base import Data, Span
from esteq.errors import EsteqError
from esteq.influence.base import Influence, Need
from esteq.influence.scores import BLOCK_NUMBERS, Scores
from esteq.linalg.matrices import scale_rows
from esteq.system.pool import map_sum

Refit = Callable[[Array], Array]

_NO_LEVERAGE = "only influence values are known. Use a plain sandwich, such as 'HC0' or 'CR1'"


class SpanBlock:
    """What a `Block` knows from its span alone."""

    def __init__(self, span: Span) -> None:
        self._rows, self.weights, self.freq, _ = span

    @property
    def rows(self) -> Array:
        return np.arange(self._rows.start, self._rows.stop) if isinstance(self._rows, slice) else self._rows


class _ValueBlock(SpanBlock):
    def __init__(self, values: Array, span: Span) -> None:
        super().__init__(span)
        self.scores = scale_rows(values[span.rows], span.weights)


class ValueInfluence(Influence):
    """Estimates whose error is about Σ weightᵢ·freqᵢ·valuesᵢ, with a row of `values` for each stored row.

    An estimate whose values are all zero is fixed. `refit` gives the estimates when the stored rows count so
    many times more. `count` is the k of HC1 and CR1S. `members` marks the rows of each estimate's group.
    """

    def __init__(
        self,
        params: Array,
        values: Array,
        data: Data,
        refit: Refit | None = None,
        count: int | None = None,
        members: Array | None = None,
    ) -> None:
        self.values, self.refit, self.members = values, refit, members
        moves = np.asarray((values if data.kept is None else values[data.kept]).any(axis=0))
        moves[0] |= not moves.any()  # a covariance needs one direction
        moving, k = values if moves.all() else values[:, moves], int(moves.sum())

        def reduce(f: Callable[..., Any], *aligned: Any) -> Any:
            def task(span: Span) -> Any:
                return f(_ValueBlock(moving, span), *(None if a is None else a[span.rows] for a in aligned))

            return map_sum(task, data.spans(max(BLOCK_NUMBERS // k, 4 * k)))

        scores = Scores(data, reduce, k if count is None else count)
        scores.members = None if members is None else members[:, moves]
        super().__init__(scores, params, np.eye(len(params))[:, moves], np.eye(k), np.eye(k), np.zeros(k))
        if refit is None:
            self.lacks = dict.fromkeys(Need, f"{_NO_LEVERAGE}, or Bootstrap(kind='wild').")
        else:
            self.lacks = dict.fromkeys((Need.LEVERAGE, Need.MODEL), f"{_NO_LEVERAGE}, or a Bootstrap.")

    def refits(
        self, multipliers: Callable[[int], Array], count: int, workers: int | None, label: str
    ) -> tuple[Array, dict[int, str]]:
        refit = self.refit
        assert refit is not None
        return each_refit(lambda number: refit(multipliers(number)), len(self.params), count, workers, label)


def each_refit(
    refit: Callable[[int], Array], size: int, count: int, workers: int | None, label: str
) -> tuple[Array, dict[int, str]]:
    """What `Influence.refits` returns, from a function that gives one replicate or raises."""

    def attempt(number: int) -> Array | str:
        try:
            return refit(number)
        except (EsteqError, np.linalg.LinAlgError) as error:
            return str(error)

    results = run_all(attempt, count, workers, label)
    failures = {number: why for number, why in enumerate(results) if isinstance(why, str)}
    return np.array([np.full(size, np.nan) if isinstance(x, str) else x for x in results]), failures
