"""Starting values for generalised linear models."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.errors import IdentificationError
from esteq.linalg.matrices import times
from esteq.models.inputs.sample import Sample
from esteq.models.least_squares import conditioned, constant_column, regress
from esteq.solve.loop import Step, approach, armijo

if TYPE_CHECKING:
    from esteq.equations.families import Family

_NEAR = 1e-3  # its square is about the share of the deviance that a further step would remove
_MAX_STEPS = 50
_THETA_TOLERANCE = 0.01  # relative; the means are only a start too
_POISSON_THETA = 1e6  # times the mean; from here on, the excess variance is below a millionth


class _Point(NamedTuple):
    beta: Array
    objective: float  # minus half the deviance


def starting_level(sample: Sample, family: Family) -> float:
    """The constant predictor that fits the mean."""
    counts = sample.counts
    rows = slice(None) if counts is None else counts > 0
    y, counts = sample.y[rows], None if counts is None else counts[rows]
    mean = np.average(y, weights=counts)
    if not family.power and mean <= 0 < y.max():  # a positive curve can still fit the positive outcomes
        mean = y[y > 0].mean()
    with np.errstate(all="ignore"):
        level = family.link.link(mean) + 0 * family.precision(mean)
    if not np.isfinite(level):
        raise IdentificationError(
            f"The outcome {sample.outcome!r} has the mean {mean:g}, which a {family.name} model with the "
            f"{family.link.name} link cannot reach, so there are no finite estimates. Check the outcome."
        )
    return float(level)


def typical_offset(sample: Sample, family: Family) -> float:
    """What the offset adds to a constant predictor."""
    if sample.offset is None:
        return 0.0
    counted = sample.mass > 0
    offset, counts = sample.offset[counted], sample.mass[counted]
    if family.link.name == "log":
        return offset.max() + np.log(np.average(np.exp(offset - offset.max()), weights=counts))
    return np.average(offset, weights=counts)


def starting_values(sample: Sample, family: Family) -> Array:
    """Coefficients from which Newton's method finds the maximum of the quasi-likelihood."""
    level = starting_level(sample, family)
    if not (family.is_concave and (constant := constant_column(sample.X))):
        return _scoring(sample, family, level)
    start = np.zeros(sample.X.shape[1])
    start[constant[0]] = (level - typical_offset(sample, family)) / constant[1]
    return start


def _scoring(sample: Sample, family: Family, level: float) -> Array:
    """Fisher scoring from a constant predictor, with steps that lower the deviance and stay in range."""
    rows = conditioned(sample)
    X, y, offset = rows.X, rows.take(sample.y), 0.0 if sample.offset is None else rows.take(sample.offset)
    counts, link = rows.take(sample.mass), family.link

    def evaluate(beta: Array) -> _Point:
        mu = link.inverse(times(X, beta) + offset)
        deviance = counts @ (family.deviance(y, mu) + 0 * family.precision(mu))
        return _Point(beta, -deviance / 2 if np.isfinite(deviance) else -np.inf)

    def propose(point: _Point) -> Step:
        eta = times(X, point.beta) + offset
        weights = link.derivative(eta) ** 2 * family.precision(link.inverse(eta))
        scores = family.score(y, eta)
        move = regress(scores / weights, X, counts * weights)
        slope = (counts * scores) @ times(X, move)
        return Step(move, np.sqrt(abs(slope / point.objective)), slope)

    with np.errstate(all="ignore"):
        shifts = (offset, np.max(offset), np.min(offset))
        starts = (evaluate(regress(np.full(len(y), level) - shift, X, counts)) for shift in shifts)
        start = max(starts, key=lambda point: point.objective).beta
        return rows.back @ approach(evaluate, propose, armijo, start, tolerance=_NEAR, max_steps=_MAX_STEPS)


def starting_theta(sample: Sample, mu: Array) -> float:
    """The θ that maximises the negative binomial likelihood at these means."""
    from scipy.optimize import brentq
    from scipy.special import digamma

    y, mu, counts = (column[sample.mass > 0] for column in (sample.y, mu, sample.mass))
    values, places = np.unique(y, return_inverse=True)
    totals = np.bincount(places, counts)

    def score(log_theta: float) -> float:
        theta = np.exp(log_theta)
        rest = counts @ ((mu - y) / (mu + theta) - np.log1p(mu / theta))
        return theta * (totals @ (digamma(values + theta) - digamma(theta)) + rest)

    excess = counts @ ((y - mu) ** 2 - y)
    low = high = float(np.log(counts @ mu**2 / excess)) if excess > 0 else np.inf
    while high < np.log(_POISSON_THETA * mu.mean()) and score(high) > 0:
        low, high = high, high + 1
    if not high < np.log(_POISSON_THETA * mu.mean()):
        no_excess = IdentificationError(
            f"{sample.outcome!r} varies no more than Poisson counts would, so the estimate of theta is "
            "infinite. Use family='poisson', whose sandwich errors hold at any dispersion."
        )
        sample.raise_if_conclusive(no_excess)
        # This is about the largest that these rows could tell from infinity.
        return float(np.sqrt(len(mu)) * mu.mean())
    while score(low) <= 0:
        low, high = low - 1, low
    return float(np.exp(brentq(score, low, high, xtol=_THETA_TOLERANCE)))
