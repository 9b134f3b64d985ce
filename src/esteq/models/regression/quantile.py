"""Quantile regression."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Real
from typing import Any, Unpack

import numpy as np

from esteq._types import Array
from esteq.api.problem import Problem
from esteq.cov.model import ModelBased
from esteq.errors import InputError
from esteq.linalg.matrices import gram
from esteq.linalg.tolerances import TINY
from esteq.models.columns import take_each
from esteq.models.inputs.arguments import Shared, model_entry, read
from esteq.models.inputs.sample import Sample
from esteq.models.least_squares import Conditioned, conditioned
from esteq.models.prediction.result import Regression
from esteq.models.regression.linear_program import check_loss, minimise
from esteq.solve.jumps import Jump
from esteq.solve.loop import Search, SolverFailure
from esteq.solve.root import Root
from esteq.solve.secants import Secants
from esteq.solve.smoothing import Smoothing
from esteq.system.system import Block, System

_ON_PLANE = 1e-12  # relative; the rounding in a fitted value
_ZERO_RESIDUAL = 1e-10  # beside the mean residual, that of a row which the plane passes through
_LEAST_SHARE = 0.1  # of the residuals, from which a first density is taken
_EXACT = (
    "its exact solution is a linear program in all the rows. esteq.fit with equations.quantile finds one "
    "that is as good statistically"
)


class QuantileFit(Regression):
    """The result of `quantile`.

    Attributes
    ----------
    tau : float
    """

    def __init__(self, *arguments: Any, tau: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.tau = tau

    @cached_property
    def loss(self) -> float:
        """The weighted sum of the check loss, which the estimates minimise."""
        return self._sample.total(check_loss(self.residuals, self.tau))


def _estimates(y: Array, rows: Conditioned, tau: float, times: Array | None = None) -> Array:
    """The minimiser when each row of the sample counts so many `times` more."""
    counts = rows.counts if times is None else rows.take(times) * (1 if rows.counts is None else rows.counts)
    return rows.back @ minimise(rows.take(y), rows.X, tau, counts)


def _refit(y: Array, rows: Conditioned, tau: float, times: Array) -> Array:
    return rows.unique(_estimates(y, rows, tau, times))


def _psi(y: Any, X: Any, beta: Any, *, tau: float, tie: float) -> Any:
    """Rows within `tie` of the plane count with the smaller tail, so that τ and 1 − τ mirror one another."""
    below = y + tie < X @ beta if tau >= 0.5 else y - tie <= X @ beta
    return X * (tau - below)[:, None]


def _tie(sample: Sample, beta: Array) -> float:
    """A bound on the rounding in the rows that the plane passes through, lest that decide their side."""
    gaps = abs(sample.y - sample.X @ beta)
    gaps = gaps if sample.counts is None else np.where(sample.counts > 0, gaps, np.inf)
    nearest = np.argpartition(gaps, len(beta) - 1)[: len(beta)]
    return float(_ON_PLANE * (abs(sample.X[nearest]) @ abs(beta)).max())


@dataclass(frozen=True, eq=False)
class _ByKernel(Smoothing):
    """The average of all the secants in closed form: Brown and Wang's induced smoothing."""

    sample: Sample
    tau: float

    def _smoothed(self, centre: Array, steps: Array, turn: int, apart: Array) -> tuple[Array, Array]:
        from scipy.special import ndtr

        root, y, counts = self.root, self.sample.y, self.sample.counts
        beta, axes = root.params + root.basis @ centre, root.basis @ steps / np.sqrt(root.k + 1)

        def sums(block: Block) -> tuple[Array, Array]:
            X, count = self.sample.X[block.rows], 1 if counts is None else counts[block.rows]
            moves = X @ axes
            width = np.sqrt(np.einsum("ij,ij->i", moves, moves)) + TINY
            z = (X @ beta - y[block.rows]) / width
            density = count * np.exp(-0.5 * z * z) / (np.sqrt(2 * np.pi) * width)
            return _outer(root.system, X, density), X.T @ (count * (self.tau - ndtr(z)))

        bread, total = root.reduce(sums)
        return bread, total if root.system.left is None else root.system.left @ total


