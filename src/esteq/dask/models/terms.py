"""What a formula must learn from all partitions: its complete rows, levels, centres and scales."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from esteq._types import Array
from esteq.data.formula.encoding import Evaluated

_PER_LEVEL = 400  # rows over all partitions, so that a rare level seldom separates the sample's outcomes
_MOST_REQUIRED = 50_000  # rows for all the levels of a factor, unless that leaves less than one for each

State = dict[str, dict[str, Any]]


def one_of_each_level(evaluated: Evaluated, counted: Array, partitions: int) -> Array:
    """Among the rows `counted`, the first few that have each level of each categorical factor."""
    found = [counted[:0]]
    for values in evaluated.values.values():
        if isinstance(column := values.column, pd.Categorical):
            codes = pd.Series(column.codes[counted], copy=False)
            few = max(1, min(_PER_LEVEL, _MOST_REQUIRED // max(len(column.categories), 1)) // partitions)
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
