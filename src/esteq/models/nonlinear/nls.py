"""Nonlinear least squares."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.api.keywords import entry_point
from esteq.api.optimise import maximise, score
from esteq.api.problem import Bounds, Fixed, Keys, pose
from esteq.compiler.transforms.gradient import Gradient, Values
from esteq.cov.base import Covariance
from esteq.cov.choose import choose
from esteq.cov.model import ModelBased
from esteq.data.arrays import as_numbers, read_only
from esteq.data.lazy import if_at_hand
from esteq.errors import InputError
from esteq.influence.root import require_unchanged
from esteq.linalg.matrices import scale_rows
from esteq.models.least_squares import stable_inverse_root
from esteq.models.nonlinear.nls_columns import matched
from esteq.results.estimate import Estimate
from esteq.results.fit import Fit
from esteq.solve.gauss_newton import squares
from esteq.solve.root import Root
from esteq.system.system import Block, System

# The same arithmetic is repeated, so only the order of a sum can differ. The sum of squares is flat at its
# minimum, and would hide a change in the curve behind any looser tolerance.
SAME_RSS = 1e-12


def _loglik(curve: Callable[..., Any], y: Array, x: Any, beta: Any) -> Array:
    return -0.5 * (y - curve(x, beta)) ** 2


def _mean(curve: Callable[..., Any], y: Array, x: Any, beta: Any) -> Array:
    return curve(x, beta) + np.zeros_like(y)


def _residual(curve: Callable[..., Any], y: Array, x: Any, beta: Any) -> Array:
    return y - curve(x, beta)


def _slopes(curve: Callable[..., Any], system: System, beta: Array) -> System:
    """A system whose rows are √w J, so that its meat is JᵀWJ. It records the curve again."""
    rows = system.companion(score(partial(_mean, curve)), beta, len(beta))
    rows = replace(rows, data=rows.data.with_root_weights())
    return rows.restricted(None if system.right is None else system.right.T, None)


def _require_same_curve(curve: Callable[..., Any], rss: float, root: Root) -> None:
    """Refuse a curve that no longer fits the data as it did, as when it reads a variable of a loop."""
    now = -2 * root.system.companion(Values(partial(_loglik, curve)), root.params, 1).total(root.params)[0]
    if not abs(now - rss) <= SAME_RSS * rss:
        raise InputError(
            f"The curve or its data have changed since the fit: the sum of squares at the estimates was "
            f"{rss:.10g} and is now {now:.10g}. Bind any variable that changes, as in "
            "lambda x, b, power=power: ..., pass a copy of any array that you mean to change, and fit again."
        )


def _classical(curve: Callable[..., Any], rss: float, df: int, root: Root) -> Array:
    """σ̂²(JᵀWJ)⁻¹; from the triangular factor of J, unless the record of the fit gives its square accurately."""

    def triangle(block: Block) -> list[Any]:
        return [np.linalg.qr(scale_rows(block.scores, None if block.freq is None else block.freq**0.5), "r")]

    system, beta, half = root.system, root.params, None
    require_unchanged(root)
    if system.route.name == "factored":
        psi: Any = system.route.psi
        values = system.companion(psi.function.values, beta, 1)
        found = if_at_hand(lambda: squares(system, values, beta, psi.data[0]))
        half = None if found is None or found.unresolved else stable_inverse_root(found.curvature)
    if half is None:
        _require_same_curve(curve, rss, root)
        half = np.linalg.inv(
            np.linalg.qr(np.concatenate(_slopes(curve, system, beta).reduce(beta, triangle)), "r")
        )
    return rss / df * half @ half.T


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
        self,
        root: Root,
        layout: Any,
        curve: Callable[..., Any],
        rss: float,
        cov: Any,
        cluster: Any,
        withhold: bool,
    ) -> None:
        if (df := root.nobs - root.k) < 1:
            raise InputError(
                f"There are {root.nobs} rows and {root.k} parameters: no more rows than parameters. Standard "
                "errors need more rows; use more data or a smaller model."
            )
        classical = partial(_classical, curve, rss, df)
        notes = () if root.system.data.weights is None else ("The weights are read as precisions.",)
        model = ModelBased(classical, "σ̂²(JᵀJ)⁻¹, which assumes constant variance", df, notes)
        super().__init__(
            root,
            layout,
            choose(cov, cluster, model),
            model,
            title="Nonlinear least squares",
            withhold=withhold,
        )
        self._curve, self.rss, self.sigma2 = curve, rss, rss / df
        self.psi, self.data = root.system.route.psi.function, root.system.route.psi.data

    @cached_property
    def fitted(self) -> Array:
        return self._by_row(partial(_mean, self._curve))

    @cached_property
    def residuals(self) -> Array:
        return self._by_row(partial(_residual, self._curve))

    def _by_row(self, function: Callable[..., Any]) -> Any:
        """A function of the data and the estimates in every row, which stays lazy for Dask data."""
        root = self._root
        _require_same_curve(self._curve, self.rss, root)
        values = root.system.companion(function, root.params, 1).values(root.params)[:, 0]
        return read_only(values) if isinstance(values, np.ndarray) else values

    def predict(self, x: Any) -> Estimate:
        """The curve at new values of `x`, with errors by the delta method.

        The columns of a frame are matched by name.
        """
        _require_same_curve(self._curve, self.rss, self._root)
        new = matched(x, getattr(self.data[1], "columns", None))
        return self.transform(partial(self._curve, new))._replace(_title="Predictions")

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
    nuisance: Keys = (),
    withhold: bool = True,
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
    _require_curve(f)
    # Refuse bad options before the fit.
    choose(None if isinstance(cov, str) and cov == "model" else cov, cluster)
    psi = Gradient(partial(_loglik, f))
    problem = pose(
        psi, (y if np.ndim(y) == 1 else as_numbers(y, "y"), x), init, names=names, weights=weights,
        freq=freq, fixed=fixed, bounds=bounds, max_iter=max_iter, nuisance=nuisance,
    )  # fmt: skip
    # Only y is random, so a curve may mix the rows of x, as an ODE's does.
    if problem.system.route.name == "numeric":
        problem = replace(problem, system=replace(problem.system, influence_rows=True))
    root, level = maximise(problem, psi.values, 1, is_least_squares=True)
    return CurveFit(root, problem.layout, f, -2 * level, cov, cluster, withhold)


def _require_curve(f: Any) -> None:
    if not callable(f):
        raise InputError(
            "nls takes the curve first, as in nls(f, y, x, init=...), where f(x, beta) is the mean."
        )
    try:
        arguments = inspect.signature(f).parameters.values()
    except (TypeError, ValueError):  # a compiled function may not tell
        return
    needed = [a.name for a in arguments if a.kind <= a.POSITIONAL_OR_KEYWORD and a.default is a.empty]
    if len(needed) > 2:
        raise InputError(
            "The curve takes its parameters one by one, as for SciPy's curve_fit, but nls passes them "
            "together, as f(x, beta). Pass lambda x, beta: f(x, *beta), and note that y comes before x."
        )
