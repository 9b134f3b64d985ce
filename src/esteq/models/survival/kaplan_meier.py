"""Survival curves by group, without a model."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.api.keywords import entry_point
from esteq.cov.base import Covariance
from esteq.data.formula.bars import split
from esteq.errors import CovarianceError, InputError, listing, unknown
from esteq.models.columns import take_each
from esteq.models.inputs.arguments import read
from esteq.models.inputs.grouping import Grouping, levels_of
from esteq.models.inputs.sample import Form, Sample
from esteq.models.survival.curves import FollowUp, SurvivalCurves
from esteq.models.survival.follow_up import read_follow_up

# More codes than this are not causes. They are likely to be times, in the wrong place.
MAX_CAUSES = 30
# More curves than this come from a continuous variable.
MAX_GROUPS = 1_000


@entry_point
def survival(
    formula: str,
    data: Any,
    *,
    event: Any = None,
    entry: Any = None,
    censored: Any = None,
    weights: Any = None,
    freq: Any = None,
    cluster: Any = None,
    cov: str | Covariance | None = None,
    subset: Any = None,
    withhold: bool = True,
) -> SurvivalCurves:
    """Kaplan–Meier curves by group, or Aalen and Johansen's cumulative incidence if risks compete.

    Parameters
    ----------
    formula : str
        Such as ``"Surv(time, event) ~ arm"``. Each combination of the values on the right is a group, and
        ``~ 1`` gives one curve. The outcome's columns are (time), (time, event) or (entry, time, event).
    data : frame
    event : column, optional
        Unless it is in the outcome. 0 marks a censored time, and each other value is a cause.
    entry : column, optional
        A row is at risk over (entry, time]. Where a subject has several rows, pass `cluster` too.
    censored : label, optional
        The value of the event that marks a censored time, if it is not 0.
    weights, freq, cluster, cov, subset, withhold
        As in `glm`, but for the covariances that need leverage or a model. With independent rows that
        enter at time zero, the default errors are Greenwood's.

    Examples
    --------
    >>> data = {"t": [1, 2, 3, 4, 2, 4, 5, 6], "died": [1, 0, 1, 0, 1, 0, 1, 1], "arm": list("aaaabbbb")}
    >>> curves = survival("Surv(t, died) ~ arm", data)
    >>> curves.at(3).params, curves.rmst(4).params
    (array([0.375, 0.75 ]), array([2.875, 3.5  ]))
    """
    if not isinstance(formula, str):
        raise InputError(
            "survival takes a formula and a frame, as in survival('Surv(time, event) ~ arm', frame)."
        )
    if len(split(formula, "|")) > 1 or "offset(" in formula:
        raise InputError(
            f"Write the formula as 'Surv(time, event) ~ group', with no offset or '|'; got {formula!r}."
        )
    sample = read(
        formula, data, Form(outcomes=3, follow_up=True, grouped=True),
        weights=weights, freq=freq, cluster=cluster, cov=cov, subset=subset, withhold=withhold,
        columns={"event": event, "entry": entry}, why_not_dask="each event is compared with all the rows at risk",
    )  # fmt: skip
    if sample.covariance is None:
        raise CovarianceError(
            "These curves have no model, so leave cov='model' out. For independent rows that enter at time "
            "zero, the default errors are Greenwood's."
        )
    time, events, entry = read_follow_up(sample)
    sample.require(time >= 0, time, "time", "must be zero or more")
    groups = _groups(sample, whole_frame=subset is None)
    time, events, entry, group = take_each(sample.counted, time, events, entry, groups.codes)
    cause, causes = _causes(events, censored)
    follow_up = FollowUp(time, cause, entry, group, causes, tuple(groups.names))
    return SurvivalCurves._of_sample(follow_up, sample, formula)


def _causes(events: Array, censored: Any) -> tuple[Array, tuple[Any, ...]]:
    """A code for each row, which is 0 if it is censored, and the label of each cause."""
    codes, labels = levels_of(events, "The event")
    odd = [x for x in labels if x != censored and (isinstance(x, float) or (isinstance(x, int) and x < 0))]
    if odd or len(labels) > MAX_CAUSES + 1:
        raise InputError(
            f"The event has the values {listing(odd or labels)}. It must be 0 for a censored time, or one of at "
            f"most {MAX_CAUSES} causes, coded 1, 2 and so on. The order is Surv(time, event)."
        )
    if censored is None and 0 not in labels and labels != [1]:
        raise InputError(
            f"The event has the values {listing(labels)}, and no 0 to mark a censored time. Say which does, as "
            f"in censored={labels[0]!r}; or pass censored=0 if these are all causes."
        )
    if censored not in (None, 0, *labels):
        raise unknown("value of the event", censored, map(str, labels))
    is_cause = np.array([label != (0 if censored is None else censored) for label in labels])
    causes = tuple(label for label, chosen in zip(labels, is_cause, strict=True) if chosen)
    return (np.cumsum(is_cause) * is_cause)[codes], causes or (1,)


def _groups(sample: Sample, *, whole_frame: bool) -> Grouping:
    assert sample.source is not None
    groups, frame = Grouping.of(sample, sample.labels("by")), sample.source.frame
    if groups.size > MAX_GROUPS:
        raise InputError(
            f"{', '.join(groups.levels)} makes {groups.size:,} groups, and the most is {MAX_GROUPS:,}. Cut a "
            "continuous variable into a few, or use esteq.cox."
        )
    groups.require_counted(sample.counts)
    for name, used in groups.levels.items():
        if not (whole_frame and name in frame.names):
            continue
        levels = getattr(frame[name], "categories", None)
        if levels is None:
            levels = () if sample.kept is None else levels_of(frame[name], name).values
        if absent := [level for level in levels if level not in used.values]:
            raise InputError(
                f"The group {name} = {absent[0]} is empty: no complete row has that level. "
                "Leave it out with subset=, or remove the unused category from the column."
            )
    return groups
