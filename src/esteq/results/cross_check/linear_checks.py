"""Whether the error variance of ψ = Z·r is constant: the RAV test and White's test."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.errors import CovarianceError
from esteq.influence.residuals import split
from esteq.influence.root import require_unchanged
from esteq.limits import require_memory
from esteq.linalg.matrices import gram
from esteq.linalg.tolerances import ROUNDING, SINGULAR
from esteq.results.hypotheses.test import Test
from esteq.solve.root import Root

_DRAWS = 3_999  # permutations, so that p-values are multiples of 1/4000
_SHUFFLED = 250  # rows that get a drawn residual; the many small terms left are summed as a normal
_MOST_PAIRS = 1_500  # products of columns in White's test, whose square is held in memory
_MOST_WORK = 2e11  # multiplications for that square: some seconds
_TIED = 1e-7  # relative to their spread, sums this close differ by rounding alone
_SAME_SIZE = 1e-9  # relative; squared residuals this close are equal but for the solver's tolerance
_SELF_FITTED = 1e-8  # a row whose leverage is this near to one has no residual to shuffle


class Checks(NamedTuple):
    """Tests of a model-based covariance against the sandwich."""

    rav: Array
    pvalues: Array
    white: Test | None
    against: str = "the model's"  # the denominator of RAV, in words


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
    require_memory(root.system.data.n * root.k, "The RAV test")
    require_unchanged(root)
    blocks, _ = split(root.system, root.params, lambda *parts: [parts])
    return [np.concatenate(part) for part in zip(*blocks, strict=True)]


def _whitened(Z: Array, counts: Array) -> Array:
    return np.linalg.qr(Z * np.sqrt(counts)[:, None])[0] / np.sqrt(counts)[:, None]


@lru_cache(maxsize=1)
def _draws(n: int) -> Array:
    """The first few places of many seeded permutations."""
    rng = np.random.default_rng(0)
    return np.array([rng.choice(n, min(n, _SHUFFLED), replace=False) for _ in range(_DRAWS)])


def _permuted(heavy: Array, squares: Array, counts: Array) -> tuple[Array, Array, Array]:
    """Σ load · square over random permutations, for loads and squares that each sum to zero.

    Given the loads of the `heavy` rows, this gives each draw's sums with every other row at the mean load
    of the others; the standard deviation of the squares that are left for those; and what has been
    accounted for of the loads, as rows.
    """
    n, order = round(counts.sum()), np.argsort(squares)
    others, pool = max(n - len(heavy), 1), squares[order]
    dealt = pool[_draws(n) if n == len(pool) else np.searchsorted(counts[order].cumsum(), _draws(n), "right")]
    mean = -heavy.sum(axis=0) / others
    left = counts @ squares**2 - np.einsum("ij,ij->i", dealt, dealt) - dealt.sum(axis=1) ** 2 / others
    spread = np.sqrt(np.maximum(left, 0) / others)
    return dealt @ (heavy - mean), spread[:, None], np.vstack([heavy, np.sqrt(others) * mean])


def _heaviest(sizes: Array, counts: Array) -> Array:
    """The rows that weigh most, each as often as it counts."""
    rows = np.argpartition(-sizes, min(_SHUFFLED, len(sizes)) - 1)[:_SHUFFLED]
    rows = rows[np.argsort(-sizes[rows])]
    return np.repeat(rows, np.minimum(counts[rows], _SHUFFLED).astype(int))[:_SHUFFLED]


def _rav_pvalues(loads: Array, squares: Array, counts: Array) -> Array:
    """Two-sided p-values of each column's Σ load · square, when squares are dealt to rows at random."""
    rng, n = np.random.default_rng(1), counts.sum()
    size, loads, squares = counts @ loads**2, loads - counts @ loads / n, squares - counts @ squares / n
    observed, spread = (counts * squares) @ loads, counts @ loads**2
    heavy = np.column_stack([column[_heaviest(abs(column), counts)] for column in loads.T])
    sums, left, done = _permuted(heavy, squares, counts)
    sums += left * rng.standard_normal((_DRAWS, 1)) * np.sqrt(np.maximum(spread - (done**2).sum(axis=0), 0))
    tie = _TIED * sums.std(axis=0)
    beyond = np.minimum((sums >= observed - tie).sum(axis=0), (sums <= observed + tie).sum(axis=0))
    return np.where(spread > ROUNDING * size, np.minimum(2 * (beyond + 1) / (_DRAWS + 1), 1), np.nan)


def _white(Z: Array, squares: Array, counts: Array) -> Test | None:
    """n R² from regressing the squared residuals on the products of the columns of Z."""
    if (both := pairs(len(Z), Z.shape[1])) is None:
        return None
    rng, n = np.random.default_rng(1), counts.sum()
    Z, squares = _whitened(Z, counts) * np.sqrt(n), squares - counts @ squares / n
    squares /= np.sqrt(counts @ squares**2 / n)
    means = gram(Z, counts)[both] / n

    def products(rows: Any) -> Array:
        return Z[rows][:, both[0]] * Z[rows][:, both[1]] - means

    sums: Any = sum(
        gram(np.column_stack([squares[c], products(c)]), counts[c]) for c in chunks(len(Z), len(means))
    )
    values, vectors = np.linalg.eigh(sums[1:, 1:])
    used = values > SINGULAR * max(values[-1], n)
    if not 0 < used.sum() < n - 1:
        return None
    axes = vectors[:, used] / np.sqrt(values[used])
    statistic = ((sums[0, 1:] @ axes) ** 2).sum()

    heavy = products(_heaviest((Z**2).sum(axis=1), counts)) @ axes
    drawn, left, done = _permuted(heavy, squares, counts)
    shares, turn = np.linalg.eigh(done.T @ done)
    rest = left * rng.standard_normal((_DRAWS, len(turn))) * np.sqrt(np.maximum(1 - shares, 0))
    drawn = ((drawn @ turn + rest) ** 2).sum(axis=1)
    shuffled = (np.count_nonzero(drawn >= statistic * (1 - _TIED)) + 1) / (_DRAWS + 1)
    return Test("White's test", float(statistic), int(used.sum()), permutation_pvalue=float(shuffled))


def linear_checks(root: Root) -> Checks:
    """The tests, for a root to which 'homoskedastic' applies. Weights are read as precisions."""
    Z, r, weights, counts = _gather(root)
    squares, weighted = weights * r**2, Z * np.sqrt(weights)[:, None]
    if np.ptp(squares) <= _SAME_SIZE * squares.max():
        raise CovarianceError("All residuals have the same size, so there is nothing to test.")
    loads = root.influence(weighted) ** 2
    with np.errstate(invalid="ignore"):
        rav = (counts * squares) @ loads / (counts @ loads) / (counts @ squares) * counts.sum()
    # A fit shrinks the residuals of the very rows that weigh most, so they are put on one scale first.
    room = 1 - (_whitened(weighted, counts) ** 2).sum(axis=1)
    told = room > _SELF_FITTED
    pvalues = _rav_pvalues(loads[told], squares[told] / room[told], counts[told])
    return Checks(rav, pvalues, _white(Z, squares, counts))
