"""How often each unit counts in a bootstrap replicate.

Each replicate has a generator of its own, so that its draw depends on neither the batches nor the workers.
Numbers of copies are integers, and weights are floats.
Published results are reproduced from their seeds, so these streams must not change.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from esteq._types import Array


def generator(seed: int, number: int) -> np.random.Generator:
    """The child of this number that `default_rng(seed).spawn` would give."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[number]))


def simple(kind: str, seed: int, copies: Array, count: int, number: int) -> Array:
    """For `count` independent units, of which each stored one stands for `copies`, and gets the mean of theirs."""
    rng = generator(seed, number)
    if kind == "bayesian":
        weights = rng.standard_gamma(copies)
        return weights * (count / weights.sum()) / copies
    if count == len(copies):
        return np.bincount(rng.integers(count, size=count), minlength=count)
    return rng.multinomial(count, copies / count) / copies


def in_blocks(seed: int, count: int, length: int, number: int) -> Array:
    """How often each period is drawn. The last block is cut short, so that there are as many as before."""
    starts = generator(seed, number).integers(count, size=-(-count // length))
    drawn = (starts[:, None] + np.arange(length)).ravel()[:count] % count
    return np.bincount(drawn, minlength=count)


def in_strata(seed: int, strata: Array, copies: Array, shares: Array) -> Callable[[int], Array]:
    """Multipliers from m − 1 draws among the m units of each stratum, scaled up to m.

    They are drawn towards 1 so as to keep these `shares` of the variance (Rao, Wu and Yue, 1992).
    """
    order, sizes = np.argsort(strata, kind="stable"), np.bincount(strata, copies).astype(int)
    starts, widths = (np.repeat(column, sizes - 1) for column in (np.cumsum(sizes) - sizes, sizes))
    ends, kept = np.cumsum(copies[order]), np.sqrt(shares)[strata]
    factors = kept * (sizes / np.maximum(sizes - 1, 1))[strata] / copies

    def draw(number: int) -> Array:
        places = starts + generator(seed, number).integers(widths)
        drawn = places if ends[-1] == len(copies) else np.searchsorted(ends, places, side="right")
        return np.bincount(order[drawn], minlength=len(copies)) * factors + (1 - kept)

    return draw
