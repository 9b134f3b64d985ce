"""Model-based covariances: the inverse information, and what built-in models make of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from esteq._types import Array
from esteq.cov.base import Covariance
from esteq.cov.variance import Variance
from esteq.errors import CovarianceError
from esteq.linalg.matrices import inverse_root
from esteq.solve.root import Root


def inverse_information(root: Root) -> Array:
    """A⁻¹ in the root's directions, where A is symmetric and definite as that of a likelihood is.

    A negative definite A belongs to the gradient of a loss, and changes sign.
    """
    information, left = root.bread, root.system.left
    if left is not None and left.shape[1] != len(root.basis):
        raise CovarianceError("There are more equations than parameters, so psi is no likelihood score.")
    if left is None or not np.array_equal(left, root.basis.T):
        information = _pairing(left, root.basis) @ information
    size = np.sqrt(abs(np.diag(information)))
    scaled = information / np.outer(size, size) if size.all() else None
    if scaled is None or abs(scaled - scaled.T).max() > 1e-6:
        raise CovarianceError(
            "The bread is not symmetric, so psi is not the score of a likelihood and has no information "
            "matrix. Use a sandwich, such as 'HC0'."
        )
    try:
        half = inverse_root((information + information.T) * (np.sign(information[0, 0]) / 2))
    except np.linalg.LinAlgError:
        raise CovarianceError(
            "The bread is not definite, so this root is no maximum of a likelihood and has no information "
            "matrix. Use a sandwich, such as 'HC0'."
        ) from None
    return half @ half.T


def _pairing(left: Array | None, basis: Array) -> Array:
    """T with T @ left = basisᵀ, which pairs each direction with its own equation."""
    if left is None:
        return basis.T
    used = left.any(axis=0)
    if used.sum() == len(left):
        return np.linalg.solve(left[:, used].T, basis[used]).T
    return np.linalg.lstsq(left.T, basis)[0].T


@dataclass(frozen=True)
class Information(Covariance):
    """A⁻¹, for a ψ that is the score of a likelihood."""

    label: str = "information"
    description: str = "inverse observed information, on your word that psi is a likelihood score"
    model_based = True

    def estimate(self, root: Root) -> Variance:
        if root.system.has_sampling_weights:
            raise CovarianceError(
                "With sampling weights, psi is not the score of a likelihood, and the inverse information "
                "would depend on their scale. Use a sandwich, or pass counts of repeated rows as freq=."
            )
        if root.smoothed:
            raise CovarianceError(
                "psi jumps, so it has no observed information. Use a sandwich, such as 'HC0'."
            )
        return Variance(inverse_information(root), self.label, self.description)


@dataclass(frozen=True)
class ModelBased(Covariance):
    """The matrix that a picklable function of the root returns, in the root's directions."""

    matrix: Callable[[Root], Array]
    description: str
    df: float = np.inf
    notes: tuple[str, ...] = ()
    model_based = True

    def estimate(self, root: Root) -> Variance:
        return Variance(self.matrix(root), "model", self.description, self.df, self.notes)


def dispersed(
    dispersion: Callable[[Root], float], description: str, df: float, notes: tuple[str, ...]
) -> ModelBased:
    """A dispersion, which is a picklable function of the root, times A⁻¹."""
    return ModelBased(lambda root: dispersion(root) * inverse_information(root), description, df, notes)
