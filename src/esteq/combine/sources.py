"""The covariance of joined steps, as a sum over independent *sources*.

A source is a known estimate, or the steps of one `Plan`, whose covariance is that of their stacked equations.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.combine.absorbed import counting_effects, estimate_with_effects
from esteq.combine.plans import Plan
from esteq.combine.rows import JointRows
from esteq.combine.steps import Step, places_of, transfer_of
from esteq.cov.base import Covariance
from esteq.cov.choose import estimate
from esteq.cov.cluster import Cluster
from esteq.cov.replicates import Replicates
from esteq.cov.small_sample import SmallSample
from esteq.cov.survey import Survey
from esteq.cov.variance import Variance
from esteq.errors import CovarianceError, InputError, listing
from esteq.influence.base import Influence
from esteq.results.fit import Fit
from esteq.results.kinds.total import Total
from esteq.results.variances import Independent

_BY_UNIT = {"'HC0'": "CR0", "'HC1'": "CR1S", "'HC2'": "CR2", "'HC3'": "CR3"}  # where units have several rows


class Source(NamedTuple):
    steps: Sequence[Step]  # each with the covariance that it now has
    variance: Variance
    influence: Influence | None = None
    covariance: Covariance | None = None  # on the rows of `influence`

    def spares(self, step: Step) -> bool:
        """Whether a step has this covariance by itself too. Other steps' rows may add PSUs, or gaps in time."""
        if self.influence is None or self.covariance is None:
            return False
        data, own = self.influence.data, step.influence.data
        is_by_unit = not self.covariance.declares_dependence or isinstance(
            self.covariance, Cluster | SmallSample
        )
        return is_by_unit or (own.n, own.nobs) == (data.n, data.nobs)


def source_of(plan: Plan, withhold: bool) -> Source:
    return _alone(plan, withhold) if len(plan.steps) == 1 else _together(plan, withhold)


def _alone(plan: Plan, withhold: bool) -> Source:
    (step,), covariance = plan.steps, plan.covariance
    if columns := {role: own[step.token] for role, own in plan.columns.items() if step.token in own}:
        covariance = covariance.with_columns(columns)
    if covariance is step.origin._covariance and step.origin._errors.withhold == withhold:
        return Source([step], step.origin._errors, step.influence, covariance)
    _require_accepted(step, covariance)
    covariance = step.sampled.resolve(covariance)
    variance = estimate(covariance, step.influence, withhold)
    return Source([step.under(covariance)], variance, step.influence, covariance)


def _together(plan: Plan, withhold: bool) -> Source:
    rows, covariance = JointRows(plan.steps), plan.covariance
    columns = {role: rows.column(supplied, role) for role, supplied in plan.columns.items()}
    if rows.units is not None and not columns and (kind := _BY_UNIT.get(repr(covariance))):
        covariance, columns = Cluster((), kind=kind), {"cluster": rows.units}
    _require_common_rows(rows, covariance)
    steps, labels = [], object() if columns else None
    for step in plan.steps:
        own = covariance.with_columns({role: rows.for_step(step, values) for role, values in columns.items()})
        _require_accepted(step, own)
        steps.append(step.under(own, labels))
    covariance = covariance.with_columns(columns, np.arange(rows.size) if rows.kept is None else rows.kept)
    variance = estimate_with_effects(covariance, rows.influence, steps, withhold)
    matrix, notes = counting_effects(steps, variance, rows.influence), (*variance.notes, *rows.notes)
    return Source(steps, replace(variance, matrix=matrix, notes=notes), rows.influence, covariance)


def _require_accepted(step: Step, covariance: Covariance) -> None:
    """Refuse a covariance that the step would refuse by itself, such as clusters that its folds split."""
    if isinstance(step.origin, Total) and not isinstance(covariance, Survey | Replicates):
        raise CovarianceError(
            f"{step.name!r} is a total, whose error depends on the design, which {covariance!r} does not give. "
            "Use esteq.cov.Survey or esteq.cov.Replicates."
        )
    if isinstance(step.origin, Fit) and covariance._named("cluster"):
        try:
            step.origin._chosen(covariance, None)
        except CovarianceError as error:
            raise CovarianceError(f"{step.name!r}: {error}") from None


def _require_common_rows(rows: JointRows, covariance: Covariance) -> None:
    """Refuse a covariance that reads the order or the weights of the rows, where the steps disagree about those."""
    reads_order = covariance.declares_dependence and not (
        covariance.columns or isinstance(covariance, Survey)
    )
    if reads_order and not rows.is_in_order():
        raise InputError(
            f"{covariance!r} takes the rows in order of time, but the fits have them in different orders. "
            "Sort their data alike, or give each row's time, as in HAC(time=...)."
        )
    if isinstance(covariance, Replicates) and covariance.combined and not rows.has_one_weight():
        raise InputError(
            f"{listing(step.name for step in rows.steps)} have different weights, so one set of replicate weights "
            "cannot replace them all. Divide the columns by the full-sample weights, and set combined=False."
        )


def loading_of(source: Source, steps: Sequence[Step]) -> Array:
    """The move of every step's directions when the source's error moves one of its own."""
    moves = transfer_of(steps)[:, places_of(source.steps, steps)]
    return np.linalg.solve(transfer_of(source.steps).T, moves.T).T


def variance_of(steps: Sequence[Step], sources: Sequence[Source], withhold: bool) -> Variance:
    """In the directions of all the steps, end to end."""
    if len(sources) == 1:
        return sources[0].variance
    loadings = [loading_of(source, steps) for source in sources]
    names = [[step.name for step in source.steps] for source in sources]
    return Independent.of([source.variance for source in sources], loadings, names, withhold)
