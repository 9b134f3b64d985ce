"""Estimate from more equations than parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from esteq._revival import recalled
from esteq._types import Array
from esteq.api.keywords import entry_point
from esteq.api.problem import Bounds, Fixed, Keys, Problem, pose
from esteq.api.sums import holding_sums
from esteq.compiler.plain.psi import Psi
from esteq.cov.base import Covariance
from esteq.cov.choose import choose
from esteq.cov.cluster import KINDS
from esteq.cov.independent import HC0
from esteq.cov.weighting import plain_meat
from esteq.data.arrays import NUMERIC, as_data
from esteq.data.params import flatten
from esteq.errors import InputError, PsiError, unknown
from esteq.gmm.distance import Minimum
from esteq.gmm.moments import jump_refusal
from esteq.gmm.result import GMMFit, Outcome
from esteq.gmm.steps import Steps
from esteq.gmm.windmeijer import corrected
from esteq.linalg.bread import Bread
from esteq.results.estimate import Estimate
from esteq.solve.root import Root
from esteq.solve.search import solve

_TITLES = {
    1: "One-step GMM",
    2: "Two-step GMM",
    "iterated": "Iterated GMM",
    "cue": "Continuously updated GMM",
}
_NO_ROWS = (
    "Moments that are already summed or estimated, as in minimum distance, have no rows to give their "
    "covariance. Return each observation's own terms instead, such as Y - h(theta) for a matrix Y whose column "
    "means are the statistics. Or, for statistics that have been estimated, use their minimum_distance(f, init), "
    "as in esteq.Estimate.from_cov(statistics, cov).minimum_distance(h, init)."
)


def _checked_steps(steps: Any) -> int | str:
    if isinstance(steps, str):
        if steps not in _TITLES:
            raise unknown("value of steps", steps, ("iterated", "cue"))
        return steps
    if not isinstance(steps, Integral) or isinstance(steps, bool) or steps < 1:
        raise InputError(f"steps must be 1, 2 or more, 'iterated' or 'cue'; got {steps!r}.")
    return int(steps)


def _factor(weight: Any, q: int, nobs: int) -> Array | None:
    """L with n·LᵀL the user's weight matrix."""
    if weight is None:
        return None
    matrix = np.asarray(as_data(weight))
    if matrix.shape == (q, q) and matrix.dtype.kind in NUMERIC and (np.diag(matrix) > 0).all():
        weight = Bread(matrix.astype(float))
        if weight.is_symmetric and weight.is_definite and not weight.is_singular:
            return np.linalg.cholesky((weight.matrix + weight.matrix.T) / (2 * nobs)).T
    remedy = f" {_NO_ROWS}" if q == 1 and matrix.shape == (nobs, nobs) else ""
    raise InputError(
        f"first_weight must be a symmetric, positive definite {q} × {q} matrix, since psi has {q} "
        f"moment{'s' * (q > 1)} in each of {nobs} rows.{remedy}"
    )


def _is_corrected(windmeijer: Any, steps: int | str) -> bool:
    if windmeijer is None:
        return isinstance(steps, int) and steps > 1
    if not isinstance(windmeijer, bool | np.bool_):
        raise InputError(f"windmeijer must be True or False; got {windmeijer!r}.")
    if windmeijer and steps in (1, "cue"):
        raise InputError(
            f"Windmeijer's correction is for weights that come from an earlier step, and steps={steps!r} has "
            "none. Leave windmeijer= out, or use steps=2 or 'iterated'."
        )
    return bool(windmeijer)


def _require_rows_of_moments(psi: Callable[..., Any], data: Sequence[Any], init: Any) -> None:
    """Refuse a ψ that returns one vector, which is one moment or the sums of several."""
    start, layout = flatten(init)
    try:
        blocks = Psi(psi, data, layout, extra=True).blocks(start)
    except Exception:  # so the cause is another
        return
    if len(blocks) == 1 and blocks[0][1].ndim == 1 and len(start) > 1:
        raise PsiError(
            f"psi returned a single vector of {len(blocks[0][1])} values, but gmm needs a row for each "
            f"observation and a column for each of {len(start)} moments or more. {_NO_ROWS}"
        ) from None


def _verified(problem: Problem, minimum: Minimum, *, solves: bool = True) -> Root:
    """The root of the p equations UᵀLψ, which are JᵀWψ in a form that does not square the Jacobian.

    Continuous updating `solves` other equations with the same limit, so those are verified at their own root.
    """
    parts = minimum.parts
    left = parts.U.T @ minimum.whiten
    system = problem.system.restricted(left if parts.rank == problem.system.k else parts.V @ left, None)
    if solves:
        root = replace(problem, system=system).accept(minimum.beta)
    else:
        root = solve(system, minimum.beta, problem.names, nuisance=problem.nuisance)
        total, jacobian, meat, _ = root.system.sums(minimum.beta, jacobian=True, meat=True)
        inverse = Bread(-jacobian).inverse
        root = replace(root, params=minimum.beta, total=total, bread=-jacobian, inverse=inverse, meat=meat)
    if root.smoothed or root.withheld:
        raise jump_refusal()
    return root


