"""Rows of ψ that hold only under weights of their own, as a Cox model's do under those of its risk sets.

Such rows may be stacked, moved or added up in groups, but in the end each must count in Σψ in proportion to
its own weight. To test that, they are disturbed by noise whose sum under those weights is zero: Σψ then
stays as it was if, and only if, nothing else has weighted them.
"""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from esteq._types import Array
from esteq.errors import PsiError
from esteq.linalg.matrices import dense

if TYPE_CHECKING:
    from esteq.system.system import System

# Weights that agree to about this share are the same: far above rounding, and far below one row's part.
SAME_WEIGHTS = 1e-11


@dataclass(frozen=True)
class OwnWeights:
    """What to say when some rows are weighted otherwise, in the fit or by a resampling covariance."""

    in_fit: str
    in_refit: str

    def declare(self, rows: Array, weights: Array) -> Array:
        """`rows`, as a ψ should return them if they hold only under `weights`."""
        if (declared := _DECLARED.get()) is None:
            return rows
        declared.append(self)
        counted = weights > 0
        noise = np.random.default_rng(len(declared)).normal(size=rows.shape)
        noise = (noise - np.average(noise, axis=0, weights=weights)) * counted[:, None]
        return rows + noise * abs(rows).mean(axis=0)


# During a test, the declarations that ψ has made so far.
_DECLARED: ContextVar[list[OwnWeights] | None] = ContextVar("declared weights", default=None)


def require_own_weights(system: System, beta: Array) -> str | None:
    """Refuse a system that weights such rows otherwise. If it has any, return why it cannot be refitted."""
    psi, arrangement = system.route.psi, system.route.arrangement
    declared: list[OwnWeights] = []
    token = _DECLARED.set(declared)
    try:
        disturbed = psi.matrix(beta, arrangement)
    finally:
        _DECLARED.reset(token)
    if not declared:
        return None
    disturbed = dense(disturbed).copy()
    counts = np.ones(system.data.n) if system.data.counts is None else system.data.counts
    plain = dense(psi.matrix(beta, arrangement))
    counts, plain, disturbed = (values[counts > 0] for values in (counts, plain, disturbed))
    if not (
        abs(counts @ (disturbed - plain)) <= SAME_WEIGHTS * (counts @ (abs(plain) + abs(disturbed)))
    ).all():
        raise PsiError(declared[0].in_fit)
    return declared[0].in_refit
