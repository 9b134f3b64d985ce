"""How much of a contrast's variance lies in the directions that single units fit.

Their noise cannot be seen, so a working model must say how large it is.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.base import product
from esteq.data.groups import Groups
from esteq.influence.base import Influence, SelfFitted
from esteq.influence.scores import Scores
from esteq.linalg.blocks import BlockTriangular
from esteq.linalg.bread import Bread
from esteq.linalg.matrices import gram
from esteq.linalg.rank import equilibrate
from esteq.linalg.tolerances import ROUNDING

# The unseen variance, as a multiple of any that is seen, where the data give no yardstick for it.
_NO_YARDSTICK = 1e8


def seen_and_unseen(
    influence: Influence, scores: Scores, fitted: SelfFitted, groups: Groups | None
) -> tuple[Array, Array]:
    """The parts of a working covariance outside and inside the directions that units fit.

    For the gradient of an objective the working model is Var(ψᵢ) ∝ Aᵢ, which for least squares is equal
    variances. The split then depends on the design alone, and not on how it is coded.
    """
    k, X = influence.k, fitted.design
    bread = influence.bread if X is None else gram(X)
    inverse, multipliers = Bread(bread).inverse, _working_multipliers(scores, groups)
    working: Any = bread
    if multipliers is not None:
        working = scores.bread(multipliers) if X is None else gram(X, multipliers[scores.data.counted])
    inside = _projector(fitted, bread)
    outside = np.eye(len(inside)) - inside
    information = influence.information() if X is None else inverse
    if isinstance(information, str):
        seen = influence.plain
        unseen = _unseen_in_stack(influence, working, inside, groups is None)
    else:
        seen = inverse @ working @ information
        unseen = inside @ seen @ inside.T
    # Outside, a contrast that lies wholly inside is left with rounding, which must not pass for a variance.
    seen = outside @ seen @ outside.T + np.diag(ROUNDING * abs(seen.diagonal()))
    return seen[:k, :k], unseen[:k, :k]


def _working_multipliers(scores: Scores, groups: Groups | None) -> Array | None:
    """Var(ψᵢ)/Aᵢ up to a constant, unless it is the same in every row.

    A sampling weight enters the variance twice. And a group of m rows has between 1 and m times the variance
    that independent rows would have, of which √m is the middle.
    """
    data = scores.data
    multipliers = data.weights if data.has_sampling_weights else None
    if groups is not None:
        rows = data.counted
        sizes = np.bincount(groups.codes[rows], None if data.freq is None else data.freq[rows], groups.size)
        if np.ptp(sizes):
            return product(multipliers, np.sqrt(sizes / sizes.mean())[groups.codes])
    return multipliers


def _projector(fitted: SelfFitted, bread: Array) -> Array:
    """Onto the directions that units fit, along those that the other units determine."""
    if Bread(bread).is_symmetric:
        return fitted.right @ np.linalg.solve(fitted.right.T @ bread @ fitted.right, fitted.right.T @ bread)
    # In a stack, two eigenvectors can be all but parallel.
    scale = equilibrate(bread)[1]
    right, left = np.linalg.qr(fitted.right / scale[:, None]).Q, np.linalg.qr(fitted.left * scale[:, None]).Q
    return right @ np.linalg.lstsq(left.T @ right, left.T)[0] * scale[:, None] / scale


def _unseen_in_stack(influence: Influence, working: Array, inside: Array, by_rows: bool) -> Array:
    """Each block of a stack is taken for a gradient, with the dispersion that its other directions show."""
    bread, meat, k = influence.bread, influence.meat, influence.k
    blocks, noise, moved = BlockTriangular.of(bread), np.zeros((k, k)), np.zeros(k, bool)
    for equations, directions in blocks:
        count = round(np.trace(inside[np.ix_(directions, directions)]))
        if count < 1:
            continue
        moved[directions] = True
        signs = np.sign(bread[equations, directions])
        own = working[np.ix_(equations, directions)] * signs[:, None]
        shown = meat[np.ix_(equations, equations)] * np.outer(signs, signs)
        # A row that fits itself shows nothing, while the rows of such a group still differ.
        ratios = np.sort(abs(np.linalg.eigvals(np.linalg.lstsq(own, shown)[0])))
        ratios = ratios[count:] if by_rows else ratios
        dispersion = ratios.mean() if ratios.any() else _without_yardstick(influence, own, directions)
        size = np.sqrt(abs(own.diagonal()))
        values, vectors = np.linalg.eigh((own + own.T) / (2 * np.outer(size, size)))
        root = vectors * np.sqrt(dispersion * abs(values)) * (size * signs)[:, None]
        noise[np.ix_(equations, equations)] = root @ root.T
    effect = inside @ Bread(bread).inverse
    effect[~blocks.downstream(moved)] = 0  # there it is rounding
    return effect @ noise @ effect.T


def _without_yardstick(influence: Influence, own: Array, directions: Array) -> float:
    """A dispersion that withholds whatever these directions move."""
    size = max(influence.plain.diagonal().max(), (influence.magnitude()[directions] ** 2).max()) or 1.0
    return float(_NO_YARDSTICK * size * abs(own.diagonal()).max())