@entry_point
def gmm(
    psi: Callable[..., Any],
    *data: Any,
    init: Any,
    steps: int | str = 2,
    names: Sequence[str] | None = None,
    weights: Any = None,
    freq: Any = None,
    fixed: Fixed | None = None,
    bounds: Bounds | None = None,
    max_iter: int | None = None,
    cluster: Any = None,
    cov: str | Covariance | None = None,
    weighting: str | Covariance | None = None,
    first_weight: Any = None,
    center: bool = False,
    windmeijer: bool | None = None,
    nuisance: Keys = (),
    withhold: bool = True,
    influence_rows: bool = False,
    given: Mapping[str, Estimate] | None = None,
    units: Any = None,
) -> GMMFit:
    r"""The generalised method of moments: minimise $\bar g^\top W \bar g$, where ḡ is the mean of ψ.

    Parameters
    ----------
    psi, *data, init, names, weights, freq, fixed, bounds, max_iter, cluster, cov, nuisance, withhold, influence_rows
        As for `fit`, but ψ may have more equations than there are parameters. The covariance is the
        sandwich of the equations GᵀWψ; `cov="model"` gives (GᵀS⁻¹G)⁻¹/n, which is never corrected.
    given, units
        As for `fit`. The errors and the J test allow for the given estimates; the weights take them as known.
    steps : int, "iterated" or "cue"
        Each step after the first takes W = S⁻¹, where S is the covariance of the moments at the last
        estimates. "iterated" repeats until they settle, and "cue" updates S continuously.
    weighting : str or covariance, optional
        What estimates S. By default the fit's covariance, without small-sample corrections.
    first_weight : array of shape (q, q), optional
        W in the first step. By default (ZᵀZ)⁻¹ where ψ is instruments Z times one residual, which is
        two-stage least squares. Otherwise each moment is divided by its own spread.
    center : bool
        Whether S is taken about the moments' mean rather than about zero.
    windmeijer : bool, optional
        Whether the influence values, and so every sandwich, allow for the estimation of W (Windmeijer, 2005).
        By default they do with two steps or any greater number. "iterated" takes True as well.

    Returns
    -------
    GMMFit
        A `Fit` with `j_test()`, `weight_matrix` and `moments`.

    Examples
    --------
    A Poisson variable has the same mean and variance.

    >>> import esteq
    >>> y = [0, 1, 1, 2, 2, 2, 3, 4, 6]
    >>> fit = esteq.gmm(lambda y, m: (y - m, (y - m) ** 2 - m), y, init=2, steps="iterated")
    >>> fit.j_test().df
    1
    """
    steps = _checked_steps(steps)
    is_corrected = _is_corrected(windmeijer, steps)
    model_based = isinstance(cov, str) and cov == "model" and cluster is None and steps != 1
    covariance = HC0() if model_based else choose(cov, cluster)
    clusters = cluster if isinstance(weighting, str) and weighting in KINDS else None
    weigher = plain_meat(covariance) if weighting is None else choose(weighting, clusters)
    found: list[tuple[Steps, list[Minimum], str]] = []

    def search(problem: Problem) -> Root:
        system, hidden = problem.system, problem.system.route.psi.hidden
        run = Steps(
            system, problem.start, problem.names, problem.bounds, problem.max_iter, problem.nuisance,
            covariance=weigher, centred=bool(center), weighed=system,
        )  # fmt: skip
        weight = _factor(first_weight, system.route.arrangement.q - hidden, system.nobs)
        if hidden and weight is not None:
            weight = holding_sums(system, problem.start, weight)
        stored = recalled(problem.names)  # with NaN in it, it is no point, and the search is repeated
        minima, words = run.run(weight, steps, None if stored is None or np.isnan(stored).any() else stored)
        found.append((run, minima, words))
        root = _verified(problem, minima[-1], solves=steps != "cue")
        return replace(root, refit=partial(replace(run, start=root.params).refit, weight, steps))

    try:
        problem = pose(
            psi, data, init, names=names, weights=weights, freq=freq, fixed=fixed, bounds=bounds,
            max_iter=max_iter, nuisance=nuisance, influence_rows=influence_rows,
            extra=True, sums=True,
        )  # fmt: skip
    except PsiError:
        _require_rows_of_moments(psi, data, init)
        raise
    with np.errstate(all="ignore"):
        root = problem.solve(search)
        run, minima, words = found[-1]
        # With as many moments as parameters, the weights have no effect to correct for.
        is_corrected &= bool(np.count_nonzero(run.weighting.used) > root.k)
        outcome = Outcome(
            root.seal(), run, minima[-1], steps != 1, is_corrected, words if isinstance(steps, int) else None
        )
        if is_corrected:
            root = corrected(root, run, minima, iterated=steps == "iterated")
    title, matched = _TITLES.get(steps, f"{steps}-step GMM"), weighting is None or model_based
    fit = GMMFit(root, problem.layout, covariance, outcome, matched=matched, title=title, withhold=withhold)
    return fit.with_cov("model", withhold=withhold) if model_based else fit
