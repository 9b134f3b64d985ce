"""Units that carry whole equations, as the one treated unit carries Σ(a − p) and Σ(ay/p − μ).

They have no special leverage, but deleting one would leave those equations without data. One unit's variance in
one equation is the usual estimate, as for a single event. In two it is not. Their covariance then rests on one
value, and has rank one: a ratio of the two seems to have no error. And where one feeds the other, as p does μ,
the first absorbs the noise of the second.
"""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.cov.self_fitted import HIDDEN
from esteq.cov.variance import NEGLIGIBLE, TOLERATED, NotEstimable
from esteq.influence.base import Influence
from esteq.influence.scores import Block
from esteq.linalg.blocks import BlockTriangular, may_be_reducible
from esteq.linalg.matrices import gram

# A unit carries an equation if the others hold no more of its sum of squares than they need to balance it:
# 1/G of it, or a few times that if they differ in size. With few units, chance could do as much.
_BALANCE, _MOST_FOR_OTHERS = 4, 0.2
_EXACT_BALANCE = 1.01  # what equal units hold, in units of 1/G, with room for an inexact root
_TAKES_PART = 0.25  # of the sum of squares in another equation
_CORRELATED = 0.05  # two such equations are more correlated than this: √(0.8·0.25) − √(0.2·0.75)
_CANCELLED = 0.01  # the square of a unit's net effect, over the squares of its effects through each block
_SWAMPS = 100  # what one value may be off by, as a multiple of its square, when nothing shows its noise


def carried(influence: Influence, totals: Array | None, noun: str) -> list[NotEstimable]:
    """What rests on one unit that carries several equations. `totals` are those of groups, or None for rows."""
    if not may_be_reducible(influence.bread):
        return []
    live = ~influence.scores.deterministic(np.eye(influence.k))
    if totals is None:
        totals, meat, count = _largest_rows(influence, live), influence.meat, influence.data.nobs
    else:
        meat, count = gram(totals), len(totals)
    if not len(totals):
        return []
    live &= meat.diagonal() > NEGLIGIBLE * influence.meat.diagonal()
    shares = totals**2 / np.where(live, meat.diagonal(), np.inf)
    carries = 1 - shares.max(axis=1) <= min(_BALANCE / count, _MOST_FOR_OTHERS)
    carries &= (shares > _TAKES_PART).sum(axis=1) > 1
    if not carries.any():
        return []
    # A heavy tail can cancel by chance. Where rows are alike, an equation without data has no scatter at all.
    are_alike = noun == "row" and not influence.data.has_sampling_weights
    blocks = BlockTriangular.of(influence.bread)
    cancelled, absorbed = np.zeros((2, influence.k, influence.k))
    for score, share in zip(totals[carries], shares[carries], strict=True):
        steps = [equations for equations, _ in blocks if share[equations].max() > _TAKES_PART]
        if len(steps) < 2:
            continue
        effects = np.array([influence.inverse[:, equations] @ score[equations] for equations in steps])
        net = effects.sum(axis=0)
        if not are_alike or 1 - share.max() <= _EXACT_BALANCE / count:
            cancelled += gram(effects) - np.outer(net, net) / _CANCELLED
        for equations, effect in zip(steps, effects, strict=True):
            # How far the unit moves these equations by way of the other steps, with their own parameters held.
            own = blocks.directions_of(equations)
            fed = influence.bread[np.ix_(equations, own)] @ (net - effect)[own]
            if (abs(fed) > abs(score[equations]) / 2)[share[equations] > 1 - _MOST_FOR_OTHERS].any():
                absorbed += _SWAMPS * np.outer(effect, effect)
    reason = (
        f"One {noun} alone carries several of the equations, as a single treated {noun} does, and without it "
        f"they have no data. The scores cannot tell the error of what rests on that {noun}."
    )
    seen = influence.sandwich(meat)
    return [NotEstimable(seen, form / TOLERATED, reason) for form in (cancelled, absorbed) if form.any()]


def _largest_rows(influence: Influence, live: Array) -> Array:
    """The scores of the rows that may carry an equation. The meat or two samples mostly show that none does."""
    squares = influence.meat.diagonal()
    sizes, none = np.where(live, np.sqrt(squares), np.inf), np.zeros((0, influence.k))
    if np.count_nonzero(abs(influence.meat) / sizes / sizes[:, None] > _CORRELATED) == live.sum():
        return none
    # A sample that lacks the carrier has only what balances it, which is 1/n or so, and never over a fifth.
    least = max(HIDDEN, 2 * min(_BALANCE / influence.data.nobs, _MOST_FOR_OTHERS)) * squares
    samples = influence.samples()
    if samples and all((sample.meat.diagonal() > least)[live].all() for sample in samples):
        return none

    def largest(block: Block) -> list[Array]:
        return [block.scores[(abs(block.scores) > np.sqrt(1 - _MOST_FOR_OTHERS) * sizes).any(axis=1)]]

    return np.vstack(influence.scores.reduce(largest))
