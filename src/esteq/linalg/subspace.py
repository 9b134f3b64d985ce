"""What the equations cannot tell is a subspace of the parameters."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from esteq._types import Array
from esteq.linalg.tolerances import NEGLIGIBLE_PART


@dataclass(frozen=True, eq=False)
class Undetermined:
    """Directions along which the estimates are redundant, not unique or infinite."""

    directions: Array  # (d, p) in the user's parameters; exactly zero in those that are not moved
    cause: str  # a whole sentence
    infinite: bool = False

    @property
    def moved(self) -> Array:
        """Marks the parameters that have no estimate."""
        return np.any(self.directions, axis=0)

    def affects(self, gradients: Array) -> Array:
        """Marks the rows of an (m, p) array of gradients that have a part along these directions.

        A part counts unless its terms cancel, as in a contrast of two levels that move together.
        """
        parts, terms = gradients @ self.directions.T, abs(gradients) @ abs(self.directions.T)
        return np.any(abs(parts) > NEGLIGIBLE_PART * terms, axis=-1)
