"""What effects add to a wild bootstrap.

An effect that is nested in a cluster stays where it is when that cluster's scores are multiplied by a weight. Any
other takes a Newton step, D⁻¹Σvψ_α, which changes the scores that each cluster is left with.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.groups import Groups
from esteq.effects.chunks import Chunk
from esteq.effects.partialled import Partialled
from esteq.effects.solution import PartialledRows
from esteq.errors import ConvergenceError, CovarianceError
from esteq.linalg.graph_solver import Unsolved
from esteq.linalg.rank import SVD
from esteq.linalg.tolerances import NEGLIGIBLE_PART

MOST_CELLS = 10**7  # of the table of units by the levels that are not nested in them
# The effects' own equations hold only to their solver's tolerance, so this share of the totals may have no solution.
_OUT_OF_RANGE = 1e-7


def steps_of_effects(
    point: PartialledRows, combinations: Array, units: Groups, nested: Sequence[int]
) -> tuple[Array, Array]:
    """For each combination of β's equations and each unit: its share of the effects' step, and its bread in them.

    The columns are the levels that are not nested; or, if there are fewer units, one direction for each unit.
    """
    from scipy.sparse import coo_array

    state = point.solution.state
    sizes = [groups.size for groups in state.equations.factors]
    moving = [f for f in range(len(sizes)) if f not in nested]
    starts = np.cumsum([0, *(sizes[f] for f in moving)])
    if not moving:
        return np.zeros((len(combinations), units.size, 0)), np.zeros((len(combinations), units.size, 0))
    if units.size * starts[-1] > MOST_CELLS:
        raise CovarianceError(
            f"The wild bootstrap must estimate the effects again in each draw, and {starts[-1]:,} levels are not "
            f"nested in its {units.size:,} units: too many. Cluster on the largest factor, or use a Bootstrap."
        )

    def table(chunk: Chunk, by_factor: Any) -> Any:
        rows = units.codes[chunk.rows]
        values = np.concatenate([np.broadcast_to(chunk.weighted(by_factor[f]), len(rows)) for f in moving])
        columns = np.concatenate([start + chunk.codes[f] for f, start in zip(moving, starts, strict=False)])
        return coo_array((values, (np.tile(rows, len(moving)), columns)), (units.size, starts[-1])).tocsr()

    def tables(rows: Partialled) -> tuple[Any, ...]:
        chunk, terms = rows.chunk, list(zip(rows.terms, rows.chunk.terms, strict=True))
        breads = (
            [
                -sum((left.dense @ combination) * term.rights[f] for (left, _), term in terms)
                for f in range(len(sizes))
            ]
            for combination in combinations
        )
        return tuple(table(chunk, by_factor) for by_factor in [chunk.level_scores, *breads])

    totals, *breads = (found.toarray() for found in point.solution.reduce(tables))
    # D is solved for a basis of the units' totals, since there may be far more units than that.
    parts, cross = SVD.of_columns(totals, NEGLIGIBLE_PART), state.bread.table
    basis = dict(
        zip(moving, np.split(parts.columns[:, None] * parts.V * parts.values, starts[1:-1]), strict=True)
    )
    sides = [basis.get(f, np.zeros((size, parts.rank))) for f, size in enumerate(sizes)]
    try:
        solved = cross.solve(sides, floor=_OUT_OF_RANGE * cross.norms(sides).max())
    except Unsolved:
        raise ConvergenceError(
            "The effects could not be estimated again for the wild bootstrap. Use with_cov('small-sample')."
        ) from None
    steps = parts.U @ np.vstack([solved[f] for f in moving]).T
    if starts[-1] <= units.size:
        return np.array([steps] * len(breads)), np.array(breads)
    return np.array([steps @ bread.T for bread in breads]), np.array([np.eye(units.size)] * len(breads))
