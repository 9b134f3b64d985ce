"""The note that a display adds where a plain sandwich rests on few units."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from esteq.cov.few_units import few_units_note
from esteq.results.display.coefficients import _folded
from esteq.results.display.sheet import MOST_ROWS, shown_rows

if TYPE_CHECKING:
    from esteq.results.estimate import Estimate


def notes_on_few_units(estimate: Estimate) -> list[str]:
    """For the rows of the default display. A pickle has its note with it, and reads no data for one."""
    origin: Any = estimate._origin
    errors = estimate._errors
    if estimate._stored_notes is not None and estimate._stored_notes[0] is errors:
        return list(estimate._stored_notes[1])
    if isinstance(errors, str) or origin is None or "_covariance" not in vars(origin):
        return []
    unfolded, told = _folded(estimate)[0], ~(estimate._fixed | estimate._unknown)
    shown = [unfolded[row] for row in shown_rows(len(unfolded), MOST_ROWS) if row is not None]
    if not (places := [place for place in shown if told[place]]) or estimate._noise is not None:
        return []
    names = [estimate.names[place] for place in places]
    return few_units_note(origin._covariance, origin._influence, estimate._contrast[places], names)
