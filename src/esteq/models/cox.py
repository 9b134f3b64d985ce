"""Cox's proportional hazards model."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Unpack

import numpy as np

from esteq._types import Array
from esteq.api.problem import Problem
from esteq.compiler.psi import Psi
from esteq.cov.model import Information
from esteq.cov.options import one_of
from esteq.data.arrays import read_only
from esteq.data.base import Data
from esteq.data.params import flatten
from esteq.errors import InputError
from esteq.models.arguments import Shared, model_entry, read
from esteq.models.base import ModelFit
from esteq.models.columns import dense_design, group_codes
from esteq.models.cox_search import cox_root
from esteq.models.cox_system import Cohort, CoxEquations
from esteq.models.risk_sets import resolution
from esteq.models.sample import Sample
from esteq.system.system import System

_TIES = ("efron", "breslow")
_MODEL = Information("model", "inverse information of the partial likelihood")


class CoxFit(ModelFit):
    """Log hazard ratios. `scores` are the score residuals.

    Attributes
    ----------
    partial_loglik : float
        The maximised log partial likelihood.
    """

    def __init__(self, *args: Any, cohort: Cohort, partial_loglik: float, **options: Any) -> None:
        super().__init__(*args, **options)
        self._cohort, self.partial_loglik = cohort, partial_loglik

    @property
    def loglik(self) -> float:
        """`partial_loglik`, which serves `lr_test` as a likelihood does."""
        return self.partial_loglik

    @property
    def events(self) -> int:
        """The number of events."""
        cohort = self._cohort
        return round(cohort.freq[(cohort.event == 1) & (cohort.weights > 0)].sum())

    @cached_property
    def residuals(self) -> Array:
        """The martingale residuals: each row's events less its expected number."""
        return read_only(self._cohort.spread(self._cohort.at(self._root.params).martingale))

    def _details(self) -> list[tuple[str, str]]:
        strata = self._cohort.strata
        events = f"{self.events:,}" + ("" if strata is None else f" in {strata.max() + 1:,} strata")
        return [
            *super()._details(),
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

    Parameters
    ----------
    y, X
        A formula such as ``"Surv(time, event) ~ age + sex"`` and a frame; or the times and a matrix
        without an intercept. The outcome's columns are (time), (time, event) or (entry, time, event).
    event : column, optional
        1 for an event and 0 for a censored time, unless it is in the outcome.
    entry : column, optional
        A row is at risk over (entry, time]. Where a subject has several rows, pass `cluster` too.
    strata : column, optional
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
    sample = read(
        y,
        X,
        why_not_dask="each event is compared with all the rows still at risk",
        weights=weights,
        freq=freq,
        cluster=cluster,
        cov=cov,
        offset=offset,
        columns={"event": event, "entry": entry, "strata": strata},
        intercept=False,
        outcomes=3,
        takes_offset=True,
        **shared,
    )
    sample.require_finite()
    cohort = _cohort(sample, ties == "efron")
    data, (start, layout) = (cohort.time, cohort.event, cohort.X), flatten(np.zeros(cohort.X.shape[1]))
    psi = Psi(cohort.psi, data, layout)
    psi.index = sample.rows.index
    equations = CoxEquations(cohort, psi)
    system = System(equations, Data(sample.rows, sample.weights, sample.freq), influence_rows=True)
    nuisance = np.zeros(len(start), bool)
    for key in sample.nuisance:
        nuisance[layout.locate(key, sample.names)] = True
    root = cox_root(Problem(system, start, layout, sample.names, nuisance=nuisance))
    extras: dict[str, Any] = {"cohort": cohort, "partial_loglik": equations.at(root.params).objective}
    return CoxFit(root, layout, sample, cohort.psi, data, model=_MODEL, title="Cox regression", **extras)


def _cohort(sample: Sample, efron: bool) -> Cohort:
    """The sample's columns, checked."""
    outcome = sample.y.reshape(sample.rows.n, -1).T
    roles = (("time",), ("time", "event"), ("entry", "time", "event"))[len(outcome) - 1]
    columns: dict[str, Any] = dict(zip(roles, outcome, strict=True))
    for role in ("entry", "event"):
        if role in columns and role in sample.columns:
            raise InputError(f"{role} is given twice, in the outcome and as {role}=. Keep one.")
        columns.setdefault(role, sample.numbers(role))
    time, event, entry = columns["time"], columns["event"], columns["entry"]
    if event is None:
        raise InputError(
            "cox needs to know which times are events. Write 'Surv(time, event) ~ x', or pass event=."
        )
    remedy = "Code an event as 1 and a censored time as 0, as in Surv(time, status == 2)."
    sample.require((event == 0) | (event == 1), event, "event", "must be 0 or 1", remedy)
    if entry is not None:
        gap = resolution(np.append(time, entry))[: len(time)]
        sample.require(time - entry > gap, entry, "entry", "must come before the row's time")
    X, strata = dense_design(sample.X), group_codes(sample, "strata")
    return Cohort(time, event, X, entry, strata, sample.shift, *sample.weights_and_freq, efron, sample.names)
