"""Penalties to subtract from any ψ, a spline basis to penalise, and the lasso."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.api.keywords import entry_point
from esteq.api.problem import pose
from esteq.data.arrays import as_numbers
from esteq.data.base import Data
from esteq.errors import ConvergenceError, InputError
from esteq.linalg.tolerances import EPS
from esteq.solve.loop import SolverFailure, Step, iterate

_SETTLED = 1e-10  # in standard errors of Σψ; far below any digit that is reported
_ROUNDING = 50 * EPS  # of the terms of Σψ, for a fit so close that it has no spread
_STEEP = 1.9  # a quadratic loss is back where it began when its slope has changed by twice the first
_MAX_SWEEPS = 2000  # of coordinate descent, which converges only linearly


def _strength(strength: Any, size: int, most_axes: int) -> Array:
    strength = np.asarray(strength, float)
    if strength.ndim > most_axes or set(strength.shape) - {size}:
        raise InputError(f"strength has shape {strength.shape}, but there are {size} coefficients.")
    if not (np.diag(strength) if strength.ndim == 2 else strength).min() >= 0:
        raise InputError("strength must be zero or more.")
    return strength


def penalty(beta: Array, *, strength: Any, power: float = 2, center: Any = 0) -> Array:
    """The gradient of Σ λⱼ·|βⱼ − cⱼ|^power / power, to subtract from every row of a ψ.

    The penalty is part of each row, so λ is on the scale of the mean loss and weights multiply it.
    Intervals cover the penalised target, not the unpenalised coefficients.

    Parameters
    ----------
    strength : float, ndarray of shape (p,) or ndarray of shape (p, p)
        λ, with zero for a coefficient to leave alone. A symmetric matrix S gives the ridge βᵀSβ/2.
    power : float
        2 for ridge, or more. Below 2 the gradient has no derivative at the center, so a sandwich
        fails just where a test would use it: see `lasso`.
    center : float or ndarray of shape (p,)
        What to shrink towards.

    Examples
    --------
    >>> import esteq
    >>> esteq.fit(lambda y, mu: y - mu - penalty(mu, strength=1), [1, 2, 4, 7], init=0).params
    array([1.75])
    """
    if not power >= 2:
        raise InputError(
            f"A penalty of power {power} has no second derivative at zero, so sandwich intervals would be "
            "false for coefficients near it. Use power=2, or esteq.equations.lasso for estimates alone."
        )
    strength, gap = _strength(strength, np.size(beta), 2 if power == 2 else 1), beta - center
    if strength.ndim == 2:
        return strength @ gap
    return strength * (gap if power == 2 else np.sign(gap) * abs(gap) ** (power - 1))


@entry_point
def pspline(x: Any, *, size: int = 10, span: tuple[float, float] | None = None) -> tuple[Array, Array]:
    """A smooth term of an additive model: cubic B-splines on even knots, and their roughness matrix.

    Call it outside ψ. The curve is zero at the lower end of `span`, so the model needs an intercept.

    Parameters
    ----------
    size : int
        The number of columns, at least 3.
    span : (float, float), optional
        The range of the knots, by default that of x. Pass the same again for new values of x.

    Returns
    -------
    basis : ndarray of shape (n, size)
    roughness : ndarray of shape (size, size)
        For `penalty`: the sum of squared second differences, which is zero for a straight line.
    """
    from scipy.interpolate import BSpline

    x = as_numbers(x, "x")
    low, high = (x.min(), x.max()) if span is None else span
    if size < 3 or not (low < high and low <= x.min() and x.max() <= high and np.isfinite(high - low)):
        raise InputError("pspline needs size of 3 or more, and finite values of x that vary inside span.")
    knots = low + (high - low) / (size - 2) * np.arange(-3, size + 2)
    basis = BSpline.design_matrix(np.append(x, low), knots, 3, extrapolate=True).toarray()[:, 1:]
    differences = np.diff(np.eye(size + 1), 2, axis=0)[:, 1:]
    return basis[:-1] - basis[-1], differences.T @ differences


@entry_point
def lasso(
    psi: Callable[..., Any], *data: Any, init: Any, strength: Any, weights: Any = None, freq: Any = None
) -> Array:
    """The estimates, and no errors, that solve mean ψ = λ·sign(β) with exact zeros.

    A lasso estimate has no normal limit near zero, so no sandwich interval for it is valid. For an
    elastic net, subtract a `penalty` inside `psi`.

    Parameters
    ----------
    psi : callable
        Minus the gradient of a convex loss, such as `glm`, with the parameters in one vector.
    strength : float or ndarray of shape (p,)
        λ, on the scale of the mean loss, with zero for a coefficient to leave alone.

    Examples
    --------
    >>> lasso(lambda y, mu: y - mu, [[1, 0], [2, 1], [4, 0], [7, 0]], init=[0, 0], strength=1)
    array([2.5, 0. ])
    """
    problem = pose(psi, data, init, weights=weights, freq=freq)
    system, size = problem.system, len(problem.start)
    bound = system.data.map_reduce(_mass) * np.broadcast_to(_strength(strength, size, 1), size)

    def evaluate(beta: Array) -> _Point:
        total, jacobian, meat, _ = system.sums(beta, jacobian=True, meat=True)
        slack = _SETTLED * np.sqrt(meat.diagonal()) + _ROUNDING * abs(jacobian) @ abs(beta)
        return _Point(beta, total, -jacobian, slack)

    def propose(point: _Point) -> Step:
        """The proximal Newton step of Lee, Sun and Saunders (2014)."""
        beta, total, bread, slack = point
        if not (np.isfinite(total).all() and (bread.diagonal() > 0).all()):
            raise InputError(
                "lasso needs a psi that is finite and falls as each parameter rises. Check the data for "
                "missing values and columns of zeros, and the sign of psi."
            )
        if (_violation(total, beta, bound) <= slack).all():
            return Step(0 * beta, 0.0)
        move = _quadratic_lasso(bread, total, beta, bound, slack / 10) - beta
        return Step(move, 1.0, move @ total - bound @ (abs(beta + move) - abs(beta)))

    def accept(point: _Point, step: Step, trial: _Point, fraction: float) -> bool:
        """Whether the penalised loss is not rising steeply at the end of the step."""
        return step.move @ (point.total - trial.total) <= _STEEP * step.slope + abs(step.move) @ point.slack

    try:
        with np.errstate(all="ignore"):
            return iterate(evaluate, propose, accept, problem.start)[0].beta
    except SolverFailure as failure:
        raise ConvergenceError(
            "The lasso did not settle. Check that psi comes from a convex loss.", [failure.at]
        ) from None


class _Point(NamedTuple):
    beta: Array
    total: Array
    bread: Array
    slack: Array  # how far each equation may be from the lasso's conditions


def _mass(part: Data) -> float:
    return float(part.size if part.counts is None else part.counts.sum())


def _violation(total: Array, beta: Array, bound: Array) -> Array:
    """How far each equation is from the lasso's conditions."""
    return np.where(beta == 0, np.maximum(abs(total) - bound, 0), abs(total - bound * np.sign(beta)))


def _quadratic_lasso(bread: Array, total: Array, beta: Array, bound: Array, tolerance: Array) -> Array:
    """The lasso solution of the equations' linearisation, by coordinate descent."""
    beta, total = beta.copy(), total.copy()
    for _ in range(_MAX_SWEEPS):
        unsettled = np.flatnonzero(_violation(total, beta, bound) > tolerance)
        if not len(unsettled):
            break
        for j in unsettled:
            pull = total[j] + bread[j, j] * beta[j]
            new = (pull - min(max(pull, -bound[j]), bound[j])) / bread[j, j]
            total -= bread[:, j] * (new - beta[j])
            beta[j] = new
    return beta
