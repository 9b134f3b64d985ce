"""From the arguments of an entry point to a verified root."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from esteq._types import Array
from esteq.engine.build import choose_route
from esteq.engine.psi import Psi
from esteq.engine.system import System
from esteq.inputs.params import Layout, flatten
from esteq.inputs.rows import Rows, as_freq, as_weights
from esteq.solve.root import Root
from esteq.solve.search import solve


@dataclass(frozen=True, eq=False)
class Problem:
    """A system with its start and names, before it is solved."""

    system: System
    start: Array
    layout: Layout
    names: tuple[str, ...]

    def solve(self, search: Callable[[Problem], Root] | None = None) -> Root:
        """The root that `search` finds, once the route has been checked against the plain ψ there."""
        return solve(self.system, self.start, self.names) if search is None else search(self)


def pose(
    function: Callable[..., Any],
    data: Sequence[Any],
    init: Any,
    *,
    names: Sequence[str] | None = None,
    weights: Any = None,
    freq: Any = None,
    influence_rows: bool = False,
    extra: bool = False,
) -> Problem:
    """Check the arguments and choose a route. With `extra`, ψ may have more equations than parameters."""
    start, layout = flatten(init)
    psi = Psi(function, data, layout, extra=extra)
    route = choose_route(psi, start)
    rows = Rows(route.arrangement.n, psi.index)
    system = System(route, as_weights(weights, rows), as_freq(freq, rows), influence_rows=influence_rows)
    return Problem(system, start, layout, layout.names(names))
