"""A well-conditioned basis for factors that share their labels, as a unit's intercept and its trends do.

The bread holds squares and products of their columns, which keep only half of the digits. So the square of a
calendar year would look redundant beside the year and a constant. Within each level, each such factor is therefore
made orthogonal to the earlier ones, row by row and before anything is summed. That changes no fitted value.
A factor that is nested in their labels can be the first, as counties are for the trends of their states.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.linalg.cross_table import ByLevel
from esteq.linalg.tolerances import EPS

MARGIN = 4  # times its error bound, under which what is left of a column is taken for rounding

# For a factor f and an earlier g: for each level of f, the multiple of g that is added to f.
Multiples = Mapping[tuple[int, int], Array]


def combined(multiples: Multiples, columns: Sequence[Any], codes: Sequence[Array]) -> list[Any]:
    """A column for each factor, with the multiples of the others added in each row."""
    found = list(columns)
    for (f, g), by_level in multiples.items():
        found[f] = found[f] + by_level[codes[f]] * columns[g]
    return found


def magnitudes(multiples: Multiples, columns: Sequence[Any], codes: Sequence[Array]) -> list[Any]:
    """The size of the terms of `combined`, to which its rounding is proportional."""
    return combined({pair: abs(x) for pair, x in multiples.items()}, [*map(abs, columns)], codes)


def reduced(multiples: Multiples, f: int, pivot: int, by_level: Array) -> Multiples:
    """The multiples once factor `f` has lost `by_level` times what an earlier factor has become."""
    found = dict(multiples)
    found[f, pivot] = found.get((f, pivot), 0.0) - by_level
    for (g, earlier), own in multiples.items():
        if g == pivot:
            found[f, earlier] = found.get((f, earlier), 0.0) - by_level * own
    return found


@dataclass(frozen=True, eq=False)
class Basis:
    """By level, unit triangular changes of the effects' equations (`left`) and of their columns (`right`).

    The default changes nothing.
    """

    left: Multiples = field(default_factory=dict)
    right: Multiples = field(default_factory=dict)
    # For some factors, the levels in which nothing but rounding is left, as of a trend in a single row.
    redundant: Mapping[int, Array] = field(default_factory=dict)
    # For a factor f and a g that is nested in it: the level of f that each level of g lies in.
    parents: Mapping[tuple[int, int], Array] = field(default_factory=dict)
    error: float = 0.0  # a bound on the relative error that the subtractions leave in the bread

    def __or__(self, other: Basis) -> Basis:
        """Both, where they change different factors."""
        return Basis(
            {**self.left, **other.left},
            {**self.right, **other.right},
            {**self.redundant, **other.redundant},
            {**self.parents, **other.parents},
            max(self.error, other.error),
        )

    def equations(self, columns: Sequence[Any], codes: Sequence[Array]) -> list[Any]:
        """A column for each factor's equation, in this basis. A redundant level has none."""
        found = combined(self.left, columns, codes)
        for f, levels in self.redundant.items():
            found[f] = np.where(levels[codes[f]], 0.0, found[f])
        return found

    def columns(self, columns: Sequence[Any], codes: Sequence[Array], noise: float = EPS) -> list[Any]:
        """What each factor's effect multiplies in this basis. Rounding in a redundant level is made zero."""
        found = combined(self.right, columns, codes)
        sizes = magnitudes(self.right, columns, codes) if self.redundant else []
        for f, levels in self.redundant.items():
            found[f] = np.where(
                levels[codes[f]] & (abs(found[f]) <= MARGIN * noise * sizes[f]), 0.0, found[f]
            )
        return found

    def _passed_on(self, effects: ByLevel) -> list[Any]:
        """What the later factors' effects add to each factor's. Each level may have a row of them."""
        found: list[Any] = [0.0] * len(effects)
        for (f, g), by_level in self.right.items():
            found[g] += (by_level * effects[f].T).T[self.parents.get((f, g), slice(None))]
        return found

    def as_written(self, effects: ByLevel) -> ByLevel:
        """The effects of ψ's own columns, from those in this basis."""
        return [*map(np.add, effects, self._passed_on(effects))] if self.right else effects

    def from_written(self, effects: ByLevel) -> ByLevel:
        """The inverse of `as_written`. It is triangular, so each round settles one more factor."""
        found = effects
        for _ in effects:
            found = [*map(np.subtract, effects, self._passed_on(found))]
        return found
