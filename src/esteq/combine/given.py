"""Two-step estimation: a fit that is given earlier estimates, and carries their error through.

The second step is an ordinary fit with the given parameters after its own, held fixed. Its derivative in those
then joins it to the earlier steps.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from esteq._types import Array
from esteq.combine.given_system import derivative
from esteq.combine.joined import Joined, joined_drift
from esteq.combine.pairing import CHOICES, labelled_steps, paired
from esteq.combine.stack import moves_of, states_clusters
from esteq.combine.steps import (
    Given,
    Member,
    Step,
    distinct,
    members_of,
    parts_under,
    spans_by_token,
    step_of,
)
from esteq.compiler.plain.arguments import length
from esteq.compiler.transforms.gradient import Gradient
from esteq.cov.by_name import with_named_columns
from esteq.cov.choose import choose
from esteq.cov.cluster import KINDS
from esteq.cov.resampling import Resampling
from esteq.cov.weighting import plain_meat
from esteq.data.arrays import as_data
from esteq.data.effects import Effects
from esteq.data.lazy import holds_lazy
from esteq.data.params import Layout, flatten, leaves
from esteq.errors import CovarianceError, InputError, PsiError, listing
from esteq.linalg.rank import square_root
from esteq.linalg.tolerances import ROUNDING
from esteq.results.estimate import Estimate
from esteq.results.fit import Fit, Unavailable
from esteq.results.hypotheses.test import Test
from esteq.results.kinds.from_influence import InfluenceEstimate

OWN = "psi"  # the key of the second step in a dict of columns, unless the user has chosen another


class TwoStepFit(Joined, Fit, kind="TwoStepFit"):  # type: ignore[override]
    """A fit whose errors include those of the estimates that it was given."""

    _model = None

    @property
    def _step(self) -> Step:
        current = self._revived()
        return next(step for step in current._steps if step.token is current._own)

    def _refuse(self, *_: Any) -> NoReturn:
        raise NeedsAllEquations(
            "This fit was given earlier estimates, and what was asked for would leave out their error. Use wald or "
            "conf_int, or stack the equations of both steps in one psi."
        )

    _root: Any = property(_refuse)
    _under_null = _refuse

    def lr_test(self, other: Fit) -> Test:
        """Refused: with estimates from an earlier step, the likelihood ratio is not chi-squared."""
        self._refuse()

    @property
    def _objective(self) -> Any:  # type: ignore[override]
        return self._step.origin._objective

    @property
    def _covariance(self) -> Any:  # type: ignore[override]
        step = self._step
        return next(source.covariance for source in self._revived()._sources if step in source.steps)

    @property
    def _dependent(self) -> bool:
        return bool(self._step.covariance.declares_dependence)

    @property
    def nobs(self) -> int:
        """The number of observations of the second step."""
        return int(self._pickled["nobs"] if self._pickled else self._step.origin.nobs)

    route = property(lambda self: self._step.origin.route, doc=Fit.route.__doc__)
    route_reason = property(lambda self: self._step.origin.route_reason, doc=Fit.route_reason.__doc__)
    passes = property(lambda self: self._step.origin.passes, doc=Fit.passes.__doc__)
    effects = property(lambda self: self._step.origin.effects, doc=Fit.effects.__doc__)
    moments = property(lambda self: self._step.origin.moments, doc="As for `gmm`.")
    weight_matrix = property(lambda self: self._step.origin.weight_matrix, doc="As for `gmm`.")

    def j_test(self) -> Test:
        """Hansen's test of the over-identifying restrictions of `gmm`, allowing for the given estimates' error."""
        current, step = self._revived(), self._step
        if step.given is None or not hasattr(step.origin, "_unfitted"):
            raise Unavailable("Only a fit by gmm has over-identifying restrictions to test.")
        system, root = (
            step.origin._outcome.system.restricted(step.origin._unfitted(), None),
            step.origin._root,
        )
        assert step.given.places is not None
        values = system.values(root.params) @ system.left.T
        gaps = InfluenceEstimate.of(system.total(root.params), values, like=step.origin, withhold=False)
        slopes = derivative(system, root.params, step.given.places, np.zeros((len(step.given.places), 1)))[0]
        unfitted = replace(
            step, token=gaps._influence, k=len(slopes), drift=None, origin=gaps,
            given=step.given._replace(slopes=slopes, places=None),
        )  # fmt: skip
        steps = [*(other for other in current._steps if other is not step), unfitted]
        steps = [
            replace(s, covariance=plain_meat(s.covariance), declared=None) if s.known is None else s
            for s in steps
        ]
        contrast = np.eye(sum(one.k for one in steps))[-unfitted.k :]
        joined = Joined._of(_point=gaps.params, _contrast=contrast, _steps=steps, _members={})._estimated(
            None, None, False, keep=True
        )
        variance = contrast @ joined._variance.matrix @ contrast.T
        return Test("Hansen's J", float(gaps.params @ np.linalg.solve(variance, gaps.params)), unfitted.k)

    def _counts(self) -> list[tuple[str, str]]:
        origin = self._step.origin
        if self._step.known is not None:
            return []
        sizes = (
            step.name
            if step.known is not None
            else f"{step.name} ({step.influence.data.nobs:,} observations)"
            for step in self._steps
            if step is not self._step
        )
        facts = [("Observations", origin._count()), ("Given", f"{', '.join(sizes)}, with their error")]
        if getattr(origin, "_overidentifying", 0):
            facts.append(("Hansen's J", self.j_test()._outcome()))
        return facts + Fit._details(origin)


class NeedsAllEquations(CovarianceError, Unavailable):
    """A two-step fit has no one root. It is an AttributeError so that `hasattr` answers."""


def _tree(key: str, estimate: Estimate) -> Any:
    """An estimate's values as a branch of `init`."""
    import pandas as pd

    tree: dict[Any, Any] = {}
    for part in parts_under(key, estimate, 0):
        branch, values = tree, estimate._point[part.span].reshape(part.shape)
        for name in part.path[:-1]:
            branch = branch.setdefault(name, {})
        branch[part.path[-1]] = values if part.labels is None else pd.Series(values, part.labels)
    return tree[key]


