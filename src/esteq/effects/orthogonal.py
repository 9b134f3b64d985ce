"""Find the `Basis` of a state by modified Gram–Schmidt, in all the levels at once.

Each projection is made twice, since the second removes the rounding of the first (Giraud, Langou and Rozložník, 2005).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from operator import or_
from typing import Any

import numpy as np

from esteq._types import Array
from esteq.data.rows import is_nested
from esteq.effects.chunks import Chunk
from esteq.effects.columns import identity
from esteq.effects.state import State
from esteq.effects.trends import MARGIN, Basis, combined, magnitudes, reduced
from esteq.errors import IdentificationError, listing
from esteq.linalg.cross_table import CrossTable, level_sums, unit_scale

# The determinant of a level's block, beside a diagonal of one. Above this, squaring loses under four digits.
_WELL_CONDITIONED = 1e-4
# Of a basis, by a worst-case bound. The error of finite differences is about a thousandth of their bound.
_WORST_ERROR = 0.01


def _families(table: CrossTable) -> Iterator[list[int]]:
    """Two or more factors with the same labels, perhaps after a nested one whose column they lack."""
    sharing: dict[int, list[int]] = {}
    for f, groups in sorted(enumerate(table.factors), key=lambda pair: -pair[1].size):
        sharing.setdefault(id(groups), []).append(f)
    columns = [identity(table.weights.get((f, f), 0.0)) for f in range(len(table.factors))]
    finer: list[int] = []
    for family in sharing.values():
        others = (g for g in finer if all(columns[g] != columns[f] for f in family))
        nested = [g for g in others if is_nested(table.factors[g].codes, table.factors[family[0]].codes)]
        if len(family) > 1 or nested:
            yield [*nested[:1], *family]
        finer.append(family[0])


def _is_ill_conditioned(table: CrossTable, family: list[int]) -> bool:
    groups = table.factors[family[-1]]
    blocks = np.array(
        [[level_sums(groups, table.weights.get((f, g), 0.0)) for g in family] for f in family]
    ).T
    scale = unit_scale(blocks.diagonal(axis1=1, axis2=2))
    blocks = blocks * scale[:, :, None] * scale[:, None, :]
    blocks += (scale == 0)[:, :, None] * np.eye(len(family))  # a factor without weight takes no part
    return bool((abs(np.linalg.det(blocks)) < _WELL_CONDITIONED).any())


def _level_sums(basis: Basis, family: list[int], chunk: Chunk) -> tuple[Any, ...]:
    """In the basis: each entry of the levels' blocks; and for each factor, the sums that show its rounding."""
    codes, bounds, extents = chunk.codes, dict.fromkeys(family, 0.0), dict.fromkeys(family, 0.0)
    slopes = dict.fromkeys(product(family, repeat=2), 0.0)
    for term in chunk.terms:
        lefts, left_sizes = (make(basis.left, term.lefts, codes) for make in (combined, magnitudes))
        rights, right_sizes = (make(basis.right, term.rights, codes) for make in (combined, magnitudes))
        for f, g in slopes:
            slopes[f, g] += lefts[f] * rights[g]
        for f in family:
            bounds[f] += left_sizes[f] * abs(rights[f]) + abs(lefts[f]) * right_sizes[f]
            extents[f] += left_sizes[f] * right_sizes[f]  # zero only if it has no column in the level
    scores, score_sizes = (make(basis.left, chunk.level_scores, codes) for make in (combined, magnitudes))
    columns = (
        slopes.values(),
        bounds.values(),
        extents.values(),
        [abs(scores[f]) for f in family],
        [score_sizes[f] for f in family],
    )
    return tuple(tuple(chunk.sums(family[-1], column) for column in each) for each in columns)


def _basis_of(state: State, family: list[int], table: CrossTable) -> Basis:
    """For one family. The state is in ψ's own basis, and the table in any."""
    noise, size, basis = state.equations.route.jacobian_error, len(family), Basis()

    def measured(basis: Basis) -> tuple[Array, Array, Array]:
        """The blocks, the error bounds of their diagonals, and where a factor is redundant; levels come last."""
        sums = state.reduce(partial(_level_sums, basis, family))
        blocks, bounds, extents, scores, score_sizes = map(np.array, sums)
        is_lost = abs(blocks[:: size + 1]) <= MARGIN * noise * bounds
        # ψ must cancel too, for a slope may vanish in rows that still bear on the root, as Huber's does.
        is_redundant = is_lost & (scores <= MARGIN * noise * score_sizes) & (extents + score_sizes > 0)
        blocks[:: size + 1][is_lost] = 0
        return blocks.reshape(size, size, -1), noise * bounds, is_redundant

    for i in np.repeat(range(size - 1), 2):
        blocks, left, right = measured(basis)[0], basis.left, basis.right
        pivots = np.where(blocks[i, i] == 0, np.inf, blocks[i, i])
        for j in range(i + 1, size):
            left = reduced(left, family[j], family[i], blocks[j, i] / pivots)
            right = left if table.symmetric else reduced(right, family[j], family[i], blocks[i, j] / pivots)
        basis = replace(basis, left=left, right=right)
    blocks, bounds, is_redundant = measured(basis)
    if state.equations.route.exact:  # differences cannot show that a column is redundant rather than slight
        bounds[is_redundant] = 0
    errors = bounds.sum(axis=1) / abs(blocks.diagonal()).sum(axis=0)
    if (error := np.nanmax([0.0, *errors])) > _WORST_ERROR:
        keys = list(state.equations.effects)
        raise IdentificationError(
            f"The effects {listing(keys[f] for f in family)} multiply columns that are all but collinear within each "
            "level, so they cannot be solved for accurately. Centre those columns first, as in year - 2000."
        )
    redundant = {f: levels for f, levels in zip(family, is_redundant, strict=True) if levels.any()}
    first, last = table.factors[family[0]], table.factors[family[-1]]
    parents = np.zeros(first.size, np.intp)
    parents[first.codes] = last.codes
    nested = {} if first is last else {(f, family[0]): parents for f in family[1:]}
    return replace(basis, redundant=redundant, parents=nested, error=error)


def orthogonalised(state: State) -> State:
    """The same point in a basis that is well conditioned there; the state itself, if its own will do."""
    table = state.bread.table
    found = list(_families(table))
    may_revive = state.basis.redundant and state.equations.route.may_kink  # flat rows can gain a slope
    if not (may_revive or any(_is_ill_conditioned(table, family) for family in found)):
        return state
    plain = state.on(state.data, alphas=state.offsets, basis=Basis())
    basis = reduce(or_, (_basis_of(plain, family, table) for family in found), Basis())
    return plain.on(state.data, alphas=basis.from_written(plain.alphas), basis=basis)
