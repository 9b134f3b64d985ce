"""A fit from a pickle: its numbers at once, and the rest by making its call again when first needed."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._revival import recalling
from esteq.errors import EsteqError
from esteq.results.calls import Call, made
from esteq.results.derived.linearised import Linearised
from esteq.results.estimate import Estimate
from esteq.results.fit import KEPT_IN_PICKLES, Fit, Unavailable

_STORED = (*KEPT_IN_PICKLES, "bread", "meat")
_NEED_EQUATIONS = {"with_cov", "confidence_set", "wild_test"}  # though any estimate answers to them
_AT_HAND = {*dir(Estimate), *Linearised.__annotations__, "replicates"} - _NEED_EQUATIONS
_KEPT = ("params", "_point", "_contrast", "_errors", "_drift")  # exactly as stored, even when revived

# The revived fit may have the stored estimates back from one more step, and a bread from other differences.
SAME_ESTIMATE = 1e-4  # in standard errors
SAME_DIGITS = 1e-9  # relative, for an estimate without an error
SAME_BREAD = 1e-3  # relative to the largest entry of the row
_OF_A_FIT = {*dir(Fit), *Fit.__annotations__}


class Loaded(Fit, kind="Fit"):
    """Turns into the fit that was pickled as soon as it is asked for anything that needs ψ or the data."""

    def __init__(self, plain: dict[str, Any]) -> None:
        self.__dict__.update(Estimate._from_plain(plain).__dict__, _pickled=plain)

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Any:
        return cls(plain)

    def __getattribute__(self, name: str) -> Any:
        plain = object.__getattribute__(self, "__dict__").get("_pickled")  # gone if another thread revived it
        if plain and name in _STORED and name in plain:
            return plain[name]
        if plain and name not in _AT_HAND and (name in _OF_A_FIT or not name.startswith("_")):
            _revive(self, plain, name)
        return object.__getattribute__(self, name)

    @property
    def _residual_df(self) -> int:
        """Format 1 does not hold it."""
        return self._stored_df or self.nobs - self._contrast.shape[1]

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
    loaded.__dict__.update(fit._stored() | {name: getattr(loaded, name) for name in _KEPT})
    object.__setattr__(loaded, "__class__", type(fit))
    loaded.__dict__.pop("_pickled", None)


def _fitted_again(loaded: Loaded, plain: dict[str, Any]) -> Fit:
    if plain["call"] is None:
        raise ValueError("no public function made it, or its data were reordered or changed since the fit.")
    call = Call.loads(plain["call"], plain["call format"])
    try:
        with recalling(loaded.names, loaded._point):
            fit: Fit = made(call.name, call.arguments, call.keywords)
    except EsteqError as error:
        raise ValueError(f"psi or the data may have changed since the fit. {error}") from error
    if fit.nobs != loaded.nobs or fit.names != loaded.names or not _agree(fit, plain):
        raise ValueError("it came out otherwise, so psi or the data have changed since the fit.")
    for cov, cluster in call.changes:
        if plain["call format"] == 1 and not isinstance(cov, str):  # its resampling kept no clusters
            fit = fit._replace(_declared=None)
        fit = fit._under(fit._chosen(cov, cluster))
    return fit._replace(_call=call)


def _agree(fit: Fit, plain: dict[str, Any]) -> bool:
    """Whether the estimates are those stored, and any exact bread too: another ψ may have the same root."""
    root, params = fit._root, plain["params"]
    bread = None if root.smoothed else plain.get("bread")
    if (
        bread is not None
        and (SAME_BREAD * abs(bread).max(axis=1, initial=0) < abs(fit.bread - bread).T).any()
    ):
        return False
    se = np.nan_to_num(np.sqrt(abs(root.variances(root.sandwich(root.meat)))))[: len(params)]
    close = abs(fit.params - params) <= SAME_ESTIMATE * se + SAME_DIGITS * abs(params)
    return bool((close | (np.isnan(fit.params) & np.isnan(params))).all())
