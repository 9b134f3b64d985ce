"""Recognise a root at which many rows jump together, so that no density stands behind its errors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from esteq._types import Array
from esteq.solve.jumps import Jump, mixture, rows_at
from esteq.solve.sweeps import by_cuts
from esteq.system.system import System

if TYPE_CHECKING:
    from esteq.solve.secants import Secants

DISCRETE = """\
psi jumps in the parameters, and many rows jump together, as they do for a quantile of counts or of coarsely \
rounded data, or for a lasso penalty at zero. The estimate stands, but it has no normal limit and so no \
valid standard error.
Estimate something smooth instead, such as the share at or below a fixed value:
    def psi(y, share):
        return (y <= 3) - share
or spread the ties first: y + rng.uniform(-0.5, 0.5, len(y))."""


def is_discrete(secants: Secants, jumps: list[Jump], jumping: Array) -> bool:
    """Whether there is an atom at the secants' point, at one of these jumps, or all but at the point."""
    tiny = 1e-7 * secants.reach()
    if any(_is_atom(secants, j) for j in (Jump(jumping, secants.beta - tiny, secants.beta + tiny), *jumps)):
        return True
    return secants.system.k > 1 and _is_beside_atom(secants, jumping)


def _is_atom(secants: Secants, jump: Jump) -> bool:
    """Whether many rows jump at once, by a large part of what a secant spans."""
    gap = secants.size(secants.system.total(jump.after) - secants.system.total(jump.before))
    return gap >= 0.6 * secants.width and _together(secants.system, jump)


def _is_beside_atom(secants: Secants, jumping: Array) -> bool:
    """Whether the secants have shrunk onto a point nearby at which the jumps of many rows meet.

    The sums then level off well beyond the secants, and move again much further out. Gross outliers
    do the same, so the point itself is looked for.
    """
    system, span = secants.system, 3 * secants.system.nobs**0.5
    reach = span * secants.reach()
    ends = ((secants.beta - far * reach, secants.beta + far * reach) for far in (1, 100, 1e14))
    near, far, beyond = (secants.size(jumping * (system.total(a) - system.total(b))) for a, b in ends)
    if not (far < 1.1 * near and 1.02 * far < beyond and system.k <= 30):
        return False
    few, signs = system.subsample(2000) if system.size > 4000 else None, np.sign(secants.bread.diagonal())
    few = few or system
    move = by_cuts(lambda step: signs * few.total(secants.beta + secants.basis @ step), span * secants.steps)
    apex, tiny = (
        secants.beta + secants.basis @ move,
        1e-6 * reach + 1e-13 * secants.beta * mixture(len(reach)),
    )
    return _together(few, Jump(jumping, apex - tiny, apex + tiny))


def _together(system: System, jump: Jump) -> bool:
    """Whether more rows take part in a jump than a plane can pass through by chance."""

    def gaps(rows: System) -> Array:
        return abs(rows_at(rows, jump.after) - rows_at(rows, jump.before))[:, jump.equations]

    def count(rows: System) -> float:
        together = (gaps(rows) > 0.01 * largest).any(axis=1)
        counted = slice(None) if rows.kept is None else rows.kept
        return together.sum() if rows.freq is None else rows.freq[counted][together].sum()

    largest = np.max(system.each(lambda rows: [gaps(rows).max(axis=0)]), axis=0)
    return bool(system.each(count) > 2 * system.k + 1)
