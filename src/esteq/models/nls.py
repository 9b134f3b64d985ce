"""Nonlinear least squares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.api.keywords import entry_point
from esteq.api.optimise import beside, maximise, score
from esteq.api.problem import Bounds, Fixed, pose
from esteq.cov.base import Covariance
from esteq.cov.choose import choose
from esteq.cov.model import ModelBased
from esteq.engine.delta import linearise
from esteq.engine.psi import plain
from esteq.engine.system import System
from esteq.errors import InputError
from esteq.inputs.arrays import as_data, as_numbers, read_only
from esteq.results.estimate import Estimate
from esteq.results.fit import Fit
from esteq.solve.root import Root


def _loglik(curve: Callable[..., Any], y: Array, x: Any, beta: Any) -> Array:
    return -0.5 * (y - curve(x, beta)) ** 2


def _slopes(curve: Callable[..., Any], y: Array, x: Any, beta: Any) -> Array:
    return score(lambda x, beta: curve(x, beta) + np.zeros_like(y))(x, beta)


def _gauss_newton(curve: Callable[..., Any], system: System, beta: Array) -> System:
    """A system whose rows are √w J, so that its meat is JᵀWJ."""
    rows: Any = beside(system, partial(_slopes, curve), beta, len(beta))
    if rows.weights is not None:
        rows = replace(rows, power=0.5) if rows.partitioned else replace(rows, weights=np.sqrt(rows.weights))
    return rows.projected(None if system.right is None else system.right.T, None)


def _classical(curve: Callable[..., Any], sigma2: float, root: Root) -> Array:
    """σ̂²(JᵀWJ)⁻¹, from the triangular factor of J."""

    def triangle(block: Any) -> list[Any]:
        return [np.linalg.qr(block.scores * (1 if block.freq is None else np.sqrt(block.freq)[:, None]), "r")]

    parts = _gauss_newton(curve, root.system, root.params).reduce(root.params, triangle)
    inverse = np.linalg.inv(np.linalg.qr(np.concatenate(parts), "r"))
    return sigma2 * inverse @ inverse.T


class CurveFit(Fit):
    """The result of `nls`.

    Attributes
    ----------
    rss, sigma2 : float
        The weighted sum of squared residuals, and that over n − p.
    psi, data
        `psi(*data, params)` is the gradient of the curve times the residual, for stacking.
    """

    def __init__(
        self, root: Root, layout: Any, curve: Callable[..., Any], rss: float, cov: Any, cluster: Any
    ) -> None:
        df = root.nobs - root.k
        classical = partial(_classical, curve, rss / df)
        notes = () if root.system.weights is None else ("The weights are read as precisions.",)
        model = ModelBased(classical, "σ̂²(JᵀJ)⁻¹, which assumes constant variance", df, notes)
        super().__init__(root, layout, choose(cov, cluster, model), model, title="Nonlinear least squares")
        self._curve, self.rss, self.sigma2 = curve, rss, rss / df
        self.psi, self.data = root.system.route.psi.function, root.system.route.psi.data

    @cached_property
    def fitted(self) -> Array:
        if self._root.system.partitioned:
            return self._lazy(lambda y, mean: mean)
        y, x = self.data
        return read_only(self._curve(plain(x), self._layout.unpack(self.params.copy())) + np.zeros(len(y)))

    def _lazy(self, f: Callable[[Any, Any], Any]) -> Any:
        """A function of the outcome and the curve in each row, as a Dask array."""
        curve = self._curve
        rows: Any = beside(
            self._root.system, lambda y, x, t: f(y, curve(x, t) + np.zeros_like(y)), self.params, 1
        )
        return rows.values(self.params)[:, 0]

    @cached_property
    def residuals(self) -> Array:
        if self._root.system.partitioned:
            return self._lazy(lambda y, mean: y - mean)
        return read_only(self.data[0] - self.fitted)

    def predict(self, x: Any) -> Estimate:
        """The curve at new values of `x`, with errors by the delta method."""
        value, slopes, _ = linearise(
            partial(self._curve, plain(as_data(x))), self._layout, self.params, self.se
        )
        return self._derived(value, slopes)

    def _details(self) -> list[tuple[str, str]]:
        return [*super()._details(), ("Residual SD", f"{self.sigma2**0.5:.4g}")]


@entry_point
def nls(
    f: Callable[..., Any],
    y: Any,
    x: Any,
    *,
    init: Any,
    names: Sequence[str] | None = None,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: str | Covariance | None = None,
    fixed: Fixed | None = None,
    bounds: Bounds | None = None,
    max_iter: int | None = None,
) -> CurveFit:
    r"""Fit the curve `f(x, beta)` to `y` by least squares.

    The default covariance is the sandwich with the observed bread; `cov="model"` is
    $\hat\sigma^2 (J^\top J)^{-1}$. The keywords are those of `fit`.

    Examples
    --------
    >>> import numpy as np, esteq
    >>> dose, rate = np.array([1, 2, 4, 8, 16]), np.array([3.2, 5.1, 6.6, 8.1, 8.8])
    >>> result = esteq.nls(lambda x, t: t["top"] * x / (t["half"] + x), rate, dose, init={"top": 5, "half": 1})
    >>> result.params.round(2)
    array([10.  ,  2.01])
    """
    if not callable(f):
        raise InputError(
            "nls takes the curve first, as in nls(f, y, x, init=...), where f(x, beta) is the mean."
        )
    choose(
        None if isinstance(cov, str) and cov == "model" else cov, cluster
    )  # refuse bad options before the fit
    loglik = partial(_loglik, f)
    problem = pose(
        score(loglik), (y if np.ndim(y) == 1 else as_numbers(y, "y"), x), init, names=names, weights=weights,
        freq=freq, fixed=fixed, bounds=bounds, max_iter=max_iter,
    )  # fmt: skip
    slopes = cache(partial(_gauss_newton, f, problem.system, problem.start))
    root, level = maximise(problem, loglik, 1, slopes)
    return CurveFit(root, problem.layout, f, -2 * level, cov, cluster)
