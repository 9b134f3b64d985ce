"""From the function and the data of a call to their system."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from esteq._types import Array
from esteq.api import effects as absorbing
from esteq.api.sums import with_sums
from esteq.compiler.plain.psi import Psi
from esteq.data.arrays import as_vector
from esteq.data.base import Data
from esteq.data.effects import Effects
from esteq.data.lazy import overridable
from esteq.data.params import Layout
from esteq.data.rows import Rows, as_freq, as_weights
from esteq.system.build import choose_route
from esteq.system.system import System


class Call(NamedTuple):
    """The arguments of `pose` from which a system is made. `start` and `layout` leave out the `effects`."""

    function: Callable[..., Any]
    data: Sequence[Any]
    init: Any
    effects: Mapping[Any, Effects]
    start: Array
    layout: Layout
    weights: Any
    freq: Any
    equations: int | None
    extra: bool
    sums: bool
    influence_rows: bool

    def columns(self) -> Sequence[Any]:
        """The data, and the labels of any effects."""
        return [*self.data, *(column for one in self.effects.values() for column in one.columns)]


@overridable("system_of", Call.columns)
def system_of(call: Call) -> System:
    function, data, weights, freq = call.function, call.data, call.weights, call.freq
    if call.effects:
        return absorbing.system_of(call)
    psi = Psi(function, data, call.layout, call.equations, extra=call.extra)
    psi.repeats = None if freq is None else len(as_vector(freq, "freq"))
    route = choose_route(psi, call.start)
    rows = Rows(route.arrangement.n, psi.index, keys=getattr(function, "row_keys", None))
    weighted = Data(rows, as_weights(weights, rows), as_freq(freq, rows))
    system = System(route, weighted, influence_rows=call.influence_rows)
    return with_sums(system, call.start) if call.sums else system
