"""The result of `survival`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from esteq._keywords import checks_keywords
from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.independent import HC0
from esteq.errors import CovarianceError, InputError, unknown
from esteq.limits import require_memory
from esteq.models.columns import take_each
from esteq.models.inputs.sample import Sample
from esteq.models.survival.follow_up import (
    as_probabilities,
    as_times,
    fixed_note,
    named,
    require_followed,
    time_names,
)
from esteq.models.survival.product_limit import SURVIVAL, ProductLimit
from esteq.results.display import numbers, step_plot
from esteq.results.display.sheet import MOST_ROWS, Displayed, Sheet, shown_rows
from esteq.results.estimate import Estimate
from esteq.results.frozen import Frozen
from esteq.results.hypotheses.distributions import check_level
from esteq.results.kinds.from_influence import InfluenceEstimate

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

# Except under HC0, the limits at one time take a pass over the rows. A band has them at as many times as this many
# influence values allow, which is every step up to about 3,000 rows, but at no fewer than a plot needs to look exact.
BAND_VALUES, FEWEST_BAND_TIMES = 10**7, 100
# Limits are found for several times at once: few enough for their influence values and covariance to be small.
BATCH_VALUES, FEWEST_IN_BATCH, MOST_IN_BATCH = 2**19, 8, 256
# A product of many ratios is within this of one half, if it is one half but for rounding.
HALF = 1e-9


class FollowUp(NamedTuple):
    """The rows that count."""

    time: Array
    cause: Array  # 0 if censored, and otherwise one more than the position in `causes`
    entry: Array | None
    group: Array  # the position in `groups`
    causes: tuple[Any, ...]
    groups: tuple[str, ...]


class Part(NamedTuple):
    """Some weighted sums along one curve."""

    rows: Array  # of the group, among the stored rows
    curve: ProductLimit
    state: int
    coefficients: Array  # (sums, steps)


def _refit(parts: Sequence[Part], multipliers: Array) -> Array:
    """A curve whose last rows are not in the resample stays at its last height."""
    sums = []
    for rows, curve, state, coefficients in parts:
        if not (mass := curve.mass * multipliers[rows]).any():
            raise InputError("A group is empty in this resample.")
        sums.append(coefficients @ curve.steps_under(mass).curves[state])
    return np.concatenate(sums)


def _constant(multipliers: Array) -> Array:
    return np.zeros(1)


def _spaced(first: int, last: int, most: int) -> Array:
    """The whole numbers from `first` to `last`, or as many evenly spaced ones as are allowed."""
    return np.linspace(first, last, min(most, last - first + 1)).round().astype(np.intp)


class SurvivalCurves(Frozen, Displayed, kind="SurvivalCurves"):
    """The curves of `survival`. `at` and `rmst` give estimates, which can be compared, transformed and stacked."""

    _follow_up: FollowUp
    _origin: InfluenceEstimate  # a constant, which holds the rows and the covariance for every estimate
    _formula: str
    _left_out: tuple[tuple[str, str], ...]  # lines of the display

    @classmethod
    def _of_sample(cls, follow_up: FollowUp, sample: Sample, formula: str) -> Self:
        origin = InfluenceEstimate.of(
            np.zeros(1), np.zeros((sample.rows.n, 1)), sample=sample, refit=_constant, count=1
        )
        left_out = tuple(sample.left_out())
        return cls._of(_follow_up=follow_up, _origin=origin, _formula=formula, _left_out=left_out)

    def _plain(self) -> dict[str, Any]:
        own = {"formula": self._formula, "left out": self._left_out}
        return self._follow_up._asdict() | own | {"origin": self._origin}

    @classmethod
    def _from_plain(cls, plain: dict[str, Any]) -> Self:
        follow_up = FollowUp(*(plain[name] for name in FollowUp._fields))
        return cls._of(
            _follow_up=follow_up,
            _origin=plain["origin"],
            _formula=plain["formula"],
            _left_out=plain["left out"],
        )

    @property
    def nobs(self) -> int:
        """The number of observations."""
        return self._origin.nobs

    @property
    def groups(self) -> tuple[str, ...]:
        """The name of each group."""
        return tuple(name or "all" for name in self._follow_up.groups)

    @property
    def causes(self) -> tuple[Any, ...]:
        """The values of the event that are not censoring. With more than one, the risks compete."""
        return self._follow_up.causes

    @checks_keywords
    def with_cov(
        self, cov: str | Covariance | None = None, *, cluster: Any = None, withhold: bool = True
    ) -> Self:
        """The same curves with another covariance. See `Fit.with_cov`."""
        return self._replace(_origin=self._origin.with_cov(cov, cluster=cluster, withhold=withhold))

    @cached_property
    def _curves(self) -> list[tuple[Array, ProductLimit]]:
        """For each group, its positions among the stored rows, and its curves."""
        data, (time, cause, entry, group, causes, groups) = self._origin._influence.data, self._follow_up
        (mass,) = take_each(data.kept, np.ones(data.rows.n) if data.counts is None else data.counts)
        curves = []
        for code in range(len(groups)):
            rows = np.flatnonzero(group == code)
            curve = ProductLimit(time[rows], cause[rows], take_each(rows, entry)[0], mass[rows], len(causes))
            curves.append((rows if data.kept is None else data.kept[rows], curve))
        return curves

    def _states(self, cause: Any) -> dict[int, str]:
        """The curves that `cause=` asks for, each with its part of a name."""
        if cause is None and len(self.causes) == 1:
            return {SURVIVAL: ""}
        chosen = self.causes if cause is None else list(cause) if np.ndim(cause) else [cause]
        for label in chosen or [cause]:
            if label not in self.causes:
                raise unknown("cause", label, map(str, self.causes))
        return {self.causes.index(label) + 1: f"cause = {label}" for label in chosen}

    def _sums(
        self, parts: Sequence[Part], names: Sequence[str] | None = None, title: str = ""
    ) -> InfluenceEstimate:
        point = np.concatenate([part.coefficients @ part.curve.steps.curves[part.state] for part in parts])
        values = np.zeros((self._origin._influence.data.rows.n, len(point)), order="F")
        columns = iter(values.T)
        for rows, curve, state, coefficients in parts:
            for influence in curve.influence(coefficients, state):
                next(columns)[rows] = influence
        return InfluenceEstimate.of(
            point,
            values,
            names,
            like=self._origin,
            refit=partial(_refit, parts),
            count=1,
            title=f"{title}: {self._formula}",
        )

    def _along(
        self, times: Array, states: dict[int, str], coefficients: Callable[[ProductLimit], Array], title: str
    ) -> Estimate:
        """An estimate for each group, state and time."""
        if (times < 0).any():
            raise InputError(f"The time {times.min():g} is before the start of the follow-up, at 0.")
        count, rows = len(self.groups) * len(states) * len(times), self._origin._influence.data.rows.n
        require_memory(count * max(rows, count), f"The errors of {count:,} estimates", "Ask for fewer times.")
        parts, names = [], []
        for group, (members, curve) in zip(self._follow_up.groups, self._curves, strict=True):
            has_ended = curve.steps.curves[SURVIVAL, -1] == 0  # and so it stays, at any finite time
            require_followed(times[np.isinf(times)] if has_ended else times, curve.times[-1], group)
            own = coefficients(curve)
            parts += [Part(members, curve, state, own) for state in states]
            names += [named(group, state, time) for state in states.values() for time in time_names(times)]
        sums = self._sums(parts, names, title)
        return sums._with(sums._point, _notes=(*self._warnings(), *fixed_note(~sums._fixed)))

    @checks_keywords
    def at(self, times: Any, *, cause: Any = None) -> Estimate:
        """The probability of surviving beyond each time, in each group; or the incidence of each competing cause.

        The limits are found on the scale of log(−log S), or of log(−log(1 − F)) for an incidence.

        Parameters
        ----------
        times : number or list
            None may be past a group's last follow-up, unless its curve has reached zero.
        cause : label or list, optional
            Give the cumulative incidence of these causes. For a sole cause, that is one less the survival.

        Examples
        --------
        >>> import esteq
        >>> curves = esteq.survival("Surv(t, why) ~ 1", {"t": [1, 2, 3, 4, 5], "why": [1, 2, 0, 1, 0]})
        >>> curves.at(4).names, curves.at(4).params
        (('cause = 1, time = 4', 'cause = 2, time = 4'), array([0.5, 0.2]))
        """
        points, states = as_times(times), self._states(cause)
        title = "Survival" if SURVIVAL in states else "Cumulative incidence"
        heights = self._along(points, states, lambda curve: curve.heights(curve.places(points)), title)
        return as_probabilities(heights, surviving=SURVIVAL in states)

    @checks_keywords
    def rmst(self, tau: Any, *, cause: Any = None) -> Estimate:
        """The restricted mean survival time in each group: the mean time free of any event, from 0 to `tau`.

        Parameters
        ----------
        tau : number or list
        cause : label or list, optional
            Give instead the mean time lost to these causes, which is the area under their incidence.

        Examples
        --------
        >>> import esteq
        >>> esteq.survival("Surv(t, died) ~ 1", {"t": [1, 2, 3, 4], "died": [1, 1, 1, 0]}).rmst(4).params
        array([2.5])
        """
        ends, states = as_times(tau, "tau"), {SURVIVAL: ""} if cause is None else self._states(cause)
        title = "Restricted mean survival time" if cause is None else "Restricted mean time lost"
        return self._along(ends, states, lambda curve: curve.areas(ends), title)

    # Whole curves.

    @property
    def _is_greenwood(self) -> bool:
        """Whether the covariance is HC0, under which one pass gives the error at every step."""
        return isinstance(self._origin._covariance, HC0)

    @property
    def _batch(self) -> int:
        n = self._origin._influence.data.rows.n
        return n if self._is_greenwood else int(np.clip(BATCH_VALUES // n, FEWEST_IN_BATCH, MOST_IN_BATCH))

    def _greenwood_limits(self, group: int, state: int, places: Array, level: float) -> Array:
        from scipy.special import ndtri

        (rows, curve), weights = self._curves[group], self._origin._influence.data.weights
        squares = curve.mass if weights is None else curve.mass * weights[rows]
        heights, se = curve.steps.curves[state, places], np.sqrt(curve.variances(state, squares)[places - 1])
        with np.errstate(all="ignore"):  # at 0 and 1, where there is no error
            logs = np.log(heights) if state == SURVIVAL else np.log1p(-heights)
            margin = ndtri((1 + level) / 2) * se / (np.exp(logs) * logs)
            ends = logs * np.exp([-margin, margin])
            limits = np.exp(ends) if state == SURVIVAL else -np.expm1(ends[::-1])
        return np.column_stack([se, *np.where(se > 0, limits, heights)])

    def _limits(self, group: int, state: int, places: Array, level: float) -> Array:
        """The error and the two limits at some steps of a curve, as (places, 3)."""
        if self._is_greenwood:
            return self._greenwood_limits(group, state, places, level)
        (rows, curve), found = self._curves[group], np.full((len(places), 3), np.nan)
        for start in range(0, len(places), self._batch):
            batch = slice(start, start + self._batch)
            try:
                sums = self._sums([Part(rows, curve, state, curve.heights(places[batch]))])
            except CovarianceError:  # every error is withheld, and `at` says why
                continue
            heights = as_probabilities(sums, surviving=state == SURVIVAL)
            found[batch] = np.column_stack([heights.se, heights.conf_int(level)])
        return found

    def _band(self, group: int, state: int, level: float) -> tuple[Array, Array]:
        """Some steps of a curve, or all if that is cheap, and their `_limits`."""
        most = max(BAND_VALUES // self._origin._influence.data.rows.n, FEWEST_BAND_TIMES, self._batch)
        places = _spaced(1, len(self._curves[group][1].times), most)
        return places, self._limits(group, state, places, check_level(level))

    @checks_keywords
    def to_frame(self, level: float = 0.95, *, cause: Any = None) -> pd.DataFrame:
        """Every step of every curve: group, cause, time, at_risk, events, estimate, se, lower and upper.

        `at_risk` and `events` are weighted. With over about 3,000 rows and a covariance other than HC0, the last
        three columns are filled at 100 or more evenly spaced steps of each curve, and are NaN between them.
        """
        import pandas as pd

        frames = []
        for group, (_, curve) in enumerate(self._curves):
            for state in self._states(cause):
                places, found = self._band(group, state, level)
                limits, steps = np.full((len(curve.times), 3), np.nan), curve.steps
                limits[places - 1] = found
                columns: dict[str, Any] = {"group": self.groups[group]}
                columns |= {} if state == SURVIVAL else {"cause": self.causes[state - 1]}
                columns |= {"time": curve.times, "at_risk": steps.at_risk}
                columns |= {
                    "events": steps.failures[max(state - 1, 0)],
                    "estimate": steps.curves[state, 1:],
                }
                frames.append(
                    pd.DataFrame(columns | dict(zip(("se", "lower", "upper"), limits.T, strict=True)))
                )
        return pd.concat(frames, ignore_index=True)

    @checks_keywords
    def plot(self, *, cause: Any = None, ax: Axes | None = None, level: float | None = 0.95) -> Axes:
        """Plot the curves on `ax`, or on new axes, with pointwise bands unless `level` is None. Return the axes."""
        states, lines = self._states(cause), []
        for group, (_, curve) in enumerate(self._curves):
            for state, name in states.items():
                band = None
                if level is not None:
                    places, limits = self._band(group, state, level)
                    band = curve.times[places - 1], limits[:, 1], limits[:, 2]
                label = named(self._follow_up.groups[group], name)
                lines.append(
                    step_plot.Line(label, np.append(0, curve.times), curve.steps.curves[state], band)
                )
        return step_plot.draw(lines, "Survival" if SURVIVAL in states else "Cumulative incidence", ax, level)

    def _crossing(self, group: int, side: int, first: int, last: int, level: float) -> float:
        """The time of the first of some steps at which a limit is at most one half, by narrowing a bracket."""
        curve = self._curves[group][1]
        while True:
            places = _spaced(first, last, self._batch)
            limits = self._limits(group, SURVIVAL, places, level)[:, side]
            if np.isnan(limits).any() or not (below := limits <= 0.5).any():
                return np.nan
            found = int(below.argmax())
            first, last = places[found - 1] + 1 if found else first, places[found]
            if first == last:  # a curve that has reached zero has no upper limit
                return curve.times[last - 1] if side == 1 or curve.steps.curves[SURVIVAL, last] else np.nan

    def _median(self, group: int, level: float) -> tuple[float, float, float]:
        curve = self._curves[group][1]
        heights, last = curve.steps.curves[SURVIVAL, 1:], len(curve.times)
        reached, passed = (min(int((heights > 0.5 + gap).sum()), last - 1) for gap in (HALF, -HALF))
        if heights[reached] > 0.5 + HALF:
            return np.nan, self._crossing(group, 1, 1, last, level), np.nan
        return (
            (curve.times[reached] + curve.times[passed]) / 2,  # the middle of any stretch at one half
            self._crossing(group, 1, 1, reached + 1, level),
            self._crossing(group, 2, reached + 1, last, level),
        )

    @checks_keywords
    def median(self, level: float = 0.95) -> pd.DataFrame:
        """The median time to any event in each group, as a frame: median, lower and upper.

        The limits are Brookmeyer and Crowley's: the times at which the curve's own limits reach one half. Each
        is NaN if that does not happen within the follow-up.
        """
        import pandas as pd

        rows = [self._median(group, check_level(level)) for group in range(len(self.groups))]
        return pd.DataFrame(rows, list(self.groups), ["median", "lower", "upper"])

    # The display.

    def _warnings(self) -> list[str]:
        """A note for each curve that late entry ends early."""
        return [
            f"The curve{name and ' of '}{name} ends at time {curve.times[curve.steps.surviving.argmin()]:g}, when "
            "all at risk fail, so the rows that enter later count for nothing. Start the curves at a later time: "
            "keep the rows followed beyond it, with subset=."
            for name, (_, curve) in zip(self._follow_up.groups, self._curves, strict=True)
            if not curve.steps.surviving[:-1].all()
        ]

    @cached_property
    def _display(self) -> Sheet:
        data, follow_up, compete = self._origin._influence.data, self._follow_up, len(self.causes) > 1
        states, (freq,) = len(self.causes) + 1, take_each(data.kept, data.freq)
        counts = np.bincount(follow_up.group * states + follow_up.cause, freq, len(self.groups) * states)
        rows = []
        for group in shown_rows(len(self.groups), MOST_ROWS):
            if group is None:
                rows.append(["..."])
                continue
            own = counts[group * states :][:states]
            times = [*(() if compete else self._median(group, 0.95)), self._curves[group][1].times[-1]]
            rows.append(
                [
                    self.groups[group],
                    *(f"{count:,.0f}" for count in (own.sum(), *own[1:])),
                    *(numbers.plain(time, 6) or "-" for time in times),
                ]
            )
        middle = (
            [f"Cause {label}" for label in self.causes] if compete else ["Events", "Median", "2.5%", "97.5%"]
        )
        facts = [
            ("Observations", f"{self.nobs:,}" + ("" if data.weights is None else ", weighted")),
            *self._left_out,
        ]
        title = "Aalen-Johansen cumulative incidence" if compete else "Kaplan-Meier curves"
        return Sheet(
            f"{title}: {self._formula}",
            ["", "Observations", *middle, "Last follow-up"],
            rows,
            [*facts, self._origin._covariance_fact()],
            self._warnings(),
        )

    def _sheet(self) -> Sheet:
        return self._display
