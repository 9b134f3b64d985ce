"""Kernels, and the long-run variance of a series under one."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from esteq._types import Array
from esteq.errors import InputError

MAX_PAIRS = 1e9  # a minute's work or so
_SMALL_ANGLE = 1e-2  # below this, the quadratic-spectral kernel loses digits, and its series has them all
# Gaps are filled with zeros, unless that makes the series both many times longer and no longer short.
_SPARSE, _SHORT = 8, 1000
# Of the three ways to sum over lags, each is at least twice as quick as the others somewhere.
_CALL = 1500  # the overhead of calling one matrix product, counted in entries
_LITTLE_WORK = 50_000  # entries, up to which a product for each lag is quickest
_MANY_LAGS = 256  # past which Fourier transforms are quickest
_SLAB = 4096  # rows, which stay in the processor's cache


class Kernel(NamedTuple):
    """A weight for each lag over the bandwidth, and the constants of its optimal bandwidth."""

    name: str
    weight: Callable[[Array], Array]
    reach: float  # the weight is zero from here on
    order: int
    constant: float  # Andrews (1991)
    pilot_rate: float  # Newey and West (1994)


def bartlett(x: Array) -> Array:
    return np.maximum(1 - x, 0)


def _parzen(x: Array) -> Array:
    return np.where(x <= 0.5, 1 - 6 * x**2 * (1 - x), 2 * bartlett(x) ** 3)


def _quadratic_spectral(x: Array) -> Array:
    z = 6 * np.pi / 5 * x
    safe = np.maximum(z, _SMALL_ANGLE)
    return np.where(
        z < _SMALL_ANGLE, 1 - z**2 / 10 + z**4 / 280, 3 * (np.sin(safe) / safe - np.cos(safe)) / safe**2
    )


KERNELS = {
    "bartlett": Kernel("Bartlett", bartlett, 1, 1, 1.1447, 2 / 9),
    "parzen": Kernel("Parzen", _parzen, 1, 2, 2.6614, 4 / 25),
    "quadratic-spectral": Kernel("quadratic-spectral", _quadratic_spectral, np.inf, 2, 1.3221, 2 / 25),
}


class Series(NamedTuple):
    """Rows of scores at increasing times."""

    values: Array
    steps: Array

    @property
    def span(self) -> float:
        return float(self.steps[-1] - self.steps[0] + 1)

    def pairs(self, lag: int) -> tuple[Array, Array]:
        """The earlier and the later values in each pair of rows that is `lag` apart."""
        if self.steps.dtype.kind != "f" and self.span == len(self.steps):
            return self.values[: max(len(self.steps) - lag, 0)], self.values[lag:]
        later = np.flatnonzero(self.follows(lag))
        return self.values[np.searchsorted(self.steps, self.steps[later] - lag)], self.values[later]

    def follows(self, lag: int) -> Array:
        """Which rows have another `lag` before them."""
        return self.steps[np.searchsorted(self.steps, self.steps - lag)] == self.steps - lag


def long_run(series: Series, kernel: Kernel, bandwidth: float) -> Array:
    """Σ k(|t − s| / bandwidth) ψt ψsᵀ over all pairs of rows."""
    values, steps = series
    if steps.dtype.kind == "f" or series.span > _SPARSE * len(steps) + _SHORT:
        return _scattered(series, kernel, bandwidth)
    if series.span > len(steps):
        values = np.zeros((int(series.span), values.shape[1]))
        values[steps - steps[0]] = series.values
    weights = kernel.weight(np.arange(np.ceil(min(kernel.reach * bandwidth, len(values)))) / bandwidth)
    weights[0] = 0.5
    if len(weights) * (values.size + _CALL) < _LITTLE_WORK:
        half = np.add.reduce(
            [w * (values[lag:].T @ values[: len(values) - lag]) for lag, w in enumerate(weights)]
        )
    else:
        half = _banded(values, weights) if len(weights) <= _MANY_LAGS else _spectral(values, weights)
    return half + half.T


def _banded(values: Array, weights: Array) -> Array:
    """Σ w(j) ψt ψ(t+j)ᵀ, with the filter applied to runs of rows as a matrix product."""
    lags, q = len(weights) - 1, values.shape[1]
    run = max(16, lags // 2)
    band = sliding_window_view(np.pad(weights, run - 1), run + lags)[::-1].copy()
    half, slab = np.zeros((q, q)), run * (_SLAB // run)
    for start in range(0, len(values), slab):
        here, ahead = values[start : start + slab], values[start : start + slab + lags]
        if len(ahead) < slab + lags:
            ahead = np.pad(ahead, ((0, -(-len(here) // run) * run + lags - len(ahead)), (0, 0)))
        windows = sliding_window_view(ahead, run + lags, axis=0)[::run].transpose(0, 2, 1)
        half += here.T @ (band @ windows).reshape(-1, q)[: len(here)]
    return half


def _spectral(values: Array, weights: Array) -> Array:
    from scipy import fft

    size = fft.next_fast_len(len(values) + len(weights), real=True)
    gain = fft.rfft(weights, size)
    return np.array([fft.irfft(fft.rfft(x, size) * gain, size)[: len(x)] @ values for x in values.T])


def _scattered(series: Series, kernel: Kernel, bandwidth: float) -> Array:
    values, steps = series
    reached = np.searchsorted(steps, steps + kernel.reach * bandwidth) - np.arange(len(steps))
    if len(steps) * reached.max() > MAX_PAIRS:
        raise InputError(
            f"Irregular times need a sum over {len(steps) * reached.max():.2g} pairs of rows, and the limit "
            f"is {MAX_PAIRS:.0g}. Round the times to whole periods, or use a narrower kernel."
        )
    half = values.T @ values / 2
    for offset in range(1, reached.max()):
        gaps = (steps[offset:] - steps[:-offset]) / bandwidth
        half += (values[offset:].T * kernel.weight(gaps)) @ values[:-offset]
    return half + half.T
