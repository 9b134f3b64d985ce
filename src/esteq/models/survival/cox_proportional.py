"""Grambsch and Therneau's (1994) test of proportional hazards.

It is the score test of θ = 0 where a coefficient is β + θ·g(t). The score U and the information for θ are the
model's own, with each time's term multiplied by g, and the estimation of β is projected out of U.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._types import Array
from esteq.cov.options import one_of
from esteq.cov.variance import NEGLIGIBLE, Joint, Variance
from esteq.errors import CovarianceError, InputError, listing
from esteq.linalg.bread import Bread
from esteq.models.columns import take_each
from esteq.models.survival.cox_system import Cohort
from esteq.models.survival.product_limit import SURVIVAL, ProductLimit
from esteq.results.hypotheses.equations import score_df
from esteq.results.hypotheses.test import Test
from esteq.results.hypotheses.wald import TWO_SIDED, quadratic_form, referred
from esteq.results.kinds.from_influence import InfluenceEstimate
from esteq.results.selection import term_of

if TYPE_CHECKING:
    from esteq.models.survival.cox import CoxFit

TRANSFORMS = {
    "km": "the Kaplan-Meier curve",
    "rank": "the rank of time",
    "identity": "time",
    "log": "log time",
}


def _trend(cohort: Cohort, transform: str) -> Array:
    """g at each time of an event, from 0 to 1. As in R, it takes no notice of strata or sampling weights."""
    time, event, entry, freq = take_each(cohort.kept, cohort.time, cohort.event, cohort.entry, cohort.freq)
    trend = times = time[cohort.sets.examples]
    if transform == "km":
        curve = ProductLimit(time, event.astype(np.intp), entry, freq, 1)
        trend = 1 - curve.steps.curves[SURVIVAL, curve.places(times) - 1]
    elif transform == "rank":
        order = np.argsort(time)
        below = np.append(0, freq[order].cumsum())
        trend = sum(below[time[order].searchsorted(times, side)] for side in ("left", "right"))
    elif transform == "log":
        if times.min() <= 0:
            raise InputError(f"There is an event at time {times.min():g}, which has no logarithm. Use 'km'.")
        trend = np.log(times)
    return (trend - trend.min()) / (np.ptp(trend) or 1)


def _scores(fit: CoxFit, trend: Array) -> tuple[Array, Array, Variance, Array]:
    """U for each coefficient, its contrast in the directions of a variance, that, and whether it can be tested."""
    cohort, own = fit._cohort, fit._likelihood
    upper, moved = cohort.basis[1], own.with_factors(trend)
    directions = upper @ fit._root.basis
    cross = directions.T @ moved.information @ upper
    fitted = Bread(directions.T @ own.information @ directions).solve(cross)
    information = upper.T @ own.with_factors(trend**2).information @ upper - cross.T @ fitted
    score = moved.score @ upper - own.score @ directions @ fitted
    testable = information.diagonal() > NEGLIGIBLE * (upper.T @ own.second_moment @ upper).diagonal()
    testable &= ~fit._unknown
    if fit._covariance.model_based:
        return (
            score,
            np.eye(len(score)),
            replace(fit._variance, matrix=information, not_estimable=()),
            testable,
        )
    values = cohort.spread(moved.residuals @ upper - own.residuals @ (directions @ fitted))
    scores = InfluenceEstimate.of(score, values * testable, like=fit, count=fit._root.k)
    return score, scores._contrast, scores._variance, testable


def proportional_hazards_test(fit: CoxFit, names: Any, transform: str) -> Test:
    transform = one_of(transform, "transform of time", tuple(TRANSFORMS))
    if not fit.names:
        raise InputError("The model has no coefficients to test.")
    if fit._variance.replicates is not None:
        raise CovarianceError("A score test needs a sandwich or a model-based covariance, not resampling.")
    score, contrasts, variance, testable = _scores(fit, _trend(fit._cohort, transform))
    asked = fit._places(slice(None) if names is None else names)
    tested, left = ([place for place in asked if testable[place] == wanted] for wanted in (True, False))
    lacking = "it has no estimate or no error, or its events tell of one time only"
    if not tested:
        raise InputError(
            f"No change over time can be tested for {listing(fit.names[i] for i in left)}: {lacking}."
        )

    def test(places: list[int], facts: list[tuple[str, str]]) -> Test:
        statistic, joint = quadratic_form(score[places], contrasts[places], variance)
        if np.isinf(score_df(fit)):
            joint = Joint("chi-squared", np.inf)
        return referred("Test of proportional hazards", statistic, score[places], joint, facts, TWO_SIDED)

    terms: dict[str, list[int]] = {}
    for place in tested:
        terms.setdefault(term_of(fit.names[place]), []).append(place)
    facts = [(term, test(places, [])._outcome()) for term, places in terms.items()] if len(terms) > 1 else []
    facts.append(
        ("Null", f"no trend against {TRANSFORMS[transform]} in the coefficients of {listing(terms)}")
    )
    if left:
        facts.append(("Not tested", f"{listing(fit.names[place] for place in left)}: {lacking}"))
    return test(tested, [*facts, ("Covariance", variance.label)])
