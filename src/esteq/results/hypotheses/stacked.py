"""The equations of a stack away from its estimates, from the `Influence` of each independent source.

Its parameters are the stack's own estimates, followed by the shift of its directions from the fits' estimates.
Estimates without equations, such as published ones, keep their covariance: their score test is Fieller's.
"""

from __future__ import annotations

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.choose import estimate
from esteq.cov.resampling import Resampling
from esteq.cov.small_sample import SmallSample
from esteq.cov.survey import Survey
from esteq.errors import CovarianceError
from esteq.influence.base import Influence
from esteq.influence.joint import JointInfluence, block_diagonal
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import or_one
from esteq.linalg.rank import square_root
from esteq.results.hypotheses.equations import NullEquations, Source
from esteq.results.hypotheses.restricted import STEPS_FROM_NEARBY, Restriction
from esteq.results.selection import one_array
from esteq.solve.loop import Step, iterate


class _Point(NamedTuple):
    beta: Array
    step: Step


def _metric(influence: Influence) -> Array:
    """The covariance in which each fit moves under a restriction as it would alone, and no other moves with it."""
    if isinstance(influence, JointInfluence):
        return block_diagonal([_metric(part.influence) for part in influence.parts])
    if isinstance(information := influence.information(), str):
        return influence.plain
    return information * np.vdot(square_root(information).inverse, influence.plain) / influence.k


def _in_part(own: Influence, shift: Array) -> Influence | None:
    """Joined fits at other parameters, where those without smooth equations keep their scores and are linear."""
    if not isinstance(own, JointInfluence):
        return None
    parts, any_moved = [], False
    for part, span in zip(own.parts, own.spans, strict=True):
        influence = part.influence
        if moved := influence.at(influence.params + influence.basis @ shift[span]):
            any_moved = True
        else:
            moved = copy(influence)
            moved.total = -influence.bread @ shift[span]
        parts.append(replace(part, influence=moved))
    return JointInfluence(parts, own.data) if any_moved else None


def _can_move(own: Influence) -> Array:
    """Marks the directions of the fits that have smooth equations."""
    each = [part.influence for part in own.parts] if isinstance(own, JointInfluence) else [own]
    return np.repeat([one.at(one.params) is not None for one in each], [one.k for one in each])


def _follows_scores(covariance: Covariance) -> bool:
    is_resampled = isinstance(covariance, Resampling) and not isinstance(covariance, SmallSample)
    return not (covariance.model_based or is_resampled)


