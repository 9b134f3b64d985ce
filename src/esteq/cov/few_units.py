"""Notice, for a display, that a plain sandwich rests on few units."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.cluster import FACTORS, Cluster, clusters
from esteq.cov.degrees import df_from_sums, power_sums
from esteq.cov.independent import HC0, HC1, Leveraged
from esteq.cov.variance import quadratic
from esteq.errors import EsteqError, listing
from esteq.influence.base import Influence

# With fewer, t's 95% limits are over 15% further out than the normal's, and a plain interval covers about 91%.
FEW = 10


def effective_units(covariance: Covariance, influence: Influence, contrasts: Array) -> Array | None:
    """How many equal, normal units would make each error as reliable: one more than its degrees of freedom.

    None unless "small-sample" could replace this covariance. It takes one pass over the rows.
    """
    if influence.data.pass_cost:
        return None
    size = np.sqrt(quadratic(contrasts @ influence.inverse, influence.meat).clip(0))
    loadings = (contrasts @ influence.inverse).T / np.where(size > 0, size, 1)
    if isinstance(covariance, HC0 | HC1 | Leveraged):
        count = influence.data.nobs
        sums = influence.scores.reduce(lambda block: power_sums(block.scores @ loadings, block.freq))
    elif isinstance(covariance, Cluster) and covariance.kind in FACTORS:
        column, *others = covariance._role("cluster", influence.data)
        if others:
            return None
        (totals,) = influence.scores.totals(clusters(column, influence.data))
        count, sums = len(totals), power_sums(totals @ loadings, None)
    else:
        return None
    return df_from_sums(sums, count) + 1


def few_units_note(
    covariance: Covariance, influence: Influence, contrasts: Array, names: Sequence[str]
) -> list[str]:
    """The note, if any of these contrasts needs it."""
    try:
        units = effective_units(covariance, influence, contrasts)
    except EsteqError:  # the data have been edited since the fit, which must not stop its display
        return []
    if units is None or not (few := np.flatnonzero(units.round() < FEW).tolist()):
        return []
    noun = "clusters" if isinstance(covariance, Cluster) else "rows"
    return [
        f"Under {FEW} effective {noun} carry the error of {listing(names[place] for place in few)}, so the "
        'interval may be too short. Use with_cov("small-sample").'
    ]
