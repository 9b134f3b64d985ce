"""What one cluster alone determines, as it does its own dummy, has no error that clusters can tell.

These are the directions v in which a cluster's leverage is one: Hg·v = v, and Hh·v = 0 for the others. Give
each cluster a random weight r. Then v is an eigenvector of Σ r·H whose eigenvalue is one of the weights, so a
single Jacobian finds them all.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.coordinates import from_parameters
from esteq.cov.scores import Scores
from esteq.cov.variance import NEGLIGIBLE, TOLERATED, Blind, quadratic
from esteq.data.arrays import NUMERIC, Table, is_sparse
from esteq.data.groups import Groups
from esteq.linalg.matrices import gram, inverse_root, is_definite
from esteq.solve.root import Root
from esteq.system.system import EPS


def alone(unit: str) -> str:
    """Why an error is withheld."""
    return (
        f"What one {unit} alone determines, as it does its own dummy and the intercept beside such dummies, "
        f"has no error that {unit}s can tell: the scores sum to zero within every {unit}."
    )


def _noise(root: Root) -> Array:
    """How far rounding can move the estimates."""
    return EPS * abs(root.inverse) @ (abs(root.bread) @ root.system.magnitude(root.params))


def is_perfect(root: Root) -> bool:
    """Whether the fit is exact in every row, so that its errors are rightly zero."""
    return bool((quadratic(root.inverse, root.meat) <= (10 * _noise(root)) ** 2).all())


def blind_spots(root: Root, matrix: Array, reason: str, lone: Array) -> tuple[Blind, ...]:
    """Marks the contrasts that have no error under the covariance `matrix`.

    They owe much to the `lone` directions, or their variance is no more than rounding and the root's
    inexactness explain.
    """
    if is_perfect(root):
        return ()
    plain, step, noise = root.sandwich(root.meat), root.inverse @ root.total, _noise(root)
    floor = NEGLIGIBLE * plain + np.diag(np.minimum(10 * (step**2 + noise**2), 1e-4 * abs(plain.diagonal())))
    if len(
        lone
    ):  # the error that is unseen is taken to be no less than that which is seen in the same direction
        axes = abs(lone / Scores.of(root).scale).argmax(axis=1)
        shortfall = abs(matrix.diagonal()[axes]) / lone[np.arange(len(lone)), axes] ** 2
        floor += gram(lone, np.maximum(shortfall, 1)) / TOLERATED
    return (Blind(matrix, floor, reason),)


def cancelling(scores: Scores, meat: Array, reason: str, lone: Array) -> tuple[Blind, ...]:
    """The `blind_spots` of a meat, if the scores are those of a root."""
    return () if scores.root is None else blind_spots(scores.root, scores.root.sandwich(meat), reason, lone)


def reaching(root: Root, directions: Array, groups: Groups) -> Array:
    """Lone directions, each as long as the unseen error along it would be if a group's rows moved as one."""
    if not len(directions):
        return directions
    errors = abs(directions / Scores.of(root).scale).max(axis=1, keepdims=True)
    return directions / errors * np.sqrt(root.nobs / groups.size)


def lone_directions(scores: Scores, groups: Groups, meat: Array) -> Array:
    """Those directions, as rows. `meat` is the sum of squares of the groups' totals, times any factor."""
    root, none = scores.root, np.zeros((0, scores.k))
    if root is None:
        return none
    if root.smoothed or root.system.influence_rows:
        return reaching(root, _from_design(root, groups), groups)
    if is_definite(meat - NEGLIGIBLE * root.meat):
        return none
    weights, tolerance = _random_weights(groups), 1e-6 if root.system.route.name == "numeric" else 1e-7
    mixed = -scores.jacobian(weights[groups.codes])
    return reaching(root, _eigenvectors(root.bread, mixed, weights, tolerance), groups)


def _random_weights(groups: Groups) -> Array:
    """From two ranges, so that an average of many is far from any one."""
    return np.random.default_rng(0).uniform(1, 2, groups.size) + 3 * (np.arange(groups.size) % 2)


def _eigenvectors(bread: Array, mixed: Array, weights: Array, tolerance: float) -> Array:
    """As rows, those of bread⁻¹·mixed whose eigenvalues are among the weights."""
    size = np.sqrt(abs(np.outer(bread.diagonal(), bread.diagonal())))
    symmetric = all((abs(matrix - matrix.T) <= 1e-12 * size).all() for matrix in (bread, mixed))
    if symmetric and is_definite(bread):
        half = inverse_root(bread)
        values, vectors = np.linalg.eigh(half.T @ mixed @ half)
        vectors = half @ vectors
    else:
        values, vectors = np.linalg.eig(np.linalg.solve(bread, mixed))
    weights = np.sort(weights)
    nearest = weights[np.searchsorted((weights[1:] + weights[:-1]) / 2, values.real)]
    found = vectors.T[abs(values - nearest) < tolerance]
    return found.real + found.imag  # rounding may turn a double eigenvalue into a conjugate pair


def designs(root: Root) -> Iterator[tuple[Any, Array]]:
    """Each argument of ψ that has a column for each parameter, on the rows that count, and those rows."""
    system, p = root.system, len(root.params)
    for X in system.route.psi.data if root.k == p else ():
        X = X.matrix if isinstance(X, Table) and not X.text_columns else X
        is_matrix = (isinstance(X, np.ndarray) or is_sparse(X)) and X.dtype.kind in NUMERIC
        if is_matrix and X.shape == (system.n, p):
            X = (X if system.kept is None else X[system.kept]).astype(float, copy=False)
            if system.influence_rows and not is_sparse(X) and np.ptp(X, axis=0).all():
                X = np.column_stack([X - X.mean(axis=0), np.ones(len(X))])  # for a baseline hazard
            yield X, np.arange(system.n) if system.kept is None else system.kept


def _from_design(root: Root, groups: Groups) -> Array:
    """Where rows have no Jacobians, as with quantiles and risk sets, the design's leverage stands in."""
    weights = _random_weights(groups)
    for X, rows in designs(root):
        with suppress(np.linalg.LinAlgError):
            found = _eigenvectors(gram(X), gram(X, weights[groups.codes[rows]]), weights, 1e-7)
            return found[:, : root.k] @ from_parameters(root).T
    return np.zeros((0, root.k))
