"""The entry point."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np

from esteq._workers import run_all
from esteq.api.keywords import entry_point
from esteq.cov.base import Covariance
from esteq.cov.choose import choose
from esteq.cov.cluster import KINDS
from esteq.cov.options import whole
from esteq.data.params import flatten
from esteq.errors import EsteqError, InputError
from esteq.limits import require_memory
from esteq.results.hypotheses.distributions import check_level
from esteq.simulation.replicate import Experiment, Fault, Outcome
from esteq.simulation.summary import Simulation

_REPEATED = 1e-7  # relative; threads may add in another order, which a solver's tolerance magnifies
_TRIALS = 20  # replicates that must all refuse their input before the call is taken to be at fault


@entry_point
def simulate(
    generate: Callable[[np.random.Generator], Any],
    estimator: Callable[..., Any],
    truth: Any,
    *,
    reps: int = 1000,
    cov: str | Covariance | Sequence[str | Covariance] = (),
    level: float = 0.95,
    seed: int | None = 0,
    workers: int | None = None,
) -> Simulation:
    """Measure an estimator's bias, standard errors and coverage on generated data.

    Each replicate runs ``estimator(*generate(rng))`` with a random stream of its own, so the result
    depends on `seed` and never on `workers`. An `EsteqError` or `LinAlgError` from the estimator is counted
    as a failure; any other error stops the simulation.

    Parameters
    ----------
    generate : callable
        Takes a `numpy.random.Generator`; returns a tuple of the estimator's arguments, or its only one.
    estimator : callable
        Returns a fit or other `Estimate`, a tuple ``(estimates, errors)`` for normal intervals, or an array
        of estimates alone. To compare methods on the same data, it returns a dict of those.
    truth : number, sequence or dict
        The true values: one for each estimate, or a dict by name for those of interest.
    reps : int
        The number of replicates.
    cov : covariance or list of them
        Each is applied to the fit by `with_cov`. The default is the fit's own.
    level : float
        The level of the intervals.
    seed : int or None
        None draws a new seed, which the result records.
    workers : int, optional
        The most processes to use. The default is every core, unless the job is short.

    Examples
    --------
    >>> import esteq
    >>> mean = lambda y: esteq.fit(lambda y, mu: y - mu, y, init=0)
    >>> result = esteq.simulate(lambda rng: rng.normal(size=50), mean, truth=0, reps=200, cov=["HC0", "HC1"])
    >>> result.methods, result.coverage.shape
    (('HC0', 'HC1'), (2, 1))
    """
    if not (callable(generate) and callable(estimator)):
        raise InputError(
            "simulate takes two functions and the truth: generate(rng), estimator(*data), truth."
        )
    reps = whole(reps, "reps", 2)
    seed = secrets.randbits(63) if seed is None else whole(seed, "seed", 0)
    values, layout = flatten(truth, "truth")
    covariances = tuple(cov) if isinstance(cov, list | tuple) else () if cov is None else (cov,)
    for covariance in covariances:
        if covariance not in ("model", *KINDS):  # which only a fit can judge
            choose(covariance)
    require_memory(reps * max(len(covariances), 1) * (4 * layout.size + 80), "The simulation", "Lower reps.")
    experiment = Experiment(generate, estimator, layout, covariances, check_level(level), seed)
    _rehearse(experiment, min(reps, _TRIALS))
    outcomes = run_all(experiment, reps, workers, "Simulation")
    if all(isinstance(outcome, Fault) for outcome in outcomes):
        raise EsteqError(f"The estimator failed in every replicate. The first: {outcomes[0].message}")
    _require_one_order(outcomes)
    return Simulation(experiment, values, outcomes)


def _rehearse(experiment: Experiment, trials: int) -> None:
    """Refuse at once a call that would fail in every replicate, or that `seed` does not control."""
    for replicate in range(trials):
        outcome = experiment(replicate)
        faults = [outcome] if isinstance(outcome, Fault) else [result.fault for result in outcome.values()]
        refusals = [fault for fault in faults if fault and fault.error in ("InputError", "PsiError")]
        if not refusals:
            break
    else:
        raise InputError(f"Each of the first {trials} replicates was refused: {refusals[0].message}")
    _require_one_order([outcome])
    first, again = _estimates(outcome), _estimates(experiment(replicate))
    if first.shape != again.shape or not np.allclose(first, again, rtol=_REPEATED, atol=0, equal_nan=True):
        raise InputError(
            "The same replicate gave different estimates when it was run twice. Draw every random number "
            "from the rng that generate receives, and pass that on to an estimator that needs one."
        )


def _require_one_order(outcomes: Sequence[Outcome]) -> None:
    """Refuse estimates that meet different true values in different replicates, or under different methods."""
    results = (pair for outcome in outcomes if isinstance(outcome, dict) for pair in outcome.items())
    places: dict[Any, int] = {}
    for method, names in dict.fromkeys((method, result.names) for method, result in results):
        # Two methods may mean different things by one name, unless all their names are the same.
        for group, (place, name) in product([method, frozenset(names)], enumerate(names)):
            if places.setdefault((group, name), place) != place:
                raise InputError(
                    f"{name!r} is not always in the same place among the estimates, so it would be compared with "
                    "different true values. Give truth as a dict, with a value for each name."
                )


def _estimates(outcome: Outcome) -> Any:
    return np.array([] if isinstance(outcome, Fault) else [result.rows[0] for result in outcome.values()])
