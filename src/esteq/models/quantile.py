"""Quantile regression."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.model import ModelBased
from esteq.errors import InputError
from esteq.inputs.matrices import gram
from esteq.models.least_squares import Conditioned, conditioned
from esteq.models.linear_program import check_loss, minimise
from esteq.models.regression import Regression
from esteq.models.sample import Sample, model_entry, read
from esteq.solve import search
from esteq.solve.root import Root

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


def _psi(y: Any, X: Any, beta: Any, *, tau: float, tie: float) -> Any:
    return X * (tau - (y + tie < X @ beta))[:, None]


def _tie(sample: Sample, beta: Array) -> float:
    """A bound on the rounding in the rows that the plane passes through, lest that decide their side."""
    gaps = abs(sample.y - sample.X @ beta)
    gaps = gaps if sample.counts is None else np.where(sample.counts > 0, gaps, np.inf)
    nearest = np.argpartition(gaps, len(beta) - 1)[: len(beta)]
    return float(1e-13 * (abs(sample.X[nearest]) @ abs(beta)).max())


def _correct_quantile(root: Root, sample: Sample, tau: float) -> Array:
    left = root.system.left

    def meat(block: Any) -> Array:
        X, weights = sample.X[block.rows], block.freq
        if block.weights is not None:
            weights = block.weights**2 * (1 if weights is None else weights)
        return gram(X if left is None else X @ left.T, weights)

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
) -> QuantileFit:
    r"""Quantile regression: $\psi = x\,(\tau - [y < x^\top\beta])$.

    The estimates are the exact minimiser of the check loss; where there are many, one from the middle.
    The errors come from a smoothed bread, and allow the density to differ from row to row.

    Parameters
    ----------
    y, X
        A formula and a frame; or the outcome and a design matrix, which is used as given.
    tau : float
        The quantile, between 0 and 1.
    weights, freq, cluster, cov
        As in `fit`, and with a formula they may name columns. `cov="model"` takes the meat
        τ(1 − τ)XᵀX, which holds if the quantile is linear in X.

    Examples
    --------
    >>> quantile("y ~ 1", {"y": [1, 2, 4, 7, 11]}).params
    array([4.])
    """
    if not (isinstance(tau, Real) and 0 < tau < 1):
        raise InputError(f"tau must be one number between 0 and 1, such as 0.9; got {tau!r}.")
    sample = read(y, X, weights=weights, freq=freq, cluster=cluster, cov=cov, why_not_dask=_EXACT)
    refit = partial(_estimates, sample.y, conditioned(sample), tau)
    beta, data = refit(), (sample.y, sample.X)
    psi = partial(_psi, tau=tau, tie=_tie(sample, beta))
    problem = sample.pose(psi, data, beta, sample.names)
    root = problem.solve(lambda posed: search.accept(posed.system, posed.start, posed.names))
    model = ModelBased(
        partial(_correct_quantile, sample=sample, tau=tau), "the meat τ(1−τ)XᵀX of a linear quantile"
    )
    title = f"Quantile regression, tau = {tau:g}"
    return QuantileFit(
        replace(root, refit=refit), problem.layout, sample, psi, data, model, title=title, tau=tau
    )