def _with_their_equations(psi: Callable[..., Any], keys: Sequence[str]) -> Callable[..., Any]:
    """ψ with a stand-in equation for each given parameter, which holding it fixed leaves out again."""

    def with_given(*arguments: Any) -> Any:
        own, held = psi(*arguments), {key: arguments[-1][key] for key in keys}
        return {**own, **held} if hasattr(own, "keys") and not hasattr(own, "shape") else (own, held)

    vars(with_given).update(__wrapped__=psi, aligned=getattr(psi, "aligned", {}))
    return with_given


def _shifted(keywords: Mapping[str, Any], own: Layout, values: Array) -> dict[str, Any]:
    """The keywords that refer to parameters, with the given ones after the user's, and fixed."""

    def key(one: Any) -> Any:
        return (
            own.locate(one, ())[0] if isinstance(one, int | np.integer) and not isinstance(one, bool) else one
        )

    def keys(some: Any) -> list[Any]:
        return [key(one) for one in ([some] if isinstance(some, str | int | np.integer) else some)]

    held, fixed, bounds = dict(enumerate(values, own.size)), keywords.get("fixed"), keywords.get("bounds")
    changed: dict[str, Any] = {"nuisance": keys(keywords.get("nuisance", ()))}
    if isinstance(fixed, Mapping):
        changed["fixed"] = {key(one): value for one, value in fixed.items()} | held
    else:
        changed["fixed"] = [*keys(() if fixed is None else fixed), *held]
    if isinstance(bounds, Mapping):
        changed["bounds"] = {key(one): pair for one, pair in bounds.items()}
    elif bounds is not None and len(bounds) == own.size:
        changed["bounds"] = dict(enumerate(bounds))
    if keywords.get("names") is not None:
        changed["names"] = [
            *own.names(keywords["names"]),
            *(f"given[{place}]" for place in range(len(values))),
        ]
    return changed


def _own_dependence(cov: Any, cluster: Any, arguments: Sequence[Any]) -> dict[str, Any]:
    """What the second step's own fit needs to know of the covariance: which of its rows are dependent."""
    if cov is None and cluster is None:
        return {}
    if cluster is False or (isinstance(cov, str) and (cov == "model" or (cov in KINDS and cluster is None))):
        return {}
    if cluster is None and isinstance(cov, Resampling) and cov.takes_clusters:  # strata alone join no rows
        return {}
    covariance = plain_meat(choose(cov, cluster))
    with suppress(InputError):  # a name may be that of a column of an earlier fit's frame
        covariance = with_named_columns(arguments, {"cov": covariance})["cov"]
    if holds_lazy(*arguments):
        return {"cov": covariance}
    # So may values be for an earlier fit's rows. Those of a psi without data cannot be told before it has run.
    sizes = {length(as_data(value)) for _, value in leaves(dict(enumerate(arguments[1:])))}
    for values in covariance.columns.values():
        if isinstance(values, str | Mapping) or (sizes and len(values) not in sizes):
            return {}
    return {"cov": covariance}


def _own_layout(init: Mapping[str, Any]) -> Layout:
    return flatten({key: value for key, value in init.items() if not isinstance(value, Effects)})[1]


