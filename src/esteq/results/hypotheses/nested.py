"""Tests that compare a fit with a restricted one: the generalised score and the likelihood ratio."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._types import Array
from esteq.cov.variance import Joint
from esteq.errors import CovarianceError, InputError, listing
from esteq.linalg.rank import pivots
from esteq.results.hypotheses.distributions import TWO_SIDED
from esteq.results.hypotheses.equations import FitEquations
from esteq.results.hypotheses.nulls import Function, equations_in, null_of
from esteq.results.hypotheses.restricted import apart, point_at
from esteq.results.hypotheses.test import Test
from esteq.results.hypotheses.wald import null_values, quadratic_form, referred
from esteq.solve.pairing import equations_for
from esteq.solve.root import Root
from esteq.solve.search import solve
from esteq.system.system import System

if TYPE_CHECKING:
    from esteq.results.fit import Fit


# Two likelihoods, or two sums over the same outcomes, agree to this share when their rows are in another order.
SAME_SUM = 1e-9


def _freeing(fit: Fit, free: Array) -> System:
    """The equations of the `free` parameters, along those parameters."""
    system, paired = apart(fit._root.system), fit._paired()
    left = equations_for(system, fit._point, free, fit.names) if paired is None else paired[free]
    return replace(system, left=left, right=np.eye(len(free))[:, free], precise=False)


def _null(fit: Fit, names: Any, value: Any) -> tuple[list[int], Array]:
    """The positions of the tested parameters, and the fit's parameters with their null values put in."""
    if isinstance(names, dict):
        if value is not None:
            raise InputError("A dict holds the null values already, so leave value= out.")
        each = [(given, fit[key].names) for key, given in names.items()]
        value = np.concatenate([null_values(given, len(own), own) for given, own in each])
        names = list(names)
    if names is None and not fit._fixed.any():
        raise InputError("No parameter is fixed, so name those to test, as in score_test(['a', 'b']).")
    tested, beta = fit._places(fit._fixed if names is None else names), fit._point.copy()
    if names is not None or value is not None:
        beta[tested] = null_values(0 if value is None else value, len(tested), [fit.names[i] for i in tested])
    return tested, beta


def _released(fit: Fit, tested: list[int], beta: Array) -> Root:
    """The point under the null hypothesis, for parameters that the fit holds fixed or leaves undetermined."""
    root, free = fit._root, ~fit._fixed
    if root.smoothed:
        raise CovarianceError("psi jumps, so fit it with these parameters free, and name them in score_test.")
    missing = np.isnan(fit.params)
    if missing[tested].any():  # the null may determine them, far from the fit's point
        missing[tested] = False
        beta[missing] = 0
    elif missing.any():
        free[pivots(np.vstack([subspace.directions for subspace in root.undetermined]))] = False
    active, nuisance = free.copy(), free.copy()
    active[tested], nuisance[tested] = True, False
    if nuisance.any() and (beta != fit._point).any():
        beta = solve(_freeing(fit, nuisance), beta, fit.names).params
    return point_at(_freeing(fit, active), beta, root)


def _named_null(fit: Fit, equations: FitEquations, names: Any, value: Any) -> tuple[str, Root, Array]:
    """The hypothesis about some parameters in words, the point under it, and a row for each of them."""
    (tested, beta), whole = _null(fit, names, value), equations.estimate
    beta = np.append(beta, whole._point[len(beta) :])
    words = "; ".join(f"{fit.names[place]} = {beta[place]:g}" for place in tested)
    if (fit._fixed | np.isnan(fit.params))[tested].any():
        point = _released(whole, tested, beta)
    else:
        point = equations.at(equations.restriction(tested).holding(tested, beta[tested]))
    return words, point, np.eye(len(beta))[tested]


