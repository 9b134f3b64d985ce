"""The root of Cox's score, with the refusals and the refits that are particular to it."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from esteq._types import Array
from esteq.api.problem import Problem
from esteq.errors import ConvergenceError, IdentificationError, listing
from esteq.linalg.bread import Bread
from esteq.linalg.tolerances import EPS, NEGLIGIBLE_PART
from esteq.models.survival.cox_system import Cohort, CoxEquations
from esteq.solve.loop import Search
from esteq.solve.rays import diverging_ray
from esteq.solve.root import Root

# The information is a second moment less squared means. This much of it may be lost in that difference.
MAX_CANCELLATION = 1e-4


def cox_root(problem: Problem) -> Root:
    """The verified maximum, for a problem whose equations are `CoxEquations`."""
    equations = cast(CoxEquations, problem.system.route)
    if not problem.names:  # the baseline alone, which other fits are tested against
        empty = np.eye(0)
        return Root(
            problem.system, problem.start, (), problem.start, empty, empty, empty, refit=_no_estimates
        )
    with np.errstate(all="ignore"):
        _require_varying(equations, problem)
        try:
            root = problem.search()
        except ConvergenceError as error:
            if not (ray := diverging_ray(problem.system, list(error.history), Search())):
                raise
            raise ConvergenceError(
                f"The estimate for {listing(np.array(problem.names)[ray.moves])} runs off to infinity: the partial "
                "likelihood has no maximum, as when a group has no events, or a regressor orders the events "
                "perfectly (separation). Merge such groups or leave the regressor out; to estimate only the others, "
                "name it in nuisance=.",
                error.history,
            ) from None
        _require_accurate(equations, root)
    return replace(root, refit=partial(_refit, problem, root))


def _no_estimates(multipliers: Array) -> Array:
    return np.zeros(0)


def _require_varying(equations: CoxEquations, problem: Problem) -> None:
    """Refuse columns that the baseline hazards make redundant, unless they are nuisances."""
    _, upper, back = equations.cohort.basis
    redundant = abs(1 - np.vecdot(back, upper.T)) > NEGLIGIBLE_PART  # the diagonal of a projection
    if (redundant := redundant if problem.nuisance is None else redundant & ~problem.nuisance).any():
        raise IdentificationError(
            f"{listing([np.array(problem.names)[redundant][-1]])} is constant among the rows at risk at each event, or "
            "a combination of other columns. Leave it out: the baseline hazard takes the place of an "
            "intercept and of the strata's own effects."
        )


def _require_accurate(equations: CoxEquations, root: Root) -> None:
    likelihood, along = equations.at(root.params).likelihood, equations.cohort.basis[1] @ root.basis
    information, second_moment = (
        along.T @ matrix @ along for matrix in (likelihood.information, likelihood.second_moment)
    )
    if not EPS * abs(np.trace(Bread(information).solve(second_moment))) < MAX_CANCELLATION:
        raise ConvergenceError(
            "A regressor varies about a million times more over all the rows than among those that carry each "
            "risk set, so its information is lost in rounding. Correct any wild values, such as codes for "
            "missing data, or take any common trend in time off the regressors."
        )


def _refit(problem: Problem, root: Root, multipliers: Array) -> Array:
    return resampled(problem, root, multipliers).estimates


def _in_whole_strata(cohort: Cohort, multipliers: Array) -> Array:
    """Marks the rows of the strata in which all that count have the same multiplier."""
    counts, stratum = cohort.weights * cohort.freq > 0, cohort.stratum
    most = np.zeros(stratum.max() + 1)
    np.maximum.at(most, stratum, multipliers * counts)
    return (np.bincount(stratum, counts & (multipliers != most[stratum])) == 0)[stratum]


def resampled(problem: Problem, root: Root, multipliers: Array) -> Root:
    """The root of a resample. Multipliers of an integer type are copies of rows, whose events are tied.

    But the copies of a whole stratum, such as a matched set, are strata of their own, which is to weight it.
    """
    system, equations = problem.system, cast(CoxEquations, problem.system.route)
    start = problem.start
    if not root.undetermined:  # the influence values give the first step for nothing
        gained = (multipliers - 1) * equations.cohort.weights * equations.cohort.freq
        total = gained @ equations.at(root.params).scores(slice(None))
        start = root.params + root.influence(total if root.system.left is None else root.system.left @ total)
    if multipliers.dtype.kind == "i":
        is_whole = _in_whole_strata(equations.cohort, multipliers) & (multipliers > 1)
        cohort = replace(equations.cohort, freq=equations.cohort.freq * np.where(is_whole, 1, multipliers))
        system = replace(
            system, route=CoxEquations(cohort, equations.psi), data=replace(system.data, freq=cohort.freq)
        )
        if is_whole.any():
            system = system.reweighted(np.where(is_whole, multipliers, 1.0))
    else:
        system = system.reweighted(multipliers)
    return cox_root(replace(problem, system=system, start=start, nuisance=np.ones(len(start), bool)))
