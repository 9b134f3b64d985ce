"""Decide which rows of several fits are the same unit.

Each piece of knowledge is a *link*: a key for each row of some steps, where equal keys mean the same row. It may
come from the user's labels, from a shared data object, or from an earlier join. The joint rows are the connected
components of all the links.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.combine.columns import Supplied, by_key, by_name, coded, on_given
from esteq.combine.same_data import require_not_renumbered, rows_in_same_data
from esteq.combine.steps import Member, Step, Token, distinct
from esteq.data.labels import require_distinct
from esteq.errors import InputError, listing
from esteq.system.dependence.order import displaced_rows

Link = dict[Token, Array | None]  # None stands for each row's position

CHOICES = (
    'Say which rows are the same unit: units="rows" pairs them by index label, or by position in arrays; '
    'units="id" by a column of that name; units={"a": labels, "b": labels} by labels of your own; and '
    'units="independent" says that the samples have no unit in common.'
)
# Labels that repeat in more than this share of a fit's rows show a finer level, and not a faulty merge.
_FINER_LEVEL = 0.5
# Two samples never agree so closely, in relative terms, in every estimate and in the spread of every score.
_SAME_FIT = 1e-7


def labelled_steps(member: Member) -> list[Step]:
    """The steps that labels for an estimate are meant for: all of a stack's; or a fit's own, and any that it was
    given which has further rows of the same population."""
    own = next((step for step in member.fitted if step.token is member.own), None)
    if own is None:
        return member.fitted
    return [s for s in member.fitted if s is own or (s.group is own.group and not _is_among(s, [own]))]


def _is_among(step: Step, others: Sequence[Step]) -> bool:
    """Whether every row of a step that counts is a row of one of the others."""
    numbers = [other.numbers for other in others if other.group is step.group]
    return bool(numbers) and bool(np.isin(step.counted(step.numbers), np.concatenate(numbers)).all())


def paired(members: Mapping[str, Member], units: Any, clustered: bool, own: str | None = None) -> list[Step]:
    """Every step once, with its rows numbered as those of the steps that share its units.

    `clustered` is whether clusters have been stated. `own` names the fit that was given the other members:
    "independent" then speaks of that fit alone.
    """
    steps = distinct(members.values())
    fitted = [step for step in steps if step.known is None]
    independent = isinstance(units, str) and units == "independent"
    if not independent:
        _require_rows(steps)
    else:
        _require_no_copies(fitted, members.values())
    if not isinstance(units, str | Mapping | None):
        raise InputError(f"units cannot be a {type(units).__name__}. {CHOICES}")
    for step in fitted if len(fitted) > 1 and not independent else ():
        step.require_rows()
    supplied = {} if units is None or independent else _labels(members, units, len(fitted) > 1)
    if len(fitted) < 2:
        return steps
    earlier = [link for member in members.values() for link in _links_of(member.fitted)]
    links, unit_links = [rows for rows, _ in earlier if len(rows) > 1], [keys for _, keys in earlier if keys]
    known = len(links)
    if supplied:
        labelled = [step for step in fitted if step.token in supplied]
        rows, keys = _links_from_labels(labelled, supplied, units == "rows", clustered)
        links, unit_links = [*links, rows], [*unit_links, *([keys] if keys else [])]
    apart = {members[own].own} if independent and own else set()
    for first, second in combinations(fitted, 2) if own or not independent else ():
        tokens = {first.token, second.token}
        is_settled = tokens & apart or tokens <= supplied.keys() or _meet(tokens, members.values())
        if not is_settled and (shared := rows_in_same_data(first, second)):
            links.append(dict(zip((first.token, second.token), shared, strict=True)))
    for step in fitted:
        is_labelled = isinstance(units, Mapping) and step.token in supplied
        if not is_labelled and any(step.token in link for link in links[known:]):
            _require_in_order(step)
    groups = _groups(fitted, links)
    if units is None:
        _require_known(groups, members.values())
    numbered = {s.token: s for group in groups for s in _numbered(group, links, unit_links, units == "rows")}
    for key, member in members.items():
        _require_apart(key, member, numbered)
        for step in labelled_steps(member) if supplied else ():
            if step.token not in supplied and not _is_among(
                numbered[step.token], [numbered[t] for t in supplied]
            ):
                raise InputError(
                    f"The labels for {key!r} do not cover the rows of {step.name!r}. Pass the name of a column that "
                    "every fit has, or stack the fits themselves in one call."
                )
    return [numbered.get(step.token, step) for step in steps]


def _require_rows(steps: Sequence[Step]) -> None:
    """Refuse to take for independent an estimate that once had rows, beside another that may have had the same."""
    sampled = [s for s in steps if s.known is None or s.known.label not in ("given", "withheld")]
    if len(sampled) > 1 and (lost := [step.name for step in sampled if step.known is not None]):
        raise InputError(
            f"{lost[0]!r} has no influence values, so its covariance with the others is unknown. If it was pooled or "
            "pickled, join the fits first. If it is an average over absorbed effects, fit those as C(name) instead. "
            'If it comes from other data, pass units="independent", or remake it with Estimate.from_cov.'
        )


def _require_no_copies(steps: Sequence[Step], members: Collection[Member]) -> None:
    """Refuse to take a first step for independent of its own copy, as from a pickle, which the user may not see."""
    given = {token for step in steps if step.given for token in step.given.tangents}
    for pair in combinations(steps, 2):
        first, second = (step.influence for step in pair)
        tokens = {step.token for step in pair}
        if not tokens & given or _meet(tokens, members) or first.basis.shape != second.basis.shape:
            continue
        one, other = (np.r_[x.params, x.meat.diagonal()] for x in (first, second))
        if np.allclose(one, other, _SAME_FIT, 0, equal_nan=True):
            raise InputError(
                f"{pair[0].name!r} and {pair[1].name!r} are copies of one fit, so they are not independent. Give one "
                "object to every later step, and pickle the stack rather than its members."
            )


def _require_in_order(step: Step) -> None:
    """Refuse a fit whose ψ returns its rows in another order, as `r[np.argsort(time)]` does."""
    if (root := step.influence.source) is not None and displaced_rows(root.system.route, root.params):
        raise InputError(
            f"The psi of {step.name!r} returns its rows in another order than its data has, so the data cannot pair "
            "them with those of another fit. Sort the data before the fit, and not inside psi; or pass units= a dict "
            "of labels, in the order of each psi's rows."
        )


def _meet(tokens: Collection[Token], members: Collection[Member]) -> bool:
    """Whether the steps have been joined before."""
    return any({step.token for step in member.steps}.issuperset(tokens) for member in members)


def _links_of(steps: Sequence[Step]) -> list[tuple[Link, Link]]:
    """What earlier joins found: the rows of each group, and its units if it has any."""
    groups: dict[object, list[Step]] = {}
    for step in steps:
        groups.setdefault(step.group, []).append(step)
    return [
        ({s.token: s.rows for s in group}, {s.token: s.units for s in group if s.units is not None})
        for group in groups.values()
    ]


# Labels.


def _labels(members: Mapping[str, Member], units: Any, several: bool) -> Supplied:
    candidates = {key: labelled_steps(member) for key, member in members.items()}
    if isinstance(units, Mapping):
        found = by_key(units, candidates, "units")
        if several and (missing := [key for key, steps in candidates.items() if steps and key not in units]):
            raise InputError(
                f"units has no labels for {listing(missing)}. Give each of {listing(members)} a key."
            )
    else:
        steps = list({step.token: step for own in candidates.values() for step in own}.values())
        if units != "rows":
            try:
                found = by_name(units, steps, "units", every=several)
            except InputError as error:
                raise InputError(f"{error} {CHOICES}") from None
        else:
            found = _indexes(steps) if several else {}
    return found


def _indexes(steps: Sequence[Step]) -> Supplied:
    for step in steps:
        if not step.sampled.has_labels:
            raise InputError(
                f"The library that fitted {step.name!r} does not keep the index of its rows, so they cannot be paired "
                "by label. Pass units= the name of a column that identifies them, or a dict of labels."
            )
    indexes = {step.token: step.sampled.given.index for step in steps}
    if not (bare := [step for step in steps if indexes[step.token] is None]):
        for pair in combinations(steps, 2):
            require_not_renumbered(*pair)
        return indexes
    first, *others = [index for index in indexes.values() if index is not None] or [None]
    sizes = {step.sampled.given.n for step in steps}
    if len(sizes) > 1 or not all(index.equals(first) for index in others):
        fault = f"have {listing(sorted(sizes))} rows" if len(sizes) > 1 else "have different indexes"
        raise InputError(
            f'{bare[0].name!r} has no index, so units="rows" pairs rows by position, but the fits {fault}. Pass '
            'units= a dict with the labels of each fit\'s rows, or "independent" if they share no unit.'
        )
    return dict.fromkeys(indexes, np.arange(sizes.pop()) if first is None else first)


def _links_from_labels(
    steps: Sequence[Step], supplied: Supplied, are_rows: bool, clustered: bool
) -> tuple[Link, Link | None]:
    """The link between the rows, and that between the units if any unit has several rows."""
    columns = [supplied[step.token] for step in steps]
    if are_rows and all(_same_index(columns[0], other) for other in columns):
        return dict.fromkeys(supplied), None
    # Sorted labels stay so, since a series of rows may be one in time.
    in_order = are_rows and all(getattr(column, "is_monotonic_increasing", False) for column in columns)
    found, labels = coded(columns, "units", sort=in_order and len({column.dtype for column in columns}) == 1)
    if labels.dtype.kind in "OU" and labels.dtype != "category":
        require_distinct(labels.tolist(), "units")
    codes = [on_given(*pair) for pair in zip(steps, found, strict=True)]
    _require_comparable(steps, codes, labels)
    repeats = [_repeated(step, own, labels) for step, own in zip(steps, codes, strict=True)]
    for step, (share, examples) in zip(steps, repeats, strict=True):
        is_finer = share > _FINER_LEVEL and any(not other for other, _ in repeats)
        if share and (are_rows or not (clustered or is_finer or step.covariance.declares_dependence)):
            remedy = (
                "Give the data an index that tells its rows apart, or pass units= a column's name."
                if are_rows
                else "If these are several rows of one unit, say so with cluster=; otherwise correct the labels."
            )
            raise InputError(f"{step.name!r} has more than one row labelled {listing(examples)}. {remedy}")
    link: Link = {step.token: own for step, own in zip(steps, codes, strict=True)}
    if all(np.bincount(own[own >= 0]).max() == 1 for own in codes):
        return link, None
    # A unit's first row in one fit goes with its first in another, and so on. They are summed in any case.
    turns = [_turns(step, own) for step, own in zip(steps, codes, strict=True)]
    keys, _ = coded([own + len(labels) * turn for own, turn in zip(codes, turns, strict=True)], "units")
    rows: Link = {s.token: np.where(own < 0, -1, key) for s, own, key in zip(steps, codes, keys, strict=True)}
    return rows, link if any(share for share, _ in repeats) else None


def _same_index(first: Any, second: Any) -> bool:
    return (
        first is second if isinstance(first, np.ndarray) else bool(first.equals(second) and first.is_unique)
    )


def _repeated(step: Step, codes: Array, labels: Any) -> tuple[float, list[Any]]:
    """The share of the rows that count whose label is not theirs alone, and such labels."""
    counted = step.counted(codes)
    if (counted < 0).any():
        row = step.sampled.given.label(int(step.counted(np.arange(len(codes)))[counted.argmin()]))
        raise InputError(
            f"{step.name!r} has no label for its unit in {row}. Fill it in, or leave the row out."
        )
    counts = np.bincount(counted)
    return counts[counts > 1].sum() / len(counted), labels[np.flatnonzero(counts > 1)].tolist()


def _turns(step: Step, codes: Array) -> Array:
    """How many rows with the same code come before each, where those that count come first."""
    left_out = np.ones(len(codes), bool)
    left_out[step.counted(np.arange(len(codes)))] = False
    order, turns = np.lexsort((left_out, codes)), np.empty(len(codes), np.intp)
    turns[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return np.where(codes < 0, 0, turns)


def _require_comparable(steps: Sequence[Step], codes: Sequence[Array], labels: Any) -> None:
    """Labels 17 and "17" would silently make two samples disjoint."""
    examples = [labels[[own.max()]].tolist()[0] for own in codes]
    for (first, one), (second, other) in combinations(zip(steps, examples, strict=True), 2):
        if any(
            isinstance(one, kind) != isinstance(other, kind) for kind in (str, tuple, int | float | np.number)
        ):
            raise InputError(
                f"The units of {first.name!r} have labels like {one!r}, and those of {second.name!r} like {other!r}, "
                "so none could match. Give them one type."
            )


# From links to numbers.


def _groups(steps: Sequence[Step], links: Sequence[Link]) -> list[list[Step]]:
    """The steps that links connect."""
    sets = [{step.token} for step in steps]
    for link in links:
        met = [tokens for tokens in sets if not tokens.isdisjoint(link)]
        sets = [tokens for tokens in sets if tokens not in met] + [set().union(*met)]
    return [[step for step in steps if step.token in tokens] for tokens in sets]


def _require_known(groups: Sequence[Sequence[Step]], members: Collection[Member]) -> None:
    """Refuse groups of which nothing says whether they share units."""
    for first, second in combinations(groups, 2):
        if not any(_meet({one.token, other.token}, members) for one in first for other in second):
            raise InputError(
                f"{first[0].name!r} and {second[0].name!r} were not fitted to the same data object, and two samples "
                f"numbered from 0 need not be the same people. {CHOICES}"
            )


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


def _require_apart(key: str, member: Member, numbered: Mapping[Token, Step]) -> None:
    """Refuse a pairing that makes one row of two that an estimate has kept apart."""

    def count(steps: Sequence[Step]) -> int:
        groups: dict[object, list[Array]] = {}
        for step in steps:
            groups.setdefault(step.group, []).append(step.counted(step.numbers))
        return sum(int(np.count_nonzero(np.bincount(np.concatenate(rows)))) for rows in groups.values())

    after = [numbered[step.token] for step in member.fitted]
    may_merge = (
        any(step.rows is not None for step in after) or len({step.group for step in member.fitted}) > 1
    )
    if may_merge and count(after) < count(member.fitted):
        raise InputError(
            f"This pairing takes rows for the same unit that are different units in {key!r}. Give labels that tell "
            "all the units apart, or stack the fits themselves in one call."
        )
