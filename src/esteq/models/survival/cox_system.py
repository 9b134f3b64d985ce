"""Cox's estimating equations whose rows are score residuals."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.psi import Psi
from esteq.compiler.plain.returns import Arrangement
from esteq.data.groups import sum_by
from esteq.errors import CovarianceError, InputError
from esteq.linalg.tolerances import EPS
from esteq.models.columns import positive, take_each
from esteq.models.least_squares import orthonormal
from esteq.models.survival.risk_sets import PartialLikelihood, RiskSets
from esteq.system.own_weights import OwnWeights
from esteq.system.route import Equations, Factors, Partial, Selection, Want

CONSTANT = 500 * EPS  # what is left of a constant column, once a rounded mean has been taken off

_RISK_SET_WEIGHTS = OwnWeights(
    in_fit="The rows of a Cox model's psi are weighted otherwise here than in its risk sets, so the estimates "
    "would be wrong. For known weights, fit model = esteq.cox(..., weights=w), and give a stack of its psi "
    "weights=model.weights and freq=model.freq. For weights that are computed inside psi, do not multiply the "
    "rows: call model.psi(time, event, X, beta, weights=w).",
    in_refit="psi calls a Cox model's psi, whose risk sets would keep every row. Use 'HC0' or cluster=, or "
    "resample the Cox fit itself, as in esteq.cox(..., cov=Jackknife()).",
)


@dataclass(frozen=True, eq=False)
class Cohort:
    """Survival data, with all that decides the risk sets."""

    time: Array
    event: Array
    X: Array
    entry: Array | None
    strata: Array | None
    offset: Array | float
    weights: Array
    freq: Array
    efron: bool
    names: tuple[str, ...]

    @cached_property
    def kept(self) -> Array | None:
        return positive(self.weights * self.freq)

    @cached_property
    def stratum(self) -> Array:
        """`strata`, with zeros in place of None."""
        return np.zeros(len(self.time), np.intp) if self.strata is None else self.strata

    @cached_property
    def sets(self) -> RiskSets:
        columns = take_each(
            self.kept, self.time, self.event, self.entry, self.strata, self.weights, self.freq
        )
        if not columns[1].any():
            raise InputError("There are no events: every time is censored. Check that 1 marks an event.")
        return RiskSets(*columns, efron=self.efron)  # type: ignore[misc]

    @cached_property
    def basis(self) -> tuple[Array, Array, Array]:
        """`orthonormal` for the design, centred in each group of rows that are ever compared with one another.

        That changes no risk ratio, and leaves zero of whatever the baseline hazards make redundant.
        """
        (X,), groups = take_each(self.kept, self.X), self.sets.components()
        if not groups.all():
            X = np.where(groups[:, None] > 0, X, 0.0)
        sizes = np.maximum(np.bincount(groups), 1)
        centred = X - (sum_by(groups, X, len(sizes)) / sizes[:, None]).take(groups, axis=0)
        squares, before = (np.einsum("ij,ij->j", matrix, matrix) for matrix in (centred, X))
        centred[:, squares <= CONSTANT**2 * before] = 0
        return orthonormal(centred)

    def baselines(self, informative: Array) -> Array:
        """Columns that stand for the baselines' dummies, which may be too many to hold.

        They span a constant and all that `basis` took off, so that with it they span a row's or a cluster's dummy
        wherever the design does. They have full rank on the `informative` rows.
        """
        groups = self.sets.components()
        if groups.min() == groups.max():
            return np.ones((len(groups), 1))
        (X,), sizes = take_each(self.kept, self.X), np.bincount(groups)
        used = np.bincount(groups, informative) > 0
        means = sum_by(groups, X, len(sizes))[used] / sizes[used, None]
        spanning = np.linalg.qr(np.column_stack([np.ones(len(means)), means]))[0]
        columns = np.zeros((len(sizes), spanning.shape[1]))
        columns[used] = spanning
        return columns[groups]

    def at(self, beta: Array) -> PartialLikelihood:
        """The partial likelihood, with derivatives in Rβ."""
        (Z, upper, _), (offset,) = self.basis, take_each(self.kept, self.offset)
        return PartialLikelihood(self.sets, Z, Z @ (upper @ beta) + offset)

    def spread(self, values: Array) -> Array:
        """Values of the rows that count, with zeros for the others."""
        if self.kept is None:
            return values
        rows = np.zeros((len(self.time), *values.shape[1:]))
        rows[self.kept] = values
        return rows

    def psi(self, time: Array, event: Array, X: Array, beta: Array, *, weights: Any = None) -> Array:
        """Each row's score residual, with this cohort's entry times, strata and weights in the risk sets.

        `weights`, which may depend on the parameters of a stack, multiply the rows both here and in the
        risk sets, on top of the cohort's own.
        """
        time, event, X, beta = (np.asarray(values, float) for values in (time, event, X, beta))
        if len(time) != len(self.time):
            raise InputError(f"A Cox model's psi needs all of its {len(self.time)} rows, in their order.")
        further = np.ones(len(time)) if weights is None else np.asarray(weights, float)
        if further.shape != time.shape or (further < 0).any():
            raise InputError(
                f"weights must be {len(time)} numbers of zero or more, one for each row of the fit."
            )
        cohort = replace(self, time=time, event=event, X=X, weights=self.weights * further)
        rows = cohort.spread(cohort.at(beta).residuals @ cohort.basis[1]) * further[:, None]
        return _RISK_SET_WEIGHTS.declare(rows, self.weights * self.freq)


class CoxPoint:
    """The equations at one value of the coefficients. Their weights are the cohort's."""

    def __init__(self, cohort: Cohort, beta: Array) -> None:
        self._cohort, self.beta, self.likelihood = cohort, beta.copy(), cohort.at(beta)
        self.objective = self.likelihood.loglik

    @cached_property
    def _scores(self) -> Array:
        return self._cohort.spread(self.likelihood.residuals @ self._cohort.basis[1])

    def scores(self, rows: Selection) -> Array:
        return self._scores[rows]

    def sums(self, rows: Selection, weights: Array | None, want: Want) -> Partial:
        upper, likelihood = self._cohort.basis[1], self.likelihood
        total, scores = likelihood.score @ upper, self.scores(rows) if want.scores else None
        if not want.jacobian:
            return Partial(total, None, scores)
        along = upper if want.directions is None else upper @ want.directions
        rounding = EPS * abs(upper.T) @ abs(likelihood.information) @ abs(along)
        return Partial(total, -upper.T @ (likelihood.information @ along), scores, rounding)

    def factors(self, rows: Selection) -> Factors:
        raise CovarianceError(
            "The rows of a Cox model share their risk sets, so none has a Jacobian or a leverage of its own. "
            "Use 'HC0', 'HC1', 'model', clusters of kind CR0, CR1 or CR1S, a jackknife or a bootstrap."
        )


