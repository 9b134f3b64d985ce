"""Weight matrices for GMM, from the covariance of the moments."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.cluster import Cluster
from esteq.cov.independent import HC0, HC1
from esteq.errors import CovarianceError, listing
from esteq.influence.root import require_unchanged, scores_at
from esteq.linalg.matrices import gram
from esteq.solve.root import Root
from esteq.system.system import System

NO_VARIANCE = (
    "A moment that the estimates fit exactly has no variance to weigh it by, as with the dummy of one row, or "
    "of one cluster under clustered weights. Merge such categories, or use steps=1."
)


def plain_meat(covariance: Covariance) -> Covariance:
    """The covariance with the same dependence and no small-sample correction, which has a meat."""
    has_meat = type(covariance).variance_of_sum is not Covariance.variance_of_sum
    if isinstance(covariance, Cluster) or (covariance.columns and not has_meat):
        return Cluster(*covariance.columns.values(), kind="CR0")
    return covariance if has_meat and not isinstance(covariance, HC1) else HC0()


def whitener(meat: Array) -> Array:
    """L with LᵀL the inverse of the moments' covariance."""
    size = np.sqrt(abs(np.diag(meat)))
    if (bad := ~(np.isfinite(size) & (size > 0))).any():
        raise CovarianceError(
            f"Equation {listing(np.flatnonzero(bad).tolist())} of psi (counting from 0) is zero in every row "
            f"or not finite, so it cannot be weighted. Remove it, or start elsewhere. {NO_VARIANCE}"
        )
    values, vectors = np.linalg.eigh(meat / size / size[:, None])
    if values[0] <= 1e-14 * len(size):
        involved = np.flatnonzero(abs(vectors[:, 0]) > 1e-3).tolist()
        raise CovarianceError(
            f"The covariance of the {len(size)} moments is singular, in equations {listing(involved)} "
            "(counting from 0), so it gives no weight matrix. Remove collinear instruments or redundant "
            f"equations; there must also be more rows, or clusters, than moments. {NO_VARIANCE}"
        )
    return (vectors / np.sqrt(values)).T / size


def all_moments(root: Root) -> System:
    """All the equations, along the root's directions."""
    require_unchanged(root)
    return replace(root.system, left=None, precise=False)


@dataclass(frozen=True, eq=False)
class Weighting:
    """How the covariance S of the summed moments is estimated."""

    covariance: Covariance
    centred: bool
    exact: Array | None = None  # a weight for each equation without data; else 0

    def noisy(self, system: System) -> System:
        """The equations that have data."""
        if self.exact is None:
            return system
        return system.projected(np.eye(len(self.exact))[self.exact == 0], None)

    def padded(self, whiten: Array) -> Array:
        """Weights for all the equations, from those for the ones that have data."""
        if self.exact is None:
            return whiten
        padded = np.diag(self.exact)
        padded[np.ix_(self.exact == 0, self.exact == 0)] = whiten
        return padded

    def __call__(self, system: System, beta: Array) -> Array:
        """L with LᵀL = S⁻¹."""
        system = self.noisy(system)
        meat = self._meat(system, beta)
        whiten = whitener(meat)
        if abs(whiten * np.sqrt(np.diag(meat))).max() < 1e2:
            return self.padded(whiten)
        # Nearly collinear moments lose digits when squared, so they are squared again once nearly white.
        whitened = system.projected(whiten, None)
        return self.padded(whitener(self._meat(whitened, beta)) @ whiten)

    def _meat(self, system: System, beta: Array) -> Array:
        return self.covariance.variance_of_sum(scores_at(system, beta, centred=self.centred))

    def efficient(self, root: Root) -> Array:
        """(GᵀS⁻¹G)⁻¹, with S at the estimates."""
        system = all_moments(root)
        axes, triangle = np.linalg.qr(self(system, root.params) @ system.jacobian(root.params))
        return gram(axes[slice(None) if self.exact is None else self.exact == 0] @ np.linalg.inv(triangle).T)
