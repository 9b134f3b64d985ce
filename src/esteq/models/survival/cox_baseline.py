"""A Cox model's baseline hazard, and the influence values of whatever is computed from it.

The hazard jumps at each event, by Breslow's (1972) estimator or by its counterpart under Efron's rule for ties.
An estimate depends on a row's mass in three ways: through those jumps, through β, and directly if it is a mean
over the rows. Its influence is the sum of the three derivatives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self, cast

import numpy as np

from esteq._types import Array
from esteq.api.problem import Problem
from esteq.cov.choose import NAMED
from esteq.influence.base import Component, Domain
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import gram
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.models.columns import take_each
from esteq.models.survival.cox_search import resampled
from esteq.models.survival.cox_system import Cohort, CoxEquations
from esteq.models.survival.follow_up import with_slack
from esteq.models.survival.risk_sets import PartialLikelihood
from esteq.results.derived.drift import Drift
from esteq.results.kinds.from_influence import InfluenceEstimate
from esteq.solve.root import Root

if TYPE_CHECKING:
    from esteq.models.survival.cox import CoxFit

_ONE_CLUSTER = (
    "A stratum lies within one cluster, so clusters cannot tell the error of its baseline hazard: the scores "
    "sum to zero within every stratum."
)


class Baseline:
    """The cumulative hazard in each stratum, of a row at the `centre` of the regressors and with no offset."""

    def __init__(self, cohort: Cohort, beta: Array, centre: Array) -> None:
        self.cohort, self.beta, self.centre = cohort, beta, centre
        X, offset, time, strata = take_each(cohort.kept, cohort.X, cohort.offset, cohort.time, cohort.stratum)
        X, examples = X - centre, cohort.sets.examples
        self.likelihood = PartialLikelihood(cohort.sets, X, X @ beta + offset)
        self.times, self.strata = time[examples], strata[examples]
        self._starts = self.strata.searchsorted(np.arange(cohort.stratum.max() + 2))
        # In logarithms, since the hazards of a model with extreme risks can span more than a float does.
        jumps = np.split(self.likelihood.log_hazards, self._starts[1:-1])
        self.log_cumulative = np.concatenate([np.logaddexp.accumulate(part) for part in jumps])

    def at(self, times: Array) -> tuple[Array, Array]:
        """The log cumulative hazard, (strata, times), and its derivative in each log jump, (jumps, times)."""
        passed = self.times[:, None] <= with_slack(times, self.times)
        counts = np.diff(np.vstack([np.zeros(len(times), int), passed.cumsum(axis=0)])[self._starts], axis=0)
        logs = np.where(counts > 0, self.log_cumulative[self._starts[:-1, None] + counts - 1], -np.inf)
        shares = np.where(passed, self.likelihood.log_hazards[:, None] - logs[self.strata], -np.inf)
        return logs, np.exp(shares)


class Derivatives(NamedTuple):
    """m estimates, and their partial derivatives."""

    values: Array
    by_hazard: Array  # (jumps, m), in the logarithm of each jump of the baseline
    by_beta: Array  # (m, p), with the baseline held
    by_row: Array | float = 0.0  # (stored rows, m), in each row's mass, with both held


Estimator = Callable[[Baseline], Derivatives]


def _refit(problem: Problem, fitted: Root, centre: Array, estimator: Estimator, multipliers: Array) -> Array:
    """The estimates on a resample; NaN for any that it does not determine."""
    root = resampled(problem, fitted, multipliers)
    baseline = Baseline(cast(CoxEquations, root.system.route).cohort, root.params, centre)
    found = estimator(baseline)
    missing = ~np.isfinite(found.values)
    if root.undetermined:
        gradient = found.by_beta + baseline.likelihood.through_hazards(found.by_hazard)[1]
        moves = Drift.of(root.undetermined, root.params, root.basis, root.direction_errors()).moves
        missing |= (abs(gradient @ moves) > NEGLIGIBLE_PART).any(axis=1)
    return np.where(missing, np.nan, found.values)


class CoxEstimate(InfluenceEstimate):
    """Estimates that withhold an error where the Cox fit behind them would, under whatever covariance."""

    @classmethod
    def of_fit(cls, fit: CoxFit, estimator: Estimator, names: Sequence[str] | None, title: str) -> Self:
        cohort, root, baseline = fit._cohort, fit._root, fit._baseline
        found = estimator(baseline)
        through_hazards, gradient = baseline.likelihood.through_hazards(found.by_hazard)
        gradient, direct = gradient + found.by_beta, cohort.spread(through_hazards) + found.by_row
        along, directions = gradient @ root.basis, cohort.basis[1] @ root.basis
        likelihood = fit._likelihood
        effects = directions @ Bread(directions.T @ likelihood.information @ directions).solve(along.T)
        result = cls.of(
            found.values,
            direct + cohort.spread(likelihood.residuals @ effects),
            names,
            like=fit,
            covariance=NAMED["HC0"],  # until the influence knows what it rests on
            refit=partial(_refit, fit._problem, root, baseline.centre, estimator),
            count=root.k,
            title=title,
        )
        influence, varies = result._influence, result._contrast.T
        if fit._drift is not None:
            drift = fit._drift.following(gradient @ fit._drift.moves)
            result = result._replace(_drift=replace(drift, spread=np.sqrt(influence.meat.diagonal())))
            result = result._replace(params=result._reported())
        uses = found.by_hazard @ varies.T != 0
        first, last = (np.where(uses, baseline.strata[:, None], end) for end in (len(cohort.time), -1))
        first, last = first.min(axis=0), last.max(axis=0)
        stratum = np.where(first == last, last, -1)  # of each estimate, if it rests on one alone
        (strata,), places = take_each(cohort.kept, cohort.stratum), varies.argmax(axis=1)
        rows = np.arange(len(strata)) if influence.data.kept is None else influence.data.kept
        influence.domains = [
            Domain(rows[strata == one], places[stratum == one], _ONE_CLUSTER)
            for one in np.unique(stratum[stratum >= 0])
        ]
        rest = varies @ gram(direct, cohort.weights**2 * cohort.freq) @ varies.T  # the variance, were β known
        influence.components = [Component(fit._influence, varies @ along, rest=rest)]
        covariance = fit._declared if fit._covariance.model_based else fit._covariance
        return result._under(covariance or NAMED["HC0"], fit._variance.withhold)
