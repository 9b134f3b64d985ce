"""Choose and compute the covariance of joined steps.

Steps that share units have one covariance, which is that of their stacked equations. Each independent *source*,
which is such a set of steps or a known estimate, adds its own.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from esteq.combine.absorbed import absorbs, counting_effects, estimate_with_effects
from esteq.combine.columns import Supplied, by_key, by_name, coded, lined_up, on_given
from esteq.combine.rows import JointRows
from esteq.combine.steps import Step, Token, spans_by_token, transfer_of
from esteq.cov.base import Covariance
from esteq.cov.choose import FOR_CLUSTERS, NAMED, choose, estimate
from esteq.cov.cluster import KINDS, Cluster
from esteq.cov.replicates import Replicates
from esteq.cov.resampling import Resampling
from esteq.cov.survey import Survey
from esteq.cov.variance import Variance
from esteq.data.rows import pandas_index
from esteq.errors import CovarianceError, InputError, listing
from esteq.influence.base import Influence
from esteq.results.kinds.total import Total
from esteq.results.variances import Independent

_AGAIN = (
    "State the clusters, or other columns, for all the fits: by a column's name, or as a dict with each fit's "
    'own, as in cluster={"a": labels, "b": labels}.'
)
_BY_UNIT = {"HC0": "CR0", "HC1": "CR1S", "HC2": "CR2", "HC3": "CR3"}  # where units have several rows


class Request(NamedTuple):
    """The keywords, and what the columns in them may refer to."""

    cov: Any
    cluster: Any
    withhold: bool
    members: Mapping[str, Sequence[Token]]
    own: Token = None  # the step that bare columns belong to, if there is one
    keep: bool = False  # whether, with neither keyword, each step keeps its covariance


class Source(NamedTuple):
    steps: Sequence[Step]  # each with the covariance that it now has
    variance: Variance
    influence: Influence | None = None
    covariance: Covariance | None = None  # on the rows of `influence`


class Plan(NamedTuple):
    """A covariance whose columns are yet to be lined up."""

    covariance: Covariance
    columns: Mapping[str, Supplied] = {}


def sources_of(steps: Sequence[Step], request: Request) -> list[Source]:
    groups: dict[object, list[Step]] = {}
    for step in steps:
        if step.known is None:
            groups.setdefault(step.group, []).append(step)
    known = [Source([step], step.known) for step in steps if step.known is not None]
    if request.cov is None and request.cluster is None and request.keep:
        _require_separate_clusters([*groups.values()])
        return [_kept(group, request.withhold) for group in groups.values()] + known
    if not groups:
        raise CovarianceError(
            "These estimates are known only by their covariances, so they can have no other."
        )
    return _as_asked(steps, [*groups.values()], request) + known


# What the steps have, kept.


def _dependence(step: Step, *, last: bool = False) -> Covariance | None:
    """The covariance with which a step declares its rows dependent. With `last`, one since replaced will do."""
    for rival in step.rivals:
        if not _are_same(step, rival.covariance):
            raise InputError(
                f"{step.name!r} and {rival.name!r} come from one fit, under different clusters or designs. {_AGAIN}"
            )
    if step.covariance.declares_dependence:
        return step.covariance
    return step.declared if last or step.covariance.model_based else None


def _signature(covariance: Covariance) -> tuple[Any, ...]:
    """All that defines it but for its columns and its random draws."""
    others = {role.split()[0] for role in covariance.columns} | {"seed", "workers"}
    options = {name: value for name, value in covariance._arguments()[1].items() if name not in others}
    return type(covariance), repr(covariance), tuple(covariance.columns), repr(options)


def _are_same(step: Step, other: Covariance) -> bool:
    """Whether another covariance of a step's rows is its own."""
    if _signature(step.covariance) != _signature(other):
        return False
    pairs = (
        coded([values, other.columns[role]], role)[0] for role, values in step.covariance.columns.items()
    )
    return all(
        np.array_equal(step.counted(on_given(step, a)), step.counted(on_given(step, b))) for a, b in pairs
    )


def _declared(steps: Sequence[Step], *, last: bool = False) -> Plan | None:
    declaring = {step: own for step in steps if (own := _dependence(step, last=last)) is not None}
    if not declaring:
        return None
    (first, covariance), *others = declaring.items()
    for step, own in others:
        if _signature(own) == _signature(covariance):
            continue
        if list(own.columns) != list(covariance.columns) or not all(
            r.startswith("cluster") for r in [*own.columns] or "-"
        ):
            raise InputError(
                f"{first.name!r} has the covariance {declaring[first]!r} and {step.name!r} has {own!r}, or they differ "
                "in their options. State one for both, with cluster= or cov=."
            )
        covariance = Cluster(())._holding(covariance._columns)
    columns = {
        role: {s.token: own.columns[role] for s, own in declaring.items()} for role in covariance.columns
    }
    return Plan(covariance, columns)


