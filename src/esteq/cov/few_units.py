"""Notes for a display, on errors that are given but rest on few units.

Nothing is withheld here: that is for what rests on one unit alone, and estimability.py decides it.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.cluster import FACTORS, Cluster, clusters
from esteq.cov.degrees import df_from_sums, power_sums
from esteq.cov.independent import HC0, HC1, Leveraged
from esteq.cov.variance import quadratic
from esteq.data.groups import Totals
from esteq.data.lazy import if_at_hand
from esteq.errors import EsteqError, listing
from esteq.influence.base import Influence, Need
from esteq.influence.scores import Block
from esteq.linalg.matrices import or_one, scale_rows
from esteq.linalg.rank import square_root
from esteq.linalg.tolerances import ROUNDING, TINY

# With no more, t's 95% limits are over 15% further out than the normal's, and a plain interval covers about 91%.
FEW = 10
# With no more rows than this in the bread, it is uncertain by nearly half, and so is the error.
_FEW_IN_BREAD = 5
_MANY_ROWS = 20_000  # among so many, a sample would miss those few, and its bread be far from the whole


def effective_units(covariance: Covariance, influence: Influence, contrasts: Array) -> Array | None:
    """How many equal units would make each error as reliable. It takes a pass or two over the rows.

    That is the less of two counts: one more than the degrees of freedom, and Kish's count of how evenly the
    units share the rows' squared influence. None unless "small-sample" could replace this covariance.
    """
    data, scores = influence.data, influence.scores
    by_rows = isinstance(covariance, HC0 | HC1 | Leveraged)
    by_clusters = isinstance(covariance, Cluster) and covariance.kind in FACTORS
    if not (by_rows or (by_clusters and len(covariance._role("cluster", data)) == 1)):
        return None
    size = np.sqrt(quadratic(contrasts, influence.plain).clip(0))
    loadings = (contrasts @ influence.inverse).T / or_one(size)
    sums = rows = scores.reduce(lambda block: power_sums(block.scores @ loadings, block.freq))
    count, shares = data.nobs, rows[2]
    if by_clusters:
        groups = clusters(covariance._role("cluster", data)[0], data)

        def totals(block: Block, codes: Array) -> Totals:
            values = block.scores @ loadings
            return Totals(codes, scale_rows(np.hstack([values, values**2]), block.freq), groups.size)

        effects, squares = np.hsplit(scores.reduce(totals, groups.codes).result(), 2)
        count, sums, shares = groups.size, power_sums(effects, None), (squares**2).sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        # The squares of single rows differ by chance alone, which would halve the count or worse.
        kish = rows[0] ** 2 / shares * (1 + rows[2] / shares)
    return np.fmin(df_from_sums(sums, count) + 1, kish)


def _rows_in_bread(influence: Influence, contrasts: Array) -> Array:
    """Kish's count of how evenly the rows share the slope that each contrast is divided by."""
    plenty = np.full(len(contrasts), np.inf)
    if Need.LEVERAGE in influence.lacks or not influence.leverage_is_cheap or influence.deletion_is_linear:
        return plenty
    # Along the move that goes with a unit change in a contrast, the rows' shares of its slope sum to one.
    equations, moves = (contrasts @ influence.inverse).T, influence.plain @ contrasts.T
    moves /= or_one(quadratic(contrasts, influence.plain))
    if influence.data.size > _MANY_ROWS and (samples := influence.samples()):
        slopes = np.array([np.vecdot(equations.T, (sample.bread @ moves).T) for sample in samples])
        if (abs(slopes - 1) < 1 / 2).all():
            return plenty

    def sums(block: Block) -> tuple[Array, Array]:
        shares = (block.factors.left @ equations * (block.factors.right @ moves)).sum(axis=0)
        counted = scale_rows(shares, block.freq)
        return np.vecdot(counted.T, shares.T), block.scores.T @ counted

    # A part of the shares that is a combination of the scores sums to zero in every sample, so it is no noise.
    squares, products = influence.scores.reduce(sums)
    explained = ((square_root(influence.meat).whitening @ products) ** 2).sum(axis=0)
    return 1 / np.maximum(squares - explained, TINY)


def few_units_note(
    covariance: Covariance, influence: Influence, contrasts: Array, names: Sequence[str]
) -> list[str]:
    """The notes that any of these contrasts need."""
    notes, size = [], np.sqrt(quadratic(contrasts, influence.plain).clip(0))
    is_zero = size <= ROUNDING * abs(contrasts) @ influence.magnitude()
    if is_zero.any() and not covariance.model_based:
        notes.append(
            f"The error of {listing(compress(names, is_zero))} is zero because no row differs from another in its "
            "effect there. If that is only so in this sample, as when a group has no events, the interval and the "
            "p-value are not valid: use an exact method."
        )
    try:
        units = if_at_hand(lambda: effective_units(covariance, influence, contrasts))
        if units is None:
            return notes
        in_bread = _rows_in_bread(influence, contrasts)
    except EsteqError:  # the data have been edited since the fit, which must not stop its display
        return notes
    if (are_few := (units.round() <= FEW) & ~is_zero).any():
        noun = "clusters" if isinstance(covariance, Cluster) else "rows"
        notes.append(
            f"At most {FEW} effective {noun} carry the error of {listing(compress(names, are_few))}, so the "
            'interval may be too short. Use with_cov("small-sample").'
        )
    if (are_rough := (in_bread <= _FEW_IN_BREAD) & ~are_few & ~is_zero).any():
        notes.append(
            f"At most {_FEW_IN_BREAD} effective rows carry the slope of psi, so the error of "
            f"{listing(compress(names, are_rough))} may be far off. If psi smooths an indicator, write the plain "
            "indicator or smooth it more widely. confidence_set does not rest on that slope."
        )
    return notes
