"""The display of estimates: a row for each, with its error, test and interval."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq.cov.few_units import few_units_note
from esteq.errors import CovarianceError, listing
from esteq.results.display import numbers
from esteq.results.display.sheet import MOST_ROWS, Sheet, shown_rows
from esteq.results.scales.scale import CLOGLOG
from esteq.results.selection import term_of

if TYPE_CHECKING:
    from esteq.results.estimate import Estimate

_SHORT_DISPLAY = 20  # rows, which fit on a screen with the lines under them
_MANY_LEVELS = 9  # a factor with more coefficients than this is seldom read level by level


def coefficient_sheet(estimate: Estimate, level: float, most: int | None) -> Sheet:
    """The display, with at most so many rows."""
    unfolded, folded = (range(len(estimate.params)), []) if most is None else _folded(estimate)
    places = [None if row is None else unfolded[row] for row in shown_rows(len(unfolded), most)]
    whole = len(places) == len(estimate.params) and None not in places
    shown = estimate if whole else estimate[[place for place in places if place is not None]]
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
        notes.append(f"{len(unfolded) - len(shown.params):,} rows are not shown; .summary() has them all.")
    if folded:
        facts.insert(0, ("Not shown", f"{', '.join(folded)}; .summary() has them all"))
    return Sheet(estimate._title, header, rows, facts, notes)


def _folded(estimate: Estimate) -> tuple[Sequence[int], list[str]]:
    """The rows that a long display keeps, and the nuisance parameters that it folds away, in words.

    Those are the ones declared so, and a fit's terms with many levels, but for the first if no other is left.
    """
    every = range(len(estimate.params))
    if not (len(every) > _SHORT_DISPLAY and estimate._origin is estimate):
        return every, []
    terms: dict[str, list[int]] = {}
    for place, name in enumerate(estimate.names):
        terms.setdefault(term_of(name), []).append(place)

    def is_categorical(term: str) -> bool:
        return any("[T." in estimate.names[place] for place in terms[term]) or term.startswith("C(")

    declared = set(estimate._nuisance)
    of_interest = [
        term for term, rows in terms.items() if term != "Intercept" and not declared.issuperset(rows)
    ]
    long = [term for term in of_interest if len(terms[term]) > _MANY_LEVELS and is_categorical(term)]
    away = [term for term, rows in terms.items() if declared.issuperset(rows) and of_interest]
    away += long[1:] if long == of_interest else long
    hidden = {place for term in away for place in terms[term]}
    words = [f"{term} ({len(terms[term]):,} parameters)" if len(terms[term]) > 1 else term for term in away]
    return [place for place in every if place not in hidden], words


def notes_on_few_units(estimate: Estimate) -> list[str]:
    """Where a plain sandwich rests on few units, for the rows of the default display.

    A pickle has its note with it, and reads no data for one.
    """
    origin: Any = estimate._origin
    errors = estimate._errors
    if estimate._stored_notes is not None and estimate._stored_notes[0] is errors:
        return list(estimate._stored_notes[1])
    if (
        isinstance(errors, str)
        or origin is None
        or vars(origin).keys().isdisjoint(("_covariance", "_sources"))
    ):
        return []
    unfolded, told = _folded(estimate)[0], ~(estimate._fixed | estimate._unknown)
    shown = [unfolded[row] for row in shown_rows(len(unfolded), MOST_ROWS) if row is not None]
    if not (places := [place for place in shown if told[place]]) or estimate._noise is not None:
        return []
    names, contrasts = np.array(estimate.names, object)[places], estimate._contrast[places]
    if "_sources" not in vars(origin):
        return few_units_note(origin._covariance, origin._influence, contrasts, names.tolist())
    notes = []
    with suppress(CovarianceError):  # a step was given estimates from other units
        for own, influence, covariance, _ in origin._independent():
            if influence is not None and (alone := ~np.delete(contrasts, own, axis=1).any(axis=1)).any():
                notes += few_units_note(
                    covariance, influence, contrasts[np.ix_(alone, own)], names[alone].tolist()
                )
    return notes


def status(estimate: Estimate, place: int) -> str:
    """The word that stands in place of an error."""
    if estimate._fixed[place]:
        return "fixed"
    return "undetermined" if np.isnan(estimate.params[place]) else "withheld"


def _shows_tests(estimate: Estimate) -> bool:
    """Nobody asks whether a survival probability is 1/e, and beside two arms those p-values would mislead."""
    return estimate._scale is None or not (estimate._scale.link[~estimate._fixed] == CLOGLOG).all()


def _scale_facts(estimate: Estimate) -> list[tuple[str, str]]:
    """Each working scale and null value, and the estimates that have them."""
    if estimate._scale is None:
        return []
    groups: dict[str, list[str]] = {}
    test = " and the test against" if _shows_tests(estimate) else "; .pvalues would test against"
    for name, scale, null in zip(estimate.names, estimate._scale.names(), estimate.null, strict=True):
        groups.setdefault(f"{scale}, for the limits{test} {numbers.plain(null, 6)}", []).append(name)
    if len(groups) == 1:
        return [("Scale", next(iter(groups)))]
    return [("Scale", "\n".join(f"{text}: {listing(names)}" for text, names in groups.items()))]


def _table(estimate: Estimate, level: float) -> tuple[list[str], list[list[str]], str]:
    """The header, the rows, and the reference distribution in words."""
    limits, has_error = estimate.conf_int(level), ~(estimate._fixed | estimate._unknown)
    df = np.unique(estimate.df[has_error] if has_error.any() else estimate._variance.df)
    is_normal = np.isinf(df).all()
    tests = {"df": [f"{own:.1f}" for own in estimate.df]} if len(df) > 1 else {}
    if _shows_tests(estimate):
        tests = {
            "z" if is_normal else "t": [*map(numbers.statistic, estimate.statistic)],
            **tests,
            "p": [*map(numbers.probability, estimate.pvalues)],
        }
    rows = []
    for i, (name, value) in enumerate(zip(estimate.names, estimate.params, strict=True)):
        if has_error[i]:
            text, se, *ends = numbers.with_limits(value, estimate.se[i], limits[i])
            rows.append([name, text, se, *(column[i] for column in tests.values()), *ends])
        else:
            rows.append([name, numbers.plain(value, 6), status(estimate, i)])
    percentiles = (f"{50 * (1 + side * level):.6g}%" for side in (-1, 1))
    count = "each row's own" if len(df) > 1 else numbers.degrees(df[0])
    reference = "normal" if is_normal else f"t with {count} degrees of freedom"
    return ["", "Estimate", "Std. error", *tests, *percentiles], rows, reference
