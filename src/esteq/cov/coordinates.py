"""From a root's working equations and directions to the user's, and back."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.solve.root import Root
from esteq.system.system import System


def own_equations(system: System, count: int) -> Array:
    """The matrix that takes the system's equations back to the user's, where they are a change of basis."""
    left = system.left
    if left is None or left.any(axis=0).sum() != count:
        return np.eye(count)
    return np.linalg.inv(left[:, left.any(axis=0)])


def from_parameters(root: Root) -> Array:
    """The matrix that takes a change in the user's parameters to the root's directions."""
    free = root.basis.any(axis=1)
    back = np.zeros(root.basis.T.shape)
    basis = root.basis[free]
    back[:, free] = (
        np.linalg.inv(basis) if len(basis) == root.k else np.linalg.solve(basis.T @ basis, basis.T)
    )
    return back