def _outer(system: System, X: Any, weights: Array | None) -> Array:
    """XᵀWX in the system's coordinates. Secants projects equations and directions alike."""
    return gram(X if system.left is None else X @ system.left.T, weights)


def _root(problem: Problem, sample: Sample, tau: float) -> Root:
    """The root at the linear program's solution, with a bread that starts from one density for all rows."""
    beta, (y, X, counts) = problem.start, take_each(sample.counted, sample.y, sample.X, sample.counts)
    with np.errstate(all="ignore"), suppress(SolverFailure, np.linalg.LinAlgError):
        secants = Secants(problem.system, beta, Search(problem.names))
        secants.count_rows()
        secants.adopt(_outer(secants.system, X, counts) * _density(y - X @ beta, counts, tau))
        tied = sample.freq is not None or len(np.unique(y)) < len(y)
        jumps = [Jump(np.ones(problem.system.k, bool), beta, beta), *(secants.jumps() if tied else ())]
        return secants.root(jumps, partial(_ByKernel, sample=sample, tau=tau))
    return problem.accept()  # which names the fault


def _density(residuals: Array, counts: Array | None, tau: float) -> float:
    """A rough density at zero, from the residuals that are nearest to it."""
    share, gaps = max(min(tau, 1 - tau), _LEAST_SHARE), abs(residuals)
    away = gaps > _ZERO_RESIDUAL * gaps.mean()
    if not away.any():
        return 1.0
    weights = None if counts is None else counts[away]
    return share / (2 * np.quantile(gaps[away], share, method="inverted_cdf", weights=weights))


def _correct_quantile(root: Root, sample: Sample, tau: float) -> Array:
    def meat(block: Block) -> Array:
        X, weights = sample.X[block.rows], block.freq
        if block.weights is not None:
            weights = block.weights**2 * (1 if weights is None else weights)
        return _outer(root.system, X, weights)

    return root.sandwich(tau * (1 - tau) * root.reduce(meat))


@model_entry
def quantile(
    y: Any,
    X: Any,
    *,
    tau: float = 0.5,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: Any = None,
    **shared: Unpack[Shared],
) -> QuantileFit:
    r"""Quantile regression: $\psi = x\,(\tau - [y < x^\top\beta])$.

    The estimates are the exact minimiser of the check loss; where there are many, one from the middle.
    The errors come from a smoothed bread, and allow the density to differ from row to row. Those that
    rest on too few rows, such as a category of one, are withheld.

    Parameters
    ----------
    y, X
        A formula and a frame; or the outcome and a design matrix, which is used as given.
    tau : float
        The quantile, between 0 and 1.
    weights, freq, cluster, cov, subset, nuisance, withhold
        As in `fit`, and with a formula they may name columns. `cov="model"` takes the meat
        τ(1 − τ)XᵀX, which holds if the quantile is linear in X.

    Examples
    --------
    >>> quantile("y ~ 1", {"y": [1, 2, 4, 7, 11]}).params
    array([4.])
    """
    if not (isinstance(tau, Real) and 0 < tau < 1):
        raise InputError(f"tau must be one number between 0 and 1, such as 0.9; got {tau!r}.")
    sample = read(y, X, weights=weights, freq=freq, cluster=cluster, cov=cov, why_not_dask=_EXACT, **shared)
    rows = conditioned(sample)
    beta, data = _estimates(sample.y, rows, tau), (sample.y, sample.X)
    psi = partial(_psi, tau=tau, tie=_tie(sample, beta))
    problem = sample.pose(psi, data, beta, sample.names)
    if rows.undetermined:  # the redundant coefficients stay at zero
        free = np.eye(len(beta))[rows.back.any(axis=1)]
        problem = replace(problem, system=problem.system.restricted(free, free.T))
    root = problem.solve(partial(_root, sample=sample, tau=tau))
    model = ModelBased(
        partial(_correct_quantile, sample=sample, tau=tau), "the meat τ(1−τ)XᵀX of a linear quantile"
    )
    title = f"Quantile regression, tau = {tau:g}"
    root = replace(root, refit=partial(_refit, sample.y, rows, tau), undetermined=rows.undetermined)
    return QuantileFit(root, problem.layout, sample, psi, data, model, title=title, tau=tau)
