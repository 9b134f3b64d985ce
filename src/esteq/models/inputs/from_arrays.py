"""Draw a sample from an outcome and matrices, which are used as they are given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from esteq.data.arrays import NUMERIC, Table, as_data, as_vector, is_sparse, read_only
from esteq.data.rows import Rows, shared_index
from esteq.errors import InputError
from esteq.models.inputs.keyword_columns import holds_labels, repeated
from esteq.models.inputs.sample import Design
from esteq.models.inputs.selection import Selection, as_column, require_values


def from_arrays(
    y: Any, matrices: Mapping[str, Any], given: Mapping[str, Any], subset: Any, on_disk: bool
) -> tuple[Selection, dict[str, Design], dict[str, Any]]:
    """The rows chosen, and the designs and columns on those rows."""
    arguments = {"y": y, **matrices, **given}
    require_values(arguments)
    designs = {
        key: as_matrix(X, key, on_disk=on_disk) for key, X in matrices.items() if X is not None or key == "X"
    }
    outcome = as_matrix(y, _name(y) or "y")
    rows = Rows(designs["X"].X.shape[0], shared_index(arguments))
    columns = {
        role: (as_column if holds_labels(role) else as_vector)(repeated(value, rows.n), role)
        for role, value in given.items()
    }
    for role, array in {"y": outcome.X, **{key: d.X for key, d in designs.items()}, **columns}.items():
        if array.shape[0] != rows.n:
            raise InputError(
                f"The data have unequal lengths: {role} has {array.shape[0]} rows and X has {rows.n}. "
                "Pass the same rows of each."
            )
    if not rows.n:
        raise InputError("The data have no rows.")
    selection = Selection(rows)
    if subset is not None:
        selection = Selection(rows, selection.subset(subset))
        designs = {role: replace(d, X=selection.take(d.X)) for role, d in designs.items()}
        columns = {role: selection.take(column) for role, column in columns.items()}
    values = read_only(selection.take(outcome.X[:, 0] if outcome.X.shape[1] == 1 else outcome.X))
    designs["X"] = Design(designs["X"].X, designs["X"].labels, values, ", ".join(outcome.labels or "y"))
    return selection, designs, columns


def as_matrix(value: Any, what: str, *, on_disk: bool = False) -> Design:
    """A matrix of floats, with its column labels. With `on_disk`, a memmap keeps its own type."""
    data, labels = as_data(value), None
    if isinstance(data, Table):
        labels, data = data.columns, data.matrix
    elif isinstance(data, np.ndarray) and data.ndim == 1:
        data, labels = data[:, None], (name,) if (name := _name(value)) else None
    if (
        not (isinstance(data, np.ndarray) or is_sparse(data))
        or data.ndim != 2
        or data.dtype.kind not in NUMERIC
    ):
        got = f"{data.dtype} of shape {data.shape}" if isinstance(data, np.ndarray) else repr(value)[:60]
        raise InputError(f"{what} must be a matrix of numbers, with a row for each observation; got {got}.")
    return Design(
        data if on_disk and isinstance(value, np.memmap) else data.astype(float, copy=False), labels
    )


def _name(column: Any) -> str | None:
    name = getattr(column, "name", None)
    return name if isinstance(name, str) and name else None
