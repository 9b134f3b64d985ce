"""Many estimates at once: sup-t intervals, and p-values adjusted for their number.

Both need the distribution of the largest of some correlated z or t statistics. Only the direction of the
normal or t vector is simulated; its length is integrated exactly.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from esteq._types import Array
from esteq.cov.options import one_of
from esteq.limits import require_memory
from esteq.linalg.rank import square_root
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.results.hypotheses.distributions import (
    TWO_SIDED,
    check_alternative,
    critical,
    tail,
    toward,
    two_sided_alpha,
)

if TYPE_CHECKING:
    from esteq.results.estimate import Estimate

ADJUSTMENTS = ("romano-wolf", "holm", "benjamini-hochberg")
_DRAWS = 100_000
_LEAST_DRAWS = 4_000
_WORK = 2 * 10**9  # multiplications, past which fewer draws are made
_BATCH = 2**21  # numbers held at once
_BINS = 1000  # the sorted draws are averaged in so many, to spare evaluating a tail for each


class _Statistics:
    """The joint distribution of the statistics of some estimates, each of which has an error above zero."""

    def __init__(self, estimate: Estimate, places: Array) -> None:
        matrix, dfs = estimate._variance.matrix, estimate.df[places]
        # Where degrees of freedom differ, each statistic is taken to the normal that has the same p-value.
        self.df = dfs.max() if np.ptp(1 / dfs) == 0 else np.inf
        contrast = estimate._contrast[places] * estimate._working.direction[places, None]
        loadings = contrast @ square_root(matrix, 0).factor
        noise = None if estimate._noise is None else estimate._noise[places]
        se = np.sqrt((loadings**2).sum(axis=1) + (0 if noise is None else noise))
        # Principal axes depend on the correlations alone, so neither units nor the route move the draws.
        axes, lengths, _ = np.linalg.svd(loadings / se[:, None], full_matrices=False)
        # Their signs are fixed by an arbitrary vector, to which no axis is likely to be orthogonal.
        axes *= np.where(np.sqrt(np.arange(2, len(se) + 2)) @ axes < 0, -1, 1)
        self._loadings = (axes * lengths)[:, lengths > NEGLIGIBLE_PART]
        self._own = None if noise is None else np.sqrt(noise) / se
        self._dimension = self._loadings.shape[1] + (0 if noise is None else len(se))

    def directions(self, alternative: str) -> Iterator[Array]:
        """Batches of the statistics along seeded directions on the unit sphere, with a row for each."""
        rng, (m, k) = np.random.default_rng(0), self._loadings.shape
        draws = np.clip(_WORK // (m * (k + 20)), _LEAST_DRAWS, _DRAWS)
        batch = max(1, min(draws, _BATCH // max(m, self._dimension)))
        for _ in range(draws // batch):
            z = rng.standard_normal((batch, self._dimension))
            values = self._loadings @ z[:, :k].T
            if self._own is not None:
                values += (z[:, k:] * self._own).T
            yield toward(values / np.sqrt(np.einsum("ij,ij->i", z, z)), alternative)

    def exceeds(self, binned: Array, c: float) -> float:
        """The probability that the largest statistic is over c, from its values along the directions."""
        from scipy.special import chdtrc, fdtrc

        dimension, radii = self._dimension, (c / binned) ** 2
        is_normal = np.isinf(self.df)
        longer = chdtrc(dimension, radii) if is_normal else fdtrc(dimension, self.df, radii / dimension)
        # A positive c needs a long vector in a positive direction; a negative one is missed only by the opposite.
        chances = np.where(binned > 0, longer, 0) if c > 0 else np.where(binned > 0, 1, 1 - longer)
        return float(chances.mean())

    def quantile(self, pvalue: float, alternative: str) -> float:
        """The value of one statistic that has this p-value."""
        return float(critical(pvalue * (1 if alternative == TWO_SIDED else 2), np.array([self.df]))[0])


def _binned(largest: Array) -> Array:
    return np.sort(largest)[len(largest) % _BINS :].reshape(_BINS, -1).mean(axis=1)


def pointwise_alpha(estimate: Estimate, level: float, alternative: str = TWO_SIDED) -> float:
    """The two-sided α for each estimate at which all the limits hold together with probability `level`."""
    from scipy.optimize import brentq

    alternative, places = check_alternative(alternative), np.flatnonzero(estimate._working_se > 0)
    if (m := len(places)) < 2:
        return two_sided_alpha(level, alternative)
    statistics, sides = _Statistics(estimate, places), 1 if alternative == TWO_SIDED else 2
    largest = _binned(np.concatenate([values.max(axis=0) for values in statistics.directions(alternative)]))

    def excess(c: float) -> float:
        return statistics.exceeds(largest, c) - (1 - level)

    # Šidák's bound holds whatever the correlations only for two sides; Bonferroni's always does.
    most, least = 1 - level, 1 - level ** (1 / m) if alternative == TWO_SIDED else (1 - level) / m
    low, high = (statistics.quantile(alpha, alternative) for alpha in (most, least))
    if excess(low) <= 0 or excess(high) >= 0:
        return sides * (most if excess(low) <= 0 else least)
    return 2 * float(tail(np.array(brentq(excess, low, high)), np.array(statistics.df), "greater"))


def _of_the_largest(estimate: Estimate, order: Array, pvalues: Array, alternative: str) -> Array:
    """For each estimate in order, the chance that it or any later one has a p-value as small as its own."""
    require_memory(
        len(order) * _LEAST_DRAWS, f"The Romano–Wolf p-values of {len(order):,} estimates", "Use 'holm'."
    )
    statistics = _Statistics(estimate, np.sort(order))
    backwards = np.searchsorted(np.sort(order), order[::-1])
    largest = np.hstack(
        [np.maximum.accumulate(values[backwards]) for values in statistics.directions(alternative)]
    )
    thresholds = [statistics.quantile(pvalue, alternative) for pvalue in pvalues]
    return np.array(
        [statistics.exceeds(_binned(row), c) for row, c in zip(largest[::-1], thresholds, strict=True)]
    )


def adjusted_pvalues(estimate: Estimate, method: str, alternative: str) -> Array:
    """The step-down p-values of Holm (1979) or Romano and Wolf (2005), or Benjamini and Hochberg's (1995) step-up."""
    method, alternative = one_of(method, "adjustment", ADJUSTMENTS), check_alternative(alternative)
    adjusted = tail(estimate.statistic, estimate.df, alternative)
    tested = np.flatnonzero(~np.isnan(adjusted) & (estimate._working_se > 0))
    order = tested[np.argsort(adjusted[tested], kind="stable")]
    own = adjusted[order]
    if method == "benjamini-hochberg":
        from scipy.stats import false_discovery_control

        adjusted[order] = false_discovery_control(own)
        return adjusted
    steps = np.minimum(own * np.arange(len(order), 0, -1), 1)
    if method == "romano-wolf" and len(order) > 1:  # its error of simulation is kept within the exact bounds
        steps = np.clip(_of_the_largest(estimate, order, own, alternative), own, steps)
    adjusted[order] = np.maximum.accumulate(steps)
    return adjusted
