"""The level at which pointwise intervals cover all their targets at once (sup-t)."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.results.distributions import critical, two_sided

_DRAWS = 100_000
_LEAST_DRAWS = 4_000
_WORK = 2 * 10**9  # multiplications, past which fewer draws are made
_BATCH = 2**21  # numbers held at once


def _largest(loadings: Array, own: Array | None) -> tuple[Array, int]:
    """max|Z| along seeded directions on the unit sphere, and the sphere's dimension."""
    rng, (m, k) = np.random.default_rng(0), loadings.shape
    dimension = k if own is None else k + m
    draws = np.clip(_WORK // (m * (k + 20)), _LEAST_DRAWS, _DRAWS)
    batch, largest = max(1, min(draws, _BATCH // max(m, dimension))), []
    for _ in range(draws // batch):
        z = rng.standard_normal((batch, dimension))
        values = loadings @ z[:, :k].T  # a row for each estimate, as NumPy is slow to reduce short rows
        if own is not None:
            values += (z[:, k:] * own).T
        largest.append(abs(values).max(axis=0) / np.sqrt(np.einsum("ij,ij->i", z, z)))
    return np.concatenate(largest), dimension


def pointwise_alpha(contrast: Array, matrix: Array, noise: Array | None, df: float, level: float) -> float:
    """The α for each estimate at which all intervals hold together with probability `level`.

    The covariance is `contrast @ matrix @ contrast.T + diag(noise)`. Only the direction of the
    normal or t vector is simulated; its length is integrated exactly.
    """
    from scipy.optimize import brentq
    from scipy.special import chdtrc, fdtrc

    size = np.sqrt(abs(np.diag(matrix)))
    size[size == 0] = 1
    values, vectors = np.linalg.eigh(matrix / size / size[:, None])
    loadings = (contrast * size) @ (vectors * np.sqrt(np.maximum(values, 0)))
    se = np.sqrt((loadings**2).sum(axis=1) + (0 if noise is None else noise))
    if (m := np.count_nonzero(se)) < 2:
        return 1 - level
    own = None if noise is None else np.sqrt(noise[se > 0]) / se[se > 0]
    # Principal axes depend on the correlations alone, so neither units nor the route move the draws.
    axes, lengths, _ = np.linalg.svd(loadings[se > 0] / se[se > 0, None], full_matrices=False)
    axes *= np.where(np.sqrt(np.arange(2, m + 2)) @ axes < 0, -1, 1)
    largest, dimension = _largest((axes * lengths)[:, lengths > NEGLIGIBLE_PART], own)
    largest = np.sort(largest)[len(largest) % 1000 :].reshape(1000, -1).mean(axis=1)

    def excess(c: float) -> float:
        radii = (c / largest) ** 2
        tails = chdtrc(dimension, radii) if np.isinf(df) else fdtrc(dimension, df, radii / dimension)
        return tails.mean() - (1 - level)

    pointwise, sidak = 1 - level, 1 - level ** (1 / m)
    low, high = (critical(alpha, np.array([df]))[0] for alpha in (pointwise, sidak))
    if excess(low) <= 0 or excess(high) >= 0:
        return pointwise if excess(low) <= 0 else sidak
    return float(two_sided(np.array(brentq(excess, low, high)), np.array(df)))