class CoxEquations(Equations):
    """Exact derivatives in closed form. All rows are one block."""

    name = "general"
    reason = "Rows share their risk sets; the scores are score residuals."
    linear = False
    may_jump = False
    may_mix = False  # a score residual is its row's whole influence
    has_factors = False

    def __init__(self, cohort: Cohort, psi: Psi) -> None:
        n, p = cohort.X.shape
        self.cohort, self.psi, self.arrangement = cohort, psi, Arrangement(n, ((n, p),), (0,), ("",))
        self._recent: list[CoxPoint] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return CoxEquations, (self.cohort, self.psi)

    @property
    def block_rows(self) -> int:
        return self.arrangement.n

    def at(self, beta: Array) -> CoxPoint:
        """Two points are kept: the root, for the covariance, and the one beside it that verifies it."""
        for point in self._recent:
            if (point.beta == beta).all():
                return point
        self._recent = [point := CoxPoint(self.cohort, beta), *self._recent[:1]]
        return point

    def design(self, beta: Array, directions: Array) -> Array:
        """A least-squares design with about the leverages of the rows that count. Further columns are the baselines."""
        Z, upper, _ = self.cohort.basis
        size = np.sqrt(self.at(beta).likelihood.curvatures())[:, None]
        return np.hstack([Z @ (upper @ directions), self.cohort.baselines(size[:, 0] > 0)]) * size

    def reweighted(self, weights: Array) -> CoxEquations:
        return CoxEquations(replace(self.cohort, weights=self.cohort.weights * weights), self.psi)

    def subsample(self, rows: Array) -> None:
        return None

    def labels(self) -> dict[int, str]:
        return dict(enumerate(self.cohort.names))

    def hidden_nan(self, beta: Array, rows: Array | None) -> None:
        return None
