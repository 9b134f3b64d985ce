"""Minimum distance: the few parameters that best explain some estimates (Newey and McFadden, 1994, section 2.1)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.compiler.delta import differentiate
from esteq.cov.base import Covariance
from esteq.data.arrays import NUMERIC, as_data
from esteq.data.params import Layout, flatten
from esteq.errors import ConvergenceError, CovarianceError, IdentificationError, InputError, listing, unknown
from esteq.linalg.bread import Bread
from esteq.linalg.rank import SVD, square_root
from esteq.linalg.tolerances import EPS, ROUNDING
from esteq.results.estimate import Estimate
from esteq.results.hypotheses.distributions import TWO_SIDED
from esteq.results.hypotheses.test import Test
from esteq.results.hypotheses.wald import quadratic_form, referred
from esteq.results.selection import label_order

WEIGHTS = ("efficient", "diagonal", "identity")
_FLAT = 1e-8  # of the largest singular value; finite differences cannot tell less from zero
_EVALUATIONS = 500  # for each parameter; five times SciPy's default, since the tolerances are rounding
_CONVERGED = 1e-5  # in standard errors: the most that one more Gauss–Newton step may move a minimum


class MinimumDistance(Estimate, kind="MinimumDistance"):
    """Estimates by minimum distance, with `j_test()`."""

    _unfitted: Estimate | None  # the combinations of the gaps that the parameters do not move

    @checks_keywords
    def with_cov(
        self, cov: str | Covariance | None = None, *, cluster: Any = None, withhold: bool = True
    ) -> Self:
        """The same estimates, and so the same weights, under another covariance. See `Fit.with_cov`."""
        other = super().with_cov(cov, cluster=cluster, withhold=withhold)
        origin: Any = other._origin
        return self._of(**other._stored(), _unfitted=self._unfitted and self._unfitted._following(origin))

    def j_test(self) -> Test:
        """The test that the function fits. Under efficient weights it is the least distance, referred to χ² or F."""
        if (gaps := self._unfitted) is None:
            raise CovarianceError("There are as many estimates as parameters, so there is nothing to test.")
        statistic, joint = quadratic_form(gaps.params, gaps._contrast, gaps._variance)
        return referred("Test of fit", statistic, gaps.params, joint, [self._covariance_fact()], TWO_SIDED)

    def _facts(self) -> list[tuple[str, str]]:
        try:
            fit = [] if self._unfitted is None else [("Test of fit", self.j_test()._outcome())]
        except CovarianceError as error:
            fit = [("Test of fit", str(error))]
        return [*fit, *super()._facts()]

    def _plain(self) -> dict[str, Any]:
        return super()._plain() | {"unfitted": self._unfitted}

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Any:
        return super()._from_plain(plain)._replace(_unfitted=plain["unfitted"])


def _whitening(estimate: Estimate, weight: Any) -> Array:
    """L, with LᵀL the weight matrix."""
    m = len(estimate.params)
    if not isinstance(weight, str):
        matrix = np.asarray(as_data(weight))
        is_matrix = matrix.shape == (m, m) and matrix.dtype.kind in NUMERIC and np.isfinite(matrix).all()
        if not (is_matrix and (bread := Bread(matrix.astype(float))).is_symmetric and bread.is_definite):
            raise InputError(
                f"weight must be one of {listing(WEIGHTS)}, or a positive definite {m} × {m} matrix."
            )
        order = label_order(getattr(weight, "columns", ()), estimate.names) or slice(None)
        return np.linalg.cholesky(bread.matrix).T[:, order]
    if weight not in WEIGHTS:
        raise unknown("weight", weight, WEIGHTS)
    if weight == "identity":
        return np.eye(m)
    if (exact := estimate.se == 0).any():
        raise CovarianceError(
            f"{listing(np.array(estimate.names)[exact])} has no error to be weighted by. Select the others with [...]."
        )
    if weight == "diagonal":
        return np.diag(1 / estimate.se)
    root = square_root(estimate.cov, ROUNDING)
    if root.rank < m:
        raise CovarianceError(
            "The covariance of these estimates is singular, as when one follows from the others or the clusters are "
            'few, so it has no inverse to weight by. Select fewer with [...], or pass weight="diagonal".'
        )
    return root.whitening


def _in_order(layout: Layout, estimate: Estimate) -> Array:
    """Where each estimate is among the function's values: by name, if they have names."""
    m = len(estimate.params)
    if layout.size != m:
        raise InputError(
            f"The function must return a value for each of the {m} estimates, but it returned {layout.size}."
        )
    if not any(part.path or part.labels for part in layout.parts):
        return np.arange(m)
    names, keys = layout.names(), [part.path for part in layout.parts]
    if set(names) == set(estimate.names):
        return np.array([names.index(name) for name in estimate.names])
    if order := label_order(names, estimate.names):
        return np.array(order)
    spans = {part.path: np.arange(m)[part.span] for part in layout.parts}
    own = estimate._layout.parts
    if len(keys) != len(own) or any(len(spans.get(part.path, ())) != np.prod(part.shape) for part in own):
        raise InputError(
            f"The function returns {listing(names)}, but the estimates are {listing(estimate.names)}."
        )
    return np.concatenate([spans[part.path] for part in own])


