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


def displaced_rows(route: Any, beta: Array) -> list[Reach]:
    """Some rows of the data that move other rows of ψ and not their own; or none, unless most rows do so."""
    route = getattr(route, "underlying", route)
    if not (isinstance(route, Recorded | Numeric) and route.may_mix):
        return []
    n = route.arrangement.n
    if (inputs := arguments_of(route.psi, n)) is None or inputs.rows != n:
        return []

    def scores(change: Change) -> Array:
        return dense(inputs.changed(change).matrix(beta, route.arrangement))

    with np.errstate(all="ignore"):
        try:
            probe = Probe(scores, n, None)
        except Exception:  # a copy of ψ does not run; `check` has decided whether such a one is accepted
            return []
        reaches = [probe.reach(row, labels_too=True) for row in np.linspace(0, n - 1, _TRIED).astype(int)]
    felt = [reach for reach in reaches if len(reach.rows)]
    displaced = [reach for reach in felt if reach.own not in reach.rows]
    return displaced if 2 * len(displaced) > len(felt) else []
