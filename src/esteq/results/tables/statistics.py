"""The figures about a whole fit that a table shows under its estimates."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from esteq.errors import EsteqError
from esteq.results.display import numbers


class Statistic(NamedTuple):
    heading: str
    text: Callable[[Any], str]  # it raises AttributeError, or one of esteq's errors, for a fit that has none
    usual: bool = False  # whether it is shown without being asked for


def _covariance(fit: Any) -> str:
    variance = fit._variance
    return variance.label if variance.withhold else f"{variance.label}, withhold=False"


def _j(fit: Any) -> str:
    test = fit.j_test()
    return f"{test.statistic:.2f} ({numbers.probability(test.pvalue)})"


def _first_stage(fit: Any) -> str:
    return "; ".join(f"{test.statistic:,.1f}" for test in fit.first_stage.values())


STATISTICS = {
    "nobs": Statistic("Observations", lambda fit: f"{fit.nobs:,}", True),
    "clusters": Statistic("Clusters", lambda fit: " × ".join(f"{g:,}" for g in fit._variance.clusters), True),
    "r2": Statistic("R²", lambda fit: f"{fit.r2:z.3f}"),
    "r2_adj": Statistic("Adjusted R²", lambda fit: f"{fit.r2_adj:z.3f}"),
    "r2_within": Statistic("Within R²", lambda fit: f"{fit.r2_within:z.3f}"),
    "loglik": Statistic("Log-likelihood", lambda fit: f"{fit.loglik:,.1f}"),
    "first_stage": Statistic("First-stage F", _first_stage, True),
    "j": Statistic("Hansen's J (p)", _j, True),
    "covariance": Statistic("Covariance", _covariance, True),
}
_OF_THE_ERRORS = ("clusters", "covariance")


def statistic(estimate: Any, name: str) -> str:
    """A statistic of the fit that an estimate is or comes from, or nothing if that has none."""
    fit = estimate if name in _OF_THE_ERRORS else estimate._origin
    if name not in _OF_THE_ERRORS and (stored := _stored(estimate)) is not None:
        return str(stored.get(name, ""))
    with suppress(AttributeError, EsteqError):
        return STATISTICS[name].text(fit)
    return ""


def absorbed(estimate: Any) -> list[str]:
    """The names of the factors whose effects the fit absorbed."""
    if (stored := _stored(estimate)) is not None:
        return list(stored.get("absorbed", ()))
    fit = estimate._origin
    return [str(factor) for factor in getattr(fit, "_absorbed", None) or getattr(fit, "effects", ())]


def has_effects(estimate: Any, factor: str) -> str:
    """Whether the fit has a factor's effects, absorbed or as dummies. Nothing, if no one fit made the estimate."""
    if not statistic(estimate, "nobs"):
        return ""
    name = re.escape(factor)
    dummy = re.compile(rf"({name}|C\({name}(,[^:]*)?\))\[[^\]]*\]")
    return (
        "Yes" if factor in absorbed(estimate) or any(map(dummy.fullmatch, estimate._origin.names)) else "No"
    )


def to_store(fit: Any) -> dict[str, Any]:
    """What a pickle holds so that a table needs neither ψ nor the data."""
    texts = {name: statistic(fit, name) for name in STATISTICS if name not in _OF_THE_ERRORS}
    return texts | {"absorbed": absorbed(fit)}


def _stored(estimate: Any) -> dict[str, Any] | None:
    """Those of a fit that is still as it was loaded. Format 1 has the number of observations alone."""
    plain = getattr(estimate._origin, "__dict__", {}).get("_pickled")
    return plain and plain.get("statistics", {"nobs": f"{plain['nobs']:,}"})
