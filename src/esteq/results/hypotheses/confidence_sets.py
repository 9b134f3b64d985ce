"""Confidence sets: the values that a score, wild bootstrap or likelihood-ratio test does not reject."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.options import one_of
from esteq.errors import CovarianceError, EsteqError
from esteq.results.hypotheses.distributions import check_level, chi_squared
from esteq.results.hypotheses.equations import FitEquations
from esteq.results.hypotheses.inversion import Found, Untestable, quadratic_set, searched_set
from esteq.results.hypotheses.nested import require_likelihood
from esteq.results.hypotheses.nulls import Nulls, nulls_of, under_null
from esteq.results.hypotheses.restricted import apart
from esteq.results.hypotheses.wild import Terms, WildBootstrap

Statistic = Callable[[float], float]  # χ² with one degree of freedom, for each null hypothesis z

TESTS = ("score", "wild", "likelihood")
TOLERANCE = 1e-9  # standard errors, to which a limit is found
_WILD_TOLERANCE = 1e-5  # far under the bootstrap's own error of simulation
_SUBINTERVALS = 10  # of the quadrature; only where the likelihood has fallen by thousands would it want more


def _testing(statistic: Callable[[float], Any]) -> Callable[[float], Any]:
    """The same function of z, which raises `Untestable` for whatever stops it."""

    def guarded(z: float) -> Any:
        try:
            with np.errstate(all="ignore"):
                value = statistic(z)
        except (EsteqError, ArithmeticError, ValueError) as error:
            raise Untestable(z) from error
        if isinstance(value, float) and not value >= 0:
            raise Untestable(z)
        return value

    return guarded


def _settling(statistic: Statistic, nulls: Nulls, limit: float) -> Statistic:
    """The same statistic, but a rejection that has settled holds for every hypothesis further from the estimates.

    For a linear ψ, the score grows as the distance d from the estimates, and its standard deviation is a norm
    of a linear function of d. By the triangle inequality, a statistic T at d is then followed by none whose root
    is under 1 / (1/√T + 1/d). If that still rejects, the set has no further piece of the kind that weak
    identification gives. A nonlinear ψ may have others: at another root, or where one row has come to dominate
    the scores, as in exp(bx), so that the test has no power. Neither is evidence for a value.
    """
    if nulls.equations.is_linear:
        return statistic
    settled: dict[bool, tuple[float, float]] = {}  # for each side, the distance and the statistic there

    def held(z: float) -> float:
        distance = nulls.distance(z)
        beyond, last = settled.get(z > 0, (np.inf, 0.0))
        if distance > beyond:
            return last
        value = statistic(z)
        if value > limit and distance * (limit**-0.5 - value**-0.5) > 1:
            settled[z > 0] = distance, value
        return value

    return held


def _searched(statistic: Statistic, nulls: Nulls, limit: float, tolerance: float = TOLERANCE) -> Found:
    return searched_set(_settling(_testing(statistic), nulls, limit), limit, tolerance, nulls.unit)


def _by_score(nulls: Nulls, alpha: float) -> Found:
    equations = nulls.equations
    limit = chi_squared(alpha, equations.score_df(nulls.gradient))

    def score(z: float) -> tuple[Array, Array]:
        return equations.score(*nulls.at(z))

    def statistic(z: float) -> float:
        gaps, variance = score(z)
        return float(gaps[0] ** 2 / variance[0, 0])

    with suppress(Untestable):
        if equations.is_linear and (pieces := quadratic_set(_testing(score), limit, nulls.unit)) is not None:
            return Found(pieces)
    return _searched(statistic, nulls, limit)


def _by_wild_bootstrap(nulls: Nulls, alpha: float, bootstrap: WildBootstrap) -> Found:
    def moments(z: float) -> Any:
        return bootstrap.moments(bootstrap.terms(*nulls.at(z)))

    if nulls.equations.is_linear and nulls.is_linear:  # so the terms are linear in z, and are drawn once
        here, there = (bootstrap.terms(*nulls.at(z)) for z in (0.0, 1.0))
        changes = there.shares - here.shares, there.steps - here.steps, here.slopes
        both = bootstrap.moments(Terms(*map(np.concatenate, zip(here, changes, strict=True))))

        def moments(z: float) -> Any:
            return both.mixed(np.array([1, z]))

    def statistic(z: float) -> float:
        """Unlike the p-value, which moves in steps, this is continuous in z, so a limit takes few trials."""
        return limit * bootstrap.excess(moments(z).statistics(), alpha) ** 2

    limit = chi_squared(alpha)
    return _searched(statistic, nulls, limit, _WILD_TOLERANCE)


def _fall(equations: FitEquations) -> Callable[[Array], float]:
    """How far below its maximum the objective is, of which ψ is the gradient."""
    from scipy.integrate import quad

    top = equations.estimate._point
    if (objective := equations.objective) is not None:
        highest = objective(top)
        return lambda beta: highest - objective(beta)
    scores = replace(equations.estimate._root.system, left=None, right=None, precise=False)

    def integral(beta: Array) -> float:
        def slope(share: float) -> float:
            return apart(scores).total(top + share * (beta - top)) @ (beta - top)

        return -quad(slope, 0, 1, epsabs=TOLERANCE, limit=_SUBINTERVALS, full_output=True)[0]

    return integral


def _by_likelihood(nulls: Nulls, alpha: float) -> Found:
    equations: Any = nulls.equations
    require_likelihood(fit := equations.estimate)
    fall, rss = _fall(equations), getattr(fit, "rss", None)

    def statistic(z: float) -> float:
        twice = max(2 * float(fall(nulls.at(z)[0])), 0.0) if z else 0.0
        # For least squares that is the rise in RSS, and the variance has been maximised out.
        return twice if rss is None else float(fit.nobs * np.log1p(twice / rss))

    return _searched(statistic, nulls, chi_squared(alpha))


def _reported(found: Found, nulls: Nulls, words: str) -> Array:
    """The set in the function's own values, within the user's bounds and the function's range."""
    least, most = nulls.bounds()
    for z in found.untested:
        if not least <= z <= most:
            continue
        if nulls.ends_at(z):
            least, most = (least, z) if z > 0 else (z, most)
            continue
        warnings.warn(
            f"The test does not reject {nulls.values([(z, z)])[0, 0]:.4g} for {words}, and cannot be made further from "
            "the estimate, where psi has no root, is not finite or has no information. The set includes all that "
            "lies beyond.",
            RuntimeWarning,
            stacklevel=5,
        )
    return nulls.values([(max(a, least), min(b, most)) for a, b in found.pieces if a <= most and b >= least])


def confidence_set(
    result: Any, what: Any, level: float, test: str, draws: int, seed: Any, weights: str
) -> Array:
    alpha, test = 1 - check_level(level), one_of(test, "test", TESTS)
    equations, function = under_null(result, what)
    nulls = nulls_of(equations, function, wald=test == "wild")
    try:
        if test == "wild":
            found = _by_wild_bootstrap(nulls, alpha, WildBootstrap(equations, draws, seed, weights))
        else:
            found = (_by_score if test == "score" else _by_likelihood)(nulls, alpha)
    except Untestable as error:
        raise CovarianceError(
            f"The {test} test of {function.words} cannot be made even near the estimate. {error.__cause__ or ''}"
        ) from error
    return _reported(found, nulls, function.words)