def _plain(steps: Sequence[Step], keep: bool) -> Covariance:
    """For independent rows: the covariance that all the steps have, or else the default."""
    first: Covariance = steps[0].covariance
    if keep and not first.model_based and all(_signature(s.covariance) == _signature(first) for s in steps):
        return first
    return NAMED["HC1" if any(map(absorbs, steps)) else "HC0"]


def _kept(steps: Sequence[Step], withhold: bool) -> Source:
    declared = _declared(steps)
    if len(steps) == 1:
        return _alone(steps[0], steps[0].covariance, withhold)
    return _together(steps, declared or Plan(_plain(steps, True)), withhold)


def _require_separate_clusters(groups: Sequence[Sequence[Step]], *, last: bool = False) -> None:
    """Men and women are different units, but their schools may be the same ones, or two lists numbered from 1."""
    for pair in combinations(groups, 2):
        first, second = (
            {s: _labels(own) for s in group if (own := _dependence(s, last=last))} for group in pair
        )
        for one, other in ((one, other) for one in first for other in second if first[one] and second[other]):
            found, labels = coded([*first[one], *second[other]], "cluster")
            shared = np.intersect1d(
                np.concatenate(found[: len(first[one])]), np.concatenate(found[len(first[one]) :])
            )
            if len(shared := shared[shared >= 0]):
                raise InputError(
                    f"{one.name!r} and {other.name!r} share no unit, but both have a cluster "
                    f"{labels[shared].tolist()[0]!r}, which may or may not be the same one. {_AGAIN} "
                    "A label then means one cluster in every fit."
                )


def _labels(covariance: Covariance) -> list[Any]:
    return [values for role, values in covariance.columns.items() if role.split()[0] == "cluster"]


# What the user asks for.


def _as_asked(steps: Sequence[Step], groups: list[list[Step]], request: Request) -> list[Source]:
    cov, cluster, withhold = request[:3]
    fitted = [step for step in steps if step.known is None]
    if cluster is None and isinstance(cov, str) and cov in ("model", "information", "homoskedastic"):
        if any(len(group) > 1 for group in groups):
            raise CovarianceError(
                f"cov={cov!r} describes one fit, and says nothing of its covariance with another on the same units. "
                "Use a sandwich, such as 'HC0'."
            )
        return [
            _alone(step, choose(cov, None, getattr(step.origin, "_model", None)), withhold)
            if request.own in (None, step.token)
            else _kept([step], withhold)
            for (step,) in groups
        ]
    inherits = cluster is None and (
        cov in FOR_CLUSTERS if isinstance(cov, str) else isinstance(cov, Resampling) and cov.takes_clusters
    )
    if inherits and (
        any(_dependence(step, last=True) for step in fitted) or any(s.units is not None for s in fitted)
    ):
        _require_separate_clusters(groups, last=True)
        return [_inherited(group, request) for group in groups]
    covariance = _plain(fitted, False) if cov is None and cluster is None else choose(cov, cluster)
    if (
        covariance.declares_dependence and not covariance.columns
    ):  # it speaks of the order of one sample's rows
        return [
            _under(group, Plan(covariance), withhold) if _has_own(group, request) else _kept(group, withhold)
            for group in groups
        ]
    columns = {role: _supplied(values, role, fitted, request) for role, values in covariance.columns.items()}

    def is_meant(group: Sequence[Step]) -> bool:
        """An earlier step on other units keeps its own covariance, unless this one can describe it too."""
        if columns:
            return any(step.token in supplied for supplied in columns.values() for step in group)
        needs = covariance.needs
        return not any(
            _dependence(s) or s.influence.data.pass_cost or set(needs) & set(s.influence.lacks) for s in group
        )

    meant = [group for group in groups if _has_own(group, request) or is_meant(group)]
    together = [step for step in fitted if any(step in group for group in meant)]
    others = [_kept(group, withhold) for group in groups if group not in meant]
    return [_under(together, Plan(covariance, columns), withhold), *others]


def _has_own(group: Sequence[Step], request: Request) -> bool:
    return request.own is None or any(step.token is request.own for step in group)


def _inherited(steps: Sequence[Step], request: Request) -> Source:
    """A kind of cluster covariance, or a resampling, with the clusters that the steps have declared."""
    declared = _declared(steps, last=True)
    if declared is None and steps[0].units is not None:
        declared = Plan(Cluster(steps[0].units), {"cluster": {step.token: step.units for step in steps}})
    if declared is None and request.cov in KINDS:  # these independent rows have no clusters, as others have
        return _kept(steps, request.withhold)
    covariance = choose(request.cov, None, None, declared and declared.covariance)
    inherited = (
        {} if declared is None else {x: declared.columns[r] for r, x in declared.covariance._columns.items()}
    )
    columns = {
        role: inherited.get(column) or _supplied(column.values, role, steps, request)
        for role, column in covariance._columns.items()
    }
    return _under(steps, Plan(covariance, columns), request.withhold)


