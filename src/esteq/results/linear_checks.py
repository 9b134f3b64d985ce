"""Whether the error variance of ψ = Z·r is constant: the RAV test and White's test."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.cov.homoskedastic import split
from esteq.cov.scores import gram, require_unchanged
from esteq.engine.limits import require_memory
from esteq.errors import CovarianceError
from esteq.results.test import Test
from esteq.solve.root import Root

_DRAWS = 3_999
_SHUFFLED = 250  # rows that get a drawn residual; the many small terms left are summed as a normal
_MOST_PAIRS = 1_500
_MOST_WORK = 2e11


class Checks(NamedTuple):
    """Tests of a model-based covariance against the sandwich."""

    rav: Array
    pvalues: Array
    white: Test | None


def pairs(nobs: int, k: int) -> tuple[Array, Array] | None:
    """The distinct pairs among k columns, unless there are too many for White's test."""
    count = k * (k + 1) // 2
    return np.triu_indices(k) if count <= _MOST_PAIRS and nobs * count**2 <= _MOST_WORK else None


def chunks(rows: int, width: int) -> list[slice]:
    """Runs of rows that fit the cache when each row has this many numbers."""
    step = max(256, 2**18 // width)
    return [slice(start, start + step) for start in range(0, rows, step)]


def _gather(root: Root) -> list[Array]:
    """Z in the root's equations, r, the weights and the counts, for the rows that count."""
    require_memory(root.system.n * root.k, "The RAV test")
    require_unchanged(root)
    blocks, _ = split(root.system, root.params, lambda *parts: [parts])
    return [np.concatenate(part) for part in zip(*blocks, strict=True)]


def _whitened(Z: Array, counts: Array) -> Array:
    return np.linalg.qr(Z * np.sqrt(counts)[:, None])[0] / np.sqrt(counts)[:, None]


def _shuffled(loads: Array, squares: Array, counts: Array) -> Array:
    """Two-sided p-values of each column's Σ load · square, when squares are dealt to rows at random."""
    rng, n = np.random.default_rng(0), counts.sum()
    size, loads, squares = counts @ loads**2, loads - counts @ loads / n, squares - counts @ squares / n
    observed, spread = (counts * squares) @ loads, counts @ loads**2
    order, dealt = np.argsort(squares), min(_SHUFFLED, round(n))
    if dealt == n:
        ranks = rng.permuted(np.tile(np.arange(dealt), (_DRAWS, 1)), axis=1)
    else:
        ranks = rng.integers(round(n), size=(_DRAWS, dealt))
    drawn = squares[order][
        ranks if n == len(order) else np.searchsorted(counts[order].cumsum(), ranks, "right")
    ]
    largest = np.empty((dealt, loads.shape[1]))
    for j, column in enumerate(loads.T):
        rows = np.argpartition(-abs(column), min(dealt, len(column)) - 1)[:dealt]
        rows = rows[np.argsort(-abs(column[rows]))]
        largest[:, j] = np.repeat(column[rows], np.minimum(counts[rows], dealt).astype(int))[:dealt]
    rest = np.maximum(spread - (largest**2).sum(axis=0), 0) * (counts @ squares**2) / n
    sums = drawn @ largest + rng.standard_normal((_DRAWS, 1)) * np.sqrt(rest)
    tie = 1e-7 * sums.std(axis=0)
    beyond = np.minimum((sums >= observed - tie).sum(axis=0), (sums <= observed + tie).sum(axis=0))
    return np.where(spread > 1e-12 * size, np.minimum(2 * (beyond + 1) / (_DRAWS + 1), 1), np.nan)


def _white(Z: Array, squares: Array, counts: Array) -> Test | None:
    """n R² from regressing the squared residuals on the products of the columns of Z."""
    n = counts.sum()
    if (both := pairs(len(Z), Z.shape[1])) is None:
        return None
    Z, squares = _whitened(Z, counts) * np.sqrt(n), squares - counts @ squares / n
    sums: Any = sum(
        gram(np.column_stack([squares[c], np.ones(len(Z[c])), Z[c, both[0]] * Z[c, both[1]]]), counts[c])
        for c in chunks(len(Z), len(both[0]))
    )
    values, vectors = np.linalg.eigh(sums[1:, 1:])
    used = values > 1e-13 * values[-1]
    if not 1 < used.sum() < n:
        return None
    explained = (sums[0, 1:] @ vectors[:, used]) ** 2 @ (1 / values[used])
    return Test("White's test", float(n * explained / sums[0, 0]), int(used.sum()) - 1)


def linear_checks(root: Root) -> Checks:
    """The tests, for a root to which 'homoskedastic' applies. Weights are read as precisions."""
    Z, r, weights, counts = _gather(root)
    squares, weighted = weights * r**2, Z * np.sqrt(weights)[:, None]
    if np.ptp(squares) <= 1e-9 * squares.max():
        raise CovarianceError("All residuals have the same size, so there is nothing to test.")
    loads = root.influence(weighted) ** 2
    with np.errstate(invalid="ignore"):
        rav = (counts * squares) @ loads / (counts @ loads) / (counts @ squares) * counts.sum()
    # A fit shrinks the residuals of the very rows that weigh most, so they are put on one scale first.
    room = 1 - (_whitened(weighted, counts) ** 2).sum(axis=1)
    told = room > 1e-8
    pvalues = _shuffled(loads[told], squares[told] / room[told], counts[told])
    return Checks(rav, pvalues, _white(Z, squares, counts))
