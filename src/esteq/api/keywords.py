"""The checks that every entry point makes before it reads the data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from esteq._keywords import checks_keywords
from esteq.combine.given import two_step
from esteq.cov.by_name import with_named_columns
from esteq.data.lazy import overridable
from esteq.results.fit import noting_call
from esteq.results.kinds.hidden import hiding_sums

P = ParamSpec("P")
R = TypeVar("R")


@overridable("refuse_early", lambda arguments, keywords: arguments)
def _refuse_early(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """Refuse options that these data cannot serve, before they are read. Data in memory serve all."""


def entry_point(function: Callable[P, R]) -> Callable[P, R]:
    """Check a public function's keywords, hand a call with `given=` to `two_step`, and have a fit keep its call."""

    @checks_keywords
    @functools.wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> R:
        if keywords.get("given") is not None or keywords.get("units") is not None:
            return two_step(checked, args, keywords)  # type: ignore[arg-type, return-value]
        keywords = with_named_columns(args, keywords)  # type: ignore[assignment]
        _refuse_early(args, keywords)
        return hiding_sums(noting_call(function(*args, **keywords), function.__name__, args, keywords))

    return checked
