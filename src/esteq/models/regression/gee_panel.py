"""Solve a GEE together with its working correlation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.groups import compact
from esteq.errors import ConvergenceError, InputError
from esteq.linalg.bread import Bread
from esteq.linalg.tolerances import ROUNDING, TINY
from esteq.models.columns import positive, take_each
from esteq.models.inputs.sample import Sample
from esteq.models.least_squares import orthonormal
from esteq.models.regression.working_correlation import Autoregressive, Exchangeable, Independent
from esteq.solve.loop import TOLERANCE, Search, SolverFailure, Step, iterate
from esteq.solve.reweighted import reweighted_root
from esteq.solve.root import Root

if TYPE_CHECKING:
    from esteq.equations.families import Family


MAX_STEPS = 500  # α moves with the estimates, so convergence is only linear
SETTLED = TOLERANCE / 10  # in standard errors; the steps that are not taken add up to several times the last
OVERSHOOT = 0.7  # a step that reverses more than this share of the score would oscillate, and is halved
INSIDE = 0.99  # of its limit, where α is held while its estimate is out of range


class Solution(NamedTuple):
    beta: Array
    instruments: Array
    alpha: float
    scale: float
    working: Independent
    rejected: float | None = None  # an estimate of α that was too negative to use, so that α is 0


class _Point(NamedTuple):
    """The equations at one value of the coefficients, with the scale and α estimated there."""

    beta: Array
    score: Array  # DᵀV⁻¹(y − μ)
    bread: Array  # DᵀV⁻¹D
    solved: Array  # R⁻¹ times the standardised D
    root_precision: Array
    scale: float
    alpha: float
    estimated_alpha: float  # differs from `alpha` where it is out of range


@dataclass(frozen=True, eq=False)
class _Scoring:
    """Liang and Zeger's (1986) iteration, on the rows that count."""

    y: Array
    X: Array
    offset: Array
    trials: Array | float
    weights: Array
    mass: Array
    family: Family
    working: Independent
    alpha: float | None

    @cached_property
    def is_weighted(self) -> bool:
        return bool((self.mass != 1).any())

    def at(self, beta: Array) -> _Point:
        link, working, mass = self.family.link, self.working, self.mass
        eta = self.X @ beta + self.offset
        mu = link.inverse(eta)
        root_precision = np.broadcast_to(np.sqrt(self.trials * self.family.precision(mu)), len(mu))
        residuals = (self.y - mu) * root_precision
        scale, wanted = float(mass @ residuals**2 / mass.sum()), self.alpha
        if wanted is None:
            wanted = (
                working.estimate(residuals / np.sqrt(scale or 1), self.weights) if scale < np.inf else 0.0
            )
        alpha = wanted if working.lowest < wanted < 1 else INSIDE * (1 if wanted > 0 else working.lowest)
        gradient = self.X * (link.derivative(eta) * root_precision)[:, None]
        solved = working.solve(alpha, gradient)
        counted = solved * mass[:, None] if self.is_weighted else solved
        score, bread = residuals @ counted, counted.T @ gradient
        return _Point(beta, score, bread, solved, root_precision, scale, alpha, wanted)

    def step(self, point: _Point) -> Step:
        move = Bread(point.bread).solve(point.score)
        rounding = (ROUNDING / TOLERANCE) ** 2 * (point.beta @ point.bread @ point.beta)  # for a perfect fit
        variance = point.scale * self.mass.mean() + rounding + TINY**2
        slope = float(move @ point.score)
        return Step(move, np.sqrt(abs(slope) / variance), slope)


def _does_not_overshoot(point: _Point, step: Step, trial: _Point, fraction: float) -> bool:
    """There is no objective, so a step is judged by the score along it. A mean out of range gives NaN."""
    return bool(-OVERSHOOT * step.slope <= step.move @ trial.score < np.inf)


