"""Estimate from more equations than parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.api.keywords import entry_point
from esteq.api.problem import Bounds, Fixed, Problem, pose
from esteq.cov.base import Covariance
from esteq.cov.choose import choose
from esteq.cov.cluster import KINDS
from esteq.cov.independent import HC0
from esteq.cov.weighting import Weighting, plain_meat
from esteq.data.arrays import NUMERIC, as_data
from esteq.errors import CovarianceError, InputError, unknown
from esteq.gmm.result import GMMFit, Minimum
from esteq.gmm.steps import Steps
from esteq.solve.root import Root
from esteq.solve.search import accept

_TITLES = {
    1: "One-step GMM",
    2: "Two-step GMM",
    "iterated": "Iterated GMM",
    "cue": "Continuously updated GMM",
}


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
        size = np.sqrt(np.diag(matrix))
        scaled = matrix / size / size[:, None]
        if np.allclose(scaled, scaled.T, atol=1e-6) and np.linalg.eigvalsh(scaled + scaled.T)[0] > 1e-14:
            return np.linalg.cholesky((scaled + scaled.T) / (2 * nobs)).T * size
    raise InputError(
        f"first_weight must be a symmetric, positive definite {q} × {q} matrix: psi has {q} moments."
    )


def _root(run: Steps, minimum: Minimum, steps: int | str) -> Root:
    """The root of the weighted equations. Continuous updating solves others, with the same limit."""
    system = run.equations(minimum)
    if steps == "cue":
        total, jacobian, meat, _ = system.sums(minimum.beta, jacobian=True, meat=True)
        return Root(system, minimum.beta, run.names, total, -jacobian, np.linalg.inv(-jacobian), meat)
    root = accept(system, minimum.beta, run.names)
    if root.smoothed or root.withheld:
        raise CovarianceError(
            "psi jumps in the parameters, and gmm needs its derivative. Smooth the jump, or use esteq.fit "
            "with as many equations as parameters."
        )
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
    influence_rows: bool = False,
) -> GMMFit:
    r"""The generalised method of moments: minimise $\bar g^\top W \bar g$, where ḡ is the mean of ψ.

    Parameters
    ----------
    psi, *data, init, names, weights, freq, fixed, bounds, max_iter, cluster, cov, influence_rows
        As for `fit`, but ψ may have more equations than there are parameters. The covariance is the
        sandwich of the equations GᵀWψ; `cov="model"` gives (GᵀS⁻¹G)⁻¹/n.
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
    efficient = isinstance(cov, str) and cov == "model" and cluster is None and steps != 1
    covariance = HC0() if efficient else choose(cov, cluster)
    clusters = cluster if isinstance(weighting, str) and weighting in KINDS else None
    rule = Weighting(
        plain_meat(covariance) if weighting is None else choose(weighting, clusters), bool(center)
    )
    found: list[tuple[Minimum, Weighting, str | None]] = []

    def search(problem: Problem) -> Root:
        system = problem.system
        run = Steps(
            system,
            problem.start,
            problem.names,
            problem.bounds,
            problem.max_iter,
            weighting=rule,
            spread=system,
        )
        weight = _factor(first_weight, system.route.arrangement.q, system.nobs)
        first, words = run.first(weight)
        minimum = run.later(first, steps)
        if steps == "cue":  # the checks of an ordinary root, jumps among them
            _root(run, first, 1)
        root = _root(run, minimum, steps)
        found.append((minimum, run.rule, words if isinstance(steps, int) else None))
        return replace(root, refit=partial(replace(run, start=root.params).refit, weight, steps))

    problem = pose(
        psi, data, init, names=names, weights=weights, freq=freq, fixed=fixed, bounds=bounds,
        max_iter=max_iter, influence_rows=influence_rows, extra=True,
    )  # fmt: skip
    root = problem.solve(search)
    minimum, rule, words = found[-1]
    title = _TITLES.get(steps, f"{steps}-step GMM")
    matched = weighting is None or efficient
    fit = GMMFit(root, problem.layout, covariance, minimum, rule, title=title, first=words, matched=matched)
    return fit.with_cov("model") if efficient else fit
