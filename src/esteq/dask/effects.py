"""Effects whose labels are in Dask partitions. Only sums by level, and by cell of the cross-table, come back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from dask.base import tokenize

from esteq._types import Array
from esteq.dask.partitions import Partitions, Piece
from esteq.dask.route import require_faithful
from esteq.data.effects import Effects, as_index
from esteq.data.groups import Groups, compact, cross
from esteq.data.labels import is_categorical, require_distinct
from esteq.data.lazy import is_lazy
from esteq.effects.equations import Bordered
from esteq.errors import InputError
from esteq.linalg.cross_table import ByLevel, Weight, level_sums
from esteq.system.route import Equations


def label_columns(effects: Mapping[Any, Effects]) -> dict[str, Any]:
    """The columns of labels, under the names that they have in a piece."""
    return {_name(key, i): column for key, one in effects.items() for i, column in enumerate(one.columns)}


def _name(key: Any, place: int) -> str:
    return f"the Effects {key!r}" + f" (column {place + 1})" * bool(place)


class Coder:
    """Finds the levels in one pass, and then numbers the labels of any piece by them."""

    def __init__(self, effects: Mapping[Any, Effects], partitions: Partitions) -> None:
        self._widths = {key: len(one.columns) for key, one in effects.items()}
        found = partitions.add(lambda _, piece: tuple([x.unique()] for x in self._labels(piece)))
        self.levels = [parts[0].append(parts[1:]).unique() for parts in found]
        for (key, one), levels in zip(effects.items(), self.levels, strict=True):
            for place, column in enumerate(one.columns):
                labels = levels.get_level_values(place).unique()
                if labels.hasnans:
                    raise InputError(
                        f"{_name(key, place)} have a missing label. Fill it in, or drop such rows."
                    )
                if labels.dtype.kind in "OU" and not is_categorical(column):
                    require_distinct(labels.tolist(), _name(key, place))

    def _labels(self, piece: Piece) -> list[Any]:
        return [as_index([piece[_name(key, i)] for i in range(width)]) for key, width in self._widths.items()]

    def codes(self, piece: Piece) -> tuple[Array, ...]:
        pairs = zip(self.levels, self._labels(piece), strict=True)
        return tuple(levels.get_indexer(labels) for levels, labels in pairs)


@dataclass(frozen=True, eq=False)
class PartitionedBordered(Bordered):
    """`route` is `Windowed`, the offsets are ψ's last arguments, and each `Part` has its own `codes`."""

    @classmethod
    def of(cls, route: Any, effects: Mapping[Any, Effects], levels: Sequence[Any], layout: Any) -> Bordered:
        coded, shared = {}, {}  # type: ignore[var-annotated]
        for (key, one), own in zip(effects.items(), levels, strict=True):
            coded[key] = Effects._coded(np.zeros(0, np.intp), own, one.start)
            same = tuple(tokenize(x) if is_lazy(x) else id(x) for x in one.columns)
            coded[key].groups = shared.setdefault(same, coded[key].groups)
        return cls(route, coded, [one.groups for one in coded.values()], layout)

    def route_at(self, alphas: ByLevel, part: Any = None) -> Equations:
        if part is None:
            return self.route
        first = len(self.route.psi.data) - len(alphas)
        offsets = {(first + f,): alpha.take(part.codes[f]) for f, alpha in enumerate(alphas)}
        return self.route.on({**part.arguments, **offsets}, part.rows, part.start)

    def fallback(self, alphas: ByLevel, theta: Array, data: Any) -> None:
        """Partitions have no other route, so a record that differs from the plain ψ is refused."""

        def check(part: Any) -> None:
            if part.n > 2 * len(theta):  # with fewer rows, the axes of ψ's result are ambiguous
                require_faithful(self.route_at(alphas, part).psi, theta)

        data.map_reduce(check)

    def codes(self, part: Any) -> list[Array]:
        return list(part.codes)

    def tabulated(self, codes: list[Array], weights: dict[Any, Weight]) -> tuple[Any, dict[Any, Weight]]:
        cells = reduce(cross, map(compact, codes))
        first = cells.first_rows()
        sums = {id(weight): level_sums(cells, weight) for weight in weights.values()}
        return [own[first] for own in codes], {pair: sums[id(weight)] for pair, weight in weights.items()}

    def cells(self, data: Any, found: list[list[Array]]) -> list[Groups]:
        joined = {
            id(groups): Groups(np.concatenate([codes[f] for codes in found]), groups.size)
            for f, groups in enumerate(self.factors)
        }
        return [joined[id(groups)] for groups in self.factors]
