"""The result of `iv`: its first stage, and the tests of its instruments."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from esteq._revival import recalling
from esteq._types import Array
from esteq.data.arrays import is_sparse
from esteq.errors import EsteqError, InputError
from esteq.influence.root import require_unchanged
from esteq.linalg.matrices import dense, gram
from esteq.models.absorbed import estimated, pose_linear, within
from esteq.models.least_squares import conditioned, regress, regression_on
from esteq.models.regression import Regression
from esteq.models.sample import Arguments, Sample
from esteq.results.fit import Fit
from esteq.results.test import Test

WEAK = 10  # Staiger and Stock's rule of thumb for the first-stage F
_ROUNDED_RESIDUAL = 1e-9  # beside its regressor, a residual this small is the first stage's rounding


class FirstStage(NamedTuple):
    """The regression of X on Z."""

    endogenous: list[int]  # the columns of X that are not in Z
    excluded: list[int]  # the columns of Z that are not in X
    slopes: Array  # of the endogenous columns
    squares: Array | None  # X̂ᵀWX̂; None with absorbed effects, which must first be partialled out

    def arguments(self, sample: Sample) -> tuple[Sample, tuple[Any, ...]]:
        """y, X and X̂: X with each endogenous column replaced by its fitted values."""
        X, fitted = sample.X, sample.designs["Z"].X @ self.slopes
        if is_sparse(X):
            order = np.arange(X.shape[1])
            order[self.endogenous] = X.shape[1] + np.arange(len(self.endogenous))
            projected = _side_by_side(X, fitted)[:, order]
        else:
            projected = X.copy(order="K")
            projected[:, self.endogenous] = fitted
        return sample, (sample.y, X, projected)


class IVFit(Regression):
    """The result of `iv`. Its tests use the fit's covariance; with "model" they are the classical ones."""

    def __init__(self, *arguments: Any, first: FirstStage, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._first, self._endogenous, self._excluded = first, first.endogenous, first.excluded

    @cached_property
    def sigma2(self) -> float:
        """The error variance: the weighted sum of squared residuals over n − p."""
        squares = self._sample.sum_of(self, lambda fit: fit._sample.total(fit.residuals**2))
        return squares / (self.nobs - estimated(self._root))

    def _f_test(
        self, title: str, arguments: Arguments, names: Sequence[str], tested: list[int], df: int
    ) -> Test:
        """The F test that some coefficients are zero in an auxiliary regression."""
        problem = pose_linear(self._sample, arguments, names)[0]
        fit = Fit(problem.solve(), problem.layout, self._covariance)
        test = fit[tested].wald()
        if np.isinf(test.denominator):
            return Test(title, test.statistic / df, df, fit.nobs - estimated(fit._root))
        return Test(title, test.statistic * test.df / df, df, test.denominator)

    @cached_property
    def first_stage(self) -> dict[str, Test]:
        """For each endogenous regressor, the F test of the excluded instruments.

        With several, it is Sanderson and Windmeijer's conditional F, which is small when the instruments
        move the regressors but cannot move them apart.
        """
        require_unchanged(self._root)
        squares, names = self._first.squares, self._sample.designs["Z"].names
        if squares is None and len(self._endogenous) > 1:
            self._sample.require_all_rows("The conditional F with absorbed effects")
            squares = gram(within(self._sample, dense(self._data[2])), self._sample.counts)
        df, tests = len(self._excluded) - len(self._endogenous) + 1, {}
        for place in self._endogenous:
            name, mix = self.names[place], np.eye(len(self.names))[place]
            if squares is not None and len(self._endogenous) > 1:
                others = mix == 0
                mix[others] = -_solve_normal(squares[others][:, others], squares[others, place])
            arguments = partial(mix_on_instruments, mix)
            tests[name] = self._f_test(f"First stage of {name}", arguments, names, self._excluded, df)
        return tests

    def wu_hausman(self) -> Test:
        """The F test that the instrumented regressors are exogenous, so that `ols` would do.

        It has a degree of freedom for each first-stage residual that is no combination of the others.
        """
        self._sample.require_all_rows("The Wu–Hausman test")
        y, X, projected = self._data[:3]
        regressors = dense(X[:, self._endogenous])
        errors = within(self._sample, regressors - dense(projected[:, self._endogenous]))
        errors = errors[:, _independent(errors, regressors, self._sample.mass)]
        if not errors.shape[1]:
            raise InputError("The instruments predict the regressors exactly, so there is nothing to test.")
        tested = list(range(X.shape[1], X.shape[1] + errors.shape[1]))
        data, names = (y, _side_by_side(X, errors)), [*self.names, *(f"residual {place}" for place in tested)]
        title = "Wu–Hausman test of exogeneity"
        return self._f_test(title, lambda sample: (sample, data), names, tested, len(tested))

    def sargan(self) -> Test:
        """Sargan's test of the surplus instruments. It assumes constant variance; `gmm` has a robust one."""
        df = len(self._excluded) - len(self._endogenous)
        if not df:
            raise InputError("The model has no more instruments than it needs, so there is nothing to test.")
        self._sample.require_all_rows("Sargan's test")
        sample, residuals = self._sample, self.residuals
        if sample.absorbed:
            slopes = on_instruments(
                sample, lambda part: (regression_on(part, "Z"), (residuals, part.designs["Z"].X))
            )
            share = sample.total(within(sample, sample.designs["Z"].X @ slopes) ** 2) / sample.total(
                residuals**2
            )
        else:
            rows = conditioned(sample, "Z")
            explained = rows.X @ regress(residuals := rows.take(residuals), rows.X, rows.counts)
            share = np.average(explained**2, weights=rows.counts) / np.average(
                residuals**2, weights=rows.counts
            )
        return Test("Sargan test of the surplus instruments", float(self.nobs * share), df)

    def _statistics(self) -> list[tuple[str, str]]:
        with suppress(EsteqError):  # as with fewer clusters than instruments
            lines = []
            for name, test in self.first_stage.items():
                weak = ", so the instruments are weak and these intervals unreliable"
                lines.append(f"F = {test.statistic:,.1f} for {name}{weak if test.statistic < WEAK else ''}")
            return [("First stage", line) for line in lines]
        return [("First stage", "no F under this covariance; .first_stage says why")]


def on_instruments(sample: Sample, arguments: Arguments) -> Array:
    """The coefficients of a regression on Z and any effects; any one solution, if nuisances are redundant."""
    problem = pose_linear(sample, arguments, sample.designs["Z"].names)[0]
    with recalling((), problem.start):  # any stored estimates of these names are the model's, and not these
        return problem.solve().params


def mix_on_instruments(mix: Array, sample: Sample) -> tuple[Sample, tuple[Any, ...]]:
    return regression_on(sample, "Z"), (sample.X @ mix, sample.designs["Z"].X)


def _solve_normal(squares: Array, products: Array) -> Array:
    """Any one solution of normal equations, which redundant columns leave singular."""
    size = np.sqrt(squares.diagonal())
    size[size == 0] = 1
    return np.linalg.lstsq(squares / np.outer(size, size), products / size)[0] / size


def _independent(errors: Array, regressors: Array, counts: Array) -> Array:
    """The positions of a largest set of first-stage residuals that are linearly independent."""
    from scipy.linalg import qr

    used = counts > 0
    errors, regressors = (M[used] * np.sqrt(counts[used])[:, None] for M in (errors, regressors))
    upper, order = qr(errors / np.linalg.norm(regressors, axis=0), mode="r", pivoting=True)
    return np.sort(order[abs(upper.diagonal()) > _ROUNDED_RESIDUAL])


def _side_by_side(left: Any, right: Any) -> Any:
    if not is_sparse(left):
        return np.hstack([left, right])
    from scipy.sparse import csr_array, hstack

    return hstack([left, csr_array(right)], format="csr")
