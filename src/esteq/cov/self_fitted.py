"""Find the units that fit themselves: rows, clusters, periods or places whose leverage is one.

Let A_g be unit g's part of the bread, and H_g = A⁻¹A_g its leverage. If H_g·v = v, the other units say
nothing about the direction v, as they say nothing about g's own dummy. The estimates then move along v
until g's score is zero there, whatever its noise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.groups import Groups
from esteq.data.lazy import if_at_hand
from esteq.influence.base import Influence, Need, SelfFitted
from esteq.influence.scores import Block, Scores
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import gram, inverse_root, scale_rows
from esteq.linalg.power import NEAR_ONE
from esteq.linalg.rank import equilibrate
from esteq.linalg.tolerances import NEGLIGIBLE_PART, ROUNDING

# A score shows the share 1 − h of its unit's noise. Within this of h = 1 it shows next to none.
HIDDEN = 0.01
# So the meat is then small in some direction. This leaves room for chance.
_SMALL_MEAT = 3 * HIDDEN
# And the other units hold a hundredth of the bread there, which a sample of them does not overstate tenfold.
_SAMPLE_SHARE = 10 * HIDDEN
_COINCIDENCE = 1e-6  # a chance so small that an eigenvalue matches a weight by accident needs no second look
_SAME_WEIGHT = 1e-6  # the error of an eigenvalue, where the Jacobian comes from finite differences


def self_fitted_rows(influence: Influence, gap: float) -> SelfFitted | None:
    """The directions in which a row's leverage is within `gap` of one, if there are any."""
    if influence.find_self_fitted:
        return influence.find_self_fitted(None, gap, influence.scores)
    data, scores, X = influence.data, influence.scores, influence.design()
    n = data.n
    if X is not None:
        found = None if _design_is_spread(X) else _in_design(X, influence, Groups(np.arange(n), n))
    elif Need.LEVERAGE in influence.lacks or _meat_is_full(influence) or _samples_are_full(influence):
        return None
    elif influence.leverage_is_cheap or if_at_hand(lambda: data.counted) is None:
        return _by_factors(influence, gap)
    else:
        found = _by_random_weights(influence.bread, scores.bread, n, scores.gather, gap)
    if found is None or data.freq is None:
        return found
    single = data.freq[found.units] == 1  # copies of a row are separate units, which share its leverage
    if not single.any():
        return None
    return SelfFitted(found.right[:, single], found.left[:, single], found.units[single], X)


def self_fitted_groups(
    influence: Influence, scores: Scores, groups: Groups, totals: Array, gap: float
) -> SelfFitted | None:
    """The same for groups of the rows of `scores`, in which ψ has these totals."""
    if influence.find_self_fitted:
        return influence.find_self_fitted(groups, gap, scores)
    if (X := influence.design()) is not None:
        return _in_design(X, influence, groups)
    if Need.LEVERAGE in influence.lacks or _exceeds(gram(totals), _SMALL_MEAT * influence.meat, influence):
        return None
    return _by_random_weights(
        influence.bread, lambda weights: scores.bread(weights[groups.codes]), groups.size, lambda: totals, gap
    )


# Quick ways to rule it out, one of which ends the search on nearly every fit.


def _exceeds(meat: Array, least: Array, influence: Influence) -> bool:
    """Whether a meat exceeds `least` in every direction, by more than an inexact root can explain."""
    margin, k = meat - least, influence.k
    rounding = ROUNDING * abs(influence.bread).dot(influence.magnitude())
    margin.flat[:: k + 1] -= 2 * k * influence.total**2 + rounding**2 + ROUNDING * meat.diagonal()
    return Bread(margin).is_definite


def _meat_is_full(influence: Influence) -> bool:
    """The meat M of a gradient is about its bread A times a dispersion. Is it nowhere far below that?"""
    bread, meat, plain, k = influence.bread, influence.meat, influence.plain, influence.k
    if not 1 < k < influence.data.nobs:
        return False
    # The eigenvalues of A⁻¹M are those of K = √M·A⁻¹·√M. None is further from their mean than the Frobenius
    # norm of K less that mean, and ‖K‖² = tr(A⁻¹MA⁻ᵀM). That settles most small fits in two products.
    mean = float(np.vdot(influence.inverse, meat)) / k
    if np.vdot(plain, meat) < (k + (1 - _SMALL_MEAT) ** 2) * mean**2:
        return bool(plain[0, 0] > (NEGLIGIBLE_PART * influence.magnitude()[0]) ** 2)  # or M may be rounding
    least = _SMALL_MEAT * mean * bread
    return Bread(bread).is_symmetric and least.diagonal().min() > 0 and _exceeds(meat, least, influence)


def _samples_are_full(influence: Influence) -> bool:
    return _determine_all([influence.inverse @ sample.bread for sample in influence.samples()])


def _design_is_spread(X: Any) -> bool:
    step = X.shape[0] // max(500, 20 * X.shape[1])
    with suppress(np.linalg.LinAlgError):
        return step > 10 and _determine_all(
            [np.linalg.solve(gram(X), step * gram(X[i::step])) for i in (0, 1)]
        )
    return False


def _determine_all(shares: Sequence[Array]) -> bool:
    """Whether each of two samples has its share of the bread in every direction."""
    return bool(shares and np.isfinite(shares).all() and abs(np.linalg.eigvals(shares)).min() > _SAMPLE_SHARE)


# The search itself.


