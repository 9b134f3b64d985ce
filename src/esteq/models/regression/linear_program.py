"""The exact minimiser of the check loss, by an interior-point method.

This follows Portnoy and Koenker (1997), "The Gaussian hare and the Laplacian tortoise". Unlike a general
linear-programming solver, each step costs one weighted least-squares fit.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import is_sparse
from esteq.errors import ConvergenceError
from esteq.linalg.matrices import gram, inverse_root, or_one, scale_rows
from esteq.linalg.tolerances import TINY
from esteq.models.least_squares import regress

# Duality gaps. The first two are relative to a typical residual, and the others to the sum of the residuals.
_GAP, _ROUGH_GAP = 1e-10, 1e-3  # for the answer, and for a subsample that only screens the rows
_ROUNDED_GAP = 1e-22  # where most residuals are zero, so that a typical one is no measure
_STALLED_GAP = 1e-9  # accepted if rounding stops the steps sooner
# The normal equations are singular at a minimum that is not unique. The first of these relative ridges that
# outweighs their rounding is added.
_RIDGES = 1e-14, 1e-13, 1e-12, 1e-11
_CANCELLED = 1e-12  # of a step, what is left of a coefficient that it takes to zero
_SAME_LOSS = 1e-14  # relative; the rounding in a sum of residuals
_TO_BOUNDARY = 0.995  # the share of the way to the boundary that a step may go
_MAX_STEPS = 200  # the method usually takes under twenty

_FEW_ROWS = 2000  # with no more, screening saves nothing
# Rows that screening puts on the wrong side are taken back so many times, if they are under this share of the
# subsample. Otherwise it starts again with a larger one.
_MAX_CORRECTIONS, _MAX_MISPLACED = 3, 0.1


def check_loss(residuals: Array, tau: float) -> Array:
    return residuals * (tau - (residuals < 0))


def minimise(y: Array, X: Any, tau: float, weights: Array | None = None) -> Array:
    """A β that minimises Σ w ρ(y − Xβ). Where many do, one from the middle of them."""
    if weights is not None:
        used = weights > 0
        weights = weights[used] / weights[used].mean()
        y, X = y[used] * weights, scale_rows(X[used], weights)
    n, p = X.shape
    size = round((n * p) ** (2 / 3))
    while not is_sparse(X) and n > _FEW_ROWS and 3 * size < n:
        with suppress(ConvergenceError):  # the subsample may miss a rare category
            if (beta := _by_screening(y, X, tau, size)) is not None:
                return beta
        size *= 2
    return _solve(y, X, tau)


def _by_screening(y: Array, X: Array, tau: float, size: int) -> Array | None:
    """Merge the rows that a subsample's fit puts far above the plane, and those far below; then verify."""
    n = len(y)
    rows = np.random.default_rng(0).integers(n, size=size)
    distance = y - X @ _solve(y[rows], X[rows], tau, tolerance=_ROUGH_GAP)
    whitened = X @ inverse_root(gram(X))
    distance /= np.sqrt(np.einsum("ij,ij->i", whitened, whitened)) + TINY
    low, high = np.quantile(distance, np.clip([tau - size / n / 2, tau + size / n / 2], 0, 1))
    sides = np.array([distance < low, distance > high])
    for _ in range(_MAX_CORRECTIONS):
        near, merged = ~sides.any(axis=0), sides[sides.any(axis=1)].astype(float)
        beta = _solve(np.append(y[near], merged @ y), np.vstack([X[near], merged @ X]), tau)
        residuals = y - X @ beta
        wrong = sides & np.array([residuals > 0, residuals < 0])
        if not wrong.any():
            return beta
        if wrong.sum() > _MAX_MISPLACED * size:
            break
        sides &= ~wrong
    return None


def _reach(*pairs: tuple[Array, Array]) -> float:
    """The longest step, up to 1, that keeps each value positive under its change."""
    return 1 / max(1, *(-(change / value).min() / _TO_BOUNDARY for value, change in pairs))


def _normal_equations(squares: Array) -> Callable[[Array], Array] | None:
    """What solves them, unless they cannot be factored."""
    from scipy.linalg.lapack import dpotrf, dpotrs

    for ridge in _RIDGES:
        factor, failed = dpotrf(squares + np.diag(ridge * squares.diagonal()))
        if not failed:
            return lambda right: dpotrs(factor, right)[0]
    return None


def _solve(y: Array, X: Any, tau: float, tolerance: float = _GAP) -> Array:
    """Mehrotra's predictor and corrector on: maximise yᵀa, where Xᵀa = (1 − τ)Xᵀ1 and 0 ≤ a ≤ 1.

    The multipliers are β, and the residual's positive and negative parts u and v; s is 1 − a.
    """
    n = len(y)
    try:
        beta = regress(y, X)
    except np.linalg.LinAlgError:
        raise ConvergenceError("The rows that count do not determine every coefficient.") from None
    residuals = y - X @ beta
    a, s, margin = np.full(n, 1 - tau), np.full(n, tau), abs(residuals).mean()
    u, v, target = np.maximum(residuals, 0) + margin, np.maximum(-residuals, 0) + margin, X.T @ a
    for _ in range(_MAX_STEPS):
        gap = a @ v + s @ u
        typical = np.partition(u + v, n // 2)[n // 2]
        if gap <= max(tolerance * typical, _ROUNDED_GAP * n * margin):
            break
        q = 1 / (u / s + v / a)
        if (solve := _normal_equations(gram(X, q))) is None:
            break
        excess, want_v, want_u = X.T @ a - target, -v, -u
        for corrected in False, True:
            pull = want_v - want_u
            step = solve(X.T @ (q * pull) + excess)
            da = q * (pull - X @ step)
            dv, du = want_v - v * da / a, want_u + u * da / s
            primal, dual = _reach((a, da), (s, -da)), _reach((v, dv), (u, du))
            if not corrected:
                left = (a + primal * da) @ (v + dual * dv) + (s - primal * da) @ (u + dual * du)
                centre = (left / gap) ** 3 * gap / (2 * n)
                trusted = primal * dual * da  # in full, the second-order term can make short steps cycle
                want_v, want_u = (centre - trusted * dv) / a - v, (centre + trusted * du) / s - u
        a, s, u, v, beta = a + primal * da, s - primal * da, u + dual * du, v + dual * dv, beta + dual * step
    if not gap <= max(_STALLED_GAP * n * margin, tolerance * typical):
        raise ConvergenceError("The quantile's linear program did not converge. Rescale the data.", [beta])
    return _snap(y, X, tau, beta, np.minimum(a, s) * (typical + _STALLED_GAP * margin) > u + v)


def _snap(y: Array, X: Any, tau: float, beta: Array, on_plane: Array) -> Array:
    """Move the last few digits, so that the rows which the plane passes through have no residual."""
    residuals, rows = y - X @ beta, X[on_plane]
    squares = gram(rows)
    size = or_one(np.sqrt(np.diag(squares)))
    step = np.linalg.lstsq(squares / np.outer(size, size), rows.T @ residuals[on_plane] / size)[0] / size
    step = np.where(abs(beta + step) < _CANCELLED * abs(step), -beta, step)
    rise = (check_loss(residuals - X @ step, tau) - check_loss(residuals, tau)).sum()
    return beta + step if rise <= _SAME_LOSS * abs(residuals).sum() else beta
