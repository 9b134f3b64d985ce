"""Two-stage least squares on Dask data: one pass for the first stage, and then the usual ψ."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.homoskedastic import Homoskedastic
from esteq.cov.scores import require_unchanged
from esteq.dask.first_pass import Part
from esteq.dask.models.results import PartitionedRegression
from esteq.equations import linear
from esteq.linalg.matrices import dense, gram, inverse_root, scale_rows
from esteq.models.iv import IVFit, f_test, weakness
from esteq.models.least_squares import conditioned
from esteq.models.sample import Sample
from esteq.results.fit import Fit
from esteq.results.test import Test


def _products(back: Array, part: Part) -> tuple[Array, Array] | None:
    """ZᵀWZ and ZᵀWX, with Z in well-conditioned columns."""
    if not len(part.counted):
        return None
    sample, counts = part.source, part.source.counts
    rows = slice(None) if counts is None else counts > 0
    Z, X, counts = (
        sample.designs["Z"].X[rows] @ back,
        sample.X[rows],
        None if counts is None else counts[rows],
    )
    return gram(Z, counts), dense(X.T @ scale_rows(Z, counts)).T


def _as_read(sample: Sample) -> tuple[Sample, tuple[Any, ...]]:
    sample.require_finite()
    return sample, ()


def _exact(slopes: Array, sample: Sample) -> Array:
    """The first stage, in which a regressor that is an instrument keeps its zeros."""
    whole, sizes = np.round(slopes), np.sqrt(gram(sample.designs["Z"].X).diagonal())
    return np.where(sizes @ abs(slopes - whole) <= 1e-11 * sizes @ abs(whole), whole, slopes)


def _second_stage(slopes: Array, sample: Sample) -> tuple[Sample, tuple[Any, ...]]:
    return sample, (sample.y, sample.X, sample.designs["Z"].X @ slopes)


def _first_stage(mix: Array, sample: Sample) -> tuple[Sample, tuple[Any, ...]]:
    return sample, (sample.X @ mix, sample.designs["Z"].X)


class PartitionedIV(PartitionedRegression):
    _endogenous: list[int]
    _excluded: list[int]
    _projected: Array  # X̂ᵀWX̂

    @cached_property
    def sigma2(self) -> float:
        squares = self._sum(lambda fit: fit._sample.total(fit.residuals**2))
        return squares / (self.nobs - len(self.params))

    @cached_property
    def first_stage(self) -> dict[str, Test]:
        """As in memory; each test is another regression on all the rows."""
        require_unchanged(self._root)
        df, tests, width = len(self._excluded) - len(self._endogenous) + 1, {}, len(self.params)
        for place in self._endogenous:
            mix, others = np.eye(width)[place], np.arange(width) != place
            if len(self._endogenous) > 1:
                mix[others] = -np.linalg.solve(
                    self._projected[others][:, others], self._projected[others, place]
                )
            dataset = self._whole.dataset(partial(_first_stage, mix))
            problem = self._whole.pose(
                linear.ols, dataset, np.zeros(self._sample.designs["Z"].X.shape[1]), None
            )
            fit, name = Fit(problem.solve(), problem.layout, self._covariance), self.names[place]
            tests[name] = f_test(f"First stage of {name}", fit, self._excluded, df)
        return tests

    def _details(self) -> list[tuple[str, str]]:
        return [*super()._details(), *weakness(self)]


def two_stages(sample: Sample, **roles: Any) -> PartitionedIV:
    """Every regressor is projected, so the estimates do not rest on the `roles` that the sample suggests."""
    whole, back = sample.whole, conditioned(sample, "Z").back
    assert whole is not None
    squares, products = whole.dataset(_as_read).map_reduce(partial(_products, back))
    half = inverse_root(squares)
    whitened = half.T @ products
    dataset = whole.dataset(partial(_second_stage, _exact(back @ half @ whitened, sample)))
    problem = whole.pose(linear.iv, dataset, np.zeros(sample.X.shape[1]), sample.names)
    model, title = Homoskedastic(), "Two-stage least squares"
    fit = PartitionedIV(
        IVFit(problem.solve(), problem.layout, sample, linear.iv, (), model, title=title, **roles)
    )
    fit._projected = whitened.T @ whitened
    return fit
