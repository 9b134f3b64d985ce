"""Times to an event: the columns that hold them, and the times at which a curve is asked for."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import NUMERIC, as_vector
from esteq.errors import InputError
from esteq.models.inputs.sample import Sample
from esteq.models.survival.risk_sets import resolution
from esteq.results.estimate import Estimate
from esteq.results.scales.scale import Scale


def read_follow_up(sample: Sample) -> tuple[Array, Any, Array | None]:
    """The time, the event and any time of entry, from the outcome or from keywords. The event is as given."""
    outcome = sample.y.reshape(sample.rows.n, -1).T
    roles = (("time",), ("time", "event"), ("entry", "time", "event"))[len(outcome) - 1]
    columns: dict[str, Any] = dict(zip(roles, outcome, strict=True))
    for role in ("entry", "event"):
        if role in columns and role in sample.columns:
            raise InputError(f"{role} is given twice, in the outcome and as {role}=. Keep one.")
    time, event = columns["time"], columns.get("event", sample.columns.get("event"))
    if event is None:
        raise InputError(
            "Nothing says which times are events. Write 'Surv(time, event) ~ x', or pass event=."
        )
    if (levels := sample.designs["X"].levels) is not None:
        event = as_vector(levels, "event")[event.astype(np.intp)]
    if (entry := columns.get("entry", sample.numbers("entry"))) is not None:
        gap = resolution(np.append(time, entry))[: len(time)]
        sample.require(time - entry > gap, entry, "entry", "must come before the row's time")
    return time, event, entry


def as_times(times: Any, what: str = "times") -> Array:
    """One time or several, as a vector."""
    values = np.atleast_1d(times)
    if values.dtype.kind not in NUMERIC or values.ndim > 1 or not values.size or np.isnan(values).any():
        raise InputError(
            f"{what} must be a number or a list of numbers, in the units of the follow-up; got {times!r:.60}."
        )
    return values.astype(float)


def named(*parts: str) -> str:
    """The name of an estimate, such as "arm = 1, time = 365"."""
    return ", ".join(filter(None, parts))


def time_names(times: Array) -> list[str]:
    return [f"time = {time:.12g}" for time in times]


def with_slack(times: Array, clock: Array) -> Array:
    """Each time, moved past any on the `clock` that differs from it only by rounding."""
    return times + resolution(np.append(times, [clock.min(), clock.max()]))[:-2]


def require_followed(times: Array, last: float, who: str) -> None:
    """Refuse a time at which no one is left to tell what happens."""
    if (late := times > with_slack(np.array([last]), np.zeros(1))).any():
        raise InputError(
            f"The time {times[late][0]:.12g} is past the last follow-up{who and ' of '}{who}, at {last:.12g}, "
            "and the data say nothing of later times. Ask for an earlier one."
        )


def as_probabilities(estimate: Estimate, *, surviving: bool) -> Estimate:
    """Probabilities of surviving, or of an event, on the scale of the log cumulative hazard."""
    scale = Scale.around("cloglog", estimate._point, low=float(surviving), high=float(not surviving))
    return estimate._on_scale(scale.where(np.isfinite(scale.inner), estimate._working))


def fixed_note(moves: Array) -> list[str]:
    """The note for estimates of which some have no influence values."""
    note = (
        "An estimate is shown as fixed where no event has yet happened, or no one has survived. "
        "The data cannot then tell its error."
    )
    return [] if moves.all() else [note]