def score_test(fit: Fit, what: Any, value: Any, alternative: str = TWO_SIDED) -> Test:
    """One Newton step from the restricted estimates, measured by the covariance there."""
    equations = FitEquations(whole := fit._under_null())
    df = equations.score_df(np.eye(len(equations.estimate.params)))
    if callable(what) or equations_in(fit, what):
        function = Function.of(fit, what).of_first(len(whole._point))
        null, beta, rows = null_of(equations, function, value, wald=False)
        point = equations.at(beta)
    else:
        null, point, rows = _named_null(fit, equations, what, value)
    if not equations.is_possible(point.params):
        raise InputError(
            "The likelihood or loss is not finite under this null hypothesis, so it cannot hold."
        )
    gaps, contrasts, variance = equations.score_at(point, rows, whole._variance.withhold)
    statistic, joint = quadratic_form(gaps, contrasts, variance)
    if np.isinf(df):
        joint = Joint("chi-squared", np.inf)
    facts = [("Null", null), ("Covariance", f"{variance.label}, at the restricted estimates")]
    return referred("Generalised score test", statistic, gaps, joint, facts, alternative)


def _free_parameters(fit: Fit) -> int:
    """An infinite estimate is that of a parameter like any other; a redundant one adds nothing."""
    root = fit._root
    infinite = sum(len(subspace.directions) for subspace in root.undetermined if subspace.infinite)
    return fit._influence.scores.k + infinite  # that k counts absorbed effects


def require_likelihood(fit: Fit) -> None:
    if not hasattr(fit, "loglik"):
        raise InputError(
            "A likelihood-ratio test needs a likelihood, as the fits of esteq.mle have. "
            "Use wald or score_test."
        )
    if fit._root.system.route.psi.stacks_sums:
        raise CovarianceError(
            "A log-likelihood that holds sums over rows is not that of independent rows, so its ratio need "
            "not be chi-squared. Use wald or score_test."
        )
    if fit._dependent or fit._root.system.data.has_sampling_weights:
        raise CovarianceError(
            "With sampling weights or dependent rows the likelihood ratio is not chi-squared. Use wald "
            "or score_test, which follow the covariance."
        )


def _is_on_other_data(small: Fit, large: Fit) -> bool:
    """Whether two fits of one log-likelihood function give it different values at the smaller one's estimates."""
    functions = [getattr(fit._root.system.route.psi.function, "__wrapped__", None) for fit in (small, large)]
    if functions[0] is None or functions[0] is not functions[1] or small.names != large.names:
        return False
    objective = FitEquations(large).objective
    return objective is not None and not np.isclose(objective(small._point), small.loglik, SAME_SUM)


def likelihood_ratio(first: Fit, second: Fit) -> Test:
    require_likelihood(first)
    require_likelihood(second)
    small, large = sorted((first, second), key=_free_parameters)
    if small.nobs != large.nobs:
        raise InputError(
            f"The fits have {listing([first.nobs, second.nobs])} observations. Fit both to the same rows; "
            "those that absorbed effects fit perfectly are not counted."
        )
    ours, theirs = small._explains(), large._explains()
    if _is_on_other_data(small, large) or not (
        ours is None or theirs is None or (ours.shape == theirs.shape and np.allclose(ours, theirs, SAME_SUM))
    ):
        raise InputError(
            "The fits have different outcomes or rows, so their likelihoods cannot be compared. Both need the same "
            "kind of family too, or in Cox's model the same strata and rule for ties."
        )
    count, gain = _free_parameters(large) - _free_parameters(small), large.loglik - small.loglik
    if not count or gain < -SAME_SUM * (1 + abs(large.loglik)):
        why = "the larger has the lower likelihood" if count else "they have equally many free parameters"
        raise InputError(f"The fits are not nested: {why}. One must be the other with restrictions.")
    facts = [
        ("Log-likelihoods", f"{large.loglik:,.3f} and, restricted, {small.loglik:,.3f}"),
        ("Assumes", "that the fits are nested and the larger one's likelihood is right"),
    ]
    return Test("Likelihood-ratio test", max(2 * gain, 0.0), count, facts=facts)
