"""Generalised estimating equations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from esteq._revival import recalled
from esteq._types import Array
from esteq.api.problem import Problem
from esteq.cov.base import Covariance, Variance
from esteq.cov.choose import FOR_CLUSTERS
from esteq.cov.columns import are_names, several
from esteq.cov.model import Information
from esteq.cov.options import one_of
from esteq.cov.resampling import Resampling
from esteq.data.arrays import as_numbers
from esteq.data.groups import compact
from esteq.data.labels import encode
from esteq.data.times import comparable, count_steps, spelt_dates
from esteq.errors import InputError
from esteq.influence.base import Influence, Need
from esteq.models.columns import dense_design
from esteq.models.inputs.arguments import Shared, model_entry, read
from esteq.models.inputs.sample import Form, Sample
from esteq.models.prediction.result import Regression
from esteq.models.regression.gee_panel import Panel, Solution
from esteq.models.regression.glm_start import starting_values
from esteq.models.regression.outcome import as_proportions, checked_outcome
from esteq.solve.refits import Staged
from esteq.solve.root import Root
from esteq.solve.search import solve

if TYPE_CHECKING:
    from esteq.equations.families import Family

_CORRELATIONS = ("independence", "exchangeable", "ar1")


def _psi(
    y: Array, X: Array, D: Array, offset: Array, beta: Array, *, mean: Callable[[Array], Array]
) -> Array:
    """D holds the rows of V⁻¹ ∂μ/∂β at the estimates, which serve as instruments."""
    return D * (y - mean(X @ beta + offset))[:, None]


@dataclass(frozen=True)
class _Working(Covariance):
    """(DᵀV⁻¹D)⁻¹, which is right if the working covariance is."""

    scale: float
    needs = (Need.MODEL,)

    def __repr__(self) -> str:
        return "'model'"

    def units(self, influence: Influence) -> Array | None:
        return influence.data.units

    def estimate(self, influence: Influence) -> Variance:
        variance = Information("model", "the working covariance, taken as true").estimate(influence)
        return replace(variance, matrix=self.scale * variance.matrix)


_WHOLE_CLUSTERS = (
    "a working correlation takes the rows of a cluster together. Under independence, glm with cluster= is "
    "the same model"
)


class GeeFit(Regression):
    """A marginal regression for clustered rows.

    Attributes
    ----------
    alpha : float
        The working correlation: of any two rows, or for AR(1) of rows that are the median gap apart.
    scale : float
        The mean squared Pearson residual.
    """

    def __init__(self, *args: Any, solution: Solution, **options: Any) -> None:
        super().__init__(*args, **options)
        self.alpha, self.scale = solution.alpha, solution.scale
        self._correlation = solution.working.describe(solution.alpha)
        if solution.rejected is not None:
            self._correlation += (
                f", as its estimate, {solution.rejected:.3g}, is not possible for these clusters"
            )

    @property
    def _outcome(self) -> Array:
        return as_proportions(self._sample).y

    def _chosen(self, cov: Any, cluster: Any) -> Covariance:
        """The kinds "CR0" to "CR3", and resampling that names no clusters, use the model's clusters."""
        if cluster is None and _takes_clusters(cov):
            cluster = self._root.system.data.units
        return super()._chosen(cov, cluster)

    def _details(self) -> list[tuple[str, str]]:
        return [
            *super()._details(),
            ("Working correlation", f"{self._correlation}; scale {self.scale:.4g}"),
            ("Bread", "Liang and Zeger's DᵀV⁻¹D"),
        ]