class StackEquations(NullEquations, Restriction):
    """Under restrictions C, Σψ has the slack A·M·Cᵀ, for the `_metric` M: for a likelihood, Lagrange's condition."""

    def __init__(self, stack: Any) -> None:
        if stack._noise is not None or stack._recipe_is_lost:
            raise CovarianceError(
                "This stack holds new observations, or functions that a pickle did not keep, so it has no equations "
                "for them. Stack the fits themselves, and give the test a function of those."
            )
        self.sources = [Source(*source) for source in stack._independent()]
        self._k = k = stack._contrast.shape[1]
        point = np.append(stack._point, np.zeros(k))
        self.estimate = stack._with(
            point, _contrast=np.vstack([stack._contrast, np.eye(k)]), _layout=one_array(point.shape),
            _labels=[*stack.names, *range(k)], _scale=None, _drift=None,
        )  # fmt: skip
        self._matrix = stack._variance.matrix
        self._metric, self._bread, linear = self._matrix.copy(), np.eye(k), []
        for places, influence, _, _ in self.sources:
            if influence is not None:
                influence.scores.reduce(lambda block: None)  # which refuses data that have changed
                if isinstance(influence, JointInfluence) and any(part.feed for part in influence.parts):
                    raise CovarianceError(
                        "A fit in this stack was given earlier estimates, whose error this test would leave out. "
                        "Use wald or conf_int, or stack the equations of both steps in one psi."
                    )
                own = np.ix_(places, places)
                self._metric[own], self._bread[own] = _metric(influence), influence.bread
                linear.append(influence.deletion_is_linear)
        self.is_linear = all(linear)

    def restriction(self, named: list[int] | None) -> Restriction:
        return self

    def contrasts(self, rows: Array) -> Array:
        return rows @ self.estimate._contrast

    def bounds(self, place: int) -> tuple[float, float]:
        """Those of the member's parameter that this estimate is: it has its value, and moves as it does."""
        value, moves = self.estimate._point[place], self.estimate._contrast[place]
        for places, own, _, _ in self.sources:
            if own is not None and not np.delete(moves, places).any():
                for same in np.flatnonzero((own.params == value) & (own.basis == moves[places]).all(axis=1)):
                    return tuple(own.bounds()[:, same])
        return super().bounds(place)

    def influences(self, beta: Array) -> list[Influence | None]:
        shift = beta[-self._k :]
        return [own and own.at(own.params + own.basis @ shift[places]) for places, own, _, _ in self.sources]

    def _moved(self, beta: Array) -> list[Influence | None]:
        """`influences`, with as much of each source as can be moved."""
        shift, pairs = beta[-self._k :], zip(self.sources, self.influences(beta), strict=True)
        return [moved or (own and _in_part(own, shift[places])) for (places, own, _, _), moved in pairs]

    @cached_property
    def _factors(self) -> Array:
        """By which the stack's errors exceed those of its covariance alone, as where a member counts its effects."""
        factors = np.ones(self._k)
        for (places, _, covariance, declared), moved in zip(
            self.sources, self._moved(self.estimate._point), strict=True
        ):
            if moved is not None and _follows_scores(covariance):
                alone = estimate(covariance, moved, False, declared).matrix.diagonal()
                factors[places] = np.sqrt(or_one(abs(self._matrix.diagonal()[places])) / or_one(abs(alone)))
        return factors

    def _linearised(self, beta: Array, influences: list[Influence | None]) -> tuple[Array, Array]:
        """Σψ and the inverse of the bread. A source without equations is linear."""
        total, inverse = -self._bread @ beta[-self._k :], np.eye(self._k)
        for (places, own, _, _), moved in zip(self.sources, influences, strict=True):
            if moved is not None:
                total[places] = moved.total
            if own is not None:
                inverse[np.ix_(places, places)] = (moved or own).inverse
        return total, inverse

    def score(self, beta: Array, rows: Array) -> tuple[Array, Array]:
        influences, matrix = self._moved(beta), self._matrix.copy()
        total, inverse = self._linearised(beta, influences)
        for (places, own, covariance, declared), moved in zip(self.sources, influences, strict=True):
            if moved is not None and _follows_scores(covariance):
                factors = np.outer(self._factors[places], self._factors[places])
                matrix[np.ix_(places, places)] = factors * estimate(covariance, moved, False, declared).matrix
            elif own is not None:  # its variance is that at the estimates, and so must its bread be
                inverse[np.ix_(places, places)] = own.inverse
        contrasts = self.contrasts(rows)
        return contrasts @ inverse @ total, contrasts @ matrix @ contrasts.T

    def score_df(self, rows: Array) -> float:
        """A variance that is kept at every null value does not bound the statistic, so it needs Student's t."""
        contrasts = self.contrasts(rows).copy()
        for places, own, covariance, _ in self.sources:
            if own is not None and _follows_scores(covariance) and not isinstance(covariance, Survey):
                contrasts[:, places[_can_move(own)]] = 0
        return float(self.estimate._variance.dfs(contrasts).min()) if contrasts.any() else np.inf

    def moves(self, rows: Array) -> Array:
        return self.estimate._contrast @ self._metric @ self.contrasts(rows).T

    def from_nearby(self, rows: Array, start: Array) -> Array:
        contrasts, errors = self.contrasts(rows), or_one(np.sqrt(abs(self._matrix.diagonal())))
        slack = self._bread @ self._metric @ contrasts.T

        def evaluate(beta: Array) -> _Point:
            """Newton's step for Σψ = slack · λ that leaves the contrasts as they are."""
            total, inverse = self._linearised(beta, self._moved(beta))
            free, taken = inverse @ total, inverse @ slack
            shift = free - taken @ Bread(contrasts @ taken).solve(contrasts @ free)
            return _Point(beta, Step(self.estimate._contrast @ shift, abs(shift / errors).max()))

        def is_nearer(point: _Point, step: Step, trial: _Point, fraction: float) -> bool:
            return trial.step.length < step.length

        with np.errstate(all="ignore"):
            found = iterate(evaluate, lambda point: point.step, is_nearer, start, max_steps=STEPS_FROM_NEARBY)
        return found[0].beta
