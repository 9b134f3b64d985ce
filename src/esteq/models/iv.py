"""Two-stage least squares."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.homoskedastic import Homoskedastic
from esteq.cov.scores import require_unchanged
from esteq.data.arrays import is_sparse
from esteq.errors import EsteqError, IdentificationError, InputError, listing
from esteq.linalg.matrices import dense
from esteq.models.arguments import model_entry, read
from esteq.models.least_squares import conditioned, regress
from esteq.models.regression import Regression
from esteq.models.sample import Sample
from esteq.results.fit import Fit
from esteq.results.test import Test

_BRACKETS = re.compile(
    r"(?P<y>[^~]+)~(?P<before>[^~]*)\[(?P<endogenous>[^~\[]+)~(?P<excluded>[^\]]+)\](?P<after>.*)"
)
WEAK = 10  # Staiger and Stock's rule of thumb for the first-stage F
_ROUNDED_RESIDUAL = 1e-9  # beside its regressor, a residual this small is the first stage's rounding


class IVFit(Regression):
    """The result of `iv`. Its tests use the fit's covariance; with "model" they are the classical ones."""

    def __init__(self, *arguments: Any, endogenous: list[int], excluded: list[int], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._endogenous, self._excluded = endogenous, excluded

    @cached_property
    def sigma2(self) -> float:
        """The error variance: the weighted sum of squared residuals over n − p."""
        return self._sample.total(self.residuals**2) / (self.nobs - len(self.params))

    def _f_test(self, title: str, y: Array, X: Any, tested: list[int], df: int) -> Test:
        """The F test that some coefficients are zero in an auxiliary regression."""
        from esteq.equations.linear import ols

        problem = self._sample.pose(ols, (y, X), np.zeros(X.shape[1]))
        return f_test(title, Fit(problem.solve(), problem.layout, self._covariance), tested, df)

    @cached_property
    def first_stage(self) -> dict[str, Test]:
        """For each endogenous regressor, the F test of the excluded instruments.

        With several, it is Sanderson and Windmeijer's conditional F, which is small when the instruments
        move the regressors but cannot move them apart.
        """
        require_unchanged(self._root)
        (_, X, projected), Z, counts = self._data, self._sample.designs["Z"].X, self._sample.counts
        rows = slice(None) if counts is None else counts > 0
        df, tests = len(self._excluded) - len(self._endogenous) + 1, {}
        for place in self._endogenous:
            x = dense(X[:, [place]])[:, 0]
            if len(self._endogenous) > 1:
                others = np.delete(np.arange(X.shape[1]), place)
                slopes = regress(
                    x[rows], projected[rows][:, others], None if counts is None else counts[rows]
                )
                x = x - X[:, others] @ slopes
            tests[self.names[place]] = self._f_test(
                f"First stage of {self.names[place]}", x, Z, self._excluded, df
            )
        return tests

    def wu_hausman(self) -> Test:
        """The F test that the instrumented regressors are exogenous, so that `ols` would do.

        It has a degree of freedom for each first-stage residual that is no combination of the others.
        """
        y, X, projected = self._data
        regressors = dense(X[:, self._endogenous])
        errors = regressors - dense(projected[:, self._endogenous])
        errors = errors[:, _independent(errors, regressors, self._sample.mass)]
        if not errors.shape[1]:
            raise InputError("The instruments predict the regressors exactly, so there is nothing to test.")
        tested = list(range(X.shape[1], X.shape[1] + errors.shape[1]))
        return self._f_test("Wu–Hausman test of exogeneity", y, _side_by_side(X, errors), tested, len(tested))

    def sargan(self) -> Test:
        """Sargan's test of the surplus instruments. It assumes constant variance; `gmm` has a robust one."""
        df = len(self._excluded) - len(self._endogenous)
        if not df:
            raise InputError("The model has no more instruments than it needs, so there is nothing to test.")
        rows = conditioned(self._sample, "Z")
        residuals = rows.take(self.residuals)
        explained = rows.X @ regress(residuals, rows.X, rows.counts)
        share = np.average(explained**2, weights=rows.counts) / np.average(residuals**2, weights=rows.counts)
        return Test("Sargan test of the surplus instruments", float(self.nobs * share), df)

    def _statistics(self) -> list[tuple[str, str]]:
        return weakness(self)


def f_test(title: str, fit: Fit, tested: list[int], df: int) -> Test:
    test = fit[tested].wald()
    mean_square = test.statistic / (test.df if np.isinf(test.denominator) else 1) * test.df / df
    denominator = fit.nobs - len(fit.params) if np.isinf(test.denominator) else test.denominator
    return Test(title, mean_square, df, denominator)


def weakness(fit: Any) -> list[tuple[str, str]]:
    """The first-stage F statistics, for the display."""
    with suppress(EsteqError):  # as with fewer clusters than instruments
        weak = ", so the instruments are weak and these intervals unreliable"
        return [
            ("First stage", f"F = {test.statistic:,.1f} for {name}" + weak * (test.statistic < WEAK))
            for name, test in fit.first_stage.items()
        ]
    return [("First stage", "no F under this covariance; .first_stage says why")]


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


def _with_bar(formula: str) -> str:
    """`y ~ x + [d ~ z]` as `y ~ x + d | x + z`."""
    if not (parts := _BRACKETS.fullmatch(formula)):
        return formula
    y, before, endogenous, excluded, after = parts.groups()
    return f"{y}~{before}{endogenous.strip()}{after} |{before}{excluded.strip()}{after}"


def _roles(sample: Sample) -> tuple[list[int], list[int]]:
    """The columns of X that are not in Z, and the columns of Z that are not in X."""
    X, Z, counts = sample.X, sample.designs["Z"].X, sample.counts
    X, Z = (X, Z) if counts is None or counts.all() else (X[counts > 0], Z[counts > 0])
    probe = np.random.default_rng(0).random(X.shape[0])  # equal columns have equal weighted sums
    sums = X.T @ probe, Z.T @ probe
    alike = np.argwhere(abs(sums[0][:, None] - sums[1]) <= 1e-9 * abs(sums[1]))
    same = [
        (i, j) for i, j in alike if is_sparse(X) or is_sparse(Z) or np.allclose(X[:, i], Z[:, j], 1e-14, 0)
    ]
    shared = [{pair[side] for pair in same} for side in (0, 1)]
    endogenous, excluded = (
        [i for i in range(M.shape[1]) if i not in s] for M, s in zip((X, Z), shared, strict=True)
    )
    names = listing(sample.names[place] for place in endogenous)
    if len(excluded) < len(endogenous):
        raise IdentificationError(
            f"{names} need at least {len(endogenous)} excluded instruments, and there are {len(excluded)}. "
            "The instruments must also list every exogenous regressor, as in 'y ~ x + d | x + z'."
        )
    if not endogenous:
        raise InputError("Every regressor is among the instruments, so none is instrumented. Use esteq.ols.")
    return endogenous, excluded


def _projection(sample: Sample, endogenous: list[int]) -> Any:
    """X, with each endogenous column replaced by its fitted values from the instruments."""
    X, rows = sample.X, conditioned(sample, "Z")
    columns = dense(X[:, endogenous])
    fitted = sample.designs["Z"].X @ (rows.back @ regress(rows.take(columns), rows.X, rows.counts))
    if is_sparse(X):
        order = np.arange(X.shape[1])
        order[endogenous] = X.shape[1] + np.arange(len(endogenous))
        return _side_by_side(X, fitted)[:, order]
    projected = X.copy(order="K")
    projected[:, endogenous] = fitted
    return projected


def _both_stages(sample: Sample, endogenous: list[int], times: Array) -> Array:
    """The estimates when each row counts so many `times` more."""
    sample = replace(sample, weights=times if sample.weights is None else times * sample.weights)
    projected = replace(sample.designs["X"], X=_projection(sample, endogenous))
    rows = conditioned(replace(sample, designs={"X": projected}))
    return rows.back @ regress(rows.take(sample.y), rows.X, rows.counts)


@model_entry
def iv(
    y: Any,
    X: Any,
    Z: Any = None,
    *,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: Any = None,
) -> IVFit:
    r"""Two-stage least squares: $\psi = \hat x\,(y - x^\top\beta)$, with X̂ the projection of X on Z.

    Parameters
    ----------
    y, X, Z
        A formula and a frame, as in `"y ~ x + d | x + z"` or `"y ~ x + [d ~ z]"`, where z is an instrument
        for d; or the outcome, the regressors and the instruments, exogenous regressors included.
    weights, freq, cluster, cov
        As in `fit`, and with a formula they may name columns. `cov="model"` is σ̂²(X̂ᵀX̂)⁻¹.

    Examples
    --------
    >>> data = {"y": [1, 2, 4, 7, 3, 9], "d": [0, 1, 1, 3, 2, 4], "z": [0, 0, 0, 1, 1, 1]}
    >>> iv("y ~ d | z", data).params.round(4)
    array([1.1905, 1.7143])
    """
    from esteq.equations import linear

    y = _with_bar(y) if isinstance(y, str) else y
    sample = read(y, X, weights=weights, freq=freq, cluster=cluster, cov=cov, designs={"Z": Z})
    if "Z" not in sample.designs:
        raise InputError("iv needs instruments: write 'y ~ x + d | x + z', or pass the matrix Z after X.")
    sample.require_finite()
    endogenous, excluded = _roles(sample)
    if sample.whole is not None:
        from esteq.dask.models.iv import two_stages

        return two_stages(sample, endogenous=endogenous, excluded=excluded)  # type: ignore[return-value]
    data = sample.y, sample.X, _projection(sample, endogenous)
    problem = sample.pose(linear.iv, data, np.zeros(sample.X.shape[1]), sample.names)
    root = replace(problem.solve(), refit=partial(_both_stages, sample, endogenous))
    return IVFit(
        root, problem.layout, sample, linear.iv, data, Homoskedastic(),
        title="Two-stage least squares", endogenous=endogenous, excluded=excluded,
    )  # fmt: skip
