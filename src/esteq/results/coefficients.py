"""The display of estimates: a row for each, with its error, test and interval."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from esteq.errors import listing
from esteq.results import numbers
from esteq.results.sheet import Sheet, shown_rows

if TYPE_CHECKING:
    from esteq.results.estimate import Estimate


def coefficient_sheet(estimate: Estimate, level: float, most: int | None) -> Sheet:
    """The display, with at most so many rows."""
    places = shown_rows(len(estimate.params), most)
    shown = estimate[[place for place in places if place is not None]] if None in places else estimate
    facts, notes = estimate._facts(), [*estimate._notes, *estimate._variance_notes()]
    if isinstance(estimate._errors, str):
        header = ["", "Estimate"]
        rows = [
            [name, numbers.plain(value, 6)] for name, value in zip(shown.names, shown.params, strict=True)
        ]
    else:
        header, rows, reference = _table(shown, level)
        facts.insert([label for label, _ in facts].index("Covariance") + 1, ("Reference", reference))
        facts += _scale_facts(shown)
    if None in places:
        rows.insert(places.index(None), ["..."])
        notes.append(
            f"{len(estimate.params) - len(shown.params):,} rows are not shown; .summary() has them all."
        )
    return Sheet(estimate._title, header, rows, facts, notes)


def status(estimate: Estimate, place: int) -> str:
    """The word that stands in place of an error."""
    if estimate._fixed[place]:
        return "fixed"
    return "undetermined" if np.isnan(estimate.params[place]) else "withheld"


def _scale_facts(estimate: Estimate) -> list[tuple[str, str]]:
    """Each working scale and null value, and the estimates that have them."""
    if estimate._scale is None:
        return []
    groups: dict[str, list[str]] = {}
    for name, scale, null in zip(estimate.names, estimate._scale.names(), estimate.null, strict=True):
        groups.setdefault(
            f"{scale}, for the limits and the test against {numbers.plain(null, 6)}", []
        ).append(name)
    if len(groups) == 1:
        return [("Scale", *groups)]
    return [("Scale", "\n".join(f"{text}: {listing(names)}" for text, names in groups.items()))]


def _table(estimate: Estimate, level: float) -> tuple[list[str], list[list[str]], str]:
    """The header, the rows, and the reference distribution in words."""
    limits, tested = estimate.conf_int(level), ~(estimate._fixed | estimate._unknown)
    df = np.unique(estimate.df[tested] if tested.any() else estimate._variance.df)
    varied, normal = len(df) > 1, np.isinf(df).all()
    rows = []
    for i, (name, value) in enumerate(zip(estimate.names, estimate.params, strict=True)):
        if not tested[i]:
            rows.append([name, numbers.plain(value, 6), status(estimate, i)])
            continue
        text, se, lower, upper = numbers.with_limits(value, estimate.se[i], limits[i])
        test = [numbers.statistic(estimate.statistic[i]), *[f"{estimate.df[i]:.1f}"] * varied]
        rows.append([name, text, se, *test, numbers.probability(estimate.pvalues[i]), lower, upper])
    ends = [f"{50 * (1 + side * level):.6g}%" for side in (-1, 1)]
    header = ["", "Estimate", "Std. error", "z" if normal else "t", *["df"] * varied, "p", *ends]
    count = "each row's own" if varied else numbers.degrees(df[0])
    return header, rows, "normal" if normal else f"t with {count} degrees of freedom"
