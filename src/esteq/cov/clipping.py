"""Set to zero the negative eigenvalues that a multiway or spatial meat can have."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.influence.base import Influence
from esteq.influence.scores import Scores
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import unit_rows
from esteq.linalg.rank import SVD, equilibrate, square_root
from esteq.linalg.tolerances import NEGLIGIBLE_PART

_NEGATIVE = -1e-9  # of the plain meat; anything nearer zero is rounding


def clip_negative(
    scores: Scores, meat: Array, apart: tuple[Influence, Array] | None = None
) -> tuple[Array, tuple[str, ...]]:
    """The clipped meat, and a note if anything was clipped.

    `apart` has, as columns, the directions that single units fit. Contrasts that move along them are left
    out: their variances are so often negative that clipping them would inflate the others.
    """
    if Bread(meat).is_definite:
        return meat, ()
    there = back = np.eye(len(meat))
    live = ~scores.deterministic(there)
    if apart is not None:
        influence, directions = apart
        scale = equilibrate(influence.bread)[1]
        axes = SVD(unit_rows(directions.T / scale), tolerance=NEGLIGIBLE_PART).null_space
        there, back = (axes.T / scale) @ influence.inverse, (influence.bread * scale) @ axes
    if not len(there):
        return meat, ()
    # Relative to the plain meat, the eigenvalues are free of units and of the basis.
    plain = square_root(there @ (scores.outer() * np.outer(live, live)) @ there.T)
    ratios, turn = np.linalg.eigh(plain.whitening @ there @ meat @ there.T @ plain.whitening.T)
    if not (count := np.count_nonzero(ratios < _NEGATIVE)):
        return meat, ()
    note = f"The covariance had negative eigenvalues ({count} of {len(there)}), which were clipped at 0."
    factor = back @ plain.factor @ turn
    if len(there) == len(meat):
        return (factor * np.maximum(ratios, 0)) @ factor.T, (note,)
    return meat - (factor * np.minimum(ratios, 0)) @ factor.T, (note,)
