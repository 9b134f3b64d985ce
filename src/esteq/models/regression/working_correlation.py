"""Working correlations of `gee`: each is estimated and inverted without a loop over clusters."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.linalg.tolerances import EPS, ROUNDING, TINY

_FURTHEST = 50  # rows further apart in a cluster say nothing more about an AR(1) correlation
_FEW_LAGS = 20_000  # more take too long to sort, and are rounded to half precision instead
_HALF_RANGE = 1e-7, 6e4  # the positive numbers that half precision can hold
_LAG_DECIMALS = 9  # lags that agree this far differ only by the rounding of the times
_GRID_STEP = 0.1  # between the values of α that are compared, since its loss may have several minima


def _distinct(lags: Array) -> tuple[Array, Array]:
    """The distinct lags, and each pair's place among them. Many are first rounded to three digits."""
    if len(lags) < _FEW_LAGS:
        return np.unique(lags, return_inverse=True)
    bits = np.clip(lags, *_HALF_RANGE).astype(np.float16).view(np.uint16)
    met = np.bincount(bits) > 0
    return np.flatnonzero(met).astype(np.uint16).view(np.float16).astype(float), (met.cumsum() - 1)[bits]


class Independent:
    """R = I. Throughout, `freq` counts a row's copies inside its cluster, and `weights` are the cluster's."""

    lowest = -1.0  # α must exceed this for R to be positive definite

    def estimate(self, residuals: Array, weights: Array) -> float:
        """α, from residuals of unit variance."""
        return 0.0

    def solve(self, alpha: float, matrix: Array) -> Array:
        """R⁻¹ @ matrix, cluster by cluster."""
        return matrix

    def describe(self, alpha: float) -> str:
        return "independence"


class Exchangeable(Independent):
    """One correlation α for every pair of rows in a cluster, estimated by the mean product of the pairs."""

    def __init__(self, cluster: Array, freq: Array) -> None:
        from scipy.sparse import csc_array

        self._cluster, self._freq = cluster, freq
        self._add = csc_array((freq, cluster, np.arange(len(freq) + 1)))
        self._sizes = np.bincount(cluster, freq)
        self.lowest = -1 / max(self._sizes.max() - 1, 1)

    def estimate(self, residuals: Array, weights: Array) -> float:
        others, mass = (self._add @ residuals)[self._cluster] - residuals, weights * self._freq
        pairs = mass @ (self._sizes - 1)[self._cluster]
        return float(mass @ (residuals * others) / pairs) if pairs else 0.0

    def solve(self, alpha: float, matrix: Array) -> Array:
        shared = (alpha / (1 + (self._sizes - 1) * alpha))[:, None] * (self._add @ matrix)
        rows = shared.take(self._cluster, axis=0)
        rows -= matrix
        rows *= 1 / (alpha - 1)
        return rows

    def describe(self, alpha: float) -> str:
        return f"exchangeable, α = {alpha:.4g}"


class Autoregressive(Independent):
    """The correlation α^lag, where lags are measured in the median gap between a cluster's times.

    α is fitted to the products of all pairs by least squares, as in R's geepack.
    """

    def __init__(self, cluster: Array, time: Array) -> None:
        self._order = np.lexsort((time, cluster))
        self._back = np.argsort(self._order)
        cluster, time = cluster[self._order], time[self._order]
        self._follows = cluster[1:] == cluster[:-1]
        gaps = np.diff(time)[self._follows]
        self.repeated = self._order[1:][self._follows][gaps == 0]
        self.unit = float(np.quantile(gaps, 0.5, method="lower")) if len(gaps) and gaps.all() else 1.0
        pairs = [np.zeros((2, 0), np.intp)]
        for apart in range(1, min(_FURTHEST, np.bincount(cluster).max() - 1) + 1):
            first = np.flatnonzero(cluster[apart:] == cluster[:-apart])
            pairs.append(np.array([first, first + apart]))
        first, second = np.concatenate(pairs, axis=1)
        lags = np.round((time[second] - time[first]) / self.unit, _LAG_DECIMALS)
        self._gaps = lags[: len(gaps)]
        if whole := (lags == np.round(lags)).all() and lags.max(initial=0) <= len(lags):
            self._lags, self._lag = np.arange(1.0, lags.max(initial=0) + 1), lags.astype(np.intp) - 1
        else:
            self._lags, self._lag = _distinct(lags)
        self.lowest = -1.0 if whole else -TINY  # a negative number has no fractional powers
        self._first, self._second = self._order[first], self._order[second]

    def estimate(self, residuals: Array, weights: Array) -> float:
        from scipy.optimize import brentq

        lags, mass = self._lags, weights[self._first]
        pairs = np.bincount(self._lag, mass, len(lags))
        products = np.bincount(self._lag, mass * residuals[self._first] * residuals[self._second], len(lags))
        if not pairs.any():
            return 0.0

        def loss(alpha: float) -> float:
            fitted = alpha**lags
            return fitted @ (pairs * fitted - 2 * products)

        def slope(alpha: float) -> float:
            return (lags * alpha ** (lags - 1)) @ (pairs * alpha**lags - products)

        low = -1 if self.lowest == -1 else ROUNDING  # at zero, a fractional power has no slope
        grid = np.linspace(low, 1, round((1 - low) / _GRID_STEP) + 1)
        best = min(grid, key=loss)
        other = np.clip(best - _GRID_STEP * np.sign(slope(best)), grid[0], 1)
        return float(brentq(slope, best, other, xtol=EPS) if slope(best) * slope(other) < 0 else best)

    def solve(self, alpha: float, matrix: Array) -> Array:
        """The process is Markov, so R⁻¹ = LᵀDL, where L takes off each row's regression on the last."""
        carried = np.zeros((len(matrix) - 1, 1))
        carried[self._follows, 0] = alpha**self._gaps
        rows = matrix.take(self._order, axis=0)
        rows[1:] = (rows[1:] - carried * rows[:-1]) / (1 - carried**2)
        rows[:-1] -= carried * rows[1:]
        return rows.take(self._back, axis=0)

    def describe(self, alpha: float) -> str:
        return f"AR(1), α = {alpha:.4g} for times {self.unit:g} apart"
