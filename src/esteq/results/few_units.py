"""The note that a display adds where a plain sandwich rests on few units."""

from __future__ import annotations

from typing import TYPE_CHECKING

from esteq.cov.few_units import few_units_note

if TYPE_CHECKING:
    from esteq.results.estimate import Estimate


def notes_on_few_units(estimate: Estimate, shown: Estimate) -> list[str]:
    """For those of the estimates that are shown. A pickle has its note with it, and reads no data for one."""
    origin, errors = estimate._origin, estimate._errors
    if estimate._stored_notes is not None and estimate._stored_notes[0] is errors:
        return list(estimate._stored_notes[1])
    if isinstance(errors, str) or origin is None or "_covariance" not in vars(origin):
        return []
    influence, told = origin._influence, ~(shown._fixed | shown._unknown)  # type: ignore[attr-defined]
    if not told.any() or shown._noise is not None:
        return []
    names = [name for name, is_told in zip(shown.names, told, strict=True) if is_told]
    return few_units_note(vars(origin)["_covariance"], influence, shown._contrast[told], names)