@dataclass(frozen=True, eq=False)
class Panel:
    """Clustered data, and the model to fit to them."""

    sample: Sample
    y: Array  # any counts of successes are proportions here
    X: Array
    offset: Array
    clusters: Array
    time: Array | None
    family: Family
    correlation: str
    alpha: float | None

    def _working(self, kept: Array | None, weights: Array, freq: Array) -> Independent:
        if self.correlation == "independence":
            return Independent()
        clusters, time = take_each(kept, self.clusters, self.time)

        def refuse(rows: Array, fault: str) -> None:
            if len(rows):
                row = self.sample.rows.label(int(rows[0] if kept is None else kept[rows[0]]))
                raise InputError(f"With correlation={self.correlation!r}, {fault.format(row)}")

        refuse(
            np.flatnonzero(compact(clusters).differs_within(weights)),
            "weights must be constant within a cluster, but that of {} differs from its cluster's. Weights "
            "that vary would bias the estimates; use correlation='independence' for them.",
        )
        if self.correlation == "exchangeable":
            return Exchangeable(clusters, freq)
        working = Autoregressive(clusters, time)
        refuse(
            np.append(working.repeated, np.flatnonzero(freq > 1)),
            "a cluster has one row at each time, but the time of {} is repeated, in the data or by freq.",
        )
        return working

    def solve(
        self, independent: Root, multipliers: Array | float = 1.0, known: Array | None = None
    ) -> Solution:
        """Fisher's scoring from the root under independence, or just the solution at estimates that are `known`.

        The scale and α are estimated by moments at every step.
        """
        weights, freq = self.sample.weights_and_freq
        weights = weights * multipliers
        for part in independent.undetermined:
            if part.infinite:  # these rows are fitted exactly in the limit, and say nothing of the rest
                weights = np.where(part.affects(self.X), 0, weights)
        kept = positive(weights * freq)
        y, X, offset, weights, freq = take_each(kept, self.y, self.X, self.offset, weights, freq)
        (trials,) = take_each(kept, self.sample.columns.get("trials", 1.0))
        working = self._working(kept, weights, freq)
        if self.alpha is not None and not working.lowest < self.alpha < 1:
            raise InputError(f"With these clusters, alpha must lie between {working.lowest:.3g} and 1.")
        Z, upper, back = orthonormal(X)
        if known is not None and (independent.undetermined or np.allclose(known, independent.params, atol=0)):
            known = None  # it has NaN in it, or may be the outcome of a rejected α
        start = independent.params if known is None else known
        scoring = _Scoring(y, Z, offset, trials, weights, weights * freq, self.family, working, self.alpha)
        search, origin = Search(), upper @ start
        try:
            with np.errstate(all="ignore"):
                point, _ = iterate(
                    scoring.at, scoring.step, _does_not_overshoot, origin, search,
                    tolerance=SETTLED if known is None else np.inf, max_steps=MAX_STEPS,
                )  # fmt: skip
        except SolverFailure:
            raise ConvergenceError(
                "The estimates and the working correlation did not settle. Fix it with alpha=, or use "
                "correlation='independence'.",
                [start + back @ (gamma - origin) for gamma in search.history],
            ) from None
        if point.estimated_alpha <= working.lowest:  # as is common with large clusters and little correlation
            return (
                replace(self, alpha=0.0)
                .solve(independent, multipliers)
                ._replace(rejected=point.estimated_alpha)
            )
        if point.alpha != point.estimated_alpha:
            raise ConvergenceError(
                f"The working correlation is estimated as {point.estimated_alpha:.3g}, which is not possible "
                "for these clusters. Fix it with alpha=, or use correlation='independence'."
            )
        instruments = np.zeros(self.X.shape)
        instruments[slice(None) if kept is None else kept] = (
            point.solved * point.root_precision[:, None]
        ) @ upper
        return Solution(start + back @ (point.beta - origin), instruments, point.alpha, point.scale, working)

    def refit(self, independent: Root, multipliers: Array, near: Array | None) -> Array:
        """The estimates on a resample, whose root under independence is `near` if that is known."""
        first = (
            reweighted_root(independent, multipliers) if near is None else replace(independent, params=near)
        )
        return np.where(np.isnan(first.estimates), np.nan, self.solve(first, multipliers).beta)
