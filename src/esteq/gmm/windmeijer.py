"""The correction for a weight matrix that is estimated (Windmeijer, 2005, J. Econometrics 126, 25–51).

A step with fixed weights has the influence values Mψᵢ, where M = −(JᵀWJ)⁻¹JᵀW. But the second step's weights
are S⁻¹ at the first estimates β₁, so its own estimates also move with those, by D = ∂β₂/∂β₁. Its influence
values are therefore (M₂ + DM₁)ψᵢ. With ψ taken at β₁, as it is in S, their sum of squares for linear moments is

    V₂ + DV₂ + V₂Dᵀ + DV₁Dᵀ,

which is Windmeijer's formula. Further steps repeat the recursion, and its limit is (I − D)⁻¹Mψᵢ.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np

from esteq._types import Array
from esteq.cov.independent import HC0
from esteq.gmm.distance import Minimum
from esteq.gmm.steps import Steps
from esteq.influence.root import scores_at
from esteq.linalg.matrices import dense, gram, scale_rows
from esteq.solve.root import Root
from esteq.system.recorded import Recorded
from esteq.system.route import Factors, Partial, Point, Selection, Want
from esteq.system.system import Block

# In standard errors. The error of a central difference is then under a millionth of D, and far above rounding.
DIFFERENCE = 1e-3


def corrected(root: Root, run: Steps, minima: Sequence[Minimum], *, iterated: bool) -> Root:
    """The root with scores that its own inverse bread takes to the corrected influence values."""
    matrix, beta = _influence_map(run, minima, iterated)
    minimum, system = minima[-1], root.system
    # This takes a move in the run's directions to the fall in the root's equations that it would cause.
    response = -cast(Array, system.left) @ minimum.jacobian
    centre = scores_at(run.system, beta, centred=run.centred).centre
    route: Any = _Displaced(system.route, beta - root.params, centre)
    system = replace(system, route=route, left=response @ matrix, precise=False)
    total, meat = system.reduce(root.params, _total_and_meat)
    return replace(root, system=system, total=total, meat=meat)


def _total_and_meat(block: Block) -> tuple[Array, Array]:
    """From rows that are already combined, so that nearly collinear moments are never squared."""
    return scale_rows(block.scores, block.freq).sum(axis=0), gram(block.scores, block.freq)


def _influence_map(run: Steps, minima: Sequence[Minimum], iterated: bool) -> tuple[Array, Array]:
    """The matrix from the moments to the influence values, in the run's directions, and where to take them."""
    if iterated:
        last = minima[-1]
        feedback = _sensitivity(run, last.beta, last)
        return np.linalg.solve(np.eye(len(feedback)) - feedback, _fixed_weights_map(last)), last.beta
    matrix = _fixed_weights_map(minima[0])
    for before, after in pairwise(minima):
        matrix = _fixed_weights_map(after) + _sensitivity(run, before.beta, after) @ matrix
    return matrix, minima[-2].beta


def _fixed_weights_map(minimum: Minimum) -> Array:
    return -minimum.parts.inverse @ minimum.whiten


def _sensitivity(run: Steps, beta: Array, minimum: Minimum) -> Array:
    """D, the derivative of `minimum` in the estimates `beta` at which its weights were computed.

    Differences serve every way to estimate S, even one that chooses a bandwidth or prewhitens. They take two
    passes over the rows for each parameter, so the default S is differentiated in one pass instead.
    """

    def shift(beta: Array) -> Array:
        whiten = run.efficient(beta)
        return -run.decompose(whiten @ minimum.jacobian).inverse @ (whiten @ minimum.total)

    axes = minimum.parts.axes
    if _is_sum_of_squares(run):
        whiten = run.efficient(beta)
        weighed_moments = whiten.T @ (whiten @ minimum.total)
        slopes = run.system.reduce(beta, partial(_slopes_of_squares, weighed_moments))
        along_axes = run.decompose(whiten @ minimum.jacobian).inverse @ (whiten @ slopes @ axes)
    else:
        moves = DIFFERENCE * (run.system.directions @ axes).T
        changes = [shift(beta + move) - shift(beta - move) for move in moves]
        along_axes = np.column_stack(changes) / (2 * DIFFERENCE)
    return along_axes @ (minimum.parts.U.T @ minimum.whiten @ minimum.jacobian)


def _is_sum_of_squares(run: Steps) -> bool:
    """Whether S is Σψψᵀ of all the moments, in rows that have exact Jacobians of their own."""
    system, route = run.system, run.system.route
    is_plain = type(run.covariance) is HC0 and not run.centred and run.weighting.random.all()
    has_slopes = isinstance(route, Recorded) and route.name == "factored" and not route.may_jump
    return bool(is_plain and has_slopes and run.weighed is system)


def _slopes_of_squares(vector: Array, block: Block) -> Array:
    """The Jacobian of Σψψᵀv, for a fixed vector v."""
    scores, (lefts, rights, _) = scale_rows(block.scores, block.freq), block.factors
    along = scores @ vector
    terms = [
        (scale_rows(left, along) + scale_rows(scores, left @ vector)).T @ right
        for left, right in zip(lefts, rights, strict=True)
    ]
    return np.sum(terms, axis=0)


class _Displaced:
    """The moments as S saw them: ψ(β + shift), less any `centre`. Every trait is that of the `underlying` ones."""

    def __init__(self, underlying: Any, shift: Array, centre: Array | None) -> None:
        self.underlying, self._shift, self._centre = underlying, shift, centre

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "underlying":  # unset while unpickling
            raise AttributeError(name)
        return getattr(self.underlying, name)

    def at(self, beta: Array) -> Point:
        point = self.underlying.at(beta + self._shift)
        return point if self._centre is None else _Centred(point, self._centre)

    def on(self, *partition: Any) -> _Displaced:
        """The same on one partition of Dask data."""
        return _Displaced(self.underlying.on(*partition), self._shift, self._centre)

    def subsample(self, rows: Array) -> tuple[_Displaced, Array | None] | None:
        cheaper = self.underlying.subsample(rows)
        return cheaper and (_Displaced(cheaper[0], self._shift, self._centre), cheaper[1])


@dataclass(frozen=True, eq=False)
class _Centred:
    point: Point
    centre: Array

    def scores(self, rows: Selection) -> Array:
        return dense(self.point.scores(rows)) - self.centre

    def sums(self, rows: Selection, weights: Array | None, want: Want) -> Partial:
        sums = self.point.sums(rows, weights, want._replace(scores=True))
        scores = dense(sums.scores) - self.centre
        return sums._replace(total=scale_rows(scores, weights).sum(axis=0), scores=scores)

    def factors(self, rows: Selection) -> Factors:
        return self.point.factors(rows)
