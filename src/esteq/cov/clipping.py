"""Set to zero the negative eigenvalues that a multiway or spatial meat can have."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.cov.scores import Scores
from esteq.linalg.matrices import is_definite, unit_rows


def _relative_spectrum(meat: Array, plain: Array) -> tuple[Array, Array]:
    """λ and F with meat = F diag(λ) Fᵀ and plain = FFᵀ, so that λ is free of units and of the basis."""
    size = np.sqrt(np.diag(plain))
    size = np.where(size > 0, size, 1)
    values, vectors = np.linalg.eigh(plain / np.outer(size, size))
    used = values > 1e-13 * values[-1]
    vectors, lengths = vectors[:, used], np.sqrt(values[used])
    whiten = vectors / lengths / size[:, None]
    ratios, turn = np.linalg.eigh(whiten.T @ meat @ whiten)
    return ratios, (vectors * lengths * size[:, None]) @ turn


def clip_negative(scores: Scores, meat: Array, lone: Array) -> tuple[Array, tuple[str, ...]]:
    """The clipped meat, and a note if anything was clipped.

    Contrasts that move along the `lone` directions are left out. Their variances are withheld, and are so
    often negative that clipping them would inflate the others.
    """
    if is_definite(meat):
        return meat, ()
    live, root = ~scores.idle(np.eye(len(meat))), scores.root
    there = back = np.eye(len(meat))
    if root is not None and len(lone):
        from scipy.linalg import null_space

        axes = null_space(unit_rows(lone / scores.scale), 1e-6)
        there, back = (axes.T / scores.scale) @ root.inverse, (root.bread * scores.scale) @ axes
    if not len(there):
        return meat, ()
    plain = scores.outer() * np.outer(live, live)
    ratios, factor = _relative_spectrum(there @ meat @ there.T, there @ plain @ there.T)
    if not (count := np.count_nonzero(ratios < -1e-9)):
        return meat, ()
    note = f"The covariance had negative eigenvalues ({count} of {len(there)}), which were clipped at 0."
    factor = back @ factor
    if len(there) == len(meat):
        return (factor * np.maximum(ratios, 0)) @ factor.T, (note,)
    return meat - (factor * np.minimum(ratios, 0)) @ factor.T, (note,)
