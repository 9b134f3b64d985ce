"""Split a stack of equations into blocks that can be solved one after another."""

from __future__ import annotations

from graphlib import TopologicalSorter

import numpy as np

from esteq._types import Array
from esteq.system.system import System


def dependence(system: System, beta: Array) -> Array:
    """Which equations (rows) change with which parameters (columns), by small moves and by huge ones."""
    directions, base = system.directions, system.nudged(beta, 0.05)
    centre = system.total(base)
    changes = np.zeros((len(centre), directions.shape[1]), bool)
    for place, direction in enumerate(directions.T):
        for size in (0.37, 1e12, -1e12):
            moved = system.total(base + size * (abs(base) @ abs(direction) or 1) * direction)
            changes[:, place] |= (moved != centre) & ~(np.isnan(moved) & np.isnan(centre))
            if changes[:, place].all():
                break
    return changes


def stages(depends: Array) -> list[tuple[Array, Array]]:
    """The equations and parameters of each block, in an order in which each needs only those before it."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components, maximum_bipartite_matching

    equation_of = maximum_bipartite_matching(csr_array(depends), perm_type="row")
    if (equation_of < 0).any():
        return [(np.arange(len(depends)), np.arange(len(depends)))]
    needs = depends[equation_of]
    count, block_of = connected_components(csr_array(needs), connection="strong")
    graph = {
        block: set(block_of[needs[block_of == block].any(axis=0)].tolist()) - {block}
        for block in range(count)
    }
    blocks = (np.flatnonzero(block_of == block) for block in TopologicalSorter(graph).static_order())
    return [(np.sort(equation_of[parameters]), parameters) for parameters in blocks]
