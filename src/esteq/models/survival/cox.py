"""Cox's proportional hazards model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack, cast

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.api.problem import Problem
from esteq.compiler.plain.psi import Psi
from esteq.cov.choose import choose
from esteq.cov.cluster import KINDS, Cluster
from esteq.cov.model import Information, ModelBased
from esteq.cov.options import one_of
from esteq.data.arrays import NUMERIC, read_only
from esteq.data.base import Data
from esteq.errors import InputError
from esteq.models.base import ModelFit
from esteq.models.columns import dense_design, take_each
from esteq.models.inputs.arguments import Shared, model_entry, read
from esteq.models.inputs.grouping import Grouping
from esteq.models.inputs.keyword_columns import roles_for
from esteq.models.inputs.sample import Form, Sample
from esteq.models.survival import cox_curves
from esteq.models.survival.cox_baseline import Baseline
from esteq.models.survival.cox_proportional import proportional_hazards_test
from esteq.models.survival.cox_search import cox_root
from esteq.models.survival.cox_system import Cohort, CoxEquations
from esteq.models.survival.follow_up import read_follow_up
from esteq.models.survival.risk_sets import PartialLikelihood
from esteq.results.estimate import Estimate
from esteq.results.hypotheses.test import Test
from esteq.results.selection import one_array
from esteq.system.system import System

if TYPE_CHECKING:
    import pandas as pd

_TIES = ("efron", "breslow")
_MODEL = Information("model", "inverse information of the partial likelihood")
_NOTHING = ModelBased(lambda root: np.eye(0), "there are no coefficients")
_SMALL_STRATUM = 20  # rows on average. HC0 loses about one part in m of the variance in strata of m rows
_MANY_STRATA = 10  # enough to serve as clusters
_SETS_IGNORED = "this covariance takes their rows to be independent, so its errors are too small; use 'CR1'"


class CoxFit(ModelFit):
    """Log hazard ratios. `scores` are the score residuals.

    Attributes
    ----------
    partial_loglik : float
        The maximised log partial likelihood.
    """

    def __init__(
        self, *args: Any, problem: Problem, strata: Grouping, sets: Cluster | None, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self._strata, self._has_sets, self._declared = strata, sets is not None, self._declared or sets
        self._problem, self._equations_used = problem, cast(CoxEquations, problem.system.route)
        self._cohort, self.partial_loglik = self._equations_used.cohort, self._likelihood.loglik

    @property
    def _likelihood(self) -> PartialLikelihood:
        return self._equations_used.at(self._root.params).likelihood

    @cached_property
    def _baseline(self) -> Baseline:
        cohort = self._cohort
        X, mass = take_each(cohort.kept, cohort.X, cohort.weights * cohort.freq)
        return Baseline(cohort, self._root.params, mass @ X / mass.sum())

    @property
    def loglik(self) -> float:
        """`partial_loglik`, which serves `lr_test` as a likelihood does."""
        return self.partial_loglik

    @property
    def events(self) -> int:
        """The number of events."""
        cohort = self._cohort
        return round(cohort.freq[(cohort.event == 1) & (cohort.weights > 0)].sum())

    @property
    def _residual_df(self) -> int:
        """The events carry the information, so R's mice counts those."""
        return max(self.events - self._contrast.shape[1], 1)

    @cached_property
    def residuals(self) -> Array:
        """The martingale residuals: each row's events less its expected number."""
        return read_only(self._cohort.spread(self._likelihood.martingale))

    @checks_keywords
    def baseline_hazard(self, times: Any = None) -> Estimate | pd.DataFrame:
        """The cumulative hazard where every regressor and any offset is zero.

        Given `times`, it is an `Estimate` for each stratum and time, with limits on the log scale. Otherwise
        it is a frame of every step, without errors: stratum, time and cumulative_hazard.

        Examples
        --------
        >>> data = {"t": [1, 2, 3, 4, 5, 6], "died": [1, 1, 0, 1, 1, 1], "x": [1, 0, 1, 1, 0, 0]}
        >>> cox("Surv(t, died) ~ x", data).baseline_hazard([1, 4]).params.round(3)
        array([0.085, 0.401])
        """
        return cox_curves.baseline_hazard(self, times)

    @checks_keywords
    def predict(
        self,
        new: Any = None,
        *,
        times: Any = None,
        offset: Any = None,
        strata: Any = None,
        linear: bool = False,
    ) -> Estimate:
        """Each row's hazard relative to the baseline, exp(xβ); or its probability of surviving beyond `times`.

        Parameters
        ----------
        new : frame or matrix, optional
            A frame if the model has a formula, and otherwise rows of X. By default, the rows used.
        times : number or list, optional
            There is then an estimate for each row and time, with the row's regressors held throughout.
        offset, strata : column or one value, optional
            Those of the new rows, where the model's were not taken from the frame.
        linear : bool
            Predict xβ plus the offset.

        Examples
        --------
        >>> data = {"t": [1, 2, 3, 4, 5, 6], "died": [1, 1, 0, 1, 1, 1], "x": [1, 0, 1, 1, 0, 0]}
        >>> cox("Surv(t, died) ~ x", data).predict({"x": [0, 1]}, times=4).params.round(3)
        array([0.67, 0.31])
        """
        return cox_curves.predict(self, new, times, offset, strata, linear)

    @checks_keywords
    def survival(self, times: Any, at: Mapping[str, Any] | None = None, *, over: Any = None) -> Estimate:
        """Standardised survival: the mean probability of surviving beyond each time, had every row the values `at`.

        The errors allow for β, the baseline hazard and the sampling of the rows that are averaged. The limits
        are found on the scale of log(−log S).

        Parameters
        ----------
        times : number or list
        at : dict, optional
            A value or a list for some variables, or for the column of the strata. There is an estimate for each
            combination and time.
        over : column of flags, expression or True, optional
            Average over these rows alone: the treated, say, or the first row of each subject. It is needed where
            entry times allow a subject several rows; True then says that each row is a subject.

        Examples
        --------
        >>> data = {"t": [1, 2, 3, 4, 5, 6], "died": [1, 1, 0, 1, 1, 1], "x": [1, 0, 1, 1, 0, 0]}
        >>> cox("Surv(t, died) ~ x", data).survival(4, at={"x": [0, 1]}).names
        ('x = 0, time = 4', 'x = 1, time = 4')
        """
        return cox_curves.standardised_survival(self, times, at, over)

    @checks_keywords
    def ph_test(self, names: Any = None, *, transform: str = "km") -> Test:
        """Grambsch and Therneau's score test that hazards are proportional, against a trend in the coefficients.

        It follows the fit's covariance; under "model" it is R's `cox.zph`. The display adds each term's own test.

        Parameters
        ----------
        names : name, term or list, optional
            The coefficients to test together. By default, all.
        transform : {"km", "rank", "identity", "log"}
            The function of time in which the trend is linear.

        Examples
        --------
        >>> data = {"t": [1, 2, 3, 4, 5, 6], "died": [1, 1, 0, 1, 1, 1], "x": [1, 0, 1, 1, 0, 0]}
        >>> cox("Surv(t, died) ~ x", data, cov="model").ph_test().df
        1
        """
        return proportional_hazards_test(self, names, transform)

    def _explains(self) -> Any:
        """Adds the likelihood without regressors, so that fits with other strata or rules for ties are not compared."""
        sets, design = self._cohort.sets, self._cohort.basis[0]
        return np.append(super()._explains(), PartialLikelihood(sets, design, np.zeros(len(design))).loglik)

    def _details(self) -> list[tuple[str, str]]:
        strata = self._cohort.strata
        events = f"{self.events:,}" + ("" if strata is None else f" in {strata.max() + 1:,} strata")
        ignores_sets = self._has_sets and not (self._dependent or self._covariance.model_based)
        return [
            *super()._details(),
            *([("Matched sets", _SETS_IGNORED)] if ignores_sets else []),
            ("Events", f"{events}; ties by {'Efron' if self._cohort.efron else 'Breslow'}'s method"),
            ("Log partial likelihood", f"{self.partial_loglik:,.3f}"),
        ]


