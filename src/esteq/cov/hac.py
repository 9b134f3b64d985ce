"""Rows that are dependent in time: kernel HAC, and Driscoll and Kraay's form for panels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.bandwidth import RULES, prewhiten
from esteq.cov.base import Meat, Sandwich, residual_df
from esteq.cov.kernels import KERNELS, Kernel, Series, long_run
from esteq.cov.options import one_of, positive, whole
from esteq.cov.periods import Periods, periods, require_dates_in_order
from esteq.cov.variance import NEGLIGIBLE, Variance, quadratic
from esteq.data.base import Data
from esteq.data.groups import Groups, cross
from esteq.errors import CovarianceError, InputError
from esteq.influence.base import Influence
from esteq.influence.scores import Scores
from esteq.linalg.matrices import scale_rows

_UNITS_APART = 2  # spans from the start of one unit's series to the next, so that no bandwidth joins them
_LEAST_BANDWIDTH = 1e-3  # a rule may give zero, which the kernels divide by


class HAC(Sandwich):
    r"""Heteroskedasticity- and autocorrelation-consistent covariance (Newey–West, Andrews).

    The meat is $\sum_{s,t} k(|t - s| / b)\, \psi_t \psi_s^\top$ for a kernel k and a bandwidth b.

    Parameters
    ----------
    lags : int, optional
        Short for `bandwidth=lags + 1`, so Bartlett's weights are 1 − j/(lags + 1).
    kernel : {"bartlett", "parzen", "quadratic-spectral"}
    time : column, optional
        The time of each row, for a series that is unsorted or has gaps: numbers, dates or periods.
        Without it, rows are consecutive periods. Rows that share a time are added together.
    unit : column, optional
        With `time`, the unit of each row of a panel. Rows are then paired only within a unit, and units are
        independent: the panel Newey–West.
    bandwidth : float or {"andrews", "newey-west"}, optional
        The bandwidth, or the rule that chooses it. The default, without `lags`, is Andrews' rule.
    prewhite : bool
        Whether to filter the scores by a VAR(1) first.
    adjust : bool
        Whether to multiply by n/(n−k).
    importance : sequence of float, optional
        The weight of each equation in the rule. By default all count alike, whatever their units.

    Examples
    --------
    >>> import esteq
    >>> gapped = esteq.cov.HAC(lags=1, time=[1, 2, 5, 6])
    >>> esteq.fit(lambda y, mean: y - mean, [1, 2, 4, 7], init=0, cov=gapped).se.round(4)
    array([1.287])
    """

    _label = "HAC"

    _needs_all_rows = "it pairs rows that are near in time, whichever partitions they are in"

    @checks_keywords
    def __init__(
        self,
        lags: int | None = None,
        kernel: str = "bartlett",
        time: Any = None,
        *,
        unit: Any = None,
        bandwidth: float | str | None = None,
        prewhite: bool = False,
        adjust: bool = False,
        importance: Sequence[float] | None = None,
    ) -> None:
        if lags is not None and bandwidth is not None:
            raise InputError("Pass lags= or bandwidth=, not both: lags=L is short for bandwidth=L + 1.")
        self.bandwidth: float | str
        if lags is not None:
            self.bandwidth = whole(lags, "lags", 0) + 1.0
        elif isinstance(bandwidth, str | None):
            self.bandwidth = one_of(bandwidth or "andrews", "bandwidth rule", RULES)
        else:
            self.bandwidth = positive(bandwidth, "bandwidth")
        if importance is not None and not isinstance(self.bandwidth, str):
            raise InputError("importance= guides an automatic bandwidth, so it cannot go with a fixed one.")
        self.kernel = one_of("quadratic-spectral" if kernel in ("qs", "QS") else kernel, "kernel", KERNELS)
        self.prewhite, self.adjust = bool(prewhite), bool(adjust)
        self.importance = None if importance is None else np.array(importance, float)
        if unit is not None and time is None:
            raise InputError("unit= needs time=, to order the rows of each unit and show any gaps.")
        self._hold({"time": time, "unit": unit})

    @property
    def declares_dependence(self) -> bool:
        return True

    @property
    def takes_rows_for_periods(self) -> bool:
        return not self._columns

    def units(self, influence: Influence) -> Array | None:
        return self._periods(influence.data).groups.codes if self._columns else None

    def _periods(self, data: Data) -> Periods:
        """The periods. In a panel each unit has its own, and follows the one before after a long gap."""
        found = periods(self._columns["time"], data)
        if "unit" not in self._columns:
            return found
        units = self._columns["unit"].groups(data)
        cells = cross(units, found.groups, data.kept)
        first, span = cells.first_rows(data.kept), found.steps[-1] + 1
        steps = _UNITS_APART * span * units.codes[first] + found.steps[found.groups.codes[first]]
        return Periods(cells, steps, found.unit)

    def _series(self, scores: Scores) -> tuple[Series, Groups, str]:
        """The scores in order of time, the rows of each period, and the length of one lag in words."""
        if self._columns:
            groups, steps, unit = self._periods(scores.data)
            return Series(scores.totals(groups)[0], steps), groups, unit
        require_dates_in_order(scores.data, repr(self))
        values, n = scale_rows(scores.gather(), scores.data.freq), scores.data.n
        return Series(values, np.arange(n)), Groups(np.arange(n), n), ""  # copies of a row share its time

    def meat(self, scores: Scores) -> Meat:
        series, groups, unit = self._series(scores)
        count, n = len(series.steps), scores.data.nobs
        span, is_panel = series.span, "unit" in self._columns
        if is_panel:
            span = float(periods(self._columns["time"], scores.data).steps[-1] + 1)
        if span == 1:
            raise CovarianceError(
                f"{self._label} needs two periods or more, but all rows have the same time."
            )
        if not isinstance(self.bandwidth, str) and self.bandwidth > span:
            raise CovarianceError(
                f"A bandwidth of {self.bandwidth:g} ({self.bandwidth - 1:g} lags) reaches past the whole "
                f"series of {span:g} periods, whose scores sum to zero. Use far fewer lags."
            )
        meat, bandwidth = self._long_run(series, scores, span)
        if 1 < bandwidth <= (closest := np.diff(series.steps).min()):
            raise CovarianceError(
                f"No two times are within the bandwidth of {bandwidth:.4g}: the closest are {closest:g} apart, so "
                "no autocorrelation would be allowed for. Lags are in the units of time. Number the periods so "
                "that neighbours differ by 1, or pass them as dates."
            )
        if self.adjust:
            meat *= n / residual_df(n, scores.k, "adjust=True")

        width = f"bandwidth {bandwidth:.4g}"
        if bandwidth == int(bandwidth) and KERNELS[self.kernel].reach == 1:
            width = "1 lag" if bandwidth == 2 else f"{bandwidth - 1:.0f} lags"
        parts = [
            f"{KERNELS[self.kernel].name} kernel",
            width + (f" by the {self.bandwidth.title()} rule" if isinstance(self.bandwidth, str) else ""),
            unit and f"one lag is {unit}",
            is_panel and f"within each of {self._columns['unit'].groups(scores.data).size:,} units",
            count < n and f"scores summed in {count:,} periods",
            self.prewhite and "VAR(1) prewhitening",
            "factor n/(n−k)" if self.adjust else "no small-sample factor",
        ]
        variance = Variance(meat, self._label, ", ".join(part for part in parts if part), rank=count - 1)
        return Meat(variance, [("period", groups, series.values)] if count < n else [])

    def _long_run(self, series: Series, scores: Scores, span: float) -> tuple[Array, float]:
        """The long-run variance of series that each cover `span` at most, and its bandwidth."""
        kernel, bandwidth, count = KERNELS[self.kernel], self.bandwidth, len(series.steps)
        if not (self.prewhite or isinstance(bandwidth, str)):
            return _within_units(series, kernel, bandwidth, span), bandwidth
        there = scores.own_equations(series.values.shape[1])
        if not np.array_equal(there, np.eye(len(there))):
            series = series._replace(values=series.values @ there.T)
        live, back = _live(series.values, scores, there), np.linalg.inv(there)
        if self.prewhite:
            series, colour = prewhiten(series, live)
            back = back @ colour
        if isinstance(bandwidth, str):
            varying = series if live.all() else series._replace(values=series.values[:, live])
            chosen = RULES[bandwidth](varying, kernel, self._importance(live), count) if live.any() else 1.0
            bandwidth = float(min(max(chosen, _LEAST_BANDWIDTH), span))
        return back @ _within_units(series, kernel, bandwidth, span) @ back.T, bandwidth

    def _importance(self, live: Array) -> Array | None:
        if self.importance is None:
            return None
        if self.importance.shape != live.shape or not (
            (self.importance >= 0).all() and self.importance[live].any()
        ):
            raise InputError(
                f"importance must hold {len(live)} weights of zero or more, one for each equation."
            )
        return self.importance[live]


def _within_units(series: Series, kernel: Kernel, bandwidth: float, span: float) -> Array:
    """`long_run`, unit by unit if the kernel would reach across the gaps between them."""
    if kernel.reach == 1 or series.span <= span:
        return long_run(series, kernel, bandwidth)
    starts = np.flatnonzero(np.diff(series.steps // (_UNITS_APART * span))) + 1
    parts = zip(np.split(series.values, starts), np.split(series.steps, starts), strict=True)
    return np.add.reduce([long_run(Series(*part), kernel, bandwidth) for part in parts])


def _live(values: Array, scores: Scores, there: Array) -> Array:
    """The equations that vary: they have data, and do not cancel within each period."""
    floor = NEGLIGIBLE * quadratic(there, scores.outer())
    return (np.einsum("ij,ij->j", values, values) > floor) & ~scores.deterministic(there)


class DriscollKraay(HAC):
    """Driscoll and Kraay's covariance for panels: `HAC` on the sum of ψ in each period.

    It allows any dependence between units, and needs many periods. Tests use t(T−1) for T periods.

    Parameters
    ----------
    time : column
        The time of each row: numbers, dates or periods.
    lags, kernel, bandwidth, prewhite, adjust, importance
        As for `HAC`.

    Examples
    --------
    >>> import esteq
    >>> panel = esteq.cov.DriscollKraay([1, 2, 3, 1, 2, 3], lags=1)
    >>> esteq.fit(lambda y, mean: y - mean, [1, 2, 4, 7, 3, 9], init=0, cov=panel).se.round(4)
    array([0.7307])
    """

    _label = "Driscoll-Kraay"

    @checks_keywords
    def __init__(
        self,
        time: Any,
        lags: int | None = None,
        kernel: str = "bartlett",
        *,
        bandwidth: float | str | None = None,
        prewhite: bool = False,
        adjust: bool = False,
        importance: Sequence[float] | None = None,
    ) -> None:
        if time is None:
            raise InputError("DriscollKraay needs the time of each row.")
        super().__init__(
            lags, kernel, time, bandwidth=bandwidth, prewhite=prewhite, adjust=adjust, importance=importance
        )

    def meat(self, scores: Scores) -> Meat:
        meat = super().meat(scores)
        return meat._replace(variance=replace(meat.variance, df=meat.variance.rank))
