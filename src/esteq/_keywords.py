"""A misspelt keyword is an error that suggests the nearest name."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from esteq.errors import unknown

P = ParamSpec("P")
R = TypeVar("R")

_MISSPELT = 0.75  # "weight" and "famly" are this much like a keyword; "subset" is not so like "offset"


def checks_keywords(function: Callable[P, R]) -> Callable[P, R]:
    parameters = inspect.signature(function).parameters.values()
    named = (p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    known = dict.fromkeys(name for name in named if name != "self")

    @functools.wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> R:
        for name in keywords:
            if name not in known:
                raise unknown("keyword", name, known, _MISSPELT)
        return function(*args, **keywords)

    return checked
