"""(I − H)^(−s) for stacks of small matrices, which need be neither symmetric nor diagonalisable.

Where H = LᵀR and K = RLᵀ, (I − H)^(−s) = I + Lᵀg(K)R with g(x) = ((1 − x)^(−s) − 1) / x. So the work is
done on K, whose size is the rank of H.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.linalg.tolerances import ROUNDING

NEAR_ONE = 1e-7  # the error of a leverage, where the bread is ill-conditioned or comes from differences

_NEAR_ZERO = 1e-6  # below this, two terms of g's series are more accurate than its formula
_SMALL_FOR_SERIES = 0.1  # the squared size of K below which the binomial series converges quickly
_MAX_TERMS = 60
_DEFECTIVE = 1e5  # the condition number of eigenvectors that would lose five digits


class Excess(NamedTuple):
    """g(K) for each K. An eigenvalue of one is dropped, as a Moore–Penrose inverse would drop it."""

    matrices: Array
    largest: Array  # each K's largest eigenvalue where that is near or above one, and otherwise less


def excess(K: Array, power: float | Array) -> Excess:
    powers = np.broadcast_to(power, len(K))
    if K.shape[1] == 1:
        return Excess(_scalar(K[:, 0, 0], powers)[0][:, None, None], K[:, 0, 0])
    matrices, largest = np.empty_like(K), np.zeros(len(K))
    if len(hard := np.flatnonzero(~_by_series(K, powers, matrices))):
        matrices[hard], largest[hard] = _by_eigenvectors(K[hard], powers[hard])
    return Excess(matrices, largest)


def _scalar(x: Array, power: Array) -> tuple[Array, Array]:
    """g(x), and where x is one."""
    one, small = abs(1 - x) < NEAR_ONE, abs(x) < _NEAR_ZERO
    with np.errstate(all="ignore"):
        values = np.where(small, power * (1 + (power + 1) / 2 * x), ((1 - x) ** -power - 1) / x)
    return np.where(one, -1, values), one


def _by_series(K: Array, powers: Array, out: Array) -> Array:
    """Fill `out` where the binomial series converges quickly, which is nearly everywhere, and say where."""
    done = np.zeros(len(K), bool)
    size = np.einsum("gij,gji->g", abs(K), abs(K))  # which is free of units
    active = np.flatnonzero(size < _SMALL_FOR_SERIES)
    K, powers = K[active], powers[active, None, None]
    term = total = powers * np.eye(K.shape[1])
    for order in range(1, _MAX_TERMS + 1):
        if not len(active):
            break
        term = term @ K * ((powers + order) / (order + 1))
        total = total + term
        if order % 3 == 0:
            settled = (abs(term) <= ROUNDING * abs(total)).all(axis=(1, 2))
            out[active[settled]], done[active[settled]] = total[settled], True
            active, K, powers, term, total = (part[~settled] for part in (active, K, powers, term, total))
    return done


def _by_eigenvectors(K: Array, powers: Array) -> tuple[Array, Array]:
    values, vectors = np.linalg.eig(K)
    largest = values.real.max(axis=1)
    defective = ~(np.linalg.cond(vectors) < _DEFECTIVE)
    vectors[defective] = np.eye(K.shape[1])
    inverse = np.linalg.inv(vectors)
    scalars, one = _scalar(values, powers[:, None])
    matrices = ((vectors * scalars[:, None]) @ inverse).real
    for index in np.flatnonzero(defective & (largest < 1 + NEAR_ONE)):
        matrices[index] = _by_schur(K[index], powers[index], one[index].sum())
    return matrices, largest


def _by_schur(K: Array, power: float, ones: int) -> Array:
    from scipy.linalg import fractional_matrix_power, matrix_balance

    size, identity = len(K), np.eye(len(K))
    K, (scale, _) = matrix_balance(K, permute=False, separate=True)
    left, _, right = np.linalg.svd(identity - K)
    left, right = left[:, size - ones :].T, right[size - ones :].T
    dropped = right @ np.linalg.solve(left @ right, left)
    # The corner of a function of this block matrix is its divided difference at K and 0, which is g(K).
    bordered = np.block([[identity - K + dropped, -identity], [0 * identity, identity]])
    matrix = fractional_matrix_power(bordered, -power)[:size, size:].real - (power + 1) * dropped
    return matrix * scale[:, None] / scale
