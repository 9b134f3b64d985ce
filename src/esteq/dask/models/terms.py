"""What a formula must learn from all partitions: its complete rows, levels, centres and scales."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from esteq._types import Array
from esteq.data.formula.encoding import Evaluated
from esteq.data.formula.terms import STATEFUL, Factor
from esteq.data.lazy import by_partition_refusal
from esteq.errors import InputError

_LEARNER = re.compile(rf"\b({'|'.join(sorted(STATEFUL))})\(")
_MOMENTS = ("center", "scale", "standardize")
_GIVEN = ("knots", "lower_bound", "upper_bound")
_PER_LEVEL = 400  # rows over all partitions, so that a rare level seldom separates the sample's outcomes

State = dict[str, dict[str, Any]]


def require_row_wise(factors: Iterable[Factor]) -> None:
    for factor in factors:
        learners, what = _LEARNER.findall(factor.text), f"The term {factor.text}"
        if factor.looks_along_rows:
            why, instead = "it looks at other rows", "Compute it with Dask beforehand."
        elif not factor.learns or (len(learners) == 1 and _is_settled(learners[0], factor.text)):
            continue
        else:
            why = "it learns knots or a basis from all the rows"
            instead = (
                "Give a spline its knots=, lower_bound= and upper_bound=, write powers as I(x**2), and "
                "use center(x) or scale(x) with no options."
            )
        raise InputError(by_partition_refusal(what, why, instead))


def _is_settled(learner: str, text: str) -> bool:
    """Whether it learns nothing, or only moments, which partitions can pool."""
    if learner in _MOMENTS:
        return not re.search(r",|=", text)
    return "constraints" not in text and all(re.search(rf"\b{option}\s*=", text) for option in _GIVEN)


def one_of_each_level(evaluated: Evaluated, counted: Array, partitions: int) -> Array:
    """Among the rows `counted`, the first few that have each level of each categorical factor."""
    found = [counted[:0]]
    for column, _, _ in evaluated.values.values():
        if isinstance(column, pd.Categorical):
            codes = pd.Series(column.codes[counted], copy=False)
            few = max(1, min(_PER_LEVEL, 50_000 // max(len(column.categories), 1)) // partitions)
            found.append(counted[codes.groupby(codes, sort=False).head(few).index])
    return np.unique(np.concatenate(found))


def pooled_moments(learnt: Sequence[tuple[int, State]]) -> State:
    """The centres and scales of all the rows, from each partition's number of rows and its own."""
    counts, pooled = np.array([count for count, _ in learnt]), {}
    for call, first in learnt[0][1].items():
        if "center" in first:
            centres, scales = (
                np.array([state[call][key] for _, state in learnt]) for key in ("center", "scale")
            )
            centre, scale = counts @ centres / counts.sum(), None
            if first["scale"] is not None:
                within = (counts - first["ddof"]) @ np.where(counts > 1, scales, 0) ** 2
                scale = np.sqrt((within + counts @ (centres - centre) ** 2) / (counts.sum() - first["ddof"]))
            pooled[call] = {**first, "center": centre, "scale": scale}
    return pooled
