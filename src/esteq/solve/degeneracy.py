"""Whether the data have a say in a root. A point where an equation vanishes whatever they are is no estimate."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.agreement import nudged
from esteq.compiler.plain.psi import Psi
from esteq.compiler.plain.returns import Arrangement
from esteq.linalg.matrices import dense
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.solve.fallbacks import GENERIC
from esteq.solve.linearization import ROUNDING_MARGIN, Linearization, moved
from esteq.solve.loop import SolverFailure
from esteq.system.changes import Inputs, arguments_of, closed_over
from esteq.system.route import Equations

_ALL_BUT_ZERO = 1e-4  # of a parameter's error, or of its size before the last step
_FAR_OUT = 1e6  # times its range, by which a column is moved to leave any stretch where ψ ignores it


def require_data(here: Linearization) -> None:
    """Refuse a root like s = 0 of s(y² − s²). A perfect fit also has errors of zero, but owes them to the data."""
    system = here.system
    # A parameter that ends all but at zero may be on its way there, and its error with it.
    se = here.se if system.right is None else abs(system.right) @ here.se
    to_zero = abs(here.beta + moved(system, here.step)) < _ALL_BUT_ZERO * (abs(here.beta) + se)
    if not (to_zero.any() or (here.se <= ROUNDING_MARGIN * here.rounding[1]).any()):
        return
    beta = np.where(to_zero, 0.0, here.beta)
    sample = system.pilot(0, above=system.size) or system  # rows at hand
    route = sample.route
    suspects = _vanishing(route.psi, route.arrangement, beta) & ~route.deterministic
    suspects[len(suspects) - route.psi.hidden :] = False  # a sum of constants has no other root
    if system.left is not None:
        suspects &= system.left.any(axis=0)
    # A linear equation has no other root to be mistaken for, so only a curved one is at fault.
    move = system.nudged(beta, GENERIC) - beta
    once, twice = (dense(route.psi.matrix(beta + times * move, route.arrangement)).copy() for times in (1, 2))
    is_linear = (abs(twice - 2 * once) <= NEGLIGIBLE_PART * abs(once).max(axis=0)).all(axis=0)
    if is_linear[suspects].all():
        return
    # Profiled equations have no data to change, so ψ itself is asked. The effects are no data, and stay.
    plain, at, equations = route.with_effects_given(beta) or (route, beta, slice(None))
    for psi in _with_other_data(plain, nudged(at), spared=len(at) - len(beta)):
        with suppress(Exception):  # ψ may refuse such data
            if not _vanishing(psi, plain.arrangement, at)[equations][suspects].all():
                return
    raise SolverFailure("degenerate", beta)


def _vanishing(psi: Psi, arrangement: Arrangement, beta: Array) -> Array:
    """Marks the equations that are zero in every row at `beta`, but not beside it."""
    sizes = [abs(dense(psi.matrix(at, arrangement))) for at in (beta, nudged(beta))]
    at_root, nearby = (np.max(size, axis=0, where=np.isfinite(size), initial=0) for size in sizes)
    return at_root <= NEGLIGIBLE_PART * nearby


def _with_other_data(route: Equations, beta: Array, spared: int) -> Iterator[Psi]:
    """ψ with each column in turn, but for the last `spared`, reordered or moved out of its range."""
    psi, arrangement = route.psi, route.arrangement
    inputs = arguments_of(psi, arrangement.n)
    if inputs is None:
        closure = closed_over(psi, beta, arrangement, psi.matrix(beta, arrangement))
        if closure is None or not closure.rows:
            return
        inputs = Inputs(psi, closure.rows, closure=True)

    def shifted(by: float) -> Callable[[Array], Array]:
        def shift(x: Array) -> Array:
            if x.dtype.kind not in "iuf":
                return ~x if x.dtype.kind == "b" else x
            return x + by * (1 + np.nanmax(abs(x)))

        return shift

    for change in (shifted(1), lambda x: x[::-1], shifted(_FAR_OUT), shifted(-_FAR_OUT)):
        for target in count():
            places = count()
            changed = inputs.changed(lambda x: change(x) if next(places) == target else x)  # noqa: B023
            if next(places) - spared <= target:
                break
            yield changed
