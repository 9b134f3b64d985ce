"""Corrections for few clusters: CR2, CR3, and Fay and Graubard's."""

from __future__ import annotations

import numpy as np

from esteq._types import Array
from esteq.cov.columns import Column
from esteq.cov.estimability import Units
from esteq.cov.leverage import batches
from esteq.cov.recombined import working_covariance
from esteq.cov.satterthwaite import Satterthwaite
from esteq.cov.self_fitted import HIDDEN
from esteq.cov.variance import Variance, quadratic
from esteq.data.groups import Groups, Totals
from esteq.errors import CovarianceError
from esteq.influence.base import Influence
from esteq.influence.scores import Block
from esteq.linalg.matrices import gram, scale_rows
from esteq.linalg.power import NEAR_ONE

FAY_GRAUBARD_BOUND = 0.75


def leverage_corrected(influence: Influence, column: Column, groups: Groups, kind: str) -> Variance:
    """CR2 or CR3: each cluster's score times (I − Hg)^(−1/2) or (I − Hg)⁻¹."""
    parts, scale = batches(influence, groups, 0.5 if kind == "CR2" else 1.0)
    for part in parts:
        worst = part.excess.largest.argmax()
        if part.excess.largest[worst] >= 1 + NEAR_ONE:
            row = groups.first_rows(influence.data.kept)[part.members[worst]]
            raise CovarianceError(
                f"{kind} needs leverages of at most 1, but cluster {column.label(row)} has "
                f"{part.excess.largest[worst]:.3g}, as can happen with instruments or a loss that is not "
                "convex. Use CR1 or a Jackknife."
            )
    matrix = gram(np.concatenate([part.adjusted() for part in parts]) * scale)
    totals = np.zeros((groups.size, influence.k))
    for part in parts:
        totals[part.members] = (part.influence * scale) @ influence.bread.T
    factors = [(*part.hat, part.excess.matrices, *part.scatter) for part in parts]
    power = "−1/2" if kind == "CR2" else "−1"
    return Variance(
        matrix,
        kind,
        f"{groups.size:,} clusters, scores times (I−H)^({power}), no other factor",
        df=groups.size - 1,
        rank=groups.size - 1,
        clusters=(groups.size,),
        units=(Units(influence, NEAR_ONE, "cluster", groups, totals),),
        satterthwaite=Satterthwaite(factors, scale, working_covariance(influence)) if kind == "CR2" else None,
    )


def fay_graubard(influence: Influence, groups: Groups) -> Variance:
    """Equation j of each cluster's score divided by √(1 − min(0.75, [AgA⁻¹]jj))."""
    # The diagonal belongs to the equations as they were written.
    there = influence.scores.own_equations(influence.k)
    back = np.linalg.inv(there)

    def sums(block: Block, codes: Array) -> Totals:
        left, right, _ = block.factors
        diagonals = -np.einsum("rij,rij->ij", left @ there.T, right @ (influence.inverse @ back))
        return Totals(codes, scale_rows(np.hstack([block.scores, diagonals]), block.freq), groups.size)

    totals, diagonals = np.hsplit(influence.scores.reduce(sums, groups.codes).result(), 2)
    corrected = totals @ there.T / np.sqrt(1 - np.minimum(FAY_GRAUBARD_BOUND, diagonals)) @ back.T
    matrix, notes = influence.sandwich(gram(corrected)), tuple[str, ...]()
    before, after = (quadratic(influence.basis, x) for x in (influence.sandwich(gram(totals)), matrix))
    if (after > before / (1 - FAY_GRAUBARD_BOUND)).any():
        notes += (
            "The correction has more than doubled some errors. It depends on how the regressors are centred: "
            "centre them, or use CR2, which does not.",
        )
    description = f"{groups.size:,} clusters, Fay–Graubard correction with bound {FAY_GRAUBARD_BOUND}"
    df, units = groups.size - 1, Units(influence, HIDDEN, "cluster", groups, totals)
    return Variance(matrix, "FG", description, df, notes, df, clusters=(groups.size,), units=(units,))
