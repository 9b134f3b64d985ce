"""The tolerances that several packages share. One that a single module uses is at the top of that module."""

from __future__ import annotations

import sys

# The relative rounding of one operation.
EPS = sys.float_info.epsilon

# The relative rounding of a long computation, such as a sum over rows. Anything smaller is taken for zero.
ROUNDING = 1e4 * EPS

# Past this condition number, a solution has no more than two or three reliable digits.
SINGULAR_CONDITION = 1e13

# The relative gap between an entry and its mirror image that rounding or finite differences can explain.
ASYMMETRY = 1e-6

# A computed direction is known to about this share of its length, so a smaller part of it is taken for zero.
NEGLIGIBLE_PART = 1e-6
