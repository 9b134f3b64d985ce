"""Cox's estimating equations as a system whose rows are score residuals."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.psi import Psi
from esteq.compiler.returns import Arrangement
from esteq.data.groups import sum_by
from esteq.errors import ConvergenceError, CovarianceError, IdentificationError, InputError
from esteq.models.ascent import ascend
from esteq.models.direct import involved, orthonormal, positive, take
from esteq.models.risk_sets import PartialLikelihood, RiskSets
from esteq.system.own_weights import OwnWeights
from esteq.system.route import Factors, Partial, Selection, Want
from esteq.system.system import System

_REDUNDANT = (
    "is constant, within strata if there are any, or a combination of the columns before it. Leave it out: "
    "the baseline hazard takes the place of an intercept and of the strata's own effects."
)
_RISK_SET_WEIGHTS = OwnWeights(
    in_fit="The rows of a Cox model's psi are weighted otherwise here than in its risk sets, so the estimates "
    "would be wrong. For known weights, fit model = esteq.cox(..., weights=w), and give a stack of its psi "
    "weights=model.weights and freq=model.freq. For weights that are computed inside psi, do not multiply the "
    "rows: call model.psi(time, event, X, beta, weights=w).",
    in_refit="psi calls a Cox model's psi, whose risk sets would keep every row while the rest is resampled. "
    "Use 'HC0' or cluster=, or resample the Cox fit itself, as in esteq.cox(..., cov=Jackknife()).",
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
    def sets(self) -> RiskSets:
        columns = take(self.kept, self.time, self.event, self.entry, self.strata, self.weights, self.freq)
        if not columns[1].any():
            raise InputError("There are no events: every time is censored. Check that 1 marks an event.")
        return RiskSets(*columns, efron=self.efron)  # type: ignore[misc]

    @cached_property
    def basis(self) -> tuple[Array, Array]:
        """`orthonormal` for the design, centred in each stratum, which changes no risk ratio."""
        X, strata = take(self.kept, self.X, self.strata)
        if strata is None:
            centred = X - X.mean(axis=0)
        else:
            sizes = np.maximum(np.bincount(strata), 1)
            centred = X - (sum_by(strata, X, len(sizes)) / sizes[:, None])[strata]
        squares, before = (np.einsum("ij,ij->j", matrix, matrix) for matrix in (centred, X))
        centred[:, squares <= 1e-26 * before] = 0
        return orthonormal(centred, self.names, _REDUNDANT)

    def _at(self, gamma: Array) -> PartialLikelihood:
        (offset,) = take(self.kept, self.offset)
        point = PartialLikelihood(self.sets, self.basis[0], self.basis[0] @ gamma + offset)
        point.beta = gamma
        return point

    def at(self, beta: Array) -> PartialLikelihood:
        """The partial likelihood, with derivatives in Rβ."""
        return self._at(self.basis[1] @ beta)

    def spread(self, values: Array) -> Array:
        """Values of the rows that count, with zeros for the others."""
        if self.kept is None:
            return values
        rows = np.zeros((len(self.time), *values.shape[1:]))
        rows[self.kept] = values
        return rows

    def maximise(self) -> tuple[Array, PartialLikelihood, int]:
        """The estimates, the likelihood there and the number of steps, by Newton's method with halving."""
        upper, slack = self.basis[1], 1e-11 * self.sets.failures.sum()
        with np.errstate(all="ignore"):
            way = ascend(self._at, self._step, np.zeros(len(upper)), least=lambda *_: -slack)
            for iteration, (point, step) in enumerate(way):
                if abs(step).max() <= 1e-10 * (1 + abs(point.beta).max()):
                    return np.linalg.solve(upper, point.beta), point, iteration
        raise self._diverging(step)

    def _step(self, point: PartialLikelihood) -> Array:
        self._require_curved(point)
        step = np.linalg.solve(point.information, point.score)
        return step * min(1, (3 + abs(point.beta).max()) / abs(step).max())

    def _require_curved(self, point: PartialLikelihood) -> None:
        """Refuse a direction in which the variance within risk sets is lost in rounding."""
        if not np.isfinite(point.information).all():
            if point.beta.any():
                raise self._diverging(point.beta)
            raise InputError("The offset spans too many orders of magnitude. It must be on the log scale.")
        values, vectors = np.linalg.eigh(point.information)
        if values[0] > 1e-12 * max(np.trace(point.second_moment), 1e-9 * self.sets.failures.sum()):
            return
        if point.beta.any():
            raise self._diverging(vectors[:, 0])
        raise IdentificationError(
            f"The effect of {involved(vectors[:, 0], self.basis[1], self.names)} cannot be estimated: it is "
            "the same for all the rows at risk at each event. Leave it out."
        )

    def _diverging(self, direction: Array) -> ConvergenceError:
        return ConvergenceError(
            f"The estimate for {involved(direction, self.basis[1], self.names)} runs off to infinity: the "
            "partial likelihood has no maximum, as when a group has no events, or a regressor orders the "
            "events perfectly (separation). Merge such groups, or leave the regressor out."
        )

    def reweighted(self, multipliers: Array) -> Cohort:
        return replace(self, weights=self.weights * multipliers)

    def refit(self, multipliers: Array) -> Array:
        """The estimates on a resample. Whole multipliers are copies of rows, whose events are tied."""
        whole = (multipliers == np.round(multipliers)).all()
        return (
            replace(self, freq=self.freq * multipliers) if whole else self.reweighted(multipliers)
        ).maximise()[0]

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


