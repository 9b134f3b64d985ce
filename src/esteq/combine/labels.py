"""What `units=` says: a label for each row of each step, and from those the links between the steps' rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from numbers import Number
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.combine.columns import Supplied, by_key, by_name, coded, on_given
from esteq.combine.same_data import require_not_renumbered
from esteq.combine.steps import Member, Step, Token
from esteq.data.labels import require_distinct
from esteq.errors import InputError, listing

# A key for each row of some steps, where equal keys mean the same row or unit. None stands for each row's position.
Link = dict[Token, Array | None]

CHOICES = (
    'Say which rows are the same unit: units="rows" pairs them by index label, or by position in arrays; '
    'units="id" by a column of that name; units={"a": labels, "b": labels} by labels of your own; and '
    'units="independent" says that the samples have no unit in common.'
)
# Labels that repeat in more than this share of a fit's rows show a finer level, and not a faulty merge.
_FINER_LEVEL = 0.5


def check_units(units: Any) -> None:
    if not isinstance(units, str | Mapping | None):
        raise InputError(f"units cannot be a {type(units).__name__}. {CHOICES}")


def labelled_steps(member: Member) -> list[Step]:
    """The steps that labels for an estimate are meant for.

    Those of a stack are all its steps. Those of a fit are its own, and any that it was given which has further
    rows of the same population.
    """
    own = next((step for step in member.fitted if step.token is member.own), None)
    if own is None:
        return member.fitted
    return [s for s in member.fitted if s is own or (s.group is own.group and not is_among(s, [own]))]


def is_among(step: Step, others: Sequence[Step]) -> bool:
    """Whether every row of a step that counts is a row of one of the others."""
    numbers = [other.numbers for other in others if other.group is step.group]
    return bool(numbers) and bool(np.isin(step.counted(step.numbers), np.concatenate(numbers)).all())


def labels_for(members: Mapping[str, Member], units: str | Mapping[Any, Any], several: bool) -> Supplied:
    """Each step's labels. Unless there are `several` steps to pair, they are only checked."""
    candidates = {key: labelled_steps(member) for key, member in members.items()}
    if isinstance(units, Mapping):
        found = by_key(units, candidates, "units")
        if several and (missing := [key for key, steps in candidates.items() if steps and key not in units]):
            raise InputError(
                f"units has no labels for {listing(missing)}. Give each of {listing(members)} a key."
            )
        return found
    steps = list({step.token: step for own in candidates.values() for step in own}.values())
    if units == "rows":
        return _indexes(steps) if several else {}
    try:
        return by_name(units, steps, "units", every=several)
    except InputError as error:
        raise InputError(f"{error} {CHOICES}") from None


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


def links_from_labels(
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
    if isinstance(first, np.ndarray):
        return first is second
    return bool(first.equals(second) and first.is_unique)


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
        if any(isinstance(one, kind) != isinstance(other, kind) for kind in (str, tuple, Number)):
            raise InputError(
                f"The units of {first.name!r} have labels like {one!r}, and those of {second.name!r} like {other!r}, "
                "so none could match. Give them one type."
            )
