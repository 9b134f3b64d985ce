"""Generalised estimating equations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance, Variance
from esteq.cov.cluster import KINDS
from esteq.cov.columns import are_names, several
from esteq.cov.model import Information
from esteq.cov.options import one_of
from esteq.engine.system import System
from esteq.errors import ConvergenceError, CovarianceError, InputError
from esteq.inputs.arrays import as_numbers
from esteq.models.direct import dense_design, group_codes, orthonormal, positive, take
from esteq.models.glm import starting_values
from esteq.models.regression import Regression
from esteq.models.sample import Sample, model_entry, read
from esteq.models.working_correlation import Autoregressive, Exchangeable, Independent
from esteq.solve.root import Root

if TYPE_CHECKING:
    from esteq.equations.families import Family

_CORRELATIONS = ("independence", "exchangeable", "ar1")


def _psi(
    y: Array, X: Array, D: Array, offset: Array, beta: Array, *, mean: Callable[[Array], Array]
) -> Array:
    """D holds the rows of V⁻¹ ∂μ/∂β at the estimates, which serve as instruments."""
    return D * (y - mean(X @ beta + offset))[:, None]


def _splits(units: Array, clusters: Array) -> Array:
    """Which rows differ in `units` from another row of their cluster."""
    last = np.empty(clusters.max() + 1, units.dtype)
    last[clusters] = units
    return units != last[clusters]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Clustered(System):
    """A system whose rows are known to be dependent within clusters."""

    clusters: Array

    def require_independent(self, beta: Array, units: Callable[[], Array | None]) -> None:
        codes = units()
        if codes is None or _splits(*take(self.kept, codes, self.clusters)).any():
            raise CovarianceError(
                "The rows of a GEE are dependent within its clusters, which this covariance would treat as "
                "independent. Use 'model', 'CR0' to 'CR3', or a covariance that is given these clusters or "
                "larger ones."
            )


@dataclass(frozen=True)
class _Working(Covariance):
    """(DᵀV⁻¹D)⁻¹, which is right if the working covariance is."""

    scale: float

    def units(self, root: Root) -> Array:
        assert isinstance(root.system, _Clustered)
        return root.system.clusters

    def estimate(self, root: Root) -> Variance:
        variance = Information("model", "the working covariance, taken as true").estimate(root)
        return replace(variance, matrix=self.scale * variance.matrix)


_WHOLE_CLUSTERS = (
    "a working correlation takes the rows of a cluster together. Under independence, glm with cluster= is "
    "the same model"
)


class _Solution(NamedTuple):
    beta: Array
    instruments: Array
    alpha: float
    scale: float
    working: Independent


@dataclass(frozen=True, eq=False)
class _Panel:
    """Clustered data, and the model to fit to them."""

    sample: Sample
    X: Array
    offset: Array
    clusters: Array
    time: Array | None
    family: Family
    correlation: str
    alpha: float | None

    def _working(self, kept: Array | None, weights: Array, freq: Array) -> Independent:
        if self.correlation == "independence":
            return Independent()
        clusters, time = take(kept, self.clusters, self.time)

        def refuse(rows: Array, fault: str) -> None:
            if len(rows):
                row = self.sample.rows.label(int(rows[0] if kept is None else kept[rows[0]]))
                raise InputError(f"With correlation={self.correlation!r}, {fault.format(row)}")

        refuse(
            np.flatnonzero(_splits(weights, clusters)),
            "weights must be constant within a cluster, but that of {} differs from its cluster's. Weights "
            "that vary would bias the estimates; use correlation='independence' for them.",
        )
        if self.correlation == "exchangeable":
            return Exchangeable(clusters, freq)
        working = Autoregressive(clusters, time)
        refuse(
            np.append(working.repeated, np.flatnonzero(freq > 1)),
            "a cluster has one row at each time, but the time of {} is repeated, in the data or by freq.",
        )
        return working

    def solve(self, start: Array, multipliers: Array | float = 1.0) -> _Solution:
        """Alternate a step of Fisher's scoring with the moment estimates of the scale and of α."""
        ones, link = np.ones(len(self.X)), self.family.link
        weights, freq = (ones if c is None else c for c in (self.sample.weights, self.sample.freq))
        kept = positive(weights * freq * multipliers)
        y, X, offset, weights, freq = take(
            kept, self.sample.y, self.X, self.offset, weights * multipliers, freq
        )
        working, mass = self._working(kept, weights, freq), weights * freq
        if self.alpha is not None and not working.lowest < self.alpha < 1:
            raise InputError(f"With these clusters, alpha must lie between {working.lowest:.3g} and 1.")
        Z, upper = orthonormal(
            X, self.sample.names, "is a combination of the columns before it. Leave it out."
        )
        gamma, step, pace, last = upper @ start, np.zeros(len(start)), 1.0, np.zeros(len(start))
        for _ in range(500):
            eta = Z @ gamma + offset
            mu = link.inverse(eta)
            root_precision = np.sqrt(self.family.precision(mu)) * ones[: len(y)]
            residuals, slope = (y - mu) * root_precision, link.derivative(eta) * root_precision
            if not np.isfinite(scale := float(mass @ residuals**2 / mass.sum())):
                step /= 2  # a mean is out of range
                gamma = gamma - step
                continue
            wanted = (
                working.estimate(residuals / np.sqrt(scale or 1), weights)
                if self.alpha is None
                else self.alpha
            )
            alpha = wanted if working.lowest < wanted < 1 else 0.99 * (1 if wanted > 0 else working.lowest)
            gradient = Z * slope[:, None]
            solved = working.solve(alpha, gradient)
            score, bread = (mass * residuals) @ solved, (solved * mass[:, None]).T @ gradient
            try:
                step = np.linalg.solve(bread, score)
            except np.linalg.LinAlgError:
                break
            if abs(step @ score) <= 1e-20 * scale * mass.mean() + 1e-27 * (gamma @ bread @ gamma):
                if alpha != wanted:
                    raise ConvergenceError(
                        f"The working correlation is estimated as {wanted:.3g}, which is not possible for "
                        "these clusters. Fix it with alpha=, or use correlation='independence'."
                    )
                instruments = np.zeros(self.X.shape)
                instruments[slice(None) if kept is None else kept] = (
                    solved * root_precision[:, None]
                ) @ upper
                return _Solution(np.linalg.solve(upper, gamma), instruments, alpha, scale, working)
            pace = pace / 2 if last @ score < -0.7 * abs(last @ bread @ last) else pace  # it is oscillating
            last, step = step, pace * step
            gamma = gamma + step
        raise ConvergenceError(
            "The estimates and the working correlation did not settle. Fix it with alpha=, or use "
            "correlation='independence'.",
            [np.linalg.solve(upper, gamma)],
        )

    def refit(self, start: Array, multipliers: Array) -> Array:
        with np.errstate(all="ignore"):
            return self.solve(start, multipliers).beta


