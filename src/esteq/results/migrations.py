"""From what older pickles hold to what means the same today."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from esteq.results.bytecode import unstamped_code

# A stored function names the private functions and classes that it uses. One that has only moved is found
# by its name; these have been renamed or removed.
_RENAMED_MODULES = {"esteq.models.survival_curves": "esteq.models.survival.curves"}
_RENAMED = {
    ("esteq.models.ate", "_psi"): (__name__, "ate_of_format_1"),
    # A Cox psi held these as a cache, which it never reads.
    **{
        ("esteq.models.risk_sets", name): ("types", "SimpleNamespace")
        for name in ("RiskSets", "_Prefixes", "_Spans")
    },
}


def _home(module: str, name: str) -> str:
    """The module of esteq that defines this today: the only one, or else one whose last name is as before."""
    outer, last = name.partition(".")[0], module.rpartition(".")[2]
    homes = [
        path
        for path, loaded in list(sys.modules.items())
        if path.startswith("esteq.") and getattr(vars(loaded).get(outer), "__module__", None) == path
    ]
    if len(homes) > 1:
        homes = [path for path in homes if path.endswith(f".{last}")]
    return homes[0] if len(homes) == 1 else module


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module, name = _RENAMED.get((module, name), (_RENAMED_MODULES.get(module, module), name))
        try:
            found = super().find_class(module, name)
        except (ImportError, AttributeError):
            if not module.startswith("esteq."):
                raise
            found = super().find_class(_home(module, name), name)
        if (module.partition(".")[0], name) == ("cloudpickle", "_builtin_type"):
            return lambda kind: unstamped_code if kind == "CodeType" else found(kind)
        return found


def loads(stored: bytes) -> Any:
    """A pickle inside a result's, which may hold functions, as any version of esteq wrote it."""
    return _Unpickler(io.BytesIO(stored)).load()


def upgraded(plain: dict[str, Any]) -> dict[str, Any]:
    """A result's plain form of format 1 or 2, as it is written today."""
    if (scale := plain.get("scale")) is not None and len(scale) == 4:  # no scale had an origin
        plain["scale"] = (*scale, np.zeros(len(scale[0])))
    if "members" in plain:  # a stack, whose steps numbered their groups
        steps = pickle.loads(plain["steps"])
        groups = [object() for _ in steps]
        for step in steps:
            if isinstance(step.get("pairing"), tuple):
                pairing = zip(("rows", "units", "by_label"), step["pairing"], strict=True)
                step["pairing"] = dict(pairing, group=groups[step["group"]])
        plain["steps"] = pickle.dumps(steps)
    return plain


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
