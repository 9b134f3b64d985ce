"""Trace a value of ψ that is not finite back to the data or to a line of ψ."""

from __future__ import annotations

from functools import partial

import numpy as np

from esteq._types import Array
from esteq.compiler.lines import line_of
from esteq.compiler.psi import Psi
from esteq.data.rows import Rows
from esteq.errors import EsteqError, InputError, PsiError
from esteq.system.system import Block, System

_MASK = "Drop or fill those rows first, or mask them inside psi with np.where(seen, ..., 0); 0 * NaN is still NaN."


def _bad_value(psi: Psi, row: int | None) -> str | None:
    """The first value in the data that is not finite, in `row` if that is given."""
    rows = Rows(psi.n_data or 0, psi.index)
    for name, column in psi.columns():
        if column.dtype.kind != "f":
            continue
        start = row or 0
        part = column if row is None else column[row : row + 1]
        if len(places := np.argwhere(~np.isfinite(part))):
            first, *others = places[0].tolist()
            what = "NaN (a missing value)" if np.isnan(part[(first, *others)]) else "an infinite value"
            inside = f", column {others[0]}" if others else ""
            return f"{name} has {what} in {rows.label(start + first)}{inside}"
    return None


def _bad_operation(psi: Psi, beta: Array) -> str | None:
    for raising in ({"invalid": "raise", "divide": "raise"}, {"over": "raise"}):
        try:
            with np.errstate(all="ignore", **raising):  # type: ignore[arg-type]
                psi.function(*psi.given(writable=True), psi.layout.unpack(beta.copy()))
        except FloatingPointError as error:
            return f"{error} at {line_of(error)}"
    return None


def not_finite(system: System, beta: Array) -> EsteqError | None:
    """The error for a ψ that is not finite at the start `beta`, or None if it is finite there."""
    if system.partitioned:
        try:
            return system.each(partial(_require_finite, beta=beta))
        except EsteqError as error:
            return error

    def first_bad(block: Block) -> list[tuple[int, int]]:
        return [(int(block.rows[i]), int(j)) for i, j in np.argwhere(~np.isfinite(block.scores))[:1]]

    route = system.route
    wanted = range(route.arrangement.q) if system.left is None else np.flatnonzero(system.left.any(axis=0))
    picked = System(
        route, system.weights, system.freq, np.eye(route.arrangement.q)[wanted], chosen=system.chosen
    )
    found = picked.reduce(beta, first_bad)
    if not found:
        return None
    row, equation = found[0][0], route.arrangement.equation(int(wanted[found[0][1]]))
    aligned = route.psi.n_data == system.n and route.name != "general"
    if value := _bad_value(route.psi, row if aligned else None):
        return InputError(f"{value}, and it reaches psi ({equation}). {_MASK}")
    if operation := _bad_operation(route.psi, beta):
        return PsiError(
            f"psi is not finite at the start ({equation}, {system.rows.label(row)}): {operation}. Choose an init "
            "inside its domain, or estimate the logarithm of a parameter that must be positive."
        )
    return PsiError(
        f"psi is not finite (NaN or infinite) at the start, first in {equation}, {system.rows.label(row)}. "
        f"If init is outside its domain, choose another; if a value in that row is, such as an indicator that "
        f"is not 0 or 1, correct it. If its data have missing values: {_MASK}"
    )


def _require_finite(system: System, beta: Array) -> None:
    if error := not_finite(system, beta):
        raise error


def require_no_hidden_nan(system: System, beta: Array) -> None:
    row = system.route.hidden_nan(beta, system.kept)
    if row is not None:
        psi = system.route.psi
        value = _bad_value(psi, row if psi.n_data == system.n else None)
        raise InputError(
            f"{value or f'The data have a NaN in {system.rows.label(row)}'}, and it affects psi: a comparison "
            f"such as y > 0 quietly counts a missing value as False. {_MASK}"
        )