class GeeFit(Regression):
    """A marginal regression for clustered rows.

    Attributes
    ----------
    alpha : float
        The working correlation: of any two rows, or for AR(1) of rows that are the median gap apart.
    scale : float
        The mean squared Pearson residual.
    """

    def __init__(self, *args: Any, solution: _Solution, **options: Any) -> None:
        super().__init__(*args, **options)
        self.alpha, self.scale = solution.alpha, solution.scale
        self._working = solution.working.describe(solution.alpha)

    def _chosen(self, cov: Any, cluster: Any) -> Covariance:
        """The kinds "CR0" to "CR3" use the model's clusters."""
        if cluster is None and _is_kind(cov):
            cluster = self._root.system.clusters  # type: ignore[attr-defined]
        return super()._chosen(cov, cluster)

    def _details(self) -> list[tuple[str, str]]:
        return [
            *super()._details(),
            ("Working correlation", f"{self._working}; scale {self.scale:.4g}"),
            ("Bread", "Liang and Zeger's DᵀV⁻¹D"),
        ]


def _is_kind(cov: Any) -> bool:
    return cov is None or (isinstance(cov, str) and cov in KINDS)


@model_entry
def gee(
    y: Any,
    X: Any,
    *,
    cluster: Any = None,
    correlation: str = "independence",
    time: Any = None,
    alpha: float | None = None,
    family: str = "gaussian",
    link: str | None = None,
    power: float | None = None,
    theta: float | None = None,
    offset: Any = None,
    weights: Any = None,
    freq: Any = None,
    cov: Any = None,
) -> GeeFit:
    r"""Generalised estimating equations: $\sum_g D_g^\top V_g^{-1} (y_g - \mu_g) = 0$.

    D is ∂μ/∂β, and V is the family's variance with a working correlation. The bread is Liang and
    Zeger's, DᵀV⁻¹D. The errors are always clustered, and hold even if the working correlation is wrong.

    Parameters
    ----------
    y, X
        An outcome and a design matrix, or a formula and a frame.
    cluster : column
        The label of each row's cluster. Rows may be in any order.
    correlation : {"independence", "exchangeable", "ar1"}
    time : column
        For "ar1", when each row was observed. Gaps may be uneven.
    alpha : float, optional
        A known working correlation. By default it is estimated as in R's geepack.
    family, link, power, theta, offset
        As in `glm`, but a negative binomial's `theta` must be given.
    weights, freq : column, optional
        Weights must be constant within a cluster, unless the correlation is "independence". `freq`
        repeats a row inside its cluster.
    cov : str or Covariance, optional
        A kind from "CR0" to "CR3", by default "CR1"; "model"; or a covariance that keeps clusters whole.

    Examples
    --------
    >>> data = {"y": [1, 2, 4, 7, 3, 9], "site": list("aabbcc")}
    >>> gee("y ~ 1", data, cluster="site", correlation="exchangeable").se.round(4)
    array([1.424])
    """
    from esteq.equations.families import family_of

    correlation = {"independent": "independence", "ar(1)": "ar1"}.get(str(correlation).lower(), correlation)
    correlation = one_of(correlation, "correlation", _CORRELATIONS)
    kind = family_of(family, link, power=power, theta=theta)
    _check_options(cluster, correlation, time, alpha, kind, formula=isinstance(y, str))
    sample = read(
        y,
        X,
        why_not_dask=_WHOLE_CLUSTERS,
        weights=weights,
        freq=freq,
        cluster=cluster if _is_kind(cov) else None,
        cov=cov,
        offset=offset,
        columns={"cluster": cluster, "time": time},
        binary=kind.name == "binomial",
        takes_offset=True,
    )
    sample.require(kind.allows(sample.y), sample.y, sample.outcome, f"{kind.rule} in the {kind.name} family")
    sample.require_finite()
    y, X, clusters = sample.y, dense_design(sample.X), group_codes(sample, "cluster")
    assert clusters is not None
    offset = np.zeros(len(y)) if sample.offset is None else sample.offset
    panel = _Panel(sample, X, offset, clusters, _times(sample), kind, correlation, alpha)

    def independent(y: Array, X: Array, offset: Array, beta: Array) -> Array:
        return X * kind.score(y, X @ beta + offset)[:, None]

    start = sample.pose(independent, (y, X, offset), starting_values(sample, kind), sample.names).solve()
    with np.errstate(all="ignore"):
        solution = panel.solve(start.params)
    psi, data = partial(_psi, mean=kind.link.inverse), (y, X, solution.instruments, offset)
    problem = sample.pose(psi, data, solution.beta, sample.names)
    root = problem.solve()
    system = _Clustered(**{f.name: getattr(root.system, f.name) for f in fields(System)}, clusters=clusters)
    root = replace(root, system=system, refit=partial(panel.refit, root.params))
    title, model = f"GEE ({kind.name}, {kind.link.name} link)", _Working(solution.scale)
    return GeeFit(
        root, problem.layout, sample, psi, data, model, title=title, link=kind.link, solution=solution
    )


