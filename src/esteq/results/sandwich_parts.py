"""A fit's bread, meat, scores and influence values, in the user's own equations and parameters.

The root has them in k working equations and directions, which are well conditioned and leave out what is
fixed or undetermined.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from esteq._types import Array
from esteq.data.arrays import read_only
from esteq.influence.root import require_unchanged
from esteq.limits import require_memory
from esteq.linalg.bread import Bread
from esteq.results.influence_values import scaled_for
from esteq.solve.root import Root
from esteq.system.system import Block, System

if TYPE_CHECKING:
    from esteq.results.fit import Fit


def _free(root: Root) -> Array:
    return np.asarray(root.basis.any(axis=1) | np.isnan(root.estimates))


def _coordinates(root: Root) -> Array:
    """The (k, p) matrix that takes a move of the parameters to its part in the root's directions."""
    directions = np.vstack([root.basis.T, *(subspace.directions for subspace in root.undetermined)]).T
    back, free = np.zeros(root.basis.T.shape), _free(root)
    back[:, free] = Bread(directions[free]).inverse[: root.k]
    return back


def _unrestricted(root: Root) -> System | None:
    """The user's own equations, where some were set aside with the undetermined directions."""
    if not root.undetermined or root.system.route.arrangement.q != len(root.params):
        return None
    require_unchanged(root)
    return replace(root.system, left=np.diag(_free(root)).astype(float), precise=False)


def own_equations(root: Root) -> Array:
    """The (p, k) matrix that takes the root's working equations back to the user's."""
    left, back = root.system.left, np.zeros(root.basis.shape)
    if (own := _unrestricted(root)) is not None and not root.smoothed:
        return -own.jacobian(root.params) @ root.inverse
    if left is None:
        return np.eye(root.k)
    if root.undetermined or (used := left.any(axis=0)).sum() != root.k:
        return _coordinates(root).T  # they combine more equations than there are, one for each direction
    back[_free(root)] = Bread(left[:, used]).inverse
    return back


def bread(fit: Fit) -> Array:
    root = fit._root
    return np.diag(~_free(root)) + fit._equations @ root.bread @ _coordinates(root) / root.nobs


def meat(fit: Fit) -> Array:
    root = fit._root
    outer = fit._equations @ root.bread
    if not np.array_equal(fit._contrast, root.basis):  # a stored fit's errors keep their own directions
        outer = outer @ _coordinates(root) @ fit._contrast
    product = outer @ fit._variance.matrix @ outer.T / root.nobs
    return (product + product.T) / 2


def _rows(root: Root, system: System, matrix: Array, what: str) -> Any:
    """`matrix @ ψᵢ` for each stored row; zero for one that is left out."""
    beta = root.params

    def of_block(block: Block) -> list[tuple[Array, Array]]:
        return [(block.rows, block.scores @ matrix.T)]

    def gather(part: System) -> Array:
        require_memory(part.data.n * len(matrix), what)
        rows = np.zeros((part.data.n, len(matrix)))
        for places, values in root.reduce(of_block) if part is root.system else part.reduce(beta, of_block):
            rows[places] = values
        return read_only(rows)

    return system.per_row(gather, (len(matrix),))


def scores(fit: Fit) -> Any:
    root, what = fit._root, "The array of scores"
    if (own := _unrestricted(root)) is not None:
        return _rows(root, own, np.eye(len(root.params)), what)
    return _rows(root, root.system, fit._equations, what)


def influence(fit: Fit) -> Any:
    root = fit._root
    matrix = root.nobs * root.basis @ root.inverse
    matrix[np.isnan(root.estimates)] = np.nan
    return scaled_for(_rows(root, root.system, matrix, "The influence function"), root.system.data)
