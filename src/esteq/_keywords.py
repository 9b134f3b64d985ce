"""A misspelt keyword is an error that suggests the nearest name."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from esteq.errors import InputError, unknown

P = ParamSpec("P")
R = TypeVar("R")

_MISSPELT = 0.75  # "weight" and "famly" are this much like a keyword; "subset" is not so like "offset"

# For a keyword that is known from elsewhere: the one that serves, and how.
_INSTEAD = {
    "exposure": ("offset", "Pass its logarithm as offset=."),
    "subset": ("weights", "Pass those rows alone or, as for a survey's domain, give the others weight zero."),
}


def checks_keywords(function: Callable[P, R]) -> Callable[P, R]:
    parameters = inspect.signature(function).parameters.values()
    named = (p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    known = dict.fromkeys(name for name in named if name != "self")

    @functools.wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> R:
        for name in keywords:
            if name not in known:
                if (other := _INSTEAD.get(name)) and other[0] in known:
                    raise InputError(f"Unknown keyword {name!r}. {other[1]}")
                raise unknown("keyword", name, known, _MISSPELT)
        return function(*args, **keywords)

    return checked