def _takes_clusters(cov: Any) -> bool:
    if isinstance(cov, Resampling):
        return cov.takes_clusters
    return cov is None or (isinstance(cov, str) and cov in FOR_CLUSTERS)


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
    trials: Any = None,
    weights: Any = None,
    freq: Any = None,
    cov: Any = None,
    **shared: Unpack[Shared],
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
        A known working correlation. By default it is estimated as in R's geepack without weights.
    family, link, power, theta, offset, trials, subset, nuisance, withhold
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
        Form(outcomes=2, binary=kind.name == "binomial", takes_offset=True),
        why_not_dask=_WHOLE_CLUSTERS,
        weights=weights,
        freq=freq,
        cluster=cluster if _takes_clusters(cov) else None,
        cov=cov,
        offset=offset,
        columns={"cluster": cluster, "time": time, "trials": trials},
        **shared,
    )
    sample = checked_outcome(sample, kind)
    sample.require_finite()
    shares, X, clusters = as_proportions(sample), dense_design(sample.X), _cluster_codes(sample)
    y, offset = shares.y, np.zeros(len(X)) if sample.offset is None else sample.offset

    def under_independence(y: Array, X: Array, offset: Array, trials: Array, beta: Array) -> Array:
        return X * (trials * kind.score(y, X @ beta + offset))[:, None]

    trials = sample.columns.get("trials", np.ones(len(y)))
    first = sample.pose(
        under_independence, (y, X, offset, trials), starting_values(shares, kind), sample.names
    )
    panel = Panel(sample, y, X, offset, clusters, _times(sample), kind, correlation, alpha)
    # The root under independence is the start, and shows what the data leave undetermined.
    independent = solve(first.system, first.start, first.names, nuisance=first.nuisance)
    solution = panel.solve(independent, known=recalled(sample.names))
    psi, data = partial(_psi, mean=kind.link.inverse), (y, X, solution.instruments, offset)
    problem = sample.pose(psi, data, solution.beta, sample.names)
    root = _verified(problem, independent, clusters)
    root = replace(root, refit=Staged(independent, partial(panel.refit, independent)))
    title, model = f"GEE ({kind.name}, {kind.link.name} link)", _Working(solution.scale)
    return GeeFit(
        root, problem.layout, sample, psi, data, model, title=title, link=kind.link, solution=solution
    )


def _verified(problem: Problem, independent: Root, clusters: Array) -> Root:
    """The root at the problem's start, in the directions that are determined under independence."""
    whole = replace(problem.system, data=replace(problem.system.data, units=clusters))
    if not independent.undetermined:
        return replace(problem, system=whole).solve(Problem.accept)
    system = whole.restricted(independent.basis.T, independent.basis)
    root = replace(problem, system=system).solve(Problem.accept)
    return replace(root, undetermined=independent.undetermined, unrestricted=whole)


def _check_options(
    cluster: Any, correlation: str, time: Any, alpha: Any, family: Family, *, formula: bool
) -> None:
    if cluster is None:
        raise InputError("gee needs cluster=, the label of each row's cluster. Without clusters, use glm.")
    if len(several("cluster", cluster)) > 1 and (formula or not are_names(cluster)):
        raise InputError(
            "A working correlation takes one column of clusters. For the combinations of several, write "
            "cluster='centre^id'. For errors that are clustered in "
            "more dimensions, add cov=Cluster(first, second)."
        )
    if correlation == "ar1" and time is None:
        raise InputError(
            "correlation='ar1' needs time=, to order the rows of each cluster and show any gaps."
        )
    if alpha is not None and (correlation == "independence" or not isinstance(alpha, Real)):
        raise InputError(f"alpha= is a number, for correlation='exchangeable' or 'ar1'; got {alpha!r}.")
    if family.lacks_theta:
        raise InputError("gee needs theta= for the negative binomial family. Take it from esteq.glm.")


def _cluster_codes(sample: Sample) -> Array:
    codes = encode(sample.columns["cluster"], "cluster")
    sample.require(
        codes >= 0, np.broadcast_to(np.nan, len(codes)), "cluster", "must have a label in every row"
    )
    return compact(np.maximum(codes, 0)).codes


def _times(sample: Sample) -> Array | None:
    """The times as numbers. Periods, whole months and numbers that spell dates count their steps; other dates, days."""
    time = sample.columns.get("time")
    if time is None:
        return None
    if time.dtype.kind not in "mM":
        return _in_steps(sample, time)
    if np.datetime_data(time.dtype)[0] in "YM":
        time = time.astype(f"{time.dtype.kind}8[D]")
    days = as_numbers((time - time[np.argmin(np.isnat(time))]) / np.timedelta64(1, "D"), "time")
    sample.require(np.isfinite(days), days, "time", "must be known")
    clock, places = np.unique(time, return_inverse=True)
    steps, step = count_steps(clock, "time")
    return steps[places].astype(float) if "month" in step else days


def _in_steps(sample: Sample, time: Any) -> Array:
    import pandas as pd

    codes, distinct = pd.factorize(np.asarray(time), sort=True)
    if len(distinct) and isinstance(distinct[0], pd.Period):
        steps = comparable(distinct, "time")
    else:
        numbers = sample.numbers("time")
        assert numbers is not None
        if (dates := spelt_dates(distinct.astype(float))) is None:
            return numbers
        steps = count_steps(dates, "time")[0]
    numbers = np.where(codes < 0, np.nan, steps[codes])
    sample.require(codes >= 0, numbers, "time", "must be known")
    return numbers