def minimum_distance(
    estimate: Estimate, f: Callable[[Any], Any], init: Any, names: Sequence[str] | None, weight: Any
) -> Estimate:
    from scipy.optimize import least_squares

    if not callable(f):
        raise InputError(
            f"Give the estimates as a function of the parameters, such as lambda t: [t, t]; got {f!r}."
        )
    if estimate._unknown.any() or estimate._noise is not None:
        why = estimate._why_unknown or "Some are new observations."
        raise CovarianceError(
            f"Minimum distance needs estimates with errors. {why} Select the others with [...]."
        )
    start, layout = flatten(init)
    names, k, whiten = layout.names(names), len(start), _whitening(estimate, weight)
    order = _in_order(flatten(f(layout.unpack(start.copy())), "The function's value")[1], estimate)
    if k > len(order):
        raise IdentificationError(f"{len(order)} estimates cannot determine {k} parameters.")

    def misfit(theta: Array) -> Array:
        try:
            with np.errstate(all="ignore"):
                return whiten @ (flatten(f(layout.unpack(theta.copy())))[0][order] - estimate.params)
        except (ArithmeticError, ValueError):  # outside its domain, from which the search backs off
            return np.full(len(order), np.inf)

    def jacobian(theta: Array) -> Array:
        slopes = differentiate(f, layout, theta.copy(), np.zeros(k)).derivative[order]
        if not np.isfinite(slopes).all():
            raise ConvergenceError(
                "The function has no finite derivative here. Try another init.", [start, theta]
            )
        return whiten @ slopes

    theta = least_squares(
        misfit, start, jacobian, x_scale="jac", ftol=EPS, xtol=EPS, gtol=EPS, max_nfev=_EVALUATIONS * k
    ).x
    slopes, gaps = SVD.of_columns(jacobian(theta), _FLAT), misfit(theta)
    if slopes.rank < k:
        loose = np.array(names)[slopes.undetermined]
        raise IdentificationError(
            f"The estimates do not determine {listing(loose)}: the function's Jacobian is singular where the search "
            "ended. Remove parameters that it ignores or confounds, or try another init."
        )
    solve, rest = slopes.inverse, slopes.left_null_space
    result = estimate._derived(theta, solve @ whiten, names, title="Minimum distance")
    if (abs(solve @ gaps) > _CONVERGED * result.se + ROUNDING * abs(theta)).any():
        raise ConvergenceError(
            "The distance has no smooth minimum that was reached. Try another init.", [start, theta]
        )
    unfitted = estimate._derived(-rest @ gaps, rest @ whiten) if k < len(order) else None
    return MinimumDistance._of(**result._stored() | {"_layout": layout}, _unfitted=unfitted)


Estimate._minimum_distance = staticmethod(minimum_distance)
