"""Whether the meat equals the bread, as it does for a right likelihood: RAV and the information matrix.

Both tests start from each row's Dᵢ = ψᵢψᵢᵀ + φ ∂ψᵢ/∂β, which has mean zero under the model, plus the
row's effect on ΣD through the estimates. All is in coordinates where the bread is the identity.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.errors import CovarianceError
from esteq.influence.root import inverse_information
from esteq.linalg.matrices import gram, or_one
from esteq.results.cross_check.linear_checks import Checks, chunks, pairs
from esteq.results.hypotheses.distributions import two_sided
from esteq.results.hypotheses.test import Test
from esteq.solve.root import Root
from esteq.system.system import Block

_STEP = 0.01  # in standard errors
_VOID = 1e-8  # the share of D's variance below which the estimates have absorbed it all


def _steadied(ratio: Array) -> Array:
    """r log r, near r − 1 but with a steadier spread. It goes on straight below 1/2, never turning back."""
    inside = np.maximum(ratio, 0.5)
    return inside * np.log(inside) + np.minimum(ratio - 0.5, 0) * (1 + np.log(0.5))


def _white(meat: Array, variance: Array) -> Test:
    """‖B log B‖², to first order ‖ΣD‖²: a weighted sum of χ², referred to one with the same three cumulants.

    The usual form divides by `variance`, whose small eigenvalues are so poorly estimated that it
    rejects a true model several times too often at any ordinary n. The logarithm offsets the tendency
    of `variance` to rise and fall with B.
    """
    ratios = np.linalg.eigvalsh(meat)
    gaps = _steadied(ratios)
    first, second, third = np.trace(variance), (variance**2).sum(), (variance @ variance * variance).sum()
    df = second**3 / third**2
    statistic = max((gaps @ gaps - first) * np.sqrt(df / second) + df, 0)
    return Test("Information-matrix test", float(statistic), float(df))


def information_checks(root: Root, *, dispersion: bool) -> Checks:
    """The tests of B = φA, where φ is estimated if there is a `dispersion` and is otherwise one."""
    n, k = root.nobs, root.k
    right = np.linalg.cholesky(inverse_information(root))
    if (both := pairs(root.system.data.n, k)) is None:
        raise CovarianceError("There are too many parameters for the information-matrix and RAV tests.")
    left = np.linalg.solve(right, root.inverse)
    meat = left @ root.meat @ left.T
    phi = np.trace(meat) / k if dispersion else 1.0
    if not phi > 0:
        raise CovarianceError("The fit is exact, so there is nothing to test.")

    def gap(move: Array) -> Array:
        _, jacobian, outer, _ = root.system.sums(root.params + root.basis @ move, jacobian=True, meat=True)
        return (left @ outer @ left.T / phi + left @ jacobian @ right)[both]

    step = _STEP * np.sqrt(phi)
    slope = np.array([gap(step * axis) - gap(-step * axis) for axis in right.T]) / (2 * step)
    diagonal = both[0] == both[1]
    axes = root.basis @ right
    axes /= or_one(np.linalg.norm(axes, axis=1, keepdims=True))
    quadratic = (axes[:, both[0]] * axes[:, both[1]] * np.where(diagonal, 1, 2)).T  # D to aᵀDa
    total = (meat / phi - np.eye(k))[both]

    def sums(block: Block) -> tuple[Any, ...]:
        scores, (effects, slopes, _) = block.scores @ left.T, block.factors
        counts, parts = np.ones(len(scores)) if block.freq is None else block.freq, []
        for c in chunks(len(scores), k * k):
            across, down = effects[:, c] @ left.T, slopes[:, c] @ right
            jacobians = across.transpose(1, 2, 0) @ down.transpose(1, 0, 2)
            outer = scores[c, both[0]] * scores[c, both[1]] / phi
            rows = outer + jacobians[:, both[0], both[1]] + scores[c] @ slope - total / n
            if dispersion:
                rows[:, diagonal] -= rows[:, diagonal].mean(axis=1, keepdims=True)
            sizes = counts[c] @ (outer @ quadratic) ** 2
            parts.append((gram(rows, counts[c]), counts[c] @ (rows @ quadratic) ** 4, sizes))
        return tuple(map(sum, zip(*parts, strict=True)))

    variance, fourth, sizes = root.reduce(sums)
    spread = np.einsum("ij,ij->j", variance @ quadratic, quadratic)
    told = spread > _VOID * sizes
    if not told.any():
        raise CovarianceError(
            "The two covariances agree here whatever the data, so there is nothing to test."
        )
    rav = np.where(axes.any(axis=1), 1 + total @ quadratic, np.nan)
    # On the log scale, and with Satterthwaite's degrees of freedom, for the sake of skewed squares.
    with np.errstate(all="ignore"):
        pvalues = two_sided(_steadied(rav) / np.sqrt(spread), 2 * spread**2 / fourth)
    norm = np.where(diagonal, 1, np.sqrt(2))
    white = _white(meat / phi, variance * np.outer(norm, norm))
    checks = Checks(rav, np.where(told, pvalues, np.nan), white)
    return checks._replace(against="the model's, rescaled to fit") if dispersion else checks