@model_entry
def cox(
    y: Any,
    X: Any,
    *,
    event: Any = None,
    entry: Any = None,
    strata: Any = None,
    ties: str = "efron",
    offset: Any = None,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: Any = None,
    **shared: Unpack[Shared],
) -> CoxFit:
    r"""Cox regression: the hazard is $\lambda_s(t) \exp(x^\top\beta)$ in stratum s.

    Each row of ψ is a score residual, $\int (x_i - \bar x(t))\,dM_i(t)$, so the default covariance
    is Lin and Wei's. `"model"` is the inverse information. Corrections for leverage are refused.
    Many small strata, such as matched sets, are also the clusters, unless `cluster` is given.

    Parameters
    ----------
    y, X
        A formula such as ``"Surv(time, event) ~ age + sex"`` and a frame; or the times and a matrix
        without an intercept. The outcome's columns are (time), (time, event) or (entry, time, event).
    event : column, optional
        1 for an event and 0 for a censored time, unless it is in the outcome.
    entry : column, optional
        A row is at risk over (entry, time]. Where a subject has several rows, pass `cluster` too.
    strata : column, or names of columns, optional
        Labels of the groups that have a baseline hazard of their own.
    ties : {"efron", "breslow"}
    offset, weights, freq, cluster, cov, subset, nuisance, withhold
        As in `glm`. Weights and `freq` also count inside the risk sets.

    Examples
    --------
    >>> data = {"t": [1, 2, 3, 4, 5, 6], "died": [1, 1, 0, 1, 1, 1], "x": [1, 0, 1, 1, 0, 0]}
    >>> cox("Surv(t, died) ~ x", data).params.round(4)
    array([1.0731])
    """
    ties = one_of(ties, "method for ties", _TIES)
    columns = {
        "event": event,
        "entry": entry,
        **roles_for("strata", strata, "stratum", formula=isinstance(y, str)),
    }
    needs_sets = cluster is None and isinstance(cov, str) and cov in KINDS
    sample = read(
        y, X, Form(outcomes=3, follow_up=True, intercept=False, takes_offset=True),
        weights=weights, freq=freq, cluster=cluster, cov=None if needs_sets else cov, offset=offset, columns=columns,
        why_not_dask="each event is compared with all the rows still at risk", **shared,
    )  # fmt: skip
    sample.require_finite()
    groups = Grouping.of(sample, sample.labels("strata"))
    cohort = _cohort(sample, None if strata is None else groups.codes, ties == "efron")
    sets = _matched_sets(sample, cohort, groups) if cluster is None else None
    if needs_sets or (sets is not None and not (sample.covariance and sample.covariance.columns)):
        covariance = sets if cov is None else choose(cov, None, _MODEL, sets)
        sample = replace(sample, covariance=covariance and sample.resolve(covariance))
    data, start = (cohort.time, cohort.event, cohort.X), np.zeros(cohort.X.shape[1])
    layout = one_array(start.shape)
    psi = Psi(cohort.psi, data, layout)
    psi.index = sample.rows.index
    equations = CoxEquations(cohort, psi)
    system = System(equations, Data(sample.rows, sample.weights, sample.freq), influence_rows=True)
    nuisance = np.zeros(len(start), bool)
    for key in sample.nuisance:
        nuisance[layout.locate(key, sample.names)] = True
    problem = Problem(system, start, layout, sample.names, nuisance=nuisance)
    root = cox_root(problem)
    model = _MODEL if sample.names else _NOTHING
    return CoxFit(
        root, layout, sample, cohort.psi, data, model, title="Cox regression", problem=problem, strata=groups,
        sets=sets,
    )  # fmt: skip