@dataclass(frozen=True, eq=False)
class _Point:
    cohort: Cohort
    likelihood: PartialLikelihood

    def scores(self, rows: Selection) -> Array:
        return self.cohort.spread(self.likelihood.residuals @ self.cohort.basis[1])[rows]

    def sums(self, rows: Selection, weights: Array | None, want: Want) -> Partial:
        upper = self.cohort.basis[1]
        along = upper if want.directions is None else upper @ want.directions
        jacobian = -upper.T @ self.likelihood.information @ along if want.jacobian else None
        return Partial(self.likelihood.score @ upper, jacobian, self.scores(rows) if want.scores else None)

    def factors(self, rows: Selection) -> Factors:
        raise CovarianceError(
            "The rows of a Cox model share their risk sets, so none has a Jacobian or a leverage of its own. "
            "Use 'HC0', 'HC1', 'model', clusters of kind CR0, CR1 or CR1S, a jackknife or a bootstrap."
        )


@dataclass(eq=False)
class CoxRoute:
    """Exact derivatives in closed form. All rows are one block."""

    cohort: Cohort
    psi: Psi
    arrangement: Arrangement

    name = "general"
    reason = "Rows share their risk sets; the scores are score residuals."
    linear = False
    may_jump = False
    may_mix = False  # a score residual is its row's whole influence

    @property
    def block_rows(self) -> int:
        return self.arrangement.n

    def at(self, beta: Array) -> _Point:
        return _Point(self.cohort, self.cohort.at(beta))

    def subsample(self, rows: Array) -> None:
        return None

    def labels(self) -> dict[int, str]:
        return dict(enumerate(self.cohort.names))

    def hidden_nan(self, beta: Array, rows: Array | None) -> None:
        return None


@dataclass(frozen=True, eq=False)
class CoxSystem(System):
    """A system whose weights also act inside the risk sets."""

    route: CoxRoute

    def reweighted(self, weights: Array) -> System:
        route = replace(self.route, cohort=self.route.cohort.reweighted(weights))
        return replace(super().reweighted(weights), route=route)

    def projected(self, left: Array | None, right: Array | None, *, precise: bool = False) -> System:
        return super().projected(left, right)  # precise sums need the Jacobian of each row
