"""Pose the second step as an ordinary fit, with the given parameters after its own, held fixed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.combine.steps import Member, parts_under
from esteq.compiler.plain.arguments import length
from esteq.compiler.transforms.gradient import Gradient
from esteq.cov.by_name import with_named_columns
from esteq.cov.choose import choose
from esteq.cov.cluster import KINDS
from esteq.cov.resampling import Resampling
from esteq.cov.weighting import plain_meat
from esteq.data.arrays import as_data
from esteq.data.effects import Effects
from esteq.data.lazy import overridable
from esteq.data.params import Layout, flatten, leaves
from esteq.errors import InputError, PsiError
from esteq.results.estimate import Estimate
from esteq.results.fit import Fit
from esteq.results.selection import series_as_dict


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
    names = own.names(keywords.get("names"))
    named = {*names, *(str(part.path[0]) for part in own.parts)}

    def key(one: Any) -> Any:
        """A position may count from the end, where the given parameters now are."""
        is_position = (
            isinstance(one, int | np.integer) and not isinstance(one, bool) and str(one) not in named
        )
        return own.locate(one, ())[0] if is_position else one

    def keys(some: Any) -> list[Any]:
        some = [some] if isinstance(some, str | int | np.integer) else some
        return [] if some is None else [key(one) for one in some]

    held = {range(own.size, own.size + len(values)): values}
    fixed, bounds = series_as_dict(keywords.get("fixed")), keywords.get("bounds")
    changed: dict[str, Any] = {"nuisance": keys(keywords.get("nuisance"))}
    if isinstance(fixed, Mapping):
        changed["fixed"] = {key(one): value for one, value in fixed.items()} | held
    else:
        changed["fixed"] = [*keys(fixed), *held]
    if isinstance(bounds, Mapping):
        changed["bounds"] = {key(one): pair for one, pair in bounds.items()}
    elif bounds is not None and len(bounds) == own.size:
        changed["bounds"] = [*bounds, *[(None, None)] * len(values)]
    if keywords.get("names") is not None:
        changed["names"] = [*names, *(f"given[{place}]" for place in range(len(values)))]
    return changed


@overridable("row_counts", lambda data: data)
def _row_counts(data: Sequence[Any]) -> set[int | None]:
    return {length(as_data(value)) for _, value in leaves(dict(enumerate(data)))}


def own_dependence(cov: Any, cluster: Any, arguments: Sequence[Any]) -> dict[str, Any]:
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
    # So may values be for an earlier fit's rows. Those of a psi without data cannot be told before it has run.
    sizes = _row_counts(arguments[1:])
    for values in covariance.columns.values():
        if isinstance(values, str | Mapping) or (sizes and len(values) not in sizes):
            return {}
    return {"cov": covariance}


def _own_layout(init: Mapping[str, Any]) -> Layout:
    return flatten({key: value for key, value in init.items() if not isinstance(value, Effects)})[1]


def fit_second_step(
    entry: Callable[..., Fit],
    arguments: Sequence[Any],
    keywords: dict[str, Any],
    members: Mapping[str, Member],
) -> Fit:
    function, *data = arguments
    trees = {key: _tree(key, member.estimate) for key, member in members.items()}
    init, values = keywords["init"], np.concatenate([member.estimate._point for member in members.values()])
    options = keywords | _shifted(keywords, _own_layout(init), values)
    options |= {"init": {**init, **trees}, "withhold": False}
    has_equations = entry.__name__ == "fit" and callable(function) and not isinstance(function, Gradient)
    posed = _with_their_equations(function, list(trees)) if has_equations else function
    try:
        return entry(posed, *data, **options)
    except PsiError:
        if posed is not function:  # the same fault, in a message that counts the user's equations alone
            constants = flatten(trees)[1].unpack(values)
            entry(lambda *given: function(*given[:-1], {**given[-1], **constants}), *data, **keywords)
            if keywords.get("fixed") is not None:  # no fault: psi has equations for its free parameters alone
                return entry(function, *data, **options)
        raise
