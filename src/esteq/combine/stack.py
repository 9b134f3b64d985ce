"""Several estimates as one, with the covariances between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.combine.joined import Joined, joined_drift
from esteq.combine.labels import labelled_steps
from esteq.combine.pairing import paired
from esteq.combine.steps import Member, Step, members_of, parts_under, places_of
from esteq.cov.base import Covariance
from esteq.data.arrays import read_only
from esteq.data.params import Layout, Part
from esteq.errors import InputError, listing
from esteq.results.derived.resampled import Recipe, values_at
from esteq.results.estimate import Estimate
from esteq.results.scales.scale import Scale
from esteq.results.selection import one_array


def _names(key: str, estimate: Estimate) -> list[str]:
    """Each name after the key and a dot, or the key alone for one estimate that has no name of its own."""
    is_nameless = estimate.names in (("value",), ("beta",))
    return [key] if is_nameless else [f"{key}.{name}" for name in estimate.names]


def _recipe(members: Sequence[Member], steps: Sequence[Step], joined: Joined) -> Recipe:
    """Each member's own, applied to its part of a replicate's shift."""
    k = sum(step.k for step in steps)
    shift = Estimate._of(
        params=np.zeros(k), _point=np.zeros(k), _contrast=np.eye(k), _errors="", _layout=one_array((k,)),
        _labels=None, _derived_from=joined,
    )  # fmt: skip
    places = [places_of(member.steps, steps) for member in members]

    def function(shifts: Array) -> Array:
        return np.hstack(
            [values_at(m.estimate, shifts[:, own]) for m, own in zip(members, places, strict=True)]
        )

    return Recipe((shift,), function)


@checks_keywords
def stack(
    estimates: Mapping[str, Estimate],
    *,
    units: Any = None,
    cluster: Any = None,
    cov: str | Covariance | None = None,
    withhold: bool = True,
) -> Estimate:
    """Join estimates into one, with the covariance that their equations would have if stacked.

    Nothing is fitted again. The samples may be the same, overlapping or disjoint, and have their own weights.

    Parameters
    ----------
    estimates : dict
        Fits, functions of fits or other stacks, by name. One that is known only by its covariance is independent of
        the rest. In the result, `"crude.x"` names an estimate, and a function gets it as `t["crude"]["x"]`.
    units : "rows", "independent", a column's name or a dict of labels, optional
        Which rows are the same unit. "rows" pairs them by index label, or by position in arrays. Labels may repeat
        where a unit has several rows, as a person has visits. It may be left out for fits to one data object.
    cluster, cov, withhold
        As for `fit`. A column is a name in the fits' frames, values that line up with one fit, or a dict of either
        by key. By default, declared clusters are kept, and independent samples keep their own covariances.

    Examples
    --------
    >>> import esteq
    >>> data = {"y": [1, 2, 4, 7, 3, 9], "x": [0, 1, 1, 2, 1, 3], "z": [1, 0, 2, 2, 0, 1]}
    >>> both = esteq.stack({"crude": esteq.ols("y ~ x", data), "adjusted": esteq.ols("y ~ x + z", data)})
    >>> change = both.transform(lambda t: t["crude"]["x"] - t["adjusted"]["x"])
    >>> change.params.round(3), change.se.round(3)
    (array([0.154]), array([0.169]))
    """
    members = members_of(estimates, "stack")
    steps = paired(members, units, cov, cluster)
    each = [member.estimate for member in members.values()]
    parts: list[Part] = []
    for key, member in members.items():
        parts += parts_under(key, member.estimate, parts[-1].span.stop if parts else 0)
    names = [name for key, member in members.items() for name in _names(key, member.estimate)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"More than one estimate would be named {listing(repeated)}. Choose other keys.")
    starts = np.cumsum([0, *(len(one.params) for one in each)])
    nuisance = [start + place for one, start in zip(each, starts, strict=False) for place in one._nuisance]
    point = read_only(np.concatenate([one._point for one in each]))
    moves = np.vstack([member.widened(member.moves, steps, "undetermined") for member in members.values()])
    settled = [np.zeros(len(one.params), bool) if one._drift is None else one._drift.settled for one in each]
    noise = [np.zeros(len(one.params)) if one._noise is None else one._noise for one in each]
    contrasts = [member.widened(member.estimate._contrast, steps) for member in members.values()]
    has_scale = any(one._scale is not None for one in each)
    result = Joined._of(
        _point=point,
        _contrast=np.vstack(contrasts),
        _layout=Layout(tuple(parts)),
        _labels=names,
        _title="Stacked estimates",
        _notes=tuple(dict.fromkeys(note for one in each for note in one._caveats())),
        _nuisance=tuple(map(int, nuisance)),
        _scale=Scale.joined(*(one._working for one in each)) if has_scale else None,
        _drift=joined_drift(steps, moves, np.concatenate(settled)),
        _noise=np.concatenate(noise) if any(one._noise is not None for one in each) else None,
        _steps=tuple(steps),
        _members={key: [step.token for step in labelled_steps(member)] for key, member in members.items()},
        _recipe_is_lost=any(
            getattr(one._origin, "_recipe_is_lost", False)
            or (one._origin is None and one._replicates is not None)
            for one in each
        ),
    )
    if any(one._recipe is not None for one in each):
        result = result._replace(_recipe=_recipe([*members.values()], steps, result))
    return result._estimated(cov, cluster, withhold, keep=True)
