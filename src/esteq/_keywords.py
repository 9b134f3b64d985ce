"""A misspelt keyword is an error that suggests the nearest name, and a flag must be true or false."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from esteq.errors import InputError, unknown

P = ParamSpec("P")
R = TypeVar("R")

_MISSPELT = 0.75  # "weight" and "famly" are this much like a keyword; "subset" is not so like "offset"

# For a keyword that is known from elsewhere: the one that serves, and how.
_INSTEAD = {
    "exposure": ("offset", "Pass its logarithm as offset=."),
    "subset": ("weights", "Pass those rows alone or, as for a survey's domain, give the others weight zero."),
}


def flag(value: Any, what: str) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise InputError(f"{what} must be True or False; got {value!r:.60}.")
    return bool(value)


def checks_keywords(function: Callable[P, R]) -> Callable[P, R]:
    parameters = inspect.signature(function).parameters.values()
    named = (p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    known = dict.fromkeys(name for name in named if name != "self")

    flags = {p.name for p in parameters if p.annotation == "bool"}

    @functools.wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> R:
        for name in keywords:
            if name not in known:
                if (other := _INSTEAD.get(name)) and other[0] in known:
                    raise InputError(f"Unknown keyword {name!r}. {other[1]}")
                raise unknown("keyword", name, known, _MISSPELT)
            if name in flags:
                flag(keywords[name], name)
        return function(*args, **keywords)

    return checked
