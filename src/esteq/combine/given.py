"""Two-step estimation: a fit that is given earlier estimates, and carries their error through.

The second step is an ordinary fit, which holds the given parameters fixed (second_step.py). Its derivative in
those (given_system.py) then joins it to the earlier steps.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.combine.given_system import derivative, is_unread
from esteq.combine.joined import joined_drift
from esteq.combine.labels import check_units, labelled_steps
from esteq.combine.pairing import paired
from esteq.combine.second_step import fit_second_step, own_dependence
from esteq.combine.steps import Given, Member, Step, distinct, members_of, spans_by_token, step_of
from esteq.combine.two_step_fit import TwoStepFit
from esteq.data.params import Layout
from esteq.errors import InputError, listing
from esteq.influence.joint import block_diagonal, spans_of
from esteq.linalg.rank import square_root
from esteq.linalg.tolerances import ROUNDING
from esteq.results.fit import Fit
from esteq.solve.root import Root

OWN = "psi"  # the key of the second step in a dict of columns, unless the user has chosen another


def two_step(entry: Callable[..., Fit], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Fit:
    """`entry(*arguments, **keywords)`, where the keywords include `given`."""
    keywords = dict(keywords)
    given, units, cov, cluster = (keywords.pop(name, None) for name in ("given", "units", "cov", "cluster"))
    withhold = keywords.pop("withhold", True)
    members = _checked(given, units, keywords.get("init"))
    key, earlier = _own_key(members, units, cluster), distinct(members.values())

    second = fit_second_step(entry, arguments, keywords | own_dependence(cov, cluster, arguments), members)
    parts = [part for part in second._layout.parts if part.path[0] not in members]
    size = parts[-1].span.stop
    dependence = _dependence_on(members, earlier, second._root, np.arange(size, second._layout.size))
    step = replace(step_of(key, second), given=dependence)
    own = Member(second[list(range(size))], (step,), step.token)
    steps = paired({**members, key: own}, units, cov, cluster, step.token)

    # An undetermined direction of an earlier step moves these estimates too, unless ψ does not depend on it.
    moves = [
        m.widened(m.estimate._working.slope[:, None] * m.moves, earlier, "undetermined")
        for m in members.values()
    ]
    passed_on = own.estimate._contrast @ dependence.slopes @ np.vstack(moves)
    result = TwoStepFit._of(
        _point=own.estimate._point,
        _contrast=own.widened(own.estimate._contrast, steps),
        _layout=Layout(tuple(parts)),
        _labels=second.names[:size],
        _title=second._title,
        _notes=second._notes,
        _nuisance=second._nuisance,
        _drift=joined_drift(steps, np.hstack([passed_on, own.moves]), np.zeros(size, bool)),
        _steps=tuple(steps),
        _members={name: [s.token for s in labelled_steps(m)] for name, m in {**members, key: own}.items()},
        _own=step.token,
    )
    return result._estimated(cov, cluster, withhold, keep=True)


def _checked(given: Any, units: Any, init: Any) -> dict[str, Member]:
    """The given estimates. Whatever can be refused before the second step is fitted, is."""
    if given is None:
        raise InputError(
            "units= pairs this fit's rows with those of the estimates in given=, and there are none."
        )
    members = members_of(given, "given")
    if not isinstance(init, Mapping):
        raise InputError(
            f'With given=, init must be a dict, such as {{"beta": ...}}. psi gets {listing(members)} beside it.'
        )
    if shared := [key for key in members if key in init]:
        raise InputError(f"{listing(shared)} is a key of both init and given. Rename one of them.")
    if any(member.estimate._noise is not None for member in members.values()):
        raise InputError(
            "Predictions of new observations cannot be given. Give the fit, and predict inside psi."
        )
    check_units(units)
    return members


def _own_key(members: Mapping[str, Member], *columns: Any) -> str:
    """The one key in a dict of columns that names no given estimate."""
    dicts = [one for one in columns if isinstance(one, Mapping)]
    keys = [key for key in dict.fromkeys(chain(*dicts)) if key not in members]
    if len(keys) > 1:
        raise InputError(
            f"The keys {listing(keys)} name nothing in given, which has {listing(members)}. One further key, such as "
            f"{OWN!r}, stands for this fit's own rows."
        )
    return str(keys[0]) if keys else OWN + "_" * (OWN in members)


def _dependence_on(
    members: Mapping[str, Member], earlier: Sequence[Step], root: Root, places: Array
) -> Given:
    """How the second step's root moves with the members, whose values are at these places among its parameters."""
    each = members.values()
    jacobian, is_smooth = derivative(root.system, root.params, places, block_diagonal([*map(_axes, each)]))
    for (key, member), span in zip(members.items(), spans_of([len(m.tangents) for m in each]), strict=True):
        if not jacobian[:, span].any() and is_unread(root, places[span], _axes(member)):
            warnings.warn(
                f"psi does not depend on t[{key!r}], so that estimate's error is not carried through. Values that were "
                f"computed from it beforehand count as known: compute them inside psi, from t[{key!r}].",
                RuntimeWarning,
                stacklevel=2,
            )
    tangents = np.vstack([member.widened(member.tangents, earlier) for member in each])
    by_step = {token: tangents[:, span] for token, span in spans_by_token(earlier).items()}
    sources = [
        None if np.isnan(value) else source
        for member in each
        for value, source in zip(member.estimate.params, member.sources(), strict=True)
    ]
    return Given(root.inverse @ jacobian, by_step, places, sources, is_smooth)


def _axes(member: Member) -> Array:
    """Independent moves of its values by one standard error, as columns."""
    if isinstance(errors := member.estimate._errors, str):
        return np.zeros((len(member.estimate.params), 1))
    return square_root(member.tangents @ errors.matrix @ member.tangents.T, ROUNDING).factor
