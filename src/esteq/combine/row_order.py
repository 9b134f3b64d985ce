"""Whether the rows of a user's ψ come in the order of its data, which pairing them by the data assumes."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.combine.steps import Step
from esteq.compiler.passes import Change
from esteq.errors import InputError
from esteq.linalg.matrices import dense
from esteq.system.changes import arguments_of
from esteq.system.dependence.probe import Probe
from esteq.system.numeric import Numeric
from esteq.system.recorded import Recorded

_TRIED = 7  # rows of the data; another order may leave a few of them in place


def _is_reordered(route: Recorded | Numeric, beta: Array) -> bool:
    """Whether most rows of the data, changed one at a time, move other rows of ψ and not their own."""
    n = route.arrangement.n
    if (inputs := arguments_of(route.psi, n)) is None or inputs.rows != n:
        return False

    def scores(change: Change) -> Array:
        return dense(inputs.changed(change).matrix(beta, route.arrangement))

    with np.errstate(all="ignore"):
        probe = Probe(scores, n, None)
        reaches = [probe.reach(row, labels_too=True) for row in np.linspace(0, n - 1, _TRIED).astype(int)]
    in_place = [reach.own in reach.rows for reach in reaches if len(reach.rows)]
    return 2 * sum(in_place) < len(in_place)


def require_in_order(step: Step) -> None:
    """Refuse a fit whose ψ returns its rows in another order, as `r[np.argsort(time)]` does."""
    if (root := step.influence.source) is None:
        return
    route = getattr(root.system.route, "underlying", root.system.route)
    if isinstance(route, Recorded | Numeric) and route.may_mix and _is_reordered(route, root.params):
        raise InputError(
            f"The psi of {step.name!r} returns its rows in another order than its data has, so the data cannot pair "
            "them with those of another fit. Sort the data before the fit, and not inside psi; or pass units= a dict "
            "of labels, in the order of each psi's rows."
        )
