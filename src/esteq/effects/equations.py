"""ψ with effects, as ordinary equations in a few parameters θ.

ψ gets `offset + δ` for each factor: the offset is a column with each row's own effect, and δ is one more
parameter, which stays at zero. Moving δ moves all of that factor's levels at once, so its derivative in a row
is the derivative with respect to that row's own level, on every route.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.plain.psi import Psi
from esteq.compiler.plans.plan import Plan
from esteq.compiler.transforms.gradient import Gradient
from esteq.compiler.transforms.rowwise import Batched
from esteq.data.base import Data
from esteq.data.effects import Effects
from esteq.data.groups import Groups
from esteq.data.params import Layout
from esteq.data.window import Window
from esteq.errors import InputError
from esteq.linalg.cross_table import ByLevel, Weight
from esteq.system.build import fallback
from esteq.system.numeric import Numeric
from esteq.system.recorded import Recorded
from esteq.system.route import Equations

_CHUNK_ROWS = 32_768  # so that a chunk's arrays stay in the processor's cache


def _with_offsets(function: Any, keys: tuple[Any, ...]) -> Any:
    """`function` with one more data argument for each of `keys`, which is added to the parameter of that key."""
    if type(function) is Gradient:
        return Gradient(_with_offsets(function.values.function, keys), function.sign)
    if isinstance(function, Batched):
        if function.groups is not None:
            raise InputError(
                "Effects need a row of psi for each row of the data, so leave out rowwise's by=."
            )
        return Batched(_with_offsets(function.function, keys), None)

    def psi(*arguments: Any) -> Any:
        *data, params = arguments
        offsets = dict(zip(keys, data[-len(keys) :], strict=True))
        own = {key: offsets[key] + value if key in offsets else value for key, value in params.items()}
        return function(*data[: -len(keys)], own)

    return psi


def psi_with_offsets(psi: Psi, effects: Mapping[Any, Effects], n: int) -> Psi:
    """ψ on `n` rows, with each factor's start for its offset."""
    offsets = [np.broadcast_to(one.start, n) for one in effects.values()]
    psi = psi.with_function(_with_offsets(psi.function, tuple(effects)), psi.equations)
    psi = psi.with_data([*psi.data, *offsets])
    psi.origins = [*psi.origins, *[None] * len(effects)]
    psi.arguments = [*psi.arguments, *(f"the effects {key!r}" for key in effects)]
    return psi


class _Offsets(Window):
    """Each row's own effect, looked up only for the rows that are read."""

    def __init__(self, alpha: Array, codes: Array) -> None:
        super().__init__(alpha, len(codes))
        self._codes = codes

    def __getitem__(self, rows: slice | Array) -> Any:
        return self.values.take(self._codes[rows])


@dataclass(frozen=True, eq=False)
class Bordered:
    """`route` is ψ with offsets. Its parameters θ are β and each factor's δ, in the order of `init`."""

    route: Any
    effects: Mapping[Any, Effects]
    factors: Sequence[Groups]  # those with the same labels are one object
    layout: Layout  # of β
    _cells: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    # Where things are in ψ and in θ.

    @cached_property
    def deltas(self) -> list[int]:
        """The place of each δ in θ."""
        return [part.start for part in self.route.psi.layout.parts if part.path[0] in self.effects]

    @cached_property
    def betas(self) -> list[int]:
        """The places of β in θ."""
        return [place for place in range(self.route.arrangement.q) if place not in self.deltas]

    @cached_property
    def level_equations(self) -> list[int]:
        """The place of each factor's equation: under its key, or else where its parameter is."""
        arrangement = self.route.arrangement
        starts = dict(zip(arrangement.keys, np.cumsum([0, *arrangement.widths]).tolist(), strict=False))
        return [starts.get(str(key), place) for key, place in zip(self.effects, self.deltas, strict=True)]

    @cached_property
    def beta_equations(self) -> list[int]:
        return [place for place in range(self.route.arrangement.q) if place not in self.level_equations]

    def theta(self, beta: Array, delta: Array | float = 0.0) -> Array:
        theta = np.empty(len(beta) + len(self.factors))
        theta[self.betas], theta[self.deltas] = beta, delta
        return theta

    # Chunks of rows.

    @cached_property
    def are_sorted(self) -> list[bool]:
        """Whether each factor's rows are so nearly in order that a short chunk has a short run of its many levels."""
        return [
            len(groups.codes) >= groups.size > _CHUNK_ROWS
            and all(np.ptp(x[:_CHUNK_ROWS]) <= _CHUNK_ROWS for x in np.array_split(groups.codes, 4))
            for groups in self.factors
        ]

    @cached_property
    def chunk_rows(self) -> int:
        """A chunk's sums cost as much as its run of levels is long, so it has at least that many rows."""
        rows = self.route.block_rows
        rows = min(rows, _CHUNK_ROWS) if self.route.name == "factored" else rows
        pairs = zip(self.factors, self.are_sorted, strict=True)
        return max([rows, *(groups.size for groups, is_sorted in pairs if not is_sorted)])

    # What differs where the rows are in partitions. Here the only part is the whole.

    def codes(self, part: Data) -> list[Array]:
        """The level of each stored row of a part."""
        return [groups.codes for groups in self.factors]

    def route_at(self, alphas: ByLevel, part: Data | None = None) -> Equations:
        """The equations in θ, on one part or on the whole, with these effects for offsets."""
        offsets = [alpha.take(groups.codes) for alpha, groups in zip(alphas, self.factors, strict=True)]
        psi = self.route.psi.with_data([*self.route.psi.data[: -len(offsets)], *offsets])
        psi.n_data = self.route.psi.n_data
        if isinstance(self.route, Numeric):
            return replace(self.route, psi=psi)
        return Recorded(psi, self.route.start)

    def plan_at(self, alphas: ByLevel) -> Plan | None:
        """The first record with these effects for offsets, if it holds at every point and for any chunk of rows."""
        if not isinstance(route := self.route, Recorded) or route.name != "factored" or route.may_jump:
            return None
        offsets = [_Offsets(alpha, groups.codes) for alpha, groups in zip(alphas, self.factors, strict=True)]
        return route.plan.with_data(route.psi.data[-len(offsets) :], offsets)

    def fallback(self, alphas: ByLevel, theta: Array, data: Data) -> Equations | None:
        """Another route, if this one's record is not the plain ψ at that point."""
        return fallback(self.route_at(alphas), theta)

    def tabulated(self, codes: list[Array], weights: dict[Any, Weight]) -> tuple[Any, dict[Any, Weight]]:
        """The codes and the weights of a chunk's cells in the cross-table. In memory, the cells are its rows."""
        return codes, weights

    def cells(self, data: Data, found: list[list[Array]]) -> list[Groups]:
        """The factors on the cells of a pass, whose chunks have `found` these codes."""
        if data.kept is None:
            return list(self.factors)
        if self._cells.get("kept") is not data.kept:
            fewer = {id(groups): Groups(groups.codes[data.kept], groups.size) for groups in self.factors}
            self._cells.update(kept=data.kept, factors=[fewer[id(groups)] for groups in self.factors])
        return list(self._cells["factors"])
