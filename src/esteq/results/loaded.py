"""A fit from a pickle: its numbers at once, and the rest by making its call again when first needed."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._revival import recalling
from esteq.results.calls import Call, made
from esteq.results.estimate import Estimate
from esteq.results.fit import Fit, Unavailable, errors_of

_STORED = ("nobs", "route", "route_reason", "bread", "meat")
_AT_HAND = {*dir(Estimate), *Estimate.__annotations__, "replicates"}
_OF_A_FIT = {*dir(Fit), *Fit.__annotations__}


class Loaded(Fit):
    """Turns into the fit that was pickled as soon as it is asked for anything that needs ψ or the data."""

    def __init__(self, plain: dict[str, Any]) -> None:
        self.__dict__.update(Estimate._from_plain(plain).__dict__, _pickled=plain)

    def __getattribute__(self, name: str) -> Any:
        plain = object.__getattribute__(self, "__dict__").get("_pickled")  # gone if another thread revived it
        if plain and name in _STORED and name in plain:
            return plain[name]
        if plain and name not in _AT_HAND and (name in _OF_A_FIT or not name.startswith("_")):
            _revive(self, plain, name)
        return object.__getattribute__(self, name)

    def _facts(self) -> list[tuple[str, str]]:
        return list(self._pickled["facts"])

    def _plain(self) -> dict[str, Any]:
        return self._pickled


def _revive(loaded: Loaded, plain: dict[str, Any], wanted: str) -> None:
    try:
        fit = _fitted_again(loaded, plain)
    except Exception as error:
        raise Unavailable(
            f"This fit was loaded from a pickle, and {wanted!r} needs its call to be made again, which failed: {error} "
            "Its estimates, errors, Wald tests and display do not."
        ) from error
    loaded.__dict__.update(fit._stored(), params=loaded.params)
    object.__setattr__(loaded, "__class__", type(fit))
    loaded.__dict__.pop("_pickled", None)


def _fitted_again(loaded: Loaded, plain: dict[str, Any]) -> Fit:
    if plain["call"] is None:
        raise ValueError("no public function made it.")
    call = Call.loads(plain["call"], plain["call format"])
    with recalling(loaded.names, plain["params"]):
        fit: Fit = made(call.name, call.arguments, call.keywords)
    if fit.nobs != loaded.nobs or fit.names != loaded.names or not _agree(fit, plain):
        raise ValueError("it came out otherwise, so psi or the data have changed since the fit.")
    for cov, cluster in call.changes:
        fit = fit._replace(_covariance=fit._chosen(cov, cluster))
    same = np.array_equal(fit._contrast, loaded._contrast)  # or the stored errors are in other directions
    return fit._replace(_errors=loaded._errors if same else errors_of(fit._covariance, fit._root), _call=call)


def _agree(fit: Fit, plain: dict[str, Any]) -> bool:
    """Whether the estimates are those stored, and any exact bread too: another ψ may have the same root."""
    root, params = fit._root, plain["params"]
    bread = None if root.smoothed else plain.get("bread")
    if bread is not None and (abs(fit.bread - bread).max(axis=1) > 1e-3 * abs(bread).max(axis=1)).any():
        return False
    se = np.nan_to_num(np.sqrt(abs(root.variances(root.sandwich(root.meat)))))
    return bool((abs(fit.params - params) <= 1e-4 * se + 1e-9 * abs(params)).all())
