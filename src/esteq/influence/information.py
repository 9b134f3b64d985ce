"""The inverse information of a root whose ψ may be the score of a likelihood."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.errors import CovarianceError
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import inverse_root
from esteq.solve.root import Root


def inverse_information(root: Root) -> Array:
    """A⁻¹ in the root's directions, where A is symmetric and definite as that of a likelihood is.

    A negative definite A belongs to the gradient of a loss, and changes sign.
    """
    if root.system.route.psi.stacks_sums:
        raise CovarianceError(
            "psi holds a sum over rows, whose error the information would leave out. Use a sandwich, such as 'HC0'."
        )
    information, left = root.bread, root.system.left
    if left is not None and left.shape[1] != len(root.basis):
        raise CovarianceError("There are more equations than parameters, so psi is no likelihood score.")
    if left is None or not np.array_equal(left, root.basis.T):
        information = _pairing(left, root.basis) @ information
    if not (information.diagonal().all() and Bread(information).is_symmetric):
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
