"""Estimators that maximise or minimise a sum over rows, with ψ found by differentiation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.api.keywords import entry_point
from esteq.api.problem import Bounds, Fixed, Keys, Problem, pose
from esteq.api.sums import maximise_with_sums, reaches_from
from esteq.compiler.transforms.gradient import Gradient
from esteq.cov.base import Covariance
from esteq.cov.choose import choose
from esteq.cov.model import Information
from esteq.errors import ConvergenceError, IdentificationError, PsiError
from esteq.results.estimate import Estimate
from esteq.results.fit import Fit, Likelihood
from esteq.solve.jumps import find_jump
from esteq.solve.maximize import Objective
from esteq.solve.root import Root
from esteq.system.system import System

_JUMP_REACH = 0.5  # of the parameters, so far that some row of any step function changes


def score(f: Callable[..., Any]) -> Callable[..., Any]:
    """The gradient of each row of `f(*data, beta)`, as a ψ to fit or to stack.

    `f` returns one loss or log-likelihood for each row. The result takes the same arguments, and
    returns an (n, p) array with a column for each number in `beta`.

    Examples
    --------
    >>> import numpy as np, esteq
    >>> psi = esteq.score(lambda y, rate: np.log(rate) - rate * y)
    >>> psi(np.array([1.0, 2.0, 4.0]), 0.5).ravel()
    array([ 1.,  0., -2.])
    """
    return Gradient(f)


def _require_continuous(sums: System, beta: Array, reach: Array) -> None:
    with np.errstate(all="ignore"):
        jumps = sums.route.may_jump and find_jump(sums, beta, reach, fine=False)
    if jumps:
        raise PsiError(
            "The function itself jumps as the parameters move, as with a threshold inside it, so its optimum is not "
            "a root of its gradient and has no sandwich. Smooth the step, as in expit((x - threshold) / width) "
            "with a width that spans a few dozen rows, or hold the threshold with fixed=."
        )


def maximise(
    problem: Problem, function: Callable[..., Any], sign: int, *, is_least_squares: bool = False
) -> tuple[Root, float]:
    """The root of `problem` that maximises `sign` times the sum of `function`, and that sum."""
    if problem.system.route.psi.stacks_sums:
        return maximise_with_sums(problem, function, sign, _require_continuous)
    if problem.has_effects:

        def of(system: Any) -> Objective:
            return Objective(system.route.objective, sign)

        root = problem.solve(lambda posed: posed.search(objective=of(posed.system)))
        return root, sign * of(root.system).at(root.params)
    objectives: list[Objective] = []

    def search(problem: Problem) -> Root:
        start, values = problem.start, problem.system.companion(function, problem.start, 1)
        objectives.append(Objective(values, sign, is_least_squares))
        try:
            root = problem.search(objective=objectives[-1])
        except (ConvergenceError, IdentificationError):
            with np.errstate(all="ignore"):
                _require_continuous(values, start, problem.system.nudged(start, _JUMP_REACH) - start)
            raise
        if values.route.may_jump and not root.withheld:
            for reach in reaches_from(root):
                _require_continuous(values, root.params, reach)
        return root

    root = problem.solve(search)
    return root, sign * objectives[-1].at(root.params)


@entry_point
def minimize(
    loss: Callable[..., Any],
    *data: Any,
    init: Any,
    names: Sequence[str] | None = None,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: str | Covariance | None = None,
    fixed: Fixed | None = None,
    bounds: Bounds | None = None,
    max_iter: int | None = None,
    nuisance: Keys = (),
    withhold: bool = True,
    influence_rows: bool = False,
    given: Mapping[str, Estimate] | None = None,
    units: Any = None,
) -> Fit:
    """Minimise the sum of `loss(*data, beta)`, which returns one value for each row.

    ψ is minus the gradient of the loss. A saddle or a maximum is refused. The keywords are those of `fit`.

    Examples
    --------
    >>> import numpy as np, esteq
    >>> result = esteq.minimize(lambda y, mean: (y - mean) ** 2, np.array([1, 2, 4, 7]), init=0)
    >>> result.params, result.se.round(4)
    (array([3.5]), array([1.1456]))
    """
    covariance = choose(cov, cluster)
    psi = Gradient(loss, -1)
    problem = pose(
        psi, data, init, names=names, weights=weights, freq=freq, fixed=fixed, bounds=bounds,
        max_iter=max_iter, nuisance=nuisance, influence_rows=influence_rows, sums=True,
    )  # fmt: skip
    return Fit(
        maximise(problem, psi.values, -1)[0],
        problem.layout,
        covariance,
        title="Minimum loss",
        withhold=withhold,
    )


@entry_point
def mle(
    loglik: Callable[..., Any],
    *data: Any,
    init: Any,
    names: Sequence[str] | None = None,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: str | Covariance | None = None,
    fixed: Fixed | None = None,
    bounds: Bounds | None = None,
    max_iter: int | None = None,
    nuisance: Keys = (),
    withhold: bool = True,
    influence_rows: bool = False,
    given: Mapping[str, Estimate] | None = None,
    units: Any = None,
) -> Fit:
    """Maximise the sum of `loglik(*data, beta)`, which returns one log-likelihood for each row.

    ψ is the score. The default covariance is the sandwich, which holds if the model is wrong; `cov="model"`
    is the inverse observed information. A saddle or a minimum is refused. The keywords are those of `fit`.

    Examples
    --------
    >>> import numpy as np, esteq
    >>> result = esteq.mle(lambda y, rate: np.log(rate) - rate * y, np.array([1, 2, 4, 7]), init=1, cov="model")
    >>> result.params.round(4), result.se.round(4), round(result.loglik, 4)
    (array([0.2857]), array([0.1429]), -9.0111)
    """
    model = Information("model", "inverse observed information")
    covariance = choose(cov, cluster, model)
    psi = Gradient(loglik)
    problem = pose(
        psi, data, init, names=names, weights=weights, freq=freq, fixed=fixed, bounds=bounds,
        max_iter=max_iter, nuisance=nuisance, influence_rows=influence_rows, sums=True,
    )  # fmt: skip
    root, level = maximise(problem, psi.values, 1)
    return Fit(
        root,
        problem.layout,
        covariance,
        model,
        title="Maximum likelihood",
        objective=Likelihood(level),
        withhold=withhold,
    )
