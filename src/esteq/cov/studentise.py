"""The plain sandwich of one bootstrap replicate, which the bootstrap-t divides by."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.data.groups import Groups
from esteq.influence.base import Influence
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import gram
from esteq.linalg.rank import SVD


def replicate_sandwich(
    influence: Influence, groups: Groups, copies: Array, totals: Array, multipliers: Array, estimates: Array
) -> Array:
    """The sandwich at a replicate's `estimates`, where a unit that was drawn twice is two units.

    Where ψ cannot be differentiated there, the fit's own bread and `totals` of ψ stand in, centred anew.
    """
    counts = multipliers * copies
    if np.isnan(estimates).all():
        return np.full((influence.k, influence.k), np.nan)
    point = np.where(np.isnan(estimates), influence.params, estimates)
    scores = influence.scores.moved(point, multipliers[groups.codes])
    if scores is not None and (bread := scores.bread(np.ones(len(groups.codes)))) is not None:
        (sums,) = scores.totals(groups)
        # A resample may have lost a category. What is still determined gets its variance.
        operator = Bread(bread)
        is_deficient = operator.is_singular and np.isfinite(bread).all()
        inverse = SVD.equilibrated(bread).inverse if is_deficient else operator.inverse
        return gram(sums @ inverse.T, 1 / np.where(counts > 0, counts, np.inf))
    each = totals / copies[:, None]
    return influence.sandwich(gram(each - counts @ each / counts.sum(), counts))
