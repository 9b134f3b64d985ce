"""How estimates move along the directions that a fit leaves undetermined."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.linalg.subspace import Undetermined
from esteq.linalg.tolerances import NEGLIGIBLE_PART

# An estimate does not depend on a direction if a move as long as the parameters are large changes it by
# less than this many standard errors. Its terms cancel, or it has reached its limit.
UNNOTICED = 1e-3


@dataclass(frozen=True, eq=False)
class Drift:
    """The change in each of m estimates along each of d undetermined directions."""

    moves: Array  # (m, d), in the working values
    causes: tuple[str, ...]  # a sentence for each direction
    infinite: Array  # (d,): whether the parameters run off along it
    spread: Array  # (k,): the plain sandwich's error along each direction that is determined
    settled: Array  # (m,): whether the estimate has a limit, though its working value is infinite

    @classmethod
    def of(cls, undetermined: Sequence[Undetermined], point: Array, basis: Array, spread: Array) -> Drift:
        """That of a fit's own parameters."""
        directions = np.vstack([subspace.directions for subspace in undetermined])
        sizes = abs(point) + np.linalg.norm(basis * spread, axis=1)
        sizes = np.maximum(sizes, np.median(sizes[sizes > 0]) if sizes.any() else 1)
        lengths = abs(directions) @ sizes / np.vecdot(directions, directions)
        owners = [subspace for subspace in undetermined for _ in subspace.directions]
        causes, infinite = tuple(s.cause for s in owners), np.array([s.infinite for s in owners])
        return cls(directions.T * lengths, causes, infinite, spread, np.zeros(len(point), bool))

    @classmethod
    def of_axes(cls, missing: Array, cause: str, point: Array, spread: Array) -> Drift:
        """That of estimates which are their own directions, and of which these are undetermined."""
        axes = np.eye(len(point))
        return cls.of([Undetermined(axes[missing], cause)], point, axes, np.where(missing, 0, spread))

    def plain(self) -> dict[str, Any]:
        return dict(vars(self))

    def __getitem__(self, places: Any) -> Drift:
        return replace(self, moves=self.moves[places], settled=self.settled[places])

    def following(self, moves: Array) -> Drift:
        """The drift of other estimates of the same fit."""
        return replace(self, moves=moves, settled=np.zeros(len(moves), bool))

    def noticed(self, contrast: Array, working: Array) -> Array:
        """(m, d): whether each estimate depends on each direction."""
        # The second term stands in for the error of an exact fit, which has none.
        size = np.linalg.norm(contrast * self.spread, axis=1) + NEGLIGIBLE_PART * abs(working)
        return np.asarray(abs(self.moves) > UNNOTICED * size[:, None])

    def why(self, noticed: Array) -> list[str]:
        """The cause of each direction that some estimate depends on, once."""
        return list(dict.fromkeys(self.causes[place] for place in np.flatnonzero(noticed.any(axis=0))))
