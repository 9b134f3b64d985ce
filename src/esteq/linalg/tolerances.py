"""The tolerances that several packages share. One that a single module uses is at the top of that module."""

from __future__ import annotations

import sys

from esteq._types import Array

# The relative rounding of one operation.
EPS = sys.float_info.epsilon

# The relative rounding of a long computation, such as a sum over rows. Anything smaller is taken for zero.
ROUNDING = 1e4 * EPS

# Keeps a divisor above zero, and can be squared without underflow.
TINY = 1e-150

# Past this condition number, a solution has no more than two or three reliable digits. So a singular value
# that is no more than the share `SINGULAR` of the largest counts as zero.
SINGULAR_CONDITION = 1e13
SINGULAR = 1 / SINGULAR_CONDITION

# The relative gap between an entry and its mirror image that rounding or finite differences can explain.
ASYMMETRY = 1e-6

# A computed direction is known to about this share of its length, so a smaller part of it is taken for zero.
NEGLIGIBLE_PART = 1e-6

# Of an equation's response to one standard error: the solver's tolerance leaves as much in its rows.
_NO_SPREAD = 1e-8


def is_deterministic(spread: Array, bread: Array, se: Array) -> Array:
    """Marks the equations that have no data at a root, so that their rows are mere rounding there.

    `spread` is √Σψ² for each row of `bread`, and `se` is a standard error for each of its columns. Before a
    root is known, `Equations.deterministic` answers from the form of ψ.
    """
    return spread <= _NO_SPREAD * abs(bread).dot(se)
