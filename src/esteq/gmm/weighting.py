"""Weight matrices, from the covariance S of the summed moments."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.errors import CovarianceError, listing
from esteq.gmm.moments import selected
from esteq.influence.root import scores_at
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import inverse_root
from esteq.linalg.tolerances import NEGLIGIBLE_PART
from esteq.system.system import System

# Past this condition number S has lost four digits, so it is computed again from the whitened moments.
REWHITEN_CONDITION = 1e4

NO_VARIANCE = (
    "A moment that the estimates fit exactly has no variance to weigh it by, as with the dummy of one row, or "
    "of one cluster under clustered weights. Merge such categories, or use steps=1."
)


def whitener(meat: Array, places: Array) -> Array:
    """L with LᵀL the inverse of the covariance of the equations in these `places`."""
    with suppress(np.linalg.LinAlgError):
        root = inverse_root(meat)
        if not Bread(meat, root.dot(root.T)).is_singular:
            return root.T
    size = np.sqrt(abs(meat.diagonal()))
    if (bad := ~(np.isfinite(size) & (size > 0))).any():
        raise CovarianceError(
            f"Equation {listing(places[bad].tolist())} of psi (counting from 0) is zero in every row "
            f"or not finite, so it cannot be weighted. Remove it, or start elsewhere. {NO_VARIANCE}"
        )
    weakest = np.linalg.eigh(meat / size / size[:, None])[1][:, 0]
    involved = places[weakest**2 > NEGLIGIBLE_PART].tolist()
    raise CovarianceError(
        f"The covariance of the {len(size)} moments is singular, in equations {listing(involved)} "
        "(counting from 0), so it gives no weight matrix. Remove collinear instruments or redundant "
        f"equations; there must also be more rows, or clusters, than moments. {NO_VARIANCE}"
    )


@dataclass(frozen=True, eq=False)
class Weighting:
    """How S is estimated, and which moments it weighs."""

    covariance: Covariance
    centred: bool
    random: Array  # marks the moments that S weighs
    # A weight for each equation without data, and otherwise zero. A moment with neither is redundant.
    deterministic: Array

    @property
    def used(self) -> Array:
        return self.random | (self.deterministic > 0)

    def whiten(self, meat: Array) -> Array:
        """L for all the moments, given the covariance of the random ones. Their rows come first."""
        return self._padded(whitener(meat, np.flatnonzero(self.random)))

    def _padded(self, whiten: Array) -> Array:
        if self.random.all():
            return whiten
        others = np.diag(self.deterministic)[self.deterministic > 0]
        return np.vstack([whiten @ np.eye(len(self.random))[self.random], others])

    def _meat(self, system: System, beta: Array) -> Array:
        return self.covariance.variance_of_sum(scores_at(system, beta, centred=self.centred))

    def __call__(self, system: System, beta: Array) -> Array:
        """L with LᵀL = S⁻¹."""
        system, places = selected(system, self.random), np.flatnonzero(self.random)
        meat = self._meat(system, beta)
        whiten = whitener(meat, places)
        if (whiten**2 * np.diag(meat)).max() > REWHITEN_CONDITION:
            meat = self._meat(system.restricted(whiten, None), beta)
            whiten = whitener(meat, places) @ whiten
        return self._padded(whiten)