def _second_step(
    entry: Callable[..., Fit],
    arguments: Sequence[Any],
    keywords: dict[str, Any],
    members: Mapping[str, Member],
) -> Fit:
    function, *data = arguments
    trees = {key: _tree(key, member.estimate) for key, member in members.items()}
    init, values = keywords["init"], np.concatenate([member.estimate._point for member in members.values()])
    options = (
        keywords
        | _shifted(keywords, _own_layout(init), values)
        | {"init": {**init, **trees}, "withhold": False}
    )
    posed = (
        _with_their_equations(function, list(trees))
        if entry.__name__ == "fit" and callable(function) and not isinstance(function, Gradient)
        else function
    )
    try:
        return entry(posed, *data, **options)
    except PsiError:
        if posed is not function:  # the same fault, in a message that counts the user's equations alone
            constants = flatten(trees)[1].unpack(values)
            entry(lambda *given: function(*given[:-1], {**given[-1], **constants}), *data, **keywords)
        raise


def _axes(members: Mapping[str, Member]) -> Array:
    """Independent moves of the given values by one standard error, as if they were independent of each other."""
    from scipy.linalg import block_diag

    blocks = []
    for estimate in (member.estimate for member in members.values()):
        if isinstance(estimate._errors, str):
            blocks.append(np.zeros((len(estimate.params), 1)))
            continue
        tangents = estimate._tangents[:, : estimate._contrast.shape[1]]
        blocks.append(square_root(tangents @ estimate._errors.matrix @ tangents.T, ROUNDING).factor)
    return np.asarray(block_diag(*blocks))


def _own_key(members: Mapping[str, Member], *columns: Any) -> str:
    """The one key in a dict of columns that names no given estimate."""
    keys = list(
        dict.fromkeys(key for one in columns if isinstance(one, Mapping) for key in one if key not in members)
    )
    if len(keys) > 1:
        raise InputError(
            f"The keys {listing(keys)} name nothing in given, which has {listing(members)}. One further key, such as "
            f"{OWN!r}, stands for this fit's own rows."
        )
    return str(keys[0]) if keys else OWN + "_" * (OWN in members)


def two_step(entry: Callable[..., Fit], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Fit:
    """`entry(*arguments, **keywords)`, where the keywords include `given`."""
    keywords = dict(keywords)
    given, units = keywords.pop("given", None), keywords.pop("units", None)
    cov, cluster, withhold = (
        keywords.pop("cov", None),
        keywords.pop("cluster", None),
        keywords.pop("withhold", True),
    )
    if given is None:
        raise InputError(
            "units= pairs this fit's rows with those of the estimates in given=, and there are none."
        )
    members, init = members_of(given, "given"), keywords.get("init")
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
    if not isinstance(units, str | Mapping | None):
        raise InputError(f"units cannot be a {type(units).__name__}. {CHOICES}")
    key, earlier = _own_key(members, units, cluster), distinct(members.values())
    second = _second_step(entry, arguments, keywords | _own_dependence(cov, cluster, arguments), members)
    root, shown = second._root, second._layout
    parts = [part for part in shown.parts if part.path[0] not in members]
    size = parts[-1].span.stop
    places = np.arange(size, shown.size)

    def across(rows: Callable[[Member], Array], width: str) -> Array:
        return np.vstack([member.widened(rows(member), earlier, width) for member in members.values()])

    tangents = across(lambda member: member.estimate._tangents[:, : member.estimate._contrast.shape[1]], "k")
    moves = across(lambda member: member.estimate._working.slope[:, None] * moves_of(member), "undetermined")
    jacobian, smooth = derivative(root.system, root.params, places, _axes(members))
    slopes, determined = (
        root.inverse @ jacobian,
        ~np.isnan(np.concatenate([m.estimate.params for m in members.values()])),
    )
    sources = [source for member in members.values() for source in member.sources()]
    fed = Given(
        slopes,
        {token: tangents[:, span] for token, span in spans_by_token(earlier).items()},
        places,
        [source if known else None for source, known in zip(sources, determined, strict=True)],
        smooth,
    )
    step = replace(step_of(key, second), given=fed)
    own = Member(second[list(range(size))], (step,), step.token)
    steps = paired({**members, key: own}, units, states_clusters(cov, cluster), key)
    # An undetermined direction of an earlier step moves these estimates too, unless ψ does not depend on it.
    moves = np.hstack([own.estimate._contrast @ slopes @ moves, moves_of(own)])
    result = TwoStepFit._of(
        _point=own.estimate._point,
        _contrast=own.widened(own.estimate._contrast, steps),
        _layout=Layout(tuple(parts)),
        _labels=second.names[:size],
        _title=second._title,
        _notes=second._notes,
        _nuisance=second._nuisance,
        _drift=joined_drift(steps, moves, np.zeros(size, bool)),
        _steps=tuple(steps),
        _members={
            name: [one.token for one in labelled_steps(m)] for name, m in {**members, key: own}.items()
        },
        _own=step.token,
    )
    return result._estimated(cov, cluster, withhold, keep=True)
