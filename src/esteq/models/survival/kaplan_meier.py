"""Survival curves by group, without a model."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._types import Array
from esteq.api.keywords import entry_point
from esteq.cov.base import Covariance
from esteq.data.groups import compact
from esteq.data.labels import encode, require_distinct
from esteq.data.lazy import by_partition_refusal, holds_lazy
from esteq.errors import CovarianceError, InputError, listing, unknown
from esteq.models.columns import positive, take
from esteq.models.inputs.arguments import read
from esteq.models.inputs.sample import Sample
from esteq.models.survival.curves import FollowUp, SurvivalCurves
from esteq.models.survival.follow_up import named, read_follow_up

if TYPE_CHECKING:
    from esteq.data.formula.terms import Factor

# More codes than this are not causes. They are likely to be times, in the wrong place.
MAX_CAUSES = 30
# More curves than this come from a continuous variable.
MAX_GROUPS = 1_000

_NAMED_EVENT = re.compile(r"Surv\((?P<times>.+),\s*(?:`(?P<quoted>[^`]+)`|(?P<name>\w+))\s*\)", re.S)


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
    shared = {"weights": weights, "freq": freq, "cluster": cluster, "cov": cov, "subset": subset}
    sample, factors = _read(formula, data, {"event": event, "entry": entry}, withhold=withhold, **shared)
    if sample.covariance is None:
        raise CovarianceError(
            "These curves have no model, so leave cov='model' out. For independent rows that enter at time "
            "zero, the default errors are Greenwood's."
        )
    time, events, entry = read_follow_up(sample)
    sample.require(time >= 0, time, "time", "must be zero or more")
    kept = positive(sample.mass)
    cause, causes = _causes(take(kept, events)[0], censored)
    group, groups = _groups(sample, factors, kept, subset is None)
    time, entry = take(kept, time, entry)
    follow_up = FollowUp(time, cause, entry, group, causes, groups)
    return SurvivalCurves._of_sample(follow_up, sample, formula)


def _read(formula: str, data: Any, columns: dict[str, Any], **options: Any) -> tuple[Sample, list[Factor]]:
    """The sample, and the factors that name the groups. Those are labels, so they are not coded as regressors."""
    from formulaic.parser.algos.tokenize import tokenize

    from esteq.data.formula.encoding import factors_of
    from esteq.data.formula.frame import Frame
    from esteq.data.formula.terms import parse

    if holds_lazy(data):
        raise InputError(
            by_partition_refusal("A survival curve", "each event is compared with all the rows at risk")
        )
    frame = Frame(data)
    parsed = parse(formula, frame.names)
    if not parsed.outcomes or parsed.offsets or len(parsed.parts) > 1:
        raise InputError(
            f"Write the formula as 'Surv(time, event) ~ group', with no offset or '|'; got {formula!r}."
        )
    factors = factors_of(parsed.parts[0])
    outcome = formula[: next(t.source_start for t in tokenize(formula) if t.token.startswith("~"))]
    # An outcome is a matrix of numbers, so an event that is text is read beside it.
    match = _NAMED_EVENT.fullmatch(outcome.strip()) if columns["event"] is None else None
    event = match and (match["quoted"] or match["name"])
    if apart := event in frame.names and hasattr(frame[str(event)], "categories"):
        outcome, columns = f"Surv({match and match['times']})", columns | {"event": event}
    variables = {f"group {name}": name for f in factors if not f.fills_gaps for name in f.variables}
    sample = read(f"{outcome} ~ 1", data, columns=columns | variables, outcomes=3, **options)
    if apart and columns["entry"] is None and sample.y.shape[1:] == (2,):  # the outcome is (entry, time)
        design = replace(sample.designs["X"], y=sample.y[:, 1])
        sample = replace(sample, designs={"X": design}, columns=sample.columns | {"entry": sample.y[:, 0]})
    return sample, factors


def _plain_label(label: Any) -> Any:
    """A whole number as an int, whatever the type of its column."""
    return int(label) if isinstance(label, float) and label.is_integer() else label


def _levels(column: Any) -> tuple[Array, Any]:
    """A code for each row, and the values that occur, in order."""
    from esteq.data.formula.frame import categorise

    if column.dtype.kind in "biuf":
        groups = compact(encode(column, "labels"))
        examples = np.empty(groups.size, column.dtype)
        examples[groups.codes] = column
        return groups.codes, examples
    column = categorise(column)
    groups = compact(column.codes.astype(np.intp))
    return groups.codes, column[groups.first_rows()]


def _causes(events: Array, censored: Any) -> tuple[Array, tuple[Any, ...]]:
    """A code for each row, which is 0 if it is censored, and the label of each cause."""
    codes, found = _levels(events)
    labels = [_plain_label(label) for label in found[: MAX_CAUSES + 2].tolist()]
    odd = [x for x in labels if x != censored and (isinstance(x, float) or (isinstance(x, int) and x < 0))]
    if odd or len(labels) > MAX_CAUSES + 1:
        raise InputError(
            f"The event has the values {listing(odd or labels)}. It must be 0 for a censored time, or one of at "
            f"most {MAX_CAUSES} causes, coded 1, 2 and so on. The order is Surv(time, event)."
        )
    require_distinct(labels, "The event")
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


def _groups(
    sample: Sample, factors: list[Factor], kept: Array | None, whole_frame: bool
) -> tuple[Array, tuple[str, ...]]:
    """A code for each row that counts, and the name of each group."""
    assert sample.source is not None
    evaluated = sample.source.changed({}).evaluated(factors)
    evaluated.require_finite()
    values, codes, names = evaluated.values, np.zeros(sample.rows.n, np.intp), [""]
    for factor in factors:
        if (column := values[factor.text].column).ndim > 1:
            raise InputError(f"The term {factor.text} has several columns, so it does not name a group.")
        own, levels = _levels(column)
        plain = factor.calls is None or factor.text in (f"C({name})" for name in factor.variables)
        name = factor.variables[0] if plain else factor.text
        if whole_frame and plain:
            _require_every_level(name, levels.tolist(), sample.source.frame[name], sample.source.kept is None)
        codes, cells = (
            (own, np.arange(len(levels))) if len(names) == 1 else _levels(codes * len(levels) + own)
        )
        if len(cells) > MAX_GROUPS:
            raise InputError(
                f"{factor.text} makes {len(cells):,} groups, and the most is {MAX_GROUPS:,}. Cut a continuous "
                "variable into a few, or use esteq.cox."
            )
        if values[factor.text].is_text:
            require_distinct(levels.tolist(), repr(name))
        labels = [f"{name} = {_plain_label(level)}" for level in levels.tolist()]
        names = [named(names[cell // len(labels)], labels[cell % len(labels)]) for cell in cells]
    if kept is not None and not (sizes := np.bincount(codes := codes[kept], minlength=len(names))).all():
        raise InputError(
            f"The group {names[sizes.argmin()]} is empty: all its rows have a weight of zero. "
            "Leave it out with subset=."
        )
    return codes, tuple(names)


def _require_every_level(name: str, used: list[Any], whole: Any, complete: bool) -> None:
    """Refuse a category, or a value in the frame, that none of the complete rows has."""
    from esteq.data.formula.frame import categorise

    if complete and not hasattr(whole, "categories"):
        return
    levels = categorise(whole).categories
    if len(absent := levels[~levels.isin(used)].tolist()):
        raise InputError(
            f"The group {name} = {_plain_label(absent[0])} is empty: no complete row has that level. "
            "Leave it out with subset=, or remove the unused category from the column."
        )
