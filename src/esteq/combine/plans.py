"""Decide which steps share a covariance, and which one: what they have declared, or what the user now asks for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

from esteq.combine.absorbed import absorbs
from esteq.combine.columns import RESTATE, Supplied, by_key, by_name, coded, lined_up, on_given
from esteq.combine.steps import Step, Token, connected, grouped
from esteq.cov.base import Covariance
from esteq.cov.choose import FOR_CLUSTERS, NAMED, choose
from esteq.cov.cluster import KINDS, Cluster
from esteq.cov.resampling import Resampling
from esteq.data.lazy import if_at_hand
from esteq.data.rows import pandas_index
from esteq.errors import CovarianceError, InputError, listing

Group = Sequence[Step]  # steps that share units


class Plan(NamedTuple):
    """One covariance for some steps. Its columns are yet to be lined up from those that the steps supply."""

    steps: Sequence[Step]
    covariance: Covariance
    columns: Mapping[str, Supplied] = {}


# What the steps have, kept.


def kept_plans(steps: Sequence[Step]) -> list[Plan]:
    return [_kept(group) for group in _independent_groups(steps)]


def _kept(group: Group) -> Plan:
    """Any declared dependence; or else the covariance that all the steps have; or else the default."""
    declared, first = _declared(group), group[0].covariance
    if len(group) == 1:
        return Plan(group, first)
    is_common = not first.model_based and all(_are_alike(step.covariance, first) for step in group)
    return declared or Plan(group, first if is_common else _default(group))


def _default(steps: Sequence[Step]) -> Covariance:
    return NAMED["HC1" if any(map(absorbs, steps)) else "HC0"]


def _declared(group: Group, *, last: bool = False) -> Plan | None:
    """The dependence that the steps declare, if any. Different kinds of cluster covariance give the default kind."""
    declaring = {step: own for step in group if (own := _dependence(step, last=last))}
    if not declaring:
        return None
    first, covariance = next(iter(declaring.items()))
    roles = list(covariance.columns)
    for step, own in declaring.items():
        if _are_alike(own, declaring[first]):
            continue
        if not (roles and list(own.columns) == roles and len(_clusters(own)) == len(roles)):
            raise InputError(
                f"{first.name!r} has the covariance {declaring[first]!r} and {step.name!r} has {own!r}, or they differ "
                "in their options. State one for both, with cluster= or cov=."
            )
        covariance = Cluster(())._holding(covariance._columns)
    columns = {role: {step.token: own.columns[role] for step, own in declaring.items()} for role in roles}
    return Plan(group, covariance, columns)


def _dependence(step: Step, *, last: bool = False) -> Covariance | None:
    """The covariance with which a step declares its rows dependent. With `last`, one since replaced will do."""
    for rival in step.rivals:
        if not (_are_alike(step.covariance, rival.covariance) and _have_same_columns(step, rival)):
            raise InputError(
                f"{step.name!r} and {rival.name!r} come from one fit, under different clusters or designs. {RESTATE}"
            )
    if step.covariance.declares_dependence:
        return step.covariance
    return step.declared if last or step.covariance.model_based else None


def _are_alike(*pair: Covariance) -> bool:
    """Whether two covariances are the same but for the values in their columns, and their random draws."""

    def signature(covariance: Covariance) -> tuple[Any, ...]:
        others = {role.split()[0] for role in covariance.columns} | {"seed", "workers"}
        options = {name: value for name, value in covariance._arguments()[1].items() if name not in others}
        return type(covariance), repr(covariance), tuple(covariance.columns), repr(options)

    return pair[0] is pair[1] or signature(pair[0]) == signature(pair[1])


def _have_same_columns(step: Step, copy: Step) -> bool:
    for role, values in step.covariance.columns.items():
        both, _ = coded([values, copy.covariance.columns[role]], role)
        ours, theirs = (step.counted(on_given(step, codes)) for codes in both)
        if not np.array_equal(ours, theirs):
            return False
    return True


def _clusters(covariance: Covariance | None) -> list[Any]:
    return [] if covariance is None else [column.values for column in covariance._named("cluster").values()]


def _independent_groups(steps: Sequence[Step], *, last: bool = False) -> list[list[Step]]:
    """The steps that share units, or declared clusters whose labels were stated for them at once.

    Other labels are not to be trusted: men and women are different units, but their schools may be the same ones,
    or two lists numbered from 1.
    """
    links: dict[object, list[Token]] = defaultdict(list)
    for step in steps:
        links[step.group].append(step.token)
        if step.labels is not None and _dependence(step, last=last):
            links[step.labels].append(step.token)
    groups = connected(steps, links.values())
    for one, other in (pair for two in combinations(groups, 2) for pair in product(*two)):
        for columns in product(*(_clusters(_dependence(step, last=last)) for step in (one, other))):
            (ours, theirs), labels = coded(columns, "cluster")
            if len(shared := np.intersect1d(ours[ours >= 0], theirs)):
                raise InputError(
                    f"{one.name!r} and {other.name!r} share no unit, but both have a cluster "
                    f"{labels[shared].tolist()[0]!r}, which may or may not be the same one. {RESTATE} "
                    "A label then means one cluster in every fit."
                )
    return groups


# What the user asks for.


def _have_same_units(first: Step, second: Step, length: int) -> bool:
    """Whether a column of this length, which lines up with either step, speaks of the same units in both."""
    if first.rows is None and second.rows is None:
        return True
    ours, theirs = (
        s.numbers if s.sampled.given.n == length else s.stored(s.numbers) for s in (first, second)
    )
    if len(ours) != len(theirs):  # another library's rows, some of whose labels are lost
        return True
    return bool(np.isin(ours[(ours >= 0) & (theirs >= 0)], theirs).all())


def _can_join(steps: Sequence[Step]) -> bool:
    """Whether their rows are at hand, to be put end to end."""
    return if_at_hand(lambda: [step.influence.data.kept for step in steps]) is not None


@dataclass(frozen=True)
class Request:
    """The keywords `cov` and `cluster`, for steps that have rows.

    Where one step is the user's `own` and was given the others, a request is first of all for that step. An
    earlier step on other units keeps its covariance, unless the new one can describe it too.
    """

    steps: Sequence[Step]
    cov: Any
    cluster: Any
    members: Mapping[str, Sequence[Token]]  # the steps that each key of a dict of columns is for
    own: Token = None

    def plans(self) -> list[Plan]:
        cov, groups = self.cov, grouped(self.steps)
        if not groups:
            raise CovarianceError(
                "These estimates are known only by their covariances, so they can have no other."
            )
        has_clusters = self.cluster is not None and self.cluster is not False
        if not has_clusters and isinstance(cov, str) and cov in ("model", "information", "homoskedastic"):
            return [self._model_based(group) for group in groups]
        if self._keeps_clusters():
            return [self._with_declared_clusters(one) for one in _independent_groups(self.steps, last=True)]
        covariance = _default(self.steps) if cov is None and not has_clusters else choose(cov, self.cluster)
        columns = {
            role: self._supplied(values, role, self.steps) for role, values in covariance.columns.items()
        }
        if covariance.declares_dependence and not columns:  # it speaks of the order of one sample's rows
            return [Plan(group, covariance) if self._is_for(group) else _kept(group) for group in groups]

        def can_describe(group: Group) -> bool:
            if columns:
                return any(step.token in supplied for supplied in columns.values() for step in group)
            has_all = not any(step.influence.lacks.keys() & covariance.needs for step in group)
            return has_all and not any(map(_dependence, group)) and _can_join(group)

        meant = [group for group in groups if self._is_for(group) or can_describe(group)]
        others = [_kept(group) for group in groups if group not in meant]
        steps = [step for step in self.steps if any(step in group for group in meant)]
        if columns or _can_join(steps):
            return [Plan(steps, covariance, columns), *others]
        return [*(Plan(group, covariance) for group in meant), *others]  # they share no unit

    def _is_for(self, group: Group) -> bool:
        return self.own is None or any(step.token is self.own for step in group)

    def _model_based(self, group: Group) -> Plan:
        if len(group) > 1:
            raise CovarianceError(
                f"cov={self.cov!r} describes one fit, and says nothing of its covariance with another on the same "
                "units. Use a sandwich, such as 'HC0'."
            )
        if not self._is_for(group):
            return _kept(group)
        return Plan(group, choose(self.cov, None, getattr(group[0].origin, "_model", None)))

    def _keeps_clusters(self) -> bool:
        """Whether this is a kind of cluster covariance, or a resampling, and the steps have units for it."""
        cov = self.cov
        takes = cov in FOR_CLUSTERS if isinstance(cov, str) else isinstance(cov, Resampling) and cov.inherits
        if self.cluster is not None or not takes:
            return False
        return any(step.units is not None or _dependence(step, last=True) for step in self.steps)

    def _with_declared_clusters(self, group: Group) -> Plan:
        declared = _declared(group, last=True)
        if declared is None and group[0].units is not None:
            declared = Plan(group, Cluster(group[0].units), {"cluster": {s.token: s.units for s in group}})
        if declared is None and self.cov in KINDS:  # these independent rows have no clusters, as others have
            return _kept(group)
        covariance = choose(self.cov, None, None, declared and declared.covariance)
        # A column may have changed its role, as PSUs become clusters.
        inherited = {}
        if declared is not None:
            inherited = {
                column: declared.columns[role] for role, column in declared.covariance._columns.items()
            }
        columns = {
            role: inherited.get(column) or self._supplied(column.values, role, group)
            for role, column in covariance._columns.items()
        }
        return Plan(group, covariance, columns)

    def _supplied(self, values: Any, role: str, steps: Sequence[Step]) -> Supplied:
        """Which steps a column is for."""
        if isinstance(values, str):
            return by_name(values, steps, role, every=False)
        if isinstance(values, Mapping):
            members = {key: [s for s in steps if s.token in tokens] for key, tokens in self.members.items()}
            return by_key(values, members, role)
        fitting = {step: own for step in steps if (own := lined_up(step, values)) is not None}
        for step, own in fitting.items():
            if step.token is self.own:
                return {step.token: own}
        is_ambiguous = not all(_have_same_units(*pair, len(values)) for pair in combinations(fitting, 2))
        if (index := pandas_index(values)) is not None and index.is_unique:
            for step in steps:
                if step.by_label and (own := step.sampled.given.index) is not None and own.isin(index).all():
                    fitting.setdefault(step, values.loc[own])
        if is_ambiguous or len({step.group for step in fitting}) > 1:
            raise InputError(
                f"{role} could belong to any of {listing(step.name for step in fitting)}. {RESTATE}"
            )
        if not fitting:  # a column for all their rows together would not say in what order it has them
            raise InputError(f"{role} does not line up with the rows of any of the fits. {RESTATE}")
        return {step.token: own for step, own in fitting.items()}
