"""Trace a value of ψ that is not finite back to the data or to a line of ψ."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial, singledispatch
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.lines import line_of
from esteq.compiler.plain.psi import Psi
from esteq.data.base import Data
from esteq.data.rows import Rows
from esteq.errors import EsteqError, InputError, PsiError
from esteq.linalg.matrices import dense
from esteq.system.changes import Inputs
from esteq.system.system import Block, System

_MASK = "Drop or fill those rows first, or mask them inside psi with np.where(seen, ..., 0); 0 * NaN is still NaN."


class _Suspects:
    """The columns with a value that is not finite which may reach one row of ψ. Filling them shows which does."""

    def __init__(self, system: System, beta: Array, row: int) -> None:
        route = system.route
        self._psi, self._arrangement, self._beta, self._row = route.psi, route.arrangement, beta, row
        aligned = route.psi.n_data == system.data.n and route.name != "general"
        self._rows = slice(row, row + 1) if aligned else slice(0, None)
        self.columns = {
            name: column
            for name, column in route.psi.columns()
            if column.dtype.kind == "f" and not np.isfinite(column[self._rows]).all()
        }

    def filled(self, names: Iterable[str], quantile: float = 0.5) -> Array:
        """The row of ψ, after those columns' gaps are filled with a quantile of their other values."""
        chosen = {id(self.columns[name]) for name in names}

        def fill(column: Array) -> Array:
            if id(column) not in chosen or not (seen := np.isfinite(column)).any():
                return column
            return np.where(seen, column, np.quantile(column[seen], quantile, method="nearest"))

        try:
            psi = Inputs(self._psi, self._psi.n_data or 0).changed(fill)
            return dense(psi.matrix(self._beta, self._arrangement))[self._row].copy()
        except Exception:  # ψ does not run on such data, so they are no cure
            return np.array([np.nan])

    def describe(self, name: str) -> str:
        part = self.columns[name][self._rows]
        first, *others = np.argwhere(~np.isfinite(part))[0].tolist()
        what = "NaN (a missing value)" if np.isnan(part[(first, *others)]) else "an infinite value"
        row = Rows(self._psi.n_data or 0, self._psi.index).label(self._rows.start + first)
        return f"{name} has {what} in {row}" + (f", column {others[0]}" if others else "")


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
    try:
        system.map_reduce(partial(_require_finite, beta=beta))
    except EsteqError as error:
        return error
    return None


def _require_finite(system: System, beta: Array) -> None:
    arrangement = system.route.arrangement
    wanted = np.arange(arrangement.q) if system.left is None else np.flatnonzero(system.left.any(axis=0))

    def first_bad(block: Block) -> list[tuple[int, int]]:
        bad = np.argwhere(~np.isfinite(block.scores)[:, wanted])
        return [(int(block.rows[i]), int(wanted[j])) for i, j in bad[:1]]

    # In ψ's own equations, since a change of basis would spread a NaN to all of them.
    if not (found := replace(system, left=None, right=None, precise=False).reduce(beta, first_bad)):
        return
    row, place = found[0]
    equation, suspects = arrangement.equation(place), _Suspects(system, beta, row)

    def is_cured_by(names: Iterable[str]) -> bool:
        return bool(np.isfinite(suspects.filled(names).take(place, mode="clip")))

    names, operation = list(suspects.columns), _bad_operation(system.route.psi, beta)
    if names and (is_cured_by(names) or not operation):
        guilty = next((name for name in names if not is_cured_by(set(names) - {name})), names[0])
        raise InputError(f"{suspects.describe(guilty)}, and it reaches psi ({equation}). {_MASK}")
    if operation:
        raise PsiError(
            f"psi is not finite at the start ({equation}, {system.data.rows.label(row)}): {operation}. Choose an init "
            "inside its domain, or estimate the logarithm of a parameter that must be positive."
        )
    raise PsiError(
        f"psi is not finite (NaN or infinite) at the start, first in {equation}, {system.data.rows.label(row)}. "
        f"If init is outside its domain, choose another; if a value in that row is, such as an indicator that "
        f"is not 0 or 1, correct it. If its data have missing values: {_MASK}"
    )


def require_no_hidden_nan(system: System, beta: Array) -> None:
    """Refuse a missing value that a comparison has turned into False."""
    if (row := system.route.hidden_nan(beta, system.data.kept)) is None:
        return
    suspects = _Suspects(system, beta, row)

    def matters(name: str) -> bool:
        return not np.array_equal(suspects.filled([name], 0), suspects.filled([name], 1), equal_nan=True)

    names = list(suspects.columns)
    guilty = names[0] if len(names) == 1 else next(filter(matters, names), None)
    value = suspects.describe(guilty) if guilty else f"The data have a NaN in {system.data.rows.label(row)}"
    raise InputError(
        f"{value}, and it affects psi: a comparison such as y > 0 quietly counts a missing value as False. {_MASK}"
    )


@singledispatch
def check_rows(route: Any, data: Data, beta: Array) -> None:
    """The checks of the rows at a root that is about to be reported."""
    require_no_hidden_nan(System(route, data), beta)
