"""Confidence sets: the values that a score, wild bootstrap or likelihood-ratio test does not reject."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._types import Array
from esteq.compiler.transforms.gradient import Gradient
from esteq.cov.choose import estimate
from esteq.cov.options import one_of
from esteq.errors import EsteqError
from esteq.influence.root import influence_of, require_unchanged
from esteq.results.hypotheses.distributions import check_level, chi_squared
from esteq.results.hypotheses.inversion import Found, Untestable, quadratic_set, searched_set
from esteq.results.hypotheses.nested import require_likelihood, require_no_resampling, score_df
from esteq.results.hypotheses.nulls import Nulls, nulls_of, under_null
from esteq.results.hypotheses.restricted import apart, point_at
from esteq.results.hypotheses.wild import Terms, WildBootstrap

if TYPE_CHECKING:
    from esteq.results.fit import Fit

Statistic = Callable[[float], float]  # χ² with one degree of freedom, for each null hypothesis z

TESTS = ("score", "wild", "likelihood")
TOLERANCE = 1e-9  # standard errors, to which a limit is found
_WILD_TOLERANCE = 1e-5  # a bootstrap's p-value moves in steps that are wider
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
    if nulls.psi_is_linear:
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


def score_at(fit: Fit, beta: Array, rows: Array) -> tuple[Array, Array]:
    """The Newton step of `rows @ beta` from restricted estimates, and its variance there."""
    point = point_at(fit._root.system, beta, fit._root)
    contrasts, matrix = (
        rows @ point.basis,
        estimate(fit._covariance, influence_of(point), withhold=False, declared=fit._declared).matrix,
    )
    return contrasts @ point.inverse @ point.total, contrasts @ matrix @ contrasts.T


def _by_score(fit: Fit, nulls: Nulls, alpha: float) -> Found:
    require_no_resampling(fit)
    limit, unit = chi_squared(alpha, score_df(fit)), nulls.unit

    def score(z: float) -> tuple[Array, Array]:
        return score_at(fit, *nulls.at(z))

    def statistic(z: float) -> float:
        gaps, variance = score(z)
        return float(gaps[0] ** 2 / variance[0, 0])

    with suppress(Untestable):
        if nulls.psi_is_linear and (pieces := quadratic_set(_testing(score), limit, unit)) is not None:
            return Found(pieces)
    return searched_set(_settling(_testing(statistic), nulls, limit), limit, TOLERANCE, unit)


def _by_wild_bootstrap(fit: Fit, nulls: Nulls, alpha: float, bootstrap: WildBootstrap) -> Found:
    def moments(z: float) -> Any:
        return bootstrap.moments(bootstrap.terms(*nulls.at(z)))

    if nulls.psi_is_linear and nulls.is_linear:  # so the terms are linear in z, and are drawn once
        here, there = (bootstrap.terms(*nulls.at(z)) for z in (0.0, 1.0))
        changes = there.shares - here.shares, there.steps - here.steps, here.slopes
        both = bootstrap.moments(Terms(*map(np.concatenate, zip(here, changes, strict=True))))

        def moments(z: float) -> Any:
            return both.mixed(np.array([1, z]))

    def statistic(z: float) -> float:
        """The χ² that has the bootstrap's p-value."""
        return chi_squared(bootstrap.pvalue(moments(z).statistics()))

    # A p-value of exactly α rejects. Half a draw more keeps that from turning on rounding.
    total = bootstrap.draws + (not bootstrap.is_enumerated)
    threshold = (np.floor(alpha * total + TOLERANCE) + 0.5) / total
    limit = chi_squared(threshold)
    return searched_set(_settling(_testing(statistic), nulls, limit), limit, _WILD_TOLERANCE, nulls.unit)


def _fall(fit: Fit) -> Callable[[Array], float]:
    """How far below its maximum the objective is, of which ψ is the gradient."""
    from scipy.integrate import quad

    system, top = fit._root.system, fit._point
    if isinstance(psi := system.route.psi.function, Gradient):
        values = system.companion(psi.values, top, 1)
        highest = values.total(top)[0]
        return lambda beta: psi.sign * (highest - values.total(beta)[0])
    scores = replace(system, left=None, right=None, precise=False)

    def integral(beta: Array) -> float:
        def slope(share: float) -> float:
            return apart(scores).total(top + share * (beta - top)) @ (beta - top)

        return -quad(slope, 0, 1, epsabs=TOLERANCE, limit=_SUBINTERVALS, full_output=True)[0]

    return integral


def _by_likelihood(fit: Fit, nulls: Nulls, alpha: float) -> Found:
    require_likelihood(fit)
    fall, rss = _fall(fit), getattr(fit, "rss", None)

    def statistic(z: float) -> float:
        twice = max(2 * float(fall(nulls.at(z)[0])), 0.0) if z else 0.0
        # For least squares that is the rise in RSS, and the variance has been maximised out.
        return twice if rss is None else float(fit.nobs * np.log1p(twice / rss))

    return searched_set(_testing(statistic), chi_squared(alpha), TOLERANCE, nulls.unit)


def _reported(found: Found, nulls: Nulls, words: str) -> Array:
    pieces = found.pieces
    for z in found.untested:
        if nulls.ends_at(z):
            pieces = [(low, min(high, z)) if z > 0 else (max(low, z), high) for low, high in pieces]
            continue
        warnings.warn(
            f"The test does not reject {nulls.values([(z, z)])[0, 0]:.4g} for {words}, and cannot be made further from "
            "the estimate, where psi has no root or is not finite. The set includes all that lies beyond.",
            RuntimeWarning,
            stacklevel=5,
        )
    return nulls.values(pieces)


def confidence_set(
    fit: Fit, what: Any, level: float, test: str, draws: int, seed: Any, weights: str
) -> Array:
    alpha, test = 1 - check_level(level), one_of(test, "test", TESTS)
    fit, function = under_null(fit, what)
    require_unchanged(fit._root)
    nulls = nulls_of(fit, function, wald=test == "wild")
    if test == "wild":
        found = _by_wild_bootstrap(fit, nulls, alpha, WildBootstrap(fit, draws, seed, weights))
    else:
        found = (_by_score if test == "score" else _by_likelihood)(fit, nulls, alpha)
    return _reported(found, nulls, function.words)
