"""What can be read from the moments before they are weighted."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.compiler.agreement import nudged
from esteq.cov.homoskedastic import Homoskedastic
from esteq.data.arrays import NUMERIC, Table
from esteq.data.window import FrameWindow, Window
from esteq.errors import CovarianceError, PsiError, listing
from esteq.linalg.matrices import gram
from esteq.system.system import Block, System


def instrument_products(system: System, beta: Array) -> Array | None:
    """ZᵀWZ up to scale, where ψ is instruments Z times one residual."""

    def sums(block: Block, Z: Array) -> tuple[Array, Array]:
        Z, scores = Z.astype(float, copy=False), block.scores
        rows = slice(None, None, 1 + len(Z) // 200)  # any weight matrix is valid, so a sample will do
        crossed = scores[rows] * np.roll(Z[rows], 1, axis=1), np.roll(scores[rows], 1, axis=1) * Z[rows]
        counts = [column for column in (block.weights, block.freq) if column is not None]
        verdict = [not np.allclose(*crossed, rtol=1e-9, atol=0), crossed[0].any()]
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
            and Z.shape == (system.n, system.route.arrangement.q if system.left is None else len(system.left))
        ):
            products, (differ, told) = system.each(partial(summed, place))
            if told and not differ and np.isfinite(products).all():
                return products
    try:
        return Homoskedastic().meat(system, beta)
    except CovarianceError:
        return None


def _without_data(system: System, start: Array) -> Array:
    """Which equations are the same in every row."""

    def limits(block: Block) -> list[Array]:
        scores = block.scores if block.weights is None else block.scores / block.weights[:, None]
        return [scores.min(axis=0), scores.max(axis=0)]

    def constant(beta: Array) -> Array:
        ends = np.array(system.reduce(beta, limits))
        return np.ptp(ends, axis=0) <= 1e-14 * abs(ends).max(axis=0)

    found = constant(start)
    return found & constant(nudged(start, 0.1)) if found.any() else found


def exact_weights(system: System, start: Array) -> Array | None:
    """A weight for each equation without data, and zero for the others; None if all have data.

    Each of those must define a parameter that the others do not use. It is then solved exactly under any
    weight, and gets one that suits its units.
    """
    if not (exact := _without_data(system, start)).any():
        return None
    with np.errstate(all="ignore"):
        generic = system.nudged(start, 0.1)
    _, jacobian, meat, _ = system.sums(generic, jacobian=True, meat=True)
    spread = np.sqrt(np.diag(meat))[~exact, None]
    lengths = np.linalg.norm(jacobian[~exact] / np.where(spread > 0, spread, 1), axis=0)
    if exact.all() or np.count_nonzero(lengths == 0) < exact.sum():
        raise PsiError(
            f"Equation {listing(np.flatnonzero(exact).tolist())} of psi (counting from 0) is the same in "
            "every row, so it has no variance to weigh it by, and it defines no parameter of its own. To "
            "impose it, substitute it into the other equations; to test it, leave it out and use wald."
        )
    reach = abs(jacobian) @ (1 / np.where(lengths > 0, lengths, np.inf))
    return exact / np.where(reach > 0, reach, 1)