def _supplied(values: Any, role: str, steps: Sequence[Step], request: Request) -> Supplied:
    """Which steps a column is for."""
    if isinstance(values, str):
        return by_name(values, steps, role, every=False)
    if isinstance(values, Mapping):
        members = {key: [s for s in steps if s.token in tokens] for key, tokens in request.members.items()}
        return by_key(values, members, role)
    fitting = {step: own for step in steps if (own := lined_up(step, values)) is not None}
    if request.own is not None and (mine := [step for step in fitting if step.token is request.own]):
        return {request.own: fitting[mine[0]]}
    if (index := pandas_index(values)) is not None and index.is_unique:
        for step in steps:
            if step.by_label and (own := step.sampled.given.index) is not None and own.isin(index).all():
                fitting.setdefault(step, values.loc[own])
    if len({step.group for step in fitting}) > 1:
        raise InputError(f"{role} could belong to any of {listing(step.name for step in fitting)}. {_AGAIN}")
    if (
        not fitting
        and hasattr(values, "__len__")
        and (rows := JointRows(steps)).size == len(values)
        and rows.is_in_order()
    ):
        return {step.token: rows.for_step(step, values) for step in steps}
    if not fitting:
        raise InputError(f"{role} does not line up with the rows of any of the fits. {_AGAIN}")
    return {step.token: own for step, own in fitting.items()}


# The variances.


def _under(steps: Sequence[Step], plan: Plan, withhold: bool) -> Source:
    if len(steps) > 1:
        return _together(steps, plan, withhold)
    columns = {
        role: supplied[steps[0].token]
        for role, supplied in plan.columns.items()
        if steps[0].token in supplied
    }
    return _alone(steps[0], plan.covariance.with_columns(columns) if columns else plan.covariance, withhold)


def _with(step: Step, covariance: Covariance) -> Step:
    return replace(
        step,
        rivals=(),
        covariance=covariance,
        declared=covariance if covariance.declares_dependence else step.declared,
    )


def _require_design(steps: Sequence[Step], covariance: Covariance) -> None:
    for step in steps:
        if isinstance(step.origin, Total) and not isinstance(covariance, Survey | Replicates):
            raise CovarianceError(
                f"{step.name!r} is a total, whose error depends on the design, which {covariance!r} does not give. "
                "Use esteq.cov.Survey or esteq.cov.Replicates."
            )


def _alone(step: Step, covariance: Covariance, withhold: bool) -> Source:
    origin = step.origin
    if covariance is origin._covariance and origin._errors.withhold == withhold:
        return Source([step], origin._errors, step.influence, covariance)
    _require_design([step], covariance)
    covariance = step.sampled.resolve(covariance)
    return Source(
        [_with(step, covariance)], estimate(covariance, step.influence, withhold), step.influence, covariance
    )


def _together(steps: Sequence[Step], plan: Plan, withhold: bool) -> Source:
    rows, covariance = JointRows(steps), plan.covariance
    columns = {role: rows.column(supplied, role, _AGAIN) for role, supplied in plan.columns.items()}
    if rows.units is not None and not plan.columns:
        if kind := _BY_UNIT.get(repr(covariance).strip("'")):
            covariance = Cluster(rows.units, kind=kind)
        columns = covariance.columns
    if covariance.declares_dependence and not (
        columns or isinstance(covariance, Survey) or rows.is_in_order()
    ):
        raise InputError(
            f"{covariance!r} takes the rows in order of time, but the fits have them in different orders. "
            "Sort their data alike, or give each row's time, as in HAC(time=...)."
        )
    if columns:
        covariance = covariance.with_columns(
            columns, np.arange(rows.size) if rows.kept is None else rows.kept
        )
    _require_design(steps, covariance)
    if isinstance(covariance, Replicates) and covariance.combined and not rows.has_one_weight():
        raise InputError(
            f"{listing(step.name for step in steps)} have different weights, so one set of replicate weights cannot "
            "replace them all. Divide the columns by the full-sample weights, and set combined=False."
        )
    influence = rows.influence
    after = [
        _with(
            s,
            covariance.with_columns({r: rows.for_step(s, x) for r, x in columns.items()})
            if columns
            else covariance,
        )
        for s in steps
    ]
    variance = estimate_with_effects(covariance, influence, after, withhold)
    matrix = counting_effects(after, variance, influence)
    variance = replace(variance, matrix=matrix, notes=(*variance.notes, *rows.notes))
    return Source(after, variance, influence, covariance)


def variance_of(steps: Sequence[Step], sources: Sequence[Source], withhold: bool) -> Variance:
    """In the directions of all the steps, end to end."""
    if len(sources) == 1:
        return sources[0].variance
    spans, transfer, loadings = spans_by_token(steps), transfer_of(steps), []
    for source in sources:
        places = np.r_[tuple(spans[step.token] for step in source.steps)]
        loadings.append(np.linalg.solve(transfer_of(source.steps).T, transfer[:, places].T).T)
    names = [[step.name for step in source.steps] for source in sources]
    return Independent.of([source.variance for source in sources], loadings, names, withhold)