def _check_options(
    cluster: Any, correlation: str, time: Any, alpha: Any, family: Family, *, formula: bool
) -> None:
    if cluster is None:
        raise InputError("gee needs cluster=, the label of each row's cluster. Without clusters, use glm.")
    if len(several("cluster", cluster)) > 1 and (formula or not are_names(cluster)):
        raise InputError(
            "A working correlation takes one column of clusters. For errors clustered in more dimensions, "
            "add cov=Cluster(first, second)."
        )
    if correlation == "ar1" and time is None:
        raise InputError(
            "correlation='ar1' needs time=, to order the rows of each cluster and show any gaps."
        )
    if alpha is not None and (correlation == "independence" or not isinstance(alpha, Real)):
        raise InputError(f"alpha= is a number, for correlation='exchangeable' or 'ar1'; got {alpha!r}.")
    if getattr(family, "theta", 1) is None:
        raise InputError("gee needs theta= for the negative binomial family. Take it from esteq.glm.")


def _times(sample: Sample) -> Array | None:
    """The times as numbers; dates are in days."""
    time = sample.columns.get("time")
    if time is None or time.dtype.kind not in "mM":
        return sample.numbers("time")
    days = as_numbers((time - time[np.argmin(np.isnat(time))]) / np.timedelta64(1, "D"), "time")
    sample.require(np.isfinite(days), days, "time", "must be known")
    return days
