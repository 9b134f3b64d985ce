"""Set to zero the negative eigenvalues that a multiway or spatial meat can have."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.influence.base import Influence
from esteq.influence.scores import Scores
from esteq.linalg.bread import Bread, equilibrate
from esteq.linalg.matrices import unit_rows
from esteq.linalg.tolerances import NEGLIGIBLE_PART, SINGULAR_CONDITION

_NEGATIVE = -1e-9  # of the plain meat; anything nearer zero is rounding


def _relative_spectrum(meat: Array, plain: Array) -> tuple[Array, Array]:
    """λ and F with meat = F diag(λ) Fᵀ and plain = FFᵀ, so that λ is free of units and of the basis."""
    size = np.sqrt(np.diag(plain))
    size = np.where(size > 0, size, 1)
    values, vectors = np.linalg.eigh(plain / np.outer(size, size))
    used = values > values[-1] / SINGULAR_CONDITION
    vectors, lengths = vectors[:, used], np.sqrt(values[used])
    whiten = vectors / lengths / size[:, None]
    ratios, turn = np.linalg.eigh(whiten.T @ meat @ whiten)
    return ratios, (vectors * lengths * size[:, None]) @ turn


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
        from scipy.linalg import null_space

        influence, directions = apart
        scale = equilibrate(influence.bread)[1]
        axes = null_space(unit_rows(directions.T / scale), NEGLIGIBLE_PART)
        there, back = (axes.T / scale) @ influence.inverse, (influence.bread * scale) @ axes
    if not len(there):
        return meat, ()
    plain = scores.outer() * np.outer(live, live)
    ratios, factor = _relative_spectrum(there @ meat @ there.T, there @ plain @ there.T)
    if not (count := np.count_nonzero(ratios < _NEGATIVE)):
        return meat, ()
    note = f"The covariance had negative eigenvalues ({count} of {len(there)}), which were clipped at 0."
    factor = back @ factor
    if len(there) == len(meat):
        return (factor * np.maximum(ratios, 0)) @ factor.T, (note,)
    return meat - (factor * np.minimum(ratios, 0)) @ factor.T, (note,)
