"""CR2's working model, for equations that are a gradient only once they are recombined.

Least squares is still least squares with its equations in another order, added to one another, or beside an
equation that merely defines a contrast. In each case some variance M of Σψ makes every AgA⁻¹M symmetric, and
Var(ψg) = AgA⁻¹M is the working model that the gradient itself would have had.
"""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.influence.base import Influence, to_directions
from esteq.linalg.bread import Bread

_UNRELATED = 1e-6  # the relative size of an entry that is zero but for the error of finite differences


def working_covariance(influence: Influence) -> Array | None:
    """A⁻¹MA⁻ᵀ, if there may be such an M. The caller confirms it cluster by cluster."""
    if not isinstance(information := influence.information(), str):
        return information
    if not influence.may_be_gradient():
        return None
    scores, k = influence.scores, influence.k
    there = scores.own_equations(k)
    live, back = ~scores.deterministic(there), np.linalg.inv(there)
    sizes = np.sqrt(np.diag(there @ influence.meat @ there.T).clip(0))[live]
    if not (live.any() and sizes.all()):
        return None
    rng, mixes = np.random.default_rng(0), []
    for _ in range(2):  # two random sums of the rows' leverages show what all of them have in common
        if (bread := scores.bread(rng.uniform(1, 3, influence.data.n))) is None:
            return None
        mixes.append((there @ bread @ influence.inverse @ back)[np.ix_(live, live)] * sizes / sizes[:, None])
    values, vectors = np.linalg.eig(mixes[0])
    if abs(values.imag).max() > _UNRELATED or Bread(vectors := vectors.real + vectors.imag).is_singular:
        return None
    # M = V·diag(d)·Vᵀ suits the first mix for any d. The second says how the entries of d are related.
    duals = np.linalg.inv(vectors)
    if (found := _balance(duals @ mixes[1] @ vectors)) is None:
        return None
    d, parts = found
    slopes = (duals / sizes) @ (there @ influence.bread @ to_directions(influence.basis))[live]
    for part in np.unique(parts):
        # Parts with no row in common, as two arms, may have any ratio of variances. We take each equation as
        # written: the largest multiple of one that goes into the gradient is 1.
        own = parts == part
        d[own] *= abs((duals[own] / sizes).T @ (slopes[own] / d[own, None])).max()
    half = influence.inverse @ back[:, live] @ (sizes[:, None] * vectors * np.sqrt(d))
    return half @ half.T


def _balance(K: Array) -> tuple[Array, Array] | None:
    """Positive d that makes K·diag(d) symmetric along its largest entries, and labels of unrelated parts."""
    strength = np.sqrt(abs(K * K.T)) / abs(K.diagonal()).max()
    d, parts = np.ones(len(K)), np.full(len(K), -1)
    while (waiting := parts < 0).any():
        links = np.where(np.outer(~waiting, waiting), strength, 0)
        known, new = np.unravel_index(links.argmax(), links.shape)
        if links[known, new] > _UNRELATED:
            d[new], parts[new] = d[known] * K[new, known] / K[known, new], parts[known]
        else:
            parts[waiting.argmax()] = parts.max() + 1
    return (d, parts) if (d > 0).all() else None