def _by_factors(influence: Influence, gap: float) -> SelfFitted | None:
    """Each row's H = LᵀR has the eigenvalues of the small matrix RLᵀ."""
    to_influence = -influence.inverse.T

    def search(block: Block) -> list[tuple[Array, Array, int, complex]]:
        left, right, found = block.factors.left @ to_influence, block.factors.right, []
        for row in np.flatnonzero(np.einsum("rij,rij->i", left, right) > 0.5):
            L, R = left[:, row], right[:, row]
            if len(L) > 1 and abs(np.linalg.eigvals(R @ L.T) - 1).min() > gap:
                continue
            values, v, c = (L[0] @ R.T, np.eye(1), np.eye(1)) if len(L) == 1 else _eigen(R @ L.T)
            found += [
                (L.T @ v[:, j], R.T @ c[:, j], block.rows[row], values[j])
                for j in np.flatnonzero(abs(values - 1) <= gap)
            ]
        return found

    if not (found := influence.scores.reduce(search)):
        return None
    right, left, rows, values = map(np.array, zip(*found, strict=True))
    fits = abs(values - 1) <= NEAR_ONE
    if not fits.all():
        # With instruments the other rows' parts of a direction have either sign, and may cancel by chance.
        v, c = right[~fits].T, left[~fits].T

        def sizes(block: Block) -> Array:
            parts = np.einsum("rij,rij->ij", block.factors.left @ (to_influence @ c), block.factors.right @ v)
            return abs(scale_rows(parts, block.freq)).sum(axis=0)

        fits[~fits] = influence.scores.reduce(sizes) <= (1 + _SAMPLE_SHARE) * abs(np.vecdot(c.T, v.T))
    return SelfFitted(right[fits].T, left[fits].T, rows[fits]) if fits.any() else None


def _by_random_weights(
    bread: Array,
    weighted: Callable[[Array], Array | None],
    count: int,
    totals: Callable[[], Array] | None,
    gap: float,
) -> SelfFitted | None:
    """Give each unit a random weight r. Then v is an eigenvector of Σ r_g·H_g, with its unit's weight.

    So one Jacobian, `weighted(r)`, finds every such direction, however many units there are.
    """
    weights = _random_weights(count, 0)
    if (mixed := weighted(weights)) is None or not np.isfinite(mixed).all():
        return None
    inverse = Bread(bread).inverse
    values, right, left = _relative_eigen(bread, inverse, mixed)
    order = np.argsort(weights)
    units = order[np.searchsorted((weights[order[1:]] + weights[order[:-1]]) / 2, values.real)]
    distance = abs(values - weights[units])
    # Weights differ from their mean by up to 2, so a leverage of 1 − gap leaves twice that in the eigenvalue.
    reach = max(2 * gap, _SAME_WEIGHT)
    found, exact = distance <= reach, distance <= _SAME_WEIGHT
    # Among many weights, one may be near by chance. A unit that nearly fits itself has the largest score
    # along that direction, since all the others balance it. Fresh weights then confirm it, or not.
    if totals is not None and (near := found & ~exact).any():
        units[near] = abs(totals() @ (inverse.T @ left[:, near])).argmax(axis=0)
        found &= abs(values - weights[units]) <= reach
    doubtful = found & (count * distance > _COINCIDENCE)
    for draw in (1, 2):
        if not (places := np.flatnonzero(doubtful & found)).size:
            break
        weights, v, c = _random_weights(count, draw), right[:, places], left[:, places]
        with np.errstate(divide="ignore", invalid="ignore"):
            shown = np.vecdot(c.T, (inverse @ (weighted(weights) @ v)).T) / np.vecdot(c.T, v.T)
        found[places] = abs(shown - weights[units[places]]) <= 2 * HIDDEN
        doubtful = doubtful & ~exact
    return SelfFitted(right[:, found], left[:, found], units[found]) if found.any() else None


def _random_weights(count: int, seed: int) -> Array:
    """From 1 to 2 and from 4 to 5, so that an average of many is far from any one."""
    rng = np.random.default_rng(seed)
    return rng.uniform(1, 2, count) + 3 * (rng.permutation(count) % 2)


def _relative_eigen(bread: Array, inverse: Array, mixed: Array) -> tuple[Array, Array, Array]:
    """`_eigen` of bread⁻¹·mixed."""
    if Bread(bread).is_symmetric and Bread(mixed).is_symmetric:
        with suppress(np.linalg.LinAlgError):
            half = inverse_root(bread)
            values, vectors = np.linalg.eigh(half.T @ mixed @ half)
            vectors = half @ vectors
            return values, vectors, bread @ vectors
    scale = equilibrate(bread)[1]
    values, right, left = _eigen(inverse @ mixed * scale / scale[:, None])
    return values, right * scale[:, None], left / scale[:, None]


def _eigen(matrix: Array) -> tuple[Array, Array, Array]:
    """Eigenvalues, with right and left eigenvectors as real columns."""
    from scipy.linalg import eig

    values, left, right = eig(matrix, left=True)
    # Rounding may turn a double eigenvalue into a conjugate pair, whose parts span the same plane.
    return values, right.real + right.imag, left.real + left.imag


def _in_design(X: Any, influence: Influence, groups: Groups) -> SelfFitted | None:
    """Where rows have no Jacobians, as with quantiles and risk sets, those of least squares stand in."""
    codes, bread = groups.codes[influence.data.counted], gram(X)
    if Bread(bread).is_singular:
        return None
    found = _by_random_weights(bread, lambda weights: gram(X, weights[codes]), groups.size, None, NEAR_ONE)
    return found and found._replace(design=X)
