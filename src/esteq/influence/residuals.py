"""Read ψ as Z·r, with one linear residual r = y − Xβ."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.errors import CovarianceError
from esteq.linalg.bread import is_symmetric
from esteq.linalg.matrices import gram, or_one, scale_rows
from esteq.linalg.tolerances import TINY
from esteq.system.system import Block, System

TOLERANCE = 1e-6  # the relative gap that finite differences can leave between values that should agree


def _refusal(why: str, remedy: str = "Use a sandwich, such as 'HC0'.") -> CovarianceError:
    return CovarianceError(
        f"'homoskedastic' applies to psi = Z * r with one linear residual r = y - X @ beta, "
        f"but {why}. {remedy}"
    )


def split(system: System, beta: Array, f: Callable[..., Any]) -> tuple[Any, tuple[str, ...]]:
    """Add up `f(Z, r, weights, freq)` over blocks, with Z in the system's equations. Also gives notes."""
    # Z and r are told apart in the user's own equations and parameters.
    raw = replace(system, left=None, right=None, precise=False)
    if not system.route.linear:
        _require_linear(raw, beta)
    read, notes = _reader(raw, beta)

    def apply(block: Block) -> Any:
        Z = read(block)
        r = _residuals(Z, _unweighted(block.scores, block), block)
        weights, freq = (np.ones(len(r)) if part is None else part for part in (block.weights, block.freq))
        if (masked := np.isnan(r)).any():
            Z, r, weights, freq = (part[~masked] for part in (Z, r, weights, freq))
        return f(Z if system.left is None else Z @ system.left.T, r, weights, freq)

    return raw.reduce(beta, apply), notes


def residual_sums(Z: Array, r: Array, weights: Array, freq: Array) -> tuple[Any, Any, Array]:
    """n, Σwr² and ZᵀWZ."""
    return freq.sum(), (weights * freq) @ r**2, gram(Z, weights * freq)


def _unweighted(values: Array, block: Block) -> Array:
    return scale_rows(values, None if block.weights is None else 1 / block.weights)


def _require_linear(system: System, beta: Array) -> None:
    """Check that the Jacobian still predicts Σψ after steps that move each row by more than its size."""
    total, jacobian, meat, _ = system.sums(beta, jacobian=True, meat=True)
    size = np.sqrt(np.diag(meat) * system.data.nobs)
    with np.errstate(all="ignore"):
        reach = np.nanmin(np.where(size[:, None] > 0, size[:, None] / abs(jacobian), np.inf), axis=0)
        step = (abs(beta) + np.where(np.isfinite(reach), reach, 1)) * (
            1 + np.sqrt(np.arange(2, len(beta) + 2)) % 1
        )
        try:
            gaps = [abs(system.total(beta + t * step) - total - t * jacobian @ step) for t in (1, -3)]
        except (ArithmeticError, ValueError):  # a linear ψ is defined everywhere
            gaps = [np.inf]
    if not all(np.all(gap <= TOLERANCE * (abs(jacobian) @ step)) for gap in gaps):
        raise _refusal("this psi is not linear in the parameters")


def _jacobians(block: Block) -> Array:
    left, right, _ = block.factors
    return _unweighted_factor(left, block).transpose(1, 2, 0) @ right.transpose(1, 0, 2)


def _unweighted_factor(left: Array, block: Block) -> Array:
    return left if block.weights is None else left / block.weights[:, None]


