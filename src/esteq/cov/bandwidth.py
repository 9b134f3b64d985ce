"""Bandwidths chosen from the data, and prewhitening.

Each rule estimates how fast the spectrum bends at frequency zero. Without `importance` every equation is
standardised first, so that the answer is free of units.
"""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.cov.kernels import Kernel, Series
from esteq.errors import CovarianceError
from esteq.linalg.matrices import or_one

_MOST_CORRELATION = 0.999  # keeps Andrews' formula finite at a unit root
_COLLINEAR = 1e-10  # a combination of standardised equations that is this small is rounding


def _neighbours(series: Series, least: int, purpose: str, remedy: str) -> tuple[Array, Array]:
    earlier, later = series.pairs(1)
    if len(earlier) < least:
        raise CovarianceError(
            f"{purpose} needs at least {least} pairs of consecutive periods, but there are {len(earlier)}. "
            f"Number the periods so that neighbours differ by 1, or {remedy}."
        )
    return earlier, later


def andrews(series: Series, kernel: Kernel, importance: Array | None, periods: int) -> float:
    """Andrews (1991), from an AR(1) fitted to each equation."""
    x, y = _neighbours(series, 3, "An automatic bandwidth", "pass lags=")

    def products(first: Array, second: Array) -> Array:
        """About their means, column by column."""
        ones = np.ones(len(first))
        return np.einsum("ij,ij->j", first, second) - (ones @ first) * (ones @ second) / len(first)

    xx, xy, yy = products(x, x), products(x, y), products(y, y)
    rho = xy / or_one(xx)
    noise = yy - rho * xy
    rho = rho.clip(-_MOST_CORRELATION, _MOST_CORRELATION)
    weights = (noise / or_one(yy)) ** 2 if importance is None else importance * noise**2
    weights = weights / (1 - rho) ** 4
    bend = 2 * rho / ((1 - rho**2) if kernel.order == 1 else (1 - rho) ** 2)
    return _optimal(kernel, float(weights @ bend**2 / (weights.sum() or 1)), len(series.steps))


def newey_west(series: Series, kernel: Kernel, importance: Array | None, periods: int) -> float:
    """Newey and West (1994), from the first few autocovariances. `periods` counts before prewhitening."""
    _neighbours(series, 3, "An automatic bandwidth", "pass lags=")
    values, count = series.values, len(series.steps)
    values = values / np.linalg.norm(values, axis=0) if importance is None else values @ importance
    lags = np.arange(int((4 if count == periods else 3) * (count / 100) ** kernel.pilot_rate) + 1)
    moments = np.array([np.vdot(*Series(values, series.steps).pairs(int(lag))) for lag in lags])
    bend = 2 * lags**kernel.order @ moments / (2 * moments.sum() - moments[0])
    bandwidth = _optimal(kernel, bend**2, periods)
    return np.floor(bandwidth) + 1 if kernel.order == 1 else bandwidth


def _optimal(kernel: Kernel, alpha: float, count: int) -> float:
    return float(kernel.constant * (alpha * count) ** (1 / (2 * kernel.order + 1)))


RULES = {"andrews": andrews, "newey-west": newey_west}


def prewhiten(series: Series, live: Array) -> tuple[Series, Array]:
    """The residuals of a VAR(1) in the `live` equations, and the matrix that colours them again."""
    past, present = _neighbours(series, live.sum() + 2, "Prewhitening", "set prewhite=False")
    size = np.linalg.norm(series.values[:, live], axis=0)
    past, present = past[:, live] / size, present.copy()
    slopes = np.linalg.lstsq(past, present[:, live] / size, rcond=_COLLINEAR)[0]
    if (root := abs(np.linalg.eigvals(slopes)).max(initial=0)) >= 1:
        raise CovarianceError(
            f"Prewhitening found a root of {root:.3g} in the scores, so they are not stationary and have no "
            "long-run variance. Difference the data, or model the trend."
        )
    present[:, live] -= past @ (slopes * size)
    colour = np.eye(len(live))
    colour[np.ix_(live, live)] = np.linalg.inv(np.eye(len(size)) - slopes.T) * size[:, None] / size
    return Series(present, series.steps[series.follows(1)]), colour
