"""What a Cox fit says of hazards and survival: at the baseline, for given rows, and on average."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.groups import sum_by
from esteq.errors import InputError
from esteq.limits import require_memory
from esteq.models.columns import dense_design, take_each
from esteq.models.inputs.selection import Selection
from esteq.models.prediction import scenarios
from esteq.models.survival.cox_baseline import Baseline, CoxEstimate, Derivatives
from esteq.models.survival.follow_up import (
    as_probabilities,
    as_times,
    fixed_note,
    named,
    require_followed,
    time_names,
    with_slack,
)
from esteq.results.derived.drift import UNNOTICED
from esteq.results.estimate import Estimate
from esteq.results.scales.scale import Scale

if TYPE_CHECKING:
    import pandas as pd

    from esteq.models.survival.cox import CoxFit

# Survival is zero to the last bit long before the log cumulative hazard is this large, and exp is still finite.
CERTAIN = 100.0


class Setting(NamedTuple):
    """Rows to predict for."""

    X: Array
    offset: Array | float
    strata: Array


# Strata.


def _strata_columns(fit: CoxFit) -> list[str]:
    """The names of the columns whose combinations are the strata, if they came from the frame."""
    named = {} if fit._sample.source is None else fit._sample.source.named
    return [name for name in fit._strata.levels if f"strata {name}" in named]


def _require_followed(fit: CoxFit, times: Array, strata: Array) -> None:
    """Refuse a time past the last follow-up of any of these strata."""
    cohort, used = fit._cohort, np.unique(strata)
    last = np.full(cohort.stratum.max() + 1, -np.inf)
    np.maximum.at(last, *take_each(cohort.kept, cohort.stratum, cohort.time))
    shortest = used[last[used].argmin()]
    if last[shortest] == -np.inf:
        raise InputError(
            f"The stratum {fit._strata.names[shortest]} is empty: all its rows have a weight of zero."
        )
    require_followed(times, last[shortest], fit._strata.names[shortest])


def _require_room(fit: CoxFit, count: int) -> None:
    size = count * max(len(fit._cohort.time), count)
    require_memory(size, f"The errors of {count:,} estimates", "Ask for fewer times.")


# Given rows. Their log cumulative hazards are linear in β and in the baseline's, however many rows there are.


def _beta_and_baseline(strata: Array, times: Array, reached: Array, baseline: Baseline) -> Derivatives:
    """β, and then the log cumulative hazard of each stratum at each time, or 0 where no event is `reached`."""
    (logs, shares), p = baseline.at(times), len(baseline.beta)
    by_hazard = ((baseline.strata[:, None] == strata)[:, :, None] * shares[:, None, :]).reshape(
        len(shares), -1
    )
    values = np.append(baseline.beta, np.where(reached, logs[strata], 0))
    return Derivatives(values, np.pad(by_hazard, ((0, 0), (p, 0))), np.eye(len(values), p))


def _cumulative_hazards(
    fit: CoxFit, rows: Setting, labels: Sequence[str], times: Array, *, surviving: bool
) -> Estimate:
    """The cumulative hazard of each row at each time, or its probability of surviving."""
    _require_followed(fit, times, rows.strata)
    (strata, place), (n, p) = np.unique(rows.strata, return_inverse=True), rows.X.shape
    width = p + len(strata) * len(times)
    _require_room(fit, width)
    require_memory(n * len(times) * width, "The errors of these predictions", "Ask for fewer rows or times.")
    reached = np.isfinite(fit._baseline.at(times)[0][strata])
    parts = CoxEstimate.of_fit(
        fit, partial(_beta_and_baseline, strata, times, reached), None, "Cox regression"
    )
    jacobian, moves = np.zeros((n, len(times), width)), reached[place].ravel()
    jacobian[:, :, :p] = (rows.X - fit._baseline.centre)[:, None]
    steps = np.arange(len(times))
    jacobian[np.arange(n)[:, None], steps, p + place[:, None] * len(times) + steps] = 1
    jacobian = jacobian.reshape(-1, width) * moves[:, None]
    logs = jacobian @ parts._point + np.broadcast_to(rows.offset, n).repeat(len(times))
    names = [named(label, time) for label, time in product(labels, time_names(times))]
    title = "Predicted survival" if surviving else "Cumulative baseline hazard"
    linear = parts._derived(logs, jacobian, names, title=title, notes=fixed_note(moves))
    scale = Scale.of("cloglog", logs, low=1.0, high=0.0) if surviving else Scale.of("log", logs)
    start = Scale.of("identity", np.full(len(logs), float(surviving)))
    scale = scale.where(moves, start)
    return linear._with(np.where(moves, scale.natural(logs), start.inner), _scale=scale)


def baseline_hazard(fit: CoxFit, times: Any) -> Estimate | pd.DataFrame:
    cohort, baseline = fit._cohort, fit._baseline
    if times is not None:
        strata, names = np.unique(take_each(cohort.kept, cohort.stratum)[0]), fit._strata.names
        rows = Setting(np.zeros((len(strata), cohort.X.shape[1])), 0.0, strata)
        return _cumulative_hazards(
            fit, rows, [names[code] for code in strata], as_times(times), surviving=False
        )
    import pandas as pd

    columns = {} if cohort.strata is None else {"stratum": pd.Index(fit._strata.short_names)[baseline.strata]}
    with np.errstate(over="ignore"):
        hazard = np.exp(baseline.log_cumulative - baseline.centre @ baseline.beta)
    if fit._drift is not None:
        # Along a direction that is not determined, a jump moves as the mean of its risk set does.
        means = (baseline.likelihood.means + baseline.centre) @ fit._drift.moves
        hazard[np.isin(baseline.strata, baseline.strata[(abs(means) > UNNOTICED).any(axis=1)])] = np.nan
    return pd.DataFrame(columns | {"time": baseline.times, "cumulative_hazard": hazard})


def _new_strata(fit: CoxFit, rows: Selection, strata: Any) -> Array:
    """The codes of the strata of the rows to predict for, from the keyword or else from their frame."""
    n, count = rows.rows.n, len(fit._strata.levels)
    if not count:
        if strata is not None:
            raise InputError("The model was fitted without strata, so its predictions take none.")
        return np.zeros(n, np.intp)
    if strata is None and (names := _strata_columns(fit)):
        return fit._strata.find([rows.align(name, name) for name in names], "stratum")
    if count > 1:
        raise InputError(
            "These strata are made of several columns. Put those in the new data, and leave strata= out."
        )
    if strata is None or (np.ndim(strata) and len(strata) != n):
        raise InputError(
            f"The model has strata. Pass strata=, with one label, or one for each of the {n} rows."
        )
    return fit._strata.find([rows.align(strata, "strata") if np.ndim(strata) else [strata] * n], "stratum")


def predict(fit: CoxFit, new: Any, times: Any, offset: Any, strata: Any, linear: bool) -> Estimate:
    rows = scenarios.to_predict(fit._sample, new, offset)
    X, offset, labels = dense_design(rows.X), 0.0 if rows.offset is None else rows.offset, rows.labels
    if times is None:
        eta = fit._derived(X @ fit._point + offset, X, labels, title="Log relative hazards")
        return eta if linear else eta.exp()._replace(_title="Relative hazards")
    if linear:
        raise InputError(
            "linear=True gives the log relative hazard, which is the same at all times. Leave out one."
        )
    codes = fit._strata.codes if new is None and strata is None else _new_strata(fit, rows.selection, strata)
    return _cumulative_hazards(
        fit, Setting(X, offset, codes), list(map(str, labels)), as_times(times), surviving=True
    )


# Standardised curves.


def _standardised(settings: Sequence[Setting], rows: Array, times: Array, baseline: Baseline) -> Derivatives:
    """The mean survival of some stored `rows`, in each setting of them and at each time."""
    cohort, (logs, shares) = baseline.cohort, baseline.at(times)
    mass = (cohort.weights * cohort.freq)[rows]
    if not (total := mass.sum()):
        raise InputError("None of the rows to average over is in this resample.")
    values, by_hazard, by_beta, by_row = [], [], [], np.zeros((len(cohort.time), len(settings), len(times)))
    for place, (X, offset, strata) in enumerate(settings):
        X = X - baseline.centre
        hazards = np.exp(np.minimum(logs[strata] + (X @ baseline.beta + offset)[:, None], CERTAIN))
        risks = -np.expm1(-hazards)  # which are exactly zero before the first event, and so is their mean
        risk, slopes = mass @ risks / total, -hazards * np.exp(-hazards) * (mass / total)[:, None]
        values.append(1 - risk)
        by_hazard.append(sum_by(strata, slopes, len(logs))[baseline.strata] * shares)
        by_beta.append(slopes.T @ X)
        by_row[rows, place] = (risk - risks) / total
    return Derivatives(
        np.concatenate(values), np.hstack(by_hazard), np.vstack(by_beta), by_row.reshape(len(by_row), -1)
    )


def _may_be_split(fit: CoxFit) -> bool:
    """Whether one subject could have several rows. Times cannot tell a return after a gap from a late entry."""
    cohort = fit._cohort
    if cohort.entry is None:
        return False
    entry, time = take_each(cohort.kept, cohort.entry, cohort.time)
    entry = with_slack(entry, time)
    # A subject lies inside one cluster, and a later row of theirs starts no sooner than an earlier one ends.
    for units in take_each(cohort.kept, *fit._sample.cluster_codes(fit._declared or fit._covariance)):
        first_end = np.full(units.max() + 1, np.inf)
        np.minimum.at(first_end, units, time)
        if (entry < first_end[units]).all():
            return False
    return bool(entry.max() >= time.min())


def _population(fit: CoxFit, over: Any) -> Array:
    """The positions of the rows to average over."""
    cohort = fit._cohort
    if over is None and _may_be_split(fit):
        raise InputError(
            "Some rows start after others end, so a subject may have several rows, and a mean over rows would favour "
            "those followed longest. Pass over=True if each row is a subject. Otherwise flag one row of each, as in "
            "over=~frame['id'].duplicated() on a frame that is sorted by time."
        )
    is_all = over is None or over is True
    chosen = np.arange(len(cohort.time)) if is_all else fit._sample.selection.where(over, "over")
    if not len(chosen := chosen[(cohort.weights * cohort.freq)[chosen] > 0]):
        raise InputError("The group that over= flags is empty: it is false in every row that counts.")
    return chosen


def _setting(fit: CoxFit, point: Mapping[str, Any], rows: Array) -> Setting:
    """Some of the fit's rows, with other values in some columns. Those of the strata may be among them."""
    columns, sample, strata = _strata_columns(fit), fit._sample, fit._strata.codes[rows]
    if not point.keys().isdisjoint(columns):
        if any(np.ndim(point.get(name, 0)) for name in columns):
            raise InputError(
                "at can set the strata to one value for all rows, or to each of a list of values."
            )
        present, place = np.unique(strata, return_inverse=True)
        labels = [
            [point.get(name, own[code]) for code in present] for name, own in fit._strata.labels.items()
        ]
        strata = fit._strata.find(labels, "stratum")[place]
        regressors = sample.designs["X"].encoding.variables
        point = {key: value for key, value in point.items() if key in regressors or key not in columns}
    X, offset = scenarios.setting(sample, point)
    X, offset = take_each(rows, dense_design(X), 0.0 if offset is None else offset)
    return Setting(X, offset, strata)


def standardised_survival(fit: CoxFit, times: Any, at: Mapping[str, Any] | None, over: Any) -> Estimate:
    times, rows = as_times(times), _population(fit, over)
    settings = {name: _setting(fit, point, rows) for name, point in scenarios.grid(fit._sample, at)}
    _require_followed(fit, times, np.concatenate([setting.strata for setting in settings.values()]))
    names = [named(name, time) for name, time in product(settings, time_names(times))]
    _require_room(fit, len(names))
    estimator = partial(_standardised, list(settings.values()), rows, times)
    means = CoxEstimate.of_fit(fit, estimator, names, "Standardised survival")
    note = f"Means over {len(rows):,} rows. The errors allow for the sampling of their regressors."
    return as_probabilities(
        means._with(means._point, _notes=(note, *fixed_note(~means._fixed))), surviving=True
    )
