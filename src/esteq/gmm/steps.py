"""The steps of the generalised method of moments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.errors import ConvergenceError, CovarianceError, IdentificationError
from esteq.gmm.distance import Distance, Minimum
from esteq.gmm.moments import deterministic_weights, instrument_products, redundant_moments, selected
from esteq.gmm.weighting import NO_VARIANCE, Weighting
from esteq.linalg.tolerances import ROUNDING
from esteq.solve.diagnosis import on_bound
from esteq.solve.loop import NEAR, TOLERANCE, SolverFailure, Step, iterate
from esteq.system.system import System

MAX_REWEIGHTINGS = 500  # enough for steps that shrink by only 4% each

# For continuous updating, in standard errors: the step of central differences, the gradient that they can
# tell from zero, and the distance from the two-step estimates at which the search has run away.
CUE_DIFFERENCE = 1e-4
CUE_GRADIENT = 1e-4
CUE_REACH = 1e3


class _Reweighted(NamedTuple):
    """The minimum under the weights at `beta`."""

    beta: Array
    minimum: Minimum


@dataclass(frozen=True, eq=False, kw_only=True)
class Steps(Distance):
    """One run of GMM: the distance is minimised under one weight matrix after another."""

    covariance: Covariance  # estimates S
    centred: bool
    weighed: System  # the system whose S that is; resampling sets it apart from `system`

    @cached_property
    def weighting(self) -> Weighting:
        _ = self.origin  # a start that is not finite is refused before all else
        deterministic = deterministic_weights(self.system, self.start)
        random = deterministic == 0
        if self.nuisance is not None and self.nuisance.any():
            random &= ~redundant_moments(self.system, self.start, random)
        return Weighting(self.covariance, self.centred, random, deterministic)

    def efficient(self, beta: Array) -> Array:
        """L with LᵀL = S⁻¹ at `beta`."""
        return self.weighting(self.weighed, beta)

    def run(
        self, first_weight: Array | None, steps: int | str, known: Array | None = None
    ) -> tuple[list[Minimum], str]:
        """Each step's minimum, and the first weight matrix in words. The last may be `known` already."""
        first, words = self._first(first_weight, known if steps == 1 else None)
        try:
            minima = [first, *self._later(first, steps, known)]
        except IdentificationError:
            if self.system.route.linear:  # the first step had the same Jacobian, so the weights are at fault
                raise CovarianceError(NO_VARIANCE) from None
            raise
        self._require_interior(minima[-1].beta)
        return minima, words

    def refit(
        self, first_weight: Array | None, steps: int | str, counts: Array, start: Array | None = None
    ) -> Array:
        """The estimates when each row counts so many times: once in ψ, and so once in ψψᵀ too."""
        start = self.start if start is None else start
        system, weighed = self.system.reweighted(counts), self.system.reweighted(np.sqrt(counts))
        with np.errstate(all="ignore"):
            last = replace(self, system=system, weighed=weighed, start=start).run(first_weight, steps)[0][-1]
        return np.where(self.undetermined(last), np.nan, last.beta)

    def _first(self, weight: Array | None, known: Array | None) -> tuple[Minimum, str]:
        weighting, words = self.weighting, "the weight matrix given"
        if weight is None:
            with_data = weighting.deterministic == 0
            products = instrument_products(selected(self.system, with_data), self.start)
            if products is None:
                return self._settle(self._by_spread, self.start, known), "each moment over its own spread"
            used = weighting.random[with_data]
            weight, words = weighting.whiten(products[np.ix_(used, used)]), "two-stage least squares"
        return self.minimise(weight, self.start) if known is None else self.at(known, weight), words

    def _by_spread(self, beta: Array) -> Array:
        squares = np.diag(selected(self.weighed, self.weighting.random).sums(beta, meat=True).meat)
        return self.weighting.whiten(
            np.diag(np.where(squares > 0, squares, 1) if beta is self.start else squares)
        )

    def _later(self, first: Minimum, steps: int | str, known: Array | None) -> list[Minimum]:
        if isinstance(steps, str):
            if steps == "iterated" or known is not None:
                return [self._settle(self.efficient, first.beta, known)]
            return [self._update_continuously(self.minimise(self.efficient(first.beta), first.beta))]
        minima = [first]
        for step in range(2, steps + 1):
            beta, whiten = minima[-1].beta, self.efficient(minima[-1].beta)
            minima.append(
                self.minimise(whiten, beta) if known is None or step < steps else self.at(known, whiten)
            )
        return minima[1:]

    def _settle(self, weigh: Callable[[Array], Array], beta: Array, known: Array | None) -> Minimum:
        """Weigh the moments and minimise, until the estimates are those that the weights came from."""
        if known is not None:
            return self.at(known, weigh(known))
        search = self.search()

        def evaluate(beta: Array) -> _Reweighted:
            return _Reweighted(beta, self.minimise(weigh(beta), beta))

        def propose(point: _Reweighted) -> Step:
            move = point.minimum.beta - point.beta
            se = self.system.directions @ np.linalg.norm(point.minimum.parts.axes, axis=1)
            unit = se + ROUNDING / TOLERANCE * abs(point.beta)
            return Step(move, float(np.max(abs(move) / unit, where=unit > 0, initial=0)))

        def accept(point: _Reweighted, step: Step, trial: _Reweighted, fraction: float) -> bool:
            return step.length > NEAR or propose(trial).length < step.length  # or else rounding is what moves

        try:
            point, _ = iterate(evaluate, propose, accept, beta, search, max_steps=MAX_REWEIGHTINGS)
        except SolverFailure:
            raise ConvergenceError(
                f"The GMM weights did not settle in {len(search.history)} steps, which suggests wrong moments or "
                "weak instruments. Use steps=2, with a weight matrix of your own as first_weight=.",
                search.history,
            ) from None
        return point.minimum

    def _require_interior(self, beta: Array) -> None:
        if error := on_bound(replace(self.search(), history=[self.start, beta]), beta):
            raise error

    def _update_continuously(self, two_step: Minimum) -> Minimum:
        """Minimise over β in S too (Hansen, Heaton and Yaron, 1996), in units of the two-step errors."""
        from scipy.optimize import minimize

        self._require_interior(two_step.beta)
        axes, search = self.system.directions @ two_step.parts.axes, self.search()

        def objective(x: Array) -> float:
            if (search.inside(beta := two_step.beta + axes @ x) != beta).any():
                return np.inf
            try:
                return ((self.efficient(beta) @ self.system.total(beta)) ** 2).sum() / 2
            except CovarianceError:
                return np.inf

        def gradient(x: Array) -> Array:
            rises = [objective(x + h) - objective(x - h) for h in CUE_DIFFERENCE * np.eye(len(x))]
            return np.array(rises) / (2 * CUE_DIFFERENCE)

        options = {"gtol": TOLERANCE, "maxiter": self.max_iter}
        found = minimize(objective, np.zeros(axes.shape[1]), jac=gradient, method="BFGS", options=options)
        beta = two_step.beta + axes @ found.x
        minimum = self.at(beta, self.efficient(beta))
        # The objective flattens far away, so its slope is judged by the errors where the search ended.
        slope = found.jac @ two_step.parts.U.T @ two_step.whiten @ two_step.jacobian @ minimum.parts.axes
        if not (abs(slope).max() < CUE_GRADIENT and abs(found.x).max() < CUE_REACH):
            raise ConvergenceError(
                "The continuously updated objective has no minimum near the two-step estimates, as happens "
                "with weak instruments. Use steps=2 or 'iterated'.",
                [two_step.beta, beta],
            )
        return minimum
