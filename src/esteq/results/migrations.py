"""From the calls in older pickles to calls that mean the same today."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from esteq.results.bytecode import unstamped_code

# A model's psi and data, when stacked by the user, name these. Each has moved since format 1.
_MOVED = {
    ("esteq.models.ate", "_psi"): (__name__, "ate_of_format_1"),
    # A Cox psi held these as a cache, which it never reads.
    **{
        ("esteq.models.risk_sets", name): ("types", "SimpleNamespace")
        for name in ("RiskSets", "_Prefixes", "_Spans")
    },
}

_MOVED_MODULES = {
    f"esteq.models.{name}": f"esteq.models.{folder}.{name}"
    for folder, names in {
        "regression": (
            "ols",
            "gls",
            "glm",
            "robust",
            "quantile",
            "iv",
            "gee",
            "gee_panel",
            "working_correlation",
        ),
        "nonlinear": ("nls",),
        "survival": ("cox", "cox_system", "risk_sets"),
        "treatment": ("ate",),
    }.items()
    for name in names
}


class Format1Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(*_MOVED.get((module, name), (_MOVED_MODULES.get(module, module), name)))
        if (module.partition(".")[0], name) == ("cloudpickle", "_builtin_type"):
            return lambda kind: unstamped_code if kind == "CodeType" else found(kind)
        return found


def format_1_keywords(name: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of a call to `esteq.name`, with the defaults of format 1 spelled out where they differ."""
    keywords = dict(keywords)
    if name == "glm" and keywords.get("cov") is None and keywords.get("cluster") is None:
        keywords["cov"] = "HC0"
    if name == "gmm":
        keywords["windmeijer"] = False
    return keywords


def ate_of_format_1(*arguments: Any, means: Callable[..., Mapping[str, Any]]) -> dict[str, Any]:
    """The ψ that `ate` showed as `fit.psi`: the equation of the contrast, and then those of `means`."""
    theta = arguments[-1]
    if "difference" in theta:
        contrast = {"difference": theta["treated"] - theta["control"] - theta["difference"]}
    else:
        contrast = {"log_ratio": theta["treated"] - np.exp(theta["log_ratio"]) * theta["control"]}
    return {**contrast, **means(*arguments)}
