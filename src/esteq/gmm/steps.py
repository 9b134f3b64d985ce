"""The steps of the generalised method of moments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from esteq._types import Array
from esteq.cov.weighting import NO_VARIANCE, Weighting, whitener
from esteq.errors import ConvergenceError, CovarianceError, IdentificationError
from esteq.gmm.distance import Distance
from esteq.gmm.moments import exact_weights, instrument_products
from esteq.gmm.result import Minimum
from esteq.solve.course import Course
from esteq.solve.diagnosis import on_bound
from esteq.system.system import System

_MOST_STEPS = 500
_SETTLED = 1e-8  # in standard errors


@dataclass(frozen=True, eq=False, kw_only=True)
class Steps(Distance):
    """One run of GMM: the distance is minimised under one weight matrix after another."""

    weighting: Weighting
    spread: System  # whose meat gives the weights; resampling sets it apart from `system`

    @cached_property
    def _products(self) -> Array | None:
        self.total(self.start)  # a start that is not finite is refused before all else
        return instrument_products(self.system, self.start)

    @cached_property
    def rule(self) -> Weighting:
        """The weighting, with the equations that have no data set apart."""
        if self._products is not None:
            return self.weighting
        return replace(self.weighting, exact=exact_weights(self.system, self.start))

    def _iterate(self, weigh: Callable[[Array], Array], beta: Array, count: int | None) -> Minimum:
        """Weigh the moments and minimise, `count` times or until nothing moves."""
        history, most = [beta], self.max_iter or _MOST_STEPS
        for step in range(1, (count or most) + 1):
            found = self.minimise(weigh(history[-1]), history[-1])
            move = abs(found.beta - history[-1])
            inverse = self.factorised(found.whiten @ found.jacobian)[1]
            se = self.moved(0 * beta, np.linalg.norm(inverse, axis=1))
            if step == count or (move <= _SETTLED * se + 1e-14 * abs(found.beta)).all():
                return replace(found, steps=step + 1)
            history.append(found.beta)
        raise ConvergenceError(
            f"The GMM weights did not settle in {most} steps, which suggests wrong moments or weak "
            "instruments. Use steps=2, with a weight matrix of your own as first_weight=.",
            history,
        )

    def first(self, weight: Array | None) -> tuple[Minimum, str]:
        """The first step, and its weight matrix in words."""
        rule = self.rule
        if weight is not None:
            return self.minimise(weight, self.start), "the weight matrix given"
        products = (
            self._products if rule.exact is None else instrument_products(rule.noisy(self.system), self.start)
        )
        if products is not None:
            return self.minimise(rule.padded(whitener(products)), self.start), "two-stage least squares"

        def by_spread(beta: Array) -> Array:
            squares = np.diag(rule.noisy(self.spread).sums(beta, meat=True).meat)
            squares = np.where(squares > 0, squares, 1) if beta is self.start else squares
            return rule.padded(whitener(np.diag(squares)))

        return replace(self._iterate(by_spread, self.start, None), steps=1), "each moment over its own spread"

    def later(self, first: Minimum, steps: int | str) -> Minimum:
        if steps == 1:
            return self._require_interior(first)
        count = steps - 1 if isinstance(steps, int) else 1 if steps == "cue" else None
        try:
            found = self._iterate(lambda beta: self.rule(self.spread, beta), first.beta, count)
        except IdentificationError:
            if self.system.route.linear:  # the first step had the same Jacobian, so the weights are at fault
                raise CovarianceError(NO_VARIANCE) from None
            raise
        self._require_interior(found)
        return self._update_continuously(found) if steps == "cue" else found

    def _require_interior(self, found: Minimum) -> Minimum:
        if error := on_bound(Course(self.names, self.bounds, history=[self.start, found.beta]), found.beta):
            raise error
        return found

    def _update_continuously(self, two_step: Minimum) -> Minimum:
        """Minimise over β in S too, in units of the two-step errors."""
        from scipy.optimize import minimize

        axes = self.factorised(two_step.whiten @ two_step.jacobian)[1]

        def objective(x: Array) -> float:
            if not self.inside(beta := self.moved(two_step.beta, axes @ x)):
                return np.inf
            try:
                return ((self.rule(self.spread, beta) @ self.system.total(beta)) ** 2).sum() / 2
            except CovarianceError:
                return np.inf

        def gradient(x: Array) -> Array:
            return np.array([objective(x + h) - objective(x - h) for h in 1e-4 * np.eye(len(x))]) / 2e-4

        with np.errstate(all="ignore"):
            found = minimize(
                objective,
                np.zeros(len(axes)),
                jac=gradient,
                method="BFGS",
                options={"gtol": 1e-8, "maxiter": self.max_iter},
            )
        beta = self.moved(two_step.beta, axes @ found.x)
        whiten, jacobian = self.rule(self.spread, beta), self.jacobian(beta)
        # The objective flattens far away, so its slope is judged by the errors where the search ended.
        slope = np.linalg.solve(axes, self.factorised(whiten @ jacobian)[1]).T @ found.jac
        if not (abs(slope).max() < 1e-4 and abs(found.x).max() < 1e3):
            raise ConvergenceError(
                "The continuously updated objective has no minimum near the two-step estimates, as happens "
                "with weak instruments. Use steps=2 or 'iterated'.",
                [two_step.beta, beta],
            )
        return Minimum(beta, whiten, self.system.total(beta), jacobian, two_step.steps)

    def equations(self, minimum: Minimum) -> System:
        """The p equations that a minimum solves, in a form that does not square the Jacobian."""
        axes, _ = self.factorised(minimum.whiten @ minimum.jacobian)
        return self.system.projected(axes.T @ minimum.whiten, None)

    def refit(self, weight: Array | None, steps: int | str, counts: Array) -> Array:
        """The estimates when each row counts so many times: once in ψ, and so once in ψψᵀ too."""
        run = replace(
            self, system=self.system.reweighted(counts), spread=self.system.reweighted(np.sqrt(counts))
        )
        return run.later(run.first(weight)[0], steps).beta
