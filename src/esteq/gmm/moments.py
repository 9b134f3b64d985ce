"""What can be read from the moments before they are weighted."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.cov.homoskedastic import Homoskedastic
from esteq.data.arrays import NUMERIC, Table
from esteq.data.window import FrameWindow, Window
from esteq.errors import CovarianceError, PsiError, listing
from esteq.influence.root import scores_at
from esteq.linalg.matrices import gram, or_one
from esteq.linalg.rank import SVD, pivots
from esteq.linalg.tolerances import ROUNDING
from esteq.solve.jumps import find_jump
from esteq.system.system import Block, System

GENERIC = 0.1  # how far from the start to look, as a share of it, so that nothing is zero by accident
JUMP_REACH = 0.5  # of the parameters, so far that some row of any step function changes
INSTRUMENT_ROWS = 200  # of each block, on which Z is recognised: any first weight matrix is valid


def selected(system: System, equations: Array) -> System:
    """The equations that are marked."""
    return system if equations.all() else system.restricted(np.eye(len(equations))[equations], None)


def instrument_products(system: System, beta: Array) -> Array | None:
    """ZᵀWZ up to scale, where ψ is instruments Z times one residual."""

    def sums(block: Block, Z: Array) -> tuple[Array, Array]:
        Z, scores = Z.astype(float, copy=False), block.scores
        rows = slice(None, None, 1 + len(Z) // INSTRUMENT_ROWS)
        # A row of ψ is a multiple of its row of Z if the cross-products of neighbouring columns agree.
        before = np.arange(Z.shape[1]) - 1
        one, other = scores[rows] * Z[rows, before], scores[rows, before] * Z[rows]
        counts = [column for column in (block.weights, block.freq) if column is not None]
        verdict = [not (abs(one - other) <= ROUNDING * abs(other)).all(), one.any()]
        return gram(Z, np.prod(counts, axis=0) if counts else None), np.array(verdict, int)

    def matrix(place: int, rows: System) -> Any:
        Z = rows.route.psi.data[place]
        return Z.matrix if isinstance(Z, Table | FrameWindow) and not Z.text_columns else Z

    def summed(place: int, rows: System) -> Any:
        return rows.reduce(beta, sums, matrix(place, rows))

    for place in reversed(range(len(system.route.psi.data))):
        Z = matrix(place, system)
        if (
            isinstance(Z.values if isinstance(Z, Window) else Z, np.ndarray)
            and Z.dtype.kind in NUMERIC
            and Z.shape
            == (system.data.n, system.route.arrangement.q if system.left is None else len(system.left))
        ):
            products, (differ, told) = system.map_reduce(partial(summed, place))
            if told and not differ and np.isfinite(products).all():
                return products
    try:
        return Homoskedastic().variance_of_sum(scores_at(system, beta))
    except CovarianceError:
        return None


def deterministic_weights(system: System, start: Array) -> Array:
    """A weight for each equation without data, and zero for the others.

    Each of those must define a parameter that the others do not use. It is then solved exactly under any
    weight, and gets one that suits its units.
    """
    if not system.route.deterministic.any():
        return np.zeros(system.route.arrangement.q)
    _, jacobian, meat, _ = system.sums(system.nudged(start, GENERIC), jacobian=True, meat=True)
    exact = system.route.deterministic  # the numeric route has now seen a second point
    spread = np.sqrt(np.diag(meat))[~exact, None]
    lengths = np.linalg.norm(jacobian[~exact] / or_one(spread), axis=0)
    if exact.all() or np.count_nonzero(lengths == 0) < exact.sum():
        raise PsiError(
            f"Equation {listing(np.flatnonzero(exact).tolist())} of psi (counting from 0) is the same in "
            "every row, so it has no variance to weigh it by, and it defines no parameter of its own. To "
            "impose it, substitute it into the other equations; to test it, leave it out and use wald."
        )
    reach = abs(jacobian) @ (1 / np.where(lengths > 0, lengths, np.inf))
    return exact / or_one(reach)


def redundant_moments(system: System, start: Array, among: Array) -> Array:
    """Marks moments that are combinations of the unmarked ones in every row, as with a full set of dummies."""
    meat = selected(system, among).sums(system.nudged(start, GENERIC), meat=True).meat
    redundant = np.zeros(len(among), bool)
    if np.isfinite(meat).all() and (parts := SVD.equilibrated(meat)).rank < len(meat):
        redundant[np.flatnonzero(among)[pivots(parts.null_space.T * parts.columns)]] = True
    return redundant


def jump_refusal() -> PsiError:
    return PsiError(
        "psi jumps in the parameters, as the moments of a quantile do, and gmm needs their derivative. Smooth "
        "the step, as with scipy.special.expit((X @ b - y) / width) for y <= X @ b, or use esteq.fit with as "
        "many equations as parameters."
    )


def require_continuous(system: System, beta: Array) -> None:
    """Refuse moments that are shown to jump near `beta`."""
    if system.route.may_jump and find_jump(system, beta, system.nudged(beta, JUMP_REACH) - beta, fine=False):
        raise jump_refusal()
