"""The one answer to "have the data changed since the fit?"."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from esteq._types import Array
from esteq.errors import InputError

# Relative to √Σψ². A change in Σψ this small moves an estimate by a millionth of its standard error.
NEGLIGIBLE_CHANGE = 1e-6


class Checksum(NamedTuple):
    """Σψ and Σψ² at the estimates.

    A fit has both already, and neither depends on the order of the rows. Unlike a hash of the arguments, they
    also cover whatever ψ closes over, and ignore values that it does not use.
    """

    total: Array
    squares: Array

    def require_same(self, total: Array, squares: Array | None = None, rounding: Array | float = 0.0) -> None:
        """Refuse sums that differ from these by more than the `rounding` of each equation."""
        size, change = np.sqrt(abs(self.squares)), abs(total - self.total)
        if squares is not None:
            change = np.maximum(change, abs(np.sqrt(abs(squares)) - size))
        if not (change <= NEGLIGIBLE_CHANGE * size + rounding).all():
            raise InputError(
                "The data have changed since the fit: psi no longer has the same values at the estimates. "
                "Fit again. Pass a copy of any array that you mean to change, and call .persist() first on "
                "Dask data that are drawn at random."
            )
