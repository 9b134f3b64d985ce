"""What a Cox fit says of hazards and survival: at the baseline, for given rows, and on average."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from esteq._types import Array
from esteq.data.arrays import as_vector
from esteq.data.groups import compact, sum_by
from esteq.errors import InputError, unknown
from esteq.limits import require_memory
from esteq.models.columns import dense_design, take
from esteq.models.inputs.grouping import STRATA
from esteq.models.prediction import scenarios
from esteq.models.survival.cox_baseline import Baseline, CoxEstimate, Derivatives, cluster_codes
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


def _strata_roles(fit: CoxFit) -> list[str]:
    """Those of the columns whose combinations are the strata."""
    return [role for role in fit._sample.columns if role.startswith(STRATA)] or ["strata"]


def _strata_columns(fit: CoxFit) -> list[str]:
    """Their names, if they came from the frame."""
    named = {} if fit._sample.source is None else fit._sample.source.named
    return [named[role] for role in _strata_roles(fit) if role in named]


def _strata_labels(fit: CoxFit, role: str = "strata") -> Array:
    """In the order of their codes."""
    return np.asarray(fit._sample.columns[role][compact(fit._cohort.stratum).first_rows()])


def _strata_names(fit: CoxFit) -> list[str]:
    if fit._cohort.strata is None:
        return [""]
    columns = zip(_strata_columns(fit) or ["stratum"], _strata_roles(fit), strict=True)
    parts = ([f"{name} = {label}" for label in _strata_labels(fit, role)] for name, role in columns)
    return [named(*stratum) for stratum in zip(*parts, strict=True)]


def _strata_codes(fit: CoxFit, columns: Sequence[Any]) -> Array:
    """From the labels in each of the columns that make the strata."""
    import pandas as pd

    known, given = (
        pd.MultiIndex.from_arrays([pd.Index(np.asarray(labels, object), object) for labels in table])
        for table in ([_strata_labels(fit, role) for role in _strata_roles(fit)], columns)
    )
    if ((codes := known.get_indexer(given)) < 0).any():
        missed = given[codes.argmin()]
        choices = (str(labels if len(labels) > 1 else labels[0]) for labels in known)
        raise unknown("stratum", missed if len(missed) > 1 else missed[0], choices)
    return codes


def _require_followed(fit: CoxFit, times: Array, strata: Array) -> None:
    """Refuse a time past the last follow-up of any of these strata."""
    cohort, used = fit._cohort, np.unique(strata)
    last = np.full(cohort.stratum.max() + 1, -np.inf)
    np.maximum.at(last, *take(cohort.kept, cohort.stratum, cohort.time))
    shortest = used[last[used].argmin()]
    if last[shortest] == -np.inf:
        raise InputError(
            f"The stratum {_strata_names(fit)[shortest]} is empty: all its rows have a weight of zero."
        )
    require_followed(times, last[shortest], _strata_names(fit)[shortest])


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
        strata, names = np.unique(take(cohort.kept, cohort.stratum)[0]), _strata_names(fit)
        rows = Setting(np.zeros((len(strata), cohort.X.shape[1])), 0.0, strata)
        return _cumulative_hazards(
            fit, rows, [names[code] for code in strata], as_times(times), surviving=False
        )
    import pandas as pd

    columns = {} if cohort.strata is None else {"stratum": _strata_labels(fit)[baseline.strata]}
    with np.errstate(over="ignore"):
        hazard = np.exp(baseline.log_cumulative - baseline.centre @ baseline.beta)
    if fit._drift is not None:
        # Along a direction that is not determined, a jump moves as the mean of its risk set does.
        means = (baseline.likelihood.means + baseline.centre) @ fit._drift.moves
        hazard[np.isin(baseline.strata, baseline.strata[(abs(means) > UNNOTICED).any(axis=1)])] = np.nan
    return pd.DataFrame(columns | {"time": baseline.times, "cumulative_hazard": hazard})


def _new_strata(fit: CoxFit, new: Any, strata: Any, n: int) -> Array:
    if fit._cohort.strata is None:
        if strata is not None:
            raise InputError("The model was fitted without strata, so its predictions take none.")
        return np.zeros(n, np.intp)
    if strata is None and new is None:
        return fit._cohort.strata
    if strata is None and (names := _strata_columns(fit)):
        scenario = scenarios._other(fit._sample, new)
        return _strata_codes(fit, take(scenario.kept, *(scenario.frame[name] for name in names)))
    if len(_strata_roles(fit)) > 1:
        raise InputError(
            "These strata are made of several columns. Put those in the new data, and leave strata= out."
        )
    if strata is None or (np.ndim(strata) and len(strata) != n):
        raise InputError(
            f"The model has strata. Pass strata=, with one label, or one for each of the {n} rows."
        )
    return _strata_codes(fit, [as_vector(strata, "strata") if np.ndim(strata) else [strata] * n])


def predict(fit: CoxFit, new: Any, times: Any, offset: Any, strata: Any, linear: bool) -> Estimate:
    X, offset, labels = scenarios.new_rows(fit._sample, new, offset)
    X, offset = dense_design(X), 0.0 if offset is None else offset
    if times is None:
        eta = fit._derived(X @ fit._point + offset, X, labels, title="Log relative hazards")
        return eta if linear else eta.exp()._replace(_title="Relative hazards")
    if linear:
        raise InputError(
            "linear=True gives the log relative hazard, which is the same at all times. Leave out one."
        )
    rows = Setting(X, offset, _new_strata(fit, new, strata, len(X)))
    return _cumulative_hazards(fit, rows, list(map(str, labels)), as_times(times), surviving=True)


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
    entry, time = take(cohort.kept, cohort.entry, cohort.time)
    entry = with_slack(entry, time)
    # A subject lies inside one cluster, and a later row of theirs starts no sooner than an earlier one ends.
    for units in cluster_codes(fit._declared or fit._covariance, fit._influence.data):
        first_end = np.full(units.max() + 1, np.inf)
        np.minimum.at(first_end, units, time)
        if (entry < first_end[units]).all():
            return False
    return bool(entry.max() >= time.min())


def _flagged(fit: CoxFit, over: Any) -> Array:
    """The positions of the rows in which `over` is true. One in which it is missing is left out, as by `subset=`."""
    import pandas as pd

    from esteq.models.inputs.from_formula import _subset

    source = fit._sample.source
    if isinstance(over, str) and source is not None and over not in source.frame.names:
        inside, _ = _subset(source.frame, over)
        over = np.zeros(source.frame.rows.n, bool)
        over[slice(None) if inside is None else inside] = True
    flags = pd.Series(fit.column(over)).dropna()
    if not flags.astype(object).isin([0, 1]).all():
        raise InputError('over must be true or false in each row, as in over="arm == 1".')
    return flags.index[flags.astype(bool)].to_numpy()


def _population(fit: CoxFit, over: Any) -> Array:
    """The positions of the rows to average over."""
    cohort = fit._cohort
    if over is None and _may_be_split(fit):
        raise InputError(
            "Some rows start after others end, so a subject may have several rows, and a mean over rows would favour "
            "those followed longest. Pass over=True if each row is a subject. Otherwise flag one row of each, as in "
            "over=~frame['id'].duplicated() on a frame that is sorted by time."
        )
    chosen = np.arange(len(cohort.time)) if over is None or over is True else _flagged(fit, over)
    if not len(chosen := chosen[(cohort.weights * cohort.freq)[chosen] > 0]):
        raise InputError("The group that over= flags is empty: it is false in every row that counts.")
    return chosen


def _settings(fit: CoxFit, at: Mapping[str, Any], rows: Array) -> dict[str, Setting]:
    """Some of the fit's rows under each combination of values. The columns of the strata may be set too."""
    columns, sample, found = _strata_columns(fit), fit._sample, {}
    names = scenarios.grid(sample, at)[0]
    choices = product(*(list(values) if np.ndim(values) else [values] for values in at.values()))
    for name, values in zip(names, choices, strict=True):
        point, strata = dict(zip(at, values, strict=True)), fit._cohort.stratum[rows]
        if not point.keys().isdisjoint(columns):
            labels = [
                [point[column]] * len(rows) if column in point else sample.columns[role][rows]
                for column, role in zip(columns, _strata_roles(fit), strict=True)
            ]
            strata, regressors = _strata_codes(fit, labels), sample.designs["X"].encoding.variables
            point = {key: value for key, value in point.items() if key in regressors or key not in columns}
        X, offset = next(scenarios.grid(sample, point)[1])
        found[name if at else ""] = Setting(
            *take(rows, dense_design(X), 0.0 if offset is None else offset), strata
        )  # type: ignore[call-arg]
    return found


def standardised_survival(fit: CoxFit, times: Any, at: Mapping[str, Any] | None, over: Any) -> Estimate:
    times, rows = as_times(times), _population(fit, over)
    settings = _settings(fit, {} if at is None else at, rows)
    _require_followed(fit, times, np.concatenate([setting.strata for setting in settings.values()]))
    names = [named(name, time) for name, time in product(settings, time_names(times))]
    _require_room(fit, len(names))
    estimator = partial(_standardised, list(settings.values()), rows, times)
    means = CoxEstimate.of_fit(fit, estimator, names, "Standardised survival")
    note = f"Means over {len(rows):,} rows. The errors allow for the sampling of their regressors."
    return as_probabilities(
        means._with(means._point, _notes=(note, *fixed_note(~means._fixed))), surviving=True
    )
