"""Which contrasts have an error that the data can tell.

A sandwich or a resample learns a contrast's variance from how the *units* differ: the rows, and any clusters,
periods, places or PSUs. So it cannot see the noise of what rests on one unit alone. That part of the variance
lies in a subspace, and a contrast is withheld only if its part there is large beside the part that is seen.
A `NotEstimable` holds the two quadratic forms.

A covariance only names its units, and `judged` does the rest. What rests on one unit is known in four ways:

1. the unit has a leverage of one, and fits itself (self_fitted.py finds it, and unseen.py weighs it);
2. it carries several equations of a stack (carried.py);
3. the units' totals vanish, which needs no derivatives to see;
4. the model says so: it names the rows that a parameter rests on (a `Domain`), or a variance that is `unseen`.

An estimate that is made of others, as a stack is, also inherits what each `Component` cannot tell.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from esteq._types import Array
from esteq.cov.carried import carried
from esteq.cov.self_fitted import self_fitted_groups, self_fitted_rows
from esteq.cov.unseen import seen_and_unseen
from esteq.cov.variance import NEGLIGIBLE, TOLERATED, NotEstimable, Variance
from esteq.data.groups import Groups, compact
from esteq.errors import CovarianceError
from esteq.influence.base import Component, Influence, Need, SelfFitted, to_directions
from esteq.influence.scores import Scores
from esteq.linalg.matrices import gram
from esteq.linalg.tolerances import EPS

_MARGIN = 10  # over an estimate of rounding, or of the error of an inexact root
_MOST_INEXACT = 1e-4  # of the plain variance; a root that is further off is that of a score test


@dataclass(eq=False)
class Units:
    """The rows of an influence, or groups of them that a covariance takes together."""

    influence: Influence
    gap: float  # a unit fits itself if its leverage is this near one
    noun: str = "row"
    groups: Groups | None = None
    totals: Array | None = None  # of ψ in each group
    scores: Scores | None = None  # whose rows are grouped, if they stand in for those of the influence
    inflated: bool = False  # whether the variance has the factor n/(n−k)

    @classmethod
    def of(cls, influence: Influence, gap: float, noun: str, groups: Groups) -> Units:
        return cls(influence, gap, noun, groups, influence.scores.totals(groups)[0])

    @cached_property
    def self_fitted(self) -> SelfFitted | None:
        if self.groups is None or self.totals is None:
            return self_fitted_rows(self.influence, self.gap)
        scores = self.scores or self.influence.scores
        return self_fitted_groups(self.influence, scores, self.groups, self.totals, self.gap)

    def are_one(self, rows: Array) -> bool:
        """Whether these rows lie in one unit."""
        if self.groups is not None:
            return len(np.unique(self.groups.codes[rows])) <= 1
        freq = self.influence.data.freq
        return bool((len(rows) if freq is None else freq[rows].sum()) <= 1)

    def within(self, component: Component) -> Units:
        """Those that a component has."""
        influence = component.influence
        if self.groups is None or self.totals is None:
            return replace(self, influence=influence)
        codes = self.groups.codes if component.own is None else component.own(self.groups.codes)
        groups = compact(codes, influence.data.kept)
        if component.span is None:
            return Units.of(influence, self.gap, self.noun, groups)
        totals = self.totals[:, component.span]
        if groups.size < len(totals):
            totals = totals[codes[groups.first_rows(influence.data.kept)]]
        return Units(influence, self.gap, self.noun, groups, totals)


def judged(variance: Variance, rows: Units, withhold: bool) -> Variance:
    """The variance, with all that its groups and the `rows` cannot tell. Groups that tell nothing are refused."""
    found = [*variance.not_estimable, *(part for units in variance.units for part in _shown(units))]
    for part in found if withhold and variance.units else ():
        if part.hides_all:
            raise CovarianceError(f"No parameter has a {variance.label} error. {part.reason}")
    found += _shown(rows)
    for units in (*variance.units, rows):
        found += _declared(units)
        found += _inherited(units)
    return replace(variance, not_estimable=tuple(found), units=()) if found or variance.units else variance


def _shown(units: Units) -> list[NotEstimable]:
    """What the scores and their derivatives show to rest on one unit."""
    influence, totals = units.influence, units.totals
    if totals is not None and len(totals) == 1:
        reason = f"One of the fits has all its rows in one {units.noun}, whose scores sum to zero."
        return [NotEstimable(np.zeros_like(influence.bread), np.eye(influence.k), reason)]
    found = carried(influence, totals, units.noun)
    if (fitted := units.self_fitted) is not None:
        seen, unseen = seen_and_unseen(influence, units.scores or influence.scores, fitted, units.groups)
        if units.inflated:  # by this factor for the parameters of those rows, which makes up for some of it
            factor = 1 + len(fitted.units) / (influence.data.nobs - influence.scores.k)
            seen = seen * (factor * (1 + TOLERATED) - 1) / TOLERATED
        reason = _exact_rows(influence, fitted.units) if totals is None else _one_group(units.noun)
        found.append(NotEstimable(seen, unseen / TOLERATED, reason))
    if units.groups is not None and totals is not None:
        for seen, unseen, reason in influence.unseen(units.groups, totals):
            found.append(NotEstimable(seen, unseen / TOLERATED, reason))
        found += vanishing(influence, influence.sandwich(gram(totals)), _one_group(units.noun))
    return found


def _declared(units: Units) -> list[NotEstimable]:
    """What the model or the solver has said."""
    influence = units.influence
    found = [NotEstimable(*part) for part in influence.not_estimable] if units.groups is None else []
    for rows, parameters, reason in influence.domains:
        if units.are_one(rows):
            back = to_directions(influence.basis)
            found.append(NotEstimable(NEGLIGIBLE * gram(back.T), gram(back.T[parameters]), reason))
    return found


def _inherited(units: Units) -> list[NotEstimable]:
    """What each component withholds by itself, among the same units."""
    influence, found = units.influence, []
    for component in influence.components:
        own, direct = units.within(component), component.loading
        if component.span is not None and Need.LEVERAGE not in influence.lacks:
            # The leverage of the whole shows what a step passes on, and weighs it against the later steps' errors.
            direct = np.eye(influence.k)[:, component.span]
        for parts, loading in ((_shown(own), direct), (_declared(own) + _inherited(own), component.loading)):
            for part in parts:
                part = part.embedded(loading, own.influence.plain, influence.plain)
                found.append(
                    part if component.rest is None else part._replace(seen=part.seen + component.rest)
                )
    return found


def _one_group(noun: str) -> str:
    return (
        f"What one {noun} alone determines, as it does its own dummy and the intercept beside such dummies, "
        f"has no error that {noun}s can tell: the scores sum to zero within every {noun}."
    )


def _exact_rows(influence: Influence, rows: Array) -> str:
    first, *others = np.unique(rows).tolist()
    which = influence.data.rows.label(first) + (f" and {len(others):,} more" if others else "")
    return (
        f"The fit is exact in {which}: such a row alone determines a parameter, as in a category of one, so the "
        "scores cannot tell its error. Merge the category, or use a model-based covariance."
    )


def vanishing(influence: Influence, matrix: Array, reason: str) -> tuple[NotEstimable, ...]:
    """Marks the contrasts whose variance is negative, or no more than rounding and an inexact root explain."""
    plain = influence.plain
    rounding = EPS * abs(influence.inverse) @ (abs(influence.bread) @ influence.magnitude())
    if (plain.diagonal() <= (_MARGIN * rounding) ** 2).all():
        return ()  # the fit is exact, so its errors are rightly zero
    inexact = _MARGIN * ((influence.inverse @ influence.total) ** 2 + rounding**2)
    floor = NEGLIGIBLE * plain + np.diag(np.minimum(inexact, _MOST_INEXACT * abs(plain.diagonal())))
    return (NotEstimable(matrix, floor, reason),)


def lost_parameters(
    influence: Influence, matrix: Array, lost: Array, noun: str, remedy: str
) -> tuple[NotEstimable, ...]:
    """Marks what rests on the parameters that resamples have `lost`."""
    if not lost.any():
        return ()
    part = to_directions(influence.basis)[:, lost] @ influence.basis[lost]
    reason = (
        f"Some parameters rest on so few {noun}s that resamples leave them undetermined or infinite. {remedy}"
    )
    return (NotEstimable(matrix, part @ (influence.plain + matrix) @ part.T / TOLERATED, reason),)
