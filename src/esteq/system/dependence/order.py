"""Whether ψ returns its rows in the order of its data, and if not, whether a column is in ψ's order.

Clusters, weights and times go with the rows of ψ. Where ψ sorts its rows, a column in the data's order would go
with the wrong ones, so a column is accepted only if something shows it to be in ψ's.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.agreement import agree
from esteq.compiler.plain.returns import blocks_of
from esteq.data.arrays import as_vector
from esteq.data.native import own
from esteq.data.rows import is_reordering, pandas_index
from esteq.errors import InputError
from esteq.linalg.matrices import dense
from esteq.system.changes import Inputs, arguments_of, closed_over_values
from esteq.system.dependence.probe import HARMLESS, Probe
from esteq.system.numeric import Numeric
from esteq.system.recorded import Recorded
from esteq.system.route import Equations

if TYPE_CHECKING:
    from esteq.system.system import System

_TRIED = 7  # rows of the data; another order may leave a few of them in place


def _turns_with_its_data(inputs: Inputs, route: Any, beta: Array) -> bool:
    """Whether rotating the rows of the data rotates those of ψ alike, which no sorting does. It takes two calls."""
    rows = np.roll(np.arange(inputs.rows), inputs.rows // 3)
    with suppress(Exception):  # ψ insists on the order of its data
        expected = dense(route.psi.matrix(beta, route.arrangement)).take(rows, axis=0)
        turned = inputs.changed(lambda column: column.take(rows, axis=0), rows)
        return agree(expected, turned.matrix(beta, route.arrangement))
    return False


@np.errstate(all="ignore")
def _probe_of_displaced(route: Any, beta: Array) -> tuple[Probe, bool] | None:
    """If most rows of the data move other rows of ψ and not their own: a probe, and whether it must change labels."""
    route = getattr(route, "underlying", route)
    if not (isinstance(route, Recorded | Numeric) and route.may_mix):
        return None
    n = route.arrangement.n
    inputs = arguments_of(route.psi, n)
    if inputs is None or inputs.rows != n or _turns_with_its_data(inputs, route, beta):
        return None
    try:
        probe = Probe.of(inputs, route.arrangement, beta)
    except Exception:  # a copy of ψ does not run; `check` has decided whether such a one is accepted
        return None
    # A row of ψ that is zero, as a control's is in conditional logit, would not move even in its own place.
    used = np.flatnonzero(probe.actual.any(axis=1))
    tried = used[np.linspace(0, len(used) - 1, min(_TRIED, len(used))).astype(int)]
    for labels_too in (False, True):  # the order itself may come from the labels
        reaches = (probe.reach(row, labels_too=labels_too) for row in tried)
        if in_place := [reach.own in reach.rows for reach in reaches if len(reach.rows)]:
            return (probe, labels_too) if 2 * sum(in_place) < len(in_place) else None
    return None


def is_reordered(route: Any, beta: Array) -> bool:
    """Whether ψ has a row for each row of its data, but in another order."""
    return _probe_of_displaced(route, beta) is not None


@np.errstate(all="ignore")
def select_other_rows(first: tuple[Any, Array], second: tuple[Any, Array]) -> bool:
    """Whether two ψ with fewer rows than their data, each as its route and estimates, take them from other places.

    So they do where a row of the data moves some rows of each, and none that are in the same position.
    """
    probes = []
    for route, beta in first, second:
        route = getattr(route, "underlying", route)
        inputs = (
            arguments_of(route.psi, route.arrangement.n) if isinstance(route, Recorded | Numeric) else None
        )
        if inputs is None or inputs.rows <= route.arrangement.n:
            return False
        # If a copy of ψ does not run, `check` has decided whether such a one is accepted.
        with suppress(Exception):
            probes.append(Probe.of(inputs, route.arrangement, beta))
    if len(probes) < 2 or probes[0].inputs != probes[1].inputs:
        return False
    rows = np.arange(probes[0].inputs)
    tried = rows[np.linspace(0, len(rows) - 1, 2 * _TRIED).astype(int)]
    reaches = ([probe.reach(row, labels_too=True).rows for probe in probes] for row in tried)
    return any(len(ours) and len(theirs) and not np.isin(ours, theirs).any() for ours, theirs in reaches)


def _stays_with_its_rows(probe: Probe, labels_too: bool, values: Array) -> bool:
    """Whether each row of ψ comes from data with its own value, as when ψ sorts inside clusters.

    The values are numbered. For each bit, the rows that have it must move no row of ψ that lacks it, and so back.
    """
    codes = np.unique(values.astype(str) if values.dtype == object else values, return_inverse=True)[1]
    for bit in range(int(codes.max()).bit_length()):
        for chosen in (codes >> bit & 1 == side for side in (0, 1)):
            if (probe.moved(np.flatnonzero(chosen), labels_too=labels_too)[~chosen] > HARMLESS).any():
                return False
    return True


def _is_reordered_column(probe: Probe, values: Array) -> bool:
    """Whether these are a column of the data, which the user has put in another order."""
    own = [column.astype(str) for column in probe.columns if column.ndim == 1]
    text = values.astype(str)
    alike = [column for column in own if np.array_equal(np.sort(column), np.sort(text))]
    return bool(alike) and not any(np.array_equal(column, text) for column in alike)


def _indexes_of_psi(route: Equations, beta: Array) -> list[Any]:
    """The pandas indexes of what ψ returns, or else closes over, where its arguments do not have its rows."""
    psi, n = route.psi, route.arrangement.n
    if psi.n_data == n:
        return []
    closed = closed_over_values(psi.function)
    if not (any(psi.origins) or any(pandas_index(value) is not None for value in closed)):
        return []
    returned = [value for _, value in blocks_of(psi.call(psi.layout.unpack(beta.copy())), psi.layout)]
    for values in (map(own, returned), closed):
        if indexes := [index for index in map(pandas_index, values) if index is not None and len(index) == n]:
            return indexes
    return []


def _require_same_labels(system: System, beta: Array, columns: Mapping[str, Any]) -> None:
    """Refuse a Series whose labels are those of ψ's rows in another order. `Rows.check` knows the arguments' alone."""
    indexes = {role: index for role, column in columns.items() if (index := pandas_index(column)) is not None}
    known, what = _indexes_of_psi(system.route, beta) if indexes else [], "the rows of psi"
    for role, index in indexes.items():
        if known and all(is_reordering(index, other) for other in known):
            raise InputError(
                f"The pandas index of {role} has the labels of {what} in another order. Align them first "
                "(.loc or .reindex), or pass .to_numpy() to pair them by position."
            )
        if not known:
            known, what = [index], role


def require_lined_up(system: System, beta: Array, columns: Mapping[str, Any]) -> None:
    """Refuse any of these columns, by role, that may be in the data's order where ψ's rows are in another."""
    given = {role: column for role, column in columns.items() if not isinstance(column, str | None)}
    if given and isinstance(system.route, Recorded | Numeric):
        _require_same_labels(system, beta, given)
    if not given or (found := _probe_of_displaced(system.route, beta)) is None:
        return
    probe, labels_too = found
    for role, column in given.items():
        values = as_vector(column, role)
        has_index = system.data.rows.index is not None and pandas_index(column) is not None
        if len(values) != probe.n or (not has_index and _is_reordered_column(probe, values)):
            continue
        with np.errstate(all="ignore"):
            if _stays_with_its_rows(probe, labels_too, values):
                continue
        raise InputError(
            f"psi returns its rows in another order than its data has, and nothing shows {role} to be in psi's "
            "order, so it could go with the wrong rows. Sort the data before the fit, and not inside psi."
        )
