"""Whether the rows of a user's ψ come in the order of its data, as anything that is lined up by the data assumes."""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.passes import Change
from esteq.linalg.matrices import dense
from esteq.system.changes import arguments_of
from esteq.system.dependence.probe import Probe, Reach
from esteq.system.numeric import Numeric
from esteq.system.recorded import Recorded

_TRIED = 7  # rows of the data; another order may leave a few of them in place


def may_reorder(route: Any) -> bool:
    route = getattr(route, "underlying", route)
    return isinstance(route, Recorded | Numeric) and route.may_mix


def displaced_rows(route: Any, beta: Array) -> list[Reach]:
    """Some rows of the data that move other rows of ψ and not their own; or none, unless most rows do so."""
    if not may_reorder(route):
        return []
    route = getattr(route, "underlying", route)
    n = route.arrangement.n
    if (inputs := arguments_of(route.psi, n)) is None or inputs.rows != n:
        return []

    def scores(change: Change) -> Array:
        return dense(inputs.changed(change).matrix(beta, route.arrangement))

    def moving(probe: Probe, *, labels_too: bool) -> list[Reach]:
        tried = np.linspace(0, n - 1, _TRIED).astype(int)
        return [reach for row in tried if len((reach := probe.reach(row, labels_too=labels_too)).rows)]

    with np.errstate(all="ignore"):
        try:
            probe = Probe(scores, n, None)
        except Exception:  # a copy of ψ does not run; `check` has decided whether such a one is accepted
            return []
        # Labels are changed only if nothing else moves ψ, since the order itself may come from them.
        felt = moving(probe, labels_too=False) or moving(probe, labels_too=True)
    displaced = [reach for reach in felt if reach.own not in reach.rows]
    return displaced if 2 * len(displaced) > len(felt) else []
