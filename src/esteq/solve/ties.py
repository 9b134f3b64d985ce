"""Whether many rows jump together at a root, so that no density stands behind its standard errors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from esteq._types import Array
from esteq.solve.brackets import ellipsoid_method
from esteq.solve.jumps import Jump, generic_direction, is_tied

if TYPE_CHECKING:
    from esteq.solve.secants import Secants

_TIED_SHARE = 0.6  # of a secant's span, which a single jump must make for ties to matter
_MAX_PARAMETERS = 30  # for which a meeting point is sought; the ellipsoid method takes 36k² passes
_SAMPLE_ROWS = 2000  # on which it is sought

# Sums level off if a move a hundred times as long changes them by under a tenth more, and move again if an
# endless one adds a fiftieth to that. These margins are tuned, not derived: they allow for rows far out in a tail.
_REACHES = 1, 100, 1e14
_LEVELS_OFF, _MOVES_AGAIN = 1.1, 1.02

# Moves that cross only the jumps which pass through a point.
_BESIDE_ROOT = 1e-7  # of a secant
_BESIDE_APEX, _ACROSS_APEX = 1e-6, 1e-13  # of the ellipsoid that was searched, and of the parameters' size

TIES = """\
psi jumps in the parameters, and many rows jump together, as they do for a quantile of counts or of coarsely \
rounded data, or for a lasso penalty at zero. The estimate stands, but it has no normal limit and so no \
valid standard error.
Estimate something smooth instead, such as the share at or below a fixed value:
    def psi(y, share):
        return (y <= 3) - share
or spread the ties first: y + rng.uniform(-0.5, 0.5, len(y))."""


def has_ties(root: Secants, jumps: list[Jump], jumping: Array) -> bool:
    """Whether the jump at the root, or one of those found near it, is large and made by many rows."""
    system, tiny = root.system, _BESIDE_ROOT * root.reach()
    for jump in (Jump(jumping, root.beta - tiny, root.beta + tiny), *jumps):
        gap = root.size(system.total(jump.after) - system.total(jump.before))
        if gap >= _TIED_SHARE * root.width and is_tied(system, jump):
            return True
    return 1 < system.k <= _MAX_PARAMETERS and _is_beside_ties(root, jumping)


def _is_beside_ties(root: Secants, jumping: Array) -> bool:
    """Whether the secants have shrunk onto a point nearby at which the jumps of many rows meet.

    The sums then level off well beyond the secants, and move again much further out. Gross outliers
    do the same, so the point itself is looked for.
    """
    system, beta, span = root.system, root.beta, 3 * root.system.nobs**0.5
    reach = span * root.reach()
    changes = (system.total(beta - far * reach) - system.total(beta + far * reach) for far in _REACHES)
    near, far, beyond = (root.size(jumping * change) for change in changes)
    if not (far < _LEVELS_OFF * near and beyond > _MOVES_AGAIN * far):
        return False
    sample, signs = (
        system.pilot(_SAMPLE_ROWS, above=2 * _SAMPLE_ROWS) or system,
        np.sign(root.bread.diagonal()),
    )
    move = ellipsoid_method(lambda step: signs * sample.total(beta + root.basis @ step), span * root.steps)
    apex = beta + root.basis @ move
    tiny = _BESIDE_APEX * reach + _ACROSS_APEX * beta * generic_direction(len(reach))
    return is_tied(sample, Jump(jumping, apex - tiny, apex + tiny))
