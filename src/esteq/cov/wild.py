"""The random weights of a wild bootstrap."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from esteq._types import Array

# Equally likely values, of mean 0 and variance 1. Webb's six give far more patterns where clusters are few.
WEIGHTS = {
    "rademacher": np.array([-1.0, 1.0]),
    "webb": np.sqrt([1.5, 1, 0.5, 0.5, 1, 1.5]) * np.repeat([-1, 1], 3),
}
_BATCH = 2**19  # weights held at once


def patterns(kind: str, count: int) -> float:
    """How many different draws there are for so many units."""
    return len(WEIGHTS[kind]) ** count if count < 64 else np.inf


def wild_weights(
    kind: str, count: int, draws: int, seed: int | None, *, enumerated: bool = True
) -> Iterator[Array]:
    """Batches of draws, each a row of `count` weights.

    If `draws` can hold every pattern, each comes once, unless `enumerated` is false.
    """
    values, rng, batch = WEIGHTS[kind], np.random.default_rng(seed), max(1, _BATCH // count)
    every = enumerated and patterns(kind, count) <= draws
    total = int(patterns(kind, count)) if every else draws
    for done in range(0, total, batch):
        size = min(batch, total - done)
        if every:
            yield values[
                np.arange(done, done + size)[:, None] // len(values) ** np.arange(count) % len(values)
            ]
        elif len(values) == 2:
            yield 2.0 * rng.integers(2, size=(size, count), dtype=bool) - 1
        else:
            yield values[rng.integers(len(values), size=(size, count), dtype=np.uint8)]
