"""Decide which rows of several fits are the same unit.

Each piece of knowledge is a `Link` between the rows of some steps. It may come from an earlier join, from the
user's labels (labels.py), or from a shared data object (same_data.py). The joint rows are the connected
components of all the links.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.combine.columns import Supplied
from esteq.combine.labels import (
    CHOICES,
    Link,
    check_units,
    is_among,
    labelled_steps,
    labels_for,
    links_from_labels,
)
from esteq.combine.same_data import rows_in_same_data
from esteq.combine.steps import Member, Step, Token, connected, distinct, given_tokens, grouped
from esteq.cov.base import Covariance
from esteq.errors import InputError
from esteq.system.dependence.order import is_reordered, select_other_rows

# Relative. A revived fit agrees with its original to the solver's tolerance, which is finer. Two samples never
# agree so closely in every estimate and in the spread of every score.
_SAME_FIT = 1e-7


def paired(
    members: Mapping[str, Member], units: Any, cov: Any, cluster: Any, own: Token = None
) -> list[Step]:
    """Every step once, with its rows numbered as those of the steps that share its units.

    `own` is the step that was given the others, if there is one. "independent" then speaks of that step alone.
    """
    check_units(units)
    steps, each = distinct(members.values()), members.values()
    fitted = [step for step in steps if step.known is None]
    _require_nothing_hidden(steps, each)
    supplied: Supplied = {}
    if units == "independent":
        _require_no_copies(combinations(fitted, 2), fitted, each)
        apart = {step.token for step in fitted} if own is None else {own}
    else:
        _require_rows(steps)
        apart = set()
        if units is not None:
            supplied = labels_for(members, units, len(fitted) > 1)
    if len(fitted) < 2:
        return steps

    links, unit_links = [], []
    if supplied:
        has_columns = isinstance(cov, Covariance) and bool(cov.columns)
        is_clustered = has_columns or (cluster is not None and cluster is not False)
        labelled = [step for step in fitted if step.token in supplied]
        of_rows, of_units = links_from_labels(labelled, supplied, units == "rows", is_clustered)
        links, unit_links = [of_rows], [of_units] if of_units else []
    for first, second in combinations([step for step in fitted if step.token not in apart], 2):
        is_settled = {first.token, second.token} <= supplied.keys() or _have_met(first, second, each)
        if not is_settled and (shared := rows_in_same_data(first, second)):
            links.append({first.token: shared[0], second.token: shared[1]})
    for step in fitted:
        has_own_labels = isinstance(units, Mapping) and step.token in supplied
        if not has_own_labels and any(step.token in link for link in links):
            _require_in_order(step)
    for first, second in combinations(fitted, 2) if units == "rows" else ():
        _require_same_selection(first, second)
    for group in (group for member in each for group in grouped(member.steps)):
        if len(group) > 1:
            links.append({step.token: step.rows for step in group})
        unit_links.append({step.token: step.units for step in group if step.units is not None})

    groups = connected(fitted, links)
    if units != "independent":
        _require_no_copies(
            [pair for ours, theirs in combinations(groups, 2) for pair in product(ours, theirs)], fitted, each
        )
    if units is None:
        _require_known(groups, each)
    numbered = {s.token: s for group in groups for s in _numbered(group, links, unit_links, units == "rows")}
    for key, member in members.items():
        _require_apart(key, member, numbered)
        if supplied:
            _require_covered(key, member, numbered, supplied)
    return [numbered.get(step.token, step) for step in steps]


def _have_met(first: Step, second: Step, members: Collection[Member]) -> bool:
    """Whether two steps have been joined before."""
    return any({step.token for step in member.steps} >= {first.token, second.token} for member in members)


# From links to numbers.


def _components(steps: Sequence[Step], links: Sequence[Link]) -> list[Array | None]:
    """A number for each row given of each step, which linked rows share."""
    links = [link for link in links if any(step.token in link for step in steps)]
    if all(keys is None for link in links for keys in link.values()):
        return [None] * len(steps)
    if len(links) == 1 and len(links[0]) == len(steps):
        return [links[0][step.token] for step in steps]
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    starts = np.cumsum([0, *(step.sampled.given.n for step in steps)])
    rows, keys, size = [], [], starts[-1]
    for link in links:
        for step, start in zip(steps, starts, strict=False):
            if step.token in link:
                own = np.arange(step.sampled.given.n) if (own := link[step.token]) is None else own
                rows.append(start + np.flatnonzero(own >= 0))
                keys.append(size + own[own >= 0])
        size = max(own.max() for own in keys) + 1
    edges = np.concatenate(rows), np.concatenate(keys)
    numbers = connected_components(coo_array((np.ones(len(edges[0]), bool), edges), (size, size)), False)[1]
    each = np.split(numbers[: starts[-1]], starts[1:-1])
    # The longest step sets their order, which may be that of time.
    found, first = np.unique(np.concatenate(sorted(each, key=len, reverse=True)), return_index=True)
    ranks = np.zeros(size, np.intp)
    ranks[found[first.argsort()]] = np.arange(len(found))
    return [ranks[own] for own in each]


def _numbered(
    steps: Sequence[Step], links: Sequence[Link], unit_links: Sequence[Link], by_label: bool
) -> list[Step]:
    rows, units, group = _components(steps, links), [None] * len(steps), object()
    if own := [link for link in unit_links if any(step.token in link for step in steps)]:
        units = _components(steps, [*links, *own])  # type: ignore[assignment]
    return [
        replace(step, group=group, rows=numbers, units=codes, by_label=by_label or step.by_label)
        for step, numbers, codes in zip(steps, rows, units, strict=True)
    ]


# Pairings that would be wrong in silence.


def _require_rows(steps: Sequence[Step]) -> None:
    """Refuse to take for independent an estimate that once had rows, beside another that may have had the same."""
    sampled = [s for s in steps if s.known is None or s.known.label not in ("given", "withheld")]
    if len(sampled) > 1 and (lost := [step.name for step in sampled if step.known is not None]):
        raise InputError(
            f"{lost[0]!r} has no influence values, so its covariance with the others is unknown. If it was pooled or "
            "pickled, join the fits first. "
            'If it comes from other data, pass units="independent", or remake it with Estimate.from_cov.'
        )
    fitted = [step for step in steps if step.known is None]
    for step in fitted if len(fitted) > 1 else ():
        step.require_rows()


def _are_same(one: Array, other: Array) -> bool:
    return one.shape == other.shape and np.allclose(one, other, _SAME_FIT, 0, equal_nan=True)


def _require_nothing_hidden(steps: Sequence[Step], members: Collection[Member]) -> None:
    """Refuse to take an estimate that is known only by its covariance for independent of what it rests on."""
    given = given_tokens(steps)
    for first, second in combinations(steps, 2):
        if (first.known is None and second.known is None) or _have_met(first, second, members):
            continue
        if not (first.rests_on or second.rests_on or given & {first.token, second.token}):
            continue
        if (first.rests_on | {first.mark}) & (second.rests_on | {second.mark}):
            raise InputError(
                f"{first.name!r} and {second.name!r} rest on one earlier estimate, so they are not independent, but "
                "a pool or a pickle has lost their covariance. Stack the fits first, and pool or pickle the stacks."
            )


def _require_no_copies(
    apart: Iterable[tuple[Step, Step]], steps: Sequence[Step], members: Collection[Member]
) -> None:
    """Refuse to take a first step for independent of its own copy, as from a pickle, which the user may not see."""
    given = given_tokens(steps)
    for first, second in apart:
        if given.isdisjoint((first.token, second.token)) or _have_met(first, second, members):
            continue
        one, other = first.influence, second.influence
        if _are_same(one.params, other.params) and _are_same(one.meat.diagonal(), other.meat.diagonal()):
            raise InputError(
                f"{first.name!r} and {second.name!r} are copies of one fit, so they are not independent. Give one "
                "object to every later step, and pickle the stack rather than its members."
            )


def _require_in_order(step: Step) -> None:
    """Refuse a fit whose ψ returns its rows in another order, as `r[np.argsort(time)]` does."""
    if (root := step.influence.source) is not None and is_reordered(root.system.route, root.params):
        raise InputError(
            f"The psi of {step.name!r} returns its rows in another order than its data has, so the data cannot pair "
            "them with those of another fit. Sort the data before the fit, and not inside psi; or pass units= a dict "
            "of labels, in the order of each psi's rows."
        )


def _require_same_selection(first: Step, second: Step) -> None:
    """Refuse to pair by position the rows that each ψ picks out of its data, as `y[mask]` and `y[1:]` do."""
    roots = [step.influence.source for step in (first, second)]
    if None not in roots and select_other_rows(*((root.system.route, root.params) for root in roots)):
        raise InputError(
            f"The psi of {first.name!r} and that of {second.name!r} pick different rows of their data, so their rows "
            "cannot be paired by position. Select the rows before the fit, or give the others weight zero; or pass "
            "units= a dict of labels, in the order of each psi's rows."
        )


def _require_known(groups: Sequence[Sequence[Step]], members: Collection[Member]) -> None:
    """Refuse groups of which nothing says whether they share units."""
    for first, second in combinations(groups, 2):
        if not any(_have_met(one, other, members) for one in first for other in second):
            raise InputError(
                f"{first[0].name!r} and {second[0].name!r} were not fitted to the same data object, or psi picks "
                f"rows of its own, and two samples numbered from 0 need not be the same people. {CHOICES}"
            )


def _require_apart(key: str, member: Member, numbered: Mapping[Token, Step]) -> None:
    """Refuse a pairing that makes one row of two that an estimate has kept apart."""

    def count(steps: Sequence[Step]) -> int:
        numbers = (np.concatenate([step.counted(step.numbers) for step in group]) for group in grouped(steps))
        return sum(int(np.count_nonzero(np.bincount(rows))) for rows in numbers)

    after = [numbered[step.token] for step in member.fitted]
    may_merge = any(step.rows is not None for step in after) or len(grouped(member.steps)) > len(
        grouped(after)
    )
    if may_merge and count(after) < count(member.fitted):
        raise InputError(
            f"This pairing takes rows for the same unit that are different units in {key!r}. Give labels that tell "
            "all the units apart, or stack the fits themselves in one call."
        )


def _require_covered(key: str, member: Member, numbered: Mapping[Token, Step], supplied: Supplied) -> None:
    labelled = [numbered[token] for token in supplied]
    for step in labelled_steps(member):
        if step.token not in supplied and not is_among(numbered[step.token], labelled):
            raise InputError(
                f"The labels for {key!r} do not cover the rows of {step.name!r}. Pass the name of a column that "
                "every fit has, or stack the fits themselves in one call."
            )