def _reader(system: System, beta: Array) -> tuple[Callable[[Block], Array], tuple[str, ...]]:
    """A function that gives a block's Z, up to sign and one common scale, and notes on that reading.

    ψ and its Jacobian −ZXᵀ stay the same when a row of Z is multiplied, and that of r divided, by any
    number. So the scale of each row must come from how ψ is written, an intercept, or Z = X.
    """
    if system.route.name == "factored":
        ratios = system.reduce(beta, _ratios)
        if all(part is not None for part in ratios):
            low, high = np.min(ratios, axis=0)[0], np.max(ratios, axis=0)[1]
            if high - low > TOLERANCE * abs(high):  # False for the NaN of instruments
                raise _refusal(
                    "this psi weights its rows, and the weight could belong to Z or to r",
                    "Take the weights out of psi and pass them as weights=.",
                )
            return lambda block: _unweighted(block.factors.left[0], block), ()

    def summary(block: Block) -> list[tuple[Array, Array, bool]]:
        J = _jacobians(block)
        return [(J.min(axis=0), J.max(axis=0), J.shape[1] == J.shape[2] > 1 and is_symmetric(J))]

    lows, highs, symmetric = zip(*system.reduce(beta, summary), strict=True)
    low, high = np.min(lows, axis=0), np.max(highs, axis=0)
    constant = np.argwhere(high - low < TOLERANCE * abs(high))
    if len(constant):
        return partial(_beside_intercept, *constant[0]), ()
    if all(symmetric) and ((np.diag(high) <= 0).all() or (np.diag(low) >= 0).all()):
        return _square_root, ("psi is read as least squares, so any weights inside it count as precisions.",)
    raise _refusal(
        "r cannot be told from Z here: no intercept fixes its scale, and psi is not that of least squares"
    )


def _ratios(block: Block) -> list[tuple[float, float] | None]:
    """The range of nonzero c if each row has Z = cX; otherwise NaN, or None for several predictors."""
    left, right, _ = block.factors
    if len(left) != 1:
        return [None]
    Z, X = _unweighted(left[0], block), right[0]
    if Z.shape != X.shape or X.shape[1] == 1:
        return [(np.nan, np.nan)]
    squares = np.einsum("ij,ij->i", X, X)
    ratio = np.einsum("ij,ij->i", Z, X) / or_one(squares)
    if not _agree(Z, X * ratio[:, None]):
        return [(np.nan, np.nan)]
    return [(ratio.min(where=ratio != 0, initial=np.inf), ratio.max(where=ratio != 0, initial=-np.inf))]


def _agree(first: Array, second: Array) -> bool:
    return bool((abs(first - second).max(axis=0) <= TOLERANCE * abs(first).max(axis=0)).all())


def _require_rank_one(J: Array, Z: Array, X: Array) -> None:
    if not _agree(J, Z[:, :, None] * X[:, None, :]):
        raise _refusal("these equations do not share one residual")


def _beside_intercept(equation: int, parameter: int, block: Block) -> Array:
    J = _jacobians(block)
    Z = J[:, :, parameter]
    _require_rank_one(J, Z, J[:, equation] / Z[:, [equation]])
    return Z / Z[:, [equation]]


def _square_root(block: Block) -> Array:
    J = _jacobians(block)
    rows, diagonal = np.arange(len(J)), np.einsum("ijj->ij", J)
    pivot = (abs(diagonal) / (abs(diagonal).max(axis=0) + TINY**2)).argmax(axis=1)
    size = np.sqrt(abs(diagonal[rows, pivot]))
    Z = J[rows, pivot] / or_one(size)[:, None]
    _require_rank_one(J, Z, np.sign(diagonal.sum()) * Z)
    return Z


def _residuals(Z: Array, scores: Array, block: Block) -> Array:
    """r, which is NaN in the rows that ψ masks."""
    scaled = Z / (np.einsum("ij,ij->j", Z, Z) + TINY**2)
    squares = np.einsum("ij,ij->i", scaled, Z)
    told = squares > 0
    r = np.einsum("ij,ij->i", scaled, scores) / np.where(told, squares, 1)
    if not _agree(scores + Z * (lift := 2 * abs(r).max()), Z * (r + lift)[:, None]):
        raise _refusal("these equations do not share one residual")
    if told.all():
        return r
    # A least-squares row with Z = 0 and X ≠ 0 is masked. Any other shows r only if its predictor is r.
    (ratios,), (_, right, predictors) = _ratios(block), block.factors
    if ratios is not None:
        masked = ~told & (right[0].any(axis=1) | np.isnan(predictors[0])) & ~np.isnan(ratios[0])
        scale = np.linalg.norm(r) / (np.linalg.norm(predictors[0, told]) + TINY**2)
        shown = told.any() and _agree(abs(r[told]), scale * abs(predictors[0, told]))
        if shown or (told | masked).all():
            return np.where(told, r, np.where(masked, np.nan, scale * predictors[0]))
    raise _refusal("Z is zero in some rows, whose residuals therefore cannot be told")