def _matched_sets(sample: Sample, cohort: Cohort, groups: Grouping) -> Cluster | None:
    """The strata as clusters, if they are many and small.

    The score residuals of a small stratum are correlated: in matched pairs, HC0 is half of the true variance.
    """
    sizes = np.bincount(cohort.stratum, cohort.freq * (cohort.weights > 0))
    sizes = sizes[np.bincount(cohort.stratum, cohort.event * cohort.freq * cohort.weights) > 0]
    if len(sizes) < _MANY_STRATA or sizes.mean() >= _SMALL_STRATUM:
        return None
    # By their labels, so that a stack can match them to another fit's.
    first, *others = sample.labels("strata").values()
    return Cluster(np.array(groups.names)[groups.codes] if others else first)


def _cohort(sample: Sample, strata: Array | None, efron: bool) -> Cohort:
    """The sample's columns, checked."""
    time, event, entry = read_follow_up(sample)
    if event.dtype.kind not in NUMERIC:
        raise InputError(
            f"The event holds text, such as {str(event[0])!r}. Name the event, as in Surv(time, status == 'dead')."
        )
    event = event.astype(float, copy=False)
    remedy = "Code an event as 1 and a censored time as 0, as in Surv(time, status == 2)."
    sample.require((event == 0) | (event == 1), event, "event", "must be 0 or 1", remedy)
    X = dense_design(sample.X)
    return Cohort(time, event, X, entry, strata, sample.shift, *sample.weights_and_freq, efron, sample.names)
