"""Corrections for few clusters: CR2, CR3, and Fay and Graubard's."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.cov.columns import Column
from esteq.cov.coordinates import own_equations
from esteq.cov.leverage import batches
from esteq.cov.lone import alone, blind_spots, lone_directions, reaching
from esteq.cov.model import inverse_information
from esteq.cov.satterthwaite import Satterthwaite
from esteq.cov.scores import Scores
from esteq.cov.variance import Variance, quadratic
from esteq.data.groups import Groups, Totals
from esteq.errors import CovarianceError
from esteq.linalg.matrices import gram, scale_rows
from esteq.linalg.power import NEAR_ONE
from esteq.solve.root import Root
from esteq.system.system import Block

FAY_GRAUBARD_BOUND = 0.75


def leverage_corrected(root: Root, column: Column, groups: Groups, kind: str) -> Variance:
    """CR2 or CR3: each cluster's score times (I − Hg)^(−1/2) or (I − Hg)⁻¹."""
    parts, scale = batches(root, groups, 0.5 if kind == "CR2" else 1.0)
    for part in parts:
        worst = part.excess.largest.argmax()
        if part.excess.largest[worst] >= 1 + NEAR_ONE:
            row = groups.first_rows(root.system.kept)[part.members[worst]]
            raise CovarianceError(
                f"{kind} needs leverages of at most 1, but cluster {column.label(row)} has "
                f"{part.excess.largest[worst]:.3g}, as can happen with instruments or a loss that is not "
                "convex. Use CR1 or a Jackknife."
            )
    matrix = gram(np.concatenate([part.adjusted() for part in parts]) * scale)
    lone = reaching(root, np.vstack([part.lone() for part in parts]) * scale, groups)
    blind = blind_spots(root, matrix, alone("cluster"), lone)
    factors = [(*part.hat, part.excess.matrices, *part.scatter) for part in parts]
    power = "−1/2" if kind == "CR2" else "−1"
    return Variance(
        matrix,
        kind,
        f"{groups.size:,} clusters, scores times (I−H)^({power}), no other factor",
        df=groups.size - 1,
        rank=groups.size - 1,
        blind=blind,
        satterthwaite=Satterthwaite(factors, scale, _information(root)) if kind == "CR2" else None,
    )


def _information(root: Root) -> Array | None:
    try:
        return inverse_information(root)
    except CovarianceError:
        return None


def fay_graubard(root: Root, groups: Groups) -> Variance:
    """Equation j of each cluster's score divided by √(1 − min(0.75, [AgA⁻¹]jj))."""
    there = own_equations(root.system, root.k)  # the diagonal belongs to the equations as they were written
    back = np.linalg.inv(there)

    def sums(block: Block, codes: Array) -> Totals:
        left, right, _ = block.factors
        diagonals = -np.einsum("rij,rij->ij", left @ there.T, right @ (root.inverse @ back))
        return Totals(codes, scale_rows(np.hstack([block.scores, diagonals]), block.freq), groups.size)

    totals, diagonals = np.hsplit(root.reduce(sums, groups.codes).result(), 2)
    corrected = totals @ there.T / np.sqrt(1 - np.minimum(FAY_GRAUBARD_BOUND, diagonals)) @ back.T
    meat, matrix = gram(totals), root.sandwich(gram(corrected))
    plain, notes = root.sandwich(meat), tuple[str, ...]()
    if (quadratic(root.basis, matrix) > quadratic(root.basis, plain) / (1 - FAY_GRAUBARD_BOUND)).any():
        notes += (
            "The correction has more than doubled some errors. It depends on how the regressors are centred: "
            "centre them, or use CR2, which does not.",
        )
    description = f"{groups.size:,} clusters, Fay–Graubard correction with bound {FAY_GRAUBARD_BOUND}"
    df = groups.size - 1
    blind = blind_spots(root, plain, alone("cluster"), lone_directions(Scores.of(root), groups, meat))
    return Variance(matrix, "FG", description, df, notes, df, blind)
