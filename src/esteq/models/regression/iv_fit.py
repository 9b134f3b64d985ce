"""The result of `iv`: its first stage, and the tests of its instruments."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.homoskedastic import Homoskedastic
from esteq.cov.model import ModelBased
from esteq.cov.options import one_of
from esteq.data.arrays import is_sparse
from esteq.errors import EsteqError, InputError
from esteq.influence.root import require_unchanged
from esteq.linalg.matrices import dense, gram
from esteq.linalg.rank import SVD, pivots, square_root
from esteq.models.columns import side_by_side
from esteq.models.inputs.sample import Sample
from esteq.models.prediction.result import Regression
from esteq.models.regression import reduced_form
from esteq.models.regression.absorbed import estimated, pose_linear, within
from esteq.results.fit import Fit
from esteq.results.hypotheses.confidence_sets import TESTS
from esteq.results.hypotheses.distributions import check_level
from esteq.results.hypotheses.nulls import Function
from esteq.results.hypotheses.test import Test
from esteq.solve.root import Root

WEAK = 10  # Staiger and Stock's rule of thumb for the first-stage F
_ROUNDED_RESIDUAL = 1e-9  # beside its regressor, a residual this small is the first stage's rounding


class FirstStage(NamedTuple):
    """The regression of X on Z."""

    endogenous: list[int]  # the columns of X that are not in Z
    excluded: list[int]  # the columns of Z that are not in X
    slopes: Array  # of the endogenous columns
    squares: Array | None  # X̂ᵀWX̂; None with absorbed effects, which must first be partialled out
    kappa: float | None = None  # LIML's, with which X̂ becomes (1 − κ)X + κX̂

    def for_liml(self, sample: Sample) -> FirstStage:
        return self._replace(kappa=reduced_form.liml_kappa(sample, self.endogenous, self.excluded))

    def classical(self, sample: Sample, root: Root) -> Covariance:
        """The covariance that "model" stands for."""
        if self.kappa is None:
            return Homoskedastic()
        description = "constant error variance, σ̂²(Xᵀ(I−κM)X)⁻¹ with σ̂² = RSS/(n−k)"
        return ModelBased(
            partial(reduced_form.error_variance, sample), description, root.nobs - estimated(root)
        )

    def arguments(self, sample: Sample) -> tuple[Sample, tuple[Any, ...]]:
        """y, X and X̂: X with each endogenous column replaced by its fitted values."""
        X, fitted = sample.X, sample.designs["Z"].X @ self.slopes
        if self.kappa is not None:
            fitted = self.kappa * fitted + (1 - self.kappa) * dense(X[:, self.endogenous])
        if is_sparse(X):
            order = np.arange(X.shape[1])
            order[self.endogenous] = X.shape[1] + np.arange(len(self.endogenous))
            projected = side_by_side(X, fitted)[:, order]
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

    @cached_property
    def r2(self) -> float:
        """1 − RSS/TSS, with TSS about the mean. It can be negative, since the estimates do not minimise RSS."""
        sample = self._counting
        sample.require_all_rows("The R² of iv")
        total = sample.total((sample.y - sample.total(sample.y) / sample.total_mass) ** 2)
        return 1 - sample.total(self.residuals**2) / total if total else np.nan

    @cached_property
    def first_stage(self) -> dict[str, Test]:
        """For each endogenous regressor, the F test of the excluded instruments.

        With several, it is Sanderson and Windmeijer's conditional F, which is small when the instruments
        move the regressors but cannot move them apart.
        """
        require_unchanged(self._root)
        squares, tests = self._first.squares, {}
        if squares is None and len(self._endogenous) > 1:
            self._sample.require_all_rows("The conditional F with absorbed effects")
            projected = self._first._replace(kappa=None).arguments(self._sample)[1][2]
            squares = gram(within(self._sample, dense(projected)), self._sample.counts)
        for place in self._endogenous:
            name, mix = self.names[place], np.eye(len(self.names))[place]
            if squares is not None and len(self._endogenous) > 1:
                others = mix == 0
                mix[others] = -square_root(squares[others][:, others]).inverse @ squares[others, place]
            form = reduced_form.ReducedForm.of(self, np.append(0, mix), self._covariance, withhold=True)
            tests[name] = _f_test(
                f"First stage of {name}", form, form.rows, len(form.rows) - len(self._endogenous) + 1
            )
        return tests

    @cached_property
    def effective_f(self) -> float:
        """Montiel Olea and Pflueger's (2013) first-stage F, for one instrumented regressor.

        Unlike the robust F, it measures the bias of 2SLS when errors are heteroskedastic or clustered. The two are
        equal for one instrument. Above 23.1, that bias is under 10% of its worst case, at the 5% level.
        """
        if len(self._endogenous) > 1:
            raise InputError("The effective F is defined for one instrumented regressor. Use .first_stage.")
        return reduced_form.effective_f(self)

    @property
    def kappa(self) -> float:
        """The κ of the k-class estimator: 1 for two-stage least squares."""
        return self._first.kappa or 1.0

    @checks_keywords
    def confidence_set(
        self,
        name: Any,
        level: float = 0.95,
        test: str = "score",
        *,
        draws: int = 9999,
        seed: Any = 0,
        weights: str = "rademacher",
    ) -> Array:
        """`Fit.confidence_set`. For an instrumented regressor by name, the score set is Anderson and Rubin's.

        That holds however weak the instruments are. It uses each surplus instrument, and is empty if they
        contradict one another. With `cov="model"` it inverts the classical F test.
        """
        places = None if callable(name) else Function.of(self, name).named
        if one_of(test, "test", TESTS) == "score" and places in [[place] for place in self._endogenous]:
            return reduced_form.anderson_rubin_set(self, self._places(name)[0], check_level(level))
        return super().confidence_set(name, level, test, draws=draws, seed=seed, weights=weights)

    def j_test(self) -> Test:
        """Hansen's test of the surplus instruments, under this fit's clusters or other dependence.

        It is the J of two-step GMM with this fit as the first step. With "model" it is `sargan`.
        """
        if self._covariance.model_based:
            return self.sargan()
        return Test("Hansen's J", *reduced_form.hansens_j(self))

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
        data, names = (y, side_by_side(X, errors)), [*self.names, *(f"residual {place}" for place in tested)]
        problem = pose_linear(self._sample, lambda sample: (sample, data), names)[0]
        fit = Fit(problem.solve(), problem.layout, reduced_form.auxiliary(self._covariance))
        return _f_test("Wu–Hausman test of exogeneity", fit, np.eye(len(names))[tested], len(tested))

    def sargan(self) -> Test:
        """Sargan's test of the surplus instruments. It assumes constant variance; `j_test` does not."""
        return Test("Sargan test of the surplus instruments", *reduced_form.sargan(self))

    def _strength(self, name: str) -> tuple[str, bool]:
        """A regressor's first-stage statistics in words, and whether they are weak."""
        statistics = {"F": self.first_stage[name].statistic}
        if len(self._endogenous) == 1 < len(self._excluded) and not self._covariance.model_based:
            statistics["effective F"] = self.effective_f
        first, *others = (f"{label} = {value:,.1f}" for label, value in statistics.items())
        return ", ".join([f"{first} for {name}", *others]), min(statistics.values()) < WEAK

    @cached_property
    def _diagnostics(self) -> list[tuple[str, str]]:
        try:
            strengths = {name: self._strength(name) for name in self.first_stage}
        except EsteqError:  # as with fewer clusters than instruments
            return [("First stage", "no F under this covariance; .first_stage says why")]
        weak = ", so the instruments are weak and these intervals unreliable"
        lines = [("First stage", words + weak if is_weak else words) for words, is_weak in strengths.values()]
        for name in strengths if any(is_weak for _, is_weak in strengths.values()) else ():
            with suppress(EsteqError):
                found = _in_words(self.confidence_set(name))
                lines.append(("Anderson–Rubin", f"95% set for {name}, valid with weak instruments: {found}"))
        return lines

    def _statistics(self) -> list[tuple[str, str]]:
        kappa = [] if self._first.kappa is None else [("Kappa", f"{self.kappa:.6g}")]
        return [*kappa, *self._diagnostics]


def _in_words(intervals: Array) -> str:
    pieces = (
        f"{'[' if np.isfinite(low) else '('}{low:.4g}, {high:.4g}{']' if np.isfinite(high) else ')'}"
        for low, high in intervals.tolist()
    )
    return " and ".join(pieces) or "empty, so the instruments contradict one another"


def _f_test(title: str, fit: Fit, restrictions: Array, df: int) -> Test:
    """The F test that some combinations of an auxiliary regression's coefficients are zero."""
    test = fit.wald(restrictions)
    if np.isinf(test.denominator):
        return Test(title, test.statistic / df, df, fit.nobs - estimated(fit._root))
    return Test(title, test.statistic * test.df / df, df, test.denominator)


def _independent(errors: Array, regressors: Array, counts: Array) -> Array:
    """The positions of a largest set of first-stage residuals that are linearly independent."""
    used = counts > 0
    errors, regressors = (M[used] * np.sqrt(counts[used])[:, None] for M in (errors, regressors))
    span = SVD(errors, None, np.linalg.norm(regressors, axis=0), tolerance=0, floor=_ROUNDED_RESIDUAL)
    return pivots(span.V.T) if span.rank else np.arange(0)
