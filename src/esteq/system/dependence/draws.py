"""Refuse simulated draws that ψ closes over and averages for all its rows, if their error matters.

No row shows the error of draws that all rows share (McFadden 1989). What ψ closes over otherwise counts as known,
so draws must be told from a table: they look like a random sample of the standard normal or uniform
distribution, as no real population and no quadrature rule does.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.agreement import agree
from esteq.errors import PsiError
from esteq.system.changes import Inputs, glimpse
from esteq.system.dependence.closures import may_sum_with_the_parameters
from esteq.system.route import Equations

_FEWEST = 10  # numbers; fewer cannot be told from coefficients or knots
_CHANCE = 3.5  # standard errors, within which a random sample has its mean and its mean square
# √m times Kolmogorov's distance is between these in 99.9% of random samples. A grid or a Halton sequence has less.
_DISTANCES = 0.25, 2.0
_RESAMPLES = 40  # which give a variance to within a quarter
_NEGLIGIBLE = 0.2  # of the variance that the rows show; it would add a tenth to the errors


def _look_drawn(values: Array) -> bool:
    """Whether these pass for a random sample of the standard normal or the standard uniform distribution."""
    from scipy.special import ndtr, ndtri

    some = glimpse(values.ravel())
    normal, m = ndtri(some) if some.min() > 0 and some.max() < 1 else some, len(some)
    if not max(abs(normal.sum()), abs(normal @ normal - m) / 2**0.5) < _CHANCE * m**0.5:
        return False
    distance = abs(ndtr(np.sort(normal)) - (np.arange(m) + 0.5) / m).max() + 0.5 / m
    return bool(_DISTANCES[0] < m**0.5 * distance < _DISTANCES[1])


def _added_variance(route: Equations, beta: Array, draws: Array, axis: int) -> float:
    """The variance that resampling along an axis gives Σψ, beside Σψ²; 0 unless ψ averages over that axis."""
    inputs, rng = Inputs(route.psi, len(draws), closure=True), np.random.default_rng(0)
    count = draws.shape[axis]

    def scores(picked: Array) -> Array:
        return inputs.scores(
            route.arrangement, beta, lambda x: x.take(picked, axis) if x is draws else x
        ).copy()

    actual = scores(np.arange(count))
    if not agree(actual, scores(rng.permutation(count))) or agree(actual, scores(np.zeros(count, int))):
        return 0.0
    if not may_sum_with_the_parameters(inputs, beta, only_data=False):  # a statistic of them alone is known
        return 0.0
    resamples = rng.integers(count, size=(_RESAMPLES, count))
    totals = np.array([scores(picked).sum(axis=0) for picked in resamples])
    squares = (actual**2).sum(axis=0)
    return float(np.max(totals.var(axis=0, ddof=1) / squares, where=~route.deterministic, initial=0))


def require_own_draws(route: Equations, beta: Array, closed: list[Any], share: float = 1.0) -> None:
    """Look among the values that ψ has `closed` over.

    `route` may have only a `share` of the rows. Their error shrinks with more of them, and that of the draws does not.
    """
    n = route.arrangement.n
    for draws in closed:
        if type(draws) is not np.ndarray or draws.dtype.kind != "f" or not draws.size >= _FEWEST:
            continue
        # An array with ψ's rows is data, or each row's own draws; but a vector beside data arguments may be shared.
        if (n in draws.shape and (draws.ndim > 1 or route.psi.n_data is None)) or not _look_drawn(draws):
            continue
        added = 0.0
        with suppress(Exception):  # ψ insists on their order, so they are no sample
            added = _added_variance(route, beta, draws, int(np.argmax(draws.shape))) / share
        if added > _NEGLIGIBLE:
            raise PsiError(
                f"psi closes over {max(draws.shape)} simulated draws that all its rows share. No row shows their "
                f"error, so the standard errors would be too small by a factor of about {np.sqrt(1 + added):.2g}. "
                "Give each row draws of its own, in an argument of shape (rows, draws), or use a quadrature rule or "
                "many more draws. If they are a population that is known exactly, say so with influence_rows=True."
            )
