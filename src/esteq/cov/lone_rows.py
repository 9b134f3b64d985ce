"""What one row alone determines, as in a category of one, has no error that the scores can tell.

The fit is exact in such a row, so some combination of the equations is zero in every row, and the meat is
singular. Away from the root that combination is zero in every row but the one. That sets it apart from an
equation without data, or one that repeats others, each of which costs the meat a dimension too.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.coordinates import from_parameters, own_equations
from esteq.cov.lone import designs, is_perfect
from esteq.cov.scores import require_unchanged
from esteq.cov.variance import TOLERATED, Blind, quadratic
from esteq.linalg.matrices import dense, gram, inverse_root, is_definite, scale_rows
from esteq.solve.root import Root
from esteq.system.system import Block, System

_LONE = 0.999  # of a combination's sum of squares, in one row
_SAMPLE = 512

# The rows in words, and for each the direction in which the other rows leave the estimates free.
_Found = tuple[list[str], Array]


def lone_rows(root: Root) -> tuple[Blind, ...]:
    """Marks the contrasts that owe much of their variance to rows of leverage one."""
    se = np.sqrt(abs(quadratic(root.inverse, root.meat)))
    step = 0.1 * se + 1e-4 * root.system.magnitude(root.params)
    by_design = root.smoothed or root.system.influence_rows
    if not by_design and is_definite(_margin(root, step)[0]):
        return ()
    step[step == 0] = step.max() or 1
    with root.system.keeping_cores():
        found = _from_design(root) if by_design else _from_scores(root, step)
    if found is None:
        return ()
    (first, *others), moves = found
    reason = (
        f"The fit is exact in {first}{f' and {len(others):,} more' * bool(others)}: such a row alone determines "
        "a parameter, as in a category of one, so the scores cannot tell its error. Merge the category, or use "
        "a model-based covariance."
    )
    unseen = gram(moves, _reach(root, moves, se, step) ** 2)
    return (Blind(root.sandwich(root.meat), unseen / TOLERATED, reason),)


def _margin(root: Root, step: Array) -> tuple[Array, Array]:
    """The meat less what rounding and the root's inexactness explain, and each equation's size a step away."""
    margin = root.meat.copy()
    diagonal = margin.reshape(-1)[:: len(margin) + 1]
    size = np.sqrt(diagonal) + abs(root.bread).dot(step)
    diagonal -= 1e-10 * size * size + 2 * len(size) * root.total * root.total
    arrangement = root.system.route.arrangement
    if None in arrangement.axes and root.system.left is None and not arrangement.listed_rows:
        without_data = np.repeat([axis is None for axis in arrangement.axes], arrangement.widths)
        diagonal += size * size * without_data  # they have no meat, and no lone row either
    return margin, size


def _from_scores(root: Root, step: Array) -> _Found | None:
    margin, size = _margin(root, step)
    if is_perfect(root) or not np.isfinite(margin).all():
        return None
    values, vectors = np.linalg.eigh(margin / size / size[:, None])
    silent = vectors.T[values <= 0]
    if not len(silent) or _is_spread(root, silent / size, root.inverse @ (silent * size).T):
        return None

    require_unchanged(root)
    away = root.params + root.basis @ (step * _generic(root.k))
    with np.errstate(all="ignore"):
        whiten = _whitener(root.system, away, silent / size) @ silent
        found = len(whiten) and root.system.each(partial(_rows_apart, root.params, away, whiten / size))
    if not found:
        return None
    rows, shares, jacobians = zip(*found, strict=True)
    own = np.linalg.qr((np.vstack(shares) @ whiten).T)
    # The bread of the other rows is singular along just these directions. The second term pins them down.
    bread, others = root.bread / size[:, None], (root.bread + sum(jacobians)) / size[:, None]
    moves = np.linalg.solve(others + own.Q @ (own.Q.T @ bread), own.Q @ np.linalg.inv(own.R).T)
    return [row for part in rows for row in part], moves.T


def _is_spread(root: Root, equations: Array, directions: Array) -> bool:
    """Whether two small sets of rows each determine the equations, which spares a pass over all of them."""
    few = root.system.subsample(_SAMPLE) if root.system.size > 20 * _SAMPLE else None
    if few is None:
        return False

    def halves(block: Block) -> Array:
        left, right = block.factors.left @ equations.T, block.factors.right @ directions
        return np.array([np.tensordot(left[:, i::2], right[:, i::2], ((0, 1), (0, 1))) for i in (0, 1)])

    shares = few.reduce(root.params, halves)
    return bool(np.isfinite(shares).all() and abs(np.linalg.eigvals(shares)).min() > 1e-3 / root.nobs)


def _stirred(system: System, away: Array, equations: Array, f: Callable[[Block], list[Any]]) -> list[Any]:
    """`f` over blocks of the equations. Of many, one mixture first finds the few rows where they are not zero."""
    if len(equations) > 8:
        mixture = system.projected(_generic(len(equations))[None] @ equations, None)
        least = 1e-8 / system.nobs
        rows = np.concatenate(
            mixture.reduce(away, lambda block: [block.rows[abs(block.scores[:, 0]) > least]])
        )
        if not len(rows):
            return []
        system = replace(system, chosen=rows)
    return system.projected(equations, None).reduce(away, f)


def _generic(count: int) -> Array:
    return 1 + np.sqrt(np.arange(2.5, count + 2)) % 1


def _whitener(system: System, away: Array, equations: Array) -> Array:
    """Orthonormal combinations of the equations, which are of size one at most, less any that are rounding."""

    def triangle(block: Block) -> list[Any]:
        return [
            np.linalg.qr(scale_rows(block.scores, None if block.freq is None else np.sqrt(block.freq)), "r")
        ]

    triangles = np.vstack(
        [0 * equations[:, 0], *system.each(lambda local: _stirred(local, away, equations, triangle))]
    )
    _, lengths, axes = np.linalg.svd(np.where(np.isfinite(triangles), triangles, 0), full_matrices=False)
    used = lengths > 1e-5 / system.nobs
    return axes[used] / lengths[used, None]


def _rows_apart(
    beta: Array, away: Array, whiten: Array, system: System
) -> list[tuple[list[str], Array, Array]]:
    """The rows that have a whitened equation to themselves, their values `away`, and their Jacobian at `beta`."""

    def lone(block: Block) -> list[tuple[int, Array]]:
        found = np.einsum("ij,ij->i", block.scores, block.scores) > _LONE
        return list(zip(block.rows[found], block.scores[found], strict=True))

    if not (found := _stirred(system, away, whiten, lone)):
        return []
    rows, values = map(np.array, zip(*found, strict=True))
    return [(_labels(system, rows), values, replace(system, chosen=rows).jacobian(beta))]


def _labels(system: System, rows: Array) -> list[str]:
    return [system.rows.label(row) for row in rows.tolist()]


def _from_design(root: Root) -> _Found | None:
    """Where rows have no Jacobians, as with quantiles and risk sets, the design's leverage stands in."""
    for X, rows in designs(root):
        halves = (gram(X[start :: max(2, len(rows) // _SAMPLE)]) for start in (0, 1))
        if all(is_definite(half - 1e-10 * np.diag(half.diagonal())) for half in halves):
            return None
        with suppress(np.linalg.LinAlgError):
            half = inverse_root(gram(X, None if root.system.freq is None else root.system.freq[rows]))
            spans = (slice(start, start + 4096) for start in range(0, len(rows), 4096))
            lone = np.concatenate([((X[span] @ half) ** 2).sum(axis=1) for span in spans]) > 1 - 1e-7
            moves = (dense(X[lone]) @ half @ half.T)[:, : root.k] @ from_parameters(root).T
            return (_labels(root.system, rows[lone]), moves) if lone.any() else None
    return None


def _reach(root: Root, moves: Array, se: Array, step: Array) -> Array:
    """Roughly how far each lone row's noise carries the estimates along its direction.

    That is far enough to move its ψ by as much as a typical row's, and at least one standard error. Where no
    other row shares its equations there is no yardstick, and whatever moves at all is withheld.
    """
    there = own_equations(root.system, root.k)
    bread, size = there @ root.bread, np.sqrt(abs(quadratic(there, root.meat)))
    live = size > 1e-5 * abs(bread) @ step
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = size[live] / np.sqrt(root.nobs) / abs(moves @ bread[live].T)
        least = np.nanmin(se / abs(moves), axis=1)
    ratios = np.sort(np.column_stack([ratios, np.full(len(moves), np.inf)]))
    shared = (ratios < 1e6 * ratios[:, :1]).sum(axis=1)  # the other responses are rounding
    median = ratios[np.arange(len(moves)), np.maximum(shared - 1, 0) // 2]
    return np.clip(median, least, 1e5 * step.max() / abs(moves).max(axis=1))
